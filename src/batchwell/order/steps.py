"""Cuts an epoch's positions into steps, and each step among the ranks, so that all take equally many."""

from __future__ import annotations

import heapq
import itertools
from dataclasses import dataclass
from typing import Literal, Protocol

import numpy as np

from batchwell._native.arrays import Rows, ceil_div

# With "even", the last step is padded just enough to be equal on all ranks, and its padding comes after all its rows.
Tail = Literal["keep", "drop", "pad", "even"]


@dataclass(frozen=True)
class RankSlice:
    """One rank's part of every step. `tail` says what becomes of a short last step.

    `batch_size` is 0 if a batch sampler gives the sizes. With several `readers`, which share no cache and make the
    rank's batches in turn, a block shuffle gives each of them blocks of its own.
    """

    batch_size: int
    rank: int = 0
    world_size: int = 1
    tail: Tail = "keep"
    readers: int = 1


class Steps(Protocol):
    """One rank's steps from the position `start` of an epoch of `length`. Ranks step together."""

    part: RankSlice
    length: int
    start: int

    def __len__(self) -> int: ...

    def positions(self, step: int) -> range:
        """Return this rank's positions, of which it has none only in a last step that is to be padded."""

    def delivered(self, step: int) -> int:
        """Return how many of the epoch's positions are behind all ranks after `step`."""


class FixedSteps:
    """Steps of `batch_size` rows for each rank. A rank takes a run of each step, or `takes_turns` with the others."""

    def __init__(self, part: RankSlice, length: int, start: int = 0, takes_turns: bool = False) -> None:
        self.part, self.length, self.start, self._takes_turns = part, length, start, takes_turns
        ranks = part.world_size
        self._stride = part.batch_size * ranks
        full, tail = divmod(length - start, self._stride)
        self._count = full + bool(tail and part.tail != "drop")
        self._last_start = start + (self._count - 1) * self._stride
        if part.tail == "keep" and ranks > 1 and 0 < tail < 2 * ranks:
            if full:
                # Batch statistics need two rows, so the last two steps share their rows evenly.
                each = (self._stride + tail) // ranks
                self._last_start += ceil_div(each, 2) * ranks - self._stride
            if length - self._last_start < ranks:
                raise ValueError(
                    f"{length - start:,} rows in batches of {part.batch_size} cannot give each of {ranks} ranks "
                    "equally many steps. Pass pad_last=True to fill the last step, or drop_last=True to leave it out."
                )

    def __len__(self) -> int:
        return self._count

    def _first(self, step: int) -> int:
        return self._last_start if step == self._count - 1 else self.start + step * self._stride

    def delivered(self, step: int) -> int:
        return self.length if step == self._count - 1 else self._first(step + 1)

    def positions(self, step: int) -> range:
        rank, ranks = self.part.rank, self.part.world_size
        if step < self._count - 2 and not self._takes_turns:
            first = self.start + step * self._stride + rank * self.part.batch_size
            return range(first, first + self.part.batch_size)
        first = self._first(step)
        stop = min(self.delivered(step), first + self._stride)
        if self._takes_turns:
            return range(first + rank, stop, ranks)
        each, extra = divmod(stop - first, ranks)
        if self.part.tail == "even":
            each += bool(extra)
            return range(first, stop)[rank * each : (rank + 1) * each]
        first += rank * each + min(rank, extra)
        return range(first, first + each + (rank < extra))


def with_more_batches(edges: Rows, count: int, among: int) -> Rows:
    """Return `edges` with `count` more, by halving the largest of the last `among` batches, or of all if need be."""
    if edges[-1] - edges[0] < len(edges) - 1 + count:
        raise ValueError(
            f"{edges[-1] - edges[0]:,} rows in {len(edges) - 1:,} batches cannot give each rank equally many steps. "
            "Pass drop_last=True to leave the last batches out."
        )
    last = edges[-among - 1 :]
    last = last if last[-1] - last[0] >= len(last) - 1 + count else edges
    heap = [(start - stop, start) for start, stop in itertools.pairwise(last.tolist())]
    added = []
    heapq.heapify(heap)
    for _ in range(count):
        negated_size, start = heapq.heappop(heap)
        middle, stop = start + -negated_size // 2, start - negated_size
        added.append(middle)
        heapq.heappush(heap, (start - middle, start))
        heapq.heappush(heap, (middle - stop, middle))
    return np.sort(np.concatenate([edges, np.array(added, np.int64)]))


def evened(edges: Rows, part: RankSlice) -> Rows:
    """Return the edges of as many batches as the ranks can share."""
    extra = (len(edges) - 1) % part.world_size
    if not extra or part.tail == "drop":
        return edges[: len(edges) - extra]
    return with_more_batches(edges, part.world_size - extra, part.world_size + extra)


class BatchSteps:
    """Steps over the batches between `edges`, which are `evened`. In a step, each rank takes the next whole batch."""

    def __init__(self, part: RankSlice, length: int, edges: Rows) -> None:
        self.part, self.length, self.start, self._edges = part, length, int(edges[0]), edges

    def __len__(self) -> int:
        return (len(self._edges) - 1) // self.part.world_size

    def delivered(self, step: int) -> int:
        return self.length if step == len(self) - 1 else int(self._edges[(step + 1) * self.part.world_size])

    def positions(self, step: int) -> range:
        batch = step * self.part.world_size + self.part.rank
        return range(*self._edges[batch : batch + 2].tolist())
