"""Reads the Thrift of a Parquet file: the headers of its pages, and what its footer says of each column chunk.

pyarrow has the latter too, but aborts the process when it is asked about a damaged chunk. Damage raises ValueError.
"""

from __future__ import annotations

import io
from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np

from batchwell._native.arrays import Array
from batchwell._native.hashing import derive_key, digest
from batchwell.io import index_cache
from batchwell.io.store import File

# A struct has its numbers, lists and structs by the numbers of their fields.
Struct: TypeAlias = dict[int, Any]

CHUNK = np.dtype(
    [(name, np.int64) for name in ("rows", "start", "size", "unpacked", "values", "nulls", "codec", "encodings")]
)
CODECS = ("uncompressed", "snappy", "gzip", "lzo", "brotli", "lz4", "zstd", "lz4")

# The types of Thrift's compact protocol.
_TRUE, _FALSE, _BYTE, _INTEGERS, _DOUBLE, _BINARY, _LISTS, _STRUCT = 1, 2, 3, (4, 5, 6), 7, 8, (9, 10), 12
_MOST_DEPTH = 16
_HEADER_BYTES = (1 << 8, 1 << 14, 1 << 24)
# Less than this is parsed faster than it is looked up.
_CACHED_FOOTER_BYTES = 1 << 14


def varint(data: bytes, cursor: int) -> tuple[int, int]:
    """Return the number at `cursor`, and where it ends."""
    value = shift = 0
    while (byte := data[cursor]) > 0x7F:
        value |= (byte & 0x7F) << shift
        shift += 7
        cursor += 1
        if shift > 63:
            raise ValueError("a number is too long")
    return value | byte << shift, cursor + 1


def _value(data: bytes, cursor: int, kind: int, depth: int) -> tuple[Any, int]:
    if kind in _INTEGERS:
        value, cursor = varint(data, cursor)
        return value >> 1 ^ -(value & 1), cursor
    if kind == _BINARY:
        size, cursor = varint(data, cursor)
        return None, cursor + size
    if kind in (_TRUE, _FALSE, _BYTE, _DOUBLE):
        return data[cursor], cursor + (8 if kind == _DOUBLE else 1)
    if kind == _STRUCT and depth < _MOST_DEPTH:
        return _struct(data, cursor, depth + 1)
    if kind not in _LISTS or depth >= _MOST_DEPTH:
        raise ValueError("its metadata is malformed")
    count, kind = divmod(data[cursor], 16)
    cursor += 1
    if count == 15:  # A longer list has its length next.
        count, cursor = varint(data, cursor)
    items = []
    for _ in range(count):
        item, cursor = _value(data, cursor, kind, depth + 1)
        items.append(item)
    return items, cursor


def _struct(data: bytes, cursor: int, depth: int = 0) -> tuple[Struct, int]:
    fields: Struct = {}
    number = 0
    while kind := (head := data[cursor]) & 15:
        cursor += 1
        if step := head >> 4:
            number += step
        else:
            number, cursor = _value(data, cursor, _INTEGERS[0], depth)
        # Most fields are numbers of one byte, which are not worth a call.
        if kind in _INTEGERS and (byte := data[cursor]) < 0x80:
            fields[number], cursor = byte >> 1 ^ -(byte & 1), cursor + 1
        elif kind > _FALSE:  # A field's truth is in its type.
            fields[number], cursor = _value(data, cursor, kind, depth)
    return fields, cursor + 1


def count_in(fields: Any, *path: int) -> int:
    """Return the number, which may not be negative, that these fields lead to."""
    for number in path:
        fields = fields.get(number) if isinstance(fields, dict) else None
    if not isinstance(fields, int) or not 0 <= fields < 1 << 56:
        raise ValueError("its metadata lacks a number")
    return fields


def _items(fields: Any, number: int) -> list[Any]:
    if not isinstance(fields, dict) or not isinstance(items := fields.get(number), list):
        raise ValueError("its metadata lacks a list")
    return items


def page_header(file: File, offset: int) -> tuple[Struct, int]:
    """Return the header of the page at `offset`, and where that page's content starts."""
    for size in _HEADER_BYTES:
        try:
            header, end = _struct(file.read(offset, max(0, min(size, file.size - offset))), 0)
        except IndexError:
            continue
        return header, offset + end
    raise ValueError("a page's header does not end")


def _chunk(rows: int, chunk: Any) -> tuple[int, ...]:
    """Return a row of CHUNK. Its encodings are a bit for each, and it has -1 nulls if they were not counted."""
    size, unpacked, values, codec, first_page = (count_in(chunk, 3, number) for number in (7, 6, 5, 4, 9))
    metadata = chunk[3]
    start = min(filter(None, [first_page, count_in(metadata, 11) if 11 in metadata else 0]), default=0)
    nulls = count_in(metadata, 12, 3) if isinstance(metadata.get(12), dict) and 3 in metadata[12] else -1
    encodings = sum({1 << min(count_in(encoding), 62) for encoding in _items(metadata, 2)})
    return rows, start, size, unpacked, values, nulls, codec, encodings


def _read_chunks(file: File, footer_size: int, columns: int) -> Array:
    groups = _items(_struct(file.read(file.size - 8 - footer_size, footer_size), 0)[0], 4)
    if any(len(_items(group, 1)) != columns for group in groups):
        raise ValueError("a row group has other columns than the schema")
    return np.array([_chunk(count_in(group, 3), chunk) for group in groups for chunk in group[1]], CHUNK)


class ChunkTables:
    """The CHUNK of each row group and column of some files. Those of all the files are one entry in the index cache."""

    def __init__(self, paths: Sequence[str]) -> None:
        self._entry, self._parsed_bytes = ["column chunks", digest(*paths)], 0
        self._cached: dict[int, Array] = {}
        self._in_use: dict[int, Array] = {}
        if content := index_cache.load_bytes(self._entry, None):
            with np.load(io.BytesIO(content), allow_pickle=False) as arrays:
                tables = np.split(arrays["chunks"], arrays["ends"][:-1])
                self._cached = dict(zip(arrays["keys"].tolist(), tables, strict=True))

    def of(self, file: File, footer_size: int, columns: int) -> Array:
        """Return a row for each of a file's row groups."""
        key = derive_key(file.cache_key())
        if (chunks := self._cached.get(key)) is None:
            chunks = _read_chunks(file, footer_size, columns)
            self._parsed_bytes += footer_size
        self._in_use[key] = chunks
        return chunks.reshape(-1 if columns else 0, columns)

    def save(self) -> None:
        """Cache the tables, if that will save time."""
        if self._parsed_bytes >= _CACHED_FOOTER_BYTES:
            tables, content = list(self._in_use.values()), io.BytesIO()
            ends = np.cumsum(list(map(len, tables)))
            np.savez(content, keys=np.array(list(self._in_use)), ends=ends, chunks=np.concatenate(tables))
            index_cache.save_bytes(self._entry, None, content.getvalue())
