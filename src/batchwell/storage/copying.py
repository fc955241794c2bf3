"""Gathers and scatters rows of arrays in memory."""

from __future__ import annotations

import numpy as np

from batchwell.storage.buffers import SMALLEST_POOLED, as_bytes
from batchwell.storage.types import Array, Rows


def _copy(table: Array, rows: Rows, packed: Array, gather: bool) -> None:
    from batchwell.storage import copy_kernels

    copy = copy_kernels.copy_few_rows if packed.nbytes < SMALLEST_POOLED else copy_kernels.copy_rows
    if packed.size and not copy(table.ctypes.data, len(table), np.ascontiguousarray(rows), as_bytes(packed), gather):
        raise IndexError(f"A row is outside the {len(table):,} rows of the array.")


def _alike(table: Array, rows: Rows, packed: Array) -> bool:
    """Whether copying bytes is the same as copying values."""
    if packed.dtype != table.dtype or packed.shape != (len(rows), *table.shape[1:]):
        return False
    return bool(table.flags.c_contiguous and packed.flags.c_contiguous and not table.dtype.hasobject)


def gather(table: Array, rows: Rows, out: Array) -> None:
    """`out[...] = table[rows]`."""
    if _alike(table, rows, out):
        _copy(table, rows, out, gather=True)
    else:
        out[...] = table[rows]


def scatter(table: Array, rows: Rows, values: Array) -> None:
    """`table[rows] = values`."""
    if _alike(table, rows, values):
        _copy(table, rows, values, gather=False)
    else:
        table[rows] = values
