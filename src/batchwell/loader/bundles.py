"""Gathers many small fields in one call, and keeps them row by row, as the columns of a wide table need."""

from __future__ import annotations

import itertools
from collections.abc import Collection, Hashable, Iterable, Mapping

import numpy as np

from batchwell._native.arrays import Array, Rows, Values, ceil_div
from batchwell._native.buffers import copy_columns, gather_from
from batchwell.dataset.column import Column, Storage, Wrapper, ranges_of
from batchwell.dataset.field import Field, sample_bytes
from batchwell.dataset.memory import MemoryColumn
from batchwell.dataset.rows import look_up
from batchwell.dataset.views import unwrap
from batchwell.io.context import ReadContext
from batchwell.io.store import Range
from batchwell.loader.cached_columns import BlockColumn
from batchwell.loader.sample_cache import CachedSamples

_FEWEST_FIELDS, _MOST_ROW_BYTES = 4, 256
_ALIGNMENT = 64


class Bundle:
    """Columns of one type and shape, which are the same rows of equally long arrays."""

    def __init__(self, columns: Mapping[str, Column]) -> None:
        self._names = list(columns)
        self._bases = [unwrap(column)[0] for column in columns.values()]
        self._selection = unwrap(columns[self._names[0]])[1]
        self._held: tuple[list[Array], Rows] | None = None

    def _find_arrays(self) -> tuple[list[Array], Rows] | None:
        """Return the arrays and their addresses, once every column holds all its rows in one."""
        arrays = []
        for base in self._bases:
            array = base.held_array() if isinstance(base, MemoryColumn | BlockColumn | CachedSamples) else None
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
    """The bytes of several columns side by side, so that a shuffled row costs one miss of the processor's cache."""

    def __init__(self, columns: Mapping[str, Column]) -> None:
        self.columns = columns
        self._widths = [sample_bytes(column.field) or 0 for column in columns.values()]
        self.field = Field(np.dtype(np.uint8), (sum(self._widths),))

    def __len__(self) -> int:
        return len(next(iter(self.columns.values())))

    def read_rows(self, rows: Rows, context: ReadContext) -> Values:
        columns = list(self.columns.values())

        def read(start: int, stop: int) -> tuple[list[Array], ReadContext]:
            counts, part = ReadContext(context.pool), columns[start:stop]
            counts.companions = part
            return [np.ascontiguousarray(column.read(rows, counts), column.field.dtype) for column in part], counts

        out = context.empty((len(rows), sum(self._widths)), np.uint8)
        parts = context.spread(read, len(columns), out.nbytes)
        arrays = [values for part, _ in parts for values in part]

        def join(start: int, stop: int) -> None:
            copy_columns(out[start:stop], [values[start:stop] for values in arrays], stop - start, into_rows=True)

        context.spread(join, len(rows), out.nbytes)
        for _, counts in parts:
            context.add_counts(counts)
        return out

    def fields_of(self, cached: Column) -> dict[str, Column]:
        """Return each of the columns as a part of `cached`, which has the rows of this one."""
        fetching = next((name for name, column in self.columns.items() if column.is_remote()), None)
        return {name: _InterleavedField(self, cached, name, name == fetching) for name in self.columns}

    def byte_ranges(self, rows: Rows) -> Iterable[Range]:
        return ranges_of(self.columns.values(), rows)

    def paths(self) -> list[str]:
        return [path for column in self.columns.values() for path in column.paths()]

    def apart(self, rows: Array, context: ReadContext) -> dict[str, Values]:
        """Return the batch of each column, from rows that this one gave."""
        sizes = (ceil_div(len(rows) * width, _ALIGNMENT) * _ALIGNMENT for width in self._widths)
        *starts, total = itertools.accumulate(sizes, initial=0)
        memory = context.empty((total,), np.uint8)
        fields = (column.field for column in self.columns.values())
        out: list[Array] = [
            np.ndarray((len(rows), *field.shape), field.dtype, memory, start)  # type: ignore[arg-type]
            for field, start in zip(fields, starts, strict=True)
        ]
        copy_columns(rows, out, len(rows), into_rows=False)
        return dict(zip(self.columns, out, strict=True))

    def storage(self) -> Storage:
        return next(iter(self.columns.values())).storage()

    def fingerprint(self) -> str:
        return " ".join(column.fingerprint() for column in self.columns.values())

    def cache_key(self) -> str:
        return " ".join(column.cache_key() for column in self.columns.values())


class _InterleavedField(Wrapper):
    """One of the columns of an `Interleaved`. All of them share one read, whose bytes only one `fetches` ahead."""

    def __init__(self, joined: Interleaved, cached: Column, name: str, fetches: bool) -> None:
        super().__init__(joined.columns[name], joined.columns[name].field)
        self._joined, self._cached, self._name, self._fetches = joined, cached, name, fetches

    def read_rows(self, rows: Rows, context: ReadContext) -> Values:
        def apart() -> dict[str, Values]:
            return self._joined.apart(np.asarray(self._cached.read_rows(rows, context)), context)

        # Each result is given out once, since it is then the caller's to change.
        values = context.once(self._joined, rows, apart).pop(self._name, None)
        return self.base.read_rows(rows, context) if values is None else values

    def byte_ranges(self, rows: Rows) -> Iterable[Range]:
        return self._cached.byte_ranges(rows) if self._fetches else ()


def interleaves(columns: Collection[Column]) -> bool:
    """Tell whether columns that are cached together gain by lying side by side. Beside a large one they would not."""
    are_small = (0 < column.fixed_bytes <= _MOST_ROW_BYTES and not column.encoded for column in columns)
    return len(columns) >= _FEWEST_FIELDS and all(are_small)
