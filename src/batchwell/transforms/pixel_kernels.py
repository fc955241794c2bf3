"""Crops, pads, flips, scales and transposes a batch in one pass over memory.

Each sample is first placed, as bytes, in a scratch array that stays in the processor's cache. Converting that takes
long flat loops, which vectorise whatever the image's width.
"""

from __future__ import annotations

from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from batchwell._native.arrays import Array, Bytes, Rows
from batchwell._native.jit import inline, kernel
from batchwell._native.memory_kernels import copy_memory

# The rows of `jobs`, which has a column for each sample. Output row y shows input row TOP + y * DOWN.
SOURCE, HEIGHT, WIDTH, OUT_HEIGHT, TOP, DOWN, OUT_WIDTH, LEFT, ACROSS, FIGURES = range(10)
CONSTANT, EDGE, REFLECT, SYMMETRIC = range(4)


def _declare_reverse(_: Any, target: Any, source: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        target, source = (builder.inttoptr(address, ir.IntType(64).as_pointer()) for address in arguments)
        builder.store(builder.bswap(builder.load(source, align=1)), target, align=1)

    return types.void(types.intp, types.intp), generate


_reverse_eight_bytes: Any = intrinsic(_declare_reverse)


@inline
def _fold(index: int, size: int, mode: int) -> int:
    """The place inside `range(size)` whose value padding shows at `index`, or -1 for the fill."""
    if 0 <= index < size:
        return index
    if mode == CONSTANT:
        return -1
    if mode == EDGE or size == 1:
        return 0 if index < 0 else size - 1
    period = 2 * size - 2 if mode == REFLECT else 2 * size
    index %= period
    return index if index < size else period - index - (mode == SYMMETRIC)


@inline
def _copy_pixels(out: int, line: int, columns: Rows, first: Any, stop: int, pixel: int) -> None:
    x = first
    while x < stop:
        to, at = out + x * pixel, line + columns[np.uint64(x)]
        # With a constant size, a copy compiles to a move instead of a call.
        if pixel == 3:
            copy_memory(to, at, 3)
        elif pixel == 1:
            copy_memory(to, at, 1)
        elif pixel == 4:
            copy_memory(to, at, 4)
        else:
            copy_memory(to, at, pixel)
        x += 1


@inline
def _place(
    jobs: Rows, index: int, planes: int, pixel: int, mode: int, blank: Bytes, target: Any, columns: Rows
) -> None:
    source, height, width = jobs[SOURCE, index], jobs[HEIGHT, index], jobs[WIDTH, index]
    out_height, out_width = jobs[OUT_HEIGHT, index], jobs[OUT_WIDTH, index]
    top, down, left, across = jobs[TOP, index], jobs[DOWN, index], jobs[LEFT, index], jobs[ACROSS, index]
    # Output columns `first` to `stop` show the image itself; the rest show padding.
    first = min(max(0, -left if across > 0 else left - width + 1), out_width)
    stop = max(first, min(out_width, width - left if across > 0 else left + 1))
    count = stop - first
    copy_memory(target, np.int64(blank.ctypes.data), len(blank))
    for x in range(out_width):
        columns[x] = _fold(left + across * x, width, mode) * pixel
    for plane in range(planes):
        for y in range(out_height):
            row = _fold(top + down * y, height, mode)
            if row < 0:
                continue
            line = source + (plane * height + row) * width * pixel
            out = target + (plane * out_height + y) * out_width * pixel
            to, at = out + first * pixel, line + (left + across * first) * pixel
            if across > 0:
                copy_memory(to, at, count * pixel)
            elif pixel == 1 and count >= 8:
                x = 0
                while x < count - 8:
                    _reverse_eight_bytes(to + x, at - x - 7)
                    x += 8
                _reverse_eight_bytes(to + count - 8, at - count + 1)
            else:
                _copy_pixels(out, line, columns, first, stop, pixel)
            if mode != CONSTANT:
                _copy_pixels(out, line, columns, np.int64(0), first, pixel)
                _copy_pixels(out, line, columns, stop, out_width, pixel)


@kernel
def place(jobs: Rows, planes: int, pixel: int, mode: int, blank: Bytes, columns: Rows, out: Bytes) -> None:
    """Crop, pad and flip samples of `planes` planes and `pixel` bytes a pixel, end to end into `out`.

    `blank` is an output sample of the fill, or empty. `columns` is scratch for the widest output.
    """
    target: Any = np.int64(out.ctypes.data)
    for index in range(jobs.shape[1]):
        _place(jobs, index, planes, pixel, mode, blank, target, columns)
        target += planes * pixel * jobs[OUT_HEIGHT, index] * jobs[OUT_WIDTH, index]


@inline
def _value(value: Any, scale: Any, mean: Any, inverse: Any) -> Any:
    if scale is None:
        return value
    return (value * scale - mean) * inverse


@inline
def _convert_plane(
    source: Array, step: int, out: Array, out_step: int, count: int, scale: Any, mean: Any, inverse: Any
) -> None:
    for index in range(np.uint64(count)):
        out[index * np.uint64(out_step)] = _value(source[index * np.uint64(step)], scale, mean, inverse)


@kernel
def place_and_convert(
    jobs: Rows,
    planes: int,
    pixel: int,
    mode: int,
    blank: Bytes,
    columns: Rows,
    out: Array,
    scratch: Array,
    out_planar: bool,
    scale: Any,
    means: Array,
    inverses: Array,
) -> None:
    """As `place`, then `(value * scale - mean) * inverse` unless `scale` is None, with channels first or last.

    `means` and `inverses` repeat the channels' figures any whole number of times. `scratch` holds one output sample.
    """
    channels = planes * pixel // scratch.itemsize
    start = 0
    for index in range(jobs.shape[1]):
        _place(jobs, index, planes, pixel, mode, blank, np.int64(scratch.ctypes.data), columns)
        area = jobs[OUT_HEIGHT, index] * jobs[OUT_WIDTH, index]
        if planes == 1 and channels > 1 and not out_planar:
            for offset in range(0, area * channels, len(means)):
                source, target = scratch[offset:], out[start + offset :]
                for at in range(np.uint64(min(len(means), area * channels - offset))):
                    target[at] = _value(source[at], scale, means[at], inverses[at])
        else:
            step = channels // planes
            out_step = 1 if out_planar else channels
            for channel in range(channels):
                source = scratch[channel * area if step == 1 else channel :]
                target = out[start + (channel * area if out_step == 1 else channel) :]
                mean, inverse = means[channel], inverses[channel]
                if step == 1 and out_step == 1:
                    _convert_plane(source, 1, target, 1, area, scale, mean, inverse)
                elif step == 3 and out_step == 1:
                    _convert_plane(source, 3, target, 1, area, scale, mean, inverse)
                else:
                    _convert_plane(source, step, target, out_step, area, scale, mean, inverse)
        start += area * channels
