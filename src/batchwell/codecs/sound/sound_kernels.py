"""Mixes the channels of a sound, and resamples it."""

from __future__ import annotations

import numpy as np

from batchwell._native.arrays import Array
from batchwell._native.jit import kernel
from batchwell._native.vector_kernels import lanes, load, multiply_add, store

# This many neighbouring outputs are summed side by side, in each of this many periods. More would spill on AVX2.
LANES, PERIODS = 16, 6


@kernel
def mix_down(samples: Array, channels: int, scale: float, out: Array) -> None:
    """Set `out` to `scale` times the sum of the channels, which are interleaved in `samples`."""
    gain = np.float32(scale)
    # A loop is vectorised only if its stride is a constant.
    if channels == 1:
        for step in range(len(out)):
            out[step] = np.float32(samples[step]) * gain
    elif channels == 2:
        for step in range(len(out)):
            at = np.uint64(2 * step)
            out[step] = (np.float32(samples[at]) + np.float32(samples[at + np.uint64(1)])) * gain
    else:
        for step in range(len(out)):
            total = np.float32(0)
            for channel in range(channels):
                total += np.float32(samples[step * channels + channel])
            out[step] = total * gain


@kernel
def resample(source: Array, weights: Array, starts: Array, up: int, down: int, periods: int, out: Array) -> None:
    """Make `up` outputs of each `down` inputs, for a multiple of PERIODS periods.

    Output `LANES * group + lane` of a period is the sum over `tap` of `weights[group, tap, lane]` times the input
    `starts[group] + tap`. The last group may reach into the next period, so `out` has LANES to spare.
    """
    groups, taps, _ = weights.shape
    zero = lanes(np.float32(0), LANES)
    for group in range(groups):
        for period in range(0, periods, PERIODS):
            inputs, outputs = source[period * down + starts[group] :], period * up + group * LANES
            sum_0 = sum_1 = sum_2 = sum_3 = sum_4 = sum_5 = zero
            for tap in range(taps):
                # Numba would check a signed index for counting from the end.
                at, stride = np.uint64(tap), np.uint64(down)
                weight = load(weights, (group * taps + tap) * LANES, zero)
                sum_0 = multiply_add(weight, inputs[at], sum_0)
                sum_1 = multiply_add(weight, inputs[at + stride], sum_1)
                sum_2 = multiply_add(weight, inputs[at + np.uint64(2) * stride], sum_2)
                sum_3 = multiply_add(weight, inputs[at + np.uint64(3) * stride], sum_3)
                sum_4 = multiply_add(weight, inputs[at + np.uint64(4) * stride], sum_4)
                sum_5 = multiply_add(weight, inputs[at + np.uint64(5) * stride], sum_5)
            store(out, outputs, sum_0)
            store(out, outputs + up, sum_1)
            store(out, outputs + 2 * up, sum_2)
            store(out, outputs + 3 * up, sum_3)
            store(out, outputs + 4 * up, sum_4)
            store(out, outputs + 5 * up, sum_5)
