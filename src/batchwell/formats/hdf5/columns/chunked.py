"""Rows cut from chunks of any shape, read directly."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from batchwell.dataset.column import Storage
from batchwell.formats.contiguous import made_native
from batchwell.formats.hdf5.columns.place import Place, PlacedColumn
from batchwell.storage.buffers import as_bytes
from batchwell.storage.context import ReadContext
from batchwell.storage.hdf5.chunk_index import grid_of
from batchwell.storage.hdf5.chunks import STAGING_BYTES, ChunkReader, layout_of
from batchwell.storage.hdf5.filters import Step
from batchwell.storage.hdf5.limits import check_chunk_size
from batchwell.storage.types import Array, Rows

# A row of an unfiltered array is worth reading alone if it lies in this few pieces, or in pieces this large.
_FEW_PIECES = 8
_LARGE_PIECE_BYTES = 2048


def amplification(shape: Sequence[int], chunks: Sequence[int], row_axis: int) -> float:
    """How many elements the chunks of one row hold, for each element of the row."""
    covered = [count * step for count, step in zip(grid_of(shape, chunks), chunks, strict=True)]
    return chunks[row_axis] * math.prod(
        covered[axis] / max(1, size) for axis, size in enumerate(shape) if axis != row_axis
    )


class ChunkedColumn(PlacedColumn):
    """`table` lists the chunks that were written. `fill` is the element that the others hold, if there are any."""

    def __init__(
        self,
        place: Place,
        shape: tuple[int, ...],
        dtype: np.dtype[Any],
        chunks: tuple[int, ...],
        table: Rows,
        steps: Sequence[Step],
        fill: bytes | None,
        storage: Storage,
    ) -> None:
        super().__init__(place, shape, dtype)
        assert place.file.raw is not None
        axis = place.row_axis
        self._fill, self._chunk_rows = fill, chunks[axis]
        self._tiles = math.prod(count for other, count in enumerate(grid_of(shape, chunks)) if other != axis)
        self._stride = math.prod(chunks[axis + 1 :]) * dtype.itemsize
        self._row_size = math.prod(self._sample) * dtype.itemsize
        if steps or math.prod(chunks[:axis]) > 1:
            check_chunk_size(place.where, math.prod(chunks) * dtype.itemsize)
            self._window, self._block_rows = 0, self._chunk_rows
            storage = dataclasses.replace(storage, amplification=max(1.0, amplification(shape, chunks, axis)))
        else:
            check_chunk_size(place.where, self._stride if len(table) else 0)
            self._window = max(self._stride, STAGING_BYTES // 2)
            scattered = self._tiles > _FEW_PIECES
            self._block_rows = min(self._chunk_rows, -(-_LARGE_PIECE_BYTES // self._stride)) if scattered else 1
        self._storage = storage
        layouts = np.array([layout_of(range(len(steps)), shape, chunks, dtype.itemsize)], np.int64)
        step_table = np.array(steps, np.int64).reshape(-1, len(Step._fields))
        self._reader = ChunkReader(place.file.raw, table, layouts, step_table, axis, dtype.itemsize, self._window)

    def read(self, rows: Rows, context: ReadContext) -> Array:
        from batchwell.storage.hdf5.chunk_kernels import plan_rows

        out = self._empty(len(rows), self._stored.base, context)
        if self._fill is not None:
            as_bytes(out).view(f"V{len(self._fill)}")[:] = np.void(self._fill)
        runs, picks = plan_rows(rows, self._chunk_rows, self._tiles, self._stride, self._row_size, self._window)
        self._reader.fill(out, runs, picks, context, lambda byte: self.locate(int(rows[byte // self._row_size])))
        return made_native(out)

    def blocks(self, rows: Rows) -> Rows | None:
        return rows // self._block_rows if self._block_rows > 1 else None

    def storage(self) -> Storage:
        return self._storage
