"""Which rows of a column can only be decoded together."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from batchwell.dataset.column import Column
from batchwell.dataset.digest import digest
from batchwell.dataset.rows import Selection, as_array, selection_digest
from batchwell.storage.types import Rows

# Rows are asked about in parts, since a number for every row can take more memory than a loader is allowed.
_PART_ROWS = 1 << 16


@dataclass(frozen=True, eq=False)
class Blocks:
    """Block `j` is the rows `rows[edges[j]:edges[j + 1]]`. Blocks are numbered in order of first appearance."""

    rows: Selection
    edges: Rows
    # The rows from `run_edges[k]` to `run_edges[k + 1]` are all of the block `run_blocks[k]`.
    run_edges: Rows
    run_blocks: Rows

    @classmethod
    def even(cls, length: int, size: int) -> Blocks:
        edges = np.append(np.arange(0, length, size), length)
        return cls(range(length), edges, edges, np.arange(len(edges) - 1))

    def __len__(self) -> int:
        return len(self.edges) - 1

    @property
    def largest(self) -> int:
        return int(np.diff(self.edges).max())

    def rows_in(self, start: int, stop: int) -> Rows:
        """The rows at these places in block order."""
        return as_array(self.rows[start:stop])

    def holding(self, rows: Rows) -> Rows:
        """The block of each row."""
        return self.run_blocks[np.searchsorted(self.run_edges, rows, side="right") - 1]

    def digest(self) -> str:
        return digest(selection_digest(self.rows), self.edges)


def blocks_of(column: Column) -> Blocks | None:
    """None if every row can be read alone."""
    length = len(column)
    starts: list[Selection] = []
    numbers: list[Rows | None] = []
    for first in range(0, length, _PART_ROWS):
        found = column.blocks(np.arange(first, min(first + _PART_ROWS, length), dtype=np.int64))
        if found is not None:
            changes = np.concatenate([[0], np.flatnonzero(found[1:] != found[:-1]) + 1])
            starts.append(changes + first)
            numbers.append(found[changes])
        else:
            starts.append(range(first, min(first + _PART_ROWS, length)))
            numbers.append(None)
    if all(part is None for part in numbers):
        return None
    # Among joined files, rows that can be read alone are each a block, under a number that no column gives.
    run_numbers = np.concatenate([-1 - as_array(s) if n is None else n for s, n in zip(starts, numbers, strict=True)])
    new = np.concatenate([[True], run_numbers[1:] != run_numbers[:-1]])
    run_edges = np.append(np.concatenate([as_array(part) for part in starts])[new], length)
    _, first_runs, inverse = np.unique(run_numbers[new], return_index=True, return_inverse=True)
    run_blocks = np.argsort(np.argsort(first_runs))[inverse]
    if len(first_runs) == len(run_blocks):
        return Blocks(range(length), run_edges, run_edges, run_blocks)
    by_row = np.repeat(run_blocks, np.diff(run_edges))
    return Blocks(
        np.argsort(by_row, kind="stable"), np.append(0, np.cumsum(np.bincount(by_row))), run_edges, run_blocks
    )
