"""Defines the transforms that resize, whose operation decodes each image just before it resizes it."""

from __future__ import annotations

import dataclasses
import itertools
from abc import abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

from batchwell._native.arrays import Array, Rows, Values, ceil_div
from batchwell.codecs.encoded import Encoded
from batchwell.codecs.image import EncodedImage, spread_images
from batchwell.codecs.video.frames import Frame
from batchwell.dataset.field import Field, decoded, fixed_shape
from batchwell.errors import DataError
from batchwell.transforms.arguments import (
    LARGEST,
    LARGEST_SQUARE_SIDE,
    Interpolation,
    check_limit,
    parse_count,
    parse_interpolation,
    parse_range,
    parse_size,
)
from batchwell.transforms.axes import image_size, resized
from batchwell.transforms.base import BindSite, FieldOp
from batchwell.transforms.image import ImageTransform
from batchwell.transforms.kernels import ATTEMPTS, JOB_SIZE, LENGTH, ORIGIN, RESIZED, SIZE, START, STEP
from batchwell.transforms.pixels import Move, PixelOp
from batchwell.transforms.points import PointMap
from batchwell.transforms.transform import BatchContext

# Each nearest-neighbour mode looks this far into its pixel.
_CENTRES = {"nearest": 0.0, "nearest-exact": 0.5, "nearest-pillow": 0.5}
# The factor, top and left by which the decoder has scaled an image down.
_Shrunk: TypeAlias = tuple[int, int, int]
_FULL_SIZE: _Shrunk = (1, 0, 0)
_SINGLE_ZERO = np.float32(0)
# The decoder's own scaling is coarse, and shows unless the resize shrinks by at least this much more.
_DECODED_MARGIN = 2


class _Resampler:
    """Resizes arrays of (samples, planes, height, width * interleaved channels), as jobs say."""

    def __init__(self, interpolation: str, antialias: bool, clips_between: bool) -> None:
        # An import within the code that runs for each image would take a measurable time.
        from batchwell.transforms.kernels.resize_kernels import pick, resample

        self.interpolation, self.antialias = interpolation, antialias
        is_cubic = interpolation == "bicubic"
        # The kernels' `cubic`, `antialias` and `clips_between`. With None for the last, that code is not compiled.
        self.filtering = is_cubic, antialias, True if is_cubic and clips_between else None
        self._pick_kernel, self._resample_kernel = pick, resample

    def __call__(self, source: Array, channels: int, shrunk: _Shrunk, jobs: Rows, out: Array) -> None:
        if self.interpolation in _CENTRES:
            pixel, centre = channels * out.itemsize, _CENTRES[self.interpolation]
            as_pillow = self.interpolation == "nearest-pillow"
            self._pick_kernel(source.view(np.uint8), pixel, jobs, centre, as_pillow, out.view(np.uint8))
        elif out.dtype.char in "?eg":
            # The kernels have no bool, float16 or long double.
            exact = np.empty(out.shape)
            self._resample(source.astype(np.float64), channels, shrunk, jobs, exact)
            out[...] = exact >= 0.5 if out.dtype.kind == "b" else exact
        else:
            self._resample(source, channels, shrunk, jobs, out)

    def _resample(self, source: Array, channels: int, shrunk: _Shrunk, jobs: Rows, out: Array) -> None:
        zero = _SINGLE_ZERO if out.itemsize <= 2 or out.dtype == np.float32 else 0.0
        self._resample_kernel(source, channels, shrunk, jobs, *self.filtering, zero, out)


@dataclass(frozen=True)
class _ResizeOp(FieldOp):
    """Resizes a window of each image, and applies the crops and flips that follow in the same pass.

    `plan(jobs, context)` gets jobs that cover each whole image, and sets their windows and resized sizes.
    """

    name: str
    field: Field
    output: Field
    plan: Callable[[Rows, BatchContext], None]
    resampler: _Resampler
    # Whether the windows are crops.
    crops: bool
    moves: tuple[Move, ...] = ()
    takes_encoded = leaves_input = True

    def fuse(self, following: FieldOp) -> FieldOp | None:
        if not isinstance(following, PixelOp) or following.scaling or following.output.axes != self.output.axes:
            return None
        if following.output.dtype != self.output.dtype:
            return None
        # Padding shows the edges of the whole resized image.
        if following.padding and (following.padding.mode != "constant" or any(move.crops for move in self.moves)):
            return None
        return dataclasses.replace(self, output=following.output, moves=self.moves + following.moves)

    def point_maps(self, sizes: Rows, context: BatchContext) -> list[PointMap]:
        jobs = self._planned(sizes, context)
        scales = jobs[..., RESIZED] / jobs[..., LENGTH]
        return [PointMap.along_axes(scales, -jobs[..., START] * scales, jobs[..., RESIZED], self.crops, False)]

    def _size(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        return shape[1:] if self.field.axes == "chw" else shape[:2]

    def _jobs(self, values: Values, context: BatchContext) -> Rows:
        if isinstance(values, np.ndarray):
            return self._planned([self._size(values.shape[1:])], context)
        sizes = [sample.size() if isinstance(sample, Encoded) else self._size(sample.shape) for sample in values]
        return self._planned(sizes, context)

    def _planned(self, sizes: Rows | Sequence[tuple[int, ...]], context: BatchContext) -> Rows:
        jobs = np.zeros((len(context.rows), 2, JOB_SIZE), np.int64)
        jobs[..., LENGTH] = sizes
        down, across = jobs[:, 0], jobs[:, 1]
        self._refuse(down[:, LENGTH] * across[:, LENGTH] == 0, "has no pixels to resize", context)
        self.plan(jobs, context)
        for axis in (down, across):
            axis[:, SIZE], axis[:, STEP] = axis[:, RESIZED], 1
        figures = [SIZE, ORIGIN, STEP]
        spans = np.ascontiguousarray(jobs[..., figures].transpose(1, 2, 0))
        for move in self.moves:
            move.apply(spans[0], spans[1], context)
        jobs[..., figures] = spans.transpose(2, 0, 1)
        # Resizing by the shorter side can make a thin image huge.
        self._refuse(
            down[:, SIZE] > LARGEST // across[:, SIZE],
            f"would be resized to over {LARGEST:,} pixels. Give a smaller size, or max_size=",
            context,
        )
        return jobs

    def _refuse(self, bad: Array, why: str, context: BatchContext) -> None:
        if bad.any():
            raise DataError(f"Field {self.name!r}, row {context.rows[bad.argmax()]}: the image {why}.")

    def _planes(self, batch: Array) -> Array:
        """View a batch as (samples, planes, height, width * interleaved channels)."""
        return batch if self.field.axes == "chw" else batch.reshape(len(batch), 1, batch.shape[1], -1)

    def _resize(self, batch: Array, shrunk: _Shrunk, jobs: Rows, out: Array) -> None:
        axes = self.field.axes
        axis = 1 if axes == "chw" else 3
        # The kernels trust the type and the number of channels.
        if batch.dtype != out.dtype or (axes != "hw" and batch.shape[axis] != out.shape[axis]):
            raise ValueError(f"A sample of {self.name!r} is {batch.dtype} {batch.shape[1:]}, not {self.field}.")
        if out.size:
            channels = batch.shape[3] if axes == "hwc" else 1
            self.resampler(self._planes(np.ascontiguousarray(batch)), channels, shrunk, jobs, self._planes(out))

    def _shape(self, sample: tuple[Any, ...], height: int, width: int) -> tuple[int, ...]:
        return (sample[0], height, width) if self.field.axes == "chw" else (height, width, *sample[2:])

    def _from_jpegs(
        self, samples: list[Any], shrink: list[float], jobs: Rows, outs: Values, places: range
    ) -> tuple[set[int], int]:
        """Resize the plain JPEGs among `places` in one call. Return the places done and the bytes decoded."""
        if self.resampler.interpolation in _CENTRES:
            return set(), 0
        files = {
            place: figures
            for place in places
            if isinstance(samples[place], EncodedImage) and (figures := samples[place].jpeg_figures(shrink[place]))
        }
        if not files:
            return set(), 0
        from batchwell.codecs import jpeg_kernels
        from batchwell.transforms.kernels.resize_jpeg_kernels import resample_jpegs

        channels = (self.field.shape[2] or 0) if self.field.axes == "hwc" else 1
        if not jpeg_kernels.CAN_DECODE or any(samples[place].decoding.channels != channels for place in files):
            return set(), 0
        sizes = [
            ceil_div(height, factor) * ceil_div(width, factor) * channels
            for _, height, width, factor, _ in files.values()
        ]
        done = np.empty(len(files), np.bool_)
        resample_jpegs(
            jpeg_kernels.INTERFACE,
            jpeg_kernels.table_of([samples[place].data for place in files], list(files.values())),
            np.empty(max(sizes), np.uint8),
            channels,
            jobs[list(files)],
            *self.resampler.filtering,
            np.array([outs[place].ctypes.data for place in files], np.int64),
            done,
        )
        return set(itertools.compress(files, done)), sum(itertools.compress(sizes, done))

    def _outputs(self, samples: Values, sizes: Rows, shape: tuple[int, ...] | None, context: BatchContext) -> Values:
        """Return memory for images of these sizes: one array if they all have `shape`, and else a list."""
        if shape is not None:
            return context.empty((len(samples), *shape), self.output.dtype)
        outs = []
        for sample, size in zip(samples, sizes.tolist(), strict=True):
            source_shape = sample.decoding.shape if isinstance(sample, EncodedImage) else sample.shape
            outs.append(np.empty(self._shape(source_shape, *size), self.output.dtype))
        return outs

    def _each(self, samples: list[Any], jobs: Rows, context: BatchContext) -> Values:
        """Resize the samples of a list one at a time, and pad those whose output reaches past their edges."""
        outs = self._outputs(samples, jobs[..., SIZE], fixed_shape(self.output), context)
        padding = next((move.padding for move in self.moves if move.padding), None)
        if padding is None:
            self._resize_each(samples, jobs, outs, context)
            return outs
        whole, origins, steps, lengths = (jobs[..., figure].copy() for figure in (SIZE, ORIGIN, STEP, RESIZED))
        # Output places `firsts` to `stops` show the image. Only those are worked out.
        firsts = np.where(steps > 0, -origins, origins - lengths + 1).clip(0, whole)
        stops = np.where(steps > 0, lengths - origins, origins + 1).clip(firsts, whole)
        jobs[..., SIZE] = np.maximum(stops - firsts, 1)
        jobs[..., ORIGIN] = (origins + steps * firsts).clip(0, lengths - 1)
        padded = np.flatnonzero((stops - firsts < whole).any(axis=1)).tolist()
        parts = list(outs)
        inner = self._outputs([samples[place] for place in padded], jobs[padded][..., SIZE], None, context)
        for place, part in zip(padded, inner, strict=True):
            parts[place] = part
        self._resize_each(samples, jobs, parts, context)
        fill = padding.fill.astype(self.output.dtype)
        channels = (slice(None),) if self.field.axes == "chw" else ()
        if len(set(fill.tolist())) == 1:
            fill = fill[0]
        elif channels:
            fill = fill[:, None, None]
        for place in padded:
            box = (*channels, *map(slice, firsts[place], stops[place]))
            outs[place][...] = fill
            outs[place][box] = parts[place]
        return outs

    def _resize_each(self, samples: list[Any], jobs: Rows, outs: Values, context: BatchContext) -> None:
        """Resize the samples of a list into `outs`, decoding each that is still encoded."""
        # Without a filter, a smaller source would change which pixels show.
        smooth = self.resampler.antialias and self.resampler.interpolation not in _CENTRES
        down, across = (jobs[:, axis, LENGTH] / jobs[:, axis, RESIZED] for axis in (0, 1))
        shrink = (np.minimum(down, across) / _DECODED_MARGIN).tolist() if smooth else [0.0] * len(samples)

        def work(start: int, stop: int) -> int:
            done, size = self._from_jpegs(samples, shrink, jobs, outs, range(start, stop))
            for place in itertools.filterfalse(done.__contains__, range(start, stop)):
                pixels, shrunk = samples[place], _FULL_SIZE
                if isinstance(pixels, EncodedImage):
                    pixels, shrunk = pixels.shrunk(shrink[place])
                    size += pixels.nbytes
                elif isinstance(pixels, Frame):
                    (top, left), (height, width) = jobs[place][:, [START, LENGTH]].T.tolist()
                    pixels = pixels.pixels((top, left, top + height, left + width))
                self._resize(pixels[None], shrunk, jobs[place : place + 1], outs[place][None])
            return size

        if all(isinstance(sample, EncodedImage) for sample in samples):
            context.bytes_decoded += sum(spread_images(work, samples, context))
        else:
            context.bytes_decoded += work(0, len(samples))

    def __call__(self, values: Values, context: BatchContext) -> Values:
        if isinstance(values, np.ndarray) and (None in self.output.shape or any(move.padding for move in self.moves)):
            values = list(values)
        if isinstance(values, np.ndarray):
            jobs = self._jobs(values, context)
            shape = self._shape(values.shape[1:], *jobs[0, :, SIZE].tolist())
            out = context.empty((len(values), *shape), self.output.dtype)
            self._resize(values, _FULL_SIZE, jobs, out)
            return out
        if self.field.axes == "chw" or None in self.field.shape[2:]:
            # Only decoding tells the shape of these.
            values = list(decoded(values, self.field, context))
        if not any(isinstance(sample, EncodedImage) for sample in values):
            return self._each(values, self._jobs(values, context), context)
        with context.decoding():
            return self._each(values, self._jobs(values, context), context)


class _Resizing(ImageTransform):
    """The base of the transforms that resize, which never blend a mask's values."""

    per_plane = True
    _crops = False
    # Whether bicubic bytes are clipped after the first axis.
    _clips_between = True
    interpolation: str
    antialias: bool

    def clip_only_at_the_end(self) -> None:
        """Clip bicubic bytes after both axes, as torchvision's first version does with tensors."""
        self._clips_between = False

    def _op(self, site: BindSite, output: Field, plan: Callable[[Rows, BatchContext], None]) -> FieldOp:
        interpolation = self.interpolation
        if site.field.kind == "mask" and interpolation not in _CENTRES:
            interpolation = "nearest"
        resampler = _Resampler(interpolation, self.antialias, self._clips_between and site.field.dtype == np.uint8)
        return _ResizeOp(site.name, site.field, output, plan, resampler, self._crops)


class Resize(_Resizing):
    """Resize to `(height, width)`, or the shorter side to one number while the longer stays within `max_size`.

    With `size=None` the longer side becomes `max_size`. `interpolation` is "bilinear", "bicubic", "nearest",
    "nearest-exact", or "nearest-pillow" for exactly Pillow's pixels; a mask gets "nearest" in place of the first two.
    Results are within 2 grey levels of torchvision's.
    """

    def __init__(
        self,
        size: int | Sequence[int] | None,
        interpolation: Interpolation = "bilinear",
        max_size: int | None = None,
        antialias: bool | None = True,
    ) -> None:
        self.size = None if size is None else parse_size(size)[: np.size(size)]
        self.interpolation = parse_interpolation(interpolation)
        longest = LARGEST if self.size else LARGEST_SQUARE_SIDE
        self.max_size = None if max_size is None else parse_count("max_size", max_size, 1, longest)
        self.antialias = bool(antialias)
        if self.size is None and self.max_size is None:
            raise ValueError("With size=None, give max_size, the length of the longer side.")
        if self.size and self.max_size and (len(self.size) == 2 or self.max_size <= self.size[0]):
            raise ValueError(f"max_size={max_size} needs size to be None or one number below it, not {size!r}.")

    def require_aligned(self, sizes: Mapping[str, tuple[int | None, ...]], row: int | None = None) -> None:
        # A height and a width make any sizes equal.
        if len(self.size or ()) < 2:
            super().require_aligned(sizes, row)

    def _new_size(self, height: int, width: int) -> tuple[int, ...]:
        if self.size and len(self.size) == 2:
            return self.size
        short, long = sorted((height, width))
        if self.size:
            short, long = self.size[0], int(self.size[0] * long / short)
        if self.max_size and (self.size is None or long > self.max_size):
            short, long = max(1, int(self.max_size * short / long)), self.max_size
        return (long, short) if width <= height else (short, long)

    def _plan(self, jobs: Rows, context: BatchContext) -> None:
        jobs[..., RESIZED] = [self._new_size(*size) for size in jobs[..., LENGTH].tolist()]

    def bind_image(self, site: BindSite) -> FieldOp:
        height, width = image_size(site.field)
        known = (height and width) or len(self.size or ()) == 2
        size = self._new_size(height or 0, width or 0) if known else (None, None)
        return self._op(site, resized(site.field, *size), self._plan)


class RandomResizedCrop(_Resizing):
    """Crop a random share `scale` of the area, with a random `ratio` of width to height, and resize it to `size`.

    After ten draws that do not fit, it takes the centre. `interpolation` and `antialias` are as for Resize.
    """

    random = _crops = True

    def __init__(
        self,
        size: int | Sequence[int],
        scale: Sequence[float] = (0.08, 1.0),
        ratio: Sequence[float] = (3 / 4, 4 / 3),
        interpolation: Interpolation = "bilinear",
        antialias: bool | None = True,
    ) -> None:
        self.size = parse_size(size)
        self.scale = parse_range("scale", scale)
        self.ratio = parse_range("ratio", ratio)
        self.interpolation = parse_interpolation(interpolation)
        self.antialias = bool(antialias)
        if self.scale[0] < 0:
            raise ValueError(f"scale must not be negative, but is {scale!r}.")
        if self.ratio[0] <= 0:
            raise ValueError(f"ratio must be above 0, not {ratio!r}.")

    def bind_image(self, site: BindSite) -> FieldOp:
        def plan(jobs: Rows, context: BatchContext) -> None:
            from batchwell.transforms.kernels.resize_kernels import draw_windows

            draw_windows(context.uniform(site.stream, 2 * ATTEMPTS + 2), self.scale, self.ratio, jobs)
            jobs[..., RESIZED] = self.size

        return self._op(site, resized(site.field, *self.size), plan)


class _RandomlySized(_Resizing):
    """The base of the transforms that draw a new size for each image, and keep its proportions."""

    random = True

    @abstractmethod
    def _new_sizes(self, sizes: Rows, draws: Array) -> Array:
        """Return a height and a width for each of `sizes`, by one draw for each. Their fractions are dropped."""

    def bind_image(self, site: BindSite) -> FieldOp:
        def plan(jobs: Rows, context: BatchContext) -> None:
            sizes = self._new_sizes(jobs[..., LENGTH], context.uniform(site.stream, 1))
            jobs[..., RESIZED] = sizes.clip(1, LARGEST)

        return self._op(site, resized(site.field, None, None), plan)


class RandomResize(_RandomlySized):
    """Resize the shorter side to a random length from `min_size` up to, but not including, `max_size`."""

    def __init__(
        self, min_size: int, max_size: int, interpolation: Interpolation = "bilinear", antialias: bool | None = True
    ) -> None:
        self.min_size = parse_count("min_size", min_size, 1, LARGEST_SQUARE_SIDE)
        self.max_size = parse_count("max_size", max_size, self.min_size + 1, LARGEST_SQUARE_SIDE)
        self.interpolation = parse_interpolation(interpolation)
        self.antialias = bool(antialias)

    def _new_sizes(self, sizes: Rows, draws: Array) -> Array:
        shorter = self.min_size + np.floor(draws * (self.max_size - self.min_size))
        new: Array = shorter * sizes / sizes.min(axis=1, keepdims=True)
        return new


class ScaleJitter(_RandomlySized):
    """Resize to fit within `target_size`, times a random factor in `scale_range` (Ghiasi and others, 2021).

    As in torchvision, `target_size` is `(width, height)`.
    """

    def __init__(
        self,
        target_size: int | Sequence[int],
        scale_range: Sequence[float] = (0.1, 2.0),
        interpolation: Interpolation = "bilinear",
        antialias: bool | None = True,
    ) -> None:
        self.target_size = parse_size(target_size, "target_size")
        self.scale_range = parse_range("scale_range", scale_range)
        self.interpolation = parse_interpolation(interpolation)
        self.antialias = bool(antialias)
        if self.scale_range[0] <= 0:
            raise ValueError(f"scale_range must be above 0, not {scale_range!r}.")
        check_limit("scale_range times target_size", self.scale_range[1] * min(self.target_size), LARGEST_SQUARE_SIDE)

    def _new_sizes(self, sizes: Rows, draws: Array) -> Array:
        least, most = self.scale_range
        factors = (self.target_size[::-1] / sizes).min(axis=1, keepdims=True) * (least + draws * (most - least))
        # In float32, as in torchvision, where a side that comes out whole must not lose a pixel.
        new: Array = sizes.astype(np.float32) * factors.astype(np.float32)
        return new


class RandomShortestSize(_RandomlySized):
    """Resize the shorter side to one of `min_size`, within `max_size`. It stands in for torchvision's transform."""

    def __init__(
        self, min_size: Sequence[int], max_size: int | None, interpolation: Interpolation, antialias: bool | None
    ) -> None:
        self.min_size = tuple(parse_count("min_size", size, 1, LARGEST_SQUARE_SIDE) for size in min_size)
        self.max_size = None if max_size is None else parse_count("max_size", max_size, 1)
        self.interpolation = parse_interpolation(interpolation)
        self.antialias = bool(antialias)

    def _new_sizes(self, sizes: Rows, draws: Array) -> Array:
        shorter = np.take(self.min_size, (draws * len(self.min_size)).astype(np.int64))
        factors = shorter / sizes.min(axis=1, keepdims=True)
        new: Array = sizes * np.minimum(factors, (self.max_size or np.inf) / sizes.max(axis=1, keepdims=True))
        return new
