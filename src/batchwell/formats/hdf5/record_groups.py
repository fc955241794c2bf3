"""Which groups are records: those that a pattern names, or those whose names differ only by a number."""

from __future__ import annotations

import fnmatch
import glob
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypeAlias, TypeVar

import h5py

from batchwell.errors import DataError, listing
from batchwell.formats.hdf5.nodes import (
    Node,
    absolute,
    bytes_of,
    child_names,
    find,
    holds_values,
    is_hard_link,
    parts_of,
    walk,
)
from batchwell.formats.shared.natural import natural_key
from batchwell.formats.shared.split_names import Parts, find_splits, in_split_order, is_split_name

T = TypeVar("T")

_NUMBER = re.compile("[0-9]+")
_NUMBER_MARK = "\0"  # no HDF5 name holds one
_PROBED_RECORDS = 8

# The shape of each array of one record, by its path in the record. A record that is itself an array has the path ().
Contents: TypeAlias = dict[Parts, tuple[int, ...]]


@dataclass(frozen=True)
class Family:
    """Nodes of one group whose names differ only by numbers, in natural order."""

    parent: Parts
    names: list[str]

    @property
    def template(self) -> Parts:
        return (*self.parent, template_of(self.names[0]))

    def paths(self) -> list[str]:
        prefix = "".join(f"{part}/" for part in self.parent)
        return [prefix + name for name in self.names]

    def probes(self) -> list[Parts]:
        return [(*self.parent, name) for name in spread(self.names)]


@dataclass(frozen=True)
class Records:
    paths: list[str]  # split by split, and in natural order within each
    splits: list[tuple[str | None, int]]  # each with its number of records
    arrays: list[Parts]  # the paths in a record


def template_of(name: str) -> str:
    return _NUMBER.sub(_NUMBER_MARK, name)


def is_numbered(name: str) -> bool:
    return _NUMBER.search(name) is not None


def pattern_of(template: Parts) -> str:
    """The glob that `records` takes for a template."""
    return glob.escape("/".join(template)).replace(_NUMBER_MARK, "[0-9]*")


def families_of(parent: Parts, names: Sequence[str]) -> list[Family]:
    by_template: dict[str, list[str]] = {}
    for name in names:
        by_template.setdefault(template_of(name), []).append(name)
    return [Family(parent, sorted(members, key=natural_key)) for members in by_template.values()]


def spread(items: Sequence[T]) -> list[T]:
    """A few of the items, from the first to the last."""
    places = {(len(items) - 1) * step // (_PROBED_RECORDS - 1) for step in range(_PROBED_RECORDS)}
    return [items[place] for place in sorted(places)] if items else []


def _own_children(group: Node, names: list[str]) -> list[str]:
    """A link to another group, such as to the next record, is no part of a record."""
    return [n for n in names if is_hard_link(group.value, n) or isinstance(find(group.value, (n,)), h5py.Dataset)]


def contents_of(root: h5py.File, path: Parts) -> Contents:
    node = find(root, path)
    if isinstance(node, h5py.Dataset):
        return {(): node.shape} if holds_values(node) else {}
    if not isinstance(node, h5py.Group):
        return {}
    arrays = (below for below in walk(root, path, _own_children) if isinstance(below.value, h5py.Dataset))
    return {array.path[len(path) :]: array.value.shape for array in arrays if holds_values(array.value)}


def splits_of(families: Sequence[Family]) -> dict[Parts, tuple[str, Parts]]:
    return find_splits([family.template for family in families])


def gather(root: h5py.File, families: Sequence[Family]) -> Records:
    """The families' records, in splits if each family lies in one."""
    found = splits_of(families)
    by_split: dict[str, list[Family]] = {}
    for family in families:
        by_split.setdefault(found[family.template][0] if len(found) == len(families) else "", []).append(family)
    paths: list[str] = []
    splits: list[tuple[str | None, int]] = []
    arrays: set[Parts] = set()
    for split in in_split_order(by_split):
        own = [path for family in by_split[split] for path in family.paths()]
        paths += own if len(by_split[split]) == 1 else sorted(own, key=natural_key)
        splits.append((split or None, len(own)))
        arrays.update(array for path in spread(paths[-len(own) :]) for array in contents_of(root, parts_of(path)))
    return Records(paths, splits, sorted(arrays, key=lambda path: natural_key("/".join(path))))


def _matches(root: h5py.File, parents: list[Parts], pattern: Parts) -> list[Family]:
    families: list[Family] = []
    for depth, part in enumerate(pattern):
        if depth:
            parents = [(*family.parent, name) for family in families for name in family.names]
        families = []
        for parent in parents:
            group = find(root, parent)
            if isinstance(group, h5py.Group):
                names = child_names(group)
                matched = [part] if part in names else [name for name in names if fnmatch.fnmatchcase(name, part)]
                families += families_of(parent, matched)
    return families


def _without_strangers(root: h5py.File, families: list[Family]) -> list[Family]:
    """Leave out what a pattern caught beside the records, such as a group of metadata."""
    largest = max(families, key=lambda family: len(family.names))
    votes: Counter[frozenset[Parts]] = Counter()
    for family in [largest, *spread(families)]:
        probes = family.probes()
        for path in probes:
            votes[frozenset(contents_of(root, path))] += len(family.names) * _PROBED_RECORDS // len(probes)
    # Groups of arrays are more likely records than are lone arrays, however many.
    usual = max(votes, key=lambda arrays: (bool(arrays - {()}), votes[arrays]))

    def belongs(path: Parts) -> bool:
        if () in usual or not usual:
            return isinstance(find(root, path), h5py.Dataset if usual else h5py.Group)
        if any(bytes_of("/".join(path + array)) in root.id for array in usual):
            return True
        # An empty group is a record that was never written, which must be reported.
        node = find(root, path)
        return isinstance(node, h5py.Group) and not len(node) and not len(node.attrs)

    return [family for family in families if any(map(belongs, family.probes()))]


def matching_records(where: str, root: h5py.File, pattern: str) -> Records:
    """The records that a glob names from the top of the file, or else from each split's group."""
    top = child_names(root)
    families = _matches(root, [()], parts_of(pattern))
    families = families or _matches(root, [(name,) for name in top if is_split_name(name)], parts_of(pattern))
    families = _without_strangers(root, families) if families else []
    if not families:
        raise DataError(
            f"{where}: records={pattern!r} matches nothing. A * stands for part of one name, as in 'data/*'; the top "
            f"of the file holds {listing(absolute((name,)) for name in sorted(top, key=natural_key))}."
        )
    return gather(root, families)
