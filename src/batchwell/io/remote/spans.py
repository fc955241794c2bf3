"""Merges wanted ranges into few requests, and finds the bytes that are already here or on their way."""

from __future__ import annotations

import bisect
import itertools
import weakref
from collections import deque
from collections.abc import Callable, Iterator, Sequence

from batchwell._native.arrays import Bytes
from batchwell.io.remote.requests import Task

# A request's own headers take about this much, so such a gap costs nothing more.
_FREE_GAP = 2560
# Larger gaps are fetched too, up to this share of what is wanted. They may be other ranks' rows.
_LARGEST_GAP, _WASTE = 256 << 10, 0.125
# A longer range is fetched in parts, at once.
LARGEST_REQUEST = 4 << 20

Extent = tuple[int, int]


class Span(Task[Bytes]):
    """A span is the bytes of one request. They stay in memory for as long as anything refers to it."""

    def __init__(self, start: int, stop: int, work: Callable[[Callable[[], object]], Bytes]) -> None:
        super().__init__(work)
        self.start, self.stop = start, stop

    @classmethod
    def holding(cls, start: int, data: Bytes) -> Span:
        """Return a span of bytes that are here already."""
        span = cls(start, start + len(data), lambda _: data)
        span.finish(data, None)
        return span


def merged(wanted: Sequence[Extent], may_join: Callable[[int, int], bool], waste: float = _WASTE) -> list[Extent]:
    """Join sorted ranges across the smallest gaps, which together may be `waste` times as large as the ranges.

    `may_join` is asked about the start and the stop of each gap.
    """
    gaps = sorted((after[0] - before[1], at) for at, (before, after) in enumerate(itertools.pairwise(wanted)))
    spare, bridged = waste * sum(stop - start for start, stop in wanted), set()
    for gap, at in gaps:
        if gap > _FREE_GAP and (gap > _LARGEST_GAP or (spare := spare - gap) < 0):
            break
        bridged.add(at + 1)
    found: list[Extent] = []
    for at, (start, stop) in enumerate(wanted):
        if at in bridged and stop - found[-1][0] <= LARGEST_REQUEST and may_join(found[-1][1], start):
            found[-1] = found[-1][0], stop
            continue
        size = -(-(stop - start) // -(-(stop - start) // LARGEST_REQUEST))
        found += [(first, min(first + size, stop)) for first in range(start, stop, size)]
    return found


def united(ranges: Sequence[Extent]) -> list[Extent]:
    """Return ranges in order, with those that touch or overlap as one."""
    found: list[Extent] = []
    for start, stop in sorted(ranges):
        if found and start <= found[-1][1]:
            found[-1] = found[-1][0], max(stop, found[-1][1])
        else:
            found.append((start, stop))
    return found


class SpanIndex:
    """An index has the spans of one object that are in use. They never overlap. Its owner locks it."""

    def __init__(self) -> None:
        self._starts: list[int] = []
        self._spans: dict[int, weakref.ref[Span]] = {}
        # The collector may drop a span at any moment, so it only leaves a note.
        self._dropped: deque[int] = deque()

    def __len__(self) -> int:
        self._tidy()
        return len(self._starts)

    def _alive(self, start: int) -> Span | None:
        span = self._spans[start]()
        return span if span is not None and span.error is None else None

    def _remove(self, start: int) -> None:
        del self._starts[bisect.bisect_left(self._starts, start)], self._spans[start]

    def _tidy(self) -> None:
        while self._dropped:
            if (start := self._dropped.popleft()) in self._spans and self._spans[start]() is None:
                self._remove(start)

    def add(self, span: Span) -> None:
        """Add a span, where `within` has just found none."""
        self._tidy()
        bisect.insort(self._starts, span.start)
        start, notes = span.start, self._dropped
        self._spans[start] = weakref.ref(span, lambda _: notes.append(start))

    def within(self, start: int, stop: int) -> Iterator[Span]:
        """Yield the spans that reach into a range, in order. Those that have failed are forgotten."""
        first = max(0, bisect.bisect_right(self._starts, start) - 1)
        for own in self._starts[first : bisect.bisect_left(self._starts, stop)]:
            if (span := self._alive(own)) is None:
                self._remove(own)
            elif span.stop > start:
                yield span

    def holes(self, wanted: Sequence[Extent], held: list[Span]) -> list[Extent]:
        """Return the parts of sorted ranges that no span has, and add the spans that have the rest to `held`."""
        found = []
        for start, stop in wanted:
            for span in self.within(start, stop):
                if span.start > start:
                    found.append((start, span.start))
                if not held or held[-1] is not span:
                    held.append(span)
                start = span.stop
            if start < stop:
                found.append((start, stop))
        return found
