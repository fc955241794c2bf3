"""Finds the groups that are records: those that a pattern names, or those whose names differ only by a number."""

from __future__ import annotations

import dataclasses
import fnmatch
import functools
import glob
import itertools
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypeAlias, TypeVar

from batchwell.errors import DataError, listing
from batchwell.formats.layout.evidence import is_description
from batchwell.formats.layout.names import (
    NUMBER_MARK,
    NodePath,
    absolute,
    find_splits,
    in_split_order,
    is_split_name,
    natural_key,
    parts_of,
    template_of,
    without_split_words,
)
from batchwell.formats.layout.refusal import Choice, Refusal
from batchwell.formats.layout.row_lists import LIST_GROUPS
from batchwell.formats.layout.trees import Node, Tree
from batchwell.formats.layout.words import SAMPLE, has_word

T = TypeVar("T")

# Up to this many numbered groups may as well be folds, cameras or robots as samples.
FEW_GROUPS = 10
_PROBED_RECORDS, _MOST_LOOKED_INTO = 8, 64
# A group with more children than this, other than its records, is not looked through unasked.
_MOST_CHILDREN = 4096

# The shape of each array of a record, by its path in the record. That is () if the record is itself an array.
_Contents: TypeAlias = dict[NodePath, tuple[int, ...]]


@dataclass(frozen=True)
class _Family:
    """The nodes of one group whose names differ only by numbers, in natural order."""

    parent: NodePath
    names: list[str]

    @property
    def template(self) -> NodePath:
        return (*self.parent, template_of(self.names[0]))

    @property
    def pattern(self) -> str:
        """The glob that `records` takes for them."""
        return glob.escape("/".join(self.template)).replace(NUMBER_MARK, "[0-9]*")

    def paths(self) -> list[str]:
        prefix = "".join(f"{part}/" for part in self.parent)
        return [prefix + name for name in self.names]

    def probes(self) -> list[NodePath]:
        return [(*self.parent, name) for name in _evenly_spaced(self.names)]


@dataclass(frozen=True)
class RecordGroups:
    """The groups that each hold one row, and what lies beside them. The index cache keeps them as JSON."""

    paths: list[str]  # split by split, and in natural order within each
    splits: list[tuple[str | None, int]]  # each with its number of records
    arrays: list[NodePath]  # the paths in a record
    beside: Sequence[str] = ()  # the paths of the other arrays
    unread: Sequence[str] = ()  # what may belong to the records, but cannot be joined with them


def _families_of(parent: NodePath, names: Sequence[str]) -> list[_Family]:
    by_template: dict[str, list[str]] = {}
    for name in names:
        by_template.setdefault(template_of(name), []).append(name)
    return [_Family(parent, sorted(members, key=natural_key)) for members in by_template.values()]


def _evenly_spaced(items: Sequence[T]) -> list[T]:
    """Return a few of the items, from the first to the last."""
    places = {(len(items) - 1) * probe // (_PROBED_RECORDS - 1) for probe in range(_PROBED_RECORDS)}
    return [items[place] for place in sorted(places)] if items else []


def _record_children(tree: Tree, group: Node, names: list[str]) -> list[str]:
    """Leave out links to other groups, such as to the next record, which are no part of a record."""
    parent = group.value
    return [name for name in names if tree.is_hard_link(parent, name) or tree.is_array(tree.below(parent, (name,)))]


def _contents_of(tree: Tree, path: NodePath) -> _Contents:
    node = tree.find(path)
    if tree.is_array(node):
        return {(): node.shape} if tree.holds_values(node) else {}
    if not tree.is_group(node):
        return {}
    nodes = tree.walk(path, functools.partial(_record_children, tree))
    arrays = (below for below in nodes if tree.is_array(below.value))
    return {array.path[len(path) :]: array.value.shape for array in arrays if tree.holds_values(array.value)}


def _all_arrays(tree: Tree, paths: Sequence[str], probed: set[NodePath]) -> list[NodePath]:
    """Add the arrays that only some records hold. Only a record with more children than usual is looked into."""
    arrays = set(probed)
    usual_count = len({path[:1] for path in probed})
    if len(paths) > _PROBED_RECORDS and () not in probed:
        larger = (path for path in paths if tree.child_count(path) > usual_count)
        for path in itertools.islice(larger, _MOST_LOOKED_INTO):
            arrays.update(_contents_of(tree, parts_of(path)))
    return sorted(arrays, key=lambda path: natural_key("/".join(path)))


def _gathered(tree: Tree, families: Sequence[_Family]) -> RecordGroups:
    """Return the families' records, in splits if each family lies in one."""
    places = find_splits([family.template for family in families])
    by_split: dict[str, list[_Family]] = {}
    for family in families:
        split = places[family.template][0] if len(places) == len(families) else ""
        by_split.setdefault(split, []).append(family)
    paths: list[str] = []
    splits: list[tuple[str | None, int]] = []
    arrays: set[NodePath] = set()
    for split in in_split_order(by_split):
        members = [path for family in by_split[split] for path in family.paths()]
        if len(by_split[split]) > 1:
            members.sort(key=natural_key)
        paths += members
        splits.append((split or None, len(members)))
        arrays.update(array for path in _evenly_spaced(members) for array in _contents_of(tree, parts_of(path)))
    return RecordGroups(paths, splits, _all_arrays(tree, paths, arrays))


def _matches(tree: Tree, parents: list[NodePath], pattern: NodePath) -> list[_Family]:
    families: list[_Family] = []
    for depth, part in enumerate(pattern):
        if depth:
            parents = [(*family.parent, name) for family in families for name in family.names]
        families = []
        for parent in parents:
            group = tree.find(parent)
            if tree.is_group(group):
                names = tree.child_names(group)
                matched = [part] if part in names else [name for name in names if fnmatch.fnmatchcase(name, part)]
                families += _families_of(parent, matched)
    return families


def matching_records(where: str, tree: Tree, pattern: str) -> RecordGroups:
    """Return the records that a glob names from the top of the file, or else from each split's group.

    A match that holds none of the arrays that the others hold, such as a group of metadata, is no record.
    """
    top = tree.child_names(tree.root)
    matched = _matches(tree, [()], parts_of(pattern))
    matched = matched or _matches(tree, [(name,) for name in top if is_split_name(name)], parts_of(pattern))
    if not matched:
        raise DataError(
            f"{where}: records={pattern!r} matches nothing. A * stands for part of one name, as in 'data/*'; the top "
            f"of the file holds {listing(absolute((name,)) for name in sorted(top, key=natural_key))}."
        )
    probes = _evenly_spaced([path for family in matched for path in family.paths()])
    votes = Counter(frozenset(_contents_of(tree, parts_of(path))) for path in probes if not is_description((path,)))
    # Groups of arrays are more likely records than are lone arrays, however many.
    usual_arrays = max(votes, key=lambda arrays: (bool(arrays - {()}), votes[arrays]), default=frozenset())

    def is_record(path: NodePath) -> bool:
        node = tree.find(path)
        if not usual_arrays:
            return tree.is_group(node)
        if () in usual_arrays:
            return tree.is_array(node)
        # An empty group is a record that was never written, which must be reported.
        is_empty = tree.is_group(node) and not tree.child_count("/".join(path)) and not len(node.attrs)
        return is_empty or any(tree.has(path + array) for array in usual_arrays)

    families: list[_Family] = []
    beside, unread = [], []
    for family in matched:
        first = family.probes()[0]
        if any(map(is_record, family.probes())):
            families.append(family)
        elif tree.is_array(tree.find(first)):
            beside += family.paths()
        elif first[-1] not in LIST_GROUPS and not all(
            is_description(first + path) for path in _contents_of(tree, first)
        ):
            unread.append(absolute(first))
    return dataclasses.replace(_gathered(tree, families or matched), beside=beside, unread=unread)


def _all_in(parent: NodePath) -> str:
    """Return a pattern for everything in `parent`, and in its counterpart in each split."""
    parts = ("*" if is_split_name(part) else glob.escape(part) for part in parent)
    return "/".join([*parts, "*"])


class Survey:
    """Looks through a file whose layout the user has not named, without opening each of its records.

    Sibling groups whose names differ only by numbers are a family, of which a few are probed. A family that looks like
    samples is set aside, and the rest of the file is walked. With `by_attributes`, numbered groups are records even if
    they hold no arrays.
    """

    def __init__(self, where: str, tree: Tree, by_attributes: bool) -> None:
        self._where, self._tree, self._by_attributes = where, tree, by_attributes
        self._families: list[_Family] = []
        self._crowded: list[NodePath] = []
        self._listed: list[NodePath] = []
        nodes = list(tree.walk(choose=self._set_aside_records))
        self._groups = [node for node in nodes if tree.is_group(node.value)]
        self.arrays = [node for node in nodes if tree.is_array(node.value)]
        self.dead_links = tree.dead_links(self._listed, nodes)
        # Whether `arrays` has all of the file's.
        self.is_complete = not (self._families or self._crowded)

    def _set_aside_records(self, group: Node, names: list[str]) -> list[str]:
        others = []
        for family in _families_of(group.path, names):
            if (len(family.names) > 1 or family.names == ["0"]) and self._are_records(family):
                self._families.append(family)
            else:
                others += family.names
        if len(others) > _MOST_CHILDREN:
            self._crowded.append(group.path)
            return []
        self._listed += [(*group.path, name) for name in others]
        return others

    def _are_records(self, family: _Family) -> bool:
        """Tell whether numbered groups are samples. A few that are called "robot0" may be parts of the same rows."""
        groups = [path for path in family.probes() if self._tree.is_group(self._tree.find(path))]
        contents = [_contents_of(self._tree, path) for path in groups]
        if self._by_attributes:
            return bool(groups)
        counts = Counter(array for arrays in contents for array in arrays)
        if max(counts.values(), default=0) < min(2, len(family.names)):
            return False
        word = re.sub("[^a-z]+", " ", without_split_words(family.names[0])).strip()
        if len(family.names) > FEW_GROUPS or not word or has_word(word, SAMPLE):
            return True
        return any(arrays != contents[0] or () in arrays.values() for arrays in contents)

    def _first_contents(self, family: _Family) -> set[NodePath]:
        return set(next(filter(None, (_contents_of(self._tree, path) for path in family.probes())), {}))

    def holds_in_records(self, path: NodePath) -> bool:
        """Tell whether any set of numbered groups has an array at `path`."""
        return any(path in self._first_contents(family) for family in self._families)

    def records(self) -> RecordGroups | None:
        """Return the file's records, or None if it has none. Refuse if it is unclear which groups they are."""
        if self._crowded:
            raise Refusal(
                self._where,
                f"{absolute(self._crowded[0])!r} holds over {_MOST_CHILDREN:,} nodes, which may be samples or fields. "
                "For fields, give their paths in fields=.",
                [({"records": _all_in(self._crowded[0])}, "each is one sample")],
            )
        if not self._families:
            return None
        largest = max(self._families, key=lambda family: len(family.names))
        # A split may have a single record.
        lone = [_Family(node.path[:-1], [node.path[-1]]) for node in self._groups if re.search("[0-9]", node.path[-1])]
        places = find_splits([family.template for family in self._families + lone])
        within_split = {template: rest for template, (_, rest) in places.items()}
        main = [largest]
        if largest.template in places:
            same = within_split[largest.template]
            main = [family for family in self._families + lone if within_split.get(family.template) == same]
        self._refuse_rivals(largest, main)
        members = [(*family.parent, family.names[0]) for family in main]
        beside = [node.path for node in self.arrays if not any(node.path[: len(path)] == path for path in members)]
        records = _gathered(self._tree, main)
        return dataclasses.replace(records, beside=list(map("/".join, beside)), unread=self.dead_links)

    def _refuse_rivals(self, largest: _Family, main: list[_Family]) -> None:
        """Refuse numbered groups within the records, and other groups that could be records as well."""
        first = largest.probes()[0]
        usual_arrays = self._first_contents(largest)
        inner = _families_of(first, self._tree.child_names(self._tree.find(first)))
        if inner and all(len(family.names) > 1 and self._are_records(family) for family in inner):
            choices: list[Choice] = [({"records": f"{_all_in(largest.parent)}/*"}, "a row for each inner group")]
            if all(set(_contents_of(self._tree, path)) == usual_arrays for path in largest.probes()):
                choices.append(({"records": largest.pattern}, "a row for each outer group"))
            cause = "the numbered groups hold numbered groups, and either could be the records."
            raise Refusal(self._where, cause, choices)
        templates = {family.template for family in main}
        siblings = [
            _Family(node.path[:-1], [node.path[-1]])
            for node in self._groups
            if node.path[:-1] == largest.parent
            and self._tree.is_hard_link(self._tree.find(largest.parent), node.path[-1])
        ]
        rivals = [family for family in siblings if usual_arrays and self._first_contents(family) == usual_arrays]
        rivals += [
            family
            for family in self._families
            if usual_arrays & self._first_contents(family) or 2 * len(family.names) > len(largest.names)
        ]
        rivals = [family for family in rivals if family.template not in templates]
        if rivals:
            candidates = [largest, *rivals]
            choices = [({"records": family.pattern}, f"only these {len(family.names):,}") for family in candidates]
            depths = {len(family.parent) for family in candidates}
            if len(depths) == 1 and all(self._first_contents(family) == usual_arrays for family in rivals):
                is_one_group = len({family.parent for family in candidates}) == 1
                together = _all_in(largest.parent if is_one_group else ("train",) * depths.pop())
                choices.insert(0, ({"records": together}, "all of them together"))
            raise Refusal(self._where, "more than one set of groups could be the records.", choices)
