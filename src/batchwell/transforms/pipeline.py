"""Reads the `transforms` argument into chains, checks them against the fields, and runs them over a batch."""

from __future__ import annotations

import contextlib
import dataclasses
import itertools
import threading
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np

from batchwell._native.arrays import Rows
from batchwell.dataset.collate import infer_field
from batchwell.dataset.column import Column
from batchwell.dataset.field import KINDS, Field, decoded
from batchwell.errors import unknown
from batchwell.transforms import recognition
from batchwell.transforms.chain import Chain
from batchwell.transforms.following import is_named_as_mask, with_followers
from batchwell.transforms.transform import ABSENT, Batch, BatchContext, Fields, Transform, with_parts
from batchwell.transforms.trial import trial_rows

# A stage maps a field's name, or a tuple of names, to its transforms; or it is one transform of the whole batch.
# A callable is one of torchvision's transforms.
Step: TypeAlias = Transform | Callable[..., object]
Stage: TypeAlias = Mapping[Any, Step | Sequence[Step]] | Step
Stages: TypeAlias = Stage | Sequence[Stage] | None


def is_built_in(transform: Transform) -> bool:
    """Tell whether a transform's class is Batchwell's, and not a user's subclass."""
    return type(transform).__module__.startswith("batchwell.")


def _refusal(step: object) -> TypeError:
    if isinstance(step, type) and issubclass(step, Transform):
        return TypeError(f"{step.__name__} is a class. Make a transform of it: {step.__name__}(...).")
    if callable(step):
        return TypeError(
            f"{step!r:.80} is not a transform of Batchwell or of torchvision. Wrap it: PerSample(fn) calls it on "
            "each sample, and PerBatch(fn) on each batch."
        )
    return TypeError(f"Expected a transform from batchwell.transforms, not {step!r:.80}.")


def as_transforms(steps: object, keeps_layout: bool = False) -> list[Transform]:
    """Return the transforms for one or a list of them, ours or torchvision's. Those give tensors' order of axes."""
    transforms: list[Transform] = []
    listed: Sequence[Any] = steps if isinstance(steps, list | tuple) else [steps]
    for is_pasted, run in itertools.groupby(listed, recognition.is_transform):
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
    for position, (key, steps) in enumerate(stage.items()):
        names = key if isinstance(key, tuple) else (key,)
        if not names or len(set(names)) < len(names):
            raise ValueError(f"The key {key!r} must name one or more different fields.")
        transforms = as_transforms(steps)
        for transform in with_parts(transforms):
            if transform.takes_one_field and len(names) > 1:
                raise ValueError(
                    f"{type(transform).__name__} cannot keep the fields {key!r} in step. Make it a stage of its own, "
                    "where its function takes and returns the whole dict."
                )
        if count := max((index + 1 for index, step in enumerate(transforms) if step.decodes), default=0):
            # Decoding comes as early in its stage as it can, so that a mask is one by the time that its image moves.
            sharing = (place + 1 for place, chain in enumerate(chains) if set(names) & set(chain.names or ()))
            streams = [f"{number}/decode/{position}/{index}" for index in range(count)]
            chains.insert(max(sharing, default=0), Chain(names, transforms[:count], streams))
            transforms = transforms[count:]
        # Saved states depend on these names. Fields draw by the first of a key, so a mask changes no image's draws.
        earlier = sum(chain.names is not None and chain.names[0] == names[0] and not chain.decodes for chain in chains)
        streams = [f"{number}/{names[0]}/{earlier}/{index}" for index in range(len(transforms))]
        chains.append(Chain(names, transforms, streams))
    return chains


def _check_fill_keys(chain: Chain, fields: Fields) -> None:
    choices = dict.fromkeys([*fields, *KINDS, "others"])
    for step in with_parts(chain.transforms):
        for key in step.fill_keys():
            if key not in choices:
                raise ValueError(f"{step.step_name()}: {unknown('field in fill:', key, choices)}")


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
                chains.append(Chain(stage.stage_fields(), [stage], [str(number)]))
            else:
                raise _refusal(stage)
    return chains


def _check_order(chains: Iterable[Chain]) -> None:
    """Let each transform refuse those before it."""
    steps = [(set(chain.names or ()), step) for chain in chains for step in with_parts(chain.transforms)]
    for (earlier_names, earlier), (names, step) in itertools.combinations(steps, 2):
        step.check_after(earlier, not names.isdisjoint(earlier_names))


class Pipeline:
    """Runs stages of transforms. Making a pipeline raises every error that can be known without data.

    `fields` is None for data that is known only by its values.
    """

    def __init__(self, transforms: Stages, fields: Mapping[str, Field] | None) -> None:
        self.given, self._chains = transforms, parse_stages(transforms)
        _check_order(self._chains)
        self.input_fields = None if fields is None else dict(fields)
        # The fields before each chain, as they were last known.
        self._fields_before: list[Fields] = []
        # None if only running tells which fields the result has. A value is None if only running describes it.
        self.output_fields: dict[str, Field | None] | None = None if fields is None else dict(fields)
        latest = dict(fields or {})
        for chain in self._chains:
            self._fields_before.append(latest)
            if self.output_fields is not None:
                _check_fill_keys(chain, latest)
            if self.output_fields is not None and chain.check(self.output_fields):
                latest = {name: field or latest.get(name, ABSENT) for name, field in self.output_fields.items()}
            else:
                self.output_fields = None
        self._chains_by_inputs: dict[frozenset[str], list[Chain]] = {}
        self._chains_with_new_masks: dict[object, list[Chain]] = {}
        steps = self.all_transforms()
        for step in steps:
            step.seal_arguments()
        self.drops_boxes = any(step.drops_boxes for step in steps)
        self.runs_users_code = any(step.runs_users_code for step in steps)
        self.is_thread_safe = all(step.thread_safe for step in steps if step.runs_users_code)
        self._reading = threading.RLock()
        self.works_by_sample = all(step.works_by_sample for step in steps)
        self.unfused = [name for step in steps for name in step.unfused_names]
        # What the trial found, or None before it.
        self._varying: dict[tuple[str, Any], tuple[int | None, ...]] | None = None

    def __reduce__(self) -> tuple[object, ...]:
        return Pipeline, (self.given, self.input_fields), {"_varying": self._varying}

    def _chains_for(self, inputs: Collection[str]) -> list[Chain]:
        """Return the chains, in which the masks, boxes and keypoints among `inputs` follow their images."""
        used = frozenset(inputs if self.input_fields else ())
        if used not in self._chains_by_inputs:
            unread = (self.input_fields or {}).keys() - used
            self._chains_by_inputs[used] = with_followers(self._chains, self._fields_before, unread)
        return self._chains_by_inputs[used]

    def run_trial(self, columns: Mapping[str, Column]) -> None:
        """Find, once, which results of users' code vary in shape, and which fields have a row for each box."""
        chains = list(self._chains_for(columns))
        while chains and not any(step.stacks_results or step.drops_boxes for step in with_parts(chains[-1].transforms)):
            chains.pop()
        if self._varying is not None or not (chains and columns):
            return
        varying: dict[tuple[str, Any], tuple[int | None, ...]] = {}
        # An error is left for the batch that meets it.
        with contextlib.suppress(Exception):
            rows = trial_rows(columns, even_if_alike=bool(self.unfused) or self.drops_boxes)
            if not len(rows):
                self._varying = varying
                return
            context = BatchContext(0, rows, rows)
            context.varying_shapes, context.is_trial = varying, True
            batch = {name: column.read(rows, context) for name, column in columns.items()}
            fields = {name: column.field for name, column in columns.items()}
            for chain in chains:
                chain.run(batch, fields, context)
        self._varying = varying

    def check_inputs(self, inputs: Collection[str]) -> None:
        """Refuse masks, boxes and keypoints among the fields that are read, if they cannot follow their images."""
        self._chains_for(inputs)

    def _first_chain(self, inputs: Collection[str], name: str) -> tuple[Chain | None, set[Any]]:
        """Return the first chain that may take a field, and the fields that it is known to take."""
        for chain in self._chains_for(inputs):
            taken = {*chain.declared_key(), *itertools.chain(*chain.followers)}
            if name in taken or not chain.declared_key():
                return chain, taken
        return None, set()

    def exclusive_chain(self, inputs: Collection[str], name: str) -> Chain | None:
        """Return the first chain that takes a field, if it takes no other."""
        chain, taken = self._first_chain(inputs, name)
        return chain if taken == {name} else None

    def ragged_inputs(self, inputs: Collection[str]) -> list[str]:
        """Return the fields that vary in length alone, and whose first transform takes a `Ragged`."""
        fields = self.input_fields or {}
        chains = {name: self._first_chain(inputs, name)[0] for name in inputs}
        return [
            name
            for name, chain in chains.items()
            if chain and chain.transforms and chain.transforms[0].takes_ragged and None not in fields[name].shape[1:]
        ]

    def built_in_chains(self, inputs: Collection[str]) -> list[tuple[Sequence[Transform], Fields]]:
        """Return the transforms of each chain that has only Batchwell's own, with the fields that they take."""
        return [
            (chain.transforms, {name: fields[name] for name in chain.declared_key()})
            for chain, fields in zip(self._chains, self._fields_before, strict=True)
            if fields.keys() >= set(chain.declared_key()) and not set(chain.declared_key()).isdisjoint(inputs)
            if all(is_built_in(part) and not part.runs_users_code for part in with_parts(chain.transforms))
        ]

    def all_transforms(self) -> list[Transform]:
        """Return every transform and its parts, in order."""
        return list(with_parts(step for chain in self._chains for step in chain.transforms))

    def random_transforms(self) -> list[str]:
        """Return the names of the transforms that draw random numbers."""
        return [name for chain in self._chains for name in chain.random_transforms]

    def transforms_of(self, name: object) -> list[Transform]:
        """Return the transforms that apply to one field, in order."""
        return [
            part
            for chain in self._chains
            for transform in chain.transforms
            if name in (transform.output_names(chain.declared_key()) or ())
            for part in transform.transforms_making(name)
        ]

    def inputs_for(self, outputs: Collection[str]) -> list[str]:
        """Return the fields that must be read to give `outputs`."""
        if self.output_fields is None:
            return list(self.input_fields or ())
        needed = set(outputs)
        for chain in reversed(self._chains):
            chain.add_inputs(needed)
        # Boxes that follow an image need its size, and its key may hold further followers.
        count = 0
        while count < len(needed):
            count = len(needed)
            for chain in reversed(self._chains_for(needed)):
                chain.add_inputs(needed)
        return [name for name in self.input_fields or () if name in needed]

    def run(
        self, batch: Batch, context: BatchContext, done: Mapping[str, tuple[int, Field]] | None = None
    ) -> tuple[Batch, dict[Any, Field]]:
        """Decode and transform a batch, which may lack fields that are not in use. Also describe the result.

        `done` has, for some fields, how many transforms of their `exclusive_chain` they have had, and their field.
        """
        declared, batch = self.input_fields, dict(batch)
        context.varying_shapes = self._varying or {}
        fields = {name: declared[name] if declared else infer_field(values, None) for name, values in batch.items()}
        starts = {}
        for name, (count, field) in (done or {}).items():
            starts[(name,)], fields[name] = count, field
        chains = list(self._chains_for(batch))
        for place in range(len(chains)):
            if self.output_fields is None:
                for name in chains[place].names or ():
                    if name not in batch:
                        raise ValueError(unknown("field in transforms:", name, batch))
                has_new_images = place and chains[place - 1].decodes
                if chains[place].names is not None and (self._mark_new_masks(place, fields, context) or has_new_images):
                    chains[place:] = self._chains_from(place, fields)
            chains[place].run(batch, fields, context, starts.pop(chains[place].declared_key(), 0))
        for name, values in batch.items():
            if isinstance(values, list):
                batch[name] = decoded(values, fields[name], context)
        return batch, fields

    def _mark_new_masks(self, place: int, fields: dict[Any, Field], context: BatchContext) -> bool:
        """Give their kind to the masks that users' code has made before a chain. Tell whether there are any."""
        known, marked = self._fields_before[place], False
        for name, field in fields.items():
            is_marked_by_class = name in context.masks and field.kind is None and len(field.shape) > 1
            if name not in known and (is_marked_by_class or is_named_as_mask(name, field)):
                fields[name], marked = dataclasses.replace(field, kind="mask"), True
        return marked

    def _chains_from(self, place: int, fields: Fields) -> list[Chain]:
        """Return the chains from `place` on, in which the followers among these fields follow their images."""
        # Users' code may give a new shape with every batch.
        key = place, *((name, field.kind, len(field.shape)) for name, field in fields.items())
        if key not in self._chains_with_new_masks:
            rest = self._chains[place:]
            self._chains_with_new_masks[key] = with_followers(rest, [dict(fields)] * len(rest), ())
        return self._chains_with_new_masks[key]

    def read(self, columns: Mapping[str, Column], rows: Rows, key: int = 0) -> tuple[Batch, dict[Any, Field]]:
        """Read and transform rows outside any epoch, so that each draws by its own number."""
        if self.drops_boxes:
            self.run_trial(columns)
        context = BatchContext(key, np.ascontiguousarray(rows), rows)
        context.call_alone = self._call_alone
        return self.run({name: column.read(rows, context) for name, column in columns.items()}, context)

    def _call_alone(self, work: Callable[[], Any]) -> Any:
        with self._reading:
            return work()

    def cache_key(self, key: str | None) -> str:
        """Return text that differs whenever the results might."""
        chains = [(c.names, [step.describe_for_cache(key is not None) for step in c.transforms]) for c in self._chains]
        return repr([key, *chains])
