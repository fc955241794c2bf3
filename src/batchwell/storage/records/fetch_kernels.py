"""Reads the pieces of a batch from any number of files, in one GIL-free call."""

from __future__ import annotations

import os
from typing import Any

import numpy as np

from batchwell.storage import read_kernels
from batchwell.storage.jit import inline, kernel
from batchwell.storage.native import external
from batchwell.storage.read_kernels import fetch_ahead, met_the_disk, now, read_exactly
from batchwell.storage.records.pieces import OFFSET, POSITION, SHARD, SIZE
from batchwell.storage.stamps import AT_EMPTY_PATH, STATX_BASIC_STATS
from batchwell.storage.types import Bytes, Rows

_open = external("open", "int32(intp, int32)")
_close = external("close", "int32(int32)")
_statx = external("statx", "int32(int32, intp, int32, uint32, intp)")

CAN_OPEN: bool = read_kernels.CAN_READ and _open.found and _close.found and _statx.found

# Not blocking, in case a pipe has taken the file's place.
_FLAGS = os.O_RDONLY | getattr(os, "O_CLOEXEC", 0) | getattr(os, "O_NONBLOCK", 0)
# Places in a struct statx, in 64-bit words.
_INODE, _SIZE, _SECONDS, _NANOSECONDS, _STATX_WORDS = 4, 5, 14, 15, 32


@inline
def _unchanged(descriptor: int, stamps: Rows, shard: int, scratch: Rows) -> Any:
    scratch[_STATX_WORDS] = 0  # the empty path
    address = np.int64(scratch.ctypes.data)
    return (
        _statx(descriptor, address + 8 * _STATX_WORDS, AT_EMPTY_PATH, STATX_BASIC_STATS, address) == 0
        and scratch[_INODE] == stamps[shard, 0]
        and scratch[_SIZE] == stamps[shard, 1]
        and scratch[_SECONDS] * 1_000_000_000 + (scratch[_NANOSECONDS] & 0xFFFFFFFF) == stamps[shard, 2]
    )


@inline
def _take(shard: int, lent: Rows, paths: Bytes, path_starts: Rows) -> Any:
    return lent[shard] if len(lent) else _open(np.int64(paths.ctypes.data) + path_starts[shard], _FLAGS)


@inline
def _end_of_shard(pieces: Rows, first: int) -> int:
    stop = first + 1
    while stop < len(pieces) and pieces[stop, SHARD] == pieces[first, SHARD]:
        stop += 1
    return stop


@inline
def _advise(pieces: Rows, first: int, lent: Rows, paths: Bytes, path_starts: Rows) -> None:
    while first < len(pieces):
        stop = _end_of_shard(pieces, first)
        descriptor = _take(pieces[first, SHARD], lent, paths, path_starts)
        for piece in range(first, stop):
            fetch_ahead(descriptor, pieces[piece, OFFSET], pieces[piece, SIZE])
        if descriptor >= 0 and not len(lent):
            _close(descriptor)
        first = stop


@kernel
def fetch_pieces(
    pieces: Rows, lent: Rows, paths: Bytes, path_starts: Rows, stamps: Rows, out: Bytes, advise: bool
) -> int:
    """Read the pieces end to end into `out`, merging neighbours. Returns how many were read.

    `lent` has a descriptor for each shard. If it is empty, each file is opened, compared with its stamp and closed.
    With `advise`, the first slow read has the system fetch all the remaining pieces at once.
    """
    scratch = np.empty(_STATX_WORDS + 1, np.int64)
    origin = np.int64(out.ctypes.data) - pieces[0, POSITION]
    first = 0
    while first < len(pieces):
        shard, stop = pieces[first, SHARD], _end_of_shard(pieces, first)
        descriptor = _take(shard, lent, paths, path_starts)
        if descriptor < 0:
            break
        piece, sound = first, True
        before = now(scratch) if advise else 0
        while sound and piece < stop:
            address, offset, size = origin + pieces[piece, POSITION], pieces[piece, OFFSET], 0
            while piece < stop and pieces[piece, OFFSET] == offset + size:
                size += pieces[piece, SIZE]
                piece += 1
            sound = read_exactly(descriptor, address, size, offset)
            if advise:
                after = now(scratch)
                if met_the_disk(after - before, size):
                    advise = False
                    _advise(pieces, piece, lent, paths, path_starts)
                before = after
        if not len(lent):
            # Checked after the reads: a change before or during them shows either way.
            sound = sound and _unchanged(descriptor, stamps, shard, scratch)
            _close(descriptor)
        if not sound:
            break
        first = stop
    return first
