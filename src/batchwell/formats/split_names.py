"""The names that mark a folder, a group or an array as a split."""

from __future__ import annotations

import re

_NAME = "training|train_?val|train|validation|valid|val|dev|evaluation|eval|testing|test|holdout|unlabell?ed"
_SEPARATOR = "[-_. ]"
_SPLIT = re.compile(_NAME, re.IGNORECASE)
_AFFIXES = (
    re.compile(rf"(?P<split>{_NAME})(?:{_SEPARATOR}?set)?{_SEPARATOR}(?P<field>.+)", re.IGNORECASE),
    re.compile(rf"(?P<field>.+?){_SEPARATOR}(?P<split>{_NAME})(?:{_SEPARATOR}?set)?", re.IGNORECASE),
    # With no separator only a capital, or a lone x or y, shows where a word ends: "interval" has no affix.
    re.compile(rf"(?P<split>(?i:{_NAME}))(?P<field>[A-Z][a-z].*|[XYxy])"),
    re.compile(rf"(?P<field>.*?[a-z0-9](?=[A-Z])|[XYxy])(?P<split>(?i:{_NAME}))"),
)


def is_split_name(name: str) -> bool:
    """Whether `name` is a recognised split, in any case."""
    return _SPLIT.fullmatch(name) is not None


def split_affix(name: str) -> tuple[str, str] | None:
    """The field and the split in a name such as "X_train", "train_set_x" or "trainImages", each as it is spelt."""
    if not is_split_name(name):
        for pattern in _AFFIXES:
            if match := pattern.fullmatch(name):
                return match["field"], match["split"]
    return None
