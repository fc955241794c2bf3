"""Says what `open` left out of a source, or how else it could be read, with the arguments that settle it."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

from batchwell.errors import DataError
from batchwell.io.urls import without_secrets

# A choice has keyword arguments of `open`, and says what they would give. They are added to the user's own, where None
# takes one away. A choice with the key "source" opens something else, and replaces them all.
Choice: TypeAlias = tuple[dict[str, object], str]

MOST_CHOICES = 10


@dataclass(frozen=True)
class Doubt:
    """A doubt says that data was left out, or that a second reading fits. `open` gives it as a LayoutWarning.

    Every one of `choices` opens without this doubt. One of them keeps the present reading.
    """

    # These are whole sentences, the first of which starts in lower case, to follow the source's name.
    cause: str
    choices: Sequence[Choice]
    left_out: bool = False


class Ambiguous(DataError):
    """This error is for a source that can be read in several ways.

    `cause` names the source and says why. Each of `choices` holds keyword arguments of `open` that settle it.
    """

    def __init__(self, message: str, choices: Sequence[dict[str, object]] = (), cause: str = "") -> None:
        super().__init__(message)
        self.choices, self.cause = list(choices), cause or message


def settled(arguments: Mapping[str, object], choice: Mapping[str, object]) -> dict[str, object]:
    """Return all the arguments of `open`, "source" among them, once `choice` is made."""
    merged = dict(choice) if "source" in choice else {**arguments, **choice}
    return {name: value for name, value in merged.items() if value is not None}


def plain(value: Any) -> Any:
    """Return arguments of `open` with text for paths and lists for tuples, as they are shown."""
    if isinstance(value, Mapping):
        return {key: plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(plain, value))
    return os.fspath(value) if isinstance(value, os.PathLike) else value


def spell(arguments: Mapping[str, object]) -> str:
    """Spell arguments of `open` as Python. If "source" is among them, spell the whole call. Secrets are left out."""
    arguments = without_secrets(arguments)
    words = [f"{name}={plain(value)!r}" for name, value in arguments.items() if name != "source"]
    if "source" not in arguments:
        return ", ".join(words)
    return f"bw.open({', '.join([repr(plain(arguments['source'])), *words])})"


def offer(cause: str, choices: Sequence[Choice]) -> str:
    """Return a message with a line to paste for each choice."""
    if not choices:
        return cause
    lines = [f"{cause} Pass one of these, or your own:"]
    lines += [f"    {spell(arguments)}  # {result}" for arguments, result in choices[:MOST_CHOICES]]
    if len(choices) > MOST_CHOICES:
        lines.append(f"    and {len(choices) - MOST_CHOICES:,} more")
    return "\n".join(lines)


def ambiguous(where: str, cause: str, choices: Sequence[Choice]) -> Ambiguous:
    """Return the error that offers `choices`."""
    cause = f"{where}: {cause}"
    return Ambiguous(offer(cause, choices), [arguments for arguments, _ in choices[:MOST_CHOICES]], cause)
