"""Binds and fuses the transforms under one key, and runs them over a batch."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from batchwell.dataset.collate import infer_field, is_nested
from batchwell.dataset.field import POINT_KINDS, Field, decoded, marks_name
from batchwell.errors import UnknownField, listing, unknown
from batchwell.transforms.step_marks import step_marks
from batchwell.transforms.transform import ABSENT, Batch, BatchContext, Fields, Op, Transform

# Users' functions may give a new shape with every batch.
_MOST_BINDINGS = 64


def _overwriting_error(name: object) -> ValueError:
    return ValueError(f"A transform adds the field {name!r}, but there already is one. Rename it with fields=.")


class _Bound(NamedTuple):
    """The operations of a chain as far as its fields are known, and the transform at which they stop."""

    # Each operation, with the fields that it takes.
    ops: list[tuple[Op, Fields]]
    stop: int


class Chain:
    """The list of transforms under one key.

    Its `names` are None if it takes the whole batch, and empty if its transforms choose their fields.
    `followers` has, for each transform, the fields outside the key that it takes too.
    """

    def __init__(self, names: tuple[Any, ...] | None, transforms: Sequence[Transform], streams: Sequence[str]) -> None:
        self.names, self.streams = names, list(streams)
        self.followers: list[list[Any]] = [[] for _ in transforms]
        self.transforms = [transform.as_stage() for transform in transforms] if names is None else transforms
        self.random_transforms = [transform.step_name() for transform in transforms if transform.random]
        self.decodes = any(transform.decodes for transform in transforms)
        self._bound: dict[object, _Bound] = {}
        # Set by `check`.
        self._checked_key: tuple[Any, ...] = ()
        self._needs_whole_key = False
        self._moved_alone: set[Any] = set()

    @classmethod
    def within(cls, names: tuple[Any, ...], transforms: Sequence[Transform], stream: str) -> Chain:
        """Return the chain of the parts of a transform that draws from `stream`."""
        chain = cls(names, transforms, [f"{stream}/{index}" for index in range(len(transforms))])
        chain._checked_key = names
        return chain

    def copy(self) -> Chain:
        """Return the same chain without followers."""
        chain = Chain(self.names or (), self.transforms, self.streams)
        chain.names, chain._checked_key = self.names, self._checked_key
        return chain

    def declared_key(self) -> tuple[Any, ...]:
        """Return its fields, as far as they are known without data."""
        return self._checked_key or self.names or ()

    def key(self, fields: Fields) -> tuple[Any, ...]:
        """Return the fields that it takes among these: its `names`, and any that its transforms add."""
        if self._checked_key or self.names is None:
            return self._checked_key
        names = self.names
        for transform in self.transforms:
            names = transform.complete_key(names, fields)
        return names

    def leaves_input(self, fields: Fields) -> bool:
        """Tell whether running it on such fields leaves their arrays as they are, and gives others."""
        return any(op.leaves_input for op, _ in self.operations(fields)[:1])

    def operations(self, fields: Fields) -> list[tuple[Op, Fields]]:
        """Return its operations on such fields, as far as those are known without data, each with what it takes."""
        return self._bound_from(0, fields).ops

    def _all_followers(self) -> dict[Any, None]:
        return dict.fromkeys(itertools.chain(*self.followers))

    def _taken(self, index: int, fields: Fields) -> Fields:
        """Return those of the chain's fields that the transform at `index` takes."""
        if self.names and self.transforms[index].takes_one_field:
            return {name: field for name, field in fields.items() if name == self.names[0]}
        idle = self._all_followers().keys() - self.followers[index]
        return {name: field for name, field in fields.items() if name not in idle}

    def _bind_one(self, index: int, fields: Fields) -> Op:
        transform = self.transforms[index]
        try:
            return transform.bind(fields, self.streams[index])
        except ValueError as error:
            if transform.is_fieldwise:  # It has said which field is at fault.
                raise
            raise ValueError(f"{transform.step_name()} on {listing(fields)}: {error}") from None

    def _bind(self, start: int, fields: Fields) -> _Bound:
        ops: list[tuple[Op, Fields]] = []
        for index in range(start, len(self.transforms)):
            # Marks are among the fields only for the transform that takes them, so it is bound by itself.
            if index > start and (self.transforms[index].takes_marks or self.transforms[start].takes_marks):
                return _Bound(ops, index)
            taken = self._taken(index, fields)
            op = self._bind_one(index, taken)
            if ops and (fused := ops[-1][0].fuse(op)):
                ops[-1] = fused, {**taken, **ops[-1][1]}
            else:
                ops.append((op, taken))
            if op.outputs is None or op.outputs.keys() != taken.keys():
                return _Bound(ops, index + 1)
            fields = {**fields, **op.outputs}
        return _Bound(ops, len(self.transforms))

    def _bound_from(self, start: int, fields: Fields) -> _Bound:
        # Hashing a long class list for every batch would be slow.
        key = (
            start,
            *(
                (name, f.dtype, f.shape, f.axes, f.kind, f.flip_idx, f.rate, len(f.classes or ()))
                for name, f in fields.items()
            ),
        )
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
        if all(transform.is_fieldwise for transform in self.transforms):
            self._moved_alone = {name for name in self._all_followers() if (known.get(name) or ABSENT).kind == "mask"}
        for index, transform in enumerate(self.transforms):
            inputs = {name: known[name] or ABSENT for name in [*key, *self.followers[index]] if name in known}
            inputs = dict(self._taken(index, inputs))
            ready = (any if transform.is_fieldwise else all)(field is not ABSENT for field in inputs.values())
            if transform.takes_marks:
                inputs |= step_marks(inputs, {name: field or ABSENT for name, field in known.items()})
            outputs = self._bind_one(index, inputs).outputs if ready else None
            names = transform.output_names(list(inputs)) if outputs is None else list(outputs)
            if names is None:
                return False
            for name in inputs.keys() - names:
                del known[name]
            for name in names:
                if name in known and name not in inputs:
                    raise _overwriting_error(name)
                field = (outputs or {}).get(name)
                known[name] = None if field is ABSENT else field
        return True

    def add_inputs(self, needed: set[str]) -> None:
        """Add to `needed` the fields from which the chain makes those in it."""
        names = self.declared_key()
        for name in needed.intersection(self._all_followers()):
            if self._needs_whole_key or name not in self._moved_alone:
                needed.update(names)
        for transform in reversed(self.transforms):
            is_apart = transform.is_fieldwise and not self._needs_whole_key
            groups = [[name] for name in names] if is_apart else [list(names)]
            for group in groups:
                marks = list(map(marks_name, group)) if transform.takes_marks else []
                if not needed.isdisjoint([*group, *marks, *(transform.output_names(group) or needed)]):
                    needed.update(group, marks)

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
        inputs = {name: fields[name] for name in key if name in batch}
        for name, field in inputs.items():
            if isinstance(batch[name], np.ndarray) and None in field.shape:
                inputs[name] = dataclasses.replace(field, shape=batch[name].shape[1:])
        if len(inputs) == len(key) or not inputs:
            return inputs
        if all(transform.is_fieldwise for transform in self.transforms[start:]):
            return {name: inputs.get(name, ABSENT) for name in key}
        return inputs if start else {}

    def run(self, batch: Batch, fields: dict[Any, Field], context: BatchContext, start: int = 0) -> None:
        """Transform `batch` in place, from the transform at `start` on, and keep `fields` up to date."""
        key = [*self.key(fields), *filter(batch.__contains__, self._all_followers())]
        if not all(transform.takes_joined and transform.runs_users_code for transform in self.transforms):
            self._check_samples(key, batch, len(context.positions))
        while start < len(self.transforms) and (inputs := self._inputs(key, start, batch, fields)):
            marks = step_marks(inputs, fields) if self.transforms[start].takes_marks else {}
            ops, stop = self._bound_from(start, inputs | marks)
            values = {name: batch[name] for name in inputs if name in batch}
            if len(values) > 1:
                self._check_aligned(start, values, inputs, context)
            for op, taken in ops:
                self._run_op(op, taken, batch, fields, context)
            start = stop

    def _check_aligned(self, start: int, batch: Batch, fields: Fields, context: BatchContext) -> None:
        """Let the first transform that moves pixels compare the sizes, before any padding can hide a difference."""
        for index, transform in enumerate(self.transforms[start:], start):
            if transform.takes_one_field or not (transform.is_fieldwise or transform.inner_transforms()):
                return
            if transform.check_aligned(batch, self._taken(index, fields), context.rows):
                return

    def _run_op(self, op: Op, taken: Fields, batch: Batch, fields: dict[Any, Field], context: BatchContext) -> None:
        inputs = {name: batch[name] for name in taken if name in batch}
        names = list(inputs)
        if not op.takes_encoded:
            inputs = {name: decoded(values, taken[name], context) for name, values in inputs.items()}
        results = op(inputs, context)
        outputs = op.outputs or {}
        for name in names:
            if self.names is None or name not in results:
                del batch[name], fields[name]
        for name, values in results.items():
            if name in batch and name not in taken:
                raise _overwriting_error(name)
            before = taken.get(name)
            field = context.described.pop(name, None) or outputs.get(name) or infer_field(values, before)
            # Users' code does not describe its results, but the same number of keypoints are taken for the same ones.
            if before and before.flip_idx is not None and field.shape[-2:-1] == before.shape[-2:-1]:
                field = dataclasses.replace(field, flip_idx=before.flip_idx)
            batch[name], fields[name] = values, field
