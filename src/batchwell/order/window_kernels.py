"""Block shuffle's draw. Saved states depend on it, so its output may never change."""

from __future__ import annotations

import numpy as np

from batchwell.storage.jit import kernel
from batchwell.storage.random_kernels import uniform_at
from batchwell.storage.types import Array, Rows


@kernel
def drain(key: int, edges: Rows, capacity: int, turns: Array) -> None:
    """Pass items through a window that gives up a random one each turn, and takes the next load whenever it fits.

    Load `j` is items `edges[j]` to `edges[j + 1]`, and none exceeds `capacity`. Sets each item's turn.
    """
    window = np.empty(capacity, np.int64)
    held = load = 0
    for turn in range(len(turns)):
        while load < len(edges) - 1 and held + edges[load + 1] - edges[load] <= capacity:
            for item in range(edges[load], edges[load + 1]):
                window[held] = item
                held += 1
            load += 1
        slot = np.int64(uniform_at(key, turn) * held)
        turns[window[slot]] = turn
        held -= 1
        window[slot] = window[held]
