"""Defines Views, which makes several views of a sample that is decoded once."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from batchwell._native.arrays import Rows, Values
from batchwell.codecs.timed import Recording, Steps
from batchwell.dataset.field import TIMED_KINDS, Field, decoded, marks_name, pick
from batchwell.errors import RowError, unknown
from batchwell.transforms.arguments import parse_count
from batchwell.transforms.chain import Chain
from batchwell.transforms.clips import ClipOp
from batchwell.transforms.pipeline import Step, as_transforms
from batchwell.transforms.transform import Batch, BatchContext, Fields, Op, Transform

_MOST_REPEATS = 1024


def _repeated(field: Field, count: int | None) -> Field:
    """Return a view's field with the axis of its repeats, if it has one."""
    if count is None:
        return field
    return dataclasses.replace(field, shape=(count, *field.shape), axes=field.axes and "v" + field.axes)


class _ViewsOp(Op):
    """Runs each view's chain on the field `source`. The repeats of a view are one long batch."""

    takes_encoded = True

    def __init__(self, source: str, field: Field, chains: Mapping[str, Chain], repeat: Mapping[str, int]) -> None:
        self._source, self._field, self._chains, self._repeat = source, field, chains, repeat
        outputs: dict[str, Field | None] = {}
        for name, chain in chains.items():
            known: dict[str, Field | None] = {source: field}
            if not chain.check(known) or known.keys() - {marks_name(source)} != {source}:
                raise ValueError(f"the view {name!r} must not add or remove fields. Do that in a later stage.")
            for result_name, result in known.items():
                outputs[self._renamed(result_name, name)] = result and _repeated(result, repeat.get(name))
        described = {name: field for name, field in outputs.items() if field}
        self.outputs = described if len(described) == len(outputs) else None

    def _renamed(self, result_name: str, view: str) -> str:
        return view if result_name == self._source else marks_name(view)

    @contextlib.contextmanager
    def _repeating(self, name: str, context: BatchContext) -> Iterator[Rows]:
        """Let the block draw for each repeat of a view. Yield the place in the batch of each repeat's sample."""
        count = self._repeat.get(name, 1)
        places = np.arange(len(context.rows)).repeat(count)
        positions = (context.positions[:, None] * count + np.arange(count)).ravel()
        with context.with_samples(positions, context.rows[places]):
            yield places

    def _decoded_once(self, values: Values, context: BatchContext) -> Values:
        """Decode the samples. If every view starts with a clip, only the steps of those are decoded."""
        steps: list[list[Steps]] = [[] for _ in values] if self._field.kind in TIMED_KINDS else []
        for name, chain in self._chains.items():
            first_op = next((op for op, _ in chain.operations({self._source: self._field})), None)
            if not (steps and isinstance(first_op, ClipOp)):
                return decoded(values, self._field, context)
            with self._repeating(name, context) as places:
                clips = first_op.wanted_steps(self._source, [values[place] for place in places], context)
            for place, clip in zip(places, clips, strict=True):
                steps[place].append(clip)
        with context.decoding():
            return [
                sample.preloaded(clips, context) if isinstance(sample, Recording) else sample
                for sample, clips in zip(values, steps, strict=True)
            ]

    def _grouped(self, name: str, values: Values, context: BatchContext) -> Values:
        """Put the repeats of each sample on a new axis."""
        count = self._repeat[name]
        if isinstance(values, np.ndarray):
            return values.reshape(len(context.rows), count, *values.shape[1:])
        samples = [values[first : first + count] for first in range(0, len(values), count)]
        for row, views in zip(context.rows, samples, strict=True):
            if len({np.shape(view) for view in views}) > 1:
                raise RowError(
                    row, f"the repeats of the view {name!r} differ in size. End it with a crop.", self._source
                )
        return list(map(np.stack, samples))

    def _view(self, name: str, values: Values, context: BatchContext) -> dict[str, tuple[Values, Field]]:
        """Return a view and, if it is a clip, the marks of its real steps."""
        chain, fields = self._chains[name], {self._source: self._field}
        with self._repeating(name, context) as places:
            if not chain.leaves_input(fields):
                values = pick(values, places, context)
            elif len(places) > len(values):
                values = [values[place] for place in places.tolist()]
            batch = {self._source: values}
            chain.run(batch, fields, context)
        results = {}
        for result_name, values in batch.items():
            new_name = self._renamed(result_name, name)
            values = decoded(values, fields[result_name], context)
            values = self._grouped(name, values, context) if name in self._repeat else values
            results[new_name] = values, _repeated(fields[result_name], self._repeat.get(name))
        return results

    def __call__(self, batch: Batch, context: BatchContext) -> Batch:
        values = self._decoded_once(batch[self._source], context)
        results: dict[str, tuple[Values, Field]] = {}
        for name in self._chains:
            results |= self._view(name, values, context)
        context.described |= {name: field for name, (_, field) in results.items()}
        return {name: values for name, (values, _) in results.items()}


class Views(Transform):
    """Replace the field `field` with a field for each of `views`, which maps a name to its transforms. It is a stage.

    Each image is decoded once, and each view has its own draws. `repeat` maps a view to how many of it a sample gets,
    on a new axis after the batch's. If every view starts with a clip, a video decodes just the frames of them all, and
    a view that is a `RandomClip` or a `CenterClip` adds `VIEW_valid`.
    """

    works_by_sample = True

    def __init__(
        self, field: str, views: Mapping[str, Step | Sequence[Step]], repeat: Mapping[str, int] | None = None
    ) -> None:
        if not (isinstance(field, str | int) and isinstance(views, Mapping) and views):
            raise TypeError("Views takes a field's name and its views, as in Views('image', {'a': [...], 'b': [...]}).")
        if not isinstance(repeat, Mapping | None):
            raise TypeError(f"repeat must map views to numbers, as in {{'b': 8}}, not {repeat!r}.")
        self.field = field
        self.views = dict(views)
        self.repeat = dict(repeat or {})
        for name, count in self.repeat.items():
            if name not in self.views:
                raise ValueError(unknown("view in repeat:", name, self.views))
            parse_count("repeat", count, 1, _MOST_REPEATS)
        self.random = any(part.random for part in self.inner_transforms())

    def inner_transforms(self) -> Iterable[Transform]:
        return [transform for steps in self.views.values() for transform in as_transforms(steps)]

    def transforms_making(self, name: Any) -> Iterable[Transform]:
        return [
            part for transform in as_transforms(self.views.get(name, [])) for part in transform.transforms_making(name)
        ]

    def stage_fields(self) -> tuple[str, ...]:
        return (self.field,)

    def complete_key(self, names: tuple[Any, ...], fields: Fields) -> tuple[Any, ...]:
        return names

    def output_names(self, names: Sequence[str]) -> Sequence[str]:
        clips = [name for name, steps in self.views.items() if any(map(self._marks_steps, as_transforms(steps)))]
        return [*self.views, *(marks_name(name) for name in clips)]

    def _marks_steps(self, transform: Transform) -> bool:
        return marks_name(self.field) in (transform.output_names([self.field]) or ())

    def bind(self, fields: Fields, stream: str) -> Op:
        if list(fields) != [self.field]:
            raise ValueError("it is a stage of its own, as in transforms=[Views(field, views), {view: [...]}].")
        chains = {
            name: Chain.within((self.field,), as_transforms(steps), f"{stream}/{name}")
            for name, steps in self.views.items()
        }
        return _ViewsOp(self.field, fields[self.field], chains, self.repeat)

    def describe_for_cache(self, has_key: bool) -> str:
        views = {
            name: [step.describe_for_cache(has_key) for step in as_transforms(steps)]
            for name, steps in self.views.items()
        }
        return f"Views {self.field!r} {views} {self.repeat}"
