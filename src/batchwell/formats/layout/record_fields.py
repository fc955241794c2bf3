"""Works out which arrays and attributes of a source's records are its fields."""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import cast

import numpy as np

from batchwell._native.arrays import Values
from batchwell.dataset.column import Column, Read
from batchwell.dataset.memory import MemoryColumn, TextColumn, memory_column
from batchwell.dataset.table import Table
from batchwell.errors import DataError, unknown
from batchwell.formats.api import Request
from batchwell.formats.layout.array_layout import Tables, resolve, short_names
from batchwell.formats.layout.names import NodePath, parts_of
from batchwell.formats.layout.record_groups import RecordGroups
from batchwell.formats.layout.refusal import Choice, Refusal
from batchwell.formats.layout.trees import Tree
from batchwell.io.paths import shared_folder

# The field that holds a record's own name.
RECORD_NAME = "@"


@dataclass(frozen=True)
class FieldOrigin:
    """What a field takes from each record: the array at `path`, or an attribute of the node there."""

    path: NodePath
    attribute: str | None = None

    @classmethod
    def of(cls, name: str, arrays: Mapping[str, NodePath]) -> FieldOrigin | None:
        """Read a name such as "scan", "scan@units" or "@age". Return None for an array that is not among `arrays`."""
        if (path := resolve(name, arrays)) is not None:
            return cls(path)
        owner, marked, attribute = name.partition("@")
        return cls(resolve(owner, arrays) or parts_of(owner), attribute) if marked else None

    @property
    def suffix(self) -> str:
        return "".join(f"/{part}" for part in self.path)


NAME_ORIGIN = FieldOrigin((), "")


class OneValue(MemoryColumn):
    """A single sample in memory. Those of many files are read as one column."""

    def __init__(self, name: str, value: object) -> None:
        column = memory_column(name, [value])
        super().__init__(column.values, column.field)

    def merge_key(self) -> Hashable:
        return OneValue, self.field.dtype, self.field.shape

    def merge(self, parts: Sequence[Column]) -> Read:
        pieces = [part.values for part in cast("Sequence[OneValue]", parts)]
        values: Values = [piece[0] for piece in pieces] if isinstance(self.values, list) else np.concatenate(pieces)
        return MemoryColumn(values, self.field).read


def record_names(records: RecordGroups) -> Column:
    """Return each record's path below the group that all of its split share."""
    names: list[str] = []
    for _, count in records.splits:
        paths = records.paths[len(names) : len(names) + count]
        start = len(shared_folder(paths))
        names += [path[start:] for path in paths]
    return TextColumn(names)


def field_origins(where: str, tree: Tree, records: RecordGroups, request: Request[object]) -> dict[str, FieldOrigin]:
    """Return what each field takes from the records. Every array is a field, as is any attribute that is asked for."""
    names = short_names(records.arrays)
    first = tree.find(parts_of(records.paths[0]))
    if request.fields is None and not names:
        if not first.attrs:
            raise DataError(f"{where}: the record {records.paths[0]!r} is empty. Check the pattern in records=.")
        choice: Choice = {"fields": [f"@{name}" for name in first.attrs]}, "their attributes"
        raise Refusal(where, "the records hold no arrays.", [choice])
    origins = {}
    for name in names if request.fields is None else request.fields:
        if (origin := FieldOrigin.of(name, names)) is None:
            raise ValueError(f"{where}: {unknown('field', name, [*names, *(f'@{key}' for key in first.attrs)])}")
        if "n" in request.axes.get(name, ""):
            raise ValueError(f"{where}: each record is one row, so the axes of {name!r} can have no n.")
        origins[name] = origin
    return origins


def split_records(records: RecordGroups, table: Table) -> Tables:
    """Divide a table, which has a row for each of the records, into the records' splits."""
    tables: Tables = {}
    start = 0
    for split, count in records.splits:
        rows = table.take(range(start, start + count))
        # Each split counts its own rows: the file gives the records no common numbering.
        tables[split] = Table(rows.columns, stems=rows.stems)
        start += count
    return tables
