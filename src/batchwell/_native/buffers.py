"""Lends memory for batches, and copies rows into it.

Fresh large buffers cost page faults, so those that nothing refers to are reused.
"""

from __future__ import annotations

import ctypes
import functools
import math
import sys
import threading
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from batchwell._native.arrays import Array, Bytes, Rows, as_bytes, ceil_div
from batchwell._native.symbols import address_of

# Below this the C allocator reuses memory by itself.
SMALLEST_POOLED = 1 << 16
# A result this large will have left the processor's cache before it is used, so it is written past it.
STREAMED_BYTES = 6 << 20
_ALIGNMENT = 64
# To copy this many rows, however small, takes long enough to release the GIL for.
_MANY_ROWS = 2048
# Searching further would make a batch of many fields cost their square.
_MOST_TRIED = 64


def release_freed_memory() -> None:
    """Have glibc return freed memory to the system. It keeps that of each thread apart, and new threads get others."""
    if trim := address_of("malloc_trim"):
        ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_size_t)(trim)(0)


def reference_count(buffers: list[tuple[Bytes, int]], index: int) -> int:
    """Return the number of references to a pooled buffer."""
    return sys.getrefcount(buffers[index][0])


# Measured, because the count of an object that only the pool holds differs between Python versions.
_UNUSED = reference_count([(np.empty(0, np.uint8), 0)], 0)


class BufferPool:
    """Lends arrays out of up to `limit` buffers.

    Nothing is ever given back: a buffer is free when its reference count shows that no view or tensor has it.
    """

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._buffers: list[tuple[Bytes, int]] = []  # each with the offset of its first aligned byte
        self._latest = 0
        self._lock = threading.Lock()

    def empty(self, shape: Sequence[int], dtype: DTypeLike) -> Array:
        """Return an array as `np.empty` does. One that is large enough to be pooled starts on a cache line."""
        dtype = np.dtype(dtype)
        size = math.prod(shape) * dtype.itemsize
        if size < SMALLEST_POOLED or dtype.hasobject:
            return np.empty(shape, dtype)
        with self._lock:
            buffer, start = self._claim(size + _ALIGNMENT)
        return np.ndarray(shape, dtype, buffer, start)

    def _claim(self, size: int) -> tuple[Bytes, int]:
        """Return a free buffer of at least `size` bytes, or else a new one, and the offset of its aligned start."""
        # The buffers form a ring in the order of their use, so those after the latest are the likeliest to be free.
        buffers, outgrown = self._buffers, None
        for ahead in range(min(len(buffers), _MOST_TRIED)):
            index = (self._latest + ahead) % len(buffers)
            # A local name for the buffer would count as a reference to it.
            capacity = len(buffers[index][0])
            is_similar = size - size // 3 < capacity <= size + size // 2
            if is_similar and reference_count(buffers, index) == _UNUSED:
                if size <= capacity:
                    self._latest = index
                    return buffers[index][0], buffers[index][1]
                # The new buffer can take this one's place, so batches whose sizes vary do not fill the pool.
                outgrown = index
        self._latest = (self._latest + 1) % max(1, len(buffers)) if outgrown is None else outgrown
        if outgrown is not None or len(buffers) >= self._limit:
            del buffers[self._latest]
        # Rounding up lets requests of slightly different sizes share a buffer.
        grain = 1 << (size.bit_length() - 5)
        buffer = self._allocate(ceil_div(size, grain) * grain)
        start = -buffer.ctypes.data % _ALIGNMENT
        buffers.insert(self._latest, (buffer, start))
        return buffer, start

    def _allocate(self, size: int) -> Bytes:
        return np.empty(size, np.uint8)

    def forget(self, buffer: Bytes) -> None:
        """Never hand `buffer` out again."""
        with self._lock:
            self._buffers[:] = [entry for entry in self._buffers if entry[0] is not buffer]


@functools.cache
def _kernels() -> Any:
    """Import Numba only once a copy needs it. An import statement in each call would cost as much as a small copy."""
    from batchwell._native import memory_kernels

    return memory_kernels


def _copy(table: Array, rows: Rows, packed: Array, gather: bool) -> None:
    """Copy `rows` of `table` into `packed` if `gather`, or else the other way."""
    if not packed.size:
        return
    is_brief = packed.nbytes < SMALLEST_POOLED and len(rows) < _MANY_ROWS
    if gather and not is_brief:
        gather_from(np.array([table.ctypes.data]), len(table), rows, packed)
        return
    arguments = table.ctypes.data, len(table), np.ascontiguousarray(rows), as_bytes(packed)
    all_exist = _kernels().copy_few_rows(*arguments, gather) if is_brief else _kernels().scatter_rows(*arguments)
    _require_rows(all_exist, len(table))


def _require_rows(all_exist: bool, length: int) -> None:
    if not all_exist:
        raise IndexError(f"A row is outside the {length:,} rows of the array.")


def gather_from(addresses: Rows, length: int, rows: Rows, out: Array) -> None:
    """Fill `out` with the rows of the first C-contiguous table of `length` rows, then with the second's, and so on."""
    streams = out.nbytes >= STREAMED_BYTES
    all_exist = _kernels().gather_rows(addresses, length, np.ascontiguousarray(rows), as_bytes(out), streams)
    _require_rows(all_exist, length)


def _alike(table: Array, rows: Rows, packed: Array) -> bool:
    """Tell whether copying bytes is the same as copying values."""
    if packed.dtype != table.dtype or packed.shape != (len(rows), *table.shape[1:]):
        return False
    return bool(table.flags.c_contiguous and packed.flags.c_contiguous and not table.dtype.hasobject)


def gather(table: Array, rows: Rows, out: Array) -> None:
    """Do `out[...] = table[rows]`."""
    if _alike(table, rows, out):
        _copy(table, rows, out, gather=True)
    else:
        out[...] = table[rows]


def scatter(table: Array, rows: Rows, values: Array) -> None:
    """Do `table[rows] = values`."""
    if _alike(table, rows, values):
        _copy(table, rows, values, gather=False)
    else:
        table[rows] = values


def copy_columns(rows: Array, columns: Sequence[Array], count: int, *, into_rows: bool) -> None:
    """Copy between `count` rows and some columns that lie side by side in them. All are C-contiguous."""
    widths = np.array([column.nbytes // max(1, count) for column in columns], np.int64)
    if rows.nbytes != count * widths.sum() or not all(array.flags.c_contiguous for array in (rows, *columns)):
        raise ValueError("The columns do not fill the rows.")
    if rows.size:
        addresses = np.array([column.ctypes.data for column in columns], np.int64)
        _kernels().copy_columns(as_bytes(rows), count, addresses, widths, into_rows)


def split_rows(starts: Rows, rows: Rows, shifts: Rows) -> tuple[Rows, Rows]:
    """For parts that begin at `starts`, return each row's part, and the row plus that part's entry of `shifts`."""
    parts: tuple[Rows, Rows] = _kernels().find_parts(starts, np.ascontiguousarray(rows), shifts)
    return parts
