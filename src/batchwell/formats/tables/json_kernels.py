"""Takes lists of whole numbers, such as token ids, from JSON objects that are known to be well formed.

Whatever is unusual makes it give up, and a general parser then takes the batch.
"""

from __future__ import annotations

import numpy as np

from batchwell._native.arrays import Bytes, Rows
from batchwell._native.jit import inline, kernel

_QUOTE, _BACKSLASH, _COMMA, _MINUS, _ZERO, _SPACE = b'"\\,-0 '
_OPEN_LIST, _CLOSE_LIST, _OPEN_OBJECT, _CLOSE_OBJECT = b"[]{}"
# A number of this many digits always fits in 64 bits.
_MOST_DIGITS = 18


@inline
def _byte(data: Bytes, cursor: int, stop: int) -> int:
    return int(np.int64(data[np.uint64(cursor)])) if cursor < stop else 0


@inline
def _next_word(data: Bytes, cursor: int, stop: int) -> int:
    while cursor < stop and _byte(data, cursor, stop) <= _SPACE:
        cursor += 1
    return cursor


@inline
def _string_end(data: Bytes, cursor: int, stop: int) -> int:
    """Return the place of the quote that ends the string whose content starts at `cursor`."""
    while cursor < stop and _byte(data, cursor, stop) != _QUOTE:
        cursor += 2 if _byte(data, cursor, stop) == _BACKSLASH else 1
    return cursor


@inline
def _value_end(data: Bytes, cursor: int, stop: int) -> int:
    """Return the place of the comma or the brace that follows a member's value."""
    depth = 0
    while cursor < stop:
        byte = _byte(data, cursor, stop)
        if depth == 0 and byte in (_COMMA, _CLOSE_OBJECT):
            break
        if byte == _QUOTE:
            cursor = _string_end(data, cursor + 1, stop)
        depth += int(byte in (_OPEN_LIST, _OPEN_OBJECT)) - int(byte in (_CLOSE_LIST, _CLOSE_OBJECT))
        cursor += 1
    return cursor


@inline
def _key_number(data: Bytes, start: int, stop: int, keys: Bytes, key_edges: Rows) -> int:
    """Return which of the keys lies between `start` and `stop`, or -1."""
    for key in range(len(key_edges) - 1):
        is_equal = key_edges[key + 1] - key_edges[key] == stop - start
        if is_equal:
            for index in range(stop - start):
                is_equal &= keys[key_edges[key] + index] == data[start + index]
        if is_equal:
            return key
    return -1


@inline
def _read_numbers(data: Bytes, cursor: int, stop: int, values: Rows, count: int) -> tuple[int, int]:
    """Add a list's items, from `cursor` on, to the `count` values. Return where they end and the new count, or -1."""
    while True:
        byte = _byte(data, cursor, stop)
        if byte == _COMMA or 0 < byte <= _SPACE:
            cursor += 1
            continue
        if byte == _CLOSE_LIST:
            return cursor + 1, count
        start = cursor = cursor + int(byte == _MINUS)
        value, digit = 0, _byte(data, cursor, stop) - _ZERO
        while 0 <= digit <= 9:
            value, cursor = 10 * value + digit, cursor + 1
            digit = _byte(data, cursor, stop) - _ZERO
        if not 0 < cursor - start <= _MOST_DIGITS or count == len(values):
            return cursor, -1
        values[np.uint64(count)] = -value if byte == _MINUS else value
        count += 1


@kernel
def read_integer_lists(data: Bytes, edges: Rows, keys: Bytes, key_edges: Rows, values: Rows, spans: Rows) -> int:
    """Fill `values` from the records between `edges`, and return how many there are, or -1 to give up.

    `spans[key, :, record]` is set to where a list starts and stops among them, unless the record lacks the key.
    """
    count = 0
    for record in range(len(edges) - 1):
        stop = edges[record + 1]
        cursor = _next_word(data, _next_word(data, edges[record], stop) + 1, stop)
        while _byte(data, cursor, stop) == _QUOTE:
            key_end = _string_end(data, cursor + 1, stop)
            # A key may be spelt with escapes.
            for index in range(cursor + 1, key_end):
                if _byte(data, index, stop) == _BACKSLASH:
                    return -1
            key = _key_number(data, cursor + 1, min(key_end, stop), keys, key_edges)
            cursor = _next_word(data, _next_word(data, key_end + 1, stop) + 1, stop)
            if key >= 0:
                if _byte(data, cursor, stop) != _OPEN_LIST:
                    return -1
                spans[key, 0, record] = count
                cursor, count = _read_numbers(data, cursor + 1, stop, values, count)
                if count < 0:
                    return -1
                spans[key, 1, record] = count
            cursor = _next_word(data, _value_end(data, cursor, stop) + 1, stop)
    return count
