"""Chooses a rectangle in each image, and overwrites it."""

from __future__ import annotations

import math

import numpy as np

from batchwell._native.arrays import Array
from batchwell._native.jit import inline, kernel
from batchwell._native.random_kernels import uniform_at
from batchwell.transforms.erasing import ATTEMPTS
from batchwell.transforms.image_table_kernels import flat_view, holds_integers, image_at


@inline
def _rectangle(draws: Array, ranges: Array, height: int, width: int) -> tuple[int, int]:
    """The height and width of the first attempt that fits, or zeros."""
    for attempt in range(ATTEMPTS):
        area = height * width * (ranges[0, 0] + draws[2 * attempt] * (ranges[0, 1] - ranges[0, 0]))
        ratio = math.exp(ranges[1, 0] + draws[2 * attempt + 1] * (ranges[1, 1] - ranges[1, 0]))
        rows, columns = np.rint(math.sqrt(area * ratio)), np.rint(math.sqrt(area / ratio))
        if rows < height and columns < width:
            return int(rows), int(columns)
    return 0, 0


@inline
def _normal_pair(key: int, counter: int) -> tuple[float, float]:
    """Two standard normal numbers, by Box and Muller's method."""
    radius = math.sqrt(-2 * math.log(1 - uniform_at(key, counter)))
    angle = np.float32(2 * math.pi * uniform_at(key, counter + 1))
    return radius * math.cos(angle), radius * math.sin(angle)


@kernel
def erase(table: Array, like: Array, channels_last: bool, draws: Array, p: float, ranges: Array, fill: Array) -> None:
    """`ranges` bounds the share of the area and the logarithm of the ratio. An empty `fill` stands for noise.

    The draws are: whether to, top, left, the noise's key, and then two for each attempt.
    """
    for index in range(len(draws)):
        if draws[index, 0] >= p:
            continue
        image, height, width = image_at(table, like, index)
        rows, columns = _rectangle(draws[index, 4:], ranges, height, width)
        top, left = int(draws[index, 1] * (height - rows + 1)), int(draws[index, 2] * (width - columns + 1))
        key = int(draws[index, 3] * 2.0**53)
        flat = flat_view(image)
        pixel_stride, channel_stride = (len(image), 1) if channels_last else (1, height * width)
        spare = 0.0
        for row in range(rows):
            for channel in range(len(image)):
                start = ((top + row) * width + left) * pixel_stride + channel * channel_stride
                if len(fill):
                    value = fill[channel % len(fill)]
                    for column in range(columns):
                        flat[np.uint64(start + column * pixel_stride)] = value
                    continue
                for column in range(columns):
                    noise = spare
                    if column % 2 == 0:
                        noise, spare = _normal_pair(key, (channel * rows + row) * (columns + 1) + column)
                    if holds_integers(flat):
                        flat[start + column * pixel_stride] = int(noise)
                    else:
                        flat[start + column * pixel_stride] = noise
