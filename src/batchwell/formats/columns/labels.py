"""Holds the label rules: numbers keep their values, names become indices into `classes`, and a blank is -1."""

from __future__ import annotations

import operator
import re
import unicodedata
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Mapping, Set
from typing import Any, TypeAlias

import numpy as np

from batchwell._native.arrays import Rows
from batchwell.dataset.column import Column
from batchwell.dataset.field import Field
from batchwell.dataset.memory import LabelsWithBlanks, MemoryColumn
from batchwell.errors import DataError, listing, unknown

MOST_CLASSES = 1 << 22
BLANK = -1

# These stand for a blank only among numbers. Among names, NA is a name.
MISSING_MARKS = frozenset({"", "?", "na", "n/a", "#n/a", "nan", "<na>", "null", "none"})

Classes: TypeAlias = tuple[str, ...]
# Makes the error about a label, from its text and the rest of a sentence of which it is the subject.
LabelError: TypeAlias = Callable[[str, str], Exception]


def class_name(text: str) -> str:
    """Return one spelling for names that look the same, whatever their spaces and the coding of their accents."""
    return " ".join(unicodedata.normalize("NFC", text).split())


def spelling_key(name: str) -> str:
    """Return what two names share if they differ only in case, in width or in a last full stop."""
    return unicodedata.normalize("NFKC", name).casefold().removesuffix(".") or name


def parse_classes(option: object) -> Classes:
    """Check a list of names, or a count, which stands for the names "0", "1" and so on."""
    if isinstance(option, int | np.integer) and not isinstance(option, bool):
        if not 0 < option <= MOST_CLASSES:
            raise ValueError(f"The number of classes must be from 1 to {MOST_CLASSES:,}, not {option}.")
        return tuple(map(str, range(operator.index(option))))
    if isinstance(option, str | bytes | Mapping | Set) or not isinstance(option, Iterable):
        raise TypeError(f"classes must be a list of names, a count, or a mapping of column to either, not {option!r}.")
    classes = tuple(map(str, option))
    repeated = [name for name, count in Counter(map(class_name, classes)).items() if count > 1 or not name]
    if repeated or not classes:
        raise ValueError(f"classes must hold one or more names, none blank or repeated (here: {listing(repeated)}).")
    return classes


def class_indices(texts: list[str], classes: Classes | None, error: LabelError) -> tuple[list[int], Classes]:
    """Return the index of each name in `classes`, and those classes, which by default are the sorted names."""
    names = list(map(class_name, texts))
    if classes is None:
        classes = tuple(sorted(set(names) - {""}))
        places = dict(zip(classes, range(len(classes)), strict=True))
    else:
        places = {class_name(name): place for place, name in enumerate(classes)}
    places[""] = BLANK
    if not all(name in places for name in names):
        _add_spellings(places, names)
        _add_numbers(places, names, len(classes))
    for text, name in zip(texts, names, strict=True):
        if name not in places:
            raise error(text, f"is not one of the {len(classes):,} classes: {listing(classes)}. Add it to classes=.")
    return [places[name] for name in names], classes


def _add_spellings(places: dict[str, int], names: list[str]) -> None:
    """Let "Cat" and "cat." stand for the class "cat", unless another class is as like them, and NA for a blank."""
    counts = Counter(map(spelling_key, places))
    by_key = {spelling_key(name): place for name, place in places.items() if counts[spelling_key(name)] == 1}
    for name in names:
        if spelling_key(name) in by_key or is_missing(name):
            places.setdefault(name, by_key.get(spelling_key(name), BLANK))


def _add_numbers(places: dict[str, int], names: list[str], count: int) -> None:
    """Let 07 and 7.0 stand for the class "7" or, if all the labels are numbers and no class is, for the eighth."""
    numbers = {name: BLANK if is_missing(name) else parse_integer(name) for name in names if name}
    if all(map(is_missing, numbers)):
        return
    by_value = {value: place for name, place in places.items() if (value := parse_integer(name)) is not None}
    if not by_value and None not in numbers.values():
        by_value = dict(zip(range(count), range(count), strict=True))
    if by_value:
        by_value.setdefault(BLANK, BLANK)
    for name, value in numbers.items():
        if value in by_value:
            places.setdefault(name, by_value[value])


def is_integer(text: str) -> bool:
    """Tell whether `text` is only digits, after an optional minus sign."""
    return text.isascii() and text.removeprefix("-").isdigit()


def _whole_labels(texts: list[str], error: LabelError) -> list[int] | None:
    """Return the values of folder names or tags if all are whole numbers, and otherwise None."""
    seen: dict[int, str] = {}
    if not any(texts) or not all(map(is_integer, filter(None, texts))):
        return None
    values = []
    for text in texts:
        value = parse_integer(text) if text else BLANK
        if value is None:
            raise error(text, "is too large to keep its value. Name the classes with classes=[...].")
        if seen.setdefault(value, text) != text:
            raise error(text, f"is the same number as {seen[value]!r}. Spell them alike, or pass classes=[...].")
        values.append(value)
    return values


def folder_labels(names: list[str], codes: Rows, classes: Classes | None, error: LabelError) -> Column:
    """Return a column of labels whose row `i` lies in the folder called `names[codes[i]]`."""
    labels = _whole_labels(names, error) if classes is None else None
    if labels is None:
        labels, classes = class_indices(names, classes, error)
    column_type = LabelsWithBlanks if "" in names else MemoryColumn
    return column_type(np.array(labels, np.int64)[codes], Field(np.dtype(np.int64), (), classes=classes))


def column_named(name: object, option: str, choices: Collection[str], source: str) -> str:
    """Return the one of `choices` that an option names, in any case."""
    # A DataFrame's columns may be numbered.
    name = str(name) if type(name) is int else name
    if not isinstance(name, str):
        raise TypeError(f"{option} takes the names of columns, not {name!r}.")
    matches = [name] if name in choices else [choice for choice in choices if choice.casefold() == name.casefold()]
    if len(matches) != 1:
        raise DataError(f"{source}: {unknown(f'column in {option}=:', name, choices)}")
    return matches[0]


def columns_named(names: object, option: str, choices: Collection[str], source: str) -> list[str]:
    """Return those of `choices` that an option names, which may be one name or several."""
    if names is None:
        return []
    listed = names if isinstance(names, Iterable) and not isinstance(names, str) else [names]
    return [column_named(name, option, choices, source) for name in listed]


def classes_by_column(option: Mapping[Any, object], choices: Collection[str], source: str) -> dict[str, Classes]:
    """Check a value of `classes=` that maps some of `choices` to their classes."""
    return {column_named(name, "classes", choices, source): parse_classes(value) for name, value in option.items()}


def parse_integer(text: str) -> int | None:
    """Return the value of "7", "007" or "7.0". Return None for other text, or if it does not fit in 64 bits."""
    match = re.fullmatch(r"([-+]?)0*([0-9]{1,18})(?:\.0*)?", text) if len(text) < 64 else None
    return int(match[1] + match[2]) if match else None


def is_missing(text: str) -> bool:
    """Tell whether `text` stands for a blank in a column of numbers."""
    return text.lower() in MISSING_MARKS
