"""Affine and colour changes as steps. A transform plans a few for each sample, and one kernel runs them all."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from batchwell.dataset.field import Field, summary
from batchwell.errors import DataError
from batchwell.storage.types import Array, Values
from batchwell.transforms.arguments import parse_numbers
from batchwell.transforms.base import Op, Run, Target

# A step is one of these codes and its numbers: six for a warp's matrix, two for a shift, at most one for the rest.
STEP_SIZE = 7
IDENTITY, SHIFT, NEAREST, BILINEAR = range(4)
BRIGHTNESS, CONTRAST, SATURATION, HUE, SHARPNESS, POSTERIZE, SOLARIZE, AUTOCONTRAST, EQUALIZE = range(4, 13)
WARP_INTERPOLATIONS = ("nearest", "bilinear")
# A warp's source gets a border this wide. Positions beyond it move onto it, where all four neighbours are outside.
WARP_BORDER = 2
# A warp finds pixels by float32 positions and 32-bit offsets.
LONGEST_WARPED_SIDE = 1 << 20
MOST_WARPED_PIXELS = 1 << 31


def parse_range(name: str, value: Any) -> tuple[float, float]:
    numbers = parse_numbers(name, value)
    if len(numbers) != 2 or numbers[0] > numbers[1]:
        raise ValueError(f"{name} must be (least, most), not {value!r}.")
    return numbers[0], numbers[1]


def channel_count(field: Field) -> int | None:
    """Of a field whose axes are named. None if it varies."""
    assert field.axes is not None
    return field.shape[field.axes.index("c")] if "c" in field.axes else 1


def require_grey_or_rgb(field: Field) -> None:
    if channel_count(field) not in (1, 3):
        raise ValueError(
            f"it needs 1 or 3 channels, but the field is {summary(field)}. "
            "Open images with mode='RGB' or 'L', or check the field's axes."
        )


def _require_colors(field: Field) -> None:
    if field.dtype != np.uint8 and field.dtype.kind != "f":
        raise ValueError(f"it needs uint8, or floats in 0..1, not {field.dtype}. Put ToFloat(max=...) before it.")
    require_grey_or_rgb(field)


def stored_type(dtype: np.dtype[Any]) -> np.dtype[Any]:
    """The type in which kernels see values of `dtype`."""
    if dtype.kind == "f":
        return np.dtype(np.float32 if dtype.itemsize <= 4 else np.float64)
    return np.dtype(np.uint8) if dtype.kind == "b" else dtype


def real_one(dtype: np.dtype[Any]) -> Any:
    """1, in the narrowest float type that holds every value of `dtype`. It tells kernels what to compute in."""
    return np.promote_types(stored_type(dtype), np.float32).type(1)


def fill_values(name: str, values: tuple[float, ...], field: Field) -> Array:
    """One value, or one for each channel, as kernels see them. Integer types drop fractions."""
    if len(values) not in (1, channel_count(field)):
        raise ValueError(
            f"{name} has {len(values)} values, but the field is {summary(field)}. Give one, or one a channel."
        )
    dtype = field.dtype
    limits: Any = None if dtype.kind == "b" else np.finfo(dtype) if dtype.kind == "f" else np.iinfo(dtype)
    least, most = (0, 1) if limits is None else (int(limits.min), int(limits.max))
    if not all(least <= value <= most for value in values):
        raise ValueError(f"{name}={values} is outside the range of {dtype}.")
    return np.array(values).astype(stored_type(dtype))


class ImageTable:
    """Presents an array or a list of images to kernels, so that one call covers either.

    `rows` has an image's address, channels, height and width. For an array it has only the first image's.
    """

    def __init__(self, values: Values, field: Field, run: Run) -> None:
        assert field.axes is not None
        # Kernels count the images by their draws.
        if len(values) != len(run.positions):
            raise ValueError(f"An earlier stage left {len(values)} images for {len(run.positions)} rows. Put it last.")
        self._dtype = field.dtype
        self._is_array = isinstance(values, np.ndarray)
        stored = stored_type(field.dtype)
        self._arrays = [
            np.require(array, stored, ["C", "A", "W"]) for array in ([values] if self._is_array else values)
        ]
        places = [field.axes.find(letter) + self._is_array if letter in field.axes else None for letter in "chw"]
        self.rows = np.array(
            [
                (array.ctypes.data, *(1 if place is None else array.shape[place] for place in places))
                for array in self._arrays
            ],
            np.int64,
        )
        # Tells kernels the type of the values.
        self.like = np.empty(0, stored)
        self.channels_last = field.axes == "hwc"

    def values(self) -> Values:
        """The images as they are now, in the form and type that they came in."""
        arrays = [array.astype(self._dtype, copy=False) for array in self._arrays]
        return arrays[0] if self._is_array else arrays


class StepsOp(Op):
    """Runs the steps that `plan(table, run)` gives, an array of (samples, steps, STEP_SIZE).

    Warps run only if `warps`, and colour steps only if `recolors`; what does not run is not compiled. A `fill` of None
    is 0, with edges that do not fade into it.
    """

    def __init__(
        self,
        target: Target,
        plan: Callable[[Array, Run], Array],
        *,
        warps: bool,
        recolors: bool,
        fill: tuple[float, ...] | None = None,
    ) -> None:
        field = target.field
        if recolors:
            _require_colors(field)
        self.output: Field = field
        self._name, self._plan = target.name, plan
        values = (0.0,) if fill is None or target.follows_image else fill
        self._fill = fill_values("fill", values, field) if warps else None
        self._fades = fill is not None
        self._one = real_one(field.dtype)
        self._white = self._one * (255 if field.dtype == np.uint8 else 1) if recolors else None

    def _check_sizes(self, table: ImageTable, run: Run) -> None:
        for index, (_, _, height, width) in enumerate(table.rows.tolist()):
            if max(height, width) > LONGEST_WARPED_SIDE or height * width > MOST_WARPED_PIXELS:
                raise DataError(
                    f"Field {self._name!r}, row {run.rows[index]}: {height:,} x {width:,} pixels are too many to warp "
                    f"(at most {LONGEST_WARPED_SIDE:,} a side and {MOST_WARPED_PIXELS:,} in all). Crop or resize first."
                )

    def __call__(self, values: Values, run: Run) -> Values:
        from batchwell.transforms.affine_color_kernels import run_steps

        table = ImageTable(values, self.output, run)
        if self._fill is not None:
            self._check_sizes(table, run)
        steps = self._plan(table.rows, run)
        run_steps(table.rows, table.like, table.channels_last, steps, self._one, self._fill, self._fades, self._white)
        return table.values()
