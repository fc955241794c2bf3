"""A table as text, before its columns are given types."""

from __future__ import annotations

import dataclasses
import functools
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from batchwell._native.arrays import Rows
from batchwell.errors import DataError, listing

MOST_COLUMNS = 1 << 16
_SHOWN_CHARACTERS = 200


class StoredNumber(str):
    """The text of a number that a workbook or DataFrame stored as one, so that its point is a decimal point."""

    __slots__ = ()


@dataclass(frozen=True)
class Cells:
    """One column, with where each of its cells came from. A blank cell is ""."""

    source: str
    name: str
    values: list[str]
    lines: Sequence[int | str]
    unit: str = "line"

    @functools.cached_property
    def distinct(self) -> list[str]:
        """In order of first appearance. Labels repeat, so they are parsed from this and then spread by `codes`."""
        return list(dict.fromkeys(self.values))

    def codes(self) -> Rows:
        """Each row's place in `distinct`."""
        places = dict(zip(self.distinct, range(len(self.distinct)), strict=True))
        return np.fromiter(map(places.__getitem__, self.values), np.int64, len(self.values))

    def with_values(self, values: list[str]) -> Cells:
        return dataclasses.replace(self, values=values)

    def line(self, row: int) -> str:
        return f"{self.unit} {self.lines[row]}"

    def shown(self, row: int) -> str:
        value = self.values[row]
        return repr(value[:_SHOWN_CHARACTERS]) + "..." * (len(value) > _SHOWN_CHARACTERS) if value else "a blank cell"

    def error(self, value: str, problem: str) -> DataError:
        """About the first cell that holds `value`, which is the subject of the sentence `problem`."""
        row = self.values.index(value)
        return DataError(f"{self.source}, {self.line(row)}: {self.shown(row)} in {self.name!r} {problem}")


@dataclass(frozen=True)
class Sheet:
    """Columns of equal length, by name. A column without a heading is called "" if it is the first."""

    source: str
    columns: dict[str, Cells]
    separator: str | None = None  # None unless it was read from text


def check_headings(headings: Iterable[str], where: str) -> None:
    counts = Counter(headings)
    if len(counts) > MOST_COLUMNS:
        raise DataError(f"{where}: there are more columns than the limit of {MOST_COLUMNS:,}. Keep fewer.")
    repeated = [heading for heading, count in counts.items() if count > 1]
    if repeated:
        raise DataError(f"{where}: the column names {listing(repeated, 3)} are duplicated. Give each its own name.")
