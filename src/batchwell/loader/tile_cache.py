"""Keeps the decoded tiles from which windows are cut, so that windows which overlap share them."""

from __future__ import annotations

import dataclasses
import itertools
import threading
from collections.abc import Mapping, Sequence

import numpy as np

from batchwell._native.arrays import Array, Rows
from batchwell.dataset.column import Column, Region, Storage, Wrapper, ranges_of
from batchwell.dataset.tiles import read_boxes
from batchwell.dataset.views import by_number
from batchwell.dataset.windows import with_window_columns
from batchwell.errors import DataError
from batchwell.io.context import ReadContext
from batchwell.io.fetching import fetch
from batchwell.loader.budget import LOAD_BYTES
from batchwell.order.window_blocks import TiledSource

# One read holds tiles for at most this share of the memory, and this share is freed at a time.
_HELD_SHARE, _FREED_SHARE = 8, 32


class TileCache(Wrapper):
    """This reads runs of `base` from its tiles, and drops those that were used longest ago once memory is full."""

    def __init__(self, base: Column, source: TiledSource, threads: int) -> None:
        super().__init__(base, base.field)
        self._tiling, self._memory, self._fits = source.tiling, source.memory, source.size <= source.memory
        count = len(self._tiling)
        self._tiles, self._loading = np.empty(count, object), np.zeros(count, bool)
        # An address of 0 means that the tile is not held.
        self._addresses, self._sizes, self._last_used = (np.zeros(count, np.int64) for _ in range(3))
        self._held_bytes, self._clock, self._threads = 0, itertools.count(1), threads
        self._tile_bytes = max(1, self._tiling.largest_bytes())
        self._is_fetched = base.is_remote()
        self._changed = threading.Condition()

    def __call__(self, starts: Rows, count: int, context: ReadContext, region: Region | None) -> Array:
        tiling = self._tiling
        parts, shape = tiling.parts(starts, count, region)
        out, tiles = tiling.blank(len(starts), shape, context), parts[:, 0]
        if self._fits and (addresses := self._addresses[tiles]).all():
            tiling.copy(parts, addresses, shape, out)
            return out
        groups: Sequence[Rows | slice] = [slice(None)]
        if not self._fits and len(tiles) > (most := max(1, self._memory // _HELD_SHARE // self._tile_bytes)):
            # The tiles that are held come first, before loading the others can drop them.
            turns = np.unique(tiles + len(tiling) * (self._addresses[tiles] == 0), return_inverse=True)[1]
            groups = [places for _, places in by_number(turns // most)]
        try:
            for group in groups:
                self._copy(parts[group], shape, out, context)
        except DataError:
            # The damage may lie in other steps of a tile. Reading just these tells.
            return read_boxes(self.base, starts, count, context, region)
        return out

    def _copy(self, parts: Rows, shape: Rows, out: Array, context: ReadContext) -> None:
        """Copy the parts whose tiles are held, and load the others, or wait for the workers that are loading them."""
        while len(parts):
            tiles = parts[:, 0]
            with self._changed:
                # These references keep a tile alive if another worker drops it meanwhile.
                held, addresses = self._tiles[tiles], self._addresses[tiles]
                self._last_used[tiles] = next(self._clock)
                missing = np.unique(tiles[(addresses == 0) & ~self._loading[tiles]])
                # Other workers take the rest, if they need them too.
                claimed = missing[: max(1, min(LOAD_BYTES, self._memory // 4) // self._tile_bytes)]
                self._loading[claimed] = True
                if not (len(claimed) or addresses.any()):
                    self._changed.wait(0.05)
                    continue
            try:
                loaded = self._load(claimed, context)
            finally:
                with self._changed:
                    self._loading[claimed] = False
                    self._changed.notify_all()
            if loaded:
                own = np.isin(tiles, claimed)
                addresses[own] = np.array([tile.ctypes.data for tile in loaded])[np.searchsorted(claimed, tiles[own])]
            ready = addresses != 0
            self._tiling.copy(parts[ready], addresses[ready], shape, out)
            parts = parts[~ready]
            del held, loaded

    def _load(self, tiles: Rows, context: ReadContext) -> list[Array]:
        """Read and keep some tiles, with one call for all those of a shape."""
        if not len(tiles):
            return []
        corners, shapes = self._tiling.boxes(tiles)
        loaded, own = [np.empty(0)] * len(tiles), ReadContext(threads=self._threads if len(tiles) == 1 else 1)
        # Tiles of several shapes are read one shape after another, and each read may take several rounds.
        is_whole = self._is_fetched and (self._tiling.cell >= self._tiling.sizes).all()
        rows = [
            np.arange(first, first + count)
            for first, count in zip(corners[:, 0], shapes[:, 0], strict=True)
            if is_whole
        ]
        fetched = fetch(ranges_of([self.base], np.concatenate(rows)) if rows else ())
        for _, places in by_number(np.unique(shapes, axis=0, return_inverse=True)[1].ravel()):
            count, *box = shapes[places[0]].tolist()
            region = Region(corners[places, 1:], tuple(box)) if box else None
            values = read_boxes(self.base, corners[places, 0], count, own, region)
            # Kernels trust a tile's size and type, and a plug-in's column may not give what it declares.
            expected = self._tiling.blank(0, shapes[places[0]], own)
            if (values.shape, values.dtype) != ((len(places), *expected.shape[1:]), expected.dtype):
                raise DataError(f"{self.base.locate(int(corners[places[0], 0]))}: it is not {self.field}.")
            for place, tile in zip(places.tolist(), np.ascontiguousarray(values), strict=True):
                # A view would keep the whole load alive.
                loaded[place] = tile if self._fits or len(places) == 1 else tile.copy()
        del fetched
        context.add_counts(own)
        with self._changed:
            self._sizes[tiles] = shapes.prod(axis=1) * self._tiling.item
            self._held_bytes += int(self._sizes[tiles].sum())
            if not self._fits and self._held_bytes > self._memory:
                self._drop(self._held_bytes - self._memory + self._memory // _FREED_SHARE)
            for number, tile in zip(tiles.tolist(), loaded, strict=True):
                self._tiles[number], self._addresses[number] = tile, tile.ctypes.data
        return loaded

    def _drop(self, size: int) -> None:
        held = np.flatnonzero(self._addresses)
        held = held[np.argsort(self._last_used[held], kind="stable")]
        dropped = held[: np.searchsorted(np.cumsum(self._sizes[held]), size) + 1]
        self._tiles[dropped], self._addresses[dropped] = None, 0
        self._held_bytes -= int(self._sizes[dropped].sum())

    def storage(self) -> Storage:
        return dataclasses.replace(self.base.storage(), in_memory=True)


def with_tile_caches(columns: Mapping[str, Column], sources: Sequence[TiledSource], threads: int) -> dict[str, Column]:
    """Put a cache between each of the sources and the windows that are cut from it."""
    routed: dict[int, Column] = {}
    for source in sources:
        assert source.users[0].source is not None
        cache = TileCache(source.users[0].source, source, threads)
        routed |= {id(user): user.reading_with(cache) for user in source.users}
    return {name: with_window_columns(one, lambda user: routed.get(id(user), user)) for name, one in columns.items()}
