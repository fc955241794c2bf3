"""Holds what the built-in transforms share: a base that changes each field by itself, and the checks of arguments."""

from __future__ import annotations

import contextlib
import copy
import inspect
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from enum import Enum
from numbers import Real
from typing import Any, ClassVar, Self, TypeAlias

import numpy as np

from batchwell._native.arrays import Array, Rows, Values
from batchwell.dataset.collate import OBJECTS
from batchwell.dataset.field import Field, decoded, owned, summary
from batchwell.dataset.transform import ABSENT, Batch, BatchContext, Fields, Op, Transform
from batchwell.errors import DataError, unknown, whole_number
from batchwell.io.context import Encoded

_MISDECLARED = "The column or the transform that gave it must declare what it returns."
_UNLIKE = " Its samples are not arrays, or differ in type or number of axes, as grey and colour images do."


@dataclass(frozen=True)
class BindSite:
    """A site is one field at one place in a pipeline."""

    name: str
    field: Field
    # This keys the draws. Fields that share their draws have the same one.
    stream: str
    # Whether this is a mask under the same key as other fields, whose arguments for values are not meant for it.
    follows_image: bool = False


class FieldOp(ABC):
    """A field's operation is a transform that is bound to it. It has no changing state, as threads share it."""

    # The output field, or None if it is known only after a batch has run.
    output: Field | None
    # Whether it decodes `Encoded` samples itself. Otherwise it never meets one.
    takes_encoded = False
    # The fields that `added` gives.
    adds: Mapping[str, Field] = {}

    @abstractmethod
    def __call__(self, values: Values, context: BatchContext) -> Values:
        """Transform a batch that is not empty. It may change `values`, and returns memory that nothing else holds."""

    def added(self, values: Values) -> dict[str, Values]:
        """Return the new fields that describe a batch as it was before this operation."""
        return {}

    def fuse(self, following: FieldOp) -> FieldOp | None:
        """Return one operation with the result of this one and then `following`, if that saves a pass over memory."""
        return None


class ArrayOp(FieldOp):
    """This operation applies a function of a batch array. Where shapes vary, each sample is a batch of its own."""

    def __init__(self, output: Field, function: Callable[[Array], Array]) -> None:
        self.output: Field = output
        self._function = function

    def __call__(self, values: Values, context: BatchContext) -> Values:
        if isinstance(values, np.ndarray):
            # Bad data goes on to the loop, which finds its row.
            with contextlib.suppress(DataError):
                return np.ascontiguousarray(self._function(values))
        samples = []
        for index, row in enumerate(context.rows):
            try:
                samples.append(np.ascontiguousarray(self._function(np.asarray(values[index])[None]))[0, ...])
            except DataError as error:
                raise DataError(f"Row {row}: {error}") from None
        return samples if None in self.output.shape else np.stack(samples)


def _fits(shape: tuple[int, ...], field: Field) -> bool:
    return shape == field.shape or (
        len(shape) == len(field.shape)
        and all(size in (None, found) for size, found in zip(field.shape, shape, strict=True))
    )


def _as_declared(name: str, values: Values, field: Field, rows: Rows) -> Values:
    """Return values that kernels can trust and change. Another package's column or transform may give any."""

    def checked(array: Any, index: int, leading: int) -> Any:
        is_array = isinstance(array, np.ndarray | np.generic)
        if is_array and _fits(array.shape[leading:], field):
            if array.dtype == field.dtype and array.flags.carray:
                return array
            if array.dtype.newbyteorder("=") == field.dtype:
                return owned(array)
        found = f"{array.dtype} {array.shape[leading:]}" if is_array else f"a {type(array).__name__}"
        raise ValueError(f"Row {rows[index]} of {name!r} is {found}, but its field is {summary(field)}. {_MISDECLARED}")

    if len(values) != len(rows):
        raise ValueError(f"A batch of {len(rows)} rows has {len(values)} samples of {name!r}. {_MISDECLARED}")
    if isinstance(values, list):
        return [one if isinstance(one, Encoded) else checked(one, index, 0) for index, one in enumerate(values)]
    batch: Array = checked(values, 0, 1)
    return batch


class EachField(Op):
    """This operation runs a list of `FieldOp`s on each field."""

    _takes_encoded = True

    def __init__(self, inputs: Fields, ops: Mapping[str, list[FieldOp]], outputs: Fields | None) -> None:
        self.inputs, self.ops, self.outputs = inputs, ops, outputs

    def __call__(self, batch: Batch, context: BatchContext) -> Batch:
        added: Batch = {}
        for name, ops in self.ops.items():
            values, field = batch.pop(name), self.inputs[name]
            for op in ops:
                if op.output and isinstance(values, list) and isinstance(values[0], list):
                    raise ValueError(
                        f"Each sample of {name!r} is a list of arrays, not one array. Join them in a PerSample."
                    )
                values = values if op.takes_encoded else decoded(values, field, context)
                if op is ops[0] and op.output:
                    values = _as_declared(name, values, field, context.rows)
                added |= op.added(values)
                values, field = op(values, context), op.output or field
            batch[name] = values
        return batch | added

    def fuse(self, following: Op) -> Op | None:
        """Join the lists of each field, and fuse the operations where they meet."""
        if not isinstance(following, EachField):
            return None
        ops = {name: list(own) for name, own in self.ops.items()}
        for name, own in ops.items():
            for op in following.ops[name]:
                fused = own[-1].fuse(op) if own else None
                own[len(own) - bool(fused) :] = [fused or op]
        return EachField(self.inputs, ops, following.outputs)


class FieldTransform(Transform):
    """This transform changes each field under its key by itself. The fields draw alike, so they stay aligned."""

    _fieldwise = _by_sample = True
    # Whether it changes values rather than places, and so passes over a mask that shares an image's transforms.
    _changes_values: ClassVar[bool] = False

    @abstractmethod
    def _bind_field(self, site: BindSite) -> FieldOp:
        """Return the operation for one field. Raise ValueError, with the cause and the fix, if it cannot apply."""

    def _rechecked(self) -> Self:
        """Pass the arguments through the constructor again. Return a copy, which no later assignment can reach."""
        own = copy.copy(self)
        # A user's subclass may have a constructor of its own, with other arguments.
        ours = (vars(kind) for kind in type(self).__mro__ if kind.__module__.startswith("batchwell."))
        construct = next((members["__init__"] for members in ours if "__init__" in members), None)
        if construct and not self._is_fixed:
            names = list(inspect.signature(construct).parameters)[1:]
            try:
                construct(own, **{name: getattr(self, name) for name in names if hasattr(self, name)})
            except (TypeError, ValueError) as error:
                error.add_note(f"The value was assigned to {type(self).__name__} after it was made.")
                raise
            vars(self).update(vars(own))
        return own

    def bind(self, fields: Fields, stream: str) -> EachField:
        native = {
            name: field if field.dtype.isnative else replace(field, dtype=field.dtype.newbyteorder("="))
            for name, field in fields.items()
        }
        return self._rechecked()._bind_fields(native, stream)

    def _bind_fields(self, fields: Fields, stream: str) -> EachField:
        ops: dict[str, list[FieldOp]] = {}
        outputs: dict[str, Field | None] = dict(fields)
        for place, (name, field) in enumerate(fields.items()):
            if field is ABSENT:
                continue
            if place and field.kind is None:
                raise ValueError(
                    f"{name!r} shares transforms under the key {tuple(fields)}, so it must be known whether it is an "
                    f"image or a mask. Open the data with kinds={{{name!r}: 'mask'}} or 'image'."
                )
            follows_image, ops[name] = len(fields) > 1 and field.kind == "mask", []
            if not (follows_image and self._changes_values):
                try:
                    op = self._bind_field(BindSite(name, field, stream, follows_image))
                except ValueError as error:
                    cause = _UNLIKE if field == OBJECTS else ""
                    raise ValueError(f"{type(self).__name__} on the field {name!r}: {error}{cause}") from None
                ops[name], outputs = [op], {**outputs, name: op.output, **op.adds}
        known = {name: field for name, field in outputs.items() if field}
        return EachField(fields, ops, known if len(known) == len(outputs) else None)


# An interpolation is given by its name, by Pillow's constant, or as torchvision's InterpolationMode.
Interpolation: TypeAlias = str | int | Enum

_INTERPOLATIONS = ("nearest", "nearest-exact", "bilinear", "bicubic")
_PILLOW_INTERPOLATIONS = {0: "nearest", 2: "bilinear", 3: "bicubic"}


def _items(value: object) -> list[object]:
    """Return the items of a sequence, an array or a tensor. Anything else is one item."""
    if hasattr(value, "tolist"):
        value = np.ravel(value.tolist()).tolist()
    return list(value) if isinstance(value, Sequence) and not isinstance(value, str) else [value]


def parse_numbers(name: str, value: object) -> tuple[float, ...]:
    """Return an argument that is a finite number, or a sequence of them, as a tuple."""
    items = _items(value)
    numbers = tuple(float(item) for item in items if isinstance(item, Real) and not isinstance(item, bool))
    if not items or len(numbers) < len(items):
        raise TypeError(f"{name} must be a number or a sequence of numbers, not {value!r}.")
    if not all(map(math.isfinite, numbers)):
        raise ValueError(f"{name} must be finite, not {value!r}.")
    return numbers


def parse_range(name: str, value: object) -> tuple[float, float]:
    """Return an argument that is `(least, most)`."""
    numbers = parse_numbers(name, value)
    if len(numbers) != 2 or numbers[0] > numbers[1]:
        raise ValueError(f"{name} must be (least, most), not {value!r}.")
    return numbers[0], numbers[1]


def parse_size(size: object) -> tuple[int, int]:
    """Return `(height, width)`. One number gives a square."""
    items = [whole_number("size", item, 1) for item in _items(size)]
    if len(items) not in (1, 2):
        raise ValueError(f"size must be one number or (height, width), not {size!r}.")
    return items[0], items[-1]


def parse_padding(padding: object) -> tuple[int, int, int, int]:
    """Return `(left, top, right, bottom)`, from one, two or four numbers."""
    items = [whole_number("padding", item) for item in _items(0 if padding is None else padding)]
    if len(items) not in (1, 2, 4):
        raise ValueError(
            f"padding must be one number, (sides, top and bottom) or (left, top, right, bottom), not {padding!r}."
        )
    left, top, right, bottom = items * (4 // len(items))
    return left, top, right, bottom


def parse_probability(p: object) -> float:
    numbers = parse_numbers("p", p)
    if len(numbers) != 1 or not 0 <= numbers[0] <= 1:
        raise ValueError(f"p must be a number from 0 to 1, not {p!r}.")
    return numbers[0]


def parse_fill(fill: object) -> tuple[float, ...]:
    """Return one value, or one for each channel. None stands for 0."""
    return parse_numbers("fill", 0 if fill is None else fill)


def parse_interpolation(interpolation: Interpolation, allowed: Collection[str] = _INTERPOLATIONS) -> str:
    """Return the name of an interpolation, which must be among those `allowed`."""
    value = getattr(interpolation, "value", interpolation)
    name = _PILLOW_INTERPOLATIONS.get(value, value) if isinstance(value, int) else str(value).lower().replace("_", "-")
    if name not in allowed:
        raise ValueError(unknown("interpolation", value, allowed))
    return str(name)


def require_numbers(field: Field, kinds: str = "biuf") -> None:
    """Refuse a field whose type is not of one of NumPy's `kinds`."""
    if field.dtype.kind not in kinds:
        raise ValueError(f"it cannot apply to {summary(field)}.")
