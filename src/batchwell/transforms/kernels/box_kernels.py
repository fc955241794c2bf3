"""Draws crops by the boxes that they would show."""

from __future__ import annotations

import numpy as np

from batchwell._native.arrays import Array, Rows
from batchwell._native.jit import inline, kernel
from batchwell._native.random_kernels import bits_at, uniform_at


@inline
def _best_overlap(boxes: Array, top: int, left: int, height: int, width: int, is_kept: Array) -> float:
    """Mark the boxes whose centres lie in a window. Return their largest IoU with it, or -inf if there are none."""
    best, right, bottom = -np.inf, left + width, top + height
    for index in range(len(boxes)):
        x0, y0, x1, y1 = boxes[index, 0], boxes[index, 1], boxes[index, 2], boxes[index, 3]
        is_kept[index] = left < (x0 + x1) / 2 < right and top < (y0 + y1) / 2 < bottom
        if is_kept[index]:
            shared = (min(x1, right) - max(x0, left)) * (min(y1, bottom) - max(y0, top))
            best = max(best, shared / ((x1 - x0) * (y1 - y0) + height * width - shared))
    return best


@kernel
def draw_iou_windows(
    key: int,
    positions: Rows,
    boxes: Array,
    edges: Rows,
    scale: tuple[float, float],
    ratio: tuple[float, float],
    overlaps: Array,
    rounds: int,
    trials: int,
    windows: Rows,
    is_kept: Array,
) -> int:
    """Narrow each of `windows`, which is a top, left, height and width, from the whole image to SSD's random crop.

    Sample `i` has `boxes[edges[i] : edges[i + 1]]`. Each round draws one of the least `overlaps`, and tries `trials`
    windows. Return the first sample for which all `rounds` fail, or -1 if there is none.
    """
    for index in range(len(positions)):
        sample_key, window = bits_at(key, positions[index]), windows[index]
        first, stop = edges[index], edges[index + 1]
        for trial in range(rounds * trials):
            least_overlap = overlaps[int(uniform_at(sample_key, 5 * (trial - trial % trials)) * len(overlaps))]
            if least_overlap >= 1:
                for box in range(first, stop):
                    is_kept[box] = True
                break
            height = int(window[2] * (scale[0] + (scale[1] - scale[0]) * uniform_at(sample_key, 5 * trial + 1)))
            width = int(window[3] * (scale[0] + (scale[1] - scale[0]) * uniform_at(sample_key, 5 * trial + 2)))
            if height == 0 or not ratio[0] <= width / height <= ratio[1]:
                continue
            top = int((window[2] - height) * uniform_at(sample_key, 5 * trial + 3))
            left = int((window[3] - width) * uniform_at(sample_key, 5 * trial + 4))
            if _best_overlap(boxes[first:stop], top, left, height, width, is_kept[first:stop]) >= least_overlap:
                window[0], window[1], window[2], window[3] = top, left, height, width
                break
        else:
            return index
    return -1
