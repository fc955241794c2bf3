"""Tells whether rows are so sorted by their labels that an order's batches would be one-sided."""

from __future__ import annotations

import math
import re
from collections.abc import Mapping

import numpy as np

from batchwell._native.arrays import Array, Rows
from batchwell._native.shuffles import permutation
from batchwell.dataset.column import Column, read_decoded
from batchwell.errors import DataError
from batchwell.io.context import ReadContext
from batchwell.order.streams import Stream

_STRETCHES, _STRETCH_ROWS = 16, 256
# Batches are one-sided if, beyond chance, they have gone this far from a fair sample towards one class each.
_MOST_DISTANCE = 0.5
# A larger sample is a mask or a signal, and not one class in one-hot form.
_MOST_LABEL_VALUES = 1024
# Rows often rise in time or in their ids, which does a model far less harm.
_LABEL_NAME = re.compile(r"label|class|cls|target|category|\by$", re.IGNORECASE)


def _is_label(name: str, column: Column) -> bool:
    field = column.field
    is_small = 0 < math.prod(size or 0 for size in field.shape) <= _MOST_LABEL_VALUES
    return is_small and field.dtype.kind in "biuf" and bool(field.classes or _LABEL_NAME.search(name))


def _classes(values: Array) -> Rows:
    """Number the distinct samples."""
    samples = np.ascontiguousarray(values).reshape(len(values), -1)
    return np.unique(samples.view(f"V{samples[0].nbytes}").ravel(), return_inverse=True)[1]


def _distance(labels: Rows) -> float:
    """Return the mean total variation distance of each stretch's labels from all, as a share of the most possible."""
    shares = np.stack([np.bincount(stretch, minlength=labels.max() + 1) for stretch in labels]) / labels.shape[1]
    whole = shares.mean(axis=0)
    return float(np.abs(shares - whole).sum(axis=1).mean() / 2 / (1 - whole @ whole)) if len(whole) > 1 else 0.0


def one_sided_field(columns: Mapping[str, Column], stream: Stream, pool_rows: int = 0) -> str | None:
    """Return a field of labels that a stream shows one-sidedly, judged from a few stretches of its first epoch.

    With `pool_rows`, so many of its rows at a time are yet to be shuffled.
    """
    names = [name for name, column in columns.items() if _is_label(name, column)]
    length = min(_STRETCH_ROWS, stream.row_count // _STRETCHES)
    if not (names and length):
        return None
    starts = np.arange(_STRETCHES) * (stream.row_count // _STRETCHES)
    width = min(max(pool_rows, length), stream.row_count)
    starts = np.minimum(starts, stream.row_count - width)
    positions = np.add.outer(starts, np.arange(length) * width // length).ravel()
    rows = stream.epoch(0, 1).rows_at(positions)
    for name in names:
        try:
            labels = _classes(np.asarray(read_decoded(columns[name], rows, ReadContext())))
        except DataError:  # The batch that has the row reports it.
            continue
        # A few rows of a rare class may well fall into one stretch by chance.
        if len(labels) - np.bincount(labels).max() < _STRETCHES:
            continue
        by_chance = _distance(labels[permutation(0, len(labels))].reshape(_STRETCHES, -1))
        if _distance(labels.reshape(_STRETCHES, -1)) - by_chance > _MOST_DISTANCE * (1 - by_chance):
            return name
    return None
