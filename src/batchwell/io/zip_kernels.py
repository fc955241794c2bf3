"""Computes the CRC-32 of a batch of zip members in one GIL-free call."""

from __future__ import annotations

import zlib

import numpy as np

from batchwell._native.arrays import Bytes, Rows
from batchwell._native.jit import kernel
from batchwell._native.symbols import external

_crc32 = external("libdeflate_crc32", "uint32(uint32, intp, intp)", "imagecodecs._deflate")


@kernel
def _fill_checksums(address: int, starts: Rows, sizes: Rows, out: Rows) -> None:
    for index in range(len(starts)):
        out[index] = _crc32(0, address + starts[index], sizes[index])


def checksums(data: Bytes, starts: Rows, sizes: Rows) -> Rows:
    """Return the CRC-32 of some ranges, which must lie within `data`."""
    if not _crc32.found:
        return np.array([zlib.crc32(data[start:][:size].data) for start, size in zip(starts, sizes, strict=True)])
    out = np.empty(len(starts), np.int64)
    _fill_checksums(data.ctypes.data, starts, sizes, out)
    return out
