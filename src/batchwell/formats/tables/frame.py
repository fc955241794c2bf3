"""Reads a pandas DataFrame as a table, whose columns keep their types and whose categories keep their order."""

from __future__ import annotations

import dataclasses
import sys
from typing import TYPE_CHECKING, TypeGuard

import numpy as np

from batchwell._native.arrays import Array, DType
from batchwell.dataset.field import Field
from batchwell.dataset.memory import LabelsWithBlanks, MemoryColumn
from batchwell.errors import DataError
from batchwell.formats.columns.labels import class_name
from batchwell.formats.tables.cells import Cells, CellTable, cell_text, check_headings, label_column
from batchwell.formats.tables.typed import Spelt, typed_cells, with_blanks

if TYPE_CHECKING:
    from pandas import DataFrame, Series

_FRAME_NAME = "DataFrame"


def is_frame(source: object) -> TypeGuard[DataFrame]:
    """Tell whether `source` is a DataFrame, without importing pandas."""
    pandas = sys.modules.get("pandas")
    return pandas is not None and isinstance(source, pandas.DataFrame)


def _categories(series: Series, there: Array) -> MemoryColumn | None:
    """Return a Categorical's codes and classes. Numbers in rising order keep their values, which say as much."""
    categories = series.cat.categories
    if categories.dtype.kind in "iuf" and categories.is_monotonic_increasing:
        return _numbers(series, there, np.dtype(getattr(categories.dtype, "numpy_dtype", categories.dtype)))
    classes = tuple(class_name(cell_text(value)) for value in categories.tolist())
    if not classes or not all(classes) or len(set(classes)) < len(classes):
        return None
    return LabelsWithBlanks(np.array(series.cat.codes, np.int64), Field(np.dtype(np.int64), (), classes=classes))


def _numbers(series: Series, there: Array, dtype: DType) -> MemoryColumn | None:
    """Return numbers or truths in their own type, or None if it has no value to spare for their blanks."""
    return with_blanks(np.array(series if there.all() else series[there], dtype), there)


def _digits(series: Series, there: Array, cells: Cells) -> MemoryColumn | None:
    """Return text of digits as names. They are in order of value, so that "0" to "11" are the labels 0 to 11."""
    names = [text for text in cells.distinct if text]
    # With a leading zero they are names by the label rules already.
    if not names or not all(text.isascii() and text.isdigit() and (text == "0" or text[0] != "0") for text in names):
        return None
    if not all(isinstance(value, str) for value in series[there]):
        return None
    return label_column(cells, None, tuple(sorted(names, key=lambda text: (len(text), text))))


def _typed(series: Series, there: Array, cells: Cells) -> MemoryColumn | None:
    """Return the field that a column's type gives, or None for the label rules. `there` marks what is not blank."""
    if series.dtype.name == "category":
        return _categories(series, there)
    # Nullable and Arrow types each name the NumPy type of their values.
    dtype = getattr(series.dtype, "numpy_dtype", series.dtype)
    if isinstance(dtype, np.dtype) and dtype.kind in "biuf":
        return _numbers(series, there, dtype.newbyteorder("="))
    return _digits(series, there, cells)


def _with_names(frame: DataFrame) -> tuple[DataFrame, list[str]]:
    """Return the frame with each named level of its index as a column, and the columns' names."""
    levels = [name for name in frame.index.names if name is not None and name not in frame.columns]
    frame = frame.reset_index(level=levels) if levels else frame
    names = [cell_text(name) for name in frame.columns]
    check_headings(names, _FRAME_NAME)
    return frame, names


def _plain_cells(name: str, series: Series) -> Cells:
    there, rows = series.notna().to_numpy(), range(len(series))
    cells = Cells(_FRAME_NAME, name, Spelt(series.array, there), rows, "row")
    if series.dtype.kind in "Mm":
        times = series.to_numpy(f"{series.dtype.kind}8[{series.dt.unit}]", copy=True)
        return dataclasses.replace(cells, typed=MemoryColumn(times, Field(times.dtype, ())))
    is_typed = series.dtype.name == "category" or series.dtype.kind in "biuf"
    if is_typed and (typed := _typed(series, there, cells)) is not None:
        return dataclasses.replace(cells, typed=typed)
    values = [value if one else None for value, one in zip(series.tolist(), there.tolist(), strict=True)]
    return typed_cells(_FRAME_NAME, name, values, rows, "row")


def read_plain_frame(frame: DataFrame) -> CellTable:
    """Return the cells of a DataFrame that names no images: every row, and no number by way of text."""
    frame, names = _with_names(frame)
    if frame.empty:
        raise DataError(f"{_FRAME_NAME}: there are no rows. Check the filter that made it.")
    return CellTable(_FRAME_NAME, {name: _plain_cells(name, frame.iloc[:, place]) for place, name in enumerate(names)})


def read_frame(frame: DataFrame) -> CellTable:
    """Return a DataFrame's cells. Rows count by position, whatever the index, and a named index is a column."""
    frame, names = _with_names(frame)
    filled = frame.notna().to_numpy()
    rows = np.flatnonzero(filled.any(axis=1))
    if not len(rows):
        raise DataError(f"{_FRAME_NAME}: there are no rows. Check the filter that made it.")
    columns = {}
    for place, name in enumerate(names):
        series, there = frame.iloc[rows, place], filled[rows, place]
        texts = [cell_text(value) if one else "" for value, one in zip(series.tolist(), there.tolist(), strict=True)]
        cells = Cells(_FRAME_NAME, name, texts, rows.data, "row")
        columns[name] = dataclasses.replace(cells, typed=_typed(series, there, cells))
    return CellTable(_FRAME_NAME, columns)
