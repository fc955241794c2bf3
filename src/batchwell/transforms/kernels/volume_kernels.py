"""Mirrors samples along any of their axes, and scales and clips their values, each in one pass over memory."""

from __future__ import annotations

import numpy as np

from batchwell._native.arrays import Array, Rows
from batchwell._native.jit import inline, kernel
from batchwell._native.memory_kernels import copy_memory
from batchwell.transforms.kernels import Real

# The rows of `parameters`. A value becomes `(value - SHIFT) * GAIN + OFFSET`, held between LEAST and MOST.
SHIFT, GAIN, OFFSET, LEAST, MOST, NAN = range(6)


@kernel
def flip(values: Array, shape: Rows, block: int, flips: Array, spare: Array) -> None:
    """Mirror flat samples in place, each on the axes that its row of `flips` marks.

    A sample has `shape`, with `block` items at each place. It is first copied to `spare`, which stays in the
    processor's cache, since a loop that exchanges the items of one array does not vectorise.
    """
    last, line, size, item = len(shape) - 1, shape[-1] * block, len(spare), spare.itemsize
    places, steps = np.empty(len(shape), np.int64), np.empty(len(shape), np.int64)
    source, out = np.int64(spare.ctypes.data), np.int64(values.ctypes.data)
    for sample in range(len(flips)):
        start, stride, mirrors = 0, line, flips[sample, last]
        for axis in range(last - 1, -1, -1):
            places[axis], steps[axis] = 0, -stride if flips[sample, axis] else stride
            start += stride * (shape[axis] - 1) if flips[sample, axis] else 0
            stride *= shape[axis]
        if not (start or mirrors):
            continue
        copy_memory(source, out + sample * size * item, size * item)
        for target in range(sample * size, (sample + 1) * size, line):
            if not mirrors:
                copy_memory(out + target * item, source + start * item, line * item)
            elif block == 1:
                for place in range(line):
                    values[np.uint64(target + place)] = spare[np.uint64(start + line - 1 - place)]
            else:
                for place in range(0, line, block):
                    mirrored = start + line - block - place
                    copy_memory(out + (target + place) * item, source + mirrored * item, block * item)
            # The places of the next line count up as an odometer does, which takes no division.
            for axis in range(last - 1, -1, -1):
                places[axis] += 1
                start += steps[axis]
                if places[axis] < shape[axis]:
                    break
                places[axis] = 0
                start -= steps[axis] * shape[axis]


@inline
def _clipped(value: Real, shift: Real, gain: Real, offset: Real, least: Real, most: Real, nan: Real) -> Real:
    mapped = (value - shift) * gain + offset
    # NaN fails each comparison.
    mapped = least if mapped < least else mapped
    mapped = most if mapped > most else mapped
    return mapped if mapped == mapped else nan


@kernel
def clip(source: Array, scale: Real, parameters: Array, run: int, out: Array) -> None:
    """Multiply flat values by `scale`, and clip them into `out`. Each `run` has the next column of `parameters`."""
    real, columns = out.dtype.type, parameters.shape[1]
    shifts, gains, offsets = parameters[SHIFT], parameters[GAIN], parameters[OFFSET]
    leasts, mosts, nans = parameters[LEAST], parameters[MOST], parameters[NAN]
    for start in range(0, len(source), run * columns):
        if run == 1:
            values, target = source[start:], out[start:]
            for i in range(np.uint64(min(columns, len(values)))):
                value = real(values[i] * scale)
                target[i] = _clipped(value, shifts[i], gains[i], offsets[i], leasts[i], mosts[i], nans[i])
            continue
        for column in range(columns):
            values, target = source[start + column * run :], out[start + column * run :]
            shift, gain, offset = shifts[column], gains[column], offsets[column]
            least, most, nan = leasts[column], mosts[column], nans[column]
            for i in range(np.uint64(min(run, len(values)))):
                target[i] = _clipped(real(values[i] * scale), shift, gain, offset, least, most, nan)
