"""Small images and tables for the tests of image sources."""

import io

import numpy as np
from PIL import Image

import batchwell as bw


def png(value):
    """A 2 by 2 grey image, whose value shows which file was read."""
    file = io.BytesIO()
    Image.fromarray(np.full((2, 2), value % 256, np.uint8)).save(file, "PNG")
    return file.getvalue()


def make_images(root, *names):
    """Each file's pixels are its place in `names`."""
    for value, name in enumerate(names):
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(png(value))
    return root


def open_text(folder, text, name="labels.csv", /, **options):
    (folder / name).write_bytes(text if isinstance(text, bytes) else text.encode())
    return bw.open(folder / name, **options)


def values(data, name):
    """A field as a list, with each image as its first pixel."""
    found = data.select(name)[:][name]
    if data.fields[name].kind:
        return [int(image.flat[0]) for image in found]
    return found if isinstance(found, list) else found.tolist()


def contents(data):
    return {name: (field, values(data, name)) for name, field in data.fields.items()}
