"""Reads the lines of a text file in whichever encoding it was saved, and divides them into rows of cells."""

from __future__ import annotations

import codecs
import contextlib
import csv
import itertools
import re
from collections import Counter
from collections.abc import Generator, Iterable, Iterator
from pathlib import Path

from batchwell.errors import DataError
from batchwell.formats.shared.format import Location
from batchwell.formats.tables.cells import HEAD_ROWS, NumberedRow, is_path_heading

# This limits one cell, and one line.
MOST_CHARACTERS = 1 << 22

_HEAD_BYTES = 1 << 18
_CONTROL = re.compile("[\x00-\x08\x0e-\x19\x1c-\x1f]")

# Ties go to the first: cells often hold commas, and seldom tabs.
_SEPARATORS = "\t;,|"
_EXCEL_HINT = re.compile(r'"?sep=([^"\w])"?\s*', re.IGNORECASE)
_QUOTED = re.compile(rf'(?<![^{_SEPARATORS}\s])"(?:[^"]|"")*+"?')


# The encoding is found and checked by these constants and the three functions after them.
_BLOCK_BYTES = 1 << 20
_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
    (codecs.BOM_UTF8, "utf-8-sig"),
)
_VALID_MULTIBYTE = re.compile("[^\x00-\x7f\udc80-\udcff]")
# Western words have few accents in a row. Words of other scripts, read as Windows-1252, have nothing else.
_NOT_WESTERN = re.compile("[^\x00-\x7f]{4}|\ufffd")
_SAVE_AS_UTF8 = "Save the file as UTF-8."


def _evident_encoding(head: bytes) -> str | None:
    for mark, encoding in _MARKS:
        if head.startswith(mark):
            return encoding
    # Without a mark, UTF-16 shows by the zero half of each ASCII character.
    even, odd = head[::2].count(0), head[1::2].count(0)
    if max(even, odd) > len(head) // 4 and min(even, odd) <= len(head) // 64:
        return "utf-16-be" if even > odd else "utf-16-le"
    return None


def _encoding(path: Path) -> str:
    evident = _evident_encoding(_head(path))
    if evident:
        return evident
    decoder = codecs.getincrementaldecoder("utf-8")("surrogateescape")
    with path.open("rb") as file:
        while block := file.read(_BLOCK_BYTES):
            text = decoder.decode(block)
            if not text.isascii() and _VALID_MULTIBYTE.search(text):
                return "utf-8"
    return "cp1252"


def _check_characters(line: str, encoding: str, where: str) -> None:
    if "\0" in line:
        raise DataError(f"{where}: there is a NUL character, so the file is damaged or not text. Remove it.")
    if encoding == "cp1252" and _NOT_WESTERN.search(line):
        raise DataError(f"{where}: the text is neither UTF-8, UTF-16 nor Windows-1252. {_SAVE_AS_UTF8}")
    if "\ufffd" in line:
        raise DataError(
            f"{where}: some characters are not valid {encoding.removesuffix('-sig').upper()}, so the file is damaged "
            f"or in another encoding. Correct them. {_SAVE_AS_UTF8}"
        )


def _head(path: Path) -> bytes:
    with path.open("rb") as file:
        return file.read(_HEAD_BYTES)


def first_lines(location: Location) -> list[str]:
    """Return roughly how a file starts, without blank lines. Anything but a text file has no lines."""
    if location.path is None or not location.is_file():
        return []
    head = _head(location.path)
    text = head.decode(_evident_encoding(head) or "utf-8", "replace")
    if len(_CONTROL.findall(text)) > len(text) // 20:
        return []
    lines = [line for line in re.split("[\r\n]+", text) if line.strip()]
    return lines[:-1] if len(head) == _HEAD_BYTES and len(lines) > 1 else lines


def read_lines(path: Path) -> Iterator[str]:
    """Yield each line, with "\\n" for any line end."""
    encoding = _encoding(path)
    with path.open(encoding=encoding, errors="replace") as file:
        number = 0
        while line := file.readline(MOST_CHARACTERS + 1):
            number += 1
            if len(line) > MOST_CHARACTERS:
                raise too_long_error(f"{path}, line {number}")
            if "\0" in line or not line.isascii():
                _check_characters(line, encoding, f"{path}, line {number}")
                # Files that were joined end to end have a mark at each start.
                line = line.lstrip("\ufeff")
            yield line


def too_long_error(where: str) -> DataError:
    """Return the error for a cell or line that is over the limit."""
    return DataError(
        f"{where}: a cell or line is longer than the limit of {MOST_CHARACTERS:,} characters. "
        "Shorten it, or close the quote that is left open."
    )


def find_separator(lines: list[str]) -> str | None:
    """Return what stands between the cells of a file that starts with `lines`, or None if they form no columns."""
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
    """Raise DataError if a stray quote swallowed these lines. Only strict parsing tells that from one long cell."""
    tight = (re.sub(f'" +(?={re.escape(separator)}|$)', '"', line) for line in lines)
    try:
        list(csv.reader(tight, delimiter=separator, skipinitialspace=True, strict=True))
    except csv.Error:
        raise DataError(f'{where}: a quote (") is not closed. Close it, or remove it.') from None


def read_rows(path: Path, separator: str) -> Generator[NumberedRow, None, None]:
    """Yield the rows that are not blank, each with the line on which it starts."""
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
            raise too_long_error(f"{path}, line {number}") from None
