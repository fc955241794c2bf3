"""How kernels reach the images of an `ImageTable`, and turn channels last into planes and back."""

from __future__ import annotations

from typing import Any

import numba
import numpy as np
from numba import types
from numba.extending import intrinsic

from batchwell._native.arrays import Array
from batchwell._native.jit import inline, kernel


def _declare_pointer(_: Any, address: Any, like: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.inttoptr(arguments[0], context.get_value_type(signature.return_type))

    return types.CPointer(like.dtype)(types.int64, like), generate


def _declare_holds_integers(_: Any, array: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return context.get_constant(types.boolean, isinstance(array.dtype, types.Integer))

    return types.boolean(array), generate


_pointer: Any = intrinsic(_declare_pointer)
# holds_integers(array) is a constant, so that the branch not taken leaves the loop.
holds_integers: Any = intrinsic(_declare_holds_integers)


@inline
def address_of(array: Array) -> Any:
    return np.int64(array.ctypes.data)


@inline
def flat_view(image: Array) -> Any:
    """As `reshape(-1)`, which takes long to compile."""
    return numba.carray(_pointer(address_of(image), image), image.size)


@inline
def size_at(table: Array, index: int) -> tuple[int, int]:
    """The height and width of an image."""
    row = index if len(table) > 1 else 0
    return table[row, 2], table[row, 3]


@inline
def image_at(table: Array, like: Array, index: int) -> tuple[Array, int, int]:
    """An image's memory, shaped (channels, pixels) whatever its layout, with its height and width."""
    row = index if len(table) > 1 else 0
    channels, height, width = table[row, 1], table[row, 2], table[row, 3]
    address = table[row, 0] + (index - row) * channels * height * width * like.itemsize
    return numba.carray(_pointer(address, like), (channels, height * width)), height, width


@kernel
def split_planes(image: Array) -> Array:
    """A copy in planes of an image whose memory has its channels last."""
    planes = np.empty(image.shape, image.dtype)
    channels, pixels = image.shape
    flat = flat_view(image)
    if channels == 3:  # A constant stride vectorises.
        for pixel in range(pixels):
            at = np.uint64(3 * pixel)
            planes[0, pixel] = flat[at]
            planes[1, pixel] = flat[at + np.uint64(1)]
            planes[2, pixel] = flat[at + np.uint64(2)]
    else:
        for channel in range(channels):
            for pixel in range(pixels):
                planes[channel, pixel] = flat[np.uint64(pixel * channels + channel)]
    return planes


@kernel
def merge_planes(planes: Array, image: Array) -> None:
    """The reverse of `split_planes`."""
    channels, pixels = image.shape
    flat = flat_view(image)
    if channels == 3:
        for pixel in range(pixels):
            at = np.uint64(3 * pixel)
            flat[at] = planes[0, pixel]
            flat[at + np.uint64(1)] = planes[1, pixel]
            flat[at + np.uint64(2)] = planes[2, pixel]
    else:
        for channel in range(channels):
            for pixel in range(pixels):
                flat[np.uint64(pixel * channels + channel)] = planes[channel, pixel]
