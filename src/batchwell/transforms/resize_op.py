"""The operation behind Resize and RandomResizedCrop. It decodes each image just before it resizes it.

Importing this imports Numba: an import within the code that runs for each image would take a measurable time.
"""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from batchwell._native.arrays import Array, Rows, Values
from batchwell.codecs.image import EncodedImage, spread_images
from batchwell.dataset.field import Field, fixed_shape
from batchwell.dataset.transform import BatchContext
from batchwell.dataset.values import decoded
from batchwell.errors import DataError
from batchwell.transforms import resize_kernels as k
from batchwell.transforms.base import FieldOp
from batchwell.transforms.pixels import Move, PixelOp

# Resizing by the shorter side can make a thin image huge.
MAX_RESIZED_PIXELS = 1 << 30
# Where in its pixel each nearest-neighbour mode looks.
_CENTRES = {"nearest": 0.0, "nearest-exact": 0.5}
_FULL_SIZE = (1, 0, 0)
_SINGLE_ZERO = np.float32(0)
# The decoder's own scaling is coarse, and shows unless the resize shrinks by at least this much more.
_DECODED_MARGIN = 2


@dataclass(frozen=True)
class ResizeOp(FieldOp):
    """`plan(jobs, context)` finds jobs that cover each whole image, and sets their windows and resized sizes."""

    name: str
    field: Field
    output: Field
    plan: Callable[[Rows, BatchContext], None]
    interpolation: str
    antialias: bool
    moves: tuple[Move, ...] = ()
    takes_encoded = True

    def fuse(self, following: FieldOp) -> FieldOp | None:
        if not isinstance(following, PixelOp) or following.scaling or following.output.axes != self.output.axes:
            return None
        if following.output.dtype != self.output.dtype or any(move.padding for move in following.moves):
            return None
        return dataclasses.replace(self, output=following.output, moves=self.moves + following.moves)

    def _size(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        if len(shape) != len(self.field.shape):
            raise ValueError(f"A sample of {self.name!r} has the shape {shape}, but its field is {self.field}.")
        return shape[1:] if self.field.axes == "chw" else shape[:2]

    def _jobs(self, values: Values, context: BatchContext) -> Rows:
        jobs = np.zeros((len(values), 2, k.FIGURES), np.int64)
        if isinstance(values, np.ndarray):
            jobs[..., k.LENGTH] = self._size(values.shape[1:])
        else:
            jobs[..., k.LENGTH] = [s.size() if isinstance(s, EncodedImage) else self._size(s.shape) for s in values]
        down, across = jobs[:, 0], jobs[:, 1]
        self._refuse(down[:, k.LENGTH] * across[:, k.LENGTH] == 0, "has no pixels to resize", context)
        self.plan(jobs, context)
        for axis in (down, across):
            axis[:, k.SIZE], axis[:, k.STEP] = axis[:, k.RESIZED], 1
        figures = [k.SIZE, k.ORIGIN, k.STEP]
        spans = np.ascontiguousarray(jobs[..., figures].transpose(1, 2, 0))
        for move in self.moves:
            move.apply(spans[0], spans[1], context)
        jobs[..., figures] = spans.transpose(2, 0, 1)
        self._refuse(
            down[:, k.SIZE] > MAX_RESIZED_PIXELS // across[:, k.SIZE],
            f"would be resized to over {MAX_RESIZED_PIXELS:,} pixels. Give a smaller size, or max_size=",
            context,
        )
        return jobs

    def _refuse(self, bad: Array, why: str, context: BatchContext) -> None:
        if bad.any():
            raise DataError(f"Field {self.name!r}, row {context.rows[bad.argmax()]}: the image {why}.")

    def _planes(self, batch: Array) -> Array:
        """As (samples, planes, height, width * interleaved channels)."""
        return batch if self.field.axes == "chw" else batch.reshape(len(batch), 1, batch.shape[1], -1)

    def _resize(self, batch: Array, shrunk: tuple[int, int, int], jobs: Rows, out: Array) -> None:
        axes, dtype = self.field.axes, out.dtype
        axis = 1 if axes == "chw" else 3
        # The kernels trust both.
        if batch.dtype != dtype or (axes != "hw" and batch.shape[axis] != out.shape[axis]):
            raise ValueError(f"A sample of {self.name!r} is {batch.dtype} {batch.shape[1:]}, not {self.field}.")
        channels = batch.shape[3] if axes == "hwc" else 1
        source, site = self._planes(np.ascontiguousarray(batch)), self._planes(out)
        if not site.size:
            return
        if self.interpolation in _CENTRES:
            pixel, centre = channels * out.itemsize, _CENTRES[self.interpolation]
            k.pick(source.view(np.uint8), pixel, jobs, centre, site.view(np.uint8))
        elif self.interpolation == "bicubic" and dtype == np.uint8:
            self._resample_in_two(source, channels, shrunk, jobs, site)
        elif dtype.char in "?eg":
            # Bools, and the floats that kernels lack.
            exact = np.empty(site.shape)
            self._resample(source.astype(np.float64), channels, shrunk, jobs, exact)
            site[...] = exact >= 0.5 if dtype.kind == "b" else exact
        else:
            self._resample(source, channels, shrunk, jobs, site)

    def _resample(self, source: Array, channels: int, shrunk: tuple[int, int, int], jobs: Rows, out: Array) -> None:
        zero = _SINGLE_ZERO if out.itemsize <= 2 or out.dtype == np.float32 else 0.0
        k.resample(source, channels, shrunk, jobs, self.interpolation == "bicubic", self.antialias, zero, out)

    def _resample_in_two(
        self, source: Array, channels: int, shrunk: tuple[int, int, int], jobs: Rows, out: Array
    ) -> None:
        """The width, then the height: torchvision and Pillow clip the overshoot in between, which shows at edges."""
        factor, top, left = shrunk
        first, second = jobs.copy(), jobs.copy()
        # Each pass leaves the other axis as it is. The first keeps only as many rows as the tallest window covers.
        start = (jobs[:, 0, k.START] + top) // factor
        rows = int((-(-(jobs[:, 0, k.START] + top + jobs[:, 0, k.LENGTH]) // factor) - start).max())
        start = np.minimum(start, source.shape[2] - rows)
        for job, size in ((first[:, 0], rows), (second[:, 1], out.shape[3] // channels)):
            job[:] = 0
            job[:, k.LENGTH], job[:, k.RESIZED], job[:, k.STEP] = size * factor, size, 1
        first[:, 0, k.START] = start * factor
        second[:, 0, k.START] -= start * factor
        between = np.empty((*out.shape[:2], rows, out.shape[3]), np.uint8)
        self._resample(source, channels, (factor, 0, left), first, between)
        self._resample(between, channels, (factor, top, 0), second, out)

    def _shape(self, sample: tuple[Any, ...], height: int, width: int) -> tuple[int, ...]:
        return (sample[0], height, width) if self.field.axes == "chw" else (height, width, *sample[2:])

    def _from_jpegs(
        self, samples: list[Any], shrink: list[float], jobs: Rows, outs: Any, places: range
    ) -> tuple[set[int], int]:
        """Do the plain JPEGs among `places` in one call. Returns the places done, and the bytes decoded."""
        if self.interpolation != "bilinear":
            return set(), 0
        files = {
            place: figures
            for place in places
            if isinstance(samples[place], EncodedImage) and (figures := samples[place].jpeg_figures(shrink[place]))
        }
        if not files:
            return set(), 0
        from batchwell.codecs import jpeg_kernels
        from batchwell.transforms.resize_jpeg_kernels import resample_jpegs

        channels = (self.field.shape[2] or 0) if self.field.axes == "hwc" else 1
        if not jpeg_kernels.CAN_DECODE or any(samples[place].decoding.channels != channels for place in files):
            return set(), 0
        sizes = [-(-height // by) * -(-width // by) * channels for *_, height, width, by in files.values()]
        done = np.empty(len(files), np.bool_)
        resample_jpegs(
            jpeg_kernels.INTERFACE,
            np.array(list(files.values()), np.int64),
            np.empty(max(sizes), np.uint8),
            channels,
            jobs[list(files)],
            self.antialias,
            np.array([outs[place].ctypes.data for place in files], np.int64),
            done,
        )
        return set(itertools.compress(files, done)), sum(itertools.compress(sizes, done))

    def _each(self, samples: list[Any], jobs: Rows, context: BatchContext) -> Values:
        context, dtype = context, self.output.dtype
        outs: Any
        if (shape := fixed_shape(self.output)) is not None:
            outs = context.empty((len(samples), *shape), dtype)
        else:
            shapes = (s.decoding.shape if isinstance(s, EncodedImage) else s.shape for s in samples)
            outs = [
                np.empty(self._shape(s, *size), dtype)
                for s, size in zip(shapes, jobs[..., k.SIZE].tolist(), strict=True)
            ]
        # Without a filter, a smaller source would change which pixels show.
        smooth = self.antialias and self.interpolation not in _CENTRES
        down, across = (jobs[:, axis, k.LENGTH] / jobs[:, axis, k.RESIZED] for axis in (0, 1))
        shrink = (np.minimum(down, across) * (smooth / _DECODED_MARGIN)).tolist()

        def work(start: int, stop: int) -> int:
            done, size = self._from_jpegs(samples, shrink, jobs, outs, range(start, stop))
            for place in itertools.filterfalse(done.__contains__, range(start, stop)):
                pixels, shrunk = samples[place], _FULL_SIZE
                if isinstance(pixels, EncodedImage):
                    pixels, shrunk = pixels.shrunk(shrink[place])
                    size += pixels.nbytes
                self._resize(pixels[None], shrunk, jobs[place : place + 1], outs[place][None])
            return size

        if all(isinstance(sample, EncodedImage) for sample in samples):
            context.bytes_decoded += sum(spread_images(work, samples, context))
        else:
            context.bytes_decoded += work(0, len(samples))
        return outs  # type: ignore[no-any-return]

    def __call__(self, values: Values, context: BatchContext) -> Values:
        if isinstance(values, np.ndarray):
            jobs = self._jobs(values, context)
            shape = self._shape(values.shape[1:], *jobs[0, :, k.SIZE].tolist())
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
