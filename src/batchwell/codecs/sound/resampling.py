"""Changes the rate of a sound with polyphase filters, so that any span equals that slice of the whole result."""

from __future__ import annotations

import functools
import math

import numpy as np

from batchwell._native.arrays import Array, ceil_div
from batchwell.codecs.sound import sound_kernels
from batchwell.codecs.sound.sound_kernels import LANES, PERIODS

# The filter is a sinc under a Kaiser window, close to soxr's "HQ". Its cutoff is a share of the lower Nyquist
# frequency, and it reaches this many samples of the lower rate to each side.
_CUTOFF, _REACH, _KAISER_BETA = 0.95625, 93, 12.3
# On the way to 1.5 times the new rate, only what lies above that rate can alias, so a short filter is enough.
_FIRST_STAGE_REACH = 13
_MOST_WEIGHTS = 1 << 24


def _low_pass(distances: Array, reach: float, cutoff: float) -> Array:
    window = np.i0(_KAISER_BETA * np.sqrt(np.maximum(1 - (distances / reach) ** 2, 0))) / np.i0(_KAISER_BETA)
    return np.where(np.abs(distances) < reach, cutoff * np.sinc(cutoff * distances) * window, 0)


class _Stage:
    """One polyphase filter. Output `k` lies at input `k * old_rate / new_rate`.

    The pattern of weights repeats with a period of `down` inputs and `up` outputs. Whole periods are computed, counted
    from the start of the sound, so an output is the same sum in whichever span it is asked for.
    """

    def __init__(self, old_rate: int, new_rate: int, cutoff: float, reach: float) -> None:
        up = new_rate // math.gcd(old_rate, new_rate)
        # A short period is repeated until it fills whole vectors.
        self._up = math.lcm(up, LANES) if up < 4 * LANES else up
        self._down = self._up * old_rate // new_rate
        step = old_rate / new_rate
        reach = reach * max(step, 1)
        groups = ceil_div(self._up, LANES)
        taps = math.ceil(2 * reach + (LANES - 1) * step) + 1
        if groups * taps * LANES > _MOST_WEIGHTS:
            raise ValueError("the filter would be too long")
        # Places are counted in whole parts of an input, so that a weight is the same in any lane that needs it.
        places = np.arange(groups * LANES).reshape(groups, 1, LANES) * self._down
        firsts = np.ceil(places[:, 0, 0] / self._up - reach).astype(np.int64)
        distances = ((firsts[:, None, None] + np.arange(taps)[:, None]) * self._up - places) / self._up
        self._weights = _low_pass(distances, reach, cutoff / max(step, 1)).astype(np.float32)
        self._starts, self._first_input, self._last_reach = firsts - firsts[0], int(firsts[0]), int(firsts[-1]) + taps

    def _periods(self, outputs: range) -> tuple[int, int]:
        first = outputs.start // self._up
        return first, ceil_div(ceil_div(outputs.stop, self._up) - first, PERIODS) * PERIODS

    def inputs_for(self, outputs: range) -> range:
        first, count = self._periods(outputs)
        return range(first * self._down + self._first_input, (first + count - 1) * self._down + self._last_reach)

    def resample(self, inputs: Array, outputs: range) -> Array:
        assert len(inputs) == len(self.inputs_for(outputs))
        first, count = self._periods(outputs)
        out = np.empty(count * self._up + LANES, np.float32)
        sound_kernels.resample(inputs, self._weights, self._starts, self._up, self._down, count, out)
        return out[outputs.start - first * self._up :][: len(outputs)]


class Resampler:
    """Resamples from `old_rate` to `new_rate`. The sharp filter costs less at a low rate, so a large drop takes two.

    Raises:
        ValueError: The rates have so small a common divisor that the weights would take too much memory.
    """

    def __init__(self, old_rate: int, new_rate: int) -> None:
        middle_rate = new_rate * 3 // 2 if old_rate >= 2 * new_rate and new_rate % 2 == 0 else old_rate
        self._first = None if middle_rate == old_rate else _Stage(old_rate, middle_rate, 1.0, _FIRST_STAGE_REACH)
        self._last = _Stage(middle_rate, new_rate, _CUTOFF, _REACH)

    def inputs_for(self, outputs: range) -> range:
        """Return the inputs from which some outputs are made. Those outside the sound are to be zeros."""
        inputs = self._last.inputs_for(outputs)
        return self._first.inputs_for(inputs) if self._first else inputs

    def resample(self, inputs: Array, outputs: range) -> Array:
        """Return some outputs, given the float32 values of their `inputs_for`."""
        if self._first:
            inputs = self._first.resample(inputs, self._last.inputs_for(outputs))
        return self._last.resample(inputs, outputs)


resampler_for = functools.lru_cache(maxsize=16)(Resampler)
