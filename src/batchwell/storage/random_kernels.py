"""SplitMix64 as a function of a key and a counter. Saved states depend on it, so its output may never change."""

from __future__ import annotations

from typing import Any

import numpy as np

from batchwell.storage.jit import brief_kernel, inline, kernel
from batchwell.storage.types import Array, Rows


@inline
def bits_at(key: Any, counter: Any) -> Any:
    value = np.uint64(key) + (np.uint64(counter) + np.uint64(1)) * np.uint64(0x9E3779B97F4A7C15)
    value = (value ^ (value >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    value = (value ^ (value >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return value ^ (value >> np.uint64(31))


@inline
def uniform_at(key: Any, counter: Any) -> Any:
    """A float64 in [0, 1)."""
    return np.float64(np.int64(bits_at(key, counter) >> np.uint64(11))) * 2.0**-53


@brief_kernel
def fill_uniform(key: int, positions: Rows, out: Array) -> None:
    """`out[i, j]` is draw `j` of the sample at `positions[i]`."""
    for index in range(len(positions)):
        sample_key = bits_at(key, positions[index])
        for draw in range(out.shape[1]):
            out[index, draw] = uniform_at(sample_key, draw)


@kernel
def shuffle(key: int, items: Rows) -> None:
    """Fisher and Yates's shuffle, in place."""
    for last in range(len(items) - 1, 0, -1):
        other = np.int64(uniform_at(key, last) * (last + 1))
        items[last], items[other] = items[other], items[last]
