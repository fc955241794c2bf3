"""Reads the files of a split by record number, and reads TFRecord shards in particular.

The unit of reading is a piece: a TFRecord's record, or an ArrayRecord's chunk of records.
"""

from __future__ import annotations

import os
import threading
from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from batchwell._native.arrays import Array, Bytes, Rows
from batchwell._native.hashing import digest
from batchwell.errors import DataError
from batchwell.formats.tfds.metadata import LARGEST_RECORD, TOO_LARGE
from batchwell.io import index_cache
from batchwell.io.context import ReadContext
from batchwell.io.fetching import concurrently
from batchwell.io.progress import progress
from batchwell.io.store import File, FileSet, Range

RESTORE = "Restore the shard from its source, or prepare the dataset again."

# Workers that start together need the same shards: one indexes them, under one progress bar, while the others wait.
_indexing = [threading.Lock()]
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=lambda: _indexing.__setitem__(0, threading.Lock()))

# These bytes lie around each TFRecord: its length and two checksums.
FRAMING = 16
# The index of a smaller shard is as quick to make as to load.
_SMALLEST_CACHED = 8 << 20
_TOPIC = "tfrecord edges"
# A scan fetches this much at a time, unless records are so long that fetching just their lengths is quicker.
_SCANNED_BYTES, _LONG_RECORD = 256 << 10, 32 << 10


class Pieces(NamedTuple):
    """These are the pieces that a batch needs, and an entry for each of its rows. Both are in stored order."""

    shards: Rows
    offsets: Rows
    sizes: Rows
    records: Rows  # the number, in its shard, of each piece's first record
    positions: Rows  # the edges of the pieces when they lie end to end
    entries: Rows  # piece `i` holds the entries from `entries[i]` up to `entries[i + 1]`
    slots: Rows  # each entry's place in the batch
    places: Rows  # each entry's place among the records of its piece

    @property
    def stored_bytes(self) -> int:
        return int(self.positions[-1] - self.positions[0])

    def part(self, start: int, stop: int) -> Pieces:
        """Return some of the pieces. The entries keep their numbers."""
        own, edges = slice(start, stop), slice(start, stop + 1)
        ranges = self.shards[own], self.offsets[own], self.sizes[own], self.records[own]
        return Pieces(*ranges, self.positions[edges], self.entries[edges], self.slots, self.places)


class RecordBytes(NamedTuple):
    """Record `i` of a batch is `data[starts[i]:stops[i]]`."""

    data: Bytes
    starts: Rows
    stops: Rows


def wrong_length(file: File, found: str, expected: int) -> DataError:
    """Return the error for a shard that does not have as many records as are listed."""
    return DataError(
        f"{file.path}: the shard holds {found}, but dataset_info.json lists {expected:,}. "
        f"It is truncated, or belongs to another version of the dataset. {RESTORE}"
    )


class Shards(ABC):
    """These are files of `lengths` records each, stored `groups` to a piece. They are the origin of a split's columns.

    A shard's index, the edges of its pieces, is loaded when it is first needed, and is not pickled.
    """

    layout: str

    def __init__(self, files: Sequence[File], lengths: Sequence[int], groups: Sequence[int]) -> None:
        self.files = FileSet(files)
        self.lengths = tuple(lengths)
        self.largest_group = max(groups, default=1)
        self.stored_bytes = sum(file.size for file in files)
        self._groups = np.array(groups, np.int64)
        self._first_rows = np.cumsum([0, *lengths], dtype=np.int64)
        counts = (-(-length // group) + 1 for length, group in zip(lengths, groups, strict=True))
        self._edge_starts = np.cumsum([0, *counts], dtype=np.int64)
        self._cache_key: str | None = None
        self._start_index()

    def _start_index(self) -> None:
        # The pages of shards that are never read are never touched.
        self._edges = np.empty(self._edge_starts[-1], np.int64)
        self._first_edges = np.full(len(self.files), -1, np.int64)

    def __getstate__(self) -> dict[str, object]:
        return {name: value for name, value in vars(self).items() if name not in ("_edges", "_first_edges")}

    def __setstate__(self, state: dict[str, object]) -> None:
        vars(self).update(state)
        self._start_index()

    def __len__(self) -> int:
        return int(self._first_rows[-1])

    @abstractmethod
    def _read_edges(self, shard: int) -> Rows:
        """Return where each piece of a shard starts and the last one stops. The edges rise, within the file."""

    @abstractmethod
    def _read_pieces(self, pieces: Pieces, context: ReadContext) -> RecordBytes:
        """Fetch and check the pieces, and return the records that their entries ask for."""

    def index(self, shards: Iterable[int]) -> None:
        """Load the index of each of these shards that has none yet."""
        with _indexing[0]:
            missing = [shard for shard in shards if self._first_edges[shard] < 0]
            if not missing:
                return
            with progress(f"Indexing {os.path.basename(self.files[missing[0]].path)}", len(missing)) as advance:
                found = concurrently(self._read_edges, missing, self.files[0].store.files_at_once)
                for shard, edges in zip(missing, found, strict=True):
                    start, stop = self._edge_starts[shard : shard + 2]
                    self._edges[start:stop] = edges
                    self._first_edges[shard] = start
                    self.files[shard].close()
                    advance(1)

    def read(self, rows: Rows, context: ReadContext) -> RecordBytes:
        """Return the records at `rows`, checked against the file's checksums. Repeated rows share their bytes."""
        return self._read_pieces(self._pieces(rows), context)

    def ranges(self, rows: Rows) -> list[Range]:
        """Return the bytes that `read` would fetch."""
        pieces = self._pieces(rows)
        return self.files.byte_ranges(pieces.offsets, pieces.sizes, pieces.shards)

    def _pieces(self, rows: Rows) -> Pieces:
        from batchwell.formats.tfds.record_kernels import plan_pieces

        arguments = rows, self._first_rows, self._groups, self._first_edges, self._edges
        arrays, largest = plan_pieces(*arguments)
        if largest < 0:
            if rows.min() < 0 or rows.max() >= len(self):
                raise IndexError(f"A row is outside the {len(self):,} records.")
            self.index(np.unique(self._shard_of(rows)).tolist())
            arrays, largest = plan_pieces(*arguments)
        pieces = Pieces(*arrays)
        if largest > LARGEST_RECORD:
            raise self._damaged(pieces, int(pieces.sizes.argmax()), TOO_LARGE)
        return pieces

    def _fetch(self, pieces: Pieces, context: ReadContext) -> Bytes:
        """Return the pieces, end to end."""
        out = context.empty((pieces.stored_bytes,), np.uint8)
        self.files.read_ranges(pieces.offsets, pieces.sizes, out, context, pieces.shards)
        return out

    def _damaged(self, pieces: Pieces, piece: int, cause: str) -> DataError:
        shard, record = pieces.shards[piece], pieces.records[piece]
        last = min(record + self._groups[shard], self.lengths[shard]) - 1
        which = f"record {record}" if last == record else f"records {record} to {last}"
        return DataError(f"{self.files[shard].path}, {which}: {cause}. {RESTORE}")

    def _shard_of(self, rows: Rows | int) -> Array:
        return np.asarray(np.searchsorted(self._first_rows, rows, "right") - 1)

    def blocks(self, rows: Rows) -> Rows | None:
        """Return the first row of each row's piece, or None if each row has its own."""
        if self.largest_group == 1:
            return None
        shards = self._shard_of(rows)
        return np.asarray(rows - (rows - self._first_rows[shards]) % self._groups[shards])

    def filters(self) -> tuple[str, ...]:
        """Return the name of the codec that the records are compressed with, if any."""
        return ()

    def fallback(self) -> str | None:
        """Say why a general library reads the records, if one does."""
        return None

    def locate(self, row: int) -> str:
        """Say which shard and record a row is."""
        shard = int(self._shard_of(row))
        return f"{self.files[shard].path}, record {row - self._first_rows[shard]}"

    def fingerprint(self) -> str:
        # Only the first and the last shard are read, as there may be thousands.
        sizes = np.array([self.lengths, self.files.sizes], np.int64)
        return digest(sizes, *(file.fingerprint() for file in self.files[:1] + self.files[-1:]))

    def cache_key(self) -> str:
        if self._cache_key is None:
            self._cache_key = digest(repr(self.lengths), *(file.cache_key() for file in self.files))
        return self._cache_key

    def paths(self) -> list[str]:
        return [file.path for file in self.files]

    def close(self) -> None:
        for file in self.files:
            file.close()


def scan_edges(file: File, length: int) -> Rows:
    """Return the edges of a TFRecord file's records, found by hopping from each one's length to the next."""
    from batchwell.formats.tfds.record_kernels import find_edges

    edges, record, in_windows = np.zeros(length + 1, np.int64), 0, file.size < length * _LONG_RECORD
    while record < length:
        at = int(edges[record])
        if at == file.size:
            raise wrong_length(file, f"{record:,} records", length)
        window = file.read(at, min(_SCANNED_BYTES if in_windows else 8, file.size - at))
        reached = find_edges(np.frombuffer(window, np.uint8), file.size, edges, record)
        if reached == record:
            raise DataError(
                f"{file.path}, record {record}: it runs past the end of the shard, which is truncated or damaged. "
                f"{RESTORE}"
            )
        record = reached
    if edges[-1] != file.size:
        raise wrong_length(file, f"{file.size - edges[-1]:,} more bytes after {length:,} records", length)
    return edges


class TFRecordShards(Shards):
    """These shards store no index, so one is made by a scan, and is cached if the shard is large."""

    layout = "TFRecord"

    def __init__(self, files: Sequence[File], lengths: Sequence[int]) -> None:
        for file, length in zip(files, lengths, strict=True):
            if length * FRAMING > file.size:
                raise wrong_length(file, f"{file.size:,} bytes, too few for its records", length)
        super().__init__(files, lengths, [1] * len(files))

    def _read_edges(self, shard: int) -> Rows:
        file, length = self.files[shard], self.lengths[shard]
        if file.size < _SMALLEST_CACHED and not file.store.reads_by_request:
            return scan_edges(file, length)
        return index_cache.load_or_build(file, f"{_TOPIC} {length}", lambda: {"edges": scan_edges(file, length)})[
            "edges"
        ]

    def _read_pieces(self, pieces: Pieces, context: ReadContext) -> RecordBytes:
        from batchwell.codecs.crc_kernels import USE_INSTRUCTION
        from batchwell.formats.tfds.record_kernels import check_records

        stored, spans = self._fetch(pieces, context), np.empty((2, len(pieces.slots)), np.int64)
        bad = check_records(stored, pieces.positions, pieces.entries, pieces.slots, spans, USE_INSTRUCTION)
        if bad >= 0:
            raise self._damaged(pieces, bad, "its CRC does not match, so the data is damaged")
        return RecordBytes(stored, spans[0], spans[1])
