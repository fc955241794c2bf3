"""Runs steps on a batch, in place. Steps see planes, a flat row for each channel, so that their loops vectorise."""

from __future__ import annotations

from typing import Any

import numpy as np

from batchwell._native.arrays import Array
from batchwell._native.jit import inline, kernel
from batchwell.transforms import color_kernels as color
from batchwell.transforms import steps as codes
from batchwell.transforms.image_table_kernels import image_at, merge_planes, split_planes
from batchwell.transforms.warp_kernels import shift, warp


@inline
def _changes(steps: Array, warps: bool, recolors: bool) -> bool:
    found = False
    for index in range(len(steps)):
        code = steps[index, 0]
        found |= recolors if code > codes.BILINEAR else warps and code != codes.IDENTITY
    return found


@kernel
def run_steps(
    table: Array, like: Array, channels_last: bool, steps: Array, one: Any, fill: Any, fades: bool, white: Any
) -> None:
    """Take image `i` through `steps[i]`. Without `fill` warps are skipped, and without `white` colour steps."""
    for index in range(len(steps)):
        image, height, width = image_at(table, like, index)
        if image.size == 0 or not _changes(steps[index], fill is not None, white is not None):
            continue
        interleaved = channels_last and len(image) > 1
        planes = split_planes(image) if interleaved else image
        for number in range(steps.shape[1]):
            step = steps[index, number]
            code = step[0]
            if fill is not None and code == codes.SHIFT:
                shift(planes, height, width, np.int64(step[1]), np.int64(step[2]), fill)
            if fill is not None and (code == codes.NEAREST or code == codes.BILINEAR):
                warp(planes, height, width, step, fill, fades, one)
            if white is not None:
                amount = type(one)(step[1])
                if code == codes.BRIGHTNESS:
                    color.blend_with_grey(planes, amount, one - one, white)
                elif code == codes.CONTRAST:
                    color.blend_with_grey(planes, amount, color.mean_grey(planes, white), white)
                elif code == codes.SATURATION:
                    color.saturate(planes, amount, white)
                elif code == codes.HUE:
                    color.turn_hue(planes, amount, white)
                elif code == codes.SHARPNESS:
                    color.sharpen(planes, height, width, amount, white)
                elif code == codes.POSTERIZE:
                    color.posterize(planes, amount, white)
                elif code == codes.SOLARIZE:
                    color.solarize(planes, amount, white)
                elif code == codes.AUTOCONTRAST:
                    color.stretch_contrast(planes, white)
                elif code == codes.EQUALIZE:
                    color.equalize(planes, white)
        if interleaved:
            merge_planes(planes, image)
