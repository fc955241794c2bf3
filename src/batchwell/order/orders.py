"""Defines the orders. An epoch is one global order: which row stands at each position."""

from __future__ import annotations

import copy
import functools
import itertools
from abc import ABC, abstractmethod
from dataclasses import replace

import numpy as np

from batchwell._native.arrays import Rows
from batchwell._native.hashing import derive_key, digest
from batchwell.dataset.blocks import Blocks
from batchwell.dataset.rows import look_up, selection_digest
from batchwell.dataset.views import by_number
from batchwell.order.plan import LOADS_IN_ROOM, EpochPlan, Schedule, Shard, Steps, cut_pieces, index_type, merge_pieces
from batchwell.order.window_blocks import WindowBlocks

# Above this, an array of the whole shuffle would take each rank more than 128 MiB.
_MOST_LISTED_ROWS = 1 << 24


def permutation(key: int, length: int) -> Rows:
    from batchwell._native.random_kernels import shuffle

    rows = np.arange(length, dtype=np.int64)
    shuffle(key, rows)
    return rows


def spread_permutation(key: int, length: int, parts: int) -> Rows:
    """Return a random order in which each run of about `parts` items has one from every part of `range(length)`."""
    shuffled = permutation(derive_key(key, "within"), length)
    by_part = shuffled[np.argsort(shuffled * parts // length, kind="stable")]
    part = by_part * parts // length
    round_number = np.arange(length) - np.searchsorted(part, part)
    return by_part[np.lexsort((permutation(derive_key(key, "between"), length), round_number))]


class Order(ABC):
    """An order says which row stands at each position of each epoch."""

    mode: str
    # Whether each rank has an order of its own, so that ranks take turns and the world size is part of the order.
    interleaved = False

    def __init__(self, row_count: int, seed: int) -> None:
        self.row_count, self.seed = row_count, seed

    def length(self, epoch: int) -> int:
        """Return how many positions the epoch has, without settling its order."""
        return self.row_count

    def begin(self, epoch: int) -> int:
        """Settle the epoch's order, and return its length."""
        return self.length(epoch)

    def step_count(self, epoch: int, shard: Shard) -> int:
        """Return how many batches a rank gets in the whole epoch."""
        return len(Steps(shard, self.length(epoch)))

    def _steps(self, epoch: int, shard: Shard, start: int) -> Steps:
        return Steps(shard, self.begin(epoch), start, self.interleaved)

    def plan(self, epoch: int, shard: Shard, start: int = 0) -> EpochPlan:
        """Return a rank's batches from the position `start` on."""
        steps = self._steps(epoch, shard, start)
        empty = EpochPlan(derive_key(self.seed, epoch), steps, range(0))
        return self._fill(empty, epoch) if len(steps) else empty

    def continued(self, epoch: int, shard: Shard, start: int, first_world_size: int) -> EpochPlan:
        """Return a rank's batches for the rest of an interleaved epoch that `first_world_size` ranks began.

        The positions keep the rows that those ranks would have had, so each remaining row comes once.
        """
        if shard.world_size == first_world_size and start % first_world_size == 0:
            return self.plan(epoch, shard, start)

        @functools.cache
        def plan_of(rank: int) -> EpochPlan:
            plan = self.plan(epoch, Shard(1, rank, first_world_size, "pad"))
            return replace(plan, schedule=None, source_schedules=())

        def rows_at(positions: Rows) -> Rows:
            rows = np.empty(len(positions), np.int64)
            for rank, places in by_number(positions % first_world_size):
                rows[places] = plan_of(rank).rows_at(positions[places])
            return rows

        return EpochPlan(derive_key(self.seed, epoch), self._steps(epoch, shard, start), rows_at)

    @abstractmethod
    def _fill(self, plan: EpochPlan, epoch: int) -> EpochPlan:
        """Return `plan` with its rows."""

    def asked_epoch(self) -> int | None:
        """Return the epoch that the user has set on a sampler of their own, if they have since it was last listed."""
        return None

    def note_epoch(self) -> None:  # noqa: B027 (only a sampler has an epoch of its own)
        """Take the sampler's present epoch as heard, so that `asked_epoch` does not give it again."""

    def draws_by_rank(self, launched: int) -> int:
        """Return the rank that keys the draws if this order may be one rank's part already, and otherwise 0."""
        return 0

    def fingerprint(self) -> str:
        """Return text that differs between orders. Saved states hold it."""
        return self.mode

    def window_sizes(self) -> dict[str, int] | None:
        """Return the sizes that the order took from estimates, for a state to hold."""
        return None

    def as_saved(self, fingerprint: object, window: object) -> Order:
        """Return this order as it was when a state with this fingerprint and these window sizes was saved."""
        return self

    def listing_digest(self, epoch: int, version: int) -> str | None:
        """Return what a state of `version` holds of the epoch's rows, unless the fingerprint settles them."""
        return None


def shuffled_at(key: int, length: int, positions: Rows) -> Rows:
    """Return the items at some positions of a shuffle of `range(length)`, without making the rest of it."""
    from batchwell._native import random_kernels

    rows = np.empty(len(positions), np.int64)
    random_kernels.shuffled_at(key, length, positions, rows)
    return rows


class Shuffled(Order):
    """This is a shuffle of all the rows. Unless it is `listed` in an array, each position's row is computed alone."""

    mode = "full"

    def __init__(self, row_count: int, seed: int, listed: bool = False) -> None:
        super().__init__(row_count, seed)
        self._listed = listed or row_count <= _MOST_LISTED_ROWS

    def _fill(self, plan: EpochPlan, epoch: int) -> EpochPlan:
        key = derive_key(self.seed, epoch, "order")
        if self._listed:
            return replace(plan, rows=permutation(key, self.row_count))
        return replace(plan, rows=functools.partial(shuffled_at, key, self.row_count))

    def fingerprint(self) -> str:
        return self.mode if self._listed else "full, computed by position"

    def as_saved(self, fingerprint: object, window: object) -> Order:
        # States of version 1 come from a listed shuffle, however many rows it had.
        return Shuffled(self.row_count, self.seed, listed=fingerprint == self.mode)


class Stored(Order):
    """This is the order in which the rows are stored."""

    mode = "none"

    def _fill(self, plan: EpochPlan, epoch: int) -> EpochPlan:
        return replace(plan, rows=range(self.row_count))


class StoredInBlocks(Stored):
    """This is the stored order, read ahead with room for `room` rows, so that each block is decoded once."""

    def __init__(self, blocks: Blocks, room: int, load_rows: int, seed: int) -> None:
        super().__init__(len(blocks.rows), seed)
        longest = max(1, room // 2)
        runs = blocks.run_edges
        # A view that jumps between blocks decodes each once a load, so its loads are as long as can be.
        scattered = len(runs) - 1 > 2 * len(blocks)
        self._edges = merge_pieces(cut_pieces(runs, longest), longest if scattered else min(longest, load_rows))

    def _fill(self, plan: EpochPlan, epoch: int) -> EpochPlan:
        kind = index_type(self.row_count)
        runs = map(plan.steps.positions, range(len(plan)))
        rows = np.concatenate([np.arange(run.start, run.stop, dtype=kind) for run in runs])
        edges = np.searchsorted(rows, self._edges)
        schedule = Schedule(rows, np.arange(len(rows), dtype=kind), edges, int(np.diff(edges).max()))
        return replace(plan, rows=range(self.row_count), schedule=schedule)


class BlockShuffled(Order):
    """This shuffles the blocks, gives each rank an equal run of their rows, and mixes that run in a window.

    `room` is how many rows fit in memory: those in the window, and the load that is being decoded.
    """

    mode = "blocks"
    interleaved = True

    def __init__(self, blocks: Blocks, room: int, memory: int, seed: int) -> None:
        super().__init__(len(blocks.rows), seed)
        self._blocks, self._by_block, self._memory = blocks, blocks.rows, memory
        self._longest = max(1, room // 2)
        self._edges = cut_pieces(blocks.edges, self._longest)
        self._load_rows = max(int(np.diff(self._edges).max()), room // LOADS_IN_ROOM)
        self._window = max(self._load_rows, room - self._load_rows)

    def window_sizes(self) -> dict[str, int]:
        return {"memory": self._memory, "block": self._longest, "load": self._load_rows, "rows": self._window}

    def as_saved(self, fingerprint: object, window: object) -> Order:
        # Sizes that were chosen for another `memory` would not keep within this one.
        if not isinstance(window, dict) or window.get("memory") != self._memory:
            return self
        longest, load, rows = sizes = [window.get(name, 0) for name in ("block", "load", "rows")]
        if not all(type(size) is int and 0 < size < 1 << 62 for size in sizes):
            return self
        saved = copy.copy(self)
        saved._longest, saved._load_rows, saved._window = longest, load, rows
        saved._edges = cut_pieces(self._blocks.edges, longest)
        # The kernel that drains the window relies on this.
        return saved if int(np.diff(saved._edges).max()) <= load <= rows else self

    @property
    def blocks_in_window(self) -> float:
        return self._window * (len(self._edges) - 1) / self.row_count

    @property
    def mixes_everything(self) -> bool:
        return self._window >= self.row_count

    def _fill(self, plan: EpochPlan, epoch: int) -> EpochPlan:
        from batchwell._native.random_kernels import drain

        # Drawing from all parts of the file in turn keeps the window a fair sample of it, even if it is sorted.
        blocks = len(self._edges) - 1
        parts = max(1, min(int(self.blocks_in_window), blocks // 2))
        shuffled = spread_permutation(derive_key(self.seed, epoch, "blocks"), blocks, parts)
        rank, world_size = plan.steps.shard.rank, plan.steps.shard.world_size
        first_turn = plan.steps.start // world_size
        each, extra = divmod(self.row_count, world_size)
        first, count = rank * each + min(rank, extra), each + (rank < extra)
        unclipped = np.concatenate([[0], np.cumsum(np.diff(self._edges)[shuffled])]) - first
        edges, kind = np.clip(unclipped, 0, count), index_type(self.row_count)
        loads, window = merge_pieces(np.unique(edges), self._load_rows), min(self._window, count)
        turns, rows = np.empty(count, kind), np.zeros(max(count, 1), kind)
        drain(derive_key(self.seed, epoch, "window", rank), loads, window, turns)
        shifts = self._edges[shuffled] - unclipped[:-1]
        # Load by load, so that no other array is as long as the epoch.
        for begin, end in itertools.pairwise(loads.tolist()):
            items = np.arange(begin, end)
            items += shifts[np.searchsorted(edges, items, side="right") - 1]
            rows[turns[begin:end]] = look_up(self._by_block, items)
        return replace(plan, rows=rows, spacing=world_size, schedule=Schedule(rows, turns, loads, window, first_turn))

    def fingerprint(self) -> str:
        blocks = f"{selection_digest(self._by_block)}, {selection_digest(self._edges)}"
        return f"blocks ({blocks}) in a window of {self._window} rows, {self._load_rows} at a time"


class PoolShuffled(Order):
    """This shuffles blocks of windows, and gives each rank an equal run of them, cut into pools that fit in memory.

    A pool's windows come in a shuffle that is computed by position, and then the next pool's.
    """

    mode = "blocks"
    interleaved = True
    # The rest of the memory is for the tiles of the pool before, which workers may still be reading.
    _ROOM, _UNITS = 0.85, 1 << 24

    def __init__(self, blocks: WindowBlocks, seed: int) -> None:
        super().__init__(int(blocks.edges[-1]), seed)
        self._blocks = blocks
        self._costs = np.ceil(np.minimum(blocks.shares / self._ROOM, 1) * self._UNITS).astype(np.int64)

    @property
    def blocks_in_window(self) -> float:
        return self._UNITS / float(self._costs.mean())

    def _fill(self, plan: EpochPlan, epoch: int) -> EpochPlan:
        edges, shard = self._blocks.edges, plan.steps.shard
        parts = max(1, min(int(self.blocks_in_window), len(self._costs) // 2))
        shuffled = spread_permutation(derive_key(self.seed, epoch, "blocks"), len(self._costs), parts)
        each, extra = divmod(self.row_count, shard.world_size)
        first, count = shard.rank * each + min(shard.rank, extra), max(1, each + (shard.rank < extra))
        starts = np.append(0, np.cumsum(np.diff(edges)[shuffled])) - min(first, self.row_count - 1)
        turns = np.clip(starts, 0, count)
        totals = np.append(0, np.cumsum(self._costs[shuffled] * (np.diff(turns) > 0)))
        # Pools are made about equal, since a small last one would mix badly.
        equal = totals[-1] // -(-totals[-1] // self._UNITS) + self._costs.max()
        pools = np.append(turns[np.searchsorted(totals, merge_pieces(totals, min(equal, self._UNITS))[:-1])], count)
        key = derive_key(self.seed, epoch, "pool", shard.rank)

        def rows_at(positions: Rows) -> Rows:
            items = positions // shard.world_size
            for pool, at in by_number(np.searchsorted(pools, items, side="right") - 1):
                begin, end = pools[pool : pool + 2].tolist()
                items[at] = begin + shuffled_at(derive_key(key, pool), end - begin, items[at] - begin)
            places = np.searchsorted(starts, items, side="right") - 1
            return self._blocks.rows_of(items - starts[places] + edges[shuffled[places]])

        return replace(plan, rows=rows_at)

    def fingerprint(self) -> str:
        return f"pools of blocks ({digest(self._blocks.edges, self._costs)})"
