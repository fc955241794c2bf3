"""Says which file, dataset and episode each row comes from."""

from __future__ import annotations

import os
import uuid
from collections.abc import Iterator
from typing import cast

import numpy as np

from batchwell._native.arrays import Array, Rows, part_at
from batchwell._native.hashing import digest
from batchwell.dataset.column import Column, Wrapper, read_decoded
from batchwell.dataset.field import Field
from batchwell.dataset.lineage import StoredRows
from batchwell.dataset.memory import IndexColumn, MemoryColumn
from batchwell.dataset.rows import look_up, stop_of
from batchwell.dataset.table import Table
from batchwell.dataset.views import ConcatColumn, RowView, by_number, concatenate, unwrap
from batchwell.dataset.window_index import Wanted
from batchwell.dataset.windows import WindowColumn
from batchwell.io.context import ReadContext
from batchwell.io.urls import is_url

_GLIMPSED_VALUES = 64


class OneFile(StoredRows):
    """The same path for each of a file's rows. `part` tells apart the sets of rows that one path may stand for."""

    def __init__(self, path: str, length: int, part: str = "") -> None:
        super().__init__((path, part), length)
        self.path = path

    def read_rows(self, rows: Rows, context: ReadContext) -> list[str]:
        return [self.path] * len(rows)

    def cache_key(self) -> str:
        return f"{self.path} {self._length}"


class FilePaths(Wrapper):
    """The `files` of a table that has a file for each row, from a column of their paths under `root`."""

    def __init__(self, root: str, paths: Column) -> None:
        super().__init__(paths, paths.field)
        self._root = root

    def read_rows(self, rows: Rows, context: ReadContext) -> list[str]:
        return [os.path.join(self._root, path) for path in self.base.read_rows(rows, context)]


def _array_identity(column: Column) -> str:
    """Return text that is equal for two columns of the same arrays in memory, and for no others."""
    base = unwrap(column)[0]
    if not isinstance(base, MemoryColumn):
        return uuid.uuid4().hex
    parts = [str(len(base))]
    for held in [base.values] if isinstance(base.values, np.ndarray) else [*base.values[:1], *base.values[-1:]]:
        array = np.asarray(held)
        # An address may be used again once its array is freed, so a few values go with it.
        glimpse = array.flat[:: max(1, array.size // _GLIMPSED_VALUES)].tolist()
        parts.append(repr((array.ctypes.data if array is held else id(held), array.strides, glimpse)))
    return digest(*parts)


def file_rows(path: str, table: Table, split: str = "") -> Column:
    """Return the `files` of a table whose rows all lie in one file, or in memory under a name such as "<arrays>"."""
    # The fields of a split may still differ in length, until some are chosen.
    length = max(map(len, table.columns.values()), default=0)
    # fields= may choose among sets of rows in one file, and those of other lengths cannot be the same.
    part = f"{split} {length}" if table.origin is None else ""
    if not (os.path.isabs(path) or is_url(path)):
        part = digest(part, *sorted(map(_array_identity, list(table.columns.values())[:_GLIMPSED_VALUES])))
    if table.origin is not None:
        return RowView(OneFile(path, stop_of(table.origin), part), table.origin, OneFile.field)
    return OneFile(path, length, part)


class _FileRows(Wrapper):
    """The field `file` or `file_row`, from each row's place among the rows of all the files."""

    def __init__(self, places: Column, starts: Rows, field: Field, file_numbers: Rows | None = None) -> None:
        super().__init__(places, field)
        self._starts, self._file_numbers = starts, file_numbers

    def read_rows(self, rows: Rows, context: ReadContext) -> Rows:
        places = np.asarray(self.base.read_rows(rows, context))
        files = part_at(self._starts, places)
        return places - self._starts[files] if self._file_numbers is None else self._file_numbers[files]

    def fingerprint(self) -> str:
        return digest(self.base.fingerprint(), self._starts, "rows" if self._file_numbers is None else "files")

    def cache_key(self) -> str:
        return digest(self.fingerprint(), repr(self.field), "" if self._file_numbers is None else self._file_numbers)


def source_columns(table: Table, where: str) -> dict[str, Column]:
    """Return the fields `file` and `file_row`. A subset numbers the files as the whole does."""
    paths: list[str] = []
    starts, every_place = [0], IndexColumn(1 << 62)

    def places_of(files: Column) -> Column:
        """Return the same view of the files, with each row's place among the rows of all those met so far."""
        base, selection = unwrap(files)
        if isinstance(base, ConcatColumn):
            places = concatenate("file", list(map(places_of, base.parts)), [where] * len(base.parts))
        elif isinstance(base, WindowColumn):
            places = WindowColumn(base.index, Wanted("", places_of(base.column), ()))
        else:
            first = starts[-1]
            places = RowView(every_place, range(first, first + len(base)), every_place.field)
            if isinstance(base, OneFile):
                paths.append(base.path)
                starts.append(first + len(base))
            else:
                paths.extend(read_decoded(base, np.arange(len(base)), ReadContext()))
                starts.extend(range(first + 1, first + len(base) + 1))
        return Table({"place": places}).take(selection).columns["place"]

    places = places_of(file_rows(where, table) if table.files is None else table.files)
    edges = np.array(starts)
    numbers: dict[str, int] = {}
    file_numbers = np.array([numbers.setdefault(path, len(numbers)) for path in paths], np.int64)
    return {
        "file": _FileRows(places, edges, Field(file_numbers.dtype, (), classes=tuple(numbers)), file_numbers),
        "file_row": _FileRows(places, edges, places.field),
    }


def _trace(column: Column, rows: Rows, places: Rows) -> Iterator[tuple[Column, Rows, Rows]]:
    """Yield each column below the views that holds some of the rows, with their `places` and their rows in it.

    A window stands for its episode.
    """
    base, selection = unwrap(column)
    rows = look_up(selection, rows)
    if isinstance(base, ConcatColumn):
        for part, at in by_number(part_at(base.starts, rows)):
            yield from _trace(base.parts[part], rows[at] - base.starts[part], places[at])
    elif isinstance(base, WindowColumn):
        yield from _trace(base.column, base.index.places(rows)[0], places)
    else:
        yield base, places, rows


def seams(table: Table) -> Array:
    """Mark each row after the first that lies in another dataset of a `concat`, or folder, than the row before."""
    rows = np.arange(len(table))
    is_seam = np.zeros(len(table) - 1, bool)
    for column in filter(None, (table.datasets, table.files)):
        parts, numbers = np.empty(len(rows), np.int64), dict[object, int]()
        for base, places, _ in _trace(column, rows, rows):
            # The shards of one folder may be cut anywhere.
            is_shard = column is table.files and isinstance(base, OneFile)
            part = os.path.dirname(cast(OneFile, base).path) if is_shard else id(base)
            parts[places] = numbers.setdefault(part, len(numbers))
        is_seam |= parts[1:] != parts[:-1]
    return is_seam


def episode_numbers(episodes: Column) -> Rows:
    """Number a table's hidden `episodes` from 0, in the order of the tables that the windows were cut from."""
    rows = np.arange(len(episodes))
    numbers = np.empty(len(episodes), np.int64)
    firsts: dict[Column, int] = {}
    for base, places, episode_rows in _trace(episodes, rows, rows):
        numbers[places] = firsts.setdefault(base, sum(map(len, firsts))) + episode_rows
    return np.unique(numbers, return_inverse=True)[1]
