"""Presents a netCDF-3 file to the layout rules of trees, as one group of arrays with named dimensions."""

from __future__ import annotations

from typing import Any

import numpy as np

from batchwell._native.arrays import Array
from batchwell.dataset.column import Column
from batchwell.dataset.table import Source
from batchwell.formats.api import Request, VariableOptions
from batchwell.formats.columns.arrays import TextOrMember
from batchwell.formats.columns.cf_decoding import CfEncoding, cf_decoded, netcdf_fill
from batchwell.formats.layout.evidence import ArrayInfo
from batchwell.formats.layout.names import NodePath, absolute
from batchwell.formats.layout.tree_layout import describe_tree
from batchwell.formats.layout.tree_reader import TreeReader
from batchwell.formats.layout.trees import Group, MemoryTree, Node
from batchwell.formats.netcdf3.columns import VariableColumn
from batchwell.formats.netcdf3.header import Variable, read_header
from batchwell.io.context import ReadContext
from batchwell.io.store import File


class _Array:
    """A variable as a node of a tree."""

    def __init__(self, file: File, variable: Variable) -> None:
        self.file, self.variable, self.attrs = file, variable, variable.attrs
        self.shape = variable.shape
        self.size = variable.size
        self.dtype = variable.dtype.newbyteorder("=")

    def __getitem__(self, whole: tuple[()]) -> Array:
        values: Array = VariableColumn(self.file, self.variable, None).read(np.zeros(1, np.int64), ReadContext())[0]
        return values


class _NetcdfTree(MemoryTree):
    def holds_values(self, array: _Array) -> bool:
        return array.variable.dimensions != (array.variable.name,)


class _NetcdfReader(TreeReader):
    format_name = "netcdf3"

    def describe_array(self, node: Node, unread: list[str]) -> list[ArrayInfo]:
        array: _Array = node.value
        return [ArrayInfo(node.path, array.shape, dtype=array.dtype, dimensions=array.variable.dimensions)]

    def rows_of(self, array: ArrayInfo, name: str) -> Column:
        return self._field(array.array_path, array.row_axis or 0)

    def sample_of(self, node: Node, name: str) -> Column:
        return self._field(node.path, None)

    def _field(self, path: NodePath, axis: int | None) -> Column:
        array: _Array = self.tree.find(path)
        column = VariableColumn(array.file, array.variable, axis)
        if array.dtype.kind == "S":
            return TextOrMember(column, ())
        encoding = CfEncoding.of(array.dtype, self._cf_attributes(array.variable).get, netcdf_fill(array.dtype))
        return cf_decoded(column, self.where, absolute(path), encoding, self.request.options.unpack)

    def _cf_attributes(self, variable: Variable) -> dict[str, Any]:
        """Return a variable's attributes. The bounds of times have the units of those times."""
        times = self.tree.find(variable.dimensions[:1]) if variable.shape[1:] == (2,) else None
        if times is None or self.tree.text(times, "bounds") != variable.name:
            return variable.attrs
        return {name: times.attrs.get(name) for name in ("units", "calendar")} | variable.attrs


def describe_file(file: File, request: Request[VariableOptions]) -> Source:
    """Return a file's columns and splits."""
    attrs, variables = read_header(file)
    root = Group({variable.name: _Array(file, variable) for variable in variables}, attrs)
    return describe_tree(_NetcdfReader(file.path, _NetcdfTree(root), request))
