"""The one operation behind crops, flips, scaling and channel order, so that any run of them fuses."""

from __future__ import annotations

import dataclasses
import functools
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any

import numpy as np

from batchwell.dataset.field import Field
from batchwell.storage.buffers import as_bytes
from batchwell.storage.types import Array, Rows, Values
from batchwell.transforms.base import Op, Run

PADDING_MODES = ("constant", "edge", "reflect", "symmetric")
# Channels-last samples are converted in runs of this many pixels.
_RUN_PIXELS = 256


@dataclass
class Span:
    """Along one axis of each sample, output place `i` of `size` shows input place `origin + i * step`."""

    size: Rows
    origin: Rows
    step: Rows


@dataclass(frozen=True)
class Padding:
    mode: str
    fill: tuple[float, ...]


class Move(ABC):
    """A crop or a flip."""

    padding: Padding | None = None
    crops = False

    @abstractmethod
    def apply(self, down: Span, across: Span, run: Run) -> None:
        """Change the arrays of the spans in place."""


@dataclass(frozen=True)
class Scaling:
    """`(value * scale - mean) / std`, with one mean and std or one for each channel."""

    scale: float = 1.0
    mean: tuple[float, ...] = (0.0,)
    std: tuple[float, ...] = (1.0,)


def kernels_take(dtype: np.dtype[Any]) -> bool:
    return dtype.kind in "biu" or dtype in (np.float32, np.float64)


class PixelOp(Op):
    """Moves, then scaling, then the channel order of `output`. The axes of `field` are "hw", "hwc" or "chw"."""

    def __init__(
        self, field: Field, output: Field, moves: tuple[Move, ...] = (), scaling: Scaling | None = None
    ) -> None:
        self.field = field
        self.output: Field = output
        self.moves = moves
        self.scaling = scaling
        self._padding = next((move.padding for move in moves if move.padding), None)

    def fuse(self, following: Op) -> Op | None:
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
    def _channels(self) -> int:
        axes = self.field.axes or ""
        return self.field.shape[axes.index("c")] or 0 if "c" in axes else 1

    @functools.cached_property
    def _blank(self) -> Array:
        """An output sample of the fill, before scaling."""
        if self._padding is None or self._padding.mode != "constant":
            return np.empty(0, np.uint8)
        axes = self.output.axes or ""
        area = (self.output.shape[axes.index("h")] or 0) * (self.output.shape[axes.index("w")] or 0)
        pixels = np.broadcast_to(np.array(self._padding.fill).astype(self.field.dtype), (area, self._channels))
        return as_bytes(np.array(pixels.T if self.field.axes == "chw" else pixels, order="C"))

    @functools.cached_property
    def _coefficients(self) -> tuple[Any, Array, Array]:
        scaling = self.scaling or Scaling()
        real = self.output.dtype.type if self.scaling else np.float32
        figures = (np.array(scaling.mean), 1 / np.array(scaling.std))
        means, inverses = (np.resize(figure, self._channels * _RUN_PIXELS).astype(real) for figure in figures)
        return real(scaling.scale) if self.scaling else None, means, inverses

    def _jobs(self, values: Values, run: Run) -> Rows:
        """Where each sample is and which part of it the output shows, with a column for each sample."""
        from batchwell.transforms import pixel_kernels as k

        first = 1 if self.field.axes == "chw" else 0
        jobs = np.zeros((9, len(values)), np.int64)
        if isinstance(values, np.ndarray):
            jobs[k.SOURCE] = np.arange(len(values)) * (values.nbytes // len(values)) + values.ctypes.data
            jobs[k.HEIGHT], jobs[k.WIDTH] = values.shape[first + 1 : first + 3]
        else:
            jobs[k.SOURCE] = [sample.ctypes.data for sample in values]
            jobs[k.HEIGHT] = [sample.shape[first] for sample in values]
            jobs[k.WIDTH] = [sample.shape[first + 1] for sample in values]
        jobs[k.OUT_HEIGHT] = jobs[k.HEIGHT]
        jobs[k.OUT_WIDTH] = jobs[k.WIDTH]
        jobs[k.DOWN] = jobs[k.ACROSS] = 1
        down = Span(jobs[k.OUT_HEIGHT], jobs[k.TOP], jobs[k.DOWN])
        across = Span(jobs[k.OUT_WIDTH], jobs[k.LEFT], jobs[k.ACROSS])
        for move in self.moves:
            move.apply(down, across, run)
        return jobs

    def _shape(self, height: int, width: int) -> tuple[int, ...]:
        return tuple({"h": height, "w": width, "c": self._channels}[letter] for letter in self.output.axes or "")

    def __call__(self, values: Values, run: Run) -> Values:
        from batchwell.transforms import pixel_kernels as k

        channels, dtype = self._channels, self.field.dtype
        whole = isinstance(values, np.ndarray)
        # The kernels work from addresses, so every sample must be exactly what the field says.
        for sample in [values[0]] if whole else values:
            fits = sample.ndim == len(self.field.shape) and sample.dtype == dtype and sample.flags.c_contiguous
            if not fits or any(
                size not in (None, found) for size, found in zip(self.field.shape, sample.shape, strict=True)
            ):
                raise ValueError(f"A sample is {sample.dtype} {sample.shape}, but its field is {self.field}.")
        if isinstance(values, np.ndarray):
            values = np.ascontiguousarray(values)
        jobs = self._jobs(values, run)
        if self._padding and self._padding.mode != "constant" and not (jobs[k.HEIGHT] * jobs[k.WIDTH]).all():
            raise ValueError(f"An image with no pixels has no edge for padding_mode={self._padding.mode!r}.")
        sizes = jobs[k.OUT_HEIGHT] * jobs[k.OUT_WIDTH] * channels
        out = run.context.empty((int(sizes.sum()),), self.output.dtype)
        planes = channels if self.field.axes == "chw" else 1
        placing = (
            jobs,
            planes,
            channels // planes * dtype.itemsize,
            PADDING_MODES.index(self._padding.mode) if self._padding else 0,
            self._blank,
            np.empty(jobs[k.OUT_WIDTH].max(), np.int64),
        )
        if self.scaling is None and (channels == 1 or self.field.axes == self.output.axes):
            k.place(*placing, as_bytes(out))
        else:
            # Without scaling only the size of an element matters, and any type can be moved.
            kind = dtype if self.scaling else np.dtype(f"u{dtype.itemsize}")
            target = out if self.scaling else out.view(kind)
            k.place_and_convert(
                *placing, target, np.empty(sizes.max(), kind), self.output.axes != "hwc", *self._coefficients
            )
        if whole or None not in self.output.shape:
            return out.reshape(len(values), *self._shape(jobs[k.OUT_HEIGHT, 0], jobs[k.OUT_WIDTH, 0]))
        shapes = map(self._shape, jobs[k.OUT_HEIGHT].tolist(), jobs[k.OUT_WIDTH].tolist())
        return [flat.reshape(shape) for flat, shape in zip(np.split(out, np.cumsum(sizes[:-1])), shapes, strict=True)]
