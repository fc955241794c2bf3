"""Defines the transforms that choose among others."""

from __future__ import annotations

import dataclasses
from abc import abstractmethod
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from batchwell._native.arrays import Array, Rows, Values
from batchwell._native.buffers import gather, scatter
from batchwell.dataset.collate import collate, infer_field
from batchwell.dataset.field import Field, decoded, fixed_shape, shared_shape, summary
from batchwell.dataset.views import put_samples
from batchwell.transforms.arguments import parse_numbers, parse_probability
from batchwell.transforms.axes import with_usual_axes
from batchwell.transforms.chain import Chain
from batchwell.transforms.mixing import Mixing
from batchwell.transforms.pipeline import Step, as_transforms
from batchwell.transforms.transform import Batch, BatchContext, Fields, Op, Transform, with_parts
from batchwell.transforms.trial import as_in_trial


def _named(field: Field) -> Field:
    """Return an image field with its axes named, as a transform that changes it leaves it."""
    if field.axes or len(field.shape) < 3:
        return field
    return with_usual_axes(field) or field


def _either(name: object, fields: Sequence[Field]) -> Field:
    """Return the field that holds the samples of any of these."""
    first, *others = map(_named, fields)
    for other in others:
        if (other.dtype, len(other.shape)) != (first.dtype, len(first.shape)) or (
            None not in (first.axes, other.axes) and other.axes != first.axes
        ):
            raise ValueError(
                f"one choice gives {name!r} as {summary(first)}, and another as {summary(other)}. Change the type and "
                "the layout before or after it."
            )
    return dataclasses.replace(first, shape=shared_shape(field.shape for field in fields))


def _part(values: Values, places: Rows, context: BatchContext) -> Values:
    if isinstance(values, list):
        return [values[place] for place in places.tolist()]
    out = context.empty((len(places), *values.shape[1:]), values.dtype)
    gather(values, places, out)
    return out


class _ChoiceOp(Op):
    """An operation that takes each sample, or the whole batch, through one of its chains."""

    takes_encoded = True

    def __init__(self, chains: Sequence[Chain], weights: Array, by_sample: bool, fields: Fields, stream: str) -> None:
        self._chains, self._by_sample, self._fields, self._stream = chains, by_sample, fields, stream
        self._edges = np.cumsum(weights)[:-1] / weights.sum()
        results: list[dict[str, Any]] = [dict(fields) for _ in chains]
        are_named = [chain.check(result) for chain, result in zip(chains, results, strict=True)]
        if not all(are_named) or any(result.keys() != fields.keys() for result in results):
            raise ValueError("a choice must not add or remove fields. Do that before or after it.")
        if all(field for result in results for field in result.values()):
            self.outputs = {name: _either(name, [result[name] for result in results]) for name in fields}

    def _joined(self, name: str, before: Values, parts: Sequence[tuple[Rows, Any]], context: BatchContext) -> Values:
        """Return a field's samples in their order. Those that are in none of the `parts` are as in `before`."""
        field = self.outputs[name] if self.outputs else None
        shape = None if field is None else fixed_shape(field)
        if field is not None and shape is not None:
            is_reused = isinstance(before, np.ndarray) and (before.dtype, before.shape[1:]) == (field.dtype, shape)
            if is_reused or sum(len(places) for places, _ in parts) == len(before):
                out = np.require(before, None, "W") if is_reused else context.empty((len(before), *shape), field.dtype)
                for places, values in parts:
                    scatter(out, places, np.asarray(values))
                return out
        samples = list(before)
        for places, values in parts:
            put_samples(samples, places, values)
        samples = list(decoded(samples, field or dataclasses.replace(self._fields[name], shape=(None,)), context))
        if field is not None:
            return samples if shape is None else np.stack(samples)
        joined = collate(samples, context)
        result: Values = as_in_trial(name, joined, infer_field(joined, self._fields[name]), self._stream, context)
        return result

    def __call__(self, batch: Batch, context: BatchContext) -> Batch:
        draws = context.uniform(self._stream, 1)[:, 0]
        chosen = np.searchsorted(self._edges, draws if self._by_sample else draws[:1], side="right")
        if not self._by_sample:
            fields = dict(self._fields)
            self._chains[chosen[0]].run(batch, fields, context)
            context.described |= fields
            return {name: decoded(values, fields[name], context) for name, values in batch.items()}
        parts: dict[str, list[tuple[Rows, Values]]] = {name: [] for name in batch}
        for number, chain in enumerate(self._chains):
            places = np.flatnonzero(chosen == number)
            if len(places) and chain.transforms:
                part = {name: _part(values, places, context) for name, values in batch.items()}
                fields = dict(self._fields)
                with context.with_samples(context.positions[places], context.rows[places]):
                    chain.run(part, fields, context)
                for name, values in part.items():
                    parts[name].append((places, decoded(values, fields[name], context)))
        return {name: self._joined(name, values, parts[name], context) for name, values in batch.items()}


class _Choosing(Transform):
    """A transform that draws one of several lists for each sample, or for the whole batch if one mixes samples."""

    random = works_by_sample = True

    @abstractmethod
    def _choices(self) -> tuple[list[list[Transform]], Sequence[float]]:
        """Check the arguments, and return the lists and their weights."""

    def inner_transforms(self) -> Iterable[Transform]:
        return [transform for choice in self._choices()[0] for transform in choice]

    def bind(self, fields: Fields, stream: str) -> Op:
        choices, weights = self._choices()
        # Labels must be shares of the classes in a batch that is not mixed too.
        mixings = [part for part in with_parts(self.inner_transforms()) if isinstance(part, Mixing)]
        encodings = [mixings[0].label_encoding()] if mixings else []
        chains = [
            Chain.within(tuple(fields), [*choice, *encodings], f"{stream}/{number}")
            for number, choice in enumerate(choices)
        ]
        return _ChoiceOp(chains, np.array(weights), not encodings, fields, stream)

    def describe_for_cache(self, has_key: bool) -> str:
        return f"{type(self).__name__} {[part.describe_for_cache(has_key) for part in self.inner_transforms()]}"


def _listed(transforms: Any) -> tuple[Any, ...]:
    if isinstance(transforms, str) or not isinstance(transforms, Iterable):
        raise TypeError(f"transforms must be a list of transforms, not {transforms!r:.80}.")
    if not (listed := tuple(transforms)):
        raise ValueError("transforms must hold at least one transform.")
    return listed


class RandomApply(_Choosing):
    """With probability `p`, apply all of `transforms` to a sample. They must keep its type and layout."""

    def __init__(self, transforms: Sequence[Step], p: float = 0.5) -> None:
        self.transforms = _listed(transforms)
        self.p = parse_probability(p)
        self._choices()

    def _choices(self) -> tuple[list[list[Transform]], Sequence[float]]:
        return [as_transforms(self.transforms, keeps_layout=True), []], (self.p, 1 - self.p)


class RandomChoice(_Choosing):
    """Apply one of `transforms`, each of which may be a list, to a sample. `p` has their weights, by default equal."""

    def __init__(self, transforms: Sequence[Step | Sequence[Step]], p: Sequence[float] | None = None) -> None:
        self.transforms = _listed(transforms)
        self.p = None if p is None else parse_numbers("p", p)
        self._choices()

    def _choices(self) -> tuple[list[list[Transform]], Sequence[float]]:
        weights = (1.0,) * len(self.transforms) if self.p is None else self.p
        if len(weights) != len(self.transforms) or min(weights) < 0 or not sum(weights):
            raise ValueError(
                f"p must have a weight of 0 or more for each of the {len(self.transforms)} transforms, and not only "
                f"zeros, but is {self.p}."
            )
        return [as_transforms(choice, keeps_layout=True) for choice in self.transforms], weights
