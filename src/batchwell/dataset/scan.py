"""One parallel pass over every row, in the order that is cheapest to read."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Collection, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

import numpy as np

from batchwell.dataset.column import Column
from batchwell.storage.machine import core_share
from batchwell.storage.progress import progress
from batchwell.storage.types import Rows

T = TypeVar("T")

_RUN_BYTES = 8 << 20
_MOST_RUN_BYTES = 512 << 20
_MOST_ENCODED_ROWS = 64


def dense_blocks(column: Column) -> Rows | None:
    """Each row's block, numbered from 0 in order of first appearance. None if no two rows share one."""
    if (
        len(column) == 0
        or column.blocks(np.linspace(0, len(column) - 1, min(len(column), 4096), dtype=np.int64)) is None
    ):
        return None
    numbers = column.blocks(np.arange(len(column), dtype=np.int64))
    assert numbers is not None
    starts = np.concatenate([[0], np.flatnonzero(numbers[1:] != numbers[:-1]) + 1])
    _, first, inverse = np.unique(numbers[starts], return_index=True, return_inverse=True)
    dense: Rows = np.argsort(np.argsort(first))[inverse]
    return np.repeat(dense, np.diff(starts, append=len(numbers)))


def runs(columns: Collection[Column]) -> list[Rows]:
    """Cut the rows into runs of a few megabytes that keep the costliest column's blocks whole."""
    length = len(next(iter(columns)))
    row_bytes = max(1, sum(column.row_bytes() for column in columns))
    size = max(1, _RUN_BYTES // row_bytes)
    if any(column.encoded for column in columns):
        size = min(size, _MOST_ENCODED_ROWS)
    by_cost = sorted(columns, key=lambda column: -column.row_bytes())
    blocks = next((found for found in map(dense_blocks, by_cost) if found is not None), None)
    if blocks is None:
        return [np.arange(start, min(start + size, length)) for start in range(0, length, size)]
    order = np.argsort(blocks, kind="stable")
    ends = np.cumsum(np.bincount(blocks))
    found, start = [], 0
    while start < length:
        stop = int(ends[np.searchsorted(ends, min(start + size, length))])
        stop = min(stop, start + max(1, _MOST_RUN_BYTES // row_bytes))
        found.append(order[start:stop])
        start = stop
    return found


def scan(columns: Collection[Column], work: Callable[[Rows], T], description: str) -> Iterator[tuple[Rows, T]]:
    """Call `work` on threads for each run of rows, and yield the runs with their results in a fixed order."""
    todo = deque(runs(columns))
    run_bytes = max(map(len, todo), default=0) * sum(column.row_bytes() for column in columns)
    threads = max(1, min(core_share(), 2 * _MOST_RUN_BYTES // max(1, run_bytes)))
    pending: deque[tuple[Rows, Future[T]]] = deque()
    with ThreadPoolExecutor(threads, "batchwell-scan") as pool, progress(description, sum(map(len, todo))) as advance:
        while todo or pending:
            while todo and len(pending) <= threads:
                rows = todo.popleft()
                pending.append((rows, pool.submit(work, rows)))
            rows, future = pending.popleft()
            yield rows, future.result()
            advance(len(rows))
