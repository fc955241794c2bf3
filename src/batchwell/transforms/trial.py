"""Tries users' code on a few rows, so that results which vary in shape are lists in every batch."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from typing import Any

import numpy as np

from batchwell._native.arrays import Rows
from batchwell.codecs.encoded import Encoded
from batchwell.dataset.column import Column
from batchwell.dataset.field import POINT_KINDS, Field, shared_shape
from batchwell.io.context import ReadContext
from batchwell.transforms.transform import BatchContext

# Rows from all over could each cost a whole block, so this many are looked at from each end.
_ROWS_AT_AN_END = 16
_TRIED_ROWS = 6


def _unlike_rows(column: Column) -> list[int]:
    """Return a few rows whose samples all differ in shape, or none if no such rows are found."""
    rows = [*range(len(column))[:_ROWS_AT_AN_END], *range(len(column))[-_ROWS_AT_AN_END:]]
    if column.storage().in_memory and (sizes := column.sizes_on_axis(column.field.shape.index(None))) is not None:
        rows = [int(sizes.argmin()), int(sizes.argmax()), *rows]
    samples = column.read(np.array(rows, np.int64), ReadContext())
    shapes = (sample.size() if isinstance(sample, Encoded) else np.shape(sample) for sample in samples)
    unlike_rows = list(dict(zip(shapes, rows, strict=True)).values())
    return unlike_rows[:_TRIED_ROWS] if len(unlike_rows) > 1 else []


def trial_rows(columns: Mapping[str, Column], even_if_alike: bool) -> Rows:
    """Return a few rows among which each field that varies in shape does so."""
    varying = [
        column for column in columns.values() if None in column.field.shape and column.field.dtype.kind in "biufc"
    ]
    first = range(len(next(iter(columns.values()))))[:_TRIED_ROWS] if even_if_alike else ()
    return np.array(sorted({*first, *(row for column in varying for row in _unlike_rows(column))}), np.int64)


def as_in_trial(name: Any, values: Any, field: Field, stream: str, context: BatchContext) -> Any:
    """Return what users' code gave for a field, as a list if its shapes varied in the trial, and note what it is."""
    if context.is_trial and None in field.shape:
        context.varying_shapes[stream, name] = field.shape
    shape = (None, *field.shape[1:]) if field.kind in POINT_KINDS else context.varying_shapes.get((stream, name))
    if shape and len(shape) == len(field.shape):
        values = list(values)
        field = dataclasses.replace(field, shape=shared_shape([shape, field.shape]))
    context.described[name] = field
    return values
