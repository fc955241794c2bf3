"""Runs threads that work some steps ahead, and gives their results in order."""

from __future__ import annotations

import math
import os
import threading
import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from queue import SimpleQueue
from typing import Generic, TypeVar

from batchwell._native.arrays import ceil_div

T = TypeVar("T")

# By default, the batches that are made ahead take about this much memory at most.
_AHEAD_BYTES = 1 << 30
# Small batches are made several to a job, until the job is long enough for its Python not to matter, or this large.
_JOB_SECONDS, JOB_BYTES, _MOST_JOB_STEPS = 0.016, 64 << 20, 32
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

    def observe(self, steps: int, seconds: float, size: int) -> bool:
        """Learn from a job that made `steps` whole batches of `size` bytes in all. Tell whether jobs change size."""
        self.batch_bytes, before = size // steps, self.steps
        if self.job_bytes and self.prefetch is None:
            room = min(self.job_bytes, _AHEAD_BYTES // (self.workers + 2))
            fitting, quick = room / max(size, 1) * steps, _JOB_SECONDS / max(seconds, 1e-6) * steps
            wanted = 2 ** int(math.log2(max(1, min(fitting, quick, _MOST_JOB_STEPS))))
            # The size changes seldom, so that buffers can be used again.
            if wanted > before or fitting < before or 8 * quick < before:
                self.steps = wanted
        return self.steps != before


class _Job(Generic[T]):
    def __init__(self, steps: range) -> None:
        self.steps = steps
        # An error follows the results of the steps before its own.
        self.results: list[T] = []
        self.error: BaseException | None = None
        self.done = threading.Lock()
        self.done.acquire()


def _work(
    make: Callable[[int, range, list[T]], None], worker: int, queue: SimpleQueue[_Job[T] | None], stop: threading.Event
) -> None:
    while job := queue.get():
        try:
            if stop.is_set():
                raise Stopped
            make(worker, job.steps, job.results)
        except BaseException as error:
            job.error = error
        job.done.release()
        # Holding it while waiting for the next would keep the batch's buffer from being reused.
        del job


class Prefetcher(Generic[T]):
    """Has `make(worker, steps, results)` add a result for each of `count` steps. Jobs start in order."""

    def __init__(self, make: Callable[[int, range, list[T]], None], count: int, pace: Pace) -> None:
        self._make, self._count, self._pace, self._asked = make, count, pace, 0
        self._started, self._steps = 0, 1
        self._queue: SimpleQueue[_Job[T] | None] = SimpleQueue()
        self._pending: deque[_Job[T]] = deque()
        self._ready: deque[T] = deque()
        self._stop = threading.Event()
        self._process = os.getpid()
        self._threads: list[threading.Thread] = []

    def ask(self) -> None:
        """Start as many jobs as the pace allows."""
        pace = self._pace
        while self._asked < self._count and len(self._pending) < pace.jobs:
            if self._started % pace.workers == 0:
                # Each round has an equal job for every worker, so that they finish together.
                left = self._count - self._asked
                rounds = ceil_div(left, pace.steps * pace.workers)
                self._steps = ceil_div(left, rounds * pace.workers)
            steps, self._started = min(self._steps, self._count - self._asked), self._started + 1
            self._pending.append(job := _Job[T](range(self._asked, self._asked + steps)))
            self._queue.put(job)
            self._asked += steps
            if len(self._threads) < min(pace.workers, len(self._pending)):
                arguments = (self._make, len(self._threads), self._queue, self._stop)
                self._threads.append(
                    threading.Thread(target=_work, args=arguments, name="batchwell-worker", daemon=True)
                )
                self._threads[-1].start()

    def next(self) -> T:
        """Wait for the next step's result, or raise its error."""
        if os.getpid() != self._process:
            raise RuntimeError(
                "This iteration began before the process forked, and has no workers here. Start a new one."
            )
        while not self._ready:
            job = self._pending[0]
            # The timeout lets Ctrl-C through on every platform.
            while not job.done.acquire(timeout=0.25):
                if self._stop.is_set():
                    raise Stopped
            self._ready.extend(job.results)
            job.results = []
            if job.error is None:
                self._pending.popleft()
                self.ask()
            elif self._ready:
                job.done.release()
            else:
                error, job.error = job.error, None
                try:
                    raise error
                finally:
                    del error
        return self._ready.popleft()

    def peek(self) -> T | None:
        """Return the next step's result if it is there already, without taking it."""
        coming = self._ready or (self._pending[0].results if self._pending else ())
        return coming[0] if coming else None

    def stop(self, deadline: float) -> None:
        """Start no more jobs, and wait for those under way until `deadline` on the monotonic clock."""
        self._stop.set()
        for _ in self._threads:
            self._queue.put(None)
        for thread in self._threads:
            if thread.is_alive() and thread is not threading.current_thread():
                thread.join(max(0.0, deadline - time.monotonic()))
