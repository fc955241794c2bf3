"""Divides a column into tiles, which are boxes across its rows and the leading axes of its samples."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable
from typing import TypeAlias, cast

import numpy as np

from batchwell._native.arrays import Array, Rows, as_bytes, ceil_div, offsets_of, part_at
from batchwell._native.buffers import STREAMED_BYTES
from batchwell.codecs.encoded import Encoded
from batchwell.dataset.blocks import blocks_of, scan
from batchwell.dataset.column import Column, Region, Wrapper
from batchwell.dataset.field import Field, fixed_shape
from batchwell.dataset.memory import MemoryColumn
from batchwell.dataset.rows import rows_of_runs
from batchwell.dataset.views import by_number, put_samples, unwrap
from batchwell.errors import DataError
from batchwell.io.context import ReadContext
from batchwell.io.fetching import fetch
from batchwell.io.store import Range

# The system reads no less than this from a disk.
_LEAST_TILE_BYTES = 4096

# It reads `count` rows from each of some starts, or a region of those with a corner for each start, as one array.
BoxReader: TypeAlias = Callable[[Rows, int, ReadContext, Region | None], Array]
# It gives the stored bytes that such a read would still need.
BoxRanges: TypeAlias = Callable[[Rows, int, Region | None], Iterable[Range]]


def read_boxes(column: Column, starts: Rows, count: int, context: ReadContext, region: Region | None) -> Array:
    """Do the work of a `BoxReader` through the column itself."""
    return column.read_runs(starts, np.full(len(starts), count), context, region).stacked()


def sizes_of(column: Column, axis: int) -> Rows:
    """Return each sample's size on an axis. Where no metadata tells it, every sample is read."""
    known = column.sizes_on_axis(axis)
    return measured_sizes(column, axis) if known is None else known


def measured_sizes(column: Column, axis: int) -> Rows:
    """Read every sample, and return its size on an axis. That of plain text is its number of characters."""

    def size(sample: object) -> int:
        if isinstance(sample, Encoded):
            sizes = sample.size()
            return int((sizes if axis < len(sizes) else sample.decoder.decode([sample], ReadContext())[0].shape)[axis])
        for _ in range(axis if isinstance(sample, list) else 0):
            sample = cast("list[object]", sample)[0]
        return len(sample) if isinstance(sample, list | str) else cast(Array, sample).shape[axis]

    def measure(rows: Rows) -> list[int]:
        return list(map(size, column.read(rows, ReadContext())))

    sizes = np.empty(len(column), np.int64)
    for rows, measured in scan([column], measure, "Measuring rows"):
        sizes[rows] = measured
    return sizes


def _table_of_sizes(column: Column, depth: int) -> Rows:
    """Return the sizes of the leading axes: in one row if they are fixed, and else in one for each sample."""
    if None in column.field.shape[:depth]:
        return np.column_stack([sizes_of(column, axis) for axis in range(depth)])
    return np.array([column.field.shape[:depth]], np.int64)


def item_bytes(column: Column, depth: int) -> int:
    """Return the size of what lies at one place on the leading axes. The other axes must be fixed."""
    return math.prod(size or 0 for size in column.field.shape[depth:]) * column.field.dtype.itemsize


class Tiling:
    """Cuts the rows at `row_edges`, and the leading axes, whose `sizes` may vary by row, into `cell`s.

    Tiles are numbered in C order. Each is held as a C-contiguous array, and is smaller where a sample ends.
    """

    def __init__(self, column: Column, row_edges: Rows, sizes: Rows, cell: Rows) -> None:
        self.row_edges = row_edges
        self.sizes = sizes
        self.cell = np.maximum(cell, 1)
        self.item = item_bytes(column, len(cell))
        self._dtype = column.field.dtype
        self._rest = cast("tuple[int, ...]", column.field.shape[len(cell) :])
        counts = np.broadcast_to(ceil_div(sizes, self.cell).prod(axis=1), len(row_edges) - 1)
        self.first_tiles = offsets_of(counts)

    @classmethod
    def as_stored(cls, column: Column, depth: int, least_bytes: int = 0) -> Tiling:
        """Return the tiling whose tiles are whole chunks, and no smaller than a disk's read or `least_bytes`."""
        sizes = _table_of_sizes(column, depth)
        grain = column.stored_layout().tile
        largest = np.maximum(sizes.max(axis=0), 1)
        least = max(least_bytes, _LEAST_TILE_BYTES)
        cell = largest.copy() if grain is None else np.minimum([*grain, *[1] * depth][:depth], largest).astype(np.int64)
        blocks = blocks_of(column) if len(sizes) == 1 else None
        size = max(1, item_bytes(column, depth)) * (blocks.largest if blocks else 1)
        for axis in reversed(range(depth)):
            cell[axis] = min(largest[axis], cell[axis] * ceil_div(least, size * int(cell.prod())))
        if blocks:
            step = max(1, least_bytes // (size * int(cell.prod())))
            return cls(column, np.append(blocks.run_edges[:-1:step], len(column)), sizes, cell)
        rows = ceil_div(least, size * int(cell.prod())) if len(sizes) == 1 else 1
        return cls(column, np.append(np.arange(0, len(column), rows), len(column)), sizes, cell)

    def __len__(self) -> int:
        return int(self.first_tiles[-1])

    def block_bytes(self) -> Rows:
        """Return the size of all the tiles of each block of rows."""
        sizes: Rows = np.diff(self.row_edges) * self.sizes.prod(axis=1) * self.item
        return sizes

    def largest_bytes(self) -> int:
        """Return a size that no tile exceeds."""
        return int(np.diff(self.row_edges).max()) * int(self.cell.prod()) * self.item

    def boxes(self, tiles: Rows) -> tuple[Rows, Rows]:
        """Return the corner and the shape of each tile, rows first."""
        blocks = part_at(self.first_tiles, tiles)
        sizes = self.sizes[np.minimum(blocks, len(self.sizes) - 1)]
        rest = tiles - self.first_tiles[blocks]
        corners = np.empty_like(sizes)
        for axis in reversed(range(len(self.cell))):
            rest, corners[:, axis] = np.divmod(rest, ceil_div(sizes[:, axis], self.cell[axis]))
        corners *= self.cell
        rows = self.row_edges[blocks]
        shapes = [self.row_edges[blocks + 1] - rows, np.minimum(self.cell, sizes - corners)]
        return np.column_stack([rows, corners]), np.column_stack(shapes)

    def parts(self, starts: Rows, count: int, region: Region | None) -> tuple[Rows, Rows]:
        """Return what some runs have of each tile, as `tile_kernels` describes it, and the shape of a run."""
        from batchwell._native import tile_kernels

        boxes = np.column_stack([starts, region.corners]) if region else np.ascontiguousarray(starts).reshape(-1, 1)
        shape = np.array([count, *(region.shape if region else ())])
        part_count = 2 * len(starts)
        room = 0
        if boxes.shape[1] != len(shape) or len(shape) != len(self.cell) + 1:
            raise IndexError(f"The region must have {len(self.cell)} axes.")
        while part_count > room:
            parts = np.empty((room := part_count, tile_kernels.LENGTHS + 2 * len(shape)), np.int64)
            geometry = self.row_edges, self.sizes, self.cell, self.first_tiles, self.item
            part_count = tile_kernels.list_parts(boxes, shape, *geometry, parts)
        if part_count < 0:
            raise IndexError(f"A box of shape {tuple(shape.tolist())} lies outside its rows.")
        return parts[:part_count], shape

    def blank(self, runs: int, shape: Rows, context: ReadContext) -> Array:
        """Return a result for `copy` to fill."""
        return context.empty((runs, *shape.tolist(), *self._rest), self._dtype)

    def runs_of(self, parts: Rows, out: Array) -> Rows:
        """Return the run in `out` that each part belongs to."""
        from batchwell._native.tile_kernels import TARGET

        runs: Rows = parts[:, TARGET] // out[0].nbytes
        return runs

    def copy(self, parts: Rows, addresses: Rows, shape: Rows, out: Array) -> None:
        """Copy parts into `out`. The caller must hold the tiles at `addresses`, of which there is one a part."""
        from batchwell._native.tile_kernels import copy_parts

        copy_parts(parts, addresses, shape, self.item, as_bytes(out), out.nbytes >= STREAMED_BYTES)


class Tiles(Wrapper):
    """The tiles of a column, one to a row."""

    def __init__(self, base: Column, tiling: Tiling) -> None:
        super().__init__(base, Field(base.field.dtype, (None,) * (len(base.field.shape) + 1)))
        self._tiling, self.encoded, self.decoder = tiling, False, None
        self._fetches_rows = base.is_remote() and bool((tiling.cell >= tiling.sizes).all())

    def __len__(self) -> int:
        return len(self._tiling)

    def byte_ranges(self, rows: Rows) -> Iterable[Range]:
        # A tile that is part of a sample would bring all of that.
        if not self._fetches_rows:
            return ()
        corners, shapes = self._tiling.boxes(rows)
        return self.base.byte_ranges(rows_of_runs(corners[:, 0], shapes[:, 0]))

    def read_rows(self, rows: Rows, context: ReadContext) -> list[Array]:
        corners, shapes = self._tiling.boxes(rows)
        # Tiles of several shapes are read one shape after another, and each read may take several rounds.
        fetched = fetch(self.byte_ranges(rows))
        tiles = [np.empty(0)] * len(rows)
        for _, places in by_number(np.unique(shapes, axis=0, return_inverse=True)[1].ravel()):
            count, *box = shapes[places[0]].tolist()
            region = Region(corners[places, 1:], tuple(box)) if box else None
            runs = self.base.read_runs(corners[places, 0], np.full(len(places), count), context, region)
            # Kernels trust a tile's size and type, and a plug-in's column may not give what it declares.
            expected = self._tiling.blank(0, shapes[places[0]], context)
            if (runs.values.shape, runs.values.dtype) != ((len(places) * count, *expected.shape[2:]), expected.dtype):
                raise DataError(f"{self.base.locate(int(corners[places[0], 0]))}: it is not {self.base.field}.")
            put_samples(tiles, places, np.ascontiguousarray(runs.stacked()))
        del fetched
        return tiles


class _HeldTiles:
    """Reads boxes straight from the arrays in which a column lies, each of which is a tile."""

    def __init__(self, arrays: list[Array], tiling: Tiling) -> None:
        self._arrays, self._tiling = arrays, tiling
        self._addresses = np.array([array.ctypes.data for array in arrays if array.size], np.int64)

    def __call__(self, starts: Rows, count: int, context: ReadContext, region: Region | None) -> Array:
        parts, shape = self._tiling.parts(starts, count, region)
        out = self._tiling.blank(len(starts), shape, context)
        self._tiling.copy(parts, self._addresses[parts[:, 0]], shape, out)
        return out


def held_tiles(column: Column, depth: int) -> BoxReader | None:
    """Return a reader of the column's boxes that takes no Python for each, if the column lies plainly in memory."""
    base, rows = unwrap(column)
    if not (isinstance(base, MemoryColumn) and isinstance(rows, range) and rows.step == 1 and len(rows)):
        return None
    values = base.values[rows.start : rows.stop]
    arrays = [values] if isinstance(values, np.ndarray) else values
    dtype = base.field.dtype
    if not all(type(array) is np.ndarray and array.flags.c_contiguous and array.dtype == dtype for array in arrays):
        return None
    if isinstance(values, np.ndarray) != (fixed_shape(base.field) is not None) or not item_bytes(column, depth):
        return None
    sizes = _table_of_sizes(column, depth)
    edges = np.array([0, len(rows)]) if isinstance(values, np.ndarray) else np.arange(len(rows) + 1)
    return _HeldTiles(arrays, Tiling(column, edges, sizes, sizes.max(axis=0)))
