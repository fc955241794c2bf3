"""Says which file each row comes from."""

from __future__ import annotations

import os

import numpy as np

from batchwell._native.arrays import Rows
from batchwell.dataset.column import Column, ComputedColumn, Wrapper, read_decoded
from batchwell.dataset.field import TEXT, Field
from batchwell.dataset.memory import MemoryColumn
from batchwell.dataset.rows import as_array, look_up
from batchwell.dataset.table import Table
from batchwell.dataset.views import ConcatColumn, RowView, by_number, unwrap
from batchwell.dataset.windows import WindowColumn
from batchwell.io.context import ReadContext


class OneFile(ComputedColumn):
    """This gives the same path for each of a file's rows."""

    field = Field(TEXT, ())

    def __init__(self, path: str, length: int) -> None:
        self.path, self._length = path, length

    def __len__(self) -> int:
        return self._length

    def read_rows(self, rows: Rows, context: ReadContext) -> list[str]:
        return [self.path] * len(rows)

    def fingerprint(self) -> str:
        return f"file {self._length}"

    def cache_key(self) -> str:
        return f"{self.path} {self._length}"


class FilePaths(Wrapper):
    """These are the `files` of a table that has a file for each row, from a column of their paths under `root`."""

    def __init__(self, root: str, paths: Column) -> None:
        super().__init__(paths, paths.field)
        self._root = root

    def read_rows(self, rows: Rows, context: ReadContext) -> list[str]:
        return [os.path.join(self._root, path) for path in self.base.read_rows(rows, context)]


def file_rows(path: str, table: Table) -> Column:
    """Return the `files` of a table whose rows all lie in one file."""
    # The fields of a split may still differ in length, until some are chosen.
    column = OneFile(path, max(map(len, table.columns.values()), default=0))
    return column if table.origin is None else RowView(column, table.origin, column.field)


def _texts(column: Column) -> list[str]:
    return list(read_decoded(column, np.arange(len(column)), ReadContext()))


def _trace(files: Column, rows: Rows, numbers: dict[str, int]) -> Rows:
    """Return the number of each row's file, and its row in that file. Every file is added to `numbers`."""
    base, selection = unwrap(files)
    rows, found = look_up(selection, rows), np.zeros((2, len(rows)), np.int64)
    if isinstance(base, ConcatColumn):
        places = dict(by_number(np.searchsorted(base.starts, rows, side="right") - 1))
        for number, part in enumerate(base.parts):
            own = places.get(number, rows[:0])
            found[:, own] = _trace(part, rows[own] - base.starts[number], numbers)
    elif isinstance(base, WindowColumn):
        found = _trace(base.column, base.index.places(rows)[0], numbers)
    elif isinstance(base, OneFile):
        found[0], found[1] = numbers.setdefault(base.path, len(numbers)), rows
    else:
        found[0] = np.array([numbers.setdefault(path, len(numbers)) for path in _texts(base)], np.int64)[rows]
    return found


def source_columns(table: Table, where: str) -> dict[str, Column]:
    """Return the fields `file` and `file_row`. A subset numbers the files as the whole does."""
    numbers: dict[str, int] = {}
    files = file_rows(where, table) if table.files is None else table.files
    file, row = _trace(files, as_array(range(len(table))), numbers)
    return {
        "file": MemoryColumn(file, Field(file.dtype, (), classes=tuple(numbers))),
        "file_row": MemoryColumn(row, Field(row.dtype, ())),
    }
