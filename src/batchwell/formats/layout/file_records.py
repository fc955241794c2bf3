"""Makes the source of a file that is one record, as `records="/"` asks. `open` joins such files."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping, Sequence
from pathlib import PurePath
from typing import cast

import numpy as np

from batchwell._native.arrays import Values
from batchwell.dataset.column import Column, Read
from batchwell.dataset.doubts import ambiguous
from batchwell.dataset.memory import MemoryColumn, memory_column
from batchwell.dataset.table import Source, Table
from batchwell.errors import DataError
from batchwell.formats.api import Request

WHOLE_FILE = "/"
# This field is a record's own name.
RECORD_NAME = "@"


class OneValue(MemoryColumn):
    """This is a single sample in memory. Those of many files are read as one column."""

    def __init__(self, name: str, value: object) -> None:
        column = memory_column(name, [value])
        super().__init__(column.values, column.field)

    def merge_key(self) -> Hashable:
        return OneValue, self.field.dtype, self.field.shape

    def merge(self, parts: Sequence[Column]) -> Read:
        pieces = [part.values for part in cast("Sequence[OneValue]", parts)]
        values: Values = [piece[0] for piece in pieces] if isinstance(self.values, list) else np.concatenate(pieces)
        return MemoryColumn(values, self.field).read


def file_record(
    where: str, format_name: str, arrays: Sequence[str], request: Request[object], column: Callable[[str], Column]
) -> Source:
    """Return a source of one row. Its fields are those asked for, or else `arrays`; `column(name)` makes each."""
    if not (request.fields or arrays):
        raise DataError(f"{where}: the file holds no arrays. Leave it out of the files to open.")
    stem = OneValue(RECORD_NAME, PurePath(where).stem.removesuffix(".zarr"))
    columns: dict[str, Column] = {}
    problems: dict[str, DataError] = {}
    for name in request.fields or arrays:
        if "n" in request.axes.get(name, ""):
            raise ValueError(f"{where}: each file is one row, so the axes of {name!r} can have no n.")
        try:
            columns[name] = stem if name == RECORD_NAME and name not in arrays else column(name)
        except DataError as error:
            problems[name] = error
    if problems:
        raise _refusal(where, problems, [] if request.fields else list(columns))
    return Source(where, format_name, Table(columns, stems=stem))


def _refusal(where: str, problems: Mapping[str, DataError], sound: list[str]) -> DataError:
    first = next(iter(problems.values()))
    if not sound:
        return first
    return ambiguous(where, str(first).removeprefix(where).lstrip(":, "), [({"fields": sound}, "the other arrays")])
