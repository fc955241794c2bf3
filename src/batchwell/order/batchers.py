"""Defines the batcher, which says where a stream is cut into batches, and deals those among the ranks."""

from __future__ import annotations

import dataclasses
import itertools
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from batchwell._native.arrays import Array, Rows
from batchwell._native.hashing import derive_key
from batchwell.dataset.rows import as_array, rows_of_runs
from batchwell.order.plan import Deals, EpochPlan
from batchwell.order.steps import BatchSteps, FixedSteps, RankSlice, evened
from batchwell.order.streams import Spec, Stream

# Rows from further on in a rank's own part of an epoch might each cost the listing of another cycle of a mix's source.
_MOST_KNOWN_TURNS = 1 << 20


class Batcher(ABC):
    """Cuts a stream into batches. Any batcher cuts any stream, and the two together are a loader's order."""

    def __init__(self, stream: Stream) -> None:
        self.stream = stream

    @property
    def mode(self) -> str:
        """What `Loader.stats` calls the order."""
        return self.stream.mode

    @abstractmethod
    def plan(self, epoch: int, part: RankSlice, start: int = 0, deals: Deals = ()) -> EpochPlan:
        """Return a rank's batches from the position `start` on, in an epoch that has had these `deals`."""

    @abstractmethod
    def step_count(self, epoch: int, part: RankSlice) -> int:
        """Return how many batches a rank gets in the whole epoch."""

    def spec(self) -> Spec:
        """Return the numbers from which the order can be made again."""
        return self.stream.spec()


def _between(runs: Sequence[range], start: int, stop: int) -> list[range]:
    """Return the items from `start` to `stop` of some ranges laid end to end."""
    edges = itertools.accumulate(map(len, runs), initial=0)
    parts = (run[max(0, start - edge) : max(0, stop - edge)] for run, edge in zip(runs, edges, strict=False))
    return list(filter(None, parts))


def _dealt(length: int, deals: Deals) -> list[list[range]]:
    """Return the positions in the stream that each rank takes after the last deal.

    A deal lays what each rank had left end to end, and gives each new rank an equal run of that. So a rank still
    keeps to blocks of its own, and each row keeps its position and with it its random draws.
    """
    hands = [[range(rank, length, deals[0][1])] for rank in range(deals[0][1])]
    for (start, ranks), (stop, new_ranks) in itertools.pairwise(deals):
        taken = (len(range(start + rank, stop, ranks)) for rank in range(ranks))
        left = [run for hand, count in zip(hands, taken, strict=True) for run in _between(hand, count, length)]
        sizes = (len(range(stop + rank, length, new_ranks)) for rank in range(new_ranks))
        hands = [_between(left, *ends) for ends in itertools.pairwise(itertools.accumulate(sizes, initial=0))]
    return hands


class FixedBatches(Batcher):
    """Cuts a stream into batches of one size."""

    def step_count(self, epoch: int, part: RankSlice) -> int:
        return len(FixedSteps(part, self.stream.length(epoch)))

    def plan(self, epoch: int, part: RankSlice, start: int = 0, deals: Deals = ()) -> EpochPlan:
        stream, ranks, key = self.stream, part.world_size, derive_key(self.stream.seed, epoch)
        length = stream.begin(epoch)
        steps = FixedSteps(part, length, start, stream.by_rank)
        if not stream.by_rank:
            return EpochPlan(key, steps, stream.epoch(epoch, ranks).rows_at, range(length))
        deals = deals or ((0, ranks),)
        if deals[-1][1] != ranks or (start - deals[-1][0]) % ranks:
            deals += ((start, ranks),)
        first, hand = deals[-1][0], _dealt(length, deals)[part.rank]
        rows_at, stretches = stream.epoch(epoch, deals[0][1])

        def in_stream(positions: range) -> Rows:
            turn = (positions.start - first) // ranks
            return np.concatenate(list(map(as_array, _between(hand, turn, turn + len(positions)) or [range(0)])))

        def block_stretches(source: int) -> Iterator[Array] | None:
            runs = _between(hand, (start - first) // ranks, length)
            parts = [stretches(run, source) if stretches else None for run in runs]
            return None if None in parts else itertools.chain.from_iterable(filter(None, parts))

        known = (hand[0] if hand else range(0)) or range(length)
        plan = EpochPlan(key, steps, rows_at, known[:_MOST_KNOWN_TURNS], deals, block_stretches=block_stretches)
        return plan if len(deals) == 1 else dataclasses.replace(plan, in_stream=in_stream)


class Batches(NamedTuple):
    """All the batches of an epoch. Batch `j` has the rows `rows[edges[j]:edges[j + 1]]`."""

    rows: Rows
    edges: Rows
    # If the rows come from pools that each fit in memory, the pool of each. Every n-th batch is then one rank's own.
    pools: Array | None = None


def rearranged(items: Rows, edges: Rows, order: Rows) -> tuple[Rows, Rows]:
    """Return the items, and their batches' edges, with the batches in `order`."""
    sizes = np.diff(edges)[order]
    return items[rows_of_runs(edges[order], sizes)], np.append(0, np.cumsum(sizes))


def _dealt_batches(batches: Batches, deals: Deals) -> tuple[Rows | None, Rows]:
    """Return the stream's position for each position, if they differ, and the edges of the last deal's batches."""
    edges, positions = batches.edges, None
    for (_, ranks), (start, new_ranks) in itertools.pairwise(deals):
        edges = np.append(start, edges[edges > start])
        if batches.pools is not None:
            positions = np.arange(edges[-1]) if positions is None else positions
            numbers, order = np.arange(len(edges) - 1), np.empty(len(edges) - 1, np.int64)
            order[np.argsort(numbers % new_ranks, kind="stable")] = np.argsort(numbers % ranks, kind="stable")
            positions[start:], edges = rearranged(positions, edges, order)
            edges += start
    return positions, edges


class VaryingBatches(Batcher):
    """A batcher whose batches differ in size, and are listed for each epoch. Each rank takes whole batches."""

    # The length of each row, if a batch's size depends on its longest.
    lengths: Rows | None = None

    @abstractmethod
    def batches(self, epoch: int, world_size: int) -> Batches:
        """Return the batches of an epoch that `world_size` ranks begin."""

    def step_count(self, epoch: int, part: RankSlice) -> int:
        return (len(evened(self.batches(epoch, part.world_size).edges, part)) - 1) // part.world_size

    def plan(self, epoch: int, part: RankSlice, start: int = 0, deals: Deals = ()) -> EpochPlan:
        ranks = part.world_size
        deals = deals or ((0, ranks),)
        batches = self.batches(epoch, deals[0][1])
        if deals[-1][1] != ranks or start not in evened(_dealt_batches(batches, deals)[1], part)[::ranks]:
            deals += ((start, ranks),)
        positions, edges = _dealt_batches(batches, deals)
        edges, (rows, _, pools) = evened(edges, part), batches
        steps = BatchSteps(part, len(rows), edges[edges >= start])

        def in_stream(run: range) -> Rows:
            return as_array(run) if positions is None else positions[run.start : run.stop].copy()

        def block_stretches(source: int) -> Iterator[Array] | None:
            if pools is None:
                return None
            taken = np.concatenate([in_stream(steps.positions(step)) for step in range(len(steps))])
            first, stop = self.stream.source_starts[source : source + 2]
            taken = taken[(first <= rows[taken]) & (rows[taken] < stop)]
            return iter(np.split(rows[taken] - first, np.flatnonzero(np.diff(pools[taken])) + 1))

        key = derive_key(self.stream.seed, epoch)
        return EpochPlan(
            key, steps, rows.__getitem__, range(len(rows)), deals, in_stream, block_stretches, self.lengths
        )
