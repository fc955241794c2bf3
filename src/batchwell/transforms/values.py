"""Defines the transforms that change values or their type, and draw nothing."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence
from typing import TypeVar

import numpy as np
from numpy.typing import DTypeLike

from batchwell._native.arrays import Array, DType, Values
from batchwell.dataset.field import Field, channel_axis, summary
from batchwell.errors import DataError
from batchwell.transforms.arguments import parse_count, parse_positive, parse_values
from batchwell.transforms.axes import frame_of, require_grey_or_rgb, with_usual_axes
from batchwell.transforms.base import ArrayOp, BindSite, FieldOp, FieldTransform, require_numbers
from batchwell.transforms.image import EachFrame, ImageTable, ImageTransform, real_one, stored_type
from batchwell.transforms.pixels import PixelOp, Scaling, kernels_take
from batchwell.transforms.transform import BatchContext

_MOST_CLASSES = 1 << 24
_Size = TypeVar("_Size", bound=int | None)


class _ScaleOp(ArrayOp):
    """Applies a `scaling` with NumPy. Its figures are one for all, or one for each place on the axis `channel`."""

    def __init__(
        self, output: Field, function: Callable[[Array], Array], scaling: Scaling, channel: int | None
    ) -> None:
        super().__init__(output, function)
        self.scaling, self.channel = scaling, channel


def scaling_of(op: FieldOp) -> tuple[Scaling, int | None] | None:
    """Return the scaling of an operation that does nothing else, and its axis if it has figures for each channel."""
    if isinstance(op, _ScaleOp):
        return op.scaling, op.channel
    inner = op.inner if isinstance(op, EachFrame) else op
    if not (isinstance(inner, PixelOp) and inner.scaling) or inner.moves or inner.field.axes != inner.output.axes:
        return None
    assert op.output is not None
    by_channel = len(inner.scaling.mean) > 1 or len(inner.scaling.std) > 1
    return inner.scaling, channel_axis(op.output, "") if by_channel else None


def require_floats(field: Field, conversion: str) -> None:
    """Refuse a field that is not of floats, and advise the `conversion`."""
    if field.dtype.kind != "f":
        raise ValueError(f"it needs floats, but the field is {summary(field)}. Put {conversion} before it.")


def axis_of_figures(site: BindSite, **arguments: Sequence[float]) -> int | None:
    """Return the axis of channels if some argument has a figure for each, and None if all have one figure."""
    field = site.field
    counts = {len(figures) for figures in arguments.values()} - {1}
    if not counts:
        return None
    channel = 0 if len(field.shape) == 1 else channel_axis(field, site.name)
    channels = 1 if channel is None else field.shape[channel]
    if counts != {channels}:
        (first, figures), (second, others) = arguments.items()
        raise ValueError(
            f"{first} has {len(figures)} values and {second} {len(others)}, but {summary(field)} has {channels} "
            "channels. Give one for each, or mark the channel axis with a c in axes=."
        )
    return channel


def _scaled(field: Field, dtype: DType, scaling: Scaling, channel: int | None = None) -> FieldOp:
    """Return the operation that scales a field. That of an image fuses with its crops and flips."""
    image = with_usual_axes(field)
    if image and kernels_take(field.dtype) and field.dtype.kind != "b":
        return PixelOp(image, dataclasses.replace(image, dtype=dtype, classes=None), scaling=scaling)
    # A normalisation stays with NumPy: the kernel rounds otherwise, and a seed keeps its stream.
    if scaling == Scaling(scaling.scale) and (frame := frame_of(field)):
        return EachFrame(field, _scaled(frame, dtype, scaling))
    trailing = (1,) * (0 if channel is None else len(field.shape) - channel - 1)
    real = np.promote_types(dtype, np.float32)
    mean, std = (np.array(figure, real).reshape(-1, *trailing) for figure in (scaling.mean, scaling.std))
    if channel and not trailing and (width := field.shape[-2]) and field.shape[-1]:
        # NumPy is slow over a short last axis, but joins it to the one before if all the operands have both.
        mean, std = (np.broadcast_to(figure, (width, field.shape[-1])).copy() for figure in (mean, std))

    def scale(batch: Array) -> Array:
        out: Array = np.multiply(batch, scaling.scale, dtype=real)
        if scaling != Scaling(scaling.scale):
            out -= mean
            out /= std
        return out.astype(dtype, copy=False)

    return _ScaleOp(dataclasses.replace(field, dtype=dtype, classes=None), scale, scaling, channel)


class ToFloat(FieldTransform):
    """Convert to float32 and divide by `max`.

    By default `max` is 255 for uint8, and 1 for floats and booleans. Other integers must give it.
    """

    changes_values = True

    def __init__(self, max: float | None = None) -> None:
        self.max = None if max is None else parse_positive("max", max)

    def bind_field(self, site: BindSite) -> FieldOp:
        dtype = site.field.dtype
        require_numbers(site.field)
        if self.max is None and dtype.kind in "iu" and dtype != np.uint8:
            raise ValueError(
                f"{dtype} has no usual range. Give the value that becomes 1, such as "
                f"ToFloat(max={np.iinfo(dtype).max}), or use Cast('float32') to keep the values."
            )
        return _scaled(site.field, np.dtype(np.float32), Scaling(1 / (self.max or (255 if dtype == np.uint8 else 1))))


class Normalize(FieldTransform):
    """Compute `(value - mean) / std` of floats, with one figure or one for each channel. `inplace` has no effect."""

    changes_values = True

    def __init__(
        self, mean: float | Sequence[float] | Array, std: float | Sequence[float] | Array, inplace: bool = False
    ) -> None:
        self.mean = parse_values("mean", mean)
        self.std = parse_values("std", std)
        if 0 in self.std:
            raise ValueError(f"std has a zero, which would divide by zero: {self.std}.")

    def bind_field(self, site: BindSite) -> FieldOp:
        require_floats(site.field, "ToFloat()")
        channel = axis_of_figures(site, mean=self.mean, std=self.std)
        return _scaled(site.field, site.field.dtype, Scaling(1.0, self.mean, self.std), channel)


class Cast(FieldTransform):
    """Convert to another type, keeping the values.

    Fractions are cut off, and a value outside an integer type's range is an error.
    """

    changes_values = True

    def __init__(self, dtype: DTypeLike) -> None:
        # torch's types are known by their names.
        parsed = np.dtype(str(dtype).removeprefix("torch.") if type(dtype).__module__ == "torch" else dtype)
        if parsed.kind not in "biufc" or dtype is None:
            raise ValueError(f"Cast needs a numeric type, such as 'int64' or 'float32', not {dtype!r}.")
        self.dtype = parsed.name

    def bind_field(self, site: BindSite) -> FieldOp:
        dtype = np.dtype(self.dtype)
        require_numbers(site.field, "biufc" if dtype.kind == "c" else "biuf")
        narrows = dtype.kind in "iu" and not np.can_cast(site.field.dtype, dtype)

        def cast(batch: Array) -> Array:
            if narrows and batch.size:
                limits = np.iinfo(dtype)
                for value in (batch.min().item(), batch.max().item()):
                    if not limits.min - 1 < value < limits.max + 1:
                        raise DataError(f"Field {site.name!r}: {value} does not fit in {dtype}. Cast to a wider type.")
            return batch.astype(dtype, copy=False).view(dtype)  # The view drops the mark of bfloat16.

        return ArrayOp(dataclasses.replace(site.field, dtype=dtype), cast)


class OneHot(FieldTransform):
    """Turn integer labels into float32, on a new last axis of `num_classes`.

    By default that is the number of the field's classes. The label -1 gives zeros.
    """

    changes_values = True

    def __init__(self, num_classes: int | None = None) -> None:
        self.num_classes = None if num_classes is None else parse_count("num_classes", num_classes, 1, _MOST_CLASSES)

    def bind_field(self, site: BindSite) -> FieldOp:
        field = site.field
        require_numbers(field)
        if field.dtype.kind not in "biu":
            raise ValueError(
                f"it needs integer labels, but the field is {summary(field)}. Put Cast('int64') before it."
            )
        count = self.num_classes or len(field.classes or ())
        if not count:
            raise ValueError("the field has no class list. Give the number, as in OneHot(10).")

        def encode(batch: Array) -> Array:
            for label in (int(batch.min(initial=0)), int(batch.max(initial=0))):
                if not -1 <= label < count:
                    raise DataError(
                        f"Field {site.name!r}: the label {label} is not among the {count} classes of OneHot."
                    )
            hot: Array = (batch[..., None] == np.arange(count)).astype(np.float32)
            return hot

        axes = field.axes + "c" if field.axes and "c" not in field.axes else None
        names = field.classes if len(field.classes or ()) == count else None
        return ArrayOp(Field(np.dtype(np.float32), (*field.shape, count), axes, classes=names), encode)


class _GreyOp(FieldOp):
    """Writes the grey of each image to all of its output's `channels`."""

    def __init__(self, field: Field, channels: int) -> None:
        assert field.axes is not None
        self._field, self._axes, self._channels = field, field.axes, channels
        self.output: Field = dataclasses.replace(field, shape=self._shape(field.shape))

    def _shape(self, shape: tuple[_Size, ...]) -> tuple[_Size | int, ...]:
        return tuple(self._channels if letter == "c" else size for letter, size in zip(self._axes, shape, strict=True))

    def __call__(self, values: Values, context: BatchContext) -> Values:
        from batchwell.transforms.kernels.color_kernels import to_grey

        dtype = stored_type(self._field.dtype)
        greys: Values
        if isinstance(values, np.ndarray):
            greys = context.empty((len(values), *self._shape(values.shape[1:])), dtype)
        else:
            greys = [np.empty(self._shape(sample.shape), dtype) for sample in values]
        source, out = ImageTable(values, self._field), ImageTable(greys, self.output)
        to_grey(source.rows, out.rows, source.like, source.channels_last, len(values), real_one(dtype))
        return out.values()


class Grayscale(ImageTransform):
    """Compute 0.2989 red + 0.587 green + 0.114 blue, in one channel or repeated in three."""

    changes_values = True

    def __init__(self, num_output_channels: int = 1) -> None:
        self.num_output_channels = parse_count("num_output_channels", num_output_channels)
        if self.num_output_channels not in (1, 3):
            raise ValueError(f"num_output_channels must be 1 or 3, not {num_output_channels}.")

    def bind_image(self, site: BindSite) -> FieldOp:
        require_grey_or_rgb(site.field)
        if site.field.dtype.kind == "b":
            raise ValueError("it needs numbers, not bool. Put Cast('float32') before it.")
        if site.field.axes == "hw" and self.num_output_channels == 3:
            raise ValueError("the field has no channel axis. Put ChannelsFirst or ChannelsLast before it.")
        return _GreyOp(site.field, self.num_output_channels)
