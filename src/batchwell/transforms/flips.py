"""Defines `RandomFlip`, which mirrors any named axes, such as the three of a volume."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Sequence

import numpy as np

from batchwell._native.arrays import Array, Rows, Values, as_bytes
from batchwell.dataset.field import Field, marks_name, summary
from batchwell.transforms.arguments import parse_axes, parse_probability
from batchwell.transforms.axes import image_axes
from batchwell.transforms.base import BindSite, EachField, FieldOp, require_numbers
from batchwell.transforms.image import ImageTransform
from batchwell.transforms.points import PointMap
from batchwell.transforms.transform import Batch, BatchContext, Fields


def _flipped(batch: Array, flips: Array) -> Array:
    """Mirror each sample on the leading axes that its row of `flips` marks. The batch's memory is reused."""
    from batchwell.transforms.kernels.volume_kernels import flip

    batch = np.require(batch, None, ["C", "W"])
    shape = batch.shape[1 : 1 + flips.shape[1]]
    # Only the size of what lies at one place matters, so any type can be moved.
    size = math.prod(batch.shape[1 + len(shape) :]) * batch.itemsize
    word = np.dtype(f"u{math.gcd(size, 8)}")
    if batch.size:
        words = as_bytes(batch).view(word)
        flip(words, np.array(shape), size // word.itemsize, flips, np.empty(len(words) // len(batch), word))
    return batch


class _FlipOp(FieldOp):
    """Mirrors each sample on those of the `letters` that its field has, by one draw for each letter."""

    def __init__(self, site: BindSite, axes: str, letters: str, p: float) -> None:
        self.output: Field = site.field
        self._axes, self._letters, self._p, self._stream = axes, letters, p, site.stream

    def _flips(self, axes: str, context: BatchContext) -> Array:
        """Tell for each sample whether each of `axes` is mirrored."""
        draws = np.zeros((len(context.positions), len(self._letters) + 1), bool)
        draws[:, :-1] = context.uniform(self._stream, len(self._letters)) < self._p
        return draws.take([self._letters.find(letter) for letter in axes], axis=1)

    def point_maps(self, sizes: Rows, context: BatchContext) -> list[PointMap]:
        flips = self._flips("hw", context)
        return [PointMap.along_axes(np.where(flips, -1, 1), sizes * flips, sizes, False, True)]

    def __call__(self, values: Values, context: BatchContext) -> Values:
        flips = self._flips(self._axes[: max(0, *map(self._axes.find, self._letters)) + 1], context)
        if isinstance(values, np.ndarray):
            return _flipped(values, flips)
        samples = [_flipped(sample[None], row[None])[0] for sample, row in zip(values, flips, strict=True)]
        return samples if None in self.output.shape else np.stack(samples)


class RandomFlip(ImageTransform):
    """Mirror each of the named `axes`, such as "dhw", with probability `p` and a draw of its own.

    Masks, boxes and keypoints follow their image. So do the other volumes of its size, and a window's `NAME_valid`.
    If `axes` has a d, a field of three axes that have no names is taken for "dhw".
    """

    random = True

    def __init__(self, axes: str, p: float = 0.5) -> None:
        self.axes = parse_axes(axes, "dhw")
        self.p = parse_probability(p)

    def _axes_of(self, field: Field) -> str | None:
        return field.axes or ("dhw" if "d" in self.axes and len(field.shape) == 3 else None)

    def _volume_size(self, field: Field) -> Sequence[int | None] | None:
        axes = self._axes_of(field) or ""
        is_volume = set("dhw") <= set(axes) and len(axes) == len(field.shape) and field.dtype.kind in "biufc"
        return [field.shape[axes.index(letter)] for letter in "dhw"] if is_volume else None

    def partners(self, name: object, fields: Fields) -> list[object]:
        """Return the other fields that lie on the grid of the field `name`, whatever their kind."""
        size = self._volume_size(fields[name])
        return [
            other
            for other, field in fields.items()
            if other != name and (other == marks_name(name) or (size and self._volume_size(field) == size))
        ]

    def _as_pictures(self, fields: Fields) -> Fields:
        """Give a kind to the fields that have none and can be flipped. Images and masks are flipped alike."""
        return {
            name: dataclasses.replace(field, kind="image")
            if field.kind is None and set(self.axes) & set(self._axes_of(field) or "")
            else field
            for name, field in fields.items()
        }

    def bind_fields(self, fields: Fields, stream: str) -> EachField:
        op = super().bind_fields(self._as_pictures(fields), stream)
        op.outputs = {**(op.outputs or {}), **{name: field for name, field in fields.items() if field.kind is None}}
        return op

    def check_aligned(self, batch: Batch, fields: Fields, rows: Rows) -> bool:
        return super().check_aligned(batch, self._as_pictures(fields), rows)

    def bind_field(self, site: BindSite) -> FieldOp:
        field = site.field
        require_numbers(field, "biufc")
        axes = self._axes_of(field) or (image_axes(field, site.name) if set(self.axes) <= set("hwc") else "")
        needed = set(self.axes) - {"c"} if site.follows_image else set(self.axes)
        # One mask may serve all the frames of its image, and the real steps are marked only on the axes that are cut.
        if (site.follows_image and axes == "hw") or (field.axes and str(site.name).endswith("_valid")):
            needed &= set(axes)
        if len(axes) != len(field.shape) or any(axes.count(letter) != 1 for letter in needed):
            raise ValueError(
                f"{summary(field)} does not have each of the axes {self.axes!r}. Name its axes when opening the data, "
                "with axes=."
            )
        return _FlipOp(site, axes, self.axes, self.p)

    def bind_image(self, site: BindSite) -> FieldOp:
        return _FlipOp(site, site.field.axes or "", self.axes, self.p)
