"""Runs edits, which are warps and colour changes in place. A transform plans a few for each sample."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from batchwell._native.arrays import Array, Rows, Values
from batchwell.dataset.field import Field
from batchwell.errors import DataError
from batchwell.transforms import kernels as codes
from batchwell.transforms.arguments import ParsedFill
from batchwell.transforms.axes import require_grey_or_rgb
from batchwell.transforms.base import BindSite, FieldOp
from batchwell.transforms.image import ImageTable, fill_values, real_one
from batchwell.transforms.points import PointMap, inverted
from batchwell.transforms.transform import BatchContext

# The code of the warp for each interpolation.
WARP_INTERPOLATIONS = {"nearest": codes.NEAREST, "bilinear": codes.BILINEAR}
# A warp finds pixels by float32 positions and 32-bit offsets.
_LONGEST_WARPED_SIDE = 1 << 20
_MOST_WARPED_PIXELS = 1 << 31
# A bicubic resize takes floats almost this far outside 0..1 at a sharp edge.
_OVERSHOOT = 0.5


def warp_code(interpolation: str, field: Field) -> int:
    """Return the code of the warp for a field. A mask is never blended."""
    return codes.NEAREST if field.kind == "mask" else WARP_INTERPOLATIONS[interpolation]


def _require_colors(field: Field) -> None:
    if field.dtype != np.uint8 and field.dtype.kind != "f":
        raise ValueError(f"it needs uint8, or floats in 0..1, not {field.dtype}. Put ToFloat(max=...) before it.")
    require_grey_or_rgb(field)


def _check_range(name: str, images: Values, context: BatchContext) -> None:
    """Refuse floats that are not on the scale from 0 to 1, which a change of colour would clip."""

    def is_outside(pixels: Array) -> bool:
        return bool(pixels.min(initial=0) < -_OVERSHOOT or pixels.max(initial=0) > 1 + _OVERSHOOT)

    if isinstance(images, np.ndarray) and not is_outside(images):
        return
    for row, image in zip(context.rows, images, strict=True):
        if is_outside(image):
            raise DataError(
                f"Field {name!r}, row {row}: a change of colour needs floats in 0..1, but these reach from "
                f"{image.min():g} to {image.max():g}. Put ToFloat(max=...) before it, and Normalize after it."
            )


def check_warped_sizes(name: str, sizes: Rows, context: BatchContext) -> None:
    """Refuse images whose heights and widths are beyond a warp."""
    for index, (height, width) in enumerate(sizes.tolist()):
        if max(height, width) > _LONGEST_WARPED_SIDE or height * width > _MOST_WARPED_PIXELS:
            raise DataError(
                f"Field {name!r}, row {context.rows[index]}: {height:,} x {width:,} pixels are too many to warp (at "
                f"most {_LONGEST_WARPED_SIDE:,} a side and {_MOST_WARPED_PIXELS:,} in all). Crop or resize first."
            )


class EditOp(FieldOp):
    """Runs the edits that `plan(table, context)` gives, as an array of (samples, edits, EDIT_SIZE).

    It runs warps only if `warps`, and colour changes only if `recolors`; what does not run is not compiled. A `fill` of
    None is 0, with edges that do not fade into it. With `as_pillow`, the warps are Pillow's and not torchvision's.
    """

    def __init__(
        self,
        site: BindSite,
        plan: Callable[[Array, BatchContext], Array],
        *,
        warps: bool,
        recolors: bool,
        jitter_only: bool = False,
        fill: ParsedFill | None = None,
        as_pillow: bool = False,
    ) -> None:
        field = site.field
        if recolors:
            _require_colors(field)
        if as_pillow and field.dtype != np.uint8:
            raise ValueError(f"Pillow's warps need uint8, not {field.dtype}.")
        self.output: Field = field
        self._name, self._plan = site.name, plan
        self._fill = fill_values("fill", site.field_fill(fill), field) if warps else None
        self._checks_range = recolors and field.dtype.kind == "f" and not site.is_pasted
        self._fades, self._as_pillow = fill is not None, as_pillow
        self._beyond_jitter = None if jitter_only else True
        self._unit = real_one(field.dtype)
        self._white = self._unit * (255 if field.dtype == np.uint8 else 1) if recolors else None

    def point_maps(self, sizes: Rows, context: BatchContext) -> list[PointMap]:
        maps = []
        for edits in self._plan(np.pad(sizes, ((0, 0), (2, 0))), context).transpose(1, 0, 2):
            matrices = np.tile(np.eye(2, 3), (len(sizes), 1, 1))
            shifts = edits[:, 0] == codes.SHIFT
            warps = np.isin(edits[:, 0], (codes.NEAREST, codes.BILINEAR))
            matrices[shifts, :, 2], matrices[warps] = edits[shifts, 1:3], inverted(edits[warps, 1:].reshape(-1, 2, 3))
            maps.append(PointMap(matrices, sizes, True))
        return maps

    def __call__(self, values: Values, context: BatchContext) -> Values:
        from batchwell.transforms.kernels.edit_kernels import run_edits

        if self._checks_range:
            _check_range(self._name, values, context)
        table = ImageTable(values, self.output)
        if self._fill is not None:
            check_warped_sizes(self._name, table.rows[:, 2:], context)
        edits = self._plan(table.rows, context)
        fill, pillow_fill = (None, self._fill) if self._as_pillow else (self._fill, None)
        settings = fill, self._fades, pillow_fill, self._white, self._beyond_jitter
        run_edits(table.rows, table.like, table.channels_last, edits, self._unit, *settings)
        return table.values()
