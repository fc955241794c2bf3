"""Torchvision's recipe for segmentation, on imagenet's JPEGs with palette masks."""

import json
import os

import numpy as np
from PIL import Image, ImageDraw

import batchwell as bw
from benchmarks.pasted import PastedTask, normalize, on_images, torchvision_row
from benchmarks.peers import per_sample
from benchmarks.rows import generated
from benchmarks.workloads import imagenet

BATCH = 16


@generated("objects")
def data(out, rng):
    """Give each photograph one to thirteen objects, as a palette PNG and in COCO JSON."""
    images, annotations = [], []
    (out / "images").mkdir()
    (out / "masks").mkdir()
    for row, path in enumerate(sorted(imagenet.data.build(out.parent).glob("*/*.JPEG"))):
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


def pipeline():
    import torch
    from torchvision import tv_tensors
    from torchvision.transforms import v2

    crop = v2.RandomCrop(512, pad_if_needed=True, fill={tv_tensors.Mask: 255, "others": 0})
    types = {tv_tensors.Image: torch.float32, tv_tensors.Mask: torch.int64, "others": None}
    moves = [v2.ScaleJitter((512, 512), (0.5, 2.0)), crop, v2.RandomHorizontalFlip()]
    return v2.Compose([*moves, v2.ToImage(), v2.ToDtype(types, scale=True), normalize(), v2.ToPureTensor()])


def task(root):
    dataset = bw.open({"image": "images/{id}.jpg", "mask": "masks/{id}.png"}, root=root, kinds={"mask": "mask"})
    return PastedTask(dataset, batch_size=BATCH, transforms={("image", "mask"): pipeline()})


def torch_peer(root, as_tensors):
    from torchvision import tv_tensors

    augment = on_images(pipeline(), as_tensors)

    def sample(row):
        image = Image.open(root / f"images/{row}.jpg").convert("RGB")
        return augment(image, tv_tensors.Mask(Image.open(root / f"masks/{row}.png")))

    return per_sample(imagenet.LENGTH, sample, BATCH)


ROWS = {"segmentation": torchvision_row(data, task, torch_peer)}
