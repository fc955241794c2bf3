"""Defines Views, which makes several views of an image that is decoded once."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from batchwell._native.arrays import Values
from batchwell.dataset.field import Field, pick
from batchwell.errors import DataError, unknown
from batchwell.transforms.arguments import parse_count
from batchwell.transforms.chain import Chain
from batchwell.transforms.pipeline import Step, as_transforms
from batchwell.transforms.transform import Batch, BatchContext, Fields, Op, Transform

_MOST_REPEATS = 1024


def _repeated(field: Field, count: int | None) -> Field:
    """Return a view's field with the axis of its repeats, if it has one."""
    if count is None:
        return field
    return dataclasses.replace(field, shape=(count, *field.shape), axes=field.axes and "v" + field.axes)


class _ViewsOp(Op):
    """This operation runs each view's chain on the field `source`. The repeats of a view are one long batch."""

    def __init__(self, source: str, field: Field, chains: Mapping[str, Chain], repeat: Mapping[str, int]) -> None:
        self._source, self._field, self._chains, self._repeat = source, field, chains, repeat
        outputs = {}
        for name, chain in chains.items():
            known: dict[str, Field | None] = {source: field}
            if not chain.check(known) or list(known) != [source]:
                raise ValueError(f"the view {name!r} must not add or remove fields. Do that in a later stage.")
            if result := known[source]:
                outputs[name] = _repeated(result, repeat.get(name))
        self.outputs = outputs if len(outputs) == len(chains) else None

    def _view(self, name: str, values: Values, context: BatchContext) -> tuple[Values, Field]:
        chain, count, fields = self._chains[name], self._repeat.get(name, 1), {self._source: self._field}
        places = np.arange(len(values)).repeat(count)
        if not chain.leaves_input(fields):
            values = pick(values, places, context)
        elif count > 1:
            values = [values[place] for place in places.tolist()]
        positions = (context.positions[:, None] * count + np.arange(count)).ravel()
        batch = {self._source: values}
        with context.with_samples(positions, context.rows[places]):
            chain.run(batch, fields, context)
        values, field = batch[self._source], _repeated(fields[self._source], self._repeat.get(name))
        if name not in self._repeat:
            return values, field
        if isinstance(values, np.ndarray):
            return values.reshape(len(context.rows), count, *values.shape[1:]), field
        samples = [values[first : first + count] for first in range(0, len(values), count)]
        for row, views in zip(context.rows, samples, strict=True):
            if len({np.shape(view) for view in views}) > 1:
                raise DataError(f"Row {row}: the repeats of the view {name!r} differ in size. End it with a crop.")
        return list(map(np.stack, samples)), field

    def __call__(self, batch: Batch, context: BatchContext) -> Batch:
        views = {name: self._view(name, batch[self._source], context) for name in self._chains}
        context.described |= {name: field for name, (_, field) in views.items()}
        return {name: values for name, (values, _) in views.items()}


class Views(Transform):
    """Replace the field `field` with a field for each of `views`, which maps a name to its transforms. This is a stage.

    Each image is decoded once, and each view has its own draws. `repeat` maps a view to how many of it a sample gets,
    on a new axis after the batch's.
    """

    works_by_sample = True

    def __init__(
        self, field: str, views: Mapping[str, Step | Sequence[Step]], repeat: Mapping[str, int] | None = None
    ) -> None:
        if not (isinstance(field, str | int) and isinstance(views, Mapping) and views):
            raise TypeError("Views takes a field's name and its views, as in Views('image', {'a': [...], 'b': [...]}).")
        if not isinstance(repeat, Mapping | None):
            raise TypeError(f"repeat must map views to numbers, as in {{'b': 8}}, not {repeat!r}.")
        self.field, self.views, self.repeat = field, dict(views), dict(repeat or {})
        for name, count in self.repeat.items():
            if name not in self.views:
                raise ValueError(unknown("view in repeat:", name, self.views))
            parse_count("repeat", count, 1, _MOST_REPEATS)
        self.random = any(part.random for part in self.inner_transforms())

    def inner_transforms(self) -> Iterable[Transform]:
        return [transform for given in self.views.values() for transform in as_transforms(given)]

    def transforms_making(self, name: Any) -> Iterable[Transform]:
        return [part for transform in as_transforms(self.views[name]) for part in transform.transforms_making(name)]

    def stage_fields(self) -> tuple[str, ...]:
        return (self.field,)

    def complete_key(self, names: tuple[Any, ...], fields: Fields) -> tuple[Any, ...]:
        return names

    def output_names(self, names: Sequence[str]) -> Sequence[str]:
        return list(self.views)

    def bind(self, fields: Fields, stream: str) -> Op:
        if list(fields) != [self.field]:
            raise ValueError("it is a stage of its own, as in transforms=[Views(field, views), {view: [...]}].")
        chains = {
            name: Chain.within((self.field,), as_transforms(given), f"{stream}/{name}")
            for name, given in self.views.items()
        }
        return _ViewsOp(self.field, fields[self.field], chains, self.repeat)

    def describe_for_cache(self, has_key: bool) -> str:
        views = {
            name: [one.describe_for_cache(has_key) for one in as_transforms(given)]
            for name, given in self.views.items()
        }
        return f"Views {self.field!r} {views} {self.repeat}"
