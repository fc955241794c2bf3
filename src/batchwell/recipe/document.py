"""Reads a YAML file or a mapping as nodes that know their places. It only parses: no tag is ever constructed."""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

import yaml

from batchwell.errors import DataError
from batchwell.recipe.nodes import RecipeNode

_MAX_RECIPE_BYTES = 1 << 20
_MAX_DEPTH = 32
# Values are counted with every alias written out.
_MAX_VALUES = 100_000
# Long text counts as several values, or aliases could multiply it freely.
_CHARACTERS_PER_VALUE = 64

_HARMLESS_TAGS = {None, *(f"tag:yaml.org,2002:{name}" for name in ("str", "int", "float", "bool", "seq", "map"))}
_PARSER = getattr(yaml, "CSafeLoader", yaml.SafeLoader)
_QUOTING = "Indent with spaces, and quote text that holds [ ] { } , or starts with * @ %, as in 'train[:10%]'."

# The keys and values of a mapping, by the `_identity` of each key.
_Pairs: TypeAlias = dict[Hashable, tuple[RecipeNode, RecipeNode]]


class _Limits:
    """Counts a recipe's values as they are read, and refuses a recipe that is too large or too deep."""

    def __init__(self) -> None:
        self.values = 0

    def admit(self, place: str, depth: int, values: int = 1) -> None:
        self.values += values
        if depth > _MAX_DEPTH:
            raise DataError(f"{place}: the recipe is nested too deeply: the limit is {_MAX_DEPTH} levels.")
        if self.values > _MAX_VALUES:
            raise DataError(
                f"{place}: the recipe is too large: the limit is {_MAX_VALUES:,} values, with every alias written out."
            )


def _identity(key: RecipeNode) -> Hashable:
    """Return what makes two keys the same."""
    if key.is_mapping:
        raise key.error("a key must be a name or a list of names, not a mapping.")
    return tuple(map(_identity, key.content)) if key.is_list else str(key.content)


def _mapping(pairs: list[tuple[RecipeNode, RecipeNode]]) -> _Pairs:
    content: _Pairs = {}
    for key, value in pairs:
        identity = _identity(key)
        if identity in content:
            raise key.error(f"duplicate key {identity!r:.80}, first given at {content[identity][0].place}. Keep one.")
        content[identity] = key, value
    return content


def _merged(pairs: _Pairs) -> _Pairs:
    """Apply a merge key. The mapping's own keys win."""
    if "<<" not in pairs or not pairs["<<"][0].is_unquoted:
        return pairs
    merge, sources = pairs.pop("<<")
    inherited: _Pairs = {}
    for source in sources.items():
        if not source.is_mapping:
            raise merge.error("<< takes a mapping, as in <<: *name, or a list of them.")
        for identity in source.content:
            if identity in inherited and identity not in pairs:
                raise merge.error(f"two of the merged mappings set {identity!r:.80}. Set it here to say which holds.")
        inherited |= source.content
    return inherited | pairs


class _Anchor(NamedTuple):
    """A node that aliases may repeat, with what each repeat counts against the limits."""

    node: RecipeNode
    values: int
    height: int


class _Composer:
    """Builds nodes from the events of the YAML parser."""

    def __init__(self, path: Path, events: Iterator[Any]) -> None:
        self._path = path
        self._folder = path.absolute().parent
        self._events = events
        self._limits = _Limits()
        self._anchors: dict[str, _Anchor] = {}

    def _place(self, event: Any) -> str:
        return f"{self._path}, line {event.start_mark.line + 1}"

    def document(self) -> RecipeNode:
        """Return the root of the file's one document that is not empty."""
        root = None
        for event in self._events:
            if not isinstance(event, yaml.NodeEvent):
                continue
            node, _ = self._node(event, 1)
            if node.is_null:
                continue
            if root is not None:
                raise node.error("a second YAML document starts here. A recipe is one: remove the --- above.")
            root = node
        return root or RecipeNode(None, str(self._path))

    def _node(self, event: Any, depth: int) -> tuple[RecipeNode, int]:
        """Return the node that `event` starts, and how many levels lie below it."""
        place = self._place(event)
        values_before = self._limits.values
        if isinstance(event, yaml.AliasEvent):
            if event.anchor not in self._anchors:
                raise DataError(f"{place}: the alias *{event.anchor} follows no finished &{event.anchor}. {_QUOTING}")
            node, values, height = self._anchors[str(event.anchor)]
            self._limits.admit(place, depth + height, values)
            return node, height
        if event.tag not in _HARMLESS_TAGS:
            raise DataError(f"{place}: the tag {event.tag!r:.80} is refused. A recipe holds plain values, never code.")
        if isinstance(event, yaml.ScalarEvent):
            self._limits.admit(place, depth, 1 + len(event.value) // _CHARACTERS_PER_VALUE)
            is_unquoted = not event.style and event.tag != "tag:yaml.org,2002:str"
            node, height = RecipeNode(event.value, place, is_unquoted, self._folder), 0
        else:
            self._limits.admit(place, depth)
            node, height = self._collection(isinstance(event, yaml.MappingStartEvent), place, depth)
        if event.anchor in self._anchors:
            raise DataError(f"{place}: duplicate anchor &{event.anchor}. Give each its own name.")
        if event.anchor:
            self._anchors[event.anchor] = _Anchor(node, self._limits.values - values_before, height)
        return node, height

    def _collection(self, is_mapping: bool, place: str, depth: int) -> tuple[RecipeNode, int]:
        children, height = [], 0
        while not isinstance(event := next(self._events), yaml.CollectionEndEvent):
            child, child_height = self._node(event, depth + 1)
            children.append(child)
            height = max(height, child_height + 1)
        if not is_mapping:
            return RecipeNode(children, place), height
        pairs = list(zip(children[::2], children[1::2], strict=True))
        return RecipeNode(_merged(_mapping(pairs)), place), height


def _advice(data: bytes) -> str:
    """Suggest a cure for text that does not parse. Pasting from a web page leaves faults that are hard to see."""
    if (space := data.find("\N{NO-BREAK SPACE}".encode())) >= 0:
        line = len(data[: space + 1].splitlines())
        return f"Line {line} has a non-breaking space: replace it with a plain one."
    return "Remove the ``` lines around it." if b"```" in data else _QUOTING


def from_file(path: Path) -> RecipeNode:
    """Return the root node of a YAML file."""
    try:
        with path.open("rb") as file:
            data = file.read(_MAX_RECIPE_BYTES + 1)
    except OSError as error:
        raise DataError(f"{path}: cannot read the recipe: {error.strerror}. Pass the path of a YAML file.") from error
    if len(data) > _MAX_RECIPE_BYTES:
        raise DataError(f"{path}: too large for a recipe: the limit is {_MAX_RECIPE_BYTES:,} bytes.")
    try:
        return _Composer(path, yaml.parse(data, _PARSER)).document()
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        begun = f" ({error.context} from line {error.context_mark.line + 1})" if error.context_mark else ""
        raise DataError(
            f"{path}, line {line}: this is not valid YAML: {error.problem}{begun}. {_advice(data)}"
        ) from error
    except yaml.reader.ReaderError as error:
        line = data.count(b"\n", 0, error.position) + 1
        raise DataError(f"{path}, line {line}: this is not YAML text: {error.reason}. Save it as UTF-8.") from error


def from_mapping(mapping: Mapping[str, object]) -> RecipeNode:
    """Return the root node of a copy of `mapping`."""
    limits, folder = _Limits(), Path.cwd()

    def convert(value: object, place: str, depth: int) -> RecipeNode:
        limits.admit(place, depth)
        if isinstance(value, Mapping):
            pairs = [
                (convert(key, place, depth + 1), convert(item, f"{place}[{key!r:.80}]", depth + 1))
                for key, item in value.items()
            ]
            return RecipeNode(_mapping(pairs), place)
        if isinstance(value, Sequence) and not isinstance(value, str | bytes):
            items = [convert(item, f"{place}[{index}]", depth + 1) for index, item in enumerate(value)]
            return RecipeNode(items, place)
        return RecipeNode(value, place, folder=folder)

    return convert(mapping, "recipe", 1)
