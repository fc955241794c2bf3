"""Defines the batcher, which says where a stream is cut into batches, and deals those among the ranks."""

from __future__ import annotations

import dataclasses
import itertools
from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from batchwell._native.arrays import Array, Rows, offsets_of
from batchwell._native.hashing import derive_key
from batchwell.dataset.rows import as_array, rows_of_runs
from batchwell.order.deals import Deal, dealt_hands, is_in_order, joined_runs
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

    def as_dealt(self, epoch: int, part: RankSlice, start: int, deals: Deals) -> Batcher:
        """Return the order from that plan on. It differs if later epochs depend on the ranks that this one has."""
        return self

    def spec(self) -> Spec:
        """Return the numbers from which the order can be made again."""
        return self.stream.spec()


class FixedBatches(Batcher):
    """Cuts a stream into batches of one size."""

    def step_count(self, epoch: int, part: RankSlice) -> int:
        return len(FixedSteps(part, self.stream.length(epoch)))

    def _dealt(self, epoch: int, part: RankSlice, start: int, deals: Deals) -> tuple[Stream, Deals]:
        """Return the stream and the epoch's deals, once these ranks have taken over at `start`."""
        stream, deal = self.stream, Deal.numbers(start, part)
        if not stream.by_rank:
            return stream.dealt(epoch, start, 1), ()
        deals = deals or (deal if stream.deals_itself else Deal.numbers(0, part),)
        first = Deal(*deals[0])
        stream = stream.dealt(epoch, first.start, first.hands)
        if deals[-1][1:] == deal[1:] and not (start - deals[-1][0]) % part.world_size:
            return stream, deals
        # A stream can take over only where all the positions before `start` are behind, and no others.
        if stream.deals_itself and is_in_order(deals):
            return stream.dealt(epoch, start, Deal(*deal).hands), (deal,)
        return stream, (*deals, deal)

    def as_dealt(self, epoch: int, part: RankSlice, start: int, deals: Deals) -> Batcher:
        stream = self._dealt(epoch, part, start, deals)[0]
        return self if stream is self.stream else FixedBatches(stream)

    def plan(self, epoch: int, part: RankSlice, start: int = 0, deals: Deals = ()) -> EpochPlan:
        (stream, deals), ranks = self._dealt(epoch, part, start, deals), part.world_size
        length = stream.begin(epoch)
        key = derive_key(stream.seed, epoch)
        steps = FixedSteps(part, length, start, stream.by_rank)
        if not stream.by_rank:
            return EpochPlan(key, steps, stream.epoch(epoch, ranks).rows_at, range(length))
        first_deal, deal = Deal(*deals[0]), Deal(*deals[-1])
        count, sizes = first_deal.hands, first_deal.taken(length)
        # A reader's hand has whole batches. Cut from equal runs, it would reach into the next reader's blocks.
        if first_deal.readers > 1 and (divided := stream.divided(sizes)):
            stream = divided
            runs = [range(hand, hand + size * count, count) for hand, size in enumerate(sizes)]
        else:
            runs = [range(first_deal.start + hand, length, count) for hand in range(count)]
        hands = dealt_hands(runs, length, list(itertools.starmap(Deal, deals)))
        rows_at, stretches = stream.epoch(epoch, count)

        def in_stream(positions: range) -> Rows:
            return np.concatenate(list(map(as_array, list(deal.runs_at(hands, positions)) or [range(0)])))

        def block_stretches(source: int, chosen: range) -> Iterator[Array] | None:
            rest = range(steps.positions(chosen.start).start, length, ranks)
            turns = [rest] if chosen.step == 1 else map(steps.positions, chosen)
            runs = joined_runs(run for positions in turns for run in deal.runs_at(hands, positions))
            parts = [stretches(run, source) if stretches else None for run in runs]
            return None if None in parts else itertools.chain.from_iterable(filter(None, parts))

        known = (hands[part.rank * part.readers] or runs)[0]
        plan = EpochPlan(key, steps, rows_at, known[:_MOST_KNOWN_TURNS], deals, block_stretches=block_stretches)
        return plan if is_in_order(deals) else dataclasses.replace(plan, in_stream=in_stream)


class Batches(NamedTuple):
    """All the batches of an epoch. Batch `j` has the rows `rows[edges[j]:edges[j + 1]]`."""

    rows: Rows
    edges: Rows
    # If the rows come from pools that each fit in memory, the pool of each. Every n-th batch is then one rank's own.
    pools: Array | None = None


def rearranged(items: Rows, edges: Rows, order: Rows) -> tuple[Rows, Rows]:
    """Return the items, and their batches' edges, with the batches in `order`."""
    sizes = np.diff(edges)[order]
    return items[rows_of_runs(edges[order], sizes)], offsets_of(sizes)


def _dealt_batches(batches: Batches, deals: Deals) -> tuple[Rows | None, Rows]:
    """Return the stream's position for each position, if they differ, and the edges of the last deal's batches."""
    edges, positions = batches.edges, None
    for deal, new_deal in itertools.pairwise(itertools.starmap(Deal, deals)):
        start = new_deal.start
        edges = np.append(start, edges[edges > start])
        if batches.pools is not None:
            positions = np.arange(edges[-1]) if positions is None else positions
            numbers = np.arange(len(edges) - 1)
            order = np.empty(len(edges) - 1, np.int64)
            order[np.argsort(numbers % new_deal.hands, kind="stable")] = np.argsort(numbers % deal.hands, kind="stable")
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
        batches = self.batches(epoch, part.world_size * part.readers)
        return (len(evened(batches.edges, part)) - 1) // part.world_size

    def plan(self, epoch: int, part: RankSlice, start: int = 0, deals: Deals = ()) -> EpochPlan:
        deals = deals or (Deal.numbers(0, part),)
        deal = Deal.numbers(start, part)
        batches = self.batches(epoch, Deal(*deals[0]).hands)
        if (
            deals[-1][1:] != deal[1:]
            or start not in evened(_dealt_batches(batches, deals)[1], part)[:: part.world_size]
        ):
            deals += (deal,)
        positions, edges = _dealt_batches(batches, deals)
        edges, (rows, _, pools) = evened(edges, part), batches
        steps = BatchSteps(part, len(rows), edges[edges >= start])

        def in_stream(run: range) -> Rows:
            return as_array(run) if positions is None else positions[run.start : run.stop].copy()

        def block_stretches(source: int, chosen: range) -> Iterator[Array] | None:
            if pools is None:
                return None
            taken = np.concatenate([in_stream(steps.positions(step)) for step in chosen])
            first, stop = self.stream.source_starts[source : source + 2]
            taken = taken[(first <= rows[taken]) & (rows[taken] < stop)]
            return iter(np.split(rows[taken] - first, np.flatnonzero(np.diff(pools[taken])) + 1))

        key = derive_key(self.stream.seed, epoch)
        return EpochPlan(
            key, steps, rows.__getitem__, range(len(rows)), deals, in_stream, block_stretches, self.lengths
        )
