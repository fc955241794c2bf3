"""Copies columns into rows and back, a few rows at a time, so that each line of memory is passed over once."""

from __future__ import annotations

import numpy as np

from batchwell._native.arrays import Bytes, Rows
from batchwell._native.jit import inline, kernel
from batchwell._native.memory_kernels import copy_memory

# The rows of a tile stay in the processor's first cache while each column is copied.
_TILE_BYTES = 1 << 14


@inline
def _copy_strided(
    target: int | np.int64, target_step: int, source: int | np.int64, source_step: int, count: int, width: int
) -> None:
    # With a constant size, a copy compiles to a move instead of a call.
    if width == 4:
        for index in range(count):
            copy_memory(target + index * target_step, source + index * source_step, 4)
    elif width == 8:
        for index in range(count):
            copy_memory(target + index * target_step, source + index * source_step, 8)
    else:
        for index in range(count):
            copy_memory(target + index * target_step, source + index * source_step, width)


@kernel
def copy_columns(rows: Bytes, count: int, addresses: Rows, widths: Rows, into_rows: bool) -> None:
    """Copy between `count` rows and the columns at `addresses`, of which each row has `widths` bytes, side by side."""
    size = len(rows) // count
    tile = max(16, _TILE_BYTES // size)
    for first in range(0, count, tile):
        in_row = np.int64(rows.ctypes.data) + first * size
        for column in range(len(widths)):
            width = widths[column]
            in_column = addresses[column] + first * width
            target, source = (in_row, in_column) if into_rows else (in_column, in_row)
            target_step, source_step = (size, width) if into_rows else (width, size)
            _copy_strided(target, target_step, source, source_step, min(tile, count - first), width)
            in_row += width
