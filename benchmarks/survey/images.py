"""Cases about folders of images."""

import numpy as np
from PIL import Image
from torchvision.datasets import ImageFolder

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
    encoded = encode(photo(rng, 8, 8), "jpeg")
    for label in range(100):
        (root / f"n{label}").mkdir()
        for row in range(300):
            (root / f"n{label}/n{label}_{row}.jpg").write_bytes(encoded)
    return lambda: bw.open(root), lambda: ImageFolder(root)
