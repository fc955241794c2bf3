"""Defines the base of Batchwell's samplers, and those that draw rows by weight."""

from __future__ import annotations

import functools
from abc import ABC, abstractmethod

import numpy as np
from numpy.typing import ArrayLike

from batchwell._native.arrays import Array, Rows
from batchwell._native.hashing import derive_key, digest
from batchwell._native.shuffles import uniform_at
from batchwell.dataset.labels import blank_rows, class_numbers, is_multilabel, read_labels
from batchwell.dataset.table import Table
from batchwell.dataset.windows import WindowColumn
from batchwell.errors import whole_number
from batchwell.order.streams import Epoch, Stream


class Sampler(ABC):
    """A sampler whose draws are a pure function of the seed, the epoch and the position, and so need no list."""

    @abstractmethod
    def stream(self, table: Table | None, row_count: int, seed: int) -> Stream:
        """Return its draws over some data. `table` is None unless that is a Batchwell Dataset."""


class Weighted(Sampler):
    """Draws `num_samples` rows an epoch, each with a chance in proportion to its weight.

    By default an epoch is as long as the data; without replacement, as long as the number of weights above zero.
    """

    def __init__(self, weights: ArrayLike, num_samples: int | None = None, replacement: bool = True) -> None:
        self.weights = np.asarray(weights).astype(np.float64)
        if self.weights.ndim != 1:
            raise ValueError(f"weights must hold one number for each row, not have the shape {self.weights.shape}.")
        bad = np.flatnonzero(~(np.isfinite(self.weights) & (self.weights >= 0)))
        if len(bad):
            value = self.weights[bad[0]]
            what = "NaN" if np.isnan(value) else f"{'negative' if value < 0 else 'infinite'} ({value})"
            raise ValueError(
                f"The weight of row {bad[0]} is {what}; {len(bad):,} in all are not finite and at least 0."
            )
        drawable = int(np.count_nonzero(self.weights))
        if not drawable:
            raise ValueError("All weights are zero, so no row can be drawn.")
        self.weights /= self.weights.max()
        self.replacement = bool(replacement)
        default = len(self.weights) if replacement else drawable
        self.num_samples = default if num_samples is None else whole_number("num_samples", num_samples, 1)
        if not replacement and self.num_samples > drawable:
            raise ValueError(
                f"num_samples is {self.num_samples:,}, but only {drawable:,} rows have a weight above zero. "
                "Lower it, or pass replacement=True."
            )

    def __len__(self) -> int:
        return self.num_samples

    def stream(self, table: Table | None, row_count: int, seed: int) -> Stream:
        return WeightedStream(self, row_count, seed)


class Balanced(Sampler):
    """Draws with replacement so that every class of `field` is as likely. It skips blank labels.

    For a multi-hot field, a draw picks a tag and then a row that has it; having no tag counts as one more.
    """

    def __init__(self, field: str, num_samples: int | None = None) -> None:
        if not isinstance(field, str):
            raise TypeError(f"Balanced takes the name of the label field, not {field!r:.60}. For weights use Weighted.")
        self.field = field
        self.num_samples = None if num_samples is None else whole_number("num_samples", num_samples, 1)

    def stream(self, table: Table | None, row_count: int, seed: int) -> Stream:
        if table is None:
            raise TypeError("Balanced reads the labels of a Batchwell Dataset. For other data, use Weighted.")
        return balanced_stream(self, table, seed)


class WeightedStream(Stream):
    """The draws of a `Weighted`. With replacement they need no list, so each rank draws only its own positions.

    With `run_starts`, a weight is that of a run of rows, any of which may then be drawn.
    """

    mode = "sampler"

    def __init__(self, sampler: Weighted, row_count: int, seed: int, run_starts: Rows | None = None) -> None:
        super().__init__(row_count, seed)
        if run_starts is None and len(sampler.weights) != row_count:
            raise ValueError(f"There are {len(sampler.weights):,} weights, but the data has {row_count:,} rows.")
        self.sampler, self._run_starts = sampler, run_starts

    def length(self, epoch: int) -> int:
        return self.sampler.num_samples

    @functools.cached_property
    def _totals(self) -> Array:
        return np.cumsum(self.sampler.weights)

    @functools.cached_property
    def _digest(self) -> str:
        return digest(self.sampler.weights, self.sampler.num_samples)

    def _drawn_at(self, key: int, positions: Rows) -> Rows:
        drawn: Rows = np.searchsorted(self._totals, uniform_at(key, positions) * self._totals[-1], side="right")
        if (starts := self._run_starts) is None:
            return drawn
        shares = uniform_at(derive_key(key, "within"), positions)
        rows: Rows = starts[drawn] + (shares * (starts[drawn + 1] - starts[drawn])).astype(np.int64)
        return rows

    def epoch(self, epoch: int, world_size: int) -> Epoch:
        key, weights = derive_key(self.seed, epoch, "order"), self.sampler.weights
        if self.sampler.replacement:
            return Epoch(functools.partial(self._drawn_at, key))
        # Each row arrives after an exponential wait whose rate is its weight.
        rows = np.flatnonzero(weights)
        with np.errstate(divide="ignore"):
            waits = np.log(-np.log1p(-uniform_at(key, np.arange(len(rows))))) - np.log(weights[rows])
        return Epoch(rows[np.argsort(waits, kind="stable")[: self.sampler.num_samples]].__getitem__)

    def rows_digest(self, epoch: int) -> str:
        return self._digest if self.sampler.replacement else digest(self._digest, "without replacement")


def _class_weights(table: Table, name: str, counts: Rows) -> Array:
    """Return the weight of a sample in each row of `table`, where a row stands for `counts` samples."""
    labels, user = read_labels(table, name, "Balanced"), f"Balanced({name!r})"
    weights = np.zeros(len(labels))
    if is_multilabel(labels, user):
        for having in np.column_stack([labels != 0, ~labels.any(axis=1)]).T:
            weights[having] += 1 / max(1, int(counts[having].sum()))
        return weights
    column, is_labelled = table.columns[name], np.ones(len(labels), bool)
    if labels.dtype.kind == "f":
        is_labelled = ~np.isnan(labels)
    # Two classes are often written as -1 and 1.
    elif labels.dtype.kind == "i" and (
        set(np.unique(labels).tolist()) != {-1, 1} or column.field.classes or blank_rows(column) is not None
    ):
        is_labelled = labels != -1
    numbers = class_numbers(np.where(is_labelled, labels, labels[is_labelled.argmax()]), user, whole=True)
    sizes = np.bincount(numbers, counts * is_labelled)
    return np.where(is_labelled, 1 / np.maximum(sizes, 1)[numbers], 0)


def balanced_stream(sampler: Balanced, table: Table, seed: int) -> WeightedStream:
    """Return the draws of a `Balanced` over a table. Windows with their episode's label are weighed by episode."""
    name = sampler.field
    column = table.columns.get(sampler.field)
    length = len(table)
    if isinstance(column, WindowColumn) and not column.cuts:
        starts = column.index.starts
        weights = _class_weights(Table({name: column.column}), name, np.diff(starts)) * np.diff(starts)
        return WeightedStream(Weighted(weights, sampler.num_samples or length), length, seed, starts)
    weights = _class_weights(table, name, np.broadcast_to(1, length))
    return WeightedStream(Weighted(weights, sampler.num_samples), length, seed)
