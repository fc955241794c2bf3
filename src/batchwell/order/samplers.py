"""Samplers that draw rows by weight."""

from __future__ import annotations

from typing import Any

import numpy as np

from batchwell.dataset.labels import class_numbers, is_multilabel, read_labels
from batchwell.dataset.table import Table
from batchwell.errors import whole_number
from batchwell.storage.types import Array, Rows


def _uniform(key: int, count: int) -> Array:
    from batchwell.storage.random_kernels import fill_uniform

    draws = np.empty((count, 1))
    fill_uniform(key, np.arange(count), draws)
    return draws[:, 0]


class Weighted:
    """Draws `num_samples` rows an epoch, each with a chance in proportion to its weight.

    By default an epoch is as long as the data; without replacement, as long as the number of weights above zero.
    """

    def __init__(self, weights: Any, num_samples: int | None = None, replacement: bool = True) -> None:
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
        self._replacement = bool(replacement)
        default = len(self._weights) if replacement else drawable
        self._count = default if num_samples is None else whole_number("num_samples", num_samples, 1)
        if not replacement and self._count > drawable:
            raise ValueError(
                f"num_samples is {self._count:,}, but only {drawable:,} rows have a weight above zero. "
                "Lower it, or pass replacement=True."
            )

    def __len__(self) -> int:
        return self._count

    def _draw(self, key: int) -> Rows:
        if self._replacement:
            totals = np.cumsum(self._weights)
            drawn: Rows = np.searchsorted(totals, _uniform(key, self._count) * totals[-1], side="right")
            return drawn
        # Each row arrives after an exponential wait whose rate is its weight.
        rows = np.flatnonzero(self._weights)
        with np.errstate(divide="ignore"):
            waits = np.log(-np.log1p(-_uniform(key, len(rows)))) - np.log(self._weights[rows])
        return rows[np.argsort(waits, kind="stable")[: self._count]]


class Balanced:
    """Draws with replacement so that every class of `field` is as likely. Rows labelled -1 are never drawn.

    For a multi-hot field, a draw picks a tag and then a row that has it; having no tag counts as one more.
    """

    def __init__(self, field: str, num_samples: int | None = None) -> None:
        if not isinstance(field, str):
            raise TypeError(f"Balanced takes the name of the label field, not {field!r:.60}. For weights use Weighted.")
        self._field = field
        self._count = None if num_samples is None else whole_number("num_samples", num_samples, 1)

    def _weighted(self, table: Table) -> Weighted:
        labels = read_labels(table, self._field, "Balanced")
        if is_multilabel(labels, f"Balanced({self._field!r})"):
            tags = np.column_stack([labels != 0, ~labels.any(axis=1)])
            weights = np.zeros(len(labels))
            for having in tags.T:
                weights[having] += 1 / max(1, int(having.sum()))
            return Weighted(weights, self._count)
        numbers = class_numbers(labels, f"Balanced({self._field!r})", whole=True)
        weights = 1 / np.bincount(numbers)[numbers]
        # Two classes are often written as -1 and 1.
        if labels.dtype.kind == "i" and set(np.unique(labels).tolist()) != {-1, 1}:
            weights[labels == -1] = 0
        return Weighted(weights, self._count)
