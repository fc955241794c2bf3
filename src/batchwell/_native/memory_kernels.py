"""Copies, sorts and searches for kernels, and for callers that must not give up the GIL as NumPy's do."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from batchwell._native.arrays import Array, Bytes, Rows
from batchwell._native.jit import brief_kernel, inline, kernel


def _declare_copy(_: Any, target: Any, source: Any, size: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        pointers = [builder.inttoptr(address, cgutils.voidptr_t) for address in arguments[:2]]
        cgutils.raw_memcpy(builder, *pointers, arguments[2], 1)

    return types.void(types.intp, types.intp, types.intp), generate


# copy_memory(target_address, source_address, size), for kernels; Numba's slice assignment is several times slower.
copy_memory: Any = intrinsic(_declare_copy)


@inline
def little_endian(data: Bytes, offset: int, size: int) -> int:
    """Return the number in the `size` bytes at `offset`."""
    value = 0
    for index in range(size):
        value |= int(np.int64(data[np.uint64(offset + index)])) << (8 * index)
    return value


# The bytes of a line of the processor's cache.
_LINE = 64
# A small row is asked for this many rows ahead, which is about as many loads as a core has under way.
_ROWS_AHEAD = 16


def _declare_prefetch(_: Any, address: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        number = ir.IntType(32)
        kind = ir.FunctionType(ir.VoidType(), [cgutils.voidptr_t, number, number, number])
        function = builder.module.declare_intrinsic("llvm.prefetch", [cgutils.voidptr_t], kind)
        # These ask for data to read, into every level of the cache.
        builder.call(function, [builder.inttoptr(arguments[0], cgutils.voidptr_t), number(0), number(3), number(1)])

    return types.void(types.intp), generate


def _declare_stream_line(_: Any, target: Any, source: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        line = ir.VectorType(ir.IntType(64), _LINE // 8).as_pointer()
        target, source = (builder.inttoptr(address, line) for address in arguments)
        store = builder.store(builder.load(source, align=1), target, align=_LINE)
        store.set_metadata("nontemporal", builder.module.add_metadata([ir.IntType(32)(1)]))

    return types.void(types.intp, types.intp), generate


def _declare_fence(_: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        builder.fence("seq_cst")

    return types.void(), generate


# A prefetch never faults, whatever its address.
prefetch: Any = intrinsic(_declare_prefetch)
_stream_line: Any = intrinsic(_declare_stream_line)
# A kernel calls this after `stream_memory`, so that other threads see what it wrote.
finish_streaming: Any = intrinsic(_declare_fence)


@inline
def stream_memory(target: int | np.int64, source: int | np.int64, size: int, coming: int | np.int64) -> None:
    """Copy past the processor's cache, which saves reading the target first. Meanwhile fetch the bytes at `coming`."""
    done = min(size, -target % _LINE)
    copy_memory(target, source, done)
    while done + _LINE <= size:
        prefetch(coming + done)
        _stream_line(target + done, source + done)
        done += _LINE
    copy_memory(target + done, source + done, size - done)


@inline
def _all_within(rows: Rows, length: int) -> bool:
    inside = True
    for index in range(len(rows)):
        inside &= 0 <= rows[index] < length
    return inside


@inline
def _gather(table: int, rows: Rows, packed: int | np.int64, size: int) -> None:
    """Copy rows of `size` bytes from the address `table` to the address `packed`, and prefetch those to come."""
    last = len(rows) - 1
    for index in range(len(rows)):
        target, source = packed + index * size, table + rows[index] * size
        if size <= 4 * _LINE:
            prefetch(table + rows[min(index + _ROWS_AHEAD, last)] * size)
        # With a constant size, a copy compiles to a move instead of a call.
        if size == 4:
            copy_memory(target, source, 4)
        elif size == 8:
            copy_memory(target, source, 8)
        elif size <= 4 * _LINE:
            copy_memory(target, source, size)
        else:
            coming, done = table + rows[min(index + 1, last)] * size, 0
            while done + _LINE <= size:
                prefetch(coming + done)
                copy_memory(target + done, source + done, _LINE)
                done += _LINE
            copy_memory(target + done, source + done, size - done)


@kernel
def gather_rows(tables: Rows, length: int, rows: Rows, packed: Bytes, streams: bool) -> bool:
    """Gather `rows` of the table at each address into `packed`, table after table. Return whether all exist."""
    if not _all_within(rows, length):
        return False
    size, target = len(packed) // (len(rows) * len(tables)), np.int64(packed.ctypes.data)
    for table in tables:
        if streams and size > 4 * _LINE:
            for index in range(len(rows)):
                coming = table + rows[min(index + 1, len(rows) - 1)] * size
                stream_memory(target + index * size, table + rows[index] * size, size, coming)
            finish_streaming()
        else:
            _gather(table, rows, target, size)
        target += size * len(rows)
    return True


@inline
def _copy_rows(table: int, length: int, rows: Rows, packed: Bytes, gather: bool) -> bool:
    size = len(packed) // len(rows)
    for index in range(len(rows)):
        if not 0 <= rows[index] < length:
            return False
        in_packed = np.int64(packed.ctypes.data) + index * size
        in_table = table + rows[index] * size
        copy_memory(in_packed if gather else in_table, in_table if gather else in_packed, size)
    return True


@kernel
def scatter_rows(table: int, length: int, rows: Rows, packed: Bytes) -> bool:
    """Copy `packed` to `rows` of the table. Return whether all exist."""
    return _copy_rows(table, length, rows, packed, False)


@brief_kernel
def copy_few_rows(table: int, length: int, rows: Rows, packed: Bytes, gather: bool) -> bool:
    """Gather or scatter `rows` of the table without giving up the GIL. Return whether all exist."""
    return _copy_rows(table, length, rows, packed, gather)


@inline
def sorted_order(keys: Rows) -> Rows:
    """Return `np.argsort(keys, kind="stable")`, by a bottom-up merge sort. Numba's sort takes seconds to compile."""
    count = len(keys)
    order, spare = np.empty(count, np.int64), np.empty(count, np.int64)
    # The length of the runs that are known to be sorted.
    width = count
    for index in range(count):
        order[index] = index
        if index and keys[index] < keys[index - 1]:
            width = 1
    while width < count:
        for start in range(0, count, 2 * width):
            middle = min(start + width, count)
            stop = min(start + 2 * width, count)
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
    """For parts that begin at `starts`, return each row's part, and the row plus that part's entry of `shifts`."""
    parts, shifted = np.empty(len(rows), np.int64), np.empty(len(rows), np.int64)
    for index in range(len(rows)):
        parts[index] = part = min(max(last_not_above(starts, rows[index]), 0), len(shifts) - 1)
        shifted[index] = rows[index] + shifts[part]
    return parts, shifted


# In NumPy's binary interface, an array's address follows the header that every object has.
_ADDRESS_OFFSET = object.__basicsize__


@brief_kernel
def _replace_by_addresses(objects: Rows) -> None:
    for index in range(len(objects)):
        copy_memory(np.int64(objects.ctypes.data) + 8 * index, objects[index] + _ADDRESS_OFFSET, 8)


def addresses_of(arrays: Sequence[Array]) -> Rows:
    """Return `ctypes.data` of each array, which takes Python twenty times as long."""
    if not all(issubclass(kind, np.ndarray) for kind in set(map(type, arrays))):
        raise TypeError("Only NumPy's arrays have an address.")
    addresses = np.fromiter(map(id, arrays), np.int64, len(arrays))
    _replace_by_addresses(addresses)
    return addresses


# The rows of a tile stay in the processor's first cache while each column is copied.
_TILE_BYTES = 1 << 14


@inline
def _copy_strided(
    target: int | np.int64, target_step: int, source: int | np.int64, source_step: int, count: int, width: int
) -> None:
    # With a constant size, a copy compiles to a move instead of a call.
    if width == 4:
        for index in range(count):
            copy_memory(target + index * target_step, source + index * source_step, 4)
    elif width == 8:
        for index in range(count):
            copy_memory(target + index * target_step, source + index * source_step, 8)
    else:
        for index in range(count):
            copy_memory(target + index * target_step, source + index * source_step, width)


def _declare_transpose(_: Any, targets: Any, sources: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        word = ir.IntType(32)
        vector = ir.VectorType(word, 4).as_pointer()
        targets, sources = (
            [builder.inttoptr(address, vector) for address in cgutils.unpack_tuple(builder, four)] for four in arguments
        )

        def picked(first: Any, second: Any, places: Sequence[int]) -> Any:
            return builder.shuffle_vector(first, second, ir.Constant(ir.VectorType(word, len(places)), list(places)))

        lines = [builder.load(source, align=1) for source in sources]
        upper, lower = picked(lines[0], lines[1], range(8)), picked(lines[2], lines[3], range(8))
        for place, target in enumerate(targets):
            builder.store(picked(upper, lower, range(place, 16, 4)), target, align=1)

    four = types.UniTuple(types.int64, 4)
    return types.void(four, four), generate


# _transpose(targets, sources) copies a square of 4-byte values, whose lines lie at four addresses, across its diagonal.
_transpose: Any = intrinsic(_declare_transpose)


@inline
def _copy_four_columns(
    in_row: int | np.int64, size: int, addresses: Rows, first: int, count: int, into_rows: bool
) -> None:
    """Copy a multiple of four rows of four columns whose values take 4 bytes."""
    a, b, c, d = addresses[0], addresses[1], addresses[2], addresses[3]
    for index in range(0, count, 4):
        row, offset = in_row + index * size, 4 * (first + index)
        in_rows = row, row + size, row + 2 * size, row + 3 * size
        in_columns = a + offset, b + offset, c + offset, d + offset
        if into_rows:
            _transpose(in_rows, in_columns)
        else:
            _transpose(in_columns, in_rows)


@kernel
def copy_columns(rows: Bytes, count: int, addresses: Rows, widths: Rows, into_rows: bool) -> None:
    """Copy between `count` rows and the columns at `addresses`, of which each row has `widths` bytes, side by side."""
    size = len(rows) // count
    tile = max(1, _TILE_BYTES // size // 16) * 16
    for first in range(0, count, tile):
        in_row = np.int64(rows.ctypes.data) + first * size
        length, column = min(tile, count - first), 0
        while column < len(widths):
            width = widths[column]
            # Four columns of 4-byte values are copied together, as squares of 4 x 4.
            is_square = length % 4 == 0 and column + 4 <= len(widths)
            if is_square and width == widths[column + 1] == widths[column + 2] == widths[column + 3] == 4:
                _copy_four_columns(in_row, size, addresses[column:], first, length, into_rows)
                in_row, column = in_row + 16, column + 4
                continue
            in_column = addresses[column] + first * width
            target, source = (in_row, in_column) if into_rows else (in_column, in_row)
            target_step, source_step = (size, width) if into_rows else (width, size)
            _copy_strided(target, target_step, source, source_step, length, width)
            in_row, column = in_row + width, column + 1
