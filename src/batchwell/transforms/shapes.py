"""Defines the transforms of shape and of the order of axes."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Mapping, Sequence
from typing import ClassVar

import numpy as np

from batchwell._native.arrays import Array
from batchwell._native.buffers import copy_columns
from batchwell.dataset.field import Field, channel_axis, fixed_shape, summary
from batchwell.errors import DataError, RowError, whole_number
from batchwell.transforms.arguments import parse_axes
from batchwell.transforms.axes import frame_of, with_usual_axes
from batchwell.transforms.base import ArrayOp, BindSite, FieldOp, FieldTransform, advice_for_text, require_numbers
from batchwell.transforms.image import EachFrame
from batchwell.transforms.pixels import PixelOp
from batchwell.transforms.transform import Batch, BatchContext, Fields, Op, Transform

# From this many on, one kernel stacks the fields faster than NumPy does, with a pass over the result for each.
_MANY_FIELDS = 6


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
        settled = tuple(size // known if side == -1 else side for side in self.shape)
        return settled if math.prod(settled) == size else None

    def bind_field(self, site: BindSite) -> FieldOp:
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

        op = ArrayOp(dataclasses.replace(site.field, shape=shape, axes=None), reshape)
        op.hides_size = True
        return op


class _ChannelOrder(FieldTransform):
    _first: ClassVar[bool]

    def bind_field(self, site: BindSite) -> FieldOp:
        field = site.field
        require_numbers(field, "biufc")
        image = with_usual_axes(field)
        field = image or field
        channel = channel_axis(field, site.name)
        if channel is None and len(field.shape) < 2:
            raise ValueError(f"it needs samples of at least two axes, not {summary(field)}.")
        others = [axis for axis in range(len(field.shape)) if axis != channel]
        sizes = [field.shape[axis] for axis in others]
        count = 1 if channel is None else field.shape[channel]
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


class Transpose(FieldTransform):
    """Put a field's named axes in the order of `axes`, such as "tchw". A mask under a tuple key may lack the c."""

    def __init__(self, axes: str) -> None:
        self.axes = parse_axes(axes, "tchw")

    def bind_field(self, site: BindSite) -> FieldOp:
        require_numbers(site.field, "biufc")
        field = with_usual_axes(site.field) or site.field
        # A mask has the image's axes, but for its channels.
        wanted = self.axes.replace("c", "") if site.follows_image and "c" not in (field.axes or "") else self.axes
        if field.axes is None or sorted(field.axes) != sorted(wanted):
            raise ValueError(
                f"{wanted!r} is not an order of the axes of {summary(field)}. Name a field's axes with axes=."
            )
        order = [field.axes.index(letter) for letter in wanted]
        output = dataclasses.replace(field, shape=tuple(field.shape[axis] for axis in order), axes=wanted)
        # These fuse with crops, flips and scaling.
        if field.dtype.itemsize <= 8 and field.axes.rstrip("hwc") == wanted.rstrip("hwc"):
            if with_usual_axes(field) and with_usual_axes(output):
                return PixelOp(field, output)
            if (frame := frame_of(field)) and (result := frame_of(output)):
                return EachFrame(field, PixelOp(frame, result))
        return ArrayOp(output, lambda batch: batch.transpose(0, *(axis + 1 for axis in order)))


class _StackOp(Op):
    """Copies each field to its `places` on the last axis of the field `into`."""

    def __init__(self, places: Mapping[str, int | slice], into: str, output: Field) -> None:
        self._places, self._into, self._output, self.outputs = places, into, output, {into: output}

    def _stacked(self, parts: Sequence[Array], depth: int, row: int, context: BatchContext) -> Array:
        """Stack arrays that must agree on their first `depth` axes."""
        shapes = {name: np.shape(part)[:depth] for name, part in zip(self._places, parts, strict=True)}
        if len(set(shapes.values())) > 1:
            raise RowError(row, f"Stack needs fields of one shape, but they have {shapes}. Pad or resize them.")
        out = context.empty((*np.shape(parts[0])[:depth], self._output.shape[-1] or 0), self._output.dtype)
        if len(parts) >= _MANY_FIELDS:
            columns = [np.ascontiguousarray(part, out.dtype) for part in parts]
            copy_columns(out, columns, math.prod(out.shape[:-1]), into_rows=True)
            return out
        for part, place in zip(parts, self._places.values(), strict=True):
            out[..., place] = part
        return out

    def __call__(self, batch: Batch, context: BatchContext) -> Batch:
        parts = [batch[name] for name in self._places]
        depth = len(self._output.shape)
        if all(isinstance(part, np.ndarray) for part in parts):
            return {self._into: self._stacked(parts, depth, context.rows[0], context)}
        rows = zip(context.rows, *parts, strict=True)
        samples = [self._stacked(arrays, depth - 1, row, context) for row, *arrays in rows]
        return {self._into: samples if None in self._output.shape else np.stack(samples)}


class Stack(Transform):
    """Replace the fields `names` with the field `into`, which has them along a new last axis. It is a stage.

    The result has a type that holds them all. A field with one axis more than the others, such as a velocity beside
    a pressure, gives a channel for each place on its last axis.
    """

    works_by_sample = True

    def __init__(self, names: Sequence[str], into: str) -> None:
        self.names = () if isinstance(names, str) else tuple(names)
        self.into = into
        if not self.names or len(set(self.names)) < len(self.names) or not isinstance(into, str):
            raise ValueError(f"Stack takes a list of different fields and a name, not {names!r:.60} and {into!r}.")

    def stage_fields(self) -> tuple[str, ...]:
        return self.names

    def output_names(self, names: Sequence[str]) -> Sequence[str]:
        return [self.into]

    def bind(self, fields: Fields, stream: str) -> Op:
        if set(fields) != set(self.names):
            raise ValueError("it is a stage of its own, as in transforms=[Stack(names, into), {into: [...]}].")
        first = min((fields[name] for name in self.names), key=lambda field: len(field.shape))
        depth, count = len(first.shape), 0
        places: dict[str, int | slice] = {}
        for name in self.names:
            shape = fields[name].shape
            agree = all(None in sizes or sizes[0] == sizes[1] for sizes in zip(first.shape, shape, strict=False))
            if fields[name].dtype.kind not in "biufc" or not agree or len(shape) > depth + 1 or None in shape[depth:]:
                raise ValueError(
                    f"it needs numbers of the shape {first.shape}, but {name!r} is {summary(fields[name])}."
                    + advice_for_text(fields[name])
                )
            if len(shape) > depth:
                width = shape[depth] or 0
                places[name] = slice(count, count + width)
            else:
                width, places[name] = 1, count
            count += width
        axes = None
        if not depth or (first.axes and "c" not in first.axes):
            axes = (first.axes or "") + "c"
        dtype = np.result_type(*(field.dtype for field in fields.values()))
        return _StackOp(places, self.into, Field(dtype, (*first.shape, count), axes, first.kind))
