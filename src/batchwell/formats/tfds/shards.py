"""Reads TFRecord shards, plain or compressed as a whole."""

from __future__ import annotations

import contextlib
import math
import struct
import zlib
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from batchwell._native.arrays import Bytes, Rows, offsets_of
from batchwell.dataset.views import by_number
from batchwell.errors import DataError
from batchwell.formats.columns.records import (
    LARGEST_RECORD,
    RESTORE,
    TOO_LARGE,
    RecordBytes,
    Shards,
    index_each,
)
from batchwell.io import index_cache
from batchwell.io.context import ReadContext
from batchwell.io.store import File

# The bytes around each TFRecord: its length and two checksums.
FRAMING = 16
_LENGTH_AND_CHECKSUM = struct.Struct("<8sI")
# The index of a smaller shard is as quick to make as to load.
_SMALLEST_CACHED = 1 << 20
# A scan fetches this much at a time, unless records are so long that fetching just their lengths is quicker.
_SCANNED_BYTES, _LONG_RECORD = 256 << 10, 32 << 10
# A request takes as long as fetching many times more.
_REMOTE_FACTOR = 16
_INFLATED_AT_ONCE = 1 << 20
_GZIP_OR_ZLIB = zlib.MAX_WBITS + 32
_CUT_SHORT = "it runs past the end of the shard, which is truncated or damaged"
_BAD_CRC = "its CRC does not match, so the data is damaged"


def starts_with_record(head: bytes) -> bool:
    """Tell whether some bytes start with a length and its checksum. This loads no kernel, as any file may be asked."""
    if len(head) < _LENGTH_AND_CHECKSUM.size:
        return False
    length, checksum = _LENGTH_AND_CHECKSUM.unpack_from(head)
    crc = int.from_bytes(length, "little") ^ 0xFFFFFFFF
    for _ in range(64):
        crc = crc >> 1 ^ 0x82F63B78 * (crc & 1)
    crc ^= 0xFFFFFFFF
    return bool(((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF == checksum)


def is_compressed(head: bytes) -> bool:
    """Tell whether a file's first bytes are those of TFRecords in gzip or zlib."""
    with contextlib.suppress(zlib.error):
        return starts_with_record(zlib.decompressobj(_GZIP_OR_ZLIB).decompress(head, FRAMING))
    return False


def wrong_length(file: File, contents: str, expected: int) -> DataError:
    """Return the error for a shard that does not have as many records as are listed."""
    return DataError(
        f"{file.path}: the shard holds {contents}, but dataset_info.json lists {expected:,}. "
        f"It is truncated, or belongs to another version of the dataset. {RESTORE}"
    )


def _edges_in(window: Bytes, start: int, end: int) -> Rows:
    """Return the edges of the records whose lengths lie in a window from byte `start`, and which stop by `end`."""
    from batchwell.formats.tfds.record_kernels import find_edges

    edges = np.empty(len(window) // FRAMING + 2, np.int64)
    edges[0] = start
    return edges[: find_edges(window, end, edges, 0) + 1].copy()


def scan_edges(file: File, expected_count: int = 0) -> Rows:
    """Return the edges of a TFRecord file's records, found by hopping from each one's length to the next."""
    factor = _REMOTE_FACTOR if file.store.reads_by_request else 1
    parts = [np.zeros(1, np.int64)]
    offset = count = 0
    while offset < file.size:
        mean_size = file.size / expected_count if expected_count else offset / max(1, count)
        size = _SCANNED_BYTES * factor if mean_size < _LONG_RECORD * factor else 8
        window = np.frombuffer(file.read(offset, min(size, file.size - offset)), np.uint8)
        ends = _edges_in(window, offset, file.size)[1:]
        if not len(ends):
            raise DataError(f"{file.path}, record {count}: {_CUT_SHORT}. {RESTORE}")
        parts.append(ends)
        offset = int(ends[-1])
        count += len(ends)
    return np.concatenate(parts)


def _cached_scan(file: File, topic: str, scan: Callable[[File], Rows]) -> Rows:
    """Return what `scan` finds in a file, from the cache folder if that is quicker."""
    if file.size < _SMALLEST_CACHED and not file.store.reads_by_request:
        return scan(file)
    return index_cache.load_or_build(file, f"tfrecord {topic}", lambda: {topic: scan(file)})[topic]


def _checked(stored: Bytes, positions: Rows, entries: Rows, slots: Rows) -> tuple[RecordBytes, int]:
    """Return the records within their framing, and the place of the first whose checksums fail, or -1."""
    from batchwell.codecs.crc_kernels import USE_INSTRUCTION
    from batchwell.formats.tfds.record_kernels import check_records

    spans = np.empty((2, len(slots)), np.int64)
    bad = check_records(stored, positions, entries, slots, spans, USE_INSTRUCTION)
    return RecordBytes(stored, spans[0], spans[1]), bad


class TFRecordShards(Shards):
    """Plain shards. They store no index, so one is made by a scan, and is cached if the shard is large."""

    layout = "TFRecord"

    def __init__(self, files: Sequence[File], lengths: Sequence[int]) -> None:
        for file, length in zip(files, lengths, strict=True):
            if length * FRAMING > file.size:
                raise wrong_length(file, f"{file.size:,} bytes, too few for its records", length)
        super().__init__(files, lengths, [1] * len(files))

    @classmethod
    def counted(cls, files: Sequence[File]) -> Shards:
        """Return shards whose lengths nothing lists."""
        indexes = list(index_each(files, lambda shard: _cached_scan(files[shard], "edges", scan_edges)))
        shards = cls(files, [len(edges) - 1 for edges in indexes])
        shards.keep_edges(range(len(files)), indexes)
        return shards

    def _read_edges(self, shard: int) -> Rows:
        file, length = self.files[shard], self.lengths[shard]
        edges = _cached_scan(file, "edges", lambda file: scan_edges(file, length))
        if len(edges) - 1 != length:
            raise wrong_length(file, f"{len(edges) - 1:,} records", length)
        return edges

    def read(self, rows: Rows, context: ReadContext) -> RecordBytes:
        pieces = self._pieces(rows)
        records, bad = _checked(self._fetch(pieces, context), pieces.positions, pieces.entries, pieces.slots)
        if bad >= 0:
            raise self._damaged(pieces, bad, _BAD_CRC)
        return records


def _inflated(file: File, context: ReadContext) -> Iterator[bytes]:
    """Yield the content of a file in bounded parts. A plain one may lie among the compressed."""
    inflater, is_plain = zlib.decompressobj(_GZIP_OR_ZLIB), False
    step = _SCANNED_BYTES * (_REMOTE_FACTOR if file.store.reads_by_request else 1)
    for offset in range(0, file.size, step):
        stored = file.read(offset, min(step, file.size - offset))
        context.bytes_read += len(stored)
        if offset == 0:
            is_plain = starts_with_record(stored)
        if is_plain:
            yield stored
            continue
        while stored:
            if inflater.eof:  # Files that were joined with `cat` have a stream each.
                inflater = zlib.decompressobj(_GZIP_OR_ZLIB)
            yield inflater.decompress(stored, _INFLATED_AT_ONCE)
            stored = inflater.unused_data if inflater.eof else inflater.unconsumed_tail
    if file.size and not is_plain and not inflater.eof:
        raise zlib.error("it ends early")


def _runs_of_records(file: File, context: ReadContext) -> Iterator[tuple[int, Bytes, Rows]]:
    """Yield the whole of a compressed file as runs: the first record's number, the bytes, and the records' edges."""
    count = 0
    # The start of a record that is not yet whole, and how many bytes it lacks.
    waiting: list[bytes] = []
    lacking = 0
    try:
        for part in _inflated(file, context):
            waiting.append(part)
            context.bytes_decoded += len(part)
            lacking -= len(part)
            if lacking > 0:
                continue
            window = np.frombuffer(b"".join(waiting), np.uint8)
            edges = _edges_in(window, 0, len(window))
            yield count, window, edges
            count += len(edges) - 1
            waiting = [window[edges[-1] :].tobytes()]
            lacking = int.from_bytes(waiting[0][:8], "little") + FRAMING - len(waiting[0])
            if lacking > LARGEST_RECORD:
                raise DataError(f"{file.path}, record {count}: its length is damaged, or {TOO_LARGE}. {RESTORE}")
    except zlib.error as error:
        raise DataError(
            f"{file.path}, record {count} or after: the compressed data is truncated or damaged ({error}). {RESTORE}"
        ) from None
    if any(waiting):
        raise DataError(f"{file.path}, record {count}: {_CUT_SHORT}. {RESTORE}")


def _count_and_size(file: File) -> Rows:
    """Return the number of records in a compressed file, and their bytes."""
    sizes = [(len(edges) - 1, edges[-1]) for _, _, edges in _runs_of_records(file, ReadContext())]
    return np.array([sum(count for count, _ in sizes), sum(size for _, size in sizes)], np.int64)


class CompressedTFRecordShards(Shards):
    """Shards that are each one stream, and so one piece, which is inflated as far as the last record wanted."""

    layout = "TFRecord"
    # A shard is never in memory all at once.
    largest_piece = math.inf

    def __init__(self, files: Sequence[File]) -> None:
        totals = np.array(list(index_each(files, lambda shard: _cached_scan(files[shard], "totals", _count_and_size))))
        lengths = totals[:, 0].tolist()
        super().__init__(files, lengths, [max(1, length) for length in lengths])
        self.unpacked_bytes = int(totals[:, 1].sum())

    def _read_edges(self, shard: int) -> Rows:
        return np.array([0, self.files[shard].size] if self.lengths[shard] else [0], np.int64)

    def _framed(self, shard: int, wanted: Rows, context: ReadContext) -> Iterator[bytes]:
        """Yield some records of a shard, whose numbers rise."""
        for first, window, edges in _runs_of_records(self.files[shard], context):
            count = np.searchsorted(wanted, first + len(edges) - 1)
            places, wanted = wanted[:count] - first, wanted[count:]
            yield from map(bytes, map(window.data.__getitem__, map(slice, edges[places], edges[places + 1])))
            if not len(wanted):
                return

    def read(self, rows: Rows, context: ReadContext) -> RecordBytes:
        slots = np.argsort(rows, kind="stable")
        distinct, entries = np.unique(rows[slots], return_index=True)
        framed: list[bytes] = []
        with context.decoding():
            for shard, places in by_number(self.owners(distinct)):
                framed += self._framed(shard, distinct[places] - self.starts[shard], context)
        positions = offsets_of(list(map(len, framed)))
        stored = np.frombuffer(bytearray().join(framed), np.uint8)
        records, bad = _checked(stored, positions, np.append(entries, len(rows)), slots)
        if bad >= 0:
            raise DataError(f"{self.locate(distinct[bad])}: {_BAD_CRC}. {RESTORE}")
        return records

    def filters(self) -> tuple[str, ...]:
        return ("gzip",)
