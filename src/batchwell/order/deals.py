"""Deals the positions of a stream among ranks, and what is left of them anew when the number of ranks changes."""

from __future__ import annotations

import itertools
import sys
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from batchwell._native.arrays import Rows, offsets_of, part_at
from batchwell.dataset.views import by_number
from batchwell.order.steps import RankSlice


def _between(runs: Sequence[range], start: int, stop: int) -> list[range]:
    """Return the items from `start` to `stop` of some ranges laid end to end."""
    edges = itertools.accumulate(map(len, runs), initial=0)
    parts = (run[max(0, start - edge) : max(0, stop - edge)] for run, edge in zip(runs, edges, strict=False))
    return list(filter(None, parts))


def joined_runs(runs: Iterable[range]) -> list[range]:
    """Return ranges that all have one step, with each joined to the one before if it goes on from there."""
    joined: list[range] = []
    for run in runs:
        goes_on = joined and joined[-1][-1] + run.step == run.start
        joined.append(range(joined.pop().start, run.stop, run.step) if goes_on else run)
    return joined


class Deal(NamedTuple):
    """Gives the rest of an epoch to the readers of all ranks. Each gets a hand: some runs of the stream's positions.

    From the position `start` on the ranks take turns, and a rank takes `batch_size` turns from each hand in rotation.
    """

    start: int
    ranks: int
    readers: int = 1
    batch_size: int = sys.maxsize

    @staticmethod
    def numbers(start: int, part: RankSlice) -> tuple[int, ...]:
        """Return a deal as a state has it."""
        return (start, part.world_size, *([part.readers, part.batch_size] if part.readers > 1 else []))

    @property
    def hands(self) -> int:
        """How many hands there are."""
        return self.ranks * self.readers

    def taken(self, stop: int) -> list[int]:
        """Return how many positions each hand has given before the position `stop`."""
        size, counts = self.batch_size, []
        for rank in range(self.ranks):
            rounds, rest = divmod(len(range(self.start + rank, stop, self.ranks)), self.readers * size)
            counts += [rounds * size + min(size, max(0, rest - reader * size)) for reader in range(self.readers)]
        return counts

    def runs_at(self, hands: Sequence[Sequence[range]], positions: range) -> Iterator[range]:
        """Yield the runs of the stream's positions that stand at some consecutive turns of one rank."""
        turn, rank = divmod(positions.start - self.start, self.ranks)
        stop = turn + len(positions)
        while turn < stop:
            batch, offset = divmod(turn, self.batch_size)
            rounds, reader = divmod(batch, self.readers)
            first = rounds * self.batch_size + offset
            count = min(stop - turn, self.batch_size - offset)
            yield from _between(hands[rank * self.readers + reader], first, first + count)
            turn += count

    def positions_at(self, hands: Sequence[Sequence[range]], positions: Rows) -> Rows:
        """Return the stream's positions that stand at any of the deal's, if each rank has one reader."""
        turns, ranks = np.divmod(positions - self.start, self.ranks)
        for rank, places in by_number(ranks):
            runs = hands[rank]
            firsts = offsets_of(list(map(len, runs)))
            at = part_at(firsts, turns[places])
            turns[places] = np.array([run.start for run in runs])[at] + (turns[places] - firsts[at]) * runs[0].step
        return turns


def is_in_order(deals: Sequence[tuple[int, ...]]) -> bool:
    """Tell whether an epoch with these deals gives its stream's positions in their order."""
    return len(deals) <= 1 and all(Deal(*deal).readers == 1 for deal in deals)


def dealt_hands(runs: list[range], length: int, deals: Sequence[Deal]) -> list[list[range]]:
    """Return the hands of the last deal, given the runs that the stream has for those of the first.

    A deal lays what each hand had left end to end, and cuts that into the new hands. So a hand still keeps to blocks
    of its own, and each row keeps its position and with it its random draws.
    """
    for deal, next_deal in itertools.zip_longest(deals, deals[1:]):
        ends = itertools.pairwise(itertools.accumulate(deal.taken(length), initial=0))
        hands = [_between(runs, start, stop) for start, stop in ends]
        if next_deal:
            taken = deal.taken(next_deal.start)
            runs = [run for hand, count in zip(hands, taken, strict=True) for run in _between(hand, count, length)]
    return hands
