"""Copies, sorts and searches for kernels, and for callers that must not give up the GIL as NumPy's do."""

from __future__ import annotations

from typing import Any

import numpy as np
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from batchwell._native.arrays import Bytes, Rows
from batchwell._native.jit import brief_kernel, inline, kernel


def _declare_copy(_: Any, target: Any, source: Any, size: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        pointers = [builder.inttoptr(address, cgutils.voidptr_t) for address in arguments[:2]]
        cgutils.raw_memcpy(builder, *pointers, arguments[2], 1)

    return types.void(types.intp, types.intp, types.intp), generate


# copy_memory(target_address, source_address, size), for kernels; Numba's slice assignment is several times slower.
copy_memory: Any = intrinsic(_declare_copy)


@inline
def _copy_rows(table: int, length: int, rows: Rows, packed: Bytes, gather: bool) -> bool:
    size = len(packed) // len(rows)
    address: Any = types.intp(packed.ctypes.data)
    for index in range(len(rows)):
        if not 0 <= rows[index] < length:
            return False
        if gather:
            copy_memory(address + index * size, table + rows[index] * size, size)
        else:
            copy_memory(table + rows[index] * size, address + index * size, size)
    return True


@kernel
def copy_rows(table: int, length: int, rows: Rows, packed: Bytes, gather: bool) -> bool:
    """Gather `rows` of the table at an address into `packed`, or scatter them back. Return whether all exist."""
    return _copy_rows(table, length, rows, packed, gather)


@brief_kernel
def copy_few_rows(table: int, length: int, rows: Rows, packed: Bytes, gather: bool) -> bool:
    return _copy_rows(table, length, rows, packed, gather)


@inline
def sorted_order(keys: Rows) -> Rows:
    """Return `np.argsort(keys, kind="stable")`. Numba's own sort takes seconds to compile."""
    count = len(keys)
    order, spare = np.empty(count, np.int64), np.empty(count, np.int64)
    width = count
    for index in range(count):
        order[index] = index
        if index and keys[index] < keys[index - 1]:
            width = 1
    while width < count:
        for start in range(0, count, 2 * width):
            middle, stop = min(start + width, count), min(start + 2 * width, count)
            left, right = start, middle
            for index in range(start, stop):
                if right == stop or (left < middle and keys[order[left]] <= keys[order[right]]):
                    spare[index] = order[left]
                    left += 1
                else:
                    spare[index] = order[right]
                    right += 1
        order, spare = spare, order
        width *= 2
    return order


@inline
def last_not_above(ordered: Rows, value: int) -> int:
    """Return the place of the last entry that is at most `value`, or -1 if there is none."""
    low, high = 0, len(ordered)
    while low < high:
        middle = (low + high) // 2
        if ordered[middle] <= value:
            low = middle + 1
        else:
            high = middle
    return low - 1


@brief_kernel
def find_parts(starts: Rows, rows: Rows, shifts: Rows) -> tuple[Rows, Rows]:
    parts, shifted = np.empty(len(rows), np.int64), np.empty(len(rows), np.int64)
    for index in range(len(rows)):
        parts[index] = part = min(max(last_not_above(starts, rows[index]), 0), len(shifts) - 1)
        shifted[index] = rows[index] + shifts[part]
    return parts, shifted
