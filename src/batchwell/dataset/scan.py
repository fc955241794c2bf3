"""One parallel pass over every row, in the order that is cheapest to read."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Collection, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

import numpy as np

from batchwell.dataset.blocks import blocks_of
from batchwell.dataset.column import PLANNING_BYTES, Column
from batchwell.storage.machine import core_share
from batchwell.storage.progress import progress
from batchwell.storage.types import Rows

T = TypeVar("T")

_RUN_BYTES = 8 << 20
_MOST_RUN_BYTES = 512 << 20
_MOST_ENCODED_ROWS = 64


def runs(columns: Collection[Column]) -> list[Rows]:
    """Cut the rows into runs of a few megabytes that keep the costliest column's blocks whole."""
    length = len(next(iter(columns)))
    row_bytes = PLANNING_BYTES + sum(column.row_bytes() for column in columns)
    size = max(1, _RUN_BYTES // row_bytes)
    if any(column.encoded for column in columns):
        size = min(size, _MOST_ENCODED_ROWS)
    by_cost = sorted(columns, key=lambda column: -column.row_bytes())
    blocks = next((found for found in map(blocks_of, by_cost) if found is not None), None)
    if blocks is None:
        return [np.arange(start, min(start + size, length)) for start in range(0, length, size)]
    found, start = [], 0
    while start < length:
        stop = int(blocks.edges[np.searchsorted(blocks.edges, min(start + size, length))])
        stop = min(stop, start + max(1, _MOST_RUN_BYTES // row_bytes))
        found.append(blocks.rows_in(start, stop))
        start = stop
    return found


def scan(columns: Collection[Column], work: Callable[[Rows], T], description: str) -> Iterator[tuple[Rows, T]]:
    """Call `work` on threads for each run of rows, and yield the runs with their results in a fixed order."""
    waiting = deque(runs(columns))
    run_bytes = max(map(len, waiting), default=0) * sum(column.row_bytes() for column in columns)
    threads = max(1, min(core_share(), 2 * _MOST_RUN_BYTES // max(1, run_bytes)))
    pending: deque[tuple[Rows, Future[T]]] = deque()
    with (
        ThreadPoolExecutor(threads, "batchwell-scan") as pool,
        progress(description, sum(map(len, waiting))) as advance,
    ):
        while waiting or pending:
            while waiting and len(pending) <= threads:
                rows = waiting.popleft()
                pending.append((rows, pool.submit(work, rows)))
            rows, future = pending.popleft()
            yield rows, future.result()
            advance(len(rows))
