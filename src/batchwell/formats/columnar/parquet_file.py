"""Reads one column of one row group of a Parquet file at a time, through pyarrow."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from batchwell._native.arrays import Array, Rows
from batchwell.formats.columnar.parquet_metadata import CODECS, ChunkTables
from batchwell.formats.columnar.parquet_pages import dictionary_size, value_spans
from batchwell.formats.columnar.schema import Leaf
from batchwell.formats.columnar.shards import FileShard, check_unpacked_size, reporting
from batchwell.io.context import ReadContext
from batchwell.io.store import File, FileObject

# A group is decoded in pieces of about the first size, which stay in the processor's cache and let a read of early rows
# stop early. A dictionary's repeats may make a piece up to the second.
_PIECE_BYTES, _MOST_PIECE_BYTES = 1 << 20, 1 << 30
# A column of a group is read whole up to the first size, and beyond that through a buffer of the second.
_MOST_UNBUFFERED_BYTES, _BUFFER_BYTES = 1 << 23, 1 << 20
_PAGE_HEADER_BYTES = 256
# The encodings PLAIN, RLE and BIT_PACKED, and the two of dictionaries, with a bit for each.
_DICTIONARY_ENCODINGS = 1 << 2 | 1 << 8
_PLAIN_ENCODINGS = 1 << 0 | 1 << 3 | 1 << 4 | _DICTIONARY_ENCODINGS


def _unpacked_size(chunks: Iterable[tuple[int, ...]], leaf: Leaf) -> int:
    # Text and bytes take four bytes for the offset of each value.
    value_bytes = leaf.dtype.itemsize if leaf.content == "numbers" else 4
    return sum(max(unpacked, values * value_bytes) for _, _, _, unpacked, values, *_ in chunks)


class ParquetShard(FileShard):
    """A Parquet file."""

    groups_are = "row groups"

    def __init__(self, file: File, tables: ChunkTables) -> None:
        super().__init__(file)
        with reporting(file.path):
            reader = self._new_reader(0, None)
            self._metadata, self.schema = reader.metadata, reader.schema_arrow
            # Listing the columns' paths also finds a name that is not UTF-8.
            self._all_chunks = tables.of(file, self._metadata.serialized_size, len(reader.column_paths))
            self.lengths = self._all_chunks["rows"][:, :1].ravel().tolist()
            self.check_lengths()
            # Some writers leave the total at 0.
            if self._metadata.num_rows not in (0, sum(self.lengths)):
                raise ValueError("its row groups do not add up to its rows")
        # To open a reader takes time for every column, so readers are reused. They are listed by their buffer's size.
        self._idle_readers = {0: [reader]}

    def __getstate__(self) -> dict[str, object]:
        return {**vars(self), "_idle_readers": {}}

    def _new_reader(self, buffer_size: int, metadata: pq.FileMetaData | None) -> pq.ParquetReader:
        reader = pq.ParquetReader()
        options = {"pre_buffer": False, "page_checksum_verification": True, "arrow_extensions_enabled": True}
        reader.open(FileObject(self.file), metadata=metadata, buffer_size=buffer_size, **options)
        return reader

    def _chunks(self, leaf: Leaf) -> Array:
        chunks: Array = self._all_chunks[:, leaf.number : leaf.number + leaf.width]
        return (chunks if all(self.lengths) else chunks[chunks["rows"] > 0]).ravel()

    def read(self, group: int, leaf: Leaf, context: ReadContext) -> Iterator[pa.Array]:
        if not self.lengths[group]:
            return
        chunks = self._all_chunks[group, leaf.number : leaf.number + leaf.width].tolist()
        size = _unpacked_size(chunks, leaf)
        check_unpacked_size(f"{self.name}, row group {group}, {leaf.name!r}", size)
        count = self.lengths[group] * _PIECE_BYTES // max(size, _PIECE_BYTES)
        for _, start, stored_size, *_, encodings in chunks:
            context.bytes_read += stored_size
            if leaf.content != "numbers" and encodings & _DICTIONARY_ENCODINGS:
                count = min(count, _MOST_PIECE_BYTES // max(1, dictionary_size(self.file, start)))
        context.bytes_decoded += size
        buffer_size = _BUFFER_BYTES if size > _MOST_UNBUFFERED_BYTES else 0
        for batch in self._batches(group, range(leaf.number, leaf.number + leaf.width), max(1, count), buffer_size):
            yield batch.column(0)

    def read_together(self, group: int, leaves: Iterable[Leaf], context: ReadContext) -> dict[int, pa.Array]:
        flat = {leaf.number: leaf for leaf in leaves if leaf.content == "numbers" and len(leaf.steps) == 1}
        chunks = self._all_chunks[group].tolist()
        sizes = {number: _unpacked_size([chunks[number]], flat[number]) for number in sorted(flat)}
        if not (numbers := [number for number, size in sizes.items() if size <= _PIECE_BYTES]):
            return {}
        (batch,) = self._batches(group, numbers, self.lengths[group], 0)
        context.bytes_read += int(self._all_chunks["size"][group, numbers].sum())
        context.bytes_decoded += sum(map(sizes.__getitem__, numbers))
        return dict(zip(numbers, batch.columns, strict=True))

    def _batches(self, group: int, numbers: Iterable[int], rows: int, buffer_size: int) -> Iterator[pa.RecordBatch]:
        idle = self._idle_readers.setdefault(buffer_size, [])
        try:
            reader = idle.pop()
        except IndexError:
            reader = self._new_reader(buffer_size, self._metadata)
        try:
            yield from reader.iter_batches(rows, [group], numbers, use_threads=False)
        finally:
            idle.append(reader)

    def has_nulls(self, leaf: Leaf) -> bool:
        counts = self._all_chunks["nulls"][:, leaf.number].tolist()
        groups = [group for group, count in enumerate(counts) if count and self.lengths[group]]
        if not (groups and self._metadata.schema.column(leaf.number).max_definition_level):
            return False
        # An empty list is counted as a null too.
        return (not leaf.shape and any(counts[group] > 0 for group in groups)) or self.scan_for_nulls(leaf, groups)

    def stored_bytes(self, leaf: Leaf) -> int:
        return _unpacked_size(self._chunks(leaf).tolist(), leaf)

    def codecs(self, leaf: Leaf) -> set[str]:
        return {CODECS[number] for number in self._chunks(leaf)["codec"].tolist() if 0 < number < len(CODECS)}

    def extent(self, group: int, leaf: Leaf) -> tuple[int, int]:
        chunks = self._all_chunks[group, leaf.number : leaf.number + leaf.width][["start", "size"]].tolist()
        return min(chunks)[0], max(start + max(size, _PAGE_HEADER_BYTES) for start, size in chunks)

    def stores_whole(self, leaf: Leaf) -> bool:
        # To find the values of a remote file, all of it would have to be fetched before the first batch.
        if self.file.store.reads_by_request:
            return False
        column = self._metadata.schema.column(leaf.number)
        chunks = self._chunks(leaf)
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
