"""The label rules: numbers keep their values, names become indices into `classes`, and a blank is -1."""

from __future__ import annotations

import operator
import unicodedata
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Mapping, Set
from typing import Any

import numpy as np

from batchwell._native.arrays import Array
from batchwell.dataset.column import Column
from batchwell.dataset.field import Field
from batchwell.dataset.memory import MemoryColumn
from batchwell.errors import DataError, listing, unknown
from batchwell.formats.shared.cells import Cells
from batchwell.formats.shared.numbers import is_missing, whole_number

MOST_CLASSES = 1 << 22
BLANK = -1

Classes = tuple[str, ...]
TRUTHS = {"false": 0, "true": 1}


def class_name(text: str) -> str:
    """One spelling for names that look the same, whatever their spaces and the coding of their accents."""
    return " ".join(unicodedata.normalize("NFC", text).split())


def parse_classes(given: Any) -> Classes:
    """A list of names, or a count, which stands for the names "0", "1" and so on."""
    if isinstance(given, int | np.integer) and not isinstance(given, bool):
        if not 0 < given <= MOST_CLASSES:
            raise ValueError(f"The number of classes must be from 1 to {MOST_CLASSES:,}, not {given}.")
        return tuple(map(str, range(operator.index(given))))
    if isinstance(given, str | bytes | Mapping | Set) or not isinstance(given, Iterable):
        raise TypeError(f"classes must be a list of names, a count, or a mapping of column to either, not {given!r}.")
    classes = tuple(map(str, given))
    repeated = [name for name, count in Counter(map(class_name, classes)).items() if count > 1 or not name]
    if repeated or not classes:
        raise ValueError(f"classes must hold one or more names, none blank or repeated (here: {listing(repeated)}).")
    return classes


def number_labels(
    texts: list[str], classes: Classes | None, error: Callable[[str, str], Exception]
) -> tuple[list[int], Classes]:
    """The index of each name in `classes`, which by default are the sorted names."""
    names = list(map(class_name, texts))
    if classes is None:
        classes = tuple(sorted(set(names) - {""}))
        places = dict(zip(classes, range(len(classes)), strict=True))
    else:
        places = {class_name(name): place for place, name in enumerate(classes)}
    places[""] = BLANK
    if not all(name in places for name in names):
        _add_numbers(places, names, len(classes))
    for text, name in zip(texts, names, strict=True):
        if name not in places:
            raise error(text, f"is not one of the {len(classes):,} classes: {listing(classes)}. Add it to classes=.")
    return [places[name] for name in names], classes


def _add_numbers(places: dict[str, int], names: list[str], count: int) -> None:
    """Let 07 and 7.0 stand for the class "7" or, if all the labels are numbers and no class is, for the eighth."""
    numbers = {name: BLANK if is_missing(name) else whole_number(name) for name in names if name}
    if all(map(is_missing, numbers)):
        return
    by_value = {value: place for name, place in places.items() if (value := whole_number(name)) is not None}
    if not by_value and None not in numbers.values():
        by_value = dict(zip(range(count), range(count), strict=True))
    if by_value:
        by_value.setdefault(BLANK, BLANK)
    for name, value in numbers.items():
        if value in by_value:
            places.setdefault(name, by_value[value])


def label_column(cells: Cells, numbers: Array | None, classes: Classes | None) -> Column:
    """`numbers` are the values of `cells.distinct`, if they are numbers."""
    if numbers is not None:
        values = numbers
    elif not any(cells.distinct) and classes is None:
        values = np.array([BLANK], np.int64)
    elif classes is None and all(not text or text.lower() in TRUTHS for text in cells.distinct):
        # Both classes, so that True is 1 even in a table that has no False.
        classes = ("False", "True")
        values = np.array([TRUTHS.get(text.lower(), BLANK) for text in cells.distinct], np.int64)
    else:
        labels, classes = number_labels(cells.distinct, classes, cells.error)
        values = np.array(labels, np.int64)
    return MemoryColumn(values[cells.codes()], Field(values.dtype, (), classes=classes))


def is_integer(text: str) -> bool:
    return text.isascii() and text.removeprefix("-").isdigit()


def whole_labels(texts: list[str], error: Callable[[str, str], Exception]) -> list[int] | None:
    """The values of folder names or tags, if all are whole numbers."""
    seen: dict[int, str] = {}
    if not any(texts) or not all(map(is_integer, filter(None, texts))):
        return None
    values = []
    for text in texts:
        value = whole_number(text) if text else BLANK
        if value is None:
            raise error(text, "is too large to keep its value. Name the classes with classes=[...].")
        if seen.setdefault(value, text) != text:
            raise error(text, f"is the same number as {seen[value]!r}. Spell them alike, or pass classes=[...].")
        values.append(value)
    return values


def folder_labels(cells: Cells, classes: Classes | None) -> tuple[Array, Classes | None]:
    """The label of each cell, where each is the name of a folder."""
    labels = whole_labels(cells.distinct, cells.error) if classes is None else None
    if labels is None:
        labels, classes = number_labels(cells.distinct, classes, cells.error)
    return np.array(labels, np.int64)[cells.codes()], classes


def check_name(name: Any, option: str, choices: Collection[str], source: str) -> str:
    """The column that an option names, in any case."""
    # A DataFrame's columns may be numbered.
    name = str(name) if type(name) is int else name
    if not isinstance(name, str):
        raise TypeError(f"{option} takes the names of columns, not {name!r}.")
    found = [name] if name in choices else [choice for choice in choices if choice.casefold() == name.casefold()]
    if len(found) != 1:
        raise DataError(f"{source}: {unknown(f'column in {option}=:', name, choices)}")
    return found[0]
