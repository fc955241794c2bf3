"""Crops and flips."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

from batchwell._native.arrays import Rows
from batchwell.dataset.field import Field
from batchwell.dataset.transform import BatchContext
from batchwell.errors import DataError, unknown
from batchwell.transforms.arguments import parse_fill, parse_padding, parse_probability, parse_size
from batchwell.transforms.base import BindSite, FieldOp
from batchwell.transforms.image import ImageTransform, channel_count, fill_values, image_size, resized
from batchwell.transforms.pixels import PADDING_MODES, Move, Padding, PixelOp


@dataclass(frozen=True)
class Flip(Move):
    horizontal: bool
    p: float
    stream: str

    def apply(self, down: Rows, across: Rows, context: BatchContext) -> None:
        from batchwell.transforms import move_kernels as k

        k.flip(context.stream_key(self.stream), context.positions, self.p, across if self.horizontal else down)


@dataclass(frozen=True)
class Crop(Move):
    name: str
    size: tuple[int, int]
    # Draws the place; None takes the centre.
    stream: str | None = None
    margins: tuple[int, int, int, int] = (0, 0, 0, 0)
    pad_if_needed: bool = False
    padding: Padding | None = None
    crops = True

    def misfit(self, height: int | None, width: int | None) -> str | None:
        """Why an image of this size cannot be cropped."""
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
        from batchwell.transforms import move_kernels as k

        left, top, right, bottom = self.margins
        key = -1 if self.stream is None else context.stream_key(self.stream)
        heights = down[k.SIZE].copy()
        at = k.crop(key, context.positions, 0, self.size[0], top, bottom, self.pad_if_needed, down)
        if at < 0:
            at = k.crop(key, context.positions, 1, self.size[1], left, right, self.pad_if_needed, across)
        if at >= 0:
            raise DataError(
                f"Field {self.name!r}, row {context.rows[at]}: {self.misfit(heights[at], across[k.SIZE, at])}"
            )


def _moved(field: Field, output: Field, move: Move) -> FieldOp:
    if channel_count(field) is None:
        raise ValueError("the number of channels varies. Open the images with mode='RGB' or 'L'.")
    return PixelOp(field, output, (move,))


def _cropped(field: Field, crop: Crop) -> FieldOp:
    misfit = crop.misfit(*image_size(field))
    if misfit:
        raise ValueError(misfit)
    return _moved(field, resized(field, *crop.size), crop)


class RandomCrop(ImageTransform):
    """Pad, then crop at a random place. `padding_mode` is "constant", "edge", "reflect" or "symmetric".

    `fill` is the image's; a mask that shares the image's transforms is filled with 0.
    """

    random = _per_plane = True

    def __init__(
        self,
        size: int | Sequence[int],
        padding: int | Sequence[int] | None = None,
        pad_if_needed: bool = False,
        fill: float | Sequence[float] = 0,
        padding_mode: str = "constant",
    ) -> None:
        if padding_mode not in PADDING_MODES:
            raise ValueError(unknown("padding_mode", padding_mode, PADDING_MODES))
        self.size = parse_size(size)
        self.padding = parse_padding(padding)
        self.pad_if_needed = bool(pad_if_needed)
        self.fill = parse_fill(fill)
        self.padding_mode = padding_mode

    def _bind_image(self, site: BindSite) -> FieldOp:
        padding = None
        if any(self.padding) or self.pad_if_needed:
            fill = (0.0,) if site.follows_image else self.fill
            padding = Padding(self.padding_mode, fill_values("fill", fill, site.field))
        crop = Crop(site.name, self.size, site.stream, self.padding, self.pad_if_needed, padding)
        return _cropped(site.field, crop)


class CenterCrop(ImageTransform):
    """Crop the centre. An image smaller than `size` is an error."""

    _per_plane = True

    def __init__(self, size: int | Sequence[int]) -> None:
        self.size = parse_size(size)

    def _bind_image(self, site: BindSite) -> FieldOp:
        return _cropped(site.field, Crop(site.name, self.size))


class _RandomFlip(ImageTransform):
    random = _per_plane = True
    _horizontal: ClassVar[bool]

    def __init__(self, p: float = 0.5) -> None:
        self.p = parse_probability(p)

    def _bind_image(self, site: BindSite) -> FieldOp:
        return _moved(site.field, site.field, Flip(self._horizontal, self.p, site.stream))


class RandomHorizontalFlip(_RandomFlip):
    """Mirror left to right, with probability `p`."""

    _horizontal = True


class RandomVerticalFlip(_RandomFlip):
    """Mirror top to bottom, with probability `p`."""

    _horizontal = False
