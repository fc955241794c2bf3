"""Recognises the names that mark a folder, a group or an array as a split."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Collection, Iterable
from typing import TypeAlias

# This is a path inside a source, as the names along it.
NodePath: TypeAlias = tuple[str, ...]

# Splits are listed in this order.
_STAGES = ("training|train_?val|train", "validation|valid|val|dev", "evaluation|eval|testing|test|holdout|unlabell?ed")
_NAME = "|".join(_STAGES)
_SEPARATOR = "[-_. ]"
_YEAR = "(?:(?:19|20)[0-9]{2})?"
_SPLIT = re.compile(f"(?:{_NAME}){_YEAR}", re.IGNORECASE)
_FIELD_WORDS = "[xy]|[xy]?data|set|labels?|images?|imgs?|features|targets"
_AFFIXES = (
    re.compile(rf"(?P<split>{_NAME})(?:{_SEPARATOR}?set)?{_SEPARATOR}(?P<field>.+)", re.IGNORECASE),
    re.compile(rf"(?P<field>.+?){_SEPARATOR}(?P<split>{_NAME})(?:{_SEPARATOR}?set)?", re.IGNORECASE),
    # With no separator only a capital, or a usual word for a field, shows where a word ends: "interval" has no affix.
    re.compile(rf"(?P<split>(?i:{_NAME}))(?P<field>[A-Z][a-z].*|(?i:{_FIELD_WORDS}))"),
    re.compile(rf"(?P<field>.*?[a-z0-9](?=[A-Z])|[XYxy])(?P<split>(?i:{_NAME}))"),
    re.compile(rf"(?P<field>.+?){_SEPARATOR}(?P<split>{_NAME})(?P<end>{_SEPARATOR}.+)", re.IGNORECASE),
)


def is_split_name(name: str) -> bool:
    """Tell whether `name` is a recognised split, in upper or lower case."""
    return _SPLIT.fullmatch(name) is not None


def split_affix(name: str) -> tuple[str, str] | None:
    """Return the field and the split in a name such as "X_train", "x_test_raw" or "trainImages", as spelt there."""
    if not is_split_name(name):
        for pattern in _AFFIXES:
            if match := pattern.fullmatch(name):
                return match["field"] + match.groupdict().get("end", ""), match["split"]
    return None


def in_split_order(names: Iterable[str]) -> list[str]:
    """Sort names: training splits, then validation, then test, then any others."""

    def stage(name: str) -> int:
        matches = (index for index, stage in enumerate(_STAGES) if re.fullmatch(f"(?i:{stage}){_YEAR}", name))
        return next(matches, len(_STAGES))

    return sorted(names, key=lambda name: (stage(name), name))


def _without_repeats(found: dict[NodePath, tuple[str, NodePath]]) -> dict[NodePath, tuple[str, NodePath]]:
    """Make one field of "train/x_train" and "test/x_test", but leave "train/is_train" beside "test/is_train"."""
    shorter = {
        path: (split, (*rest[:-1], affix[0]))
        for path, (split, rest) in found.items()
        if rest and (affix := split_affix(rest[-1])) and affix[1].lower() == split.lower()
    }
    counts, taken = Counter(rest for _, rest in shorter.values()), set(found.values())
    return found | {path: place for path, place in shorter.items() if counts[place[1]] > 1 and place not in taken}


def find_splits(paths: Collection[NodePath]) -> dict[NodePath, tuple[str, NodePath]]:
    """Map each path that lies in a split to that split and to the path without it."""
    found: dict[NodePath, tuple[str, NodePath]] = {}
    contents: dict[NodePath, set[NodePath]] = {}  # by the group that holds split groups: what they hold
    for path in paths:
        depth = next((depth for depth, part in enumerate(path) if is_split_name(part)), None)
        if depth is not None:
            found[path] = path[depth], path[:depth] + path[depth + 1 :]
            if depth < len(path) - 1:
                contents.setdefault(path[:depth], set()).add(path[depth + 1 :])

    # A group beside the splits that holds only what they hold, such as "extra" or "test_unseen", is one too.
    for parent, known in contents.items():
        depth = len(parent)
        siblings: dict[str, list[NodePath]] = {}
        for path in paths:
            if path not in found and len(path) > depth + 1 and path[:depth] == parent:
                siblings.setdefault(path[depth], []).append(path)
        for name, members in siblings.items():
            if all(path[depth + 1 :] in known for path in members):
                found.update({path: (name, parent + path[depth + 1 :]) for path in members})

    for path in paths:
        for depth, part in enumerate(path):
            if path not in found and (affix := split_affix(part)):
                found[path] = affix[1].lower(), (*path[:depth], affix[0], *path[depth + 1 :])
    return _without_repeats(found)
