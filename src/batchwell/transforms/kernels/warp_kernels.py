"""Resamples planes by an affine matrix.

Look-ups cost the most, and cannot vectorise. So each row takes separate passes to find, look up and blend its pixels,
and the source is held in words: up to four uint8 channels each, or one channel of any other type.
"""

from __future__ import annotations

from typing import Any, TypeAlias

import numpy as np
from llvmlite import ir
from numba import carray, types
from numba.core.base import BaseContext
from numba.core.typing import Signature
from numba.extending import intrinsic

from batchwell._native.arrays import Array
from batchwell._native.jit import inline, subroutine, unrolled
from batchwell._native.memory_kernels import copy_memory
from batchwell._native.vector_kernels import (
    Arguments,
    Declared,
    Vector,
    empty,
    lanes,
    load,
    multiply_add,
    pointer,
    store,
)
from batchwell.transforms.kernels import BILINEAR, PILLOW_BICUBIC, Real
from batchwell.transforms.kernels.image_kernels import address_of, flat_view, holds_integers

# The source gets a border this wide. Positions beyond it move onto it, where all four neighbours are outside.
_BORDER = 2
# The bytes in a word of uint8 channels.
_WORD = 4
# Pillow rounds down, and `store` to the nearest. The margin keeps a flat area's value, whatever the sums' errors.
_ROUND_DOWN = np.float32(-0.499)
# A line says where an output row comes from: x at its start and the slope of x, then the same for y.
_Line: TypeAlias = tuple[float, float, float, float]
# An image as a flat row for each channel, with its height and width.
Planes: TypeAlias = tuple[Array, int, int]


def _declare_to_word(_: object, value: types.Number, lane: types.Integer, word: types.Number) -> Declared:
    packs = value == types.uint8

    def generate(context: BaseContext, builder: ir.IRBuilder, signature: Signature, arguments: Arguments) -> ir.Value:
        if not packs:
            return arguments[0]
        byte, lane, word = (
            context.cast(builder, *each, types.uint32) for each in zip(arguments, signature.args, strict=True)
        )
        return builder.or_(word, builder.shl(byte, builder.mul(lane, lane.type(8))))

    return (types.uint32 if packs else value)(value, lane, word), generate


def _declare_from_word(_: object, word: types.Number, lane: types.Integer, planes: types.Array) -> Declared:
    def generate(context: BaseContext, builder: ir.IRBuilder, signature: Signature, arguments: Arguments) -> ir.Value:
        if planes.dtype != types.uint8:
            return arguments[0]
        shift = context.cast(builder, arguments[1], lane, word)
        return context.cast(builder, builder.lshr(arguments[0], builder.mul(shift, shift.type(8))), word, types.uint8)

    return planes.dtype(word, lane, planes), generate


# _to_word(value, lane, word) is `word` with `value` in a lane that was 0. _from_word(word, lane, planes) reads it.
_to_word = intrinsic(_declare_to_word)
_from_word = intrinsic(_declare_from_word)


@inline
def _bordered_words(planes: Array, height: int, width: int, first: int, stop: int, border: Any, out: Array) -> None:
    """Put the planes from `first` to `stop` in `out`, within a border."""
    for pixel in range(len(out)):
        out[pixel] = border
    for lane in range(stop - first):
        for row in range(height):
            start = (row + _BORDER) * (width + 2 * _BORDER) + _BORDER
            for column in range(width):
                place = np.uint64(start + column)
                value = planes[first + lane, np.uint64(row * width + column)]
                out[place] = _to_word(value, lane, out[place] if lane else type(border)(0))


@inline
def _position(start: float, slope: float, column: int, size: int, unit: Real) -> Real:
    """Return where a pixel comes from along one axis. NaN, from a degenerate matrix, lands on the border too."""
    real = type(unit)
    position = real(start) + real(slope) * real(np.int32(column))
    position = position if position > real(-_BORDER) else real(-_BORDER)
    return position if position < real(size) else real(size)


@inline
def _offset(left: Real, top: Real, width: int) -> np.integer[Any]:
    """Return the offset of a pixel in a plane that has a border."""
    return (np.int32(top) + _BORDER) * (width + 2 * _BORDER) + np.int32(left) + _BORDER


@inline
def _share_inside(position: Real, size: int) -> Real:
    """Return the weight that linear interpolation gives to pixels rather than to the border."""
    real = type(position)
    before, after = position + real(1), real(size) - position
    share = before if before < after else after
    return real(0) if share < 0 else share if share < 1 else real(1)


@inline
def _nearest_row(source: Array, height: int, width: int, line: _Line, offsets: Array, words: Array) -> None:
    # Positions are float32 for every type of value, so that a mask takes the same pixels as its image.
    unit: Any = np.float32(1)
    for column in range(len(offsets)):
        x, y = _position(line[0], line[1], column, width, unit), _position(line[2], line[3], column, height, unit)
        offsets[column] = _offset(np.rint(x), np.rint(y), width)
    _fetch_nearest(source, offsets, words)


@unrolled
def _fetch_nearest(source: Array, offsets: Array, words: Array) -> None:
    for column in range(len(offsets)):
        words[column] = source[offsets[column]]


@inline
def _neighbour_rows(
    source: Array, height: int, width: int, line: _Line, fades: bool, offsets: Array, weights: Array, words: Array
) -> None:
    """Give `words` each pixel's two upper neighbours and then each one's two lower, and `weights` their mix."""
    unit = type(weights[0, 0])(1)
    for column in range(len(offsets)):
        x, y = _position(line[0], line[1], column, width, unit), _position(line[2], line[3], column, height, unit)
        offsets[column] = _offset(np.floor(x), np.floor(y), width)
        weights[0, column], weights[1, column] = x - np.floor(x), y - np.floor(y)
        weights[2, column] = _share_inside(x, width) * _share_inside(y, height) if fades else unit
    _fetch_neighbours(source, width, offsets, words)


@unrolled
def _fetch_neighbours(source: Array, width: int, offsets: Array, words: Array) -> None:
    size = source.itemsize
    for column in range(len(offsets)):
        corner = address_of(source) + np.int64(offsets[column]) * size
        pair = address_of(words) + 2 * column * size
        copy_memory(pair, corner, 2 * size)
        copy_memory(pair + 2 * len(offsets) * size, corner + (width + 2 * _BORDER) * size, 2 * size)


@inline
def _blend_row(words: Array, lane: int, weights: Array, outside: Real, out: Array) -> None:
    real, width = type(outside), weights.shape[1]
    for column in range(width):
        across, down, inside = weights[0, column], weights[1, column], weights[2, column]
        corner = np.uint64(2 * column)
        below = np.uint64(2 * width)
        beside = np.uint64(1)
        upper = real(_from_word(words[corner], lane, out))
        upper += (real(_from_word(words[corner + beside], lane, out)) - upper) * across
        lower = real(_from_word(words[corner + below], lane, out))
        lower += (real(_from_word(words[corner + below + beside], lane, out)) - lower) * across
        value = (upper + (lower - upper) * down) * inside + outside * (real(1) - inside)
        out[column] = np.rint(value) if holds_integers(out) else value


@subroutine
def warp(image: Planes, result: Planes, edit: Array, fill: Array, fades: bool, unit: Real) -> None:
    """Resample an image by the matrix of `edit` into `result`, which may be the image itself.

    `fill` has one value, or one for each plane. Bilinear samples count the outside as 0. With `fades` they are then
    mixed with the fill by the share that was outside, as in torchvision.
    """
    (planes, height, width), (outs, out_height, out_width) = image, result
    bilinear = edit[0] == BILINEAR
    real, word = type(unit), type(_to_word(fill[0], 0, 0))
    source = empty((height + 2 * _BORDER) * (width + 2 * _BORDER), word)
    words = empty(4 * out_width, word)
    offsets = empty(out_width, np.uint32)
    weights = empty((3, out_width), real)
    per_word = source.itemsize // planes.itemsize
    for first in range(0, len(planes), per_word):
        stop = first + per_word if first + per_word < len(planes) else len(planes)
        border = word(0)
        for channel in range(first, first if bilinear else stop):
            border = _to_word(fill[channel % len(fill)], channel - first, border)
        _bordered_words(planes, height, width, first, stop, border, source)
        for row in range(out_height):
            line = edit[2] * row + edit[3], edit[1], edit[5] * row + edit[6], edit[4]
            if bilinear:
                _neighbour_rows(source, height, width, line, fades, offsets, weights, words)
            else:
                _nearest_row(source, height, width, line, offsets, words)
            for channel in range(first, stop):
                out = flat_view(outs)[(channel * out_height + row) * out_width :]
                if bilinear:
                    _blend_row(words, channel - first, weights, real(fill[channel % len(fill)]), out)
                else:
                    for column in range(out_width):
                        out[column] = _from_word(words[column], channel - first, out)


@inline
def _weigh_four(start: float, slope: float, size: int, cubic: bool, firsts: Array, weights: Array) -> None:
    """Along one axis, give each pixel of a row the first of four neighbours in the bordered source, and their weights.

    The first is -1 if the pixel comes from outside the image.
    """
    unit = np.float32(1)
    for column in range(len(firsts)):
        position = start + slope * np.float64(np.int32(column))
        whole = np.floor(position)
        firsts[column] = whole + (_BORDER - 1) if (position >= -0.5) & (position < size - 0.5) else -1.0
        after = np.float32(position - whole)
        before = unit - after
        # Pillow's cubic is the line between the two nearest pixels, bent by the differences to their neighbours.
        bend = before * after if cubic else unit - unit
        weights[0, column], weights[1, column] = -bend * before, before + bend * before
        weights[2, column], weights[3, column] = after + bend * after, -bend * after


@inline
def _blend_four(source: Array, offset: int, stride: int, weights: Array, column: int, total: Vector) -> Vector:
    """Add four vectors that lie `stride` apart to `total`, by a column of `weights`."""
    total = multiply_add(load(source, offset, total), weights[0, column], total)
    total = multiply_add(load(source, offset + stride, total), weights[1, column], total)
    total = multiply_add(load(source, offset + 2 * stride, total), weights[2, column], total)
    return multiply_add(load(source, offset + 3 * stride, total), weights[3, column], total)  # type: ignore[no-any-return]


@subroutine
def warp_as_pillow(planes: Array, height: int, width: int, edit: Array, fill: Array) -> None:
    """Resample up to four planes of bytes in place, as Pillow's affine transform does.

    A pixel whose middle comes from outside the image gets the fill. For any other, the image's edges repeat.
    """
    pitch, cubic = width + 2 * _BORDER, edit[0] == PILLOW_BICUBIC
    # A view does not keep its memory alive, so the array that is used last must be the one that owns it.
    source = empty((height + 2 * _BORDER) * pitch * _WORD, np.uint8)
    words = carray(pointer(address_of(source), np.uint32), len(source) // _WORD)
    _bordered_words(planes, height, width, 0, len(planes), np.uint32(0), words)
    for row in range(height + 2 * _BORDER):
        line = words[row * pitch :]
        nearest = words[min(max(row, _BORDER), height + _BORDER - 1) * pitch :]
        for column in range(0 if _BORDER <= row < height + _BORDER else pitch):
            line[column] = nearest[column]
        for column in range(_BORDER):
            line[column], line[pitch - 1 - column] = line[_BORDER], line[pitch - 1 - _BORDER]
    lefts = empty(width, np.int32)
    across = empty((4, width), np.float32)
    tops = empty(width, np.int32)
    down = empty((4, width), np.float32)
    sums = empty(4 * _WORD * width, np.float32)
    results = empty(width, np.uint32)
    result_bytes = carray(pointer(address_of(results), np.uint8), width * _WORD)
    for row in range(height):
        _weigh_four(edit[2] * row + edit[3], edit[1], width, cubic, lefts, across)
        _weigh_four(edit[5] * row + edit[6], edit[4], height, cubic, tops, down)
        # One vector holds all the channels of four neighbours, which are blended down and then across.
        for column in range(width):
            corner = (max(tops[column], 0) * pitch + max(lefts[column], 0)) * _WORD
            neighbours = _blend_four(source, corner, pitch * _WORD, down, column, lanes(np.float32(0), 16))
            store(sums, 4 * _WORD * column, neighbours)
        for column in range(width):
            pixel = _blend_four(sums, 4 * _WORD * column, _WORD, across, column, lanes(_ROUND_DOWN, _WORD))
            store(result_bytes, _WORD * column, pixel)
        for channel in range(len(planes)):
            out, outside = planes[channel, row * width :], fill[channel % len(fill)]
            for column in range(width):
                value = _from_word(results[column], channel, out)
                out[column] = outside if (lefts[column] | tops[column]) < 0 else value


@subroutine
def shift(planes: Array, height: int, width: int, right: np.int64, down: np.int64, fill: Array) -> None:
    """Shift the planes by whole pixels, as `warp` would, but several times faster."""
    original, size = empty(height * width, planes.dtype), planes.itemsize
    rows, columns = height - abs(down), width - abs(right)
    landing = (down if down > 0 else 0) * width + (right if right > 0 else 0)
    for channel in range(len(planes)):
        plane = address_of(planes) + channel * height * width * size
        value = fill[channel % len(fill)]
        copy_memory(address_of(original), plane, height * width * size)
        for pixel in range(height * width):
            planes[channel, pixel] = value
        for row in range(rows if columns > 0 else 0):
            target = landing + row * width
            source = target - down * width - right
            copy_memory(plane + target * size, address_of(original) + source * size, columns * size)
