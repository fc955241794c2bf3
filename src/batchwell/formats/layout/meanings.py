"""Reads what an array's axes stand for, so that files with other grids or other columns are not joined."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np

from batchwell._native.arrays import Rows, Values
from batchwell._native.hashing import digest
from batchwell.dataset.column import Column
from batchwell.dataset.field import Field
from batchwell.dataset.views import Conversion
from batchwell.formats.layout.evidence import ArrayInfo
from batchwell.formats.layout.names import parts_of
from batchwell.formats.layout.trees import Node, Tree, as_text
from batchwell.formats.layout.words import NAME_LIST
from batchwell.io.context import ReadContext

# A coordinate is read whole while opening.
_LONGEST_COORDINATE, _LONGEST_NAME_LIST = 1 << 22, 1 << 16
# netCDF stores an array of no meaning for a dimension that has no coordinate.
_NO_COORDINATE = "This is a netCDF dimension but not"


def coordinate(tree: Tree, array: ArrayInfo, axis: int) -> Node | None:
    """Return the array that labels an axis: one named as its dimension, or the index of AnnData's table."""
    for depth in range(len(array.array_path) - 1, -1, -1):
        path = array.array_path[:depth] + parts_of(array.dimensions[axis])
        value: Any = tree.find(path) if array.dimensions[axis] else None
        if tree.is_group(value):
            path += parts_of(tree.text(value, "_index"))
            if tree.is_group(tree.find(path)):
                path += ("values",)
            value = tree.find(path)
        if tree.is_array(value) and value.shape == (array.shape[axis],):
            is_usable = not value.dtype.names and not tree.text(value, "NAME").startswith(_NO_COORDINATE)
            return Node(path, value) if is_usable else None
    return None


def _summary(values: np.ndarray) -> str:
    """Return text that differs whenever the values do, by more than the rounding of a float32."""
    if values.dtype.kind in "iuf":
        ends = [f"{value:.7g}" for value in values[[0, -1]].tolist()]
        with np.errstate(over="ignore", invalid="ignore"):
            checksum = digest(values.astype(np.float32) + 0)  # adding 0 turns -0.0 into 0.0
    else:
        texts = list(map(as_text, values.tolist()))
        ends = [repr(texts[0]), repr(texts[-1])]
        checksum = digest("\0".join(texts))
    return f"{ends[0]} to {ends[1]} ({len(values):,} values, digest {checksum[:8]})"


def coordinates(tree: Tree, array: ArrayInfo) -> dict[str, Hashable]:
    """Return a summary of the coordinates along each named axis of an array's samples, for `Column.meaning`."""
    named = tuple(name for axis, name in enumerate(array.dimensions) if axis != array.row_axis)
    meaning: dict[str, Hashable] = {f"dimensions {sorted(named)}": f"in the order {named}"} if len(named) > 1 else {}
    for axis, dimension in enumerate(array.dimensions):
        is_short = axis != array.row_axis and 0 < array.shape[axis] <= _LONGEST_COORDINATE
        if is_short and (labels := coordinate(tree, array, axis)):
            if labels.path not in tree.summaries:
                tree.summaries[labels.path] = _summary(np.asarray(labels.value[()]))
            meaning[f"coordinates along {dimension!r}"] = tree.summaries[labels.path]
    return meaning


def listed_names(tree: Tree, nodes: Sequence[Node]) -> dict[str, Hashable]:
    """Return a summary of each list of names at the top of a file, such as `class_names`, for `Column.meaning`."""
    lists = (node for node in nodes if len(node.path) == 1 and NAME_LIST.fullmatch(node.path[0]))
    return {
        f"names in {node.path[0]!r}": _summary(np.asarray(node.value[()]))
        for node in lists
        if len(node.value.shape) == 1
        and 0 < node.value.size <= _LONGEST_NAME_LIST
        and tree.type_name(node.value) == "text"
    }


class Durations(Conversion):
    """The seconds of a model's calendar as timedelta64, so that a step such as "6h" applies to them."""

    def __init__(self, base: Column) -> None:
        super().__init__(base, Field(np.dtype("m8[ms]"), ()))

    def read_rows(self, rows: Rows, context: ReadContext) -> Values:
        milliseconds: np.ndarray = np.rint(np.asarray(self.base.read_rows(rows, context)) * 1000)
        return milliseconds.astype(self.field.dtype)
