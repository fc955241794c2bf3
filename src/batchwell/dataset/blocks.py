"""Finds which rows of a column can only be decoded together, and passes over all rows in the order that this allows."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Collection, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, replace
from typing import TypeVar

import numpy as np

from batchwell._native.arrays import Rows, offsets_of, part_at
from batchwell._native.hashing import digest
from batchwell._native.threads import core_share
from batchwell.dataset.column import PLANNING_BYTES, Column, ranges_of
from batchwell.dataset.rows import Selection, as_array, look_up, rows_of_runs, selection_digest
from batchwell.dataset.views import unwrap
from batchwell.errors import DataError
from batchwell.io.fetching import AHEAD_BYTES, FetchAhead
from batchwell.io.progress import progress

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
    # How they came about, for a saved state: the field that is stored so, and how many rows were joined into a run.
    field: str | None = None
    run_rows: int = 1

    @classmethod
    def even(cls, length: int, size: int) -> Blocks:
        """Return blocks of `size` consecutive rows."""
        edges = np.append(np.arange(0, length, size), length)
        return cls(range(length), edges, edges, np.arange(len(edges) - 1), run_rows=size)

    def cut(self, longest: int) -> Blocks:
        """Return the blocks in pieces of at most `longest` rows, if each is one run."""
        if not isinstance(self.rows, range) or self.largest <= longest:
            return self
        edges = cut_pieces(self.edges, longest)
        return Blocks(self.rows, edges, edges, np.arange(len(edges) - 1))

    def __len__(self) -> int:
        return len(self.edges) - 1

    @property
    def largest(self) -> int:
        return int(np.diff(self.edges).max())

    def rows_in(self, start: int, stop: int) -> Rows:
        """Return the rows at these places in block order."""
        return as_array(self.rows[start:stop])

    def rows_of(self, blocks: Rows) -> Rows:
        """Return all the rows of some blocks."""
        return look_up(self.rows, rows_of_runs(self.edges[blocks], self.edges[blocks + 1] - self.edges[blocks]))

    def holding(self, rows: Rows) -> Rows:
        """Return the block of each row."""
        return self.run_blocks[part_at(self.run_edges, rows)]

    def digest(self) -> str:
        return digest(selection_digest(self.rows), self.edges)


def cut_pieces(edges: Rows, longest: int) -> Rows:
    """Add edges so that no piece is longer than `longest`."""
    long = np.flatnonzero(np.diff(edges) > longest)
    if not len(long):
        return edges
    return np.sort(np.concatenate([edges, *(np.arange(edges[at] + longest, edges[at + 1], longest) for at in long)]))


def merge_pieces(edges: Rows, longest: int) -> Rows:
    """Drop edges, to join neighbouring pieces while they stay within `longest`."""
    kept = [0]
    while kept[-1] < len(edges) - 1:
        reach = int(part_at(edges, edges[kept[-1]] + longest))
        kept.append(max(reach, kept[-1] + 1))
    return edges[kept]


def in_runs(column: Column, name: str, stored: Blocks | None, run_rows: int) -> Blocks | None:
    """Return the field `name` in runs of about `run_rows` neighbours, which keep its `stored` blocks whole."""
    selection = unwrap(column)[1]
    if run_rows < 2:
        runs = stored
    elif stored is not None:
        edges = merge_pieces(stored.edges, run_rows)
        run_blocks = part_at(edges, stored.edges[stored.run_blocks])
        runs = Blocks(stored.rows, edges, stored.run_edges, run_blocks)
    elif isinstance(selection, range) and selection.step == 1:
        runs = Blocks.even(len(column), run_rows)
    else:
        runs = numbered_blocks(len(column), lambda rows: look_up(selection, rows) // run_rows)
    return runs and replace(runs, field=name, run_rows=max(1, run_rows))


def blocks_of(column: Column) -> Blocks | None:
    """Return the column's blocks, or None if every row can be read alone."""
    if (edges := column.block_edges()) is not None:
        return Blocks(range(len(column)), edges, edges, np.arange(len(edges) - 1))
    return numbered_blocks(len(column), column.blocks) if column.stored_layout().has_blocks else None


def numbered_blocks(length: int, numbers_of: Callable[[Rows], Rows | None]) -> Blocks | None:
    """Return the blocks that a function such as `Column.blocks` gives."""
    starts: list[Selection] = []
    numbers: list[Rows | None] = []
    for first in range(0, length, _PART_ROWS):
        part = numbers_of(np.arange(first, min(first + _PART_ROWS, length), dtype=np.int64))
        if part is not None:
            changes = np.concatenate([[0], np.flatnonzero(part[1:] != part[:-1]) + 1])
            starts.append(changes + first)
            numbers.append(part[changes])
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
    return Blocks(np.argsort(by_row, kind="stable"), offsets_of(np.bincount(by_row)), run_edges, run_blocks)


T = TypeVar("T")

_RUN_BYTES = 8 << 20
_MOST_RUN_BYTES = 512 << 20
# The size of an encoded row is only a guess, and says still less about that of its samples.
_MOST_ENCODED_ROWS, _MOST_DECODED_ROWS = 1024, 64


def _runs(columns: Collection[Column], decodes: bool) -> list[Rows]:
    """Cut the rows into runs of a few megabytes that keep the costliest column's blocks whole."""
    length = len(next(iter(columns)))
    row_bytes = PLANNING_BYTES + sum(column.row_bytes() for column in columns)
    size = max(1, _RUN_BYTES // row_bytes)
    if any(column.encoded for column in columns):
        size = min(size, _MOST_DECODED_ROWS if decodes else _MOST_ENCODED_ROWS)
    by_cost = sorted(columns, key=lambda column: -column.row_bytes())
    blocks = next((blocks for blocks in map(blocks_of, by_cost) if blocks is not None), None)
    if blocks is None:
        return [np.arange(start, min(start + size, length)) for start in range(0, length, size)]
    runs = []
    start = 0
    decoded_bytes = max(row_bytes, sum(column.fixed_bytes for column in columns))
    while start < length:
        stop = int(blocks.edges[np.searchsorted(blocks.edges, min(start + size, length))])
        stop = min(stop, start + max(1, _MOST_RUN_BYTES // decoded_bytes))
        runs.append(blocks.rows_in(start, stop))
        start = stop
    return runs


def scan(
    columns: Collection[Column], work: Callable[[Rows], T], description: str, *, decodes: bool = True
) -> Iterator[tuple[Rows, T]]:
    """Call `work` on threads for each run of rows, and yield the runs with their results in a fixed order."""
    runs = _runs(columns, decodes)
    remote = [column for column in columns if column.is_remote()]
    if len(runs) == 1 and not remote:
        with progress(description, len(runs[0])) as advance:
            yield runs[0], work(runs[0])
            advance(len(runs[0]))
        return
    run_bytes = max(map(len, runs), default=0) * sum(column.row_bytes() for column in columns)
    threads = max(1, min(core_share(), 2 * _MOST_RUN_BYTES // max(1, run_bytes)))
    ahead = FetchAhead(lambda run: ranges_of(remote, runs[run]), len(runs) if remote else 0, AHEAD_BYTES)

    def work_on(run: int) -> T:
        with ahead.reading(range(run, run + 1)):
            return work(runs[run])

    pool = ThreadPoolExecutor(threads, "batchwell-scan")
    pending = deque[Future[T]]()
    try:
        with progress(description, sum(map(len, runs))) as advance:
            for run, rows in enumerate(runs):
                while len(pending) <= threads and run + len(pending) < len(runs):
                    pending.append(pool.submit(work_on, run + len(pending)))
                yield rows, pending.popleft().result()
                advance(len(rows))
    finally:
        ahead.close()
        # After Ctrl-C, a thread may be waiting for a server that has stalled.
        pool.shutdown(wait=not remote, cancel_futures=True)


def _halves(rows: Rows) -> Sequence[Rows]:
    return np.array_split(rows, 2) if len(rows) > 1 else ()


def _drop_tracebacks(error: BaseException | None) -> None:
    """Free the frames of an error and of those that led to it, which hold the buffers of the work that failed."""
    if error is not None and error.__traceback__ is not None:
        error.__traceback__ = None
        _drop_tracebacks(error.__cause__)
        _drop_tracebacks(error.__context__)


def bad_rows(
    rows: Rows, work: Callable[[Rows], object], divide: Callable[[Rows], Sequence[Rows]] = _halves
) -> Iterator[tuple[Rows, DataError]]:
    """Call `work` on `rows`, and again on their parts wherever it raises DataError. Yield what cannot be divided."""
    try:
        work(rows)
    except DataError as caught:
        error = caught
        _drop_tracebacks(error)
    else:
        return
    parts = divide(rows)
    if not parts:
        yield rows, error
    for part in parts:
        yield from bad_rows(part, work, divide)
