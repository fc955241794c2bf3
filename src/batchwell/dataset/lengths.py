"""Finds the length of every row of a column, and reads the rows for that only once."""

from __future__ import annotations

import numpy as np

from batchwell._native.arrays import Rows
from batchwell.dataset.column import Column
from batchwell.dataset.tiles import measured_sizes
from batchwell.io import index_cache


def lengths_of(column: Column) -> Rows:
    """Return each sample's length on its first axis, from an index if there is one, and otherwise a cached scan."""
    if column.field.shape and (known := column.sizes_on_axis(0)) is not None:
        return known
    if column.storage().in_memory:
        return measured_sizes(column, 0)
    name, state = _entry_name(column), column.cache_key()
    content = index_cache.load_or_build_bytes(name, state, lambda: measured_sizes(column, 0).tobytes())
    return np.frombuffer(content, np.int64)


def forget_lengths(column: Column) -> None:
    """Have a column's rows measured again, once they have proved to differ from the cached scan."""
    index_cache.save_bytes(_entry_name(column), None, b"")


def _entry_name(column: Column) -> object:
    return ["lengths", column.paths(), column.fingerprint()]
