"""Works out which arrays and attributes of a source's record groups are its fields."""

from __future__ import annotations

import itertools
from collections.abc import Mapping
from dataclasses import dataclass

from batchwell.dataset.column import Column
from batchwell.dataset.doubts import Choice, ambiguous
from batchwell.dataset.memory import TextColumn
from batchwell.dataset.table import Table
from batchwell.errors import DataError, unknown
from batchwell.formats.api import Request
from batchwell.formats.layout.array_layout import Tables, resolve, short_names
from batchwell.formats.layout.names import NodePath, parts_of
from batchwell.formats.layout.record_groups import RecordGroups
from batchwell.formats.layout.trees import Tree


@dataclass(frozen=True)
class FieldOrigin:
    """This is what a field takes from each record: the array at `path`, or an attribute of the node there."""

    path: NodePath
    attribute: str | None = None

    @property
    def suffix(self) -> str:
        return "".join(f"/{part}" for part in self.path)


OWN_NAME = FieldOrigin((), "")


def record_names(records: RecordGroups) -> Column:
    """Return the field "@", which is each record's path below the group that all of its split share."""
    paths = map(parts_of, records.paths)
    return TextColumn(name for _, count in records.splits for name in short_names(list(itertools.islice(paths, count))))


def field_origins(where: str, tree: Tree, records: RecordGroups, request: Request[object]) -> dict[str, FieldOrigin]:
    """Return what each field takes from the records. Every array is a field, as is any attribute that is asked for."""
    names = short_names(records.arrays)
    if request.fields is None and not names:
        node = tree.find(parts_of(records.paths[0]))
        if not node.attrs:
            raise DataError(f"{where}: the record {records.paths[0]!r} is empty. Check the pattern in records=.")
        choice: Choice = {"fields": [f"@{name}" for name in node.attrs]}, "their attributes"
        raise ambiguous(where, "the records hold no arrays.", [choice])
    origins = {}
    for name in request.fields or names:
        owner, marked, attribute = name.partition("@")
        if (path := resolve(name, names)) is not None:
            origins[name] = FieldOrigin(path)
        elif marked:
            origins[name] = FieldOrigin(resolve(owner, names) or parts_of(owner), attribute)
        else:
            attributes = [f"@{name}" for name in tree.find(parts_of(records.paths[0])).attrs]
            raise ValueError(f"{where}: {unknown('field', name, [*names, *attributes])}")
        if "n" in request.axes.get(name, ""):
            raise ValueError(f"{where}: each record is one row, so the axes of {name!r} can have no n.")
    return origins


def split_records(records: RecordGroups, columns: Mapping[str, Column]) -> Tables:
    """Divide columns, which have a row for each of the records, into the records' splits."""
    table, start = Table(columns), 0
    tables: Tables = {}
    for split, count in records.splits:
        # Each split counts its own rows: the file gives the records no common numbering.
        tables[split] = Table(table.take(range(start, start + count)).columns)
        start += count
    return tables
