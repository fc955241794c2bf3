"""Reads the samples of MDS shards.

A shard has a count, the edges of that many samples, some JSON, and the samples. A sample has the size of each column
whose size varies, and then all the values. Counts, edges and sizes are little-endian uint32.
"""

from __future__ import annotations

import contextlib
import hashlib
from collections.abc import Sequence

import numpy as np

from batchwell._native.arrays import Bytes, Rows
from batchwell.errors import DataError, listing
from batchwell.formats.columns.records import RESTORE, RecordBytes, Shards
from batchwell.formats.mds.index import INDEX, ListedFile, ShardEntry
from batchwell.io.context import ReadContext
from batchwell.io.paths import file_at, is_file, survey
from batchwell.io.store import File
from batchwell.io.urls import is_url

_NUMBER = np.dtype("<u4")


def _stored_file(entry: ShardEntry) -> tuple[File, bool]:
    """Return a shard's file, and whether it is compressed. Mosaic's reader leaves a plain copy, which is quicker."""
    is_compressed = entry.compressed is not None and not is_file(entry.plain.path)
    listed = entry.compressed if entry.compressed and is_compressed else entry.plain
    if not is_file(listed.path):
        raise DataError(
            f"{listed.path}: {INDEX} lists this shard, but it is missing. Fetch it, or open a glob of the others."
        )
    file = file_at(listed.path)
    if file.size != listed.size:
        raise DataError(
            f"{file.path}: the shard has {file.size:,} bytes, but {INDEX} lists {listed.size:,} for its "
            f"{entry.length:,} samples. It is truncated, or belongs to another index. {RESTORE}"
        )
    return file, is_compressed


def _sample_edges(head: Bytes, entry: ShardEntry, path: str) -> Rows:
    """Return the edges of a shard's samples, from the start of its plain content."""
    numbers = head[: 4 * (entry.length + 2)].view(_NUMBER).astype(np.int64)
    count, edges = int(numbers[0]), numbers[1:]
    if count != entry.length:
        raise DataError(f"{path}: the shard holds {count:,} samples, but {INDEX} lists {entry.length:,}. {RESTORE}")
    is_wrong = (np.diff(edges, prepend=4 * len(numbers)) < 0) | (edges > entry.plain.size)
    is_wrong[-1] |= edges[-1] != entry.plain.size
    if is_wrong.any():
        record = max(0, int(is_wrong.argmax()) - 1)
        raise DataError(f"{path}, record {record}: its offsets are out of order, so the shard is damaged. {RESTORE}")
    return edges


def _check_hash(stored: Bytes, listed: ListedFile) -> None:
    """Compare one of the digests that the index lists. Those of xxhash are the quickest, but need that package."""
    makers = {name: getattr(hashlib, name) for name in hashlib.algorithms_guaranteed if "shake" not in name}
    with contextlib.suppress(ImportError):
        import xxhash

        makers = {name: getattr(xxhash, name) for name in sorted(xxhash.algorithms_available)} | makers
    name = next((name for name in makers if name in listed.hashes), None)
    if name and makers[name](stored.data).hexdigest() != listed.hashes[name]:
        raise ValueError(f"its {name} is not that in {INDEX}")


def _decompressed(stored: Bytes, entry: ShardEntry) -> Bytes:
    import imagecodecs

    assert entry.compressed is not None
    try:
        _check_hash(stored, entry.compressed)
        # With a byte to spare, data that is longer than is listed shows.
        room = np.empty(entry.plain.size + 1, np.uint8)
        size = len(getattr(imagecodecs, f"{entry.codec}_decode")(stored.data, out=room.data))
        if size != entry.plain.size:
            raise ValueError(f"it does not unpack to the {entry.plain.size:,} bytes in {INDEX}")
    except (RuntimeError, ValueError) as error:
        raise DataError(
            f"{entry.compressed.path}, records 0 to {entry.length - 1}: the shard is damaged ({error}). {RESTORE}"
        ) from None
    return room[:size]


def _described_columns(entry: ShardEntry) -> str:
    return listing(f"{column.name}: {column.encoding}" for column in entry.columns)


class MdsShards(Shards):
    """Shards that have the same `columns`. One that is compressed is a single piece."""

    layout = "MDS"
    largest_piece = 1 << 32

    def __init__(self, entries: Sequence[ShardEntry]) -> None:
        self._entries, self.columns = entries, entries[0].columns
        for entry in entries:
            if entry.columns != self.columns:
                ours = _described_columns(entry)
                theirs = _described_columns(entries[0])
                raise DataError(
                    f"{entry.plain.path}: the columns are {ours}, but {entries[0].plain.path} has {theirs}. Open each "
                    "folder by itself, and join them with batchwell.concat."
                )
        survey(
            [file.path for entry in entries for file in (entry.plain, entry.compressed) if file and is_url(file.path)]
        )
        files, self._are_compressed = zip(*map(_stored_file, entries), strict=True)
        lengths = [entry.length for entry in entries]
        groups = [
            max(1, length) if is_compressed else 1
            for length, is_compressed in zip(lengths, self._are_compressed, strict=True)
        ]
        super().__init__(files, lengths, groups)
        self.unpacked_bytes = sum(entry.plain.size for entry in entries)
        self._has_compressed = any(self._are_compressed)

    def _read_edges(self, shard: int) -> Rows:
        file, entry = self.files[shard], self._entries[shard]
        if self._are_compressed[shard]:
            return np.array([0, file.size] if entry.length else [0], np.int64)
        return _sample_edges(np.frombuffer(file.read(0, 4 * (entry.length + 2)), np.uint8), entry, file.path)

    def read(self, rows: Rows, context: ReadContext) -> RecordBytes:
        pieces = self._pieces(rows)
        spans = np.empty((2, len(rows)), np.int64)
        if not self._has_compressed:
            counts = pieces.entries[1:] - pieces.entries[:-1]
            spans[:, pieces.slots] = pieces.positions[:-1].repeat(counts), pieces.positions[1:].repeat(counts)
            return RecordBytes(self._fetch(pieces, context), *spans)
        samples = bytearray()
        for piece, shard in enumerate(pieces.shards.tolist()):
            content = self._fetch(pieces.part(piece, piece + 1), context)
            wanted = slice(pieces.entries[piece], pieces.entries[piece + 1])
            edges = np.array([0, len(content)])
            if self._are_compressed[shard]:
                with context.decoding():
                    content = _decompressed(content, self._entries[shard])
                context.bytes_decoded += len(content)
                edges = _sample_edges(content, self._entries[shard], self.files[shard].path)
            starts, stops = edges[pieces.places[wanted]], edges[pieces.places[wanted] + 1]
            ends = len(samples) + np.cumsum(stops - starts)
            spans[:, pieces.slots[wanted]] = ends - (stops - starts), ends
            # Samples that lie together are copied together.
            apart = np.flatnonzero(starts[1:] != stops[:-1])
            for start, stop in zip(starts[np.append(0, apart + 1)], stops[np.append(apart, -1)], strict=True):
                samples += content.data[start:stop]
        return RecordBytes(np.frombuffer(samples, np.uint8), *spans)

    def values(self, rows: Rows, context: ReadContext) -> tuple[Bytes, Rows]:
        """Return some samples, read once for a batch, and for each the edges of its columns' values in them."""
        return context.once(self, rows, lambda: self._values(rows, context))

    def _values(self, rows: Rows, context: ReadContext) -> tuple[Bytes, Rows]:
        data, starts, stops = self.read(rows, context)
        varying = [place + 1 for place, column in enumerate(self.columns) if column.size is None]
        sizes = np.empty((len(rows), len(self.columns) + 1), np.int64)
        sizes[:] = [4 * len(varying), *(column.size or 0 for column in self.columns)]
        is_wrong = stops - starts < 4 * len(varying)
        if not is_wrong.any():
            sizes[:, varying] = data[starts[:, None] + np.arange(4 * len(varying))].view(_NUMBER)
            sizes[:, 0] += starts
            is_wrong = sizes.cumsum(axis=1, out=sizes)[:, -1] != stops
        if is_wrong.any():
            where = self.locate(int(rows[is_wrong.argmax()]))
            raise DataError(f"{where}: the sizes of its columns do not add up to its own, so it is damaged. {RESTORE}")
        return data, sizes

    def filters(self) -> tuple[str, ...]:
        stored = zip(self._entries, self._are_compressed, strict=True)
        return tuple({str(entry.codec): None for entry, is_compressed in stored if is_compressed})
