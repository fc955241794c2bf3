"""Finds the header among the first rows of a text file or sheet, and names the columns."""

from __future__ import annotations

import itertools
import re
from collections import Counter
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from batchwell.errors import DataError, listing
from batchwell.formats.columns.labels import is_missing
from batchwell.formats.layout.names import is_media_name
from batchwell.formats.layout.refusal import Choice, Refusal
from batchwell.formats.layout.words import LABEL, SAMPLE, is_path_heading
from batchwell.formats.tables.finder import ImageFinder
from batchwell.formats.tables.text_file import DELIMITED_SUFFIXES, NoRows, NumberedRow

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
            raise NoRows(where)
        self._head, self._where, self._unit = head, where, unit
        self._body = [cells for _, cells in head[len(head) // 2 :]]
        self._width = Counter(map(len, reversed(self._body))).most_common(1)[0][0]
        columns = list(itertools.zip_longest(*self._body, fillvalue=""))
        self._filled_width = sum(map(any, columns))
        # What tells whether a cell fits, for each column of numbers or images.
        self._tests: dict[int, Callable[[str], object]] = {}
        self.number_columns: list[int] = []
        self.image_columns: list[int] = []

        def names_image(cell: str) -> bool:
            return is_media_name(cell) or finder.has(cell)

        for place, column in enumerate(columns[:_JUDGED_COLUMNS]):
            cells = [cell for cell in column if not is_missing(cell)]
            for test, places in ((NUMERIC.fullmatch, self.number_columns), (names_image, self.image_columns)):
                # Numbers name images only if a folder has some. Other tables would ask about each of their cells.
                if place in self._tests and not (finder.has_images_at_top or "/" in "".join(cells)):
                    continue
                if cells and 2 * sum(map(bool, map(test, cells))) >= len(cells):
                    self._tests.setdefault(place, test)
                    places.append(place)
        # A list's first image is no heading, however many of the others are missing.
        if (self._width == 1 or not self._tests) and finder.has(head[0][1][0]):
            self._tests[0], self.image_columns = names_image, [0]

    def _fit(self, cells: list[str]) -> list[bool]:
        """Tell for each filled cell above numbers or images whether it is one of them."""
        tests = self._tests.items()
        return [
            bool(test(cells[place])) for place, test in tests if place < len(cells) and not is_missing(cells[place])
        ]

    def _is_title(self, cells: list[str]) -> bool:
        if _is_comment(cells):
            # NumPy writes the header as a comment.
            return len(cells) != self._width
        filled = 1 + sum(map(bool, cells[1:]))
        if 2 * filled > self._filled_width or self._width == 1:
            return False
        fit = self._fit(cells)
        return not (len(cells) == self._width and fit and all(fit))

    def _is_data(self, cells: list[str]) -> bool:
        fit = self._fit(cells)
        return 2 * sum(fit) > len(fit) and not _is_comment(cells) and not any(map(is_path_heading, cells[:1]))

    def _refusal(self, line: int, cells: list[str]) -> Refusal:
        cause = f"{listing(cells, 4)} could be the header or a row."
        if self.image_columns:
            cause += " If it is a row, its image is missing."
        choices: list[Choice] = [({"header": line}, "takes it for the header"), ({"header": False}, "for a row")]
        return Refusal(f"{self._where}, {self._unit} {line}", cause, choices)

    def _is_header_of_numbers(self, line: int, cells: list[str]) -> bool:
        """Tell whether a row that fits the data holds years, pandas' numbers for columns, or points on an axis."""
        numbers = _last_numbers(cells)
        rows = [row[-len(numbers) :] for number, row in self._head if number > line]
        below = [cell for row in rows for cell in row if cell]
        is_whole = all(map(str.isdigit, cells[-len(numbers) :]))
        are_years = numbers == sorted(set(numbers)) and all(1800 < number < 2200 for number in numbers)
        is_series = len(numbers) > 1 and is_whole and (are_years or numbers == list(range(len(numbers))))
        # A Series is saved under the heading 0, and its numbers either all have a point or none has.
        is_lone = cells == ["", "0"] or (cells == ["0"] and self._where.lower().endswith(DELIMITED_SUFFIXES))
        is_lone = is_lone and len({"." in cell for cell in below}) == 1
        if not (is_series or is_lone or _is_axis(numbers, rows)):
            return False
        has_index = not cells[0] and (not is_lone or 0 not in self.number_columns or self._head[1][1][0] == "0")
        if has_index or SAMPLE.fullmatch(cells[0]) or (is_series and not any(map(str.isdigit, below))):
            return True
        if self.image_columns:
            return False
        raise self._refusal(line, cells)

    def _is_header_of_words(self, line: int, cells: list[str]) -> bool:
        """Tell whether a row that does not fit the data, or has nothing to fit, is its header."""
        above_numbers = (cells[place] for place in self.number_columns if place < len(cells))
        if _usual_headings(cells) or any(not (is_missing(cell) or NUMERIC.fullmatch(cell)) for cell in above_numbers):
            return True
        for place in (place for place in self.image_columns if place < len(cells)):
            cell = cells[place]
            names = [row[place] for row in self._body if place < len(row)]
            # A row whose image is missing would have the extension or the digits that the other names have.
            marks = [mark for mark in ("[.]", "[0-9]") if all(re.search(mark, name) for name in names)]
            if cell in ("", "0") or not all(re.search(mark, cell) for mark in marks):
                return True
            raise self._refusal(line, cells)
        below = [row for number, row in self._head if number > line and row != cells]
        if not any(cells) or any(
            cell and row[place : place + 1] == [cell] for row in below for place, cell in enumerate(cells)
        ):
            return False
        if below[:1] == [[""]] or (_is_prose(cells) and _is_prose([cell for row in below for cell in row])):
            raise self._refusal(line, cells)
        return True

    def _pandas_header(self) -> Header | None:
        """Return a header of several levels above a row of the index's names, as pandas writes it."""
        levels = [cells for _, cells in itertools.takewhile(lambda row: not row[1][0], self._head)]
        if not 2 <= len(levels) <= min(4, len(self._head) - 2) or not any(self._head[len(levels) + 1][1][1:]):
            return None
        cells = self._head[len(levels)][1]
        names = list(itertools.takewhile(bool, cells))
        if any(cells[len(names) :]) or any(levels[0][: len(names)]) or self._is_data(levels[0]):
            return None
        words = [""] * len(levels)
        for column in list(zip(*levels, strict=False))[len(names) :]:
            # A merged cell is stored only in its first column.
            words = [cell or last for cell, last in zip(column, words, strict=True)]
            names.append("_".join(filter(None, words)))
        return Header(names, self._head[len(levels) + 1][0])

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

    def header(self, option: int | Sequence[str] | None) -> Header:
        """Return the header that the option `header` gives, or else the one that is found."""
        if option is None and (header := self._pandas_header()):
            check_names(header.names, self._where)
            return header
        line = self.find() if option is None else option
        if isinstance(line, int) and line:
            header = self._header_on(line)
        else:
            header = self._without_header(list(option) if isinstance(option, Sequence) else [])
            line = header.first_line
        check_names(header.names, f"{self._where}, {self._unit} {line}")
        return header

    def _header_on(self, line: int) -> Header:
        rows = [row for row in self._head if row[0] >= line]
        if not rows or rows[0][0] != line:
            cause = f"header={line} points at a blank {self._unit}. They count from 1, blank ones included."
            raise Refusal(self._where, cause, [({"header": None}, "looks for the header")])
        headings = rows[0][1]
        if len(rows) == 1:
            raise NoRows(f"{self._where}, {self._unit} {line}", *headings)
        return Header([headings[0].removeprefix("# "), *headings[1:]], rows[1][0])

    def _without_header(self, names: list[str]) -> Header:
        """Return a header of `names`, if any. Only comments and a lone title or count above the rows are left out."""
        rows = [row for row in self._head if not _is_comment(row[1])] or self._head
        has_title = len(rows) > 1 and len(rows[0][1]) == 1 < self._width
        line, cells = rows[1] if has_title else rows[0]
        last_filled = max((place for place, cell in enumerate(cells) if cell), default=0)
        if names and not last_filled < len(names) <= len(cells):
            raise DataError(
                f"{self._where}: header= has {len(names)} names, but {self._unit} {line} has {len(cells)} cells. "
                "Give a name for each."
            )
        is_list = not names and len(cells) == 2 and self.image_columns[:1] == [0]
        return Header(names + [""] * (len(cells) - len(names)), line, is_list)


def _usual_headings(cells: list[str]) -> bool:
    return any(is_path_heading(cell) or LABEL.fullmatch(cell) for cell in cells[:_JUDGED_COLUMNS])


def _last_numbers(cells: list[str]) -> list[float]:
    numbers = list(itertools.takewhile(re.compile(r"-?[0-9]{1,15}([.,][0-9]+)?").fullmatch, reversed(cells)))
    return [float(cell.replace(",", ".")) for cell in reversed(numbers)]


def _is_axis(numbers: list[float], rows: list[list[str]]) -> bool:
    """Tell whether numbers run one way, as wavelengths do, and either dwarf those of `rows` or alone are even."""
    if set(np.sign(np.diff(numbers))) not in ({1}, {-1}) or not any(below := list(map(_last_numbers, rows))):
        return False
    is_even = [len(row) > 4 and np.allclose(np.diff(row), row[1] - row[0], rtol=0.05) for row in (numbers, *below)]
    is_apart = len(rows) > 1 and min(numbers) > 100 * max(1, *(abs(value) for row in below for value in row))
    return is_apart or (is_even[0] and not any(is_even[1:]))


def _is_prose(cells: list[str]) -> bool:
    return 2 * sum(cell.endswith(tuple(".!?。")) or cell.count(" ") > 3 for cell in cells) > len(cells)
