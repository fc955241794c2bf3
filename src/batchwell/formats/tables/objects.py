"""Makes parts of the tables whose values have types already: pandas DataFrames, and JSON that is read whole."""

from __future__ import annotations

import contextlib
import itertools
import math
import operator
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa

from batchwell.errors import DataError
from batchwell.formats.columnar.schema import MOST_DEPTH
from batchwell.formats.columns.labels import is_missing
from batchwell.formats.tables.header import check_names
from batchwell.formats.tables.json_parsing import parse_record, repaired
from batchwell.formats.tables.json_types import MOST_KEYS
from batchwell.formats.tables.part import Part, arrow_array
from batchwell.formats.tables.records import place_of
from batchwell.formats.tables.splitting import chunks_of, form_of
from batchwell.formats.tables.text_file import NoRows
from batchwell.io.store import File

if TYPE_CHECKING:
    from pandas import DataFrame, Series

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
        if len(keys) > MOST_KEYS or depth > MOST_DEPTH:
            raise DataError(f"{where}: it has more keys than the limit of {MOST_KEYS:,}, or {MOST_DEPTH} levels.")
        cells += length * len(keys)
        if cells > most_cells:
            raise DataError(f"{where}: rows times keys is over its limit of {most_cells:,}. Keep fewer keys.")
        pending += [(map(operator.methodcaller("get", key), alike), length, depth + 1) for key in keys]
        if not isinstance(first, dict):
            pending.append((itertools.chain.from_iterable(alike), sum(map(len, alike)), depth + 1))


def read_json(file: File, encoding: str | None, text: str | Sequence[str] | None) -> Part:
    """Read all of a JSON file into memory, as the metadata of a folder and a file among other tables have to be."""
    form = form_of(file, encoding, is_json=True)
    rows: list[dict[str, Any]] = []
    numbers: list[int] = []
    for chunk in chunks_of(file, form):
        for record, number in zip(chunk.records, chunk.numbers.tolist(), strict=True):
            numbers.append(number)
            try:
                rows.append(parse_record(repaired(record)))
            except ValueError as error:
                raise DataError(f"{file.path}, {place_of(form, number)}: {error}") from None
    _check_size(rows, file.path, max(_MOST_CELLS, _MOST_CELLS_PER_BYTE * file.size))
    values = {key: [row.get(key) for row in rows] for key in dict.fromkeys(itertools.chain.from_iterable(rows))}
    if not values:
        raise NoRows(file.path)
    as_written = {name.casefold() for name in ([text] if isinstance(text, str) else text or ())}
    columns = {key: arrow_array(cells, keeps_text=key.casefold() in as_written) for key, cells in values.items()}
    originals = {key: cells for key, cells in values.items() if pa.types.is_nested(columns[key].type)}
    return Part(file.path, columns, lambda row: place_of(form, numbers[row]), "dates", originals=originals)


def _values_of(series: Series) -> list[Any]:
    return [None if blank else value for value, blank in zip(series.tolist(), series.isna(), strict=True)]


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
    values = _values_of(series)
    if all(isinstance(value, np.ndarray) and value.dtype.kind in "iuf" and value.ndim > 1 for value in values):
        if len({value.shape for value in values}) == 1:
            return pa.FixedShapeTensorArray.from_numpy_ndarray(np.stack(values))
        values = [value.tolist() for value in series]
    _check_size(values, where)
    return arrow_array(values)


def read_frame(frame: DataFrame) -> Part:
    """Return a DataFrame's columns, and its index unless that only numbers the rows. Rows count by position."""
    index, named = frame.index, {*frame.columns, *frame.index.names}

    def is_column(level: int) -> bool:
        name = index.names[level]
        return index.get_level_values(level).dtype.kind not in "iu" if name is None else name not in frame

    if levels := list(filter(is_column, range(index.nlevels))):
        frame = frame.reset_index(level=levels)
    if frame.empty:
        raise NoRows("DataFrame")
    check_names(list(map(str, frame.columns)), "DataFrame")
    columns = {str(name): _array_of(series, f"DataFrame, {name!r}") for name, series in frame.items()}
    nested = [
        name
        for name, kind in frame.dtypes.items()
        if kind.name == "object" and pa.types.is_nested(columns[str(name)].type)
    ]
    originals = {str(name): _values_of(frame[name]) for name in nested}
    incidental = frozenset(set(frame.columns) - named)
    return Part("DataFrame", columns, "row {}".format, "text", incidental=incidental, originals=originals)
