"""Positional reads of many ranges in one GIL-free call."""

from __future__ import annotations

from typing import Any

import numpy as np

from batchwell.storage.jit import inline, kernel
from batchwell.storage.native import external
from batchwell.storage.types import Bytes, Rows

_pread = external("pread", "intp(int32, intp, intp, int64)")
_fadvise = external("posix_fadvise", "int32(int32, int64, int64, int32)")
_clock = external("clock_gettime", "int32(int32, intp)")

CAN_READ: bool = _pread.found
CAN_ADVISE: bool = _fadvise.found and _clock.found

_WILLNEED = 3
_MONOTONIC = 1
_COLD_NANOSECONDS = 30_000
_LARGEST_READ = 1 << 30


@inline
def read_exactly(descriptor: int, address: Any, size: int, offset: int) -> bool:
    """Fill `size` bytes at `address`. False on an error or at the end of the file."""
    while size > 0:
        count = _pread(descriptor, address, min(size, _LARGEST_READ), offset)
        if count <= 0:
            return False
        address += count
        offset += count
        size -= count
    return True


@inline
def now(scratch: Rows) -> Any:
    """In nanoseconds. Overwrites the first two words of `scratch`."""
    _clock(_MONOTONIC, scratch.ctypes.data)
    return scratch[0] * 1_000_000_000 + scratch[1]


@inline
def met_the_disk(nanoseconds: int, size: int) -> bool:
    """A read from the page cache takes about a nanosecond a byte at worst."""
    return nanoseconds > _COLD_NANOSECONDS + size


@inline
def fetch_ahead(descriptor: int, offset: int, size: int) -> None:
    # A size of 0 would mean the rest of the file.
    if size > 0:
        _fadvise(descriptor, offset, size, _WILLNEED)


@kernel
def read_ranges(descriptor: int, offsets: Rows, sizes: Rows, out: Bytes, advise: bool) -> int:
    """Read the ranges end to end into `out`, merging neighbours. Returns -1, or the first range not read.

    With `advise`, the first slow read has the system fetch all the remaining ranges at once.
    """
    scratch = np.empty(2, np.int64)
    before = now(scratch) if advise else 0
    first = filled = 0
    while first < len(offsets):
        size = sizes[first]
        stop = first + 1
        while stop < len(offsets) and sizes[stop] >= 0 and offsets[stop] == offsets[first] + size:
            size += sizes[stop]
            stop += 1
        if sizes[first] < 0 or size < 0 or size > len(out) - filled:
            return first
        if not read_exactly(descriptor, np.int64(out.ctypes.data) + filled, size, offsets[first]):
            return first
        filled += size
        first = stop
        if advise:
            after = now(scratch)
            if met_the_disk(after - before, size):
                advise = False
                for coming in range(first, len(offsets)):
                    fetch_ahead(descriptor, offsets[coming], sizes[coming])
            before = after
    return -1
