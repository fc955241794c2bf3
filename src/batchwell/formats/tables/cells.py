"""Holds a table's cells as text, and turns a column of them into numbers, labels or multi-hot vectors."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import itertools
import json
import math
import re
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np

from batchwell._native.arrays import Array, Rows, Values
from batchwell._native.hashing import digest
from batchwell.dataset.column import Column, Storage
from batchwell.dataset.doubts import Doubt
from batchwell.dataset.field import Field
from batchwell.dataset.memory import LabelsWithBlanks, MemoryColumn
from batchwell.errors import DataError, listing
from batchwell.formats.columns.labels import (
    BLANK,
    MOST_CLASSES,
    Classes,
    class_indices,
    class_name,
    is_missing,
    parse_integer,
    whole_labels,
)
from batchwell.io.context import ReadContext

# This is the number of a line or row, and its cells.
NumberedRow: TypeAlias = tuple[int, list[str]]

# The header lies within this many rows that are not blank.
HEAD_ROWS = 50
_MOST_COLUMNS = 1 << 16
_TRUTHS = {"false": 0, "true": 1}
_SHOWN_CHARACTERS = 200

_THING = "image|img|file|photo|picture|pic|frame"
_PATH_HEADING = re.compile(
    rf"(?:# ?)?(?:(?:(?:{_THING})s?[-_. ]?){{1,2}}(?:name|id|path)?|(?:rel(?:ative)?|full)?[-_ ]?path|f?name|id)s?",
    re.IGNORECASE,
)

_GROUPING_SPACES = "\u00a0\u202f\u2009'\u2019"
_TO_ASCII = str.maketrans("\u2212０１２３４５６７８９", "-0123456789", _GROUPING_SPACES)  # noqa: RUF001 (full-width digits)
_WHOLE = re.compile(r"[-+]?[0-9]+")
_WHOLE_WITH_POINT = re.compile(r"[0-9]{1,15}(?:\.0)?")
_PADDED = re.compile(r"[-+]?0[0-9]+")
_SPREADSHEET_ERROR = re.compile(r"#(?:DIV/0!|VALUE!|REF!|NAME\?|NUM!|NULL!)")
_WITH_UNIT = re.compile(r"([$€£¥]?) ?-?[0-9]++([.,][0-9]++)? ?([%°$€£¥]?[a-zA-Zµ]{0,4})")
_MOST_DIGITS = 19
# A column with this many different whole numbers, and few words, is a measurement with mistakes in it.
_MANY_NUMBERS = 20
_OTHER_MARK = {".": ",", ",": "."}

_TAG_SEPARATORS = "|;,"
_LIST_ITEM = re.compile(r""""((?:[^"\\]|\\.)*+)"|'((?:[^'\\]|\\.)*+)'|([^\s,]+)""")


class StoredNumber(str):
    """This is the text of a number that a workbook or DataFrame stored as one, so its point is a decimal point."""

    __slots__ = ()


def cell_text(value: object) -> str:
    """Return a value as a CSV file would hold it, so that one set of rules serves every table. No digit is lost."""
    if value is None:
        return ""
    if isinstance(value, float):
        return StoredNumber(value)
    if isinstance(value, np.ndarray):
        value = value.tolist()
    if isinstance(value, list | tuple | set | frozenset):
        items = list(map(cell_text, value))
        return json.dumps(sorted(items) if isinstance(value, set | frozenset) else items, ensure_ascii=False)
    return (value.decode("utf-8", "surrogateescape") if isinstance(value, bytes) else str(value)).strip()


@dataclass(frozen=True)
class Cells:
    """This is one column as text, with the line or row that each cell came from. A blank cell is ""."""

    source: str
    name: str
    values: Sequence[str]
    lines: Sequence[int | str]
    unit: str = "line"
    # This is the field that the values' own type gives, where the label rules would lose that type.
    typed: MemoryColumn | None = None

    @functools.cached_property
    def distinct(self) -> list[str]:
        """These are the values in order of first appearance. Each is parsed once, and then spread by `codes`."""
        return list(dict.fromkeys(self.values))

    def codes(self) -> Rows:
        """Return each row's place in `distinct`."""
        places = dict(zip(self.distinct, range(len(self.distinct)), strict=True))
        return np.fromiter(map(places.__getitem__, self.values), np.int64, len(self.values))

    def with_values(self, values: list[str]) -> Cells:
        return dataclasses.replace(self, values=values, typed=None)

    def line(self, row: int) -> str:
        """Say where a row came from."""
        return f"{self.unit} {self.lines[row]}"

    def shown(self, row: int) -> str:
        """Quote a row's cell for a message."""
        value = self.values[row]
        return repr(value[:_SHOWN_CHARACTERS]) + "..." * (len(value) > _SHOWN_CHARACTERS) if value else "a blank cell"

    def error(self, value: str, problem: str) -> DataError:
        """Return the error about the first cell that holds `value`, which is the subject of the sentence `problem`."""
        row = self.values.index(value)
        return DataError(f"{self.source}, {self.line(row)}: {self.shown(row)} in {self.name!r} {problem}")


@dataclass(frozen=True)
class CellTable:
    """This has columns of cells, of equal length, by name. A first column without a heading is called ""."""

    source: str
    columns: dict[str, Cells]
    separator: str | None = None  # None unless it was read from text
    doubts: tuple[Doubt, ...] = ()


def check_headings(headings: Iterable[str], where: str) -> None:
    """Raise DataError if there are too many headings, or if any repeat."""
    counts = Counter(headings)
    if len(counts) > _MOST_COLUMNS:
        raise DataError(f"{where}: there are more columns than the limit of {_MOST_COLUMNS:,}. Keep fewer.")
    repeated = [heading for heading, count in counts.items() if count > 1]
    if repeated:
        raise DataError(f"{where}: the column names {listing(repeated, 3)} are duplicated. Give each its own name.")


def is_path_heading(cell: str) -> bool:
    """Tell whether `cell` is a usual name for a column of images, such as "image_name", "Filename" or "id"."""
    return _PATH_HEADING.fullmatch(cell.strip()) is not None


def _number_pattern(point: str, thousands: str) -> re.Pattern[str]:
    digit = "[0-9\uff10-\uff19]"
    whole = rf"(?:[1-9][0-9]{{0,2}}(?:[{thousands}{_GROUPING_SPACES}][0-9]{{3}})++|{digit}++)"
    number = rf"(?:{whole}(?:[{point}]{digit}*+)?|[{point}]{digit}++)(?:e[-+]?[0-9]++)?"
    return re.compile(rf"[-+\u2212]?(?:{number}|inf(?:inity)?)", re.IGNORECASE | re.ASCII)


_NUMBER_PATTERNS = {".": _number_pattern(".", ","), ",": _number_pattern(",", ".")}


def _filled(cells: Cells) -> list[str]:
    return [text for text in cells.distinct if not is_missing(text)]


def fitting_marks(texts: Sequence[str]) -> list[str]:
    """Return the decimal marks with which all of `texts` are numbers."""
    return [mark for mark, pattern in _NUMBER_PATTERNS.items() if all(map(pattern.fullmatch, texts))]


def is_numeric(cells: Cells) -> bool:
    """Tell whether a column holds numbers, and nothing else but blanks."""
    return bool(_filled(cells)) and bool(fitting_marks(_filled(cells)))


class NumberReader:
    """This reads the numbers in a table's columns, which tell each other whether 1,234 is over a thousand."""

    def __init__(self, table: CellTable, decimal: str | None) -> None:
        if decimal not in (None, ".", ","):
            raise ValueError(f"decimal must be '.' or ',', not {decimal!r}.")
        self._table = table
        self._decimal = decimal

    @functools.cached_property
    def _evident_marks(self) -> set[str]:
        columns = self._table.columns.values()
        written = ([text for text in _filled(cells) if not isinstance(text, StoredNumber)] for cells in columns)
        return {marks[0] for marks in map(fitting_marks, written) if len(marks) == 1}

    def _mark(self, cells: Cells, texts: list[str], marks: list[str]) -> str:
        """Return the column's decimal mark, which is one of the `marks` that fit it."""
        marked = next((text for text in texts if "." in text or "," in text), None)
        if len(marks) == 1 or marked is None or any(isinstance(text, StoredNumber) for text in texts):
            return marks[0]
        if self._decimal:
            return self._decimal
        if "," in marked and len(self._evident_marks) == 1:
            return next(iter(self._evident_marks))
        # Semicolons come from countries where a point may group thousands.
        doubtful = "," in self._evident_marks or (self._table.separator == ";" and not self._evident_marks)
        if "." in marked and not doubtful:
            return "."
        raise cells.error(
            marked, "is ambiguous: its mark may start the decimals or group thousands. Pass decimal=',' or decimal='.'."
        )

    def read(self, cells: Cells, *, ids: bool) -> Array | None:
        """Return the value of each of `cells.distinct`, or None for a column of names.

        With `ids`, a leading zero makes the column one of names.
        """
        texts = _filled(cells)
        if not texts or (ids and any(map(_PADDED.fullmatch, texts))):
            return None
        marks = fitting_marks(texts)
        if not marks:
            _refuse_mistakes(cells, texts)
            _refuse_units(cells, texts)
            return None
        mark = self._mark(cells, texts, marks)
        table = {**_TO_ASCII, ord(_OTHER_MARK[mark]): None, ord(mark): "."}
        plain = [text.translate(table) for text in texts]
        filled = [not is_missing(text) for text in cells.distinct]
        # pandas writes 3 as 3.0 once a column has a blank.
        if not all(filled) and all(map(_WHOLE_WITH_POINT.fullmatch, plain)):
            plain = [text.removesuffix(".0") for text in plain]
        whole = all(map(_WHOLE.fullmatch, plain))
        # A blank is -1, unless the column has negative numbers of its own.
        if whole and (all(filled) or not any(text[0] == "-" for text in plain)):
            values = np.full(len(filled), -1, np.int64)
            values[filled] = [_integer(cells, text, digits, 63) for text, digits in zip(texts, plain, strict=True)]
        else:
            values = np.full(len(filled), np.nan)
            values[filled] = [_real(cells, text, digits) for text, digits in zip(texts, plain, strict=True)]
        return values


def _too_large(cells: Cells, text: str) -> Exception:
    return cells.error(text, f"is too large to keep its value. If it is an id, pass text=[{cells.name!r}].")


def _integer(cells: Cells, text: str, digits: str, bits: int) -> int:
    if len(digits) > _MOST_DIGITS + 1 or not -(1 << bits) <= (value := int(digits)) < 1 << bits:
        raise _too_large(cells, text)
    return value


def _real(cells: Cells, text: str, digits: str) -> float:
    if len(digits) > 15 and _WHOLE.fullmatch(digits):
        return _integer(cells, text, digits, 53)
    value = float(digits)
    if math.isinf(value) and digits[-1].isdigit():
        raise _too_large(cells, text)
    return value


def _refuse_mistakes(cells: Cells, texts: list[str]) -> None:
    """Raise DataError for a slip among measurements, which would turn every number into the index of a class."""
    numbers = max((list(filter(pattern.fullmatch, texts)) for pattern in _NUMBER_PATTERNS.values()), key=len)
    if not numbers:
        return
    known = set(numbers)
    others = [text for text in texts if text not in known]
    fractions = any("." in text or "," in text for text in numbers)
    if (
        (fractions and len(numbers) >= len(others))
        or len(numbers) >= _MANY_NUMBERS * len(others)
        or all(map(_SPREADSHEET_ERROR.fullmatch, others))
    ):
        raise cells.error(
            others[0],
            f"is not a number like the others, such as {numbers[0][:40]!r}. Correct it, or pass text=[{cells.name!r}]; "
            "if the column holds labels or tags, pass classes= or multilabel=.",
        )


def _refuse_units(cells: Cells, texts: list[str]) -> None:
    parts = [found.groups() for found in map(_WITH_UNIT.fullmatch, texts) if found]
    if len(parts) == len(texts) > 1 and len({(a, b) for a, _, b in parts}) == 1 and any(part[1] for part in parts):
        raise cells.error(
            texts[0], f"is a number with a unit. Remove the units, or pass text=[{cells.name!r}] or classes=."
        )


def label_column(cells: Cells, numbers: Array | None, classes: Classes | None) -> MemoryColumn:
    """Return a column by the label rules. `numbers` has the values of `cells.distinct`, if they are numbers."""
    if numbers is not None:
        values = numbers
    elif not any(cells.distinct) and classes is None:
        values = np.array([BLANK], np.int64)
    elif classes is None and all(not text or text.lower() in _TRUTHS for text in cells.distinct):
        # Both classes, so that True is 1 even in a table that has no False.
        classes = ("False", "True")
        values = np.array([_TRUTHS.get(text.lower(), BLANK) for text in cells.distinct], np.int64)
    else:
        labels, classes = class_indices(cells.distinct, classes, cells.error)
        values = np.array(labels, np.int64)
    kind = LabelsWithBlanks if classes or has_blank_as_minus_one(cells, values) else MemoryColumn
    return kind(values[cells.codes()], Field(values.dtype, (), classes=classes))


def has_blank_as_minus_one(cells: Cells, values: Array) -> bool:
    """Tell whether any -1 among `values`, which are those of `cells.distinct`, stands for a blank."""
    return any(is_missing(cells.distinct[place]) for place in np.flatnonzero(values == BLANK).tolist())


def table_labels(cells: Cells, classes: Classes | None, numbers: NumberReader) -> Column:
    """Return the field for a table's column that is not text, tags or files."""
    if cells.typed is not None and classes is None:
        # Saved states know the column by what the label rules make of it, unless they refuse it.
        with contextlib.suppress(DataError):
            by_rules = label_column(cells, numbers.read(cells, ids=True), None)
            return type(cells.typed)(cells.typed.values, cells.typed.field, by_rules.fingerprint())
        return cells.typed
    return label_column(cells, None if classes else numbers.read(cells, ids=True), classes)


class _MultiHotColumn(Column):
    """This column of float32 multi-hot vectors keeps only the ones: a million rows of 20,000 classes would take 80 GB.

    Row `i` has the set of labels `sets[i]`, and set `s` is `labels[edges[s]:edges[s + 1]]`.
    """

    def __init__(self, sets: Rows, edges: Rows, labels: Rows, width: int, classes: Classes | None) -> None:
        self._sets, self._edges, self._labels, self._width = sets, edges, labels, width
        self.field = Field(np.dtype(np.float32), (width,), classes=classes)

    def __len__(self) -> int:
        return len(self._sets)

    def read_rows(self, rows: Rows, context: ReadContext) -> Values:
        sets = self._sets[rows]
        spans = zip(self._edges[sets].tolist(), self._edges[sets + 1].tolist(), strict=True)
        out = np.zeros((len(rows), self._width), np.float32)
        # NumPy would give up the GIL for each of its steps, which costs more than this loop under a busy consumer.
        flat, labels = out.reshape(-1).data, self._labels.data
        for start, (first, last) in zip(range(0, out.size, self._width), spans, strict=True):
            for label in labels[first:last]:
                flat[start + label] = 1
        return out

    def storage(self) -> Storage:
        return Storage("memory", in_memory=True)

    def fingerprint(self) -> str:
        return digest(self._width, self._sets, self._edges, self._labels)

    def cache_key(self) -> str:
        return digest(self.fingerprint(), *self.field.classes or ())


def _list_items(text: str) -> list[str]:
    return [re.sub(r"\\(.)", r"\1", "".join(groups)) for groups in _LIST_ITEM.findall(text[1:-1])]


def _splitter(cells: Cells, classes: Classes | None) -> Callable[[str], list[str]]:
    """Return what divides a cell into tags. Spaces do so only where nothing else does, as tags may then hold them."""
    if all(text[0] == "[" and text[-1] == "]" for text in cells.distinct if text):
        return _list_items
    whole = set(map(class_name, classes or ()))
    texts = [text for text in cells.distinct if class_name(text) not in whole]
    used = [separator for separator in _TAG_SEPARATORS if any(separator in text for text in texts)]
    separator = used[0] if used else None
    return lambda text: [text] if class_name(text) in whole else text.split(separator)


def tag_column(cells: Cells, classes: Classes | None) -> Column:
    """Return multi-hot vectors from a column of tags, such as "haze primary". Whole numbers are their own places."""
    split = _splitter(cells, classes)
    sets = [[tag for tag in map(str.strip, split(text)) if tag] for text in cells.distinct]
    # pandas writes a lone 3 as 3.0 once the column has a blank.
    sets = [[re.sub(r"^([0-9]+)\.0$", r"\1", tags[0])] if len(tags) == 1 else tags for tags in sets]
    tags = list(dict.fromkeys(itertools.chain.from_iterable(sets)))

    def error(tag: str, problem: str) -> Exception:
        text = next(text for text, found in zip(cells.distinct, sets, strict=True) if tag in found)
        return cells.error(text, f"has the tag {tag[:80]!r}, which {problem}")

    if not tags and classes is None:
        raise cells.error(cells.distinct[0], "has no tags, nor has any other row. Pass classes=, or leave it out.")
    places = whole_labels(tags, error) if classes is None and not any(tag[0] == "-" for tag in tags) else None
    if places is None:
        places, classes = class_indices(tags, classes, error)
    for tag, place in zip(tags, places, strict=True):
        if not 0 <= place < MOST_CLASSES:
            raise error(tag, f"is not a place in a vector of up to {MOST_CLASSES:,}. List the tags in classes=[...].")
    place_of = dict(zip(tags, places, strict=True))
    labels = np.array([place_of[tag] for tags in sets for tag in tags], np.int64)
    edges = np.cumsum([0, *map(len, sets)], dtype=np.int64)
    return _MultiHotColumn(cells.codes(), edges, labels, len(classes) if classes else max(places) + 1, classes)


def _flag_value(text: str) -> int | None:
    return _TRUTHS.get(text.lower(), parse_integer(text.replace(",", ".")))


def _flag(cells: Cells, text: str, absent: int) -> bool:
    value = _flag_value(text)
    if value not in (absent, 1):
        raise cells.error(text, "is neither 0 nor 1, as multilabel= needs. Correct it, or leave this column out.")
    return value == 1


def flag_column(columns: Sequence[Cells]) -> Column:
    """Return multi-hot vectors from a column of 0 and 1 for each class."""
    # CelebA writes -1 for absent. Beside zeros it means something else, such as uncertain.
    absent = -1 if all(_flag_value(text) in (-1, 1, None) for cells in columns for text in cells.distinct) else 0
    flags = [np.array([_flag(cells, text, absent) for text in cells.distinct])[cells.codes()] for cells in columns]
    rows, labels = np.nonzero(np.stack(flags, axis=1))
    edges = np.searchsorted(rows, np.arange(len(flags[0]) + 1))
    classes = tuple(cells.name for cells in columns)
    return _MultiHotColumn(np.arange(len(flags[0])), edges, np.ascontiguousarray(labels), len(classes), classes)
