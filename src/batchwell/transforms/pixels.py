"""Defines the crops, padding and flips, and the one operation that runs them with scaling and channel order."""

from __future__ import annotations

import dataclasses
import functools
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar, cast

import numpy as np

from batchwell._native.arrays import Array, DType, Rows, Values, as_bytes
from batchwell._native.buffers import STREAMED_BYTES
from batchwell.dataset.field import Field, fits
from batchwell.errors import DataError, unknown
from batchwell.transforms.arguments import (
    NO_FILL,
    Fill,
    ParsedFill,
    parse_fill,
    parse_padding,
    parse_probability,
    parse_size,
)
from batchwell.transforms.axes import channel_count, image_size, resized
from batchwell.transforms.base import BindSite, FieldOp
from batchwell.transforms.image import ImageTransform, fill_values
from batchwell.transforms.kernels import Real
from batchwell.transforms.points import PointMap
from batchwell.transforms.transform import BatchContext

_PADDING_MODES = ("constant", "edge", "reflect", "symmetric")
# Samples with their channels last are converted this many pixels at a time.
_PIXELS_AT_ONCE = 256
# A sample up to this size stays in a core's own cache between its conversion and its copy to the batch.
_MOST_STAGED_BYTES = 1 << 18


@dataclass(frozen=True)
class Padding:
    """What lies beyond an image's edges: the `fill` in the mode "constant", and its own pixels in the others."""

    mode: str
    fill: Array


class Move(ABC):
    """A crop, a padding or a flip. It changes which pixels the output shows, and touches none of them."""

    padding: Padding | None = None
    # Whether it changes the image's edges.
    crops = False
    # Whether it gives images of one size different sizes.
    varies_size = False

    @abstractmethod
    def apply(self, down: Rows, across: Rows, context: BatchContext) -> None:
        """Change the spans of the two axes, which `pixel_kernels` describes, in place."""


@dataclass(frozen=True)
class Scaling:
    """The figures of `(value * scale - mean) / std`, with one mean and std or one for each channel."""

    scale: float = 1.0
    mean: tuple[float, ...] = (0.0,)
    std: tuple[float, ...] = (1.0,)


def kernels_take(dtype: DType) -> bool:
    """Tell whether the kernels can compute with values of `dtype`."""
    return dtype.kind in "biu" or dtype in (np.float32, np.float64)


class PixelOp(FieldOp):
    """Applies moves, then a scaling, then the channel order of `output`, in one pass.

    The axes of `field` are "hw", "hwc" or "chw".
    """

    leaves_input = True

    def __init__(
        self, field: Field, output: Field, moves: tuple[Move, ...] = (), scaling: Scaling | None = None
    ) -> None:
        self.field = field
        self.output: Field = output
        self.moves = moves
        self.scaling = scaling
        self._channels = channel_count(field) or 0
        self.padding = next((move.padding for move in moves if move.padding), None)
        self._mode = _PADDING_MODES.index(self.padding.mode if self.padding else "constant")

    def fuse(self, following: FieldOp) -> FieldOp | None:
        if not isinstance(following, PixelOp):
            return None
        # Padding shows the edges of the whole input, and its fill is scaled with the image.
        if following.padding and (self.scaling or any(move.crops for move in self.moves)):
            return None
        scaling = self.scaling or following.scaling
        if self.scaling and following.scaling:
            if self.scaling != Scaling(self.scaling.scale) or following.scaling.scale != 1:
                return None
            scaling = dataclasses.replace(following.scaling, scale=self.scaling.scale)
        if self.output.dtype != following.output.dtype and self.scaling:
            return None
        return PixelOp(self.field, following.output, self.moves + following.moves, scaling)

    def _blank(self, area: int) -> Array:
        """Return the bytes of a sample of `area` pixels that is all fill, before scaling."""
        if self.padding is None or self.padding.mode != "constant":
            return np.empty(0, np.uint8)
        fill = np.broadcast_to(self.padding.fill.astype(self.field.dtype), self._channels)
        if self.field.axes == "chw":
            return as_bytes(fill.repeat(area))
        # Repeating bytes doubles the copied part each time, where np.tile copies pixel by pixel.
        return np.frombuffer(bytearray(fill.tobytes()) * area, np.uint8)

    @functools.cached_property
    def _fixed_blank(self) -> Array | None:
        height, width = image_size(self.output)
        return None if height is None or width is None else self._blank(height * width)

    @functools.cached_property
    def _coefficients(self) -> tuple[Real | None, Array, Array]:
        """Return the scale, the means and the inverses of the deviations, as the kernel takes them."""
        scaling = self.scaling or Scaling()
        real = self.output.dtype.type if self.scaling else np.float32
        figures = (np.array(scaling.mean), 1 / np.array(scaling.std))
        means, inverses = (np.resize(figure, self._channels * _PIXELS_AT_ONCE).astype(real) for figure in figures)
        return cast(Real, real(scaling.scale)) if self.scaling else None, means, inverses

    def _checked(self, shape: tuple[int, ...], array: Array) -> tuple[int, ...]:
        """Return a sample's height and width. It must be just what the field says, as kernels work from addresses."""
        if not (fits(shape, self.field) and array.dtype == self.field.dtype and array.flags.c_contiguous):
            raise ValueError(f"A sample is {array.dtype} {shape}, but its field is {self.field}.")
        size = shape[1:] if self.field.axes == "chw" else shape[:2]
        if 0 in size and self._mode != _PADDING_MODES.index("constant"):
            raise DataError(f"An image with no pixels has no edge for padding_mode={_PADDING_MODES[self._mode]!r}.")
        return size

    def _jobs(self, values: Values, context: BatchContext) -> Rows:
        """Return a column for each sample, which says where it is and which part of it the output shows."""
        from batchwell.transforms.kernels import pixel_kernels as k

        def whole(address: int, height: int, width: int) -> tuple[int, ...]:
            return address, height, width, height, 0, 1, width, 0, 1

        jobs = np.empty((k.JOB_SIZE, len(values)), np.int64)
        if isinstance(values, np.ndarray):
            jobs.T[:] = whole(values.ctypes.data, *self._checked(values.shape[1:], values))
            jobs[k.SOURCE] += np.arange(len(values)) * (values.nbytes // len(values))
        else:
            jobs.T[:] = [whole(sample.ctypes.data, *self._checked(sample.shape, sample)) for sample in values]
        for move in self.moves:
            move.apply(jobs[k.OUT_HEIGHT : k.OUT_WIDTH], jobs[k.OUT_WIDTH :], context)
        return jobs

    def point_maps(self, sizes: Rows, context: BatchContext) -> list[PointMap]:
        spans = np.zeros((2, 3, len(sizes)), np.int64)
        spans[:, 0], spans[:, 2] = sizes.T, 1
        for move in self.moves:
            move.apply(spans[0], spans[1], context)
        shown, origins, steps = spans.transpose(1, 2, 0)
        offsets = np.where(steps > 0, -origins, origins + 1)
        return [PointMap.along_axes(steps, offsets, shown, any(move.crops for move in self.moves), True)]

    def _shape(self, height: int, width: int) -> tuple[int, ...]:
        if self.output.axes == "hw":
            return height, width
        return (self._channels, height, width) if self.output.axes == "chw" else (height, width, self._channels)

    def _fill(self, out: Array, jobs: Rows, height: int, width: int) -> None:
        """Write the samples end to end into `out`. None of them is taller than `height` or wider than `width`."""
        from batchwell.transforms.kernels import pixel_kernels as k

        channels, dtype = self._channels, self.field.dtype
        planes = channels if self.field.axes == "chw" else 1
        blank = self._blank(height * width) if self._fixed_blank is None else self._fixed_blank
        placing = jobs, planes, channels // planes * dtype.itemsize, self._mode, blank, np.empty(width, np.int64)
        if self.scaling is None and (channels == 1 or self.field.axes == self.output.axes):
            k.place(*placing, as_bytes(out))
            return
        if self.scaling is None:
            # Only the size of an element matters, so any type can be moved.
            dtype = np.dtype(f"u{dtype.itemsize}")
            out = out.view(dtype)
        scratch = np.empty(height * width * channels, dtype)
        streams = k.STAGING_PAYS and out.nbytes >= STREAMED_BYTES and len(scratch) * out.itemsize <= _MOST_STAGED_BYTES
        staging = np.empty(len(scratch) if streams else 0, out.dtype)
        k.place_and_convert(*placing, out.reshape(-1), scratch, staging, self.output.axes != "hwc", *self._coefficients)

    def __call__(self, values: Values, context: BatchContext) -> Values:
        from batchwell.transforms.kernels import pixel_kernels as k

        if isinstance(values, np.ndarray):
            values = np.ascontiguousarray(values)
        jobs = self._jobs(values, context)
        stays_array = isinstance(values, np.ndarray) and not any(move.varies_size for move in self.moves)
        if stays_array or None not in self.output.shape:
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


@dataclass(frozen=True)
class _Flip(Move):
    horizontal: bool
    p: float
    stream: str

    def apply(self, down: Rows, across: Rows, context: BatchContext) -> None:
        from batchwell.transforms.kernels import pixel_kernels as k

        k.flip(context.stream_key(self.stream), context.positions, self.p, across if self.horizontal else down)


@dataclass(frozen=True)
class _Crop(Move):
    name: str
    size: tuple[int, int]
    # The stream that draws the place, or None for the centre.
    stream: str | None = None
    margins: tuple[int, int, int, int] = (0, 0, 0, 0)
    pad_if_needed: bool = False
    padding: Padding | None = None
    crops = True

    def misfit(self, height: int | None, width: int | None) -> str | None:
        """Return why an image of this size cannot be cropped, or None if it can."""
        left, top, right, bottom = self.margins
        short = height is not None and height + top + bottom < self.size[0]
        narrow = width is not None and width + left + right < self.size[1]
        if self.pad_if_needed or not (short or narrow):
            return None
        return (
            f"the crop of {self.size[0]} x {self.size[1]} is larger than the image of {height} x {width}"
            f"{' with its padding' if any(self.margins) else ''}. "
            "Use a smaller size, Resize first, or use RandomCrop with pad_if_needed=True."
        )

    def apply(self, down: Rows, across: Rows, context: BatchContext) -> None:
        from batchwell.transforms.kernels import pixel_kernels as k

        left, top, right, bottom = self.margins
        key = -1 if self.stream is None else context.stream_key(self.stream)
        heights = down[k.SIZE].copy()
        # The place of the first image that is too small, or -1.
        place = k.crop(key, context.positions, 0, self.size[0], top, bottom, self.pad_if_needed, down)
        if place < 0:
            place = k.crop(key, context.positions, 1, self.size[1], left, right, self.pad_if_needed, across)
        if place >= 0:
            cause = self.misfit(heights[place], across[k.SIZE, place])
            raise DataError(f"Field {self.name!r}, row {context.rows[place]}: {cause}")


@dataclass(frozen=True)
class _Pad(Move):
    margins: tuple[int, int, int, int]
    padding: Padding
    crops = True

    def apply(self, down: Rows, across: Rows, context: BatchContext) -> None:
        from batchwell.transforms.kernels import pixel_kernels as k

        left, top, right, bottom = self.margins
        for span, before, after in ((down, top, bottom), (across, left, right)):
            span[k.ORIGIN] -= span[k.STEP] * before
            span[k.SIZE] += before + after


def moved_by(field: Field, output: Field, move: Move) -> FieldOp:
    """Return the operation that makes one move."""
    if channel_count(field) is None:
        raise ValueError("the number of channels varies. Open the images with mode='RGB' or 'L'.")
    return PixelOp(field, output, (move,))


def _cropped(field: Field, crop: _Crop) -> FieldOp:
    misfit = crop.misfit(*image_size(field))
    if misfit:
        raise ValueError(misfit)
    return moved_by(field, resized(field, *crop.size), crop)


def _holds(field: Field, size: tuple[int, int]) -> bool:
    """Tell whether every image of the field is at least of this size."""
    return all(length and length >= least for length, least in zip(image_size(field), size, strict=True))


def _parse_mode(padding_mode: str) -> str:
    if padding_mode not in _PADDING_MODES:
        raise ValueError(unknown("padding_mode", padding_mode, _PADDING_MODES))
    return padding_mode


class Padded(ImageTransform):
    """The base of the transforms that pad."""

    per_plane = takes_complex = True
    fill: ParsedFill
    padding_mode: str

    def _padding(self, site: BindSite) -> Padding:
        fill = site.field_fill(self.fill) if self.padding_mode == "constant" else (0.0,)
        return Padding(self.padding_mode, fill_values("fill", fill, site.field))


class Pad(Padded):
    """Pad by one number of pixels, by `(sides, top and bottom)`, or by `(left, top, right, bottom)`.

    `fill` and `padding_mode` are as for RandomCrop.
    """

    def __init__(self, padding: int | Sequence[int], fill: Fill = NO_FILL, padding_mode: str = "constant") -> None:
        self.padding = parse_padding(padding)
        self.fill = parse_fill(fill)
        self.padding_mode = _parse_mode(padding_mode)

    def bind_image(self, site: BindSite) -> FieldOp:
        (height, width), (left, top, right, bottom) = image_size(site.field), self.padding
        size = None if height is None else height + top + bottom, None if width is None else width + left + right
        return moved_by(site.field, resized(site.field, *size), _Pad(self.padding, self._padding(site)))


class RandomCrop(Padded):
    """Pad, then crop at a random place. `padding_mode` is "constant", "edge", "reflect" or "symmetric".

    `size` is one number or `(height, width)`, and `padding` is as for Pad.
    `fill` is the image's, by default 0. A mask needs its own, as in `{"image": 0, "mask": 255}`.
    """

    random = True

    def __init__(
        self,
        size: int | Sequence[int],
        padding: int | Sequence[int] | None = None,
        pad_if_needed: bool = False,
        fill: Fill = NO_FILL,
        padding_mode: str = "constant",
    ) -> None:
        self.size = parse_size(size)
        self.padding = parse_padding(padding)
        self.pad_if_needed = bool(pad_if_needed)
        self.fill = parse_fill(fill)
        self.padding_mode = _parse_mode(padding_mode)

    def bind_image(self, site: BindSite) -> FieldOp:
        may_grow = self.pad_if_needed and not _holds(site.field, self.size)
        padding = self._padding(site) if any(self.padding) or may_grow else None
        crop = _Crop(site.name, self.size, site.stream, self.padding, self.pad_if_needed, padding)
        return _cropped(site.field, crop)


class CenterCrop(ImageTransform):
    """Crop the centre. An image smaller than `size` is an error."""

    per_plane = takes_complex = True

    def __init__(self, size: int | Sequence[int]) -> None:
        self.size = parse_size(size)

    def bind_image(self, site: BindSite) -> FieldOp:
        return _cropped(site.field, _Crop(site.name, self.size))


class PaddingCenterCrop(CenterCrop):
    """Crop the centre, and pad a smaller image with 0. It stands in for torchvision's CenterCrop."""

    def bind_image(self, site: BindSite) -> FieldOp:
        if _holds(site.field, self.size):
            return super().bind_image(site)
        padding = Padding("constant", fill_values("fill", (0.0,), site.field))
        return _cropped(site.field, _Crop(site.name, self.size, pad_if_needed=True, padding=padding))


class _RandomFlip(ImageTransform):
    random = per_plane = takes_complex = True
    _horizontal: ClassVar[bool]

    def __init__(self, p: float = 0.5) -> None:
        self.p = parse_probability(p)

    def bind_image(self, site: BindSite) -> FieldOp:
        return moved_by(site.field, site.field, _Flip(self._horizontal, self.p, site.stream))


class RandomHorizontalFlip(_RandomFlip):
    """Mirror left to right, with probability `p`."""

    _horizontal = True


class RandomVerticalFlip(_RandomFlip):
    """Mirror top to bottom, with probability `p`."""

    _horizontal = False
