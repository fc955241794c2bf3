"""Fits pieces of documents into rows, and fills those rows."""

from __future__ import annotations

import numpy as np

from batchwell._native.arrays import Array, Bytes, Rows
from batchwell._native.jit import kernel
from batchwell._native.memory_kernels import copy_memory


@kernel
def best_fit(sizes: Rows, pool_edges: Rows, capacity: int) -> Rows:
    """Put each item into the row of its pool that it leaves least room in, or else a new one, and return those rows.

    The items of each pool come longest first, and none exceeds `capacity`. Of equally good rows the first is taken.
    """
    rows, gaps = np.empty(len(sizes), np.int64), np.empty(len(sizes), np.int64)
    row_count = 0
    for pool in range(len(pool_edges) - 1):
        first_open = row_count
        for item in range(pool_edges[pool], pool_edges[pool + 1]):
            size, best, least_gap = sizes[item], row_count, capacity + 1
            for row in range(first_open, row_count):
                if size <= gaps[row] < least_gap:
                    best, least_gap = row, gaps[row]
            if best == row_count:
                gaps[best] = capacity
                row_count += 1
            gaps[best] -= size
            rows[item] = best
            # Items that fill a row come first, so the full rows lead the pool and need not be searched.
            if size == capacity:
                first_open += 1
    return rows


@kernel
def spread_rows(values: Bytes, sizes: Rows, out: Bytes, row_bytes: int) -> None:
    """Copy the next `sizes[i]` bytes of `values` to the start of each row of `out`."""
    source = np.int64(values.ctypes.data)
    for row in range(len(sizes)):
        copy_memory(np.int64(out.ctypes.data) + row * row_bytes, source, sizes[row])
        source += sizes[row]


@kernel
def number_items(counts: Rows, row_edges: Rows, by_piece: bool, out: Array) -> None:
    """Fill each row with its items' places in their pieces or, `by_piece`, with the numbers of those pieces.

    Row `i` has the pieces from `row_edges[i]` to `row_edges[i + 1]`, which count from 1, and then padding as piece 0.
    """
    for row in range(len(out)):
        start, last = 0, row_edges[row + 1]
        for piece in range(row_edges[row], last + 1):
            stop = start + counts[piece] if piece < last else out.shape[1]
            items = out[row, start:stop]
            number = piece - row_edges[row] + 1 if piece < last else 0
            for place in range(len(items)):
                items[place] = number if by_piece else place
            start = stop
