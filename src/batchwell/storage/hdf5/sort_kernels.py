"""A sort for kernels. NumPy's gives up the GIL, and Numba's takes seconds to compile."""

from __future__ import annotations

import numpy as np

from batchwell.storage.jit import inline
from batchwell.storage.types import Rows


@inline
def sorted_order(keys: Rows) -> Rows:
    """`np.argsort(keys, kind="stable")`."""
    count = len(keys)
    order, spare = np.empty(count, np.int64), np.empty(count, np.int64)
    width = count
    for index in range(count):
        order[index] = index
        if index and keys[index] < keys[index - 1]:
            width = 1
    while width < count:
        for start in range(0, count, 2 * width):
            middle, stop = min(start + width, count), min(start + 2 * width, count)
            left, right = start, middle
            for index in range(start, stop):
                if right == stop or (left < middle and keys[order[left]] <= keys[order[right]]):
                    spare[index] = order[left]
                    left += 1
                else:
                    spare[index] = order[right]
                    right += 1
        order, spare = spare, order
        width *= 2
    return order
