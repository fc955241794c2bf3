"""Shuffles data that does not fit in memory, so that each of its blocks is decoded about once an epoch."""

from __future__ import annotations

import copy
import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from batchwell._native.arrays import Array, Rows, ceil_div, index_type, offsets_of, part_at
from batchwell._native.hashing import derive_key
from batchwell._native.shuffles import shuffled_at, spread_permutation
from batchwell.dataset.blocks import cut_pieces, merge_pieces
from batchwell.dataset.rows import rows_of_runs
from batchwell.dataset.views import by_number
from batchwell.order.streams import Epoch, Spec, Stream

# What the blocks of a pool cost is counted in whole parts of this, so that every machine cuts the same pools.
_POOL_UNITS = 1 << 24


class BlockMap(NamedTuple):
    """Rows, or windows, grouped into blocks. Block `j` has the rows `rows_of(arange(edges[j], edges[j + 1]))`."""

    edges: Rows
    rows_of: Callable[[Rows], Rows]
    spec: Spec
    # For windows, the share of the memory that each block's tiles take.
    shares: Array | None = None


class _BlockStream(Stream):
    """A stream that shuffles pieces of blocks, which lie between `edges`."""

    mode = "blocks"
    # The length of each rank's run, unless they are equal.
    run_sizes: Sequence[int] = ()

    def __init__(self, blocks: BlockMap, edges: Rows, seed: int) -> None:
        super().__init__(int(edges[-1]), seed)
        self.blocks, self.edges = blocks, edges

    def _shuffled(self, key: int, at_once: float) -> tuple[Rows, Rows]:
        """Return the pieces in a random order, and their edges when they are laid end to end in it."""
        pieces = spread_permutation(key, len(self.edges) - 1, at_once)
        return pieces, offsets_of(np.diff(self.edges)[pieces])

    def _rows_at(self, places: Rows, pieces: Rows, starts: Rows) -> Rows:
        """Return the rows at some places of a result of `_shuffled`."""
        at = part_at(starts, places)
        return self.blocks.rows_of(places - starts[at] + self.edges[pieces[at]])

    def _run_of(self, rank: int, world_size: int) -> tuple[int, int]:
        """Return where a rank's run of the shuffled rows starts, and its length."""
        if self.run_sizes:
            return sum(self.run_sizes[:rank]), self.run_sizes[rank]
        each, extra = divmod(self.row_count, world_size)
        return rank * each + min(rank, extra), each + (rank < extra)

    def divided(self, sizes: Sequence[int]) -> Stream:
        stream = copy.copy(self)
        stream.run_sizes = sizes
        return stream


def _by_rank(rows_of_rank: Callable[[int, Rows], Array], world_size: int, positions: Rows) -> Rows:
    """Return the rows at any positions, given those at each rank's turns."""
    if world_size == 1:
        return rows_of_rank(0, positions.copy()).astype(np.int64, copy=False)
    turns, ranks = np.divmod(positions, world_size)
    if len(ranks) and (ranks == ranks[0]).all():
        return rows_of_rank(int(ranks[0]), turns).astype(np.int64, copy=False)
    for rank, places in by_number(ranks):
        turns[places] = rows_of_rank(rank, turns[places])
    return turns


class BlockShuffled(_BlockStream):
    """Shuffles the blocks, gives each rank an equal run of their rows, and mixes that run in a shuffle buffer.

    Blocks are cut into pieces of at most `piece_rows`, which enter the buffer in loads of at most `load_rows` whenever
    they fit. The buffer holds `buffer_rows`, and gives up a random one at each turn. A rank lists its run, at 4 bytes
    a row.
    """

    by_rank = True

    def __init__(self, blocks: BlockMap, piece_rows: int, load_rows: int, buffer_rows: int, seed: int) -> None:
        super().__init__(blocks, cut_pieces(blocks.edges, piece_rows), seed)
        self.piece_rows, self.load_rows, self.buffer_rows = piece_rows, load_rows, buffer_rows
        # The kernel that drains the buffer relies on this.
        if not int(np.diff(self.edges).max()) <= load_rows <= buffer_rows:
            raise ValueError("A piece must fit in a load, and a load in the buffer.")

    @property
    def blocks_at_once(self) -> float:
        """How many pieces are mixed at a time."""
        return self.buffer_rows * (len(self.edges) - 1) / self.row_count

    def epoch(self, epoch: int, world_size: int) -> Epoch:
        from batchwell._native.random_kernels import drain

        pieces, starts = self._shuffled(derive_key(self.seed, epoch, "blocks"), self.blocks_at_once)

        @functools.cache
        def rows_of_rank(rank: int) -> Array:
            first, count = self._run_of(rank, world_size)
            edges = np.clip(starts - first, 0, count)
            loads, rows = merge_pieces(np.unique(edges), self.load_rows), np.empty(count, index_type(self.row_count))
            firsts = self.edges[pieces] + edges[:-1] + first - starts[:-1]
            lengths = np.diff(edges)
            # Load by load, so that no other array is as long as the epoch.
            for begin, end in itertools.pairwise(np.searchsorted(edges, loads).tolist()):
                items = rows_of_runs(firsts[begin:end], lengths[begin:end])
                rows[edges[begin] : edges[end]] = self.blocks.rows_of(items)
            drain(derive_key(self.seed, epoch, "window", rank), loads, min(self.buffer_rows, count), rows)
            return rows

        def stretches(positions: range, source: int) -> Iterator[Array]:
            turn, rank = divmod(positions.start, world_size)
            yield rows_of_rank(rank)[turn : turn + len(positions)]

        return Epoch(functools.partial(_by_rank, lambda rank, turns: rows_of_rank(rank)[turns], world_size), stretches)

    def spec(self) -> Spec:
        sizes = {"piece_rows": self.piece_rows, "load_rows": self.load_rows, "buffer_rows": self.buffer_rows}
        return {"kind": "blocks", "blocks": self.blocks.spec, **sizes}


class PoolShuffled(_BlockStream):
    """Shuffles blocks of windows, and gives each rank an equal run of them, cut into pools that `fill` the memory.

    A tile serves many windows, so it cannot leave a shuffle buffer row by row. Instead a pool's windows come in a
    shuffle that is computed by position, and then the next pool's. The memory does not grow with the windows.
    """

    by_rank = True

    def __init__(self, blocks: BlockMap, fill: float, seed: int) -> None:
        super().__init__(blocks, blocks.edges, seed)
        assert blocks.shares is not None
        self._fill = fill
        self.costs = np.ceil(np.minimum(blocks.shares / fill, 1) * _POOL_UNITS).astype(np.int64)

    @property
    def blocks_at_once(self) -> float:
        """How many blocks are mixed at a time."""
        return _POOL_UNITS / float(self.costs.mean())

    def epoch(self, epoch: int, world_size: int) -> Epoch:
        pieces, starts = self._shuffled(derive_key(self.seed, epoch, "blocks"), self.blocks_at_once)

        @functools.cache
        def pools_of(rank: int) -> Rows:
            first, count = self._run_of(rank, world_size)
            turns = np.clip(starts - first, 0, count)
            totals = offsets_of(self.costs[pieces] * (np.diff(turns) > 0))
            # Pools are made about equal, since a small last one would mix badly.
            equal = totals[-1] // ceil_div(totals[-1], _POOL_UNITS) + self.costs.max()
            return np.append(turns[np.searchsorted(totals, merge_pieces(totals, min(equal, _POOL_UNITS))[:-1])], count)

        def rows_of_rank(rank: int, turns: Rows) -> Rows:
            pools, key = pools_of(rank), derive_key(self.seed, epoch, "pool", rank)
            for pool, at in by_number(part_at(pools, turns)):
                begin, end = pools[pool : pool + 2].tolist()
                turns[at] = begin + shuffled_at(derive_key(key, pool), end - begin, turns[at] - begin)
            return self._rows_at(turns + self._run_of(rank, world_size)[0], pieces, starts)

        return Epoch(functools.partial(_by_rank, rows_of_rank, world_size))

    def spec(self) -> Spec:
        return {"kind": "pools", "blocks": self.blocks.spec, "fill": self._fill}


class WholeBlocks(_BlockStream):
    """The blocks in a random order, each with its rows as they are stored, for a batcher that shuffles within pools.

    Any `pool_rows` consecutive rows fit in memory. If the stream `is_fixed`, the seed alone gives the order.
    """

    def __init__(self, blocks: BlockMap, piece_rows: int, pool_rows: int, is_fixed: bool, seed: int) -> None:
        super().__init__(blocks, cut_pieces(blocks.edges, piece_rows), seed)
        self._piece_rows, self.pool_rows, self.is_fixed = piece_rows, pool_rows, is_fixed

    @property
    def blocks_at_once(self) -> float:
        """How many pieces a pool has."""
        return self.pool_rows * (len(self.edges) - 1) / self.row_count

    def pieces_in_order(self, epoch: int) -> tuple[Rows, Rows]:
        """Return an epoch's pieces, and their edges when they are laid end to end."""
        key = derive_key(self.seed, "pools") if self.is_fixed else derive_key(self.seed, epoch, "pools")
        return self._shuffled(key, self.pool_rows * (len(self.edges) - 1) // self.row_count)

    def epoch(self, epoch: int, world_size: int) -> Epoch:
        pieces, starts = self.pieces_in_order(epoch)
        return Epoch(lambda positions: self._rows_at(positions, pieces, starts))

    def spec(self) -> Spec:
        sizes = {"piece_rows": self._piece_rows, "pool_rows": self.pool_rows}
        return {"kind": "whole blocks", "blocks": self.blocks.spec, **sizes, "is_fixed": self.is_fixed}
