"""Finds the header among the first rows of a text file or sheet, and names the columns."""

from __future__ import annotations

import itertools
import re
from collections import Counter
from collections.abc import Callable, Sequence
from typing import NamedTuple

from batchwell.errors import DataError, listing
from batchwell.formats.columns.labels import is_missing
from batchwell.formats.layout.names import is_image_name
from batchwell.formats.layout.refusal import Refusal
from batchwell.formats.layout.words import LABEL, is_path_heading
from batchwell.formats.tables.finder import ImageFinder
from batchwell.formats.tables.text_file import NumberedRow

MOST_COLUMNS = 1 << 16
# Numbers, dates and times in any spelling.
NUMERIC = re.compile(r"[-+\u2212]?[.,]?\d[-+\d.,:/eETZ'\s]*+")
# The header shows in the first columns as well as in all.
_JUDGED_COLUMNS = 64


class Header(NamedTuple):
    """The headings of a table, blank where it has none, and the line of its first row."""

    headings: list[str]
    first_line: int
    # Whether there is no header, and each row has just an image's name and a label, as in a list.
    is_list: bool = False

    @property
    def names(self) -> list[str]:
        if self.is_list:
            return ["path", "label"]
        return [heading or f"column_{place + 1}" for place, heading in enumerate(self.headings)]


def check_names(names: Sequence[str], where: str) -> None:
    """Raise DataError if there are too many columns, or if their names repeat."""
    if len(names) > MOST_COLUMNS:
        raise DataError(f"{where}: there are more columns than the limit of {MOST_COLUMNS:,}. Keep fewer.")
    if repeated := [name for name, count in Counter(names).items() if count > 1]:
        raise DataError(f"{where}: the column names {listing(repeated, 3)} are duplicated. Give each its own name.")


def _is_comment(cells: list[str]) -> bool:
    return cells[0].startswith("# ") or cells == ["#"]


class HeaderFinder:
    """Tells titles, the header and the data apart in `head`, the first rows that are not blank.

    The last rows show which columns hold numbers or the names of images. The data starts at the first row that fits
    those columns, and the header is the fullest row above it.
    """

    def __init__(self, head: list[NumberedRow], finder: ImageFinder, where: str, unit: str) -> None:
        if not head:
            raise DataError(f"{where}: there are no rows. Check that this holds the table.")
        self._head, self._where, self._unit = head, where, unit
        self._body = [cells for _, cells in head[len(head) // 2 :]]
        self._width = Counter(map(len, reversed(self._body))).most_common(1)[0][0]
        columns = list(itertools.zip_longest(*self._body, fillvalue=""))
        self._filled_width = sum(map(any, columns))
        self._tests: dict[int, Callable[[str], object]] = {}
        self.number_columns, self.image_columns = list[int](), list[int]()

        def names_image(cell: str) -> bool:
            return is_image_name(cell) or finder.has(cell)

        for place, column in enumerate(columns[:_JUDGED_COLUMNS]):
            cells = [cell for cell in column if not is_missing(cell)]
            for test, places in ((NUMERIC.fullmatch, self.number_columns), (names_image, self.image_columns)):
                if cells and 2 * sum(bool(test(cell)) for cell in cells) >= len(cells):
                    self._tests.setdefault(place, test)
                    places.append(place)
        # A list's first image is no heading, however many of the others are missing.
        if (self._width == 1 or not self._tests) and finder.has(head[0][1][0]):
            self._tests[0], self.image_columns = names_image, [0]

    def _fit(self, cells: list[str]) -> list[bool]:
        """Tell for each filled cell above numbers or images whether it is one of them."""
        tests = self._tests.items()
        return [bool(test(cells[at])) for at, test in tests if at < len(cells) and not is_missing(cells[at])]

    def _is_title(self, cells: list[str]) -> bool:
        if _is_comment(cells):
            # NumPy writes the header as a comment.
            return len(cells) != self._width
        filled = 1 + sum(map(bool, cells[1:]))
        is_full_length = len(cells) == self._width > 1 and any(fit := self._fit(cells)) and all(fit)
        return 2 * filled <= self._filled_width and not is_full_length and self._width > 1

    def _is_data(self, cells: list[str]) -> bool:
        fit = self._fit(cells)
        return 2 * sum(fit) > len(fit) and not _is_comment(cells) and not any(map(is_path_heading, cells[:1]))

    def _refusal(self, line: int, cells: list[str]) -> Refusal:
        return Refusal(
            f"{self._where}, {self._unit} {line}",
            f"{listing(cells, 4)} could be the header or a row. If it is a row that names an image, that is missing.",
            [({"header": line}, "takes it for the header"), ({"header": False}, "takes it for a row")],
        )

    def _is_header_of_numbers(self, line: int, cells: list[str]) -> bool:
        """Tell whether a row that fits the data holds years, or the numbers that pandas gives to columns."""
        numbers = [int(cell) for cell in cells if re.fullmatch("[0-9]{1,5}", cell)]
        are_years = numbers == sorted(set(numbers)) and all(1800 < number < 2200 for number in numbers)
        is_series = len(numbers) > 1 and (are_years or numbers == list(range(len(numbers))))
        if not is_series or any(not cell.isdigit() for cell in cells[-len(numbers) :]):
            return False
        below = [cell for row in self._body for cell in row[-len(numbers) :]]
        if not cells[0] or is_path_heading(cells[0]) or not any(map(str.isdigit, below)):
            return True
        if self.image_columns:
            return False
        raise self._refusal(line, cells)

    def _is_header_of_words(self, line: int, cells: list[str]) -> bool:
        """Tell whether a row that does not fit the data, or has nothing to fit, is its header."""
        pairs = [(cell, [row[at] for row in self._body if at < len(row)]) for at, cell in enumerate(cells)]
        above_numbers = (cells[at] for at in self.number_columns if at < len(cells))
        if _usual_headings(cells) or any(not (is_missing(cell) or NUMERIC.fullmatch(cell)) for cell in above_numbers):
            return True
        for cell, names in (pairs[at] for at in self.image_columns if at < len(pairs)):
            # A row whose image is missing would have the extension or the digits that the other names have.
            marks = [mark for mark in ("[.]", "[0-9]") if all(re.search(mark, name) for name in names)]
            if cell in ("", "0") or not all(re.search(mark, cell) for mark in marks):
                return True
            raise self._refusal(line, cells)
        below = [row for number, row in self._head if number > line and row != cells]
        return not any(cell and row[at : at + 1] == [cell] for row in below for at, cell in enumerate(cells))

    def find(self) -> int | None:
        """Return the header's line, or None if there is no header."""
        rows = [row for row in self._head if not self._is_title(row[1])] or self._head
        above = list(itertools.takewhile(lambda row: not self._is_data(row[1]), rows))
        if not above:
            return rows[0][0] if self._is_header_of_numbers(*rows[0]) else None
        above = [row for row in above if not _is_comment(row[1])] or above[-1:]
        if len(above) == len(rows):
            above = above[:1]
        line, cells = max(above, key=lambda row: (sum(map(bool, row[1][1:])), _usual_headings(row[1])))
        return line if self._is_header_of_words(line, cells) else None

    def header(self, given: int | Sequence[str] | None) -> Header:
        """Return the header that the option `header` gives, or else the one that is found."""
        line = self.find() if given is None else given
        if isinstance(line, int) and line:
            rows = [row for row in self._head if row[0] >= line]
            if not rows or rows[0][0] != line:
                cause = f"header={line} points at a blank {self._unit}. They count from 1, blank ones included."
                raise Refusal(self._where, cause, [({"header": None}, "looks for the header")])
            if len(rows) == 1:
                raise DataError(f"{self._where}, {self._unit} {line}: there are no rows below the header. Add some.")
            header = Header([rows[0][1][0].removeprefix("# "), *rows[0][1][1:]], rows[1][0])
        else:
            # Without a header, nothing but comments and a lone title or count is left out.
            rows = [row for row in self._head if not _is_comment(row[1])] or self._head
            line, cells = rows[1] if len(rows) > 1 and len(rows[0][1]) == 1 < self._width else rows[0]
            names = list(given) if isinstance(given, Sequence) else []
            if names and not len(cells) >= len(names) > max(at for at, cell in enumerate(cells) if cell):
                raise DataError(
                    f"{self._where}: header= has {len(names)} names, but {self._unit} {line} has {len(cells)} cells. "
                    "Give a name for each."
                )
            is_list = not names and len(cells) == 2 and self.image_columns[:1] == [0]
            header = Header(names + [""] * (len(cells) - len(names)), line, is_list)
        check_names(header.names, f"{self._where}, {self._unit} {line}")
        return header


def _usual_headings(cells: list[str]) -> bool:
    return any(is_path_heading(cell) or LABEL.fullmatch(cell) for cell in cells[:_JUDGED_COLUMNS])
