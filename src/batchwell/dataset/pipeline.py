"""Reads the `transforms` argument, binds and fuses the transforms, and runs them over a batch."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from batchwell._native.arrays import Rows
from batchwell.dataset.collate import infer_field, is_nested
from batchwell.dataset.column import Column
from batchwell.dataset.field import Field, decoded
from batchwell.dataset.transform import ABSENT, Batch, BatchContext, Fields, Op, Transform
from batchwell.errors import UnknownField, listing, unknown

# A stage maps a field's name, or a tuple of names, to its transforms; or it is one transform of the whole batch.
Stage: TypeAlias = Mapping[Any, Transform | Sequence[Transform]] | Transform
Stages: TypeAlias = Stage | Sequence[Stage] | None

# Users' functions may give a new shape with every batch.
_MOST_BINDINGS = 64


def _refuse_overwriting(name: object, existing: Collection[object]) -> None:
    if name in existing:
        raise ValueError(f"A transform adds the field {name!r}, but there already is one. Rename it with fields=.")


class _Bound(NamedTuple):
    """These are the operations of a chain as far as its fields are known, and the transform at which they stop."""

    ops: list[Op]
    stop: int


class Chain:
    """A chain is the list of transforms under one key. Its `names` are None if it takes the whole batch."""

    def __init__(self, names: tuple[Any, ...] | None, transforms: Sequence[Transform], streams: Sequence[str]) -> None:
        self.names, self.given, self._streams = names, transforms, streams
        self.transforms = [transform._as_stage() for transform in transforms] if names is None else transforms
        self.random_transforms = [type(transform).__name__ for transform in transforms if transform.random]
        self._bound: dict[object, _Bound] = {}

    def _bind_one(self, index: int, fields: Fields) -> Op:
        transform = self.transforms[index]
        try:
            return transform.bind(fields, self._streams[index])
        except ValueError as error:
            if transform._fieldwise:  # It has said which field is at fault.
                raise
            raise ValueError(f"{type(transform).__name__} on {listing(fields)}: {error}") from None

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
        for index, transform in enumerate(self.transforms):
            given = {name: known[name] or ABSENT for name in self.names if name in known}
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
        names = self.names or ()
        for transform in reversed(self.transforms):
            for group in [[name] for name in names] if transform._fieldwise else [list(names)]:
                if not needed.isdisjoint([*group, *(transform.output_names(group) or needed)]):
                    needed.update(group)

    def _check_samples(self, batch: Batch, count: int) -> None:
        for name in filter(batch.__contains__, self.names or ()):
            if is_nested(batch[name]):
                raise ValueError(f"To transform {name!r}, each sample must be one array, not a list or dict.")
            if isinstance(batch[name], np.generic) or len(batch[name]) != count:
                raise ValueError(
                    f"Transforms need a sample of {name!r} for each of the {count} rows, but an earlier PerBatch "
                    "changed their number. Make that the last stage."
                )

    def _inputs(self, start: int, batch: Batch, fields: Fields) -> dict[Any, Field]:
        """Return the fields to bind the transform at `start` to, or none if those that it needs were not read."""
        if self.names is None:
            return dict(fields)
        given = {name: fields[name] for name in self.names if name in batch}
        for name, field in given.items():
            if isinstance(batch[name], np.ndarray) and None in field.shape:
                given[name] = dataclasses.replace(field, shape=batch[name].shape[1:])
        if len(given) == len(self.names) or not given:
            return given
        if all(transform._fieldwise for transform in self.transforms[start:]):
            return {name: given.get(name, ABSENT) for name in self.names}
        return given if start else {}

    def run(self, batch: Batch, fields: dict[Any, Field], context: BatchContext) -> None:
        """Transform `batch` in place, and keep `fields` up to date."""
        self._check_samples(batch, len(context.positions))
        start = 0
        while start < len(self.transforms) and (inputs := self._inputs(start, batch, fields)):
            first, (ops, start) = start, self._bound_from(start, inputs)
            given = {name: batch[name] for name in inputs if name in batch}
            names = list(given)
            if len(names) > 1:
                # The first transform that moves pixels decides, before any padding can hide a difference.
                coming = itertools.takewhile(lambda transform: transform._fieldwise, self.transforms[first:])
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
                batch[name], fields[name] = values, after.get(name) or infer_field(values, before.get(name))


def _refusal(given: object) -> TypeError:
    if isinstance(given, type) and issubclass(given, Transform):
        return TypeError(f"{given.__name__} is a class. Make a transform of it: {given.__name__}(...).")
    if callable(given):
        return TypeError(
            f"{given!r:.80} is not a Batchwell transform. Wrap it: PerSample(fn) calls it on each sample "
            "(input='pil' or 'torch' for torchvision), and PerBatch(fn) on each batch."
        )
    return TypeError(f"Expected a transform from batchwell.transforms, not {given!r:.80}.")


def _chains(stage: Mapping[Any, object], number: int) -> list[Chain]:
    chains: list[Chain] = []
    for key, given in stage.items():
        names = key if isinstance(key, tuple) else (key,)
        if not names or len(set(names)) < len(names):
            raise ValueError(f"The key {key!r} must name one or more different fields.")
        transforms: list[Any] = list(given) if isinstance(given, list | tuple) else [given]
        for transform in transforms:
            if not isinstance(transform, Transform):
                raise _refusal(transform)
            if transform._runs_users_code and len(names) > 1:
                raise ValueError(
                    f"{type(transform).__name__} cannot keep the fields {key!r} in step. Make it a stage of its own, "
                    "where its function takes and returns the whole dict."
                )
        # Saved states depend on these names. Fields draw by the first of a key, so a mask changes no image's draws.
        earlier = sum(chain.names is not None and chain.names[0] == names[0] for chain in chains)
        streams = [f"{number}/{names[0]}/{earlier}/{index}" for index in range(len(transforms))]
        chains.append(Chain(names, transforms, streams))
    return chains


def parse_stages(transforms: Stages) -> list[Chain]:
    """Return everything that `transforms` asks for, in order."""
    if transforms is None:
        return []
    listed = isinstance(transforms, Sequence) and not isinstance(transforms, str)
    chains: list[Chain] = []
    for number, stage in enumerate(transforms if listed else [transforms]):  # type: ignore[arg-type]
        if isinstance(stage, Mapping):
            chains += _chains(stage, number)
        elif isinstance(stage, Transform):
            chains.append(Chain(stage._stage_fields(), [stage], [str(number)]))
        else:
            raise _refusal(stage)
    return chains


class Pipeline:
    """A pipeline runs stages of transforms. Making one raises every error that can be known without data.

    `fields` is None for data that is known only by its values.
    """

    def __init__(self, transforms: Stages, fields: Mapping[str, Field] | None) -> None:
        self._given, self._chains = transforms, parse_stages(transforms)
        self.input_fields = None if fields is None else dict(fields)
        known: dict[str, Field | None] = dict(fields or {})
        # This is None if only running tells which fields the result has, and holds None where it tells what one is.
        self.output_fields = known if fields is not None and all(c.check(known) for c in self._chains) else None
        self.runs_users_code = any(one._runs_users_code for chain in self._chains for one in chain.transforms)
        self.works_by_sample = all(one._by_sample for chain in self._chains for one in chain.transforms)

    def __reduce__(self) -> tuple[object, ...]:
        return Pipeline, (self._given, self.input_fields)

    def fix_arguments(self) -> None:
        """Refuse any later change to the transforms, by whose arguments the operations have sized their buffers."""
        for chain in self._chains:
            for transform in chain.given:
                object.__setattr__(transform, "_is_in_use", True)

    def random_transforms(self) -> list[str]:
        """Return the names of the transforms that draw random numbers."""
        return [name for chain in self._chains for name in chain.random_transforms]

    def transforms_of(self, name: object) -> list[Transform]:
        """Return the transforms that apply to one field, in order."""
        return [transform for chain in self._chains if name in (chain.names or ()) for transform in chain.transforms]

    def inputs_for(self, outputs: Collection[str]) -> list[str]:
        """Return the fields that must be read to give `outputs`."""
        needed = set(outputs)
        for chain in reversed(self._chains):
            chain.add_inputs(needed)
        return [name for name in self.input_fields or () if self.output_fields is None or name in needed]

    def run(self, batch: Batch, context: BatchContext) -> tuple[Batch, dict[Any, Field]]:
        """Decode and transform a batch, which may lack fields that are not in use. Also describe the result."""
        declared, batch = self.input_fields, dict(batch)
        fields = {name: declared[name] if declared else infer_field(values, None) for name, values in batch.items()}
        for chain in self._chains:
            for name in chain.names or () if self.output_fields is None else ():
                if name not in batch:
                    raise ValueError(unknown("field in transforms:", name, batch))
            chain.run(batch, fields, context)
        for name, values in batch.items():
            if isinstance(values, list):
                batch[name] = decoded(values, fields[name], context)
        return batch, fields

    def read(self, columns: Mapping[str, Column], rows: Rows) -> tuple[Batch, dict[Any, Field]]:
        """Read and transform rows outside any epoch, so that each draws by its own number."""
        context = BatchContext(0, np.ascontiguousarray(rows), rows)
        return self.run({name: column.read(rows, context) for name, column in columns.items()}, context)

    def cache_key(self, key: str | None) -> str:
        """Return text that differs whenever the results might."""
        chains = [(c.names, [one._cache_key(key is not None) for one in c.transforms]) for c in self._chains]
        return repr([key, *chains])
