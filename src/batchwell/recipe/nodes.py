"""The values of a recipe, each with its place, and the functions that read them as settings."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass
from numbers import Integral, Real
from pathlib import Path
from typing import Any, TypeAlias, cast

from batchwell.errors import DataError, unknown

_BOOLEANS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}
_NULLS = ("", "~", "null", "Null", "NULL")
_EXACT_IN_FLOAT = 2**53
_DIGITS = r"[0-9]{1,40}(?:_[0-9]{1,40}){0,40}"
_INTEGER = re.compile(rf"[-+]?{_DIGITS}")
_IN_OTHER_BASE = re.compile(r"0x[0-9a-fA-F]{1,40}|0o[0-7]{1,40}")
_DECIMAL = re.compile(rf"[-+]?(?:{_DIGITS}(?:\.[0-9]*)?|\.[0-9]+)(?:[eE][-+]?[0-9]+)?")
_NOT_FINITE = re.compile(r"[-+]?\.?(?:inf|nan)", re.IGNORECASE)


def _parse_number(text: str) -> int | float | None:
    """Return the number that YAML 1.2 reads, if any: 010 is ten, 1e-3 is a number, and 1:30 is not."""
    if _INTEGER.fullmatch(text):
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
    """One value of a recipe. A file's scalar stays text until its setting says what it is, so YAML guesses no types.

    The methods that read a node take the `name` of its setting, for their errors.
    """

    # A list of nodes, a dict of key to (key's node, value's node), or a scalar.
    content: Any
    # The file and line, or the path through a mapping.
    place: str
    is_unquoted: bool = False
    # Where a scalar starts, if it is a relative path.
    folder: Path = Path()

    def error(self, message: str) -> DataError:
        return DataError(f"{self.place}: {message}")

    def mismatch(self, name: str, expected: str) -> DataError:
        """Return the error for a value that is not what its setting expects."""
        if self.is_null:
            actual = "empty"
        elif self.is_list:
            actual = "a list"
        elif self.is_mapping:
            actual = "a mapping"
        elif "storage_options" in name:
            actual = "a single value"  # it may be a secret
        else:
            actual = f"{self.content!r:.80}"
        hint = " Write a list in square brackets." if actual.startswith("'(") else ""
        return self.error(f"{name} must be {expected}, not {actual}.{hint}")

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
    def is_boolean(self) -> bool:
        return isinstance(self.content, bool) or (self.is_text and self.content.lower() in _BOOLEANS)

    @property
    def is_null(self) -> bool:
        return self.content is None or (self.is_unquoted and self.content in _NULLS)

    @property
    def is_object(self) -> bool:
        """Whether the value is one that only a mapping from Python can hold, such as an array or a transform."""
        return not isinstance(self.content, list | dict | str | Real | None)

    def items(self) -> list[RecipeNode]:
        """Return the items of a list. A lone value is a list of one."""
        return self.content if self.is_list else [self]

    def pairs(self, name: str) -> list[tuple[RecipeNode, RecipeNode]]:
        """Return the keys and values of a mapping. A null is an empty one."""
        if self.is_null:
            return []
        if not self.is_mapping:
            raise self.mismatch(name, "a mapping")
        return list(self.content.values())

    def entries(self, name: str, known: Collection[str], what: str = "key") -> dict[str, RecipeNode]:
        """Return the values of a mapping whose keys must be among `known`."""
        return {key.choice(f"{what} in {name}:", known): value for key, value in self.pairs(name)}

    def choice(self, what: str, known: Collection[str]) -> str:
        """Return text that must be among `known`."""
        text = self.text("A name")
        if text not in known:
            raise self.error(unknown(what, text[:200], known))
        return text

    def text(self, name: str) -> str:
        if isinstance(self.content, bool):
            raise self.error(f"{name} must be text, not {self.content}. Quote it, if a YAML reader made it of a word.")
        if not isinstance(self.content, str | Integral) or (self.is_unquoted and not self.content):
            raise self.mismatch(name, "text")
        return str(self.content)

    def path(self, name: str) -> Path:
        """Return a local path, which starts at the recipe's folder."""
        return self.folder / Path(self.text(name)).expanduser()

    def boolean(self, name: str, words: Collection[str] = ()) -> bool | str:
        """Return True, False or one of `words`."""
        if isinstance(self.content, bool) or (isinstance(self.content, str) and self.content in words):
            return self.content
        if self.is_boolean:
            return _BOOLEANS[self.content.lower()]
        if self.is_text and not self.is_null:
            raise self.error(unknown(f"value for {name}:", self.content[:200], ["true", "false", *words]))
        raise self.mismatch(name, "true or false")

    def number(self, name: str) -> float:
        value = _parse_number(self.content) if self.is_text else self.content
        if isinstance(value, bool) or not isinstance(value, Real):
            raise self.mismatch(name, "a number")
        return cast(float, value)

    def integer(self, name: str, least: int | None = 0) -> int:
        value = self.number(name)
        too_small = least is not None and value < least
        if value % 1 != 0 or too_small or (isinstance(value, float) and abs(value) > _EXACT_IN_FLOAT):
            raise self.mismatch(name, "a whole number" if least is None else f"a whole number of at least {least}")
        return int(value)

    def number_or_text(self, name: str) -> float | str:
        """Return a number if the value looks like one and has no quotes, and otherwise text."""
        if isinstance(self.content, str) and not (self.is_unquoted and _parse_number(self.content) is not None):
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
    entries = node.entries(name, readers)
    for key, value in entries.items():
        if value.is_unquoted and not value.content:
            raise value.error(f"{key} has no value. Give it one, or write null for the default.")
    return {key: read_value(value, key, readers[key]) for key, value in entries.items() if not value.is_null}
