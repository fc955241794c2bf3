"""Finds where the runs of a flat array are stored."""

from __future__ import annotations

import numpy as np

from batchwell._native.arrays import Rows
from batchwell._native.jit import brief_kernel
from batchwell._native.memory_kernels import last_not_above


@brief_kernel
def cut_at_chunks(edges: Rows, itemsize: int, starts: Rows, counts: Rows) -> Rows:
    """Cut runs, which must be in range, at the `edges` of chunks. Return each piece's chunk, first byte and size."""
    firsts, total = np.empty(len(starts), np.int64), 0
    for run in range(len(starts)):
        firsts[run] = chunk = last_not_above(edges, starts[run])
        while counts[run] and edges[chunk] < starts[run] + counts[run]:
            chunk, total = chunk + 1, total + 1
    pieces, piece = np.empty((3, total), np.int64), 0
    for run in range(len(starts)):
        chunk, start, stop = firsts[run], starts[run], starts[run] + counts[run]
        while start < stop:
            end = min(stop, edges[chunk + 1])
            pieces[0, piece], pieces[1, piece] = chunk, (start - edges[chunk]) * itemsize
            pieces[2, piece] = (end - start) * itemsize
            chunk, start, piece = chunk + 1, end, piece + 1
    return pieces
