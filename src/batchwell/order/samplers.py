"""Draws rows by weight, and makes an order of these or any other samplers."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import weakref
from collections.abc import Iterable, Iterator, Sized
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from batchwell._native.arrays import Array, Rows
from batchwell._native.hashing import derive_key, digest
from batchwell.dataset.labels import blank_rows, class_numbers, is_multilabel, read_labels
from batchwell.dataset.table import Table
from batchwell.dataset.windows import WindowColumn
from batchwell.errors import whole_number
from batchwell.order.orders import Order
from batchwell.order.plan import EpochPlan, uniform_at


class Weighted:
    """This sampler draws `num_samples` rows an epoch, each with a chance in proportion to its weight.

    By default an epoch is as long as the data; without replacement, as long as the number of weights above zero.
    """

    def __init__(self, weights: ArrayLike, num_samples: int | None = None, replacement: bool = True) -> None:
        self._weights = np.asarray(weights).astype(np.float64)
        if self._weights.ndim != 1:
            raise ValueError(f"weights must hold one number for each row, not have the shape {self._weights.shape}.")
        bad = np.flatnonzero(~(np.isfinite(self._weights) & (self._weights >= 0)))
        if len(bad):
            value = self._weights[bad[0]]
            what = "NaN" if np.isnan(value) else f"{'negative' if value < 0 else 'infinite'} ({value})"
            raise ValueError(
                f"The weight of row {bad[0]} is {what}; {len(bad):,} in all are not finite and at least 0."
            )
        drawable = int(np.count_nonzero(self._weights))
        if not drawable:
            raise ValueError("All weights are zero, so no row can be drawn.")
        self._weights /= self._weights.max()
        self._replacement, self._row_count = bool(replacement), len(self._weights)
        default = len(self._weights) if replacement else drawable
        self._count = default if num_samples is None else whole_number("num_samples", num_samples, 1)
        if not replacement and self._count > drawable:
            raise ValueError(
                f"num_samples is {self._count:,}, but only {drawable:,} rows have a weight above zero. "
                "Lower it, or pass replacement=True."
            )

    def __len__(self) -> int:
        return self._count

    @functools.cached_property
    def _totals(self) -> Array:
        return np.cumsum(self._weights)

    @functools.cached_property
    def _digest(self) -> str:
        return digest(self._weights, self._count)

    def _draw_at(self, key: int, positions: Rows) -> Rows:
        """Return the rows at some positions of an epoch that is drawn with replacement."""
        rows: Rows = np.searchsorted(self._totals, uniform_at(key, positions) * self._totals[-1], side="right")
        return rows

    def _draw(self, key: int) -> Rows:
        if self._replacement:
            return self._draw_at(key, np.arange(self._count))
        # Each row arrives after an exponential wait whose rate is its weight.
        rows = np.flatnonzero(self._weights)
        with np.errstate(divide="ignore"):
            waits = np.log(-np.log1p(-uniform_at(key, np.arange(len(rows))))) - np.log(self._weights[rows])
        return rows[np.argsort(waits, kind="stable")[: self._count]]


class _WeightedRuns(Weighted):
    """This draws a run of rows by its weight, and then any row of it. Run `i` starts at the row `starts[i]`."""

    def __init__(self, weights: Array, starts: Rows, num_samples: int | None) -> None:
        super().__init__(weights, num_samples or int(starts[-1]))
        self._starts, self._row_count = starts, int(starts[-1])

    def _draw_at(self, key: int, positions: Rows) -> Rows:
        runs, shares = super()._draw_at(key, positions), uniform_at(derive_key(key, "within"), positions)
        rows: Rows = self._starts[runs] + (shares * (self._starts[runs + 1] - self._starts[runs])).astype(np.int64)
        return rows


class Balanced:
    """This sampler draws with replacement so that every class of `field` is as likely. It skips blank labels.

    For a multi-hot field, a draw picks a tag and then a row that has it; having no tag counts as one more.
    """

    def __init__(self, field: str, num_samples: int | None = None) -> None:
        if not isinstance(field, str):
            raise TypeError(f"Balanced takes the name of the label field, not {field!r:.60}. For weights use Weighted.")
        self._field = field
        self._count = None if num_samples is None else whole_number("num_samples", num_samples, 1)

    def _weighted(self, table: Table) -> Weighted:
        column = table.columns.get(self._field)
        if isinstance(column, WindowColumn) and not column.cuts:
            starts = column.index.starts
            weights = self._weights(Table({self._field: column.column}), np.diff(starts))
            return _WeightedRuns(weights * np.diff(starts), starts, self._count)
        return Weighted(self._weights(table, np.broadcast_to(1, len(table))), self._count)

    def _weights(self, table: Table, counts: Rows) -> Array:
        """Return the weight of a sample in each row of `table`, where a row stands for `counts` samples."""
        labels = read_labels(table, self._field, "Balanced")
        weights = np.zeros(len(labels))
        if is_multilabel(labels, f"Balanced({self._field!r})"):
            for having in np.column_stack([labels != 0, ~labels.any(axis=1)]).T:
                weights[having] += 1 / max(1, int(counts[having].sum()))
            return weights
        column, is_labelled = table.columns[self._field], np.ones(len(labels), bool)
        if labels.dtype.kind == "f":
            is_labelled = ~np.isnan(labels)
        # Two classes are often written as -1 and 1.
        elif labels.dtype.kind == "i" and (
            set(np.unique(labels).tolist()) != {-1, 1} or column.field.classes or blank_rows(column) is not None
        ):
            is_labelled = labels != -1
        numbers = class_numbers(
            np.where(is_labelled, labels, labels[is_labelled.argmax()]), f"Balanced({self._field!r})", whole=True
        )
        sizes = np.bincount(numbers, counts * is_labelled)
        return np.where(is_labelled, 1 / np.maximum(sizes, 1)[numbers], 0)


# This has, by `id`, the epoch at which any loader last left each sampler. Another epoch was set by the user.
_epochs_left: dict[int, int] = {}


def _epoch_of(sampler: object) -> int | None:
    epoch = getattr(sampler, "epoch", getattr(sampler, "_epoch", None))
    return int(epoch) if hasattr(sampler, "set_epoch") and isinstance(epoch, int | np.integer) and epoch >= 0 else None


class Sampled(Order):
    """This order lists a sampler once for each epoch. `table` is None for data that is not a Dataset."""

    mode = "sampler"

    def __init__(self, sampler: Any, table: Table | None, row_count: int, seed: int) -> None:
        super().__init__(row_count, seed)
        if isinstance(sampler, Balanced):
            if table is None:
                raise TypeError("Balanced reads the labels of a Batchwell Dataset. For other data, use Weighted.")
            sampler = sampler._weighted(table)
        if isinstance(sampler, Weighted):
            if sampler._row_count != row_count:
                raise ValueError(f"There are {sampler._row_count:,} weights, but the data has {row_count:,} rows.")
        elif isinstance(sampler, str | type) or not (isinstance(sampler, Iterable) or callable(sampler)):
            raise TypeError(
                "sampler must be a Balanced, a Weighted, a function (rng, epoch) -> rows, or an iterable of rows "
                f"such as a torch Sampler, not {sampler!r:.60}."
            )
        self._sampler = sampler
        # Such a sampler need never be listed, so each rank draws only its own positions.
        self._by_position = isinstance(sampler, Weighted) and sampler._replacement
        self._listed: tuple[int, Rows] | None = None
        self._digest: str | None = None

    def _list(self, epoch: int) -> Any:
        sampler, key = self._sampler, derive_key(self.seed, epoch, "order")
        if isinstance(sampler, Weighted):
            return sampler._draw(key)
        if not isinstance(sampler, Iterable):
            return sampler(np.random.Generator(np.random.PCG64(key)), epoch)
        if isinstance(sampler, Iterator) and self._listed is not None:
            raise ValueError("The sampler is an iterator, and one epoch used it up. Pass a list or a function instead.")
        if hasattr(sampler, "set_epoch"):
            sampler.set_epoch(epoch)
        return sampler

    def asked_epoch(self) -> int | None:
        epoch = _epoch_of(self._sampler)
        return None if epoch is None or epoch == _epochs_left.get(id(self._sampler), 0) else epoch

    def note_epoch(self) -> None:
        if (epoch := _epoch_of(self._sampler)) is not None:
            if id(self._sampler) not in _epochs_left:
                with contextlib.suppress(TypeError):
                    weakref.finalize(self._sampler, _epochs_left.pop, id(self._sampler), None)
            _epochs_left[id(self._sampler)] = epoch

    def draws_by_rank(self, launched: int) -> int:
        if not isinstance(self._sampler, Iterable):
            return 0
        own = getattr(self._sampler, "rank", None)
        return own if isinstance(own, int) else launched

    def _rows(self, epoch: int) -> Rows:
        if self._listed is None or self._listed[0] != epoch:
            listed = self._list(epoch)
            problem = "The sampler must give one integer for each row; a batch sampler will not do."
            try:
                rows = np.asarray(listed if hasattr(listed, "__array__") else list(listed))
            except (TypeError, ValueError) as error:
                raise TypeError(problem) from error
            if rows.ndim != 1 or (rows.size and rows.dtype.kind not in "iu"):
                raise TypeError(f"{problem} It gave {rows.dtype} of shape {rows.shape}.")
            outside = np.flatnonzero((rows < 0) | (rows >= self.row_count))
            if len(outside):
                raise IndexError(
                    f"The sampler gave row {rows[outside[0]]} at position {outside[0]} of epoch {epoch}, which is out "
                    f"of range: the data has {self.row_count:,} rows."
                )
            self._listed, self._digest = (epoch, rows.astype(np.int64)), None
            self.note_epoch()
        return self._listed[1]

    def length(self, epoch: int) -> int:
        # Listing early would use up random numbers, and miss a `set_epoch` still to come.
        if isinstance(self._sampler, Sized) and (self._listed is None or self._listed[0] != epoch):
            return len(self._sampler)
        return len(self._rows(epoch))

    def begin(self, epoch: int) -> int:
        return len(self._sampler if self._by_position else self._rows(epoch))

    def _fill(self, plan: EpochPlan, epoch: int) -> EpochPlan:
        if plan.steps.shard.world_size > 1 and getattr(self._sampler, "num_replicas", 1) > 1:
            raise ValueError(
                f"The {type(self._sampler).__name__} already gives one rank's rows, and shard them again would lose "
                "some. Pass shard=False, or use shuffle=True in place of the sampler."
            )
        if self._by_position:
            return dataclasses.replace(
                plan, rows=functools.partial(self._sampler._draw_at, derive_key(self.seed, epoch, "order"))
            )
        return dataclasses.replace(plan, rows=self._rows(epoch))

    def listing_digest(self, epoch: int, version: int) -> str:
        if self._by_position and version > 1:
            return str(self._sampler._digest)
        rows = self._rows(epoch)
        self._digest = self._digest or digest(rows)
        return self._digest
