"""Reads the tables whose values have types already: JSON Lines and pandas DataFrames."""

from __future__ import annotations

import contextlib
import itertools
import json
import math
import operator
import re
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa

from batchwell.errors import DataError
from batchwell.formats.columns.labels import is_missing
from batchwell.formats.tables.header import check_names
from batchwell.formats.tables.part import Part, arrow_array
from batchwell.formats.tables.text_file import NoRows, TextFile

if TYPE_CHECKING:
    from pandas import DataFrame, Series

_MOST_KEYS, _MOST_DEPTH = 4096, 32
_MOST_CELLS, _MOST_CELLS_PER_BYTE = 1 << 22, 8


def _check_size(rows: list[Any], where: str, most_cells: float = math.inf) -> None:
    """Refuse values that would make too large a table. Every row takes room under every key, at any level."""
    pending: list[tuple[Iterable[Any], int, int]] = [(rows, len(rows), 0)]
    cells = 0
    while pending:
        values, length, depth = pending.pop()
        filled = (value for value in values if not (is_missing(value) if isinstance(value, str) else value is None))
        if not isinstance(first := next(filled, None), dict | list | tuple):
            continue
        alike = [first, *(value for value in filled if type(value) is type(first))]
        keys = set().union(*alike) if isinstance(first, dict) else set()
        if len(keys) > _MOST_KEYS or depth > _MOST_DEPTH:
            raise DataError(f"{where}: it has more keys than the limit of {_MOST_KEYS:,}, or {_MOST_DEPTH} levels.")
        if (cells := cells + length * len(keys)) > most_cells:
            raise DataError(f"{where}: rows times keys is over its limit of {most_cells:,}. Keep fewer keys.")
        pending += [(map(operator.methodcaller("get", key), alike), length, depth + 1) for key in keys]
        if not isinstance(first, dict):
            pending.append((itertools.chain.from_iterable(alike), sum(map(len, alike)), depth + 1))


def read_json_lines(file: TextFile) -> Part:
    """Return a column for each key. pyarrow's own reader refuses a key whose values differ in type, as ids often do."""
    rows: list[dict[str, Any]] = []
    lines: list[int] = []
    keys: dict[str, Any] = {}
    for number, line in enumerate(file.lines(), 1):
        if not line.strip():
            continue
        try:
            if not isinstance(row := json.loads(line), dict):
                raise ValueError("it is not an object in braces")
            if "\\ud" in line or "\\uD" in line:
                # Text that was cut within an emoji has half of a surrogate pair, which is no character.
                row = json.loads(re.sub("[\ud800-\udfff]", "\ufffd", json.dumps(row, ensure_ascii=False)))
        except (ValueError, RecursionError) as error:
            cause = f"{error.msg} at character {error.pos + 1}" if isinstance(error, json.JSONDecodeError) else error
            raise DataError(
                f"{file.name}, line {number}: the line cannot be read as JSON: {cause}. Write one whole object on each "
                "line. If the file was cut short, fetch it again."
            ) from None
        keys.update(row)
        rows.append(row)
        lines.append(number)
    if not keys:
        raise NoRows(file.name)
    _check_size(rows, file.name, max(_MOST_CELLS, _MOST_CELLS_PER_BYTE * len(file.data)))
    columns = {key: arrow_array([row.get(key) for row in rows]) for key in keys}
    return Part(file.name, columns, lambda row: f"line {lines[row]}", "dates")


def _array_of(series: Series, where: str) -> pa.Array:
    if series.dtype.name == "category" and series.cat.categories.dtype.kind not in "biuf":
        codes = series.cat.codes.to_numpy()
        return pa.DictionaryArray.from_arrays(codes, list(map(str, series.cat.categories)), mask=codes < 0)
    if not series.dtype.name.startswith(("object", "period")):
        with contextlib.suppress(pa.ArrowException):  # such as complex numbers
            array = pa.array(series.sparse.to_dense() if hasattr(series, "sparse") else series)
            return array.combine_chunks() if isinstance(array, pa.ChunkedArray) else array
    values: list[Any] = [None if blank else value for value, blank in zip(series.tolist(), series.isna(), strict=True)]
    if all(isinstance(value, np.ndarray) and value.dtype.kind in "iuf" and value.ndim > 1 for value in values):
        if len({value.shape for value in values}) == 1:
            return pa.FixedShapeTensorArray.from_numpy_ndarray(np.stack(values))
        values = [value.tolist() for value in series]
    _check_size(values, where)
    return arrow_array(values)


def read_frame(frame: DataFrame) -> Part:
    """Return a DataFrame's columns, and its index unless that only numbers the rows. Rows count by position."""
    index, named = frame.index, {*frame.columns, *frame.index.names}
    unnumbered = [index.get_level_values(level).dtype.kind not in "iu" for level in range(index.nlevels)]
    levels = [at for at, name in enumerate(index.names) if (unnumbered[at] if name is None else name not in frame)]
    frame = frame.reset_index(level=levels) if levels else frame
    if frame.empty:
        raise NoRows("DataFrame")
    check_names(list(map(str, frame.columns)), "DataFrame")
    columns = {str(name): _array_of(series, f"DataFrame, {name!r}") for name, series in frame.items()}
    return Part("DataFrame", columns, "row {}".format, "text", incidental=frozenset(set(frame.columns) - named))
