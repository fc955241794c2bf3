"""Gathers many small fields in one call, and keeps them row by row, as the columns of a wide table need."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Hashable, Iterable, Mapping

import numpy as np

from batchwell._native.arrays import Array, Rows, Values
from batchwell._native.buffers import copy_columns, gather_from
from batchwell.dataset.column import Column, Storage, ranges_of
from batchwell.dataset.field import Field, sample_bytes
from batchwell.dataset.rows import look_up
from batchwell.dataset.views import unwrap
from batchwell.io.context import ReadContext
from batchwell.io.store import Range
from batchwell.loader.budget import Budget

_FEWEST_FIELDS, _MOST_ROW_BYTES = 4, 256
_ALIGNMENT = 64


class Bundle:
    """A bundle has columns of one type and shape, which are the same rows of equally long arrays."""

    def __init__(self, columns: Mapping[str, Column]) -> None:
        self._names, self._bases = list(columns), [unwrap(column)[0] for column in columns.values()]
        self._selection = unwrap(columns[self._names[0]])[1]
        self._held: tuple[list[Array], Rows] | None = None

    def _find_arrays(self) -> tuple[list[Array], Rows] | None:
        """Return the arrays and their addresses, once every column holds all its rows in one."""
        arrays = []
        for base in self._bases:
            array = base._held_array()
            if array is None or not array.flags.c_contiguous or array.dtype != base.field.dtype:
                return None
            arrays.append(array)
        return arrays, np.array([array.ctypes.data for array in arrays], np.int64)

    def read(self, rows: Rows, context: ReadContext) -> dict[str, Values]:
        """Return the batch of every field, or of none while some are still to be read."""
        self._held = held = self._held or self._find_arrays()
        if held is None:
            return {}
        (first, *_), addresses = held
        out = context.empty((len(addresses), len(rows), *first.shape[1:]), first.dtype)
        gather_from(addresses, len(first), look_up(self._selection, rows), out)
        return dict(zip(self._names, out, strict=True))


def bundles_of(columns: Mapping[str, Column]) -> list[Bundle]:
    """Return the groups of columns that are worth gathering together."""
    groups: dict[Hashable, dict[str, Column]] = {}
    for name, column in columns.items():
        base, rows = unwrap(column)
        if 0 < (sample_bytes(base.field) or 0) <= _MOST_ROW_BYTES and len(base) and base.storage().in_memory:
            key = base.field.dtype, base.field.shape, len(base), rows if isinstance(rows, range) else id(rows)
            groups.setdefault(key, {})[name] = column
    return [Bundle(group) for group in groups.values() if len(group) >= _FEWEST_FIELDS]


class Interleaved(Column):
    """This has the bytes of several columns side by side, so that a shuffled row costs one miss of the cache."""

    def __init__(self, columns: Mapping[str, Column]) -> None:
        self.columns = columns
        self._widths = [sample_bytes(column.field) or 0 for column in columns.values()]
        self.field = Field(np.dtype(np.uint8), (sum(self._widths),))

    def __len__(self) -> int:
        return len(next(iter(self.columns.values())))

    def read_rows(self, rows: Rows, context: ReadContext) -> Values:
        columns = list(self.columns.values())

        def read(start: int, stop: int) -> tuple[list[Array], ReadContext]:
            own = ReadContext(context.pool)
            return [np.ascontiguousarray(one.read(rows, own), one.field.dtype) for one in columns[start:stop]], own

        out = context.empty((len(rows), sum(self._widths)), np.uint8)
        parts = context.spread(read, len(columns), out.nbytes)
        arrays = [values for own, _ in parts for values in own]

        def join(start: int, stop: int) -> None:
            copy_columns(out[start:stop], [values[start:stop] for values in arrays], stop - start, into_rows=True)

        context.spread(join, len(rows), out.nbytes)
        for _, own in parts:
            context.add_counts(own)
        return out

    def byte_ranges(self, rows: Rows) -> Iterable[Range]:
        return ranges_of(self.columns.values(), rows)

    def paths(self) -> list[str]:
        return [path for column in self.columns.values() for path in column.paths()]

    def apart(self, rows: Array, context: ReadContext) -> dict[str, Values]:
        """Return the batch of each column, from rows that this one gave."""
        sizes = (-(-len(rows) * width // _ALIGNMENT) * _ALIGNMENT for width in self._widths)
        *starts, total = itertools.accumulate(sizes, initial=0)
        memory = context.empty((total,), np.uint8)
        fields = (column.field for column in self.columns.values())
        out: list[Array] = [
            np.ndarray((len(rows), *one.shape), one.dtype, memory, start)  # type: ignore[arg-type]
            for one, start in zip(fields, starts, strict=True)
        ]
        copy_columns(rows, out, len(rows), into_rows=False)
        return dict(zip(self.columns, out, strict=True))

    def storage(self) -> Storage:
        return next(iter(self.columns.values())).storage()

    def fingerprint(self) -> str:
        return " ".join(column.fingerprint() for column in self.columns.values())

    def cache_key(self) -> str:
        return " ".join(column.cache_key() for column in self.columns.values())


@dataclasses.dataclass(frozen=True)
class RowBundle:
    """This bundle reads the rows of `joined` from `kept`, which is that column in the cache."""

    joined: Interleaved
    kept: Column

    def read(self, rows: Rows, context: ReadContext) -> dict[str, Values]:
        return self.joined.apart(np.asarray(self.kept.read(rows, context)), context)


def interleaved(columns: Mapping[str, Column], budget: Budget) -> tuple[dict[str, Interleaved], Budget]:
    """Join the small fields that are decoded together and then kept. Return them, and a budget for them."""
    groups: dict[str | None, list[str]] = {None: budget.windowed}
    for name, blocks in budget.cached.items():
        if blocks is not None:
            groups.setdefault(blocks.digest(), []).append(name)
    joined, cached, windowed = {}, dict(budget.cached), budget.windowed
    for digest, names in groups.items():
        # Beside a large field, which may be cut from the same records, there would be little to gain.
        sizes = (0 if columns[name].encoded else sample_bytes(columns[name].field) or 0 for name in names)
        if len(names) < _FEWEST_FIELDS or not all(0 < size <= _MOST_ROW_BYTES for size in sizes):
            continue
        joined[key := f"\0{digest}"] = Interleaved({name: columns[name] for name in names})
        if digest is None:
            windowed = [key]
        else:
            cached = {name: own for name, own in cached.items() if name not in names} | {key: cached[names[0]]}
    return joined, dataclasses.replace(budget, cached=cached, windowed=windowed)
