"""Groups rows of like length into batches, so that little of a padded batch is padding."""

from __future__ import annotations

import itertools
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from batchwell._native.arrays import Rows
from batchwell._native.hashing import derive_key, digest
from batchwell.dataset.blocks import Blocks
from batchwell.dataset.column import Column, read_decoded
from batchwell.dataset.field import is_text, summary
from batchwell.dataset.rows import rows_of_runs
from batchwell.dataset.table import Table
from batchwell.dataset.tiles import measured_sizes
from batchwell.errors import unknown, whole_number
from batchwell.io import index_cache
from batchwell.io.context import ReadContext
from batchwell.order.batched import Batched, BatchSteps, with_more_batches
from batchwell.order.orders import Order, permutation, spread_permutation
from batchwell.order.plan import LOADS_IN_ROOM, EpochPlan, Schedule, Shard, cut_pieces, merge_pieces

# Lengths within this many percent count as alike, and are shuffled. A batch ends before it is less full than this.
_ALIKE_PERCENT, _LEAST_FILLED_PERCENT = 3, 92


def _lengths_of(column: Column) -> Rows:
    """Return each sample's length on its first axis, from an index if there is one, and otherwise from a scan."""
    if column.field.shape and (known := column.sizes_on_axis(0)) is not None:
        return known
    if column.storage().in_memory:
        return measured_sizes(column, 0)
    entry = ["lengths", column.paths(), column.fingerprint()], column.cache_key()
    if (kept := index_cache.load_bytes(*entry)) is None:
        index_cache.save_bytes(*entry, kept := measured_sizes(column, 0).tobytes())
    return np.frombuffer(kept, np.int64)


class Buckets:
    """This batch sampler shuffles rows of like length together, so that rows times the longest is at most `max_items`.

    `field` has a first axis that varies, or is text, or is a whole number that gives each row's length. At most 8% of
    any batch is padding.
    """

    def __init__(self, field: str, max_items: int) -> None:
        if not isinstance(field, str):
            raise TypeError(f"Buckets takes the name of the field whose length varies, not {field!r:.60}.")
        self._field, self._max_items = field, whole_number("max_items", max_items, 1)

    def _lengths(self, table: Table) -> Rows:
        if self._field not in table.columns:
            raise ValueError(unknown("field for Buckets:", self._field, table.columns))
        column = table.columns[self._field]
        if column.field.shape or is_text(column.field):
            lengths = _lengths_of(column)
        elif column.field.dtype.kind in "iu":
            lengths = np.asarray(read_decoded(column, np.arange(len(column)), ReadContext()), np.int64)
        else:
            raise ValueError(f"Buckets needs a field with a length, but {self._field!r} is {summary(column.field)}.")
        if len(bad := np.flatnonzero((lengths < 0) | (lengths > self._max_items))):
            raise ValueError(
                f"{column.locate(int(bad[0]))}: {self._field!r} has the length {lengths[bad[0]]:,}, so no batch within "
                f"max_items={self._max_items:,} can hold it, nor {len(bad) - 1:,} other rows. Raise max_items to "
                f"{lengths.max():,}, or leave such rows out with subset()."
            )
        return np.maximum(lengths, 1)


def _bands(lengths: Rows) -> Rows:
    """Number the lengths, alike for those that are alike, and lower for longer ones."""
    bounds, longest = [1], int(lengths.max(initial=1))
    while bounds[-1] <= longest:
        bounds.append(max(bounds[-1] + 1, bounds[-1] * (100 + _ALIKE_PERCENT) // 100))
    # NumPy sorts numbers of 16 bits in linear time.
    return (len(bounds) - np.searchsorted(bounds, lengths, side="right")).astype(np.int16)


def _batch_edges(lengths: Rows, bands: Rows, max_items: int) -> Rows:
    """Cut rows that are sorted by band into batches. The edges hold for any order within each band."""
    order = np.argsort(bands, kind="stable")
    starts = np.flatnonzero(np.diff(bands[order], prepend=-1))
    longest, shortest = (extreme.reduceat(lengths[order], starts) for extreme in (np.maximum, np.minimum))
    ends = np.append(starts[1:], len(order))
    least, edges = np.repeat(shortest, ends - starts), [0]
    for end, length in zip(ends.tolist(), longest.tolist(), strict=True):
        edges += range(edges[-1] + max_items // length, end + 1, max_items // length)
        if edges[-1] < end:
            totals = np.cumsum(least[edges[-1] :][: max_items // length])
            is_full = totals * 100 >= np.arange(1, len(totals) + 1) * length * _LEAST_FILLED_PERCENT
            edges.append(edges[-1] + int(is_full.sum()))
    return np.array(edges, np.int64)


def _rearranged(items: Rows, edges: Rows, order: Rows) -> tuple[Rows, Rows]:
    """Return the items, and their batches' edges, with the batches in `order`."""
    sizes = np.diff(edges)[order]
    return items[rows_of_runs(edges[order], sizes)], np.append(0, np.cumsum(sizes))


class _Layout(NamedTuple):
    """A layout cuts a list of rows into a share for each rank, the shares into pools, and the pools into batches.

    Each has the edges of its parts, as places in `rows`.
    """

    rows: Rows
    shares: Rows
    pools: Rows
    batches: Rows


def _within(edges: Rows, start: int, stop: int) -> Rows:
    return edges[np.searchsorted(edges, start) : np.searchsorted(edges, stop, side="right")]


class Bucketed(Batched):
    """This order has the batches of a `Buckets`, over all the rows or over those that `drawn` gives for the epoch."""

    mode = "buckets"

    def __init__(self, buckets: Buckets, table: Table, seed: int, drawn: Order | None = None) -> None:
        super().__init__(len(table), seed)
        self._lengths, self._max_items, self._drawn = buckets._lengths(table), buckets._max_items, drawn
        self._bands = _bands(self._lengths)
        self._known: tuple[object, _Layout] | None = None
        self._latest: tuple[object, tuple[Rows, Rows]] | None = None

    def length(self, epoch: int) -> int:
        return self._drawn.length(epoch) if self._drawn else self.row_count

    def _cut(self, rows: Rows, pools: Rows) -> Rows:
        own = (rows[start:stop] for start, stop in itertools.pairwise(pools.tolist()))
        cuts = (_batch_edges(self._lengths[one], self._bands[one], self._max_items)[1:] for one in own)
        return np.concatenate([pools[:1], *(edges + start for edges, start in zip(cuts, pools, strict=False))])

    def _lay_out(self, epoch: int, world_size: int) -> _Layout:
        rows = np.arange(self.length(epoch))
        if self._drawn:
            rows = self._drawn.plan(epoch, Shard(1)).rows_at(rows)
        whole = np.unique([0, len(rows)])
        return _Layout(rows, np.array([0, len(rows)]), whole, self._cut(rows, whole))

    def _layout(self, epoch: int, world_size: int) -> _Layout:
        key = epoch if self._drawn else None, world_size
        if self._known is None or self._known[0] != key:
            self._known = key, self._lay_out(epoch, world_size)
        return self._known[1]

    def _shuffled_pool(self, layout: _Layout, start: int, stop: int, key: int) -> tuple[Rows, Rows]:
        places = start + permutation(derive_key(key, start, "rows"), stop - start)
        places = places[np.argsort(self._bands[layout.rows[places]], kind="stable")]
        edges = _within(layout.batches, start, stop) - start
        return _rearranged(places, edges, permutation(derive_key(key, start, "batches"), len(edges) - 1))

    def _arranged(self, epoch: int, world_size: int) -> tuple[Rows, Rows]:
        """Return the place in the layout's rows of each of the epoch's positions, and the batches' edges."""
        if self._latest is None or self._latest[0] != (epoch, world_size):
            layout, key = self._layout(epoch, world_size), derive_key(self.seed, epoch, "buckets")
            places, sizes, shares = [np.zeros(0, np.int64)], [np.zeros(1, np.int64)], len(layout.shares) - 1
            for share in permutation(derive_key(key, "shares"), shares).tolist():
                pools = _within(layout.pools, *layout.shares[share : share + 2]).tolist()
                for pool in permutation(derive_key(key, share, "pools"), len(pools) - 1).tolist():
                    own, edges = self._shuffled_pool(layout, pools[pool], pools[pool + 1], key)
                    places.append(own)
                    sizes.append(np.diff(edges))
            edges = np.cumsum(np.concatenate(sizes))
            # Each step takes the next batch of every share.
            by_step = np.arange(len(edges) - 1).reshape(shares, -1).T.ravel()
            self._latest = (epoch, world_size), _rearranged(np.concatenate(places), edges, by_step)
        return self._latest[1]

    def _edges(self, epoch: int, world_size: int) -> Rows:
        return self._arranged(epoch, world_size)[1]

    def _fill(self, plan: EpochPlan, epoch: int) -> EpochPlan:
        ranks = plan.steps.shard.world_size
        return replace(
            plan, rows=self._layout(epoch, ranks).rows[self._arranged(epoch, ranks)[0]], lengths=self._lengths
        )

    def fingerprint(self) -> str:
        return f"buckets ({digest(self._max_items, self._lengths, self._drawn.fingerprint() if self._drawn else '')})"


class BucketedInBlocks(Bucketed):
    """This forms its batches within pools of blocks that fit in `room` rows, so that each block is decoded once.

    The seed alone chooses the blocks of each pool, so that every epoch has equally many steps.
    """

    mode = "blocks"
    interleaved = True

    def __init__(self, buckets: Buckets, table: Table, seed: int, blocks: Blocks, room: int) -> None:
        super().__init__(buckets, table, seed)
        self._blocks, pieces = blocks, cut_pieces(blocks.edges, max(1, room // 4))
        self._load_rows = max(int(np.diff(pieces).max()), room // LOADS_IN_ROOM)
        self._pool_rows, count = max(1, room - 2 * self._load_rows), len(pieces) - 1
        parts = max(1, min(self._pool_rows * count // self.row_count, count // 2))
        order = spread_permutation(derive_key(seed, "pools"), count, parts)
        self._rows, self._pieces = _rearranged(blocks.rows_in(0, self.row_count), pieces, order)

    def _lay_out(self, epoch: int, world_size: int) -> _Layout:
        # Shares with equally many items have about equally many batches.
        totals = np.cumsum(self._lengths[self._rows])
        shares = np.append(0, np.searchsorted(totals, np.arange(1, world_size + 1) * totals[-1] // world_size, "right"))
        pools = [0]
        for start, stop in itertools.pairwise(shares.tolist()):
            count = -((start - stop) // self._pool_rows)
            pools += [start + (stop - start) * (number + 1) // count for number in range(count)]
        batches = self._cut(self._rows, np.array(pools))
        own = [_within(batches, start, stop) for start, stop in itertools.pairwise(shares.tolist())]
        most = max(map(len, own))
        evened = [with_more_batches(edges, most - len(edges), len(edges)) for edges in own]
        return _Layout(self._rows, shares, np.array(pools), np.unique(np.concatenate(evened)))

    def _fill(self, plan: EpochPlan, epoch: int) -> EpochPlan:
        shard = plan.steps.shard
        (places, edges), pools = self._arranged(epoch, shard.world_size), self._layout(epoch, shard.world_size).pools
        batches = np.arange(shard.rank, len(edges) - 1, shard.world_size)
        own = _rearranged(places, edges, batches[edges[batches] >= plan.steps.start])[0]
        pool = np.searchsorted(pools, own, side="right")
        visit = np.cumsum(np.diff(pool, prepend=-1) != 0)
        turns = np.lexsort((own, visit))
        piece = np.searchsorted(self._pieces, own[turns], side="right")
        starts = np.flatnonzero((np.diff(piece, prepend=-1) != 0) | (np.diff(visit, prepend=-1) != 0))
        loads = merge_pieces(np.append(starts, len(own)), self._load_rows)
        schedule = Schedule(self._rows[own], turns, loads, min(len(own), self._pool_rows + self._load_rows))
        return replace(plan, rows=self._rows[places], schedule=schedule, lengths=self._lengths)

    def continued(self, epoch: int, shard: Shard, start: int, first_world_size: int) -> EpochPlan:
        places, edges = self._arranged(epoch, first_world_size)
        if shard.world_size == first_world_size and start in edges[::first_world_size]:
            return self.plan(epoch, shard, start)
        steps = BatchSteps(shard, edges, start)
        return EpochPlan(derive_key(self.seed, epoch), steps, self._rows[places], lengths=self._lengths)

    def fingerprint(self) -> str:
        return f"{super().fingerprint()} in pools of {self._pool_rows} rows ({digest(self._pieces)})"
