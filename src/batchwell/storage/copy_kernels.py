"""Copies of whole rows between arrays."""

from __future__ import annotations

from typing import Any

from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from batchwell.storage.jit import brief_kernel, inline, kernel
from batchwell.storage.types import Bytes, Rows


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
    """Gather `rows` of the table at an address into `packed`, or scatter them back. False if one is out of range."""
    return _copy_rows(table, length, rows, packed, gather)


@brief_kernel
def copy_few_rows(table: int, length: int, rows: Rows, packed: Bytes, gather: bool) -> bool:
    return _copy_rows(table, length, rows, packed, gather)
