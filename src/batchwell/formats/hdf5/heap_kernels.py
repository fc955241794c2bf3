"""Finds a batch of items in the global heap, by walking windows of its collections that the caller fetches.

The caller repeats `next_windows` and `walk_windows` until no walk is left, and then fetches `remaining_ranges`. Ranges
come as three rows: owners, offsets and sizes. A table of heaps has each one's base, width of sizes and file size.
"""

from __future__ import annotations

import numpy as np

from batchwell._native.arrays import Bytes, Rows
from batchwell._native.jit import brief_kernel, inline, kernel
from batchwell._native.memory_kernels import copy_memory, last_not_above, little_endian, sorted_order

_SIGNATURE = int.from_bytes(b"GCOL\x01", "little")
_HEADER_BYTES = 16
_INDICES = 1 << 16
# HDF5 fills no collection beyond the largest window, except with a single object.
_SMALLEST_WINDOW, _LARGEST_WINDOW = 256, 1 << 16
# Objects of this size are stepped over, and not fetched, for the first few windows of a walk.
_LARGE_BYTES, _SPARING_WINDOWS = 1 << 13, 4
_BYTES_PER_CALL = 1 << 21

_BASE, _WIDTH, _FILE_SIZE = range(3)
# A walk goes through the collection from _START to _END, of which it wants the window of _REACH bytes at _AT next. It
# has passed _PASSED objects in _WINDOWS windows, and has yet to find _LEFT of the items from _FIRST to _STOP.
_OWNER, _START, _END, _AT, _REACH, _PASSED, _WINDOWS, _LEFT, _FIRST, _STOP = range(10)
# The rows of a table of items. _OFFSET is 0 until the item is found, and _COPIED once it is in the output.
_PLACE, _INDEX, _SIZE, _OFFSET = range(4)
_COPIED = -1


@brief_kernel
def measure(heaps: Rows, owners: Rows, lengths: Rows, itemsize: int, limit: int) -> tuple[Rows, int, int, bool]:
    """Return the items' sizes, their sum, the first that is too large or -1, and whether some outweigh their file."""
    sizes = np.empty(len(lengths), np.int64)
    claimed = np.zeros(len(heaps), np.int64)
    total, crowded = 0, False
    for place in range(len(lengths)):
        file_size = heaps[owners[place], _FILE_SIZE]
        if lengths[place] > min(limit, file_size) // itemsize:
            return sizes, total, place, crowded
        sizes[place] = lengths[place] * itemsize
        total += sizes[place]
        claimed[owners[place]] += sizes[place]
        crowded = crowded or claimed[owners[place]] > file_size
    return sizes, total, -1, crowded


@inline
def _aim(walk: Rows, last_index: int, object_bytes: int) -> None:
    """Size the next window to reach the last wanted object. HDF5 usually numbers objects in order, from 1."""
    reach = _SMALLEST_WINDOW
    if walk[_WINDOWS] >= _SPARING_WINDOWS:
        reach = _LARGEST_WINDOW
    elif object_bytes < _LARGE_BYTES:
        reach += max(1, last_index - walk[_PASSED]) * object_bytes * 9 // 8
    walk[_REACH] = min(reach, _LARGEST_WINDOW, walk[_END] - walk[_AT])


@brief_kernel
def plan_walks(
    heaps: Rows, owners: Rows, collections: Rows, indices: Rows, sizes: Rows, total: int
) -> tuple[Rows, Rows, int]:
    """Return a walk for each distinct collection, the items by walk and index, and a damaged item's place or -1."""
    count = len(sizes)
    walks, items = np.zeros((count, _STOP + 1), np.int64), np.zeros((_OFFSET + 1, count), np.int64)
    # With the files laid end to end, one number names a collection.
    shifts = np.zeros(len(heaps), np.int64)
    addresses = np.zeros(count, np.int64)
    for owner in range(1, len(heaps)):
        shifts[owner] = shifts[owner - 1] + heaps[owner - 1, _FILE_SIZE]
    by_index = sorted_order(indices)
    for rank, place in enumerate(by_index):
        if sizes[place]:
            last = heaps[owners[place], _FILE_SIZE] - heaps[owners[place], _BASE] - _HEADER_BYTES
            if not (0 < indices[place] < _INDICES and 0 < collections[place] <= last):
                return walks, items, place
            addresses[rank] = shifts[owners[place]] + collections[place]
    used = address = 0
    for item, rank in enumerate(sorted_order(addresses)):
        place = by_index[rank]
        items[_PLACE, item], items[_INDEX, item], items[_SIZE, item] = place, indices[place], sizes[place]
        if addresses[rank] != address:
            address, walk, heap = addresses[rank], walks[used], heaps[owners[place]]
            walk[_OWNER], walk[_END], walk[_FIRST] = owners[place], heap[_FILE_SIZE], item
            walk[_START] = walk[_AT] = heap[_BASE] + collections[place]
            used += 1
        if address:
            walk = walks[used - 1]
            walk[_STOP], walk[_LEFT] = item + 1, walk[_LEFT] + 1
            _aim(walk, indices[place], total // count + _HEADER_BYTES + 4)
    return walks[:used], items, -1


@brief_kernel
def next_windows(walks: Rows) -> tuple[Rows, Rows, int]:
    """Return some unfinished walks, the range that each needs next, and the total of those."""
    chosen = np.empty(len(walks), np.int64)
    count = total = 0
    for number in range(len(walks)):
        if walks[number, _LEFT] and total < _BYTES_PER_CALL:
            chosen[count] = number
            count += 1
            total += walks[number, _REACH]
    ranges = np.empty((3, count), np.int64)
    for slot in range(count):
        walk = walks[chosen[slot]]
        ranges[0, slot], ranges[1, slot], ranges[2, slot] = walk[_OWNER], walk[_AT], walk[_REACH]
    return chosen[:count], ranges, total


@kernel
def walk_windows(
    heaps: Rows, walks: Rows, chosen: Rows, items: Rows, windows: Bytes, out: Bytes, free: int, starts: Rows
) -> tuple[int, int]:
    """Advance the chosen walks, and copy each item that lies within a window to the end of `out[:free]`, if it fits.

    Return how much of `out` is still free, and a damaged item's place or -1.
    """
    source = np.int64(windows.ctypes.data)
    target = np.int64(out.ctypes.data)
    used = 0
    for number in chosen:
        walk = walks[number]
        position, end, first = walk[_AT], walk[_END], walk[_FIRST]
        width = heaps[walk[_OWNER], _WIDTH]
        # The byte at `position` of the file is at `position + shift` of the windows.
        shift, window_end, wanted = used - position, position + walk[_REACH], items[_INDEX, first : walk[_STOP]]
        used += walk[_REACH]
        if not walk[_WINDOWS]:
            size = little_endian(windows, position + shift + 8, width)
            if little_endian(windows, position + shift, 5) != _SIGNATURE or not 0 <= size <= end - position:
                return free, items[_PLACE, first]
            position, end = position + _HEADER_BYTES, position + size
        left, passed, is_intact = walk[_LEFT], walk[_PASSED], True
        while left and position + _HEADER_BYTES <= min(end, window_end):
            index = little_endian(windows, position + shift, 2)
            size = little_endian(windows, position + shift + 8, width)
            position, passed = position + _HEADER_BYTES, passed + 1
            if index == 0 or not 0 <= size <= end - position or passed >= _INDICES:
                is_intact = False
                break
            item = first + last_not_above(wanted, index) if index >= wanted[0] else -1
            while item >= first and items[_INDEX, item] == index:
                if items[_SIZE, item] != size or items[_OFFSET, item]:
                    return free, items[_PLACE, item]
                items[_OFFSET, item] = position
                if position + size <= window_end and size <= free:
                    free -= size
                    copy_memory(target + free, source + position + shift, size)
                    starts[items[_PLACE, item]], items[_OFFSET, item] = free, _COPIED
                item, left = item - 1, left - 1
            position += (size + 7) // 8 * 8
        if left and not (is_intact and position + _HEADER_BYTES <= end):
            while items[_OFFSET, first]:
                first += 1
            return free, items[_PLACE, first]
        walk[_AT], walk[_END], walk[_LEFT], walk[_PASSED] = position, end, left, passed
        walk[_WINDOWS] += 1
        _aim(walk, wanted[-1], (position - walk[_START]) // max(1, passed))
    return free, -1


@brief_kernel
def remaining_ranges(items: Rows, owners: Rows, starts: Rows) -> Rows:
    """Return the ranges of the items that no window held, and give them the start of the output, end to end."""
    count = filled = 0
    for offset in items[_OFFSET]:
        count += offset > 0
    ranges, slot = np.empty((3, count), np.int64), 0
    for item in range(items.shape[1]):
        place, offset, size = items[_PLACE, item], items[_OFFSET, item], items[_SIZE, item]
        if offset > 0:
            ranges[0, slot], ranges[1, slot], ranges[2, slot], starts[place] = owners[place], offset, size, filled
            slot, filled = slot + 1, filled + size
    return ranges
