"""Defines the policies that choose among warps and colour changes, and random erasing."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from batchwell._native.arrays import Array, Values
from batchwell.dataset.field import Field
from batchwell.transforms import kernels as codes
from batchwell.transforms.arguments import (
    Fill,
    Interpolation,
    ParsedFill,
    parse_count,
    parse_fill,
    parse_interpolation,
    parse_probability,
    parse_range,
    parse_values,
)
from batchwell.transforms.base import BindSite, FieldOp
from batchwell.transforms.edits import WARP_INTERPOLATIONS, EditOp, warp_code
from batchwell.transforms.image import ImageTable, ImageTransform, fill_values, stored_type
from batchwell.transforms.transform import BatchContext

_MOST_BINS, MOST_OPERATIONS = 1 << 16, 1 << 10


@dataclass(frozen=True)
class _FullStrength:
    """The amounts of a policy's operations at their strongest."""

    shear: float
    shift: float
    shifts_by_size: bool  # Otherwise `shift` is in pixels.
    degrees: float
    factor: float  # The distance from 1.
    bits_dropped: int


_TRIVIAL_AUGMENT = _FullStrength(shear=0.99, shift=32, shifts_by_size=False, degrees=135, factor=0.99, bits_dropped=6)
RAND_AUGMENT = _FullStrength(shear=0.3, shift=150 / 331, shifts_by_size=True, degrees=30, factor=0.9, bits_dropped=4)


def _ramp(first: float, last: float, bins: int) -> Array:
    """Return evenly spaced float32 values, counted from both ends as in torch: the last bit decides whole pixels."""
    first, last = float(np.float32(first)), float(np.float32(last))
    gap = float(np.float32((last - first) / (bins - 1)))
    index = np.arange(bins)
    ramp = np.where(index < bins // 2, first + gap * index, last - gap * index[::-1])
    return ramp.astype(np.float32).astype(np.float64)


def operation_table(full: _FullStrength, bins: int) -> dict[str, tuple[int, Array]]:
    """Return each operation's code, and its amounts by strength and sign, with torchvision's names and order."""

    def signed(most: float) -> Array:
        return _ramp(0, most, bins)[:, None] * [-1, 1]

    def unsigned(amounts: Array) -> Array:
        return amounts[:, None] * [1.0, 1.0]

    nothing, factors = signed(0), 1 + signed(full.factor)
    bits = np.rint(8 - np.arange(bins, dtype=np.float32) / np.float32((bins - 1) / full.bits_dropped))
    return {
        "Identity": (codes.IDENTITY, nothing),
        "ShearX": (codes.SHEAR_X, signed(full.shear)),
        "ShearY": (codes.SHEAR_Y, signed(full.shear)),
        "TranslateX": (codes.TRANSLATE_X_RELATIVE if full.shifts_by_size else codes.TRANSLATE_X, signed(full.shift)),
        "TranslateY": (codes.TRANSLATE_Y_RELATIVE if full.shifts_by_size else codes.TRANSLATE_Y, signed(full.shift)),
        "Rotate": (codes.ROTATE, signed(full.degrees)),
        "Brightness": (codes.BRIGHTNESS, factors),
        "Color": (codes.SATURATION, factors),
        "Contrast": (codes.CONTRAST, factors),
        "Sharpness": (codes.SHARPNESS, factors),
        "Posterize": (codes.POSTERIZE, unsigned(bits)),
        "Solarize": (codes.SOLARIZE, unsigned(_ramp(1, 0, bins))),
        "AutoContrast": (codes.AUTOCONTRAST, nothing),
        "Equalize": (codes.EQUALIZE, nothing),
    }


def policy_op(
    site: BindSite, choose: Callable[[BatchContext], Array], fill: ParsedFill | None, as_pillow: bool = False
) -> FieldOp:
    """Return the operation that runs the edits that `choose` gives, as `edit_kernels.plan_warps` takes them."""

    def plan(table: Array, context: BatchContext) -> Array:
        from batchwell.transforms.kernels.edit_kernels import plan_warps

        edits = choose(context)
        plan_warps(table, edits)
        return edits

    return EditOp(site, plan, warps=True, recolors=site.field.kind != "mask", fill=fill, as_pillow=as_pillow)


class _Policy(ImageTransform):
    """The base of the policies, which choose among fourteen operations for each sample."""

    random = True

    def __init__(self, num_magnitude_bins: int, interpolation: Interpolation, fill: Fill | None) -> None:
        self.num_magnitude_bins = parse_count("num_magnitude_bins", num_magnitude_bins, 2, _MOST_BINS)
        self.interpolation = parse_interpolation(interpolation, WARP_INTERPOLATIONS)
        self.fill = None if fill is None else parse_fill(fill)

    def _choosing(self, site: BindSite, full: _FullStrength, count: int, strengths: slice) -> FieldOp:
        """Return the operation that makes `count` choices, each at one of the `strengths`."""
        operations = operation_table(full, self.num_magnitude_bins).values()
        amounts = np.stack([amount[strengths] for _, amount in operations])
        operation_codes = np.array([code for code, _ in operations])
        warp = warp_code(self.interpolation, site.field)

        def choose(context: BatchContext) -> Array:
            from batchwell.transforms.kernels.edit_kernels import pick_edits

            edits = np.empty((len(context.positions), count, codes.EDIT_SIZE))
            pick_edits(context.uniform(site.stream, 3 * count), operation_codes, amounts, warp, edits)
            return edits

        return policy_op(site, choose, self.fill)


class TrivialAugmentWide(_Policy):
    """Apply one of 14 operations at a random strength (Müller and Hutter, 2021).

    It needs uint8 or floats in 0..1, with 1 or 3 channels. A mask gets the shears, shifts and rotation only.
    """

    def __init__(
        self,
        num_magnitude_bins: int = 31,
        interpolation: Interpolation = "nearest",
        fill: Fill | None = None,
    ) -> None:
        super().__init__(num_magnitude_bins, interpolation, fill)

    def bind_image(self, site: BindSite) -> FieldOp:
        return self._choosing(site, _TRIVIAL_AUGMENT, 1, slice(None))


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
        fill: Fill | None = None,
    ) -> None:
        self.num_ops = parse_count("num_ops", num_ops, 0, MOST_OPERATIONS)
        self.magnitude = parse_count("magnitude", magnitude)
        super().__init__(num_magnitude_bins, interpolation, fill)
        if self.magnitude >= self.num_magnitude_bins:
            raise ValueError(f"magnitude must be below num_magnitude_bins ({num_magnitude_bins}), not {magnitude}.")

    def bind_image(self, site: BindSite) -> FieldOp:
        return self._choosing(site, RAND_AUGMENT, self.num_ops, slice(self.magnitude, self.magnitude + 1))


class _EraseOp(FieldOp):
    def __init__(self, site: BindSite, p: float, ranges: Array, fill: Array, noise_by_pixel: bool) -> None:
        self.output: Field = site.field
        self._stream, self._settings = site.stream, (p, ranges, fill, noise_by_pixel)

    def __call__(self, values: Values, context: BatchContext) -> Values:
        from batchwell.transforms.kernels.image_kernels import erase

        table = ImageTable(values, self.output)
        draws = context.uniform(self._stream, 4 + 2 * codes.ATTEMPTS)
        erase(table.rows, table.like, table.channels_last, draws, *self._settings)
        return table.values()


class RandomErasing(ImageTransform):
    """With probability `p`, overwrite a rectangle: `scale` bounds its share of the area, `ratio` its height / width.

    `value` is a number, one for each channel, or "random" for standard normal noise. `inplace` is accepted for code
    written for torchvision, and has no effect: the dataset is never changed.
    """

    random = changes_values = per_plane = True
    _noise_by_pixel: ClassVar[bool] = True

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
        self.value = value if isinstance(value, str) else parse_values("value", value)
        if self.scale[0] < 0 or self.scale[1] > 1:
            raise ValueError(f"scale must be shares of the area, from 0 to 1, not {scale!r}.")
        if self.ratio[0] <= 0:
            raise ValueError(f"ratio must be above 0, not {ratio!r}.")

    def bind_image(self, site: BindSite) -> FieldOp:
        field = site.field
        if not isinstance(self.value, str):
            fill = fill_values("value", self.value, field)
        elif field.dtype.kind == "b":
            raise ValueError("value='random' needs numbers, not bool. Put Cast('float32') before it.")
        else:
            fill = np.empty(0, stored_type(field.dtype))
        return _EraseOp(site, self.p, np.array([self.scale, np.log(self.ratio)]), fill, self._noise_by_pixel)


class RandomColorErasing(RandomErasing):
    """Erase as RandomErasing does, but draw one random value for each channel. It stands in for timm's mode "rand"."""

    _noise_by_pixel = False
