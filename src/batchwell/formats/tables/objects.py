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
import pyarrow.json

from batchwell._native.arrays import Rows
from batchwell.errors import DataError
from batchwell.formats.columns.labels import is_missing
from batchwell.formats.tables.header import check_names
from batchwell.formats.tables.part import Part, arrow_array
from batchwell.formats.tables.text_file import NoRows, TextFile

if TYPE_CHECKING:
    from pandas import DataFrame, Series

_MOST_KEYS, _MOST_DEPTH = 4096, 32
_MOST_CELLS, _MOST_CELLS_PER_BYTE = 1 << 22, 8
_HEAD_BYTES, _BLOCK_BYTES = 1 << 16, 1 << 20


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


def _parse_lines(file: TextFile, most_cells: int, count: int | None = None) -> tuple[dict[str, pa.Array], list[int]]:
    """Parse the first `count` lines in Python. Return a column for each key, and the line of each row."""
    rows: list[dict[str, Any]] = []
    lines: list[int] = []
    keys: dict[str, Any] = {}
    for number, line in enumerate(itertools.islice(file.lines(), count), 1):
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
    _check_size(rows, file.name, most_cells)
    return {key: arrow_array([row.get(key) for row in rows]) for key in keys}, lines


def _most_cells(kind: pa.DataType, length: int, file_size: int) -> int:
    """Return how many cells `_check_size` could count in `length` values of a type."""
    if pa.types.is_struct(kind):
        return sum(length + _most_cells(member.type, length, file_size) for member in kind)
    return _most_cells(kind.value_type, file_size // len("{},"), file_size) if pa.types.is_list(kind) else 0


def _has_exact_floats(cells: pa.Array) -> bool:
    """Tell whether all the floats, at any depth, are finite and too small to be whole numbers that were rounded."""
    if pa.types.is_struct(cells.type):
        return all(map(_has_exact_floats, cells.flatten()))
    if pa.types.is_list(cells.type):
        return _has_exact_floats(cells.flatten())
    return not pa.types.is_floating(cells.type) or bool((abs(cells.drop_null().to_numpy()) < 1 << 53).all())


def _parse_like_head(file: TextFile, most_cells: int) -> tuple[dict[str, pa.Array], Rows] | None:
    """Do what `_parse_lines` does, through pyarrow, if all the lines have the keys and types of the first ones.

    Left to find the types itself, pyarrow would take text for dates, and set no limit on the keys.
    """
    data = file.data.replace(b"\r\n", b"\n").replace(b"\r", b"\n") if b"\r" in file.data else file.data
    letters = np.frombuffer(data, np.uint8)
    ends = np.flatnonzero(letters == ord("\n"))
    starts = np.append(0, ends[:-1] + 1)
    filled = np.flatnonzero(starts < ends)
    # pyarrow would let an object run over several lines.
    if (letters[starts[filled]] != ord("{")).any() or (letters[ends[filled] - 1] != ord("}")).any():
        return None
    try:
        head, _ = _parse_lines(file, most_cells, int(np.searchsorted(starts, _HEAD_BYTES)))
        schema = pa.schema({key: cells.type for key, cells in head.items()})
        if not head or _most_cells(pa.struct(schema), len(filled), len(data)) > most_cells:
            return None
        table = pa.json.read_json(
            pa.BufferReader(data),
            pa.json.ReadOptions(use_threads=False, block_size=max(_BLOCK_BYTES, 2 * int((ends - starts).max()))),
            pa.json.ParseOptions(schema, unexpected_field_behavior="error"),
        )
        table.validate(full=True)
        columns = {key: table[key].combine_chunks() for key in head}
    except (DataError, pa.ArrowException, OverflowError):
        return None
    is_exact = len(table) == len(filled) and all(map(_has_exact_floats, columns.values()))
    return (columns, filled + 1) if is_exact else None


def read_json_lines(file: TextFile) -> Part:
    """Return a column for each key. pyarrow refuses a key whose values differ in type, so Python reads such files."""
    most_cells = max(_MOST_CELLS, _MOST_CELLS_PER_BYTE * len(file.data))
    is_long = len(file.data) > 2 * _HEAD_BYTES
    columns, lines = (is_long and _parse_like_head(file, most_cells)) or _parse_lines(file, most_cells)
    if not columns:
        raise NoRows(file.name)
    return Part(file.name, columns, lambda row: f"line {lines[row]}", "dates")


def _array_of(series: Series, where: str) -> pa.Array:
    if series.dtype.name == "category" and series.cat.categories.dtype.kind not in "biuf":
        codes = series.cat.codes.to_numpy()
        return pa.DictionaryArray.from_arrays(codes, list(map(str, series.cat.categories)), mask=codes < 0)
    if isinstance(series.dtype, np.dtype) and series.dtype.char in "fd" and not np.isnan(series.to_numpy().max()):
        # This spares pyarrow's search for NaN, which takes longer than all else.
        return pa.array(series.to_numpy())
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
