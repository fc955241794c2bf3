"""Finds the files that hold a Zarr array's chunks as batches need them, since there may be millions."""

from __future__ import annotations

import hashlib
import math
import os
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from batchwell._native.arrays import Array, Bytes, Rows
from batchwell._native.hashing import digest
from batchwell.codecs import chunk_tables as t
from batchwell.codecs.chunks import MAX_CHUNK_BYTES, grid_of, key_order
from batchwell.codecs.filters import DamagedChunk, room_for
from batchwell.dataset.views import by_number
from batchwell.errors import DataError
from batchwell.formats.zarr.metadata import ArraySpec, Shard
from batchwell.io.archives import ArchiveStore
from batchwell.io.fetching import fetch
from batchwell.io.store import File, FileSet, Range, Stamp, Store

# Opening looks for this many of an array's files at most.
_MOST_PROBED = 1024
# The file of a chunk up to this size is read whole, with no stamp or descriptor kept for it.
_SMALL_CHUNK_BYTES = 1 << 18
# What is known of larger files, and of shards with their indexes, is cached within this much memory.
_CACHE_BYTES, _BYTES_PER_FILE = 128 << 20, 1024
_MOST_TABLED_CHUNKS = 1 << 20
_ENTRY_BYTES, _ABSENT = 16, -1
_FINGERPRINT_BYTES = 4096
_GOLDEN_RATIO = 0x9E3779B97F4A7C15


def stamp_of(store: Store, key: str) -> Stamp | None:
    """Return a file's stamp, or None if it is absent. No other failure may pass for that."""
    try:
        return store.stat(key)
    except FileNotFoundError:
        if os.path.islink(key):
            raise DataError(f"{key}: this is a link that leads nowhere. Fetch the file that it names.") from None
        return None
    except OSError as error:
        raise DataError(f"{key}: cannot open the file: {error.strerror}. Check the disk and permissions.") from error


class _ChunkFile(NamedTuple):
    """A file, and the offset and size of each chunk in it."""

    file: File
    ranges: Rows


class ChunkLocations(NamedTuple):
    """Where some written chunks lie, in the form that a ChunkReader takes."""

    files: FileSet
    table: Rows
    owners: Rows


class ChunkFiles:
    """The files of the array that `metadata` describes, numbered in C order. `source` is the store's path.

    A chunk's key counts the chunks with the `row_axis` outermost, as in `chunk_tables`.
    """

    def __init__(self, source: str, metadata: File, spec: ArraySpec) -> None:
        self.source, self.metadata, self.spec = source, metadata, spec
        self._store, self.folder = metadata.store, metadata.path.rpartition("/")[0]
        self._grid = grid_of(spec.shape, spec.chunks)
        self._inner = spec.shard.chunks if spec.shard else (1,) * len(spec.chunks)
        self._file_grid = grid_of(self._grid, self._inner)
        self._chunk_bytes = math.prod(spec.chunks) * spec.dtype.itemsize
        self._cached_files: dict[int, _ChunkFile] = {}
        self._tables: dict[int, ChunkLocations] = {}
        self._fingerprint = ""
        self.count = math.prod(self._file_grid)
        probed = np.arange(min(self.count, _MOST_PROBED))
        if self.count > _MOST_PROBED:
            # These probes never fall in step with the grid, and a copy most often lacks the end. Fingerprints use them.
            spread = (probe * _GOLDEN_RATIO % 2**64 * self.count >> 64 for probe in probed.tolist())
            probed = np.unique([*spread, self.count - 1])
        keys = self.keys(probed)
        self._store.survey_folder(self.folder, self.count, keys)
        exist = np.array([stamp_of(self._store, key) is not None for key in keys], bool)
        self._seen, self.is_surveyed = probed[exist], len(probed) == self.count
        # Whether a chunk was found to be absent, while opening or by a read since.
        self.has_gaps = not exist.all()
        self.are_in_archive = isinstance(self._store, ArchiveStore)
        self.are_compressed = isinstance(self._store, ArchiveStore) and any(map(self._store.is_compressed, keys))
        self.are_small = not spec.shard and not spec.foreign and self._chunk_bytes <= _SMALL_CHUNK_BYTES

    def __getstate__(self) -> dict[str, object]:
        return vars(self) | {"_cached_files": {}, "_tables": {}}

    def keys(self, numbers: Rows) -> list[str]:
        """Return the keys in the store of the files with these numbers."""
        places = [axis.tolist() for axis in np.unravel_index(numbers, self._file_grid)] if len(numbers) else [[]]
        return [f"{self.folder}/{name}" for name in map(self.spec.key.format, *places)]

    def places(self, chunks: Rows, row_axis: int) -> tuple[Rows, Rows]:
        """Return the number of each chunk's file, and its place in that file."""
        if not row_axis and not self.spec.shard:
            return chunks, np.zeros_like(chunks)
        order = key_order(len(self._grid), row_axis)
        cells = np.unravel_index(chunks, [self._grid[axis] for axis in order])
        outer, inner = np.divmod([cells[order.index(axis)] for axis in range(len(order))], np.c_[list(self._inner)])
        return np.ravel_multi_index(tuple(outer), self._file_grid), np.ravel_multi_index(tuple(inner), self._inner)

    def name(self, chunk: int, row_axis: int) -> str:
        """Name a chunk for a message."""
        numbers, places = self.places(np.array([chunk]), row_axis)
        key = self.keys(numbers)[0].removeprefix(f"{self.source}/")
        return f"chunk {places[0]} of the shard {key!r}" if self.spec.shard else f"the chunk {key!r}"

    def _check_unchanged(self) -> None:
        """Raise if the array was rewritten or has gone, since its chunks would then be misread or seem absent."""
        if stamp_of(self._store, self.metadata.path) != self.metadata.stamp:
            raise self.metadata.changed_error()
        self._store.confirm_unchanged(self.metadata)

    def _open(self, number: int, key: str) -> File | None:
        if stamp_of(self._store, key) is not None:
            return File(self._store, key)
        if number in self._seen:
            raise DataError(f"{key}: the file was removed after the store was opened. Open it again.")
        self.has_gaps = True
        return None

    @staticmethod
    def _index_range(file: File, shard: Shard) -> Range:
        stored = _ENTRY_BYTES * math.prod(shard.chunks) + (4 if shard.has_checksum else 0)
        return Range(file, 0, stored) if shard.index_first else Range(file, file.size - stored, file.size)

    def _index(self, file: File, shard: Shard) -> Rows:
        from batchwell.codecs.crc_kernels import crc_matches

        size = _ENTRY_BYTES * math.prod(shard.chunks)
        _, start, stop = self._index_range(file, shard)
        try:
            if stop - start > min(file.size, MAX_CHUNK_BYTES):
                raise DamagedChunk(f"it takes {stop - start:,} bytes, and the file has {file.size:,}")
            data = file.read(start, stop - start)
            if shard.has_checksum and not crc_matches(np.frombuffer(data, np.uint8)):
                raise DamagedChunk("its crc32c checksum does not match")
            return np.frombuffer(data[:size], "<i8").reshape(-1, 2)
        except DamagedChunk as damage:
            raise DataError(
                f"{file.path}: the shard's index is damaged: {damage}. Restore the file, or wait for its copy to end."
            ) from damage

    def _files_numbered(self, numbers: list[int]) -> list[_ChunkFile | None]:
        shard, cache = self.spec.shard, self._cached_files
        chunk_files = [cache.get(number) for number in numbers]
        new = [place for place, chunk_file in enumerate(chunk_files) if chunk_file is None]
        keys = self.keys(np.take(numbers, new))
        self._store.survey_folder(self.folder, 0, keys)
        files = [self._open(numbers[place], key) for place, key in zip(new, keys, strict=True)]
        indexes = fetch(self._index_range(file, shard) for file in files if file and shard)
        for place, file in zip(new, files, strict=True):
            if file:
                chunk_file = _ChunkFile(file, self._index(file, shard) if shard else np.array([[0, file.size]]))
                if len(cache) * (_BYTES_PER_FILE + chunk_file.ranges.nbytes) < _CACHE_BYTES:
                    cache[numbers[place]] = chunk_file
                chunk_files[place] = chunk_file
        del indexes
        if new:
            self._check_unchanged()
        return chunk_files

    def find(self, chunks: Rows, row_axis: int) -> ChunkLocations:
        """Say where the chunks with these ascending keys lie. Those that were not written are left out."""
        numbers, places = self.places(chunks, row_axis)
        groups = list(by_number(numbers))
        table = np.full((len(chunks), 4), _ABSENT)
        owners = np.empty(len(chunks), np.int64)
        table[:, t.KEY], table[:, t.SKIPPED] = chunks, 0
        files: list[File] = []
        for (_, members), chunk_file in zip(
            groups, self._files_numbered([number for number, _ in groups]), strict=True
        ):
            if chunk_file:
                table[members, t.OFFSET : t.SIZE + 1], owners[members] = chunk_file.ranges[places[members]], len(files)
                files.append(chunk_file.file)
        written = (table[:, t.OFFSET] != _ABSENT) | (table[:, t.SIZE] != _ABSENT)
        if not written.all():
            self.has_gaps = True
        if self.spec.is_plain and not self.spec.codecs:
            # Such a chunk may be read only in part, so one of the wrong size gets an offset that the reader refuses.
            table[table[:, t.SIZE] != self._chunk_bytes, t.OFFSET] = _ABSENT
        return ChunkLocations(FileSet(files), table[written], owners[written])

    def find_all(self, row_axis: int) -> ChunkLocations | None:
        """Say where every chunk lies, once reads have met every file. A batch then needs no table of its own."""
        count = math.prod(self._grid)
        if row_axis not in self._tables and 0 < len(self._cached_files) == self.count and count <= _MOST_TABLED_CHUNKS:
            self._tables[row_axis] = self.find(np.arange(count), row_axis)
        return self._tables.get(row_axis)

    def is_complete(self, row_axis: int) -> bool:
        """Tell whether every chunk is known to be written, so that no read will need the fill value."""
        if not self.spec.shard:
            return self.is_surveyed and not self.has_gaps
        locations = self.find_all(row_axis)
        return locations is not None and len(locations.table) == math.prod(self._grid)

    def whole_files(self, numbers: Rows) -> list[Range]:
        """Return those of some files that exist, to be fetched ahead."""
        return list(filter(None, self._store.whole_file_ranges(self.keys(numbers), room_for(self._chunk_bytes))))

    def read_small(self, numbers: Rows, out: Bytes) -> tuple[Rows, Rows]:
        """Read whole files into `out`, end to end. Return the places of those that exist, and their sizes."""
        keys, room = self.keys(numbers), room_for(self._chunk_bytes)
        sizes = np.diff(self._store.read_whole(keys, out))
        places, end = np.flatnonzero(sizes), int(sizes.sum())
        # An empty result is an absent file, one that is at fault, or a platform that reads them one by one.
        for place in [*np.flatnonzero(sizes > room).tolist(), *np.flatnonzero(sizes == 0).tolist()]:
            if file := self._open(int(numbers[place]), keys[place]):
                if sizes[place] or not 0 < file.size <= room:
                    raise DataError(
                        f"{file.path}: the chunk is damaged: its {file.size:,} bytes cannot stand for "
                        f"{self._chunk_bytes:,}. Restore the file, or wait for its copy to end."
                    )
                out[end : end + file.size] = np.frombuffer(file.read(0, file.size), np.uint8)
                places, sizes[place], end = np.append(places, place), file.size, end + file.size
        self._check_unchanged()
        return places, sizes[places]

    def are_written(self, chunks: Rows, row_axis: int) -> Array:
        """Mark those of the chunks with these ascending keys that are stored."""
        if self.spec.shard:
            return np.isin(chunks, self.find(chunks, row_axis).table[:, t.KEY])
        keys = self.keys(self.places(chunks, row_axis)[0])
        self._store.survey_folder(self.folder, 0, keys)
        return np.array([stamp_of(self._store, key) is not None for key in keys], bool)

    def fingerprint(self) -> str:
        """Return a digest of the array's form and of a few of its files. It is equal for a copy, zipped or not."""
        if not self._fingerprint:
            spec = self.spec
            spots = [0, len(self._seen) // 2, -1] if len(self._seen) else []
            files = [File(self._store, key) for key in self.keys(self._seen[spots])]
            parts: list[str | bytes] = [
                f"{spec.shape} {spec.chunks} {spec.dtype.str} {[file.size for file in files]}",
                spec.fill,
            ]
            self._fingerprint = digest(*parts, *(file.read(0, min(file.size, _FINGERPRINT_BYTES)) for file in files))
        return self._fingerprint

    def cache_key(self) -> str:
        """Return a digest of the stamp of every file."""
        state, waiting = hashlib.sha256(self.metadata.cache_key().encode()), [self.folder]
        while waiting:
            for key, is_folder in sorted(self._store.list(waiting.pop())):
                if is_folder:
                    waiting.append(key)
                stamp = None if is_folder else stamp_of(self._store, key)
                state.update(repr((key.removeprefix(self.folder), stamp)).encode())
        return state.hexdigest()

    def paths(self) -> list[str]:
        return [self.source]

    def close(self) -> None:
        files: Sequence[File] = [self.metadata, *(chunk_file.file for chunk_file in [*self._cached_files.values()])]
        for file in files:
            file.close()
