"""Verifies CRC-32C, which neither zlib nor imagecodecs computes."""

from __future__ import annotations

from typing import Any

import numpy as np

from batchwell._native.arrays import Bytes, Rows
from batchwell._native.jit import inline, kernel

_POLYNOMIAL, _ALL_ONES = 0x82F63B78, 0xFFFFFFFF


def _tables() -> Rows:
    """Return tables in which `[k, byte]` is the remainder of `byte` followed by `k` zero bytes."""
    tables, remainders = np.empty((4, 256), np.int64), np.arange(256, dtype=np.int64)
    for table in tables:
        for _ in range(8):
            remainders = remainders >> 1 ^ (remainders & 1) * _POLYNOMIAL
        table[:] = remainders
    return tables


_TABLES = _tables()


@inline
def little_endian(memory: Bytes, at: int) -> Any:
    """Return the four bytes at `at` as a number."""
    value = np.int64(0)
    for index in range(4):
        value |= np.int64(memory[np.uint64(at + index)]) << 8 * index
    return value


@inline
def verify_crc(memory: Bytes, at: int, size: int) -> int:
    """Return the size without the last four bytes if they are the checksum of the others, and otherwise -1."""
    if size < 4:
        return -1
    crc, end = np.int64(_ALL_ONES), at + size - 4
    for start in range(at, end - 3, 4):
        word, crc = crc ^ little_endian(memory, start), np.int64(0)
        for byte in range(4):
            crc ^= _TABLES[3 - byte, word >> 8 * byte & 255]
    for index in range(end - size % 4, end):
        crc = crc >> 8 ^ _TABLES[0, (crc ^ memory[index]) & 255]
    return size - 4 if crc ^ _ALL_ONES == little_endian(memory, end) else -1


@kernel
def crc_matches(data: Bytes) -> bool:
    """Tell whether the last four bytes are the checksum of the others."""
    return verify_crc(data, 0, len(data)) >= 0
