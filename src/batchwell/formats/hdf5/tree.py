"""Lists the groups and arrays of an HDF5 file that does not open as a dataset."""

from __future__ import annotations

import itertools

import h5py

from batchwell.formats.api import TreeNode
from batchwell.formats.hdf5.columns import storage_of
from batchwell.formats.hdf5.files import LIBRARY_ERRORS, Hdf5Tree, child_names, open_for_reading, reporting
from batchwell.formats.layout.names import absolute
from batchwell.formats.layout.trees import Node

_MOST_NODES = 200
_MOST_CHILDREN = 50


def _type_name(array: h5py.Dataset) -> str:
    try:
        dtype = array.dtype
    except LIBRARY_ERRORS:
        return "a type that NumPy lacks"
    if h5py.check_string_dtype(dtype):
        return "text"
    if dtype.names:
        return f"compound of {len(dtype.names)}"
    if (item := h5py.check_vlen_dtype(dtype)) is not None:
        return f"variable-length {item}"
    return "references" if h5py.check_ref_dtype(dtype) else str(dtype)


def _tree_node(node: Node) -> TreeNode:
    path, value = absolute(node.path), node.value
    try:
        if isinstance(value, h5py.Group):
            return TreeNode(path, len(child_names(value)))
        return TreeNode(path, None, value.shape, _type_name(value), storage_of(value.id.get_create_plist()))
    except LIBRARY_ERRORS:
        return TreeNode(path, dtype="unreadable")


def list_tree(path: str) -> tuple[list[TreeNode], bool]:
    """Return the top of a file's tree, and whether that is all of it."""
    child_counts = []

    def first_few(group: Node, names: list[str]) -> list[str]:
        child_counts.append(len(names))
        return sorted(names, key=lambda name: (len(name), name))[:_MOST_CHILDREN]

    with reporting(path), open_for_reading(path) as file:
        nodes = list(itertools.islice(Hdf5Tree(file).walk((), first_few), _MOST_NODES + 1))
        listed = [_tree_node(node) for node in sorted(nodes[:_MOST_NODES], key=lambda node: node.path)]
    return listed, len(nodes) <= _MOST_NODES and max(child_counts) <= _MOST_CHILDREN
