"""Reads a column that has a whole file for each row, on disk or in an archive."""

from __future__ import annotations

import contextlib
import hashlib
import io
import itertools
import os
import stat
from collections.abc import Iterable, Iterator
from typing import BinaryIO, cast

import numpy as np

from batchwell._native.arrays import Bytes, Rows
from batchwell.dataset.column import Column, Storage
from batchwell.dataset.memory import TextColumn
from batchwell.errors import DataError
from batchwell.formats.shared.spans import BYTES
from batchwell.io import paths
from batchwell.io.archives import ArchiveStore
from batchwell.io.context import ReadContext

# A file may take this much for each pixel allowed (four 16-bit channels, uncompressed), and this much more.
_BYTES_PER_PIXEL, _METADATA_BYTES = 8, 1 << 26
# However small the sampled files are, a batch's buffer has this much for each row, up to this much in all.
_SPARE_ROW_BYTES, _SPARE_BATCH_BYTES = 1 << 19, 1 << 26
# Files that do not fit in this much are read one at a time.
_MOST_BATCH_BYTES = 1 << 28
_SAMPLED_SIZES = 16


def _without_waiting(path: str, flags: int) -> int:
    """Open a file without waiting for a writer, as opening a named pipe would."""
    return os.open(path, flags | getattr(os, "O_NONBLOCK", 0))


class FileBytes(Column):
    """This column's row `i` is the bytes of the file `names.at(i)` under `root`. Only an archive is kept open."""

    field = BYTES

    def __init__(self, root: str, names: TextColumn, max_pixels: int) -> None:
        self._root = root
        self._names = names
        self._largest = max_pixels * _BYTES_PER_PIXEL + _METADATA_BYTES
        self._store = paths.locate(self._path_of(0) if len(names) else root)[0]
        # Names may lead through several archives, each of which would otherwise be listed for every row.
        self._other_stores: set[object] = set()
        self._mean_and_largest: tuple[int, int] | None = None

    def __len__(self) -> int:
        return len(self._names)

    def _path_of(self, row: int) -> str:
        return os.path.join(self._root, self._names.at(row))

    def ends_with(self, row: int, endings: tuple[str, ...]) -> bool:
        """Tell whether the name of a row's file has one of some endings in lower case."""
        return self._names.at(row).lower().endswith(endings)

    def locate(self, row: int) -> str:
        return f"{self._path_of(row)}, row {row}"

    def _member(self, row: int) -> tuple[ArchiveStore, str] | None:
        """Return the archive that would hold a row's file, and its key there. Return None for a file on disk."""
        store, key = self._store, os.path.normpath(path := self._path_of(row))
        if not (store.has_file(key) if isinstance(store, ArchiveStore) else os.path.exists(path)):
            store, key = paths.locate(path)
            self._other_stores.add(store)
        return (store, key) if isinstance(store, ArchiveStore) else None

    @contextlib.contextmanager
    def open(self, row: int) -> Iterator[BinaryIO]:
        """Open a row's file, if it is a regular one within the limit. A failed read becomes a DataError."""
        try:
            member = self._member(row)
            if member and (size := member[0].stat(member[1]).size) > self._largest:
                raise self._too_large(row, size)
            with paths.open_member(*member) if member else self._open_on_disk(row) as file:
                yield file
        except DataError:
            raise
        except (OSError, ValueError) as error:
            cause = getattr(error, "strerror", None) or error
            raise DataError(
                f"{self.locate(row)}: cannot read the file: {cause}. Check that it is in place and readable."
            ) from error

    @contextlib.contextmanager
    def _open_on_disk(self, row: int) -> Iterator[BinaryIO]:
        with open(self._path_of(row), "rb", opener=_without_waiting) as file:
            status = os.fstat(file.fileno())
            if not stat.S_ISREG(status.st_mode):
                raise DataError(f"{self.locate(row)}: not a regular file. Replace it or leave it out.")
            if status.st_size > self._largest:
                raise self._too_large(row, status.st_size)
            yield file

    def _too_large(self, row: int, size: int) -> DataError:
        return DataError(
            f"{self.locate(row)}: the file has {size:,} bytes, over the limit of {self._largest:,} that "
            "follows from the limit on pixels. If it is sound, raise max_pixels= when opening the data."
        )

    def read_one(self, row: int) -> Bytes:
        """Return the bytes of a row's file."""
        with self.open(row) as file:
            data = np.empty(min(file.seek(0, os.SEEK_END), self._largest), np.uint8)
            file.seek(0)
            return data[: cast(io.BufferedIOBase, file).readinto(data.data)]

    def _buffer_bytes(self, count: int) -> int:
        """Return the size of the buffer for `count` files, of which only what they fill is touched."""
        if self._mean_and_largest is None:
            sizes = self._some_sizes()
            self._mean_and_largest = sum(sizes) // len(sizes), max(sizes)
        mean, largest = self._mean_and_largest
        wanted = max(2 * count * mean + largest, min(count * _SPARE_ROW_BYTES, _SPARE_BATCH_BYTES))
        # A file over the limit must not fit, so that `read_one` refuses it.
        return min(wanted, _MOST_BATCH_BYTES, self._largest)

    def read_some(self, rows: Rows, context: ReadContext) -> list[Bytes | None]:
        """Read the files that fit a bounded buffer, in one call. None leaves a row to `read_one`."""
        keys = [os.path.join(self._root, name) for name in self._names.read_rows(rows, context)]
        if isinstance(self._store, ArchiveStore):
            keys = list(map(os.path.normpath, keys))
        buffer = context.empty((self._buffer_bytes(len(rows)),), np.uint8)
        edges = self._store.read_whole(keys, buffer).tolist()
        context.bytes_read += edges[-1]
        return [buffer[start:stop] if stop > start else None for start, stop in itertools.pairwise(edges)]

    def read_rows(self, rows: Rows, context: ReadContext) -> list[Bytes]:
        files = []
        for row, data in zip(rows.tolist(), self.read_some(rows, context), strict=True):
            # It is copied, because the caller may keep one file and would hold the whole buffer.
            files.append(self.read_one(row) if data is None else np.frombuffer(bytearray(data.data), np.uint8))
            context.bytes_read += len(files[-1]) if data is None else 0
        return files

    def _status(self, row: int) -> tuple[int, ...]:
        """Return the file's size, and then whatever else changes with its content. Mounts renumber inodes."""
        try:
            if isinstance(self._store, ArchiveStore) and (member := self._member(row)):
                stamp = member[0].stat(member[1])
                return stamp.size, *map(int, stamp.version)
            status = os.stat(self._path_of(row))
        except (OSError, ValueError):
            return (0,)
        return status.st_size, status.st_mtime_ns, status.st_ctime_ns

    def _some_sizes(self) -> list[int]:
        return [self._status(row)[0] for row in range(0, len(self), len(self) // _SAMPLED_SIZES + 1)]

    def row_bytes(self) -> int:
        sizes = self._some_sizes()
        return max(1, sum(sizes) // max(1, len(sizes)))

    def storage(self) -> Storage:
        return Storage("image files")

    def paths(self) -> list[str]:
        return [self._root]

    def _files_read(self) -> Iterable[str]:
        return map(self._path_of, range(len(self)))

    def fingerprint(self) -> str:
        # Numbered files have the same names in many datasets.
        return f"{self._names.fingerprint()} {self._some_sizes()}"

    def cache_key(self) -> str:
        digest = hashlib.sha256()
        for row in range(len(self)):
            digest.update(repr(self._status(row)).encode())
        return repr((os.path.realpath(self._root), self._names.cache_key(), digest.hexdigest()))

    def close(self) -> None:
        if isinstance(self._store, ArchiveStore):
            self._store.release(self._store.file)
