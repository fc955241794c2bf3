"""Finds the fields of AnnData, in HDF5 or Zarr. Its rows are its observations, such as cells."""

from __future__ import annotations

from collections.abc import Mapping

from batchwell.errors import unknown
from batchwell.formats.layout import row_lists
from batchwell.formats.layout.array_layout import Tables, resolve
from batchwell.formats.layout.names import NodePath, absolute, natural_key, parts_of
from batchwell.formats.layout.refusal import Choice, Refusal
from batchwell.formats.layout.tree_reader import TreeReader
from batchwell.formats.layout.trees import Node, Tree

# The groups whose children have a row for each observation, but are fields only on request.
_ON_REQUEST = ("layers", "obsm", "obsp")


def _children(tree: Tree, name: str) -> list[NodePath]:
    group = tree.find((name,))
    names = tree.child_names(group) if tree.is_group(group) else []
    return [(name, child) for child in sorted(names, key=natural_key)]


def _default_paths(reader: TreeReader) -> list[NodePath]:
    """Return the paths of `X`, or without it the layers, and of the columns of `obs`."""
    tree, table = reader.tree, reader.tree.find(("obs",))
    # Before version 0.7, a table was a compound array.
    members = reader.describe_array(Node(("obs",), table), []) if tree.is_array(table) and table.shape else []
    matrix: list[NodePath] = [("X",)] if "X" in tree.child_names(tree.root) else _children(tree, "layers")
    return [*matrix, *_children(tree, "obs"), *(member.path for member in members)]


def _other_paths(tree: Tree) -> list[NodePath]:
    raw: list[NodePath] = [("raw", "X")] if tree.find(("raw", "X")) is not None else []
    return [*raw, *(path for group in _ON_REQUEST for path in _children(tree, group))]


def _by_name(paths: list[NodePath]) -> dict[str, NodePath]:
    return {"/".join(path): path for path in paths}


def _path_of(reader: TreeReader, name: str, defaults: Mapping[str, NodePath]) -> NodePath:
    """Return the path that a name in `fields` means: the whole of it, or an end that only one path has."""
    tree = reader.tree
    if name in defaults or tree.find(parts_of(name)) is not None:
        return parts_of(name)
    offered = {**defaults, **_by_name(_other_paths(tree))}
    if path := resolve(name, defaults) or resolve(name, offered):
        return path
    if path := resolve(name, _by_name([node.path for node in tree.arrays()])):
        return path
    raise ValueError(f"{reader.where}: {unknown('field', name, offered)}")


def _refuse_unreadable(reader: TreeReader, defaults: Mapping[str, NodePath]) -> None:
    """Refuse to leave out any of the default fields, and offer those that can be read."""
    causes = {name: cause for name, path in defaults.items() if (cause := reader.why_unreadable(path))}
    if causes:
        others = [name for name in defaults if name not in causes]
        choices: list[Choice] = [({"fields": others}, "only these")] if others else []
        raise Refusal(reader.where, next(iter(causes.values())), choices)
    if not defaults:
        raise Refusal(reader.where, "it has neither 'X' nor 'obs'. Name the arrays to read in fields=.")


def anndata_tables(reader: TreeReader) -> Tables:
    """Return the fields that are asked for, or else `X` and the columns of `obs`, in any splits that `obs` names."""
    defaults, wanted = _by_name(_default_paths(reader)), reader.request.fields
    if wanted is None:
        _refuse_unreadable(reader, defaults)
        descriptions = [(name,) for name in ("var", "varm", "varp", "uns") if reader.tree.child_count(name)]
        others = [path for path in _other_paths(reader.tree) if path not in defaults.values()]
        reader.skipped += map(absolute, [*others, *descriptions])
    paths = defaults if wanted is None else {name: _path_of(reader, name, defaults) for name in wanted}
    table = reader.at_paths(list(paths), paths)
    for name, path in defaults.items():
        if row_lists.is_split_column(path) and not reader.why_unreadable(path):
            column = reader.at_paths([name]).columns[name]
            if {len(column)} == set(map(len, table.columns.values())):
                return row_lists.split_by_column(table, column)
    return {None: table}
