"""Works out which pieces of which shards a batch of records needs."""

from __future__ import annotations

import numpy as np

from batchwell._native.arrays import Rows
from batchwell._native.jit import brief_kernel
from batchwell._native.memory_kernels import last_not_above, sorted_order

# These are the arrays of a `Pieces`, as the rows of one table.
_SHARDS, _OFFSETS, _SIZES, _RECORDS, _POSITIONS, _ENTRIES, _SLOTS, _PLACES = range(8)
# From this many rows on, NumPy's sort saves more than it costs to give up the GIL.
_MANY_ROWS = 1 << 11


@brief_kernel
def _plan_pieces(
    rows: Rows, first_rows: Rows, groups: Rows, first_edges: Rows, edges: Rows, table: Rows
) -> tuple[int, int]:
    """Fill `table`, which has the slots of many rows already. Return the count of pieces and the largest size."""
    slots = sorted_order(rows) if len(rows) < _MANY_ROWS else table[_SLOTS]
    shard = count = largest = table[_POSITIONS, 0] = table[_ENTRIES, 0] = 0
    current = -1
    for entry in range(len(rows)):
        table[_SLOTS, entry] = slot = slots[entry]
        row = rows[slot]
        if entry == 0 or row >= first_rows[shard + 1]:
            shard = last_not_above(first_rows, row)
        if not 0 <= shard < len(groups) or first_edges[shard] < 0:
            return 0, -1
        record = row - first_rows[shard]
        edge = first_edges[shard] + record // groups[shard]
        table[_PLACES, entry] = place = record % groups[shard]
        if edge != current:
            current, size = edge, edges[edge + 1] - edges[edge]
            table[_SHARDS, count] = shard
            table[_OFFSETS, count] = edges[edge]
            table[_SIZES, count] = size
            table[_RECORDS, count] = record - place
            table[_POSITIONS, count + 1] = table[_POSITIONS, count] + size
            count += 1
            largest = size if size > largest else largest
        table[_ENTRIES, count] = entry + 1
    return count, largest


def plan_pieces(rows: Rows, first_rows: Rows, groups: Rows, first_edges: Rows, edges: Rows) -> tuple[list[Rows], int]:
    """Return the arrays of a `Pieces`, and the size of the largest. NumPy would give up the GIL several times for this.

    The size is -1 if a row is out of range, or in a shard that has no edges yet (its `first_edges` is -1).
    """
    table = np.empty((_PLACES + 1, len(rows) + 1), np.int64)
    if len(rows) >= _MANY_ROWS:
        table[_SLOTS, :-1] = np.argsort(rows)
    count, largest = _plan_pieces(rows, first_rows, groups, first_edges, edges, table)
    return [*table[:_POSITIONS, :count], *table[_POSITIONS:_SLOTS, : count + 1], *table[_SLOTS:, :-1]], largest
