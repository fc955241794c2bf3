"""Puts caches below a loader's columns, so that the rest of it reads them as it would any other."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
from collections.abc import Iterable, Mapping, Sequence

import numpy as np

from batchwell._native.arrays import Array, Rows, Values
from batchwell.dataset.blocks import Blocks
from batchwell.dataset.column import Column, Region, Storage, Wrapper
from batchwell.dataset.tiles import Tiles, read_boxes
from batchwell.dataset.views import by_number, put_samples
from batchwell.dataset.windows import window_columns, with_window_columns
from batchwell.errors import DataError
from batchwell.io.context import ReadContext
from batchwell.io.store import Range
from batchwell.loader.cache import Cache, OnDemand, RecentlyUsed
from batchwell.loader.following import Allowance
from batchwell.order.window_blocks import TiledSource

# One read of windows holds tiles for at most this share of their memory.
_LENT_SHARE = 8


class BlockGroup:
    """Columns that share their blocks. They are `kept` for all epochs while they fit, and else follow each plan."""

    def __init__(self, columns: Sequence[Column], blocks: Blocks, allowance: Allowance, kept: OnDemand | None) -> None:
        self.columns, self.blocks, self.allowance, self.kept = columns, blocks, allowance, kept

    def holding(self, rows: Rows, context: ReadContext) -> Cache | None:
        """Return the cache in which the rows are now kept, if they can be."""
        # After damage, which may lie in other rows of a block, reading just these rows tells.
        with contextlib.suppress(DataError):
            if (kept := self.kept) and kept.load(rows, self.allowance.most_bytes, context):
                return kept.cache
            if kept:
                self.allowance.overflowed(int(np.count_nonzero(kept.cache.sizes)), kept.cache.bytes)
                self.kept = None
        return None

    def sound_cells(self, rows: Rows) -> tuple[Cache | None, Rows]:
        """Return a cache that may have some rows of a batch that met damage, and the cell of each row or -1."""
        if kept := self.kept:
            return kept.cache, np.where(kept.cache.holds(rows), rows, -1)
        salvage = self.allowance.salvage
        return salvage.cache, salvage.cells_of(rows) if salvage.cache else np.full(len(rows), -1)

    def taken(self, rows: Rows, context: ReadContext) -> dict[int, Values]:
        """Return where the batches of these rows wait, by column, once they are taken from a plan's cache."""
        return context.once(self, rows, dict)


class BlockColumn(Wrapper):
    """One column of a group."""

    def __init__(self, group: BlockGroup, number: int) -> None:
        super().__init__(group.columns[number], group.columns[number].field)
        self._group, self._number = group, number

    def read_rows(self, rows: Rows, context: ReadContext) -> Values:
        if cache := self._group.holding(rows, context):
            return cache.copy(self._number, rows, cache.blank(self._number, len(rows), context))
        taken = self._group.taken(rows, context).pop(self._number, None)
        return self._read_around_damage(rows, context) if taken is None else taken

    def _read_around_damage(self, rows: Rows, context: ReadContext) -> Values:
        """Read from storage only the rows that no cache has, since each may cost a block."""
        cache, cells = self._group.sound_cells(rows)
        missing = np.flatnonzero(cells < 0)
        if cache is None or len(missing) == len(rows):
            return self.base.read_rows(rows, context)
        cells[missing] = cells.max()
        batch = cache.copy(self._number, cells, cache.blank(self._number, len(rows), context))
        if len(missing):
            put_samples(batch, missing, self.base.read_rows(rows[missing], context))
        return batch

    def byte_ranges(self, rows: Rows) -> Iterable[Range]:
        kept = self._group.kept
        return kept.byte_ranges(rows) if kept else ()

    def storage(self) -> Storage:
        return dataclasses.replace(self.base.storage(), in_memory=True)

    def held_array(self) -> Array | None:
        """Return all the rows if they are in one array, which must not be changed."""
        kept = self._group.kept
        return kept.cache.slots[self._number] if kept and kept.is_complete else None


class _CachedBoxes:
    """A `BoxReader` that cuts a source's boxes from its cached tiles, so that windows which overlap share them."""

    def __init__(self, source: TiledSource, threads: int) -> None:
        assert source.users[0].source is not None
        self._column, self._tiling = source.users[0].source, source.tiling
        memory = source.memory if source.memory < source.size else None
        tile_bytes = self._tiling.largest_bytes()
        self._tiles = RecentlyUsed(Tiles(self._column, self._tiling), max(1, tile_bytes), memory, threads)
        self._most_lent = memory and max(1, memory // _LENT_SHARE // max(1, tile_bytes))

    def byte_ranges(self, starts: Rows, count: int, region: Region | None) -> Iterable[Range]:
        """Return the bytes of those of some boxes' tiles that are neither held nor asked for yet."""
        return self._tiles.byte_ranges(self._tiling.parts(starts, count, region)[0][:, 0])

    def __call__(self, starts: Rows, count: int, context: ReadContext, region: Region | None) -> Array:
        parts, shape = self._tiling.parts(starts, count, region)
        out, groups = self._tiling.blank(len(starts), shape, context), [parts]
        if self._most_lent and len(parts) > self._most_lent:
            # The tiles that are held come first, before loading the others can free them.
            is_missing = ~self._tiles.cache.holds(parts[:, 0])
            turns = np.unique(parts[:, 0] + len(self._tiling) * is_missing, return_inverse=True)[1]
            groups = [parts[places] for _, places in by_number(turns // self._most_lent)]
        with contextlib.suppress(DataError):
            for group in groups:
                tiles, addresses = self._tiles.lend(group[:, 0], context)
                self._tiling.copy(group, addresses, shape, out)
                del tiles
            return out
        # The damage may lie in other steps of a tile, which reading just its boxes tells. Each of those costs a tile,
        # so the other boxes still come from the cache.
        lacks_tile = np.zeros(len(starts), bool)
        lacks_tile[self._tiling.runs_of(parts[~self._tiles.cache.holds(parts[:, 0])], out)] = True
        for places, read in ((lacks_tile, functools.partial(read_boxes, self._column)), (~lacks_tile, self)):
            if places.any():
                corners = region and Region(region.corners[places], region.shape)
                out[places] = read(starts[places], count, context, corners)
        return out


def with_cached_tiles(columns: Mapping[str, Column], sources: Sequence[TiledSource], threads: int) -> dict[str, Column]:
    """Return those of the columns whose windows are cut from the sources, with a cache in between."""
    cached: dict[int, Column] = {}
    for source in sources:
        reader = _CachedBoxes(source, threads)
        cached |= {id(user): user.reading_with(reader, reader.byte_ranges) for user in source.users}
    return {
        name: with_window_columns(column, lambda user: cached.get(id(user), user))
        for name, column in columns.items()
        if any(id(user) in cached for user in window_columns(column))
    }
