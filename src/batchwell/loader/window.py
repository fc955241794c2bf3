"""Holds decoded rows from when their block is read until their turn comes."""

from __future__ import annotations

import itertools
import threading
from collections.abc import Mapping
from concurrent.futures import Future, ThreadPoolExecutor

import numpy as np

from batchwell.dataset.column import Column
from batchwell.errors import DataError
from batchwell.loader.prefetch import Stopped
from batchwell.loader.store import Store
from batchwell.order.schedule import Schedule
from batchwell.storage.buffers import BufferPool
from batchwell.storage.context import ReadContext
from batchwell.storage.types import Array, Values

_Load = tuple[dict[str, Values], ReadContext]


class Window:
    """Follows a schedule. With `threads`, the next load is decoded while the rows in the window are given out."""

    def __init__(self, columns: Mapping[str, Column], schedule: Schedule, threads: int, pool: BufferPool) -> None:
        self._schedule = schedule
        self._store = Store(columns, schedule.capacity)
        # For each turn, the slot that holds its row; before that, `~load` of the load that will bring it.
        self._places = np.empty_like(schedule.turns)
        for load, (start, stop) in enumerate(itertools.pairwise(schedule.edges.tolist())):
            self._places[schedule.turns[start:stop]] = ~load
        self._free = np.arange(schedule.capacity)[::-1].copy()
        self._free_count = schedule.capacity
        self._admitted = 0
        self._turn, self._step = schedule.first_turn, 0
        self._threads = threads
        self._pool = pool
        self._reader = ThreadPoolExecutor(1, "batchwell-window") if threads else None
        self._ahead: Future[_Load] | None = None
        self._closed = False
        self._changed = threading.Condition()

    def take(self, step: int, count: int, context: ReadContext) -> dict[str, Values]:
        """The next `count` rows, once every earlier step has taken its own.

        Gives nothing if one of their blocks is damaged, so that a plain read can tell which rows it affects.
        """
        with self._changed:
            while not (self._closed or self._step == step):
                self._changed.wait(0.05)
            if self._closed:
                raise Stopped
            try:
                return self._take(count, context) if count else {}
            finally:
                self._step += 1
                self._turn += count
                self._changed.notify_all()

    def _take(self, count: int, context: ReadContext) -> dict[str, Values]:
        turns = slice(self._turn, self._turn + count)
        needed = np.maximum.accumulate(~self._places[turns])
        batch, done, whole = self._store.blank(count, context), 0, True
        while True:
            ready = int(np.searchsorted(needed, self._admitted))
            slots = self._places[turns][done:ready].astype(np.int64)
            slots = slots[slots >= 0]
            whole &= len(slots) == ready - done
            self._store.copy_out(slots, batch, done)
            self._free[self._free_count : self._free_count + len(slots)] = slots
            self._free_count += len(slots)
            if ready == count:
                return batch if whole else {}
            if self._closed:
                raise Stopped
            done = ready
            self._admit(context)

    def _turns_of(self, load: int) -> Array:
        schedule = self._schedule
        turns = schedule.turns[schedule.edges[load] : schedule.edges[load + 1]]
        return turns[turns >= schedule.first_turn]

    def _read(self, load: int) -> _Load:
        context = ReadContext(self._pool, max(1, self._threads))
        rows = self._schedule.rows[self._turns_of(load)].astype(np.int64)
        try:
            return self._store.read(rows, context) if len(rows) else {}, context
        except DataError:
            return {}, context

    def _admit(self, context: ReadContext) -> None:
        batch, own = self._ahead.result() if self._ahead else self._read(self._admitted)
        context.absorb(own)
        if batch:
            turns = self._turns_of(self._admitted)
            self._free_count -= len(turns)
            self._places[turns] = slots = self._free[self._free_count : self._free_count + len(turns)].copy()
            self._store.put(slots, batch)
        self._admitted += 1
        # Its buffer must be free before the next load asks for one.
        self._ahead = None
        del batch, own
        if self._reader and self._admitted < len(self._schedule.edges) - 1:
            self._ahead = self._reader.submit(self._read, self._admitted)

    def close(self, wait: bool) -> None:
        """Turn away the steps still to come."""
        self._closed = True
        if self._reader:
            self._reader.shutdown(wait, cancel_futures=True)
