"""Applies `offsets=`, which says that an array holds samples end to end, and which array tells where each lies."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from batchwell._native.arrays import Rows
from batchwell.dataset.column import Column
from batchwell.dataset.ragged_column import RaggedColumn, checked_offsets
from batchwell.errors import DataError, unknown
from batchwell.formats.api import Request
from batchwell.formats.layout.evidence import ArrayInfo, is_named_as_offsets
from batchwell.formats.layout.names import NodePath, absolute, parts_of
from batchwell.formats.layout.row_lists import MOST_LISTED_ROWS
from batchwell.formats.layout.trees import Tree

_ENDS_IN_LH5 = "cumulative_length"
_FIX = (
    "offsets= takes n + 1 offsets from 0, or n ends. If these are lengths or starts, save the offsets beside them; "
    "otherwise the file is damaged or unfinished."
)


def _is_called(path: NodePath, name: str) -> bool:
    parts = parts_of(name)
    return path == parts if name.startswith("/") else path[-len(parts) :] == parts


class Offsets:
    """The user's `offsets`, for one file. Each key is a field's name, or the end of an array's path."""

    def __init__(self, where: str, tree: Tree, request: Request[Any]) -> None:
        option = getattr(request.options, "offsets", None) or {}
        if not isinstance(option, Mapping) or not all(
            isinstance(name, str) for item in option.items() for name in item
        ):
            raise TypeError(f"offsets must map a field to an array's name, as in {{'x': 'ptr'}}, not {option!r:.80}.")
        source_names = {new: old for old, new in request.new_names.items()}
        self._names: dict[str, str] = {source_names.get(field) or field: name for field, name in option.items()}
        self._where, self._tree, self._request = where, tree, request
        self._unused = set(self._names)
        self._stored: dict[NodePath, Rows] = {}

    def __bool__(self) -> bool:
        return bool(self._names)

    def _path_for(self, array: ArrayInfo) -> NodePath | None:
        """Return the path of an array's offsets: the nearest of that name, in its own group or above."""
        field = next((field for field in self._names if _is_called(array.path, field)), None)
        if field is None:
            return None
        self._unused.discard(field)
        name = self._names[field]
        group = () if name.startswith("/") else array.array_path[:-1]
        for path in (group[:depth] + parts_of(name) for depth in range(len(group), -1, -1)):
            if self._tree.is_array(self._tree.find(path)):
                return path
        siblings = self._tree.child_names(self._tree.find(group))
        raise ValueError(f"{self._where}: {unknown(f'array of offsets for {field!r}:', name, siblings)}")

    def _read(self, path: NodePath) -> Rows:
        if path not in self._stored:
            array = self._tree.find(path)
            if len(array.shape or ()) != 1 or array.dtype.kind not in "iu" or array.size > MOST_LISTED_ROWS:
                raise DataError(
                    f"{self._where}: offsets must be a flat array of at most {MOST_LISTED_ROWS:,} whole numbers, but "
                    f"{absolute(path)!r} is {self._tree.type_name(array)} of shape {array.shape}. Correct offsets=."
                )
            self._stored[path] = np.asarray(array[()])
        return self._stored[path]

    def _row_count(self, path: NodePath, other_lengths: set[int]) -> int:
        """Count the rows. A leading 0 is the start of the first, unless the other fields show it to be an empty row."""
        values = self._read(path)
        count = len(values)
        are_ends = not count or values[0] != 0
        if count - 1 not in other_lengths:
            are_ends |= count in other_lengths or path[-1] == _ENDS_IN_LH5
        return count if are_ends else count - 1

    def _letters(self, array: ArrayInfo) -> str:
        return next((letters for name, letters in self._request.axes.items() if _is_called(array.path, name)), "")

    def applied(self, arrays: Sequence[ArrayInfo]) -> list[ArrayInfo]:
        """Return the arrays less those of offsets. Each that is cut then has its number of rows for its length."""
        paths = {array.path: path for array in arrays if (path := self._path_for(array))}
        fields = [array for array in arrays if array.path not in paths.values()]
        # Arrays that were not asked for count too, so that the choice of fields does not change the rows.
        plain = (array for array in fields if array.path not in paths and not is_named_as_offsets(array.path))
        lengths = {array.length for array in plain}
        lengths |= {len(values) for values in map(self._read, paths.values()) if values[:1].any()}

        def cut(array: ArrayInfo) -> ArrayInfo:
            path, axis = paths[array.path], self._letters(array).find("n")
            if not 0 <= axis < len(array.shape):
                axis = array.row_axis or 0
            shape = (*array.shape[:axis], self._row_count(path, lengths), *array.shape[axis + 1 :])
            return dataclasses.replace(array, shape=shape, row_axis=axis, dimensions=(), offsets=path)

        return [cut(array) if array.path in paths else array for array in fields]

    def column(self, array: ArrayInfo, items: Column) -> Column:
        """Return the rows of an array that `applied` has cut, given the column of its items."""
        assert array.offsets is not None
        offsets = self._read(array.offsets)
        where = f"{self._where}, {absolute(array.offsets)}"
        if len(offsets) == array.length:
            offsets = np.insert(offsets, 0, 0)
        stored_shape = self._tree.find(array.array_path).shape
        if offsets[-1] != len(items) and offsets[-1] in stored_shape[1:] and "n" not in self._letters(array):
            name = "/".join(array.path[-1:])
            others = "cc".ljust(len(stored_shape), "x")
            letters = "".join("n" if size == offsets[-1] else others[axis] for axis, size in enumerate(stored_shape))
            raise DataError(
                f"{where}: the offsets end at {offsets[-1]:,}, but {name!r} has the shape {stored_shape}. To cut it "
                f"along that later axis, pass axes={{{name!r}: {letters!r}}}."
            )
        return RaggedColumn(items, checked_offsets(offsets, len(items), where, _FIX))

    def require_used(self, fields: Sequence[str]) -> None:
        """Raise ValueError for a key that is no array of rows."""
        if self._unused and not self._request.only_schema:
            raise ValueError(f"{self._where}: {unknown('array of rows in offsets=:', min(self._unused), fields)}")
