"""Holds what the transforms share that call Python code on one sample at a time."""

from __future__ import annotations

from collections.abc import Callable, Collection
from typing import Any, TypeVar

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
        pixels = pixels.squeeze(axes.index("c"))
        axes = axes.replace("c", "")
    return pixels if axes == wanted else pixels.transpose([axes.index(letter) for letter in wanted])


def to_pillow(pixels: Array, axes: str) -> object:
    from PIL import Image

    is_grey = "c" not in axes or pixels.shape[axes.index("c")] == 1
    return Image.fromarray(in_order(pixels, axes, "hw" if is_grey else "hwc"))


def as_sample(result: object) -> object:
    """Return a result as one value of a field. Collation would take a list for several fields."""
    if result is None:
        raise TypeError("The function of PerSample returned None. It must return the changed sample.")
    if not isinstance(result, list | tuple):
        return result
    # NumPy would make floats of an empty list of token ids.
    return np.asarray(result) if result else np.empty(0, np.int64)


def map_samples(convert: Callable[[Any], T], samples: Collection[Any], note: Callable[[int], str]) -> list[T]:
    """Call `convert` on each sample. An error gains the `note` for its sample's index."""
    results: list[T] = []
    try:
        results.extend(map(convert, samples))
        # `extend` takes that for the end of the samples.
        if len(results) < len(samples):
            raise RuntimeError("The code raised StopIteration.")
    except Exception as error:
        error.add_note(note(len(results)))
        raise
    return results


def each_sample(
    convert: Callable[[Any], T], name: str, context: BatchContext, samples: Collection[Any] | None = None
) -> list[T]:
    """Call `convert` on each of a batch's samples, or with its index. An error names the transform and the row."""
    samples = range(len(context.positions)) if samples is None else samples
    return map_samples(
        convert, samples, lambda index: f"Raised in {name}, at row {context.rows[index]} of the dataset."
    )
