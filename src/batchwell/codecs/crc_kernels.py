"""Computes CRC-32C, which neither zlib nor imagecodecs does."""

from __future__ import annotations

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.registry import cpu_target
from numba.extending import intrinsic

from batchwell._native.arrays import Array, Bytes
from batchwell._native.jit import inline, kernel, unrolled
from batchwell._native.memory_kernels import little_endian
from batchwell._native.symbols import disabled

# Numba keys its cache by the processor's features, so a kernel with the instruction loads only where that exists.
_HAS_INSTRUCTION = "+crc32" in cpu_target.target_context.codegen().magic_tuple()[2].split(",")
USE_INSTRUCTION: bool = _HAS_INSTRUCTION and not disabled("crc32c")


def _crc_tables() -> Array:
    """Return tables in which `[k, byte]` is the remainder of `byte` followed by `k` zero bytes."""
    tables = np.empty((8, 256), np.uint32)
    remainders = np.arange(256, dtype=np.uint32)
    for table in tables:
        for _ in range(8):
            remainders = remainders >> 1 ^ (remainders & 1) * np.uint32(0x82F63B78)
        table[:] = remainders
    return tables


_TABLES = _crc_tables()


def _declare_crc_word(_: object, crc: types.Type, address: types.Type) -> tuple[object, object]:
    def generate(context: object, builder: ir.IRBuilder, signature: object, arguments: list[ir.Value]) -> ir.Value:
        if not _HAS_INSTRUCTION:
            return arguments[0]
        word = ir.IntType(64)
        function_type = ir.FunctionType(word, [word, word])
        crc32 = cgutils.get_or_insert_function(builder.module, function_type, "llvm.x86.sse42.crc32.64.64")
        return builder.call(
            crc32, [arguments[0], builder.load(builder.inttoptr(arguments[1], word.as_pointer()), align=1)]
        )

    return types.int64(types.int64, types.intp), generate


# _crc_word(crc, address) adds the eight bytes at an address, in one instruction.
_crc_word = intrinsic(_declare_crc_word)


@unrolled
def crc32c(data: Bytes, start: int, stop: int, instruction: bool) -> int:
    """Return the checksum of the bytes from `start` to `stop`, by the processor's instruction or by tables."""
    crc = 0xFFFFFFFF
    tail = stop - (stop - start) % 8
    if instruction:
        for offset in range(start, tail, 8):
            crc = _crc_word(crc, np.int64(data.ctypes.data) + offset)
    else:
        for offset in range(start, tail, 8):
            word, crc = little_endian(data, offset, 8) ^ crc, 0
            for byte in range(8):
                crc ^= _TABLES[7 - byte, word >> (8 * byte) & 255]
    for offset in range(tail, stop):
        crc = crc >> 8 ^ _TABLES[0, (crc ^ data[offset]) & 255]
    return crc ^ 0xFFFFFFFF


@inline
def verify_crc(memory: Bytes, start: int, size: int) -> int:
    """Return the size without the last four bytes if they are the checksum of the others, and otherwise -1."""
    end = start + size - 4
    return size - 4 if size >= 4 and crc32c(memory, start, end, False) == little_endian(memory, end, 4) else -1


@kernel
def crc_matches(data: Bytes) -> bool:
    """Tell whether the last four bytes are the checksum of the others."""
    return verify_crc(data, 0, len(data)) >= 0
