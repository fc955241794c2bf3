"""Reads one column of one record batch of an Arrow file or stream at a time, without the bytes of the others."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np
import pyarrow as pa
from pyarrow import types

from batchwell._native.arrays import Array, Rows
from batchwell.formats.columnar import arrow_messages as messages
from batchwell.formats.columnar.arrow_messages import BATCH, DICTIONARY, Batch, Message, Node
from batchwell.formats.columnar.schema import Leaf
from batchwell.formats.columnar.shards import FileShard, check_unpacked_size, reporting
from batchwell.io import index_cache
from batchwell.io.context import ReadContext
from batchwell.io.store import File, FileObject

_TOPIC = "arrow messages"
_HEADER_BYTES = 1 << 14
# These are the types that have offsets, with the size of one.
_OFFSET_BYTES = {
    **dict.fromkeys((types.is_list, types.is_map, types.is_string, types.is_binary), 4),
    **dict.fromkeys((types.is_large_list, types.is_large_string, types.is_large_binary), 8),
}


def _offset_bytes(kind: pa.DataType) -> int | None:
    return next((size for check, size in _OFFSET_BYTES.items() if check(kind)), None)


def _way_to(leaf: Leaf, columns: dict[str, Node]) -> list[Node]:
    """Return the nodes from a leaf's column down to its values."""
    way = [columns[str(leaf.steps[0])]]
    for step in leaf.steps[1:]:
        way.append(way[-1].children[way[-1].type.get_field_index(step) if isinstance(step, str) else 0])
    return way


class ArrowShard(FileShard):
    """This is an Arrow file or stream."""

    groups_are = "record batches"

    def __init__(self, file: File) -> None:
        super().__init__(file)
        self._known_nodes: tuple[tuple[int, ...], dict[str, Node]] | None = None
        with reporting(file.path):
            open_reader = pa.ipc.open_stream if messages.is_stream(file) else pa.ipc.open_file
            self.schema = open_reader(FileObject(file)).schema
            index = index_cache.load_or_build(file, _TOPIC, self._index)
        (self._offsets, kinds, lengths), self._nulls = index["messages"].T, index["nulls"]
        self._column_bytes, self._codecs = index["column_bytes"], set(index["codecs"].tolist())
        self._batches, self._dictionaries = np.flatnonzero(kinds == BATCH), np.flatnonzero(kinds == DICTIONARY)
        self.lengths = lengths[self._batches].tolist()
        self.check_lengths()

    def _nodes(self, batch: Batch) -> dict[str, Node]:
        known = self._known_nodes
        if known is None or known[0] != batch.view_buffers:
            self._known_nodes = known = batch.view_buffers, messages.nodes_of(self.schema, batch.view_buffers)
        return known[1]

    def _index(self) -> dict[str, Array]:
        """List the messages, and sum up the nulls of each node and the bytes of each column."""
        listed, nulls, sizes, codecs = [], [], np.zeros(len(self.schema), np.int64), set()
        for message in messages.messages_of(self.file):
            batch = messages.batch_of(message)
            listed.append((message.offset, message.kind, batch.length))
            codecs.add(batch.codec or "")
            if message.kind == BATCH:
                nulls.append(batch.nodes[:, 1] != 0)
                totals = np.append(0, np.cumsum(batch.buffers[:, 1]))
                owned = [node.all_buffers() for node in self._nodes(batch).values()]
                sizes[: len(owned)] += totals[[own.stop for own in owned]] - totals[[own.start for own in owned]]
        return {
            "messages": np.array(listed, np.int64).reshape(-1, 3),
            "nulls": np.any(nulls, axis=0) if nulls else np.zeros(0, bool),
            "column_bytes": sizes,
            "codecs": np.array(sorted(codecs - {""}), str),
        }

    def _message(self, number: int) -> tuple[Message, Batch]:
        if (message := messages.read_message(self.file, int(self._offsets[number]))) is None:
            raise ValueError("a message is gone")
        return message, messages.batch_of(message)

    def _check_size(self, message: Message, batch: Batch, buffers: Rows, where: str) -> None:
        if batch.codec:
            # Each compressed buffer starts with its size once unpacked, or with -1 if it is stored as it is.
            heads = [self.file.read(message.body + offset, 8) for offset, size in buffers.tolist() if size]
            check_unpacked_size(where, sum(max(0, int.from_bytes(head, "little", signed=True)) for head in heads))
        check_unpacked_size(where, int(buffers[:, 1].sum()))

    def read(self, group: int, leaf: Leaf, context: ReadContext) -> Iterator[pa.Array]:
        where, number = f"{self.name}, record batch {group}, {leaf.name!r}", self._batches[group]
        message, batch = self._message(number)
        node = self._nodes(batch)[str(leaf.steps[0])]
        buffers = batch.buffers[node.all_buffers().start : node.all_buffers().stop]
        self._check_size(message, batch, buffers, where)
        start = [self.schema.serialize().to_pybytes()]
        for dictionary, own in map(self._message, self._dictionaries[self._dictionaries < number]):
            self._check_size(dictionary, own, own.buffers, where)
            start.append(self.file.read(dictionary.offset, dictionary.end - dictionary.offset))
        head = b"".join([*start, message.header])
        # This is a stream of one batch. The other columns' bytes stay zeros, which take no memory.
        stream = np.zeros(len(head) + message.body_size, np.uint8)
        stream[: len(head)] = np.frombuffer(head, np.uint8)
        for offset, size in buffers.tolist():
            data = self.file.read(message.body + offset, size)
            stream[len(head) + offset :][:size] = np.frombuffer(data, np.uint8)
            context.bytes_read += size
        options = pa.ipc.IpcReadOptions(included_fields=[self.schema.get_field_index(leaf.steps[0])], use_threads=False)
        array = pa.ipc.open_stream(pa.py_buffer(stream), options=options).read_next_batch().column(0)
        array.validate(full=True)
        context.bytes_decoded += array.nbytes if batch.codec else 0
        yield array

    def _way(self, leaf: Leaf) -> list[Node]:
        """Return the nodes down to a leaf's values, for their types and numbers. Their buffers may differ by batch."""
        with reporting(self.name):
            return _way_to(leaf, self._nodes(self._message(self._batches[0])[1]))

    def has_nulls(self, leaf: Leaf) -> bool:
        return bool(self.lengths) and any(self._nulls[node.number :][:1].any() for node in self._way(leaf))

    def stored_bytes(self, leaf: Leaf) -> int:
        return int(self._column_bytes[self.schema.get_field_index(leaf.steps[0])])

    def codecs(self, leaf: Leaf) -> set[str]:
        return self._codecs

    def extent(self, group: int, leaf: Leaf) -> tuple[int, int]:
        start, stop = np.append(self._offsets, self.file.size)[self._batches[group] :][:2].tolist()
        # Only the message's header tells where a column lies, so a minor one is fetched when it is read.
        is_most = 2 * self.stored_bytes(leaf) >= self._column_bytes.sum()
        return start, stop if is_most else min(stop, start + _HEADER_BYTES)

    def stores_whole(self, leaf: Leaf) -> bool:
        if not self.lengths:
            return True
        *above, kind = (node.type for node in self._way(leaf))
        if self._codecs or self.has_nulls(leaf) or None in leaf.shape[1:] or 0 in leaf.shape:
            return False
        if not all(types.is_struct(one) or types.is_fixed_size_list(one) or _offset_bytes(one) for one in above):
            return False
        # A single number is not worth a read of its own.
        is_array = (types.is_integer(kind) or types.is_floating(kind)) and bool(leaf.shape)
        return is_array or (bool(_offset_bytes(kind)) and not leaf.shape)

    def _batch_spans(self, number: int, leaf: Leaf) -> Rows:
        message, batch = self._message(number)
        way, edges = _way_to(leaf, self._nodes(batch)), np.arange(batch.length + 1)
        for node, step in zip(way, [*leaf.steps[1:], None], strict=True):
            if edges[-1] > batch.nodes[node.number, 0]:
                raise ValueError("an array is shorter than the lists above it")
            if types.is_fixed_size_list(node.type):
                edges = edges * node.type.list_size
            elif width := _offset_bytes(node.type):
                offset, size = batch.buffers[node.buffers[1]].tolist()
                offsets = np.frombuffer(self.file.read(message.body + offset, size // width * width), f"<i{width}")
                offsets = offsets[: edges[-1] + 1] if edges[-1] else np.zeros(1, np.int64)
                if offsets[0] < 0 or (offsets[1:] < offsets[:-1]).any():
                    raise ValueError("the offsets of a list are out of order")
                if step is not None and (np.diff(offsets[edges[0] :]) != step).any():
                    raise ValueError(f"a list of {leaf.name!r} does not have the {step} items that are declared")
                edges = offsets[edges].astype(np.int64)
        offset, size = batch.buffers[way[-1].buffers[-1]].tolist()
        width = leaf.dtype.itemsize if leaf.content == "numbers" else 1
        if edges[-1] > size // width:
            raise ValueError("values reach past their buffer")
        return np.array([message.body + offset + edges[:-1] * width, np.diff(edges) * width])

    def spans(self, leaf: Leaf) -> Rows:
        for length in self.lengths:
            check_unpacked_size(f"{self.name}, {leaf.name!r}", length * 16)
        found = [
            self._batch_spans(int(number), leaf)
            for number, length in zip(self._batches, self.lengths, strict=True)
            if length
        ]
        return np.concatenate([np.zeros((2, 0), np.int64), *found], axis=1)
