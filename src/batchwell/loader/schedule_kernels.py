"""Groups the turns of a stretch of the order by the blocks that their rows lie in."""

from __future__ import annotations

import numpy as np

from batchwell._native.arrays import Array, Rows
from batchwell._native.jit import kernel
from batchwell._native.memory_kernels import last_not_above

# The rows of a table that has a column for each block.
FIRST_TURN, COUNT, LOWEST, HIGHEST, START, FILLED = range(6)


@kernel
def group_turns(rows: Array, run_edges: Rows, run_blocks: Rows, table: Rows, blocks: Rows, turns: Array) -> int:
    """Fill `blocks` with those of the rows in order of first use, and `turns` with the places of each one's rows.

    `table` starts as zeros. Return how many blocks there are.
    """
    runs_per_row = len(run_blocks) / run_edges[-1]
    count = 0
    block_of_turn = np.empty(len(rows), np.uint32)
    for turn in range(len(rows)):
        # Runs are mostly about equally long, so a guess spares the search.
        row = int(rows[turn])
        run = min(int(row * runs_per_row), len(run_blocks) - 1)
        run -= run_edges[run] > row
        if not run_edges[run] <= row < run_edges[run + 1]:
            run = last_not_above(run_edges, row)
        block_of_turn[turn] = block = run_blocks[run]
        if not table[COUNT, block]:
            table[FIRST_TURN, block], table[LOWEST, block], blocks[count] = turn, row, block
            count += 1
        table[COUNT, block] += 1
        table[LOWEST, block], table[HIGHEST, block] = min(table[LOWEST, block], row), max(table[HIGHEST, block], row)
    for index in range(1, count):
        table[START, blocks[index]] = table[START, blocks[index - 1]] + table[COUNT, blocks[index - 1]]
    # Consecutive rows are put in their stored order, in which they cost least to read. If rows that seemed consecutive
    # repeat, a place stays empty, and all are put in the order of their turns.
    for in_stored_order in (True, False):
        turns[:], table[FILLED], lowest_turn = -1, 0, 0
        for turn in range(len(rows)):
            row, block = int(rows[turn]), block_of_turn[turn]
            if in_stored_order and table[HIGHEST, block] - table[LOWEST, block] + 1 == table[COUNT, block]:
                place = row - table[LOWEST, block]
            else:
                place = table[FILLED, block]
                table[FILLED, block] += 1
            turns[table[START, block] + place] = turn
        for place in range(len(turns)):
            lowest_turn = min(lowest_turn, turns[place])
        if lowest_turn == 0:
            break
    return count
