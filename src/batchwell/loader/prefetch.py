"""Runs threads that work some steps ahead, and gives their results in order."""

from __future__ import annotations

import math
import os
import threading
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass
from queue import Empty, SimpleQueue
from typing import Any, Generic, TypeAlias, TypeVar

from batchwell._native.arrays import ceil_div

T = TypeVar("T")

# By default, the batches that are made ahead take about this much memory at most.
_AHEAD_BYTES = 1 << 30
# Small batches are made several to a job, until the job is long enough for its Python not to matter, or this large.
_JOB_SECONDS, JOB_BYTES, _MOST_JOB_STEPS = 0.024, 64 << 20, 128
# Each sample of a list takes far more memory than its bytes, so a job's rows are bounded too. Batches that are only
# arrays may always be joined this many at a time.
_JOB_ROWS, _STEPS_OF_ARRAYS = 1 << 14, 32
# With no workers nothing waits for the GIL, and a job gains more from staying in the processor's cache.
_INLINE_JOB_BYTES = 4 << 20
_JOBS_BEFORE_THE_FIRST_SIZE = 4


class Stopped(Exception):
    """The workers were stopped before they had this result."""


@dataclass
class Pace:
    """Decides how far workers run ahead, from the batches seen so far. No batch's values depend on it.

    `prefetch` is the number of batches that the user asked for, if any. A job may make several, up to `job_bytes`.
    """

    workers: int
    prefetch: int | None
    job_bytes: int
    has_lists: bool = False
    batch_bytes: int | None = None
    steps: int = 1  # in a job

    @property
    def jobs(self) -> int:
        """How many jobs may be under way or waiting."""
        if self.prefetch is not None:
            return self.prefetch
        if self.batch_bytes is None:
            return min(self.workers + 2, _JOBS_BEFORE_THE_FIRST_SIZE)
        return max(2, min(self.workers + 2, _AHEAD_BYTES // max(1, self.batch_bytes * self.steps)))

    @property
    def threads(self) -> int:
        """How many threads a job may use. Where few batches fit, each gets the cores of the idle workers."""
        return max(1, self.workers // self.jobs)

    def observe(self, steps: int, rows: int, seconds: float, size: int) -> bool:
        """Learn from a job that made `steps` batches of `rows` each, and `size` bytes. Tell if jobs change size."""
        self.batch_bytes, before = size // steps, self.steps
        if self.job_bytes and self.prefetch is None:
            room = min(self.job_bytes, _AHEAD_BYTES // (self.workers + 2) if self.workers else _INLINE_JOB_BYTES)
            fitting, quick = room / max(size, 1) * steps, _JOB_SECONDS / max(seconds, 1e-6) * steps
            most = min(_MOST_JOB_STEPS, max(_JOB_ROWS // max(1, rows), 1 if self.has_lists else _STEPS_OF_ARRAYS))
            wanted = max(1, min(int(fitting), 2 ** int(math.log2(max(1, quick))), most))
            # The size changes seldom, so that buffers can be used again.
            if wanted > 1.2 * before or fitting < before or 8 * quick < before:
                self.steps = wanted
        return self.steps != before


class _Job(Generic[T]):
    def __init__(self, steps: range) -> None:
        self.steps, self.is_done = steps, False
        # An error follows the results of the steps before its own.
        self.results: list[T] = []
        self.error: BaseException | None = None


class Inbox:
    """Wakes the consuming thread when a job is done, and lets workers have calls made on that thread.

    Code that is called this way is never called twice at once, nor beside the training program. So it can use the
    global random generators, which that program draws from too.
    """

    def __init__(self) -> None:
        self._calls: SimpleQueue[tuple[Callable[[], Any], Future[Any]] | None] = SimpleQueue()
        self.is_closed = False

    def wake(self) -> None:
        """End the consuming thread's wait."""
        self._calls.put(None)

    def call(self, work: Callable[[], T]) -> T:
        """On a worker, return what `work` gives on the consuming thread."""
        future = Future[T]()
        self._calls.put((work, future))
        if self.is_closed:
            raise Stopped
        return future.result()

    def serve(self, seconds: float) -> None:
        """On the consuming thread, make the calls that are waiting. Wait up to `seconds` for news first."""
        while seconds or not self._calls.empty():
            try:
                waiting, seconds = self._calls.get(timeout=seconds), 0
            except Empty:
                return
            if waiting:
                self._make_call(*waiting)

    def _make_call(self, work: Callable[[], T], future: Future[T]) -> None:
        try:
            if not self.is_closed:
                future.set_result(work())
        except Exception as error:
            future.set_exception(error)
        finally:
            if not future.done():
                future.set_exception(Stopped())

    def close(self) -> None:
        """Turn away all calls."""
        self.is_closed = True
        self.serve(0)


Make: TypeAlias = Callable[[int, range, list[T]], None]


def _work(make: Make[T], worker: int, queue: SimpleQueue[_Job[T] | None], inbox: Inbox) -> None:
    while job := queue.get():
        try:
            if inbox.is_closed:
                raise Stopped
            make(worker, job.steps, job.results)
        except BaseException as error:
            job.error = error
        job.is_done = True
        # Holding it while waiting for the next would keep the batch's buffer from being reused.
        del job
        inbox.wake()


class Prefetcher(Generic[T]):
    """Has `make(worker, steps, results)` add a result for each of `count` steps. Jobs start in order.

    Until `start_threads` is called, the consuming thread makes each job itself.
    """

    def __init__(self, make: Make[T], count: int, pace: Pace, inbox: Inbox) -> None:
        self._make, self._count, self._pace, self._inbox = make, count, pace, inbox
        self._asked_steps, self._started_jobs, self._job_steps, self._workers = 0, 0, 1, 0
        self._queue: SimpleQueue[_Job[T] | None] = SimpleQueue()
        self._pending: deque[_Job[T]] = deque()
        self._ready: deque[T] = deque()
        self._process = os.getpid()
        self._threads: list[threading.Thread] = []

    def _next_job(self) -> _Job[T]:
        workers, left = max(1, self._workers), self._count - self._asked_steps
        if self._started_jobs % workers == 0:
            # Each round has an equal job for every worker, so that they finish together.
            rounds = ceil_div(left, self._pace.steps * workers)
            self._job_steps = ceil_div(left, rounds * workers)
        job: _Job[T] = _Job(range(self._asked_steps, self._asked_steps + min(self._job_steps, left)))
        self._asked_steps, self._started_jobs = job.steps.stop, self._started_jobs + 1
        self._pending.append(job)
        return job

    def start_threads(self) -> None:
        """Make the remaining steps ahead, on the pace's workers."""
        self._workers, self._started_jobs = self._pace.workers, 0
        self._start_jobs()

    def _start_jobs(self) -> None:
        while self._workers and self._asked_steps < self._count and len(self._pending) < self._pace.jobs:
            self._queue.put(self._next_job())
            if len(self._threads) < min(self._workers, len(self._pending)):
                arguments = self._make, len(self._threads), self._queue, self._inbox
                self._threads.append(threading.Thread(None, _work, "batchwell-worker", arguments, daemon=True))
                self._threads[-1].start()

    def _finished_job(self) -> _Job[T]:
        if not self._pending:
            job = self._next_job()
            try:
                self._make(0, job.steps, job.results)
            except Exception as error:
                job.error = error
            job.is_done = True
        job = self._pending[0]
        self._inbox.serve(0)
        while not job.is_done:
            # The timeout lets Ctrl-C through on every platform.
            self._inbox.serve(0.25)
            if self._inbox.is_closed:
                raise Stopped
        return job

    def take(self) -> deque[T]:
        """Return the results that are due, of which there is at least one, or raise the next step's error.

        The caller removes each as it uses it.
        """
        if os.getpid() != self._process:
            raise RuntimeError(
                "This iteration began before the process forked, and has no workers here. Start a new one."
            )
        while not self._ready:
            job = self._finished_job()
            self._ready.extend(job.results)
            job.results = []
            if job.error is None:
                self._pending.popleft()
                self._start_jobs()
            elif not self._ready:
                error, job.error = job.error, None
                try:
                    raise error
                finally:
                    del error
        return self._ready

    def peek(self) -> T | None:
        """Return the next step's result if it is there already, without taking it."""
        coming = self._ready or (self._pending[0].results if self._pending else ())
        return coming[0] if coming else None

    def stop(self, deadline: float) -> None:
        """Start no more jobs, and wait for those under way until `deadline` on the monotonic clock."""
        self._inbox.close()
        self._ready.clear()
        for _ in self._threads:
            self._queue.put(None)
        for thread in self._threads:
            if thread.is_alive() and thread is not threading.current_thread():
                thread.join(max(0.0, deadline - time.monotonic()))
