"""Keeps decoded rows in memory, below the views, so that each block of a source is decoded once."""

from __future__ import annotations

import copy
import dataclasses
import threading
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence

import numpy as np

from batchwell._native.arrays import Array, Rows, Values
from batchwell._native.buffers import BufferPool, gather, scatter
from batchwell.codecs.encoded import Encoded
from batchwell.dataset.blocks import Blocks
from batchwell.dataset.column import PLANNING_BYTES, Column, Region, Storage, Wrapper, ranges_of
from batchwell.dataset.field import decoded, fixed_shape, owned
from batchwell.dataset.rows import Selection, as_array
from batchwell.dataset.views import RowView, unwrap
from batchwell.errors import DataError
from batchwell.io.context import ReadContext
from batchwell.io.fetching import FetchAhead
from batchwell.io.store import Range
from batchwell.loader.budget import LOAD_BYTES, Budget, ahead_bytes
from batchwell.loader.remote_runs import blocks_in_runs
from batchwell.order.plan import merge_pieces


class Slots:
    """This holds rows of one column in numbered slots, and takes memory only as they fill. Images stay encoded."""

    def __init__(self, column: Column, capacity: int, pool: BufferPool | None = None) -> None:
        shape = None if column.encoded else fixed_shape(column.field)
        self.is_list = shape is None
        empty = ReadContext(pool).empty
        self.rows = np.empty(capacity, object) if shape is None else empty((capacity, *shape), column.field.dtype)

    def put(self, slots: Rows, values: Values) -> None:
        if not self.is_list:
            scatter(self.rows, slots, np.asarray(values))
            return
        # Copied, since a view would keep the whole of its batch alive.
        for slot, sample in zip(slots.tolist(), values, strict=True):
            self.rows[slot] = copy.deepcopy(sample) if isinstance(sample, Encoded) else owned(sample)

    def blank(self, count: int, context: ReadContext) -> Values:
        """Return a batch for `copy_out` to fill."""
        return [None] * count if self.is_list else context.empty((count, *self.rows.shape[1:]), self.rows.dtype)

    def copy_out(self, slots: Rows, out: Values, start: int = 0) -> Values:
        if isinstance(out, list):
            out[start : start + len(slots)] = map(owned, self.rows[slots])
        else:
            gather(self.rows, slots, out[start : start + len(slots)])
        return out


class _BlockLoader:
    """This decodes a block into the slots of all the columns that have it, when one of its rows is first wanted."""

    def __init__(self, blocks: Blocks, memory: int, threads: int) -> None:
        self.columns: list[tuple[Column, Slots]] = []
        self._blocks, self._memory, self._threads = blocks, memory, threads
        self._missing, self.complete = np.ones(len(blocks), bool), False
        self._unasked = self._missing.copy()
        self._lock = threading.Lock()

    def _rows_of(self, blocks: Rows) -> Rows:
        edges = self._blocks.edges
        return np.concatenate([self._blocks.rows_in(edges[block], edges[block + 1]) for block in blocks])

    def ranges(self, rows: Rows) -> Iterator[Range]:
        """Yield the bytes of those of the rows' blocks that no earlier batch has asked for."""
        wanted = np.unique(self._blocks.holding(rows)) if not self.complete else rows[:0]
        for block in wanted[self._unasked[wanted] & self._missing[wanted]].tolist():
            self._unasked[block] = False
            yield from ranges_of((column for column, _ in self.columns), self._rows_of(np.array([block])))

    def load(self, rows: Rows, context: ReadContext) -> None:
        if not self.complete and self._missing[self._blocks.holding(rows)].any():
            with self._lock:
                wanted = np.unique(self._blocks.holding(rows))
                self._load(wanted[self._missing[wanted]], context)
                self.complete = not self._missing.any()

    def _load(self, blocks: Rows, context: ReadContext) -> None:
        row_bytes = PLANNING_BYTES + sum(column.row_bytes() for column, _ in self.columns)
        # A load is held twice for a moment, so a block that is much of the memory is read in parts.
        most_rows = max(1, max(self._memory // 4, LOAD_BYTES) // row_bytes)
        edges, pool = self._blocks.edges, BufferPool(len(self.columns))
        ends = np.concatenate([[0], np.cumsum(edges[blocks + 1] - edges[blocks])])
        groups = np.searchsorted(ends, merge_pieces(ends, max(1, min(LOAD_BYTES, self._memory // 16) // row_bytes)))
        loads = np.split(blocks, groups[1:-1]) if len(blocks) else []
        remote = [column for column, _ in self.columns if column.is_remote()]
        size = ahead_bytes(self._memory)
        ahead = FetchAhead(lambda at: ranges_of(remote, self._rows_of(loads[at])), len(loads) * bool(remote), size)
        for at, group in enumerate(loads):
            rows = self._rows_of(group)
            with ahead.reading(range(at, at + 1)):
                for part in np.split(rows, range(most_rows, len(rows), most_rows)):
                    own = ReadContext(pool, self._threads)
                    for column, slots in self.columns:
                        slots.put(part, column.read(part, own))
                    context.add_counts(own)
            self._missing[group] = False


class CachedColumn(Wrapper):
    """This has the rows of `base`, and keeps each once it is read. It serves one loader in one process."""

    def __init__(self, base: Column, loader: _BlockLoader | None) -> None:
        super().__init__(base, base.field)
        self._slots, self._loader = Slots(base, len(base)), loader
        self._seen = np.zeros(0 if loader else len(base), bool)
        self._complete, self._arrived = False, 0
        if loader:
            loader.columns.append((base, self._slots))

    def _holds(self, rows: Rows, context: ReadContext) -> bool:
        if self._loader is None:
            return self._complete or bool(self._seen[rows].all())
        try:
            self._loader.load(rows, context)
        except DataError:
            # The damage may lie in other rows of a block. Reading just these tells.
            return False
        return True

    def read_rows(self, rows: Rows, context: ReadContext) -> Values:
        if self._holds(rows, context):
            return self._slots.copy_out(rows, self._slots.blank(len(rows), context))
        values = self.base.read_rows(rows, context)
        if self._loader is None:
            self._slots.put(rows, values)
            self._seen[rows] = True
            # The count only says when it is worth looking, so a race or a repeated row does no harm.
            self._arrived += len(rows)
            if self._arrived >= len(self._seen):
                self._complete, self._arrived = bool(self._seen.all()), len(self._seen) - len(self._seen) // 16
        return values

    def byte_ranges(self, rows: Rows) -> Iterable[Range]:
        return self._loader.ranges(rows) if self._loader else ranges_of([self.base], rows[~self._seen[rows]])

    def _held_array(self) -> Array | None:
        is_whole = self._loader.complete if self._loader else self._complete
        return self._slots.rows if is_whole and not self._slots.is_list else None

    def read_region(self, rows: Rows, context: ReadContext, region: Region) -> Values:
        if not self._holds(rows, context):
            return self.base.read_region(rows, context, region)
        return region.crop(decoded([self._slots.rows[row] for row in rows.tolist()], self.field, context))

    def storage(self) -> Storage:
        return dataclasses.replace(self.base.storage(), in_memory=True)


def _each_row_once(selections: Sequence[Selection]) -> tuple[Selection, list[Selection]]:
    """Return the distinct rows of some selections, and each selection as places among those."""
    first = selections[0]
    if all(isinstance(one, range) for one in selections) and len(set(selections)) == 1:
        return first, [range(len(first))] * len(selections)
    rows = np.unique(np.concatenate([as_array(one) for one in selections]))
    return rows, [np.searchsorted(rows, as_array(one)) for one in selections]


def with_cache(
    columns: Mapping[str, Column], budget: Budget, threads: int, small_rows: Collection[str]
) -> dict[str, Column]:
    """Put the cache below the columns that the budget keeps: those in blocks, and those named in `small_rows`."""
    routed, views = dict(columns), dict[int, list[str]]()
    for name, blocks in budget.cached.items():
        if blocks is not None:
            views.setdefault(id(unwrap(columns[name])[0]), []).append(name)
    routed |= {name: CachedColumn(columns[name], None) for name in small_rows}
    loaders: dict[str, _BlockLoader] = {}
    distinct: dict[tuple[int | range, ...], tuple[Selection, list[Selection]]] = {}
    for names in views.values():
        bases, selections = zip(*(unwrap(columns[name]) for name in names), strict=True)
        # Columns that shared one array of rows go on sharing one.
        key = tuple(one if isinstance(one, range) else id(one) for one in selections)
        rows, places = distinct[key] = distinct.get(key) or _each_row_once(selections)
        used = columns[names[0]] if rows is selections[0] else RowView(bases[0], rows, bases[0].field)
        blocks = budget.cached[names[0]] if used is columns[names[0]] else blocks_in_runs(used)
        # Columns with the same blocks load together, since they may be cut from the same records.
        loader = loaders.setdefault(blocks.digest(), _BlockLoader(blocks, budget.memory, threads)) if blocks else None
        cached = CachedColumn(used, loader)
        for name, own in zip(names, places, strict=True):
            routed[name] = cached if isinstance(own, range) else RowView(cached, own, columns[name].field)
    return routed
