"""Reads the keys of a recipe that are methods of Dataset, such as `windows`. Each holds that method's arguments."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from batchwell.recipe.nodes import Reader, RecipeNode, one_or_list, read_settings, read_value
from batchwell.recipe.objects import read_transforms

_NUMBER = r"\s*(-?[0-9]{1,18})\s*"
_SLICE = re.compile(f"{_NUMBER}:{_NUMBER}(?::{_NUMBER})?")
_RANGE_CALL = re.compile(rf"range\({_NUMBER}(?:,{_NUMBER})?(?:,{_NUMBER})?\)")


@dataclass(frozen=True)
class ViewSettings:
    """The arguments of one method of Dataset, and their place in the recipe."""

    place: str
    arguments: dict[str, Any]


def _integer_or_text(node: RecipeNode, name: str, least: int | None = 0) -> object:
    return node.content if isinstance(node.number_or_text(name), str) else node.integer(name, least)


def _offsets(node: RecipeNode, name: str) -> object:
    """Read offsets, in which `start:stop:step` is a range."""
    if node.is_null:
        return None
    if node.is_list:
        return [read_value(item, name, _offsets) for item in node.content]
    if node.is_text:
        if match := _SLICE.fullmatch(node.content) or _RANGE_CALL.fullmatch(node.content):
            if match[3] and int(match[3]) == 0:
                raise node.mismatch(name, "a range whose step is not 0")
            return range(*(int(number) for number in match.groups() if number))
        if node.content.startswith("range("):
            raise node.mismatch(name, "a range such as 0:16 or -6:1:2")
    return _integer_or_text(node, name, least=None)


def _fields(node: RecipeNode, name: str) -> dict[str, object]:
    pairs = ((key.text("A field's name"), value) for key, value in node.pairs("fields in windows"))
    return {field: read_value(value, f"The offsets of {field}", _offsets) for field, value in pairs}


def _fill(node: RecipeNode, name: str) -> object:
    if node.is_mapping:
        return {key.text("A field's name"): value.number_or_text(name) for key, value in node.pairs(name)}
    return node.number_or_text(name)


_WINDOW_KEYS: dict[str, Reader] = {
    "fields": _fields,
    "stride": one_or_list(RecipeNode.integer),
    "pad": one_or_list(_integer_or_text),
    "fill": _fill,
    "cover": RecipeNode.boolean,
    "along": RecipeNode.text,
}
_EPISODE_KEYS: dict[str, Reader] = {
    "by": RecipeNode.text,
    "ends": one_or_list(_integer_or_text),
    "start": RecipeNode.integer,
    "end": RecipeNode.integer,
    "step": RecipeNode.number_or_text,
}
_SEQUENCE_KEYS: dict[str, Reader] = {
    "fields": one_or_list(RecipeNode.text),
    "length": RecipeNode.integer,
    "whole": RecipeNode.boolean,
    "long": RecipeNode.text,
    "overlap": RecipeNode.integer,
    "fill": _fill,
    "seed": RecipeNode.integer,
}
_CACHE_KEYS: dict[str, Reader] = {"directory": RecipeNode.path, "transforms": read_transforms, "key": RecipeNode.text}


def _with_keys(readers: Mapping[str, Reader]) -> Reader:
    """Return a reader of a mapping of arguments, or of true for none."""
    return lambda node, name: {} if node.is_boolean else read_settings(node, name, readers)


def _rename(node: RecipeNode, name: str) -> dict[str, object]:
    return {"mapping": {key.text("A field's name"): value.text(name) for key, value in node.pairs(name)}}


def _windows(node: RecipeNode, name: str) -> dict[str, object]:
    arguments = read_settings(node, name, _WINDOW_KEYS)
    if not arguments.get("fields"):
        raise node.error("windows needs fields, as in windows: {fields: {actions: '0:16'}}.")
    return arguments


def _sequences(node: RecipeNode, name: str) -> dict[str, object]:
    arguments = read_settings(node, name, _SEQUENCE_KEYS)
    if not arguments.keys() >= {"fields", "length"}:
        raise node.error("sequences needs fields and a length, as in sequences: {fields: tokens, length: 2048}.")
    # As in Python, a seed of null keeps the stored order.
    if "seed" in node.entries(name, _SEQUENCE_KEYS):
        arguments.setdefault("seed", None)
    return arguments


def _unless_false(read_arguments: Reader) -> Reader:
    """Return a reader of a view's settings. With false, a section does without one that stands at the top."""

    def read(node: RecipeNode, name: str) -> ViewSettings | None:
        if node.is_boolean and not node.boolean(name):
            return None
        return ViewSettings(node.place, read_arguments(node, name))

    return read


# These are applied in this order.
VIEW_KEYS: dict[str, Reader] = {
    "rename": _unless_false(_rename),
    "map": _unless_false(lambda node, name: {"transforms": read_transforms(node, name)}),
    "cache": _unless_false(_with_keys(_CACHE_KEYS)),
    "episodes": _unless_false(_with_keys(_EPISODE_KEYS)),
    "windows": _unless_false(_windows),
    "sequences": _unless_false(_sequences),
}
BEFORE_EPISODES = ("rename", "map", "cache")
# These cut rows that may share data, so a holdout or a fold comes before them.
AFTER_DIVISION = ("windows", "sequences")
