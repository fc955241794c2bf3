"""Says when to read the rows of any order over blocks that do not fit in memory, by looking ahead in the order."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from batchwell._native.arrays import Array, Rows, index_type, offsets_of
from batchwell.dataset.blocks import Blocks, cut_pieces, merge_pieces
from batchwell.loader.budget import load_rows


class Schedule(NamedTuple):
    """When a stretch of rows is read. A turn is a place in `rows`.

    Load `j` reads the rows of the turns `turns[edges[j]:edges[j + 1]]`. If each load is made only when a turn needs it
    or a later one, no more than `capacity` rows are ever waiting.
    """

    rows: Array
    turns: Array
    edges: Rows
    capacity: int
    # The most that would wait if each block were loaded alone.
    least_capacity: int
    decoded_rows: int

    def turns_of(self, load: int) -> Rows:
        """Return the turns of one load."""
        return self.turns[self.edges[load] : self.edges[load + 1]].astype(np.int64)

    def rows_of(self, load: int) -> Rows:
        """Return the rows of one load."""
        return self.rows[self.turns_of(load)].astype(np.int64)


def _schedule(rows: Array, blocks: Blocks, most_load_rows: int) -> Schedule:
    """Load each block at its first use, with all the rows that the stretch has of it."""
    from batchwell.loader import schedule_kernels as kernels

    table = np.zeros((6, len(blocks)), np.int64)
    used = np.empty(min(len(rows), len(blocks)), np.int64)
    turns = np.empty(len(rows), index_type(len(rows)))
    used = used[: kernels.group_turns(rows, blocks.run_edges, blocks.run_blocks, table, used, turns)]
    sizes, counts = blocks.edges[used + 1] - blocks.edges[used], table[kernels.COUNT, used]
    ends, first_turns = offsets_of(counts), table[kernels.FIRST_TURN, used]
    # A load is measured by what it decodes, so that no batch waits for many blocks that it does not need.
    work = offsets_of(np.maximum(sizes, counts))
    loads = np.searchsorted(work, merge_pieces(work, most_load_rows))
    capacity = (ends[loads[1:]] - first_turns[loads[:-1]]).max()
    least_capacity = (ends[1:] - first_turns).max()
    decoded_rows = (sizes * np.ceil(counts / most_load_rows)).sum()
    edges = cut_pieces(ends[loads], most_load_rows)
    return Schedule(rows, turns, edges, int(capacity), int(least_capacity), int(decoded_rows))


def whole_schedule(rows: Array, blocks: Blocks, room: int) -> Schedule | None:
    """Return a schedule that decodes each block of a stretch once, or None if that takes more than `room` rows."""
    most_load_rows = load_rows(blocks, room)
    schedule = _schedule(rows, blocks.cut(max(1, room // 2)), most_load_rows)
    return schedule if schedule.least_capacity <= max(1, room - most_load_rows) else None


def first_schedule(rows: Array, blocks: Blocks, room: int) -> Schedule:
    """Return the schedule of as many of a stretch's first rows as fit in `room`, however they lie in the blocks."""
    most_load_rows = load_rows(blocks, room)
    return _schedule(rows[: max(1, room - most_load_rows)], blocks, most_load_rows)
