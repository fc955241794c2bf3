"""Reads an HDF5 file's arrays for the layout rules of trees, and adds Fuel's layout and what other writers mean."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import h5py

from batchwell.dataset.column import Column
from batchwell.dataset.memory import TextColumn
from batchwell.dataset.table import Source
from batchwell.dataset.views import with_field
from batchwell.errors import DataError
from batchwell.formats.api import Request, VariableOptions
from batchwell.formats.columns.cf_decoding import cf_decoded
from batchwell.formats.columns.flat_chunks import with_joinable_runs
from batchwell.formats.hdf5 import conventions
from batchwell.formats.hdf5.categories import with_categories
from batchwell.formats.hdf5.columns import array_column, member_columns
from batchwell.formats.hdf5.elements import Element, ElementKind, UnsupportedType, describe_array
from batchwell.formats.hdf5.files import NODE_ERRORS, Hdf5File, Hdf5Tree, bytes_of, find
from batchwell.formats.hdf5.fuel import beside_sources, fuel_tables, is_fuel
from batchwell.formats.hdf5.record_columns import record_column
from batchwell.formats.hdf5.record_index import RecordIndexer, attribute_value
from batchwell.formats.hdf5.record_tables import RecordCache, indexed_columns, with_record_conventions
from batchwell.formats.layout.array_layout import Tables, array_infos
from batchwell.formats.layout.dimensions import axes_of
from batchwell.formats.layout.evidence import ArrayInfo, is_description
from batchwell.formats.layout.names import NodePath, absolute
from batchwell.formats.layout.record_fields import FieldOrigin
from batchwell.formats.layout.record_groups import RecordGroups
from batchwell.formats.layout.tree_layout import describe_tree
from batchwell.formats.layout.tree_reader import TreeReader
from batchwell.formats.layout.trees import Node


def describe_file(source: Path | h5py.File, request: Request[VariableOptions]) -> Source:
    """Return a file's columns and splits."""
    file = Hdf5File(source)
    with file.opened() as root:
        try:
            return describe_tree(_Hdf5Reader(file, root, request))
        except NODE_ERRORS as error:
            raise DataError(
                f"{file.name}: the file's structure cannot be read: {error}. It is damaged; restore it from its source."
            ) from error


def _unread_members(path: NodePath, element: Element) -> Iterator[str]:
    """Yield the path of each member of a compound array that cannot be read, as it holds references or times."""
    yield from (absolute((*path, name)) for name in element.left_out)
    for name, member in element.members.items():
        yield from _unread_members((*path, name), member)


class _Hdf5Reader(TreeReader):
    """Reads the arrays of an open HDF5 file as the layout rules ask for them."""

    format_name = "hdf5"

    def __init__(self, file: Hdf5File, root: h5py.File, request: Request[VariableOptions]) -> None:
        super().__init__(file.name, Hdf5Tree(root), request)
        self._file, self._root = file, root
        self._dimensions: dict[int, str] = {}
        # Members share what is read for them, so each compound array is described once.
        self._compounds: dict[tuple[NodePath, int], dict[str, Column]] = {}

    def declared_layout(self) -> Tables | None:
        if not is_fuel(self._root):
            return None
        self.refuse_along()
        tables = fuel_tables(self._file, self._root, self.request)
        if self.request.fields is None:
            # The split table says which arrays are the fields.
            self.skipped += beside_sources(self._root)
        return tables

    def cached_records(self, search_key: object) -> RecordGroups | None:
        self._cache = RecordCache(self._file, search_key)
        return self._cache.load_records()

    def record_columns(self, records: RecordGroups, origins: Mapping[str, FieldOrigin]) -> dict[str, Column]:
        return indexed_columns(self._file, self._root, records, origins, self._cache, self.request)

    def has_rows(self, array: h5py.Dataset) -> bool:
        return conventions.has_rows(array)

    def unreadable(self, arrays: Sequence[Node]) -> list[str]:
        # Unlike other references, MATLAB's cell arrays often are the data.
        references = (node for node in arrays if node.value.id.get_type().get_class() == h5py.h5t.REFERENCE)
        cells = (node for node in references if self.tree.text(node.value, "MATLAB_class") == "cell")
        return [absolute(node.path) for node in cells if node.value.size > 1 and not is_description(node.path)]

    def attribute_of(self, value: h5py.HLObject, name: str) -> object:
        if bytes_of(name) not in value.attrs:
            return None
        try:
            plain = attribute_value(value.attrs[bytes_of(name)])
        except DataError as error:
            raise DataError(f"{self.where}: the attribute {name!r} {error}. Leave it out of fields=.") from error
        return plain.tolist() if plain.dtype.hasobject else plain

    def describe_array(self, node: Node, unread: list[str]) -> list[ArrayInfo]:
        array = node.value
        axis = conventions.default_row_axis(array)
        dimensions = conventions.dimension_names(array, self._dimensions)
        try:
            element = describe_array(array.id)
        except UnsupportedType as error:
            return [ArrayInfo(node.path, array.shape, axis, unusable=str(error), dimensions=dimensions)]
        if element.kind is not ElementKind.COMPOUND:
            return [ArrayInfo(node.path, array.shape, axis, dtype=element.converted, dimensions=dimensions)]
        unread += _unread_members(node.path, element)
        members = array_infos(node.path, array.shape, element.converted, axis)
        return [dataclasses.replace(member, dimensions=dimensions) for member in members]

    def _decoded(self, column: Column, node: Node) -> Column:
        encoding = conventions.cf_encoding_of(node.value, column.field.dtype)
        return cf_decoded(column, self.where, absolute(node.path), encoding, self.request.options.unpack)

    def rows_of(self, array: ArrayInfo, name: str) -> Column:
        path = array.array_path
        member = array.member
        axis = array.row_axis or 0
        stored = find(self._root, path)
        if member:
            if (path, axis) not in self._compounds:
                self._compounds[path, axis] = member_columns(self._file, stored, axis)
            column = self._compounds[path, axis]["/".join(member)]
        else:
            column = array_column(self._file, stored, axis)
        column = with_categories(conventions.with_booleans(column, stored, member), stored, member)
        labels = conventions.dimension_labels(stored)
        labels = labels[:axis] + labels[axis + 1 :]
        if len(labels) == len(column.field.shape):
            column = with_field(column, dataclasses.replace(column.field, axes=axes_of(labels)))
        column = conventions.with_images(column, self.request, name, conventions.with_text(column, stored))
        return self._decoded(column, Node(path, stored))

    def flat_array(self, path: NodePath) -> Column:
        return with_joinable_runs(super().flat_array(path), self.tree.find(path).dtype)

    def sample_of(self, node: Node, name: str) -> Column:
        indexer = RecordIndexer()
        try:
            indexer.add(node.value.id)
        except DataError as error:
            raise DataError(f"{self.where}: {error}") from error
        column = record_column(self._file, indexer.finish(), TextColumn([absolute(node.path)]))
        return self._decoded(with_record_conventions(column, node.value, self.request, name), node)
