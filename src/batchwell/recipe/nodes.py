"""A recipe's values with their places, and how each is read as what its setting means."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from numbers import Integral, Real
from typing import Any, TypeAlias

from batchwell.errors import DataError, unknown

_FLAGS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}
_NULLS = ("", "~", "null", "Null", "NULL")
_EXACT_IN_FLOAT = 2**53
_DIGITS = r"[0-9]{1,40}(?:_[0-9]{1,40}){0,40}"
_WHOLE = re.compile(rf"[-+]?{_DIGITS}")
_IN_OTHER_BASE = re.compile(r"0x[0-9a-fA-F]{1,40}|0o[0-7]{1,40}")
_DECIMAL = re.compile(rf"[-+]?(?:{_DIGITS}(?:\.[0-9]*)?|\.[0-9]+)(?:[eE][-+]?[0-9]+)?")
_NOT_FINITE = re.compile(r"[-+]?\.?(?:inf|nan)", re.IGNORECASE)


def spelt_number(text: str) -> int | float | None:
    """As YAML 1.2 reads it: 010 is ten, 1e-3 is a number, and 1:30 is not."""
    if _WHOLE.fullmatch(text):
        return int(text)
    if _IN_OTHER_BASE.fullmatch(text):
        return int(text, 0)
    if _NOT_FINITE.fullmatch(text):
        return float(text.replace(".", ""))
    if not _DECIMAL.fullmatch(text):
        return None
    value = float(text)
    # So that 1e5 can be a count.
    return int(value) if "." not in text and value.is_integer() and abs(value) <= _EXACT_IN_FLOAT else value


@contextlib.contextmanager
def blaming(place: str) -> Iterator[None]:
    """Put a place in the recipe before the message of a bad setting."""
    try:
        yield
    except (TypeError, ValueError, IndexError, OverflowError) as error:
        raise DataError(f"{place}: {error}") from error


@dataclass(frozen=True)
class Node:
    """One value. A scalar from a file stays text until its setting says what it is, so YAML guesses no types."""

    # A list of nodes, a dict of key to (key's node, value's node), or a scalar.
    content: Any
    place: str
    # Whether it is a scalar written without quotes.
    bare: bool = False

    def error(self, message: str) -> DataError:
        return DataError(f"{self.place}: {message}")

    def mismatch(self, name: str, expected: str) -> DataError:
        found = "a list" if self.is_list else "a mapping" if self.is_mapping else f"{self.content!r:.80}"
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
    def is_null(self) -> bool:
        return self.content is None or (self.bare and self.content in _NULLS)

    @property
    def is_object(self) -> bool:
        """Whether it is something that only Python can put in a mapping, such as an array or a transform."""
        return not isinstance(self.content, list | dict | str | Real | None)

    def items(self) -> list[Node]:
        """A lone value is a list of one."""
        return self.content if self.is_list else [self]

    def pairs(self, name: str) -> list[tuple[Node, Node]]:
        if self.is_null:
            return []
        if not self.is_mapping:
            raise self.mismatch(name, "a mapping")
        return list(self.content.values())

    def entries(self, name: str, known: Collection[str], what: str = "key") -> dict[str, Node]:
        """A mapping whose keys must be among `known`."""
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

    def flag(self, name: str, words: Collection[str] = ()) -> Any:
        """True, False or one of `words`."""
        if isinstance(self.content, bool) or (self.is_text and self.content in words):
            return self.content
        if self.is_text and self.content.lower() in _FLAGS:
            return _FLAGS[self.content.lower()]
        if self.is_text and not self.is_null:
            raise self.error(unknown(f"value for {name}:", self.content[:200], ["true", "false", *words]))
        raise self.mismatch(name, "true or false")

    def number(self, name: str) -> Any:
        value = spelt_number(self.content) if self.is_text else self.content
        if isinstance(value, bool) or not isinstance(value, Real):
            raise self.mismatch(name, "a number")
        return value

    def whole(self, name: str, least: int = 0) -> int:
        value = self.number(name)
        if value % 1 != 0 or value < least or (isinstance(value, float) and value > _EXACT_IN_FLOAT):
            raise self.mismatch(name, f"a whole number of at least {least}")
        return int(value)

    def number_or_text(self, name: str) -> Any:
        """For the few settings that take either. Quotes make it text."""
        if self.is_text and not (self.bare and spelt_number(self.content) is not None):
            return self.content
        return self.number(name)


# Reads a setting, given its node and its name.
Reader: TypeAlias = Callable[[Node, str], Any]


def read_value(node: Node, name: str, reader: Reader) -> Any:
    """Objects from Python are left for their receiver to check."""
    return node.content if node.is_object else reader(node, name)


def one_or_list(reader: Reader) -> Reader:
    """Reads a value, or lists of them as tuples."""

    def read(node: Node, name: str) -> Any:
        return tuple(read(item, name) for item in node.content) if node.is_list else read_value(node, name, reader)

    return read
