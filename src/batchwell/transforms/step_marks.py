"""Keeps `NAME_valid`, which marks the real steps of a clip or a window, true to its field through later transforms."""

from __future__ import annotations

import dataclasses
from abc import abstractmethod
from collections.abc import Mapping
from typing import Any, cast

from batchwell._native.arrays import Values
from batchwell.dataset.field import Field, decoded, marks_name
from batchwell.transforms.base import EachField, FieldOp, FieldTransform
from batchwell.transforms.transform import ABSENT, Batch, BatchContext, Fields, Op


def _could_mark(marks: Field, field: Field) -> bool:
    if marks is ABSENT:
        return True
    return marks.dtype.kind == "b" and len(marks.shape) == 1 and (field is ABSENT or field.shape[:1] == marks.shape)


def step_marks(fields: Fields, others: Fields) -> dict[Any, Field]:
    """Return those of `others` that have a flag for each step of one of `fields`."""
    named = {marks_name(name): field for name, field in fields.items()}
    return {name: others[name] for name, field in named.items() if name in others and _could_mark(others[name], field)}


def without_marks(fields: Fields) -> dict[Any, Field]:
    """Return the fields that do not mark the steps of another."""
    marks = step_marks(fields, fields)
    return {name: field for name, field in fields.items() if name not in marks}


class TimedOp(FieldOp):
    """An operation that changes the steps of a field, or must know which of them are real."""

    @abstractmethod
    def with_marks(self, values: Values, marks: Values, context: BatchContext) -> tuple[Values, Values]:
        """Transform a batch whose real steps are marked. Return the result and its marks."""


class _MarkedFields(Op):
    """Runs the `TimedOp`s of some fields, and gives each the marks that its field has among `fields`."""

    takes_encoded = True

    def __init__(self, each: EachField, fields: Fields) -> None:
        self._inputs = fields
        outputs = {**fields, **(each.outputs or {})}
        self._marked = {
            name: cast(TimedOp, ops[0]) for name, ops in each.ops.items() if ops and marks_name(name) in fields
        }
        unmarked: Mapping[str, list[FieldOp]] = {name: each.ops[name] for name in each.ops if name not in self._marked}
        self._others = EachField(each.inputs, unmarked, None)
        for name in self._marked:
            if (marks := fields[marks_name(name)]) is not ABSENT:
                outputs[marks_name(name)] = dataclasses.replace(marks, shape=outputs[name].shape[:1])
        self.outputs = outputs

    def __call__(self, batch: Batch, context: BatchContext) -> Batch:
        for name, op in self._marked.items():
            values = decoded(batch[name], self._inputs[name], context)
            batch[name], batch[marks_name(name)] = op.with_marks(values, batch[marks_name(name)], context)
        return self._others(batch, context)


class TimedTransform(FieldTransform):
    """A transform whose `bind_field` gives a `TimedOp`."""

    takes_marks = needs_real_length = True

    def bind(self, fields: Fields, stream: str) -> Op:  # type: ignore[override]
        each = super().bind(without_marks(fields), stream)
        return _MarkedFields(each, fields) if step_marks(fields, fields) else each
