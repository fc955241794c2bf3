"""Passes over all the rows of some fields in bounded runs, to collect a field or to choose rows by their values."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from batchwell._native.arrays import Array, Rows, Values
from batchwell.dataset.blocks import scan
from batchwell.dataset.collate import to_numpy
from batchwell.dataset.column import Column, read_decoded
from batchwell.dataset.field import fixed_shape
from batchwell.dataset.views import put_samples
from batchwell.io.context import ReadContext


def read_column(name: str, column: Column) -> Values:
    """Return every sample of a column, as one array if they have one shape."""
    shape = fixed_shape(column.field)
    values: Values = [None] * len(column) if shape is None else np.empty((len(column), *shape), column.field.dtype)
    for rows, samples in scan([column], lambda rows: read_decoded(column, rows, ReadContext()), f"Reading {name}"):
        put_samples(values, rows, samples)
    return values


def passing_rows(columns: Mapping[str, Column], test: Callable[[dict[str, Any]], object]) -> Array:
    """Mark the rows for which `test` is true, given a batch of these columns. It is called on this thread alone."""

    def read(rows: Rows) -> dict[str, Values]:
        context = ReadContext()
        return {name: read_decoded(column, rows, context) for name, column in columns.items()}

    passes = np.empty(len(next(iter(columns.values()))), bool)
    for rows, batch in scan(columns.values(), read, "Filtering"):
        result = np.asarray(to_numpy(test(batch)))
        if result.dtype != bool or result.shape not in ((len(rows),), (len(rows), 1)):
            raise ValueError(
                f"The function of filter() gets a batch, and must return one bool for each of its {len(rows):,} rows, "
                f"not {result.dtype} of shape {result.shape}. Text and ragged fields come as lists, so write "
                "[len(text) > 10 for text in batch['text']] for them."
            )
        passes[rows] = result.reshape(-1)
    return passes
