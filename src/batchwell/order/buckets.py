"""Groups rows of like length into batches, so that little of a padded batch is padding."""

from __future__ import annotations

import contextlib
import itertools
from typing import NamedTuple

import numpy as np

from batchwell._native.arrays import Rows, ceil_div
from batchwell._native.hashing import derive_key, digest
from batchwell._native.shuffles import permutation
from batchwell.dataset.column import read_decoded
from batchwell.dataset.field import is_text, summary
from batchwell.dataset.lengths import lengths_of
from batchwell.dataset.table import Table
from batchwell.errors import unknown, whole_number
from batchwell.io.context import ReadContext
from batchwell.order.batchers import Batches, VaryingBatches, rearranged
from batchwell.order.steps import with_more_batches
from batchwell.order.streams import Spec, Stream

# Lengths within this many percent count as alike, and are shuffled. A batch ends before it is less full than this.
_ALIKE_PERCENT, _LEAST_FILLED_PERCENT = 3, 92


class Buckets:
    """Shuffles rows of like length together, so that rows times the longest is at most `max_items`.

    `field` has a first axis that varies, or is text, or is a whole number that gives each row's length. At most 8% of
    any batch is padding.
    """

    def __init__(self, field: str, max_items: int) -> None:
        if not isinstance(field, str):
            raise TypeError(f"Buckets takes the name of the field whose length varies, not {field!r:.60}.")
        self.field, self.max_items = field, whole_number("max_items", max_items, 1)


def bucket_lengths(buckets: Buckets, table: Table) -> Rows:
    """Return the length by which each row counts, or raise ValueError if one fits in no batch."""
    name, max_items = buckets.field, buckets.max_items
    if name not in table.columns:
        raise ValueError(unknown("field for Buckets:", name, table.columns))
    column = table.columns[name]
    if column.field.shape or is_text(column.field):
        lengths = lengths_of(column)
    elif column.field.dtype.kind in "iu":
        lengths = np.asarray(read_decoded(column, np.arange(len(column)), ReadContext()), np.int64)
    else:
        raise ValueError(f"Buckets needs a field with a length, but {name!r} is {summary(column.field)}.")
    if len(bad := np.flatnonzero((lengths < 0) | (lengths > max_items))):
        raise ValueError(
            f"{column.locate(int(bad[0]))}: {name!r} has the length {lengths[bad[0]]:,}, so no batch within "
            f"max_items={max_items:,} can hold it, nor {len(bad) - 1:,} other rows. Raise max_items to "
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


class _Cuts(NamedTuple):
    """An epoch's rows, cut into a share for each rank, the shares into pools, and the pools into batches.

    Each has the edges of its parts, as places in `rows`.
    """

    rows: Rows
    shares: Rows
    pools: Rows
    batches: Rows


def _within(edges: Rows, start: int, stop: int) -> Rows:
    return edges[np.searchsorted(edges, start) : np.searchsorted(edges, stop, side="right")]


class BucketBatches(VaryingBatches):
    """Sorts each pool of a stream by length, cuts it into batches, and shuffles those.

    By default the whole epoch is one pool. With `pool_rows`, each rank gets a share of the stream with equally many
    items, in pools of at most that many rows. A rank holds about 50 bytes for each row of the epoch.
    """

    lengths: Rows

    def __init__(self, stream: Stream, lengths: Rows, max_items: int, pool_rows: int | None) -> None:
        super().__init__(stream)
        self.lengths, self.max_items, self.pool_rows = lengths, max_items, pool_rows
        self._bands = _bands(lengths)
        self._latest_cuts: tuple[object, _Cuts] | None = None
        self._latest_batches: tuple[object, Batches] | None = None

    @property
    def mode(self) -> str:
        return "blocks" if self.pool_rows else "buckets"

    def _batch_edges(self, rows: Rows, pools: Rows) -> Rows:
        edges = [pools[:1]]
        for start, stop in itertools.pairwise(pools.tolist()):
            pool = rows[start:stop]
            edges.append(start + _batch_edges(self.lengths[pool], self._bands[pool], self.max_items)[1:])
        return np.concatenate(edges)

    def _cut(self, epoch: int, ranks: int) -> _Cuts:
        positions = np.arange(self.stream.begin(epoch))
        rows = self.stream.epoch(epoch, 1).rows_at(positions)
        if not (self.pool_rows and len(rows)):
            whole = np.unique([0, len(rows)])
            return _Cuts(rows, np.array([0, len(rows)]), whole, self._batch_edges(rows, whole))
        # Shares with equally many items have about equally many batches. But one of long rows may have too few rows
        # to make as many batches as the others.
        with contextlib.suppress(ValueError):
            return self._cut_in_shares(rows, np.cumsum(self.lengths[rows]), ranks, self.pool_rows)
        return self._cut_in_shares(rows, positions + 1, ranks, self.pool_rows)

    def _cut_in_shares(self, rows: Rows, totals: Rows, ranks: int, pool_rows: int) -> _Cuts:
        """Give each rank an equal part of the running `totals`, in equally many batches."""
        shares = np.append(0, np.searchsorted(totals, np.arange(1, ranks + 1) * totals[-1] // ranks, side="right"))
        pools = [0]
        for start, stop in itertools.pairwise(shares.tolist()):
            count = ceil_div(stop - start, pool_rows)
            pools += [start + (stop - start) * (number + 1) // count for number in range(count)]
        batches = self._batch_edges(rows, np.array(pools))
        by_share = [_within(batches, start, stop) for start, stop in itertools.pairwise(shares.tolist())]
        most = max(map(len, by_share))
        by_share = [with_more_batches(edges, most - len(edges), len(edges)) for edges in by_share]
        return _Cuts(rows, shares, np.array(pools), np.unique(np.concatenate(by_share)))

    def _shuffled_pool(self, cuts: _Cuts, start: int, stop: int, key: int) -> tuple[Rows, Rows]:
        places = start + permutation(derive_key(key, start, "rows"), stop - start)
        places = places[np.argsort(self._bands[cuts.rows[places]], kind="stable")]
        edges = _within(cuts.batches, start, stop) - start
        return rearranged(places, edges, permutation(derive_key(key, start, "batches"), len(edges) - 1))

    def _shuffled(self, cuts: _Cuts, key: int) -> Batches:
        places = [np.zeros(0, np.int64)]
        sizes = [np.zeros(1, np.int64)]
        shares = len(cuts.shares) - 1
        for share in permutation(derive_key(key, "shares"), shares).tolist():
            pools = _within(cuts.pools, *cuts.shares[share : share + 2]).tolist()
            for pool in permutation(derive_key(key, share, "pools"), len(pools) - 1).tolist():
                pool_places, edges = self._shuffled_pool(cuts, pools[pool], pools[pool + 1], key)
                places.append(pool_places)
                sizes.append(np.diff(edges))
        edges = np.cumsum(np.concatenate(sizes))
        # Each step takes the next batch of every share.
        by_step = np.arange(len(edges) - 1).reshape(shares, -1).T.ravel()
        in_order, edges = rearranged(np.concatenate(places), edges, by_step)
        pool_numbers = np.searchsorted(cuts.pools, in_order, side="right").astype(np.int32) if self.pool_rows else None
        return Batches(cuts.rows[in_order], edges, pool_numbers)

    def batches(self, epoch: int, world_size: int) -> Batches:
        ranks = world_size if self.pool_rows else 1
        cuts_key = None if self.stream.is_fixed else epoch, ranks
        if self._latest_cuts is None or self._latest_cuts[0] != cuts_key:
            self._latest_cuts = cuts_key, self._cut(epoch, ranks)
        if self._latest_batches is None or self._latest_batches[0] != (epoch, ranks):
            key = derive_key(self.stream.seed, epoch, "buckets")
            self._latest_batches = (epoch, ranks), self._shuffled(self._latest_cuts[1], key)
        return self._latest_batches[1]

    def spec(self) -> Spec:
        sizes = {"max_items": self.max_items, "lengths": digest(self.lengths), "pool_rows": self.pool_rows}
        return {"kind": "buckets", **sizes, "stream": self.stream.spec()}
