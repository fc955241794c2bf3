"""Parses tf.train.Example: a map from names to lists of byte strings, of floats or of integers."""

from __future__ import annotations

from typing import Any

import numpy as np

from batchwell._native.arrays import Bytes, Rows
from batchwell._native.jit import brief_kernel, inline, kernel
from batchwell._native.memory_kernels import copy_memory
from batchwell.formats.tfds.records.examples import FLOATS, INTEGERS, STRINGS
from batchwell.formats.tfds.records.wire_kernels import DELIMITED, FIXED32, VARINT, read_field, read_varint

_FIRST_FIELD, _SECOND_FIELD = 1 << 3 | DELIMITED, 2 << 3 | DELIMITED

# What became of a record's list.
DONE, MALFORMED, OTHER_KIND, OTHER_COUNT, OUT_OF_RANGE = range(5)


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

    Hops over the values. Returns -1, or the first record that is malformed.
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
                entry_tag, at, entry_stop = read_field(data, entry_stop, map_stop)
                if entry_stop < 0:
                    return record
                key, first, last = -1, 0, 0
                while entry_tag == _FIRST_FIELD and at < entry_stop:
                    part, start, at = read_field(data, at, entry_stop)
                    if at < 0 or (part == _SECOND_FIELD and last):
                        return record
                    if part == _FIRST_FIELD:
                        key = _which_key(data, start, at - start, keys, key_edges)
                    elif part == _SECOND_FIELD:
                        first, last = start, at
                if key >= 0:
                    spans[key, record, 0], spans[key, record, 1] = first, last
    return -1


@inline
def _store(out: Bytes, index: int, width: int, value: Any) -> None:
    for byte in range(width):
        out[np.uint64(index * width + byte)] = value >> (8 * byte)


@inline
def _read_lists(
    data: Bytes, spans: Rows, kind: int, expected: int, width: int, low: int, high: int, edges: Rows, out: Bytes
) -> tuple[int, int]:
    """Count each record's values into `edges`; or, if `out` is not empty, copy them too. Returns a status and a record.

    Integers are stored in `width` bytes and must be from `low` to `high`. A string is stored as its start and stop.
    """
    fill, count = len(out) > 0, 0
    single = 1 << 3 | (FIXED32 if kind == FLOATS else VARINT if kind == INTEGERS else DELIMITED)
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
                tag, at, stop = read_field(data, stop, list_stop)
                if stop < 0 or (tag != _FIRST_FIELD and tag != single):
                    return MALFORMED, record
                if kind == STRINGS:
                    if fill:
                        _store(out, 2 * count, 8, at)
                        _store(out, 2 * count + 1, 8, stop)
                    count += 1
                elif kind == FLOATS:
                    if (stop - at) % 4:
                        return MALFORMED, record
                    if fill:
                        copy_memory(np.int64(out.ctypes.data) + 4 * count, np.int64(data.ctypes.data) + at, stop - at)
                    count += (stop - at) // 4
                elif fill:
                    while at < stop:
                        value, at = read_varint(data, at, stop)
                        if at < 0:
                            return MALFORMED, record
                        if not low <= value <= high:
                            return OUT_OF_RANGE, record
                        _store(out, count, width, value)
                        count += 1
                elif at < stop:
                    if data[stop - 1] >= 0x80:
                        return MALFORMED, record
                    for byte in range(at, stop):
                        count += data[np.uint64(byte)] < 0x80
        edges[record + 1] = count
        if expected >= 0 and count - edges[record] != expected:
            return OTHER_COUNT, record
    return DONE, 0


@kernel
def read_lists(
    data: Bytes, spans: Rows, kind: int, expected: int, width: int, low: int, high: int, edges: Rows, out: Bytes
) -> tuple[int, int]:
    return _read_lists(data, spans, kind, expected, width, low, high, edges, out)


@brief_kernel
def read_short_lists(
    data: Bytes, spans: Rows, kind: int, expected: int, width: int, low: int, high: int, edges: Rows, out: Bytes
) -> tuple[int, int]:
    return _read_lists(data, spans, kind, expected, width, low, high, edges, out)
