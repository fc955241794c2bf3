"""Changes of colour."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np

from batchwell._native.arrays import Array, Values
from batchwell.dataset.field import Field
from batchwell.dataset.transform import BatchContext
from batchwell.errors import whole_number
from batchwell.transforms.arguments import parse_numbers, parse_range
from batchwell.transforms.base import BindSite, FieldOp
from batchwell.transforms.image import ImageTransform
from batchwell.transforms.image_table import ImageTable, real_one, stored_type
from batchwell.transforms.steps import BRIGHTNESS, CONTRAST, HUE, SATURATION, STEP_SIZE, StepsOp, require_grey_or_rgb


def _amounts(name: str, value: Any, neutral: float) -> tuple[float, float] | None:
    """The range about `neutral` that an argument stands for. None if it changes nothing."""
    if value is None:
        return None
    numbers = parse_numbers(name, value)
    if len(numbers) > 1:
        least, most = parse_range(name, value)
    elif numbers[0] < 0:
        raise ValueError(f"{name} must not be negative when it is one number, but is {value!r}.")
    else:
        least, most = neutral - numbers[0], neutral + numbers[0]
    return None if least == most == neutral else (least, most)


def _factors(name: str, value: Any) -> tuple[float, float] | None:
    factors = _amounts(name, value, 1.0)
    if factors is None or factors[0] >= 0:
        return factors
    if np.size(value) > 1:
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
        ranges = {BRIGHTNESS: self.brightness, CONTRAST: self.contrast, SATURATION: self.saturation, HUE: self.hue}
        changes = np.array([(code, *bounds) for code, bounds in ranges.items() if bounds], np.float64).reshape(-1, 3)

        def plan(table: Array, context: BatchContext) -> Array:
            from batchwell.transforms.color_kernels import plan_jitter

            steps = np.empty((len(context.positions), len(changes), STEP_SIZE))
            plan_jitter(context.uniform(site.stream, 2 * len(changes)), changes, steps)
            return steps

        return StepsOp(site, plan, warps=False, recolors=True)


class _GreyOp(FieldOp):
    def __init__(self, field: Field, channels: int) -> None:
        assert field.axes is not None
        self._field, self._axes, self._channels = field, field.axes, channels
        self.output: Field = dataclasses.replace(field, shape=self._shape(field.shape))

    def _shape(self, shape: tuple[Any, ...]) -> tuple[Any, ...]:
        return tuple(self._channels if letter == "c" else size for letter, size in zip(self._axes, shape, strict=True))

    def __call__(self, values: Values, context: BatchContext) -> Values:
        from batchwell.transforms.color_kernels import to_grey

        dtype = stored_type(self._field.dtype)
        greys: Values
        if isinstance(values, np.ndarray):
            greys = context.empty((len(values), *self._shape(values.shape[1:])), dtype)
        else:
            greys = [np.empty(self._shape(sample.shape), dtype) for sample in values]
        source, out = ImageTable(values, self._field), ImageTable(greys, self.output)
        to_grey(source.rows, out.rows, source.like, source.channels_last, len(values), real_one(dtype))
        return out.values()


class Grayscale(ImageTransform):
    """0.2989 red + 0.587 green + 0.114 blue, in one channel or repeated in three."""

    _changes_values = True

    def __init__(self, num_output_channels: int = 1) -> None:
        self.num_output_channels = whole_number("num_output_channels", num_output_channels)
        if self.num_output_channels not in (1, 3):
            raise ValueError(f"num_output_channels must be 1 or 3, not {num_output_channels}.")

    def _bind_image(self, site: BindSite) -> FieldOp:
        require_grey_or_rgb(site.field)
        if site.field.dtype.kind == "b":
            raise ValueError("it needs numbers, not bool. Put Cast('float32') before it.")
        if site.field.axes == "hw" and self.num_output_channels == 3:
            raise ValueError("the field has no channel axis. Put ChannelsFirst or ChannelsLast before it.")
        return _GreyOp(site.field, self.num_output_channels)
