"""Finds and checks TFRecord's framing, and parses tf.train.Example.

A TFRecord is an 8-byte length and its checksum, then the record and its checksum. The checksum is CRC-32C.
An Example is a protocol buffer that maps names to lists of byte strings, of floats or of integers.
"""

from __future__ import annotations

import numpy as np

from batchwell._native.arrays import Bytes, Rows
from batchwell._native.jit import brief_kernel, inline, kernel
from batchwell._native.memory_kernels import copy_memory, little_endian
from batchwell.codecs.crc_kernels import crc32c

_HEADER, _FRAMING = 12, 16
# Wire types: the low three bits of a field's tag.
VARINT, _FIXED64, DELIMITED, _FIXED32 = 0, 1, 2, 5
_FIRST_FIELD, _SECOND_FIELD = 1 << 3 | DELIMITED, 2 << 3 | DELIMITED

# The field numbers of the three kinds of list.
STRINGS, FLOATS, INTEGERS = 1, 2, 3
# The statuses of reading a list.
DONE, MALFORMED, OTHER_KIND, OTHER_COUNT, OUT_OF_RANGE = range(5)


@inline
def read_varint(data: Bytes, cursor: int, stop: int) -> tuple[int, int]:
    """Return the value and where the next thing starts, which is -1 if the varint does not end before `stop`."""
    value = 0
    shift = 0
    while cursor < stop and shift < 64:
        byte = int(np.int64(data[np.uint64(cursor)]))
        cursor += 1
        value |= (byte & 0x7F) << shift
        if byte < 0x80:
            return value, cursor
        shift += 7
    return value, -1


@inline
def read_field(data: Bytes, cursor: int, stop: int) -> tuple[int, int, int]:
    """Return a field's tag, and the start and stop of its content. The stop is -1 if the field is malformed."""
    tag, start = read_varint(data, cursor, stop)
    wire, size = tag & 7, -1
    if start < 0 or tag < 8:
        return tag, start, -1
    if wire == VARINT:
        return tag, start, read_varint(data, start, stop)[1]
    if wire == DELIMITED:
        size, start = read_varint(data, start, stop)
    elif wire == _FIXED32:
        size = 4
    elif wire == _FIXED64:
        size = 8
    return tag, start, (start + size if start >= 0 and 0 <= size <= stop - start else -1)


@inline
def _checksum_matches(data: Bytes, start: int, stop: int, instruction: bool) -> bool:
    """Tell whether the four bytes at `stop` are the masked CRC of those from `start`."""
    crc = crc32c(data, start, stop, instruction)
    return ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF == little_endian(data, stop, 4)


@kernel
def check_records(stored: Bytes, positions: Rows, entries: Rows, slots: Rows, spans: Rows, instruction: bool) -> int:
    """Put each record's start and stop in `spans[:, slots]`. Return -1, or the first piece whose framing is wrong."""
    for piece in range(len(positions) - 1):
        cursor, size = positions[piece], positions[piece + 1] - positions[piece] - _FRAMING
        if size < 0 or little_endian(stored, cursor, 8) != size:
            return piece
        start = cursor + _HEADER
        for first, stop in ((cursor, cursor + 8), (start, start + size)):
            if not _checksum_matches(stored, first, stop, instruction):
                return piece
        for entry in range(entries[piece], entries[piece + 1]):
            spans[0, slots[entry]], spans[1, slots[entry]] = start, start + size
    return -1


@brief_kernel
def find_edges(window: Bytes, file_size: int, edges: Rows, record: int) -> int:
    """Hop from length to length in a `window` that starts at `edges[record]`, and fill in the edges after that one.

    Return the first record whose length is beyond the window, or does not fit the file.
    """
    start = cursor = edges[record]
    while record < len(edges) - 1 and cursor + 8 <= start + len(window):
        size = little_endian(window, cursor - start, 8)
        if not 0 <= size <= file_size - cursor - _FRAMING:
            break
        record, cursor = record + 1, cursor + size + _FRAMING
        edges[record] = cursor
    return record


@inline
def _which_key(data: Bytes, start: int, size: int, keys: Bytes, key_edges: Rows) -> int:
    for key in range(len(key_edges) - 1):
        if key_edges[key + 1] - key_edges[key] == size:
            left = size
            # From the end, since nested names share their beginnings.
            while left and keys[key_edges[key] + left - 1] == data[start + left - 1]:
                left -= 1
            if not left:
                return key
    return -1


@brief_kernel
def find_features(data: Bytes, starts: Rows, stops: Rows, keys: Bytes, key_edges: Rows, spans: Rows) -> int:
    """Put the start and stop of each key's feature in `spans[key, record]`, or zeros where a record lacks it.

    The last row of `spans` is for no key: it gets the start and stop of the name of some feature that is none of them.
    The values are not read. Return -1, or the first record that is malformed.
    """
    for record in range(len(starts)):
        for key in range(len(spans)):
            spans[key, record, 0] = spans[key, record, 1] = 0
        map_stop = starts[record]
        while map_stop < stops[record]:
            tag, entry_stop, map_stop = read_field(data, map_stop, stops[record])
            if map_stop < 0:
                return record
            while tag == _FIRST_FIELD and entry_stop < map_stop:
                entry_tag, cursor, entry_stop = read_field(data, entry_stop, map_stop)
                if entry_stop < 0:
                    return record
                key, first, last = -1, 0, 0
                while entry_tag == _FIRST_FIELD and cursor < entry_stop:
                    part, start, cursor = read_field(data, cursor, entry_stop)
                    if cursor < 0 or (part == _SECOND_FIELD and last):
                        return record
                    if part == _FIRST_FIELD:
                        key = _which_key(data, start, cursor - start, keys, key_edges)
                        if key < 0:
                            spans[len(spans) - 1, record, 0], spans[len(spans) - 1, record, 1] = start, cursor
                    elif part == _SECOND_FIELD:
                        first, last = start, cursor
                if key >= 0:
                    spans[key, record, 0], spans[key, record, 1] = first, last
    return -1


@inline
def _store(out: Bytes, index: int, width: int, value: int) -> None:
    for byte in range(width):
        out[np.uint64(index * width + byte)] = value >> (8 * byte)


@inline
def _read_lists(
    data: Bytes, spans: Rows, kind: int, expected: int, width: int, low: int, high: int, edges: Rows, out: Bytes
) -> tuple[int, int]:
    """Count each record's values into `edges`; or, if `out` is not empty, copy them too. Return a status and a record.

    Integers are stored in `width` bytes and must be from `low` to `high`. A string is stored as its start and stop.
    """
    fill, count = len(out) > 0, 0
    single = _FIRST_FIELD
    if kind != STRINGS:
        single = 1 << 3 | (_FIXED32 if kind == FLOATS else VARINT)
    edges[0] = 0
    for record in range(len(spans)):
        list_stop = spans[record, 0]
        while list_stop < spans[record, 1]:
            tag, stop, list_stop = read_field(data, list_stop, spans[record, 1])
            if list_stop < 0:
                return MALFORMED, record
            if tag != kind << 3 | DELIMITED:
                return OTHER_KIND, record
            while stop < list_stop:
                # Numbers come packed in runs, or one to a field; the content reads the same either way.
                tag, cursor, stop = read_field(data, stop, list_stop)
                if stop < 0 or (tag != _FIRST_FIELD and tag != single):
                    return MALFORMED, record
                if kind == STRINGS:
                    if fill:
                        _store(out, 2 * count, 8, cursor)
                        _store(out, 2 * count + 1, 8, stop)
                    count += 1
                elif kind == FLOATS:
                    if (stop - cursor) % 4:
                        return MALFORMED, record
                    if fill:
                        copy_memory(
                            np.int64(out.ctypes.data) + 4 * count, np.int64(data.ctypes.data) + cursor, stop - cursor
                        )
                    count += (stop - cursor) // 4
                elif fill:
                    while cursor < stop:
                        value, cursor = read_varint(data, cursor, stop)
                        if cursor < 0:
                            return MALFORMED, record
                        if not low <= value <= high:
                            return OUT_OF_RANGE, record
                        _store(out, count, width, value)
                        count += 1
                elif cursor < stop:
                    if data[stop - 1] >= 0x80:
                        return MALFORMED, record
                    for byte in range(cursor, stop):
                        count += data[np.uint64(byte)] < 0x80
        edges[record + 1] = count
        if expected >= 0 and count - edges[record] != expected:
            return OTHER_COUNT, record
    return DONE, 0


@kernel
def read_lists(
    data: Bytes, spans: Rows, kind: int, expected: int, width: int, low: int, high: int, edges: Rows, out: Bytes
) -> tuple[int, int]:
    """Do `_read_lists` without the GIL."""
    return _read_lists(data, spans, kind, expected, width, low, high, edges, out)


@brief_kernel
def read_short_lists(
    data: Bytes, spans: Rows, kind: int, expected: int, width: int, low: int, high: int, edges: Rows, out: Bytes
) -> tuple[int, int]:
    """Do `_read_lists` with the GIL held, for work that is quicker than getting it back."""
    return _read_lists(data, spans, kind, expected, width, low, high, edges, out)
