"""Holds what the transforms share that call Python code on one sample at a time."""

from __future__ import annotations

from collections.abc import Callable
from typing import TypeVar

import numpy as np

from batchwell._native.arrays import Array
from batchwell.dataset.field import Field
from batchwell.transforms.axes import channel_count, with_usual_axes
from batchwell.transforms.transform import BatchContext

T = TypeVar("T")


def pillow_axes(field: Field) -> str | None:
    """Return the field's axes, if Pillow can hold its samples."""
    image = with_usual_axes(field)
    if image is None or image.axes is None:
        return None
    channels = channel_count(image) or 0
    modes = ("uint8", "bool", "uint16", "int32", "float32") if channels == 1 else ("uint8",)
    return image.axes if channels <= 4 and field.dtype.name in modes else None


def in_order(pixels: Array, axes: str, wanted: str) -> Array:
    """Return a view of an image with its axes in another order. A lone channel's axis comes and goes as needed."""
    if "c" in wanted and "c" not in axes:
        pixels, axes = pixels[..., None], axes + "c"
    elif "c" in axes and "c" not in wanted:
        pixels, axes = pixels.squeeze(axes.index("c")), axes.replace("c", "")
    return pixels if axes == wanted else pixels.transpose([axes.index(letter) for letter in wanted])


def to_pillow(pixels: Array, axes: str) -> object:
    from PIL import Image

    is_grey = "c" not in axes or pixels.shape[axes.index("c")] == 1
    return Image.fromarray(in_order(pixels, axes, "hw" if is_grey else "hwc"))


def as_sample(result: object) -> object:
    """Return a result as one value of a field. Collation would take a list for several fields."""
    if result is None:
        raise TypeError("The function of PerSample returned None. It must return the changed sample.")
    return np.asarray(result) if isinstance(result, list | tuple) else result


def each_sample(convert: Callable[[int], T], name: str, context: BatchContext) -> list[T]:
    """Call `convert` with each sample's index. An error gains a note with the transform's `name` and the row."""
    results = []
    for index in range(len(context.positions)):
        try:
            results.append(convert(index))
        except Exception as error:
            error.add_note(f"Raised in {name}, at row {context.rows[index]} of the dataset.")
            raise
    return results
