"""Holds decoded rows from when their block is read until their turn comes."""

from __future__ import annotations

import contextlib
import contextvars
import functools
import itertools
import threading
import time
from collections import deque
from collections.abc import Iterable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor, wait

import numpy as np

from batchwell._native.arrays import Array, Rows, Values
from batchwell._native.buffers import BufferPool, release_freed_memory
from batchwell.dataset.column import Column, ranges_of
from batchwell.errors import DataError
from batchwell.io.context import ReadContext
from batchwell.io.fetching import FetchAhead
from batchwell.io.store import Range
from batchwell.loader.cache import Slots
from batchwell.loader.prefetch import Stopped
from batchwell.order.plan import Schedule

_MOST_READERS = 4

_Load = tuple[dict[str, Values], ReadContext]


def loads_ahead(threads: int, is_remote: bool) -> int:
    """Return how many loads are read, or wait to be let in, beside those in a window."""
    return 2 * min(threads, _MOST_READERS) if is_remote else min(threads, 1)


def _turns_of(schedule: Schedule, load: int) -> Array:
    turns = schedule.turns[schedule.edges[load] : schedule.edges[load + 1]]
    return turns[turns >= schedule.first_turn]


def _rows_of(schedule: Schedule, load: int) -> Rows:
    return schedule.rows[_turns_of(schedule, load)].astype(np.int64)


def _ranges_of_load(columns: Mapping[str, Column], schedule: Schedule, load: int) -> Iterable[Range]:
    return ranges_of(columns.values(), _rows_of(schedule, load))


class ShuffleWindow:
    """A window follows a schedule. With `threads`, it decodes the next load while its rows are given out."""

    def __init__(
        self,
        columns: Mapping[str, Column],
        schedule: Schedule,
        threads: int,
        pool: BufferPool,
        slots: BufferPool | None,
        ahead_bytes: int,
    ) -> None:
        """Take the memory of the loads from `pool`, and that of the window itself from `slots`, if that is given.

        Up to `ahead_bytes` of the coming loads are fetched from URLs.
        """
        self._schedule = schedule
        self._columns = columns
        self._slots = {name: Slots(column, schedule.capacity, slots) for name, column in columns.items()}
        if any(held.is_list for held in self._slots.values()):
            # Each pass would otherwise add a window's worth of small allocations to the process.
            release_freed_memory()
        # For each turn, the slot that holds its row; before that, `~load` of the load that will bring it.
        self._places = np.empty_like(schedule.turns)
        for load, (start, stop) in enumerate(itertools.pairwise(schedule.edges.tolist())):
            self._places[schedule.turns[start:stop]] = ~load
        self._free = np.arange(schedule.capacity)[::-1].copy()
        self._free_count = schedule.capacity
        self._admitted = 0
        self._turn, self._step = schedule.first_turn, 0
        # A remote load is a wait and then work, so several are under way, each on a core of its own.
        self._readers = min(threads, _MOST_READERS) if ahead_bytes else min(threads, 1)
        self._threads, self._most_ahead = threads // max(1, self._readers), loads_ahead(threads, bool(ahead_bytes))
        self._pool = pool
        self._reader = ThreadPoolExecutor(self._readers, "batchwell-window") if threads else None
        self._ahead: deque[Future[_Load]] = deque()
        loads = (len(schedule.edges) - 1) * bool(ahead_bytes)
        # It must not refer to the window, which would then wait for the collector to be freed.
        self._fetching = FetchAhead(functools.partial(_ranges_of_load, columns, schedule), loads, ahead_bytes)
        self._closed = False
        self._changed = threading.Condition()

    def take(self, steps: range, count: int, context: ReadContext) -> dict[str, Values]:
        """Return the `count` rows of some steps, once every earlier step has taken its own.

        If one of their blocks is damaged, this raises DataError, and later steps go on.
        """
        with self._changed:
            while not (self._closed or self._step == steps.start):
                self._changed.wait(0.05)
            if self._closed:
                raise Stopped
            try:
                return self._take(count, context) if count else {}
            finally:
                self._step = steps.stop
                self._turn += count
                self._changed.notify_all()

    def _take(self, count: int, context: ReadContext) -> dict[str, Values]:
        turns = slice(self._turn, self._turn + count)
        needed = np.maximum.accumulate(~self._places[turns])
        batch, done, whole = {name: held.blank(count, context) for name, held in self._slots.items()}, 0, True
        while True:
            ready = int(np.searchsorted(needed, self._admitted))
            slots = self._places[turns][done:ready].astype(np.int64)
            slots = slots[slots >= 0]
            whole &= len(slots) == ready - done
            for name, held in self._slots.items():
                held.copy_out(slots, batch[name], done)
            self._free[self._free_count : self._free_count + len(slots)] = slots
            self._free_count += len(slots)
            if ready == count and whole:
                return batch
            if ready == count:
                raise DataError("A block that holds a row of this batch is damaged.")
            if self._closed:
                raise Stopped
            done = ready
            self._admit(context)

    def _read(self, load: int) -> _Load:
        context, rows = ReadContext(self._pool, max(1, self._threads)), _rows_of(self._schedule, load)
        try:
            with self._fetching.reading(range(load, load + 1)):
                return {name: one.read(rows, context) for name, one in self._columns.items() if len(rows)}, context
        except DataError:
            return {}, context

    def _admit(self, context: ReadContext) -> None:
        if self._most_ahead > 1:
            self._start_loads()
        # A load is abandoned when the main thread ends, but another thread of the program may still want it.
        is_read = self._ahead and self._ahead[0].exception() is None
        batch, own = self._ahead[0].result() if is_read else self._read(self._admitted)
        if self._ahead:
            self._ahead.popleft()
        context.add_counts(own)
        if batch:
            turns = _turns_of(self._schedule, self._admitted)
            self._free_count -= len(turns)
            self._places[turns] = slots = self._free[self._free_count : self._free_count + len(turns)].copy()
            for name, held in self._slots.items():
                held.put(slots, batch[name])
        self._admitted += 1
        # Its buffer must be free before the next load asks for one.
        del batch, own
        self._start_loads()

    def _start_loads(self) -> None:
        stop = min(self._admitted + self._most_ahead, len(self._schedule.edges) - 1)
        # The reader refuses work once the pass or the interpreter is ending.
        with contextlib.suppress(RuntimeError):
            for load in range(self._admitted + len(self._ahead), stop):
                assert self._reader is not None
                self._ahead.append(self._reader.submit(contextvars.copy_context().run, self._read, load))

    def close(self, deadline: float) -> None:
        """Turn away the steps still to come, and wait for a load under way until `deadline` on the monotonic clock."""
        self._closed = True
        self._fetching.close()
        if self._reader:
            self._reader.shutdown(False, cancel_futures=True)
            running = [load for load in self._ahead.copy() if not load.cancelled()]
            if not wait(running, max(0.0, deadline - time.monotonic())).not_done:
                self._reader.shutdown(time.monotonic() < deadline)
