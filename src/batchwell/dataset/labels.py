"""Reads a value for every row, as folds and samplers need them."""

from __future__ import annotations

from typing import TypeAlias

import numpy as np
from numpy.typing import ArrayLike

from batchwell._native.arrays import Array, Rows
from batchwell.dataset.column import Column
from batchwell.dataset.field import is_text, summary
from batchwell.dataset.memory import LabelsWithBlanks, MemoryColumn
from batchwell.dataset.rows import as_array
from batchwell.dataset.scanning import read_column
from batchwell.dataset.table import Table
from batchwell.dataset.views import ConcatColumn, unwrap
from batchwell.errors import unknown

# A field's name, or a value for each row.
RowLabels: TypeAlias = str | ArrayLike


def _read_field(table: Table, name: str, argument: str) -> Array:
    if name not in table.columns:
        raise ValueError(unknown(f"field for {argument}:", name, table.columns))
    column = table.columns[name]
    if None in column.field.shape or sum(size != 1 for size in column.field.shape) > 1:
        raise ValueError(f"{argument} needs a label for each row, but {name!r} is {summary(column.field)}.")
    return np.asarray(read_column(name, column), object if is_text(column.field) else None)


def read_labels(table: Table, given: RowLabels, argument: str) -> Array:
    """Return the values of a field, or of an array: one for each row, or a vector for each."""
    labels = _read_field(table, given, argument) if isinstance(given, str) else np.asarray(given)
    if labels.ndim == 0 or len(labels) != len(table):
        raise ValueError(f"{argument} must be a field's name or hold a value for each of the {len(table):,} rows.")
    width = labels.size // len(labels) if len(labels) else 1
    return labels.reshape(len(labels)) if width == 1 else labels.reshape(len(labels), width)


def blank_rows(column: Column) -> Array | None:
    """Mark the rows of labels in memory in which -1 stands for a blank. Return None if there can be none."""
    base, selection = unwrap(column)
    if isinstance(base, LabelsWithBlanks) or (isinstance(base, MemoryColumn) and base.field.classes):
        marks = (np.asarray(base.values) == -1).reshape(len(base), -1).any(axis=1)
    elif isinstance(base, ConcatColumn):
        parts = [(part, blank_rows(part)) for part in base.parts]
        if all(blanks is None for _, blanks in parts):
            return None
        marks = np.concatenate([np.zeros(len(part), bool) if blanks is None else blanks for part, blanks in parts])
    else:
        return None
    return np.take(marks, as_array(selection))


def is_multilabel(labels: Array, argument: str) -> bool:
    if labels.ndim > 1 and (labels.dtype.kind not in "biuf" or not np.isin(labels, (0, 1)).all()):
        raise ValueError(f"{argument} has {labels.shape[1]} values a row, so they must be tags: each 0 or 1.")
    return labels.ndim > 1


def class_numbers(labels: Array, argument: str, *, whole: bool = False) -> Rows:
    """Number the distinct values in sorted order. With `whole`, fractions are refused as not being classes."""
    if labels.dtype.kind == "f":
        bad = np.flatnonzero(np.isnan(labels) | (whole & (labels != np.round(labels))))
        if len(bad):
            raise ValueError(
                f"{argument} needs classes, but row {bad[0]} has {labels[bad[0]]}. Fill in blanks; bin measurements."
            )
    if (
        labels.ndim == 1
        and labels.dtype.kind in "iu"
        and 0 <= labels.min(initial=0) <= labels.max(initial=0) < len(labels)
    ):
        # Counting is several times as fast as sorting.
        labels = labels.astype(np.int64, copy=False)
        return (np.cumsum(np.bincount(labels) > 0) - 1).take(labels)
    return np.unique(labels, axis=0 if labels.ndim > 1 else None, return_inverse=True)[1].reshape(-1).astype(np.int64)
