"""Defines `PadToLongest`, which makes one array of samples whose shapes vary."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Literal

import numpy as np

from batchwell._native.arrays import Rows, Values, ceil_div
from batchwell.dataset.field import PICTURE_KINDS, Field, can_hold
from batchwell.errors import unknown, whole_number
from batchwell.transforms.arguments import NO_FILL, ParsedFill, parse_values
from batchwell.transforms.base import BindSite, FieldOp, FieldTransform, require_numbers
from batchwell.transforms.transform import ABSENT, Batch, BatchContext, Fields, Op

_INT64 = np.dtype(np.int64)


def _padded_axes(field: Field) -> list[int]:
    """Return the axes that `multiple` and `length` are about: a picture's sides, those that vary, or the first."""
    if field.kind in PICTURE_KINDS and field.axes and {"h", "w"} <= set(field.axes) and "t" not in field.axes:
        return [field.axes.index("h"), field.axes.index("w")]
    return [axis for axis, size in enumerate(field.shape) if size is None] or list(range(len(field.shape)))[:1]


def _shapes(values: Values) -> Rows:
    if isinstance(values, np.ndarray):
        return np.tile(np.array(values.shape[1:], np.int64), (len(values), 1))
    return np.array([sample.shape for sample in values], np.int64)


class _PadOp(FieldOp):
    """Pads the samples of one field into an array, and adds a field of their shapes or a mask, if it has a name."""

    hides_size = True

    def __init__(self, transform: PadToLongest, site: BindSite, value: float, added_name: str | None) -> None:
        self._transform, self._value, self._added_name = transform, value, added_name
        self._axes, shape = _padded_axes(site.field), list(site.field.shape)
        for axis in self._axes:
            size = shape[axis]
            shape[axis] = transform.length or (None if size is None else self._size_for(size))
        self.output: Field = dataclasses.replace(site.field, shape=tuple(shape))
        added_shape = (len(shape),) if transform.mask is None else tuple(shape[axis] for axis in sorted(self._axes))
        self.adds = {added_name: Field(_INT64, added_shape)} if added_name else {}

    def _size_for(self, longest: int) -> int:
        return self._transform.length or ceil_div(longest, self._transform.multiple) * self._transform.multiple

    def _boxes(self, shapes: Rows, least: int) -> tuple[list[int], Rows, Rows]:
        """Return the padded shape, and where each sample starts and stops in it."""
        padded = shapes.max(axis=0).tolist()
        for axis in self._axes:
            padded[axis] = self._size_for(max(padded[axis], least))
        sizes = np.minimum(shapes, padded)
        starts = padded - sizes if self._transform.side == "left" else np.zeros_like(sizes)
        return padded, starts, starts + sizes

    def added(self, values: Values, least: int = 0) -> dict[str, Values]:
        """Return the field that tells samples from padding. `least` is the length of others that are padded alike."""
        if not self._added_name:
            return {}
        padded, starts, stops = self._boxes(_shapes(values), least)
        if self._transform.mask is None:
            return {self._added_name: stops - starts}
        mask = np.ones(len(values), bool)
        for axis in sorted(self._axes):
            places = np.arange(padded[axis])
            is_real = (starts[:, axis, None] <= places) & (places < stops[:, axis, None])
            mask = mask[..., None] & is_real.reshape(len(values), *[1] * (mask.ndim - 1), padded[axis])
        return {self._added_name: mask.astype(np.int64)}

    def __call__(self, values: Values, context: BatchContext, least: int = 0) -> Values:
        padded, starts, stops = self._boxes(_shapes(values), least)
        if isinstance(values, np.ndarray) and list(values.shape[1:]) == padded:
            return values
        out = context.empty((len(values), *padded), self.output.dtype)
        out.fill(self._value)
        if len(padded) == 1:
            for row, sample, start, stop in zip(out, values, *starts.T.tolist(), *stops.T.tolist(), strict=True):
                row[start:stop] = sample[: stop - start]
            return out
        for row, sample, start, stop in zip(out, values, starts.tolist(), stops.tolist(), strict=True):
            box = row[tuple(map(slice, start, stop))]
            box[...] = sample[tuple(map(slice, box.shape))]
        return out


class _PadTogether(Op):
    """Pads fields of one axis to the longest sample of them all."""

    def __init__(self, fields: Fields, ops: Mapping[str, _PadOp]) -> None:
        self._ops = ops
        self.outputs = {**fields, **{name: op.output for name, op in ops.items()}}
        self.outputs |= {name: field for op in ops.values() for name, field in op.adds.items()}

    def __call__(self, batch: Batch, context: BatchContext) -> Batch:
        longest = max(max(map(len, batch[name])) for name in self._ops)
        results: Batch = {}
        for name, op in self._ops.items():
            results |= {name: op(batch[name], context, longest), **op.added(batch[name], longest)}
        return results


class PadToLongest(FieldTransform):
    """Pad each axis with `value` to the batch's longest, and add `NAME_shape`: each sample's own shape.

    Fields of one axis under a tuple key, such as ids and their labels, are padded to one length.

    Args:
        value: By default 0. It may map fields or kinds to values, and a mask needs its own, as in
            `{"image": 0, "mask": 255}`.
        multiple: Rounds up the padded size of each axis that varies, or else of the first.
        length: Pads those axes to this size, and cuts off the end of a longer sample.
        side: Where the padding goes, "right" or "left".
        mask: The name of an int64 field that is 1 for the items of the key's first field and 0 in its padding. It
            takes the place of `NAME_shape`. A mapping of field to name gives a mask for each.
    """

    works_by_sample = False

    def __init__(
        self,
        value: float | Mapping[str, float] = NO_FILL,
        *,
        multiple: int = 1,
        length: int | None = None,
        side: Literal["right", "left"] = "right",
        mask: str | Mapping[str, str] | None = None,
    ) -> None:
        def parsed(number: object) -> float:
            return math.nan if number != number else parse_values("value", number)[0]

        self.value = {key: parsed(item) for key, item in value.items()} if isinstance(value, Mapping) else parsed(value)
        self._has_default_value = value is NO_FILL
        self.multiple = whole_number("multiple", multiple, 1)
        self.length = None if length is None else whole_number("length", length, 1)
        if (self.length or 0) % self.multiple:
            raise ValueError(f"length={length} is no multiple of {multiple}. Pass one of length and multiple.")
        if side not in ("right", "left"):
            raise ValueError(unknown("side:", side, ["right", "left"]))
        names = list(mask.values()) if isinstance(mask, Mapping) else [mask]
        if mask is not None and not (all(isinstance(name, str) for name in names) and len(set(names)) == len(names)):
            raise TypeError(f"mask must be a name such as 'attention_mask', or map fields to names, not {mask!r:.60}.")
        self.side = side
        self.mask = dict(mask) if isinstance(mask, Mapping) else mask

    @property
    def pads_to_batch(self) -> bool:  # type: ignore[override]
        return self.length is None

    def fill_keys(self) -> Iterable[str]:
        return [key for argument in (self.value, self.mask) if isinstance(argument, dict) for key in argument]

    def _added_name(self, name: str, names: Sequence[str]) -> str | None:
        """Return the field that says which items of `name` are real, given all the `names` under the key."""
        if isinstance(self.mask, str):
            return self.mask if name == names[0] else None
        return f"{name}_shape" if self.mask is None else self.mask.get(name)

    def output_names(self, names: Sequence[str]) -> Sequence[str]:
        return [*names, *filter(None, (self._added_name(name, names) for name in names))]

    def bind(self, fields: Fields, stream: str) -> Op:  # type: ignore[override]
        read = {name: field for name, field in fields.items() if field is not ABSENT}
        if len(fields) == 1 or any(len(field.shape) != 1 or field.kind for field in read.values()):
            return super().bind(fields, stream)
        if "labels" in read and self._has_default_value:
            raise ValueError("0 would be a real label in the padding of 'labels'. Pass value={'labels': -100}.")
        ops = {}
        for name, field in read.items():
            site = BindSite(name, dataclasses.replace(field, shape=(None,)), stream)
            try:
                ops[name] = self._op(site, self._added_name(name, list(fields)))
            except ValueError as error:
                raise ValueError(f"PadToLongest on the field {name!r}: {error}") from None
        return _PadTogether(fields, ops)

    def bind_field(self, site: BindSite) -> FieldOp:
        is_shared_mask = site.follows_image and isinstance(self.mask, str)
        return self._op(site, None if is_shared_mask else self._added_name(site.name, [site.name]))

    def _op(self, site: BindSite, added_name: str | None) -> _PadOp:
        dtype = site.field.dtype
        require_numbers(site.field, "biufc")
        if self.mask is not None and not site.field.shape:
            raise ValueError("it has no axis to pad.")
        fill: ParsedFill = (
            {key: (value,) for key, value in self.value.items()} if isinstance(self.value, dict) else (self.value,)
        )
        pads = None in site.field.shape or self.length or self.multiple > 1
        value = site.field_fill(fill, "value")[0] if pads else 0
        if not can_hold(dtype, value):
            raise ValueError(f"{dtype} cannot hold value={value}. Put Cast('int64') before it.")
        return _PadOp(self, site, value, added_name)
