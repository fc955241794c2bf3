"""Orders a mix: which source stands at each position, and which of its rows.

Positions are counted on through the epochs, so that the number of a source's draw follows from the position alone.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Sequence
from dataclasses import replace
from fractions import Fraction
from typing import NamedTuple

import numpy as np

from batchwell._native.arrays import Rows
from batchwell._native.hashing import derive_key, digest
from batchwell.dataset.mix import MOST_DENOMINATOR
from batchwell.dataset.views import by_number
from batchwell.order.orders import Order, shuffled_at
from batchwell.order.plan import EpochPlan, Schedule, Shard


class _Fork(NamedTuple):
    """A fork sends `share` of its turns to `first` and the rest to `second`, as evenly as whole turns allow.

    Each is the number of a source, or another fork.
    """

    share: Fraction
    first: _Fork | int
    second: _Fork | int

    def firsts(self, turns: Rows) -> Rows:
        """Return how many of the turns before each of these went to `first`."""
        numerator, denominator = self.share.as_integer_ratio()
        return turns // denominator * numerator + (turns % denominator * numerator + denominator // 2) // denominator


def _forks(shares: dict[int, Fraction]) -> _Fork | int:
    """Return a balanced tree, in which each level moves a source's count by less than one."""
    if len(shares) == 1:
        return next(iter(shares))
    first, second = (
        dict(part) for part in (list(shares.items())[: len(shares) // 2], list(shares.items())[len(shares) // 2 :])
    )
    share = Fraction(sum(first.values()) / sum(shares.values())).limit_denominator(MOST_DENOMINATOR)
    return _Fork(share, _forks(first), _forks(second))


def _draws(node: _Fork | int, turns: Rows, places: Rows) -> list[tuple[int, Rows, Rows]]:
    """Return each source that has some of the turns, with their places and the number of its draw at each."""
    if isinstance(node, int) or not len(turns):
        return [(node, places, turns)] if isinstance(node, int) and len(turns) else []
    before = node.firsts(turns)
    goes_first = node.firsts(turns + 1) > before
    return [
        *_draws(node.first, before[goes_first], places[goes_first]),
        *_draws(node.second, (turns - before)[~goes_first], places[~goes_first]),
    ]


def _counts(node: _Fork | int, turns: Rows) -> dict[int, Rows]:
    """Return how many draws each source has had before each of the turns."""
    if isinstance(node, int):
        return {node: turns}
    return _counts(node.first, node.firsts(turns)) | _counts(node.second, turns - node.firsts(turns))


def _part_of(schedule: Schedule, start: int, stop: int) -> Schedule:
    """Return the schedule of only the turns from `start` to `stop`, which it counts from 0."""
    is_kept = (start <= schedule.turns) & (schedule.turns < stop)
    edges = np.unique(np.append(0, np.cumsum(is_kept, dtype=schedule.turns.dtype))[schedule.edges])
    return Schedule(schedule.rows[start:stop], schedule.turns[is_kept] - start, edges, schedule.capacity)


def _end_to_end(schedules: Sequence[Schedule]) -> Schedule:
    starts = list(itertools.accumulate((len(one.turns) for one in schedules), initial=0))
    pairs = list(zip(schedules, starts, strict=False))
    return Schedule(
        np.concatenate([one.rows for one in schedules]),
        np.concatenate([one.turns.astype(np.int64) + start for one, start in pairs]),
        np.concatenate([[0], *(one.edges[1:].astype(np.int64) + start for one, start in pairs)]),
        max(one.capacity for one in schedules),
    )


class _Walk:
    """A walk is one source's rows, pass after pass, as far as one of `lanes` ranks draws them.

    The rank has the draws whose numbers leave the remainder `lane`. Each pass is an epoch of `order`.
    """

    def __init__(self, order: Order, lane: int, lanes: int) -> None:
        self._order, self._lane, self._lanes = order, lane, lanes
        self._plan: Callable[[int], EpochPlan] = functools.cache(functools.partial(self._pass, order, lane, lanes))

    @staticmethod
    def _pass(order: Order, lane: int, lanes: int, number: int) -> EpochPlan:
        return order.plan(number, Shard(1, (lane - number * order.row_count) % lanes, lanes, "pad"))

    def rows(self, turns: Rows) -> Rows:
        """Return the row at each of the rank's turns with this source."""
        order = self._order
        passes, positions = np.divmod(turns * self._lanes + self._lane, order.row_count)
        for number, at in by_number(passes):
            if order.interleaved:
                positions[at] = self._plan(number).rows_at(positions[at])
            else:
                positions[at] = shuffled_at(derive_key(order.seed, number, "order"), order.row_count, positions[at])
        return positions

    def schedule(self, start: int, stop: int) -> Schedule | None:
        """Return when the rows of these turns are to be read, if the source is read through a window."""
        size, lanes, parts = self._order.row_count, self._lanes, []
        while self._order.interleaved and start < stop:
            number, position = divmod(start * lanes + self._lane, size)
            count = min(stop - start, -((position - size) // lanes))
            if (whole := self._plan(number).schedule) is None:
                return None
            parts.append(_part_of(whole, position // lanes, position // lanes + count))
            start += count
        return _end_to_end(parts) if parts else None


class Mixed(Order):
    """This draws from sources whose rows start at `starts`, in these `shares`, each by its own order.

    If some source is shuffled in blocks, the ranks take turns, and each walks its own blocks of every source.
    """

    def __init__(
        self, orders: Sequence[Order], shares: Sequence[Fraction], starts: Rows, length: int, seed: int
    ) -> None:
        super().__init__(int(starts[-1]), seed)
        self._orders, self._starts, self._length = orders, starts, length
        self._tree = _forks({source: share for source, share in enumerate(shares) if share})
        self.interleaved = any(order.interleaved for order, share in zip(orders, shares, strict=True) if share)
        self.mode = "blocks" if self.interleaved else "full"

    def length(self, epoch: int) -> int:
        return self._length

    def _fill(self, plan: EpochPlan, epoch: int) -> EpochPlan:
        shard, before = plan.steps.shard, epoch * self._length
        rank, lanes = (shard.rank, shard.world_size) if self.interleaved else (0, 1)
        walks = [_Walk(order, (before + rank) % lanes, lanes) for order in self._orders]

        def rows_at(positions: Rows) -> Rows:
            rows = np.empty(len(positions), np.int64)
            for source, places, turns in _draws(self._tree, (before + positions) // lanes, np.arange(len(positions))):
                rows[places] = self._starts[source] + walks[source].rows(turns)
            return rows

        own = range(plan.steps.start + rank, self._length, lanes)
        first = (before + own.start) // lanes
        counts = _counts(self._tree, np.array([first, first + len(own)]))
        schedules = [walk.schedule(*counts[at].tolist()) if at in counts else None for at, walk in enumerate(walks)]
        return replace(plan, rows=rows_at, source_schedules=schedules)

    def fingerprint(self) -> str:
        orders = (order.fingerprint() if order.interleaved else "full" for order in self._orders)
        return f"mix ({digest(repr(self._tree), self._length, *orders)})"
