"""Finds a file's groups and arrays, whatever its links and names are like."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import h5py

from batchwell.formats.shared.natural import natural_key
from batchwell.formats.shared.split_names import Parts, is_split_name

# What h5py raises for a node that is missing or damaged.
H5PY_ERRORS = (KeyError, OSError, RuntimeError)
# Nodes that tools keep for themselves: PyTables' indexes and undo logs, MATLAB's heaps, AnnData's categories.
_HIDDEN = ("_i_", "_p_", "#refs#", "#subsystem#", "__categories")


def text_of(value: Any) -> str:
    return value.decode("utf-8", "surrogateescape") if isinstance(value, bytes) else str(value)


def bytes_of(text: str) -> bytes:
    return text.encode("utf-8", "surrogateescape")


def parts_of(path: str) -> Parts:
    return tuple(part for part in path.split("/") if part not in ("", "."))


def absolute(path: Parts) -> str:
    return "/" + "/".join(path)


def find(group: h5py.Group, path: Parts) -> Any:
    """The node at `path`, or None if there is none or its link leads nowhere."""
    try:
        return group[bytes_of("/".join(path))] if path else group
    except (*H5PY_ERRORS, UnicodeDecodeError):
        return None


def attribute(node: h5py.HLObject, name: str) -> Any:
    """An attribute, or None if there is none that h5py can read."""
    try:
        return node.attrs[name] if h5py.h5a.exists(node.id, bytes_of(name)) else None
    except (*H5PY_ERRORS, TypeError, ValueError):
        return None


def child_names(group: h5py.Group) -> list[str]:
    """Without opening the children, and in no set order."""
    names: list[bytes] = []
    group.id.links.iterate(names.append, order=h5py.h5.ITER_NATIVE)
    return [name for name in map(text_of, names) if not name.startswith(_HIDDEN)]


@dataclass(frozen=True)
class Node:
    path: Parts  # from the top of the file
    value: Any  # a Group or a Dataset


def is_hard_link(group: h5py.Group, name: str) -> bool:
    return bool(group.id.links.get_info(bytes_of(name)).type == h5py.h5l.TYPE_HARD)


def walk(
    root: h5py.Group, top: Parts = (), choose: Callable[[Node, list[str]], list[str]] = lambda group, names: names
) -> Iterator[Node]:
    """The groups and arrays below the group `top`, nearest first. `choose` narrows the children of each group.

    A group is visited once however many links lead to it, except that a split may be another's alias.
    """
    seen: set[tuple[int, str]] = set()
    above = [find(root, top[:depth]) for depth in range(len(top) + 1)]
    pending = deque([(Node(top, above[-1]), {hash(group.id) for group in above})])
    while pending:
        group, ancestors = pending.popleft()
        names = sorted(choose(group, child_names(group.value)), key=natural_key)
        children = [Node((*group.path, name), find(group.value, (name,))) for name in names]
        yield from (child for child in children if isinstance(child.value, h5py.Dataset))
        groups = [child for child in children if isinstance(child.value, h5py.Group)]
        # Other links come after hard ones, so that a group is known by its own name.
        for child in sorted(groups, key=lambda child: not is_hard_link(group.value, child.path[-1])):
            identity, name = hash(child.value.id), child.path[-1]
            visit = identity, name if is_split_name(name) else ""
            if identity not in ancestors and visit not in seen:
                seen.update([visit, (identity, "")])
                pending.append((child, ancestors | {identity}))
                yield child


def arrays_below(root: h5py.Group, top: Parts = ()) -> list[Node]:
    return [node for node in walk(root, top) if isinstance(node.value, h5py.Dataset)]


def holds_values(array: h5py.Dataset) -> bool:
    """False for dimension scales, for references to other nodes, and for arrays with no dataspace."""
    if array.shape is None or array.id.get_type().get_class() == h5py.h5t.REFERENCE:
        return False
    return text_of(attribute(array, "CLASS")) != "DIMENSION_SCALE"
