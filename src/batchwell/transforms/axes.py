"""Finds the height, the width and the channels among the axes of an image field."""

from __future__ import annotations

import dataclasses

import numpy as np

from batchwell._native.arrays import Rows, Values
from batchwell.codecs.encoded import Encoded
from batchwell.dataset.field import Field, channel_axis, summary

USUAL_AXES = ("hw", "hwc", "chw")


def image_axes(field: Field, name: str) -> str:
    """Return a letter for each axis of an image field: its own, or those that its shape implies."""
    if field.dtype.kind not in "biufc" or len(field.shape) < 2:
        raise ValueError(f"it needs numbers with a height and a width, but the field is {summary(field)}.")
    if field.axes is None:
        return {None: "hw", 0: "chw", 2: "hwc"}[channel_axis(field, name)]
    if len(field.axes) != len(field.shape):
        raise ValueError(f"the axes {field.axes!r} do not fit the shape {field.shape}.")
    if "h" not in field.axes or "w" not in field.axes:
        raise ValueError(f"the axes {field.axes!r} have no h and w. Name them with axes= when opening the data.")
    return field.axes


def with_usual_axes(field: Field) -> Field | None:
    """Return the field with its axes named, if it is an image of a usual layout with a fixed number of channels."""
    try:
        axes = image_axes(field, "")
    except ValueError:
        return None
    usual = axes in USUAL_AXES and ("c" not in axes or field.shape[axes.index("c")])
    return dataclasses.replace(field, axes=axes) if usual else None


def channel_count(field: Field) -> int | None:
    """Return the number of channels of a field whose axes are named, or None if it varies."""
    assert field.axes is not None
    return field.shape[field.axes.index("c")] if "c" in field.axes else 1


def require_grey_or_rgb(field: Field) -> None:
    if channel_count(field) not in (1, 3):
        raise ValueError(
            f"it needs 1 or 3 channels, but the field is {summary(field)}. "
            "Open images with mode='RGB' or 'L', or check the field's axes."
        )


def image_size(field: Field) -> tuple[int | None, int | None]:
    """Return the height and width of a field whose axes are named."""
    assert field.axes is not None
    return field.shape[field.axes.index("h")], field.shape[field.axes.index("w")]


def resized(field: Field, height: int | None, width: int | None) -> Field:
    """Return a field whose axes are named, with another height and width."""
    assert field.axes is not None
    sizes = {"h": height, "w": width}
    shape = tuple(sizes.get(letter, size) for letter, size in zip(field.axes, field.shape, strict=True))
    return dataclasses.replace(field, shape=shape)


def sample_sizes(values: Values, field: Field) -> Rows | None:
    """Return the height and width of each sample without decoding any, or None if the field is not of images."""
    try:
        axes = image_axes(field, "")
    except ValueError:
        return None
    height, width = axes.index("h"), axes.index("w")
    if isinstance(values, np.ndarray):
        return np.tile(np.array([values.shape[1 + height], values.shape[1 + width]], np.int64), (len(values), 1))
    sizes = [
        sample.size()[-2:] if isinstance(sample, Encoded) else (sample.shape[height], sample.shape[width])
        for sample in values
    ]
    return np.array(sizes, np.int64)


def frame_of(field: Field) -> Field | None:
    """Return one frame of a video, or of a field that is a fixed number of images of a usual layout, such as "thwc"."""
    axes = field.axes or ""
    lead = len(axes.rstrip("hwc"))
    is_counted = field.kind == "video" or all(field.shape[:lead])
    if not (lead and is_counted) or len(axes) != len(field.shape) or set(axes[:lead]) & set("hwc"):
        return None
    return with_usual_axes(dataclasses.replace(field, shape=field.shape[lead:], axes=axes[lead:]))
