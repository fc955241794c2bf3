"""Describes the samples of one field, and works on a batch of them, whether it is an array or a list."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from operator import attrgetter
from typing import Any

import numpy as np

from batchwell._native.arrays import Array, DType, Rows, Values
from batchwell._native.buffers import SMALLEST_POOLED, gather
from batchwell.codecs.encoded import Encoded
from batchwell.io.context import ReadContext

TEXT: DType = np.dtype(str)
# Larger whole numbers may be rounded in a float64.
LARGEST_EXACT_INTEGER = 1 << 53
PICTURE_KINDS, POINT_KINDS = ("image", "mask"), ("boxes", "keypoints")
# Time is the first axis of these.
TIMED_KINDS = ("audio", "video")
KINDS = PICTURE_KINDS + POINT_KINDS + TIMED_KINDS
# The ways to fill the steps past an end, other than with a number. They are those of `np.pad`.
FILL_MODES = ("edge", "reflect", "wrap")
# A field that is named by one of these words is a mask.
MASK_WORDS = "(mask|seg|segmentation|trimap)s?|gt|ground_?truth"


@dataclass(frozen=True, repr=False)
class Field:
    """Describes one sample of a column of a dataset.

    `shape` has None on an axis that varies. `axes` names the axes, a letter each. `kind` is "image", "mask", "boxes",
    "keypoints", "audio", "video" or None. Either `classes[label]` is a label's name, or `classes` is None. The dtype of
    text is `numpy.dtype(str)`. In a mirrored image, keypoint `i` of an object is what was its keypoint `flip_idx[i]`;
    it is empty if the objects differ in that. If the samples are the rows of a matrix, `columns` may name its columns.
    `rate` is the samples or frames in a second of audio or video, or None if that varies.
    """

    dtype: DType
    shape: tuple[int | None, ...]
    axes: str | None = None
    kind: str | None = None
    classes: tuple[str, ...] | None = None
    flip_idx: tuple[int, ...] | None = None
    # Fields are hashed for each batch, and there may be 60,000 of these.
    columns: tuple[str, ...] | None = dataclasses.field(default=None, hash=False)
    rate: float | None = None

    def __repr__(self) -> str:
        return f"Field({summary(self)})"


def is_text(field: Field) -> bool:
    return field.dtype.kind == "U"


def marks_name(name: object) -> str:
    """Return the name of the field that marks the real steps of the field `name`."""
    return f"{name}_valid"


def check_points(name: object, field: Field) -> None:
    """Refuse boxes or keypoints whose samples are not rows of coordinates."""
    is_boxes = field.kind == "boxes"
    fits = field.shape[1:] == (4,) if is_boxes else len(field.shape) > 1 and field.shape[-1] in (2, 3)
    if not fits or field.dtype.kind not in "iuf":
        wanted = (
            "(left, top, right, bottom) for each box" if is_boxes else "(x, y) or (x, y, visibility) for each point"
        )
        raise ValueError(f"{name!r} is {summary(field)}, but {field.kind} need a row of {wanted}, in pixels.")


def fixed_shape(field: Field) -> tuple[int, ...] | None:
    """Return the sample shape if a batch of this field is one array, and None if it is a list."""
    if field.dtype.kind in "UO" or None in field.shape:
        return None
    return tuple(size for size in field.shape if size is not None)


def fits(shape: tuple[int, ...], field: Field) -> bool:
    """Tell whether a sample of the field may have this shape."""
    return shape == field.shape or (
        len(shape) == len(field.shape)
        and all(size in (None, actual) for size, actual in zip(field.shape, shape, strict=True))
    )


def can_hold(dtype: DType, number: object) -> bool:
    """Tell whether a type keeps a number such as a fill. Floats may round it."""
    with np.errstate(all="ignore"):
        return dtype.kind in "fc" or (dtype.kind in "biu" and bool(np.array(number).astype(dtype) == number))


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
    if field.columns is not None:
        words.append(f"{len(field.columns):,} named columns")
    if field.rate is not None:
        words.append(f"at {field.rate:g} a second")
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


def no_values(field: Field) -> Values:
    shape = fixed_shape(field)
    return [] if shape is None else np.empty((0, *shape), field.dtype)


def owned(sample: Any) -> Any:
    """Return a sample that can be changed without changing `sample`."""
    if isinstance(sample, np.ndarray):
        return np.array(sample, sample.dtype.newbyteorder("="), order="C")
    if type(sample) is dict:
        return {key: owned(item) for key, item in sample.items()}
    return [owned(item) for item in sample] if isinstance(sample, list) else sample


def all_owned(samples: Collection[Any]) -> list[Any]:
    """Return `owned` of each sample, with no Python for each where all are text or all are plain arrays."""
    kinds = set(map(type, samples))
    if kinds == {np.ndarray} and all(dtype.isnative for dtype in set(map(attrgetter("dtype"), samples))):
        return list(map(np.ndarray.copy, samples))
    return list(samples if kinds == {str} else map(owned, samples))


def pick(values: Values, rows: Rows, context: ReadContext) -> Values:
    """Copy the samples at `rows`."""
    if isinstance(values, np.ndarray):
        # For a small batch, NumPy's call costs less than a kernel's.
        if values.flags.c_contiguous and values.dtype.isnative and len(rows) * values.strides[0] < SMALLEST_POOLED:
            return values.take(rows, 0)
        out = context.empty((len(rows), *values.shape[1:]), values.dtype.newbyteorder("="))
        gather(values, rows, out)
        return out
    return all_owned(list(map(values.__getitem__, rows.tolist())))


def stack(samples: Sequence[Array], context: ReadContext) -> Array:
    """Join samples of one shape and type."""
    return np.stack(samples, out=context.empty((len(samples), *samples[0].shape), samples[0].dtype))


def decoded(values: Values, field: Field, context: ReadContext) -> Values:
    """Decode whichever samples are still `Encoded`."""
    if not isinstance(values, list):
        return values
    # An abstract class is slow to ask about each sample.
    kinds = {kind for kind in set(map(type, values)) if issubclass(kind, Encoded)}
    if not kinds:
        return values
    places = [place for place, sample in enumerate(values) if type(sample) in kinds]
    with context.decoding():
        images = values[places[0]].decoder.decode([values[place] for place in places], context)
    if len(places) < len(values):
        by_place = dict(zip(places, images, strict=True))
        images = [by_place.get(place, sample) for place, sample in enumerate(values)]
    if fixed_shape(field) is None:
        return list(images)
    return images if isinstance(images, np.ndarray) else stack(images, context)


def bytes_of_each(samples: Collection[Any]) -> Iterator[int]:
    """Return `size_of` each sample, with no Python for each where all are text, arrays or encoded."""
    kinds = set(map(type, samples))
    if kinds == {str}:
        return map(len, samples)
    if kinds == {np.ndarray}:
        return map(attrgetter("nbytes"), samples)
    return map(attrgetter("data.nbytes") if all(issubclass(kind, Encoded) for kind in kinds) else size_of, samples)


def size_of(values: object) -> int:
    """Count the bytes of data in an array, a list of samples, or any nesting of them."""
    if isinstance(values, np.ndarray):
        return values.nbytes
    if isinstance(values, Encoded):
        return values.data.nbytes
    if isinstance(values, dict):
        values = list(values.values())
    if isinstance(values, list | tuple):
        return sum(bytes_of_each(values))
    return len(values) if isinstance(values, str | bytes) else 0
