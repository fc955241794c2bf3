"""Defines the transforms that change each of their fields by itself, with draws that the fields share."""

from __future__ import annotations

import contextlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from batchwell._native.arrays import Array, Rows, Values
from batchwell.dataset.field import Field
from batchwell.dataset.transform import ABSENT, Batch, BatchContext, Fields, Op, Transform
from batchwell.dataset.values import decoded
from batchwell.errors import DataError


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
    """This is a transform that is bound to one field. It has no changing state, as threads share it."""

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
    """This applies a function of a batch array. Where shapes vary, each sample is a batch of its own."""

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


class EachField(Op):
    """This runs a list of operations on each field. `check` first sees the batch as it arrives, and may refuse it."""

    _takes_encoded = True

    def __init__(self, inputs: Fields, ops: Mapping[Any, list[FieldOp]], outputs: Fields | None) -> None:
        self.inputs, self.ops, self.outputs = inputs, ops, outputs
        self.check: Callable[[Batch, Fields, Rows], None] | None = None

    def __call__(self, batch: Batch, context: BatchContext) -> Batch:
        if self.check:
            self.check(batch, self.inputs, context.rows)
        added: Batch = {}
        for name, ops in self.ops.items():
            values, field = batch.pop(name), self.inputs[name]
            for op in ops:
                if op.output and isinstance(values, list) and isinstance(values[0], list):
                    raise ValueError(
                        f"Each sample of {name!r} is a list of arrays, not one array. Join them in a PerSample."
                    )
                values = values if op.takes_encoded else decoded(values, field, context)
                added |= op.added(values)
                values, field = op(values, context), op.output or field
            batch[name] = values
        return batch | added

    def fuse(self, following: Op) -> Op | None:
        if not isinstance(following, EachField):
            return None
        ops = {name: list(own) for name, own in self.ops.items()}
        for name, own in ops.items():
            for op in following.ops[name]:
                fused = own[-1].fuse(op) if own else None
                own[len(own) - bool(fused) :] = [fused or op]
        both = EachField(self.inputs, ops, following.outputs)
        both.check = self.check or following.check
        return both


class FieldTransform(Transform):
    """This changes each field under its key by itself. Their draws are the same, so they stay in step."""

    _fieldwise = True
    # Whether it changes values rather than places, and so passes over a mask that shares an image's transforms.
    _changes_values: ClassVar[bool] = False

    @abstractmethod
    def _bind_field(self, site: BindSite) -> FieldOp:
        """Return the operation for one field. Raise ValueError, with the cause and the fix, if it cannot apply."""

    def bind(self, fields: Fields, stream: str) -> EachField:
        ops: dict[Any, list[FieldOp]] = {}
        outputs: dict[Any, Field | None] = dict(fields)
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
                    raise ValueError(f"{type(self).__name__} on the field {name!r}: {error}") from None
                ops[name], outputs = [op], {**outputs, name: op.output, **op.adds}
        known = {name: field for name, field in outputs.items() if field}
        return EachField(fields, ops, known if len(known) == len(outputs) else None)
