"""Reads plain arrays in a file: with their rows end to end, or in a grid of chunks."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import cast

import numpy as np

from batchwell._native.arrays import Array, DType, Rows, Values, as_bytes, made_native
from batchwell._native.buffers import split_rows
from batchwell.codecs.chunks import ChunkGrid
from batchwell.dataset.column import (
    MOST_SAMPLE_BYTES,
    Column,
    FileColumn,
    Layout,
    Origin,
    Read,
    ReadRuns,
    Region,
    Storage,
    too_large,
)
from batchwell.dataset.field import TEXT, Field
from batchwell.dataset.ragged import Ragged
from batchwell.dataset.views import Member, shared_concat, starts_of
from batchwell.errors import DataError
from batchwell.formats.layout.names import NodePath
from batchwell.io.context import ReadContext
from batchwell.io.store import File, FileSet, Range

# From this many rows on, a run in chunks costs less as a range than row by row.
_LONG_RUN = 32
# Up to this size, a lone row costs less to copy than the call that reads a batch takes to set up.
_SMALL_ROW_BYTES = 1 << 16


class ArrayColumn(FileColumn):
    """The array `name` of a file, by its rows along the stored axis `row_axis`."""

    def __init__(self, origin: Origin, where: str, name: str, field: Field, length: int, row_axis: int = 0) -> None:
        # The fingerprint is the same whichever subclass reads the array, so that a saved state fits any of them.
        super().__init__(origin, field, length, name, *([row_axis] if row_axis else []))
        self.where = f"{where}, {name}"

    def locate(self, row: int) -> str:
        return f"{self.where}, row {row}"


class ContiguousColumn(ArrayColumn):
    """A C-ordered array of `shape`, rows included, whose first byte is at `offset` of a file."""

    def __init__(self, file: File, name: str, offset: int, shape: tuple[int, ...], dtype: DType) -> None:
        super().__init__(file, file.path, name, Field(dtype.newbyteorder("="), shape[1:]), shape[0])
        self.array_files, self.array_offset = FileSet([file]), offset
        self._sample, self._stored = shape[1:], dtype
        self._row_size = math.prod(shape[1:]) * dtype.itemsize
        if offset + shape[0] * self._row_size > file.size:
            raise DataError(
                f"{file.path}: the array {name!r} ends at byte {offset + shape[0] * self._row_size:,}, but the file "
                f"has {file.size:,}. It is truncated; restore it from its source."
            )

    def _fetch(
        self, files: FileSet, owners: Rows, offsets: Rows, context: ReadContext, region: Region | None
    ) -> Values:
        """Read the rows that start at `offsets` of the files `owners`."""
        if region is not None:
            return region.fetch(files, owners, offsets, np.array([self._sample]), self._stored, context)
        out = context.empty((len(offsets), *self._sample), self._stored)
        files.read_ranges(offsets, np.full(len(offsets), self._row_size, np.int64), as_bytes(out), context, owners)
        return made_native(out)

    def read_rows(self, rows: Rows, context: ReadContext) -> Values:
        if len(rows) > 1 or self._row_size > _SMALL_ROW_BYTES:
            return self.read_region(rows, context, None)
        data = self.array_files[0].read(self.array_offset + rows.item() * self._row_size, self._row_size)
        context.bytes_read += len(data)
        return np.ndarray((1, *self._sample), self._stored, data).astype(self.field.dtype)

    def read_region(self, rows: Rows, context: ReadContext, region: Region | None) -> Values:
        owners = np.zeros(len(rows), np.int64)
        return self._fetch(self.array_files, owners, rows * self._row_size + self.array_offset, context, region)

    def read_runs(self, starts: Rows, counts: Rows, context: ReadContext, region: Region | None = None) -> Ragged:
        if region is not None:
            return super().read_runs(starts, counts, context, region)
        return self._fetch_runs(self.array_files, None, starts * self._row_size + self.array_offset, counts, context)

    def _fetch_runs(
        self, files: FileSet, owners: Rows | None, offsets: Rows, counts: Rows, context: ReadContext
    ) -> Ragged:
        out = context.empty((int(counts.sum()), *self._sample), self._stored)
        files.read_ranges(offsets, counts * self._row_size, as_bytes(out), context, owners)
        return Ragged.of_lengths(made_native(out), counts)

    def byte_ranges(self, rows: Rows) -> Iterable[Range]:
        return self.array_files.byte_ranges(rows * self._row_size + self.array_offset, self._row_size)

    def stored_layout(self) -> Layout:
        return Layout((), False)

    def merge_key(self) -> Hashable:
        return ContiguousColumn, self.array_files[0].store, self._stored, self._sample

    def _addresses(self, parts: Sequence[Column]) -> Callable[[Rows], tuple[FileSet, Rows, Rows]]:
        """Return what gives the files of `parts`, and the file and the byte at which each of their rows starts."""
        arrays = cast("Sequence[ContiguousColumn]", parts)
        starts = starts_of(parts)
        files = FileSet(array.array_files[0] for array in arrays)
        shifts = -starts[:-1]
        firsts = np.array([array.array_offset for array in arrays], np.int64)

        def addresses(rows: Rows) -> tuple[FileSet, Rows, Rows]:
            owners, file_rows = split_rows(starts, rows, shifts)
            return files, owners, file_rows * self._row_size + firsts[owners]

        return addresses

    def merge(self, parts: Sequence[Column]) -> Read:
        addresses = self._addresses(parts)
        return lambda rows, context, region: self._fetch(*addresses(rows), context, region)

    def merge_runs(self, parts: Sequence[Column]) -> ReadRuns:
        addresses = self._addresses(parts)
        return lambda starts, counts, context: self._fetch_runs(*addresses(starts), counts, context)

    def storage(self) -> Storage:
        return Storage("contiguous", neighbours="rows")


class PlanarColumn(ArrayColumn):
    """A C-ordered array by its rows along the second axis, such as 2 x E edges. A run takes a read in each plane."""

    def __init__(self, file: File, name: str, offset: int, shape: tuple[int, ...], dtype: DType) -> None:
        self._planes, length, *inner = shape
        self.items = ContiguousColumn(file, name, offset, (self._planes * length, *inner), dtype)
        super().__init__(file, file.path, name, Field(self.items.field.dtype, (self._planes, *inner)), length, 1)

    def _in_planes(self, rows: Rows, lengths: Rows | int) -> Rows:
        return np.ravel(rows + lengths * np.arange(self._planes)[:, None])

    def _fetch(self, items: Column, starts: Rows, counts: Rows, context: ReadContext) -> Ragged:
        planes = items.read_runs(starts, np.tile(counts, self._planes), context).values
        out = context.empty((len(planes) // self._planes, *self.field.shape), self.field.dtype)  # type: ignore[arg-type]
        for plane in range(self._planes):
            out[:, plane] = planes[plane * len(out) : (plane + 1) * len(out)]
        return Ragged.of_lengths(out, counts)

    def read_rows(self, rows: Rows, context: ReadContext) -> Values:
        return self.read_runs(rows, np.ones_like(rows), context).values

    def read_runs(self, starts: Rows, counts: Rows, context: ReadContext, region: Region | None = None) -> Ragged:
        if region is not None:
            return super().read_runs(starts, counts, context, region)
        return self._fetch(self.items, self._in_planes(starts, len(self)), counts, context)

    def byte_ranges(self, rows: Rows) -> Iterable[Range]:
        return self.items.byte_ranges(self._in_planes(rows, len(self)))

    def merge_key(self) -> Hashable:
        return PlanarColumn, self._planes, self.items.merge_key()

    def merge(self, parts: Sequence[Column]) -> Read:
        read_runs = self.merge_runs(parts)

        def read(rows: Rows, context: ReadContext, region: Region | None) -> Values:
            values = read_runs(rows, np.ones_like(rows), context).values
            return values if region is None else region.crop(values)

        return read

    def merge_runs(self, parts: Sequence[Column]) -> ReadRuns:
        items = shared_concat([part.items for part in cast("Sequence[PlanarColumn]", parts)])
        edges = starts_of(parts)
        lengths, shifts = np.diff(edges), items.starts[:-1] - edges[:-1]

        def read_runs(starts: Rows, counts: Rows, context: ReadContext) -> Ragged:
            owners, firsts = split_rows(edges, starts, shifts)
            return self._fetch(items, self._in_planes(firsts, lengths[owners]), counts, context)

        return read_runs

    def storage(self) -> Storage:
        return Storage("contiguous", neighbours="rows")


def _read_grid(
    grid: ChunkGrid, rows: Rows, context: ReadContext, region: Region | None, locate: Callable[[int], str]
) -> Values:
    if region is not None and grid.reads_boxes(len(region.shape)):
        return grid.read_boxes(rows, 1, region.corners, region.shape, context, locate)[:, 0]
    if grid.row_size > MOST_SAMPLE_BYTES:
        raise too_large(locate(0), grid.row_size)
    values = grid.read(rows, context, locate)
    return values if region is None else region.crop(values)


class _JoinedGrids:
    """Reads the rows of several chunked columns of one form, end to end, as those of one grid."""

    def __init__(self, parts: Sequence[Column]) -> None:
        self._parts, self._starts = parts, starts_of(parts)
        self._grid, firsts = ChunkGrid.joined([part.grid for part in cast("Sequence[ChunkedColumn]", parts)])
        self._shifts = firsts - self._starts[:-1]

    def _in_grid(self, rows: Rows) -> tuple[Rows, Callable[[int], str]]:
        """Return the rows as the grid numbers them, and what names the row at a place among them."""
        owners, grid_rows = split_rows(self._starts, rows, self._shifts)

        def locate(place: int) -> str:
            owner = int(owners[place])
            return self._parts[owner].locate(int(rows[place] - self._starts[owner]))

        return grid_rows, locate

    def read(self, rows: Rows, context: ReadContext, region: Region | None) -> Values:
        grid_rows, locate = self._in_grid(rows)
        return _read_grid(self._grid, grid_rows, context, region, locate)

    def read_runs(self, starts: Rows, counts: Rows, context: ReadContext) -> Ragged:
        grid_starts, locate = self._in_grid(starts)
        return Ragged.of_lengths(self._grid.read_runs(grid_starts, counts, context, locate), counts)


class ChunkedColumn(ArrayColumn):
    """An array in a grid of chunks."""

    def __init__(self, origin: Origin, where: str, name: str, grid: ChunkGrid, storage: Storage) -> None:
        field = Field(grid.dtype, grid.sample_shape)
        super().__init__(origin, where, name, field, grid.shape[grid.row_axis], grid.row_axis)
        self.grid = grid
        self._storage = dataclasses.replace(storage, amplification=grid.amplification)

    def read_rows(self, rows: Rows, context: ReadContext) -> Values:
        return self.read_region(rows, context, None)

    def read_region(self, rows: Rows, context: ReadContext, region: Region | None) -> Values:
        return _read_grid(self.grid, rows, context, region, lambda place: self.locate(int(rows[place])))

    def read_runs(self, starts: Rows, counts: Rows, context: ReadContext, region: Region | None = None) -> Ragged:
        def locate(run: int) -> str:
            return self.locate(int(starts[run]))

        grid, count = self.grid, int(counts[0])
        if region is None and grid.has_whole_rows and self.fixed_bytes and counts.mean() >= _LONG_RUN:
            return Ragged.of_lengths(grid.read_runs(starts, counts, context, locate), counts)
        if region is None or not grid.reads_boxes(len(region.shape)) or (counts != count).any():
            return super().read_runs(starts, counts, context, region)
        region.check(self.field.shape)
        boxes = grid.read_boxes(starts, count, region.corners, region.shape, context, locate)
        return Ragged.of_lengths(boxes.reshape(len(starts) * count, *boxes.shape[2:]), counts)

    def byte_ranges(self, rows: Rows) -> Iterable[Range]:
        return self.grid.ranges(rows)

    def stored_layout(self) -> Layout:
        chunks, axis = self.grid.chunks, self.grid.row_axis
        tile = chunks[:axis] + chunks[axis + 1 :] if self.grid.reads_boxes(0) else None
        return Layout(tile, self.grid.block_rows > 1)

    def blocks(self, rows: Rows) -> Rows | None:
        return rows // self.grid.block_rows if self.grid.block_rows > 1 else None

    def unwritten_rows(self, rows: Rows) -> Array | None:
        return self.grid.unwritten(rows)

    def merge_key(self) -> Hashable:
        return ChunkedColumn, self.grid.form()

    def merge(self, parts: Sequence[Column]) -> Read:
        return _JoinedGrids(parts).read

    def merge_runs(self, parts: Sequence[Column]) -> ReadRuns | None:
        return _JoinedGrids(parts).read_runs if self.grid.has_whole_rows and self.fixed_bytes else None

    def storage(self) -> Storage:
        return self._storage


def _text(value: object) -> object:
    if isinstance(value, list):
        return [_text(item) for item in value]
    return value.decode("utf-8", "surrogateescape") if isinstance(value, bytes) else value


class TextOrMember(Member):
    """One member of a structured array, or all of a plain one, with strings as text."""

    def __init__(self, base: Column, member: NodePath) -> None:
        super().__init__(base, member)
        if self.field.dtype.kind in "US":
            self.field = Field(TEXT, self.field.shape)

    def read_rows(self, rows: Rows, context: ReadContext) -> Values:
        return self._as_text(super().read_rows(rows, context), rows)

    def read_region(self, rows: Rows, context: ReadContext, region: Region) -> Values:
        if len(region.shape) > len(self.base.field.shape):
            return Column.read_region(self, rows, context, region)
        return self._as_text(super().read_region(rows, context, region), rows)

    def _as_text(self, stored: Values, rows: Rows) -> Values:
        values = np.asarray(stored)
        if values.dtype.kind == "U" and values.nbytes and as_bytes(values).view(np.uint32).max() > 0x10FFFF:
            raise DataError(f"{self.locate(int(rows[0]))} or near it: the text is not Unicode. Restore the file.")
        return list(map(_text, values.tolist())) if values.dtype.kind in "US" else values

    def row_bytes(self) -> int:
        return self.base.row_bytes()
