"""Reads a batch of items from the global heap in one GIL-free call."""

from __future__ import annotations

from typing import Any

import numpy as np

from batchwell._native.arrays import Bytes, Rows
from batchwell._native.jit import brief_kernel, inline, kernel
from batchwell._native.memory_kernels import copy_memory, sorted_order
from batchwell.formats.hdf5.storage.heap import HEADER_BYTES, SIGNATURE, WINDOW_BYTES
from batchwell.io.local_kernels import read_exactly

_SIGNATURE = int.from_bytes(SIGNATURE, "little")
_SIGNATURE_BYTES = len(SIGNATURE)
_INDICES = 1 << 16
_SMALL_WINDOW_BYTES = 256


@brief_kernel
def add_up(lengths: Rows, itemsize: int, limit: int, edges: Rows) -> int:
    """Fill `edges` with the running total of bytes. Returns the first item that is over `limit`, or -1."""
    edges[0] = 0
    for index in range(len(lengths)):
        if lengths[index] > limit // itemsize:
            return index
        edges[index + 1] = edges[index] + lengths[index] * itemsize
    return -1


@inline
def _little_endian(window: Bytes, at: Any, width: Any) -> Any:
    value = np.int64(0)
    for index in range(at + width - 1, at - 1, -1):
        value = value << 8 | window[index]
    return value


@kernel
def read_items(
    descriptor: int, base: int, width: int, file_size: int, collections: Rows, indices: Rows, edges: Rows, out: Bytes
) -> bool:
    """Put each item between its edges, walking each collection once. False if anything is amiss."""
    window = np.empty(WINDOW_BYTES, np.uint8)
    address: Any = np.int64(window.ctypes.data)
    target = np.int64(out.ctypes.data)
    # For each index, the offset of the object if it lies in the part of the collection walked so far, and its size.
    # Entries are never cleared: `seen` lists the indices walked, and `slots` points into it.
    slots, seen = np.empty(_INDICES, np.uint16), np.empty((_INDICES, 3), np.int64)
    current = at = end = count = window_start = window_end = 0
    for place in sorted_order(collections):
        wanted, size = indices[place], edges[place + 1] - edges[place]
        if size == 0:
            continue
        if not (0 < wanted < _INDICES and 0 < collections[place] <= file_size - base - HEADER_BYTES):
            return False
        # A large item is read straight into place, so only the headers on the way to it are wanted.
        reach = WINDOW_BYTES if size < WINDOW_BYTES // 4 else _SMALL_WINDOW_BYTES
        if collections[place] != current:
            current, count = collections[place], 0
            window_start = base + current
            window_end = min(window_start + reach, file_size)
            if not read_exactly(descriptor, address, window_end - window_start, window_start):
                return False
            total = _little_endian(window, np.int64(8), width)
            signature = _little_endian(window, np.int64(0), np.int64(_SIGNATURE_BYTES))
            if signature != _SIGNATURE or not 0 <= total <= file_size - window_start:
                return False
            at, end = window_start + HEADER_BYTES, window_start + total
        while not (slots[wanted] < count and seen[slots[wanted], 0] == wanted):
            if at + HEADER_BYTES > end or count == _INDICES:
                return False
            if at + HEADER_BYTES > window_end:
                window_start, window_end = at, min(at + reach, end)
                if not read_exactly(descriptor, address, window_end - window_start, window_start):
                    return False
            index = _little_endian(window, at - window_start, np.int64(2))
            length = _little_endian(window, at - window_start + 8, width)
            at += HEADER_BYTES
            if index == 0 or not 0 <= length <= end - at:
                return False
            slots[index], seen[count, 0], seen[count, 1], seen[count, 2] = count, index, at, length
            count += 1
            at += (length + 7) // 8 * 8
        offset = seen[slots[wanted], 1]
        if seen[slots[wanted], 2] != size:
            return False
        if window_start <= offset and offset + size <= window_end:
            copy_memory(target + edges[place], address + offset - window_start, size)
        elif not read_exactly(descriptor, target + edges[place], size, offset):
            return False
    return True
