"""Turns draws into edits, and runs the edits on a batch in place.

Edits work on planes, with a flat row for each channel, so that their loops vectorise.
"""

from __future__ import annotations

import math

import numpy as np

from batchwell._native.arrays import Array
from batchwell._native.jit import brief_kernel, inline, kernel
from batchwell._native.vector_kernels import empty
from batchwell.transforms import kernels as codes
from batchwell.transforms.kernels import Real
from batchwell.transforms.kernels import color_kernels as color
from batchwell.transforms.kernels.image_kernels import image_at, merge_planes, size_at, split_planes
from batchwell.transforms.kernels.warp_kernels import shift, warp, warp_as_pillow


@inline
def _set_warp(
    edit: Array,
    code: int,
    center: tuple[float, float],
    degrees: float,
    shift: tuple[float, float],
    scale: float,
    shear: tuple[float, float],
) -> None:
    """Make `edit` the warp `code`, which shears (in radians), rotates clockwise and scales about `center`, then shifts.

    Pairs are (x, y). The matrix is the inverse: it takes an output pixel's column and row to those of the source.
    As in torchvision, a shift is by whole pixels, unless the warp is Pillow's.
    """
    if code <= codes.BILINEAR:
        shift = np.trunc(shift[0]), np.trunc(shift[1])
    angle = math.radians(degrees)
    slant = math.tan(shear[0])
    across = math.cos(angle - shear[1]) / math.cos(shear[1])
    down = math.sin(angle - shear[1]) / math.cos(shear[1])
    xx = (math.cos(angle) - down * slant) / scale
    xy = (math.sin(angle) + across * slant) / scale
    yx, yy = -down / scale, across / scale
    # A pixel's middle is half a pixel past its index.
    x, y = center[0] - 0.5, center[1] - 0.5
    edit[1], edit[2], edit[3] = xx, xy, x - xx * (x + shift[0]) - xy * (y + shift[1])
    edit[4], edit[5], edit[6] = yx, yy, y - yx * (x + shift[0]) - yy * (y + shift[1])
    edit[0] = code
    if code <= codes.BILINEAR and xx == 1 and xy == 0 and yx == 0 and yy == 1:
        edit[0], edit[1], edit[2] = codes.SHIFT, shift[0], shift[1]


@brief_kernel
def plan_affine(table: Array, draws: Array, ranges: Array, center: Array, code: int, edits: Array) -> None:
    """Give each sample one warp, within `ranges` of the angle, the shifts, the scale and the shears.

    The shifts are shares of the size. An empty `center` stands for the middle.
    """
    for index in range(len(edits)):
        height, width = size_at(table, index)
        drawn = draws[index]
        for parameter in range(len(ranges)):
            drawn[parameter] = ranges[parameter, 0] + drawn[parameter] * (ranges[parameter, 1] - ranges[parameter, 0])
        _set_warp(
            edits[index, 0],
            code,
            (center[0], center[1]) if len(center) else (width / 2, height / 2),
            drawn[0],
            (np.rint(drawn[1] * width), np.rint(drawn[2] * height)),
            drawn[3],
            (math.radians(drawn[4]), math.radians(drawn[5])),
        )


@brief_kernel
def plan_jitter(draws: Array, changes: Array, edits: Array) -> None:
    """Give each sample the `changes` in a random order.

    A change is a code and the bounds of its amount. It takes two draws, for its place and for its amount.
    """
    for index in range(len(edits)):
        for change in range(len(changes)):
            # Fisher and Yates's shuffle, inside out.
            place = np.int64(draws[index, 2 * change] * (change + 1))
            edits[index, change, 0], edits[index, change, 1] = edits[index, place, 0], edits[index, place, 1]
            low, high = changes[change, 1], changes[change, 2]
            edits[index, place, 0] = changes[change, 0]
            edits[index, place, 1] = low + draws[index, 2 * change + 1] * (high - low)


@brief_kernel
def pick_edits(draws: Array, operations: Array, amounts: Array, warp_code: int, edits: Array) -> None:
    """Choose each edit for `plan_warps` from `amounts[operation, strength, sign]`, by three draws."""
    for index in range(len(edits)):
        for number in range(edits.shape[1]):
            drawn, edit = draws[index, 3 * number :], edits[index, number]
            choice, strength = int(drawn[0] * len(operations)), int(drawn[1] * amounts.shape[1])
            edit[0], edit[1], edit[2] = operations[choice], amounts[choice, strength, int(drawn[2] * 2)], warp_code


@brief_kernel
def plan_warps(table: Array, edits: Array) -> None:
    """Turn a policy's shears, shifts and rotations into warps. Each has its amount, and then the code of its warp."""
    for index in range(len(edits)):
        height, width = size_at(table, index)
        for number in range(edits.shape[1]):
            edit = edits[index, number]
            operation, amount = edit[0], edit[1]
            if operation >= 0:
                continue
            across = width if operation == codes.TRANSLATE_X_RELATIVE else np.int64(operation == codes.TRANSLATE_X)
            down = height if operation == codes.TRANSLATE_Y_RELATIVE else np.int64(operation == codes.TRANSLATE_Y)
            slant = math.atan(amount)
            _set_warp(
                edit,
                int(edit[2]),
                (width / 2, height / 2) if operation == codes.ROTATE else (0.0, 0.0),
                -amount if operation == codes.ROTATE else 0.0,
                (amount * across, amount * down),
                1.0,
                (slant if operation == codes.SHEAR_X else 0.0, slant if operation == codes.SHEAR_Y else 0.0),
            )


@inline
def _changes(edits: Array, warps: bool, recolors: bool) -> bool:
    """Tell whether any of a sample's edits would run."""
    any_runs = False
    for index in range(len(edits)):
        code = edits[index, 0]
        any_runs |= recolors if code >= codes.BRIGHTNESS else warps and code != codes.IDENTITY
    return any_runs


@kernel
def run_edits(
    table: Array,
    like: Array,
    channels_last: bool,
    edits: Array,
    unit: Real,
    fill: Array | None,
    fades: bool,
    pillow_fill: Array | None,
    white: Real | None,
    beyond_jitter: bool | None,
) -> None:
    """Take image `i` through `edits[i]`. What is skipped is not compiled.

    Without `fill` torchvision's warps are skipped, without `pillow_fill` Pillow's, without `white` the colour changes,
    and without `beyond_jitter` those after HUE.
    """
    warps = fill is not None or pillow_fill is not None
    for index in range(len(edits)):
        image, height, width = image_at(table, like, index)
        if image.size == 0 or not _changes(edits[index], warps, white is not None):
            continue
        interleaved = channels_last and len(image) > 1
        planes = split_planes(image) if interleaved else image
        for number in range(edits.shape[1]):
            edit = edits[index, number]
            code = edit[0]
            if fill is not None and code == codes.SHIFT:
                shift(planes, height, width, np.int64(edit[1]), np.int64(edit[2]), fill)
            if fill is not None and (code == codes.NEAREST or code == codes.BILINEAR):
                warp((planes, height, width), (planes, height, width), edit, fill, fades, unit)
            if pillow_fill is not None and (code == codes.PILLOW_BILINEAR or code == codes.PILLOW_BICUBIC):
                warp_as_pillow(planes, height, width, edit, pillow_fill)
            if white is not None:
                amount = type(unit)(edit[1])
                if code == codes.BRIGHTNESS:
                    color.blend_with_grey(planes, amount, unit - unit, white)
                elif code == codes.CONTRAST:
                    color.blend_with_grey(planes, amount, color.mean_grey(planes, white), white)
                elif code == codes.SATURATION:
                    color.saturate(planes, amount, white)
                elif code == codes.HUE:
                    color.turn_hue(planes, amount, white)
                elif beyond_jitter is None:
                    pass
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
                elif code == codes.SOLARIZE_ADD:
                    color.brighten_shadows(planes, amount, white)
                elif code == codes.PERMUTE_CHANNELS:
                    color.permute_channels(planes, np.int64(amount))
        if interleaved:
            merge_planes(planes, image)


@kernel
def warp_into(
    table: Array, out_table: Array, like: Array, channels_last: bool, edits: Array, unit: Real, fill: Array, fades: bool
) -> None:
    """Take image `i` through the warp `edits[i]`, into an image of another size."""
    for index in range(len(edits)):
        image, height, width = image_at(table, like, index)
        out, out_height, out_width = image_at(out_table, like, index)
        interleaved = channels_last and len(image) > 1
        planes, result = (split_planes(image), empty(out.shape, out.dtype)) if interleaved else (image, out)
        warp((planes, height, width), (result, out_height, out_width), edits[index], fill, fades, unit)
        if interleaved:
            merge_planes(result, out)
