"""Views the images of an `ImageTable`, turns channels last into planes and back, erases rectangles, and mixes."""

from __future__ import annotations

import math

import numba
import numpy as np
from llvmlite import ir
from numba import types
from numba.core.base import BaseContext
from numba.core.typing import Signature
from numba.extending import intrinsic

from batchwell._native.arrays import Array
from batchwell._native.jit import inline, kernel, subroutine
from batchwell._native.random_kernels import uniform_at
from batchwell._native.vector_kernels import Arguments, Declared, empty, pointer
from batchwell.transforms.kernels import ATTEMPTS, Real

_BLENDED_AT_ONCE = 1 << 14


def _declare_holds_integers(_: object, array: types.Array) -> Declared:
    def generate(context: BaseContext, builder: ir.IRBuilder, signature: Signature, arguments: Arguments) -> ir.Value:
        return context.get_constant(types.boolean, isinstance(array.dtype, types.Integer))

    return types.boolean(array), generate


# holds_integers(array) is a constant, so that the branch not taken leaves the loop.
holds_integers = intrinsic(_declare_holds_integers)


@inline
def address_of(array: Array) -> np.int64:
    return np.int64(array.ctypes.data)


@inline
def flat_view(image: Array) -> Array:
    """Return what `reshape(-1)` does, which takes long to compile."""
    return numba.carray(pointer(address_of(image), image), image.size)  # type: ignore[no-any-return]


@inline
def size_at(table: Array, index: int) -> tuple[int, int]:
    """Return the height and width of an image."""
    row = index if len(table) > 1 else 0
    return table[row, 2], table[row, 3]


@inline
def image_at(table: Array, like: Array, index: int) -> tuple[Array, int, int]:
    """Return an image's memory, shaped (channels, pixels) whatever its layout, with its height and width."""
    row = index if len(table) > 1 else 0
    channels, height, width = table[row, 1], table[row, 2], table[row, 3]
    address = table[row, 0] + (index - row) * channels * height * width * like.itemsize
    return numba.carray(pointer(address, like), (channels, height * width)), height, width


@subroutine
def split_planes(image: Array) -> Array:
    """Return a copy in planes of an image whose memory has its channels last."""
    planes: Array = empty(image.shape, image.dtype)
    channels, pixels = image.shape
    flat = flat_view(image)
    if channels == 3:  # A constant stride vectorises.
        for pixel in range(pixels):
            start = np.uint64(3 * pixel)
            planes[0, pixel] = flat[start]
            planes[1, pixel] = flat[start + np.uint64(1)]
            planes[2, pixel] = flat[start + np.uint64(2)]
    else:
        for channel in range(channels):
            for pixel in range(pixels):
                planes[channel, pixel] = flat[np.uint64(pixel * channels + channel)]
    return planes


@subroutine
def merge_planes(planes: Array, image: Array) -> None:
    """Copy planes back into an image whose memory has its channels last."""
    channels, pixels = image.shape
    flat = flat_view(image)
    if channels == 3:
        for pixel in range(pixels):
            start = np.uint64(3 * pixel)
            flat[start] = planes[0, pixel]
            flat[start + np.uint64(1)] = planes[1, pixel]
            flat[start + np.uint64(2)] = planes[2, pixel]
    else:
        for channel in range(channels):
            for pixel in range(pixels):
                flat[np.uint64(pixel * channels + channel)] = planes[channel, pixel]


@kernel
def blend_with_previous(samples: Array, weight: Real, previous_weight: Real) -> None:
    """Set each row to the weighted sum of itself and the row before it. The last row comes before the first."""
    previous = empty(_BLENDED_AT_ONCE, samples.dtype)
    # A strip of all the rows at a time reads and writes each value once.
    for start in range(0, samples.shape[1], _BLENDED_AT_ONCE):
        count = np.uint64(min(_BLENDED_AT_ONCE, samples.shape[1] - start))
        last = samples[len(samples) - 1, start:]
        for place in range(count):
            previous[place] = last[place]
        for index in range(len(samples)):
            row = samples[index, start:]
            for place in range(count):
                row[place], previous[place] = row[place] * weight + previous[place] * previous_weight, row[place]


@inline
def _rectangle(draws: Array, ranges: Array, height: int, width: int) -> tuple[int, int]:
    """Return the height and width of the first attempt that fits, or zeros."""
    for attempt in range(ATTEMPTS):
        area = height * width * (ranges[0, 0] + draws[2 * attempt] * (ranges[0, 1] - ranges[0, 0]))
        ratio = math.exp(ranges[1, 0] + draws[2 * attempt + 1] * (ranges[1, 1] - ranges[1, 0]))
        rows = np.rint(math.sqrt(area * ratio))
        columns = np.rint(math.sqrt(area / ratio))
        if rows < height and columns < width:
            return int(rows), int(columns)
    return 0, 0


@inline
def _normal_pair(key: int, counter: int) -> tuple[float, float]:
    """Return two standard normal numbers, by Box and Muller's method."""
    radius = math.sqrt(-2 * math.log(1 - uniform_at(key, counter)))
    angle = np.float32(2 * math.pi * uniform_at(key, counter + 1))
    return radius * math.cos(angle), radius * math.sin(angle)


@kernel
def erase(
    table: Array, like: Array, channels_last: bool, draws: Array, p: float, ranges: Array, fill: Array, by_pixel: bool
) -> None:
    """Overwrite a rectangle of each image with `fill`, or if that is empty with noise, by pixel or by channel.

    `ranges` bounds the share of the area and the logarithm of the ratio. A sample's draws decide whether to erase, the
    top, the left and the noise's key, and then there are two for each attempt.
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
                if not by_pixel:
                    spare = _normal_pair(key, 2 * channel)[0]
                for column in range(columns):
                    noise = spare
                    if by_pixel and column % 2 == 0:
                        noise, spare = _normal_pair(key, (channel * rows + row) * (columns + 1) + column)
                    if holds_integers(flat):
                        flat[start + column * pixel_stride] = int(noise)
                    else:
                        flat[start + column * pixel_stride] = noise
