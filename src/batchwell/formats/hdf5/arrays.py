"""Arrays of rows: each array, or each member of a compound one, is a field."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Sequence

import h5py

from batchwell.dataset.column import Column
from batchwell.dataset.views import with_field
from batchwell.errors import DataError, unknown
from batchwell.formats.hdf5 import conventions
from batchwell.formats.hdf5.columns import array_column, member_columns
from batchwell.formats.hdf5.encoded_images import with_images
from batchwell.formats.hdf5.nodes import Node, absolute, child_names, find, holds_values, parts_of, walk
from batchwell.formats.hdf5.storage.elements import Kind, UnsupportedType, describe_array
from batchwell.formats.hdf5.storage.handles import Hdf5File
from batchwell.formats.shared.array_layout import ArrayInfo, entries_for, require_row_axes, row_axis
from batchwell.formats.shared.format import Request
from batchwell.formats.shared.split_names import Parts

_MOST_LISTED = 1000


def entries_of(node: Node) -> list[ArrayInfo]:
    """Members that hold references or times are left out."""
    array = node.value
    axis = conventions.default_row_axis(array)
    try:
        element = describe_array(array.id)
    except UnsupportedType as error:
        return [ArrayInfo(node.path, array.shape, axis, unusable=str(error))]
    if element.kind is not Kind.COMPOUND:
        return [ArrayInfo(node.path, array.shape, axis)]
    return entries_for(node.path, array.shape, element.converted, axis)


def has_rows(array: h5py.Dataset) -> bool:
    return holds_values(array) and array.ndim > 0 and not conventions.is_matlab_scalar(array)


class Arrays:
    """Makes the columns of one open file."""

    def __init__(self, file: Hdf5File, root: h5py.File, request: Request) -> None:
        self._file, self._root, self._request = file, root, request
        # Members share what is read for them, so each compound array is described once.
        self._compounds: dict[tuple[Parts, int], dict[str, Column]] = {}

    def at_paths(self, names: Sequence[str]) -> dict[str, Column]:
        """The columns that paths from the top of the file name."""
        entries = {name: self._entry_at(name) for name in names}
        require_row_axes(self._file.name, entries, self._request)
        return {
            name: self.column(entry, name, row_axis(self._file.name, name, entry, self._request))
            for name, entry in entries.items()
        }

    def _entry_at(self, name: str) -> ArrayInfo:
        where, path = self._file.name, parts_of(name)
        depth = next(depth for depth in range(len(path), -1, -1) if find(self._root, path[:depth]) is not None)
        node = Node(path[:depth], find(self._root, path[:depth]))
        if not isinstance(node.value, h5py.Dataset):
            group = node if isinstance(node.value, h5py.Group) else Node((), self._root)
            if depth < len(path) and path[depth] in child_names(group.value):
                raise DataError(
                    f"{where}: {absolute(path[: depth + 1])!r} is a link that leads nowhere, or is damaged. "
                    "Restore the node or the file that it names."
                )
            inside = (below for below in walk(self._root, group.path) if isinstance(below.value, h5py.Dataset))
            nearest = [absolute(below.path) for below in itertools.islice(inside, _MOST_LISTED)]
            raise ValueError(f"{where}: {unknown('array', name, nearest)}")
        if not node.value.shape:
            raise DataError(
                f"{where}: {absolute(node.path)!r} is a scalar, so it has no rows. Leave it out of fields=."
            )
        entries = entries_of(node)
        for entry in entries:
            if "/".join(entry.path) == "/".join(path):
                return entry
        if depth == len(path):
            return ArrayInfo(path, node.value.shape, conventions.default_row_axis(node.value))
        raise ValueError(f"{where}: {unknown('member', name, (absolute(entry.path) for entry in entries))}")

    def column(self, entry: ArrayInfo, name: str, axis: int) -> Column:
        path, member = entry.array_path, entry.member
        array = find(self._root, path)
        if member:
            if (path, axis) not in self._compounds:
                self._compounds[path, axis] = member_columns(self._file, array, axis)
            column = self._compounds[path, axis]["/".join(member)]
        else:
            column = array_column(self._file, array, axis)
        conventions.warn_if_packed(self._file.name, absolute(path), array)
        column = conventions.with_booleans(column, array, member)
        labels = conventions.dimension_labels(array)
        labels = labels[:axis] + labels[axis + 1 :]
        if len(labels) == len(column.field.shape):
            column = with_field(column, dataclasses.replace(column.field, axes=conventions.axes_of(labels)))
        return with_images(column, self._request, name, conventions.with_text(column, array))
