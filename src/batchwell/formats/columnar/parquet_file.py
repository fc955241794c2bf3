"""Reads one column of one row group of a Parquet file at a time, through pyarrow."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from batchwell._native.arrays import Array, Rows
from batchwell.formats.columnar.parquet_metadata import CODECS, chunks_of
from batchwell.formats.columnar.parquet_pages import dictionary_size, value_spans
from batchwell.formats.columnar.schema import Leaf
from batchwell.formats.columnar.shards import FileShard, check_unpacked_size, reporting
from batchwell.io.context import ReadContext
from batchwell.io.store import File, FileObject

# A group is decoded in pieces of about the first size. A dictionary's repeats may make a piece up to the second.
_PIECE_BYTES, _MOST_PIECE_BYTES = 1 << 23, 1 << 30
_BUFFER_BYTES, _PAGE_HEADER_BYTES = 1 << 20, 256
# These are the encodings PLAIN, RLE and BIT_PACKED, and the two of dictionaries, with a bit for each.
_DICTIONARY_ENCODINGS = 1 << 2 | 1 << 8
_PLAIN_ENCODINGS = 1 << 0 | 1 << 3 | 1 << 4 | _DICTIONARY_ENCODINGS


def _unpacked_sizes(chunks: Array, leaf: Leaf) -> Rows:
    # Text and bytes take four bytes for the offset of each value.
    value_bytes = leaf.dtype.itemsize if leaf.content == "numbers" else 4
    sizes: Rows = np.maximum(chunks["unpacked"], chunks["values"] * value_bytes)
    return sizes


class ParquetShard(FileShard):
    """A Parquet file."""

    groups_are = "row groups"

    def __init__(self, file: File) -> None:
        super().__init__(file)
        with reporting(file.path):
            reader = pq.ParquetFile(FileObject(file), pre_buffer=False)
            self._metadata, self.schema = reader.metadata, reader.schema_arrow
            self._all_chunks = chunks_of(file, self._metadata.serialized_size, self._metadata.num_columns)
            self.lengths = self._all_chunks["rows"][:, :1].ravel().tolist()
            self.check_lengths()
            # Some writers leave the total at 0.
            if self._metadata.num_rows not in (0, sum(self.lengths)):
                raise ValueError("its row groups do not add up to its rows")
        # To open a reader takes time for every column, so readers are reused. They are listed by their buffer's size.
        self._idle_readers: dict[int, list[pq.ParquetReader]] = {}

    def __getstate__(self) -> dict[str, object]:
        return {**vars(self), "_idle_readers": {}}

    @contextlib.contextmanager
    def _reader(self, buffer_size: int) -> Iterator[pq.ParquetReader]:
        """Lend a reader that no other thread has."""
        idle = self._idle_readers.setdefault(buffer_size, [])
        try:
            reader = idle.pop()
        except IndexError:
            reader = pq.ParquetReader()
            options = {"buffer_size": buffer_size, "pre_buffer": False, "page_checksum_verification": True}
            reader.open(FileObject(self.file), metadata=self._metadata, **options)
        try:
            yield reader
        finally:
            idle.append(reader)

    def _chunks(self, leaf: Leaf) -> Array:
        chunks: Array = self._all_chunks[:, leaf.number : leaf.number + leaf.width]
        return chunks[chunks["rows"] > 0]

    def read(self, group: int, leaf: Leaf, context: ReadContext) -> Iterator[pa.Array]:
        if not self.lengths[group]:
            return
        numbers = range(leaf.number, leaf.number + leaf.width)
        chunks = self._all_chunks[group, numbers.start : numbers.stop]
        size = sum(_unpacked_sizes(chunks, leaf).tolist())
        check_unpacked_size(f"{self.name}, row group {group}, {leaf.name!r}", size)
        count = self.lengths[group] * _PIECE_BYTES // max(size, _PIECE_BYTES)
        if leaf.content != "numbers":
            for start in chunks["start"][chunks["encodings"] & _DICTIONARY_ENCODINGS != 0].tolist():
                count = min(count, _MOST_PIECE_BYTES // max(1, dictionary_size(self.file, start)))
        context.bytes_read += sum(chunks["size"].tolist())
        context.bytes_decoded += size
        with self._reader(_BUFFER_BYTES if size > _PIECE_BYTES else 0) as reader:
            for batch in reader.iter_batches(max(1, count), [group], numbers, use_threads=False):
                yield batch.column(0)

    def has_nulls(self, leaf: Leaf) -> bool:
        if not self._metadata.schema.column(leaf.number).max_definition_level:
            return False
        counts = self._all_chunks[:, leaf.number]["nulls"] * (np.array(self.lengths) > 0)
        # An empty list is counted as a null too.
        if (counts > 0).any() and not leaf.shape:
            return True
        return bool(counts.any()) and self.scan_for_nulls(leaf, np.flatnonzero(counts).tolist())

    def stored_bytes(self, leaf: Leaf) -> int:
        return sum(_unpacked_sizes(self._chunks(leaf), leaf).tolist())

    def codecs(self, leaf: Leaf) -> set[str]:
        return {CODECS[number] for number in self._chunks(leaf)["codec"].tolist() if 0 < number < len(CODECS)}

    def extent(self, group: int, leaf: Leaf) -> tuple[int, int]:
        chunks = self._all_chunks[group, leaf.number : leaf.number + leaf.width][["start", "size"]].tolist()
        return min(chunks)[0], max(start + max(size, _PAGE_HEADER_BYTES) for start, size in chunks)

    def stores_whole(self, leaf: Leaf) -> bool:
        # To find the values of a remote file, all of it would have to be fetched before the first batch.
        if self.file.store.reads_by_request:
            return False
        column, chunks = self._metadata.schema.column(leaf.number), self._chunks(leaf)
        if leaf.content == "numbers" or column.physical_type != "BYTE_ARRAY" or column.max_repetition_level:
            return False
        return not (chunks["codec"].any() or (chunks["encodings"] & ~_PLAIN_ENCODINGS).any())

    def spans(self, leaf: Leaf) -> Rows:
        depth = self._metadata.schema.column(leaf.number).max_definition_level
        spans = [np.zeros((2, 0), np.int64)]
        for length, start, size in self._chunks(leaf)[["rows", "start", "size"]].tolist():
            check_unpacked_size(f"{self.name}, {leaf.name!r}", length * 2 * spans[0].itemsize)
            spans.append(value_spans(self.file, start, size, length, depth))
        return np.concatenate(spans, axis=1)
