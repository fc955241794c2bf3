"""Draws crops and flips, and then crops, pads, flips, scales and transposes a batch in one pass over memory.

Each sample is first placed, as bytes, in a scratch array that stays in the processor's cache. Converting that takes
long flat loops, which vectorise whatever the image's width.
"""

from __future__ import annotations

import numpy as np
from llvmlite import binding, ir
from numba import types
from numba.core.base import BaseContext
from numba.core.typing import Signature
from numba.extending import intrinsic

from batchwell._native.arrays import Array, Bytes, Rows
from batchwell._native.jit import brief_kernel, inline, kernel
from batchwell._native.memory_kernels import copy_memory, finish_streaming, stream_memory
from batchwell._native.random_kernels import bits_at, uniform_at
from batchwell._native.vector_kernels import Arguments, Declared
from batchwell.transforms.kernels import Real

# The rows of `jobs`, which has a column for each sample. Output row y shows input row TOP + y * DOWN.
SOURCE, HEIGHT, WIDTH, OUT_HEIGHT, TOP, DOWN, OUT_WIDTH, LEFT, ACROSS, JOB_SIZE = range(10)
# A span is the three rows of one axis, along which output place `i` of SIZE shows input place `ORIGIN + i * STEP`.
SIZE, ORIGIN, STEP = range(3)
# The modes of padding.
_CONSTANT, _EDGE, REFLECT, _SYMMETRIC = range(4)
# Streaming each converted sample past the cache gains on AMD's processors, and costs a fifth of the rate on a Xeon.
STAGING_PAYS = binding.get_host_cpu_name().startswith("znver")


@brief_kernel
def flip(key: int, positions: Rows, p: float, span: Rows) -> None:
    """Reverse each sample's span with probability `p`. NumPy's calls would cost as much as moving small images does."""
    for index in range(len(positions)):
        if uniform_at(bits_at(key, positions[index]), 0) < p:
            span[ORIGIN, index] += span[STEP, index] * (span[SIZE, index] - 1)
            span[STEP, index] = -span[STEP, index]


@brief_kernel
def crop(key: int, positions: Rows, draw: int, size: int, before: int, after: int, grow: bool, span: Rows) -> int:
    """Crop to `size` within the padding, by each sample's draw number `draw`, or in the centre if `key` is negative.

    Return the first sample that is too small and may not `grow`, or -1 if there is none.
    """
    for index in range(len(positions)):
        spare = span[SIZE, index] + before + after - size
        if spare < 0 and not grow:
            return index
        if key < 0:
            offset = np.int64(np.rint(spare / 2)) if spare >= 0 else -(-spare // 2)
        else:
            # As in torchvision, each side of a small image gains all that is missing.
            offset = np.int64(uniform_at(bits_at(key, positions[index]), draw) * (abs(spare) + 1)) + min(spare, 0)
        span[ORIGIN, index] += span[STEP, index] * (offset - before)
        span[SIZE, index] = size
    return -1


def _declare_reverse(_: object, target: types.Integer, source: types.Integer) -> Declared:
    def generate(context: BaseContext, builder: ir.IRBuilder, signature: Signature, arguments: Arguments) -> None:
        target, source = (builder.inttoptr(address, ir.IntType(64).as_pointer()) for address in arguments)
        builder.store(builder.bswap(builder.load(source, align=1)), target, align=1)

    return types.void(types.intp, types.intp), generate


_reverse_eight_bytes = intrinsic(_declare_reverse)


@inline
def fold(index: int, size: int, mode: int) -> int:
    """Return the place inside `range(size)` whose value padding shows at `index`, or -1 for the fill."""
    if 0 <= index < size:
        return index
    if mode == _CONSTANT:
        return -1
    if mode == _EDGE or size == 1:
        return 0 if index < 0 else size - 1
    period = 2 * size - 2 if mode == REFLECT else 2 * size
    index %= period
    return index if index < size else period - index - (mode == _SYMMETRIC)


@inline
def _copy_pixels(out: int, line: int, columns: Rows, first: int | np.int64, stop: int, pixel: int) -> None:
    x = first
    while x < stop:
        target, source = out + x * pixel, line + columns[np.uint64(x)]
        # With a constant size, a copy compiles to a move instead of a call.
        if pixel == 3:
            copy_memory(target, source, 3)
        elif pixel == 1:
            copy_memory(target, source, 1)
        elif pixel == 4:
            copy_memory(target, source, 4)
        else:
            copy_memory(target, source, pixel)
        x += 1


@inline
def _place(
    jobs: Rows, index: int, planes: int, pixel: int, mode: int, blank: Bytes, target: int | np.int64, columns: Rows
) -> None:
    source, height, width = jobs[SOURCE, index], jobs[HEIGHT, index], jobs[WIDTH, index]
    out_height, out_width = jobs[OUT_HEIGHT, index], jobs[OUT_WIDTH, index]
    top, down, left, across = jobs[TOP, index], jobs[DOWN, index], jobs[LEFT, index], jobs[ACROSS, index]
    # Output columns `first` to `stop` show the image itself; the rest show padding.
    first = min(max(0, -left if across > 0 else left - width + 1), out_width)
    stop = max(first, min(out_width, width - left if across > 0 else left + 1))
    count = stop - first
    for plane in range(planes if len(blank) else 0):
        size = out_height * out_width * pixel
        copy_memory(target + plane * size, np.int64(blank.ctypes.data) + plane * (len(blank) // planes), size)
    for x in range(out_width):
        columns[x] = fold(left + across * x, width, mode) * pixel
    for plane in range(planes):
        for y in range(out_height):
            row = fold(top + down * y, height, mode)
            if row < 0:
                continue
            line = source + (plane * height + row) * width * pixel
            out = target + (plane * out_height + y) * out_width * pixel
            run_target, run_source = out + first * pixel, line + (left + across * first) * pixel
            if across > 0:
                copy_memory(run_target, run_source, count * pixel)
            elif pixel == 1 and count >= 8:
                x = 0
                while x < count - 8:
                    _reverse_eight_bytes(run_target + x, run_source - x - 7)
                    x += 8
                _reverse_eight_bytes(run_target + count - 8, run_source - count + 1)
            else:
                _copy_pixels(out, line, columns, first, stop, pixel)
            if mode != _CONSTANT:
                _copy_pixels(out, line, columns, np.int64(0), first, pixel)
                _copy_pixels(out, line, columns, stop, out_width, pixel)


@kernel
def place(jobs: Rows, planes: int, pixel: int, mode: int, blank: Bytes, columns: Rows, out: Bytes) -> None:
    """Crop, pad and flip samples of `planes` planes and `pixel` bytes a pixel, end to end into `out`.

    `blank` is the largest output sample, all fill, or is empty. `columns` is scratch for the widest output.
    """
    target = np.int64(out.ctypes.data)
    for index in range(jobs.shape[1]):
        _place(jobs, index, planes, pixel, mode, blank, target, columns)
        target += planes * pixel * jobs[OUT_HEIGHT, index] * jobs[OUT_WIDTH, index]


@inline
def _value(value: float, scale: Real | None, mean: Real, inverse: Real) -> float:
    if scale is None:
        return value
    return (value * scale - mean) * inverse


@inline
def _convert_plane(
    source: Array, stride: int, out: Array, out_stride: int, count: int, scale: Real | None, mean: Real, inverse: Real
) -> None:
    for index in range(np.uint64(count)):
        out[index * np.uint64(out_stride)] = _value(source[index * np.uint64(stride)], scale, mean, inverse)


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
    staging: Array,
    out_planar: bool,
    scale: Real | None,
    means: Array,
    inverses: Array,
) -> None:
    """Do as `place` does, order the channels, and compute `(value * scale - mean) * inverse` unless `scale` is None.

    `means` and `inverses` repeat the channels' values any whole number of times. `scratch` holds one output sample.
    So does `staging`, from which each is streamed to `out`, unless it is empty.
    """
    channels = planes * pixel // scratch.itemsize
    converted = staging if len(staging) else out
    start = 0
    streamed = np.int64(out.ctypes.data)
    for index in range(jobs.shape[1]):
        _place(jobs, index, planes, pixel, mode, blank, np.int64(scratch.ctypes.data), columns)
        area = jobs[OUT_HEIGHT, index] * jobs[OUT_WIDTH, index]
        if planes == 1 and channels > 1 and not out_planar:
            for offset in range(0, area * channels, len(means)):
                source, target = scratch[offset:], converted[start + offset :]
                for item in range(np.uint64(min(len(means), area * channels - offset))):
                    target[item] = _value(source[item], scale, means[item], inverses[item])
        else:
            stride = channels // planes
            out_stride = 1 if out_planar else channels
            for channel in range(channels):
                source = scratch[channel * area if stride == 1 else channel :]
                target = converted[start + (channel * area if out_stride == 1 else channel) :]
                mean, inverse = means[channel], inverses[channel]
                if stride == 1 and out_stride == 1:
                    _convert_plane(source, 1, target, 1, area, scale, mean, inverse)
                elif stride == 3 and out_stride == 1:
                    _convert_plane(source, 3, target, 1, area, scale, mean, inverse)
                else:
                    _convert_plane(source, stride, target, out_stride, area, scale, mean, inverse)
        if len(staging):
            coming = jobs[SOURCE, min(index + 1, jobs.shape[1] - 1)]
            stream_memory(streamed, np.int64(staging.ctypes.data), area * channels * out.itemsize, coming)
            streamed += area * channels * out.itemsize
        else:
            start += area * channels
    finish_streaming()
