"""The one operation behind crops, flips, scaling and channel order, so that any run of them fuses."""

from __future__ import annotations

import dataclasses
import functools
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any

import numpy as np

from batchwell._native.arrays import Array, Rows, Values, as_bytes
from batchwell.dataset.field import Field
from batchwell.dataset.transform import BatchContext
from batchwell.errors import DataError
from batchwell.transforms.base import FieldOp
from batchwell.transforms.image import channel_count, image_size

PADDING_MODES = ("constant", "edge", "reflect", "symmetric")
# Channels-last samples are converted in runs of this many pixels.
_RUN_PIXELS = 256


@dataclass(frozen=True)
class Padding:
    mode: str
    fill: Array


class Move(ABC):
    """A crop or a flip."""

    padding: Padding | None = None
    crops = False

    @abstractmethod
    def apply(self, down: Rows, across: Rows, context: BatchContext) -> None:
        """Change the spans of the two axes, which `move_kernels` describes, in place."""


@dataclass(frozen=True)
class Scaling:
    """`(value * scale - mean) / std`, with one mean and std or one for each channel."""

    scale: float = 1.0
    mean: tuple[float, ...] = (0.0,)
    std: tuple[float, ...] = (1.0,)


def kernels_take(dtype: np.dtype[Any]) -> bool:
    return dtype.kind in "biu" or dtype in (np.float32, np.float64)


class PixelOp(FieldOp):
    """Moves, then scaling, then the channel order of `output`. The axes of `field` are "hw", "hwc" or "chw"."""

    def __init__(
        self, field: Field, output: Field, moves: tuple[Move, ...] = (), scaling: Scaling | None = None
    ) -> None:
        self.field = field
        self.output: Field = output
        self.moves = moves
        self.scaling = scaling
        self._channels = channel_count(field) or 0
        self._padding = next((move.padding for move in moves if move.padding), None)
        self._mode = PADDING_MODES.index(self._padding.mode if self._padding else "constant")

    def fuse(self, following: FieldOp) -> FieldOp | None:
        if not isinstance(following, PixelOp):
            return None
        # Padding shows the edges of the whole input, and its fill is scaled with the image.
        if following._padding and (self.scaling or any(move.crops for move in self.moves)):
            return None
        scaling = self.scaling or following.scaling
        if self.scaling and following.scaling:
            if self.scaling != Scaling(self.scaling.scale) or following.scaling.scale != 1:
                return None
            scaling = dataclasses.replace(following.scaling, scale=self.scaling.scale)
        if self.output.dtype != following.output.dtype and self.scaling:
            return None
        return PixelOp(self.field, following.output, self.moves + following.moves, scaling)

    @functools.cached_property
    def _blank(self) -> Array:
        """An output sample of the fill, before scaling."""
        if self._padding is None or self._padding.mode != "constant":
            return np.empty(0, np.uint8)
        height, width = image_size(self.output)
        area = (height or 0) * (width or 0)
        pixels = np.broadcast_to(self._padding.fill.astype(self.field.dtype), (area, self._channels))
        return as_bytes(np.array(pixels.T if self.field.axes == "chw" else pixels, order="C"))

    @functools.cached_property
    def _coefficients(self) -> tuple[Any, Array, Array]:
        scaling = self.scaling or Scaling()
        real = self.output.dtype.type if self.scaling else np.float32
        figures = (np.array(scaling.mean), 1 / np.array(scaling.std))
        means, inverses = (np.resize(figure, self._channels * _RUN_PIXELS).astype(real) for figure in figures)
        return real(scaling.scale) if self.scaling else None, means, inverses

    def _checked(self, shape: tuple[int, ...], array: Array) -> tuple[int, ...]:
        """A sample's height and width. The kernels work from addresses, so it must be exactly what the field says."""
        wanted = self.field.shape
        fits = shape == wanted or (
            len(shape) == len(wanted) and all(size in (None, found) for size, found in zip(wanted, shape, strict=True))
        )
        if not (fits and array.dtype == self.field.dtype and array.flags.c_contiguous):
            raise ValueError(f"A sample is {array.dtype} {shape}, but its field is {self.field}.")
        size = shape[1:] if self.field.axes == "chw" else shape[:2]
        if 0 in size and self._mode != PADDING_MODES.index("constant"):
            raise DataError(f"An image with no pixels has no edge for padding_mode={PADDING_MODES[self._mode]!r}.")
        return size

    def _jobs(self, values: Values, context: BatchContext) -> Rows:
        """Where each sample is and which part of it the output shows, with a column for each sample."""
        from batchwell.transforms import pixel_kernels as k

        def whole(address: int, height: int, width: int) -> tuple[int, ...]:
            return address, height, width, height, 0, 1, width, 0, 1

        jobs = np.empty((k.FIGURES, len(values)), np.int64)
        if isinstance(values, np.ndarray):
            jobs.T[:] = whole(values.ctypes.data, *self._checked(values.shape[1:], values))
            jobs[k.SOURCE] += np.arange(len(values)) * (values.nbytes // len(values))
        else:
            jobs.T[:] = [whole(sample.ctypes.data, *self._checked(sample.shape, sample)) for sample in values]
        for move in self.moves:
            move.apply(jobs[k.OUT_HEIGHT : k.OUT_WIDTH], jobs[k.OUT_WIDTH :], context)
        return jobs

    def _shape(self, height: int, width: int) -> tuple[int, ...]:
        if self.output.axes == "hw":
            return height, width
        return (self._channels, height, width) if self.output.axes == "chw" else (height, width, self._channels)

    def _fill(self, out: Array, jobs: Rows, height: int, width: int) -> None:
        """No output sample is taller than `height` or wider than `width`."""
        from batchwell.transforms import pixel_kernels as k

        channels, dtype = self._channels, self.field.dtype
        planes = channels if self.field.axes == "chw" else 1
        placing = jobs, planes, channels // planes * dtype.itemsize, self._mode, self._blank, np.empty(width, np.int64)
        if self.scaling is None and (channels == 1 or self.field.axes == self.output.axes):
            k.place(*placing, as_bytes(out))
            return
        if self.scaling is None:
            # Only the size of an element matters, so any type can be moved.
            dtype = np.dtype(f"u{dtype.itemsize}")
            out = out.view(dtype)
        scratch = np.empty(height * width * channels, dtype)
        k.place_and_convert(*placing, out.reshape(-1), scratch, self.output.axes != "hwc", *self._coefficients)

    def __call__(self, values: Values, context: BatchContext) -> Values:
        from batchwell.transforms import pixel_kernels as k

        if isinstance(values, np.ndarray):
            values = np.ascontiguousarray(values)
        jobs = self._jobs(values, context)
        if isinstance(values, np.ndarray) or None not in self.output.shape:
            height, width = int(jobs[k.OUT_HEIGHT, 0]), int(jobs[k.OUT_WIDTH, 0])
            out = context.empty((len(values), *self._shape(height, width)), self.output.dtype)
            self._fill(out, jobs, height, width)
            return out
        heights, widths = jobs[k.OUT_HEIGHT].tolist(), jobs[k.OUT_WIDTH].tolist()
        ends = np.cumsum(jobs[k.OUT_HEIGHT] * jobs[k.OUT_WIDTH] * self._channels)
        out = context.empty((int(ends[-1]),), self.output.dtype)
        self._fill(out, jobs, max(heights), max(widths))
        pieces = zip(np.split(out, ends[:-1]), heights, widths, strict=True)
        return [flat.reshape(self._shape(height, width)) for flat, height, width in pieces]
