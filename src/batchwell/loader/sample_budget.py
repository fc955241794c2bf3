"""Chooses which fields have their samples cached, and divides what the blocks leave of `memory` among them."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Collection, Mapping, Sequence

import numpy as np

from batchwell._native.hashing import digest
from batchwell.codecs.encoded import Encoded
from batchwell.dataset.column import Column
from batchwell.dataset.field import Field, is_text, sample_bytes
from batchwell.dataset.windows import window_columns
from batchwell.errors import DataError
from batchwell.io.context import ReadContext
from batchwell.loader.budget import SMALL_ROW_BYTES, Budget
from batchwell.loader.sample_cache import SamplePlan
from batchwell.transforms.pipeline import Pipeline
from batchwell.transforms.prefixes import Prefix, smallest_prefix

_USUAL_IMAGE_SIZE = (375, 500)
# Text gives at most a token for each byte. Memory is taken only as samples arrive.
_TOKEN_BYTES = 4
# More ranks than this span many machines, each of which would fill a whole copy and seldom meet a row again.
_MOST_RANKS_FOR_PLAIN_ROWS = 16


def identity_of(column: Column) -> str:
    """Return text that tells a column from any other that a rank of the same job might cache."""
    # The exact key would look at every one of a million files.
    if column.storage().neighbours == "none":
        return digest(column.fingerprint(), repr((column.field, column.decoder)), *column.paths())
    return column.cache_key()


def _example(column: Column) -> Field:
    """Return the field with the size of its first image, where it has images of any size."""
    size: tuple[int, ...] = _USUAL_IMAGE_SIZE
    if not column.encoded or None not in column.field.shape:
        return column.field
    if not (column.is_remote() or column.stored_layout().has_blocks):
        with contextlib.suppress(DataError):
            (sample,) = column.read(np.zeros(1, np.int64), ReadContext())
            size = sample.size() if isinstance(sample, Encoded) else size
    sides = iter(size)
    return dataclasses.replace(column.field, shape=tuple(side or next(sides, 1) for side in column.field.shape))


def _growth(column: Column) -> int:
    """Return how many times larger than a stored sample one of no fixed shape may come to be."""
    return _TOKEN_BYTES if is_text(column.field) else 1


def _is_costly(column: Column) -> bool:
    """Tell whether a sample costs much more to read again than to copy."""
    storage = column.storage()
    return bool(column.encoded or storage.filters or storage.neighbours == "none" or column.is_remote())


def plan_samples(
    columns: Mapping[str, Column],
    in_blocks: Collection[str],
    pipeline: Pipeline,
    budgets: Sequence[Budget],
    limit: float,
    world_size: int,
) -> dict[str, SamplePlan]:
    """Return the plan of each field that is worth caching, within `limit` bytes. No batch depends on this.

    Small plain rows are cached if all of them fit. The costly fields share the rest, so that each keeps about the
    same part of its rows. Those `in_blocks` have a cache below already, which leaves only their images to decode.
    """
    labels = [(budget, name) for budget in budgets for name, blocks in budget.kept.items() if blocks is None]
    reserved = sum((budget.row_sizes[name] + 1) * budget.length for budget, name in labels)
    left = int(min(limit, reserved + sum(budget.spare for budget in budgets)))
    plain, costly = dict[str, tuple[Prefix, int]](), dict[str, tuple[Prefix, int]]()
    for name, column in columns.items():
        is_stored = any(name in budget.row_sizes for budget in budgets) and not window_columns(column)
        if not ((is_stored or is_text(column.field)) and left and len(column)):
            continue
        prefix, example = smallest_prefix(pipeline, columns, name, _example(column))
        size = ((sample_bytes(example) or column.row_bytes() * _growth(column)) + 1) * len(column)
        if prefix.output.dtype.kind not in "biufcmM":
            continue
        if any(name in budget.streamed for budget in budgets) or (
            name in in_blocks and not (column.encoded or prefix.length)
        ):
            continue
        if prefix.length or _is_costly(column):
            costly[name] = prefix, size
        elif 0 < column.fixed_bytes <= SMALL_ROW_BYTES and world_size <= _MOST_RANKS_FOR_PLAIN_ROWS:
            plain[name] = prefix, size
    sizes = {}
    for name in sorted(plain, key=lambda name: plain[name][1]):
        if plain[name][1] <= left:
            sizes[name], left = plain[name][1], left - plain[name][1]
    total = sum(size for _, size in costly.values())
    sizes |= {
        name: share
        for name, (_, size) in costly.items()
        if (share := left * size // total) >= size // len(columns[name])
    }
    prefixes = {name: prefix for name, (prefix, _) in (plain | costly).items()}
    return {
        name: SamplePlan(f"{name} {prefixes[name]!r}", prefixes[name], len(columns[name]), columns[name].encoded, size)
        for name, size in sizes.items()
    }
