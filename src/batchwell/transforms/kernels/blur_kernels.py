"""Blurs images in place, one row at a time: first down, into a line that stays in the cache, and then across."""

from __future__ import annotations

import math

import numpy as np

from batchwell._native.arrays import Array
from batchwell._native.jit import inline, kernel, subroutine
from batchwell._native.memory_kernels import copy_memory
from batchwell._native.vector_kernels import empty
from batchwell.transforms.kernels import Real
from batchwell.transforms.kernels.image_kernels import address_of, flat_view, holds_integers, image_at
from batchwell.transforms.kernels.pixel_kernels import REFLECT, fold


@subroutine
def _weigh(sigma: float, least: float, weights: Array) -> int:
    """Set the weights from the middle outwards. Return how many beyond the middle are at least `least`."""
    total = -1.0
    for tap in range(len(weights)):
        weights[tap] = math.exp(-0.5 * (tap / sigma) ** 2)
        total += 2 * weights[tap]
    reach = 0
    for tap in range(len(weights)):
        weights[tap] /= total
        reach = tap if weights[tap] >= least else reach
    return reach


@inline
def _start(out: Array, source: Array, weight: Real, count: int) -> None:
    for place in range(np.uint64(count)):
        out[place] = type(weight)(source[place]) * weight


@inline
def _add_pair(out: Array, first: Array, second: Array, weight: Real, count: int) -> None:
    real = type(weight)
    for place in range(np.uint64(count)):
        out[place] += (real(first[place]) + real(second[place])) * weight


@kernel
def blur(
    table: Array, like: Array, channels_last: bool, sigmas: Array, reaches: tuple[int, int], least: float, unit: Real
) -> None:
    """Blur each image by its sigma, over `reaches` pixels across and down to either side, with the edges reflected.

    Weights below `least` are left out.
    """
    across, down = empty(reaches[0] + 1, type(unit)), empty(reaches[1] + 1, type(unit))
    for index in range(len(sigmas)):
        image, height, width = image_at(table, like, index)
        step = len(image) if channels_last else 1
        reach_across, reach_down = _weigh(sigmas[index], least, across), _weigh(sigmas[index], least, down)
        length, margin = width * step, reach_across * step
        original = empty(height * length, like.dtype)
        line = empty(length + 2 * margin, type(unit))
        total = empty(length, type(unit))
        for plane in range(len(image) // step if image.size else 0):
            pixels, middle = flat_view(image)[plane * height * length :], line[margin:]
            copy_memory(address_of(original), address_of(pixels), height * length * like.itemsize)
            for row in range(height):
                _start(middle, original[row * length :], down[0], length)
                for tap in range(1, reach_down + 1):
                    above = fold(row - tap, height, REFLECT)
                    below = fold(row + tap, height, REFLECT)
                    _add_pair(middle, original[above * length :], original[below * length :], down[tap], length)
                for tap in range(1, reach_across + 1):
                    left = fold(-tap, width, REFLECT)
                    right = fold(width - 1 + tap, width, REFLECT)
                    for channel in range(step):
                        line[margin - tap * step + channel] = middle[left * step + channel]
                        middle[(width - 1 + tap) * step + channel] = middle[right * step + channel]
                _start(total, middle, across[0], length)
                for tap in range(1, reach_across + 1):
                    _add_pair(total, line[margin - tap * step :], line[margin + tap * step :], across[tap], length)
                out = pixels[row * length :]
                for place in range(np.uint64(length)):
                    out[place] = np.rint(total[place]) if holds_integers(out) else total[place]
