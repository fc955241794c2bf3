"""Computes mel spectrograms. Sixteen frames go through one FFT side by side, so every operation is on whole vectors.

A point of the FFT is 16 floats: the real parts are eight even frames, and the imaginary parts the odd frames after
them. The FFT decimates in frequency, in place, and leaves its bins in digit-reversed order.
"""

from __future__ import annotations

from typing import Any, TypeAlias

import numpy as np

from batchwell._native.arrays import Array, Rows
from batchwell._native.jit import inline, kernel, subroutine
from batchwell._native.vector_kernels import empty, lanes, load, multiply_add, store, transpose

# The real and the imaginary parts of eight numbers.
Complex: TypeAlias = tuple[Any, Any]

FRAMES, _PAIRS = 16, 8
_ONE, _LN_2 = np.float32(1), np.float32(np.log(2))
_BITS_OF_ROOT_HALF = np.float32(0.5**0.5).view(np.int32)
_COS_1, _COS_2 = np.cos([0.4 * np.pi, 0.8 * np.pi]).astype(np.float32)
_SIN_1, _SIN_2 = np.sin([0.4 * np.pi, 0.8 * np.pi]).astype(np.float32)


@inline
def _zero() -> Complex:
    # To add -0 changes no number, so the compiler turns a multiply-add to it into a plain product.
    return lanes(np.float32(-0.0), _PAIRS), lanes(np.float32(-0.0), _PAIRS)


@inline
def _get(points: Array, place: int) -> Complex:
    like = _zero()[0]
    return load(points, place * FRAMES, like), load(points, place * FRAMES + _PAIRS, like)


@inline
def _put(points: Array, place: int, value: Complex) -> None:
    store(points, place * FRAMES, value[0])
    store(points, place * FRAMES + _PAIRS, value[1])


@inline
def _add(total: Complex, scale: Any, value: Complex) -> Complex:
    """Return `total + scale * value`."""
    return multiply_add(value[0], scale, total[0]), multiply_add(value[1], scale, total[1])


@inline
def _add_i(total: Complex, scale: Any, value: Complex) -> Complex:
    """Return `total + 1j * scale * value`."""
    return multiply_add(value[1], -scale, total[0]), multiply_add(value[0], scale, total[1])


@inline
def _add_turned(total: Complex, roots: Array, power: int, value: Complex) -> Complex:
    """Return `total + roots[power] * value`."""
    return _add_i(_add(total, roots[np.uint64(power), 0], value), roots[np.uint64(power), 1], value)


@inline
def _butterfly_4(points: Array, first: int, gap: int, roots: Array, turn: int) -> None:
    x_0 = _get(points, first)
    x_1 = _get(points, first + gap)
    x_2 = _get(points, first + 2 * gap)
    x_3 = _get(points, first + 3 * gap)
    sum_02 = _add(x_0, _ONE, x_2)
    difference_02 = _add(x_0, -_ONE, x_2)
    sum_13 = _add(x_1, _ONE, x_3)
    difference_13 = _add(x_1, -_ONE, x_3)
    _put(points, first, _add(sum_02, _ONE, sum_13))
    _put(points, first + gap, _add_turned(_zero(), roots, turn, _add_i(difference_02, -_ONE, difference_13)))
    _put(points, first + 2 * gap, _add_turned(_zero(), roots, 2 * turn, _add(sum_02, -_ONE, sum_13)))
    _put(points, first + 3 * gap, _add_turned(_zero(), roots, 3 * turn, _add_i(difference_02, _ONE, difference_13)))


@inline
def _butterfly_5(points: Array, first: int, gap: int, roots: Array, turn: int) -> None:
    x_0 = _get(points, first)
    x_1 = _get(points, first + gap)
    x_2 = _get(points, first + 2 * gap)
    x_3, x_4 = _get(points, first + 3 * gap), _get(points, first + 4 * gap)
    sum_14 = _add(x_1, _ONE, x_4)
    difference_14 = _add(x_1, -_ONE, x_4)
    sum_23 = _add(x_2, _ONE, x_3)
    difference_23 = _add(x_2, -_ONE, x_3)
    _put(points, first, _add(_add(x_0, _ONE, sum_14), _ONE, sum_23))
    even = _add(_add(x_0, _COS_1, sum_14), _COS_2, sum_23)
    odd = _add(_add(_zero(), _SIN_1, difference_14), _SIN_2, difference_23)
    _put(points, first + gap, _add_turned(_zero(), roots, turn, _add_i(even, -_ONE, odd)))
    _put(points, first + 4 * gap, _add_turned(_zero(), roots, 4 * turn, _add_i(even, _ONE, odd)))
    even = _add(_add(x_0, _COS_2, sum_14), _COS_1, sum_23)
    odd = _add(_add(_zero(), _SIN_2, difference_14), -_SIN_1, difference_23)
    _put(points, first + 2 * gap, _add_turned(_zero(), roots, 2 * turn, _add_i(even, -_ONE, odd)))
    _put(points, first + 3 * gap, _add_turned(_zero(), roots, 3 * turn, _add_i(even, _ONE, odd)))


@inline
def _butterfly(points: Array, first: int, gap: int, roots: Array, turn: int, radix: int, scratch: Array) -> None:
    """Do a butterfly of any radix as a plain DFT, on the points that lie `gap` apart from `first`."""
    size = len(roots)
    for place in range(radix):
        _put(scratch, place, _get(points, first + place * gap))
    for frequency in range(radix):
        total = _zero()
        power = frequency * turn
        step = frequency * (size // radix)
        for place in range(radix):
            total = _add_turned(total, roots, power, _get(scratch, place))
            power += step - size if power + step >= size else step
        _put(points, first + frequency * gap, total)


@subroutine
def _fft(points: Array, radices: Rows, roots: Array, scratch: Array) -> None:
    size = span = len(roots)
    for radix in radices:
        gap, stride = span // radix, size // span
        for first in range(0, size, span):
            for offset in range(gap):
                if radix == 4:
                    _butterfly_4(points, first + offset, gap, roots, offset * stride)
                elif radix == 5:
                    _butterfly_5(points, first + offset, gap, roots, offset * stride)
                else:
                    _butterfly(points, first + offset, gap, roots, offset * stride, radix, scratch)
        span = gap


@subroutine
def _magnitudes(points: Array, places: Rows, exponent: float, scratch: Array, spectra: Array) -> None:
    """Separate the two real frames of each FFT, and set `spectra` to their magnitudes to the power `exponent`."""
    size = len(places)
    half = np.float32(0.5)
    count = len(spectra)
    imaginary_parts = scratch[:count]
    for frequency in range(count // FRAMES):
        ahead = _add(_zero(), half, _get(points, places[frequency]))
        behind = _get(points, places[size - frequency if frequency else 0])
        _put(spectra, frequency, _add(ahead, half, behind))
        real, imaginary = _add(ahead, -half, behind)
        _put(imaginary_parts, frequency, (imaginary, real))
    for index in range(count):
        spectra[index] = spectra[index] * spectra[index] + imaginary_parts[index] * imaginary_parts[index]
    if exponent == 1:
        for index in range(count):
            spectra[index] = np.sqrt(spectra[index])
    elif exponent != 2:
        for index in range(count):
            spectra[index] **= np.float32(exponent / 2)


@kernel
def mel_spectrogram(
    sound: Array,
    hop: int,
    window: Array,
    radices: Rows,
    roots: Array,
    places: Rows,
    exponent: float,
    filters: Array,
    bands: Rows,
    out: Array,
) -> None:
    """Fill `out`, of (frames, mels). Frame `k` is `window` times the samples from `k * hop` on.

    `sound` reaches 8 samples past its frames, of which there are a multiple of FRAMES. `radices` are the factors of
    the FFT's size, `roots` has its roots of unity, and bin `k` ends up at `places[k]`. The filter `filters[mel]` is
    zero outside the bins from `bands[mel, 0]` up to `bands[mel, 1]`.
    """
    size = len(window)
    mels, bins = filters.shape
    zero = lanes(np.float32(-0.0), FRAMES)
    points = empty((size + _PAIRS) * FRAMES, np.float32)
    scratch = empty(size * FRAMES, np.float32)
    spectra, energies = empty(bins * FRAMES, np.float32), empty(mels * FRAMES, np.float32)
    for first in range(0, len(out), FRAMES):
        for place in range(0, size, _PAIRS):
            transpose(sound, first * hop + place, 2 * hop, points, place * FRAMES, FRAMES)
            transpose(sound, (first + 1) * hop + place, 2 * hop, points, place * FRAMES + _PAIRS, FRAMES)
        for place in range(size):
            _put(points, place, _add(_zero(), window[place], _get(points, place)))
        _fft(points, radices, roots, scratch)
        _magnitudes(points, places, exponent, scratch, spectra)
        for mel in range(mels):
            total = lanes(np.float32(0), FRAMES)
            for frequency in range(bands[mel, 0], bands[mel, 1]):
                total = multiply_add(load(spectra, frequency * FRAMES, zero), filters[mel, frequency], total)
            store(energies, mel * FRAMES, total)
        for frame in range(min(FRAMES, len(out) - first)):
            row, lane = out[first + frame], energies[frame // 2 + frame % 2 * _PAIRS :]
            for mel in range(mels):
                row[mel] = lane[np.uint64(mel * FRAMES)]


@kernel
def scaled_log(values: Array, floor: float, scale: float, offset: float) -> None:
    """Replace each float32 with `scale * ln(max(value, floor)) + offset`. `floor` is a positive normal number.

    A call of `log` would not be vectorised. So a value is split into a power of 2 and a factor near 1, and the
    logarithm of that is four terms of the series of artanh.
    """
    least, gain, shift = np.float32(floor), np.float32(scale), np.float32(offset)
    for index in range(len(values)):
        value = least if values[index] < least else values[index]
        bits = np.float32(value).view(np.int32)
        exponent = np.int32(bits - _BITS_OF_ROOT_HALF) >> 23
        factor = np.int32(bits - (exponent << 23)).view(np.float32)
        ratio = (factor - _ONE) / (factor + _ONE)
        square = ratio * ratio
        series = np.float32(2) + square * (
            np.float32(2 / 3) + square * (np.float32(2 / 5) + square * np.float32(2 / 7))
        )
        logarithm = ratio * series + np.float32(np.int32(exponent)) * _LN_2
        values[index] = gain * logarithm + shift if value < np.float32(np.inf) else value
