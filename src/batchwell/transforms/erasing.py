"""Hides a random rectangle."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from batchwell._native.arrays import Array, Values
from batchwell.dataset.field import Field
from batchwell.dataset.transform import BatchContext
from batchwell.transforms.arguments import parse_numbers, parse_probability, parse_range
from batchwell.transforms.base import BindSite, FieldOp
from batchwell.transforms.image import ImageTransform, fill_values
from batchwell.transforms.image_table import ImageTable, stored_type

# An image stays whole if this many rectangles in a row do not fit in it.
ATTEMPTS = 10


class _EraseOp(FieldOp):
    def __init__(self, site: BindSite, p: float, ranges: Array, fill: Array) -> None:
        self.output: Field = site.field
        self._stream, self._p, self._ranges, self._fill = site.stream, p, ranges, fill

    def __call__(self, values: Values, context: BatchContext) -> Values:
        from batchwell.transforms.erasing_kernels import erase

        table = ImageTable(values, self.output)
        draws = context.uniform(self._stream, 4 + 2 * ATTEMPTS)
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
