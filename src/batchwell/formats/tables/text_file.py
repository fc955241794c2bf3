"""Reads the lines of a text file, gzipped or not, in the encoding it was saved in, and divides them into cells."""

from __future__ import annotations

import contextlib
import csv
import functools
import gzip
import io
import itertools
import re
import zlib
from collections import Counter
from collections.abc import Generator, Iterable, Iterator
from pathlib import Path
from typing import BinaryIO, cast

from batchwell.dataset.doubts import Choice, ambiguous
from batchwell.errors import DataError
from batchwell.formats.api import Location
from batchwell.formats.tables.cells import HEAD_ROWS, NumberedRow, is_path_heading
from batchwell.io.paths import open_binary

# This limits one cell, and one line.
MOST_CHARACTERS = 1 << 22
# This limits a gzipped file, and a workbook.
MOST_UNPACKED_BYTES = 1 << 29

_BLOCK_BYTES = 1 << 18
_CONTROL = re.compile("[\x00-\x08\x0e-\x19\x1c-\x1f]")

# Ties go to the first: cells often hold commas, and seldom tabs.
_SEPARATORS = "\t;,|"
_EXCEL_HINT = re.compile(r'"?sep=([^"\w])"?\s*', re.IGNORECASE)
_QUOTED = re.compile(rf'(?<![^{_SEPARATORS}\s])"(?:[^"]|"")*+"?')

_TABLE_TEXT = re.compile(r"[^\0\r\n\t ,;.]*+[^\0]++$")
_ENCODINGS = ["utf_8", "utf_16", "utf_16_le", "utf_16_be", "utf_32", "cp1252"]
# An error shows the file's text in each of these, for the user to choose from.
_OFFERED_ENCODINGS = ("utf-8", "cp1252", "cp1250", "cp1251", "cp1253", "cp1256", "cp932", "gbk", "big5", "cp949")
# Any bytes pass for Windows-1252. Other scripts then give runs of accents, and UTF-8 gives pairs such as Ã©.
_FOLLOWING = bytes(range(0x80, 0xC0)).decode("cp1252", "ignore")
_GARBLED = re.compile(f"[^\x00-\x7f]{{4}}|[Â-ß][{_FOLLOWING}]|[à-ï][{_FOLLOWING}]{{2}}")


@contextlib.contextmanager
def _opened(path: Path) -> Iterator[BinaryIO]:
    try:
        with open_binary(path) as file:
            is_packed = file.read(2) == b"\x1f\x8b"
            file.seek(0)
            yield cast(BinaryIO, gzip.GzipFile(fileobj=file)) if is_packed else file
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise DataError(f"{path}: the gzip file is damaged or cut short ({error}). Fetch it again.") from error


def _block(file: BinaryIO) -> bytes:
    """Read a block, and on to the next four ASCII bytes, so that no character is cut in two."""
    block = bytearray(file.read(_BLOCK_BYTES))
    while not block[-4:].isascii() and len(block) < 2 * _BLOCK_BYTES and (more := file.read(4)):
        block += more
    return bytes(block)


def _guess_encoding(sample: bytes) -> str | None:
    """Return the likeliest of the documented encodings, or None if `sample` is valid in none."""
    from charset_normalizer import from_bytes

    # Tables are not prose, and the default threshold refuses many for their punctuation.
    matches = from_bytes(sample, cp_isolation=_ENCODINGS, threshold=100, preemptive_behaviour=False)
    # They are ranked as prose too. A table has separators and no NULs, and is hardly ever valid UTF-8 by chance.
    best = max(matches, key=lambda one: (bool(_TABLE_TEXT.match(str(one))), one.encoding == "utf_8"), default=None)
    return best.encoding if best else None


def _rough_lines(head: bytes, encoding: str, start: int = 1) -> list[str]:
    """Return the lines of a file's first block that are not blank, from line `start`. Binary data has none."""
    text = head.decode(encoding, "replace").lstrip("\ufeff")
    if len(_CONTROL.findall(text)) > len(text) // 20:
        return []
    lines = [line for line in re.split("\r\n?|\n", text)[start - 1 :] if line.strip()]
    return lines[:-1] if len(head) >= _BLOCK_BYTES and len(lines) > 1 else lines


def possible_starts(location: Location) -> Iterator[list[str]]:
    """Yield a text file's first lines as UTF-8, and then as guessed. A format is found before `encoding=` is known."""
    if location.path is not None and location.is_file():
        with _opened(location.path) as file:
            head = _block(file)
        if lines := _rough_lines(head, "utf-8"):
            yield lines
        if (encoding := _guess_encoding(head)) and (lines := _rough_lines(head, encoding)):
            yield lines


class TextFile:
    """This is a table or list on disk. Its encoding and separator are those given, or else are found from it."""

    def __init__(self, path: Path, encoding: str | None, separator: str | None) -> None:
        self.path, self._given_encoding, self._given_separator = path, encoding, separator
        with _opened(path) as file:
            if isinstance(file, gzip.GzipFile) and file.seek(MOST_UNPACKED_BYTES + 1) > MOST_UNPACKED_BYTES:
                raise DataError(
                    f"{path}: the file unpacks to more than the limit of {MOST_UNPACKED_BYTES:,} bytes. "
                    "Unpack it with gunzip, and open the result."
                )
            file.seek(0)
            self._head = _block(file)

    @functools.cached_property
    def _sample(self) -> bytes:
        """This is the first block that is more than ASCII, since the first accent may come late in a long file."""
        with _opened(self.path) as file:
            return next((block for block in iter(lambda: _block(file), b"") if not block.isascii()), self._head)

    @functools.cached_property
    def encoding(self) -> str:
        found = self._given_encoding or _guess_encoding(self._sample)
        if found is None:
            raise self._encoding_error(str(self.path), "the text is neither UTF-8, UTF-16 nor Windows-1252")
        return found

    def other_encodings(self) -> list[Choice]:
        """Return a choice for each usual encoding that the file is valid in, with some of the text that it gives."""
        choices: list[Choice] = []
        for encoding in _OFFERED_ENCODINGS:
            with contextlib.suppress(UnicodeError), _opened(self.path) as file:
                lines = io.TextIOWrapper(file, encoding)
                pieces = iter(functools.partial(lines.read, _BLOCK_BYTES), "")
                shown = [found[0] for piece in pieces if (found := re.search(r"\w{0,9}[^\x00-\x7f].{0,20}", piece))]
                if shown and b"\0" not in self._head:
                    choices.append(({"encoding": encoding}, f"gives {shown[0]!r}"))
        # Text of another encoding is hardly ever valid UTF-8.
        return choices[:1] if choices and choices[0][0]["encoding"] == "utf-8" else choices

    def _encoding_error(self, where: str, cause: str) -> DataError:
        fix = "Save the file as UTF-8, or name its encoding with encoding=."
        return ambiguous(where, f"{cause}. {fix}", self.other_encodings())

    def first_lines(self, start: int = 1) -> list[str]:
        """Return roughly how the file goes on from line `start`, without blank lines."""
        return _rough_lines(self._head, self.encoding, start)

    def separator(self, start: int = 1) -> str:
        """Return what stands between the cells, from line `start` on."""
        lines = self.first_lines()
        if lines and not is_excel_hint(lines[0]):
            lines = self.first_lines(start)
        return self._given_separator or (find_separator(lines) if lines else None) or " "

    def _check_characters(self, line: str, damage: str, where: str) -> None:
        if "\0" in line:
            raise DataError(f"{where}: there is a NUL character, so the file is damaged or not text. Remove it.")
        if self._given_encoding is None and self.encoding == "cp1252" and _GARBLED.search(line):
            raise self._encoding_error(where, "the text is neither UTF-8 throughout, nor UTF-16, nor Windows-1252")
        if re.search(damage, line):
            name = self.encoding.upper().replace("_", "-")
            raise self._encoding_error(where, f"some characters are not valid {name}, or are damaged")

    def _next_line(self, file: io.TextIOWrapper, number: int) -> str:
        try:
            return file.readline(MOST_CHARACTERS + 1)
        except UnicodeError as error:
            raise self._encoding_error(f"{self.path}, line {number}", f"the text is damaged ({error})") from None

    def lines(self, *, may_hold_replacements: bool = False) -> Iterator[str]:
        """Yield each line, with "\\n" for any line end. Web text may hold U+FFFD, which otherwise shows damage."""
        errors, damage = ("surrogateescape", "[\udc80-\udcff]") if may_hold_replacements else ("replace", "\ufffd")
        with _opened(self.path) as packed, io.TextIOWrapper(packed, self.encoding, errors) as file:
            number = 0
            while line := self._next_line(file, number + 1):
                number += 1
                if len(line) > MOST_CHARACTERS:
                    raise too_long_error(f"{self.path}, line {number}")
                if "\0" in line or not line.isascii():
                    self._check_characters(line, damage, f"{self.path}, line {number}")
                    # Files that were joined end to end have a mark at each start.
                    line = line.lstrip("\ufeff")
                yield line


def too_long_error(where: str) -> DataError:
    """Return the error for a cell or line that is over the limit."""
    return DataError(
        f"{where}: a cell or line is longer than the limit of {MOST_CHARACTERS:,} characters. "
        "Shorten it, or close the quote that is left open."
    )


def is_excel_hint(line: str) -> bool:
    """Tell whether `line` only names the separator, as `sep=;` does."""
    return _EXCEL_HINT.fullmatch(line) is not None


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


def read_rows(file: TextFile, separator: str, start: int = 1) -> Generator[NumberedRow, None, None]:
    """Yield the rows from line `start` that are not blank, each with the line on which it starts."""
    record: list[str] = []

    def recorded(lines: Iterable[str]) -> Iterator[str]:
        for line in lines:
            record.append(line)
            yield line

    lines: Iterable[str] = itertools.islice(file.lines(), start - 1, None)
    if separator == " ":
        lines = (line.replace("\t", " ").strip() + "\n" for line in lines)
    # With one line more, a quote left open on the last line runs over a line end like any other.
    reader = csv.reader(recorded(itertools.chain(lines, ["\n"])), delimiter=separator, skipinitialspace=True)
    number = start
    with _cell_limit():
        try:
            for cells in reader:
                if len(record) > 1:
                    _check_quotes(record, separator, f"{file.path}, line {number}")
                cells = list(map(str.strip, cells))
                if separator == " " and cells[:1] == ["#"]:
                    cells[:2] = [" ".join(cells[:2])]
                if any(cells) and not (number == 1 and is_excel_hint(record[0])):
                    yield number, cells
                number += len(record)
                record.clear()
        except csv.Error:
            raise too_long_error(f"{file.path}, line {number}") from None
