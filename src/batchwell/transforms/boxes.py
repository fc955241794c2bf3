"""Defines the transforms that drop or trim boxes."""

from __future__ import annotations

import dataclasses
import functools
import itertools
from abc import abstractmethod
from collections.abc import Iterable
from typing import Any

import numpy as np

from batchwell._native.arrays import Rows
from batchwell.dataset.field import Field, check_points
from batchwell.errors import RowError
from batchwell.transforms.arguments import parse_number
from batchwell.transforms.axes import with_usual_axes
from batchwell.transforms.base import EachField, FieldOp, ObjectStep
from batchwell.transforms.transform import ABSENT, Batch, BatchContext, Fields, Transform

_USUAL_NAMES = ("labels", "iscrowd", "area")


class _BoxTransform(Transform):
    """A transform that changes the one field of boxes under its key, and leaves the images as they are."""

    is_fieldwise = works_by_sample = True

    def complete_key(self, names: tuple[Any, ...], fields: Fields) -> tuple[Any, ...]:
        boxes = [name for name, field in fields.items() if field.kind == "boxes"]
        return (*names, *boxes) if len(boxes) == 1 and boxes[0] not in names else names

    def bind(self, fields: Fields, stream: str) -> EachField:
        ops: dict[str, list[FieldOp]] = {name: [] for name, field in fields.items() if field is not ABSENT}
        boxes = [name for name, field in fields.items() if field.kind == "boxes"]
        if not boxes and len(ops) < len(fields):
            return EachField(fields, ops, None)
        if len(boxes) != 1:
            raise ValueError(
                f"{type(self).__name__} needs one field of boxes, but the key {tuple(fields)} has {len(boxes)}. "
                "Mark it when opening the data, as in kinds={'boxes': 'boxes'}."
            )
        check_points(boxes[0], fields[boxes[0]])
        changed, step = self._step(boxes[0], fields, stream)
        return EachField(fields, ops, {**fields, **changed}, (step,))

    @abstractmethod
    def _step(self, boxes: str, fields: Fields, stream: str) -> tuple[Fields, ObjectStep]:
        """Return the descriptions that change, and the step that does the work."""


def _belongs_to_boxes(name: object, field: Field) -> bool:
    """Tell whether a field's name or kind says that it has a row for each box."""
    name = str(name).lower()
    if name in _USUAL_NAMES:
        return field is ABSENT or len(field.shape) == 1
    return field.kind == "keypoints" or ("label" in name and (field is ABSENT or field.shape == (None,)))


def _may_have_a_row_for_each_box(field: Field, leads_key: bool) -> bool:
    if field.kind is None and leads_key:
        # This is the image, unless it has no width.
        return len(field.shape) == 1
    if field.kind == "mask":
        return len(field.shape) == 3 and field.shape[0] is None and with_usual_axes(field) is None
    return field.kind != "image" and bool(field.shape)


def _ragged(field: Field) -> Field:
    return dataclasses.replace(field, shape=(None, *field.shape[1:]))


class SanitizeBoundingBoxes(_BoxTransform):
    """Drop the boxes that are narrower or lower than `min_size`, smaller than `min_area`, or not within their image.

    Their rows of every field that has one for each box, such as labels and keypoints, go with them.
    """

    drops_boxes = True

    def __init__(self, min_size: float = 1.0, min_area: float = 1.0) -> None:
        self.min_size, self.min_area = parse_number("min_size", min_size), parse_number("min_area", min_area)
        if min(self.min_size, self.min_area) < 0:
            raise ValueError(f"min_size and min_area must not be negative, but are {min_size} and {min_area}.")

    def complete_key(self, names: tuple[Any, ...], fields: Fields) -> tuple[Any, ...]:
        names = super().complete_key(names, fields)
        # With a second field of boxes in the data, the names do not tell whose labels these are.
        if sum(field.kind == "boxes" for field in fields.values()) > 1:
            return names
        return *names, *(name for name in fields if name not in names and _belongs_to_boxes(name, fields[name]))

    def rows_to_drop(self, fields: Fields) -> Iterable[Any]:
        for name, field in fields.items():
            is_undecided = field.kind != "boxes" and not _belongs_to_boxes(name, field)
            if is_undecided and not self.is_pasted and _may_have_a_row_for_each_box(field, False):
                yield name

    def _step(self, boxes: str, fields: Fields, stream: str) -> tuple[Fields, ObjectStep]:
        candidates = {
            name: field
            for place, (name, field) in enumerate(fields.items())
            if _may_have_a_row_for_each_box(field, not place)
        }
        changed = {name: _ragged(field) for name, field in candidates.items() if _belongs_to_boxes(name, field)}
        return changed, functools.partial(self._drop, boxes, candidates, stream)

    def _drop(
        self, boxes: str, candidates: Fields, stream: str, batch: Batch, sizes: Rows | None, context: BatchContext
    ) -> Rows | None:
        counts = list(map(len, batch[boxes]))
        flat = np.concatenate(batch[boxes])
        widths, heights = flat[:, 2] - flat[:, 0], flat[:, 3] - flat[:, 1]
        is_valid = (np.minimum(widths, heights) >= self.min_size) & (widths * heights.astype(float) >= self.min_area)
        is_valid &= (flat >= 0).all(axis=1)
        if sizes is not None:
            is_valid &= (flat[:, 2:] <= sizes[:, ::-1].repeat(counts, axis=0)).all(axis=1)
        choices = np.split(is_valid, np.cumsum(counts[:-1], dtype=np.int64))
        for name, field in candidates.items():
            if context.is_trial and not self.is_pasted and not _belongs_to_boxes(name, field):
                # One batch cannot tell, since an image may have as many captions as boxes by chance.
                differs = np.not_equal(list(map(len, batch[name])), counts)
                if differs.mean() > 0.5 or (field.shape[0] is not None and differs.any()):
                    context.varying_shapes[stream, name] = field.shape
            if (stream, name) in context.varying_shapes:
                continue
            if field.shape[0] is not None:
                context.described[name] = _ragged(field)
            samples = batch[name] = list(batch[name])
            for index, (sample, chosen) in enumerate(zip(samples, choices, strict=True)):
                if len(sample) != len(chosen):
                    raise RowError(
                        context.rows[index],
                        f"it has {len(chosen)} boxes, but {len(sample)} of {name!r}, so they cannot be dropped in "
                        "step. Correct the row, or leave that field out of fields=.",
                        name,
                    )
                is_text = isinstance(sample, list)
                samples[index] = list(itertools.compress(sample, chosen)) if is_text else sample[chosen]
        return sizes


class ClampBoundingBoxes(_BoxTransform):
    """Cut boxes at the edges of their image. It stands in for torchvision's transform of this name."""

    def _step(self, boxes: str, fields: Fields, stream: str) -> tuple[Fields, ObjectStep]:
        def clamp(batch: Batch, sizes: Rows | None, context: BatchContext) -> Rows | None:
            if sizes is None:
                raise ValueError(f"To clamp {boxes!r}, put their image under the same key, as in ('image', {boxes!r}).")
            samples = zip(batch[boxes], sizes[:, [1, 0, 1, 0]], strict=True)
            batch[boxes] = [sample.clip(0, limits).astype(sample.dtype) for sample, limits in samples]
            return sizes

        return {}, clamp
