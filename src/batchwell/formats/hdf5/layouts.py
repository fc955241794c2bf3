"""Applies the layout rules of trees to an HDF5 file, and adds Fuel's layout and what other writers mean."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from pathlib import Path

import h5py

from batchwell.dataset.column import Column
from batchwell.dataset.doubts import Doubt
from batchwell.dataset.table import Source
from batchwell.dataset.views import with_field
from batchwell.errors import DataError
from batchwell.formats.api import Request, VariableOptions
from batchwell.formats.columns.cf_decoding import with_packing
from batchwell.formats.hdf5.categories import with_code_names
from batchwell.formats.hdf5.columns import array_column, member_columns
from batchwell.formats.hdf5.conventions import (
    default_row_axis,
    dimension_labels,
    dimension_names,
    has_rows,
    packing_of,
    with_booleans,
    with_images,
    with_text,
)
from batchwell.formats.hdf5.elements import ElementKind, UnsupportedType, describe_array
from batchwell.formats.hdf5.files import NODE_ERRORS, Hdf5File, Hdf5Tree, find
from batchwell.formats.hdf5.fuel import beside_sources, fuel_tables, is_fuel
from batchwell.formats.hdf5.omissions import (
    cell_arrays,
    find_unreadable,
    is_alias,
    pandas_stores,
    row_count,
    skipped_members,
)
from batchwell.formats.hdf5.record_tables import RecordCache, record_tables
from batchwell.formats.layout.array_layout import (
    ArrayInfo,
    Tables,
    array_infos,
    source_of_tables,
)
from batchwell.formats.layout.dimensions import axes_of
from batchwell.formats.layout.left_out import Omissions, present_reading
from batchwell.formats.layout.names import NodePath, absolute, parts_of
from batchwell.formats.layout.record_groups import RecordGroups
from batchwell.formats.layout.sparse import Unreadable, unreadable_note
from batchwell.formats.layout.tree_layout import TreeLayout
from batchwell.formats.layout.trees import Node


def describe_file(source: Path | h5py.File, request: Request[VariableOptions], pattern: str | None) -> Source:
    """Return a file's columns and splits. `pattern` names the groups that are records, if the user did."""
    file = Hdf5File(source)
    with file.opened() as root:
        try:
            layout = _Hdf5Layout(file, root, request)
            return source_of_tables(file.name, "hdf5", layout.tables(pattern), layout.doubts)
        except NODE_ERRORS as error:
            raise DataError(
                f"{file.name}: the file's structure cannot be read: {error}. It is damaged; restore it from its source."
            ) from error


class _Hdf5Layout(TreeLayout):
    """This makes the tables of one open file."""

    def __init__(self, file: Hdf5File, root: h5py.File, request: Request[VariableOptions]) -> None:
        super().__init__(file.name, Hdf5Tree(root), request)
        self._file, self._root = file, root
        self._dimensions: dict[int, str] = {}
        # Members share what is read for them, so each compound array is described once.
        self._compounds: dict[tuple[NodePath, int], dict[str, Column]] = {}

    def _by_layout(self, pattern: str | None) -> Tables:
        if pattern is not None or not is_fuel(self._root):
            return super()._by_layout(pattern)
        self._request.options.check_without_rows(self._where)
        tables = fuel_tables(self._file, self._root, self._request)
        if not self._request.fields:
            self.doubts += self._omissions(*beside_sources(self._root)).doubts(tables)
        return tables

    def _kept(self, finding: object) -> tuple[RecordGroups | None, Omissions]:
        self._cache = RecordCache(self._file, finding)
        return self._cache.load_records(), self._cache.beside

    def _record_tables(self, records: RecordGroups, beside: Omissions) -> Tables:
        self._cache.beside = beside
        return record_tables(self._file, self._root, records, self._cache, self._request)

    def _doubts_of_records(self, records: RecordGroups, beside: Omissions, tables: Tables) -> list[Doubt]:
        first = parts_of(records.paths[0])
        nodes = (Node(first + path, find(self._root, first + path)) for path in records.arrays)
        arrays = [node for node in nodes if isinstance(node.value, h5py.Dataset)]
        stores = list(pandas_stores(self._file.name, self._root, arrays))
        if stores:
            cause = f"each numbered group is read as one row.{unreadable_note(stores)}"
            return [Doubt(cause, present_reading(tables)), *beside.doubts(tables)]
        return super()._doubts_of_records(records, beside, tables)

    def _has_rows(self, array: h5py.Dataset) -> bool:
        return has_rows(array)

    def _row_count(self, array: h5py.Dataset) -> int | None:
        return row_count(array)

    def _is_alias(self, path: NodePath) -> bool:
        return is_alias(self._root, path)

    def _unusable(self, arrays: Sequence[Node]) -> list[str]:
        return cell_arrays(arrays)

    def _unreadable(self, arrays: Sequence[Node]) -> list[Unreadable]:
        return find_unreadable(self._where, self._root, arrays)

    def _infos(self, node: Node, skipped: list[str]) -> list[ArrayInfo]:
        array = node.value
        axis, dimensions = default_row_axis(array), dimension_names(array, self._dimensions)
        try:
            element = describe_array(array.id)
        except UnsupportedType as error:
            return [ArrayInfo(node.path, array.shape, axis, unusable=str(error), dimensions=dimensions)]
        if element.kind is not ElementKind.COMPOUND:
            return [ArrayInfo(node.path, array.shape, axis, dtype=element.converted, dimensions=dimensions)]
        skipped += skipped_members(node.path, element)
        infos = array_infos(node.path, array.shape, element.converted, axis)
        return [dataclasses.replace(info, dimensions=dimensions) for info in infos]

    def _column(self, info: ArrayInfo, name: str, axis: int) -> Column:
        path, member = info.array_path, info.member
        array = find(self._root, path)
        if member:
            if (path, axis) not in self._compounds:
                self._compounds[path, axis] = member_columns(self._file, array, axis)
            column = self._compounds[path, axis]["/".join(member)]
        else:
            column = array_column(self._file, array, axis)
        column = with_code_names(with_booleans(column, array, member), array, member)
        labels = dimension_labels(array)
        labels = labels[:axis] + labels[axis + 1 :]
        if len(labels) == len(column.field.shape):
            column = with_field(column, dataclasses.replace(column.field, axes=axes_of(labels)))
        column = with_images(column, self._request, name, with_text(column, array))
        packing = packing_of(array, column.field.dtype)
        return with_packing(column, self._where, absolute(path), packing, self._request.options.unpack)
