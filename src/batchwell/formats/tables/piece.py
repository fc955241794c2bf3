"""Defines the piece: some rows of a table whose columns have their types, but not yet their meaning."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from batchwell._native.arrays import Rows
from batchwell.dataset.table import Table
from batchwell.formats.tables.distinct import Distinct, read_distinct
from batchwell.formats.tables.finder import ImageFinder


@dataclass(eq=False)
class Piece:
    """The rows of one file, or of one split of Parquet. `Meaning` replaces the `columns` and divides the `rows`."""

    name: str
    split: str | None
    table: Table
    finder: ImageFinder
    locate: Callable[[int], str]

    def __post_init__(self) -> None:
        self.columns = dict(self.table.columns)
        # The rows of each split that it has. None stands for all.
        self.rows: dict[str | None, Rows | None] = {self.split: None}

    def distinct(self, name: str) -> Distinct:
        """Read a whole column, as it is stored."""
        return read_distinct(self.table.columns[name], name, self.locate)
