"""Divides `memory` among the fields, and chooses the order that it allows."""

from __future__ import annotations

import math
import warnings
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from fractions import Fraction
from typing import NamedTuple

import numpy as np

from batchwell._native.threads import memory_share
from batchwell.dataset.blocks import Blocks, blocks_of
from batchwell.dataset.column import PLANNING_BYTES, Column
from batchwell.dataset.field import sample_bytes
from batchwell.dataset.mix import Mix
from batchwell.dataset.rows import as_array
from batchwell.dataset.tiles import Tiling, held_tiles
from batchwell.dataset.windows import WindowColumn, window_columns
from batchwell.io.fetching import AHEAD_BYTES
from batchwell.loader.remote_runs import ALONE, RUN_BYTES, Sharing, remote_runs
from batchwell.order.orders import BlockShuffled, Order, PoolShuffled, Shuffled, Stored, StoredInBlocks
from batchwell.order.sortedness import one_sided_field
from batchwell.order.window_blocks import FEWEST_BLOCKS, TiledSource, steps_decoded_per_step, window_blocks

# Block shuffle's order depends on these, and saved states on the order.
_LABEL_BYTES = 64  # reading a row this small costs more than keeping it
_KEPT_SHARE = 4  # beside a window, other fields get a quarter of the memory
_SCRATCH_CHUNKS = 2  # what decoding takes beside its result
_SCHEDULE_BYTES = 12  # for each row; past an eighth of the memory they come out of the window
_PLAIN_BLOCKS_IN_ROOM = 256  # for shuffle="blocks" over rows that can be read alone
_REMOTE_SHARE, _REMOTE_BLOCKS = 3, 96  # a window over URLs has a third of the room, if that holds so many blocks
_REMOTE_TILES = 512  # that fit, so that few of them lie in two blocks of windows

LOAD_BYTES = 8 << 20
# An order that decodes more rows than this for each that it gives is warned of.
TOLERABLE_DECODES = 4
# A row up to this size costs about twice as much from the page cache as from this process's own memory.
_SMALL_ROW_BYTES = 1 << 16
# Small rows are kept only within this share of the process's part of the machine's memory.
_MACHINE_SHARE = 8
_BLOCKS_TO_MIX_WELL = 32
_UNLIMITED = 1 << 62
_WINDOW_REMEDIES = "Raise memory=, or store it uncompressed or in smaller chunks."


def _size(size: int) -> str:
    return f"{size / 2**20:,.1f} MiB" if size >= 2**20 else f"{size:,} bytes"


@dataclass
class Budget:
    """A budget gives each field its route to a batch: through the cache, through the window, or else direct."""

    memory: int
    # These fields are kept once they are decoded. Each has its blocks, or None if its rows are just small.
    cached: dict[str, Blocks | None] = field(default_factory=dict)
    windowed: list[str] = field(default_factory=list)
    # This much of `memory` is left for more small rows.
    spare: int = 0
    # The rest describes the window: the blocks of its costliest field, the rows that fit, and the size of one.
    blocks: Blocks | None = None
    room: int = 0
    row_bytes: int = 1
    # These are the sources of windows whose tiles are costly to read again, the largest first.
    tiled: list[TiledSource] = field(default_factory=list)
    # Whether ranks keep to remote tiles of their own, even if all would fit.
    apart: bool = False
    # A mix has nothing but these.
    sources: list[SourceBudget] = field(default_factory=list)


class SourceBudget(NamedTuple):
    """This is one source of a mix, with the columns that are read from it and its part of the memory."""

    columns: Mapping[str, Column]
    length: int
    budget: Budget


def ahead_bytes(memory: int) -> int:
    """Return how much may be fetched from URLs before it is read."""
    return min(AHEAD_BYTES, max(memory // 8, RUN_BYTES))


def _chunk_bytes(column: Column) -> int:
    return math.prod(column.storage().chunks or (0,)) * column.field.dtype.itemsize


def divide_memory(
    columns: Mapping[str, Column], memory: int, blocks_wanted: bool = False, sharing: Sharing = ALONE
) -> Budget:
    budget = Budget(memory)
    length = len(next(iter(columns.values()), ()))
    rows = {name: column for name, column in columns.items() if length and not window_columns(column)}
    stored = {name: column for name, column in rows.items() if not column.storage().in_memory}
    sizes = {name: max(1, column.row_bytes()) for name, column in stored.items()}
    cheapest_first = sorted(stored, key=sizes.__getitem__)
    blocks = {name: found for name in cheapest_first if (found := blocks_of(stored[name])) is not None}
    runs = remote_runs(stored, sizes, blocks, memory, sharing)
    blocks = {name: found for name in cheapest_first if (found := runs.blocks.get(name) or blocks.get(name))}
    if blocks_wanted and not blocks and sum(sizes.values()) * length > memory:
        run = max(1, memory // sum(sizes.values()) // _PLAIN_BLOCKS_IN_ROOM)
        blocks = {cheapest_first[-1]: Blocks.even(length, run)}
    needed = sum(sizes[name] for name in blocks) * length
    spare = memory if needed <= memory and not runs.together else memory // _KEPT_SHARE
    for name in blocks:
        if name in runs.together:
            budget.windowed.append(name)
        elif sizes[name] * length <= spare:
            spare -= sizes[name] * length
            budget.cached[name] = blocks[name]
        elif len(blocks[name]) < length or blocks_wanted:
            budget.windowed.append(name)
    for name in cheapest_first:
        small = sizes[name] <= _LABEL_BYTES and None not in stored[name].field.shape
        if small and name not in blocks and (sizes[name] + 1) * length <= spare:
            spare -= (sizes[name] + 1) * length
            budget.cached[name] = None
    if budget.windowed:
        budget.blocks = blocks[budget.windowed[-1]]
        budget.row_bytes = sum(sizes[name] for name in budget.windowed)
        free = memory - memory // _KEPT_SHARE + spare
        scratch = _SCRATCH_CHUNKS * max(_chunk_bytes(stored[name]) for name in budget.windowed)
        schedule = max(0, _SCHEDULE_BYTES * length - memory // 8)
        budget.room = max(2, (free - min(scratch + schedule, free // 2)) // budget.row_bytes)
        if runs.together:
            # Each epoch waits for its window to fill, and the rest of the memory is for what is fetched ahead.
            budget.room = min(budget.room, max(budget.room // _REMOTE_SHARE, _REMOTE_BLOCKS * budget.blocks.largest))
    else:
        budget.spare = spare
    tiled = [
        _tiled(users, memory) for users in _window_sources(columns) if _is_costly(users[0]) or _is_remote(users[0])
    ]
    # A tile is a run, which only a block shuffle would use enough of unless all are kept.
    needs_all = not sharing.in_blocks and (sharing.among_ranks or sum(source.size for source in tiled) > spare)
    budget.tiled = _share_out([one for one in tiled if not needs_all or _is_costly(one.users[0])], spare)
    budget.apart = sharing.among_ranks and sharing.in_blocks
    budget.spare = max(0, budget.spare - sum(source.memory for source in budget.tiled))
    return budget


def divide_among_sources(
    mix: Mix, names: Collection[str], memory: int, blocks_wanted: bool, sharing: Sharing
) -> Budget:
    """Give each source of a mix what its decoded rows take, or else its part of what the smaller ones leave."""
    tables = [source._table for source in mix._sources.values()]
    columns = [{name: table.columns[name] for name in names if name in table.columns} for table in tables]
    needs = [_UNLIMITED - divide_memory(own, _UNLIMITED).spare for own in columns]
    # A source that is drawn from faster needs more room to mix, but each needs room for a few blocks.
    claims = {at: share + Fraction(1, len(tables)) if share else Fraction(0) for at, share in enumerate(mix._shares)}
    given, left, claimed = [0] * len(tables), memory, sum(claims.values())
    for at in sorted(filter(claims.get, claims), key=lambda at: needs[at] / claims[at]):
        given[at] = min(needs[at], int(left * claims[at] / claimed))
        left, claimed = left - given[at], claimed - claims[at]
    budgets = [
        divide_memory(own, max(1, size + left // len(tables)), blocks_wanted, sharing) if share else Budget(1)
        for own, size, share in zip(columns, given, mix._shares, strict=True)
    ]
    return Budget(memory, sources=list(map(SourceBudget, columns, map(len, tables), budgets)))


def _window_sources(columns: Mapping[str, Column]) -> list[list[WindowColumn]]:
    """Group the columns of windows by the boxes that they read, unless those lie in memory already."""
    groups: dict[tuple[int, int, bool], list[WindowColumn]] = {}
    for user in (user for column in columns.values() for user in window_columns(column)):
        if user.source is not None and held_tiles(user.source, user.source_depth) is None:
            groups.setdefault((id(user.source), user.source_depth, user.flat), []).append(user)
    return list(groups.values())


def _is_costly(user: WindowColumn) -> bool:
    """Tell whether reading a window alone decodes, or reads whole, more than the window has."""
    assert user.source is not None
    is_read_whole = user.source_depth > 0 and user.source.stored_layout().tile is None
    has_blocks = user.source.blocks(np.array([0, len(user.source) - 1])) is not None
    return bool(user.source.storage().filters or has_blocks or is_read_whole)


def _is_remote(user: WindowColumn) -> bool:
    return user.source is not None and user.source.is_remote()


def _tiled(users: list[WindowColumn], memory: int) -> TiledSource:
    """Return the tiles of a source, with memory for all those that its episodes lie in."""
    assert users[0].source is not None
    least_bytes = min(RUN_BYTES, memory // _REMOTE_TILES) if _is_remote(users[0]) else 0
    tiling = Tiling.as_stored(users[0].source, users[0].source_depth, least_bytes)
    marks = np.zeros(len(tiling.row_edges), np.int64)
    for user in users:
        firsts = as_array(user.origins)
        np.add.at(marks, np.searchsorted(tiling.row_edges, firsts, side="right") - 1, 1)
        np.add.at(marks, np.searchsorted(tiling.row_edges, firsts + (user.sizes[:, 0] if user.flat else 1)), -1)
    size = max(1, int(tiling.block_bytes()[np.cumsum(marks[:-1]) > 0].sum()))
    return TiledSource(users, tiling, size, size)


def _share_out(sources: list[TiledSource], memory: int) -> list[TiledSource]:
    """Keep all the sources if they fit. Otherwise keep the smallest, and divide the rest of `memory` by size."""
    sources, kept = sorted(sources, key=lambda source: -source.size), list[TiledSource]()
    if sum(source.size for source in sources) <= memory:
        return sources
    while sources[-1].size + sum(source.size for source in kept) <= memory // _KEPT_SHARE:
        kept.insert(0, sources.pop())
    left, total = memory - sum(source.size for source in kept), sum(source.size for source in sources)
    return [replace(source, memory=max(1, left * source.size // total)) for source in sources] + kept


def tiles_to_keep(budget: Budget, columns: Mapping[str, Column], world_size: int) -> list[TiledSource]:
    """Choose the uncompressed sources of windows that are kept once read, as `rows_to_keep` does rows."""
    left, kept = min(budget.spare, memory_share() / _MACHINE_SHARE), []
    plain = [
        (users, users[0].source)
        for users in _window_sources(columns)
        if not (_is_costly(users[0]) or _is_remote(users[0]))
    ]
    for size, users in sorted(((len(one) * one.row_bytes(), users) for users, one in plain if one), key=lambda x: x[0]):
        if size * world_size <= left:
            kept.append(_tiled(users, budget.memory))
            left -= size * world_size
    return kept


def rows_to_keep(budget: Budget, columns: Mapping[str, Column], world_size: int) -> list[str]:
    """Choose the fields of small, uncompressed rows that are kept once read. No order depends on this.

    A rank meets other rows in each epoch, and so would come to hold them all. The more ranks there are, the longer
    that takes to pay and the more copies a machine holds, so a field counts once for each rank.
    """
    sizes = {name: (column.row_bytes() + 1) * len(column) for name, column in columns.items() if _is_small(column)}
    labels = [name for name, blocks in budget.cached.items() if blocks is None]
    sizes |= {name: (columns[name].row_bytes() + 1) * len(columns[name]) for name in labels}
    left = min(budget.spare + sum(sizes[name] for name in labels), memory_share() / _MACHINE_SHARE)
    kept = []
    for name in sorted(sizes, key=sizes.__getitem__):
        cost = sizes[name] * world_size
        if budget.cached.get(name) is None and name not in budget.windowed and cost <= left:
            kept.append(name)
            left -= cost
    return kept


def _is_small(column: Column) -> bool:
    if window_columns(column):
        return False
    size, storage = sample_bytes(column.field), column.storage()
    return (
        size is not None and size <= _SMALL_ROW_BYTES and not (column.encoded or storage.filters or storage.in_memory)
    )


def overflow(budget: Budget, columns: Mapping[str, Column]) -> tuple[str, str]:
    """Say what does not fit, and what the remedies are."""
    assert budget.blocks is not None
    name = budget.windowed[-1]
    where = "".join(f"{path}: " for path in columns[name].paths()[:1])
    size = budget.row_bytes * len(budget.blocks.rows)
    return (
        f"{where}{name!r} is stored in chunks of up to {budget.blocks.largest:,} rows, and its "
        f"{_size(size)} do not fit in memory={_size(budget.memory)}",
        "Raise memory=, decode it once with dataset.cache(directory), or rewrite it with `batchwell pack`.",
    )


def _windows_overflow(source: TiledSource, memory: int, columns: Mapping[str, Column]) -> tuple[str, str]:
    """Return the field that is cut from `source`, and a sentence that says that the source does not fit."""
    name = next(name for name, column in columns.items() if source.users[0] in window_columns(column))
    where = "".join(f"{path}: " for path in columns[name].paths()[:1])
    return name, f"{where}{name!r} is cut from {_size(source.size)}, which do not fit in memory={_size(memory)}"


def warn_of_scattered_windows(budget: Budget, columns: Mapping[str, Column]) -> None:
    """Warn if windows that come in any order would decode their chunks again and again."""
    for source in budget.tiled:
        if (ratio := steps_decoded_per_step(source)) > TOLERABLE_DECODES:
            problem = _windows_overflow(source, budget.memory, columns)[1]
            cost = f"windows in a random order decode about {ratio:,.0f} steps for each that they give"
            warnings.warn(f"{problem}, so {cost}. {_WINDOW_REMEDIES}", stacklevel=5)
            return


def _order_of_windows(
    shuffle: bool | str, seed: int, length: int, budget: Budget, columns: Mapping[str, Column]
) -> Order:
    sources = [
        source
        for source in budget.tiled
        if source.memory < source.size or (budget.apart and _is_remote(source.users[0]))
    ]
    if shuffle == "full" or not sources:
        warn_of_scattered_windows(budget, columns)
        return Shuffled(length, seed)
    name, problem = _windows_overflow(sources[0], budget.memory, columns)
    order = PoolShuffled(window_blocks(columns[name], sources), seed)
    if order.blocks_in_window < FEWEST_BLOCKS / 2 and sources[0].memory < sources[0].size:
        warnings.warn(
            f"{problem}. The shuffle mixes only {order.blocks_in_window:.1f} blocks of windows at a time. "
            f"{_WINDOW_REMEDIES}",
            stacklevel=5,
        )
    return order


def choose_order(shuffle: bool | str, seed: int, length: int, budget: Budget, columns: Mapping[str, Column]) -> Order:
    if budget.blocks is None and shuffle and length and any(map(window_columns, columns.values())):
        return _order_of_windows(shuffle, seed, length, budget, columns)
    if budget.blocks is None:
        if shuffle == "blocks" and length:
            # All rows fit in the window, so the blocks make no difference.
            return BlockShuffled(Blocks.even(length, 1), 2 * length, budget.memory, seed)
        return Shuffled(length, seed) if shuffle else Stored(length, seed)
    if not shuffle:
        return StoredInBlocks(
            budget.blocks, budget.room, max(1, LOAD_BYTES // (PLANNING_BYTES + budget.row_bytes)), seed
        )
    if shuffle == "full":
        return Shuffled(length, seed)
    problem, remedies = overflow(budget, columns)
    order = BlockShuffled(budget.blocks, budget.room, budget.memory, seed)
    if order.blocks_in_window < _BLOCKS_TO_MIX_WELL and not order.mixes_everything:
        # One seed stands for all, so that the seed does not decide whether a program runs.
        trial = BlockShuffled(budget.blocks, budget.room, budget.memory, 0)
        if shuffle is True and order.blocks_in_window < FEWEST_BLOCKS and (name := one_sided_field(columns, trial)):
            raise ValueError(
                f"{problem}. The rows are sorted by {name!r}, and the shuffle would mix only "
                f"{order.blocks_in_window:.1f} blocks of them at a time. {remedies} Or pass shuffle='full', which "
                "decodes each chunk several times, or shuffle='blocks' to accept one-sided batches."
            )
        warnings.warn(
            f"{problem}. The shuffle mixes only {order.blocks_in_window:.1f} blocks of rows at a time, which is too "
            f"few if the file is sorted. {remedies}",
            stacklevel=4,
        )
    return order
