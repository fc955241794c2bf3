"""The error for a source that can be read in more than one way."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, TypeAlias

from batchwell.errors import DataError

# Keyword arguments of `open`, and what they would give.
Choice: TypeAlias = tuple[dict[str, Any], str]

MOST_CHOICES = 10


class Ambiguous(DataError):
    """Each of `choices` holds keyword arguments of `open` that settle it. The message spells them out."""

    def __init__(self, message: str, choices: Sequence[dict[str, Any]] = ()) -> None:
        super().__init__(message)
        self.choices = list(choices)


def offer(cause: str, choices: Sequence[Choice]) -> str:
    """A message with a line to paste for each choice."""
    lines = [f"{cause} Pass one of these, or your own:"]
    for arguments, result in choices[:MOST_CHOICES]:
        lines.append("    " + ", ".join(f"{name}={value!r}" for name, value in arguments.items()) + f"  # {result}")
    if len(choices) > MOST_CHOICES:
        lines.append(f"    and {len(choices) - MOST_CHOICES:,} more")
    return "\n".join(lines)


def ambiguous(where: str, cause: str, choices: Sequence[Choice]) -> Ambiguous:
    return Ambiguous(f"{where}: {offer(cause, choices)}", [arguments for arguments, _ in choices[:MOST_CHOICES]])
