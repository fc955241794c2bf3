"""The matrix of an affine warp, for given or drawn parameters."""

from __future__ import annotations

import math

import numpy as np

from batchwell._native.arrays import Array
from batchwell._native.jit import brief_kernel, inline
from batchwell.transforms.image_table_kernels import size_at
from batchwell.transforms.steps import BILINEAR, NEAREST, SHIFT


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
    """Make `step` shear (in radians), rotate clockwise and scale about `center`, then shift by whole pixels.

    Pairs are (x, y). The matrix is the inverse: it takes an output pixel's column and row to those of the source.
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
    step[0] = BILINEAR if bilinear else NEAREST
    if xx == 1 and xy == 0 and yx == 0 and yy == 1:
        step[0], step[1], step[2] = SHIFT, shift[0], shift[1]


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
