"""Defines the random changes of colour, and the blur."""

from __future__ import annotations

import math
from abc import abstractmethod
from collections.abc import Sequence

import numpy as np

from batchwell._native.arrays import Array, Values
from batchwell.dataset.field import Field
from batchwell.transforms import kernels as codes
from batchwell.transforms.arguments import (
    parse_number,
    parse_numbers,
    parse_probability,
    parse_range,
    parse_range_about,
    parse_size,
)
from batchwell.transforms.base import BindSite, FieldOp, require_numbers
from batchwell.transforms.edits import EditOp
from batchwell.transforms.image import ImageTable, ImageTransform, real_one
from batchwell.transforms.transform import BatchContext

_WIDEST_BLUR = 1023
# A blur leaves out the weights below these, which together change no value by more than rounding does.
_LEAST_BYTE_WEIGHT, _LEAST_WEIGHT = 5e-5, 1e-12


def _amounts(name: str, value: object, neutral: float) -> tuple[float, float] | None:
    """Return the range of a change of colour, or None if it changes nothing."""
    amounts = None if value is None else parse_range_about(name, value, neutral)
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

    random = changes_values = True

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

    def bind_image(self, site: BindSite) -> FieldOp:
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

        return EditOp(site, plan, warps=False, recolors=True, jitter_only=True)


class _OneEdit(ImageTransform):
    """A transform that makes one change of colour with probability `p`."""

    random = changes_values = True
    p: float

    @abstractmethod
    def _edit(self, field: Field) -> tuple[int, float]:
        """Return the code of the edit and its amount."""

    def bind_image(self, site: BindSite) -> FieldOp:
        code, amount = self._edit(site.field)

        def plan(table: Array, context: BatchContext) -> Array:
            edits = np.full((len(context.positions), 1, codes.EDIT_SIZE), amount, np.float64)
            edits[..., 0] = np.where(context.uniform(site.stream, 1) < self.p, code, codes.IDENTITY)
            return edits

        return EditOp(site, plan, warps=False, recolors=True, jitter_only=code <= codes.HUE)


class RandomEdit(_OneEdit):
    """Make an edit with probability `p`. It stands in for torchvision's RandomEqualize and the like."""

    def __init__(self, code: int, amount: float, p: float) -> None:
        self.code = code
        self.amount = float(amount)
        self.p = parse_probability(p)

    def _edit(self, field: Field) -> tuple[int, float]:
        return self.code, self.amount


class RandomGrayscale(_OneEdit):
    """With probability `p`, put the grey in every channel. It needs uint8 or floats in 0..1, with 1 or 3 channels."""

    def __init__(self, p: float = 0.1) -> None:
        self.p = parse_probability(p)

    def _edit(self, field: Field) -> tuple[int, float]:
        return codes.SATURATION, 0.0


class RandomSolarize(_OneEdit):
    """With probability `p`, invert the values from `threshold` upwards: in 0..255 for uint8, and in 0..1 for floats."""

    def __init__(self, threshold: float, p: float = 0.5) -> None:
        self.threshold = parse_number("threshold", threshold)
        self.p = parse_probability(p)

    def _edit(self, field: Field) -> tuple[int, float]:
        is_float = field.dtype.kind == "f"
        if self.threshold > (1 if is_float else 255):
            raise ValueError(f"threshold={self.threshold:g} is above white, which is {1 if is_float else 255} here.")
        # Half a level lower, rounding cannot move the threshold past a level.
        return codes.SOLARIZE, self.threshold if is_float else (math.ceil(self.threshold) - 0.5) / 255


class _BlurOp(FieldOp):
    """Blurs each image in place, by a sigma of its own."""

    def __init__(self, site: BindSite, kernel_size: tuple[int, int], sigma: tuple[float, float]) -> None:
        self.output: Field = site.field
        self._stream, self._reaches, self._sigma = site.stream, (kernel_size[0] // 2, kernel_size[1] // 2), sigma
        self._least = _LEAST_BYTE_WEIGHT if site.field.dtype == np.uint8 else _LEAST_WEIGHT

    def __call__(self, values: Values, context: BatchContext) -> Values:
        from batchwell.transforms.kernels.blur_kernels import blur

        table, (least, most) = ImageTable(values, self.output), self._sigma
        sigmas = least + context.uniform(self._stream, 1)[:, 0] * (most - least)
        blur(
            table.rows, table.like, table.channels_last, sigmas, self._reaches, self._least, real_one(self.output.dtype)
        )
        return table.values()


class GaussianBlur(ImageTransform):
    """Blur by a Gaussian, whose `sigma` is a number or a range, over an odd `kernel_size`: one, or `(width, height)`.

    The image is reflected at its edges.
    """

    changes_values = True

    def __init__(self, kernel_size: int | Sequence[int], sigma: float | Sequence[float] = (0.1, 2.0)) -> None:
        self.kernel_size = parse_size(kernel_size, "kernel_size", _WIDEST_BLUR)
        sigmas = parse_numbers("sigma", sigma)
        self.sigma = parse_range("sigma", sigmas * 2 if len(sigmas) == 1 else sigmas)
        self.random = self.sigma[0] < self.sigma[1]
        if not all(size % 2 for size in self.kernel_size):
            raise ValueError(f"kernel_size must be odd, not {kernel_size!r}.")
        if self.sigma[0] <= 0:
            raise ValueError(f"sigma must be above 0, not {sigma!r}.")

    def bind_image(self, site: BindSite) -> FieldOp:
        require_numbers(site.field, "iuf")
        return _BlurOp(site, self.kernel_size, self.sigma)
