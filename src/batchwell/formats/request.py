"""What the user asked `open` for, as a format sees it."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import Any

from batchwell.errors import unknown


@dataclass(frozen=True)
class Request:
    """Names are the source's own, as the user spelt them. `open` renames and orders the fields afterwards."""

    # A format gives a column under each of these names that it has, and may leave out the rest. None asks for all.
    fields: tuple[str, ...] | None = None
    # Letters for each stored axis. A format acts on an "n"; `open` puts the other letters on the Field.
    axes: Mapping[str, str] = field(default_factory=dict)
    kinds: Mapping[str, str] = field(default_factory=dict)
    options: Mapping[str, Any] = field(default_factory=dict)

    def wants(self, name: str) -> bool:
        return self.fields is None or name in self.fields

    def check_options(self, format_name: str, known: Collection[str]) -> None:
        for option in self.options:
            if option not in known:
                raise TypeError(unknown(f"option for the format {format_name!r}:", option, sorted(known)))
