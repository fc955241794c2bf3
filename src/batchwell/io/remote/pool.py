"""Runs requests on threads that only wait.

Unlike an executor, it lets a read overtake what is fetched ahead, drops the requests that nobody refers to any more,
and never delays an exit.
"""

from __future__ import annotations

import contextvars
import functools
import os
import threading
import weakref
from collections import deque
from collections.abc import Callable
from typing import Any, Generic, TypeVar, cast

from batchwell.io.local import pool_limit
from batchwell.io.urls import divided

T = TypeVar("T")

MOST_IN_FLIGHT, REQUEST_THREAD = 128, "batchwell-request"
_IDLE_SECONDS = 2.0
_EXECUTOR_THREADS = ("batchwell-reader", "batchwell-decode", "batchwell-scan")


class Abandoned(BaseException):
    """The interpreter is exiting, and nobody waits for this request any more."""


def _delays_exit() -> bool:
    """Tell whether the interpreter waits for this thread of ours in order to exit, as it does for an executor's."""
    is_exiting = getattr(threading, "_SHUTTING_DOWN", False)
    return is_exiting and threading.current_thread().name.startswith(_EXECUTOR_THREADS)


class Task(Generic[T]):
    """A call that runs on a thread of the pool, unless the last reference to the task is gone first."""

    def __init__(self, work: Callable[..., T], *arguments: object) -> None:
        self.work: Callable[[], T] | None = functools.partial(contextvars.copy_context().run, work, *arguments)
        self._result: T | None = None
        self.error: BaseException | None = None
        self._unfinished = threading.Lock()
        self._unfinished.acquire()

    def result(self) -> T:
        """Wait for the result, or raise the error."""
        while self.work is not None:
            # The timeout lets Ctrl-C through on every platform.
            if self._unfinished.acquire(timeout=0.1):
                self._unfinished.release()
            elif _delays_exit():
                raise Abandoned
        if self.error is not None:
            # Many threads may raise it, and a shared traceback would keep their batches.
            raise type(self.error)(*self.error.args)
        return cast(T, self._result)

    def finish(self, result: T | None, error: BaseException | None) -> None:
        """Record the outcome, and wake the threads that wait for it."""
        self._result, self.error, self.work = result, error, None
        self._unfinished.release()


def _run(reference: weakref.ref[Task[Any]]) -> None:
    work = getattr(reference(), "work", None)
    result = None
    error = None
    try:
        result = work() if work else None
    except BaseException as caught:
        error = caught.with_traceback(None)
    if task := reference():
        task.finish(result, error)


class Pool:
    """Up to `limit` threads, which start as tasks pile up. An idle one calls `before_ending`, and ends."""

    def __init__(self, limit: int, before_ending: Callable[[], object] = lambda: None) -> None:
        self._queue: deque[weakref.ref[Task[Any]]] = deque()
        # A running request cannot be stopped. Once abandoned it drops out of here, and holds up no other.
        self._running: weakref.WeakValueDictionary[int, Task[Any]] = weakref.WeakValueDictionary()
        self._changed = threading.Condition()
        self._idle, self._limit, self._before_ending = 0, limit, before_ending

    def submit(self, task: Task[T], is_urgent: bool = False) -> Task[T]:
        """Queue a task, before all others if it is urgent, and return it."""
        with self._changed:
            (self._queue.appendleft if is_urgent else self._queue.append)(weakref.ref(task))
            self._changed.notify()
            needs_thread = self._idle < min(len(self._queue), self._limit - len(self._running))
            self._idle += needs_thread
        if needs_thread:
            threading.Thread(target=self._serve, name=REQUEST_THREAD, daemon=True).start()
        return task

    def _take(self) -> weakref.ref[Task[Any]] | None:
        """Wait for the next task. Return None if this thread is not needed any more."""
        with self._changed:
            self._changed.wait_for(lambda: self._queue, _IDLE_SECONDS)
            self._idle -= 1
            if not self._queue or len(self._running) >= self._limit:
                return None
            reference = self._queue.popleft()
            if task := reference():
                self._running[threading.get_ident()] = task
            return reference

    def _serve(self) -> None:
        while reference := self._take():
            _run(reference)
            with self._changed:
                self._idle += 1
                self._running.pop(threading.get_ident(), None)
        self._before_ending()


# By process and origin, so that a server in trouble holds up no request to another.
_pools: dict[int, dict[str, Pool]] = {}


def check_process() -> None:
    """Refuse a forked child of a process that has made requests, in which obstore and fsspec would hang."""
    if _pools and os.getpid() not in _pools:
        raise RuntimeError(
            "This process was forked after its parent had read from a URL, and the network libraries hang in such a "
            "process. Start it with multiprocessing's 'spawn' method, as with "
            "DataLoader(multiprocessing_context='spawn'), or use batchwell.Loader, which reads URLs in its own process."
        )


def submit(url: str, task: Task[T], is_urgent: bool = True) -> Task[T]:
    """Do `Pool.submit` on the pool of the URL that the task asks for."""
    check_process()
    pools = _pools.setdefault(os.getpid(), {})
    origin = divided(url)[0]
    pool = pools.get(origin) or pools.setdefault(origin, Pool(max(4, min(MOST_IN_FLIGHT, pool_limit()))))
    return pool.submit(task, is_urgent)
