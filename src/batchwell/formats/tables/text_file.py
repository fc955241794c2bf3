"""The lines of a text file, in whichever encoding it was saved."""

from __future__ import annotations

import codecs
import re
from collections.abc import Iterator
from pathlib import Path

from batchwell.errors import DataError

# For one cell, and for one line.
MOST_CHARACTERS = 1 << 22

_HEAD_BYTES = 1 << 18
_BLOCK_BYTES = 1 << 20
_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
    (codecs.BOM_UTF8, "utf-8-sig"),
)
_CONTROL = re.compile("[\x00-\x08\x0e-\x19\x1c-\x1f]")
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


def _head(path: Path) -> bytes:
    with path.open("rb") as file:
        return file.read(_HEAD_BYTES)


def first_lines(source: object) -> list[str]:
    """Roughly how a file starts, without blank lines. Nothing if `source` is not a text file."""
    if not isinstance(source, Path) or not source.is_file():
        return []
    head = _head(source)
    text = head.decode(_evident_encoding(head) or "utf-8", "replace")
    if len(_CONTROL.findall(text)) > len(text) // 20:
        return []
    lines = [line for line in re.split("[\r\n]+", text) if line.strip()]
    return lines[:-1] if len(head) == _HEAD_BYTES and len(lines) > 1 else lines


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


def read_lines(path: Path) -> Iterator[str]:
    """Each line, with "\\n" for any line end."""
    encoding = _encoding(path)
    with path.open(encoding=encoding, errors="replace") as file:
        number = 0
        while line := file.readline(MOST_CHARACTERS + 1):
            number += 1
            if len(line) > MOST_CHARACTERS:
                raise too_long(f"{path}, line {number}")
            if "\0" in line or not line.isascii():
                _check_characters(line, encoding, f"{path}, line {number}")
                # Files that were joined end to end have a mark at each start.
                line = line.lstrip("\ufeff")
            yield line


def too_long(where: str) -> DataError:
    return DataError(
        f"{where}: a cell or line is longer than the limit of {MOST_CHARACTERS:,} characters. "
        "Shorten it, or close the quote that is left open."
    )
