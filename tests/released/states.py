"""Loaders whose saved states are kept: one for each kind of order, and some over data that now opens differently.

Paths are relative to tests/data. A case may gain the arguments that upgrading needs, but must mean the same rows.
"""

import itertools
import warnings

import numpy as np

import batchwell as bw

RANKS = (1, 3)
EPOCH = 1
# About half of the decoded rows of chunked.h5, and two thirds of the stored numbers of scaled.nc.
SMALL, SMALL_FOR_NETCDF = 2000, 42_000


def chunked():
    return bw.open("released/chunked.h5", fields=["x", "label", "length"]).with_index()


def mixed(then=None):
    rows = chunked()
    return bw.mix({"first": rows.subset(slice(45)), "second": rows.subset(slice(45, None))}, [2, 1], 50, then)


def sequences(**options):
    return chunked().episodes(ends=[3, 4, 15, 22, 40, 41, 47, 62]).sequences("index", 2, **options)


def cities():
    return bw.open("released/cities.csv").with_index()


def netcdf(**options):
    return bw.open("released/scaled.nc", fields=["t2m"], **options).with_index()


def netcdf_windows(unpack=False):
    return netcdf(unpack=unpack).episodes().windows({"t2m": range(3)}).with_index()


def loader(data, batch_size=4, **options):
    return lambda shard: bw.Loader(data(), batch_size, seed=3, shard=shard, num_workers=0, **options)


def bucketed(data, **options):
    return lambda shard: loader(data, None, batch_sampler=bw.samplers.Buckets("length", 24), **options)(shard)


# The remaining rows of these come in the recorded order.
ORDERED = {
    "stored": loader(chunked),
    "stored-in-blocks": loader(chunked, memory=SMALL),
    "full": loader(chunked, shuffle=True),
    "full-padded": loader(chunked, shuffle=True, pad_last=True),
    "foreign": loader(lambda: [{"index": row} for row in range(29)], shuffle=True),
    "balanced": loader(chunked, sampler=bw.samplers.Balanced("label", 40)),
    "weighted": loader(chunked, sampler=bw.samplers.Weighted(np.arange(62) % 5)),
    "weighted-once": loader(chunked, sampler=bw.samplers.Weighted(np.arange(62) + 1.0, 41, replacement=False)),
    "listed": loader(chunked, sampler=[row * row % 62 for row in range(37)]),
    "function": loader(chunked, sampler=lambda rng, epoch: [row * (7 + epoch) % 62 for row in range(30 + epoch)]),
    "batch-sampler": loader(chunked, None, batch_sampler=[range(row, row + 1 + row % 4) for row in range(0, 55, 5)]),
    "csv-with-text": loader(cities, shuffle=True),
    "netcdf": loader(netcdf, shuffle=True),
    # The stored numbers fit in this memory, and the decoded values do not.
    "netcdf-no-longer-fitting": loader(netcdf, shuffle=True, memory=2 * SMALL_FOR_NETCDF),
}
# The remaining rows of these may come in any order, and on any rank.
UNORDERED = {
    "blocks": loader(chunked, shuffle=True, memory=SMALL),
    "blocks-padded": loader(chunked, shuffle=True, memory=SMALL, pad_last=True),
    "blocks-of-a-subset": loader(lambda: chunked().subset(np.arange(62) % 5 > 0), shuffle=True, memory=SMALL),
    "blocks-that-fit": loader(chunked, shuffle="blocks"),
    "pools-of-windows": loader(netcdf_windows, shuffle=True, memory=SMALL_FOR_NETCDF),
    "buckets": bucketed(chunked),
    "buckets-in-blocks": bucketed(chunked, memory=SMALL),
    "mix": loader(mixed, shuffle=True),
    "mix-of-blocks": loader(mixed, shuffle=True, memory=SMALL),
    "phases-of-blocks": loader(lambda: mixed({61: [1, 3], 95: [1, 0]}), shuffle=True, memory=SMALL),
    "sequences": loader(sequences, shuffle=True),
    "whole-sequences": loader(lambda: sequences(whole=True), shuffle=True),
    "buckets-over-a-mix": bucketed(mixed),
    "netcdf-blocks": loader(netcdf, shuffle=True, memory=SMALL_FOR_NETCDF),
}
STATE_CASES = ORDERED | UNORDERED


def loaders_of(name, ranks):
    # Such small files mix badly in blocks.
    with warnings.catch_warnings(action="ignore"):
        return [STATE_CASES[name]((rank, ranks)) for rank in range(ranks)]


def rows_of(steps):
    """Return the real rows in some steps, each of which has a batch from every rank."""
    batches = itertools.chain.from_iterable(steps)
    return [row for batch in batches for row in batch["index"][batch.get("valid", slice(None))].tolist()]


def record_states(name, ranks):
    """Return the states in the middle and at the end of an epoch, with the rows before and after the first."""
    loaders = loaders_of(name, ranks)
    for rank in loaders:
        rank.set_epoch(EPOCH)
    steps = zip(*loaders, strict=True)
    delivered = rows_of(itertools.islice(steps, len(loaders[0]) // 2))
    middle = loaders[0].state_dict()
    return {"middle": middle, "delivered": delivered, "remaining": rows_of(steps), "end": loaders[0].state_dict()}
