"""Reads every sample, and reports those that are unreadable, not finite, or in more than one split."""

from __future__ import annotations

import dataclasses
import functools
import itertools
import math
from collections import Counter
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass

import numpy as np

from batchwell._native.arrays import Array, Rows, Values
from batchwell.dataset.blocks import scan
from batchwell.dataset.column import Column
from batchwell.dataset.dataset import Dataset
from batchwell.dataset.field import Field, is_text
from batchwell.dataset.table import Table
from batchwell.dataset.values import decoded
from batchwell.errors import DataError
from batchwell.io.context import ReadContext
from batchwell.tools.parts import checked_table, read_together
from batchwell.tools.tallies import MOST_UNNAMED_CLASSES, count_classes, count_not_finite, fingerprints

# If this many rows spread over one block all fail, the block is bad. Trying each row would decode it for each.
_PROBED_ROWS = 8
_MOST_EXAMPLES = 10
_MOST_LABEL_VALUES = 16
_LEAST_IDENTIFIERS = 11


@dataclass(frozen=True)
class Unreadable:
    """Rows that one error spoils. A split that cannot be opened has no field and no rows."""

    split: str
    field: str | None
    rows: list[int]
    error: str


@dataclass
class NotFinite:
    split: str
    field: str
    nan: int = 0
    infinite: int = 0
    rows: list[int] = dataclasses.field(default_factory=list)


@dataclass(frozen=True)
class Shared:
    """`count` rows of the second split are also in the first. Each example is a row of the first and of the second."""

    splits: tuple[str, str]
    fields: list[str]
    count: int
    examples: list[tuple[int, int]]


@dataclass
class Findings:
    rows: dict[str, int] = dataclasses.field(default_factory=dict)
    unreadable: list[Unreadable] = dataclasses.field(default_factory=list)
    not_finite: list[NotFinite] = dataclasses.field(default_factory=list)
    # By field, split and class.
    class_counts: dict[str, dict[str, dict[str, int]]] = dataclasses.field(default_factory=dict)
    shared: list[Shared] = dataclasses.field(default_factory=list)


def _fails(column: Column, rows: Rows) -> bool:
    try:
        column.read(rows, ReadContext())
    except DataError:
        return True
    return False


def _halves(column: Column, rows: Rows) -> list[Rows] | None:
    """The parts in which to look for the bad rows, or None if all of `rows` are bad."""
    if len(rows) == 1:
        return None
    blocks = column.blocks(rows)
    if blocks is not None and len(numbers := np.unique(blocks)) > 1:
        return [rows[blocks < numbers[len(numbers) // 2]], rows[blocks >= numbers[len(numbers) // 2]]]
    if blocks is not None and len(rows) > _PROBED_ROWS:
        probes = np.linspace(0, len(rows) - 1, _PROBED_ROWS, dtype=np.int64)
        if all(_fails(column, rows[at : at + 1]) for at in probes):
            return None
    return np.array_split(rows, 2)


def _pieces(column: Column, rows: Rows, context: ReadContext) -> Iterator[tuple[Rows, Values | str]]:
    """Divide `rows` into those that give values and those that give an error's message."""
    try:
        values = column.read(rows, context)
    except DataError as error:
        message = str(error)
    else:
        if not column.encoded:
            yield rows, values
            return
        # One at a time: each has its own errors, and a run of photographs would take gigabytes.
        for place in range(len(rows)):
            try:
                yield rows[place : place + 1], decoded(values[place : place + 1], column.field, ReadContext())
            except DataError as error:
                yield rows[place : place + 1], str(error)
        return
    halves = _halves(column, rows)
    if halves is None:
        yield rows, message
    for half in halves or ():
        yield from _pieces(column, half, ReadContext())


@dataclass(frozen=True)
class _Tally:
    """Of some rows of one field."""

    name: str
    rows: Rows
    not_finite: Array
    classes: Counter[int] | None
    fingerprints: Array | None


def _examine(
    split: str, columns: Mapping[str, Column], compared: Collection[str], run: Rows
) -> list[_Tally | Unreadable]:
    context = ReadContext()
    found: list[_Tally | Unreadable] = []
    for name, column in columns.items():
        for rows, values in _pieces(column, run, context):
            if isinstance(values, str):
                found.append(Unreadable(split, name, rows.tolist(), values))
            else:
                prints = fingerprints(name, values) if name in compared else None
                counts = count_not_finite(column.field, values), count_classes(column.field, values)
                found.append(_Tally(name, rows, *counts, prints))
    return found


def _named_counts(counts: Counter[int], classes: tuple[str, ...]) -> dict[str, int]:
    named: dict[str, int] = {}
    for label in sorted({*range(len(classes)), *counts}):
        name = classes[label] if 0 <= label < len(classes) else "(blank)" if classes and label == -1 else str(label)
        named[f"{name} ({label})" if name in named else name] = counts[label]
    return named


def _check_split(split: str, table: Table, compared: Collection[str], findings: Findings) -> tuple[Rows, Array]:
    """Add to `findings`. Returns the rows that could be compared, and their fingerprints."""
    not_finite = {name: NotFinite(split, name) for name in table.columns}
    classes = {name: Counter[int]() for name in table.columns}
    prints = np.zeros(len(table) if compared else 0, np.uint64)
    whole = np.ones(len(prints), bool)
    for columns in read_together(table.columns):
        work = functools.partial(_examine, split, columns, compared)
        for _, results in scan(columns.values(), work, f"Checking {split}"):
            for result in results:
                if isinstance(result, Unreadable):
                    findings.unreadable.append(result)
                    if result.field in compared:
                        whole[result.rows] = False
                    continue
                name, odd = result.name, not_finite[result.name]
                odd.nan += int(result.not_finite[:, 0].sum())
                odd.infinite += int(result.not_finite[:, 1].sum())
                odd.rows += result.rows[result.not_finite.any(axis=1)].tolist()
                if name in classes:
                    classes[name].update(result.classes)
                    too_many = len(classes[name]) > len(columns[name].field.classes or ()) + MOST_UNNAMED_CLASSES
                    if result.classes is None or too_many:
                        del classes[name]
                if result.fingerprints is not None:
                    prints[result.rows] += result.fingerprints
    findings.not_finite += [dataclasses.replace(odd, rows=sorted(odd.rows)) for odd in not_finite.values() if odd.rows]
    for name, counts in classes.items():
        if counts:
            named = _named_counts(counts, table.columns[name].field.classes or ())
            findings.class_counts.setdefault(name, {})[split] = named
    return np.flatnonzero(whole), prints[whole]


def _holds_labels(name: str, counts: Mapping[str, Mapping[str, int]], tables: Mapping[str, Table]) -> bool:
    """With no class list, it must look like labels in every split, and unlike identifiers, which never repeat."""
    having = {split: table.columns[name] for split, table in tables.items() if name in table.columns and len(table)}
    if any(column.field.classes for column in having.values()):
        return True
    each = [count for by_class in counts.values() for count in by_class.values()]
    return len(counts) == len(having) and (max(each) > 1 or len(each) < _LEAST_IDENTIFIERS)


def _compared_fields(tables: Collection[Table]) -> list[str]:
    """What makes a sample the same one, whatever its path, identifier or label: its images, or else its arrays."""
    if len(tables) < 2:
        return []
    first, *others = tables
    shared = {name: one.field for name, one in first.columns.items() if all(name in other.columns for other in others)}

    def larger_than(field: Field, size: int) -> bool:
        values = math.prod(size + 1 if side is None else side for side in field.shape)
        return not is_text(field) and not field.classes and values > size

    return (
        [name for name, field in shared.items() if field.kind == "image"]
        or [name for name, field in shared.items() if larger_than(field, _MOST_LABEL_VALUES)]
        or [name for name, field in shared.items() if larger_than(field, 1)]
        or list(shared)
    )


def _shared(
    splits: tuple[str, str], fields: list[str], first: tuple[Rows, Array], second: tuple[Rows, Array]
) -> Shared:
    places = np.flatnonzero(np.isin(second[1], first[1]))
    examples = [
        (int(first[0][np.argmax(first[1] == second[1][at])]), int(second[0][at])) for at in places[:_MOST_EXAMPLES]
    ]
    return Shared(splits, fields, len(places), examples)


def check(datasets: Mapping[str, Dataset]) -> Findings:
    """Every read verifies whatever checksums its format has, so a failed one shows as unreadable rows."""
    findings, tables = Findings(), {}
    for split, dataset in datasets.items():
        try:
            tables[split] = checked_table(split, dataset)
            findings.rows[split] = len(dataset)
        except DataError as error:
            findings.unreadable.append(Unreadable(split, None, [], str(error)))
    compared = _compared_fields(tables.values())
    prints = {split: _check_split(split, table, compared, findings) for split, table in tables.items()}
    findings.class_counts = {
        name: counts for name, counts in findings.class_counts.items() if _holds_labels(name, counts, tables)
    }
    pairs = (_shared((a, b), compared, prints[a], prints[b]) for a, b in itertools.combinations(tables, 2))
    findings.shared = [pair for pair in pairs if pair.count]
    return findings
