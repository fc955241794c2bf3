"""Finds where the messages of an Arrow file or stream lie, and the buffers in them, which pyarrow does not tell.

Only the messages' headers are read. Damage raises ValueError.
"""

from __future__ import annotations

import struct
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa
from pyarrow import types

from batchwell._native.arrays import Rows
from batchwell.formats.columnar.schema import storage_type
from batchwell.io.store import File

SCHEMA, DICTIONARY, BATCH = 1, 2, 3
_MAGIC, _MARK = b"ARROW1", b"\xff\xff\xff\xff"
_MOST_HEADER_BYTES = 1 << 26
_CODECS = ("lz4", "zstd")


class _Table:
    """This is a table of a FlatBuffer, whose fields are known by their numbers."""

    def __init__(self, data: bytes, pointer: int = 0) -> None:
        self._data = data
        self._start = pointer + self._unpack("<I", pointer)
        self._fields = self._start - self._unpack("<i", self._start)

    def _unpack(self, form: str, at: int) -> int:
        if not 0 <= at <= len(self._data) - struct.calcsize(form):
            raise ValueError("a header points outside itself")
        return int(struct.unpack_from(form, self._data, at)[0])

    def _place(self, number: int) -> int | None:
        slot = 4 + 2 * number
        offset = self._unpack("<H", self._fields + slot) if slot < self._unpack("<H", self._fields) else 0
        return self._start + offset if offset else None

    def number(self, number: int, form: str) -> int:
        at = self._place(number)
        return 0 if at is None else self._unpack(form, at)

    def has(self, number: int) -> bool:
        return self._place(number) is not None

    def table(self, number: int) -> _Table:
        if (at := self._place(number)) is None:
            raise ValueError("a header lacks a part")
        return _Table(self._data, at)

    def longs(self, number: int, width: int) -> Rows:
        """Return a vector whose items are `width` numbers of 64 bits each."""
        if (at := self._place(number)) is None:
            return np.zeros((0, width), np.int64)
        start = at + self._unpack("<I", at)
        return np.frombuffer(self._data, "<i8", self._unpack("<I", start) * width, start + 4).reshape(-1, width)


class Message(NamedTuple):
    """A message is a header, which starts at `offset`, and the body that follows it."""

    offset: int
    kind: int
    header: bytes
    body_size: int

    @property
    def body(self) -> int:
        return self.offset + len(self.header)

    @property
    def end(self) -> int:
        return self.body + self.body_size


def read_message(file: File, offset: int) -> Message | None:
    """Return the message at `offset`, or None at the end of a stream."""
    prefix = file.read(offset, 8) if offset != file.size else _MARK + bytes(4)
    size = int.from_bytes(prefix[4:], "little")
    if prefix[:4] != _MARK or size > _MOST_HEADER_BYTES:
        raise ValueError(f"there is no message at byte {offset:,}")
    if not size:
        return None
    data = file.read(offset + 8, size)
    table = _Table(data)
    message = Message(offset, table.number(1, "<B"), prefix + data, table.number(3, "<q"))
    if not message.body <= message.end <= file.size:
        raise ValueError(f"the message at byte {offset:,} does not end within the file")
    return message


class Batch(NamedTuple):
    """This is what the header of a record batch, or of a dictionary, says."""

    length: int
    # Each array has its length and its number of nulls, and each buffer its offset in the body and its size.
    nodes: Rows
    buffers: Rows
    codec: str | None
    # Each array of views has this many buffers more.
    view_buffers: tuple[int, ...]


def batch_of(message: Message) -> Batch:
    """Return what a message's header says, with each buffer checked to lie in its body."""
    table = _Table(message.header[8:]).table(2)
    table = table.table(1) if message.kind == DICTIONARY else table
    buffers = table.longs(2, 2)
    if (buffers < 0).any() or (buffers[:, 1] > message.body_size - buffers[:, 0]).any():
        raise ValueError(f"a buffer lies outside the message at byte {message.offset:,}")
    codec = _CODECS[table.table(3).number(0, "<B")] if table.has(3) else None
    return Batch(table.number(0, "<q"), table.longs(1, 2), buffers, codec, tuple(table.longs(4, 1)[:, 0].tolist()))


def is_stream(file: File) -> bool:
    return file.read(0, min(len(_MAGIC), file.size)) != _MAGIC


def messages_of(file: File) -> Iterator[Message]:
    """Yield the dictionaries and the batches, each after whatever it depends on."""
    if is_stream(file):
        message = read_message(file, 0)
        if message is None or message.kind != SCHEMA:
            raise ValueError("it does not start with a schema")
        _refuse_big_endian(_Table(message.header[8:]).table(2))
        while message := read_message(file, message.end):
            yield message
        return
    end = file.size - len(_MAGIC) - 4
    if end < 0 or file.read(end + 4, len(_MAGIC)) != _MAGIC:
        raise ValueError("it has no footer")
    size = int.from_bytes(file.read(end, 4), "little")
    footer = _Table(file.read(end - min(size, _MOST_HEADER_BYTES), min(size, _MOST_HEADER_BYTES)))
    _refuse_big_endian(footer.table(1))
    for offset in np.concatenate([footer.longs(2, 3), footer.longs(3, 3)])[:, 0].tolist():
        if (message := read_message(file, offset)) is None:
            raise ValueError(f"there is no message at byte {offset:,}")
        yield message


def _refuse_big_endian(schema: _Table) -> None:
    if schema.number(0, "<h"):
        raise ValueError("it is big-endian, which only a copy that pyarrow writes here is not")


class Node(NamedTuple):
    """A node is one array of a batch: its type, its number, the numbers of its buffers, and the arrays within it."""

    type: pa.DataType
    number: int
    buffers: range
    children: list[Node]

    def all_buffers(self) -> range:
        return range(self.buffers.start, self.children[-1].all_buffers().stop if self.children else self.buffers.stop)


def nodes_of(schema: pa.Schema, view_buffers: Sequence[int]) -> dict[str, Node]:
    """Return the node of each column. A batch lists its arrays and their buffers depth first."""
    extra, node_count, buffer_count = list(view_buffers), 0, 0

    def node(kind: pa.DataType) -> Node:
        nonlocal node_count, buffer_count
        kind = storage_type(kind)
        # These types have no buffer for nulls.
        count = kind.num_buffers - (types.is_null(kind) or types.is_union(kind) or types.is_run_end_encoded(kind))
        if types.is_string_view(kind) or types.is_binary_view(kind):
            count = 2 + extra.pop(0)
        found = Node(kind, node_count, range(buffer_count, buffer_count + count), [])
        node_count, buffer_count = node_count + 1, buffer_count + count
        found.children.extend(node(kind.field(place).type) for place in range(kind.num_fields))
        return found

    return {one.name: node(one.type) for one in schema}
