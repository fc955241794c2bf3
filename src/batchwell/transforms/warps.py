"""Defines the transforms that rotate, shear or shift."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence
from typing import cast

import numpy as np

from batchwell._native.arrays import Array, Rows, Values
from batchwell.dataset.field import Field, fixed_shape
from batchwell.transforms import kernels as codes
from batchwell.transforms.arguments import (
    NO_FILL,
    Fill,
    Interpolation,
    ParsedFill,
    parse_fill,
    parse_interpolation,
    parse_numbers,
    parse_probability,
    parse_range,
    parse_range_about,
)
from batchwell.transforms.axes import image_size, resized
from batchwell.transforms.base import BindSite, FieldOp
from batchwell.transforms.edits import WARP_INTERPOLATIONS, EditOp, check_warped_sizes, warp_code
from batchwell.transforms.image import ImageTable, ImageTransform, fill_values, real_one
from batchwell.transforms.points import PointMap
from batchwell.transforms.transform import BatchContext

_QUARTER_COSINES = np.array([1.0, 0.0, -1.0, 0.0])
# A corner this near to a pixel's edge counts as on it.
_ROUNDING = 1e-4


def _shears(shear: object) -> tuple[float, ...]:
    numbers = parse_numbers("shear", shear)
    if len(numbers) not in (1, 2, 4):
        raise ValueError(f"shear must be one number, (least, most), or such a range for x and then y, not {shear!r}.")
    if len(numbers) == 4:
        return *parse_range("shear", numbers[:2]), *parse_range("shear", numbers[2:])
    return parse_range_about("shear", shear)


def _pair(name: str, value: object) -> tuple[float, float]:
    numbers = parse_numbers(name, value)
    if len(numbers) != 2:
        raise ValueError(f"{name} must be (x, y), not {value!r}.")
    return numbers[0], numbers[1]


class RandomAffine(ImageTransform):
    """Shear, rotate clockwise and scale about `center`, then shift by whole pixels, keeping the size.

    `degrees` and `shear` are ranges, or `d` for `(-d, d)`; four numbers shear along y too. `translate` is the largest
    shift, as shares of the width and height. `center` is `(x, y)` in pixels from the top left corner, by default the
    middle. `interpolation` is "nearest" or "bilinear". `fill` is as for RandomCrop.
    """

    random = per_plane = True

    def __init__(
        self,
        degrees: float | Sequence[float],
        translate: Sequence[float] | None = None,
        scale: Sequence[float] | None = None,
        shear: float | Sequence[float] | None = None,
        interpolation: Interpolation = "nearest",
        fill: Fill | None = NO_FILL,
        center: Sequence[float] | None = None,
    ) -> None:
        self.degrees = parse_range_about("degrees", degrees)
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

    def bind_image(self, site: BindSite) -> FieldOp:
        across, down = self.translate or (0, 0)
        shear = (*(self.shear or ()), 0, 0, 0, 0)
        ranges = np.array(
            [self.degrees, (-across, across), (-down, down), self.scale or (1, 1), shear[:2], shear[2:4]], np.float64
        )
        center = np.array(self.center or (), np.float64)
        code = warp_code(self.interpolation, site.field)

        def plan(table: Array, context: BatchContext) -> Array:
            from batchwell.transforms.kernels.edit_kernels import plan_affine

            edits = np.empty((len(context.positions), 1, codes.EDIT_SIZE))
            plan_affine(table, context.uniform(site.stream, len(ranges)), ranges, center, code, edits)
            return edits

        return EditOp(site, plan, warps=True, recolors=False, fill=self.fill)


class _TurnOp(FieldOp):
    """Turns each image anticlockwise about its middle, into an image that holds all of it.

    `turns(context)` gives the cosine and the sine of each sample's angle.
    """

    leaves_input = True

    def __init__(
        self,
        site: BindSite,
        turns: Callable[[BatchContext], tuple[Array, Array]],
        *,
        by_quarters: bool,
        code: int = codes.NEAREST,
        fill: ParsedFill | None = None,
    ) -> None:
        height, width = image_size(site.field)
        self.output: Field = site.field if by_quarters and height == width else resized(site.field, None, None)
        self._name, self._field, self._turns, self._by_quarters = site.name, site.field, turns, by_quarters
        self._code, self._fades = code, fill is not None
        self._fill = fill_values("fill", (0.0,) if by_quarters else site.field_fill(fill), site.field)

    def _plan(self, sizes: Rows, context: BatchContext) -> tuple[Array, Array, Rows]:
        """Return the matrices of the turns, and as (x, y) the turned images' extents and their new sizes."""
        cosines, sines = self._turns(context)
        matrices = np.stack([cosines, sines, -sines, cosines], axis=1).reshape(-1, 2, 2)
        old = sizes[:, ::-1]
        extents = (np.abs(matrices) @ old[..., None])[..., 0]
        # As in torchvision, the new image has every pixel of the old one's grid that the turned image reaches.
        low, high = (np.trunc((old + side * extents) / 2 / _ROUNDING) * _ROUNDING for side in (-1, 1))
        is_upright = np.abs(cosines * sines)[:, None] < _ROUNDING**3
        return matrices, extents, np.where(is_upright, extents.round(), np.ceil(high) - np.floor(low)).astype(np.int64)

    def point_maps(self, sizes: Rows, context: BatchContext) -> list[PointMap]:
        matrices, extents, new = self._plan(sizes, context)
        # As in torchvision, points are measured from the turned corners, which are within a pixel of the edges.
        offsets = extents[..., None] / 2 - matrices @ sizes[:, ::-1, None] / 2
        return [PointMap(np.concatenate([matrices, offsets], axis=2), new[:, ::-1], True, self._by_quarters, False)]

    def __call__(self, values: Values, context: BatchContext) -> Values:
        from batchwell.transforms.kernels.edit_kernels import warp_into

        table = ImageTable(values, self._field)
        sizes = np.broadcast_to(table.rows[:, 2:], (len(values), 2))
        matrices, _, new = self._plan(sizes, context)
        check_warped_sizes(self._name, np.maximum(sizes, new[:, ::-1]), context)
        back = matrices.transpose(0, 2, 1)
        offsets = (sizes[:, ::-1, None] - 1) / 2 - back @ (new[..., None] - 1) / 2
        edits = np.insert(np.concatenate([back, offsets], axis=2).reshape(-1, 6), 0, self._code, axis=1)
        outs: Values
        if (shape := fixed_shape(self.output)) is not None:
            outs = context.empty((len(values), *shape), table.like.dtype)
        else:
            fields = (dataclasses.replace(self._field, shape=sample.shape) for sample in values)
            shapes = (resized(field, *size).shape for field, size in zip(fields, new[:, ::-1].tolist(), strict=True))
            outs = [np.empty(cast("tuple[int, ...]", shape), table.like.dtype) for shape in shapes]
        out = ImageTable(outs, self.output)
        unit = real_one(self._field.dtype)
        warp_into(table.rows, out.rows, table.like, table.channels_last, edits, unit, self._fill, self._fades)
        return out.values()


class RandomRotation(ImageTransform):
    """Rotate anticlockwise by an angle in the range `degrees`, which may be `d` for `(-d, d)`.

    With `expand`, the result is large enough to hold the whole image, so sizes vary. The rest is as for RandomAffine.
    """

    random = per_plane = True

    def __init__(
        self,
        degrees: float | Sequence[float],
        interpolation: Interpolation = "nearest",
        expand: bool = False,
        center: Sequence[float] | None = None,
        fill: Fill | None = NO_FILL,
    ) -> None:
        self.degrees = parse_range_about("degrees", degrees)
        self.interpolation = parse_interpolation(interpolation, WARP_INTERPOLATIONS)
        self.expand = bool(expand)
        self.center = None if center is None else _pair("center", center)
        self.fill = None if fill is None else parse_fill(fill)
        if self.expand and self.center:
            raise ValueError(
                "With expand=True the result holds the whole image, whatever the centre. Leave center out."
            )

    def bind_image(self, site: BindSite) -> FieldOp:
        least, most = self.degrees
        if not self.expand:
            affine = RandomAffine((-most, -least), interpolation=self.interpolation, fill=self.fill, center=self.center)
            return affine.bind_image(site)

        def turns(context: BatchContext) -> tuple[Array, Array]:
            angles = np.radians(least + context.uniform(site.stream, 1)[:, 0] * (most - least))
            return np.cos(angles), np.sin(angles)

        return _TurnOp(site, turns, by_quarters=False, code=warp_code(self.interpolation, site.field), fill=self.fill)


class RandomRotate90(ImageTransform):
    """With probability `p`, turn by none, one, two or three quarters, which are equally likely.

    Images that are not square then vary in size.
    """

    random = per_plane = True

    def __init__(self, p: float = 1.0) -> None:
        self.p = parse_probability(p)

    def bind_image(self, site: BindSite) -> FieldOp:
        def turns(context: BatchContext) -> tuple[Array, Array]:
            draws = context.uniform(site.stream, 2)
            quarters = (draws[:, 1] * 4).astype(np.int64) * (draws[:, 0] < self.p)
            return _QUARTER_COSINES[quarters], _QUARTER_COSINES[quarters - 1]

        return _TurnOp(site, turns, by_quarters=True)
