"""Affine and colour changes as steps. A transform plans a few for each sample, and one kernel runs them all."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from batchwell._native.arrays import Array, Values
from batchwell.dataset.field import Field, summary
from batchwell.dataset.transform import BatchContext
from batchwell.errors import DataError
from batchwell.transforms.base import BindSite, FieldOp
from batchwell.transforms.image import channel_count, fill_values
from batchwell.transforms.image_table import ImageTable, real_one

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


class StepsOp(FieldOp):
    """Runs the steps that `plan(table, context)` gives, an array of (samples, steps, STEP_SIZE).

    Warps run only if `warps`, and colour steps only if `recolors`; what does not run is not compiled. A `fill` of None
    is 0, with edges that do not fade into it.
    """

    def __init__(
        self,
        site: BindSite,
        plan: Callable[[Array, BatchContext], Array],
        *,
        warps: bool,
        recolors: bool,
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
        self._one = real_one(field.dtype)
        self._white = self._one * (255 if field.dtype == np.uint8 else 1) if recolors else None

    def _check_sizes(self, table: ImageTable, context: BatchContext) -> None:
        for index, (_, _, height, width) in enumerate(table.rows.tolist()):
            if max(height, width) > LONGEST_WARPED_SIDE or height * width > MOST_WARPED_PIXELS:
                raise DataError(
                    f"Field {self._name!r}, row {context.rows[index]}: {height:,} x {width:,} pixels are too many "
                    "to warp "
                    f"(at most {LONGEST_WARPED_SIDE:,} a side and {MOST_WARPED_PIXELS:,} in all). Crop or resize first."
                )

    def __call__(self, values: Values, context: BatchContext) -> Values:
        from batchwell.transforms.steps_kernels import run_steps

        table = ImageTable(values, self.output)
        if self._fill is not None:
            self._check_sizes(table, context)
        steps = self._plan(table.rows, context)
        run_steps(table.rows, table.like, table.channels_last, steps, self._one, self._fill, self._fades, self._white)
        return table.values()
