"""Reads a Zarr store's arrays for the layout rules of trees, with what xarray, AnnData and OME mean by them."""

from __future__ import annotations

import dataclasses
from typing import Any

from batchwell.dataset.column import Column
from batchwell.dataset.schema import with_code_names
from batchwell.dataset.table import Source
from batchwell.dataset.views import with_field
from batchwell.formats.api import Request, VariableOptions
from batchwell.formats.columns.arrays import TextOrMember
from batchwell.formats.columns.cf_decoding import CfEncoding, cf_decoded
from batchwell.formats.layout.array_layout import Tables, array_infos
from batchwell.formats.layout.dimensions import axes_of
from batchwell.formats.layout.evidence import ArrayInfo
from batchwell.formats.layout.names import NodePath, absolute
from batchwell.formats.layout.record_layout import file_as_record
from batchwell.formats.layout.tree_layout import describe_tree
from batchwell.formats.layout.tree_reader import TreeReader
from batchwell.formats.layout.trees import Node
from batchwell.formats.zarr.columns import array_column
from batchwell.formats.zarr.nodes import OME_IMAGE, ZarrArray, ZarrTree

_OME_AXES = {"c": "channel", "y": "height", "x": "width"}


class _ZarrReader(TreeReader):
    format_name = "zarr"

    def __init__(self, tree: ZarrTree, request: Request[VariableOptions]) -> None:
        super().__init__(tree.where, tree, request)
        # Members share what is read for them, so each structured array is described once.
        self._stored: dict[tuple[NodePath, int | None], Column] = {}

    def declared_layout(self) -> Tables | None:
        """Take an OME-Zarr image that has no axis of time for one sample."""
        image = self.tree.find((OME_IMAGE,))
        is_still = isinstance(image, ZarrArray) and image.image is not None and "t" not in image.dimensions
        is_marked = self.along is not None or any("n" in letters for letters in self.request.axes.values())
        return {None: file_as_record(self)} if is_still and not is_marked else None

    def describe_array(self, node: Node, unread: list[str]) -> list[ArrayInfo]:
        array: ZarrArray = node.value
        if array.unusable:
            return [ArrayInfo(node.path, array.shape, unusable=array.unusable, dimensions=array.dimensions)]
        members = array_infos(node.path, array.shape, array.dtype)
        return [dataclasses.replace(member, dimensions=array.dimensions) for member in members]

    def rows_of(self, array: ArrayInfo, name: str) -> Column:
        return self._field(array.array_path, array.member, name, array.row_axis or 0)

    def sample_of(self, node: Node, name: str) -> Column:
        return self._field(node.path, (), name, None)

    def _field(self, path: NodePath, member: NodePath, name: str, axis: int | None) -> Column:
        """Return an array or a member by its rows along `axis`, or as one row if that is None."""
        array: ZarrArray = self.tree.find(path)
        if (path, axis) not in self._stored:
            self._stored[path, axis] = array_column(array.files, array.name, array.shape, axis)
        column = self._stored[path, axis]
        if member or array.dtype.kind in "US":
            return TextOrMember(column, member)
        if column.field.shape == (None,):
            from batchwell.formats.columns.media import media_if_encoded

            return media_if_encoded(column, self.request, name)
        if categories := self._categories(path):
            return with_code_names(column, dict(enumerate(categories)))
        labels = [label for place, label in enumerate(array.dimensions) if place != axis]
        letters = axes_of(tuple(_OME_AXES.get(label, label) if array.image else label for label in labels))
        encoding = CfEncoding.of(column.field.dtype, lambda wanted: self._cf_attribute(path, wanted))
        column = cf_decoded(column, self.where, absolute(path), encoding, self.request.options.unpack)
        return with_field(column, dataclasses.replace(column.field, axes=letters))

    def _categories(self, path: NodePath) -> list[str]:
        """Return the names of the codes of an AnnData categorical. Any other array has none."""
        if path[-1] != "codes" or self.tree.text(self.tree.find(path[:-1]), "encoding-type") != "categorical":
            return []
        names = self.tree.find((*path[:-1], "categories"))
        names = self.tree.below(names, ("values",)) if self.tree.is_group(names) else names
        return list(map(str, names[()].tolist())) if self.tree.is_array(names) and len(names.shape) == 1 else []

    def _cf_attribute(self, path: NodePath, name: str) -> Any:
        array: ZarrArray = self.tree.find(path)
        if name in ("units", "calendar") and name not in array.attrs and array.shape[1:] == (2,) and array.dimensions:
            # The bounds of times have the units of those times.
            times = self.tree.find((*path[:-1], array.dimensions[0]))
            return times.attrs.get(name) if times and times.attrs.get("bounds") == path[-1] else None
        return array.cf_attribute(name)


def describe_store(tree: ZarrTree, request: Request[VariableOptions]) -> Source:
    """Return a store's columns and splits."""
    return describe_tree(_ZarrReader(tree, request))
