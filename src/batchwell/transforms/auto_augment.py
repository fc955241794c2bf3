"""Policies that choose among fourteen operations for each sample."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from batchwell._native.arrays import Array
from batchwell.dataset.transform import BatchContext
from batchwell.errors import whole_number
from batchwell.transforms import steps as codes
from batchwell.transforms.arguments import parse_fill, parse_interpolation
from batchwell.transforms.base import BindSite, FieldOp
from batchwell.transforms.image import ImageTransform
from batchwell.transforms.steps import STEP_SIZE, WARP_INTERPOLATIONS, StepsOp

# Operations that become a warp once the image's size is known. The others are the codes of their steps.
SHEAR_X, SHEAR_Y, TRANSLATE_X, TRANSLATE_Y, ROTATE = range(-5, 0)


@dataclass(frozen=True)
class _Limits:
    """The operations at their strongest."""

    shear: float
    shift: float
    shifts_by_size: bool  # or in pixels
    degrees: float
    factor: float  # the distance from 1
    bits_dropped: int


def _ramp(first: float, last: float, bins: int) -> Array:
    """Even steps in float32, from both ends as in torch: the last bit decides whole pixels and grey levels."""
    first, last = float(np.float32(first)), float(np.float32(last))
    gap = float(np.float32((last - first) / (bins - 1)))
    index = np.arange(bins)
    ramp = np.where(index < bins // 2, first + gap * index, last - gap * index[::-1])
    return ramp.astype(np.float32).astype(np.float64)


def _operations(limits: _Limits, bins: int) -> dict[int, Array]:
    """Each operation's amounts, by strength and sign, in torchvision's order."""

    def signed(most: float) -> Array:
        return _ramp(0, most, bins)[:, None] * [-1, 1]

    def unsigned(amounts: Array) -> Array:
        return amounts[:, None] * [1.0, 1.0]

    nothing, factors = signed(0), 1 + signed(limits.factor)
    bits = np.rint(8 - np.arange(bins, dtype=np.float32) / np.float32((bins - 1) / limits.bits_dropped))
    return {
        codes.IDENTITY: nothing,
        SHEAR_X: signed(limits.shear),
        SHEAR_Y: signed(limits.shear),
        TRANSLATE_X: signed(limits.shift),
        TRANSLATE_Y: signed(limits.shift),
        ROTATE: signed(limits.degrees),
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
    random = True

    def __init__(self, num_magnitude_bins: int, interpolation: Any, fill: float | Sequence[float] | None) -> None:
        self.num_magnitude_bins = whole_number("num_magnitude_bins", num_magnitude_bins, 2)
        self.interpolation = parse_interpolation(interpolation, WARP_INTERPOLATIONS)
        self.fill = None if fill is None else parse_fill(fill)

    def _choosing(self, site: BindSite, limits: _Limits, count: int, strengths: slice) -> FieldOp:
        """Applies `count` operations, each at one of the `strengths`."""
        choices = _operations(limits, self.num_magnitude_bins)
        operations = np.array(list(choices), np.int64)
        amounts = np.stack([amount[strengths] for amount in choices.values()])
        is_mask = site.field.kind == "mask"
        bilinear = self.interpolation == "bilinear" and not is_mask

        def plan(table: Array, context: BatchContext) -> Array:
            from batchwell.transforms.auto_augment_kernels import plan_augment

            steps = np.empty((len(context.positions), count, STEP_SIZE))
            draws = context.uniform(site.stream, 3 * count)
            plan_augment(table, draws, operations, amounts, limits.shifts_by_size, bilinear, steps)
            return steps

        return StepsOp(site, plan, warps=True, recolors=not is_mask, fill=self.fill)


class TrivialAugmentWide(_Policy):
    """Apply one of 14 operations at a random strength (Müller and Hutter, 2021).

    It needs uint8 or floats in 0..1, with 1 or 3 channels. A mask gets the shears, shifts and rotation only.
    """

    def __init__(
        self, num_magnitude_bins: int = 31, interpolation: Any = "nearest", fill: float | Sequence[float] | None = None
    ) -> None:
        super().__init__(num_magnitude_bins, interpolation, fill)

    def _bind_image(self, site: BindSite) -> FieldOp:
        limits = _Limits(shear=0.99, shift=32, shifts_by_size=False, degrees=135, factor=0.99, bits_dropped=6)
        return self._choosing(site, limits, 1, slice(None))


class RandAugment(_Policy):
    """Apply `num_ops` of 14 operations, each at the strength `magnitude` (Cubuk and others, 2020).

    It needs uint8 or floats in 0..1, with 1 or 3 channels. A mask gets the shears, shifts and rotations only.
    """

    def __init__(
        self,
        num_ops: int = 2,
        magnitude: int = 9,
        num_magnitude_bins: int = 31,
        interpolation: Any = "nearest",
        fill: float | Sequence[float] | None = None,
    ) -> None:
        self.num_ops = whole_number("num_ops", num_ops)
        self.magnitude = whole_number("magnitude", magnitude)
        super().__init__(num_magnitude_bins, interpolation, fill)
        if self.magnitude >= self.num_magnitude_bins:
            raise ValueError(f"magnitude must be below num_magnitude_bins ({num_magnitude_bins}), not {magnitude}.")

    def _bind_image(self, site: BindSite) -> FieldOp:
        limits = _Limits(shear=0.3, shift=150 / 331, shifts_by_size=True, degrees=30, factor=0.9, bits_dropped=4)
        return self._choosing(site, limits, self.num_ops, slice(self.magnitude, self.magnitude + 1))
