"""Cases about images in folders and archives, and the files that label them."""

import contextlib
import io
import json
import os
import shutil
import tarfile
import zipfile

import numpy as np
import pandas as pd
from PIL import Image
from pycocotools.coco import COCO
from torch.utils.data import DataLoader, random_split
from torchvision.datasets import ImageFolder
from torchvision.transforms import Compose, RandomHorizontalFlip, RandomResizedCrop, ToTensor

import batchwell as bw
from batchwell import transforms as T
from benchmarks.survey.cases import case, first_epoch, plain_epoch
from benchmarks.workloads import encode, photos


def photo(rng, width, height):
    """A photograph with a camera's noise, so that it is no easier to decode for having been enlarged."""
    whole = photos()[rng.integers(3)]
    pixels = np.asarray(whole.rotate(rng.uniform(-20, 20)).resize((width, height), Image.BICUBIC))
    return Image.fromarray((pixels + rng.normal(0, 3, pixels.shape)).clip(0, 255).astype("u1"))


def class_folders(root, rng, count, size, extension, **saving):
    paths = [root / "ab"[row % 2] / f"{row}.{extension}" for row in range(count)]
    for path in paths:
        path.parent.mkdir(parents=True, exist_ok=True)
        photo(rng, *size).save(path, **saving)
    return paths


def tiny_files(root, rng, names):
    encoded = encode(photo(rng, 8, 8), "jpeg")
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(encoded)


def resized(file, side):
    return np.asarray(Image.open(file).convert("RGB").resize((side, side), Image.BILINEAR))


def resizing_epoch(root, rng, count, size, extension, side, **saving):
    paths = class_folders(root, rng, count, size, extension, **saving)
    ours = first_epoch(root, 8, transforms={"image": [T.Resize((side, side))]})
    return ours, plain_epoch(lambda row: resized(paths[row], side), count, 8)


@case
def png_folder(root, rng):
    return resizing_epoch(root, rng, 32, (640, 480), "png", 224)


@case
def webp_folder(root, rng):
    return resizing_epoch(root, rng, 32, (640, 480), "webp", 224)


@case
def progressive_jpeg_folder(root, rng):
    return resizing_epoch(root, rng, 32, (640, 480), "jpg", 224, progressive=True, quality=90)


@case
def camera_jpeg_folder(root, rng):
    return resizing_epoch(root, rng, 4, (4000, 3000), "jpg", 224, quality=92)


@case
def tiny_png_folder(root, rng):
    return resizing_epoch(root, rng, 600, (32, 32), "png", 32)


@case
def tiff_folder(root, rng):
    return resizing_epoch(root, rng, 64, (256, 256), "tif", 224)


@case
def image_by_index(root, rng):
    paths = class_folders(root, rng, 600, (32, 32), "jpg")
    data = bw.open(root)
    plain = plain_epoch(lambda row: np.asarray(Image.open(paths[row]).convert("RGB")), 600, 8)
    return plain_epoch(lambda row: data[row]["image"], 600, 8), plain


@case
def open_class_folders(root, rng):
    tiny_files(root, rng, [f"n{label}/n{label}_{row}.jpg" for label in range(100) for row in range(300)])
    return lambda: bw.open(root), lambda: ImageFolder(root)


@case
def glob_of_images(root, rng):
    tiny_files(root, rng, [f"n{row % 20}/{row}.jpg" for row in range(10000)])
    return lambda: bw.open(f"{root}/*/*.jpg"), lambda: [path.parent.name for path in sorted(root.glob("*/*.jpg"))]


@case
def open_csv_of_images(root, rng):
    names = [f"{row:06}.jpg" for row in range(20000)]
    tiny_files(root / "images", rng, names)
    pd.DataFrame({"file": names, "label": rng.choice(["cat", "dog"], len(names))}).to_csv(root / "t.csv", index=False)

    def plain():
        table = pd.read_csv(root / "t.csv")
        is_whole = all(os.path.exists(f"{root}/images/{name}") for name in table["file"])
        return is_whole, pd.factorize(table["label"], sort=True)

    return lambda: bw.open(root / "t.csv", root=root / "images"), plain


@case
def open_coco(root, rng):
    names = [f"{row:06}.jpg" for row in range(5000)]
    tiny_files(root / "train", rng, names)
    images = [{"id": row, "file_name": name, "width": 8, "height": 8} for row, name in enumerate(names)]
    objects = [
        {"id": number, "image_id": number % 5000, "category_id": number % 80, "bbox": box, "area": 4.0, "iscrowd": 0}
        for number, box in enumerate(rng.uniform(1, 4, (35000, 4)).round(2).tolist())
    ]
    categories = [{"id": number, "name": f"class {number}"} for number in range(80)]
    path = root / "instances_train.json"
    path.write_text(json.dumps({"images": images, "annotations": objects, "categories": categories}))

    def plain():
        with contextlib.redirect_stdout(io.StringIO()):
            return COCO(path)

    return lambda: bw.open(path, root=root / "train"), plain


@case
def zip_of_images(root, rng):
    class_folders(root / "images", rng, 600, (64, 64), "jpg")
    path = shutil.make_archive(root / "images", "zip", root / "images")

    def plain():
        with zipfile.ZipFile(path) as archive:
            names = [name for name in archive.namelist() if name.endswith(".jpg")]
            return plain_epoch(lambda row: resized(io.BytesIO(archive.read(names[row])), 32), len(names), 32)()

    return first_epoch(path, 32, transforms={"image": [T.Resize((32, 32))]}), plain


@case
def tar_shards(root, rng):
    paths = [root / f"shard-{shard}.tar" for shard in range(4)]
    for path in paths:
        with tarfile.open(path, "w") as archive:
            for row in range(200):
                for suffix, content in (("jpg", encode(photo(rng, 64, 64), "jpeg")), ("cls", b"%d" % (row % 10))):
                    member = tarfile.TarInfo(f"{path.stem}-{row}.{suffix}")
                    member.size = len(content)
                    archive.addfile(member, io.BytesIO(content))

    def plain():
        for path in paths:
            with tarfile.open(path) as archive:
                for member in archive:
                    content = archive.extractfile(member).read()
                    resized(io.BytesIO(content), 32) if member.name.endswith(".jpg") else int(content)

    return first_epoch(paths, 32, transforms={"jpg": [T.Resize((32, 32))]}), plain


@case
def recipe_with_holdout(root, rng):
    class_folders(root / "images", rng, 300, (128, 96), "jpg")
    steps = [{"RandomResizedCrop": 64}, "RandomHorizontalFlip", "ToFloat", "ChannelsFirst"]
    section = {"batch_size": 32, "num_workers": 0, "to": "torch", "transforms": {"image": steps}}
    recipe = {"data": {"source": "images"}, "holdout": {"fraction": 0.2}, "train": section, "val": section}
    (root / "recipe.yaml").write_text(json.dumps(recipe))

    def ours():
        loaded = bw.Recipe.load(root / "recipe.yaml")
        return [sum(1 for _ in loaded.loader(name)) for name in ("train", "val")]

    def plain():
        pipeline = Compose([RandomResizedCrop(64), RandomHorizontalFlip(), ToTensor()])
        parts = random_split(ImageFolder(root / "images", pipeline), [0.8, 0.2])
        return [sum(1 for _ in DataLoader(part, 32, shuffle=True)) for part in parts]

    return ours, plain
