"""Fetches remote bytes before they are read, within a limit on memory, and counts the requests that this takes."""

from __future__ import annotations

import contextlib
import contextvars
import threading
from abc import abstractmethod
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future
from typing import NamedTuple, TypeVar, cast

from batchwell.errors import DataError
from batchwell.io.store import Range, Store

T = TypeVar("T")
R = TypeVar("R")

AHEAD_BYTES = 128 << 20
_MOST_REQUESTS_AHEAD, _MOST_PARTS_AHEAD = 2048, 128
FILES_AT_ONCE = 16


class Traffic:
    """Counts of requests, and of the bytes of objects that they brought."""

    _lock = threading.Lock()

    def __init__(self) -> None:
        self.requests = self.bytes = 0

    def add(self, requests: int, size: int) -> None:
        with self._lock:
            self.requests += requests
            self.bytes += size


_counters: contextvars.ContextVar[Sequence[Traffic]] = contextvars.ContextVar("counters", default=())


@contextlib.contextmanager
def counting(*counters: Traffic) -> Iterator[None]:
    """Add the requests that the block starts to `counters`, even those that end after it."""
    token = _counters.set(counters)
    try:
        yield
    finally:
        _counters.reset(token)


def count_traffic(requests: int, size: int) -> None:
    for counter in _counters.get():
        counter.add(requests, size)


class Fetched(NamedTuple):
    """Bytes that reads find in memory, or on their way, while this is held. The figures count only new requests."""

    held: Sequence[object]
    requests: int
    size: int


class Fetcher(Store):
    """A store whose reads are requests."""

    reads_by_request = True
    files_at_once = FILES_AT_ONCE

    def range_in_remote_file(self, wanted: Range) -> Range:
        return wanted

    @abstractmethod
    def fetch(self, ranges: Sequence[Range]) -> Fetched:
        """Start the requests for ranges of its files."""

    @abstractmethod
    def estimate(self, ranges: Sequence[Range]) -> tuple[int, int]:
        """Return how many requests and bytes `fetch` would take if nothing were here yet."""


def _by_store(ranges: Iterable[Range], most_bytes: int) -> dict[Fetcher, list[Range]]:
    by_store: dict[Fetcher, list[Range]] = {}
    for wanted in ranges:
        if most_bytes <= 0:
            break
        if outer := wanted.file.store.range_in_remote_file(wanted):
            # The numbers come from files, and may be anything.
            stop = min(outer.stop, outer.file.size, outer.start + most_bytes)
            if 0 <= outer.start < stop:
                by_store.setdefault(cast(Fetcher, outer.file.store), []).append(Range(outer.file, outer.start, stop))
                most_bytes -= stop - outer.start
    return by_store


def fetch(ranges: Iterable[Range], most_bytes: int = AHEAD_BYTES) -> Fetched:
    """Start to fetch those of some ranges that are remote, up to `most_bytes`. A fault shows when they are read."""
    parts: list[Fetched] = []
    with contextlib.suppress(DataError):
        parts += [store.fetch(store_ranges) for store, store_ranges in _by_store(ranges, most_bytes).items()]
    return Fetched(parts, sum(part.requests for part in parts), sum(part.size for part in parts))


def estimate(ranges: Iterable[Range]) -> tuple[int, int]:
    """Return how many requests and bytes some ranges would take, without fetching them."""
    parts = [store.estimate(store_ranges) for store, store_ranges in _by_store(ranges, 1 << 62).items()]
    return sum(requests for requests, _ in parts), sum(size for _, size in parts)


class FetchAhead:
    """A prefetcher for `count` parts that are read in about their order. `ranges_of` says what each part needs.

    It has no thread: each reader moves it on. What it holds beyond the parts being read stays near `most_bytes`.
    """

    def __init__(self, ranges_of: Callable[[int], Iterable[Range]], count: int, most_bytes: int) -> None:
        self._ranges_of, self._count, self._most_bytes = ranges_of, count, most_bytes
        self._parts: dict[int, Fetched] = {}
        self._next = self._bytes = self._requests = 0
        self._lock = threading.Lock()

    def _has_room(self) -> bool:
        is_near = self._requests < _MOST_REQUESTS_AHEAD and len(self._parts) < _MOST_PARTS_AHEAD
        return is_near and self._bytes < self._most_bytes

    @contextlib.contextmanager
    def reading(self, parts: range) -> Iterator[None]:
        """Hold the bytes of some parts during the block, and start on those that follow."""
        held = []
        with self._lock:
            while self._next < self._count and (self._next < parts.stop or self._has_room()):
                self._parts[self._next] = fetched = fetch(self._ranges_of(self._next), self._most_bytes)
                self._next, self._bytes = self._next + 1, self._bytes + fetched.size
                self._requests += fetched.requests
            for part in parts:
                held.append(fetched := self._parts.pop(part, Fetched((), 0, 0)))
                self._bytes, self._requests = self._bytes - fetched.size, self._requests - fetched.requests
        yield

    def close(self) -> None:
        """Give up what is held, and the requests that have not begun."""
        self._count, self._parts = 0, {}


def concurrently(work: Callable[[T], R], items: Sequence[T], at_once: int) -> Iterator[R]:
    """Yield `work` of each item in order, with up to `at_once` under way: as many as the items' store asks for.

    Unlike an executor's, its threads are not waited for after an error, after Ctrl-C or at exit.
    """
    if min(at_once, len(items)) < 2:
        yield from map(work, items)
        return

    def run(item: T, outcome: Future[R]) -> None:
        try:
            outcome.set_result(work(item))
        except BaseException as error:
            outcome.set_exception(error)

    running: deque[Future[R]] = deque()
    for item in items:
        running.append(Future())
        arguments = run, item, running[-1]
        threading.Thread(None, contextvars.copy_context().run, "batchwell-open", arguments, daemon=True).start()
        if len(running) == at_once:
            yield running.popleft().result()
    while running:
        yield running.popleft().result()
