"""Reads the `transforms` argument into chains, checks them against the fields, and runs them over a batch."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np

from batchwell._native.arrays import Rows
from batchwell.dataset.collate import infer_field
from batchwell.dataset.column import Column
from batchwell.dataset.field import POINT_KINDS, Field, decoded
from batchwell.errors import unknown
from batchwell.transforms import recognition
from batchwell.transforms.chain import Chain
from batchwell.transforms.transform import Batch, BatchContext, Transform, globals_restored, with_parts
from batchwell.transforms.trial import trial_rows

# A stage maps a field's name, or a tuple of names, to its transforms; or it is one transform of the whole batch.
# A callable is one of torchvision's transforms.
Step: TypeAlias = Transform | Callable[..., object]
Stage: TypeAlias = Mapping[Any, Step | Sequence[Step]] | Step
Stages: TypeAlias = Stage | Sequence[Stage] | None


def _refusal(given: object) -> TypeError:
    if isinstance(given, type) and issubclass(given, Transform):
        return TypeError(f"{given.__name__} is a class. Make a transform of it: {given.__name__}(...).")
    if callable(given):
        return TypeError(
            f"{given!r:.80} is not a transform of Batchwell or of torchvision. Wrap it: PerSample(fn) calls it on "
            "each sample, and PerBatch(fn) on each batch."
        )
    return TypeError(f"Expected a transform from batchwell.transforms, not {given!r:.80}.")


def as_transforms(given: object, keeps_layout: bool = False) -> list[Transform]:
    """Return the transforms for one or a list of them, ours or torchvision's. Those give tensors' order of axes."""
    transforms: list[Transform] = []
    steps: Sequence[Any] = given if isinstance(given, list | tuple) else [given]
    for is_pasted, run in itertools.groupby(steps, recognition.is_transform):
        if is_pasted:
            from batchwell.transforms.pasted.steps import adapt

            transforms += adapt(list(run), keeps_layout)
        else:
            transforms += run
    for transform in transforms:
        if not isinstance(transform, Transform):
            raise _refusal(transform)
    return transforms


def _chains(stage: Mapping[Any, object], number: int) -> list[Chain]:
    chains: list[Chain] = []
    for key, given in stage.items():
        names = key if isinstance(key, tuple) else (key,)
        if not names or len(set(names)) < len(names):
            raise ValueError(f"The key {key!r} must name one or more different fields.")
        transforms = as_transforms(given)
        for transform in with_parts(transforms):
            if transform._takes_one_field and len(names) > 1:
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
    stages: Any = transforms if listed else [transforms]
    for is_pasted, run in itertools.groupby(enumerate(stages), lambda pair: recognition.is_transform(pair[1])):
        numbers, steps = zip(*run, strict=True)
        if is_pasted:
            chains.append(Chain.within((), as_transforms(steps), f"{numbers[0]}/torchvision"))
            continue
        for number, stage in zip(numbers, steps, strict=True):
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
        # None if only running tells which fields the result has. A value is None if only running describes it.
        self.output_fields = known if fields is not None and all(c.check(known) for c in self._chains) else None
        every = list(with_parts(step for chain in self._chains for step in chain.transforms))
        for step in every:
            step._seal()
        self.runs_users_code = any(step._runs_users_code for step in every)
        self.works_by_sample = all(step._by_sample for step in every)
        self.unfused = [name for step in every for name in step._unfused]
        # What the trial found, or None before it.
        self._varying: dict[tuple[str, Any], tuple[int | None, ...]] | None = None

    def __reduce__(self) -> tuple[object, ...]:
        return Pipeline, (self._given, self.input_fields), {"_varying": self._varying}

    def run_trial(self, columns: Mapping[str, Column]) -> None:
        """Find, once, which results of users' code vary in shape, so that those are lists in every batch."""
        chains = list(self._chains)
        while chains and not any(step._stacks_results for step in with_parts(chains[-1].transforms)):
            chains.pop()
        if self._varying is not None or not (chains and columns):
            return
        varying: dict[tuple[str, Any], tuple[int | None, ...]] = {}
        # An error is left for the batch that meets it.
        with contextlib.suppress(Exception), globals_restored():
            rows = trial_rows(columns, even_if_alike=bool(self.unfused))
            context = BatchContext(0, rows, rows, own_globals=True)
            context._varying, context._is_trial = varying, True
            batch = {name: column.read(rows, context) for name, column in columns.items() if len(rows)}
            fields = {name: column.field for name, column in columns.items()}
            for chain in chains if batch else ():
                chain.run(batch, fields, context)
        self._varying = varying

    def cautions(self, used: Collection[str]) -> list[str]:
        """Return warnings about transforms that will not do what a user may expect, with these fields in use."""
        cautions = [caution for chain in self._chains for caution in chain.cautions]
        fields = self.input_fields or {}
        keys = [chain.key(fields) for chain in self._chains if self.output_fields is not None]
        for chain, key in zip(self._chains, keys, strict=False):
            moving = next((step for step in with_parts(chain.transforms) if step._moves_pixels), None)
            cautions += [
                f"{moving._name()} moves the pixels of {key[0]!r}, but {name!r} will not follow. Put both under one "
                f"key, as in {(key[0], name)}, or leave {name!r} out of output=."
                for name in used
                if moving and fields[name].kind in POINT_KINDS and not any(name in names for names in keys)
            ]
        return list(dict.fromkeys(cautions))

    def random_transforms(self) -> list[str]:
        """Return the names of the transforms that draw random numbers."""
        return [name for chain in self._chains for name in chain.random_transforms]

    def transforms_of(self, name: object) -> list[Transform]:
        """Return the transforms that apply to one field, in order."""
        return [
            part
            for chain in self._chains
            for transform in chain.transforms
            if name in (transform.output_names(chain._checked_key or chain.names or ()) or ())
            for part in transform._making(name)
        ]

    def inputs_for(self, outputs: Collection[str]) -> list[str]:
        """Return the fields that must be read to give `outputs`."""
        needed = set(outputs)
        for chain in reversed(self._chains):
            chain.add_inputs(needed)
        return [name for name in self.input_fields or () if self.output_fields is None or name in needed]

    def run(self, batch: Batch, context: BatchContext) -> tuple[Batch, dict[Any, Field]]:
        """Decode and transform a batch, which may lack fields that are not in use. Also describe the result."""
        declared, batch, context._varying = self.input_fields, dict(batch), self._varying or {}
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

    def read(self, columns: Mapping[str, Column], rows: Rows, key: int = 0) -> tuple[Batch, dict[Any, Field]]:
        """Read and transform rows outside any epoch, so that each draws by its own number."""
        context = BatchContext(key, np.ascontiguousarray(rows), rows)
        return self.run({name: column.read(rows, context) for name, column in columns.items()}, context)

    def cache_key(self, key: str | None) -> str:
        """Return text that differs whenever the results might."""
        chains = [(c.names, [step._cache_key(key is not None) for step in c.transforms]) for c in self._chains]
        return repr([key, *chains])
