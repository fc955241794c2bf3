"""Holds what a format says of a source: its columns, and the splits that they form."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from batchwell._native.arrays import Rows
from batchwell.dataset.column import Column
from batchwell.dataset.rows import Selection, compose
from batchwell.dataset.schema import settled
from batchwell.dataset.views import RowView, concatenate, unwrap
from batchwell.errors import DataError, listing

# The columns of a table that are no fields. Every selection and join of rows carries them.
_HIDDEN = ("stems", "files", "episodes", "datasets", "times", "lineage")


@dataclass(frozen=True)
class Table:
    """Named columns of equal length."""

    columns: Mapping[str, Column]
    # Which rows of the source these are, where a source numbers the rows of all its splits together.
    origin: Selection | None = None
    # The lengths of the files that hold the rows, for `[1shard]`.
    shards: tuple[int, ...] | None = None
    # Each row's file stem or record name, by which `zip` pairs rows.
    stems: Column | None = None
    # Why this split cannot be used. It is raised when the split is chosen, so that the others still open.
    problem: str | None = None
    # The path of each row's file, for `with_source`. `open` fills it in, unless the format has a file for each row.
    files: Column | None = None
    # The episode of each row, if the rows are windows. Folds are drawn by these numbers.
    episodes: Column | None = None
    # Which of the datasets of a `concat` each row is from. No episode runs from one into the next.
    datasets: Column | None = None
    # The time of each row, from a coordinate whose "name" is in its `meaning`. No episode reaches across a gap unasked.
    times: Column | None = None
    # Where each row's data came from, if that is more than `files` says. `lineage.py` traces it.
    lineage: Column | None = None
    # For a split whose rows are copies, a number for each that is equal in every split that has the row.
    identities: Rows | None = None

    def __len__(self) -> int:
        return len(next(iter(self.columns.values()), ()))

    @property
    def hidden(self) -> dict[str, Any]:
        """The hidden columns that the table has, by name."""
        return {name: column for name in _HIDDEN if (column := getattr(self, name)) is not None}

    @property
    def shared_numbers(self) -> Selection | None:
        """Numbers that are equal where splits of one source have the same row, if they can have."""
        return self.origin if self.identities is None else self.identities

    def checked(self, where: str) -> Table:
        """Return the table, or raise DataError if it cannot be read."""
        if self.problem:
            raise DataError(f"{where}: {self.problem}")
        if not self.columns:
            raise DataError(f"{where}: there are no fields to read.")
        if len({len(column) for column in self.columns.values()}) > 1:
            lengths = ", ".join(f"{name!r} has {len(column):,}" for name, column in self.columns.items())
            raise DataError(f"{where}: the fields differ in length: {lengths}. Choose ones that match with fields=.")
        return self

    def take(self, selection: Selection) -> Table:
        """Return the given rows, which must be in range for every column."""
        composed: dict[int | range, Selection] = {}

        def taken(column: Column) -> Column:
            base, outer = unwrap(column)
            # Columns that shared one array of rows go on sharing one.
            key = outer if isinstance(outer, range) else id(outer)
            if key not in composed:
                composed[key] = selection if key == range(len(base)) else compose(outer, selection)
            return RowView(base, composed[key], column.field)

        hidden: dict[str, Any] = {name: taken(column) for name, column in self.hidden.items()}
        origin = selection if self.origin is None else compose(self.origin, selection)
        return Table({name: taken(column) for name, column in self.columns.items()}, origin, **hidden)

    def with_columns(self, columns: Mapping[str, Column]) -> Table:
        return dataclasses.replace(self, columns=columns)


@dataclass(frozen=True)
class Source:
    """What was opened: `splits`, by name, or one `table`. If it has both, the splits are some rows of the table."""

    name: str  # the path, for messages
    format: str
    table: Table | None = None
    splits: Mapping[str, Table] = dataclasses.field(default_factory=dict)
    # Names of what lies in the source but does not belong to the samples. `batchwell info` lists them.
    skipped: Sequence[str] = ()
    # Sentences that count what the user's own argument left out, such as missing="drop". `open` warns of each.
    dropped: Sequence[str] = ()
    # The time of the first row, if the rows lie along one. The files of a glob are joined in its order.
    start: float | None = None
    # Whether the writer declared each split's fields, as in a packed file. Splits that disagree then open as they are.
    is_declared: bool = False

    def tables(self) -> list[Table]:
        return list(self.splits.values()) if self.table is None else [self.table]

    def with_tables(self, change: Callable[[Table], Table]) -> Source:
        splits = {name: change(table) for name, table in self.splits.items()}
        return dataclasses.replace(self, table=None if self.table is None else change(self.table), splits=splits)


def with_one_schema(tables: Sequence[Table], places: Sequence[str]) -> list[Table]:
    """Return the tables with one list of classes and one type for each field that they share. The first leads."""
    columns = [dict(table.columns) for table in tables]
    for name in dict.fromkeys(name for table in tables for name in table.columns):
        holders = [place for place, table in enumerate(tables) if name in table.columns]
        parts = settled(name, [columns[place][name] for place in holders], [places[place] for place in holders])
        for place, column in zip(holders, parts, strict=True):
            columns[place][name] = column
    return [table.with_columns(shared) for table, shared in zip(tables, columns, strict=True)]


def like_training(table: Table, training: Table, places: tuple[str, str]) -> Table:
    """Return `table` with the labels and types of `training`, which was opened apart and so cannot change.

    `places` names the two, in that order.
    """
    shared_training, shared = with_one_schema([training, table], places[::-1])
    for name, column in training.columns.items():
        if column.field.classes is None and shared_training.columns[name].field.classes is not None:
            raise DataError(
                f"{places[0]}: {name!r} has the classes {listing(shared.columns[name].field.classes or ())}, but "
                f"plain numbers in {places[1]}. Open both with the same classes=."
            )
    return shared


def join_tables(tables: Sequence[Table], places: Sequence[str]) -> Table:
    """Join the rows of tables that have the same fields. `places` names each, for errors."""
    if len(tables) == 1:
        return tables[0]
    names = list(tables[0].columns)
    for table, where in zip(tables, places, strict=True):
        if set(table.checked(where).columns) != set(names):
            raise DataError(
                f"{where}: the fields are {listing(table.columns)}, but {places[0]} has {listing(names)}. "
                "Choose the shared ones with fields= or select(). If each holds other fields of the same rows, open "
                "them one by one and pair them with batchwell.zip."
            )
    parts = {name: settled(name, [table.columns[name] for table in tables], places) for name in names}
    if any(table.lineage for table in tables):
        tables = [dataclasses.replace(table, lineage=table.lineage or table.files) for table in tables]
    if len({table.times and table.times.field for table in tables}) > 1:
        # Dates and the plain numbers of a model's calendar cannot be compared.
        tables = [dataclasses.replace(table, times=None) for table in tables]
    hidden: dict[str, Any] = {
        name: concatenate(name, [getattr(table, name) for table in tables], places)
        for name in _HIDDEN
        if all(getattr(table, name) is not None for table in tables)
    }
    return Table(
        {name: concatenate(name, columns, places) for name, columns in parts.items()},
        shards=tuple(length for table in tables for length in table.shards or (len(table),)),
        **hidden,
    )
