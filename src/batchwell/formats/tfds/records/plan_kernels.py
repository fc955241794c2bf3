"""From the rows of a batch to the pieces that hold them. NumPy would give up the GIL several times for this."""

from __future__ import annotations

import numpy as np

from batchwell._native.arrays import Rows
from batchwell._native.jit import brief_kernel, inline
from batchwell.formats.tfds.records.pieces import FIRST, LAST, OFFSET, POSITION, RECORD, SHARD, SIZE


@inline
def _sort_slots(rows: Rows, length: int, slots: Rows, spare: Rows) -> None:
    """Fill `slots` with the order that sorts `rows`, a byte at a time."""
    starts = np.empty(257, np.int64)
    for index in range(len(rows)):
        slots[index] = index
    shift = 0
    while length >> shift:
        for digit in range(257):
            starts[digit] = 0
        for index in range(len(rows)):
            spare[index] = slots[index]
            starts[(rows[index] >> shift & 255) + 1] += 1
        for digit in range(256):
            starts[digit + 1] += starts[digit]
        for slot in spare:
            digit = rows[slot] >> shift & 255
            slots[starts[digit]] = slot
            starts[digit] += 1
        shift += 8


@brief_kernel
def plan_pieces(
    rows: Rows, first_rows: Rows, groups: Rows, first_edges: Rows, edges: Rows, pieces: Rows, slots: Rows, places: Rows
) -> tuple[int, int]:
    """Fill a Plan's arrays. Returns the number of pieces and the size of the largest.

    The number is 0 if a row is out of range, or in a shard that has no edges yet (its `first_edges` is -1).
    """
    for row in rows:
        if not 0 <= row < first_rows[-1]:
            return 0, 0
    _sort_slots(rows, first_rows[-1], slots, places)
    shard = count = position = largest = 0
    current = -1
    for entry in range(len(rows)):
        row = rows[slots[entry]]
        while row >= first_rows[shard + 1]:
            shard += 1
        if first_edges[shard] < 0:
            return 0, 0
        record = row - first_rows[shard]
        edge = first_edges[shard] + record // groups[shard]
        places[entry] = record % groups[shard]
        if edge != current:
            current, size = edge, edges[edge + 1] - edges[edge]
            pieces[count, SHARD] = shard
            pieces[count, OFFSET] = edges[edge]
            pieces[count, SIZE] = size
            pieces[count, POSITION] = position
            pieces[count, RECORD] = record - places[entry]
            pieces[count, FIRST] = entry
            count, position, largest = count + 1, position + size, max(largest, size)
        pieces[count - 1, LAST] = entry + 1
    return count, largest
