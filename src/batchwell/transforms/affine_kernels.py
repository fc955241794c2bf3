"""Affine warps: the matrix for given parameters, and resampling by it."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from batchwell.storage.copy_kernels import copy_memory
from batchwell.storage.jit import brief_kernel, inline
from batchwell.storage.types import Array
from batchwell.transforms.affine_color import BILINEAR, NEAREST
from batchwell.transforms.affine_color_image_kernels import holds_integers, size_at

# Planes get a border this wide. Positions beyond it are moved onto it, where all four neighbours are outside.
_BORDER = 2


@inline
def set_warp(
    step: Array,
    bilinear: bool,
    center: tuple[float, float],
    degrees: float,
    shift: tuple[float, float],
    scale: float,
    shear: tuple[float, float],
) -> None:
    """Make `step` shear (in radians), rotate clockwise and scale about `center`, and then shift. Pairs are (x, y).

    Its matrix is the inverse: it takes an output pixel's column and row to those of the source.
    """
    angle = math.radians(degrees)
    slant = math.tan(shear[0])
    across = math.cos(angle - shear[1]) / math.cos(shear[1])
    down = math.sin(angle - shear[1]) / math.cos(shear[1])
    xx, xy = (math.cos(angle) - down * slant) / scale, (math.sin(angle) + across * slant) / scale
    yx, yy = -down / scale, across / scale
    # A pixel's middle is half a pixel past its index.
    x, y = center[0] - 0.5, center[1] - 0.5
    step[1], step[2], step[3] = xx, xy, x - xx * (x + shift[0]) - xy * (y + shift[1])
    step[4], step[5], step[6] = yx, yy, y - yx * (x + shift[0]) - yy * (y + shift[1])
    # Shifts are by whole pixels, which need no interpolation.
    only_shifts = xx == 1 and xy == 0 and yx == 0 and yy == 1
    step[0] = BILINEAR if bilinear and not only_shifts else NEAREST


@brief_kernel
def plan_affine(table: Array, draws: Array, ranges: Array, center: Array, bilinear: bool, steps: Array) -> None:
    """`ranges` bounds the angle, the shifts as shares of the size, the scale and the shears. `center` may be empty."""
    for index in range(len(steps)):
        height, width = size_at(table, index)
        drawn = draws[index]
        for which in range(len(ranges)):
            drawn[which] = ranges[which, 0] + drawn[which] * (ranges[which, 1] - ranges[which, 0])
        set_warp(
            steps[index, 0],
            bilinear,
            (center[0], center[1]) if len(center) else (width / 2, height / 2),
            drawn[0],
            (np.rint(drawn[1] * width), np.rint(drawn[2] * height)),
            drawn[3],
            (math.radians(drawn[4]), math.radians(drawn[5])),
        )


@inline
def _within(position: float, size: int) -> float:
    """A position in a plane with its border. NaN, from a degenerate matrix, lands on the border too."""
    position = position if position > -_BORDER else -_BORDER
    return position if position < size else size


@inline
def _share_inside(position: Any, size: Any, one: Any) -> Any:
    """The weight that linear interpolation gives to pixels rather than to the border."""
    return max(min(min(position + one, size - position), one), one - one)


@inline
def warp(planes: Array, height: int, width: int, step: Array, fill: Array, fades: bool, one: Any) -> None:
    """Resample in place. `fill` has one value, or one for each plane.

    At the edge, bilinear samples count the outside as 0. With `fades` they are then mixed with the fill by the
    share that was outside, as in torchvision.
    """
    real = type(one)
    bilinear = step[0] == BILINEAR
    channels, stride = len(planes), width + 2 * _BORDER
    origin = _BORDER * stride + _BORDER
    source = np.empty((channels, (height + 2 * _BORDER) * stride), planes.dtype)
    for channel in range(channels):
        source[channel, :] = 0 if bilinear else fill[channel % len(fill)]
        target, start = np.intp(source[channel, origin:].ctypes.data), np.intp(planes[channel].ctypes.data)
        for row in range(height):
            size = planes.itemsize
            copy_memory(target + row * stride * size, start + row * width * size, width * size)

    # Each row takes separate passes, so that all but the look-ups vectorise.
    offsets = np.empty(width, np.uint64)
    weights = np.empty((3, width), real)
    corners = np.empty((4, width), planes.dtype)
    xx, yx = step[1], step[4]
    right, below = np.uint64(1), np.uint64(stride)
    for row in range(height):
        x_start, y_start = step[2] * row + step[3], step[5] * row + step[6]
        if not bilinear:
            for column in range(width):
                x = np.rint(_within(x_start + xx * np.int32(column), width))
                y = np.rint(_within(y_start + yx * np.int32(column), height))
                offsets[column] = np.int32(y) * np.int32(stride) + np.int32(x) + origin
            for channel in range(channels):
                plane, out = source[channel], planes[channel, row * width :]
                for column in range(width):
                    out[column] = plane[offsets[column]]
            continue
        for column in range(width):
            x = _within(x_start + xx * np.int32(column), width)
            y = _within(y_start + yx * np.int32(column), height)
            left, top = np.floor(x), np.floor(y)
            offsets[column] = np.int32(top) * np.int32(stride) + np.int32(left) + origin
            weights[0, column], weights[1, column] = x - left, y - top
            weights[2, column] = _share_inside(x, width, 1.0) * _share_inside(y, height, 1.0) if fades else 1.0
        for channel in range(channels):
            plane, out = source[channel], planes[channel, row * width :]
            outside = real(fill[channel % len(fill)])
            for column in range(width):
                at = offsets[column]
                corners[0, column], corners[1, column] = plane[at], plane[at + right]
                corners[2, column], corners[3, column] = plane[at + below], plane[at + below + right]
            for column in range(width):
                across, down, inside = weights[0, column], weights[1, column], weights[2, column]
                upper = real(corners[0, column]) * (one - across) + real(corners[1, column]) * across
                lower = real(corners[2, column]) * (one - across) + real(corners[3, column]) * across
                value = upper * (one - down) + lower * down
                value = value * inside + outside * (one - inside) if inside < one else value
                out[column] = np.rint(value) if holds_integers(planes) else value
