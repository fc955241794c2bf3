"""Reads ranges of many local files, or many whole files, in one GIL-free call."""

from __future__ import annotations

import os

import numpy as np

from batchwell._native.arrays import Bytes, Rows
from batchwell._native.jit import inline, kernel
from batchwell._native.memory_kernels import copy_memory, last_not_above, sorted_order
from batchwell._native.symbols import external

_open = external("open", "int32(intp, int32)")
_close = external("close", "int32(int32)")
_lseek = external("lseek", "int64(int32, int64, int32)")
_pread = external("pread", "intp(int32, intp, intp, int64)")
_statx = external("statx", "int32(int32, intp, int32, uint32, intp)")
_fadvise = external("posix_fadvise", "int32(int32, int64, int64, int32)")
_clock = external("clock_gettime", "int32(int32, intp)")
CAN_READ: bool = all(function.found for function in (_open, _close, _lseek, _pread))
CAN_ADVISE: bool = _fadvise.found and _clock.found
CAN_CHECK: bool = _statx.found

# Without O_NONBLOCK, opening a named pipe would wait for a writer.
_FLAGS = os.O_RDONLY | getattr(os, "O_CLOEXEC", 0) | getattr(os, "O_NONBLOCK", 0)
_SEEK_END = os.SEEK_END
_WILLNEED, _MONOTONIC, _AT_EMPTY_PATH, _STATX_BASIC_STATS = 3, 1, 0x1000, 0x7FF
# These are places in a struct statx, in 64-bit words.
_STATX_INODE, _STATX_SIZE, _STATX_CHANGED, _STATX_MODIFIED, _STATX_WORDS = 4, 5, 12, 14, 32
# These are the columns of a table of files. _PATH is where the file's path starts, which ends with a zero.
_IDENTITY, _PATH, _SIZE, _INODE, _MODIFIED, _CHANGED = range(6)
# A read from the page cache takes this long at worst, and a nanosecond more for each byte.
_WARM_NANOSECONDS = 30_000
_LARGEST_READ = 1 << 30
# A call costs about as much as to copy _NEAR_BYTES, so ranges that lie closer are read together, through a window.
_NEAR_BYTES, _WINDOW_BYTES = 1 << 11, 1 << 16


@inline
def _address(array: Bytes | Rows) -> int:
    return np.int64(array.ctypes.data)  # type: ignore[return-value]


@inline
def _read_exactly(descriptor: int, address: int, size: int, offset: int) -> bool:
    """Fill `size` bytes at `address`. Return False on an error or at the end of the file."""
    while size > 0:
        count = _pread(descriptor, address, min(size, _LARGEST_READ), offset)
        if count <= 0:
            return False
        address += count
        offset += count
        size -= count
    return True


@inline
def _nanoseconds(scratch: Rows) -> int:
    _clock(_MONOTONIC, _address(scratch))
    return int(scratch[0] * 1_000_000_000 + scratch[1])


@inline
def _time_at(status: Rows, place: int) -> int:
    return int(status[place] * 1_000_000_000 + (status[place + 1] & 0xFFFFFFFF))


@inline
def _has_stamp(descriptor: int, file: Rows, scratch: Rows) -> bool:
    scratch[_STATX_WORDS] = 0  # This is the empty path.
    address = _address(scratch)
    return bool(
        _statx(descriptor, address + 8 * _STATX_WORDS, _AT_EMPTY_PATH, _STATX_BASIC_STATS, address) == 0
        and (scratch[_STATX_INODE] == file[_INODE] or _time_at(scratch, _STATX_CHANGED) == file[_CHANGED])
        and scratch[_STATX_SIZE] == file[_SIZE]
        and _time_at(scratch, _STATX_MODIFIED) == file[_MODIFIED]
    )


@inline
def _descriptor(identities: Rows, numbers: Rows, file: Rows, paths: Bytes) -> tuple[int, bool]:
    """Return the file's descriptor, and whether it was opened here and must be closed."""
    place = last_not_above(identities, file[_IDENTITY])
    if place >= 0 and identities[place] == file[_IDENTITY]:
        return numbers[place], False
    descriptor = np.int64(_open(_address(paths) + file[_PATH], _FLAGS))
    return descriptor, descriptor >= 0  # type: ignore[return-value]


@inline
def _fetch_ahead(
    identities: Rows, numbers: Rows, files: Rows, paths: Bytes, owners: Rows, offsets: Rows, sizes: Rows, coming: Rows
) -> None:
    first = 0
    while first < len(coming):
        owner = owners[coming[first]]
        descriptor, opened = _descriptor(identities, numbers, files[owner], paths)
        while first < len(coming) and owners[coming[first]] == owner:
            # A size of 0 would mean the rest of the file.
            if sizes[coming[first]]:
                _fadvise(descriptor, offsets[coming[first]], sizes[coming[first]], _WILLNEED)
            first += 1
        if opened:
            _close(descriptor)


@kernel
def read_ranges(
    identities: Rows,
    numbers: Rows,
    files: Rows,
    paths: Bytes,
    owners: Rows,
    offsets: Rows,
    sizes: Rows,
    out: Bytes,
    advise: bool,
    check: bool,
) -> tuple[bool, bool, bool]:
    """Read the ranges end to end into `out`, file by file, merging those that lie close together.

    `numbers` has the open descriptors of the files with these `identities`; any other file is opened and closed. With
    `advise`, the first slow read has the system fetch all the remaining ranges at once. The result says whether all
    were read, whether each file was then seen to have its stamp, and whether any had to be opened.
    """
    starts, filled = np.empty(len(sizes), np.int64), 0
    for index in range(len(sizes)):
        if not (0 <= sizes[index] <= len(out) - filled and 0 <= owners[index] < len(files)):
            return False, False, False
        starts[index] = filled
        filled += sizes[index]
    order = sorted_order(owners)
    scratch = np.empty(_STATX_WORDS + 1, np.int64)
    at = 0
    done = True
    any_opened = False
    window = np.empty(_WINDOW_BYTES, np.uint8)
    while done and at < len(order):
        owner = owners[order[at]]
        descriptor, opened = _descriptor(identities, numbers, files[owner], paths)
        done = descriptor >= 0
        any_opened = any_opened or opened
        before = _nanoseconds(scratch) if advise else 0
        while done and at < len(order) and owners[order[at]] == owner:
            first = last = order[at]
            size, has_gaps = sizes[first], False
            while last + 1 < len(order) and owners[last + 1] == owner:
                gap = offsets[last + 1] - offsets[first] - size
                if has_gaps or gap:
                    most = min(_NEAR_BYTES * (last + 2 - first), _WINDOW_BYTES)
                    if not 0 <= gap <= most - size - sizes[last + 1]:
                        break
                    has_gaps = True
                last += 1
                size += gap + sizes[last]
            at += last - first + 1
            target = _address(window) if has_gaps else _address(out) + starts[first]
            done = _read_exactly(descriptor, target, size, offsets[first])
            for index in range(first, last + 1 if has_gaps else first):
                copy_memory(_address(out) + starts[index], target + offsets[index] - offsets[first], sizes[index])
            if advise:
                after = _nanoseconds(scratch)
                if after - before > _WARM_NANOSECONDS + size:
                    advise = False
                    _fetch_ahead(identities, numbers, files, paths, owners, offsets, sizes, order[at:])
                before = after
        # Checked after the reads: a change before or during them shows either way.
        check = check and _has_stamp(descriptor, files[owner], scratch)
        if opened:
            _close(descriptor)
    return done, check, any_opened


@kernel
def read_starts(paths: Bytes, most: int, out: Bytes, edges: Rows) -> None:
    """Read up to `most` bytes of file `i` into `out[edges[i]:edges[i + 1]]`. Each of `paths` ends with a zero."""
    at = filled = 0
    for index in range(1, len(edges)):
        descriptor = _open(_address(paths) + at, _FLAGS)
        if descriptor >= 0:
            size = min(most, _lseek(descriptor, 0, _SEEK_END))
            if 0 < size <= len(out) - filled and _read_exactly(descriptor, _address(out) + filled, size, 0):
                filled += size
            _close(descriptor)
        edges[index] = filled
        while paths[at]:
            at += 1
        at += 1
