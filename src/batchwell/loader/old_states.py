"""Migrates the loader states of versions 1 to 3. Nothing else in the package knows of them.

Version 3 differs from today's only for a mix. Versions 1 and 2 name their order by a digest, not by its numbers. So
the orders that those releases could have chosen are made again, and the one with that name is taken. Their digests of
the data are not compared, as those releases opened some files differently.
"""

from __future__ import annotations

import contextlib
import copy
import itertools
import re
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from batchwell._native.hashing import digest
from batchwell.dataset.rows import selection_digest
from batchwell.loader.budget import estimated_row_bytes
from batchwell.loader.ordering import Ordering, shuffled_stream
from batchwell.loader.state import Cursor, check_of, damaged, digest_of, require_same, save_state
from batchwell.order.batchers import Batcher, FixedBatches
from batchwell.order.block_streams import BlockShuffled, PoolShuffled, WholeBlocks
from batchwell.order.buckets import BucketBatches
from batchwell.order.listed import Listed
from batchwell.order.mixed import Mixed, MixNode, tree_of
from batchwell.order.samplers import WeightedStream
from batchwell.order.streams import Shuffled, Stream

_MOST_RANKS = 1 << 20


def _tree_name(node: MixNode | int) -> str:
    if isinstance(node, int):
        return str(node)
    return f"_Fork(share={node.share!r}, first={_tree_name(node.first)}, second={_tree_name(node.second)})"


def _stream_name(stream: Stream) -> str:
    if isinstance(stream, Mixed):
        sources = (_stream_name(source) if source.by_rank else "full" for source in stream.sources)
        return f"mix ({digest(_tree_name(tree_of(stream.phases[0].shares)), stream.length(0), *sources)})"
    if isinstance(stream, BlockShuffled):
        blocks = (
            f"{selection_digest(stream.blocks.rows_of(np.arange(stream.row_count)))}, {selection_digest(stream.edges)}"
        )
        return f"blocks ({blocks}) in a window of {stream.buffer_rows} rows, {stream.load_rows} at a time"
    if isinstance(stream, PoolShuffled):
        return f"pools of blocks ({digest(stream.edges, stream.costs)})"
    return "full, computed by position" if isinstance(stream, Shuffled) and not stream.listed else stream.mode


def _name(order: Batcher) -> str:
    """Return what those releases called an order."""
    stream = order.stream
    if not isinstance(order, BucketBatches):
        return _stream_name(stream)
    name = (
        f"buckets ({digest(order.max_items, order.lengths, _stream_name(stream) if isinstance(stream, Mixed) else '')})"
    )
    if isinstance(stream, WholeBlocks):
        name += f" in pools of {order.pool_rows} rows ({digest(stream.pieces_in_order(0)[1])})"
    return name


def _with_saved_sizes(stream: BlockShuffled, fingerprint: Mapping[str, Any]) -> Stream:
    """Return a block shuffle with the sizes in a state. Version 1 has only two of them, in the order's name."""
    with contextlib.suppress(ArithmeticError, LookupError, TypeError, ValueError):
        rows, load = map(int, re.findall(r"window of (\d{1,18}) rows, (\d{1,18}) at", fingerprint["order"])[0])
        piece = (fingerprint.get("window") or {"block": (rows + load) // 2})["block"]
        return BlockShuffled(stream.blocks, piece, load, rows, stream.seed)
    return stream


def _possible_orders(ordering: Ordering, order: Batcher, fingerprint: Mapping[str, Any]) -> Iterator[Batcher]:
    """Yield the orders that those releases chose among for a loader's arguments."""
    seed, window = fingerprint["seed"], fingerprint.get("window")
    if not ordering.shuffles:
        yield order
        return
    if not (ordering.mix or ordering.buckets):
        yield from (FixedBatches(Shuffled(ordering.length, seed, listed)) for listed in (True, False))
    memory = window.get("memory") if isinstance(window, Mapping) else None
    ordering = replace(ordering, memory=memory if isinstance(memory, int) and memory > 0 else ordering.memory)
    for shuffle, among_ranks in itertools.product((ordering.shuffle, "full"), (False, True)):
        asked = replace(ordering, shuffle=shuffle, among_ranks=among_ranks)
        if not (asked.mix and asked.buckets):
            # Beside rows in blocks, windows had no say in the order.
            budgets = [
                replace(budget, tiled=[]) if budget.blocks else budget for budget in asked.budgets(estimated_row_bytes)
            ]
            order = asked.choose(budgets, seed)
            stream = order.stream
            yield FixedBatches(_with_saved_sizes(stream, fingerprint)) if isinstance(stream, BlockShuffled) else order
            continue
        # Buckets sorted a mix's whole epoch, and left the rows that did not fit to a full shuffle.
        sources = zip(
            replace(asked, shuffle="full").budgets(estimated_row_bytes), asked.source_seeds(seed), strict=True
        )
        streams = [
            shuffled_stream(budget, "full" if budget.streamed else shuffle, key, True) for budget, key in sources
        ]
        yield asked.joined(streams, seed)


def _rows_digest(stream: Stream, epoch: int, version: int) -> str | None:
    """Return what those releases held of a sampler's rows."""
    if isinstance(stream, WeightedStream) and (version == 1 or not stream.sampler.replacement):
        return digest(stream.epoch(epoch, 1).rows_at(np.arange(stream.length(epoch))))
    return stream.rows_digest(epoch)


def _from_version_3(state: Mapping[str, Any], ordering: Ordering) -> dict[str, Any]:
    """Give a mix the names, phases and deals that its spec lacked. It had one digest for all its sources."""
    state = copy.deepcopy(dict(state))
    fingerprint = state["fingerprint"]
    if fingerprint.get("check") != check_of(fingerprint) or not isinstance(fingerprint.get("order"), dict):
        raise damaged(state)
    spec = fingerprint["order"].get("stream", fingerprint["order"])
    if spec["kind"] == "mix" and ordering.mix:
        require_same("data", fingerprint["data"], digest_of(ordering.mix.rows))
        shares = spec.pop("shares")
        streams = (source["kind"] for source, share in zip(spec["sources"], shares, strict=True) if share)
        deals = [] if {"blocks", "pools"} & set(streams) else [[0, 1]]
        spec |= {"names": list(ordering.mix.names), "phases": [[0, shares]], "deals": deals}
        fingerprint |= {"data": None, "check": check_of(fingerprint)}
    return state


def migrated(state: Mapping[str, Any], ordering: Ordering, order: Batcher) -> dict[str, Any]:
    """Return a state of an earlier version as one of today's. `order` is the loader's own, under the state's seed."""
    if state["version"] == 3:
        return _from_version_3(state, ordering)
    fingerprint, ranks = state["fingerprint"], state["fingerprint"].get("world_size")
    if not isinstance(fingerprint["data"], str) or not (
        ranks is None or (type(ranks) is int and 0 < ranks <= _MOST_RANKS)
    ):
        raise damaged(state)
    cursor = Cursor(state["epoch"], state["position"], fingerprint.get("length"), deals=((0, ranks),) if ranks else ())
    # A sampler's length does not tell the data's, and listing it may use it up.
    if cursor.length is not None and not isinstance(order.stream, Listed):
        require_same("data", cursor.length, order.stream.length(cursor.epoch))
    name = fingerprint.get("order")
    saved = next(
        (possible for possible in _possible_orders(ordering, order, fingerprint) if _name(possible) == name), None
    )
    # Between epochs, one block shuffle serves as well as another.
    if saved is None and (cursor.under_way or not (ranks and ordering.shuffles)):
        raise ValueError(
            f"The loader state is from an earlier release, and another order: it has {name!r}, and this loader "
            f"{_name(order)!r}. Pass the same shuffle, sampler and memory, and open netCDF or Zarr with unpack=False "
            "if that run read the stored numbers."
        )
    saved = saved or order
    if cursor.under_way:
        require_same("rows", fingerprint.get("rows"), _rows_digest(saved.stream, cursor.epoch, state["version"]))
    return save_state(cursor, None, saved)
