"""Defines the one error with which `open` refuses a source whose meaning is unclear."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

from batchwell.errors import DataError
from batchwell.io.urls import without_secrets

# Keyword arguments of `open`, and a few words on what they give. They are added to the user's own arguments, where
# None takes one away. A choice with the key "source" opens something else, and replaces them all.
Choice: TypeAlias = tuple[dict[str, object], str]

MOST_CHOICES = 8


class Refusal(DataError):
    """A source can be read in several ways, or only by leaving out something that belongs to its samples.

    A format says what is unclear and lists the general ways to settle it, with real names where it has them at hand.
    It never tries other readings to compose that list. `open` adds the outline of the source.

    Args:
        where: The file or folder, and any line or row in it.
        cause: Whole sentences, the first of which starts in lower case.
        choices: The ways to settle it.
    """

    def __init__(self, where: str, cause: str, choices: Sequence[Choice] = ()) -> None:
        super().__init__(where, cause, choices)
        self.where, self.cause, self.choices = where, cause, list(choices[:MOST_CHOICES])
        self.outline: list[str] = []

    def __str__(self) -> str:
        lines = [f"{self.where}: {self.cause}"]
        if self.outline:
            lines += ["It holds:", *(f"    {line}" for line in self.outline)]
        if self.choices:
            lines.append("Pass one of these, or your own:")
            lines += [f"    {as_python(arguments)}  # {result}" for arguments, result in self.choices]
        return "\n".join(lines)


def with_choice(arguments: Mapping[str, object], choice: Mapping[str, object]) -> dict[str, object]:
    """Return all the arguments of `open`, "source" among them, once `choice` is made."""
    merged = dict(choice) if "source" in choice else {**arguments, **choice}
    return {name: value for name, value in merged.items() if value is not None}


def as_plain_data(value: Any) -> Any:
    """Return arguments of `open` with text for paths and lists for tuples, as they are shown."""
    if isinstance(value, Mapping):
        return {key: as_plain_data(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(as_plain_data, value))
    return os.fspath(value) if isinstance(value, os.PathLike) else value


def as_python(arguments: Mapping[str, object]) -> str:
    """Spell arguments of `open` as Python, without secrets. If "source" is among them, spell the whole call."""
    arguments = without_secrets(arguments)
    words = [f"{name}={as_plain_data(value)!r}" for name, value in arguments.items() if name != "source"]
    if "source" not in arguments:
        return ", ".join(words)
    return f"bw.open({', '.join([repr(as_plain_data(arguments['source'])), *words])})"
