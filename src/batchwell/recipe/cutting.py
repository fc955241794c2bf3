"""Reads a recipe's `episodes` and `windows`, whose keys are the arguments of those methods of Dataset."""

from __future__ import annotations

import re
from dataclasses import dataclass
from typing import Any

from batchwell.recipe.document import Reader, RecipeNode, one_or_list, read_settings, read_value

_NUMBERS = r"\s*(-?[0-9]{1,18})\s*"
_RANGES = (f"{_NUMBERS}:{_NUMBERS}(?::{_NUMBERS})?", rf"range\({_NUMBERS}(?:,{_NUMBERS})?(?:,{_NUMBERS})?\)")


@dataclass(frozen=True)
class Cutting:
    """These are the arguments of `episodes` or of `windows`, and their place in the recipe."""

    place: str
    arguments: dict[str, Any]


def _offsets(node: RecipeNode, name: str) -> object:
    """Read offsets, in which `start:stop:step` is a range."""
    if node.is_null:
        return None
    if node.is_list:
        return [read_value(item, name, _offsets) for item in node.content]
    for pattern in _RANGES if node.is_text else ():
        if found := re.fullmatch(pattern, node.content):
            if found[3] and not int(found[3]):
                raise node.mismatch(name, "a range whose step is not 0")
            return range(*(int(number) for number in found.groups() if number))
    if node.is_text and node.content.startswith("range("):
        raise node.mismatch(name, "a range such as 0:16 or -6:1:2")
    return node.whole(name, None) if not isinstance(node.number_or_text(name), str) else node.content


def _fields(node: RecipeNode, name: str) -> dict[str, object]:
    pairs = ((key.text("A field's name"), value) for key, value in node.pairs("fields in windows"))
    return {field: read_value(value, f"The offsets of {field}", _offsets) for field, value in pairs}


def _fill(node: RecipeNode, name: str) -> object:
    if node.is_mapping:
        return {key.text("A field's name"): value.number_or_text(name) for key, value in node.pairs(name)}
    return node.number_or_text(name)


def _number_or_word(node: RecipeNode, name: str) -> object:
    return node.content if isinstance(node.number_or_text(name), str) else node.whole(name)


_WINDOW_KEYS: dict[str, Reader] = {
    "fields": _fields,
    "stride": one_or_list(RecipeNode.whole),
    "pad": one_or_list(_number_or_word),
    "fill": _fill,
    "cover": RecipeNode.flag,
    "along": RecipeNode.text,
}
_EPISODE_KEYS: dict[str, Reader] = {"by": RecipeNode.text, "ends": one_or_list(_number_or_word)}


def read_episodes(node: RecipeNode, name: str) -> Cutting | None:
    """Read a mapping of arguments, a field's name for `by`, or true for one episode of all the rows."""
    if node.is_flag:
        return Cutting(node.place, {}) if node.flag(name) else None
    return Cutting(node.place, read_settings(node, name, _EPISODE_KEYS))


def read_windows(node: RecipeNode, name: str) -> Cutting | None:
    """Read a mapping of arguments, or false for no windows."""
    if node.is_flag and not node.flag(name):
        return None
    arguments = read_settings(node, name, _WINDOW_KEYS)
    if not arguments.get("fields"):
        raise node.error("windows needs fields, as in windows: {fields: {actions: '0:16'}}.")
    return Cutting(node.place, arguments)
