"""Reads a YAML file or a mapping as nodes that know their places. It only parses: no tag is ever constructed."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Callable, Collection, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from numbers import Integral, Real
from pathlib import Path
from typing import Any, TypeAlias, cast

import yaml

from batchwell.errors import DataError, unknown

_MAX_RECIPE_BYTES = 1 << 20
_MAX_DEPTH = 32
# Values are counted with every alias written out.
_MAX_VALUES = 100_000
# Long text counts as several values, or aliases could multiply it freely.
_CHARACTERS_PER_VALUE = 64

_HARMLESS_TAGS = {None, *(f"tag:yaml.org,2002:{name}" for name in ("str", "int", "float", "bool", "seq", "map"))}
_PARSER = getattr(yaml, "CSafeLoader", yaml.SafeLoader)
_QUOTING = "Indent with spaces, and quote text that holds [ ] { } , or starts with * @ %, as in 'train[:10%]'."

_FLAGS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}
_NULLS = ("", "~", "null", "Null", "NULL")
_EXACT_IN_FLOAT = 2**53
_DIGITS = r"[0-9]{1,40}(?:_[0-9]{1,40}){0,40}"
_WHOLE = re.compile(rf"[-+]?{_DIGITS}")
_IN_OTHER_BASE = re.compile(r"0x[0-9a-fA-F]{1,40}|0o[0-7]{1,40}")
_DECIMAL = re.compile(rf"[-+]?(?:{_DIGITS}(?:\.[0-9]*)?|\.[0-9]+)(?:[eE][-+]?[0-9]+)?")
_NOT_FINITE = re.compile(r"[-+]?\.?(?:inf|nan)", re.IGNORECASE)


def _spelt_number(text: str) -> int | float | None:
    """Return the number that YAML 1.2 reads, if any: 010 is ten, 1e-3 is a number, and 1:30 is not."""
    if _WHOLE.fullmatch(text):
        return int(text)
    if _IN_OTHER_BASE.fullmatch(text):
        return int(text, 0)
    if _NOT_FINITE.fullmatch(text):
        return float(text.replace(".", ""))
    if not _DECIMAL.fullmatch(text):
        return None
    value = float(text)
    # This lets 1e5 be a count.
    return int(value) if "." not in text and value.is_integer() and abs(value) <= _EXACT_IN_FLOAT else value


@contextlib.contextmanager
def blaming(place: str) -> Iterator[None]:
    """Put a place in the recipe before the message of a bad setting."""
    try:
        yield
    except (TypeError, ValueError, IndexError, OverflowError) as error:
        raise DataError(f"{place}: {error}") from error


@dataclass(frozen=True)
class RecipeNode:
    """A node is one value. A file's scalar stays text until its setting says what it is, so YAML guesses no types."""

    # This is a list of nodes, a dict of key to (key's node, value's node), or a scalar.
    content: Any
    place: str
    # Whether it is a scalar written without quotes.
    bare: bool = False
    # Where a scalar starts, if it is a relative path.
    folder: Path = Path()

    def error(self, message: str) -> DataError:
        return DataError(f"{self.place}: {message}")

    def mismatch(self, name: str, expected: str) -> DataError:
        quoted = "a single value" if "storage_options" in name else f"{self.content!r:.80}"  # it may be a secret
        found = "a list" if self.is_list else "a mapping" if self.is_mapping else quoted
        hint = " Write a list in square brackets." if found.startswith("'(") else ""
        return self.error(f"{name} must be {expected}, not {'empty' if self.is_null else found}.{hint}")

    @property
    def is_list(self) -> bool:
        return isinstance(self.content, list)

    @property
    def is_mapping(self) -> bool:
        return isinstance(self.content, dict)

    @property
    def is_text(self) -> bool:
        return isinstance(self.content, str)

    @property
    def is_flag(self) -> bool:
        return isinstance(self.content, bool) or (self.is_text and self.content.lower() in _FLAGS)

    @property
    def is_null(self) -> bool:
        return self.content is None or (self.bare and self.content in _NULLS)

    @property
    def is_object(self) -> bool:
        """This tells whether only Python can put the value in a mapping, as with an array or a transform."""
        return not isinstance(self.content, list | dict | str | Real | None)

    def items(self) -> list[RecipeNode]:
        """Return the items of a list. A lone value is a list of one."""
        return self.content if self.is_list else [self]

    def pairs(self, name: str) -> list[tuple[RecipeNode, RecipeNode]]:
        if self.is_null:
            return []
        if not self.is_mapping:
            raise self.mismatch(name, "a mapping")
        return list(self.content.values())

    def entries(self, name: str, known: Collection[str], what: str = "key") -> dict[str, RecipeNode]:
        """Return the values of a mapping whose keys must be among `known`."""
        return {key.choice(f"{what} in {name}:", known): value for key, value in self.pairs(name)}

    def choice(self, what: str, known: Collection[str]) -> str:
        text = self.text("A name")
        if text not in known:
            raise self.error(unknown(what, text[:200], known))
        return text

    def text(self, name: str) -> str:
        if isinstance(self.content, bool):
            raise self.error(f"{name} must be text, not {self.content}. Quote it, if a YAML reader made it of a word.")
        if not isinstance(self.content, str | Integral) or (self.bare and not self.content):
            raise self.mismatch(name, "text")
        return str(self.content)

    def path(self, name: str) -> Path:
        """Return a local path, which starts at the recipe's folder."""
        return self.folder / Path(self.text(name)).expanduser()

    def flag(self, name: str, words: Collection[str] = ()) -> bool | str:
        """Return True, False or one of `words`."""
        if isinstance(self.content, bool) or (isinstance(self.content, str) and self.content in words):
            return self.content
        if self.is_text and self.content.lower() in _FLAGS:
            return _FLAGS[self.content.lower()]
        if self.is_text and not self.is_null:
            raise self.error(unknown(f"value for {name}:", self.content[:200], ["true", "false", *words]))
        raise self.mismatch(name, "true or false")

    def number(self, name: str) -> float:
        value = _spelt_number(self.content) if self.is_text else self.content
        if isinstance(value, bool) or not isinstance(value, Real):
            raise self.mismatch(name, "a number")
        return cast(float, value)

    def whole(self, name: str, least: int | None = 0) -> int:
        value = self.number(name)
        too_small = least is not None and value < least
        if value % 1 != 0 or too_small or (isinstance(value, float) and abs(value) > _EXACT_IN_FLOAT):
            raise self.mismatch(name, "a whole number" if least is None else f"a whole number of at least {least}")
        return int(value)

    def number_or_text(self, name: str) -> float | str:
        """Return a number if the value looks like one and has no quotes, and otherwise text."""
        if isinstance(self.content, str) and not (self.bare and _spelt_number(self.content) is not None):
            return self.content
        return self.number(name)


# A reader returns a setting's value, given its node and its name.
Reader: TypeAlias = Callable[[RecipeNode, str], Any]


def read_value(node: RecipeNode, name: str, reader: Reader) -> Any:
    """Read a setting. Objects from Python are left for their receiver to check."""
    return node.content if node.is_object else reader(node, name)


def one_or_list(reader: Reader) -> Reader:
    """Return a reader of one value, or of lists of them as tuples."""

    def read(node: RecipeNode, name: str) -> object:
        return tuple(read(item, name) for item in node.content) if node.is_list else read_value(node, name, reader)

    return read


def read_settings(node: RecipeNode, name: str, readers: Mapping[str, Reader]) -> dict[str, Any]:
    """Read the settings of a mapping. A null is the default, and a lone value stands for the first key."""
    if not (node.is_mapping or node.is_null):
        first = next(iter(readers))
        return {first: read_value(node, name, readers[first])}
    given = node.entries(name, readers)
    for key, value in given.items():
        if value.bare and not value.content:
            raise value.error(f"{key} has no value. Give it one, or write null for the default.")
    return {key: read_value(value, key, readers[key]) for key, value in given.items() if not value.is_null}


# These are the keys and values of a mapping, by what makes two keys the same.
_Pairs: TypeAlias = dict[Hashable, tuple[RecipeNode, RecipeNode]]


class _Limits:
    """This counts a recipe's values as they are read, and refuses one that is too large or too deep."""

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


def _merged(own: _Pairs) -> _Pairs:
    """Apply a merge key. The mapping's own keys win."""
    if "<<" not in own or not own["<<"][0].bare:
        return own
    merge, sources = own.pop("<<")
    inherited: _Pairs = {}
    for source in sources.items():
        if not source.is_mapping:
            raise merge.error("<< takes a mapping, as in <<: *name, or a list of them.")
        for identity in source.content:
            if identity in inherited and identity not in own:
                raise merge.error(f"two of the merged mappings set {identity!r:.80}. Set it here to say which holds.")
        inherited |= source.content
    return inherited | own


class _Composer:
    """A composer builds nodes from the events of the YAML parser."""

    def __init__(self, path: Path, events: Iterator[Any]) -> None:
        self._path, self._folder, self._events = path, path.absolute().parent, events
        self._limits = _Limits()
        # This holds each anchor's node, its number of values and its height.
        self._anchors: dict[str, tuple[RecipeNode, int, int]] = {}

    def _place(self, event: Any) -> str:
        return f"{self._path}, line {event.start_mark.line + 1}"

    def document(self) -> RecipeNode:
        found = None
        for event in self._events:
            if isinstance(event, yaml.NodeEvent):
                node, _ = self._node(event, 1)
                if found and not node.is_null:
                    raise node.error("a second YAML document starts here. A recipe is one: remove the --- above.")
                found = found or (None if node.is_null else node)
        return found or RecipeNode(None, str(self._path))

    def _node(self, event: Any, depth: int) -> tuple[RecipeNode, int]:
        """Return the node that `event` starts, and how many levels lie below it."""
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
            is_bare = not event.style and event.tag != "tag:yaml.org,2002:str"
            node, height = RecipeNode(event.value, place, is_bare, self._folder), 0
        else:
            self._limits.admit(place, depth)
            node, height = self._collection(isinstance(event, yaml.MappingStartEvent), place, depth)
        if event.anchor in self._anchors:
            raise DataError(f"{place}: duplicate anchor &{event.anchor}. Give each its own name.")
        if event.anchor:
            self._anchors[event.anchor] = node, self._limits.values - before, height
        return node, height

    def _collection(self, is_mapping: bool, place: str, depth: int) -> tuple[RecipeNode, int]:
        children, height = [], 0
        while not isinstance(event := next(self._events), yaml.CollectionEndEvent):
            child, below = self._node(event, depth + 1)
            children.append(child)
            height = max(height, below + 1)
        if not is_mapping:
            return RecipeNode(children, place), height
        return RecipeNode(_merged(_mapping(list(zip(children[::2], children[1::2], strict=True)))), place), height


def _advice(data: bytes) -> str:
    """Suggest a cure for text that does not parse. Pasting from a web page leaves faults that are hard to see."""
    if (space := data.find("\N{NO-BREAK SPACE}".encode())) >= 0:
        return f"Line {len(data[: space + 1].splitlines())} has a non-breaking space: replace it with a plain one."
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
            return RecipeNode(
                [convert(item, f"{place}[{index}]", depth + 1) for index, item in enumerate(value)], place
            )
        return RecipeNode(value, place, folder=folder)

    return convert(mapping, "recipe", 1)
