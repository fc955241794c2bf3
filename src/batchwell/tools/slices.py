"""Tells which fields of a preview are volumes, and where to slice them so that their masks show."""

from __future__ import annotations

import dataclasses
from collections.abc import Hashable, Mapping
from typing import Any

import numpy as np

from batchwell._native.arrays import Array, Values
from batchwell.dataset.field import Field
from batchwell.tools.roles import SHORTEST_VOLUME_SIDE, VOLUME_AXES

# A mask has few channels, so one with three unnamed axes is a volume if none is shorter than this.
_SHORTEST_MASK_SIDE = 5


def _shapes(values: Values) -> list[tuple[int, ...]]:
    return [getattr(sample, "shape", ()) for sample in values]


def with_volume_axes(batch: Mapping[Hashable, Values], fields: Mapping[Hashable, Field]) -> dict[Hashable, Field]:
    """Name the axes of the fields that look like volumes, or that have a channel axis more than one of those."""
    named = dict(fields)
    shapes = {name: _shapes(values) for name, values in batch.items() if not fields[name].axes}
    grids = [
        sizes
        for name, sizes in shapes.items()
        if all(len(shape) == 3 for shape in sizes)
        and min(map(min, sizes)) >= (_SHORTEST_MASK_SIDE if fields[name].kind == "mask" else SHORTEST_VOLUME_SIDE)
    ]
    for name, sizes in shapes.items():
        for axes, space in (("dhw", slice(None)), ("dhwc", slice(-1)), ("cdhw", slice(1, None))):
            if not named[name].axes and [shape[space] for shape in sizes] in grids:
                named[name] = dataclasses.replace(fields[name], axes=axes)
    return named


def _size(sample: Any, axes: str) -> tuple[int, ...] | None:
    is_volume = isinstance(sample, np.ndarray) and sample.ndim == len(axes) and set(VOLUME_AXES) <= set(axes)
    return tuple(sample.shape[axes.index(letter)] for letter in VOLUME_AXES) if is_volume else None


def _labelled_place(mask: Array, axes: str) -> dict[str, int]:
    """Return a labelled voxel, in the slice that has most of them and its fullest line. An empty mask has none."""
    if not (mask > 0).any():
        return {}
    labelled = np.moveaxis(mask > 0, [axes.index(letter) for letter in VOLUME_AXES], range(3))
    place = {}
    for letter in VOLUME_AXES:
        counts = labelled.reshape(len(labelled), -1).sum(axis=1)
        fullest = np.flatnonzero(counts == counts.max())
        place[letter] = int(fullest[len(fullest) // 2])
        labelled = labelled[place[letter]]
    return place


def slice_places(
    batch: Mapping[Hashable, Values], fields: Mapping[Hashable, Field]
) -> dict[Hashable, list[dict[str, int]]]:
    """Return the voxel at which to slice each sample, by its axes' letters. Without one, that is the middle."""
    masks = [name for name in batch if fields[name].kind == "mask" and not str(name).endswith("_valid")]
    places: dict[Hashable, list[dict[str, int]]] = {}
    sizes = {name: [_size(sample, fields[name].axes or "") for sample in values] for name, values in batch.items()}
    for mask in reversed(masks):
        if all(sizes[mask]):
            voxels = [_labelled_place(sample, fields[mask].axes or "") for sample in batch[mask]]
            places |= {name: voxels for name in batch if sizes[name] == sizes[mask]}
    return places
