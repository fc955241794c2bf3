"""Defines the transforms of shape and of channel order."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Sequence
from typing import ClassVar

import numpy as np

from batchwell._native.arrays import Array, Values
from batchwell.dataset.field import Field, channel_axis, fixed_shape, summary
from batchwell.dataset.transform import BatchContext
from batchwell.errors import DataError, whole_number
from batchwell.transforms.base import ArrayOp, BindSite, FieldOp, FieldTransform, parse_numbers, require_numbers
from batchwell.transforms.image import with_usual_axes
from batchwell.transforms.pixels import PixelOp


class Reshape(FieldTransform):
    """Give each sample another shape, in which one size may be -1. `Reshape(())` turns `(1,)` into a scalar."""

    def __init__(self, shape: int | Sequence[int]) -> None:
        self.shape = tuple(
            whole_number("shape", size, -1) for size in (shape if isinstance(shape, Sequence) else [shape])
        )
        if self.shape.count(-1) > 1 or 0 in self.shape:
            raise ValueError(f"shape may have one -1 and no 0, not {shape!r}.")

    def _settled(self, shape: tuple[int, ...]) -> tuple[int, ...] | None:
        """Return what a sample of `shape` becomes, with the -1 worked out, or None if it cannot."""
        size, known = math.prod(shape), abs(math.prod(self.shape))
        settled = tuple(size // known if one == -1 else one for one in self.shape)
        return settled if math.prod(settled) == size else None

    def _bind_field(self, site: BindSite) -> FieldOp:
        require_numbers(site.field, "biufc")
        fixed = fixed_shape(site.field)
        shape = tuple(None if size == -1 else size for size in self.shape) if fixed is None else self._settled(fixed)
        if shape is None:
            raise ValueError(f"samples of shape {fixed} cannot take the shape {self.shape}.")

        def reshape(batch: Array) -> Array:
            settled = self._settled(batch.shape[1:])
            if settled is None:
                raise DataError(f"Field {site.name!r}: a sample of shape {batch.shape[1:]} cannot become {self.shape}.")
            return batch.reshape(len(batch), *settled)

        return ArrayOp(dataclasses.replace(site.field, shape=shape, axes=None), reshape)


class _ChannelOrder(FieldTransform):
    _first: ClassVar[bool]

    def _bind_field(self, site: BindSite) -> FieldOp:
        field = site.field
        require_numbers(field, "biufc")
        image = with_usual_axes(field)
        field = image or field
        channel = channel_axis(field, site.name)
        if channel is None and len(field.shape) < 2:
            raise ValueError(f"it needs samples of at least two axes, not {summary(field)}.")
        others = [axis for axis in range(len(field.shape)) if axis != channel]
        sizes, count = [field.shape[axis] for axis in others], 1 if channel is None else field.shape[channel]
        letters = "".join(field.axes[axis] for axis in others) if field.axes else "hw"
        output = dataclasses.replace(
            field,
            shape=(count, *sizes) if self._first else (*sizes, count),
            axes="c" + letters if self._first else letters + "c",
        )
        if image and image.dtype.itemsize <= 8:
            return PixelOp(image, output)
        place = 1 if self._first else -1
        if channel is None:
            return ArrayOp(output, lambda batch: np.expand_dims(batch, place))
        return ArrayOp(output, lambda batch: np.moveaxis(batch, channel + 1, place))


class ChannelsFirst(_ChannelOrder):
    """Move the channel axis to the front. A sample without one gains one."""

    _first = True


class ChannelsLast(_ChannelOrder):
    """Move the channel axis to the end. A sample without one gains one."""

    _first = False


class _PadOp(FieldOp):
    """This operation pads the samples of a list into one array, and adds a field of their shapes."""

    def __init__(self, site: BindSite, value: float) -> None:
        self.output: Field = site.field
        self._name, self._value = f"{site.name}_shape", value
        self.adds = {self._name: Field(np.dtype(np.int64), (len(site.field.shape),))}

    def added(self, values: Values) -> dict[str, Values]:
        return {self._name: np.array([sample.shape for sample in values], np.int64)}

    def __call__(self, values: Values, context: BatchContext) -> Values:
        if isinstance(values, np.ndarray):
            return values
        out = context.empty(
            (len(values), *map(max, zip(*(sample.shape for sample in values), strict=True))), self.output.dtype
        )
        out.fill(self._value)
        for padded, sample in zip(out, values, strict=True):
            padded[tuple(map(slice, sample.shape))] = sample
        return out


class PadToLongest(FieldTransform):
    """Pad the end of each axis with `value` to the batch's longest, and add `NAME_shape`: each sample's own shape."""

    _by_sample = False

    def __init__(self, value: float = 0) -> None:
        self.value = math.nan if value != value else parse_numbers("value", value)[0]

    def output_names(self, names: Sequence[str]) -> Sequence[str]:
        return [*names, *(f"{name}_shape" for name in names)]

    def _bind_field(self, site: BindSite) -> FieldOp:
        dtype = site.field.dtype
        require_numbers(site.field, "biufc")
        value = 0 if site.follows_image else self.value
        with np.errstate(invalid="ignore"):
            if dtype.kind in "biu" and np.array(value).astype(dtype) != value:
                raise ValueError(f"{dtype} cannot hold value={value}.")
        return _PadOp(site, value)
