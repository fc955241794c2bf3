"""Says which file each row comes from, and pairs the rows of two tables by the names of their files."""

from __future__ import annotations

import os
import warnings
from collections import Counter

import numpy as np

from batchwell._native.arrays import Rows
from batchwell.dataset.column import Column, ComputedColumn, Wrapper, read_decoded
from batchwell.dataset.doubts import spell
from batchwell.dataset.field import TEXT, Field
from batchwell.dataset.memory import MemoryColumn
from batchwell.dataset.rows import as_array, look_up
from batchwell.dataset.table import Table
from batchwell.dataset.views import ConcatColumn, RowView, by_number, unwrap
from batchwell.dataset.windows import WindowColumn
from batchwell.errors import DataError, LayoutWarning, listing
from batchwell.io.context import ReadContext
from batchwell.io.urls import is_url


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


def _mismatch(stems: tuple[list[str], list[str]], places: tuple[str, str]) -> str | None:
    """Say why two lists of stems do not pair one to one, if they do not."""
    for own, where in zip(stems, places, strict=True):
        if repeated := [stem for stem, count in Counter(own).items() if count > 1]:
            return f"{where}: several files share the stems {listing(repeated, 3)}."
    for (own, others), (where, elsewhere) in ((stems, places), (stems[::-1], places[::-1])):
        if alone := sorted(set(own) - set(others)):
            return (
                f"{where}: {len(alone):,} of {len(own):,} files have no partner with the same stem in {elsewhere} "
                f"(first: {listing(alone, 3)})."
            )
    return None


def _with_affixes(wanted: list[str], offered: list[str], table: Table, where: str) -> str:
    """Return advice for a folder whose stems are those wanted, with some text before or after each."""
    head, found, tail = next((stem for stem in offered if wanted[0] in stem), "").partition(wanted[0])
    if not (
        found and (is_url(where) or os.path.isdir(where)) and {head + stem + tail for stem in wanted} == set(offered)
    ):
        return " Add the missing files or remove these, or open both through patterns, with missing='drop'."
    name, column = next(iter(table.columns.items()))
    head, tail = (text.replace("{", "{{").replace("}", "}}") for text in (head, tail))
    kinds = {"kinds": {name: "mask"}} if column.field.kind == "mask" else {}
    call = spell({"source": {name: f"**/{head}{{id:longest}}{tail}.*"}, "root": where, **kinds})
    return f" The stems pair if that is opened as {call}."


def paired(first: Table, second: Table, places: tuple[str, str], is_required: bool) -> Table:
    """Return `second` with its rows in the order of the stems of `first`.

    If they do not pair, raise DataError, unless the stems of either are optional and pairing is not `is_required`.
    """
    if first.stems is None or second.stems is None:
        raise ValueError(f"{places[first.stems is not None]} does not name its files, so it can pair only by position.")
    wanted, offered = _texts(first.stems), _texts(second.stems)
    if wanted == offered:
        return second
    cause = _mismatch((wanted, offered), places)
    if cause is None:
        row_of = {stem: row for row, stem in enumerate(offered)}
        return second.take(np.array([row_of[stem] for stem in wanted], np.int64))
    cause += _with_affixes(wanted, offered, second, places[1]) if wanted else ""
    by_position = " If the rows are in matching order, pass by='position' to zip." * (len(wanted) == len(offered))
    if is_required or not by_position or not (first.stems_optional or second.stems_optional):
        raise DataError(cause + by_position)
    warnings.warn(f"{cause} For now they are paired by position.{by_position}", LayoutWarning, stacklevel=3)
    return second
