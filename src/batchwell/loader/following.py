"""Has a cache follow a plan: it loads a block ahead of its first use, and frees each row when it is delivered."""

from __future__ import annotations

import contextlib
import contextvars
import functools
import time
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from dataclasses import dataclass, field

import numpy as np

from batchwell._native.arrays import Array, Rows, Values
from batchwell._native.buffers import BufferPool, release_freed_memory
from batchwell.dataset.blocks import Blocks
from batchwell.dataset.column import Column, ranges_of
from batchwell.errors import DataError
from batchwell.io.context import ReadContext
from batchwell.io.fetching import FetchAhead
from batchwell.io.store import Range
from batchwell.loader.cache import Cache, Salvage
from batchwell.loader.prefetch import Stopped
from batchwell.loader.schedule import Schedule, first_schedule, whole_schedule

_MOST_READERS = 4
# Once the rows turn out larger than was thought, the rest is planned for this share of those that did fit.
_SHARE_AFTER_OVERFLOW = 0.75

# Each column's batch, or none if a block is damaged, and what reading them cost.
_Load = tuple[list[Values], ReadContext]


def loads_ahead(threads: int, is_remote: bool) -> int:
    """Return how many loads are being read, or wait to be let in, beside those in the cache."""
    return 2 * min(threads, _MOST_READERS) if is_remote else min(threads, 1)


@dataclass
class Allowance:
    """What following a plan may take: `room` rows, of which those whose shapes vary take `most_bytes` at most.

    It lasts from one iteration to the next, with the memory of `loads` and `slots`.
    """

    room: int
    most_bytes: int
    ahead_bytes: int
    threads: int
    loads: BufferPool
    slots: BufferPool | None
    salvage: Salvage = field(default_factory=Salvage)

    def overflowed(self, rows: int, size: int) -> None:
        """Learn that `rows` rows took `size` bytes."""
        self.room = max(2, min(self.room, int(rows * self.most_bytes / size * _SHARE_AFTER_OVERFLOW)))


def _ranges_of_load(columns: Sequence[Column], schedule: Schedule, load: int) -> Iterable[Range]:
    return ranges_of(columns, schedule.rows_of(load))


class _Stretch:
    """The cache of one schedule, whose cells are its turns, and the loads that are under way for it."""

    def __init__(self, columns: Sequence[Column], schedule: Schedule, allowance: Allowance) -> None:
        self.schedule, self._columns, self._allowance = schedule, columns, allowance
        self.cache = Cache(columns, len(schedule.rows), schedule.capacity, allowance.slots)
        self.is_damaged = np.zeros(len(schedule.rows), bool)
        # The turns of failed loads whose blocks have yet to be tried one by one.
        self.untried: Rows = np.zeros(0, np.int64)
        self.turn = self.loaded = 0
        self.ahead: deque[Future[_Load]] = deque()
        self.load_count = len(schedule.edges) - 1
        # It must not refer to the stretch, which would then wait for the collector to be freed.
        ranges = functools.partial(_ranges_of_load, columns, schedule)
        self.fetching = FetchAhead(ranges, self.load_count if allowance.ahead_bytes else 0, allowance.ahead_bytes)

    def read(self, load: int, threads: int) -> _Load:
        context = ReadContext(self._allowance.loads, threads)
        rows = self.schedule.rows_of(load)
        try:
            with self.fetching.reading(range(load, load + 1)):
                return [column.read(rows, context) for column in self._columns], context
        except DataError:
            return [], context


class Follower:
    """Gives some columns' rows in the order of `stretches`, for one iteration and to one thread at a time.

    A stretch whose waiting rows fit in the allowance has each block decoded once. Any other is cut into parts that
    fit, and a block is decoded once for each. So rows in stored order are decoded about once, and a full shuffle of
    ten times the memory about ten times. With threads, the next load is decoded while the rows are given out.
    """

    def __init__(
        self, columns: Sequence[Column], blocks: Blocks, stretches: Iterator[Array], allowance: Allowance
    ) -> None:
        self._columns, self._blocks, self._stretches, self._allowance = columns, blocks, stretches, allowance
        self._stretch: _Stretch | None = None
        # What is left of a stretch that is being given in parts.
        self._rest: Array = np.zeros(0, np.int64)
        # The most rows that a stretch which did not fit has decoded for each that it gave.
        self.decodes_per_row = 0.0
        threads, is_remote = allowance.threads, bool(allowance.ahead_bytes)
        # A remote load is a wait and then work, so several are under way, each on a core of its own.
        readers = min(threads, _MOST_READERS if is_remote else 1)
        self._readers = ThreadPoolExecutor(readers, "batchwell-reader") if threads else None
        self._threads = max(1, threads // max(1, readers))
        self._most_ahead = loads_ahead(threads, is_remote)
        self._is_closed = False

    def _next_stretch(self) -> _Stretch:
        self._stretch, room, schedule = None, self._allowance.room, None
        # A short rest would have its blocks decoded once more for its sake.
        if len(self._rest) < room and (coming := next(filter(len, self._stretches), None)) is not None:
            self._rest = np.concatenate([self._rest, coming]) if len(self._rest) else coming
            schedule = whole_schedule(self._rest, self._blocks, room)
        if schedule is None:
            schedule = first_schedule(self._rest, self._blocks, room)
            # The last few rows of a stretch tell nothing.
            if len(schedule.rows) < len(self._rest):
                self.decodes_per_row = max(self.decodes_per_row, schedule.decoded_rows / len(schedule.rows))
        self._rest = self._rest[len(schedule.rows) :]
        self._stretch = _Stretch(self._columns, schedule, self._allowance)
        if self._stretch.cache.varies:
            # Each stretch would otherwise add a cache's worth of small allocations to the process.
            release_freed_memory()
        return self._stretch

    def take(self, count: int, context: ReadContext) -> list[Values] | None:
        """Return each column's batch of the next `count` rows, or None if one of their blocks is damaged.

        The intact ones among them are then left in the allowance's `salvage`.
        """
        batches: list[Values] = []
        intact_rows: list[Array] = []
        done = filled = 0
        self._allowance.salvage.cache = None
        while done < count:
            if self._is_closed:
                raise Stopped
            if self._stretch is None or self._stretch.turn == len(self._stretch.schedule.rows):
                self._next_stretch()
            assert self._stretch is not None
            batches = batches or [self._stretch.cache.blank(at, count, context) for at in range(len(self._columns))]
            given, rows = self._give(self._stretch, batches, filled, count - done, context)
            done, filled = done + given, filled + len(rows)
            intact_rows.append(rows)
        if filled == count:
            return batches
        self._allowance.salvage.keep(self._columns, np.concatenate(intact_rows), batches)
        return None

    def _give(
        self, stretch: _Stretch, batches: list[Values], start: int, most: int, context: ReadContext
    ) -> tuple[int, Array]:
        """Give up the next rows as far as they are loaded, and then make a load if more are wanted.

        Return how many turns that took, and the rows that were intact.
        """
        turns = np.arange(stretch.turn, min(stretch.turn + most, len(stretch.schedule.rows)))
        if len(stretch.untried):
            self._load_alone(stretch, turns, context)
        is_damaged = stretch.is_damaged[stretch.turn : stretch.turn + len(turns)]
        is_ready = stretch.cache.holds(turns) | is_damaged
        ready = len(turns) if is_ready.all() else int(is_ready.argmin())
        intact = turns[:ready][~is_damaged[:ready]] if is_damaged.any() else turns[:ready]
        for column, batch in enumerate(batches):
            stretch.cache.copy(column, intact, batch, start, is_last_use=True)
        stretch.cache.free(intact)
        stretch.turn += ready
        if ready < len(turns):
            self._load(stretch, context)
        return ready, stretch.schedule.rows[intact]

    def _load_alone(self, stretch: _Stretch, due: Rows, context: ReadContext) -> None:
        """Load one by one the blocks of a failed load that some turns need, as most of them may be intact."""
        stretch.untried = untried = stretch.untried[stretch.untried >= stretch.turn]
        rows = stretch.schedule.rows[untried].astype(np.int64)
        blocks = self._blocks.holding(rows)
        for block in np.unique(blocks[untried <= due[-1]]):
            turns, load_context = untried[blocks == block], ReadContext(threads=self._threads)
            stretch.untried = np.setdiff1d(stretch.untried, turns, assume_unique=True)
            try:
                stretch.cache.put(turns, [column.read(rows[blocks == block], load_context) for column in self._columns])
            except DataError:
                # The source may be out of reach altogether, and then each further try would delay the error.
                return
            finally:
                context.add_counts(load_context)
            stretch.is_damaged[turns] = False

    def _load(self, stretch: _Stretch, context: ReadContext) -> None:
        waiting = int(stretch.schedule.edges[stretch.loaded]) - stretch.turn
        if stretch.cache.bytes > self._allowance.most_bytes and waiting > 1 and self._allowance.room > 2:
            self._allowance.room -= 1
            self._allowance.overflowed(waiting, stretch.cache.bytes)
            self._rest = np.concatenate([stretch.schedule.rows[stretch.turn :], self._rest])
            self._stretch = None
            self._abandon(stretch)
            return
        if self._most_ahead > 1:
            self._read_ahead(stretch)
        # A load is abandoned when the main thread ends, but another thread of the program may still want it.
        is_read = stretch.ahead and stretch.ahead[0].exception() is None
        batches, load_context = stretch.ahead[0].result() if is_read else stretch.read(stretch.loaded, self._threads)
        if stretch.ahead:
            stretch.ahead.popleft()
        context.add_counts(load_context)
        turns = stretch.schedule.turns_of(stretch.loaded)
        if batches:
            stretch.cache.put(turns, batches)
        else:
            stretch.is_damaged[turns] = True
            stretch.untried = np.append(stretch.untried, turns)
        stretch.loaded += 1
        # Its buffer must be free before the next load asks for one.
        del batches, load_context
        self._read_ahead(stretch)

    def _read_ahead(self, stretch: _Stretch) -> None:
        loads = range(stretch.loaded + len(stretch.ahead), min(stretch.loaded + self._most_ahead, stretch.load_count))
        # The readers refuse work once the iteration or the interpreter is ending.
        with contextlib.suppress(RuntimeError):
            for load in loads:
                assert self._readers is not None
                stretch.ahead.append(
                    self._readers.submit(contextvars.copy_context().run, stretch.read, load, self._threads)
                )

    def _abandon(self, stretch: _Stretch) -> list[Future[_Load]]:
        """Stop reading ahead for a stretch, and return the loads that are past stopping."""
        stretch.fetching.close()
        return [load for load in stretch.ahead.copy() if not load.cancel()]

    def close(self, deadline: float) -> None:
        """Turn away the steps still to come, and wait for a load under way until `deadline` on the monotonic clock."""
        self._is_closed, stretch = True, self._stretch
        running = self._abandon(stretch) if stretch else []
        if self._readers:
            self._readers.shutdown(False, cancel_futures=True)
            if not wait(running, max(0.0, deadline - time.monotonic())).not_done:
                self._readers.shutdown(time.monotonic() < deadline)
