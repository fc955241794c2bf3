"""Chooses which nested values are read whole, as Python's lists and dicts, rather than as a field for each member."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from batchwell.errors import DataError
from batchwell.formats.api import Request
from batchwell.formats.columnar.schema import Leaf, media_of, whole_values
from batchwell.formats.columnar.shards import Shard

# The lists in this many of the shards show whether a column's rows are arrays.
_PROBED_SHARDS = 4


def _names_in(option: object) -> Iterator[str]:
    """Yield the columns that an option names, in lower case."""
    if isinstance(option, str):
        yield option.casefold()
    elif isinstance(option, Iterable):
        for names in option:
            yield from _names_in(names)
        if isinstance(option, Mapping):
            yield from _names_in(option.values())


def _is_uneven(name: str, leaves: Mapping[Shard, Mapping[str, Leaf]]) -> bool:
    having = [shard for shard in leaves if name in leaves[shard]]
    for shard in having[:: 1 + (len(having) - 1) // _PROBED_SHARDS]:
        # Damage is reported when its rows are read.
        with contextlib.suppress(DataError):
            if shard.is_uneven(leaves[shard][name]):
                return True
    return False


def _has_nulls(name: str, leaves: Mapping[Shard, Mapping[str, Leaf]]) -> bool:
    for shard in (shard for shard in leaves if name in leaves[shard]):
        with contextlib.suppress(DataError):
            if shard.has_nulls(leaves[shard][name]):
                return True
    return False


def _replacements(
    leaves: Mapping[Shard, Mapping[str, Leaf]], offered: Mapping[str, Leaf], request: Request[Any]
) -> dict[str, str]:
    """Return the leaves that give way to a whole value, each with that value's name.

    A list of objects is whole if its members would not show all of it: one is null, absent or of several types. It
    stays divided where an argument names a member. Lists that form no array are always whole.
    """
    options = request.options
    text = set(_names_in(options.text))
    labelled = options.classes if isinstance(options.classes, Mapping) else ()
    named = {*text, *_names_in([*request.kinds, *request.axes, *labelled, options.multilabel])}
    divided = {leaf.outer_list for name, leaf in offered.items() if name.casefold() in named}
    replacements, whole_lists = {}, set()
    for name, leaf in offered.items():
        if not leaf.shape or not request.wants(name) or leaf.outer_list in whole_lists or media_of(leaf, offered):
            continue
        may_be_uneven = leaf.content == "numbers" and None in leaf.list_lengths[1:] and name.casefold() not in named
        if leaf.content == "objects" or (may_be_uneven and _is_uneven(name, leaves)):
            replacements[name] = name
        is_member = request.fields is None and leaf.outer_list not in (name, *divided)
        if is_member and (name in replacements or _has_nulls(name, leaves)):
            whole_lists.add(leaf.outer_list)
    # Images are only decoded in a field of their own.
    members = (name for name, leaf in offered.items() if leaf.outer_list in whole_lists and not media_of(leaf, offered))
    replacements |= {name: offered[name].outer_list for name in members}
    for parent in (name for name in whole_values(offered) if name.casefold() in text and name not in offered):
        replacements |= {name: parent for name in offered if name.startswith(f"{parent}/")}
    return replacements


def with_whole_values(leaves: Mapping[Shard, dict[str, Leaf]], request: Request[Any]) -> dict[Shard, dict[str, Leaf]]:
    """Return the leaves of each shard, with the whole values that `fields` names or that their members would garble."""
    schemas = {id(schema): schema for schema in leaves.values()}
    offered = {name: leaf for schema in schemas.values() for name, leaf in schema.items()}
    replacements = _replacements(leaves, offered, request)
    images = {media_of(leaf, offered) for leaf in offered.values()}

    def changed(schema: dict[str, Leaf]) -> dict[str, Leaf]:
        wholes, chosen = whole_values(schema), {}
        for name, leaf in schema.items():
            if name not in replacements:
                chosen[name] = leaf
                continue
            whole = wholes.get(replacements[name], leaf)
            chosen[whole.name] = whole
            if replacements[name] != name and name in (request.fields or ()):
                chosen[name] = leaf
        asked = (name for name in request.fields or () if name in wholes and name not in offered and name not in images)
        return chosen | {name: wholes[name] for name in asked}

    schemas = {key: changed(schema) for key, schema in schemas.items()}
    return {shard: schemas[id(schema)] for shard, schema in leaves.items()}
