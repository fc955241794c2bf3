"""Describes what the samples of one field are."""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from batchwell._native.arrays import DType

TEXT: DType = np.dtype(str)
KINDS = ("image", "mask")


@dataclass(frozen=True, repr=False)
class Field:
    """A field describes one sample of a column of a dataset.

    `shape` has None on an axis that varies. `axes` names the axes, a letter each. `kind` is "image", "mask" or None.
    Either `classes[label]` is a label's name, or `classes` is None. The dtype of text is `numpy.dtype(str)`.
    """

    dtype: DType
    shape: tuple[int | None, ...]
    axes: str | None = None
    kind: str | None = None
    classes: tuple[str, ...] | None = None

    def __repr__(self) -> str:
        return f"Field({summary(self)})"


def is_text(field: Field) -> bool:
    return field.dtype.kind == "U"


def fixed_shape(field: Field) -> tuple[int, ...] | None:
    """Return the sample shape if a batch of this field is one array, and None if it is a list."""
    if field.dtype.kind in "UO" or None in field.shape:
        return None
    return tuple(size for size in field.shape if size is not None)


def shared_shape(shapes: Iterable[tuple[int | None, ...]]) -> tuple[int | None, ...]:
    """Return the shape that covers several of one rank, with None on each axis where they differ."""
    return tuple(sizes[0] if len(set(sizes)) == 1 else None for sizes in zip(*shapes, strict=True))


def sample_bytes(field: Field) -> int | None:
    shape = fixed_shape(field)
    return None if shape is None else math.prod(shape) * field.dtype.itemsize


def summary(field: Field) -> str:
    """Describe a field in a few words, such as `uint8 (3, 32, 32) chw image`."""
    words = ["text" if is_text(field) else str(field.dtype), str(field.shape), field.axes, field.kind]
    if field.classes is not None:
        words.append(f"{len(field.classes):,} classes")
    return " ".join(word for word in words if word)


def channel_axis(field: Field, name: str) -> int | None:
    """Return the axis named c, else the one end axis of size 1, 3 or 4, or None if samples have no channels."""
    if field.axes is not None:
        return field.axes.index("c") if "c" in field.axes else None
    if len(field.shape) < 3:
        return None
    ends = [axis for axis in (0, 2) if field.shape[axis] in (1, 3, 4)] if len(field.shape) == 3 else []
    if len(ends) != 1:
        raise ValueError(
            f"The shape {field.shape} of {name!r} does not show which axis holds the channels. "
            f"Name its axes when opening the data, such as axes={{{name!r}: 'hwc'}} or 'chw'."
        )
    return ends[0]
