"""Looks over a table's labels for lost meaning: a blank that passes for -1, or a slip that makes a class."""

from __future__ import annotations

import functools
import unicodedata
from collections.abc import Mapping, Sequence

import numpy as np

from batchwell.dataset.column import Column
from batchwell.dataset.doubts import Choice, Doubt
from batchwell.dataset.field import Field
from batchwell.dataset.memory import LabelsWithBlanks, MemoryColumn
from batchwell.errors import listing
from batchwell.formats.columns.labels import BLANK, MOST_CLASSES, Classes, is_integer, is_missing, parse_integer
from batchwell.formats.tables.cells import Cells, CellTable

# A finding is present, absent, uncertain or blank.
_FINDINGS = {1, 0, -1, None}
# A column with more names than this is likelier to be free text than labels.
_MOST_CLASSES_REVIEWED = 100


def classes_choice(classes: Mapping[str, Classes | int]) -> dict[str, object]:
    """Return the shortest `classes=` that gives these classes by column."""

    def spelt(some: Classes | int) -> int | list[str]:
        if isinstance(some, int):
            return some
        return len(some) if some == tuple(map(str, range(len(some)))) else list(some)

    return {"classes": {name: spelt(some) for name, some in classes.items()} or None}


def _codes(cells: Cells) -> set[int | None]:
    """Return the values of a column of whole numbers, with None for a blank. Any other column has none."""
    found: set[int | None] = set()
    for text in cells.distinct:
        value = parse_integer(text.replace("\u2212", "-").replace(",", "."))
        if value is None and not is_missing(text):
            return set()
        found.add(value)
    return found


def _slip(column: LabelsWithBlanks, classes: Classes) -> str | None:
    """Say which of a column's classes looks like a slip of the hand, if any does."""
    words = [name for name in classes if not is_integer(name)]
    if len(words) == 1 and len(classes) > 2 and not any(len(name) > 1 and name[0] == "0" for name in classes):
        is_rare = np.mean(np.asarray(column.values) == classes.index(words[0])) < 0.1
        if is_rare or any(map(str.isdigit, words[0])):
            return f"has {words[0]!r} among numbers, so all are read as names, and numbered afresh"
    seen: dict[str, str] = {}
    for name in words:
        key = unicodedata.normalize("NFKC", name).casefold().rstrip(".")
        # Single letters differ by case in any set of characters.
        if len(key) > 1 and seen.setdefault(key, name) != name:
            return f"has both {seen[key]!r} and {name!r}, which are read as two classes"
    return None


class LabelReview:
    """This reviews the fields that were made from `table`, with the options `text` and `classes`."""

    def __init__(self, table: CellTable, text: Sequence[str], classes: Mapping[str, Classes]) -> None:
        self._table, self._text, self._classes = table, text, classes

    @functools.cached_property
    def _codes(self) -> dict[str, set[int | None]]:
        # Columns that fields= leaves out count too, so that it does not change the others' values.
        return {name: _codes(cells) for name, cells in self._table.columns.items() if name not in self._text}

    def _labels(self, columns: Mapping[str, Column]) -> dict[str, LabelsWithBlanks]:
        found = {name: one for name, one in columns.items() if isinstance(one, LabelsWithBlanks)}
        return {name: one for name, one in found.items() if not one.field.shape and name in self._table.columns}

    def findings_with_nan(self, columns: Mapping[str, Column]) -> dict[str, Column]:
        """Return the columns of 0, 1 and blanks with NaN for a blank, if another like them has it to keep -1 apart."""
        blanked = {name: one for name, one in self._labels(columns).items() if one.field.classes is None}
        if not blanked or not any({BLANK, None} <= found <= _FINDINGS for found in self._codes.values()):
            return {}
        values = {name: np.asarray(one.values) for name, one in blanked.items() if self._codes[name] <= _FINDINGS}
        field = Field(np.dtype(np.float64), ())
        return {
            name: MemoryColumn(np.where(some == BLANK, np.nan, some), field, blanked[name].fingerprint())
            for name, some in values.items()
        }

    def doubts(self, columns: Mapping[str, Column]) -> list[Doubt]:
        """Return the doubts about the labels among `columns`."""
        labels = self._labels(columns)
        found = [self._blank_beside_minus_one(labels), self._slips(labels)]
        found += [self._blank_and_minus_one(name, one) for name, one in labels.items() if name in self._classes]
        return [doubt for doubt in found if doubt]

    def _blank_beside_minus_one(self, labels: Mapping[str, LabelsWithBlanks]) -> Doubt | None:
        blanked = {name: np.asarray(one.values) for name, one in labels.items() if one.field.classes is None}
        if not blanked:
            return None
        # Where -1 is a column's only negative number it is a code, and no measurement.
        coded = [name for name, found in self._codes.items() if {n for n in found if n and n < 0} == {BLANK}]
        if not coded:
            return None
        name, values = next(iter(blanked.items()))
        first = self._table.columns[name].line(int(np.argmax(values == BLANK)))
        counts = {name: max(1, int(values.max()) + 1) for name, values in blanked.items()}
        choices: list[Choice] = [({"text": [*self._text, *blanked]}, "keeps the cells as written")]
        if max(counts.values()) <= MOST_CLASSES:
            choices.insert(0, (classes_choice({**self._classes, **counts}), "keeps the values, with -1 for no label"))
        cause = (
            f"the blanks in {listing(blanked)} (first: {first}) are read as -1, a value of its own in {listing(coded)}."
        )
        return Doubt(cause, choices)

    def _blank_and_minus_one(self, name: str, column: LabelsWithBlanks) -> Doubt | None:
        cells, own = self._table.columns[name], self._classes[name]
        written = {cells.values[row] for row in np.flatnonzero(np.asarray(column.values) == BLANK).tolist()}
        if len(set(map(is_missing, written))) < 2:
            return None
        others = {other: some for other, some in self._classes.items() if other != name}
        choices: list[Choice] = [(classes_choice(others), "reads the numbers, with NaN for a blank")]
        if all(map(str.isdigit, own)):
            choices.append((classes_choice({**others, name: (*own, "-1")}), "makes -1 the last class"))
        return Doubt(f"{name!r} has both blanks and -1, and with classes= both are read as -1.", choices)

    def _slips(self, labels: Mapping[str, LabelsWithBlanks]) -> Doubt | None:
        causes, found = [], {}
        for name, column in labels.items():
            classes = column.field.classes or ()
            is_given = name in self._classes or self._table.columns[name].typed is not None
            if not is_given and len(classes) <= _MOST_CLASSES_REVIEWED and (slip := _slip(column, classes)):
                causes.append(f"{name!r} {slip}")
                found[name] = classes
        choices: list[Choice] = [
            (classes_choice({**self._classes, **found}), "keeps these classes"),
            ({"text": [*self._text, *found]}, "keeps the cells as written"),
        ]
        return Doubt(f"{'; '.join(causes)}. If that is a slip, correct the cells.", choices) if causes else None
