"""Reads a column that has a whole file for each row, on disk, at a URL or in an archive."""

from __future__ import annotations

import contextlib
import functools
import hashlib
import io
import itertools
import os
import stat
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, BinaryIO, cast

import numpy as np

from batchwell._native.arrays import Bytes, Rows
from batchwell.dataset.column import Column, Storage
from batchwell.dataset.memory import TextColumn
from batchwell.errors import DataError
from batchwell.formats.columns.spans import BYTES
from batchwell.io import paths
from batchwell.io.archives import ArchiveStore
from batchwell.io.context import ReadContext
from batchwell.io.local import LOCAL
from batchwell.io.store import HEADER_BUFFER_BYTES, File, Range, Store
from batchwell.io.urls import is_url, normalised

if TYPE_CHECKING:
    from batchwell.io.remote.store import RemoteStore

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
    """The bytes of the file `names.at(row)` under `root`, for each row. Only an archive is kept open."""

    field = BYTES

    def __init__(self, root: str, names: TextColumn, max_pixels: int, remote: RemoteStore | None = None) -> None:
        self._root = root
        self._names = names
        self._largest = max_pixels * _BYTES_PER_PIXEL + _METADATA_BYTES
        self._remote = remote or (paths.remote_store() if is_url(root) else None)
        self._store = self._located(self._path_of(0) if len(names) else root)[0]
        self.files_at_once = self._store.files_at_once
        # Keeps alive the other archives that names lead through, which would otherwise be listed again for every row.
        self._other_stores: set[object] = set()

    def __len__(self) -> int:
        return len(self._names)

    def is_remote(self) -> bool:
        return self._remote is not None

    def _path_of(self, row: int) -> str:
        return os.path.join(self._root, self._names.at(row))

    def ends_with(self, row: int, endings: tuple[str, ...]) -> bool:
        """Tell whether the name of a row's file has one of some endings in lower case."""
        return self._names.at(row).lower().endswith(endings)

    def locate(self, row: int) -> str:
        return f"{self._path_of(row)}, row {row}"

    def _located(self, path: str) -> tuple[Store, str]:
        with paths.reaching(lambda: cast("RemoteStore", self._remote)):
            return paths.locate(path)

    def _member(self, row: int) -> tuple[Store, str] | None:
        """Return the archive or the bucket that would hold a row's file, and its key there, or None if a disk would."""
        store, path = self._store, self._path_of(row)
        if store is LOCAL and os.path.exists(path):
            return None
        key = normalised(path)
        if not (isinstance(store, ArchiveStore) and store.has_file(key)):
            store, key = self._located(path)
            self._other_stores.add(store)
        return None if store is LOCAL else (store, key)

    def _keys(self, rows: Rows) -> list[str]:
        # Adding to a prefix is much faster than a join, and the same for a name that starts with no root or drive.
        prefix = os.path.join(self._root, "")
        keys = [
            prefix + name if name[:1].isalnum() and name[1:2] != ":" else os.path.join(prefix, name)
            for name in self._names.read_rows(rows, ReadContext())
        ]
        return keys if self._store is LOCAL else list(map(normalised, keys))

    def byte_ranges(self, rows: Rows) -> Iterable[Range]:
        files = self._store.whole_file_ranges(self._keys(rows), self._largest)
        return [whole for whole in files if whole and whole.stop <= self._largest]

    def file(self, row: int) -> File:
        """Return a row's file, to read only parts of it."""
        return File(*(self._member(row) or (LOCAL, self._path_of(row))))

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

    def _open_on_disk(self, row: int) -> BinaryIO:
        file = open(self._path_of(row), "rb", HEADER_BUFFER_BYTES, opener=_without_waiting)  # noqa: SIM115
        status = os.fstat(file.fileno())
        if stat.S_ISREG(status.st_mode) and status.st_size <= self._largest:
            return file
        file.close()
        if not stat.S_ISREG(status.st_mode):
            raise DataError(f"{self.locate(row)}: not a regular file. Replace it or leave it out.")
        raise self._too_large(row, status.st_size)

    def _too_large(self, row: int, size: int) -> DataError:
        return DataError(
            f"{self.locate(row)}: the file has {size:,} bytes, over the limit of {self._largest:,} that "
            "follows from the limit on pixels. If that is meant, raise max_pixels= when opening the data."
        )

    def read_one(self, row: int) -> Bytes:
        """Return the bytes of a row's file."""
        with self.open(row) as file:
            data = np.empty(min(file.seek(0, os.SEEK_END), self._largest), np.uint8)
            file.seek(0)
            return data[: cast(io.BufferedIOBase, file).readinto(data.data)]

    @functools.cached_property
    def _mean_and_largest(self) -> tuple[int, int]:
        sizes = self._sampled_sizes()
        return sum(sizes) // len(sizes), max(sizes)

    def _buffer_bytes(self, count: int) -> int:
        """Return the size of the buffer for `count` files, of which only what they fill is touched."""
        mean, largest = self._mean_and_largest
        wanted = max(2 * count * mean + largest, min(count * _SPARE_ROW_BYTES, _SPARE_BATCH_BYTES))
        # A file over the limit must not fit, so that `read_one` refuses it.
        return min(wanted, _MOST_BATCH_BYTES, self._largest)

    def read_some(self, rows: Rows, context: ReadContext) -> list[Bytes | None]:
        """Read the files that fit a bounded buffer, in one call. None leaves a row to `read_one`."""
        buffer = context.empty((self._buffer_bytes(len(rows)),), np.uint8)
        edges = self._store.read_whole(self._keys(rows), buffer).tolist()
        context.bytes_read += edges[-1]
        return [buffer[start:stop] if stop > start else None for start, stop in itertools.pairwise(edges)]

    def read_starts(self, rows: Rows, size: int) -> list[bytes]:
        """Return up to `size` bytes from the start of each file, in one call. Those not on disk are left empty."""
        if self._store is not LOCAL:
            return [b""] * len(rows)
        buffer = np.empty(len(rows) * size, np.uint8)
        edges = LOCAL.read_starts(self._keys(rows), size, buffer).tolist()
        data = buffer.tobytes()
        return [data[start:stop] for start, stop in itertools.pairwise(edges)]

    def read_rows(self, rows: Rows, context: ReadContext) -> list[Bytes]:
        files = []
        for row, data in zip(rows.tolist(), self.read_some(rows, context), strict=True):
            if data is None:
                files.append(self.read_one(row))
                context.bytes_read += len(files[-1])
            else:
                # It is copied, because the caller may keep one file and would hold the whole buffer.
                files.append(np.frombuffer(bytearray(data.data), np.uint8))
        return files

    def _status(self, row: int) -> tuple[int, *tuple[int | str, ...]]:
        """Return the file's size, and then whatever else changes with its content. Mounts renumber inodes."""
        try:
            if self._store is not LOCAL and (member := self._member(row)):
                stamp = member[0].stat(member[1])
                return stamp.size, *stamp.version
            status = os.stat(self._path_of(row))
        except (OSError, ValueError) as error:
            # A saved state or a cache's key must not come to depend on a fault of the network.
            if self._remote and isinstance(error, DataError):
                raise
            return (0,)
        return status.st_size, status.st_mtime_ns, status.st_ctime_ns

    def _sampled_sizes(self) -> list[int]:
        return [status[0] for status in self._statuses(range(0, len(self), len(self) // _SAMPLED_SIZES + 1))]

    def _statuses(self, rows: range) -> Iterator[tuple[int, *tuple[int | str, ...]]]:
        if self._remote and self._store is self._remote:
            self._remote.survey(self._keys(np.array(rows, np.int64)))
        return map(self._status, rows)

    def row_bytes(self) -> int:
        sizes = self._sampled_sizes()
        return max(1, sum(sizes) // max(1, len(sizes)))

    def storage(self) -> Storage:
        return Storage("image files", neighbours="any" if isinstance(self._store, ArchiveStore) else "none")

    def paths(self) -> list[str]:
        return [self._root]

    def files_read(self) -> Iterable[str]:
        return map(self._path_of, range(len(self)))

    def fingerprint(self) -> str:
        # Numbered files have the same names in many datasets.
        return f"{self._names.fingerprint()} {self._sampled_sizes()}"

    def cache_key(self) -> str:
        digest = hashlib.sha256()
        for status in self._statuses(range(len(self))):
            digest.update(repr(status).encode())
        return repr(((self._remote or LOCAL).canonical(self._root), self._names.cache_key(), digest.hexdigest()))

    def close(self) -> None:
        if isinstance(self._store, ArchiveStore):
            self._store.release(self._store.file)
