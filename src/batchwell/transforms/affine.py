"""Random rotation, shift, scale and shear."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from batchwell._native.arrays import Array
from batchwell.dataset.transform import BatchContext
from batchwell.transforms.arguments import parse_fill, parse_interpolation, parse_numbers, parse_range
from batchwell.transforms.base import BindSite, FieldOp
from batchwell.transforms.image import ImageTransform
from batchwell.transforms.steps import STEP_SIZE, WARP_INTERPOLATIONS, StepsOp


def _angles(name: str, value: Any) -> tuple[float, float]:
    numbers = parse_numbers(name, value)
    if len(numbers) > 1:
        return parse_range(name, value)
    if numbers[0] < 0:
        raise ValueError(f"{name} must not be negative when it is one number, but is {value!r}.")
    return -numbers[0], numbers[0]


def _shears(shear: Any) -> tuple[float, ...]:
    numbers = parse_numbers("shear", shear)
    if len(numbers) not in (1, 2, 4):
        raise ValueError(f"shear must be one number, (least, most), or such a range for x and then y, not {shear!r}.")
    if len(numbers) == 4:
        return *parse_range("shear", numbers[:2]), *parse_range("shear", numbers[2:])
    return _angles("shear", shear)


def _pair(name: str, value: Any) -> tuple[float, float]:
    numbers = parse_numbers(name, value)
    if len(numbers) != 2:
        raise ValueError(f"{name} must be (x, y), not {value!r}.")
    return numbers[0], numbers[1]


class RandomAffine(ImageTransform):
    """Shear, rotate clockwise and scale about `center`, then shift by whole pixels, keeping the size.

    `degrees` and `shear` are ranges, or `d` for `(-d, d)`; four numbers shear along y too. `translate` is the largest
    shift, as shares of the width and height. `center` is `(x, y)` in pixels from the top left corner, by default the
    middle. `interpolation` is "nearest" or "bilinear". A mask that shares the image's transforms is filled with 0.
    """

    random = _per_plane = True

    def __init__(
        self,
        degrees: float | Sequence[float],
        translate: Sequence[float] | None = None,
        scale: Sequence[float] | None = None,
        shear: float | Sequence[float] | None = None,
        interpolation: Any = "nearest",
        fill: float | Sequence[float] | None = 0,
        center: Sequence[float] | None = None,
    ) -> None:
        self.degrees = _angles("degrees", degrees)
        self.translate = None if translate is None else _pair("translate", translate)
        self.scale = None if scale is None else parse_range("scale", scale)
        self.shear = None if shear is None else _shears(shear)
        self.interpolation = parse_interpolation(interpolation, WARP_INTERPOLATIONS)
        self.fill = None if fill is None else parse_fill(fill)
        self.center = None if center is None else _pair("center", center)
        if not all(0 <= share <= 1 for share in self.translate or ()):
            raise ValueError(f"translate must be shares of the width and height, from 0 to 1, not {translate!r}.")
        if self.scale is not None and self.scale[0] <= 0:
            raise ValueError(f"scale must be above 0, not {scale!r}.")

    def _bind_image(self, site: BindSite) -> FieldOp:
        across, down = self.translate or (0, 0)
        shear = (*(self.shear or ()), 0, 0, 0, 0)
        ranges = np.array(
            [self.degrees, (-across, across), (-down, down), self.scale or (1, 1), shear[:2], shear[2:4]], np.float64
        )
        center = np.array(self.center or (), np.float64)
        bilinear = self.interpolation == "bilinear" and site.field.kind != "mask"

        def plan(table: Array, context: BatchContext) -> Array:
            from batchwell.transforms.affine_kernels import plan_affine

            steps = np.empty((len(context.positions), 1, STEP_SIZE))
            plan_affine(table, context.uniform(site.stream, len(ranges)), ranges, center, bilinear, steps)
            return steps

        return StepsOp(site, plan, warps=True, recolors=False, fill=self.fill)
