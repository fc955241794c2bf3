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
    entry = ["lengths", column.paths(), column.fingerprint()], column.cache_key()
    if (kept := index_cache.load_bytes(*entry)) is None:
        index_cache.save_bytes(*entry, kept := measured_sizes(column, 0).tobytes())
    return np.frombuffer(kept, np.int64)
