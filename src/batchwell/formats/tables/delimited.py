"""Rows of cells from text with commas, semicolons, tabs, bars or spaces between them."""

from __future__ import annotations

import contextlib
import csv
import itertools
import re
from collections import Counter
from collections.abc import Generator, Iterable, Iterator
from pathlib import Path

from batchwell.errors import DataError
from batchwell.formats.tables.header import HEAD_ROWS, Row, is_path_heading
from batchwell.formats.tables.text_file import MOST_CHARACTERS, read_lines, too_long

# Ties go to the first: cells often hold commas, and seldom tabs.
_SEPARATORS = "\t;,|"
_EXCEL_HINT = re.compile(r'"?sep=([^"\w])"?\s*', re.IGNORECASE)
_QUOTED = re.compile(rf'(?<![^{_SEPARATORS}\s])"(?:[^"]|"")*+"?')


def find_separator(lines: list[str]) -> str | None:
    """What stands between the cells of a file that starts with `lines`. None if they do not form columns."""
    if lines and (hint := _EXCEL_HINT.fullmatch(lines[0])):
        return hint[1]
    lines = _QUOTED.sub("_", "\n".join(lines)).split("\n")[:HEAD_ROWS]

    def evidence(separator: str) -> tuple[int, int]:
        counts = [line.count(separator) for line in lines if separator in line.strip(" ")]
        if len(counts) <= len(lines) // 2 and not all(separator in line for line in lines[-2:]):
            return 0, 0
        return len(counts), max(Counter(counts).values())

    best = max(_SEPARATORS, key=evidence)
    if evidence(best)[0]:
        return best
    widths = Counter(len(line.split()) for line in lines)
    width, count = widths.most_common(1)[0]
    if width == 1 or any(is_path_heading(line) for line in lines):
        # One column. Any separator that it lacks will do.
        return next((separator for separator in _SEPARATORS if not any(separator in line for line in lines)), ",")
    return " " if count > len(lines) // 2 else None


@contextlib.contextmanager
def _cell_limit() -> Iterator[None]:
    # The csv module has only one limit, for the whole process.
    before = csv.field_size_limit(MOST_CHARACTERS)
    try:
        yield
    finally:
        csv.field_size_limit(before)


def _check_quotes(lines: list[str], separator: str, where: str) -> None:
    """A stray quote swallows the lines after it, which only strict parsing tells from a cell of several lines."""
    tight = (re.sub(f'" +(?={re.escape(separator)}|$)', '"', line) for line in lines)
    try:
        list(csv.reader(tight, delimiter=separator, skipinitialspace=True, strict=True))
    except csv.Error:
        raise DataError(f'{where}: a quote (") is not closed. Close it, or remove it.') from None


def read_rows(path: Path, separator: str) -> Generator[Row, None, None]:
    """The rows that are not blank, each with the line on which it starts."""
    record: list[str] = []

    def recorded(lines: Iterable[str]) -> Iterator[str]:
        for line in lines:
            record.append(line)
            yield line

    lines: Iterable[str] = read_lines(path)
    if separator == " ":
        lines = (line.replace("\t", " ").strip() + "\n" for line in lines)
    # With one line more, a quote left open on the last line runs over a line end like any other.
    reader = csv.reader(recorded(itertools.chain(lines, ["\n"])), delimiter=separator, skipinitialspace=True)
    number = 1
    with _cell_limit():
        try:
            for cells in reader:
                if len(record) > 1:
                    _check_quotes(record, separator, f"{path}, line {number}")
                cells = list(map(str.strip, cells))
                if separator == " " and cells[:1] == ["#"]:
                    cells[:2] = [" ".join(cells[:2])]
                if any(cells) and not (number == 1 and _EXCEL_HINT.fullmatch(record[0])):
                    yield number, cells
                number += len(record)
                record.clear()
        except csv.Error:
            raise too_long(f"{path}, line {number}") from None
