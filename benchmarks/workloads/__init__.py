"""A module for each workload, with its data, Batchwell's task, its peers, its floor and its `ROWS`.

Their pixels are random crops of the photographs that scikit-image ships, so they compress and decode as photographs do.
"""

import io
from functools import cache
from importlib.resources import files

import numpy as np
from PIL import Image

PHOTOS = (
    "astronaut.png",
    "chelsea.png",
    "coffee.png",
    "ihc.png",
    "rocket.jpg",
    "motorcycle_left.png",
    "motorcycle_right.png",
    "hubble_deep_field.jpg",
)


@cache
def photos():
    return [Image.open(files("skimage") / "data" / name).convert("RGB") for name in PHOTOS]


def picture(rng, width, height):
    photo = photos()[rng.integers(len(PHOTOS))]
    zoom = min(photo.width / width, photo.height / height) * rng.uniform(0.6, 0.999)
    left = rng.uniform(0, photo.width - width * zoom)
    top = rng.uniform(0, photo.height - height * zoom)
    box = (left, top, left + width * zoom, top + height * zoom)
    return photo.resize((width, height), Image.BILINEAR, box=box, reducing_gap=2.0)


def pictures(rng, count, side, distinct=4000):
    pool = np.stack([np.asarray(picture(rng, side, side)) for _ in range(min(count, distinct))])
    return pool[rng.integers(len(pool), size=count)]


def encode(image, kind, **options):
    buffer = io.BytesIO()
    image.save(buffer, kind, **options)
    return buffer.getvalue()
