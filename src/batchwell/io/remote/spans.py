"""Merges wanted ranges into few requests, and finds the bytes that are already here or on their way."""

from __future__ import annotations

import bisect
import itertools
import weakref
from collections.abc import Callable, Iterator, Sequence

from batchwell._native.arrays import Bytes, ceil_div
from batchwell.io.remote.pool import Task

# A request's own headers take about this much, so such a gap costs nothing more.
_FREE_GAP = 2560
# Larger gaps are fetched too, up to this share of what is wanted. They may be other ranks' rows.
_LARGEST_GAP, _WASTE = 256 << 10, 0.125
# A longer range is fetched in parts, at once.
LARGEST_REQUEST = 4 << 20

Extent = tuple[int, int]


def united(extents: Sequence[Extent]) -> list[Extent]:
    """Return ranges in order, with those that touch or overlap as one."""
    runs: list[Extent] = []
    for start, stop in sorted(extents):
        if runs and start <= runs[-1][1]:
            runs[-1] = runs[-1][0], max(stop, runs[-1][1])
        else:
            runs.append((start, stop))
    return runs


def merged(wanted: Sequence[Extent], may_fetch_gap: Callable[[int, int], bool]) -> list[Extent]:
    """Return the requests for sorted ranges, which are joined across their smallest gaps."""
    gaps = sorted((after[0] - before[1], place) for place, (before, after) in enumerate(itertools.pairwise(wanted), 1))
    spare_bytes = _WASTE * sum(stop - start for start, stop in wanted)
    joined_to_previous = set()
    for gap, place in gaps:
        if gap > _FREE_GAP:
            spare_bytes -= gap
            if gap > _LARGEST_GAP or spare_bytes < 0:
                break
        joined_to_previous.add(place)
    requests: list[Extent] = []
    for place, (start, stop) in enumerate(wanted):
        fits = place in joined_to_previous and stop - requests[-1][0] <= LARGEST_REQUEST
        if fits and may_fetch_gap(requests[-1][1], start):
            requests[-1] = requests[-1][0], stop
        else:
            size = ceil_div(stop - start, ceil_div(stop - start, LARGEST_REQUEST))
            requests += [(first, min(first + size, stop)) for first in range(start, stop, size)]
    return requests


class Span(Task[Bytes]):
    """The bytes of one request. They stay in memory, and in their index, for as long as anything refers to the span."""

    def __init__(self, index: SpanIndex, start: int, stop: int, read: Callable[[int, int], Bytes]) -> None:
        super().__init__(read, start, stop)
        # The store refers to an index only weakly, since there may be an object for each row.
        self._index, self.start, self.stop = index, start, stop


class SpanIndex:
    """The spans of one object that are in use. They never overlap. Its owner locks it."""

    def __init__(self) -> None:
        self._spans: weakref.WeakValueDictionary[int, Span] = weakref.WeakValueDictionary()
        # In order. The collector may drop a span at any moment, so some are of spans that are gone.
        self._starts: list[int] = []

    def add(self, start: int, stop: int, read: Callable[[int, int], Bytes]) -> Span:
        """Return a new span, not yet submitted, for a range in which `within` has just found none."""
        if len(self._starts) > 2 * len(self._spans) + 64:
            self._starts = [other for other in self._starts if other in self._spans]
        bisect.insort(self._starts, start)
        self._spans[start] = span = Span(self, start, stop, read)
        return span

    def within(self, start: int, stop: int) -> Iterator[Span]:
        """Yield the spans that reach into a range, in order. Those that have failed are forgotten."""
        first = max(0, bisect.bisect_right(self._starts, start) - 1)
        for span_start in self._starts[first : bisect.bisect_left(self._starts, stop)]:
            span = self._spans.get(span_start)
            if span is None or span.error is not None:
                del self._starts[bisect.bisect_left(self._starts, span_start)]
            elif span.stop > start:
                yield span

    def look_up(self, wanted: Sequence[Extent]) -> tuple[list[Span], list[Extent]]:
        """Return the spans that have parts of some sorted ranges, and the parts that none has."""
        spans: list[Span] = []
        holes = []
        for start, stop in wanted:
            for span in self.within(start, stop):
                if span.start > start:
                    holes.append((start, span.start))
                if not spans or spans[-1] is not span:
                    spans.append(span)
                start = span.stop
            if start < stop:
                holes.append((start, stop))
        return spans, holes
