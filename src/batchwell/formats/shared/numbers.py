"""Tells a column of numbers from a column of names, and reads the numbers however they are written."""

from __future__ import annotations

import functools
import math
import re
from collections.abc import Iterable

import numpy as np

from batchwell._native.arrays import Array
from batchwell.formats.shared.cells import Cells, Sheet, StoredNumber

# These stand for a blank only among numbers. Among names, NA is a name.
_MISSING = frozenset({"", "na", "n/a", "#n/a", "nan", "<na>", "null", "none"})
_SPACES = "\u00a0\u202f\u2009'\u2019"
_PLAIN = str.maketrans("\u2212０１２３４５６７８９", "-0123456789", _SPACES)  # noqa: RUF001 (full-width digits)
_WHOLE = re.compile(r"[-+]?[0-9]+")
_WHOLE_WITH_POINT = re.compile(r"[0-9]{1,15}(?:\.0)?")
_PADDED = re.compile(r"[-+]?0[0-9]+")
_SPREADSHEET_ERROR = re.compile(r"#(?:DIV/0!|VALUE!|REF!|NAME\?|NUM!|NULL!)")
_WITH_UNIT = re.compile(r"([$€£¥]?) ?-?[0-9]++([.,][0-9]++)? ?([%°$€£¥]?[a-zA-Zµ]{0,4})")
_MOST_DIGITS = 19
# A column with this many different whole numbers, and few words, is a measurement with mistakes in it.
_MANY_NUMBERS = 20


def _pattern(point: str, thousands: str) -> re.Pattern[str]:
    digit = "[0-9\uff10-\uff19]"
    whole = rf"(?:[1-9][0-9]{{0,2}}(?:[{thousands}{_SPACES}][0-9]{{3}})++|{digit}++)"
    number = rf"(?:{whole}(?:[{point}]{digit}*+)?|[{point}]{digit}++)(?:e[-+]?[0-9]++)?"
    return re.compile(rf"[-+\u2212]?(?:{number}|inf(?:inity)?)", re.IGNORECASE | re.ASCII)


_PATTERNS = {".": _pattern(".", ","), ",": _pattern(",", ".")}
_OTHER = {".": ",", ",": "."}


def whole_number(text: str) -> int | None:
    """The value of "7", "007" or "7.0", if it fits in 64 bits."""
    found = re.fullmatch(r"([-+]?)0*([0-9]{1,18})(?:\.0*)?", text) if len(text) < 64 else None
    return int(found[1] + found[2]) if found else None


def is_missing(text: str) -> bool:
    return text.lower() in _MISSING


def _filled(cells: Cells) -> list[str]:
    return [text for text in cells.distinct if not is_missing(text)]


def _fitting_marks(texts: Iterable[str]) -> list[str]:
    return [mark for mark, pattern in _PATTERNS.items() if all(map(pattern.fullmatch, texts))]


def is_numeric(cells: Cells) -> bool:
    return bool(_filled(cells)) and bool(_fitting_marks(_filled(cells)))


class NumberReader:
    """Reads the columns of one table, which tell each other whether 1,234 is over a thousand."""

    def __init__(self, sheet: Sheet, decimal: object) -> None:
        if decimal not in (None, ".", ","):
            raise ValueError(f"decimal must be '.' or ',', not {decimal!r}.")
        self._sheet = sheet
        self._decimal = None if decimal is None else str(decimal)

    @functools.cached_property
    def _evident_marks(self) -> set[str]:
        columns = self._sheet.columns.values()
        written = ([text for text in _filled(cells) if not isinstance(text, StoredNumber)] for cells in columns)
        return {marks[0] for marks in map(_fitting_marks, written) if len(marks) == 1}

    def _mark(self, cells: Cells, texts: list[str], marks: list[str]) -> str:
        """The column's decimal mark, of the `marks` that fit it."""
        marked = next((text for text in texts if "." in text or "," in text), None)
        if len(marks) == 1 or marked is None or any(isinstance(text, StoredNumber) for text in texts):
            return marks[0]
        if self._decimal:
            return self._decimal
        if "," in marked and len(self._evident_marks) == 1:
            return next(iter(self._evident_marks))
        # Semicolons come from countries where a point may group thousands.
        doubtful = "," in self._evident_marks or (self._sheet.separator == ";" and not self._evident_marks)
        if "." in marked and not doubtful:
            return "."
        raise cells.error(
            marked, "is ambiguous: its mark may start the decimals or group thousands. Pass decimal=',' or decimal='.'."
        )

    def read(self, cells: Cells, *, ids: bool) -> Array | None:
        """The value of each of `cells.distinct`, or None for a column of names.

        With `ids`, a leading zero makes the column one of names.
        """
        texts = _filled(cells)
        if not texts or (ids and any(map(_PADDED.fullmatch, texts))):
            return None
        marks = _fitting_marks(texts)
        if not marks:
            _refuse_mistakes(cells, texts)
            _refuse_units(cells, texts)
            return None
        mark = self._mark(cells, texts, marks)
        table = {**_PLAIN, ord(_OTHER[mark]): None, ord(mark): "."}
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
    """One slip in a column of measurements would turn every number into the index of a class."""
    numbers = max((list(filter(pattern.fullmatch, texts)) for pattern in _PATTERNS.values()), key=len)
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
