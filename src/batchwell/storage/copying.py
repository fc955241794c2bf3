"""Gathers and scatters rows of arrays in memory."""

from __future__ import annotations

import numpy as np

from batchwell.storage.buffers import SMALLEST_POOLED, as_bytes
from batchwell.storage.context import ReadContext
from batchwell.storage.types import Array, Rows


def _copy(table: Array, rows: Rows, packed: Array, gather: bool) -> None:
    from batchwell.storage import copy_kernels

    copy = copy_kernels.copy_few_rows if packed.nbytes < SMALLEST_POOLED else copy_kernels.copy_rows
    if packed.size and not copy(table.ctypes.data, len(table), np.ascontiguousarray(rows), as_bytes(packed), gather):
        raise IndexError(f"A row is outside the {len(table):,} rows of the array.")


def _plain(array: Array) -> bool:
    return bool(array.flags.c_contiguous and array.dtype.isnative and not array.dtype.hasobject)


def gather(table: Array, rows: Rows, context: ReadContext) -> Array:
    """`table[rows]`, C-contiguous and native-endian."""
    out = context.empty((len(rows), *table.shape[1:]), table.dtype.newbyteorder("="))
    if _plain(table):
        _copy(table, rows, out, gather=True)
    else:
        out[...] = table[rows]
    return out


def scatter(table: Array, rows: Rows, values: Array) -> None:
    """`table[rows] = values`."""
    alike = values.dtype == table.dtype and values.shape == (len(rows), *table.shape[1:])
    if alike and _plain(table) and _plain(values):
        _copy(table, rows, values, gather=False)
    else:
        table[rows] = values
