"""Binds and fuses the transforms under one key, and runs them over a batch."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import numpy as np

from batchwell.dataset.collate import infer_field, is_nested
from batchwell.dataset.field import POINT_KINDS, Field, decoded
from batchwell.errors import UnknownField, listing, unknown
from batchwell.transforms.transform import ABSENT, Batch, BatchContext, Fields, Op, Transform

# Users' functions may give a new shape with every batch.
_MOST_BINDINGS = 64


def _refuse_overwriting(name: object, existing: Collection[object]) -> None:
    if name in existing:
        raise ValueError(f"A transform adds the field {name!r}, but there already is one. Rename it with fields=.")


class _Bound(NamedTuple):
    """The operations of a chain as far as its fields are known, and the transform at which they stop."""

    ops: list[Op]
    stop: int


class Chain:
    """A chain is the list of transforms under one key.

    Its `names` are None if it takes the whole batch, and empty if its transforms choose their fields.
    """

    def __init__(self, names: tuple[Any, ...] | None, transforms: Sequence[Transform], streams: Sequence[str]) -> None:
        self.names, self._streams = names, streams
        self.transforms = [transform._as_stage() for transform in transforms] if names is None else transforms
        self.random_transforms = [transform._name() for transform in transforms if transform.random]
        self._bound: dict[object, _Bound] = {}
        # `check` finds these.
        self.cautions: list[str] = []
        self._checked_key: tuple[Any, ...] = ()
        self._needs_whole_key = False

    @classmethod
    def within(cls, names: tuple[Any, ...], transforms: Sequence[Transform], stream: str) -> Chain:
        """Return the chain of the parts of a transform that draws from `stream`."""
        chain = cls(names, transforms, [f"{stream}/{index}" for index in range(len(transforms))])
        chain._checked_key = names
        return chain

    def key(self, fields: Fields) -> tuple[Any, ...]:
        """Return the fields that it takes among these: its `names`, and any that its transforms add."""
        if self._checked_key or self.names is None:
            return self._checked_key
        names = self.names
        for transform in self.transforms:
            names = transform._key(names, fields)
        return names

    def leaves_input(self, fields: Fields) -> bool:
        """Tell whether running it on such fields leaves their arrays as they are, and gives others."""
        return any(op._leaves_input for op in self._bound_from(0, fields).ops[:1])

    def _bind_one(self, index: int, fields: Fields) -> Op:
        transform = self.transforms[index]
        try:
            return transform.bind(fields, self._streams[index])
        except ValueError as error:
            if transform._fieldwise:  # It has said which field is at fault.
                raise
            raise ValueError(f"{transform._name()} on {listing(fields)}: {error}") from None

    def _bind(self, start: int, fields: Fields) -> _Bound:
        ops: list[Op] = []
        for index in range(start, len(self.transforms)):
            op = self._bind_one(index, fields)
            fused = ops[-1].fuse(op) if ops else None
            ops[len(ops) - bool(fused) :] = [fused or op]
            if op.outputs is None or op.outputs.keys() != fields.keys():
                return _Bound(ops, index + 1)
            fields = op.outputs
        return _Bound(ops, len(self.transforms))

    def _bound_from(self, start: int, fields: Fields) -> _Bound:
        # Hashing a long class list for every batch would be slow.
        key = (start, *((n, f.dtype, f.shape, f.axes, f.kind, len(f.classes or ())) for n, f in fields.items()))
        bound = self._bound.get(key)
        if bound is None:
            if len(self._bound) >= _MOST_BINDINGS:
                self._bound.clear()
            bound = self._bound[key] = self._bind(start, fields)
        return bound

    def check(self, known: dict[str, Field | None]) -> bool:
        """Raise what can be known without data, and update `known`. Return False if even the names are now unknown."""
        if self.names is None:
            return False
        for name in self.names:
            if name not in known:
                raise UnknownField(unknown("field in transforms:", name, known), name)
        key = self._checked_key = self.key({name: field or ABSENT for name, field in known.items()})
        # Boxes move by the size of their image, even if that is not asked for.
        self._needs_whole_key = any((field := known[name]) is None or field.kind in POINT_KINDS for name in key)
        for index, transform in enumerate(self.transforms):
            given = {name: known[name] or ABSENT for name in key if name in known}
            self.cautions += transform._cautions(given)
            ready = (any if transform._fieldwise else all)(field is not ABSENT for field in given.values())
            outputs = self._bind_one(index, given).outputs if ready else None
            names = transform.output_names(list(given)) if outputs is None else list(outputs)
            if names is None:
                return False
            for name in given.keys() - names:
                del known[name]
            for name in names:
                _refuse_overwriting(name, () if name in given else known)
                field = (outputs or {}).get(name)
                known[name] = None if field is ABSENT else field
        return True

    def add_inputs(self, needed: set[str]) -> None:
        """Add to `needed` the fields from which the chain makes those in it."""
        names = self._checked_key or self.names or ()
        for transform in reversed(self.transforms):
            is_apart = transform._fieldwise and not self._needs_whole_key
            for group in [[name] for name in names] if is_apart else [list(names)]:
                if not needed.isdisjoint([*group, *(transform.output_names(group) or needed)]):
                    needed.update(group)

    def _check_samples(self, key: Sequence[Any], batch: Batch, count: int) -> None:
        for name in filter(batch.__contains__, key):
            if is_nested(batch[name]):
                raise ValueError(f"To transform {name!r}, each sample must be one array, not a list or dict.")
            if isinstance(batch[name], np.generic) or len(batch[name]) != count:
                raise ValueError(
                    f"Transforms need a sample of {name!r} for each of the {count} rows, but an earlier PerBatch "
                    "changed their number. Make that the last stage."
                )

    def _inputs(self, key: Sequence[Any], start: int, batch: Batch, fields: Fields) -> dict[Any, Field]:
        """Return the fields to bind the transform at `start` to, or none if those that it needs were not read."""
        if self.names is None:
            return dict(fields)
        given = {name: fields[name] for name in key if name in batch}
        for name, field in given.items():
            if isinstance(batch[name], np.ndarray) and None in field.shape:
                given[name] = dataclasses.replace(field, shape=batch[name].shape[1:])
        if len(given) == len(key) or not given:
            return given
        if all(transform._fieldwise for transform in self.transforms[start:]):
            return {name: given.get(name, ABSENT) for name in key}
        return given if start else {}

    def run(self, batch: Batch, fields: dict[Any, Field], context: BatchContext) -> None:
        """Transform `batch` in place, and keep `fields` up to date."""
        key, start = self.key(fields), 0
        self._check_samples(key, batch, len(context.positions))
        while start < len(self.transforms) and (inputs := self._inputs(key, start, batch, fields)):
            first, (ops, start) = start, self._bound_from(start, inputs)
            given = {name: batch[name] for name in inputs if name in batch}
            names = list(given)
            if len(names) > 1:
                # The first transform that moves pixels decides, before any padding can hide a difference.
                coming = itertools.takewhile(lambda step: step._fieldwise or step._parts(), self.transforms[first:])
                any(transform._check_aligned(given, inputs, context.rows) for transform in coming)
            before: Fields = inputs
            after = before
            for op in ops:
                if not op._takes_encoded:
                    given = {name: decoded(values, after[name], context) for name, values in given.items()}
                given, before, after = op(given, context), after, op.outputs or {}
            for name in names:
                if self.names is None or name not in given:
                    del batch[name], fields[name]
            for name, values in given.items():
                _refuse_overwriting(name, () if name in inputs else batch)
                field = context._described.pop(name, None) or after.get(name) or infer_field(values, before.get(name))
                batch[name], fields[name] = values, field
