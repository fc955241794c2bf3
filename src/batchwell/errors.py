"""Defines the package's exceptions, and the wording that their messages share."""

from __future__ import annotations

import contextlib
import difflib
import math
import operator
import re
from collections.abc import Callable, Iterable, Iterator
from typing import Any, SupportsInt


class DataError(ValueError):
    """The data is bad or ambiguous. The message names the file, the row or line, the cause and the fix."""


class RowError(DataError):
    """A transform has met a bad row. It knows only the row's number, so the loader adds where that is stored."""

    def __init__(self, row: SupportsInt, cause: str, field: object = None) -> None:
        super().__init__(row, cause, field)
        self.row, self.field = int(row), field

    def __str__(self) -> str:
        return f"Row {self.row}: {self.args[1]}"


class LayoutWarning(UserWarning):
    """Counts the rows that an argument such as `missing="drop"` left out."""


class UnknownField(ValueError):
    """A loader's transforms or output name a field, `name`, that the data lacks."""

    def __init__(self, message: str, name: object = None) -> None:
        super().__init__(message)
        self.name = name


@contextlib.contextmanager
def as_data_error(kinds: tuple[type[Exception], ...], message: Callable[[Exception], str]) -> Iterator[None]:
    """Turn an error of these kinds into a DataError with its `message`. A DataError passes as it is."""
    try:
        yield
    except DataError:
        raise
    except kinds as error:
        raise DataError(message(error)) from error


def listing(names: Iterable[object], most: int = 12) -> str:
    """Quote names for a message, cutting a long list short."""
    names = list(names)
    shown = ", ".join(map(repr, names[:most])) or "none"
    return shown if len(names) <= most else f"{shown} and {len(names) - most:,} more"


def first_and_count(first: object, count: int) -> str:
    """Name `count` sources by the first, as in "a.h5 and 3 more"."""
    return f"{first} and {count - 1:,} more" if count > 1 else str(first)


def unknown(what: str, name: object, choices: Iterable[object]) -> str:
    """Say that `name` is not one of `choices`, and which of them is nearest."""
    choices = list(choices)
    close = difflib.get_close_matches(str(name), list(map(str, choices[:10_000])), n=1)
    guess = f" Did you mean {close[0]!r}?" if close else ""
    return f"Unknown {what} {name!r}.{guess} The choices are: {listing(choices, 60)}."


def whole_number(name: str, value: Any, least: int = 0) -> int:
    """Check an argument that must be an integer of at least `least`."""
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise TypeError(f"{name} must be a whole number, not {value!r}.")
    if value < least:
        raise ValueError(f"{name} must be at least {least}, not {value}.")
    return operator.index(value)


def parse_bytes(name: str, size: float | str, least: int = 1) -> int:
    """Return the bytes that an argument stands for: a number, or text such as "512MiB" or "2GB"."""
    if not isinstance(size, str):
        return whole_number(name, int(size) if isinstance(size, float) and size.is_integer() else size, least)
    match = re.fullmatch(r"([0-9]+\.?[0-9]*)\s*(?:([kmgt])(i?))?b?", size.strip().lower())
    if not match:
        raise ValueError(f"{name} must be a number of bytes or a size such as '512MiB' or '2GB', not {size!r}.")
    unit = (1024 if match[3] else 1000) ** " kmgt".index(match[2] or " ")
    return whole_number(name, int(float(match[1]) * unit), least)


def size_text(size: float) -> str:
    """Spell a number of bytes, as in `57.2 MiB`."""
    power = min(4, int(math.log2(max(1, size)) // 10))
    return f"{size / 1024**power:,.1f} {' KMGT'[power]}iB" if power else f"{size:,.0f} B"


def printable(text: str) -> str:
    """Spell out whatever is not a visible character, so that a name from a user's file cannot steer a terminal."""
    return "".join(letter if letter.isprintable() else repr(letter)[1:-1] for letter in text)
