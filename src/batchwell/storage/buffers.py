"""Memory for batches. Fresh large buffers cost page faults, so a loader reuses those that nothing refers to."""

from __future__ import annotations

import math
import sys
import threading
from collections.abc import Sequence

import numpy as np
from numpy.typing import DTypeLike

from batchwell.storage.types import Array, Bytes

# Below this the C allocator reuses memory by itself.
SMALLEST_POOLED = 1 << 16
_ALIGNMENT = 64


def as_bytes(array: Array) -> Bytes:
    """The memory of a C-contiguous array, flat."""
    return array.reshape(-1).view(np.uint8)


def _references(buffers: list[tuple[Bytes, int]], index: int) -> int:
    return sys.getrefcount(buffers[index][0])


# Measured, because the count of an object that only the pool holds differs between Python versions.
_UNUSED = _references([(np.empty(0, np.uint8), 0)], 0)


class BufferPool:
    """Keeps up to `limit` buffers. Every view and tensor refers to its buffer, so its count tells when it is free."""

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._buffers: list[tuple[Bytes, int]] = []  # each with the offset of its first aligned byte
        self._lock = threading.Lock()

    def empty(self, shape: Sequence[int], dtype: DTypeLike) -> Array:
        dtype = np.dtype(dtype)
        size = math.prod(shape) * dtype.itemsize
        if size < SMALLEST_POOLED or dtype.hasobject:
            return np.empty(shape, dtype)
        with self._lock:
            buffer, start = self._claim(size + _ALIGNMENT)
        return np.ndarray(shape, dtype, buffer, start)

    def _claim(self, size: int) -> tuple[Bytes, int]:
        buffers = self._buffers
        for index in range(len(buffers)):
            if size <= len(buffers[index][0]) <= size + size // 2 and _references(buffers, index) == _UNUSED:
                return buffers[index][0], buffers[index][1]
        if len(buffers) >= self._limit:
            del buffers[0]
        # Rounding up lets requests of slightly different sizes share a buffer.
        grain = 1 << (size.bit_length() - 5)
        buffer = self._allocate(-(-size // grain) * grain)
        start = -buffer.ctypes.data % _ALIGNMENT
        buffers.append((buffer, start))
        return buffer, start

    def _allocate(self, size: int) -> Bytes:
        return np.empty(size, np.uint8)

    def forget(self, buffer: Bytes) -> None:
        """Never hand `buffer` out again."""
        with self._lock:
            self._buffers[:] = [entry for entry in self._buffers if entry[0] is not buffer]
