"""Chooses among the entries of sparse rows, and makes the rows dense."""

from __future__ import annotations

import numpy as np

from batchwell._native.arrays import Array, Rows
from batchwell._native.jit import kernel


@kernel
def select_entries(
    values: Array,
    indices: Array,
    offsets: Rows,
    widths: Rows,
    table_starts: Rows,
    tables: Array,
    kept_values: Array,
    kept_indices: Array,
    kept_offsets: Rows,
) -> int:
    """Copy the entries whose columns are wanted, under their new numbers. Return the first bad entry, or -1.

    Row `i` may have indices below `widths[i]`. Its table starts at `table_starts[i]` of `tables`, and has each stored
    column's new number, or -1 to drop it. A start of -1 keeps every column. The results may be the same arrays as
    `values` and `indices`, and must be as long.
    """
    count = np.uint64(0)
    for row in range(len(widths)):
        width, table_start = np.uint64(widths[row]), table_starts[row]
        kept_offsets[row] = count
        start = np.uint64(offsets[row])
        stop = np.uint64(offsets[row + 1])
        largest = np.uint64(0)
        for entry in range(start, stop):
            # A negative index is a huge one when unsigned.
            largest = max(largest, np.uint64(np.int64(indices[entry])))
        for entry in range(start, stop if largest >= width else start):
            if np.uint64(np.int64(indices[entry])) >= width:
                return int(np.int64(entry))
        if table_start < 0:
            for entry in range(start, stop):
                kept_values[count], kept_indices[count] = values[entry], indices[entry]
                count += np.uint64(1)
            continue
        for entry in range(start, stop):
            index = tables[np.uint64(table_start + np.int64(indices[entry]))]
            # Whether a column is wanted cannot be predicted, so an unwanted entry is written and then overwritten.
            kept_values[count], kept_indices[count] = values[entry], index
            count += np.uint64(index >= 0)
    kept_offsets[len(widths)] = count
    return -1


@kernel
def densify(values: Array, indices: Array, offsets: Rows, places: Rows, out: Array) -> int:
    """Make `out[places[i]]` the sum of row `i`'s entries. Return the first entry that lies outside it, or -1."""
    width = np.uint64(out.shape[1])
    for row in range(len(places)):
        dense = out[places[row]]
        for column in range(width):
            dense[column] = 0
        for entry in range(np.uint64(offsets[row]), np.uint64(offsets[row + 1])):
            index = np.uint64(np.int64(indices[entry]))
            if index >= width:
                return int(np.int64(entry))
            dense[index] += values[entry]
    return -1
