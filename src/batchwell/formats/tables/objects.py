"""Reads the tables whose values have types already: JSON Lines and pandas DataFrames."""

from __future__ import annotations

import json
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa

from batchwell.errors import DataError
from batchwell.formats.tables.header import check_names
from batchwell.formats.tables.part import MOST_NESTED_COLUMNS, Part, arrow_array
from batchwell.formats.tables.text_file import TextFile

if TYPE_CHECKING:
    from pandas import DataFrame, Series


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
                json.dumps(row, ensure_ascii=False).encode()  # Half of a surrogate pair is no character.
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
        raise DataError(f"{file.name}: there are no rows. Check that this holds the table.")
    if len(keys) > MOST_NESTED_COLUMNS:
        raise DataError(f"{file.name}: there are more keys than the limit of {MOST_NESTED_COLUMNS:,}. Keep fewer.")
    columns = {key: arrow_array([row.get(key) for row in rows], f"{file.name}, {key!r}") for key in keys}
    return Part(file.name, columns, lambda row: f"line {lines[row]}", "dates")


def _array_of(series: Series, where: str) -> pa.Array:
    if series.dtype.name == "category" and series.cat.categories.dtype.kind not in "biuf":
        codes = series.cat.codes.to_numpy()
        return pa.DictionaryArray.from_arrays(codes, list(map(str, series.cat.categories)), mask=codes < 0)
    if not series.dtype.name.startswith(("object", "period")):
        try:
            array = pa.array(series)
            return array.combine_chunks() if isinstance(array, pa.ChunkedArray) else array
        except pa.ArrowException:
            pass  # such as complex or sparse numbers
    values: list[Any] = [
        None if is_blank else value for value, is_blank in zip(series.tolist(), series.isna(), strict=True)
    ]
    if all(isinstance(value, np.ndarray) and value.dtype.kind in "iuf" and value.ndim > 1 for value in values):
        if len({value.shape for value in values}) == 1:
            return pa.FixedShapeTensorArray.from_numpy_ndarray(np.stack(values))
        values = [value.tolist() for value in series]
    return arrow_array(values, where)


def read_frame(frame: DataFrame) -> Part:
    """Return a DataFrame's columns. Rows count by position, whatever the index, and a named index is a column."""
    levels = [name for name in frame.index.names if name is not None and name not in frame.columns]
    frame = frame.reset_index(level=levels) if levels else frame
    if frame.empty:
        raise DataError("DataFrame: there are no rows. Check the filter that made it.")
    check_names(list(map(str, frame.columns)), "DataFrame")
    columns = {str(name): _array_of(series, f"DataFrame, {name!r}") for name, series in frame.items()}
    return Part("DataFrame", columns, "row {}".format, "text")
