"""Chooses a loader's order from what it was asked for and what fits in memory, or makes a saved one again."""

from __future__ import annotations

import copy
import functools
import itertools
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from fractions import Fraction

from batchwell._native.hashing import derive_key
from batchwell.dataset.blocks import Blocks, blocks_of, in_runs
from batchwell.dataset.column import Column
from batchwell.dataset.mix import MixParts
from batchwell.dataset.rows import look_up
from batchwell.dataset.table import Table
from batchwell.dataset.windows import window_columns
from batchwell.errors import size_text
from batchwell.loader.budget import (
    TOLERABLE_DECODES,
    Budget,
    divide_memory,
    estimated_row_bytes,
    is_fetched,
    load_rows,
    measured_row_bytes,
    memory_of_sources,
)
from batchwell.loader.remote_runs import Sharing
from batchwell.order.batchers import Batcher, FixedBatches
from batchwell.order.block_streams import BlockMap, BlockShuffled, PoolShuffled, WholeBlocks
from batchwell.order.buckets import BucketBatches, Buckets, bucket_lengths
from batchwell.order.deals import Deal
from batchwell.order.listed import Listed, ListedBatches
from batchwell.order.mixed import Mixed
from batchwell.order.samplers import Sampler
from batchwell.order.sortedness import one_sided_field
from batchwell.order.streams import Shuffled, Spec, Stored, Stream
from batchwell.order.window_blocks import (
    FEWEST_BLOCKS,
    TiledSource,
    field_cut_from,
    saved_window_blocks,
    steps_decoded_per_step,
    window_blocks,
)

# Above this, an array of the whole shuffle would take each rank more than 128 MiB.
_MOST_LISTED_ROWS = 1 << 24
_BLOCKS_TO_MIX_WELL = 32
# The rest of the memory is for the tiles of the pool before, which workers may still be reading.
_POOL_FILL = 0.85
# Buckets cuts large blocks so that at least this many pieces fit.
_PIECES_IN_POOL = 4
_WINDOW_REMEDIES = "Raise memory=, or store it uncompressed or in smaller chunks."


def _block_map(blocks: Blocks) -> BlockMap:
    spec = {"field": blocks.field, "run_rows": blocks.run_rows, "digest": blocks.digest()}
    return BlockMap(blocks.edges, functools.partial(look_up, blocks.rows), spec)


def _saved_block_map(columns: Mapping[str, Column], length: int, spec: Spec) -> BlockMap:
    if "sources" in spec:
        return saved_window_blocks(columns, spec)
    name, run_rows = spec["field"], spec["run_rows"]
    if name is None:
        return _block_map(Blocks.even(length, run_rows))
    blocks = in_runs(columns[name], name, blocks_of(columns[name]), run_rows)
    if blocks is None:
        raise ValueError(f"{name!r} is no longer stored in blocks.")
    return _block_map(blocks)


def _saved_stream(columns: Mapping[str, Column], length: int, spec: Spec, seed: int) -> Stream:
    """Make the shuffle of one source from the numbers in its spec."""
    if spec["kind"] in ("none", "full"):
        return Stored(length, seed) if spec["kind"] == "none" else Shuffled(length, seed, bool(spec["listed"]))
    blocks = _saved_block_map(columns, length, spec["blocks"])
    if spec["kind"] == "pools":
        return PoolShuffled(blocks, spec["fill"], seed)
    if spec["kind"] == "blocks":
        return BlockShuffled(blocks, spec["piece_rows"], spec["load_rows"], spec["buffer_rows"], seed)
    return WholeBlocks(blocks, spec["piece_rows"], spec["pool_rows"], bool(spec["is_fixed"]), seed)


def _block_shuffled(blocks: Blocks, room: int, seed: int) -> BlockShuffled:
    """Return the block shuffle whose buffer, with the load that is being decoded, has `room` rows."""
    most_load_rows = load_rows(blocks, room)
    buffer_rows = max(most_load_rows, room - most_load_rows)
    return BlockShuffled(_block_map(blocks), max(1, room // 2), most_load_rows, buffer_rows, seed)


def _overflowing_tiles(budget: Budget) -> list[TiledSource]:
    """Return the sources of windows whose tiles the order must keep to."""
    return [
        tiled for tiled in budget.tiled if tiled.memory < tiled.size or (budget.apart and is_fetched(tiled.users[0]))
    ]


def shuffled_stream(budget: Budget, shuffle: bool | str, seed: int, in_mix: bool = False) -> Stream:
    """Return the shuffle that mixes one source best within its budget, unless `shuffle` names one."""
    length, tiled = budget.length, _overflowing_tiles(budget)
    # The cache of rows can follow any order, but that of tiles needs its own.
    if shuffle != "full" and tiled:
        return PoolShuffled(window_blocks(budget.columns, tiled), _POOL_FILL, seed)
    if shuffle != "full" and budget.blocks is not None:
        return _block_shuffled(budget.blocks, budget.room, seed)
    if shuffle == "blocks" and length and not any(map(window_columns, budget.columns.values())):
        # All the rows fit in the buffer, so the blocks make no difference.
        return _block_shuffled(Blocks.even(length, 1), 2 * length, seed)
    return Shuffled(length, seed, listed=length <= _MOST_LISTED_ROWS and not in_mix)


def _whole_blocks(budget: Budget, is_fixed: bool, seed: int) -> WholeBlocks | None:
    """Return the stream of one source for Buckets to cut into pools, if the source does not fit."""
    if budget.blocks is not None:
        pool_rows = max(1, budget.room - 2 * load_rows(budget.blocks, budget.room, _PIECES_IN_POOL))
        return WholeBlocks(_block_map(budget.blocks), max(1, budget.room // _PIECES_IN_POOL), pool_rows, is_fixed, seed)
    if not (tiled := _overflowing_tiles(budget)):
        return None
    blocks = window_blocks(budget.columns, tiled)
    # The blocks at a pool's two ends take their tiles too, though only some of their windows lie in it.
    blocks_at_once = max(1, PoolShuffled(blocks, _POOL_FILL, seed).blocks_at_once - 2)
    pool_rows = max(1, int(blocks_at_once * budget.length / (len(blocks.edges) - 1)))
    return WholeBlocks(blocks, budget.length, pool_rows, is_fixed, seed)


def _windows_overflow(tiled: TiledSource, budget: Budget) -> str:
    name = field_cut_from(tiled, budget.columns)
    where = "".join(f"{path}: " for path in budget.columns[name].paths()[:1])
    memory = size_text(budget.memory)
    return f"{where}{name!r} is cut from {size_text(tiled.size)}, which do not fit in memory={memory}"


def _refuse_if_one_sided(stream: Stream, budget: Budget) -> None:
    """Raise ValueError if a source is sorted by a label, and its stream mixes too few blocks to make up for that."""
    if not isinstance(stream, BlockShuffled | PoolShuffled | WholeBlocks) or stream.blocks_at_once >= FEWEST_BLOCKS:
        return
    # One seed stands for all, so that the seed does not decide whether a program runs.
    trial = copy.copy(stream)
    trial.seed = 0
    if name := one_sided_field(budget.columns, trial, trial.pool_rows if isinstance(trial, WholeBlocks) else 0):
        if budget.blocks is not None:
            problem, remedies = budget.overflow(budget.streamed, budget.blocks)
        else:
            problem = _windows_overflow(_overflowing_tiles(budget)[0], budget)
            remedies = _WINDOW_REMEDIES
        raise ValueError(
            f"{problem}. The rows are sorted by {name!r}, and the shuffle would mix only {stream.blocks_at_once:.1f} "
            f"blocks of them at a time. {remedies} Or pass shuffle='full', which decodes each chunk several times, or "
            "shuffle='blocks' to accept one-sided batches."
        )


def _caution(stream: Stream, budget: Budget) -> str | None:
    """Say what is poor or costly about a source's stream."""
    if isinstance(stream, BlockShuffled) and budget.blocks is not None:
        if stream.blocks_at_once >= _BLOCKS_TO_MIX_WELL or stream.buffer_rows >= stream.row_count:
            return None
        problem, remedies = budget.overflow(budget.streamed, budget.blocks)
        mixed = f"{stream.blocks_at_once:.1f}"
        weakness = f"The shuffle mixes only {mixed} blocks of rows at a time, which is too few if the file is sorted"
        return f"{problem}. {weakness}. {remedies}"
    for tiled in (tiled for tiled in budget.tiled if tiled.memory < tiled.size):
        if isinstance(stream, PoolShuffled) and stream.blocks_at_once < FEWEST_BLOCKS / 2:
            mixing = f"The shuffle mixes only {stream.blocks_at_once:.1f} blocks of windows at a time"
            return f"{_windows_overflow(tiled, budget)}. {mixing}. {_WINDOW_REMEDIES}"
        if stream.mode not in ("none", "blocks") and (ratio := steps_decoded_per_step(tiled)) > TOLERABLE_DECODES:
            cost = f"windows in a random order decode about {ratio:,.0f} steps for each that they give"
            return f"{_windows_overflow(tiled, budget)}, so {cost}. {_WINDOW_REMEDIES}"
    return None


@dataclass(frozen=True)
class Ordering:
    """What a loader's order is chosen from. `table` is None for foreign data, and `columns` are those that it reads."""

    columns: Mapping[str, Column]
    length: int
    table: Table | None
    mix: MixParts | None
    memory: int
    shuffle: bool | str
    sampler: object
    batch_sampler: object
    among_ranks: bool

    @property
    def buckets(self) -> Buckets | None:
        """The batch sampler, if it is a Buckets."""
        return self.batch_sampler if isinstance(self.batch_sampler, Buckets) else None

    @property
    def is_sampled(self) -> bool:
        """Whether a sampler or a batch sampler gives the rows."""
        return self.sampler is not None or self.batch_sampler is not self.buckets

    @property
    def shuffles(self) -> bool:
        """Whether the order is one of our shuffles. Buckets and mixes always are."""
        return not self.is_sampled and bool(self.shuffle or self.buckets or self.mix)

    @property
    def pins_shuffle(self) -> bool:
        """Whether the kind of shuffle is the same in any memory. Windows that fit are never shuffled in blocks."""
        return self.shuffle == "full" or (
            self.shuffle == "blocks" and not any(map(window_columns, self.columns.values()))
        )

    def budgets(self, row_bytes: Callable[[Column], int] | None = None) -> list[Budget]:
        """Divide the memory among the sources, and each one's part among its fields."""
        # Only the choice of a shuffle needs true sizes beforehand. The cache counts them as it goes.
        row_bytes = row_bytes or functools.cache(measured_row_bytes if self.shuffles else estimated_row_bytes)
        # Ranks that read in stored order take turns at each run of remote rows.
        in_blocks = self.shuffle != "full" and not self.is_sampled and (self.shuffles or not self.among_ranks)
        options = self.shuffle == "blocks", Sharing(in_blocks, self.among_ranks), row_bytes
        if self.mix is None:
            return [divide_memory(self.columns, self.length, self.memory, *options)]
        tables, shares = self.mix.tables, self.mix.shares
        sources = [{name: table.columns[name] for name in self.columns if name in table.columns} for table in tables]
        parts = zip(
            sources, map(len, tables), memory_of_sources(sources, shares, self.memory, row_bytes), shares, strict=True
        )
        return [
            divide_memory(columns, length, memory, *options) if share else Budget(columns, length, 1)
            for columns, length, memory, share in parts
        ]

    def source_seeds(self, seed: int) -> list[int]:
        """Return the seed of each source's shuffle."""
        return [derive_key(seed, "mix", name) for name in self.mix.names] if self.mix else [seed]

    def joined(
        self, sources: Sequence[Stream], seed: int, pool_rows: int | None = None, deals: Sequence[Deal] = ()
    ) -> Batcher:
        """Return the order that has a stream for each source. `deals` are those that a mix has had."""
        stream = Mixed(sources, self.mix, seed, deals) if self.mix else sources[0]
        if self.buckets is None:
            return FixedBatches(stream)
        if self.mix and any(phase.start % self.mix.length for phase in self.mix.phases):
            raise ValueError(
                f"Buckets shuffles an epoch's rows as a whole, so weights can change only between epochs. Make each "
                f"position in then a multiple of the mix's length, {self.mix.length:,}."
            )
        if self.table is None:
            raise TypeError("Buckets reads the lengths of a Batchwell Dataset. For other data, list the batches.")
        return BucketBatches(stream, bucket_lengths(self.buckets, self.table), self.buckets.max_items, pool_rows)

    def _sampled(self, seed: int) -> Batcher:
        if self.mix:
            raise ValueError("A mix gives the order itself, so it takes no sampler but Buckets. Sample from a concat.")
        if self.sampler is None:
            return ListedBatches(self.batch_sampler, self.length, seed)
        if isinstance(self.sampler, Sampler):
            return self.joined([self.sampler.stream(self.table, self.length, seed)], seed)
        return self.joined([Listed(self.sampler, self.length, seed)], seed)

    def choose(self, budgets: Sequence[Budget], seed: int) -> Batcher:
        """Return the order that was asked for, with the best shuffle that the budgets allow."""
        if not self.shuffles:
            return self._sampled(seed) if self.is_sampled else FixedBatches(Stored(self.length, seed))
        sources = list(zip(budgets, self.source_seeds(seed), strict=True))
        in_mix = self.mix is not None
        if self.buckets is None:
            return self.joined([shuffled_stream(budget, self.shuffle, key, in_mix) for budget, key in sources], seed)
        streams, pool_rows = list[Stream](), []
        for (budget, key), share in zip(sources, self.mix.shares if self.mix else [Fraction(1)], strict=True):
            # With the same pools, every epoch has equally many steps. Those of a mix differ in any case.
            blocks = None if self.shuffle == "full" else _whole_blocks(budget, not in_mix, key)
            streams.append(blocks or (Shuffled(budget.length, key, False) if in_mix else Stored(budget.length, key)))
            pool_rows += [int(blocks.pool_rows / share)] if blocks else []
        return self.joined(streams, seed, min(pool_rows, default=None))

    def restore(self, spec: Spec, seed: int) -> Batcher:
        """Return the order that a spec's numbers give, whatever the memory now is. The caller checks its spec."""
        if not self.shuffles:
            return self.choose([], seed)
        stream = spec["stream"] if self.buckets else spec
        tables = self.mix.tables if self.mix else [self.table]
        sources = zip(tables, stream["sources"] if self.mix else [stream], self.source_seeds(seed), strict=True)
        streams = [
            _saved_stream(table.columns if table else {}, self.length if table is None else len(table), source, key)
            for table, source, key in sources
        ]
        deals = list(itertools.starmap(Deal, stream.get("deals", ())))
        return self.joined(streams, seed, spec["pool_rows"] if self.buckets else None, deals)

    def budgets_for(self, order: Batcher) -> list[Budget]:
        """Divide the memory for an order that was restored."""
        return replace(self, shuffle="full" if self.shuffles and order.mode != "blocks" else self.shuffle).budgets()

    def warn(self, order: Batcher, budgets: Sequence[Budget], may_refuse: bool) -> None:
        """Warn of what is poor or costly about an order. With `may_refuse`, raise if it barely mixes sorted rows."""
        streams = order.stream.sources if isinstance(order.stream, Mixed) else [order.stream]
        for stream, budget in zip(streams, budgets, strict=True):
            if may_refuse and self.shuffle != "blocks":
                _refuse_if_one_sided(stream, budget)
            # Buckets scatters the rows of a stream that it does not cut into pools.
            stream = Shuffled(0, 0, False) if order.mode == "buckets" else stream
            if caution := _caution(stream, budget):
                warnings.warn(caution, stacklevel=4)
