"""Defines the tree of groups and arrays that HDF5, Zarr and npz all are, so that the same layout rules serve them."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from batchwell.formats.layout.names import NodePath, absolute, is_split_name, natural_key


def as_text(value: object) -> str:
    """Return a stored name or label as text, whether it is bytes or not."""
    return value.decode(errors="replace") if isinstance(value, bytes) else str(value)


@dataclass(frozen=True)
class Node:
    """An open group or array, with the path by which it was reached.

    As in h5py, the `value` has `attrs`. An array also has `shape`, `size` and `dtype`, and `[()]` reads it whole.
    """

    path: NodePath  # from the top of the file
    value: Any


class Tree(ABC):
    """Finds the groups and arrays of one open source. Wherever a method takes a node's value, that may be None."""

    # What a child that is listed, but does not open, is called in a message.
    dead_end = "a broken link"

    def __init__(self, root: Any) -> None:
        self.root = root
        # What has been read of each coordinate, since many arrays share one.
        self.summaries: dict[NodePath, str] = {}

    @abstractmethod
    def below(self, group: Any, path: NodePath) -> Any:
        """Return what lies at `path` from `group`, or None if there is nothing or its link leads nowhere."""

    @abstractmethod
    def child_names(self, group: Any) -> list[str]:
        """List a group's children in no set order."""

    @abstractmethod
    def is_array(self, value: Any) -> bool: ...

    @abstractmethod
    def is_group(self, value: Any) -> bool: ...

    @abstractmethod
    def holds_values(self, array: Any) -> bool:
        """Tell whether an array is data, and not something such as the coordinates along a dimension."""

    @abstractmethod
    def identity(self, group: Any) -> Hashable:
        """Return what is equal for a group by whichever link it was reached."""

    def attribute(self, value: Any, name: str) -> Any:
        """Return an attribute, or None if there is none that can be read."""
        return value.attrs.get(name)

    def text(self, value: Any, name: str) -> str:
        """Return an attribute that is text, and otherwise ""."""
        text = self.attribute(value, name)
        return text if isinstance(text, str) else ""

    def is_own_path(self, path: NodePath) -> bool:
        """Tell whether only hard links lead along `path`, so that it is no second name for another node."""
        return all(self.is_hard_link(self.find(path[:depth]), name) for depth, name in enumerate(path))

    def type_name(self, array: Any) -> str:
        """Name an array's type for a message."""
        try:
            dtype = array.dtype
        except (TypeError, ValueError):
            return "a type that NumPy lacks"
        if dtype.names:
            return f"compound of {len(dtype.names)}"
        is_h5py_text = (dtype.metadata or {}).get("vlen") in (str, bytes)
        return "text" if dtype.kind in "SUT" or is_h5py_text else str(dtype)

    def find(self, path: NodePath) -> Any:
        """Return what lies at `path` from the top, or None."""
        return self.below(self.root, path)

    def has(self, path: NodePath) -> bool:
        """Tell whether the source lists `path`, even if what lies there does not open."""
        return self.find(path) is not None

    def child_count(self, path: str) -> int:
        """Count the children of the group at `path`. Anything else has none."""
        group = self.find(tuple(path.split("/")))
        return len(self.child_names(group)) if self.is_group(group) else 0

    def is_hard_link(self, group: Any, name: str) -> bool:
        """Tell whether the child `name` is the group's own, and not a link to another place."""
        return True

    def walk(
        self, top: NodePath = (), choose: Callable[[Node, list[str]], list[str]] = lambda group, names: names
    ) -> Iterator[Node]:
        """Yield the groups and arrays below the group `top`, nearest first. `choose` narrows each group's children.

        A group is visited once however many links lead to it, except that a split may be another's alias.
        """
        seen: set[tuple[Hashable, str]] = set()
        above = [self.find(top[:depth]) for depth in range(len(top) + 1)]
        pending = deque([(Node(top, above[-1]), set(map(self.identity, above)))])
        while pending:
            group, ancestors = pending.popleft()
            names = sorted(choose(group, self.child_names(group.value)), key=natural_key)
            children = [Node((*group.path, name), self.below(group.value, (name,))) for name in names]
            yield from (child for child in children if self.is_array(child.value))
            groups = [child for child in children if self.is_group(child.value)]
            # Other links come after hard ones, so that a group is known by its own name.
            for child in sorted(groups, key=lambda child: not self.is_hard_link(group.value, child.path[-1])):
                identity, name = self.identity(child.value), child.path[-1]
                visit = identity, name if is_split_name(name) else ""
                if identity not in ancestors and visit not in seen:
                    seen.update([visit, (identity, "")])
                    pending.append((child, ancestors | {identity}))
                    yield child

    def arrays(self, top: NodePath = ()) -> Iterator[Node]:
        """Yield the arrays below the group `top`, nearest first."""
        return (node for node in self.walk(top) if self.is_array(node.value))

    def dead_links(self, paths: Sequence[NodePath], reached: Sequence[Node]) -> list[str]:
        """Return those of `paths` that a walk has not `reached` because they lead nowhere."""
        known = {node.path for node in reached}
        dead = (path for path in paths if path not in known and self.find(path) is None)
        return [f"{absolute(path)} ({self.dead_end})" for path in dead]


@dataclass
class Group:
    """A group of a `MemoryTree`. Each of its children that is no group is an array."""

    children: dict[str, Any] = field(default_factory=dict)
    attrs: dict[str, Any] = field(default_factory=dict)


class MemoryTree(Tree):
    """The tree of a format whose header lists all its arrays. A child's name may hold slashes."""

    def below(self, group: Any, path: NodePath) -> Any:
        for depth, name in enumerate(path):
            if not self.is_group(group):
                return None
            if (rest := "/".join(path[depth:])) in group.children:
                return group.children[rest]
            group = group.children.get(name)
        return group

    def child_names(self, group: Group) -> list[str]:
        return list(group.children)

    def is_array(self, value: Any) -> bool:
        return value is not None and not self.is_group(value)

    def is_group(self, value: Any) -> bool:
        return isinstance(value, Group)

    def holds_values(self, array: Any) -> bool:
        return True

    def identity(self, group: Group) -> Hashable:
        return id(group)
