"""Holds decoded data in memory. Whatever a loader keeps, for one batch more or for all epochs, is in a `Cache`."""

from __future__ import annotations

import itertools
import os
import threading
from collections.abc import Iterator, Sequence
from operator import attrgetter

import numpy as np

from batchwell._native.arrays import Array, Rows, Values, offsets_of
from batchwell._native.buffers import BufferPool, gather, scatter
from batchwell.codecs.encoded import Encoded
from batchwell.dataset.blocks import Blocks, merge_pieces
from batchwell.dataset.column import PLANNING_BYTES, Column, ranges_of
from batchwell.dataset.field import all_owned, fixed_shape, is_text, owned, size_of
from batchwell.errors import DataError
from batchwell.io.context import ReadContext
from batchwell.io.fetching import FetchAhead
from batchwell.io.store import Range
from batchwell.loader.budget import LOAD_BYTES, ahead_bytes, held_bytes
from batchwell.loader.cache_memory import CacheMemory

# Making room frees this share of the memory besides, so that it is seldom needed.
_FREED_SHARE = 32
# A buffer is held as it is if it is at most this much larger than its samples.
_MOST_SLACK = 1.1


def _detached(samples: Values, stay_together: bool) -> Values:
    """Copy samples, since a view keeps the whole of its batch alive. That is no waste if they fill it and stay."""
    kinds = set(map(type, samples))
    if encoded := {kind for kind in kinds if issubclass(kind, Encoded)}:
        return [sample.detached() if type(sample) in encoded else owned(sample) for sample in samples]
    if stay_together and kinds == {np.ndarray}:
        bases = {id(base): base for base in map(attrgetter("base"), samples)}.values()
        own_memory = all(type(base) is np.ndarray and base.flags.owndata for base in bases)
        if own_memory and size_of(list(bases)) <= _MOST_SLACK * size_of(samples):
            return samples
    return all_owned(samples)


class Cache:
    """Decoded cells of some columns that are read together. A cell is one of their rows. Images stay encoded.

    Each cell that is held has a slot. With a `capacity` below the number of cells, slots are lent and taken back, and
    one thread at a time may use the cache. Otherwise each cell has its own, and any thread may read a cell that is
    held. Memory is taken only as slots fill. `bytes` is the real size of those whose shapes vary.
    """

    def __init__(self, columns: Sequence[Column], length: int, capacity: int, pool: BufferPool | None = None) -> None:
        self.columns, self.bytes = columns, 0
        self._lends = capacity < length
        # With lent slots this has each cell's, and they count from 1.
        slot_type = np.min_scalar_type(capacity + 1)
        self._held = np.zeros(length, slot_type if self._lends else bool)
        self._free = np.arange(capacity if self._lends else 0, 0, -1, dtype=slot_type)
        self._free_count, slots = len(self._free), capacity + 1 if self._lends else length
        self.slots = [
            np.empty(slots, object) if shape is None else ReadContext(pool).empty((slots, *shape), column.field.dtype)
            for column, shape in zip(columns, map(array_shape, columns), strict=True)
        ]
        # A string cannot be changed, so it is never copied.
        self._are_strings = [is_text(column.field) and not column.field.shape for column in columns]
        self.varies = any(values.dtype == object for values in self.slots)
        self.sizes = np.zeros(slots if self.varies else 0, np.int64)

    def share(self, memory: CacheMemory, label: str) -> None:
        """Move an empty cache, whose cells all have slots of one shape, to memory that other processes may fill too."""
        self._held = memory.zeros(f"{label} marks", self._held.shape, bool)
        self.slots = [
            memory.zeros(f"{label} {number}", values.shape, values.dtype) for number, values in enumerate(self.slots)
        ]

    def holds(self, cells: Rows) -> Array:
        """Mark those of the cells that are held."""
        return self._held[cells].astype(bool, copy=False)

    def _slots_of(self, cells: Rows) -> Rows:
        return self._held[cells].astype(np.int64) if self._lends else cells

    def put(self, cells: Rows, batches: Sequence[Values], is_own: bool = False) -> None:
        """Hold some cells, given each column's batch of them. Samples are copied, unless each `is_own` already."""
        slots = cells
        if self._lends:
            self._free_count -= len(cells)
            slots = self._free[self._free_count : self._free_count + len(cells)].astype(np.int64)
        for values, batch, are_strings in zip(self.slots, batches, self._are_strings, strict=True):
            if values.dtype != object:
                scatter(values, slots, np.asarray(batch))
                continue
            detached = batch if is_own or are_strings else _detached(batch, not self._lends)
            samples = np.fromiter(detached, object, len(slots))
            values[slots], sizes = samples, held_bytes(samples)
            self.sizes[slots] += sizes
            self.bytes += int(sizes.sum())
        self._held[cells] = slots if self._lends else True

    def free(self, cells: Rows) -> None:
        """Give up some distinct cells that are held."""
        slots = self._slots_of(cells)
        self._held[cells] = 0
        if self._lends:
            self._free[self._free_count : self._free_count + len(slots)] = slots
            self._free_count += len(slots)
        if self.varies:
            self.bytes -= int(self.sizes[slots].sum())
            self.sizes[slots] = 0
            for values in self.slots:
                if values.dtype == object:
                    values[slots] = None

    def blank(self, column: int, count: int, context: ReadContext) -> Values:
        """Return a batch of one column for `copy` to fill."""
        values = self.slots[column]
        return [None] * count if values.dtype == object else context.empty((count, *values.shape[1:]), values.dtype)

    def copy(self, column: int, cells: Rows, out: Values, start: int = 0, is_last_use: bool = False) -> Values:
        """Put a column's cells, which must be held, into a batch from its place `start` on."""
        values, slots = self.slots[column], self._slots_of(cells)
        if isinstance(out, list):
            samples = values[slots].tolist()
            needs_copy = not (is_last_use or self._are_strings[column])
            out[start : start + len(slots)] = all_owned(samples) if needs_copy else samples
        else:
            gather(values, slots, out[start : start + len(slots)])
        return out


def array_shape(column: Column) -> tuple[int, ...] | None:
    """Return the shape of a sample if the cache holds the column as one array, and otherwise None."""
    return None if column.encoded else fixed_shape(column.field)


class Salvage(threading.local):
    """The sound rows of the batch that this thread is making, if that met damage.

    Its bad rows are found by reading its parts again, which would otherwise decode a block for each row each time.
    """

    cache: Cache | None = None

    def keep(self, columns: Sequence[Column], rows: Rows, batches: Sequence[Values]) -> None:
        """Hold the samples with which each column's batch starts, which are those of `rows`."""
        self._cells = {row: cell for cell, row in enumerate(rows.tolist())}
        self.cache = Cache(columns, len(rows), len(rows))
        self.cache.put(np.arange(len(rows)), [batch[: len(rows)] for batch in batches])

    def cells_of(self, rows: Rows) -> Rows:
        """Return the cell of each row, or -1 if it is not held."""
        return np.array([self._cells.get(row, -1) for row in rows.tolist()], np.int64)


class OnDemand:
    """Fills a cache with the block of each cell when that is first wanted, from any number of threads.

    Each block is decoded by one thread, which the others wait for. So do other processes, once it is shared.
    """

    def __init__(self, columns: Sequence[Column], blocks: Blocks, memory: int, threads: int) -> None:
        self.cache = Cache(columns, len(blocks.rows), len(blocks.rows))
        self.is_complete = False
        self._blocks, self._memory, self._threads = blocks, memory, threads
        self._remote = [column for column in columns if column.is_remote()]
        self._row_bytes = PLANNING_BYTES + sum(column.row_bytes() for column in columns)
        self._is_missing = np.ones(len(blocks), bool)
        self._is_claimed, self._is_requested, self._is_damaged = np.zeros((3, len(blocks)), bool)
        self._changed = threading.Condition()
        self._shared = CacheMemory()

    def share(self, memory: CacheMemory, label: str) -> None:
        """Fill one copy together with the other processes that have this memory, unless the cells' shapes vary."""
        if not self.cache.varies:
            self.cache.share(memory, label)
            self._shared = memory

    def byte_ranges(self, cells: Rows) -> Iterator[Range]:
        """Yield the bytes of those of the cells' blocks that no earlier batch has asked for."""
        wanted = cells[:0] if self.is_complete else np.unique(self._blocks.holding(cells[~self.cache.holds(cells)]))
        for block in wanted[self._is_missing[wanted] & ~self._is_requested[wanted]].tolist():
            self._is_requested[block] = True
            yield from ranges_of(self._remote, self._blocks.rows_of(np.array([block])))

    def load(self, cells: Rows, most_bytes: int, context: ReadContext) -> bool:
        """Hold some cells. Give up, and return False, once those whose shapes vary take more than `most_bytes`."""
        while not (self.is_complete or self.cache.holds(cells).all()):
            if self.cache.bytes > most_bytes:
                return False
            if self._is_damaged[self._blocks.holding(cells)].any():
                raise DataError("A block of these rows could not be decoded.")
            self._load_some(cells, None, most_bytes, context)
        return self.cache.bytes <= most_bytes

    def _load_some(self, cells: Rows, most_blocks: int | None, most_bytes: int, context: ReadContext) -> None:
        """Load missing blocks of the cells that no other thread has claimed, or else wait for one of those."""
        with self._changed:
            missing = np.unique(self._blocks.holding(cells))
            missing = missing[self._is_missing[missing]]
            claimed = missing[~self._is_claimed[missing]][:most_blocks]
            self._is_claimed[claimed] = True
            if not len(claimed):
                self._changed.wait(0.05 if len(missing) else 0)
                return
        try:
            loads = self._loads(claimed)
            if self._shared.is_shared:
                # Ranks that want the same blocks begin with different ones.
                loads = [loads[place] for place in np.random.default_rng(os.getpid()).permutation(len(loads))]
            count = len(loads) if self._remote else 0
            size = ahead_bytes(self._memory)
            ahead = FetchAhead(lambda at: ranges_of(self._remote, self._blocks.rows_of(loads[at])), count, size)
            pool = BufferPool(len(self.cache.columns))
            for at, blocks in enumerate(loads):
                with ahead.reading(range(at, at + 1)), self._shared.claiming(int(blocks[0]), int(np.ptp(blocks)) + 1):
                    self._decode(blocks, pool, context)
                if self.cache.bytes > most_bytes:
                    break
        except DataError:
            # A block that fails by itself is not decoded again for each of its rows and columns.
            self._is_damaged[claimed] = len(claimed) == 1
            raise
        finally:
            with self._changed:
                self._is_claimed[claimed] = False
                self._changed.notify_all()

    def _loads(self, blocks: Rows) -> list[Rows]:
        """Group blocks, so that small ones are read together."""
        ends = offsets_of(self._blocks.edges[blocks + 1] - self._blocks.edges[blocks])
        most_rows = max(1, min(LOAD_BYTES, self._memory // 16) // self._row_bytes)
        return np.split(blocks, np.searchsorted(ends, merge_pieces(ends, most_rows))[1:-1])

    def _decode(self, blocks: Rows, pool: BufferPool, context: ReadContext) -> None:
        # A load is held twice for a moment, so a block that is much of the memory is read in parts.
        cells = self._blocks.rows_of(blocks)
        most_rows = max(1, max(self._memory // 4, LOAD_BYTES) // self._row_bytes)
        cells = cells[~self.cache.holds(cells)]
        if len(cells):
            for part in np.split(cells, range(most_rows, len(cells), most_rows)):
                load_context = ReadContext(pool, self._threads)
                batches = [column.read(part, load_context) for column in self.cache.columns]
                context.add_counts(load_context)
                with self._changed:
                    self.cache.put(part, batches)
                del batches, load_context
        with self._changed:
            self._is_missing[blocks] = False
            self.is_complete = not self._is_missing.any()


class RecentlyUsed(OnDemand):
    """Fills a cache with the tiles of one column, and frees those that were used longest ago once `memory` is full.

    No plan lists tiles, since an epoch may have billions of windows. A shuffle of windows keeps to a pool of tiles
    that fits, so those that it has not used for longest are those that it has done with.
    """

    def __init__(self, tiles: Column, tile_bytes: int, memory: int | None, threads: int) -> None:
        super().__init__([tiles], Blocks.even(len(tiles), 1), memory or 1 << 62, threads)
        self._most_tiles = max(1, min(LOAD_BYTES, self._memory // 4) // tile_bytes)
        self._frees = memory is not None
        # An address of 0 means that the tile is not held.
        self._addresses, self._last_used = np.zeros((2, len(tiles)), np.int64)
        self._clock = itertools.count(1)

    def lend(self, tiles: Rows, context: ReadContext) -> tuple[object, Rows]:
        """Return something that keeps the tiles alive, even if they are freed meanwhile, and their addresses."""
        if not self._frees and (addresses := self._addresses[tiles]).all():
            return None, addresses
        arrays = np.empty(len(tiles), object)
        addresses = np.zeros_like(tiles)
        waiting = np.arange(len(tiles))
        while True:
            with self._changed:
                wanted = tiles[waiting]
                arrays[waiting], addresses[waiting] = self.cache.slots[0][wanted], self._addresses[wanted]
                self._last_used[wanted] = next(self._clock)
            if not len(waiting := waiting[addresses[waiting] == 0]):
                return arrays, addresses
            # Other workers take the rest, if they need them too.
            self._load_some(tiles[waiting], self._most_tiles, 1 << 62, context)

    def _loads(self, blocks: Rows) -> list[Rows]:
        return [blocks]

    def _decode(self, blocks: Rows, pool: BufferPool, context: ReadContext) -> None:
        load_context = ReadContext(threads=self._threads if len(blocks) == 1 else 1)
        arrays = self.cache.columns[0].read(blocks, load_context)
        context.add_counts(load_context)
        if self._frees and len(blocks) > 1:
            arrays = [array.copy() for array in arrays]
        with self._changed:
            if self._frees:
                self._make_room(int(held_bytes(arrays).sum()))
            self.cache.put(blocks, [arrays], is_own=True)
            self._addresses[blocks], self._is_missing[blocks] = [array.ctypes.data for array in arrays], False
            self._last_used[blocks] = next(self._clock)

    def _make_room(self, size: int) -> None:
        if (excess := self.cache.bytes + size - self._memory) > 0:
            held = np.flatnonzero(self._addresses)
            held = held[np.argsort(self._last_used[held], kind="stable")]
            sizes = np.cumsum(self.cache.sizes[held])
            freed = held[: np.searchsorted(sizes, excess + self._memory // _FREED_SHARE) + 1]
            self.cache.free(freed)
            self._addresses[freed], self._is_missing[freed], self._is_requested[freed] = 0, True, False
