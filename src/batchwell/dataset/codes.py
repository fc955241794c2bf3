"""Keeps the names of a file's category codes with them, so that files which number them otherwise are not joined."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping, Sequence

from batchwell.dataset.column import Column
from batchwell.dataset.doubts import ambiguous
from batchwell.dataset.views import Conversion, unwrap, with_field
from batchwell.errors import listing


class Coded(Conversion):
    """This has codes whose `names` hold only for their own file, unless the user has `chosen` them."""

    def __init__(self, base: Column, names: Mapping[int, str], *, chosen: bool = False) -> None:
        self.names, self.chosen = dict(sorted(names.items())), chosen
        from_zero = list(self.names) == list(range(len(names)))
        classes = tuple(self.names.values()) if from_zero else None
        super().__init__(base, dataclasses.replace(base.field, classes=classes))


def coded(column: Column) -> Coded | None:
    """Return the codes of which `column` is some rows, if it is that."""
    base = unwrap(column)[0]
    return base if isinstance(base, Coded) else None


def _first_conflict(parts: Sequence[Coded]) -> int | None:
    """Return the place of the first part that gives a code another name, or a name another code."""
    names: dict[int, str] = {}
    codes: dict[str, int] = {}
    for place, part in enumerate(parts):
        for code, name in part.names.items():
            if names.setdefault(code, name) != name or codes.setdefault(name, code) != code:
                return place
    return None


def with_shared_codes(columns: Mapping[str, list[Column]], places: Sequence[str]) -> dict[str, list[Column]]:
    """Prepare each field's parts for a join, or raise if their codes disagree. A part may lack the last classes."""
    shared = dict(columns)
    classes: dict[str, list[str]] = {}
    where = cause = ""
    for name, own in columns.items():
        parts = [part for part in map(coded, own) if part is not None]
        if len(parts) < len(own):
            if parts and not any(column.field.classes for column in own if coded(column) is None):
                # Beside plain numbers the codes are numbers too.
                shared[name] = [with_field(one, dataclasses.replace(one.field, classes=None)) for one in own]
            continue
        place = _first_conflict(parts)
        if place is not None or parts[0].chosen:
            classes[name] = list(dict.fromkeys(one for part in parts for one in part.names.values()))
        if place is None:
            most = max((column.field.classes or () for column in own), key=len) or None
            shared[name] = [with_field(column, dataclasses.replace(column.field, classes=most)) for column in own]
        elif not cause:
            where = places[place]
            cause = (
                f"the field {name!r} has the classes {listing(parts[place].names.values())}, but "
                f"{listing(parts[0].names.values())} before, and their codes disagree. Open each with the same classes."
            )
    if cause:
        raise ambiguous(where, cause, [({"classes": classes}, "the same code for each name in every file")])
    return shared
