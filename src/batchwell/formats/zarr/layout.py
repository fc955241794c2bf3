"""Applies the layout rules of trees to a Zarr store, and has the doubts that only Zarr gives rise to."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import Any

from batchwell.dataset.column import Column
from batchwell.dataset.doubts import Choice, Doubt
from batchwell.dataset.memory import memory_column
from batchwell.dataset.table import Source
from batchwell.dataset.views import concatenate, with_field
from batchwell.errors import DataError, unknown
from batchwell.formats.api import Request, VariableOptions
from batchwell.formats.columns.arrays import TextOrMember
from batchwell.formats.columns.cf_decoding import Packing, with_packing
from batchwell.formats.layout.array_layout import ArrayInfo, Tables, array_infos, resolve, short_names, source_of_tables
from batchwell.formats.layout.dimensions import axes_of
from batchwell.formats.layout.file_records import RECORD_NAME, WHOLE_FILE, OneValue, file_record
from batchwell.formats.layout.left_out import Omissions
from batchwell.formats.layout.names import NodePath, absolute, natural_key, parts_of
from batchwell.formats.layout.record_fields import OWN_NAME, FieldOrigin, field_origins, record_names, split_records
from batchwell.formats.layout.record_groups import RecordGroups
from batchwell.formats.layout.sparse import COMPRESSED, Unreadable, sparse_matrices
from batchwell.formats.layout.tree_layout import TreeLayout
from batchwell.formats.layout.trees import Node
from batchwell.formats.zarr.columns import array_column
from batchwell.formats.zarr.nodes import OME_IMAGE, ZarrArray, ZarrGroup, ZarrTree

_OME_AXES = {"c": "channel", "y": "height", "x": "width"}


class _ZarrLayout(TreeLayout):
    """This makes the tables of one store."""

    def __init__(self, tree: ZarrTree, request: Request[VariableOptions]) -> None:
        super().__init__(tree.where, tree, request)
        # Members share what is read for them, so each structured array is described once.
        self._stored: dict[tuple[NodePath, int | None], Column] = {}

    def _infos(self, node: Node, skipped: list[str]) -> list[ArrayInfo]:
        array: ZarrArray = node.value
        if array.unusable:
            return [ArrayInfo(node.path, array.shape, unusable=array.unusable, dimensions=array.dimensions)]
        infos = array_infos(node.path, array.shape, array.dtype)
        return [dataclasses.replace(info, dimensions=array.dimensions) for info in infos]

    def _row_count(self, array: ZarrArray) -> int | None:
        return None if array.unusable else array.shape[0]

    def _unreadable(self, arrays: Sequence[Node]) -> list[Unreadable]:
        found = []
        for matrix in sparse_matrices(dict.fromkeys(node.path for node in arrays), COMPRESSED):
            attrs = self._tree.find(matrix.group).attrs
            kind = "csc" if attrs.get("encoding-type") == "csc_matrix" else "csr"
            shape = tuple(attrs["shape"]) if isinstance(attrs.get("shape"), list) else None
            found.append(matrix.unreadable(kind, f"zarr.open({self._where!r}, mode='r')", repr(shape)))
        return found

    def _column(self, info: ArrayInfo, name: str, axis: int) -> Column:
        array: ZarrArray = self._tree.find(info.array_path)
        is_settled = self._request.options.along or any("n" in letters for letters in self._request.axes.values())
        if array.image and array.dimensions and self._request.fields is None and not is_settled:
            self.doubts.append(_ome_doubt(info.array_path, array.image, array.dimensions[axis]))
        return self._field(info.array_path, info.member, name, axis)

    def _field(self, path: NodePath, member: NodePath, name: str, axis: int | None) -> Column:
        """Return an array or a member by its rows along `axis`, or as one row if that is None."""
        array: ZarrArray = self._tree.find(path)
        if (path, axis) not in self._stored:
            self._stored[path, axis] = array_column(array.files, array.name, array.shape, axis)
        column = self._stored[path, axis]
        if member or array.dtype.kind in "US":
            return TextOrMember(column, member)
        if column.field.shape == (None,):
            from batchwell.formats.columns.images import images_if_encoded

            return images_if_encoded(column, self._request, name)
        names = [one for place, one in enumerate(array.dimensions) if place != axis]
        letters = axes_of(tuple(_OME_AXES.get(one, one) if array.image else one for one in names))
        packing = Packing.of(column.field.dtype, lambda wanted: self._attribute(path, wanted))
        column = with_packing(column, self._where, absolute(path), packing, self._request.options.unpack)
        return with_field(column, dataclasses.replace(column.field, axes=letters))

    def _attribute(self, path: NodePath, name: str) -> Any:
        array: ZarrArray = self._tree.find(path)
        if name in ("units", "calendar") and name not in array.attrs and array.shape[1:] == (2,) and array.dimensions:
            # The bounds of times have the units of those times.
            times = self._tree.find((*path[:-1], array.dimensions[0]))
            return times.attrs.get(name) if times and times.attrs.get("bounds") == path[-1] else None
        return array.packing_attribute(name)

    def _of_record(self, record: NodePath, origin: FieldOrigin, name: str) -> Any:
        """Return an array of a record as a column of one row, or an attribute's value."""
        path = record + origin.path
        node = self._tree.find(path)
        if origin.attribute is None and isinstance(node, ZarrArray):
            return self._field(path, (), name, None)
        if origin.attribute is not None and node is not None and node.attrs.get(origin.attribute) is not None:
            return node.attrs[origin.attribute]
        raise DataError(
            f"{self._where}: the record {absolute(record)!r} lacks {name!r}. Leave that out of fields=, or narrow the "
            "records with records=."
        )

    def _in_memory(self, name: str, values: list[Any]) -> Column:
        try:
            return memory_column(name, values) if len(values) > 1 else OneValue(name, values[0])
        except ValueError as error:
            raise DataError(f"{self._where}: {name!r} cannot be used. {error} Leave it out of fields=.") from error

    def _record_tables(self, records: RecordGroups, beside: Omissions) -> Tables:
        columns, places = {}, [f"{self._where}, /{path}" for path in records.paths]
        for name, origin in field_origins(self._where, self._tree, records, self._request).items():
            if origin == OWN_NAME:
                columns[name] = record_names(records)
                continue
            parts = [self._of_record(parts_of(path), origin, name) for path in records.paths]
            is_array = origin.attribute is None
            columns[name] = concatenate(name, parts, places) if is_array else self._in_memory(name, parts)
        return split_records(records, columns)

    def as_record(self) -> Source:
        """Return the whole store as one row."""
        self._request.options.check_without_rows(self._where)
        listed: list[NodePath] = []

        def note(group: Node, names: list[str]) -> list[str]:
            listed.extend((*group.path, name) for name in names)
            return names

        nodes = {node.path: node.value for node in self._tree.walk((), note)}
        # What is listed but does not open stays a field, so that it is reported and not dropped.
        paths = [path for path in listed if self._tree.find(path) is None]
        paths += [path for path, one in nodes.items() if isinstance(one, ZarrArray) and self._tree.holds_values(one)]
        names = short_names(sorted(paths, key=lambda path: natural_key("/".join(path))))

        def column(name: str) -> Column:
            owner, marked, attribute = (name, "", "") if resolve(name, names) else name.partition("@")
            origin = FieldOrigin(resolve(owner, names) or parts_of(owner), attribute if marked else None)
            if (node := self._tree.find(origin.path)) is None or (marked and attribute not in node.attrs):
                offered = [*names, RECORD_NAME, *(f"@{key}" for key in self._tree.root.attrs)]
                raise DataError(f"{self._where}: this store lacks a field. {unknown('field', name, offered)}")
            value = self._of_record((), origin, name)
            return self._in_memory(name, [value]) if marked else value

        return file_record(self._where, "zarr", list(names), self._request, column)


def _ome_doubt(path: NodePath, image: ZarrGroup, dimension: str) -> Doubt:
    choices: list[Choice] = [
        ({"records": WHOLE_FILE}, "the whole image is one sample"),
        ({"along": dimension}, "as it is read now"),
    ]
    for level in image.levels[1:]:
        choices.append(({"fields": {OME_IMAGE: absolute((*path[:-1], level))}}, "a lower resolution"))
    cause = f"the OME-Zarr image is read at its full resolution, with a row for each step along {dimension!r}."
    return Doubt(cause, choices)


def describe_store(tree: ZarrTree, request: Request[VariableOptions], pattern: str | None) -> Source:
    """Return a store's columns and splits. `pattern` names the groups that are records, if the user did."""
    layout = _ZarrLayout(tree, request)
    found = (
        layout.as_record() if pattern == WHOLE_FILE else source_of_tables(tree.where, "zarr", layout.tables(pattern))
    )
    # The labels of an OME-Zarr image are images too, and one doubt serves for all.
    doubts = {doubt.cause: doubt for doubt in reversed(layout.doubts)}
    return dataclasses.replace(found, doubts=[*reversed(doubts.values())])
