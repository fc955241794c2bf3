"""Defines the random warps, colour changes and erasing, which change images in place.

Warps and colour changes are edits. A transform plans a few edits for each sample, and one kernel runs them all.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from batchwell._native.arrays import Array, Values
from batchwell.dataset.field import Field
from batchwell.dataset.transform import BatchContext
from batchwell.errors import DataError, whole_number
from batchwell.transforms import kernels as codes
from batchwell.transforms.base import (
    BindSite,
    FieldOp,
    Interpolation,
    parse_fill,
    parse_interpolation,
    parse_numbers,
    parse_probability,
    parse_range,
)
from batchwell.transforms.image import (
    ImageTable,
    ImageTransform,
    fill_values,
    real_one,
    require_grey_or_rgb,
    stored_type,
)

_WARP_INTERPOLATIONS = ("nearest", "bilinear")
# A warp finds pixels by float32 positions and 32-bit offsets.
_LONGEST_WARPED_SIDE = 1 << 20
_MOST_WARPED_PIXELS = 1 << 31


def _require_colors(field: Field) -> None:
    if field.dtype != np.uint8 and field.dtype.kind != "f":
        raise ValueError(f"it needs uint8, or floats in 0..1, not {field.dtype}. Put ToFloat(max=...) before it.")
    require_grey_or_rgb(field)


class _EditOp(FieldOp):
    """This operation runs the edits that `plan(table, context)` gives, as an array of (samples, edits, EDIT_SIZE).

    It runs warps only if `warps`, and colour changes only if `recolors`; what does not run is not compiled. A `fill` of
    None is 0, with edges that do not fade into it.
    """

    def __init__(
        self,
        site: BindSite,
        plan: Callable[[Array, BatchContext], Array],
        *,
        warps: bool,
        recolors: bool,
        jitter_only: bool = False,
        fill: tuple[float, ...] | None = None,
    ) -> None:
        field = site.field
        if recolors:
            _require_colors(field)
        self.output: Field = field
        self._name, self._plan = site.name, plan
        values = (0.0,) if fill is None or site.follows_image else fill
        self._fill = fill_values("fill", values, field) if warps else None
        self._fades = fill is not None
        self._beyond_jitter = None if jitter_only else True
        self._one = real_one(field.dtype)
        self._white = self._one * (255 if field.dtype == np.uint8 else 1) if recolors else None

    def _check_sizes(self, table: ImageTable, context: BatchContext) -> None:
        for index, (_, _, height, width) in enumerate(table.rows.tolist()):
            if max(height, width) > _LONGEST_WARPED_SIDE or height * width > _MOST_WARPED_PIXELS:
                raise DataError(
                    f"Field {self._name!r}, row {context.rows[index]}: {height:,} x {width:,} pixels are too many "
                    f"to warp (at most {_LONGEST_WARPED_SIDE:,} a side and {_MOST_WARPED_PIXELS:,} in all). "
                    "Crop or resize first."
                )

    def __call__(self, values: Values, context: BatchContext) -> Values:
        from batchwell.transforms.kernels.edit_kernels import run_edits

        table = ImageTable(values, self.output)
        if self._fill is not None:
            self._check_sizes(table, context)
        edits = self._plan(table.rows, context)
        settings = self._fill, self._fades, self._white, self._beyond_jitter
        run_edits(table.rows, table.like, table.channels_last, edits, self._one, *settings)
        return table.values()


def _range_about(name: str, value: object, middle: float = 0.0) -> tuple[float, float]:
    """Return an argument that is a range, or one number for the range that reaches so far from `middle`."""
    numbers = parse_numbers(name, value)
    if len(numbers) > 1:
        return parse_range(name, value)
    if numbers[0] < 0:
        raise ValueError(f"{name} must not be negative when it is one number, but is {value!r}.")
    return (middle - numbers[0], middle + numbers[0]) if middle else (-numbers[0], numbers[0])


def _shears(shear: object) -> tuple[float, ...]:
    numbers = parse_numbers("shear", shear)
    if len(numbers) not in (1, 2, 4):
        raise ValueError(f"shear must be one number, (least, most), or such a range for x and then y, not {shear!r}.")
    if len(numbers) == 4:
        return *parse_range("shear", numbers[:2]), *parse_range("shear", numbers[2:])
    return _range_about("shear", shear)


def _pair(name: str, value: object) -> tuple[float, float]:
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
        interpolation: Interpolation = "nearest",
        fill: float | Sequence[float] | None = 0,
        center: Sequence[float] | None = None,
    ) -> None:
        self.degrees = _range_about("degrees", degrees)
        self.translate = None if translate is None else _pair("translate", translate)
        self.scale = None if scale is None else parse_range("scale", scale)
        self.shear = None if shear is None else _shears(shear)
        self.interpolation = parse_interpolation(interpolation, _WARP_INTERPOLATIONS)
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
            from batchwell.transforms.kernels.edit_kernels import plan_affine

            edits = np.empty((len(context.positions), 1, codes.EDIT_SIZE))
            plan_affine(table, context.uniform(site.stream, len(ranges)), ranges, center, bilinear, edits)
            return edits

        return _EditOp(site, plan, warps=True, recolors=False, fill=self.fill)


def _amounts(name: str, value: object, neutral: float) -> tuple[float, float] | None:
    """Return the range of a change of colour, or None if it changes nothing."""
    amounts = None if value is None else _range_about(name, value, neutral)
    return None if amounts == (neutral, neutral) else amounts


def _factors(name: str, value: object) -> tuple[float, float] | None:
    factors = _amounts(name, value, 1.0)
    if factors is None or factors[0] >= 0:
        return factors
    if len(parse_numbers(name, value)) > 1:
        raise ValueError(f"{name} must be a range of factors from 0 upwards, not {value!r}.")
    return 0.0, factors[1]


class ColorJitter(ImageTransform):
    """Change brightness, contrast, saturation and hue by random amounts, in random order.

    The first three are ranges of factors, or `x` for `(max(0, 1 - x), 1 + x)`. `hue` is a range of turns within
    -0.5..0.5, or `x` for `(-x, x)`. It needs uint8 or floats in 0..1, with 1 or 3 channels.
    """

    random = _changes_values = True

    def __init__(
        self,
        brightness: float | Sequence[float] | None = None,
        contrast: float | Sequence[float] | None = None,
        saturation: float | Sequence[float] | None = None,
        hue: float | Sequence[float] | None = None,
    ) -> None:
        self.brightness = _factors("brightness", brightness)
        self.contrast = _factors("contrast", contrast)
        self.saturation = _factors("saturation", saturation)
        self.hue = _amounts("hue", hue, 0.0)
        if any(abs(turns) > 0.5 for turns in self.hue or ()):
            raise ValueError(f"hue must lie within -0.5..0.5 of a turn, not {hue!r}.")

    def _bind_image(self, site: BindSite) -> FieldOp:
        ranges = {
            codes.BRIGHTNESS: self.brightness,
            codes.CONTRAST: self.contrast,
            codes.SATURATION: self.saturation,
            codes.HUE: self.hue,
        }
        changes = np.array([(code, *bounds) for code, bounds in ranges.items() if bounds], np.float64).reshape(-1, 3)

        def plan(table: Array, context: BatchContext) -> Array:
            from batchwell.transforms.kernels.edit_kernels import plan_jitter

            edits = np.empty((len(context.positions), len(changes), codes.EDIT_SIZE))
            plan_jitter(context.uniform(site.stream, 2 * len(changes)), changes, edits)
            return edits

        return _EditOp(site, plan, warps=False, recolors=True, jitter_only=True)


@dataclass(frozen=True)
class _FullStrength:
    """These are a policy's operations at their strongest."""

    shear: float
    shift: float
    shifts_by_size: bool  # Otherwise `shift` is in pixels.
    degrees: float
    factor: float  # This is the distance from 1.
    bits_dropped: int


def _ramp(first: float, last: float, bins: int) -> Array:
    """Return evenly spaced float32 values, counted from both ends as in torch: the last bit decides whole pixels."""
    first, last = float(np.float32(first)), float(np.float32(last))
    gap = float(np.float32((last - first) / (bins - 1)))
    index = np.arange(bins)
    ramp = np.where(index < bins // 2, first + gap * index, last - gap * index[::-1])
    return ramp.astype(np.float32).astype(np.float64)


def _operations(full: _FullStrength, bins: int) -> dict[int, Array]:
    """Return each operation's amounts by strength and sign, in torchvision's order."""

    def signed(most: float) -> Array:
        return _ramp(0, most, bins)[:, None] * [-1, 1]

    def unsigned(amounts: Array) -> Array:
        return amounts[:, None] * [1.0, 1.0]

    nothing, factors = signed(0), 1 + signed(full.factor)
    bits = np.rint(8 - np.arange(bins, dtype=np.float32) / np.float32((bins - 1) / full.bits_dropped))
    return {
        codes.IDENTITY: nothing,
        codes.SHEAR_X: signed(full.shear),
        codes.SHEAR_Y: signed(full.shear),
        codes.TRANSLATE_X: signed(full.shift),
        codes.TRANSLATE_Y: signed(full.shift),
        codes.ROTATE: signed(full.degrees),
        codes.BRIGHTNESS: factors,
        codes.SATURATION: factors,
        codes.CONTRAST: factors,
        codes.SHARPNESS: factors,
        codes.POSTERIZE: unsigned(bits),
        codes.SOLARIZE: unsigned(_ramp(1, 0, bins)),
        codes.AUTOCONTRAST: nothing,
        codes.EQUALIZE: nothing,
    }


class _Policy(ImageTransform):
    """A policy chooses among fourteen operations for each sample."""

    random = True

    def __init__(
        self, num_magnitude_bins: int, interpolation: Interpolation, fill: float | Sequence[float] | None
    ) -> None:
        self.num_magnitude_bins = whole_number("num_magnitude_bins", num_magnitude_bins, 2)
        self.interpolation = parse_interpolation(interpolation, _WARP_INTERPOLATIONS)
        self.fill = None if fill is None else parse_fill(fill)

    def _choosing(self, site: BindSite, full: _FullStrength, count: int, strengths: slice) -> FieldOp:
        """Return the operation that makes `count` choices, each at one of the `strengths`."""
        choices = _operations(full, self.num_magnitude_bins)
        operations = np.array(list(choices), np.int64)
        amounts = np.stack([amount[strengths] for amount in choices.values()])
        is_mask = site.field.kind == "mask"
        bilinear = self.interpolation == "bilinear" and not is_mask

        def plan(table: Array, context: BatchContext) -> Array:
            from batchwell.transforms.kernels.edit_kernels import plan_augment

            edits = np.empty((len(context.positions), count, codes.EDIT_SIZE))
            draws = context.uniform(site.stream, 3 * count)
            plan_augment(table, draws, operations, amounts, full.shifts_by_size, bilinear, edits)
            return edits

        return _EditOp(site, plan, warps=True, recolors=not is_mask, fill=self.fill)


class TrivialAugmentWide(_Policy):
    """Apply one of 14 operations at a random strength (Müller and Hutter, 2021).

    It needs uint8 or floats in 0..1, with 1 or 3 channels. A mask gets the shears, shifts and rotation only.
    """

    def __init__(
        self,
        num_magnitude_bins: int = 31,
        interpolation: Interpolation = "nearest",
        fill: float | Sequence[float] | None = None,
    ) -> None:
        super().__init__(num_magnitude_bins, interpolation, fill)

    def _bind_image(self, site: BindSite) -> FieldOp:
        full = _FullStrength(shear=0.99, shift=32, shifts_by_size=False, degrees=135, factor=0.99, bits_dropped=6)
        return self._choosing(site, full, 1, slice(None))


class RandAugment(_Policy):
    """Apply `num_ops` of 14 operations, each at the strength `magnitude` (Cubuk and others, 2020).

    It needs uint8 or floats in 0..1, with 1 or 3 channels. A mask gets the shears, shifts and rotations only.
    """

    def __init__(
        self,
        num_ops: int = 2,
        magnitude: int = 9,
        num_magnitude_bins: int = 31,
        interpolation: Interpolation = "nearest",
        fill: float | Sequence[float] | None = None,
    ) -> None:
        self.num_ops = whole_number("num_ops", num_ops)
        self.magnitude = whole_number("magnitude", magnitude)
        super().__init__(num_magnitude_bins, interpolation, fill)
        if self.magnitude >= self.num_magnitude_bins:
            raise ValueError(f"magnitude must be below num_magnitude_bins ({num_magnitude_bins}), not {magnitude}.")

    def _bind_image(self, site: BindSite) -> FieldOp:
        full = _FullStrength(shear=0.3, shift=150 / 331, shifts_by_size=True, degrees=30, factor=0.9, bits_dropped=4)
        return self._choosing(site, full, self.num_ops, slice(self.magnitude, self.magnitude + 1))


class _EraseOp(FieldOp):
    def __init__(self, site: BindSite, p: float, ranges: Array, fill: Array) -> None:
        self.output: Field = site.field
        self._stream, self._p, self._ranges, self._fill = site.stream, p, ranges, fill

    def __call__(self, values: Values, context: BatchContext) -> Values:
        from batchwell.transforms.kernels.image_kernels import erase

        table = ImageTable(values, self.output)
        draws = context.uniform(self._stream, 4 + 2 * codes.ATTEMPTS)
        erase(table.rows, table.like, table.channels_last, draws, self._p, self._ranges, self._fill)
        return table.values()


class RandomErasing(ImageTransform):
    """With probability `p`, overwrite a rectangle: `scale` bounds its share of the area, `ratio` its height / width.

    `value` is a number, one for each channel, or "random" for standard normal noise. `inplace` is accepted for code
    written for torchvision, and has no effect: the dataset is never changed.
    """

    random = _changes_values = _per_plane = True

    def __init__(
        self,
        p: float = 0.5,
        scale: Sequence[float] = (0.02, 0.33),
        ratio: Sequence[float] = (0.3, 3.3),
        value: float | Sequence[float] | str = 0.0,
        inplace: bool = False,
    ) -> None:
        if isinstance(value, str) and value != "random":
            raise ValueError(f"value must be a number, one for each channel, or 'random', not {value!r}.")
        self.p = parse_probability(p)
        self.scale = parse_range("scale", scale)
        self.ratio = parse_range("ratio", ratio)
        self.value = value if isinstance(value, str) else parse_numbers("value", value)
        if self.scale[0] < 0 or self.scale[1] > 1:
            raise ValueError(f"scale must be shares of the area, from 0 to 1, not {scale!r}.")
        if self.ratio[0] <= 0:
            raise ValueError(f"ratio must be above 0, not {ratio!r}.")

    def _bind_image(self, site: BindSite) -> FieldOp:
        field = site.field
        if not isinstance(self.value, str):
            fill = fill_values("value", self.value, field)
        elif field.dtype.kind == "b":
            raise ValueError("value='random' needs numbers, not bool. Put Cast('float32') before it.")
        else:
            fill = np.empty(0, stored_type(field.dtype))
        return _EraseOp(site, self.p, np.array([self.scale, np.log(self.ratio)]), fill)
