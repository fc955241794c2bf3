"""Integers and fields of the protocol buffer wire format, for other kernels. Each stays within `at` and `stop`."""

from __future__ import annotations

from typing import Any

import numpy as np

from batchwell._native.arrays import Bytes
from batchwell._native.jit import inline

# The low three bits of a field's tag.
VARINT, FIXED64, DELIMITED, FIXED32 = 0, 1, 2, 5


@inline
def little_endian(data: Bytes, at: int, size: int) -> Any:
    value: Any = np.int64(0)
    for index in range(size):
        value |= np.int64(data[np.uint64(at + index)]) << (8 * index)
    return value


@inline
def read_varint(data: Bytes, at: int, stop: int) -> tuple[Any, int]:
    """The value, and where the next thing starts: -1 if the varint does not end."""
    value: Any = np.int64(0)
    shift = 0
    while at < stop and shift < 64:
        byte = np.int64(data[np.uint64(at)])
        at += 1
        value |= (byte & 0x7F) << shift
        if byte < 0x80:
            return value, at
        shift += 7
    return value, -1


@inline
def read_field(data: Bytes, at: int, stop: int) -> tuple[Any, int, int]:
    """A field's tag, and the start and stop of its content. The stop is -1 if the field is malformed."""
    tag, start = read_varint(data, at, stop)
    wire, size = tag & 7, -1
    if start < 0 or tag < 8:
        return tag, start, -1
    if wire == VARINT:
        return tag, start, read_varint(data, start, stop)[1]
    if wire == DELIMITED:
        size, start = read_varint(data, start, stop)
    elif wire == FIXED32:
        size = 4
    elif wire == FIXED64:
        size = 8
    return tag, start, (start + size if start >= 0 and 0 <= size <= stop - start else -1)
