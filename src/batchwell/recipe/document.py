"""Turns a YAML file or a mapping into nodes. It only parses: no tag is ever constructed."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import yaml

from batchwell.errors import DataError
from batchwell.recipe.nodes import Node

MAX_RECIPE_BYTES = 1 << 20
MAX_DEPTH = 32
# With every alias written out.
MAX_VALUES = 100_000
# Long text counts as several values, or aliases could multiply it freely.
_CHARACTERS_PER_VALUE = 64

_HARMLESS_TAGS = {None, *(f"tag:yaml.org,2002:{name}" for name in ("str", "int", "float", "bool", "seq", "map"))}
_PARSER = getattr(yaml, "CSafeLoader", yaml.SafeLoader)
_QUOTING = "Indent with spaces, and quote text that holds [ ] { } , or starts with * @ %, as in 'train[:10%]'."


class _Limits:
    def __init__(self) -> None:
        self.values = 0

    def admit(self, place: str, depth: int, values: int = 1) -> None:
        self.values += values
        if depth > MAX_DEPTH:
            raise DataError(f"{place}: the recipe is nested too deeply: the limit is {MAX_DEPTH} levels.")
        if self.values > MAX_VALUES:
            raise DataError(
                f"{place}: the recipe is too large: the limit is {MAX_VALUES:,} values, with every alias written out."
            )


def _identity(key: Node) -> Any:
    if key.is_mapping:
        raise key.error("a key must be a name or a list of names, not a mapping.")
    return tuple(map(_identity, key.content)) if key.is_list else str(key.content)


def _mapping(pairs: list[tuple[Node, Node]]) -> dict[Any, tuple[Node, Node]]:
    content: dict[Any, tuple[Node, Node]] = {}
    for key, value in pairs:
        identity = _identity(key)
        if identity in content:
            raise key.error(f"duplicate key {identity!r:.80}, first given at {content[identity][0].place}. Keep one.")
        content[identity] = key, value
    return content


def _merged(own: dict[Any, tuple[Node, Node]]) -> dict[Any, tuple[Node, Node]]:
    """Apply a merge key. The mapping's own keys win."""
    if "<<" not in own or not own["<<"][0].bare:
        return own
    merge, sources = own.pop("<<")
    inherited: dict[Any, tuple[Node, Node]] = {}
    for source in sources.items():
        if not source.is_mapping:
            raise merge.error("<< takes a mapping, as in <<: *name, or a list of them.")
        for identity in source.content:
            if identity in inherited and identity not in own:
                raise merge.error(f"two of the merged mappings set {identity!r:.80}. Set it here to say which holds.")
        inherited |= source.content
    return inherited | own


class _Composer:
    def __init__(self, path: Path, events: Iterator[Any]) -> None:
        self._path, self._events = path, events
        self._limits = _Limits()
        # Each anchor's node, its number of values and its height.
        self._anchors: dict[str, tuple[Node, int, int]] = {}

    def _place(self, event: Any) -> str:
        return f"{self._path}, line {event.start_mark.line + 1}"

    def document(self) -> Node:
        found = None
        for event in self._events:
            if isinstance(event, yaml.NodeEvent):
                node, _ = self._node(event, 1)
                if found and not node.is_null:
                    raise node.error("a second YAML document starts here. A recipe is one: remove the --- above.")
                found = found or (None if node.is_null else node)
        return found or Node(None, str(self._path))

    def _node(self, event: Any, depth: int) -> tuple[Node, int]:
        """The node that `event` starts, and how many levels lie below it."""
        place, before = self._place(event), self._limits.values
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
            node, height = Node(event.value, place, not event.style and event.tag != "tag:yaml.org,2002:str"), 0
        else:
            self._limits.admit(place, depth)
            node, height = self._collection(isinstance(event, yaml.MappingStartEvent), place, depth)
        if event.anchor in self._anchors:
            raise DataError(f"{place}: duplicate anchor &{event.anchor}. Give each its own name.")
        if event.anchor:
            self._anchors[event.anchor] = node, self._limits.values - before, height
        return node, height

    def _collection(self, is_mapping: bool, place: str, depth: int) -> tuple[Node, int]:
        children, height = [], 0
        while not isinstance(event := next(self._events), yaml.CollectionEndEvent):
            child, below = self._node(event, depth + 1)
            children.append(child)
            height = max(height, below + 1)
        if not is_mapping:
            return Node(children, place), height
        return Node(_merged(_mapping(list(zip(children[::2], children[1::2], strict=True)))), place), height


def _advice(data: bytes) -> str:
    """For text that does not parse. Pasting from a web page leaves faults that are hard to see."""
    if (space := data.find("\N{NO-BREAK SPACE}".encode())) >= 0:
        return f"Line {len(data[: space + 1].splitlines())} has a non-breaking space: replace it with a plain one."
    return "Remove the ``` lines around it." if b"```" in data else _QUOTING


def from_file(path: Path) -> Node:
    try:
        with path.open("rb") as file:
            data = file.read(MAX_RECIPE_BYTES + 1)
    except OSError as error:
        raise DataError(f"{path}: cannot read the recipe: {error.strerror}. Pass the path of a YAML file.") from error
    if len(data) > MAX_RECIPE_BYTES:
        raise DataError(f"{path}: too large for a recipe: the limit is {MAX_RECIPE_BYTES:,} bytes.")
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


def from_mapping(mapping: Mapping[Any, Any]) -> Node:
    limits = _Limits()

    def convert(value: Any, place: str, depth: int) -> Node:
        limits.admit(place, depth)
        if isinstance(value, Mapping):
            pairs = [
                (convert(key, place, depth + 1), convert(item, f"{place}[{key!r:.80}]", depth + 1))
                for key, item in value.items()
            ]
            return Node(_mapping(pairs), place)
        if isinstance(value, Sequence) and not isinstance(value, str | bytes):
            return Node([convert(item, f"{place}[{index}]", depth + 1) for index, item in enumerate(value)], place)
        return Node(value, place)

    return convert(mapping, "recipe", 1)
