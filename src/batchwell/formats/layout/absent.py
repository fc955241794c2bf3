"""Refuses the rows of HDF5 and Zarr arrays that have no stored chunk, unless `missing=` says what to do with them.

A writer may leave out chunks that hold only the fill value. Where that is possible, a row is absent only if the main
fields, which are the largest that are not labels or masks, all lack it. Otherwise any field that lacks it will do.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import numpy as np

from batchwell._native.arrays import Rows, Values
from batchwell.dataset.column import Column, Region, Wrapper
from batchwell.dataset.field import is_text
from batchwell.dataset.matrices import is_sparse
from batchwell.dataset.ragged import Ragged
from batchwell.dataset.rows import rows_of_runs
from batchwell.dataset.schema import code_names
from batchwell.dataset.sparse import SparseColumn
from batchwell.dataset.table import Source, Table
from batchwell.dataset.views import ConcatColumn
from batchwell.errors import DataError, listing
from batchwell.formats.layout.refusal import Choice, Refusal
from batchwell.formats.layout.words import LABEL, MASK, has_word
from batchwell.io.context import ReadContext

# Rows are looked up this many at a time, which takes hundredths of a second if the chunks are already listed.
ROWS_AT_ONCE = 1 << 20
_MOST_ROWS_TO_DROP_FROM = 1 << 27
_FILL: Choice = {"missing": "fill"}, "they are meant, and hold the fill value"
_DROP: Choice = {"missing": "drop"}, "the other rows"


@dataclass(frozen=True)
class Gaps:
    """What is known of an array that may lack chunks. The column that reads it has this as its attribute `gaps`."""

    may_be_meant: bool  # whether a correct writer may have left them out
    rows_to_probe: int = ROWS_AT_ONCE  # as many as are cheap to look up while opening


def _gaps(column: Column) -> Iterator[Gaps]:
    """Yield the gaps of the stored arrays from which a column is made."""
    if isinstance(column, Wrapper):
        yield from _gaps(column.base)
    elif isinstance(column, ConcatColumn):
        for part in column.parts:
            yield from _gaps(part)
    elif isinstance(column, SparseColumn):
        # A matrix does not store its zeros, so it has no chunks of them to leave out.
        for array in (column.matrix.values, column.matrix.indices):
            yield from (dataclasses.replace(gaps, may_be_meant=False) for gaps in _gaps(array))
    elif gaps := getattr(column, "gaps", None):
        yield gaps


def has_gaps(column: Column) -> bool:
    """Tell whether a column may lack chunks."""
    return any(_gaps(column))


def is_annotation(name: str) -> bool:
    """Tell whether an array is named as labels or masks, which are often zero throughout a chunk."""
    return has_word(name, LABEL) or has_word(name, MASK)


def _values_in_row(column: Column) -> int:
    if is_text(column.field):
        return math.prod(size or 1 for size in column.field.shape)
    return (column.fixed_bytes or column.row_bytes()) // max(1, column.field.dtype.itemsize)


def _main_fields(table: Table) -> list[str]:
    sizes = {name: _values_in_row(column) for name, column in table.columns.items() if not is_annotation(name)}
    largest = max(sizes.values(), default=0)
    return [name for name, size in sizes.items() if size == largest]


def _deciding_fields(table: Table) -> list[dict[str, Column]]:
    """Return groups of fields. A row is absent if all the fields of any one group lack it."""
    gaps = {name: list(_gaps(column)) for name, column in table.columns.items()}
    if table.problem or not any(gaps.values()) or len(set(map(len, table.columns.values()))) > 1:
        return []
    groups = [[name] for name in gaps if not all(part.may_be_meant for part in gaps[name])]
    main = _main_fields(table)
    if main and main not in groups and all(gaps[name] for name in main):
        groups.append(main)
    return [{name: table.columns[name] for name in names} for names in groups]


def _absent(group: Mapping[str, Column], rows: Rows) -> Rows:
    """Return those of `rows` that every column of the group lacks."""
    for column in group.values():
        if not len(rows) or (is_unwritten := column.unwritten_rows(rows)) is None:
            return rows[:0]
        rows = rows[is_unwritten]
    return rows


class _Guarded(Wrapper):
    """A column with too many chunks to look for while opening, which raises when an absent row is read."""

    def __init__(self, base: Column, group: Mapping[str, Column]) -> None:
        super().__init__(base, base.field)
        self._group = group

    def _check(self, rows: Rows) -> None:
        if len(absent := _absent(self._group, rows)):
            raise DataError(
                f"{self.locate(int(absent[0]))}: the row has no stored chunk. If the data is still being written or "
                "copied, wait for that to end. Otherwise pass missing='fill' if it holds the fill value, or "
                "missing='drop' to leave such rows out."
            )

    def read_rows(self, rows: Rows, context: ReadContext) -> Values:
        return self.read_region(rows, context, None)

    def read_region(self, rows: Rows, context: ReadContext, region: Region | None) -> Values:
        # The read comes first, since it shows most rows to be present.
        values = self.base.read(rows, context, region)
        self._check(rows)
        return values

    def read_runs(self, starts: Rows, counts: Rows, context: ReadContext, region: Region | None = None) -> Ragged:
        runs = self.base.read_runs(starts, counts, context, region)
        self._check(rows_of_runs(starts, counts))
        return runs


def _guarded(where: str, table: Table) -> Table:
    """Raise if the rows that are cheap to look up include absent ones. Leave the others to be checked when read."""
    columns, length = dict(table.columns), len(table)
    for group in _deciding_fields(table):
        name, column = next(iter(group.items()))
        count = min(length, *(max(gaps.rows_to_probe for gaps in _gaps(member)) for member in group.values()))
        # The probes are spread evenly and end at the last row, which is the likeliest to be absent.
        probed = length - 1 - np.arange(count)[::-1] * (length / max(1, count))
        if len(absent := _absent(group, np.clip(probed.astype(np.int64), 0, length - 1))):
            amount = f"{len(absent):,}" if count == length else f"about {len(absent) * length // count:,}"
            cause = (
                f"{amount} of the {length:,} rows of {listing(group)} were never written or have lost their chunks. "
                f"The first {'is' if count == length else 'found is'} {column.locate(int(absent[0]))}. "
                "If the data is still being written or copied, wait for that to end."
            )
            raise Refusal(where, cause, [_FILL, _DROP] if length <= _MOST_ROWS_TO_DROP_FROM else [_FILL])
        # A sparse matrix checks its own reads.
        if count < length and not code_names(column) and not is_sparse(column):
            columns[name] = _Guarded(column, group)
    return table.with_columns(columns)


def _guarded_split(where: str, table: Table) -> Table:
    try:
        return _guarded(where, table)
    except Refusal as refusal:
        return dataclasses.replace(table, problem=f"{refusal.cause} Otherwise pass missing='fill' or missing='drop'.")


def _present_rows(where: str, table: Table) -> Table:
    groups, length = _deciding_fields(table), len(table)
    if not groups:
        return table
    if length > _MOST_ROWS_TO_DROP_FROM:
        cause = f"missing='drop' looks through at most {_MOST_ROWS_TO_DROP_FROM:,} rows, and there are {length:,}."
        raise Refusal(where, cause, [_FILL])
    is_present = np.ones(length, bool)
    for start in range(0, length, ROWS_AT_ONCE):
        for group in groups:
            is_present[_absent(group, np.arange(start, min(start + ROWS_AT_ONCE, length)))] = False
    return table if is_present.all() else table.take(np.flatnonzero(is_present))


def without_absent_rows(source: Source, missing: str | None) -> Source:
    """Return the source with its absent rows refused, or else filled or dropped as `missing` asks."""
    if missing == "fill":
        return source
    if missing != "drop":
        # One bad split does not keep the others from opening.
        guarded = _guarded_split if source.splits else _guarded
        return source.with_tables(lambda table: guarded(source.name, table))
    present = source.with_tables(lambda table: _present_rows(source.name, table))
    before, after = sum(map(len, source.tables())), sum(map(len, present.tables()))
    if before == after:
        return source
    sentence = f"missing='drop' left out {before - after:,} of the {before:,} rows of {source.name}, which are absent."
    return dataclasses.replace(present, dropped=[*source.dropped, sentence])
