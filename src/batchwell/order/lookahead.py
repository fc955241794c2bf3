"""Schedules the reads of any order over blocks that do not fit in memory, by looking ahead in the order."""

from __future__ import annotations

import numpy as np

from batchwell._native.arrays import Rows
from batchwell.dataset.blocks import Blocks
from batchwell.order.plan import LOADS_IN_ROOM, Schedule, cut_pieces, index_type, merge_pieces


def schedule_ahead(rows: Rows, blocks: Blocks, room: int) -> tuple[Schedule, int]:
    """Return a schedule for delivering `rows` in their order within `room` rows, and how many rows it decodes.

    The order is cut into stretches that fit. A block is decoded once in each stretch that needs it, at its first
    use, and only the rows that the stretch has of it are held. So rows in stored order are decoded about once, and a
    full shuffle of ten times the memory about ten times.
    """
    load_rows = max(1, min(max(blocks.largest, room // LOADS_IN_ROOM), room // 2))
    capacity, block_rows = max(1, min(room - load_rows, len(rows))), np.diff(blocks.edges)
    turns, edges, decoded = np.empty(len(rows), index_type(len(rows))), [np.zeros(1, np.int64)], 0
    for start in range(0, len(rows), capacity):
        holding = blocks.holding(rows[start : start + capacity])
        used, first_uses, block_of_turn, counts = np.unique(holding, True, True, True)
        turns[start : start + capacity] = start + np.argsort(first_uses[block_of_turn], kind="stable")
        in_order = np.argsort(first_uses)
        sizes, counts = block_rows[used[in_order]], counts[in_order]
        # A load is measured by what it decodes, so that no batch waits for many blocks that it does not need.
        work = np.append(0, np.cumsum(np.maximum(sizes, counts)))
        loads = np.append(0, np.cumsum(counts))[np.searchsorted(work, merge_pieces(work, load_rows))]
        edges.append(start + cut_pieces(loads, load_rows)[1:])
        decoded += int((sizes * np.ceil(counts / load_rows)).sum())
    return Schedule(rows, turns, np.concatenate(edges), capacity), decoded
