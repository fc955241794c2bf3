"""Resizes by separable filters, eight output rows at a time.

The rows are blended from source rows and then transposed, so that blending columns works on whole vectors too, whatever
the number of channels. Everything stays in the first-level cache.
"""

from __future__ import annotations

import math

import numpy as np

from batchwell._native.arrays import Array, Bytes, Rows
from batchwell._native.jit import brief_kernel, inline, kernel, subroutine, unrolled
from batchwell._native.vector_kernels import Vector, empty, lanes, load, multiply_add, store, transpose
from batchwell.transforms.kernels import ATTEMPTS, JOB_SIZE, LENGTH, ORIGIN, RESIZED, START, STEP, Real

_GROUP = 8
_WIDE = 32


@brief_kernel
def draw_windows(draws: Array, scale: tuple[float, float], ratio: tuple[float, float], jobs: Rows) -> None:
    """Narrow each job from the whole image to torchvision's random window, from `2 * ATTEMPTS + 2` draws."""
    least, most = math.log(ratio[0]), math.log(ratio[1])
    for index in range(len(jobs)):
        full_height, full_width = jobs[index, 0, LENGTH], jobs[index, 1, LENGTH]
        for attempt in range(ATTEMPTS):
            area = full_height * full_width * (scale[0] + (scale[1] - scale[0]) * draws[index, 2 * attempt + 2])
            aspect = math.exp(least + (most - least) * draws[index, 2 * attempt + 3])
            down = round(math.sqrt(area / aspect))
            across = round(math.sqrt(area * aspect))
            if 0 < down <= full_height and 0 < across <= full_width:
                top = int(draws[index, 0] * (full_height - down + 1))
                left = int(draws[index, 1] * (full_width - across + 1))
                break
        else:
            down, across = full_height, full_width
            if full_width / full_height < ratio[0]:
                down = max(1, round(across / ratio[0]))
            elif full_width / full_height > ratio[1]:
                across = max(1, round(down * ratio[1]))
            top, left = (full_height - down) // 2, (full_width - across) // 2
        jobs[index, 0, START], jobs[index, 0, LENGTH] = top, down
        jobs[index, 1, START], jobs[index, 1, LENGTH] = left, across


@inline
def _find_nearest(job: Rows, centre: float, as_pillow: bool, sources: Rows) -> None:
    """Find the source pixel of each place on one axis. The arithmetic of torch or Pillow decides on a pixel's edge."""
    origin, step, last = job[ORIGIN], job[STEP], job[LENGTH] - 1
    if as_pillow:
        scale = job[LENGTH] / job[RESIZED]
        coordinate = centre * scale
        for resized in range(max(origin, origin + (len(sources) - 1) * step) + 1):
            place = (resized - origin) * step
            if 0 <= place < len(sources):
                sources[place] = job[START] + min(int(coordinate), last)
            coordinate += scale
    else:
        single_scale = np.float32(job[LENGTH]) / np.float32(job[RESIZED])
        for place in range(len(sources)):
            sources[place] = job[START] + min(int(np.float32(origin + place * step + centre) * single_scale), last)


@unrolled
def _pick_row(source: Bytes, columns: Array, out: Bytes) -> None:
    for byte in range(len(columns)):
        out[byte] = source[columns[byte]]


@kernel
def pick(source: Bytes, pixel: int, jobs: Rows, centre: float, as_pillow: bool, out: Bytes) -> None:
    """Resize by nearest neighbours. Both arrays are (samples, planes, height, width * `pixel` bytes)."""
    columns = empty(out.shape[3], np.uint64)
    down = empty(out.shape[2], np.int64)
    across = empty(out.shape[3] // pixel, np.int64)
    for index in range(len(out)):
        _find_nearest(jobs[index, 0], centre, as_pillow, down)
        _find_nearest(jobs[index, 1], centre, as_pillow, across)
        for place in range(len(across)):
            for byte in range(pixel):
                columns[place * pixel + byte] = across[place] * pixel + byte
        for plane in range(out.shape[1]):
            for place in range(out.shape[2]):
                _pick_row(source[index, plane, down[place]], columns, out[index, plane, place])


@inline
def _filter(distance: float, cubic: bool, antialias: bool) -> float:
    if not cubic:
        return max(0.0, 1.0 - distance)
    a = -0.5 if antialias else -0.75
    if distance < 1.0:
        return ((a + 2.0) * distance - (a + 3.0)) * distance * distance + 1.0
    return (((distance - 5.0) * distance + 8.0) * distance - 4.0) * a if distance < 2.0 else 0.0


@inline
def _only_copies(job: Rows, factor: int, pad: int) -> bool:
    """Tell whether a job takes the source's pixels along its axis as they are, and in their order."""
    return job[LENGTH] == job[RESIZED] * factor and (job[START] + pad) % factor == 0 and job[STEP] == 1  # type: ignore[no-any-return]


@subroutine
def _weigh(
    job: Rows, factor: int, pad: int, cubic: bool, antialias: bool, taps: Rows, weights: Array
) -> tuple[int, int]:
    """Fill in the first source pixel, the number of them and their weights for each output place along one axis.

    The source is the image padded in front by `pad` and shrunk by `factor`. Return the range of pixels in use.
    """
    start = (job[START] + pad) / factor
    low, high = int(start), (job[START] + pad + job[LENGTH] + factor - 1) // factor
    scale = job[LENGTH] / factor / job[RESIZED]
    # The decoder's scaling has blurred the image already, by as much as this takes off the filter's variance.
    blurred = 0.5 if factor > 1 else 0.0
    stretch = math.sqrt(max(scale * scale - blurred, 1.0)) if antialias else 1.0
    reach = stretch * (2.0 if cubic and not _only_copies(job, factor, pad) else 1.0)
    squeeze = 1.0 / stretch
    lowest, highest = high, low
    for place in range(len(taps)):
        centre = start + (job[ORIGIN] + place * job[STEP] + 0.5) * scale - 0.5
        # Only the pixels strictly within reach have weight.
        before = math.floor(centre - reach) + 1
        after = math.ceil(centre + reach)
        first = min(max(before, low), high - 1)
        stop = max(min(after, high), first + 1)
        if antialias:
            before, after = first, stop
        total = 0.0
        for tap in range(weights.shape[1]):
            weights[place, tap] = 0
        # Without antialiasing the edge pixel stands in for those beyond it. With it, they are left out.
        for pixel in range(before, after):
            weight = _filter(abs(pixel - centre) * squeeze, cubic, antialias)
            weights[place, min(max(pixel, first), stop - 1) - first] += weight
            total += weight
        total = 1.0 / total
        for tap in range(stop - first):
            weights[place, tap] *= total
        taps[place, 0], taps[place, 1] = first, stop - first
        lowest, highest = min(lowest, first), max(highest, stop)
    return lowest, highest


@inline
def _blend(source: Array, start: int, stride: int, count: int, weights: Array, place: int, zeros: Vector) -> Vector:
    """Return the weighted sum of `count` vectors that lie `stride` apart. `zeros` gives their type."""
    # The loop is written so that LLVM cannot count the passes, as unrolling so few costs more than it saves.
    total = zeros
    stop = start + count * stride
    tap = np.uint64(0)
    while True:
        total = multiply_add(load(source, start, zeros), weights[np.uint64(place), tap], total)
        start, tap = start + stride, tap + np.uint64(1)
        if start == stop:
            return total  # type: ignore[no-any-return]


@inline
def _blend_colours(scratch: Array, start: int, to: int, count: int, weights: Array, place: int, zeros: Vector) -> None:
    """Do as `_blend` does for three channels at once, which share their weights."""
    red = green = blue = zeros
    stop, tap = start + count * 3 * _GROUP, np.uint64(0)
    while start != stop:
        weight = weights[np.uint64(place), tap]
        red = multiply_add(load(scratch, start, zeros), weight, red)
        green = multiply_add(load(scratch, start + _GROUP, zeros), weight, green)
        blue = multiply_add(load(scratch, start + 2 * _GROUP, zeros), weight, blue)
        start, tap = start + 3 * _GROUP, tap + np.uint64(1)
    store(scratch, to, red)
    store(scratch, to + _GROUP, green)
    store(scratch, to + 2 * _GROUP, blue)


@inline
def _max_taps(jobs: Rows, axis: int, factor: int) -> int:
    """Return a bound on the number of taps of any output place."""
    most = 0
    for index in range(len(jobs)):
        most = max(most, 4 * jobs[index, axis, LENGTH] // (jobs[index, axis, RESIZED] * factor))
    return max(most, 4) + 3


@subroutine
def _resample_both_axes(
    source: Array,
    channels: int,
    shrunk: tuple[int, int, int],
    jobs: Rows,
    cubic: bool,
    antialias: bool,
    zero: Real | np.float32,
    out: Array,
) -> None:
    factor, top, left = shrunk
    planes, height, length = out.shape[1], out.shape[2], out.shape[3]
    stride = source.shape[3]
    down = empty((height, 2), np.int64)
    across = empty((length // channels, 2), np.int64)
    down_weights = empty((height, _max_taps(jobs, 0, factor)), type(zero))
    across_weights = empty((len(across), _max_taps(jobs, 1, factor)), type(zero))
    # The pitch is an odd multiple of the group, so that the rows do not compete for the same cache lines.
    pitch = (max(stride, length) + _GROUP) // _GROUP * _GROUP | _GROUP
    scratch = empty(3 * (_GROUP * pitch + _GROUP), type(zero))
    for item in range(len(scratch)):
        scratch[item] = zero
    # `scratch` has three parts, each on a vector's boundary.
    rows = -np.int64(scratch.ctypes.data) // scratch.itemsize % _GROUP
    columns, blended = rows + _GROUP * pitch, rows + 2 * _GROUP * pitch
    single, narrow, wide = lanes(zero, 1), lanes(zero, _GROUP), lanes(zero, _WIDE)

    for index in range(len(out)):
        _weigh(jobs[index, 0], factor, top, cubic, antialias, down, down_weights)
        lowest, highest = _weigh(jobs[index, 1], factor, left, cubic, antialias, across, across_weights)
        used = (highest - lowest) * channels
        blends_columns = not _only_copies(jobs[index, 1], factor, left)
        for plane in range(index * planes, (index + 1) * planes):
            for group in range(0, height, _GROUP):
                count = min(_GROUP, height - group)
                for row in range(count):
                    place, to = group + row, rows + row * pitch
                    start = (plane * source.shape[2] + down[place, 0]) * stride + lowest * channels
                    taps = down[place, 1]
                    if used < _WIDE:
                        for x in range(used):
                            store(scratch, to + x, _blend(source, start + x, stride, taps, down_weights, place, single))
                    else:
                        for x in range(0, used, _WIDE):
                            # The last vector overlaps the one before.
                            x = min(x, used - _WIDE)
                            store(scratch, to + x, _blend(source, start + x, stride, taps, down_weights, place, wide))
                if blends_columns:
                    for x in range(0, used, _GROUP):
                        transpose(scratch, rows + x, pitch, scratch, columns + x * _GROUP, _GROUP)
                    gap = channels * _GROUP
                    for place in range(len(across)):
                        start, taps = columns + (across[place, 0] - lowest) * gap, across[place, 1]
                        to = blended + place * gap
                        if channels == 3:
                            _blend_colours(scratch, start, to, taps, across_weights, place, narrow)
                        else:
                            for x in range(0, gap, _GROUP):
                                total = _blend(scratch, start + x, gap, taps, across_weights, place, narrow)
                                store(scratch, to + x, total)
                    for x in range(0, length, _GROUP):
                        transpose(scratch, blended + x * _GROUP, _GROUP, scratch, rows + x, pitch)
                for row in range(count):
                    start, to = rows + row * pitch, (plane * height + group + row) * length
                    if length < _WIDE:
                        for x in range(length):
                            store(out, to + x, load(scratch, start + x, single))
                    else:
                        for x in range(0, length, _WIDE):
                            x = min(x, length - _WIDE)
                            store(out, to + x, load(scratch, start + x, wide))


@inline
def _one_axis(job: Rows, axis: int, start: int, size: int, factor: int) -> Rows:
    """Return the jobs of one image that do as `job` does along `axis`, and copy `size` pixels along the other."""
    jobs: Rows = empty((1, 2, JOB_SIZE), np.int64)
    for entry in range(JOB_SIZE):
        jobs[0, axis, entry] = job[axis, entry]
    other = jobs[0, 1 - axis]
    other[START], other[LENGTH], other[RESIZED], other[ORIGIN], other[STEP] = start * factor, size * factor, size, 0, 1
    return jobs


@inline
def resample_images(
    source: Array,
    channels: int,
    shrunk: tuple[int, int, int],
    jobs: Rows,
    cubic: bool,
    antialias: bool,
    clips_between: bool | None,
    zero: Real | np.float32,
    out: Array,
) -> None:
    """Resize by a linear or a cubic filter. Both arrays are (samples, planes, height, width * channels).

    Sums have the type of `zero`. `shrunk` is the factor, top and left of a source that the decoder has scaled down.
    Unless `clips_between` is None, the width is resized first and stored in the type of `out`. Torchvision and Pillow
    do so, and with a cubic filter it shows at sharp edges.
    """
    factor, top, left = shrunk
    if clips_between is None:
        _resample_both_axes(source, channels, shrunk, jobs, cubic, antialias, zero, out)
        return
    for index in range(len(out)):
        start = jobs[index, 0, START] + top
        first_row = start // factor
        rows = (start + jobs[index, 0, LENGTH] + factor - 1) // factor - first_row
        between = empty((1, out.shape[1], rows, out.shape[3]), out.dtype)
        across = _one_axis(jobs[index], 1, first_row, rows, factor)
        down = _one_axis(jobs[index], 0, 0, out.shape[3] // channels, factor)
        down[0, 0, START] -= first_row * factor
        image, result = source[index : index + 1], out[index : index + 1]
        _resample_both_axes(image, channels, (factor, 0, left), across, cubic, antialias, zero, between)
        _resample_both_axes(between, channels, (factor, top, 0), down, cubic, antialias, zero, result)


@kernel
def resample(
    source: Array,
    channels: int,
    shrunk: tuple[int, int, int],
    jobs: Rows,
    cubic: bool,
    antialias: bool,
    clips_between: bool | None,
    zero: Real | np.float32,
    out: Array,
) -> None:
    resample_images(source, channels, shrunk, jobs, cubic, antialias, clips_between, zero, out)
