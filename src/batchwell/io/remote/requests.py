"""Runs requests, many at once on threads that only wait, and tries each again after a fault that may pass."""

from __future__ import annotations

import contextvars
import os
import random
import threading
import time
import weakref
from collections import deque
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, Generic, TypeVar, cast

from batchwell.io.local import pool_limit
from batchwell.io.remote.client import MOST_IN_FLIGHT, REQUEST_THREAD, Failed, Failure

T = TypeVar("T")

_IDLE_SECONDS = 2.0
# For this long after a request has used up its retries, those to the same origin get none. Readers look again at what
# failed, to find the row, and each look would otherwise take as long.
_GIVEN_UP_SECONDS = 5.0
_EXECUTORS = ("batchwell-reader", "batchwell-decode", "batchwell-scan")


class Abandoned(BaseException):
    """Nobody waits for this request any more."""


def _is_exiting() -> bool:
    """Tell whether the interpreter waits for this thread of ours in order to exit, as it does for an executor's."""
    return getattr(threading, "_SHUTTING_DOWN", False) and threading.current_thread().name.startswith(_EXECUTORS)


class Task(Generic[T]):
    """A task runs on a thread of the pool, unless its last reference is gone first."""

    def __init__(self, work: Callable[[Callable[[], object]], T]) -> None:
        """`work` is given a function whose result is true for as long as the task is wanted."""
        context = contextvars.copy_context()
        self.work: Callable[..., T] | None = lambda is_wanted: context.run(work, is_wanted)
        self._result: T | None = None
        self.error: BaseException | None = None
        self._running = threading.Lock()
        self._running.acquire()

    @property
    def is_done(self) -> bool:
        return self.work is None

    def result(self) -> T:
        """Wait for the result, or raise the error."""
        while not self.is_done:
            # The timeout lets Ctrl-C through on every platform.
            if self._running.acquire(timeout=0.1):
                self._running.release()
            elif _is_exiting():
                raise Abandoned
        if self.error is not None:
            # Many threads may raise it, and its traceback would keep their batches.
            raise type(self.error)(*self.error.args)
        return cast(T, self._result)

    def finish(self, result: T | None, error: BaseException | None) -> None:
        """Record the outcome, and wake the threads that wait for it."""
        self._result, self.error, self.work = result, error, None
        self._running.release()


def _run(wanted: weakref.ref[Task[Any]]) -> None:
    work, result, error = getattr(wanted(), "work", None), None, None
    try:
        result = work and work(wanted)
    except BaseException as caught:
        error = caught.with_traceback(None)
    if task := wanted():
        task.finish(result, error)


class _Pool:
    """The pool's threads start as requests pile up, and end when they are idle. They never delay an exit."""

    def __init__(self) -> None:
        self._waiting: deque[weakref.ref[Task[Any]]] = deque()
        self._changed = threading.Condition()
        self._threads = self._idle = 0
        self._most = max(4, min(MOST_IN_FLIGHT, pool_limit()))
        self.process: int | None = None

    def start(self, task: Task[T], is_urgent: bool) -> Task[T]:
        self.process = os.getpid()
        with self._changed:
            (self._waiting.appendleft if is_urgent else self._waiting.append)(weakref.ref(task))
            self._changed.notify()
            is_short = len(self._waiting) > self._idle and self._threads < self._most
            self._threads += is_short
        if is_short:
            threading.Thread(target=self._serve, name=REQUEST_THREAD, daemon=True).start()
        return task

    def _serve(self) -> None:
        while True:
            with self._changed:
                self._idle += 1
                self._changed.wait_for(lambda: self._waiting, _IDLE_SECONDS)
                self._idle -= 1
                if not self._waiting:
                    self._threads -= 1
                    return
                wanted = self._waiting.popleft()
            _run(wanted)


_pool = _Pool()
start = _pool.start


def check_process(url: str) -> None:
    """Refuse a forked child of a process that has made requests, in which obstore and fsspec would hang."""
    if _pool.process not in (None, os.getpid()):
        raise RuntimeError(
            f"{url}: this process was forked after its parent had read from a URL, and the network libraries hang in "
            "such a process. Start it with multiprocessing's 'spawn' method, as with "
            "DataLoader(multiprocessing_context='spawn'), or use batchwell.Loader, which reads URLs in its own process."
        )


def _seconds(name: str, value: object) -> float:
    seconds = value.total_seconds() if isinstance(value, timedelta) else value
    if not isinstance(seconds, int | float) or not seconds >= 0:
        raise ValueError(f"{name} in retry_config must be a timedelta or a number, and not negative.")
    return seconds


@dataclass
class Retries:
    """These are the settings of obstore's `retry_config`, which here apply to every scheme and every fault."""

    max_retries: float = 10
    # The Hub counts requests in windows of five minutes.
    retry_timeout: float = 330.0
    init_backoff: float = 0.1
    max_backoff: float = 15.0
    base: float = 2.0

    def __post_init__(self) -> None:
        self._given_up: dict[str, float] = {}

    @classmethod
    def of(cls, config: Mapping[str, Any]) -> Retries:
        flat = {name: value for name, value in {**config, **config.get("backoff", {})}.items() if name != "backoff"}
        if unknown := flat.keys() - cls.__dataclass_fields__.keys():
            raise ValueError(f"retry_config has no {min(unknown)!r}. It takes {', '.join(cls.__dataclass_fields__)}.")
        return cls(**{name: _seconds(name, value) for name, value in flat.items()})

    def run(self, origin: str, attempt: Callable[[], T], is_wanted: Callable[[], object]) -> T:
        """Call `attempt` until it gives a result or fails for good."""
        started, tries = time.monotonic(), 0
        has_retries = started >= self._given_up.get(origin, 0.0)
        while True:
            try:
                result = attempt()
            except Failed as caught:
                if caught.kind is not Failure.PASSING:
                    raise
                failure, tries = caught, tries + 1
            else:
                self._given_up.pop(origin, None)
                return result
            is_late = time.monotonic() + failure.wait - started > self.retry_timeout
            if not has_retries or tries > self.max_retries or is_late:
                self._given_up[origin] = time.monotonic() + _GIVEN_UP_SECONDS
                fix = "Check the network and the service; storage_options={'retry_config': ...} allows more tries"
                raise Failed(Failure.PASSING, f"{failure}{f', in {tries} tries' * (tries > 1)}. {fix}")
            # The draw keeps requests that failed together from returning together. It leaves Python's generator alone.
            pause = min(self.max_backoff, self.init_backoff * self.base ** (tries - 1)) * _jitter.uniform(0.5, 1)
            time.sleep(max(pause, failure.wait))
            if not is_wanted():
                raise Abandoned


_jitter = random.SystemRandom()
