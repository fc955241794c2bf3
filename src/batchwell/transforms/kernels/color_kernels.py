"""Changes the colours of one or three planes, in place.

`white` is 255 for uint8 and 1 for floats, in the float type to compute in. As in torchvision, uint8 rounds down.
"""

from __future__ import annotations

import numpy as np

from batchwell._native.arrays import Array
from batchwell._native.jit import inline, kernel, subroutine, unrolled
from batchwell._native.vector_kernels import empty
from batchwell.transforms.kernels import Real
from batchwell.transforms.kernels.image_kernels import (
    flat_view,
    holds_integers,
    image_at,
    merge_planes,
    split_planes,
)

# Floats in 0..1 times this, rounded down, give each of the 256 levels an equal share.
_LEVELS = 255.999


@inline
def _clamp(value: Real, top: Real) -> Real:
    """Limit a value to 0..top, keeping NaN."""
    value = type(top)(0) if value < 0 else value
    return top if value > top else value


@inline
def _grey(planes: Array, pixel: int, unit: Real) -> Real:
    real = type(unit)
    grey = real(planes[0, pixel]) * real(0.2989) + real(planes[1, pixel]) * real(0.587)
    grey += real(planes[2, pixel]) * real(0.114)
    return np.trunc(grey) if holds_integers(planes) else grey


@subroutine
def mean_grey(planes: Array, white: Real) -> Real:
    """Return the mean of the image in grey."""
    pixels = planes.shape[1]
    total, whole_total = 0.0, np.int64(0)
    for pixel in range(pixels):
        grey = _grey(planes, pixel, white) if len(planes) == 3 else type(white)(planes[0, pixel])
        if holds_integers(planes):  # Unlike a sum of floats, this vectorises.
            whole_total += np.int32(grey)
        else:
            total += grey
    return type(white)((total + whole_total) / pixels)


@subroutine
def blend_with_grey(planes: Array, factor: Real, grey: Real, white: Real) -> None:
    """Scale each value's distance from `grey`: from black for brightness, and from the mean for contrast."""
    real = type(white)
    rest = grey * (real(1) - factor)
    flat = flat_view(planes)
    for place in range(len(flat)):
        flat[place] = _clamp(real(flat[place]) * factor + rest, white)


@subroutine
def saturate(planes: Array, factor: Real, white: Real) -> None:
    real = type(white)
    for pixel in range(planes.shape[1] if len(planes) == 3 else 0):
        rest = _grey(planes, pixel, white) * (real(1) - factor)
        red, green, blue = real(planes[0, pixel]), real(planes[1, pixel]), real(planes[2, pixel])
        planes[0, pixel] = _clamp(red * factor + rest, white)
        planes[1, pixel] = _clamp(green * factor + rest, white)
        planes[2, pixel] = _clamp(blue * factor + rest, white)


@inline
def _dip(hue: Real, channel_hue: Real) -> Real:
    """Return how far a channel lies from the largest towards the smallest. Hues are in sixths of a turn."""
    real = type(hue)
    apart = hue - real(channel_hue)
    apart = abs(apart - real(6) * np.rint(apart * real(1 / 6)))
    return _clamp(apart - real(1), real(1))


@subroutine
def turn_hue(planes: Array, turns: Real, white: Real) -> None:
    real = type(white)
    gain = real(_LEVELS / 255 if holds_integers(planes) else 1)
    for pixel in range(planes.shape[1] if len(planes) == 3 else 0):
        red, green, blue = real(planes[0, pixel]), real(planes[1, pixel]), real(planes[2, pixel])
        most = red if red > green else green
        most = most if most > blue else blue
        least = red if red < green else green
        spread = most - (least if least < blue else blue)
        lean = green - blue if most == red else blue - red if most == green else red - green
        hue = real(0) if most == red else real(2) if most == green else real(4)
        hue += lean / (spread if spread > 0 else real(1)) + real(6) * turns
        planes[0, pixel] = (most - spread * _dip(hue, 0.0)) * gain
        planes[1, pixel] = (most - spread * _dip(hue, 2.0)) * gain
        planes[2, pixel] = (most - spread * _dip(hue, 4.0)) * gain


@subroutine
def sharpen(planes: Array, height: int, width: int, factor: Real, white: Real) -> None:
    """Blend with a 3 x 3 blur. The outermost pixels stay."""
    if height < 3 or width < 3:
        return
    real = type(white)
    # One long loop over all inner rows vectorises better than one for each. The edge columns are put back after.
    count = (height - 2) * width
    columns = empty(count, real)
    original = empty(count, planes.dtype)
    for channel in range(len(planes)):
        above, middle, below = planes[channel], planes[channel, width:], planes[channel, 2 * width :]
        for pixel in range(count):
            original[pixel] = middle[pixel]
            columns[pixel] = real(above[pixel]) + real(middle[pixel]) + real(below[pixel])
        for pixel in range(count - 2):
            here, beyond = np.uint64(pixel + 1), np.uint64(pixel + 2)
            value = real(middle[here])
            blurred = (columns[pixel] + columns[here] + columns[beyond] + real(4) * value) * real(1 / 13)
            blurred = np.rint(blurred) if holds_integers(planes) else blurred
            middle[here] = _clamp(value + (blurred - value) * (real(1) - factor), white)
        for pixel in range(0, count, width):
            middle[pixel], middle[pixel + width - 1] = original[pixel], original[pixel + width - 1]


@subroutine
def posterize(planes: Array, bits: Real, white: Real) -> None:
    real = type(white)
    levels = real(1 << np.int64(bits))
    density = levels / real(256) if holds_integers(planes) else levels
    gap = real(1) / density
    flat = flat_view(planes)
    for place in range(len(flat)):
        flat[place] = _clamp(np.floor(real(flat[place]) * density), levels - real(1)) * gap


@subroutine
def solarize(planes: Array, share: Real, white: Real) -> None:
    """Invert the values from `share` of white upwards."""
    threshold = share * white
    flat = flat_view(planes)
    for place in range(len(flat)):
        value = type(white)(flat[place])
        flat[place] = white - value if value >= threshold else value


@subroutine
def brighten_shadows(planes: Array, levels: Real, white: Real) -> None:
    """Add some of the 255 grey levels to the values below mid-grey."""
    real = type(white)
    gain, middle = levels * white / real(255), white / real(2)
    flat = flat_view(planes)
    for place in range(len(flat)):
        value = real(flat[place])
        flat[place] = _clamp(value + gain, white) if value < middle else value


@subroutine
def permute_channels(planes: Array, order: np.int64) -> None:
    """Put three planes in one of their six orders, by Fisher and Yates's two swaps."""
    for last in range(1, len(planes)):
        first, second = planes[last], planes[order % (last + 1)]
        for pixel in range(len(first)):
            first[pixel], second[pixel] = second[pixel], first[pixel]


@subroutine
def stretch_contrast(planes: Array, white: Real) -> None:
    """Map each plane's range onto 0..white, as `autocontrast` does."""
    real = type(white)
    for channel in range(len(planes)):
        plane = planes[channel]
        least = most = plane[0]
        for pixel in range(len(plane)):
            least = plane[pixel] if plane[pixel] < least else least
            most = plane[pixel] if plane[pixel] > most else most
        share = (real(most) - real(least)) * (real(1) / white)
        for pixel in range(len(plane) if most > least else 0):
            plane[pixel] = _clamp((real(plane[pixel]) - real(least)) / share, white)


@inline
def _level(planes: Array, channel: int, pixel: int, white: Real) -> np.uint8:
    """Return a value's level from 0 to 255, even if it is NaN or out of range."""
    if holds_integers(planes):
        return np.uint8(planes[channel, pixel])
    level = type(white)(planes[channel, pixel]) * type(white)(_LEVELS)
    return np.uint8(min(level, 255) if level > 0 else 0)


@unrolled
def _count_levels(planes: Array, channel: int, white: Real, counts: Array) -> None:
    for pixel in range(planes.shape[1]):
        counts[_level(planes, channel, pixel, white)] += 1


@unrolled
def _replace_levels(planes: Array, channel: int, white: Real, results: Array) -> None:
    for pixel in range(planes.shape[1]):
        planes[channel, pixel] = results[_level(planes, channel, pixel, white)]


@subroutine
def equalize(planes: Array, white: Real) -> None:
    pixels = planes.shape[1]
    counts, results = empty(256, np.int64), empty(256, planes.dtype)
    level_size = type(white)(1 if holds_integers(planes) else 1 / 255)
    for channel in range(len(planes)):
        for level in range(256):
            counts[level] = 0
        _count_levels(planes, channel, white, counts)
        brightest = 255
        while counts[brightest] == 0:
            brightest -= 1
        per_level = (pixels - counts[brightest]) // 255
        darker = per_level // 2
        for level in range(256):
            results[level] = type(white)(min(darker // per_level, 255) if per_level else level) * level_size
            darker += counts[level]
        _replace_levels(planes, channel, white, results)


@kernel
def to_grey(table: Array, out_table: Array, like: Array, channels_last: bool, count: int, unit: Real) -> None:
    """Write each image's grey to every channel of its output, which may be the image itself."""
    for index in range(count):
        image, out = image_at(table, like, index)[0], image_at(out_table, like, index)[0]
        planes = split_planes(image) if channels_last else image
        interleaved = channels_last and len(out) > 1
        greys = empty(out.shape, out.dtype) if interleaved else out
        for pixel in range(planes.shape[1]):
            greys[0, pixel] = _grey(planes, pixel, unit) if len(planes) == 3 else planes[0, pixel]
        for channel in range(1, len(out)):
            for pixel in range(planes.shape[1]):
                greys[channel, pixel] = greys[0, pixel]
        if interleaved:
            merge_planes(greys, out)
