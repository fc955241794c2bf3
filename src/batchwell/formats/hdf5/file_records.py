"""Reads an HDF5 file as one record, in which every array is a field, and so is any attribute that is asked for."""

from __future__ import annotations

from pathlib import Path

import h5py

from batchwell.dataset.column import Column
from batchwell.dataset.memory import TextColumn
from batchwell.dataset.table import Source
from batchwell.errors import DataError, unknown
from batchwell.formats.api import Request, VariableOptions
from batchwell.formats.columns.cf_decoding import with_packing
from batchwell.formats.hdf5.categories import with_code_names
from batchwell.formats.hdf5.conventions import packing_of, with_booleans, with_frames, with_images
from batchwell.formats.hdf5.files import Hdf5File, Hdf5Tree, bytes_of, find, holds_values, text_of
from batchwell.formats.hdf5.record_columns import record_column
from batchwell.formats.hdf5.record_index import RecordIndexer, attribute_value
from batchwell.formats.layout.array_layout import resolve, short_names
from batchwell.formats.layout.file_records import RECORD_NAME, OneValue, file_record
from batchwell.formats.layout.names import NodePath, absolute, natural_key, parts_of
from batchwell.formats.layout.trees import Node


class _FileRecord:
    """This makes the columns, each of one row, of an open file."""

    def __init__(self, file: Hdf5File, root: h5py.File, request: Request[VariableOptions]) -> None:
        self._file, self._root, self._request = file, root, request
        listed: set[NodePath] = set()

        def note(group: Node, names: list[str]) -> list[str]:
            listed.update((*group.path, name) for name in names)
            return names

        nodes = {node.path: node.value for node in Hdf5Tree(root).walk((), note)}
        # What is listed but does not open stays a field, so that it is reported and not dropped.
        self._broken = {path for path in listed - set(nodes) if find(root, path) is None}
        arrays = [path for path, node in nodes.items() if isinstance(node, h5py.Dataset) and holds_values(node)]
        arrays += self._broken
        self.names = short_names(sorted(arrays, key=lambda path: natural_key("/".join(path))))

    def _path(self, name: str) -> NodePath:
        return (None if name.startswith("/") else resolve(name, self.names)) or parts_of(name)

    def column(self, name: str) -> Column:
        """Return the array or the attribute that `name` means."""
        if isinstance(array := find(self._root, self._path(name)), h5py.Dataset):
            return self._of_array(name, array)
        if self._path(name) in self._broken:
            raise DataError(f"{self._file.name}: {name!r} is damaged, or a link that leads nowhere. Restore it.")
        owner, marked, attribute = name.partition("@")
        node = find(self._root, self._path(owner))
        if marked and attribute and node is not None and bytes_of(attribute) in node.attrs:
            value = node.attrs[bytes_of(attribute)]
            try:
                plain = attribute_value(value)
            except DataError as error:
                raise DataError(f"{self._file.name}: {name!r} {error}. Leave it out of fields=.") from error
            return OneValue(name, plain.tolist() if plain.dtype.hasobject else plain)
        owner, node = ("", self._root) if node is None or not marked else (owner, node)
        offered = [*self.names, RECORD_NAME, *(f"{owner}@{text_of(key)}" for key in node.attrs)]
        raise DataError(f"{self._file.name}: this file lacks a field. {unknown('field', name, offered)}")

    def _of_array(self, name: str, array: h5py.Dataset) -> Column:
        path, indexer = absolute(self._path(name)), RecordIndexer()
        try:
            indexer.add(array.id)
        except DataError as error:
            raise DataError(f"{self._file.name}: {error}") from error
        column = with_booleans(record_column(self._file, indexer.finish(), TextColumn([path])), array, ())
        column = with_frames(with_images(with_code_names(column, array), self._request, name), self._request, name)
        packing = packing_of(array, column.field.dtype)
        return with_packing(column, self._file.name, path, packing, self._request.options.unpack)


def describe_record(source: Path | h5py.File, request: Request[VariableOptions]) -> Source:
    """Return the file as a source of one row."""
    file = Hdf5File(source)
    request.options.check_without_rows(file.name)
    with file.opened() as root:
        record = _FileRecord(file, root, request)
        return file_record(file.name, "hdf5", list(record.names), request, record.column)
