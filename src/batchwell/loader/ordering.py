"""Turns what a loader was asked for into its budget and its order, each of which bounds the other."""

from __future__ import annotations

from batchwell._native.hashing import derive_key
from batchwell.dataset.mix import Mix
from batchwell.dataset.table import Table
from batchwell.loader.batches import ColumnReader, ObjectReader
from batchwell.loader.budget import Budget, choose_order, divide_among_sources, divide_memory, warn_of_scattered_windows
from batchwell.loader.remote_runs import Sharing
from batchwell.order.batched import SampledBatches
from batchwell.order.buckets import Bucketed, BucketedInBlocks, Buckets
from batchwell.order.mixed import Mixed
from batchwell.order.orders import Order
from batchwell.order.samplers import Sampled


def _of_mix(mix: Mix, budget: Budget, seed: int, shuffle: bool | str, buckets: Buckets | None) -> Order:
    orders = []
    for name, (columns, length, own) in zip(mix._sources, budget.sources, strict=True):
        # Buckets sorts the whole epoch, which undoes any order of blocks.
        kind = "full" if buckets and own.windowed else shuffle or True
        orders.append(choose_order(kind, derive_key(seed, "mix", name), length, own, columns))
        if buckets:
            warn_of_scattered_windows(own, columns)
    mixed = Mixed(orders, mix._shares, mix._starts, len(mix), seed)
    return Bucketed(buckets, mix._rows._table, seed, mixed) if buckets else mixed


def budget_and_order(
    reader: ColumnReader | ObjectReader,
    table: Table | None,
    mix: Mix | None,
    memory: int,
    seed: int,
    shuffle: bool | str,
    sampler: object,
    batch_sampler: object,
    among_ranks: bool,
) -> tuple[Budget, Order]:
    """Divide `memory` among the fields that `reader` reads, and choose the order. `table` is None for foreign data."""
    columns, length = reader.columns, reader.length
    buckets = batch_sampler if isinstance(batch_sampler, Buckets) else None
    is_sampled = sampler is not None or batch_sampler is not buckets
    in_blocks = shuffle != "full" and not is_sampled and (buckets is None or mix is None)
    # Ranks that read in order take turns at each run.
    sharing = Sharing(in_blocks and (bool(shuffle or buckets or mix is not None) or not among_ranks), among_ranks)
    if mix is not None:
        if is_sampled:
            raise ValueError("A mix gives the order itself, so it takes no sampler but Buckets. Sample from a concat.")
        budget = divide_among_sources(mix, columns, memory, shuffle == "blocks", sharing)
        return budget, _of_mix(mix, budget, seed, shuffle, buckets)
    budget = divide_memory(columns, memory, shuffle == "blocks", sharing)
    if buckets or is_sampled:
        warn_of_scattered_windows(budget, columns)
    if buckets:
        if table is None:
            raise TypeError("Buckets reads the lengths of a Batchwell Dataset. For other data, list the batches.")
        if budget.blocks is None or shuffle == "full":
            return budget, Bucketed(buckets, table, seed)
        return budget, BucketedInBlocks(buckets, table, seed, budget.blocks, budget.room)
    if not is_sampled:
        return budget, choose_order(shuffle, seed, length, budget, columns)
    if batch_sampler is None:
        return budget, Sampled(sampler, table, length, seed)
    return budget, SampledBatches(batch_sampler, length, seed)
