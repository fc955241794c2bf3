"""Tells the kinds of table apart without pyarrow, decodes text files, and finds their separator and first rows."""

from __future__ import annotations

import codecs
import contextlib
import csv
import io
import itertools
import json
import re
import sys
import zipfile
from collections import Counter
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import BinaryIO, TypeAlias

from batchwell.errors import DataError, as_data_error
from batchwell.formats.api import Location
from batchwell.formats.layout.names import KIND_OF_EXTENSION, is_media_name
from batchwell.formats.layout.words import is_path_heading
from batchwell.io.paths import listed_once, open_binary

# The number of a line or row, and its cells.
NumberedRow: TypeAlias = tuple[int, list[str]]

# The header lies within this many rows that are not blank.
HEAD_ROWS = 50
# This much of a file shows how it is written.
HEAD_BYTES = 1 << 16
MOST_CELL_CHARACTERS = 1 << 22
MOST_UNPACKED_BYTES = 1 << 29
EXCEL_HINT = re.compile(r'"?sep=([^"\w])"?\s*', re.IGNORECASE)
DELIMITED_SUFFIXES = (".csv", ".tsv", ".csv.gz", ".tsv.gz")
COMPRESSED_SUFFIX = r"(\.gz|\.zstd?|\.bz2|\.xz)"
# This many bytes show a file's compression.
SIGNATURE_BYTES = 10

_JSON_LINES_NAME = re.compile(rf".*\.(jsonl|ndjson){COMPRESSED_SUFFIX}?", re.IGNORECASE | re.DOTALL)
_JSON_NAME = re.compile(rf".*\.json(?P<compression>{COMPRESSED_SUFFIX})?", re.IGNORECASE | re.DOTALL)
_LIST_OF_OBJECTS = re.compile(r'\[\s*\{\s*"')
_KEY_OF_OBJECTS = re.compile(rf'"([^"\\]*)"\s*:\s*(?={_LIST_OF_OBJECTS.pattern})')
_MOST_KEYS_TRIED = 16
_COMPRESSIONS = {
    "gzip": re.compile(rb"\x1f\x8b"),
    # A file may start with a frame that is to be skipped, as those of pzstd do.
    "zstd": re.compile(rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18"),
    "bz2": re.compile(rb"BZh[1-9](1AY&SY|\x17rE8P\x90)"),
    "xz": re.compile(rb"\xfd7zXZ\0"),
}
_GAP = r"(?P<gap>)(?=[\s,;]|$) *+(?P<separator>[\t,;]?)"
_AFTER_EXTENSION = re.compile(rf"\.(?i:{'|'.join(sorted(KIND_OF_EXTENSION))}){_GAP}")
_WITHOUT_EXTENSION = re.compile(rf'(?:"[^"]*"|[^\t]+(?=\t)|[^\s,;]*){_GAP}')
_PIECE_BYTES = 1 << 22
_CONTROL = re.compile("[\x00-\x08\x0e-\x19\x1c-\x1f]")
_ENCODINGS = ["utf_16", "utf_16_le", "utf_16_be", "utf_32", "cp1252"]
# Any bytes pass for Windows-1252. Other scripts then give runs of accents, and UTF-8 gives pairs such as Ã©.
_FOLLOWING = bytes(range(0x80, 0xC0)).decode("cp1252", "ignore")
_GARBLED = re.compile(f"[^\x00-\x7f]{{4}}|[Â-ß][{_FOLLOWING}]|[à-ï][{_FOLLOWING}]{{2}}")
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


def compression_of(start: bytes) -> str | None:
    """Return the name of the compression of a file with these first bytes, if it has one."""
    return next((name for name, signature in _COMPRESSIONS.items() if signature.match(start)), None)


def unpacked(file: BinaryIO, compression: str, where: str, piece_bytes: int) -> Iterator[bytes]:
    """Yield the content of a compressed file in pieces."""
    import lzma

    import pyarrow as pa

    with as_data_error(
        (OSError, EOFError, lzma.LZMAError, pa.ArrowException),
        lambda error: f"{where}: the {compression} file is damaged or cut short ({error}). Fetch it again.",
    ):
        stream = lzma.LZMAFile(file) if compression == "xz" else pa.CompressedInputStream(file, compression)  # noqa: SIM115
        while piece := stream.read(piece_bytes):
            yield piece


def _read(path: Path, size: int | None = None) -> bytes:
    """Return the unpacked bytes of a file, or the first `size` of them."""
    with open_binary(path) as file:
        compression = compression_of(file.read(SIGNATURE_BYTES))
        file.seek(0)
        if compression is None:
            # With its size given, the file is read without a copy.
            length = file.seek(0, io.SEEK_END)
            file.seek(0)
            return file.read(size or length)
        pieces = unpacked(file, compression, str(path), size or _PIECE_BYTES)
        data = b"".join(itertools.islice(pieces, 1 if size else MOST_UNPACKED_BYTES // _PIECE_BYTES + 1))
    if len(data) > MOST_UNPACKED_BYTES:
        raise DataError(f"{path}: the file unpacks to over the limit of {MOST_UNPACKED_BYTES:,} bytes. Unpack it.")
    return data


def _find_encoding(head: bytes) -> str:
    """Return the likeliest encoding of text that is not UTF-8."""
    from charset_normalizer import from_bytes

    # It ranks text as prose, which a table is not. The right encoding is the one that shows line ends and no NULs.
    matches = from_bytes(head, cp_isolation=_ENCODINGS, threshold=100, preemptive_behaviour=False)
    ranks = {match.encoding: ("\0" not in str(match), len(re.findall("[\r\n,]", str(match)))) for match in matches}
    return max(ranks, key=ranks.__getitem__, default="cp1252")


def _is_wide(head: bytes) -> bool:
    """Tell whether text is in UTF-16 or UTF-32, which spell digits and separators with NULs."""
    return head.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) or head.count(0) > len(head) // 5


def encoding_of(head: bytes) -> str:
    """Return the encoding of a file by its first bytes. UTF-8 with a few bad bytes is still UTF-8."""
    if not _is_wide(head):
        with contextlib.suppress(UnicodeError):
            codecs.getincrementaldecoder("utf-8")().decode(head)
            return "utf-8"
        if _GARBLED.search(head.decode("cp1252", "replace")):
            return "utf-8"
    return _find_encoding(head)


def first_lines(location: Location) -> list[str] | None:
    """Return roughly the first lines of a text file that are not blank, or None for anything else."""
    path = location.path
    return listed_once((first_lines, path), lambda: _first_lines(path)) if path and location.is_file() else None


def text_of_head(head: bytes) -> str | None:
    """Return roughly what a file's first bytes say, or None if they have too many control characters for text."""
    text = head.decode(_find_encoding(head) if _is_wide(head) else "utf-8", "replace").lstrip("\ufeff")
    return None if len(_CONTROL.findall(text)) > 1 + len(text) // 100 else text


def _first_lines(path: Path) -> list[str] | None:
    head = _read(path, HEAD_BYTES)
    if (text := text_of_head(head)) is None:
        return None
    lines = [line[0].strip() for line in itertools.islice(re.finditer(r"\S[^\r\n]*", text), HEAD_ROWS + 1)]
    # The last may be cut short.
    return lines[:-1] if len(head) == HEAD_BYTES and len(lines) > 1 and lines[-1][0] not in '{"' else lines


def _as_utf8(data: bytes, given_encoding: str | None, where: str) -> bytes:
    def error(before: str, cause: str) -> DataError:
        line = len(re.split("\r\n?|\n", before))
        return DataError(f"{where}, line {line}: {cause}. Save the file as UTF-8, or name its encoding with encoding=.")

    if given_encoding is None and not _is_wide(data[:HEAD_BYTES]):
        with contextlib.suppress(UnicodeError):
            if data.isascii() or data.decode():
                return data
    encoding = given_encoding or _find_encoding(data[:HEAD_BYTES])
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError as cause:
        before = data[: cause.start].decode(encoding, "replace")
        raise error(before, f"the text is not valid {given_encoding or 'UTF-8, UTF-16 or Windows-1252'}") from None
    if given_encoding is None and encoding == "cp1252" and (garbled := _GARBLED.search(text)):
        raise error(text[: garbled.start()], "the text is neither UTF-8 throughout, nor UTF-16, nor Windows-1252")
    return text.encode("utf-8", "replace")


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
        width = width if has_values and len(lines[0].split()) >= len(words) else 1
    if evidence(best)[0] or width == 1 or any(map(is_path_heading, lines)):
        # A single column is read with a separator that it does not have.
        return next((separator for separator in _SEPARATORS if not any(separator in line for line in lines)), ",")
    return " " if count > len(lines) // 2 else None


def is_frame(value: object) -> bool:
    """Tell whether `value` is a DataFrame, without importing pandas."""
    return "pandas" in sys.modules and isinstance(value, sys.modules["pandas"].DataFrame)


def is_workbook(location: Location) -> bool:
    """Tell whether `location` is an xlsx file."""
    if location.path is None or not location.starts_with(b"PK\3\4"):
        return False
    try:
        with open_binary(location.path) as file, zipfile.ZipFile(file) as archive:
            return "xl/workbook.xml" in archive.namelist()
    except (zipfile.BadZipFile, NotImplementedError, OSError, ValueError):
        return location.path.suffix.lower() == ".xlsx"


def is_json(name: str, lines: list[str]) -> bool:
    """Tell whether a file is JSON Lines or a list of objects, by its name or its first `lines`."""
    if _JSON_LINES_NAME.fullmatch(name) or _LIST_OF_OBJECTS.match("".join(line[:8] for line in lines[:3])):
        return True
    if lines and (json_name := _JSON_NAME.fullmatch(name)):
        is_one_long_row = len(lines) == 1 and lines[0][0] == "{" and json_name["compression"]
        if is_one_long_row or lines[0].startswith(("[", "//", "/*")):
            return True
    with contextlib.suppress(ValueError, RecursionError):
        return len(lines) > 1 and isinstance(json.loads(lines[0]), dict) and lines[1][0] == "{"
    return False


def key_of_rows(name: str, lines: list[str]) -> str | None:
    """Return the first key that holds a list of objects, if a file is one JSON object such as `{"data": [...]}`."""
    head = "".join(lines)
    if not _JSON_NAME.fullmatch(name) or is_json(name, lines):
        return None
    for match in itertools.islice(_KEY_OF_OBJECTS.finditer(head), _MOST_KEYS_TRIED):
        # One brace closes all that is open only at the top level.
        with contextlib.suppress(ValueError, RecursionError):
            json.loads(head[: match.end()] + "0}")
            return match[1]
    return None


def split_line(line: str) -> tuple[str, str, str]:
    """Return a line's path, the separator after it ("" for spaces), and its labels."""
    # A path may hold spaces, so it runs to its closing quote or its extension, and only failing those to a separator.
    end = (line[:1] != '"' and _AFTER_EXTENSION.search(line)) or _WITHOUT_EXTENSION.match(line)
    assert end is not None
    return line[: end.start("gap")].strip('" '), end["separator"], line[end.end() :].strip()


class TextFile:
    """The whole of a text file, as UTF-8 in `data`. It ends with a line end."""

    def __init__(self, path: Path, encoding: str | None) -> None:
        self.name, self._first_lines = str(path), dict[int, list[str]]()
        data = _as_utf8(_read(path), encoding, self.name).removeprefix(codecs.BOM_UTF8)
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
        number, blank = start, None if any(separator in line for line in self.first_lines(start)) else ['""\n']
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
            if (any(cells) or row_lines == blank) and not (number == 1 and EXCEL_HINT.fullmatch(row_lines[0])):
                yield number, cells
            number += len(row_lines)
            row_lines.clear()
