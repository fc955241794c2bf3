"""Defines the base of the transforms of images, and presents images to kernels."""

from __future__ import annotations

import copy
import dataclasses
import itertools
import math
from abc import abstractmethod
from collections.abc import Mapping
from typing import Any, ClassVar

import numpy as np

from batchwell._native.arrays import Array, DType, Rows, Values
from batchwell.codecs.encoded import Encoded
from batchwell.codecs.video.frames import Clip
from batchwell.dataset.field import POINT_KINDS, Field, check_points, decoded, summary
from batchwell.errors import DataError, RowError, listing
from batchwell.transforms.axes import (
    USUAL_AXES,
    channel_count,
    frame_of,
    image_axes,
    image_size,
    sample_sizes,
    with_usual_axes,
)
from batchwell.transforms.base import (
    ArrayOp,
    BindSite,
    EachField,
    FieldOp,
    FieldTransform,
    ObjectStep,
    changed_fields,
    require_numbers,
)
from batchwell.transforms.kernels import Real
from batchwell.transforms.points import moved_points, moved_type
from batchwell.transforms.transform import Batch, BatchContext, Fields

_ANY_MASK = Field(np.dtype(np.uint8), (None, None), "hw", "mask")


def fill_values(name: str, values: tuple[float, ...], field: Field) -> Array:
    """Return one value, or one for each channel, as kernels see them. Integer types drop fractions."""
    if len(values) not in (1, channel_count(field)):
        raise ValueError(
            f"{name} has {len(values)} values, but the field is {summary(field)}. Give one, or one a channel."
        )
    dtype = field.dtype
    least, most = 0, 1
    if dtype.kind != "b":
        limits = np.finfo(dtype) if dtype.kind in "fc" else np.iinfo(dtype)
        least, most = int(limits.min), int(limits.max)
    if not all(least <= value <= most for value in values):
        raise ValueError(f"{name}={values} is outside the range of {dtype}.")
    return np.array(values).astype(stored_type(dtype))


class _Rearranged(FieldOp):
    """Runs another operation on unusual axes, such as "whc" or "cthw", by presenting each sample as planes."""

    def __init__(self, transform: ImageTransform, site: BindSite, axes: str) -> None:
        field = site.field
        others = [axis for axis, letter in enumerate(axes) if letter not in "hw"]
        sizes = [size for size in (field.shape[axis] for axis in others) if size is not None]
        if len(sizes) < len(others) or not (transform.per_plane or [axes[axis] for axis in others] in ([], ["c"])):
            raise ValueError(f"it needs one image a sample, with a fixed number of channels, not {summary(field)}.")
        order = [*others, axes.index("h"), axes.index("w")]
        planar = dataclasses.replace(field, shape=(math.prod(sizes), *image_size(field)), axes="chw")
        self._inner = transform.bind_image(dataclasses.replace(site, field=planar))
        result = self._inner.output
        assert result is not None
        # A transform that mixes channels may change their number.
        if sizes and not transform.per_plane:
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


class EachFrame(FieldOp):
    """Runs `inner` on every frame of `field`. The frames of a sample draw alike, so they move alike."""

    def __init__(self, field: Field, inner: FieldOp) -> None:
        assert field.axes is not None
        assert inner.output is not None
        letters = field.axes.rstrip("hwc")
        self._field, self.inner, self._depth = field, inner, len(letters)
        shape = field.shape[: self._depth] + inner.output.shape
        axes = letters + (inner.output.axes or "")
        self.output: Field = dataclasses.replace(inner.output, shape=shape, axes=axes)
        self.takes_encoded = inner.takes_encoded

    def fuse(self, following: FieldOp) -> FieldOp | None:
        fused = self.inner.fuse(following.inner) if isinstance(following, EachFrame) else None
        return fused and EachFrame(self._field, fused)

    def _frames(self, values: Values, context: BatchContext) -> tuple[Values, list[tuple[int, ...]]]:
        """Return the frames of all the samples, and each sample's leading shape. A clip's are not yet converted."""
        depth = self._depth
        if isinstance(values, np.ndarray):
            leading = values.shape[1 : 1 + depth]
            return values.reshape(len(values) * math.prod(leading), *values.shape[1 + depth :]), [leading] * len(values)
        frames, shapes = list[Any](), []
        for sample in values:
            if isinstance(sample, Clip):
                frames += sample.frames()
                shapes.append(sample.size()[:1])
            else:
                (array,) = decoded([sample], self._field, context) if isinstance(sample, Encoded) else [sample]
                shapes.append(array.shape[:depth])
                frames += list(array.reshape(math.prod(shapes[-1]), *array.shape[depth:]))
        return frames, shapes

    def __call__(self, values: Values, context: BatchContext) -> Values:
        frames, shapes = self._frames(values, context)
        counts = list(map(math.prod, shapes))
        with context.with_samples(context.positions.repeat(counts), context.rows.repeat(counts)):
            out = self.inner(frames, context)
        if isinstance(out, np.ndarray) and None not in self.output.shape[: self._depth]:
            return out.reshape(len(values), *shapes[0], *out.shape[1:])
        edges = itertools.pairwise(itertools.accumulate(counts, initial=0))
        samples = (np.asarray(out[start:stop]) for start, stop in edges)
        return [sample.reshape(*shape, *sample.shape[1:]) for sample, shape in zip(samples, shapes, strict=True)]


class ImageTransform(FieldTransform):
    """A transform of images, which works on axes in any order and keeps that order."""

    # Whether it treats all channels alike, so that any further axis, such as time, can count as channels.
    per_plane: ClassVar[bool] = False
    # Whether it only moves whole pixels, and so can take complex values.
    takes_complex: ClassVar[bool] = False

    def __init_subclass__(cls) -> None:
        cls.moves_pixels = not cls.changes_values

    def bind_fields(self, fields: Fields, stream: str) -> EachField:
        points = {name: field for name, field in fields.items() if field.kind in POINT_KINDS}
        if len(points) == len(fields):
            raise ValueError(
                f"{type(self).__name__} changes an image, and {listing(points)} can only follow one. Put it in the "
                f"same key, as in {('image', *points)}."
            )
        pictures = changed_fields(fields)
        if self.moves_pixels and len(pictures) > 1:
            images = {name: with_usual_axes(field) for name, field in pictures.items()}
            sizes = {name: image_size(image) for name, image in images.items() if image}
            self.require_aligned({name: size for name, size in sizes.items() if None not in size})
        op = super().bind_fields(fields, stream)
        if self.changes_values or not points or op.outputs is None:
            return op
        moved = {name: dataclasses.replace(field, dtype=moved_type(field)) for name, field in points.items()}
        step = self._following(next(iter(pictures), ""), points, stream)
        return EachField(fields, op.ops, {**op.outputs, **moved}, [step])

    def _following(self, lead: str, points: Fields, stream: str) -> ObjectStep:
        """Return the step that moves boxes and keypoints. It draws and plans as a mask of the picture `lead` would."""
        for name, field in points.items():
            check_points(name, field)
        if getattr(self, "padding_mode", "constant") != "constant":
            raise ValueError(
                f"{type(self).__name__} would show objects again in its padding, with nothing for them in "
                f"{listing(points)}. Use padding_mode='constant'."
            )
        unfilled = copy.copy(self)
        vars(unfilled)["fill"] = (0.0,)
        geometry = unfilled.bind_image(BindSite(lead, _ANY_MASK, stream))

        def follow(batch: Batch, sizes: Rows | None, context: BatchContext) -> Rows | None:
            if sizes is None:
                raise ValueError(f"{listing(points)} cannot follow {lead!r}, which is not an image.")
            maps = geometry.point_maps(sizes, context)
            batch |= {name: moved_points(batch[name], field, maps) for name, field in points.items()}
            return maps[-1].sizes if maps else sizes

        return follow

    def require_aligned(self, sizes: Mapping[str, tuple[int | None, ...]], row: int | None = None) -> None:
        """Refuse fields of different sizes, in which shared draws would pick different pixels."""
        if len(set(sizes.values())) > 1:
            clauses = " and ".join(f"{name!r} has the size {size}" for name, size in sizes.items())
            cause = (
                f"{clauses}, so {type(self).__name__} cannot keep them aligned. "
                "Resize both to one (height, width), or leave one out of output=."
            )
            raise DataError(cause) if row is None else RowError(row, cause, next(iter(sizes)))

    def check_aligned(self, batch: Batch, fields: Fields, rows: Rows) -> bool:
        if self.changes_values:
            return False
        all_sizes = {name: sample_sizes(batch[name], field) for name, field in changed_fields(fields).items()}
        pictures = {name: sizes for name, sizes in all_sizes.items() if sizes is not None}
        if len(pictures) > 1 and (differs := np.ptp(list(pictures.values()), axis=0).any(axis=1)).any():
            place = differs.argmax()
            self.require_aligned({name: tuple(sizes[place].tolist()) for name, sizes in pictures.items()}, rows[place])
        return True

    def bind_field(self, site: BindSite) -> FieldOp:
        axes = image_axes(site.field, site.name)
        site = dataclasses.replace(site, field=dataclasses.replace(site.field, axes=axes))
        require_numbers(site.field, "biufc" if self.takes_complex else "biuf")
        if axes in USUAL_AXES:
            return self.bind_image(site)
        # Noise must differ from frame to frame, and an argument may have a value for each plane.
        if (frame := frame_of(site.field)) and not (self.per_plane and self.changes_values):
            try:
                return EachFrame(site.field, self.bind_image(dataclasses.replace(site, field=frame)))
            except ValueError:
                if not self.per_plane:
                    raise
        return _Rearranged(self, site, axes)

    @abstractmethod
    def bind_image(self, site: BindSite) -> FieldOp:
        """Return the operation for a numeric field whose axes are "hw", "hwc" or "chw"."""


def stored_type(dtype: DType) -> DType:
    """Return the type in which kernels see values of `dtype`."""
    if dtype.kind == "f":
        return np.dtype(np.float32 if dtype.itemsize <= 4 else np.float64)
    return np.dtype(np.uint8) if dtype.kind == "b" else dtype


def real_one(dtype: DType) -> Real:
    """Return 1 in the narrowest float type that holds every value of `dtype`. It tells kernels what to compute in."""
    unit: Real = np.promote_types(stored_type(dtype), np.float32).type(1)
    return unit


class ImageTable:
    """Presents an array or a list of images to kernels that change them in place, in one call for either.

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
        first_axis = 1 if self._is_array else 0
        places = [first_axis + field.axes.index(letter) if letter in field.axes else None for letter in "chw"]
        self.rows = np.array(
            [
                (array.ctypes.data, *(1 if place is None else array.shape[place] for place in places))
                for array in self._arrays
            ],
            np.int64,
        )
        # Tells kernels the type of the values.
        self.like = np.empty(0, stored)
        self.channels_last = field.axes == "hwc"

    def values(self) -> Values:
        """Return the images as they are now, in the form and type that they came in."""
        arrays = [array.astype(self._dtype, copy=False) for array in self._arrays]
        return arrays[0] if self._is_array else arrays
