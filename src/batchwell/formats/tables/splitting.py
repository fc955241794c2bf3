"""Cuts a file of text into records as it is read: into lines, or into the items of one JSON list."""

from __future__ import annotations

import codecs
import functools
import io
import itertools
from collections.abc import Iterable, Iterator
from typing import Literal, NamedTuple, TypeAlias

import numpy as np

from batchwell._native.arrays import Array, Rows
from batchwell.errors import DataError
from batchwell.formats.tables.text_bytes import (
    HEAD_BYTES,
    SIGNATURE_BYTES,
    compression_of,
    encoding_of,
    text_of_head,
    unpacked,
)
from batchwell.io.store import File, FileObject

Syntax: TypeAlias = Literal["lines", "json lines", "json list"]

MOST_RECORD_BYTES = 1 << 30
NOT_UTF8 = "the text is not valid UTF-8. Save it as that, or name its encoding with encoding=."
NOT_AN_OBJECT_FIX = """Put each row in an object, as in {"value": ...}, or pass format='text' for lines of text."""
_PIECE_BYTES, _REMOTE_BUFFER_BYTES = 1 << 20, 1 << 23
_DEPTH_STEPS = np.zeros(256, np.int8)
_DEPTH_STEPS[list(b"[{")], _DEPTH_STEPS[list(b"]}")] = 1, -1
_STRUCTURE = bytes(byte in b'[]{},"' for byte in range(256))


class Chunk(NamedTuple):
    """Some neighbouring records, each with its offset and its number as a line or an item, from 1."""

    records: list[bytes]
    offsets: Rows
    numbers: Rows


class Form(NamedTuple):
    """How a file is written."""

    compression: str | None
    encoding: str
    syntax: Syntax

    @property
    def is_streamed(self) -> bool:
        """Whether a record can only be reached by decoding all those before it."""
        return self.compression is not None or self.encoding != "utf-8"


def _unpacked(file: File, compression: str | None, piece_bytes: int = _PIECE_BYTES) -> Iterator[bytes]:
    # Each request to a server should be a long one, unless only the head is wanted.
    is_long = file.store.reads_by_request and piece_bytes == _PIECE_BYTES
    stream = io.BufferedReader(FileObject(file), _REMOTE_BUFFER_BYTES if is_long else HEAD_BYTES)
    if compression:
        return unpacked(stream, compression, file.path, piece_bytes)
    return iter(functools.partial(stream.read, piece_bytes), b"")


def _as_utf8(pieces: Iterable[bytes], encoding: str, where: str) -> Iterator[bytes]:
    line = 1
    try:
        for text in codecs.iterdecode(pieces, encoding):
            line += text.count("\n")
            yield text.encode("utf-8", "replace")
    except UnicodeError:
        raise DataError(
            f"{where}, line {line} or later: the text is not valid {encoding}. Save the file as UTF-8, or name its "
            "encoding with encoding=."
        ) from None


def form_of(file: File, given_encoding: str | None, is_json: bool) -> Form:
    """Tell from a file's first bytes how it is written."""
    compression = compression_of(file.read(0, min(file.size, SIGNATURE_BYTES)))
    head = next(_unpacked(file, compression, HEAD_BYTES), b"")
    if not is_json and given_encoding is None and text_of_head(head) is None:
        raise DataError(
            f"{file.path}: this is not a text file, nor one compressed with gzip, Zstandard, bzip2 or xz. Unpack it, "
            "or leave format= out to have the format found. If it is text, name its encoding with encoding=."
        )
    encoding = codecs.lookup(given_encoding or encoding_of(head)).name.removesuffix("-sig")
    if not is_json:
        return Form(compression, encoding, "lines")
    is_list = head.decode(encoding, "ignore").lstrip("\ufeff \t\r\n").startswith("[")
    return Form(compression, encoding, "json list" if is_list else "json lines")


def _sizes(records: list[bytes]) -> Rows:
    return np.fromiter(map(len, records), np.int64, len(records))


def _check_size(size: int, where: str) -> None:
    if size > MOST_RECORD_BYTES:
        raise DataError(f"{where}: one row is over the limit of {MOST_RECORD_BYTES:,} bytes. Divide it.")


def _whole_lines(pieces: Iterable[bytes], where: str) -> Iterator[list[bytes]]:
    """Yield runs of lines, with their ends."""
    pending: list[bytes] = []
    for piece in pieces:
        pending.append(piece)
        _check_size(sum(map(len, pending)), where)
        if b"\n" in piece or b"\r" in piece:
            lines = b"".join(pending).splitlines(keepends=True)
            # A "\r" may be half of a line's end.
            pending = [] if lines[-1].endswith(b"\n") else [lines.pop()]
            yield lines
    yield b"".join(pending).splitlines(keepends=True)


def _is_json_row(line: bytes) -> bool:
    # Text that was copied from Markdown keeps its fence.
    return bool(line.strip()) and not line.startswith(b"```")


def _lines(pieces: Iterable[bytes], is_json: bool, where: str) -> Iterator[Chunk]:
    offset, number = 0, 1
    for lines in filter(None, _whole_lines(pieces, where)):
        sizes = _sizes(lines)
        stops = offset + np.cumsum(sizes)
        numbers = np.arange(number, number + len(lines))
        offset, number = int(stops[-1]), number + len(lines)
        first_bytes = {line[0] for line in lines}
        if codecs.BOM_UTF8[0] in first_bytes:
            # Files that were joined end to end have a mark at each start.
            lines = [line.removeprefix(codecs.BOM_UTF8) for line in lines]
            sizes = _sizes(lines)
        if (is_json and first_bytes != {ord("{")}) or not sizes.all():
            is_row = np.array(list(map(_is_json_row, lines))) if is_json else sizes > 0
            lines = list(itertools.compress(lines, is_row))
            stops, sizes, numbers = stops[is_row], sizes[is_row], numbers[is_row]
        yield Chunk(lines, stops - sizes, numbers)


def _item_ends(data: bytes) -> tuple[Rows, bool]:
    """Return the places of the commas between a list's items, and whether the last place is that of its end.

    `data` starts with an item.
    """
    # Without escapes, quotes open and close strings in turn.
    data = data.replace(b"\\\\", b"__").replace(b'\\"', b"__")
    letters = np.frombuffer(data, np.uint8)
    places = np.flatnonzero(np.frombuffer(data.translate(_STRUCTURE), bool))
    is_quote: Array = letters[places] == ord('"')
    places = places[~is_quote & (np.cumsum(is_quote) % 2 == 0)]
    depths = np.cumsum(_DEPTH_STEPS[letters[places]])
    count = int(np.argmax(np.append(depths, -1) < 0))
    commas = places[:count][(depths[:count] == 0) & (letters[places[:count]] == ord(","))]
    return np.append(commas, places[count : count + 1]), count < len(places)


def _items(pieces: Iterable[bytes], where: str) -> Iterator[Chunk]:
    pieces = iter(pieces)
    head = next(piece for piece in itertools.accumulate(pieces) if b"[" in piece)
    offset, number = head.index(b"[") + 1, 1
    data = head[offset:]
    while True:
        ends, is_closed = _item_ends(data)
        starts = np.append(0, ends + 1)
        spans = [data[start:stop] for start, stop in zip(starts.tolist(), ends.tolist(), strict=False)]
        # An empty list has no item, and a comma after the last one adds none.
        if is_closed and not spans[-1].strip():
            spans.pop()
        items = list(map(bytes.lstrip, spans))
        offsets = offset + ends[: len(items)] - _sizes(items)
        yield Chunk(list(map(bytes.rstrip, items)), offsets, np.arange(number, number + len(items)))
        data, offset, number = data[starts[-1] :], offset + int(starts[-1]), number + len(items)
        if is_closed:
            break
        _check_size(len(data), where)
        # A long item is searched again only when it has doubled.
        if not (more := list(itertools.islice(pieces, 1 + len(data) // _PIECE_BYTES))):
            raise DataError(
                f"{where}, item {number}: the JSON list does not end. If the file was cut short, fetch it again. "
                "Otherwise look for a missing quote or bracket here."
            )
        data = b"".join([data, *more])
    if any(piece.strip() for piece in itertools.chain([data], pieces)):
        raise DataError(
            f"{where}, item {max(1, number - 1)}: the JSON list ends here, but more text follows. Write one list of "
            f"objects, or one object on each line. If each line is a list: {NOT_AN_OBJECT_FIX}"
        )


def chunks_of(file: File, form: Form) -> Iterator[Chunk]:
    """Yield all the records of a file, in UTF-8. Their offsets only mean something unless the file is streamed."""
    pieces = _unpacked(file, form.compression)
    if form.encoding != "utf-8":
        pieces = _as_utf8(pieces, form.encoding, file.path)
    if form.syntax == "json list":
        return _items(pieces, file.path)
    return _lines(pieces, form.syntax == "json lines", file.path)
