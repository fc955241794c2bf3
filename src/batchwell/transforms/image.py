"""Finds the axes of images, defines the base of transforms that need them, and presents images to kernels."""

from __future__ import annotations

import contextlib
import copy
import dataclasses
import math
from abc import abstractmethod
from collections.abc import Mapping
from typing import ClassVar, cast

import numpy as np

from batchwell._native.arrays import Array, DType, Rows, Values
from batchwell.dataset.field import Field, channel_axis, summary
from batchwell.dataset.transform import ABSENT, Batch, BatchContext, Fields
from batchwell.errors import DataError
from batchwell.io.context import Encoded
from batchwell.transforms.base import ArrayOp, BindSite, EachField, FieldOp, FieldTransform, require_numbers
from batchwell.transforms.kernels import Real

_USUAL_AXES = ("hw", "hwc", "chw")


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
    usual = axes in _USUAL_AXES and ("c" not in axes or field.shape[axes.index("c")])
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


def fill_values(name: str, values: tuple[float, ...], field: Field) -> Array:
    """Return one value, or one for each channel, as kernels see them. Integer types drop fractions."""
    if len(values) not in (1, channel_count(field)):
        raise ValueError(
            f"{name} has {len(values)} values, but the field is {summary(field)}. Give one, or one a channel."
        )
    dtype = field.dtype
    limits = None if dtype.kind == "b" else np.finfo(dtype) if dtype.kind in "fc" else np.iinfo(dtype)
    least, most = (0, 1) if limits is None else (int(limits.min), int(limits.max))
    if not all(least <= value <= most for value in values):
        raise ValueError(f"{name}={values} is outside the range of {dtype}.")
    return np.array(values).astype(stored_type(dtype))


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


def _sizes(name: str, values: Values, field: Field) -> list[tuple[int, ...]]:
    """Return the height and width of each sample, without decoding any."""
    axes = image_axes(field, name)
    height, width = axes.index("h"), axes.index("w")
    return [one.size() if isinstance(one, Encoded) else (one.shape[height], one.shape[width]) for one in values]


class _Rearranged(FieldOp):
    """This operation runs another on unusual axes, such as "whc" or "cthw", by presenting each sample as planes."""

    def __init__(self, transform: ImageTransform, site: BindSite, axes: str) -> None:
        field = site.field
        others = [axis for axis, letter in enumerate(axes) if letter not in "hw"]
        sizes = [size for size in (field.shape[axis] for axis in others) if size is not None]
        if len(sizes) < len(others) or not (transform._per_plane or [axes[axis] for axis in others] in ([], ["c"])):
            raise ValueError(f"it needs one image a sample, with a fixed number of channels, not {summary(field)}.")
        order = [*others, axes.index("h"), axes.index("w")]
        planar = dataclasses.replace(field, shape=(math.prod(sizes), *image_size(field)), axes="chw")
        self._inner = transform._bind_image(dataclasses.replace(site, field=planar))
        result = self._inner.output
        assert result is not None
        # A transform that mixes channels may change their number.
        if sizes and not transform._per_plane:
            sizes = [result.shape[0] or 1]
        elif result.shape[0] != planar.shape[0]:
            raise ValueError(f"the axes {axes!r} have no channel. Put ChannelsFirst or ChannelsLast before it.")
        back = np.argsort(order).tolist()
        shape = (*sizes, *result.shape[1:])
        self.output = dataclasses.replace(result, shape=tuple(shape[axis] for axis in back), axes=axes)

        def to_planes(batch: Array) -> Array:
            moved = batch.transpose(0, *(axis + 1 for axis in order))
            return moved.reshape(len(batch), -1, *moved.shape[-2:])

        def from_planes(batch: Array) -> Array:
            return batch.reshape(len(batch), *sizes, *batch.shape[-2:]).transpose(0, *(axis + 1 for axis in back))

        self._before, self._after = ArrayOp(planar, to_planes), ArrayOp(self.output, from_planes)

    def __call__(self, values: Values, context: BatchContext) -> Values:
        return self._after(self._inner(self._before(values, context), context), context)


def frame_of(field: Field) -> Field | None:
    """Return one frame of a field that is a fixed number of images of a usual layout, such as "thwc"."""
    axes = field.axes or ""
    lead = len(axes.rstrip("hwc"))
    if not lead or len(axes) != len(field.shape) or set(axes[:lead]) & set("hwc") or not all(field.shape[:lead]):
        return None
    return with_usual_axes(dataclasses.replace(field, shape=field.shape[lead:], axes=axes[lead:]))


class EachFrame(FieldOp):
    """This operation runs `inner` on every frame of `field`. The frames of a sample draw alike, so they move alike."""

    def __init__(self, field: Field, inner: FieldOp) -> None:
        assert field.axes is not None
        assert inner.output is not None
        letters = field.axes.rstrip("hwc")
        self._field, self._inner, self._lead = field, inner, cast("tuple[int, ...]", field.shape[: len(letters)])
        shape, axes = self._lead + inner.output.shape, letters + (inner.output.axes or "")
        self.output: Field = dataclasses.replace(inner.output, shape=shape, axes=axes)

    def fuse(self, following: FieldOp) -> FieldOp | None:
        fused = self._inner.fuse(following._inner) if isinstance(following, EachFrame) else None
        return fused and EachFrame(self._field, fused)

    def __call__(self, values: Values, context: BatchContext) -> Values:
        count, depth, own = math.prod(self._lead), len(self._lead), copy.copy(context)
        own.positions, own.rows = context.positions.repeat(count), context.rows.repeat(count)
        frames: Values
        if isinstance(values, np.ndarray):
            frames = values.reshape(len(values) * count, *values.shape[1 + depth :])
        else:
            frames = [frame for sample in values for frame in sample.reshape(count, *sample.shape[depth:])]
        out = self._inner(frames, own)
        if isinstance(out, np.ndarray):
            return out.reshape(len(values), *self._lead, *out.shape[1:])
        samples = (np.stack(out[first : first + count]) for first in range(0, len(out), count))
        return [sample.reshape(*self._lead, *sample.shape[1:]) for sample in samples]


class ImageTransform(FieldTransform):
    """An image transform works on axes in any order, and keeps that order."""

    # Whether it treats all channels alike, so that any further axis, such as time, can count as channels.
    _per_plane: ClassVar[bool] = False
    # Whether it only moves whole pixels, and so can take complex values.
    _takes_complex: ClassVar[bool] = False

    def _bind_fields(self, fields: Fields, stream: str) -> EachField:
        if not self._changes_values and sum(field is not ABSENT for field in fields.values()) > 1:
            images = {name: with_usual_axes(field) for name, field in fields.items()}
            sizes = {name: image_size(image) for name, image in images.items() if image}
            self._require_aligned({name: size for name, size in sizes.items() if None not in size})
        return super()._bind_fields(fields, stream)

    def _require_aligned(self, sizes: Mapping[str, tuple[int | None, ...]], where: str = "") -> None:
        """Refuse fields of different sizes, in which shared draws would pick different pixels."""
        if len(set(sizes.values())) > 1:
            found = " and ".join(f"{name!r} has the size {size}" for name, size in sizes.items())
            raise DataError(
                f"{where}{found}, so {type(self).__name__} cannot keep them aligned. "
                "Resize both to one (height, width)."
            )

    def _check_aligned(self, batch: Batch, fields: Fields, rows: Rows) -> bool:
        if self._changes_values:
            return False
        for row, *sizes in zip(rows, *(_sizes(name, batch[name], fields[name]) for name in batch), strict=False):
            if len(set(sizes)) > 1:
                self._require_aligned(dict(zip(batch, sizes, strict=True)), f"Row {row}: ")
        return True

    def _bind_field(self, site: BindSite) -> FieldOp:
        axes = image_axes(site.field, site.name)
        site = dataclasses.replace(site, field=dataclasses.replace(site.field, axes=axes))
        require_numbers(site.field, "biufc" if self._takes_complex else "biuf")
        if axes in _USUAL_AXES:
            return self._bind_image(site)
        # Noise must differ from frame to frame, and an argument may have a value for each plane.
        if (frame := frame_of(site.field)) and not (self._per_plane and self._changes_values):
            with contextlib.suppress(*[ValueError] * self._per_plane):
                return EachFrame(site.field, self._bind_image(dataclasses.replace(site, field=frame)))
        return _Rearranged(self, site, axes)

    @abstractmethod
    def _bind_image(self, site: BindSite) -> FieldOp:
        """Return the operation for a numeric field whose axes are "hw", "hwc" or "chw"."""


def stored_type(dtype: DType) -> DType:
    """Return the type in which kernels see values of `dtype`."""
    if dtype.kind == "f":
        return np.dtype(np.float32 if dtype.itemsize <= 4 else np.float64)
    return np.dtype(np.uint8) if dtype.kind == "b" else dtype


def real_one(dtype: DType) -> Real:
    """Return 1 in the narrowest float type that holds every value of `dtype`. It tells kernels what to compute in."""
    one: Real = np.promote_types(stored_type(dtype), np.float32).type(1)
    return one


class ImageTable:
    """This table presents an array or a list of images to kernels that change them in place, in one call for either.

    Each of its `rows` has an image's address, channels, height and width. An array needs only its first image's.
    """

    def __init__(self, values: Values, field: Field) -> None:
        assert field.axes is not None
        self._dtype = field.dtype
        self._is_array = isinstance(values, np.ndarray)
        stored = stored_type(field.dtype)
        self._arrays = [
            np.require(array, stored, ["C", "A", "W"]) for array in ([values] if self._is_array else values)
        ]
        places = [field.axes.find(letter) + self._is_array if letter in field.axes else None for letter in "chw"]
        self.rows = np.array(
            [
                (array.ctypes.data, *(1 if place is None else array.shape[place] for place in places))
                for array in self._arrays
            ],
            np.int64,
        )
        # This tells kernels the type of the values.
        self.like = np.empty(0, stored)
        self.channels_last = field.axes == "hwc"

    def values(self) -> Values:
        """Return the images as they are now, in the form and type that they came in."""
        arrays = [array.astype(self._dtype, copy=False) for array in self._arrays]
        return arrays[0] if self._is_array else arrays
