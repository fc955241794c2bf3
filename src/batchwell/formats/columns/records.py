"""Reads shards of records by record number. A record holds all the fields of one row.

The unit of reading is a piece: one record, or several that are compressed together.
"""

from __future__ import annotations

import contextlib
import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple, TypeVar

import numpy as np

from batchwell._native.arrays import Bytes, Rows, Values, ceil_div, offsets_of
from batchwell._native.hashing import digest
from batchwell._native.pickling import attributes_except
from batchwell._native.threads import ProcessLock
from batchwell.dataset.column import FileColumn, Storage
from batchwell.dataset.field import Field, fixed_shape
from batchwell.errors import DataError
from batchwell.formats.columns.spans import FileGroup
from batchwell.io.context import ReadContext
from batchwell.io.fetching import concurrently
from batchwell.io.progress import progress
from batchwell.io.store import File, Range

T = TypeVar("T")

RESTORE = "Restore the shard from its source, or prepare the dataset again."
# The most that a record, or a chunk of them, may take, stored or decoded.
LARGEST_RECORD = 1 << 30
TOO_LARGE = f"it is over the limit of {LARGEST_RECORD >> 30} GiB for a record or a chunk of records"

# A small field of more records than this, such as every label of a dataset, is read a part at a time.
_MOST_AT_ONCE = 256 << 20
_PART_BYTES = 32 << 20

# Workers that start together need the same shards: one indexes them, under one progress bar, while the others wait.
_indexing = ProcessLock()


class Pieces(NamedTuple):
    """The pieces that a batch needs, and an entry for each of its rows. Both are in stored order."""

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
        pieces, edges = slice(start, stop), slice(start, stop + 1)
        ranges = self.shards[pieces], self.offsets[pieces], self.sizes[pieces], self.records[pieces]
        return Pieces(*ranges, self.positions[edges], self.entries[edges], self.slots, self.places)


class RecordBytes(NamedTuple):
    """Record `i` of a batch is `data[starts[i]:stops[i]]`."""

    data: Bytes
    starts: Rows
    stops: Rows

    def views(self) -> list[Bytes]:
        """Return each record, as a view of `data`."""
        return list(map(self.data.__getitem__, map(slice, self.starts.tolist(), self.stops.tolist())))


def index_each(files: Sequence[File], index: Callable[[int], T]) -> Iterator[T]:
    """Yield `index` of each file's number, under a progress bar, and leave none of them open."""
    with progress(f"Indexing {os.path.basename(files[0].path)}", len(files)) as advance:
        results = concurrently(index, range(len(files)), files[0].store.files_at_once)
        for file, result in zip(files, results, strict=True):
            file.close()
            advance(1)
            yield result


def intact_first_rows(read: Callable[[Rows, ReadContext], T], count: int) -> list[T]:
    """Return `read` of the first `count` rows together or, if that fails, of each one that is undamaged.

    A damaged record thus does not stop the data from opening. Reading it raises again.
    """
    rows, results = np.arange(count, dtype=np.int64), []
    with contextlib.suppress(DataError):
        return [read(rows, ReadContext())] if count else []
    for row in range(count):
        with contextlib.suppress(DataError):
            results.append(read(rows[row : row + 1], ReadContext()))
    return results


class Shards(FileGroup, ABC):
    """Files of `lengths` records each, stored `groups` to a piece, from which a split's columns read.

    A shard's index, the edges of its pieces, is loaded when it is first needed, and is not pickled.
    """

    row_noun = "record"
    layout: str
    # What reads the records when `fallback` gives a reason.
    library: str | None = None
    largest_piece: float = LARGEST_RECORD

    def __init__(self, files: Sequence[File], lengths: Sequence[int], groups: Sequence[int]) -> None:
        super().__init__(files, lengths)
        self.largest_group = max(groups, default=1)
        self.stored_bytes = sum(file.size for file in files)
        # The size of all the records, where that is known to be more.
        self.unpacked_bytes = self.stored_bytes
        self._groups = np.array(groups, np.int64)
        counts = [ceil_div(length, group) + 1 for length, group in zip(lengths, groups, strict=True)]
        self._edge_starts = offsets_of(counts)
        self._cache_key: str | None = None
        self._start_index()

    def _start_index(self) -> None:
        # The pages of shards that are never read are never touched.
        self._edges = np.empty(self._edge_starts[-1], np.int64)
        self._first_edges = np.full(len(self.files), -1, np.int64)

    def __getstate__(self) -> dict[str, object]:
        return attributes_except(self, "_edges", "_first_edges")

    def __setstate__(self, state: dict[str, object]) -> None:
        vars(self).update(state)
        self._start_index()

    def __len__(self) -> int:
        return int(self.starts[-1])

    @property
    def record_bytes(self) -> int:
        """About how large a record is."""
        return max(1, self.unpacked_bytes // max(1, len(self)))

    @abstractmethod
    def _read_edges(self, shard: int) -> Rows:
        """Return where each piece of a shard starts and the last one stops. The edges rise, within the file."""

    def index(self, shards: Iterable[int]) -> None:
        """Load the index of each of these shards that has none yet."""
        with _indexing.lock:
            missing = [shard for shard in shards if self._first_edges[shard] < 0]
            files = [self.files[shard] for shard in missing]
            if missing:
                self.keep_edges(missing, index_each(files, lambda place: self._read_edges(missing[place])))

    def keep_edges(self, shards: Iterable[int], edges_of_each: Iterable[Rows]) -> None:
        """Store the index of each of `shards`."""
        for shard, edges in zip(shards, edges_of_each, strict=True):
            start, stop = self._edge_starts[shard : shard + 2]
            self._edges[start:stop] = edges
            self._first_edges[shard] = start

    @abstractmethod
    def read(self, rows: Rows, context: ReadContext) -> RecordBytes:
        """Return the records at `rows`, checked against the file's checksums. Repeated rows may share their bytes."""

    def ranges(self, rows: Rows) -> list[Range]:
        """Return the bytes that `read` would fetch."""
        pieces = self._pieces(rows)
        return self.files.byte_ranges(pieces.offsets, pieces.sizes, pieces.shards)

    def _pieces(self, rows: Rows) -> Pieces:
        from batchwell.formats.columns.piece_kernels import plan_pieces

        arguments = rows, self.starts, self._groups, self._first_edges, self._edges
        arrays, largest = plan_pieces(*arguments)
        if largest < 0:
            if rows.min() < 0 or rows.max() >= len(self):
                raise IndexError(f"A row is outside the {len(self):,} records.")
            self.index(np.unique(self.owners(rows)).tolist())
            arrays, largest = plan_pieces(*arguments)
        pieces = Pieces(*arrays)
        if largest > self.largest_piece:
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

    def blocks(self, rows: Rows) -> Rows | None:
        """Return the first row of each row's piece, or None if each row has its own."""
        if self.largest_group == 1:
            return None
        shards = self.owners(rows)
        return np.asarray(rows - (rows - self.starts[shards]) % self._groups[shards])

    def filters(self) -> tuple[str, ...]:
        """Return the name of the codec that the records are compressed with, if any."""
        return ()

    def fallback(self) -> str | None:
        """Say why a general library reads the records, if one does."""
        return None

    def fingerprint(self) -> str:
        # Only the first and the last shard are read, as there may be thousands.
        sizes = np.array([self.lengths, self.files.sizes], np.int64)
        return digest(sizes, *(file.fingerprint() for file in self.files[:1] + self.files[-1:]))

    def cache_key(self) -> str:
        if self._cache_key is None:
            self._cache_key = digest(repr(self.lengths), *(file.cache_key() for file in self.files))
        return self._cache_key


class RecordColumn(FileColumn):
    """One field of the records of some shards, each of which takes about `record_bytes`."""

    def __init__(self, shards: Shards, field: Field, name: str, record_bytes: int) -> None:
        super().__init__(shards, field, len(shards), name)
        self.shards, self.record_bytes = shards, record_bytes

    @abstractmethod
    def read_part(self, rows: Rows, context: ReadContext) -> Values:
        """Do `read_rows`, for few enough rows that their whole records fit in memory."""

    def read_rows(self, rows: Rows, context: ReadContext) -> Values:
        if len(rows) * self.record_bytes <= _MOST_AT_ONCE or 4 * self.row_bytes() > self.record_bytes:
            return self.read_part(rows, context)
        shape = fixed_shape(self.field)
        count = max(1, _PART_BYTES // self.record_bytes)
        # Parts that are smaller than a piece would each decode it again.
        count = max(count, min(self.shards.largest_group, _MOST_AT_ONCE // self.record_bytes))
        values = np.empty(len(rows), object) if shape is None else np.empty((len(rows), *shape), self.field.dtype)
        for places in np.split(np.argsort(rows, kind="stable"), range(count, len(rows), count)):
            # The part has its own context, so that nothing keeps its records.
            part_context = ReadContext()
            part = self.read_part(rows[places], part_context)
            values[places] = np.fromiter(part, object, len(part)) if shape is None else part
            context.add_counts(part_context)
        return list(values) if shape is None else values

    def byte_ranges(self, rows: Rows) -> Iterable[Range]:
        return self.shards.ranges(rows)

    def blocks(self, rows: Rows) -> Rows | None:
        return self.shards.blocks(rows)

    def row_bytes(self) -> int:
        return self.fixed_bytes or self.record_bytes

    def storage(self) -> Storage:
        shards, group = self.shards, self.shards.largest_group
        chunks = (group,) if group > 1 else None
        return Storage(shards.layout, chunks, shards.filters(), shards.fallback(), float(group), library=shards.library)

    def locate(self, row: int) -> str:
        return self.shards.locate(row)
