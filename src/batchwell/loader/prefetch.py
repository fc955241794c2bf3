"""Runs threads that work a few steps ahead, and gives their results in order."""

from __future__ import annotations

import os
import threading
import time
from collections import deque
from collections.abc import Callable
from queue import SimpleQueue
from typing import Any, Generic, TypeVar

T = TypeVar("T")


class Stopped(Exception):
    """The workers were stopped before they had this result."""


class _Slot:
    def __init__(self, step: int) -> None:
        self.step = step
        self.result: Any = None
        self.error: BaseException | None = None
        self.done = threading.Lock()
        self.done.acquire()


def _work(
    make: Callable[[int, int], Any], worker: int, queue: SimpleQueue[_Slot | None], stop: threading.Event
) -> None:
    while slot := queue.get():
        try:
            if stop.is_set():
                raise Stopped
            slot.result = make(worker, slot.step)
        except BaseException as error:
            slot.error = error
        slot.done.release()
        # Holding it while waiting for the next would keep the batch's buffer from being reused.
        del slot


class Prefetcher(Generic[T]):
    """A prefetcher runs `make(worker, step)` for each of `count` steps. Steps start in order."""

    def __init__(self, make: Callable[[int, int], T], count: int, workers: int, ahead: int) -> None:
        self._count, self._asked = count, 0
        self._queue: SimpleQueue[_Slot | None] = SimpleQueue()
        self._pending: deque[_Slot] = deque()
        self._stop = threading.Event()
        self._process = os.getpid()
        self._threads = [
            threading.Thread(
                target=_work, args=(make, n, self._queue, self._stop), name="batchwell-worker", daemon=True
            )
            for n in range(min(workers, count, ahead))
        ]
        for _ in range(ahead):
            self._ask()

    def start(self) -> None:
        for thread in self._threads:
            thread.start()

    def _ask(self) -> None:
        if self._asked < self._count:
            self._pending.append(slot := _Slot(self._asked))
            self._queue.put(slot)
            self._asked += 1

    def next(self) -> T:
        if os.getpid() != self._process:
            raise RuntimeError("This pass began before the process forked, and has no workers here. Start a new one.")
        slot = self._pending.popleft()
        # The timeout lets Ctrl-C through on every platform.
        while not slot.done.acquire(timeout=0.25):
            if self._stop.is_set():
                raise Stopped
        if slot.error is not None:
            error, slot.error = slot.error, None
            try:
                raise error
            finally:
                del error
        self._ask()
        result: T = slot.result
        return result

    def stop(self, patience: float) -> None:
        """Let the steps under way finish, for at most `patience` seconds, and start no more."""
        self._stop.set()
        for _ in self._threads:
            self._queue.put(None)
        deadline = time.monotonic() + patience
        for thread in self._threads:
            if thread.is_alive() and thread is not threading.current_thread():
                thread.join(max(0.0, deadline - time.monotonic()))
