"""Draws by SplitMix64, from a key and a counter. Saved states depend on these, so their output may never change."""

from __future__ import annotations

from typing import Any

import numpy as np

from batchwell._native.arrays import Array, Rows
from batchwell._native.jit import brief_kernel, inline, kernel
from batchwell._native.memory_kernels import prefetch

# Pairs of rounds in the Feistel network of `shuffled_at`.
_FEISTEL_PAIRS = 4
# How far ahead `drain` prefetches.
_TURNS_AHEAD = 16


@inline
def bits_at(key: Any, counter: Any) -> Any:
    """Return output number `counter` of the generator that is seeded with `key`, as a uint64."""
    value = np.uint64(key) + (np.uint64(counter) + np.uint64(1)) * np.uint64(0x9E3779B97F4A7C15)
    value = (value ^ (value >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    value = (value ^ (value >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return value ^ (value >> np.uint64(31))


@inline
def uniform_at(key: Any, counter: Any) -> Any:
    """Return a float64 in [0, 1)."""
    return np.float64(np.int64(bits_at(key, counter) >> np.uint64(11))) * 2.0**-53


@brief_kernel
def fill_uniform(key: int, positions: Rows, out: Array) -> None:
    """Set `out[i, j]` to draw `j` of the sample at `positions[i]`."""
    for index in range(len(positions)):
        sample_key = bits_at(key, positions[index])
        for draw in range(out.shape[1]):
            out[index, draw] = uniform_at(sample_key, draw)


@kernel
def shuffle(key: int, items: Rows) -> None:
    """Shuffle in place, as Fisher and Yates do."""
    for last in range(len(items) - 1, 0, -1):
        other = np.int64(uniform_at(key, last) * (last + 1))
        items[last], items[other] = items[other], items[last]


@kernel
def drain(key: int, edges: Rows, capacity: int, items: Array) -> None:
    """Shuffle in place, through a buffer that gives up a random item each turn and takes the next load when it fits.

    Load `j` is `items[edges[j]:edges[j + 1]]`, and none exceeds `capacity`.
    """
    buffer = np.empty(capacity, items.dtype)
    held = load = 0
    for turn in range(len(items)):
        while load < len(edges) - 1 and held + edges[load + 1] - edges[load] <= capacity:
            for place in range(edges[load], edges[load + 1]):
                buffer[held] = items[place]
                held += 1
            load += 1
        # Unless a load comes in between, this is the slot of a later turn.
        coming = np.int64(uniform_at(key, turn + _TURNS_AHEAD) * (held - _TURNS_AHEAD))
        prefetch(np.int64(buffer.ctypes.data) + coming * buffer.itemsize)
        slot = np.int64(uniform_at(key, turn) * held)
        items[turn] = buffer[slot]
        held -= 1
        buffer[slot] = buffer[held]


@brief_kernel
def shuffled_at(key: int, length: int, positions: Rows, out: Rows) -> None:
    """Set `out` to the items at `positions` of a shuffle of `range(length)`, without making the rest of it.

    A Feistel network shuffles the numbers of as many bits, and is applied again to any that it puts past the end.
    """
    bits = 2
    while (length - 1) >> bits:
        bits += 1
    low_bits = bits // 2
    low_mask, high_mask = (1 << low_bits) - 1, (1 << (bits - low_bits)) - 1
    keys = np.empty((_FEISTEL_PAIRS, 2), np.uint64)
    for pair in range(_FEISTEL_PAIRS):
        keys[pair, 0], keys[pair, 1] = bits_at(key, 2 * pair), bits_at(key, 2 * pair + 1)
    for index in range(len(positions)):
        item = positions[index]
        while True:
            high, low = item >> low_bits, item & low_mask
            for pair in range(_FEISTEL_PAIRS):
                high ^= np.int64(bits_at(keys[pair, 0], low) >> np.uint64(1)) & high_mask
                low ^= np.int64(bits_at(keys[pair, 1], high) >> np.uint64(1)) & low_mask
            item = high << low_bits | low
            if item < length:
                break
        out[index] = item
