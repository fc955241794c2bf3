"""Describes values that users' code made."""

from __future__ import annotations

from typing import Any

import numpy as np

from batchwell.dataset.field import TEXT, Field, shared_shape
from batchwell.transforms.collate import is_nested

OBJECTS = Field(np.dtype(object), ())


def _kept_axes(before: Field, shape: tuple[int | None, ...]) -> str | None:
    """The old axes, unless the new shape suggests that the channels moved."""
    if before.axes is None or len(shape) != len(before.shape):
        return None
    if "c" not in before.axes:
        return before.axes
    channel = before.axes.index("c")
    others_same = all(
        size == old for axis, (size, old) in enumerate(zip(shape, before.shape, strict=True)) if axis != channel
    )
    return before.axes if shape[channel] == before.shape[channel] or (others_same and None not in shape) else None


def infer_field(values: Any, before: Field | None) -> Field:
    """The field of a batch's values. Its kind, and where they still fit its axes and classes, carry over."""
    if isinstance(values, np.ndarray) and values.ndim:
        dtype, shape = values.dtype, values.shape[1:]
    elif not isinstance(values, list) or not values or is_nested(values):
        return OBJECTS
    elif all(isinstance(sample, np.ndarray) for sample in values):
        if len({(sample.dtype, sample.ndim) for sample in values}) > 1:
            return OBJECTS
        shape = shared_shape(sample.shape for sample in values)
        dtype = values[0].dtype
    else:
        return Field(TEXT, ()) if all(isinstance(sample, str) for sample in values) else OBJECTS
    if before is None:
        return Field(dtype, shape)
    same = dtype == before.dtype and shape == before.shape
    return Field(dtype, shape, _kept_axes(before, shape), before.kind, before.classes if same else None)
