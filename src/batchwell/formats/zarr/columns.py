"""Makes the column of one Zarr array, from the shared chunk reader and the files that a batch turns out to need."""

from __future__ import annotations

import copy
import dataclasses
from collections.abc import Callable, Sequence

import numpy as np

from batchwell._native.arrays import Array, Bytes, Rows, Values
from batchwell.codecs import chunk_tables as t
from batchwell.codecs.chunks import ChunkGrid, ChunkReader, corner_of
from batchwell.codecs.filters import DamagedChunk, room_for
from batchwell.dataset.column import MOST_SAMPLE_BYTES, Column, Layout, Region, Storage
from batchwell.dataset.field import TEXT, Field
from batchwell.dataset.views import by_number
from batchwell.errors import DataError
from batchwell.formats.columns.arrays import ChunkedColumn
from batchwell.formats.layout.absent import ROWS_AT_ONCE, Gaps
from batchwell.formats.zarr.chunk_files import ChunkFiles, ChunkLocations
from batchwell.formats.zarr.decoding import chunk_values
from batchwell.formats.zarr.metadata import VLEN_TEXT
from batchwell.io.context import ReadContext
from batchwell.io.store import FileSet, Range

# A region of a row of more chunks can still be read.
_MOST_ROW_CHUNKS = 1 << 24
# A row of more chunks than this is never searched for one that is stored, and so never counts as absent.
_MOST_SEARCHED_CHUNKS = 1 << 16
# Opening looks for about this many more chunks of a large array, once it has found some absent.
_PROBED_CHUNKS = 1024
_MOST_REMEMBERED_BLOCKS = 1 << 16


class _Reader(ChunkReader):
    """A reader with no table of all the chunks. A copy of it serves each read, with the table of that read."""

    def __init__(self, template: ChunkReader, chunk_files: ChunkFiles) -> None:
        super().__init__(
            template.files, template.table, template.layouts, template.codecs, template.row_axis, template.itemsize
        )
        self._chunk_files, self._key_axis = chunk_files, template.row_axis

    def fill(self, out: Array, runs: Rows, picks: Rows, context: ReadContext, locate: Callable[[int], str]) -> None:
        reader = copy.copy(self)
        reader.files, reader.table, reader.owners = self._chunk_files.find_all(self._key_axis) or self._find(runs)
        ChunkReader.fill(reader, out, runs, picks, context, locate)

    def ranges(self, runs: Rows) -> Sequence[Range]:
        reader, files = copy.copy(self), self._chunk_files
        reader.files, reader.table, reader.owners = files.find_all(self._key_axis) or self._find(runs)
        if files.are_small:
            return files.whole_files(files.places(reader.table[:, t.KEY], self._key_axis)[0])
        return ChunkReader.ranges(reader, runs)

    def _find(self, runs: Rows) -> ChunkLocations:
        chunks = np.unique(runs[:-1, t.FIRST_KEY, None] + np.arange(runs[0, t.KEY_COUNT]))
        if not self._chunk_files.are_small:
            return self._chunk_files.find(chunks, self._key_axis)
        # Until a file is read, its size is taken to be the most that it may have.
        table = np.zeros((len(chunks), 4), np.int64)
        table[:, t.KEY], table[:, t.SIZE] = chunks, room_for(self._largest)
        return ChunkLocations(self.files, table, self.owners)

    def _name(self, entry: int) -> str:
        return self._chunk_files.name(int(self.table[entry, t.KEY]), self._key_axis)

    def _file_sizes(self) -> Rows:
        return np.array([room_for(self._largest)]) if self._chunk_files.are_small else self.files.sizes

    def _fetch(self, jobs: Rows, memory: Bytes, context: ReadContext) -> int:
        if not self._chunk_files.are_small:
            return super()._fetch(jobs, memory, context)
        numbers, _ = self._chunk_files.places(self.table[jobs[t.JOB_ENTRY], t.KEY], self._key_axis)
        places, sizes = self._chunk_files.read_small(numbers, memory)
        jobs[:, : len(places)] = jobs[:, places]
        jobs[t.JOB_SIZE, : len(places)] = sizes
        context.bytes_read += int(sizes.sum())
        return len(places)

    def _decode(
        self, jobs: Rows, span: range, runs: Rows, picks: Rows, room: int, memory: Bytes, out: Array
    ) -> tuple[int, BaseException | None, int]:
        from batchwell.codecs.chunk_kernels import scatter_chunk

        spec, layout, position = self._chunk_files.spec, self.layouts[0], 2 * room
        if spec.is_plain:
            return super()._decode(jobs, span, runs, picks, room, memory, out)
        for job in span:
            size, run, entry = jobs[t.JOB_SIZE :, job]
            try:
                chunk = np.ascontiguousarray(chunk_values(spec, memory[position : position + size].tobytes()))
            except DamagedChunk as damage:
                return job, damage, 0
            tile = self.table[entry, t.KEY] - runs[run, t.FIRST_KEY]
            run_picks = picks[runs[run, t.FIRST_PICK] : runs[run + 1, t.FIRST_PICK]]
            scatter_chunk(chunk.ctypes.data, tile, layout, self.row_axis, self.itemsize, run_picks, out.ctypes.data)
            position += size
        return span.stop, None, len(span) * self._largest if spec.codecs else 0


class _Grid(ChunkGrid):
    """The grid of an array by its rows along `row_axis`, or as one row if that is None."""

    def __init__(self, where: str, chunk_files: ChunkFiles, shape: tuple[int, ...], row_axis: int | None) -> None:
        spec, chunks = chunk_files.spec, chunk_files.spec.chunks[: len(shape)]
        if row_axis is None:
            shape, chunks = (1, *shape), (1, *chunks)
        super().__init__(
            where,
            FileSet(),
            np.empty((0, 4), np.int64),
            shape,
            chunks,
            spec.dtype,
            spec.codecs,
            row_axis=row_axis or 0,
            fill=spec.fill,
            whole_chunks=chunk_files.are_small or not spec.is_plain,
        )
        self.reader, self.chunk_files = _Reader(self.reader, chunk_files), chunk_files
        self._where = where
        # Blocks of rows that were lately found to have a stored chunk.
        self._written: set[int] = set()
        if chunk_files.are_compressed and row_axis is not None:
            # No part of a deflated member of an archive can be read without the rest.
            self.block_rows = chunks[row_axis] * (spec.shard.chunks[row_axis] if spec.shard else 1)
            self.amplification = max(self.amplification, self.block_rows)

    def _blank(self, shape: tuple[int, ...], context: ReadContext) -> Array:
        is_complete = self.chunk_files.is_complete(self.row_axis)
        return context.empty(shape, self._dtype) if is_complete else super()._blank(shape, context)

    def check_row_size(self) -> None:
        """Refuse to read a whole row that is too large."""
        if self.row_size > MOST_SAMPLE_BYTES or self._tiles > _MOST_ROW_CHUNKS:
            raise DataError(
                f"{self._where}: one row takes {self.row_size:,} bytes in {self._tiles:,} chunks, over the limits of "
                f"{MOST_SAMPLE_BYTES:,} and {_MOST_ROW_CHUNKS:,}. Cut it with windows(). If the rows lie along another "
                "axis, say so with axes=."
            )

    def chunks_of(self, block: int) -> Rows:
        """Return the keys of the chunks across one block, which counts chunks along the rows."""
        return block * self._tiles + np.arange(self._tiles)

    def read(self, rows: Rows, context: ReadContext, locate: Callable[[int], str]) -> Array:
        self.check_row_size()
        return super().read(rows, context, locate)

    def ranges(self, rows: Rows) -> Sequence[Range]:
        self.check_row_size()
        return super().ranges(rows) if self._tiles else []

    def gaps(self) -> Gaps | None:
        """Return what opening found of absent chunks, or None if no row can count as absent."""
        files = self.chunk_files
        if files.is_complete(self.row_axis) or not 0 < self._tiles <= _MOST_SEARCHED_CHUNKS:
            return None
        rows_to_probe = ROWS_AT_ONCE if files.is_surveyed else max(1, _PROBED_CHUNKS // self._tiles)
        return Gaps(may_be_meant=True, rows_to_probe=rows_to_probe if files.has_gaps else 0)

    def remember_written(self, blocks: Rows) -> None:
        """Note blocks of rows that have a stored chunk, so that `unwritten` need not look for their files."""
        if len(self._written) > _MOST_REMEMBERED_BLOCKS:
            self._written = set()
        self._written.update(blocks.tolist())

    def unwritten(self, rows: Rows) -> Array | None:
        row_blocks = rows // self.chunks[self.row_axis]
        if self._written.issuperset(row_blocks.tolist()) or self.gaps() is None:
            return None
        absent = np.array(sorted(set(row_blocks.tolist()) - self._written), np.int64)
        start = 0
        # One stored chunk settles a block, so each round looks for twice as many, in the blocks that remain.
        while len(absent) and start < self._tiles:
            stop = min(2 * start + 1, start + max(1, _MOST_SEARCHED_CHUNKS // len(absent)), self._tiles)
            chunks = absent[:, None] * self._tiles + np.arange(start, stop)
            is_written = self.chunk_files.are_written(chunks.ravel(), self.row_axis).reshape(chunks.shape).any(axis=1)
            self.remember_written(absent[is_written])
            absent, start = absent[~is_written], stop
        return np.isin(row_blocks, absent)


class _ArrayColumn(ChunkedColumn):
    """A Zarr array. The arrays of several stores are each read by themselves."""

    grid: _Grid

    def __init__(self, files: ChunkFiles, name: str, grid: _Grid, storage: Storage) -> None:
        super().__init__(files, files.source, name, grid, storage)
        self.gaps = grid.gaps()

    def read_region(self, rows: Rows, context: ReadContext, region: Region | None) -> Values:
        values, grid = super().read_region(rows, context, region), self.grid
        if self.gaps and not grid.chunk_files.has_gaps:
            grid.remember_written(rows // grid.chunks[grid.row_axis])
        return values

    def merge_key(self) -> None:
        return None


class _VariableColumn(_ArrayColumn):
    """An array of texts, or of strings of bytes, which each have a length of their own."""

    def __init__(self, files: ChunkFiles, name: str, grid: _Grid, storage: Storage) -> None:
        super().__init__(files, name, grid, storage)
        self._is_text = files.spec.vlen == VLEN_TEXT
        self.field = Field(TEXT, grid.sample_shape) if self._is_text else Field(np.dtype(np.uint8), (None,))

    def read_region(self, rows: Rows, context: ReadContext, region: Region | None) -> Values:
        grid, files, axis = self.grid, self.grid.chunk_files, self.grid.row_axis
        grid.check_row_size()
        out = np.empty((len(rows), *grid.sample_shape), object)
        out.fill(files.spec.fill.decode() if self._is_text else files.spec.fill)
        blocks = by_number(rows // grid.chunks[axis]) if out.size else ()
        for block, places in blocks:
            chunks = files.find(grid.chunks_of(block), axis)
            for (chunk, offset, size, _), owner in zip(chunks.table.tolist(), chunks.owners.tolist(), strict=True):
                stored = chunks.files[owner].read(offset, size)
                context.bytes_read += size
                try:
                    with context.decoding():
                        values = np.moveaxis(chunk_values(files.spec, stored).reshape(grid.chunks), axis, 0)
                except DamagedChunk as damage:
                    raise DataError(
                        f"{self.locate(int(rows[places[0]]))}: {files.name(chunk, axis)} is damaged: {damage}. "
                        "Restore the file from its source."
                    ) from damage
                corner = np.delete(corner_of(chunk, grid.shape, grid.chunks, axis), axis)
                box = out[tuple(map(slice, [0, *corner], [len(rows), *corner + values.shape[1:]]))]
                box[places] = values[tuple(map(slice, [len(values), *box.shape[1:]]))][rows[places] % len(values)]
        samples = out.tolist() if self._is_text else [np.frombuffer(item, np.uint8).copy() for item in out]
        return samples if region is None else region.crop(samples)

    def stored_layout(self) -> Layout:
        return super().stored_layout()._replace(tile=None)


def _storage(files: ChunkFiles, chunks: tuple[int, ...]) -> Storage:
    spec, filters = files.spec, files.spec.names
    if spec.shard:
        filters += ("sharded",)
    if files.are_compressed:
        filters += ("zip",)
    fallback = "only zarr-python decodes its chunks" if spec.foreign else None
    storage = Storage("chunked", chunks, filters, fallback, library="zarr-python", neighbours="rows")
    if spec.shard:
        return storage
    return dataclasses.replace(storage, neighbours="any" if files.are_in_archive else "none")


def array_column(files: ChunkFiles, name: str, shape: tuple[int, ...], row_axis: int | None) -> Column:
    """Return the stored elements of the array `name` by their rows along `row_axis`, or as one row if that is None."""
    spec, where = files.spec, f"{files.source}, {name}"
    grid = _Grid(where, files, shape, row_axis)
    storage = _storage(files, grid.chunks)
    if not spec.vlen:
        return _ArrayColumn(files, name, grid, storage)
    if spec.vlen != VLEN_TEXT and grid.sample_shape:
        raise DataError(f"{where}: each row holds several strings of bytes. Leave the array out of fields=.")
    return _VariableColumn(files, name, grid, storage)
