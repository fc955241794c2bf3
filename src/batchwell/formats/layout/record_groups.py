"""Finds the groups that are records: those that a pattern names, or those whose names differ only by a number."""

from __future__ import annotations

import dataclasses
import fnmatch
import functools
import glob
import math
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypeAlias, TypeVar

from batchwell.dataset.doubts import Choice
from batchwell.errors import DataError, listing
from batchwell.formats.layout.array_samples import FEW_SAMPLES
from batchwell.formats.layout.left_out import is_metadata
from batchwell.formats.layout.names import (
    NodePath,
    absolute,
    find_splits,
    in_split_order,
    is_split_name,
    natural_key,
    parts_of,
    split_affix,
)
from batchwell.formats.layout.sparse import COMPRESSED, MATLAB, sparse_matrices
from batchwell.formats.layout.trees import Node, Tree

T = TypeVar("T")

_NUMBER = re.compile("[0-9]+")
_NUMBER_MARK = "\0"  # no name holds one
_PROBED_RECORDS = 8
_ABOUT_RECORDS = re.compile("_*(meta|metadata|info|config|stats|indices|splits|mask)_*", re.IGNORECASE)

# This has the shape of each array of a record, by its path in the record. That is () if the record is itself an array.
_Contents: TypeAlias = dict[NodePath, tuple[int, ...]]


@dataclass(frozen=True)
class _Family:
    """A family is the nodes of one group whose names differ only by numbers, in natural order."""

    parent: NodePath
    names: list[str]

    @property
    def template(self) -> NodePath:
        return (*self.parent, _template_of(self.names[0]))

    def paths(self) -> list[str]:
        prefix = "".join(f"{part}/" for part in self.parent)
        return [prefix + name for name in self.names]

    def probes(self) -> list[NodePath]:
        return [(*self.parent, name) for name in _spread(self.names)]


@dataclass(frozen=True)
class RecordGroups:
    """These are the groups that each hold one row."""

    paths: list[str]  # split by split, and in natural order within each
    splits: list[tuple[str | None, int]]  # each with its number of records
    arrays: list[NodePath]  # the paths in a record
    strangers: Sequence[str] = ()  # what a pattern also matched, which holds other data than the records do


def _template_of(name: str) -> str:
    return _NUMBER.sub(_NUMBER_MARK, name)


def _pattern_of(template: NodePath) -> str:
    """Return the glob that `records` takes for a template."""
    return glob.escape("/".join(template)).replace(_NUMBER_MARK, "[0-9]*")


def _families_of(parent: NodePath, names: Sequence[str]) -> list[_Family]:
    by_template: dict[str, list[str]] = {}
    for name in names:
        by_template.setdefault(_template_of(name), []).append(name)
    return [_Family(parent, sorted(members, key=natural_key)) for members in by_template.values()]


def _spread(items: Sequence[T]) -> list[T]:
    """Return a few of the items, from the first to the last."""
    places = {(len(items) - 1) * probe // (_PROBED_RECORDS - 1) for probe in range(_PROBED_RECORDS)}
    return [items[place] for place in sorted(places)] if items else []


def _own_children(tree: Tree, group: Node, names: list[str]) -> list[str]:
    """Leave out links to other groups, such as to the next record, which are no part of a record."""
    return [n for n in names if tree.is_hard_link(group.value, n) or tree.is_array(tree.below(group.value, (n,)))]


def _contents_of(tree: Tree, path: NodePath) -> _Contents:
    node = tree.find(path)
    if tree.is_array(node):
        return {(): node.shape} if tree.holds_values(node) else {}
    if not tree.is_group(node):
        return {}
    nodes = tree.walk(path, functools.partial(_own_children, tree))
    arrays = (below for below in nodes if tree.is_array(below.value))
    return {array.path[len(path) :]: array.value.shape for array in arrays if tree.holds_values(array.value)}


def _splits_of(families: Sequence[_Family]) -> dict[NodePath, tuple[str, NodePath]]:
    return find_splits([family.template for family in families])


def _gather_records(tree: Tree, families: Sequence[_Family]) -> RecordGroups:
    """Return the families' records, in splits if each family lies in one."""
    found = _splits_of(families)
    by_split: dict[str, list[_Family]] = {}
    for family in families:
        by_split.setdefault(found[family.template][0] if len(found) == len(families) else "", []).append(family)
    paths: list[str] = []
    splits: list[tuple[str | None, int]] = []
    arrays: set[NodePath] = set()
    for split in in_split_order(by_split):
        own = [path for family in by_split[split] for path in family.paths()]
        paths += own if len(by_split[split]) == 1 else sorted(own, key=natural_key)
        splits.append((split or None, len(own)))
        arrays.update(array for path in _spread(paths[-len(own) :]) for array in _contents_of(tree, parts_of(path)))
    return RecordGroups(paths, splits, sorted(arrays, key=lambda path: natural_key("/".join(path))))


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


def _without_strangers(tree: Tree, families: list[_Family]) -> list[_Family]:
    """Leave out what a pattern caught beside the records, such as a group of metadata."""
    largest = max(families, key=lambda family: len(family.names))
    votes: Counter[frozenset[NodePath]] = Counter()
    for family in [largest, *_spread(families)]:
        probes = family.probes()
        for path in probes:
            votes[frozenset(_contents_of(tree, path))] += len(family.names) * _PROBED_RECORDS // len(probes)
    # Groups of arrays are more likely records than are lone arrays, however many.
    usual = max(votes, key=lambda arrays: (bool(arrays - {()}), votes[arrays]))

    def belongs(path: NodePath) -> bool:
        if () in usual or not usual:
            return (tree.is_array if usual else tree.is_group)(tree.find(path))
        if any(tree.has(path + array) for array in usual):
            return True
        # An empty group is a record that was never written, which must be reported.
        node = tree.find(path)
        return tree.is_group(node) and not tree.child_count("/".join(path)) and not len(node.attrs)

    return [family for family in families if any(map(belongs, family.probes()))]


def _holds_data(tree: Tree, path: NodePath) -> bool:
    if _ABOUT_RECORDS.fullmatch(path[-1]):
        return False
    return not all(is_metadata(path + array, shape) for array, shape in _contents_of(tree, path).items())


def matching_records(where: str, tree: Tree, pattern: str) -> RecordGroups:
    """Return the records that a glob names from the top of the file, or else from each split's group."""
    top = tree.child_names(tree.root)
    families = _matches(tree, [()], parts_of(pattern))
    families = families or _matches(tree, [(name,) for name in top if is_split_name(name)], parts_of(pattern))
    matched, families = families, _without_strangers(tree, families) if families else []
    if not families:
        raise DataError(
            f"{where}: records={pattern!r} matches nothing. A * stands for part of one name, as in 'data/*'; the top "
            f"of the file holds {listing(absolute((name,)) for name in sorted(top, key=natural_key))}."
        )
    kept = set(map(id, families))
    strangers = [
        absolute((*family.parent, name))
        for family in matched
        if id(family) not in kept and _holds_data(tree, family.probes()[0])
        for name in family.names
    ]
    return dataclasses.replace(_gather_records(tree, families), strangers=strangers)


# More lookalikes than this are not visited, since no one has so many fields.
_MOST_VISITED = 1000
_MOST_LOOKED_INTO = 64


@dataclass(frozen=True)
class SurveyResult:
    """This is what a survey found. If there is a `doubt`, the user must choose from `choices` or from `arrays`."""

    arrays: list[Node]
    records: RecordGroups | None = None
    choices: Sequence[Choice] = ()
    doubt: str | None = None
    arrays_first: bool = False  # whether they are the likelier reading
    unvisited: Sequence[str] = ()  # links that lead nowhere, and patterns for groups that are not the records


def rare_arrays(tree: Tree, records: RecordGroups) -> list[str]:
    """Return a path for each array that only some records hold, which is therefore no field.

    Only a record with more children than the fields account for is looked into.
    """
    if () in records.arrays:
        return []
    known = set(records.arrays)
    usual = len({path[0] for path in known})
    found: list[str] = []
    visits = 0
    for path in records.paths if len(records.paths) > _PROBED_RECORDS else ():
        if tree.child_count(path) <= usual:
            continue
        new = sorted(_contents_of(tree, parts_of(path)).keys() - known)
        known.update(new)
        found += [absolute(parts_of(path) + array) for array in new]
        visits += 1
        if visits == _MOST_LOOKED_INTO:
            break
    return found


def _choice(pattern: str, what: str) -> Choice:
    return {"records": pattern}, what


def _any_split(parent: NodePath) -> str:
    """Return a pattern for everything in `parent`, and in its counterpart in each split."""
    return "/".join([*("*" if is_split_name(part) else _pattern_of((part,)) for part in parent), "*"])


class Survey:
    """A survey looks through a file whose layout the user has not named, without opening each of its records.

    With `by_attributes`, numbered groups are records even if they hold no arrays.
    """

    def __init__(self, tree: Tree, by_attributes: bool) -> None:
        self._tree, self._by_attributes = tree, by_attributes
        self._families: list[_Family] = []
        self._lookalikes: dict[NodePath, int] = {}  # groups whose children resemble records, with how many there are
        self._chosen: list[NodePath] = []
        nodes = list(tree.walk(choose=self._set_aside_records))
        self._dead_links = tree.dead_links(self._chosen, nodes)
        self._groups = [node for node in nodes if tree.is_group(node.value)]
        self._arrays = [node for node in nodes if tree.is_array(node.value)]

    def _set_aside_records(self, group: Node, names: list[str]) -> list[str]:
        others = []
        for family in _families_of(group.path, names):
            if (len(family.names) > 1 or family.names == ["0"]) and self._are_records(family):
                self._families.append(family)
            else:
                others += family.names
        if self._look_like_records(group, others):
            self._lookalikes[group.path] = len(others)
            others = others if len(others) <= _MOST_VISITED else []
        self._chosen += [(*group.path, name) for name in others]
        return others

    def _are_records(self, family: _Family) -> bool:
        groups = [path for path in family.probes() if self._tree.is_group(self._tree.find(path))]
        counts = Counter(array for path in groups for array in _contents_of(self._tree, path))
        return bool(groups) and (self._by_attributes or max(counts.values(), default=0) >= min(2, len(family.names)))

    def _look_like_records(self, group: Node, names: list[str]) -> bool:
        """Tell whether children other than numbered groups are so alike that taking them for fields is a guess."""
        probes = _spread(sorted(names))
        bare = [affix[0] if (affix := split_affix(name)) else name for name in probes]
        numbered = len(set(map(_template_of, bare))) == 1 and len(names) > FEW_SAMPLES
        if len(names) < 2 or (not numbered and (bare != probes or any(map(is_split_name, probes)))):
            return False
        contents = [_contents_of(self._tree, (*group.path, name)) for name in probes]
        usual, count = Counter(frozenset(arrays) for arrays in contents).most_common(1)[0]
        shapes = [shape for arrays in contents if frozenset(arrays) == usual for shape in arrays.values()]
        if count < 2 or 2 * count <= len(probes) or not usual:
            return False
        if () not in usual and len(names) <= FEW_SAMPLES and any(sparse_matrices(usual, COMPRESSED, MATLAB)):
            return False
        if () in usual:
            pictures_or_ragged = min(map(len, shapes)) > 1 or len(set(shapes)) > 1
            return count > 2 and (all(map(str.isdigit, probes)) or numbered) and pictures_or_ragged
        ragged = len({shape[:1] for shape in shapes}) > len(usual)
        return () in shapes or (count > 2 and (ragged or max(map(len, shapes)) > 1))

    def result(self) -> SurveyResult:
        """Return the file's records or its arrays, or the doubt between them."""
        if self._families:
            return self._with_records()
        patterns = dict.fromkeys(map(_any_split, self._lookalikes))
        choices = [_choice(pattern, "a row for each match") for pattern in patterns]
        inside = sum(any(node.path[: len(p)] == p for p in self._lookalikes) for node in self._arrays)
        doubtful = 2 * inside > len(self._arrays) or max(self._lookalikes.values(), default=0) > _MOST_VISITED
        if doubtful:
            return SurveyResult(
                self._arrays, None, choices, "the file holds nodes alike, which could be records or fields."
            )
        return SurveyResult(self._arrays, unvisited=self._dead_links)

    def _main_families(self) -> list[_Family]:
        """Return the largest family, with its counterparts in other splits and any rivals, but no metadata."""
        largest = max(self._families, key=lambda family: len(family.names))
        lone = [_Family(node.path[:-1], [node.path[-1]]) for node in self._groups if _NUMBER.search(node.path[-1])]
        found = _splits_of(self._families + lone)
        rest = found[largest.template][1] if largest.template in found else None
        usual = set(self._first_contents(largest))

        def counts(family: _Family) -> bool:
            if family.template in found and found[family.template][1] == rest:
                return True
            rival = len(family.parent) <= len(largest.parent) or usual & set(self._first_contents(family))
            return family in self._families and bool(rival)

        return [family for family in self._families + lone if counts(family)]

    def _first_contents(self, family: _Family) -> _Contents:
        return next(filter(None, (_contents_of(self._tree, path) for path in family.probes())), {})

    def _with_records(self) -> SurveyResult:
        families = self._main_families()
        members = {(*family.parent, family.names[0]) for family in families}
        outside = [node for node in self._arrays if not any(node.path[: len(m)] == m for m in members)]
        first, contents = families[0], self._first_contents(families[0])
        own = [_choice(_pattern_of(f.template), f"{len(f.names):,} records") for f in families]
        found = _splits_of(families)

        inner = self._inner_families(first)
        if inner:
            patterns = dict.fromkeys(f"{_any_split(first.parent)}/{_pattern_of(f.template[-1:])}" for f in inner)
            choices = [_choice(pattern, "a row for each inner group") for pattern in patterns]
            same = all(set(_contents_of(self._tree, path)) == set(contents) for path in first.probes())
            doubt = "the numbered groups hold numbered groups, and either could be the records."
            return SurveyResult(outside, None, choices + (own if same else []), doubt)

        one_set = len(families) == 1 or (len(found) == len(families) and len({r for _, r in found.values()}) == 1)
        if not one_set or self._has_unnumbered_twin(families, contents):
            alike = all(set(self._first_contents(family)) == set(contents) for family in families)
            parents = {_any_split(family.parent) for family in families}
            if len(parents) > 1 and len({len(family.parent) for family in families}) == 1:
                parents = {"/".join("*" * (len(first.parent) + 1))}
            together = [_choice(parents.pop(), "all of them together")] if alike and len(parents) == 1 else []
            return SurveyResult(outside, None, together + own, "more than one set of groups could be the records.")

        count = sum(len(family.names) for family in families)
        size = count * sum(map(math.prod, contents.values()))
        if count <= FEW_SAMPLES and contents and any((node.value.size or 0) > size for node in outside):
            doubt = "the file holds numbered groups, which could be records, and larger arrays beside them."
            return SurveyResult(outside, None, own, doubt, arrays_first=True)
        unvisited = [f"/{_pattern_of(family.template)}" for family in self._families if family not in families]
        unvisited += [absolute((*path, "*")) for path, count in self._lookalikes.items() if count > _MOST_VISITED]
        return SurveyResult(outside, _gather_records(self._tree, families), unvisited=self._dead_links + unvisited)

    def _inner_families(self, family: _Family) -> list[_Family]:
        """Return the families of numbered groups in a record, if they are all that it holds."""
        path = family.probes()[0]
        group = self._tree.find(path)
        inner = _families_of(path, self._tree.child_names(group)) if self._tree.is_group(group) else []
        return inner if all(len(one.names) > 1 and self._are_records(one) for one in inner) else []

    def _has_unnumbered_twin(self, families: list[_Family], contents: _Contents) -> bool:
        """Tell whether a group beside the records holds the same arrays, as when the names are hashes."""
        templates = {family.template for family in families}
        parents = {family.parent for family in families}
        if any(self._lookalikes.get(parent, 0) > _MOST_VISITED for parent in parents):
            return True
        return bool(contents) and any(
            node.path[:-1] in parents
            and (*node.path[:-1], _template_of(node.path[-1])) not in templates
            and self._tree.is_hard_link(self._tree.find(node.path[:-1]), node.path[-1])
            and set(_contents_of(self._tree, node.path)) == set(contents)
            for node in self._groups
        )
