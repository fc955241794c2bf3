"""Holds a delimited text file in memory, and finds its separator, its lines and its rows without pyarrow."""

from __future__ import annotations

import codecs
import csv
import io
import itertools
import re
from collections import Counter
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TypeAlias

from batchwell.errors import DataError
from batchwell.formats.layout.names import KIND_OF_EXTENSION, is_media_name
from batchwell.formats.layout.words import is_path_heading
from batchwell.formats.tables.text_bytes import as_utf8, read_unpacked

# The number of a line or row, and its cells.
NumberedRow: TypeAlias = tuple[int, list[str]]

# The header lies within this many rows that are not blank.
HEAD_ROWS = 50
MOST_CELL_CHARACTERS = 1 << 22
EXCEL_HINT = re.compile(r'"?sep=([^"\w])"?\s*', re.IGNORECASE)
DELIMITED_SUFFIXES = (".csv", ".tsv", ".csv.gz", ".tsv.gz")

_GAP = r"(?P<gap>)(?=[\s,;]|$) *+(?P<separator>[\t,;]?)"
_AFTER_EXTENSION = re.compile(rf"\.(?i:{'|'.join(sorted(KIND_OF_EXTENSION))}){_GAP}")
_WITHOUT_EXTENSION = re.compile(rf'(?:"[^"]*"|[^\t]+(?=\t)|[^\s,;]*){_GAP}')
# Ties go to the first: cells often hold commas, and seldom tabs.
_SEPARATORS = "\t;,|"
_NUMBER = re.compile(r"[-+]?[.,]?\d[\d.,]*([eE][-+]?\d+)?")
_ONE_VALUE = re.compile(r"[-+]?(\d+|\d{1,3}(\.\d{3})+)(,\d+)?|[^\t;,|]*")
_OPEN_QUOTE = re.compile(rf'"(?<![^{_SEPARATORS}\s]")')
_QUOTED = re.compile(rf'{_OPEN_QUOTE.pattern}(?:[^"]|"")*+"')


class NoRows(DataError):
    """A table has no rows. The arguments are its name and any headings."""

    def __str__(self) -> str:
        return f"{self.args[0]}: there are no rows{' below the header' if self.args[1:] else ''}. Add some."


def find_separator(lines: list[str], names_image: Callable[[str], bool] | None = None) -> str | None:
    """Return what stands between the cells of a file that starts with `lines`, or None if they form no columns.

    `names_image` is given for a CSV file, which spaces divide only beside images, or numbers below enough headings.
    """
    if hint := EXCEL_HINT.fullmatch(lines[0]):
        return hint[1]
    lines = [line for line in lines[:HEAD_ROWS] if not line.startswith("# ")] or lines[:1]
    lines = _QUOTED.sub("_", "\n".join(lines)).split("\n")
    # The lines may end within a cell of many lines.
    lines = list(itertools.takewhile(lambda line: not _OPEN_QUOTE.search(line), lines)) or lines

    def evidence(separator: str) -> tuple[int, int]:
        """Return how many lines have the separator, and how many of them agree in their number of cells."""
        counts = [line.count(separator) for line in lines if separator in line]
        if len(counts) <= len(lines) // 2 and not all(separator in line for line in lines[-2:]):
            return 0, 0
        return len(counts), max(Counter(counts).values())

    best = max(_SEPARATORS, key=evidence)
    # One heading above 12,50 and 3,99 is no title above two columns.
    has_decimal_commas = best not in lines[0] and not lines[0].isdigit() and all(map(_ONE_VALUE.fullmatch, lines[1:]))
    if evidence(best)[0] and not has_decimal_commas:
        return best
    width, count = Counter(len(line.split()) for line in lines).most_common(1)[0]
    if names_image and not any(map(is_media_name, words := lines[-1].split())):
        has_values = any(_NUMBER.fullmatch(word) or names_image(word) for word in words)
        if not has_values or len(lines[0].split()) < len(words):
            width = 1
    if evidence(best)[0] or width == 1 or any(map(is_path_heading, lines)):
        # A single column is read with a separator that it does not have.
        return next((separator for separator in _SEPARATORS if not any(separator in line for line in lines)), ",")
    return " " if count > len(lines) // 2 else None


def split_line(line: str) -> tuple[str, str, str]:
    """Return a line's path, the separator after it ("" for spaces), and its labels."""
    # A path may hold spaces, so it runs to its closing quote or its extension, and only failing those to a separator.
    end = (line[:1] != '"' and _AFTER_EXTENSION.search(line)) or _WITHOUT_EXTENSION.match(line)
    assert end is not None
    return line[: end.start("gap")].strip('" '), end["separator"], line[end.end() :].strip()


class TextFile:
    """The whole of a text file, as UTF-8 in `data`. It ends with a line end."""

    def __init__(self, path: Path, encoding: str | None) -> None:
        self.name = str(path)
        self._first_lines: dict[int, list[str]] = {}
        data = as_utf8(read_unpacked(path), encoding, self.name).removeprefix(codecs.BOM_UTF8)
        if codecs.BOM_UTF8[0] in data:
            # Files that were joined end to end have a mark at each start.
            data = data.replace(b"\n" + codecs.BOM_UTF8, b"\n")
        if data.startswith(b"```"):
            # Text copied from Markdown keeps its fence, which would pass for a heading. Its lines become blank.
            data = re.sub(rb"\A```\w*|(?<=\n)```\s*\Z", b"", data)
        self.data = data if data.endswith((b"\n", b"\r")) else data + b"\n"
        if 0 in data:
            line = len(data[: data.index(0) + 1].splitlines())
            raise DataError(f"{path}, line {line}: there is a NUL character, which no table holds. Remove it.")

    def lines(self, start: int = 1) -> Iterator[str]:
        """Yield the lines from number `start` on, with "\\n" for any line end."""
        return itertools.islice(io.TextIOWrapper(io.BytesIO(self.data), "utf-8"), start - 1, None)

    def first_lines(self, start: int = 1) -> list[str]:
        """Return the first lines from number `start` on that are not blank."""
        if start not in self._first_lines:
            lines = (line.strip(" \n") for line in self.lines(start) if line.strip())
            self._first_lines[start] = list(itertools.islice(lines, HEAD_ROWS))
        return self._first_lines[start]

    def rows(self, separator: str, has_quotes: bool = True, start: int = 1) -> Iterator[NumberedRow]:
        """Yield the rows that are not blank, each with the line on which it starts. This is slower than pyarrow."""
        row_lines: list[str] = []

        def recorded_lines() -> Iterator[str]:
            # With one line more, a quote left open on the last line runs over a line end like any other.
            for line in itertools.chain(self.lines(start), ["\n"]):
                row_lines.append(line.replace("\t", " ").strip() + "\n" if separator == " " else line)
                yield row_lines[-1]

        quote = '"' if has_quotes else None
        reader = csv.reader(recorded_lines(), delimiter=separator, skipinitialspace=True, quotechar=quote)
        # Where there is no separator to show a row that is blank, writers put "".
        blank_row = None if any(separator in line for line in self.first_lines(start)) else ['""\n']
        number = start
        while True:
            # The csv module has one limit for the whole process.
            usual_limit = csv.field_size_limit(MOST_CELL_CHARACTERS)
            try:
                cells = next(reader, None)
                if len(row_lines) > 1:
                    # Only strict parsing tells a stray quote from a cell of several lines.
                    tight = (re.sub(f'" ++(?={re.escape(separator)}|$)', '"', line) for line in row_lines)
                    list(csv.reader(tight, delimiter=separator, skipinitialspace=True, strict=True))
            except csv.Error:
                raise DataError(
                    f'{self.name}, line {number}: a quote (") is not closed, or a cell is longer than the limit of '
                    f"{MOST_CELL_CHARACTERS:,} characters. Correct the line."
                ) from None
            finally:
                csv.field_size_limit(usual_limit)
            if cells is None:
                return
            cells = list(map(str.strip, cells))
            if separator == " " and cells[:1] == ["#"]:
                cells[:2] = [" ".join(cells[:2])]
            if (any(cells) or row_lines == blank_row) and not (number == 1 and EXCEL_HINT.fullmatch(row_lines[0])):
                yield number, cells
            number += len(row_lines)
            row_lines.clear()
