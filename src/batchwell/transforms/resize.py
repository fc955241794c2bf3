"""Resize and RandomResizedCrop."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from batchwell._native.arrays import Rows
from batchwell.dataset.field import Field
from batchwell.dataset.transform import BatchContext
from batchwell.errors import whole_number
from batchwell.transforms.arguments import parse_interpolation, parse_range, parse_size
from batchwell.transforms.base import BindSite, FieldOp
from batchwell.transforms.image import ImageTransform, image_size, resized


class _Resizing(ImageTransform):
    _per_plane = True
    interpolation: str
    antialias: bool

    def _op(self, site: BindSite, output: Field, plan: Callable[[Rows, BatchContext], None]) -> FieldOp:
        from batchwell.transforms.resize_op import ResizeOp

        interpolation = self.interpolation
        if site.field.kind == "mask" and interpolation != "nearest-exact":
            interpolation = "nearest"
        return ResizeOp(site.name, site.field, output, plan, interpolation, self.antialias)


class Resize(_Resizing):
    """Resize to `(height, width)`, or the shorter side to one number while the longer stays within `max_size`.

    With `size=None` the longer side becomes `max_size`. `interpolation` is "bilinear", "bicubic", "nearest" or
    "nearest-exact"; a mask gets "nearest" in place of the first two. Within 2 grey levels of torchvision.
    """

    def __init__(
        self,
        size: int | Sequence[int] | None,
        interpolation: Any = "bilinear",
        max_size: int | None = None,
        antialias: bool | None = True,
    ) -> None:
        self.size = None if size is None else parse_size(size)[: np.size(size)]
        self.interpolation = parse_interpolation(interpolation)
        self.max_size = None if max_size is None else whole_number("max_size", max_size, 1)
        self.antialias = bool(antialias)
        if self.size is None and self.max_size is None:
            raise ValueError("With size=None, give max_size, the length of the longer side.")
        if self.size and self.max_size and (len(self.size) == 2 or self.max_size <= self.size[0]):
            raise ValueError(f"max_size={max_size} needs size to be None or one number below it, not {size!r}.")

    def _require_aligned(self, sizes: Mapping[str, tuple[int | None, ...]], where: str = "") -> None:
        # A height and a width make any sizes equal.
        if len(self.size or ()) < 2:
            super()._require_aligned(sizes, where)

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
        from batchwell.transforms import resize_kernels as k

        jobs[..., k.RESIZED] = [self._new_size(*size) for size in jobs[..., k.LENGTH].tolist()]

    def _bind_image(self, site: BindSite) -> FieldOp:
        height, width = image_size(site.field)
        known = (height and width) or len(self.size or ()) == 2
        size = self._new_size(height or 0, width or 0) if known else (None, None)
        return self._op(site, resized(site.field, *size), self._plan)


class RandomResizedCrop(_Resizing):
    """Crop a random share `scale` of the area, with a random `ratio` of width to height, and resize it to `size`.

    After ten draws that do not fit, it takes the centre. `interpolation` and `antialias` are as for Resize.
    """

    random = True

    def __init__(
        self,
        size: int | Sequence[int],
        scale: Sequence[float] = (0.08, 1.0),
        ratio: Sequence[float] = (3 / 4, 4 / 3),
        interpolation: Any = "bilinear",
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

    def _bind_image(self, site: BindSite) -> FieldOp:
        def plan(jobs: Rows, context: BatchContext) -> None:
            from batchwell.transforms import resize_kernels as k

            k.draw_windows(context.uniform(site.stream, 2 * k.ATTEMPTS + 2), self.scale, self.ratio, jobs)
            jobs[..., k.RESIZED] = self.size

        return self._op(site, resized(site.field, *self.size), plan)
