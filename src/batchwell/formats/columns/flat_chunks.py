"""Reads runs of flat, chunked arrays in one call, however many files they lie in.

h5py chooses the length of the chunks by that of the array, so the grids of several files can seldom be joined.
"""

from __future__ import annotations

import functools
from collections.abc import Hashable, Sequence
from typing import cast

import numpy as np

from batchwell._native.arrays import DType, Rows, as_bytes, ceil_div, made_native
from batchwell._native.pickling import attributes_except
from batchwell.codecs import chunk_tables as t
from batchwell.codecs.chunks import ChunkReader
from batchwell.dataset.column import Column, Read, ReadRuns, Region, Wrapper
from batchwell.dataset.ragged import Ragged
from batchwell.dataset.views import shared_concat, starts_of
from batchwell.formats.columns.arrays import ChunkedColumn
from batchwell.io.context import ReadContext
from batchwell.io.store import FileSet


class _JoinedChunks:
    """The chunks of arrays end to end, which have the same stored type and codecs, and each lie in one file."""

    def __init__(self, arrays: Sequence[ChunkedColumn], dtype: DType) -> None:
        readers = [array.grid.reader for array in arrays]
        starts = starts_of(arrays)
        self._dtype = dtype
        self._names = [array.where for array in arrays]
        firsts = (np.arange(0, len(array), array.grid.chunks[0]) for array in arrays)
        # Chunk `i` has the items from `edges[i]` to `edges[i + 1]`.
        self._edges = np.concatenate([*map(np.add, firsts, starts), starts[-1:]])
        table, layouts = (
            np.concatenate([getattr(reader, name) for reader in readers]) for name in ("table", "layouts")
        )
        table[:, t.KEY] = np.arange(len(table))
        owners = np.arange(len(readers)).repeat([len(reader.table) for reader in readers])
        files = FileSet(reader.files[0] for reader in readers)
        self._reader = ChunkReader(files, table, layouts, readers[0].codecs, 0, dtype.itemsize, owners)
        self._largest = int(layouts[:, t.CHUNK_BYTES].max())

    def read_runs(self, starts: Rows, counts: Rows, context: ReadContext) -> Ragged:
        from batchwell.codecs.chunk_kernels import plan_ranges
        from batchwell.formats.columns.flat_chunk_kernels import cut_at_chunks

        reader, runs = self._reader, Ragged.of_lengths(context.empty((int(counts.sum()),), self._dtype), counts)
        chunks, skipped, sizes = cut_at_chunks(self._edges, reader.itemsize, starts, counts)
        if not len(reader.codecs):
            offsets, owners = reader.table[chunks, t.OFFSET] + skipped, reader.owners[chunks]
            reader.files.read_ranges(offsets, sizes, as_bytes(runs.values), context, owners)
            return Ragged(made_native(runs.values), runs.offsets)

        def locate(byte: int) -> str:
            piece = np.searchsorted(np.cumsum(sizes), byte, side="right")
            return self._names[int(reader.owners[chunks[piece]])]

        # No piece leaves its chunk, so they can be planned as if all the chunks were as large as the largest.
        wanted, picks = plan_ranges(chunks * self._largest + skipped, sizes, self._largest, False)
        wanted[:, t.LAYOUT] = reader.owners[wanted[:, t.FIRST_KEY]]
        reader.fill(runs.values, wanted, picks, context, locate)
        return Ragged(made_native(runs.values), runs.offsets)


class _FlatChunks(Wrapper):
    """A chunked column whose runs can be read together with those of other files."""

    base: ChunkedColumn

    def __init__(self, base: ChunkedColumn, stored: DType) -> None:
        super().__init__(base, base.field)
        self._stored = stored

    def __getstate__(self) -> dict[str, object]:
        return attributes_except(self, "_read_alone")

    @functools.cached_property
    def _read_alone(self) -> ReadRuns:
        return self.merge_runs([self])

    def read_runs(self, starts: Rows, counts: Rows, context: ReadContext, region: Region | None = None) -> Ragged:
        return self._read_alone(starts, counts, context)

    def merge_key(self) -> Hashable:
        reader = self.base.grid.reader
        return _FlatChunks, reader.files[0].store, self._stored, reader.codecs.tobytes()

    def merge(self, parts: Sequence[Column]) -> Read:
        return shared_concat([part.base for part in cast("Sequence[_FlatChunks]", parts)]).read

    def merge_runs(self, parts: Sequence[Column]) -> ReadRuns:
        return _JoinedChunks([part.base for part in cast("Sequence[_FlatChunks]", parts)], self._stored).read_runs


def with_joinable_runs(column: Column, stored: DType) -> Column:
    """Return a flat column of the type `stored`, made faster to read beside others if all its chunks are intact."""
    if not isinstance(column, ChunkedColumn) or not len(column) or stored.newbyteorder("=") != column.field.dtype:
        return column
    reader, step = column.grid.reader, column.grid.chunks[0]
    if len(reader.files) != 1 or len(reader.table) != ceil_div(len(column), step):
        return column
    offsets, sizes = reader.table[:, t.OFFSET], reader.table[:, t.SIZE]
    is_amiss = (sizes != step * stored.itemsize) | (offsets < 0) | (offsets > reader.files[0].size)
    # Nothing checks a chunk that is not decoded, but the column itself does.
    return column if not len(reader.codecs) and is_amiss.any() else _FlatChunks(column, stored)
