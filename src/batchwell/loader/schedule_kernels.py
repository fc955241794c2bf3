"""Groups the turns of a stretch of the order by the blocks that their rows lie in."""

from __future__ import annotations

from batchwell._native.arrays import Array, Rows
from batchwell._native.jit import inline, kernel
from batchwell._native.memory_kernels import last_not_above

# The rows of a table that has a column for each block.
FIRST_TURN, COUNT, LOWEST, HIGHEST, START, FILLED = range(6)


@inline
def _block_of(row: int, run_edges: Rows, run_blocks: Rows, runs_per_row: float) -> int:
    # Runs are mostly about equally long, so a guess spares the search.
    run = min(int(row * runs_per_row), len(run_blocks) - 1)
    if run_edges[run] > row:
        run -= 1
    if not run_edges[run] <= row < run_edges[run + 1]:
        run = last_not_above(run_edges, row)
    return int(run_blocks[run])


@kernel
def group_turns(rows: Array, run_edges: Rows, run_blocks: Rows, table: Rows, blocks: Rows, turns: Array) -> int:
    """Fill `blocks` with those of the rows in order of first use, and `turns` with the places of each one's rows.

    `table` starts as zeros. Return how many blocks there are.
    """
    runs_per_row, count = len(run_blocks) / run_edges[-1], 0
    for turn in range(len(rows)):
        row = int(rows[turn])
        block = _block_of(row, run_edges, run_blocks, runs_per_row)
        if not table[COUNT, block]:
            table[FIRST_TURN, block], table[LOWEST, block], blocks[count] = turn, row, block
            count += 1
        table[COUNT, block] += 1
        table[LOWEST, block], table[HIGHEST, block] = min(table[LOWEST, block], row), max(table[HIGHEST, block], row)
        turns[turn] = -1
    for index in range(1, count):
        table[START, blocks[index]] = table[START, blocks[index - 1]] + table[COUNT, blocks[index - 1]]
    for turn in range(len(rows)):
        row = int(rows[turn])
        block = _block_of(row, run_edges, run_blocks, runs_per_row)
        start, size, place = table[START, block], table[COUNT, block], table[FILLED, block]
        table[FILLED, block] += 1
        # Consecutive rows are put in their stored order, in which they cost least to read.
        if table[HIGHEST, block] - table[LOWEST, block] + 1 == size:
            place = row - table[LOWEST, block]
            while turns[start + place] >= 0:
                place = (place + 1) % size
        turns[start + place] = turn
    return count
