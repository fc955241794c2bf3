"""TFRecord framing: an 8-byte length and its checksum, then the record and its checksum. The checksum is CRC-32C."""

from __future__ import annotations

from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.registry import cpu_target
from numba.extending import intrinsic

from batchwell._native.arrays import Array, Bytes, Rows
from batchwell._native.jit import inline, kernel
from batchwell._native.symbols import disabled
from batchwell.formats.tfds.records.pieces import FIRST, LAST, POSITION, SIZE
from batchwell.formats.tfds.records.wire_kernels import little_endian
from batchwell.io.local_kernels import read_exactly

_HEADER, _FRAMING = 12, 16
_WINDOW = 1 << 16
# After a record this large, the next length is likely the only one that a window would hold.
_LONG_RECORD = 1 << 12

# Numba keys its cache by the processor's features, so a kernel with the instruction loads only where that exists.
_HAS_INSTRUCTION = "+crc32" in cpu_target.target_context.codegen().magic_tuple()[2].split(",")
USE_INSTRUCTION: bool = _HAS_INSTRUCTION and not disabled("crc32c")


def _crc_tables() -> Array:
    """`tables[k, byte]` is the remainder of `byte` followed by `k` zero bytes."""
    tables = np.empty((8, 256), np.uint32)
    remainders = np.arange(256, dtype=np.uint32)
    for table in tables:
        for _ in range(8):
            remainders = remainders >> 1 ^ (remainders & 1) * np.uint32(0x82F63B78)
        table[:] = remainders
    return tables


_TABLES = _crc_tables()


def _declare_step(_: Any, crc: Any, address: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        if not _HAS_INSTRUCTION:
            return arguments[0]
        word = ir.IntType(64)
        signature = ir.FunctionType(word, [word, word])
        step = cgutils.get_or_insert_function(builder.module, signature, "llvm.x86.sse42.crc32.64.64")
        return builder.call(
            step, [arguments[0], builder.load(builder.inttoptr(arguments[1], word.as_pointer()), align=1)]
        )

    return types.int64(types.int64, types.intp), generate


# _crc_step(crc, address) adds the eight bytes at an address, in one instruction.
_crc_step: Any = intrinsic(_declare_step)


@inline
def _checksum_matches(data: Bytes, start: int, stop: int, instruction: bool) -> Any:
    """Whether the four bytes at `stop` are the masked CRC of those from `start`."""
    crc: Any = np.int64(0xFFFFFFFF)
    tail = stop - (stop - start) % 8
    if instruction:
        for at in range(start, tail, 8):
            crc = _crc_step(crc, np.int64(data.ctypes.data) + at)
    else:
        for at in range(start, tail, 8):
            word, crc = little_endian(data, at, 8) ^ crc, np.int64(0)
            for byte in range(8):
                crc ^= _TABLES[7 - byte, word >> (8 * byte) & 255]
    for at in range(tail, stop):
        crc = crc >> 8 ^ _TABLES[0, (crc ^ data[at]) & 255]
    crc ^= 0xFFFFFFFF
    return ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF == little_endian(data, stop, 4)


@kernel
def check_records(stored: Bytes, pieces: Rows, slots: Rows, starts: Rows, stops: Rows, instruction: bool) -> int:
    """Fill in where each record lies in `stored`. Returns -1, or the first piece whose framing is wrong."""
    for piece in range(len(pieces)):
        at, size = pieces[piece, POSITION], pieces[piece, SIZE] - _FRAMING
        if size < 0 or little_endian(stored, at, 8) != size:
            return piece
        start = at + _HEADER
        for first, stop in ((at, at + 8), (start, start + size)):
            if not _checksum_matches(stored, first, stop, instruction):
                return piece
        for entry in range(pieces[piece, FIRST], pieces[piece, LAST]):
            starts[slots[entry]] = start
            stops[slots[entry]] = start + size
    return -1


@kernel
def find_edges(descriptor: int, file_size: int, edges: Rows) -> int:
    """Hop from length to length, filling `edges` after its first. Returns how many whole records it passed."""
    window = np.empty(_WINDOW, np.uint8)
    address: Any = np.int64(window.ctypes.data)
    at = window_start = window_stop = size = 0
    for record in range(len(edges) - 1):
        if file_size - at < _FRAMING:
            return record
        if at + 8 > window_stop:
            window_start, window_stop = at, min(file_size, at + (8 if size >= _LONG_RECORD else _WINDOW))
            if not read_exactly(descriptor, address, window_stop - at, at):
                return record
        size = little_endian(window, at - window_start, 8)
        if not 0 <= size <= file_size - at - _FRAMING:
            return record
        at += size + _FRAMING
        edges[record + 1] = at
    return len(edges) - 1
