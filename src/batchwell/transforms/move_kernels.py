"""Draws crops and flips for a batch. A dozen small NumPy calls would cost as much as moving small images does.

A span has a column for each sample: along its axis, output place `i` of SIZE shows input place `ORIGIN + i * STEP`.
"""

from __future__ import annotations

import numpy as np

from batchwell._native.arrays import Rows
from batchwell._native.jit import brief_kernel
from batchwell._native.random_kernels import bits_at, uniform_at

SIZE, ORIGIN, STEP = range(3)


@brief_kernel
def flip(key: int, positions: Rows, p: float, span: Rows) -> None:
    for index in range(len(positions)):
        if uniform_at(bits_at(key, positions[index]), 0) < p:
            span[ORIGIN, index] += span[STEP, index] * (span[SIZE, index] - 1)
            span[STEP, index] = -span[STEP, index]


@brief_kernel
def crop(key: int, positions: Rows, draw: int, size: int, before: int, after: int, grow: bool, span: Rows) -> int:
    """Crop to `size` within the padding, by each sample's draw number `draw`, or in the centre if `key` is negative.

    Returns -1, or the first sample that is too small, if it may not `grow`.
    """
    for index in range(len(positions)):
        spare = span[SIZE, index] + before + after - size
        if spare < 0 and not grow:
            return index
        if key < 0:
            offset = np.int64(np.rint(spare / 2))
        else:
            # As in torchvision, each side of a small image gains all that is missing.
            offset = np.int64(uniform_at(bits_at(key, positions[index]), draw) * (abs(spare) + 1)) + min(spare, 0)
        span[ORIGIN, index] += span[STEP, index] * (offset - before)
        span[SIZE, index] = size
    return -1
