"""Words the doubt about what a file of arrays holds beyond its fields."""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass

from batchwell.dataset.doubts import Choice, Doubt
from batchwell.dataset.table import Table
from batchwell.errors import listing
from batchwell.formats.layout.names import NodePath, absolute, parts_of

_CLASS_LIST = re.compile(r"(.*_)?(classes|categories|(class|label|category|target)_?(names|list))", re.IGNORECASE)
_MOST_OFFERED = 40


def is_metadata(path: NodePath, shape: tuple[int, ...]) -> bool:
    """Tell whether an array is one value, no value or the names of classes, of which no one need be told."""
    return math.prod(shape) <= 1 or (math.prod(shape) == max(shape) and _CLASS_LIST.fullmatch(path[-1]) is not None)


def left_out_cause(names: Sequence[str]) -> str:
    """Return the sentence that names what is left out."""
    return f"{listing(names)} {'is' if len(names) == 1 else 'are'} left out."


def present_reading(tables: Mapping[str | None, Table]) -> list[Choice]:
    """Return the `fields` that give these tables again. Splits whose fields differ each need their own."""
    tables = {None: tables[None]} if None in tables else tables
    sound = {split: list(table.columns) for split, table in tables.items() if not table.problem}
    if len(sound) == len(tables) and len(set(map(frozenset, sound.values()))) == 1:
        return [({"fields": next(iter(sound.values()))}, "as it is read now")]
    return [({"split": split, "fields": names}, "as it is read now") for split, names in sound.items()]


def reading_instead(
    arrays: Iterable[tuple[NodePath, int]], spell: Callable[[NodePath], str], has_splits: bool
) -> list[Choice]:
    """Return a choice for each set of `arrays`, which are paths with their lengths, that match in length."""
    by_length: dict[int, list[NodePath]] = {}
    for path, length in arrays:
        by_length.setdefault(length, []).append(path)
    no_split: dict[str, object] = {"split": None} if has_splits else {}
    return [
        ({"fields": {"/".join(path): spell(path) for path in paths[:_MOST_OFFERED]}, **no_split}, f"{length:,} rows")
        for length, paths in by_length.items()
    ]


@dataclass(frozen=True)
class Omissions:
    """These are the things that lie beside a file's records or Fuel's sources. The index cache keeps them as JSON."""

    names: list[str]
    lengths: dict[str, int]  # of those that an absolute path reads
    note: str = ""

    def doubts(self, tables: Mapping[str | None, Table], rows: int | None = None) -> list[Doubt]:
        """Return the doubt about these, if any. An array with as many `rows` as there are records can join them."""
        if not self.names:
            return []
        choices = present_reading(tables)
        paired = {path[1:]: path for path, length in self.lengths.items() if length == rows}
        fields = list(next(iter(tables.values())).columns)
        if paired and len(choices) == 1 and paired.keys().isdisjoint(fields):
            choices.append(
                ({"fields": {name: name for name in fields} | paired}, "with those that have a row for each")
            )
        arrays = ((parts_of(path), length) for path, length in self.lengths.items())
        choices += reading_instead(arrays, absolute, None not in tables)
        return [Doubt(left_out_cause(self.names) + self.note, choices, left_out=True)]
