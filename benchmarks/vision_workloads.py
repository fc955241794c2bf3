"""Four of torchvision's pipelines and one of timm's, each given as it is to Batchwell and to DataLoader.

`ours` and `dataloader_peer` return an epoch: a function that yields the size of each batch.
"""

import json
import os

import numpy as np
from PIL import Image, ImageDraw

from benchmarks.timing import BATCH, MEAN, STD, WORKERS

# These are what such jobs give one device.
BATCHES = {"classification": BATCH, "segmentation": 16, "detection": 16, "dino": 64, "timm": BATCH}
LOCAL_VIEWS = 8


def write_objects(out, rng, photos):
    """Give each photograph one to thirteen objects, as a palette PNG and in COCO JSON."""
    images, annotations = [], []
    (out / "images").mkdir()
    (out / "masks").mkdir()
    for row, path in enumerate(sorted(photos.glob("*/*.JPEG"))):
        os.link(path, out / f"images/{row}.jpg")
        with Image.open(path) as photo:
            size = np.array(photo.size)
        mask = Image.new("P", tuple(size))
        mask.putpalette(rng.bytes(768))
        for _ in range(rng.integers(1, 14)):
            sides = size * rng.uniform(0.05, 0.6, 2)
            corner, category = rng.uniform(0, size - sides), int(rng.integers(1, 21))
            ImageDraw.Draw(mask).ellipse([*corner, *corner + sides], category, 255, 3)
            entry = {"id": len(annotations), "image_id": row, "category_id": category, "iscrowd": 0}
            annotations.append(entry | {"bbox": [*corner.round(2), *sides.round(2)]})
        mask.save(out / f"masks/{row}.png")
        images.append({"id": row, "file_name": f"{row}.jpg", "width": mask.width, "height": mask.height})
    categories = [{"id": number, "name": f"class {number}"} for number in range(1, 21)]
    document = {"images": images, "annotations": annotations, "categories": categories}
    (out / "instances.json").write_text(json.dumps(document))


def pipelines(job):
    """Return the job's pipeline. Classification has a second for its batches, and DINO one for each kind of view."""
    import torch
    from torchvision import tv_tensors
    from torchvision.transforms import InterpolationMode, v2

    if job == "timm":
        from timm.data import create_transform

        options = {"auto_augment": "rand-m9-mstd0.5-inc1", "re_prob": 0.25, "re_mode": "pixel"}
        return (create_transform(224, is_training=True, interpolation="bicubic", **options),)
    flip, as_floats = v2.RandomHorizontalFlip(), [v2.ToImage(), v2.ToDtype(torch.float32, scale=True)]
    normalised = [*as_floats, v2.Normalize(MEAN.tolist(), STD.tolist())]
    if job == "classification":
        steps = [v2.RandomResizedCrop(224), flip, v2.RandAugment(interpolation=InterpolationMode.BILINEAR)]
        mixing = v2.RandomChoice([v2.MixUp(alpha=0.2, num_classes=1000), v2.CutMix(alpha=1.0, num_classes=1000)])
        return v2.Compose([*steps, *normalised, v2.RandomErasing(0.1), v2.ToPureTensor()]), mixing
    if job == "segmentation":
        crop = v2.RandomCrop(512, pad_if_needed=True, fill={tv_tensors.Mask: 255, "others": 0})
        types = {tv_tensors.Image: torch.float32, tv_tensors.Mask: torch.int64, "others": None}
        steps = [v2.ScaleJitter((512, 512), (0.5, 2.0)), crop, flip, v2.ToImage(), v2.ToDtype(types, scale=True)]
        return (v2.Compose([*steps, normalised[-1], v2.ToPureTensor()]),)
    if job == "detection":
        resize = v2.RandomShortestSize(list(range(480, 801, 32)), max_size=1333)
        return (v2.Compose([resize, flip, *as_floats, v2.SanitizeBoundingBoxes(), v2.ToPureTensor()]),)

    def view(size, scale, blurred, *more):
        crop = v2.RandomResizedCrop(size, scale, interpolation=InterpolationMode.BICUBIC)
        colours = [v2.RandomApply([v2.ColorJitter(0.4, 0.4, 0.2, 0.1)], 0.8), v2.RandomGrayscale(0.2)]
        return v2.Compose([crop, flip, *colours, v2.RandomApply([v2.GaussianBlur(9)], blurred), *more, *normalised])

    return view(224, (0.4, 1), 1.0), view(224, (0.4, 1), 0.1, v2.RandomSolarize(128, 0.2)), view(96, (0.05, 0.4), 0.5)


def loader(root, job, **options):
    import batchwell as bw

    steps = pipelines(job)
    if job == "classification":
        data, transforms = bw.open(root), [{"image": steps[0]}, {("image", "label"): steps[1]}]
    elif job == "timm":
        data, transforms = bw.open(root), {"image": steps[0]}
    elif job == "segmentation":
        data = bw.open({"image": "images/{id}.jpg", "mask": "masks/{id}.png"}, root=root, kinds={"mask": "mask"})
        transforms = {("image", "mask"): steps[0]}
    elif job == "detection":
        data, transforms = bw.open(root / "instances.json"), {("image", "boxes"): steps[0]}
    else:
        views = dict(zip(("image", "second", "local"), steps, strict=True))
        data, transforms = bw.open(root), bw.transforms.Views("image", views, repeat={"local": LOCAL_VIEWS})
    options = {"num_workers": WORKERS, **options}
    return bw.Loader(data, BATCHES[job], shuffle=True, transforms=transforms, to="torch", **options)


def ours(root, workload, job):
    batches = loader(root, job)
    next(iter(batches))
    if unfused := batches.stats()["unfused"]:
        raise RuntimeError(f"These steps were not fused: {unfused}")
    return lambda: (len(batch["image"]) for batch in batches)


class _Masked:
    """This is a Dataset of images and their masks."""

    def __init__(self, root, pipeline):
        self.root, self.pipeline, self.length = root, pipeline, len(os.listdir(root / "images"))

    def __len__(self):
        return self.length

    def __getitem__(self, row):
        from torchvision import tv_tensors

        image = Image.open(self.root / f"images/{row}.jpg").convert("RGB")
        return self.pipeline(image, tv_tensors.Mask(Image.open(self.root / f"masks/{row}.png")))


def dataloader_peer(root, workload, job, as_tensors=False):
    """Torchvision's own datasets and collation. Its reference scripts run the steps on PIL images or on tensors."""
    import torch
    from torchvision import datasets
    from torchvision.transforms import v2

    torch.set_num_threads(1)
    steps, stack = list(pipelines(job)), torch.utils.data.default_collate
    first = v2.ToImage() if as_tensors else v2.Identity()
    if job != "dino":
        steps[0] = v2.Compose([first, steps[0]])
    if job == "classification":
        data, collate = datasets.ImageFolder(root, steps[0]), lambda samples: steps[1](*stack(samples))
    elif job == "timm":
        data, collate = datasets.ImageFolder(root, steps[0]), stack
    elif job == "segmentation":
        data, collate = _Masked(root, steps[0]), stack
    elif job == "detection":
        data = datasets.CocoDetection(root / "images", root / "instances.json", transforms=steps[0])
        data, collate = datasets.wrap_dataset_for_transforms_v2(data), lambda samples: tuple(zip(*samples, strict=True))
    else:
        views = [*steps[:2], *steps[2:] * LOCAL_VIEWS]
        data, collate = (
            datasets.ImageFolder(root, v2.Compose([first, lambda image: [one(image) for one in views]])),
            stack,
        )
    options = {"num_workers": WORKERS, "persistent_workers": True, "collate_fn": collate}
    batches = torch.utils.data.DataLoader(data, BATCHES[job], shuffle=True, **options)
    return lambda: (len(targets) for _, targets in batches)
