"""Looks through a file whose layout the user has not named, without opening each of its records."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

import h5py

from batchwell.formats.hdf5.nodes import Node, child_names, find, is_hard_link, walk
from batchwell.formats.hdf5.record_groups import (
    Contents,
    Family,
    Records,
    contents_of,
    families_of,
    gather,
    is_numbered,
    pattern_of,
    splits_of,
    spread,
    template_of,
)
from batchwell.formats.shared.ambiguity import Choice
from batchwell.formats.shared.split_names import Parts, is_split_name, split_affix

# Up to this many numbered groups may as well be folds, cameras or layers as records.
_FEW_RECORDS = 10
# More lookalikes than this are not visited, since no one has so many fields.
_MOST_VISITED = 1000


@dataclass(frozen=True)
class Findings:
    """If there is a `doubt`, the user must choose: from `choices`, or from the `arrays`."""

    arrays: list[Node]
    records: Records | None = None
    choices: Sequence[Choice] = ()
    doubt: str | None = None
    arrays_first: bool = False  # whether they are the likelier reading


def _choice(pattern: str, what: str) -> Choice:
    return {"records": pattern}, what


def _any_split(parent: Parts) -> str:
    """A pattern for everything in `parent`, and in its counterpart in each split."""
    return "/".join([*("*" if is_split_name(part) else pattern_of((part,)) for part in parent), "*"])


class Survey:
    """With `by_attributes`, numbered groups are records even if they hold no arrays."""

    def __init__(self, root: h5py.File, by_attributes: bool) -> None:
        self._root, self._by_attributes = root, by_attributes
        self._families: list[Family] = []
        self._lookalikes: dict[Parts, int] = {}  # groups whose children resemble records, with how many there are
        nodes = list(walk(root, choose=self._set_aside_records))
        self._groups = [node for node in nodes if isinstance(node.value, h5py.Group)]
        self._arrays = [node for node in nodes if isinstance(node.value, h5py.Dataset)]

    def _set_aside_records(self, group: Node, names: list[str]) -> list[str]:
        others = []
        for family in families_of(group.path, names):
            if (len(family.names) > 1 or family.names == ["0"]) and self._are_records(family):
                self._families.append(family)
            else:
                others += family.names
        if self._look_like_records(group, others):
            self._lookalikes[group.path] = len(others)
            return others if len(others) <= _MOST_VISITED else []
        return others

    def _are_records(self, family: Family) -> bool:
        groups = [path for path in family.probes() if isinstance(find(self._root, path), h5py.Group)]
        counts = Counter(array for path in groups for array in contents_of(self._root, path))
        return bool(groups) and (self._by_attributes or max(counts.values(), default=0) >= min(2, len(family.names)))

    def _look_like_records(self, group: Node, names: list[str]) -> bool:
        """Whether children that are not numbered groups are so alike that taking them for fields would be a guess."""
        probes = spread(sorted(names))
        bare = [affix[0] if (affix := split_affix(name)) else name for name in probes]
        numbered = len(set(map(template_of, bare))) == 1 and len(names) > _FEW_RECORDS
        if len(names) < 2 or (not numbered and (bare != probes or any(map(is_split_name, probes)))):
            return False
        contents = [contents_of(self._root, (*group.path, name)) for name in probes]
        usual, count = Counter(frozenset(arrays) for arrays in contents).most_common(1)[0]
        shapes = [shape for arrays in contents if frozenset(arrays) == usual for shape in arrays.values()]
        if count < 2 or 2 * count <= len(probes) or not usual:
            return False
        if () in usual:
            pictures_or_ragged = min(map(len, shapes)) > 1 or len(set(shapes)) > 1
            return count > 2 and (all(map(str.isdigit, probes)) or numbered) and pictures_or_ragged
        ragged = len({shape[:1] for shape in shapes}) > len(usual)
        return () in shapes or (count > 2 and (ragged or max(map(len, shapes)) > 1))

    def findings(self) -> Findings:
        if self._families:
            return self._with_records()
        patterns = dict.fromkeys(map(_any_split, self._lookalikes))
        choices = [_choice(pattern, "a row for each match") for pattern in patterns]
        inside = sum(any(node.path[: len(p)] == p for p in self._lookalikes) for node in self._arrays)
        doubtful = 2 * inside > len(self._arrays) or max(self._lookalikes.values(), default=0) > _MOST_VISITED
        if doubtful:
            return Findings(
                self._arrays, None, choices, "the file holds nodes alike, which could be records or fields."
            )
        return Findings(self._arrays)

    def _main_families(self) -> list[Family]:
        """The largest family, with its counterparts in other splits and any rivals. Metadata is left out."""
        largest = max(self._families, key=lambda family: len(family.names))
        lone = [Family(node.path[:-1], [node.path[-1]]) for node in self._groups if is_numbered(node.path[-1])]
        found = splits_of(self._families + lone)
        rest = found[largest.template][1] if largest.template in found else None
        usual = set(self._first_contents(largest))

        def counts(family: Family) -> bool:
            if family.template in found and found[family.template][1] == rest:
                return True
            rival = len(family.parent) <= len(largest.parent) or usual & set(self._first_contents(family))
            return family in self._families and bool(rival)

        return [family for family in self._families + lone if counts(family)]

    def _first_contents(self, family: Family) -> Contents:
        return next(filter(None, (contents_of(self._root, path) for path in family.probes())), {})

    def _with_records(self) -> Findings:
        families = self._main_families()
        members = {(*family.parent, family.names[0]) for family in families}
        outside = [node for node in self._arrays if not any(node.path[: len(m)] == m for m in members)]
        first, contents = families[0], self._first_contents(families[0])
        own = [_choice(pattern_of(f.template), f"{len(f.names):,} records") for f in families]
        found = splits_of(families)

        inner = self._inner_families(first)
        if inner:
            patterns = dict.fromkeys(f"{_any_split(first.parent)}/{pattern_of(f.template[-1:])}" for f in inner)
            choices = [_choice(pattern, "a row for each inner group") for pattern in patterns]
            same = all(set(contents_of(self._root, path)) == set(contents) for path in first.probes())
            doubt = "the numbered groups hold numbered groups, and either could be the records."
            return Findings(outside, None, choices + (own if same else []), doubt)

        one_set = len(families) == 1 or (len(found) == len(families) and len({r for _, r in found.values()}) == 1)
        if not one_set or self._has_unnumbered_twin(families, contents):
            alike = all(set(self._first_contents(family)) == set(contents) for family in families)
            parents = {_any_split(family.parent) for family in families}
            if len(parents) > 1 and len({len(family.parent) for family in families}) == 1:
                parents = {"/".join("*" * (len(first.parent) + 1))}
            together = [_choice(parents.pop(), "all of them together")] if alike and len(parents) == 1 else []
            return Findings(outside, None, together + own, "more than one set of groups could be the records.")

        count = sum(len(family.names) for family in families)
        size = count * sum(map(math.prod, contents.values()))
        if count <= _FEW_RECORDS and contents and any((node.value.size or 0) > size for node in outside):
            doubt = "the file holds numbered groups, which could be records, and larger arrays beside them."
            return Findings(outside, None, own, doubt, arrays_first=True)
        return Findings(outside, gather(self._root, families))

    def _inner_families(self, family: Family) -> list[Family]:
        """The numbered groups that are all a record holds, if so."""
        path = family.probes()[0]
        group = find(self._root, path)
        inner = families_of(path, child_names(group)) if isinstance(group, h5py.Group) else []
        return inner if all(len(one.names) > 1 and self._are_records(one) for one in inner) else []

    def _has_unnumbered_twin(self, families: list[Family], contents: Contents) -> bool:
        """Whether a group beside the records holds the same arrays, as happens when the names are hashes."""
        templates = {family.template for family in families}
        parents = {family.parent for family in families}
        if any(self._lookalikes.get(parent, 0) > _MOST_VISITED for parent in parents):
            return True
        return bool(contents) and any(
            node.path[:-1] in parents
            and (*node.path[:-1], template_of(node.path[-1])) not in templates
            and is_hard_link(find(self._root, node.path[:-1]), node.path[-1])
            and set(contents_of(self._root, node.path)) == set(contents)
            for node in self._groups
        )
