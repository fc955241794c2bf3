"""Converts 8-bit 4:2:0 YUV to RGB."""

from __future__ import annotations

import numpy as np

from batchwell._native.arrays import Bytes
from batchwell._native.jit import inline, kernel
from batchwell._native.vector_kernels import empty

# Factors have this many bits after the point, and sums this many. Both then fit in 16 bits, which doubles the lanes.
FACTOR_BITS, _SUM_BITS = 13, 5


@inline
def _scaled(value: np.int16, factor: int) -> np.int16:
    """Multiply a signed byte by a factor. Processors have one instruction for the high half of such a product."""
    return np.int16(np.int32(np.int32(np.int16(value << 8)) * np.int32(np.int16(factor))) >> 16)


@inline
def _byte(total: np.int16) -> np.uint8:
    return np.uint8(min(max(np.int16(np.int16(total) >> _SUM_BITS), np.int16(0)), np.int16(255)))


@kernel
def yuv_to_rgb(
    luma: Bytes, blue: Bytes, red: Bytes, factors: tuple[int, ...], box: tuple[int, int, int, int], out: Bytes
) -> None:
    """Convert the `box` (top, left, bottom, right) of three planes into the same box of `out`, (height, 3 * width).

    `factors` has that of luma, of red chroma in red and green, and of blue chroma in green and blue; and then the level
    to which luma 128 goes. Each pixel takes its nearest chroma.
    """
    top, left, bottom, right = box
    left -= left % 2
    width, pairs = right - left, (right - left + 1) // 2
    # What chroma adds to each channel of each pixel. Two rows share it.
    added = empty((3, 2 * pairs), np.int16)
    to_red, to_green, to_blue = added[0], added[1], added[2]
    # Each product is rounded down, and so is their sum.
    middle = (factors[5] >> FACTOR_BITS - _SUM_BITS) + (1 << _SUM_BITS - 1) + 1
    for row in range(top, bottom):
        if row == top or row % 2 == 0:
            blue_row, red_row = blue[row // 2, left // 2 :], red[row // 2, left // 2 :]
            for pair in range(pairs):
                u, v = np.int16(blue_row[pair]) - 128, np.int16(red_row[pair]) - 128
                to_red[2 * pair] = to_red[2 * pair + 1] = middle + _scaled(v, factors[1])
                to_green[2 * pair] = to_green[2 * pair + 1] = middle + _scaled(v, factors[2]) + _scaled(u, factors[3])
                to_blue[2 * pair] = to_blue[2 * pair + 1] = middle + _scaled(u, factors[4])
        luma_row, out_row = luma[row, left:], out[row, 3 * left :]
        for place in range(width):
            y = _scaled(np.int16(luma_row[place]) - 128, factors[0])
            out_row[3 * place] = _byte(y + to_red[place])
            out_row[3 * place + 1] = _byte(y + to_green[place])
            out_row[3 * place + 2] = _byte(y + to_blue[place])
