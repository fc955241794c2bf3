"""Divides `memory` among the fields, and chooses the order that it allows."""

from __future__ import annotations

import math
import re
import warnings
from collections.abc import Mapping
from dataclasses import dataclass, field

from batchwell._native.threads import memory_share
from batchwell.dataset.blocks import Blocks, blocks_of
from batchwell.dataset.column import PLANNING_BYTES, Column
from batchwell.dataset.field import sample_bytes
from batchwell.errors import whole_number
from batchwell.order.orders import BlockShuffled, Order, Shuffled, Stored, StoredInBlocks

# Block shuffle's order depends on these, and saved states on the order.
_LABEL_BYTES = 64  # reading a row this small costs more than keeping it
_KEPT_SHARE = 4  # beside a window, other fields get a quarter of the memory
_SCRATCH_CHUNKS = 2  # what decoding takes beside its result
_SCHEDULE_BYTES = 12  # for each row; past an eighth of the memory they come out of the window
_PLAIN_BLOCKS_IN_ROOM = 256  # for shuffle="blocks" over rows that can be read alone

LOAD_BYTES = 8 << 20
# A row up to this size costs about twice as much from the page cache as from this process's own memory.
_SMALL_ROW_BYTES = 1 << 16
# Small rows are kept only within this share of the process's part of the machine's memory.
_MACHINE_SHARE = 8
_BLOCKS_TO_MIX_WELL = 32
_SIZE = re.compile(r"([0-9]+\.?[0-9]*)\s*(?:([kmgt])(i?))?b?")


def parse_memory(memory: float | str) -> int:
    """Return the bytes that a number, or text such as "512MiB" or "2GB", stands for."""
    if not isinstance(memory, str):
        return whole_number("memory", int(memory) if isinstance(memory, float) and memory.is_integer() else memory, 1)
    match = _SIZE.fullmatch(memory.strip().lower())
    if not match:
        raise ValueError(f"memory must be a number of bytes or a size such as '512MiB' or '2GB', not {memory!r}.")
    return whole_number(
        "memory", int(float(match[1]) * (1024 if match[3] else 1000) ** " kmgt".index(match[2] or " ")), 1
    )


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


def _chunk_bytes(column: Column) -> int:
    return math.prod(column.storage().chunks or (0,)) * column.field.dtype.itemsize


def divide_memory(columns: Mapping[str, Column], memory: int, blocks_wanted: bool = False) -> Budget:
    budget = Budget(memory)
    length = len(next(iter(columns.values()), ()))
    stored = {name: column for name, column in columns.items() if length and not column.storage().in_memory}
    sizes = {name: max(1, column.row_bytes()) for name, column in stored.items()}
    cheapest_first = sorted(stored, key=sizes.__getitem__)
    blocks = {name: found for name in cheapest_first if (found := blocks_of(stored[name])) is not None}
    if blocks_wanted and not blocks and sum(sizes.values()) * length > memory:
        run = max(1, memory // sum(sizes.values()) // _PLAIN_BLOCKS_IN_ROOM)
        blocks = {cheapest_first[-1]: Blocks.even(length, run)}
    needed = sum(sizes[name] for name in blocks) * length
    spare = memory if needed <= memory else memory // _KEPT_SHARE
    for name in blocks:
        if sizes[name] * length <= spare:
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
    else:
        budget.spare = spare
    return budget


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


def choose_order(shuffle: bool | str, seed: int, length: int, budget: Budget, columns: Mapping[str, Column]) -> Order:
    if budget.blocks is None:
        if shuffle == "blocks" and length:
            # All rows fit in the window, so the blocks make no difference.
            return BlockShuffled(Blocks.even(length, 1), 2 * length, budget.memory, seed)
        return Shuffled(length, seed) if shuffle else Stored(length, seed)
    if not shuffle:
        return StoredInBlocks(
            budget.blocks, budget.room, max(1, LOAD_BYTES // (PLANNING_BYTES + budget.row_bytes)), seed
        )
    problem, remedies = overflow(budget, columns)
    if shuffle == "full":
        warnings.warn(f"{problem}, so shuffle='full' decodes a chunk for each row. {remedies}", stacklevel=3)
        return Shuffled(length, seed)
    order = BlockShuffled(budget.blocks, budget.room, budget.memory, seed)
    if order.blocks_in_window < _BLOCKS_TO_MIX_WELL and not order.mixes_everything:
        warnings.warn(
            f"{problem}. The shuffle mixes only {order.blocks_in_window:.1f} blocks of rows at a time, which is too "
            f"few if the file is sorted. {remedies}",
            stacklevel=3,
        )
    return order
