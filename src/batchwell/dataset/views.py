"""Columns that select or join the rows of other columns."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from batchwell.dataset.column import Column, Storage, Wrapper
from batchwell.dataset.digest import digest
from batchwell.dataset.field import Field, fixed_shape, shared_shape, summary
from batchwell.dataset.rows import Selection, join, look_up, selection_digest
from batchwell.errors import DataError, listing
from batchwell.storage.context import ReadContext
from batchwell.storage.copying import scatter
from batchwell.storage.types import Rows, Values


class Taken(Wrapper):
    """Some rows of `base`, possibly under another description."""

    def __init__(self, base: Column, selection: Selection, field: Field) -> None:
        super().__init__(base, field)
        self.selection = selection

    def __len__(self) -> int:
        return len(self.selection)

    def read(self, rows: Rows, context: ReadContext) -> Values:
        return self.base.read(look_up(self.selection, rows), context)

    def blocks(self, rows: Rows) -> Rows | None:
        return self.base.blocks(look_up(self.selection, rows))

    def locate(self, row: int) -> str:
        return self.base.locate(int(self.selection[row]))

    def fingerprint(self) -> str:
        rows = selection_digest(self.selection)
        if rows == selection_digest(range(len(self.base))):
            return self.base.fingerprint()
        return digest(self.base.fingerprint(), rows)

    def cache_key(self) -> str:
        return digest(super().cache_key(), selection_digest(self.selection))


def unwrap(column: Column) -> tuple[Column, Selection]:
    """The column that holds the values, and which of its rows these are."""
    return (column.base, column.selection) if isinstance(column, Taken) else (column, range(len(column)))


def describe(column: Column, field: Field) -> Column:
    """The same values, with other axes, kind or classes."""
    return column if field == column.field else Taken(*unwrap(column), field)


class Joined(Column):
    """The rows of several columns, end to end."""

    def __init__(self, parts: Sequence[Column], field: Field) -> None:
        self.parts = tuple(parts)
        self.field = field
        self.encoded = any(part.encoded for part in parts)
        self._starts = np.cumsum([0, *map(len, parts)], dtype=np.int64)

    def __len__(self) -> int:
        return int(self._starts[-1])

    def _by_part(self, rows: Rows) -> Iterator[tuple[int, Rows, Rows]]:
        """For each part that `rows` touches: its number, the places in `rows`, and its own rows."""
        owners = np.searchsorted(self._starts, rows, side="right") - 1
        order = np.argsort(owners, kind="stable")
        owners = owners[order]
        local = rows[order] - self._starts[owners]
        starts = np.flatnonzero(np.diff(owners, prepend=-1)).tolist()
        for start, stop in zip(starts, [*starts[1:], len(rows)], strict=False):
            yield int(owners[start]), order[start:stop], local[start:stop]

    def read(self, rows: Rows, context: ReadContext) -> Values:
        shape = fixed_shape(self.field)
        if shape is None or self.encoded:
            samples: list[Any] = [None] * len(rows)
            for part, places, local in self._by_part(rows):
                for place, sample in zip(places.tolist(), self.parts[part].read(local, context), strict=True):
                    samples[place] = sample
            return samples if shape is None or not all(type(s) is np.ndarray for s in samples) else np.stack(samples)
        groups = list(self._by_part(rows))
        if len(groups) == 1:
            return self.parts[groups[0][0]].read(groups[0][2], context)
        out = context.empty((len(rows), *shape), self.field.dtype)
        for part, places, local in groups:
            scatter(out, places, np.asarray(self.parts[part].read(local, context)))
        return out

    def blocks(self, rows: Rows) -> Rows | None:
        numbers, grouped = np.empty(len(rows), np.int64), False
        for part, places, local in self._by_part(rows):
            own = self.parts[part].blocks(local)
            grouped |= own is not None
            numbers[places] = (local if own is None else own) * len(self.parts) + part
        return numbers if grouped else None

    def row_bytes(self) -> int:
        return -(-sum(part.row_bytes() * len(part) for part in self.parts) // max(1, len(self)))

    def storage(self) -> Storage:
        """That of the part that is slowest to read."""
        described = [part.storage() for part in self.parts]
        return max(described, key=lambda one: (one.amplification, one.fallback is not None, not one.in_memory))

    def fingerprint(self) -> str:
        return digest(*(part.fingerprint() for part in self.parts))

    def cache_key(self) -> str:
        return digest(*(part.cache_key() for part in self.parts))

    def paths(self) -> list[str]:
        return list(dict.fromkeys(path for part in self.parts for path in part.paths()))

    def locate(self, row: int) -> str:
        part, _, local = next(self._by_part(np.array([row])))
        return self.parts[part].locate(int(local[0]))

    def close(self) -> None:
        for part in self.parts:
            part.close()


def _merge(name: str, first: Field, second: Field, where: str) -> Field:
    """The field that describes the samples of both."""
    problem = None
    if first.dtype != second.dtype or len(first.shape) != len(second.shape):
        problem = f"is {summary(second)}, but {summary(first)} before. Leave it out with fields= or select()"
    elif first.classes != second.classes:
        problem = (
            f"has the classes {listing(second.classes or ())}, but {listing(first.classes or ())} before. "
            "Open each with the same classes="
        )
    elif len({first.axes, second.axes} - {None}) > 1 or len({first.kind, second.kind} - {None}) > 1:
        problem = f"is {summary(second)}, but {summary(first)} before. Open each with the same axes= and kinds="
    if problem:
        raise DataError(f"{where}: the field {name!r} {problem}.")
    shape = shared_shape([first.shape, second.shape])
    return dataclasses.replace(first, shape=shape, axes=first.axes or second.axes, kind=first.kind or second.kind)


def concatenate(name: str, columns: Sequence[Column], places: Sequence[str]) -> Column:
    """Join the columns of the field `name`. `places` says where each comes from, for errors."""
    field = columns[0].field
    for column, where in zip(columns[1:], places[1:], strict=True):
        field = _merge(name, field, column.field, where)
    bases, selections = zip(*map(unwrap, columns), strict=True)
    if all(base is bases[0] for base in bases):
        return Taken(bases[0], join(selections), field)
    return Joined(columns, field)
