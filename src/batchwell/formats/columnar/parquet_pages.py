"""Finds where each value of an uncompressed column of bytes lies in a Parquet file, which pyarrow does not tell.

Only the pages' headers and the values' lengths are read, unless a page has a checksum. Damage raises ValueError.
"""

from __future__ import annotations

import io
import zlib
from array import array
from typing import BinaryIO

import numpy as np

from batchwell._native.arrays import Rows, ceil_div
from batchwell.formats.columnar.parquet_metadata import Struct, count_in, page_header, varint
from batchwell.io.store import File, FileObject

# The numbers of Parquet's Thrift definition: kinds of page, encodings, and the fields of a page's header.
_DATA_PAGE, _DICTIONARY_PAGE, _DATA_PAGE_V2 = 0, 2, 3
_PLAIN, _RLE, _DICTIONARY_ENCODINGS = 0, 3, (2, 8)
_KIND, _UNPACKED_SIZE, _SIZE, _CHECKSUM, _DATA_HEADER, _DICTIONARY_HEADER, _V2_HEADER = 1, 2, 3, 4, 5, 7, 8
_BUFFER_BYTES, _CHECKED_BYTES = 4096, 1 << 22


def _exactly(stream: BinaryIO, size: int) -> bytes:
    if len(data := stream.read(size)) != size:
        raise ValueError("a page is cut short")
    return data


def _runs(data: bytes, width: int, count: int) -> Rows:
    """Decode `count` numbers of `width` bits, from runs that are each one number repeated or several packed."""
    if width > 32:
        raise ValueError("the numbers of a page are too wide")
    out, done, cursor = np.zeros(count, np.int64), 0, 0
    while done < count:
        head, cursor = varint(data, cursor)
        length, is_packed = divmod(head, 2)
        length = min(8 * length if is_packed else length, count - done)
        run = np.frombuffer(data, np.uint8, ceil_div(width * length if is_packed else width, 8), cursor)
        if is_packed:
            bits = np.unpackbits(run, count=length * width, bitorder="little")
            out[done : done + length] = bits.reshape(length, width) @ (1 << np.arange(width))
        else:
            if (value := int.from_bytes(run, "little")) >> width:
                raise ValueError("a number of a page is too wide")
            out[done : done + length] = value
        done, cursor = done + length, cursor + len(run)
    return out


def _plain_spans(stream: BinaryIO, count: int, end: int) -> Rows:
    """Step over `count` values that each follow their length, and that must fill their page up to `end`."""
    spans, cursor = array("q"), stream.tell()
    for _ in range(min(count, (end - cursor) // 4)):
        stream.seek(cursor)
        size = int.from_bytes(stream.read(4), "little")
        spans.extend((cursor + 4, size))
        cursor += 4 + size
        if cursor > end:
            break
    # Some writers pad a page with a few zeros.
    stream.seek(min(cursor, end))
    if len(spans) != 2 * count or not 0 <= end - cursor <= 8 or any(stream.read(end - cursor)):
        raise ValueError("the values of a page do not fill it")
    return np.array(spans, np.int64).reshape(-1, 2).T


def _present(stream: BinaryIO, header: Struct, count: int, depth: int, end: int) -> Rows:
    """Read a data page's levels, and return the places of its rows that are not null."""
    if header[_KIND] == _DATA_PAGE_V2:
        stream.seek(count_in(header, _V2_HEADER, 6), io.SEEK_CUR)
        size = count_in(header, _V2_HEADER, 5)
    elif depth and count_in(header, _DATA_HEADER, 3) != _RLE:
        raise ValueError("the levels of a page have an encoding that is no longer written")
    else:
        size = int.from_bytes(_exactly(stream, 4), "little") if depth else 0
    if stream.tell() + size > end:
        raise ValueError("the levels of a page reach past it")
    levels = _exactly(stream, size)
    return np.flatnonzero(_runs(levels, depth.bit_length(), count) == depth) if depth else np.arange(count)


def _verify(file: File, header: Struct, start: int, end: int) -> None:
    """Compare a page's content with the checksum in its header, which Thrift stores with a sign."""
    checksum = 0
    for offset in range(start, end, _CHECKED_BYTES):
        checksum = zlib.crc32(file.read(offset, min(_CHECKED_BYTES, end - offset)), checksum)
    if header[_CHECKSUM] not in (checksum, checksum - (1 << 32)):
        raise ValueError(f"the page at byte {start:,} fails its checksum")


def dictionary_size(file: File, start: int) -> int:
    """Return what the first page of a column chunk unpacks to. No value of a dictionary can be larger."""
    return count_in(page_header(file, start)[0], _UNPACKED_SIZE)


def value_spans(file: File, start: int, size: int, length: int, depth: int) -> Rows:
    """Return the offsets and the sizes of the `length` values of a column chunk. A null has neither.

    `depth` is the definition level of a value that is not null.
    """
    stream = io.BufferedReader(FileObject(file), _BUFFER_BYTES)
    spans = np.zeros((2, length), np.int64)
    dictionary, done, end = spans[:, :0], 0, start
    while done < length:
        header, content = page_header(file, end)
        kind = count_in(header, _KIND)
        end = content + count_in(header, _SIZE)
        stream.seek(content)
        if end > min(start + size, file.size) or count_in(header, _SIZE) != count_in(header, _UNPACKED_SIZE):
            raise ValueError("a page reaches past its column")
        if _CHECKSUM in header:
            _verify(file, header, content, end)
        if kind == _DICTIONARY_PAGE:
            dictionary = _plain_spans(stream, count_in(header, _DICTIONARY_HEADER, 1), end)
        elif kind in (_DATA_PAGE, _DATA_PAGE_V2):
            details, encoding_field = (_DATA_HEADER, 2) if kind == _DATA_PAGE else (_V2_HEADER, 4)
            count, encoding = count_in(header, details, 1), count_in(header, details, encoding_field)
            if count > length - done or encoding not in (_PLAIN, *_DICTIONARY_ENCODINGS):
                raise ValueError("a page has more rows than its group, or another encoding than its column")
            places = done + _present(stream, header, count, depth, end)
            if encoding == _PLAIN:
                spans[:, places] = _plain_spans(stream, len(places), end)
            elif len(places):
                data = _exactly(stream, end - stream.tell())
                spans[:, places] = dictionary[:, _runs(data[1:], data[0], len(places))]
            done += count
    return spans
