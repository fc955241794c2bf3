"""Divides `memory` among a loader's sources and fields."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from fractions import Fraction

import numpy as np

from batchwell._native.arrays import Rows
from batchwell._native.threads import local_ranks, memory_share
from batchwell.dataset.blocks import Blocks, blocks_of, cut_pieces, in_runs
from batchwell.dataset.column import Column
from batchwell.dataset.field import bytes_of_each
from batchwell.dataset.windows import WindowColumn, window_columns
from batchwell.errors import DataError, size_text
from batchwell.io.context import ReadContext
from batchwell.io.fetching import AHEAD_BYTES
from batchwell.loader.remote_runs import ALONE, RUN_BYTES, Sharing, remote_runs
from batchwell.order.window_blocks import TiledSource, window_sources

# States of versions 1 and 2 hold only a digest of what these gave. If one changes, `old_states` needs its old value.
_LABEL_BYTES = 64  # reading a row this small costs more than keeping it
_KEPT_SHARE = 4  # beside streamed fields, the others get a quarter of the memory
_SCRATCH_CHUNKS = 2  # what decoding takes beside its result
_SCHEDULE_BYTES = 12  # for each row; past an eighth of the memory they come out of the room
_PLAIN_BLOCKS_IN_ROOM = 256  # for shuffle="blocks" over rows that can be read alone
_REMOTE_SHARE, _REMOTE_BLOCKS = 3, 96  # rows from URLs have a third of the room, if that holds so many blocks
_REMOTE_TILES = 512  # that fit, so that few of them lie in two blocks of windows
LOADS_IN_ROOM = 48  # small blocks are loaded together, as this share of the room

LOAD_BYTES = 8 << 20
# An order that decodes more rows than this for each that it gives is warned of.
TOLERABLE_DECODES = 4
# A row up to this size costs about twice as much from the page cache as from this process's own memory.
SMALL_ROW_BYTES = 1 << 16
# Samples are cached only within this share of the process's part of the machine's memory.
_MACHINE_SHARE = 8
_OBJECT_BYTES = 64
_MEASURED_PLACES, _MEASURED_ROWS = 3, 32
_UNLIMITED = 1 << 62


def held_bytes(samples: Collection[object]) -> Rows:
    """Return the memory that each sample takes as an object of its own."""
    return _OBJECT_BYTES + np.fromiter(bytes_of_each(samples), np.int64, len(samples))


def estimated_row_bytes(column: Column) -> int:
    """Return the size of a row as the column's metadata tells it."""
    return column.row_bytes()


def measured_row_bytes(column: Column) -> int:
    """Return the size of a row. Where small rows vary and lie in blocks, some are read, as metadata can mislead."""
    estimate = column.row_bytes()
    if column.fixed_bytes or column.encoded or estimate > SMALL_ROW_BYTES or not column.stored_layout().has_blocks:
        return estimate
    firsts = (2 * np.arange(_MEASURED_PLACES) + 1) * len(column) // (2 * _MEASURED_PLACES)
    rows = np.unique(np.minimum(np.add.outer(firsts, np.arange(_MEASURED_ROWS)), len(column) - 1))
    # The batch that has a bad row reports it.
    with contextlib.suppress(DataError):
        return max(estimate, int(held_bytes(column.read(rows, ReadContext())).sum()) // len(rows))
    return estimate


@dataclass
class Budget:
    """What one source's fields do with their part of the memory. Those that it does not name are read directly."""

    columns: Mapping[str, Column]
    length: int
    memory: int
    row_sizes: dict[str, int] = field(default_factory=dict)
    # These fields are kept once they are decoded. Each has its blocks, or None if its rows are just small.
    kept: dict[str, Blocks | None] = field(default_factory=dict)
    # These do not fit, so the cache follows the plan. It has `room` rows, and the `blocks` of the last and costliest.
    streamed: list[str] = field(default_factory=list)
    blocks: Blocks | None = None
    room: int = 0
    # This much of `memory` is left for more small rows.
    spare: int = 0
    # The sources of windows whose tiles are costly to read again, the largest first.
    tiled: list[TiledSource] = field(default_factory=list)
    # Whether ranks keep to remote tiles of their own, even if all would fit.
    apart: bool = False

    def overflow(self, names: Sequence[str], blocks: Blocks) -> tuple[str, str]:
        """Say that some fields do not fit, and what the remedies are."""
        where = "".join(f"{path}: " for path in self.columns[names[-1]].paths()[:1])
        size = sum(self.row_sizes[name] for name in names) * self.length
        amount = size_text(size) if size > self.memory or names is self.streamed else "rows"
        return (
            f"{where}{names[-1]!r} is stored in chunks of up to {blocks.largest:,} rows, and its {amount} do not fit "
            f"in memory={size_text(self.memory)}",
            "Raise memory=, decode it once with dataset.cache(directory), or rewrite it with `batchwell pack`.",
        )


def ahead_bytes(memory: int) -> int:
    """Return how much may be fetched from URLs before it is read."""
    return min(AHEAD_BYTES, max(memory // 8, RUN_BYTES))


def load_rows(blocks: Blocks, room: int, pieces_in_room: int = 2) -> int:
    """Return the most rows that are decoded at once: a piece of a block, or several small blocks."""
    longest_piece = int(np.diff(cut_pieces(blocks.edges, max(1, room // pieces_in_room))).max())
    return max(longest_piece, room // LOADS_IN_ROOM)


def _chunk_bytes(column: Column) -> int:
    return math.prod(column.storage().chunks or (0,)) * column.field.dtype.itemsize


def _room(budget: Budget, spare: int, is_remote: bool) -> int:
    """Return how many rows of the streamed fields fit."""
    memory = budget.memory
    row_bytes = sum(budget.row_sizes[name] for name in budget.streamed)
    free = memory - memory // _KEPT_SHARE + spare
    scratch = _SCRATCH_CHUNKS * max(_chunk_bytes(budget.columns[name]) for name in budget.streamed)
    schedule = max(0, _SCHEDULE_BYTES * budget.length - memory // 8)
    room = max(2, (free - min(scratch + schedule, free // 2)) // row_bytes)
    if not (is_remote and budget.blocks):
        return room
    # Each epoch waits for the room to fill, and the rest of the memory is for what is fetched ahead.
    return min(room, max(room // _REMOTE_SHARE, _REMOTE_BLOCKS * budget.blocks.largest))


def divide_memory(
    columns: Mapping[str, Column],
    length: int,
    memory: int,
    blocks_wanted: bool = False,
    sharing: Sharing = ALONE,
    row_bytes: Callable[[Column], int] = estimated_row_bytes,
) -> Budget:
    """Choose which of one source's fields are kept, which are streamed, and which have their tiles cached."""
    of_rows = {name: column for name, column in columns.items() if length and not window_columns(column)}
    stored = {name: column for name, column in of_rows.items() if not column.storage().in_memory}
    sizes = {name: max(1, row_bytes(column)) for name, column in stored.items()}
    budget = Budget(columns, length, memory, sizes)
    cheapest_first = sorted(stored, key=sizes.__getitem__)
    as_stored = {name: in_runs(stored[name], name, blocks_of(stored[name]), 1) for name in cheapest_first}
    runs = remote_runs(stored, sizes, {name: blocks for name, blocks in as_stored.items() if blocks}, memory, sharing)
    blocks = {name: chosen for name in cheapest_first if (chosen := runs.blocks.get(name) or as_stored[name])}
    if blocks_wanted and not blocks and sum(sizes.values()) * length > memory:
        run_rows = max(1, memory // sum(sizes.values()) // _PLAIN_BLOCKS_IN_ROOM)
        blocks = {cheapest_first[-1]: Blocks.even(length, run_rows)}
    all_fit = sum(sizes[name] for name in blocks) * length <= memory and not runs.together
    spare = memory if all_fit else memory // _KEPT_SHARE
    for name in blocks:
        if name not in runs.together and sizes[name] * length <= spare:
            spare -= sizes[name] * length
            budget.kept[name] = blocks[name]
        elif name in runs.together or len(blocks[name]) < length or blocks_wanted:
            budget.streamed.append(name)
    for name in cheapest_first:
        is_label = sizes[name] <= _LABEL_BYTES and None not in stored[name].field.shape
        if is_label and name not in blocks and (sizes[name] + 1) * length <= spare:
            spare -= (sizes[name] + 1) * length
            budget.kept[name] = None
    budget.tiled = _costly_tiles(budget, spare, sharing)
    budget.apart = sharing.among_ranks and sharing.in_blocks
    budget.spare = max(0, spare - sum(source.memory for source in budget.tiled))
    if budget.streamed:
        budget.blocks = blocks[budget.streamed[-1]]
        budget.room, budget.spare = _room(budget, budget.spare, bool(runs.together)), 0
    return budget


def memory_of_sources(
    sources: Sequence[Mapping[str, Column]], shares: Sequence[Fraction], memory: int, row_bytes: Callable[[Column], int]
) -> list[int]:
    """Give each source of a mix what its decoded rows take, or else its part of what the smaller ones leave."""
    count = len(sources)
    lengths = [len(next(iter(columns.values()), ())) for columns in sources]
    needs = [
        _UNLIMITED - divide_memory(columns, length, _UNLIMITED, row_bytes=row_bytes).spare
        for columns, length in zip(sources, lengths, strict=True)
    ]
    # A source that is drawn from faster needs more room to mix, but each needs room for a few blocks.
    claims = {source: share + Fraction(1, count) for source, share in enumerate(shares) if share}
    given = [0] * count
    left = memory
    claimed = sum(claims.values())
    for source in sorted(claims, key=lambda source: needs[source] / claims[source]):
        given[source] = min(needs[source], int(left * claims[source] / claimed))
        left, claimed = left - given[source], claimed - claims[source]
    return [max(1, size + left // count) for size in given]


def _is_costly(user: WindowColumn) -> bool:
    """Tell whether reading a window alone decodes, or reads whole, more than the window has."""
    assert user.source is not None
    is_read_whole = user.source_depth > 0 and user.source.stored_layout().tile is None
    has_blocks = user.source.blocks(np.array([0, len(user.source) - 1])) is not None
    return bool(user.source.storage().filters or has_blocks or is_read_whole)


def is_fetched(user: WindowColumn) -> bool:
    """Tell whether windows are cut from remote data."""
    return user.source is not None and user.source.is_remote()


def _costly_tiles(budget: Budget, spare: int, sharing: Sharing) -> list[TiledSource]:
    """Return the sources of windows that are compressed or remote, each with its part of `spare`."""
    remote_tile_bytes = min(RUN_BYTES, budget.memory // _REMOTE_TILES)
    sources = [
        TiledSource.of(users, remote_tile_bytes if is_fetched(users[0]) else 0)
        for users in window_sources(budget.columns)
        if _is_costly(users[0]) or is_fetched(users[0])
    ]
    # Remote tiles are about 1 MB. Fetch whole ones only if all fit, or if the order visits a tile's windows together.
    if not sharing.in_blocks and (sharing.among_ranks or sum(source.size for source in sources) > spare):
        sources = [source for source in sources if _is_costly(source.users[0])]
    sources = sorted(sources, key=lambda source: -source.size)
    kept = list[TiledSource]()
    if sum(source.size for source in sources) <= spare:
        return sources
    # The smallest are kept whole, and the others divide the rest by their sizes.
    while sources[-1].size + sum(source.size for source in kept) <= spare // _KEPT_SHARE:
        kept.insert(0, sources.pop())
    left = spare - sum(source.size for source in kept)
    total = sum(source.size for source in sources)
    return [replace(source, memory=max(1, left * source.size // total)) for source in sources] + kept


def cache_limit(is_shared: bool) -> float:
    """Return the most that is cached only to be faster in later epochs, whatever `memory` is."""
    return memory_share() * (local_ranks() if is_shared else 1) / _MACHINE_SHARE


def tiles_to_keep(budget: Budget, world_size: int) -> list[TiledSource]:
    """Choose the local, uncompressed sources of windows that are kept once read. No order depends on this.

    Each rank comes to hold a copy of its own, so a source is kept only if its size times the number of ranks fits.
    """
    plain = [users for users in window_sources(budget.columns) if not (_is_costly(users[0]) or is_fetched(users[0]))]
    sizes = np.array(
        [len(source) * source.row_bytes() if (source := users[0].source) else math.inf for users in plain], float
    )
    order = np.argsort(sizes, kind="stable")
    fit = np.cumsum(sizes[order]) * world_size <= min(budget.spare, cache_limit(False))
    return [TiledSource.of(plain[place], 0) for place in order[fit].tolist()]
