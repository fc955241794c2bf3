"""Reads one column of one record batch of an Arrow file or stream at a time, without the bytes of the others.

pyarrow does not say where a column lies in a file. But given a batch's header and a blank body, it returns arrays that
point into that body, and their addresses tell. That takes only the headers, so it also serves URLs and archives.
"""

from __future__ import annotations

import functools
import io
import mmap
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from pyarrow import types

from batchwell._native.arrays import Array, Bytes, Rows
from batchwell.errors import DataError
from batchwell.formats.columnar.schema import Leaf, is_list, storage_type
from batchwell.formats.columnar.shards import FileShard, check_unpacked_size, reporting
from batchwell.io import index_cache
from batchwell.io.context import ReadContext
from batchwell.io.store import File, FileObject

_MAGIC, _MARK, _END = b"ARROW1", b"\xff\xff\xff\xff", b"\xff\xff\xff\xff\0\0\0\0"
# A compressed buffer starts with its size once unpacked, or with -1 if it is stored as it is.
_SIZE_BYTES = 8
# pyarrow parses the whole schema for each read, so a wide table is decoded in bands of columns, which are cached.
_FEWEST_BANDS, _BAND_BYTES, _CACHED_BANDS = 64, 1 << 18, 256
_OFFSET_BYTES = {
    **dict.fromkeys((types.is_list, types.is_map, types.is_string, types.is_binary), 4),
    **dict.fromkeys((types.is_large_list, types.is_large_string, types.is_large_binary), 8),
}


class _Batch(NamedTuple):
    """A record batch. Its header is kept in the index, and its body is in the file."""

    length: int
    is_compressed: bool
    header_start: int
    header_size: int
    body_start: int
    body_stop: int


class _Spliced(io.RawIOBase):
    """A stream of `head`, which ends with a message's header, and then of the body that `body_of_size` gives."""

    def __init__(self, head: bytes, body_of_size: Callable[[int], Bytes]) -> None:
        self._head, self._body_of_size = io.BytesIO(head), body_of_size

    def readable(self) -> bool:
        return True

    def read(self, size: int = -1) -> Any:
        return self._head.read(size) or self._body_of_size(size)


def _blank(size: int) -> Bytes:
    """Return zeros that take no memory until they are written to."""
    return np.frombuffer(mmap.mmap(-1, size + 1, access=mmap.ACCESS_COPY), np.uint8, size)


def _parse(head: bytes, body: Bytes, columns: Sequence[int] = ()) -> pa.RecordBatch:
    options = pa.ipc.IpcReadOptions(included_fields=list(columns), use_threads=False)
    return pa.ipc.open_stream(_Spliced(head, lambda size: body[:size]), options=options).read_next_batch()


class _Outliner:
    """Parses batches without their values. It reuses one body for those that are compressed."""

    def __init__(self) -> None:
        self._minus_ones = np.zeros(0, np.uint8)

    def outline(self, head: bytes, size: int) -> tuple[list[pa.Array], int, bool]:
        """Return a batch's columns, the address of the body that they point into, and whether it is compressed."""
        try:
            body = _blank(size)
            return _parse(head, body).columns, body.ctypes.data, False
        except OSError:
            # Zeros cannot be decompressed, but sizes of -1 have pyarrow leave each buffer where it lies.
            if len(self._minus_ones) < size:
                self._minus_ones = np.full(size + size // 8, 0xFF, np.uint8)
            body = self._minus_ones[:size]
            return _parse(head, body).columns, body.ctypes.data, True


def _messages(file: File, start: int) -> Iterator[tuple[str, bytes, int, int]]:
    """Yield each message's type and header, and where its body starts and stops."""
    while start != file.size and (prefix := file.read(start, len(_END))) != _END:
        if not prefix.startswith(_MARK):
            raise ValueError(f"there is no message at byte {start:,}")
        header = prefix + file.read(start + len(prefix), int.from_bytes(prefix[4:], "little"))
        body_start = start + len(header)
        most_bytes = max(0, file.size - body_start)
        message = pa.ipc.read_message(_Spliced(header, lambda size: _blank(min(size, most_bytes))))  # noqa: B023
        start = body_start + (message.body.size if message.body else 0)
        yield message.type, header, body_start, start


class _Node(NamedTuple):
    """An array's parts, as pyarrow pickles them. To ask a damaged array for a member aborts the process."""

    type: pa.DataType
    length: int
    null_count: int
    buffers: list[pa.Buffer | None]
    children: list[_Node]

    @staticmethod
    def of(array: pa.Array) -> _Node:
        def node(parts: tuple[Any, ...]) -> _Node:
            kind, length, null_count, _, buffers, children, _ = parts
            return _Node(storage_type(kind), length, null_count, buffers, list(map(node, children)))

        return node(array.__reduce__()[1][0])

    def nulls_by_leaf(self) -> list[bool]:
        """Tell for each leaf whether it, or anything above it, has a null."""
        if not (types.is_struct(self.type) or is_list(self.type)):
            return [self.null_count != 0]
        return [self.null_count != 0 or below for child in self.children for below in child.nulls_by_leaf()]


def _offset_bytes(kind: pa.DataType) -> int | None:
    return next((size for check, size in _OFFSET_BYTES.items() if check(kind)), None)


class ArrowShard(FileShard):
    """An Arrow file or stream."""

    groups_are = "record batches"

    def __init__(self, file: File) -> None:
        super().__init__(file)
        with reporting(file.path):
            is_stream = file.read(0, min(len(_MAGIC), file.size)) != _MAGIC
            open_reader = pa.ipc.open_stream if is_stream else pa.ipc.open_file
            reader = open_reader(FileObject(file), options=pa.ipc.IpcReadOptions(ensure_native_endian=False))
            self.schema = reader.schema
            if self.schema != pa.schema(list(self.schema)):
                raise DataError(f"{file.path}: the file is big-endian. Read it with pyarrow, and write it again.")
            count = None if is_stream else reader.num_record_batches
            index = index_cache.load_or_build(file, "arrow batches", lambda: self._index(count))
        self._batches = list(map(_Batch._make, index["batches"].tolist()))
        self._dictionaries, self._buffers, self._nulls = index["dictionaries"], index["buffers"], index["nulls"]
        self._schema_message, self._headers = index["schema"].tobytes(), index["headers"].tobytes()
        self.lengths = [batch.length for batch in self._batches]
        self._is_compressed = any(batch.is_compressed for batch in self._batches)
        self.check_lengths()
        cells, starts, stops = self._buffers
        self._column_bytes = np.bincount(cells % max(1, len(self.schema)), stops - starts, len(self.schema))
        cell_bytes = max(1, file.size // max(1, len(self.lengths) * len(self.schema)))
        self._band = max(1, min(len(self.schema) // _FEWEST_BANDS, _BAND_BYTES // cell_bytes))

    def _index(self, count: int | None) -> dict[str, Array]:
        """Find the dictionaries, the batches (all `count` of them, in a file) and each batch's buffers.

        A buffer has its cell, which numbers the columns of all the batches in turn, its start and its stop.
        """
        # A file holds a stream too, but some writers pad its start, and some leave the mark off its schema.
        head = schema = self.schema.serialize().to_pybytes()
        start = self.file.read(0, min(self.file.size, 2 * len(schema) + 1024)).find(_MARK)
        messages = () if count == 0 else _messages(self.file, start)
        outliner, headers = _Outliner(), bytearray()
        nulls: list[list[bool]] = []
        dictionaries: list[tuple[int, int]] = []
        batches: list[_Batch] = []
        buffers: list[tuple[int, int, int]] = []
        for kind, header, body_start, stop in messages:
            if kind == "record batch":
                columns, address, is_compressed = outliner.outline(head + header, stop - body_start)
                prefix = _SIZE_BYTES if is_compressed else 0
                for cell, column in enumerate(columns, len(batches) * len(columns)):
                    for buffer in column.buffers():
                        if buffer is not None and 0 <= buffer.address - address <= stop - body_start:
                            offset = body_start + buffer.address - address
                            buffers.append((cell, offset - prefix, offset + buffer.size))
                nodes = list(map(_Node.of, columns))
                nulls.append([flag for node in nodes for flag in node.nulls_by_leaf()])
                length = nodes[0].length if nodes else 0
                batches.append(_Batch(length, is_compressed, len(headers), len(header), body_start, stop))
                headers += header
                if len(batches) == count:
                    break
            elif kind == "dictionary":
                dictionaries.append((body_start - len(header), stop))
                head += header + self.file.read(body_start, stop - body_start)
            elif not (batches or dictionaries) and pa.ipc.read_schema(pa.py_buffer(header)) == self.schema:
                # The writer's own message has its numbers for the dictionaries.
                head = schema = header
            else:
                raise ValueError(f"the message that ends at byte {stop:,} does not fit its schema")
        if count not in (None, len(batches)):
            raise ValueError("its footer lists more batches than it has")
        return {
            "batches": np.array(batches, np.int64).reshape(-1, len(_Batch._fields)),
            "dictionaries": np.array(dictionaries, np.int64).reshape(-1, 2),
            "buffers": np.array(buffers, np.int64).reshape(-1, 3).T.copy(),
            "schema": np.frombuffer(schema, np.uint8),
            "headers": np.frombuffer(headers, np.uint8),
            "nulls": np.asarray(np.any(nulls, axis=0)),
        }

    def _head(self, batch: _Batch) -> bytes:
        """Return all that pyarrow must read before a batch's body."""
        earlier = self._dictionaries[self._dictionaries[:, 0] < batch.body_start].tolist()
        dictionaries = [self.file.read(start, stop - start) for start, stop in earlier]
        header = self._headers[batch.header_start : batch.header_start + batch.header_size]
        return b"".join([self._schema_message, *dictionaries, header])

    def _band_of(self, leaf: Leaf) -> range:
        first = self.schema.get_field_index(leaf.steps[0]) // self._band * self._band
        return range(first, min(first + self._band, len(self.schema)))

    def _buffers_of(self, group: int, band: range) -> Rows:
        """Return a row with the start of each buffer of some columns, and a row with their stops."""
        first_cell = group * len(self.schema)
        first, last = self._buffers[0].searchsorted([first_cell + band.start, first_cell + band.stop])
        return self._buffers[1:, first:last]

    def _decode(self, group: int, band: range) -> pa.RecordBatch:
        where = f"{self.name}, record batch {group}, {self.schema.field(band.start).name!r}"
        batch = self._batches[group]
        starts, stops = self._buffers_of(group, band) - batch.body_start
        body = _blank(batch.body_stop - batch.body_start)
        if len(starts):
            start, stop = int(starts.min()), int(stops.max())
            check_unpacked_size(where, stop - start)
            body[start:stop] = np.frombuffer(self.file.read(batch.body_start + start, stop - start), np.uint8)
        if batch.is_compressed:
            sizes = (int.from_bytes(body[start : start + _SIZE_BYTES], "little", signed=True) for start in starts)
            check_unpacked_size(where, sum(max(0, size) for size in sizes))
        return _parse(self._head(batch), body, band)

    _decode_cached = functools.lru_cache(_CACHED_BANDS)(_decode)

    def read(self, group: int, leaf: Leaf, context: ReadContext) -> Iterator[pa.Array]:
        band = self._band_of(leaf)
        column = self.schema.get_field_index(leaf.steps[0])
        decode = self._decode_cached if self._band > 1 else self._decode
        array = decode(group, band).column(column - band.start)
        array.validate(full=True)
        starts, stops = self._buffers_of(group, range(column, column + 1))
        context.bytes_read += int((stops - starts).sum())
        if self._is_compressed:
            context.bytes_decoded += array.nbytes
        yield array

    def has_nulls(self, leaf: Leaf) -> bool:
        # The index also counts a list that is null, which has no values.
        return self._is_marked_null(leaf) and (not leaf.shape or self.scan_for_nulls(leaf))

    def _is_marked_null(self, leaf: Leaf) -> bool:
        return bool(self.lengths and self._nulls[leaf.number])

    def stored_bytes(self, leaf: Leaf) -> int:
        return int(self._column_bytes[self.schema.get_field_index(leaf.steps[0])])

    def codecs(self, leaf: Leaf) -> set[str]:
        return {"compressed"} if self._is_compressed else set()

    def extent(self, group: int, leaf: Leaf) -> tuple[int, int]:
        starts, stops = self._buffers_of(group, self._band_of(leaf))
        return (int(starts.min()), int(stops.max())) if len(starts) else (0, 0)

    def stores_whole(self, leaf: Leaf) -> bool:
        if not self.lengths:
            return True
        if self._is_compressed or self._is_marked_null(leaf) or None in leaf.shape[1:] or 0 in leaf.shape:
            return False
        kind = storage_type(self.schema.field(leaf.steps[0]).type)
        for step in leaf.steps[1:]:
            if not (types.is_struct(kind) or types.is_fixed_size_list(kind) or _offset_bytes(kind)):
                return False
            kind = storage_type(kind.field(step if isinstance(step, str) else 0).type)
        if leaf.shape:
            return bool(types.is_integer(kind) or types.is_floating(kind))
        # A single number is not worth a read of its own.
        return _offset_bytes(kind) is not None

    def _batch_spans(self, batch: _Batch, leaf: Leaf) -> Rows:
        """Do `spans` for one batch, by following each row's edges down through the offsets of the leaf's lists."""
        check_unpacked_size(f"{self.name}, {leaf.name!r}", batch.length * 16)
        body = _blank(batch.body_stop - batch.body_start)
        node = _Node.of(_parse(self._head(batch), body, [self.schema.get_field_index(leaf.steps[0])]).column(0))
        edges = np.arange(batch.length + 1)

        def extent(buffer: pa.Buffer | None) -> tuple[int, int]:
            return (batch.body_start + buffer.address - body.ctypes.data, buffer.size) if buffer else (0, 0)

        for depth, step in enumerate([*leaf.steps[1:], None], 1):
            if edges[-1] > node.length:
                raise ValueError("an array is shorter than the lists above it")
            if types.is_fixed_size_list(node.type):
                edges = edges * node.type.list_size
            elif edges[-1] and (width := _offset_bytes(node.type)):
                start, size = extent(node.buffers[1])
                offsets = np.frombuffer(self.file.read(start, min(size, (edges[-1] + 1) * width)), f"<i{width}")
                if offsets[0] < 0 or (offsets[1:] < offsets[:-1]).any():
                    raise ValueError("the offsets of a list are out of order")
                if step is not None and (np.diff(offsets[edges[0] :]) != step).any():
                    raise ValueError(f"a list of {leaf.name!r} does not have the {step} items that are declared")
                edges = offsets[edges].astype(np.int64)
            if depth < len(leaf.steps):
                node = node.children[node.type.get_field_index(step) if isinstance(step, str) else 0]
        start, size = extent(node.buffers[-1])
        width = leaf.dtype.itemsize if leaf.content == "numbers" else 1
        if edges[-1] > size // width:
            raise ValueError("values reach past their buffer")
        return np.array([start + edges[:-1] * width, np.diff(edges) * width])

    def spans(self, leaf: Leaf) -> Rows:
        spans = [self._batch_spans(batch, leaf) for batch in self._batches if batch.length]
        return np.concatenate([np.zeros((2, 0), np.int64), *spans], axis=1)
