"""Moves boxes and keypoints as the pixels of their image move."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from batchwell._native.arrays import Array, DType, Rows, Values
from batchwell.dataset.field import Field
from batchwell.errors import DataError


class PointMap(NamedTuple):
    """Where one step of geometry takes the points of each sample."""

    # Of shape (samples, 2, 3). They take (x, y, 1) to (x, y). Both are measured from the top left corner.
    matrices: Array
    # The height and width of each image after the step.
    sizes: Rows
    # Whether boxes are cut at the image's edges, as torchvision does after a crop, padding or a warp.
    clamps: bool
    # Whether the step moves whole pixels. A keypoint then names a pixel, and stays on it when that is mirrored.
    moves_pixels: bool = False
    # Whether a step that clamps may also cut off a part of the image.
    cuts: bool = True

    @classmethod
    def along_axes(cls, scales: Array, offsets: Array, sizes: Rows, clamps: bool, moves_pixels: bool) -> PointMap:
        """Return the map that scales and then shifts. Each of the arrays has a row of (down, across) for a sample."""
        matrices = np.zeros((len(sizes), 2, 3))
        matrices[:, [1, 0], [1, 0]], matrices[:, ::-1, 2] = scales, offsets
        return cls(matrices, sizes, clamps, moves_pixels)


def inverted(matrices: Array) -> Array:
    """Return the matrices of a map that undoes a warp, whose own take an output pixel's indices to its source's."""
    linear = np.linalg.inv(matrices[:, :, :2])
    # A pixel's middle is half a pixel past its index.
    offsets = 0.5 - linear @ (matrices[:, :, 2:] + 0.5)
    return np.concatenate([linear, offsets], axis=2)


def moved_type(field: Field) -> DType:
    """Return the type of points that have moved, which may then lie before the image's edge."""
    return np.dtype(np.float32) if field.dtype.kind == "u" else field.dtype


def check_boxes(name: str, samples: Values, rows: Rows) -> None:
    """Refuse boxes that end before they start, as those in another format do."""
    boxes = np.concatenate(samples)
    if (is_reversed := (boxes[:, 2:] < boxes[:, :2]).any(axis=1)).any():
        index = is_reversed.argmax()
        raise DataError(
            f"Field {name!r}, row {rows.repeat(list(map(len, samples)))[index]}: the box {boxes[index].tolist()} is "
            "not (left, top, right, bottom). If it is x, y, width and height, convert it first, with "
            "PerSample(lambda boxes: np.hstack([boxes[:, :2], boxes[:, :2] + boxes[:, 2:]])) in an earlier stage, "
            "and put the image and the boxes under one key."
        )


def _times(matrices: Array, points: Array) -> Array:
    product: Array = matrices[:, :, 0] * points[:, :1] + matrices[:, :, 1] * points[:, 1:2]
    return product


def _move_boxes(boxes: Array, owners: Rows, step: PointMap) -> None:
    matrices = step.matrices[owners]
    centres = _times(matrices, boxes[:, :2] + boxes[:, 2:]) / 2 + matrices[:, :, 2]
    halves = _times(np.abs(matrices), boxes[:, 2:] - boxes[:, :2]) / 2
    boxes[:, :2], boxes[:, 2:] = centres - halves, centres + halves
    if step.clamps:
        np.clip(boxes, 0, step.sizes[owners][:, [1, 0, 1, 0]], out=boxes)


def _move_keypoints(points: Array, owners: Rows, step: PointMap) -> None:
    matrices, middle = step.matrices[owners], 0.5 * step.moves_pixels
    moved = _times(matrices, points + middle) + matrices[:, :, 2] - middle
    if points.shape[1] == 2:
        points[:] = moved
        return
    # A visibility of 0 marks a point that has no place.
    points[:, :2] = np.where(points[:, 2:] == 0, points[:, :2], moved)
    if step.clamps and step.cuts:
        points[((moved < 0) | (moved >= step.sizes[owners, ::-1])).any(axis=1), 2] = 0


def moved_points(samples: Values, field: Field, steps: Sequence[PointMap]) -> list[Array]:
    """Return the boxes or keypoints of a batch after some steps."""
    parts = [sample.reshape(-1, sample.shape[-1]) for sample in samples]
    counts = list(map(len, parts))
    flat = np.concatenate(parts, dtype=np.float64)
    owners = np.repeat(np.arange(len(parts)), counts)
    for step in steps:
        (_move_boxes if field.kind == "boxes" else _move_keypoints)(flat, owners, step)
    dtype = moved_type(field)
    # Integers drop their fractions, as in torchvision, and must not lose a whole pixel to rounding.
    flat = (flat.round(6) if dtype.kind == "i" else flat).astype(dtype)
    edges = itertools.pairwise(itertools.accumulate(counts, initial=0))
    moved = [flat[start:stop].reshape(sample.shape) for (start, stop), sample in zip(edges, samples, strict=True)]
    if field.flip_idx is not None and steps:
        is_mirrored = np.prod([np.linalg.det(step.matrices[:, :, :2]) for step in steps], axis=0) < 0
        if not field.flip_idx and is_mirrored.any():
            raise ValueError(
                "The objects differ in which of their keypoints are left and right, so a flip cannot exchange "
                "them. Leave out the flip, or give each skeleton a dataset of its own."
            )
        for index in np.flatnonzero(is_mirrored):
            moved[index] = moved[index].take(field.flip_idx, axis=-2)
    return moved
