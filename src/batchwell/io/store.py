"""Defines the store, from which every format fetches its bytes, and the files in one."""

from __future__ import annotations

import contextlib
import functools
import hashlib
import io
from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from batchwell._native.arrays import Bytes, Rows
from batchwell.errors import DataError
from batchwell.io.context import ReadContext

# The buffer of a stream that may be read only for a header. Python 3.14's default would fetch 128 KiB at each place.
HEADER_BUFFER_BYTES = 8192
_DIGEST_SPOTS, _DIGEST_SPOT_BYTES = 16, 4096


@dataclass(frozen=True)
class Stamp:
    """A file's size, and a `version` that differs once the file has been written to or replaced."""

    size: int
    version: tuple[int | str, ...]


class Entry(NamedTuple):
    """A file or a folder in a listing."""

    key: str
    is_folder: bool


class Range(NamedTuple):
    """A range of bytes in a file."""

    file: File
    start: int
    stop: int


class Denied(DataError):
    """The caller has no right to read an object."""


class Unlisted(DataError):
    """A server cannot, or may not, tell what lies in a folder."""


class Store(ABC):
    """Files by key: on local disks, in an archive or in a bucket. It is picklable and thread-safe."""

    # Whether each read is a request, which takes long enough to be worth making ahead and with others.
    reads_by_request = False
    # How many files are worth looking into at once, since each mostly waits.
    files_at_once = 1

    @abstractmethod
    def stat(self, key: str) -> Stamp:
        """Return the file's stamp, or raise OSError."""

    @abstractmethod
    def list(self, prefix: str) -> Iterable[Entry]:
        """Return what lies directly in the folder `prefix`, in any order."""

    @abstractmethod
    def read_many(self, keys: FileSet, owners: Rows, offsets: Rows, sizes: Rows, out: Bytes) -> None:
        """Fill `out` with ranges, end to end. Range `i` is `sizes[i]` bytes at `offsets[i]` of `keys[owners[i]]`.

        The numbers come from files, so a range that is not within its file raises DataError. So does a file that no
        longer has its stamp.
        """

    def read(self, file: File, offset: int, size: int) -> bytes:
        """Return one range, with the errors of `read_many`."""
        file.check_within_file(offset, size)
        out = np.empty(size, np.uint8)
        self.read_many(FileSet([file]), np.zeros(1, np.int64), np.array([offset]), np.array([size]), out)
        return out.tobytes()

    def read_whole(self, keys: Sequence[str], out: Bytes) -> Rows:
        """Fill `out` with whole files as they are now, and return the edges between them.

        A file that cannot be read, or that does not fit in the rest of `out`, is left empty.
        """
        edges = np.zeros(len(keys) + 1, np.int64)
        for index, key in enumerate(keys):
            start = edges[index + 1] = edges[index]
            with contextlib.suppress(DataError):
                file = File(self, key)
                if file.size <= len(out) - start:
                    out[start : start + file.size] = np.frombuffer(file.read(0, file.size), np.uint8)
                    edges[index + 1] += file.size
        return edges

    def canonical(self, key: str) -> str:
        """Return the one name that all the keys of a file share."""
        return key

    def release(self, file: File) -> None:  # noqa: B027 (a store need hold nothing)
        """Give up whatever is held for reading `file`. A later read takes it again."""

    def confirm_unchanged(self, file: File) -> None:  # noqa: B027 (`stat` tells this on a disk)
        """Raise DataError if a file on which others depend has changed in a way that `stat` would not show."""

    def survey_folder(self, folder: str, count: int, keys: Sequence[str]) -> None:  # noqa: B027 (a disk needs none)
        """Prepare for a `stat` of each of `keys`, which are among the up to `count` files below `folder`."""

    def whole_file_ranges(self, keys: Sequence[str], most: int) -> Sequence[Range | None]:
        """Return the whole of each file that exists, to be fetched ahead. None is expected to exceed `most` bytes."""
        return []

    def range_in_remote_file(self, wanted: Range) -> Range | None:
        """Return the remote bytes that reading a range takes, if it takes any."""
        return None


class File:
    """A file as it was when this object was made. Once the file differs, reads raise DataError.

    It is safe across threads, fork and pickling.
    """

    def __init__(self, store: Store, path: str) -> None:
        self.store, self.path = store, path
        try:
            self.stamp = store.stat(path)
        except OSError as error:
            raise DataError(f"{path}: cannot open the file: {error.strerror or error}. Check the path.") from error
        self.size = self.stamp.size
        self._digest: str | None = None
        self._cache_key: str | None = None

    def read(self, offset: int, size: int) -> bytes:
        """Return exactly `size` bytes at `offset`."""
        return self.store.read(self, int(offset), int(size))

    def check_within_file(self, offset: int, size: int) -> None:
        """Raise DataError unless the range lies within the file."""
        if size and (offset < 0 or size < 0 or offset + size > self.size):
            raise DataError(
                f"{self.path}: data is recorded at bytes {offset:,} to {offset + size:,}, but the file has "
                f"{self.size:,}. It is truncated or damaged; restore it from its source."
            )

    def changed_error(self) -> DataError:
        """Return the error for a file that no longer has its stamp."""
        return DataError(
            f"{self.path}: the file was changed, truncated or replaced after it was opened. Open it again."
        )

    def fingerprint(self) -> str:
        """Return a digest of the size and of a few spots in the file. It is equal for a copy elsewhere."""
        if self._digest is None:
            spot = min(_DIGEST_SPOT_BYTES, self.size)
            digest = hashlib.sha256(str(self.size).encode())
            offsets = [(self.size - spot) * index // (_DIGEST_SPOTS - 1) for index in range(_DIGEST_SPOTS)]
            if self.store.reads_by_request:
                spots = np.empty(spot * _DIGEST_SPOTS, np.uint8)
                FileSet([self]).read_ranges(np.array(offsets), np.full(_DIGEST_SPOTS, spot), spots, ReadContext())
                digest.update(spots.data)
            else:  # This loads no kernel.
                digest.update(b"".join(self.read(offset, spot) for offset in offsets))
            self._digest = digest.hexdigest()
        return self._digest

    def cache_key(self) -> str:
        """Return text that differs after any write to the file, even one that restores its modification time."""
        self._cache_key = self._cache_key or repr((self.store.canonical(self.path), self.stamp))
        return self._cache_key

    def paths(self) -> list[str]:
        """Return the file's own path."""
        return [self.path]

    def close(self) -> None:
        """Release what the store holds for this file. A later read takes it again."""
        self.store.release(self)


class FileObject(io.RawIOBase):
    """A File as the file object that other libraries want. Each has its own position."""

    def __init__(self, file: File) -> None:
        self._file, self._position = file, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def tell(self) -> int:
        return self._position

    def seek(self, offset: int, whence: int = 0) -> int:
        position = offset + (0, self._position, self._file.size)[whence]
        if position < 0:
            raise OSError("a position lies before the start of the file")
        self._position = position
        return position

    def read(self, size: int | None = -1) -> bytes:
        left = max(0, self._file.size - self._position)
        data = self._file.read(self._position, left if size is None or size < 0 else min(size, left))
        self._position += len(data)
        return data

    def readinto(self, buffer: Any) -> int:
        target = memoryview(buffer).cast("B")
        data = self.read(len(target))
        target[: len(data)] = data
        return len(data)


class FileSet(tuple[File, ...]):
    """Numbered files of one store, so that a batch over all of them is a single read."""

    # A store may keep here what it has worked out about the set. It is of no use in another process.
    prepared: object = None

    def __reduce__(self) -> tuple[object, ...]:
        return FileSet, (tuple(self),)

    @functools.cached_property
    def sizes(self) -> Rows:
        """The size of each file."""
        return np.array([file.size for file in self], np.int64)

    def read_ranges(
        self, offsets: Rows, sizes: Rows, out: Bytes, context: ReadContext, owners: Rows | None = None
    ) -> None:
        """Do `Store.read_many`, and count the bytes. Without `owners`, all the ranges are of the first file."""
        self[0].store.read_many(self, np.zeros(len(sizes), np.int64) if owners is None else owners, offsets, sizes, out)
        context.bytes_read += len(out)

    def check_within_files(self, owners: Rows, offsets: Rows, sizes: Rows) -> None:
        """Raise DataError unless each range lies within its file."""
        for place in np.flatnonzero((offsets < 0) | (sizes < 0) | (sizes > self.sizes[owners] - offsets)).tolist():
            self[owners[place]].check_within_file(int(offsets[place]), int(sizes[place]))

    def byte_ranges(self, offsets: Rows, sizes: Rows | int, owners: Rows | None = None) -> list[Range]:
        """Return what `read_ranges` would read, in its order. A range that goes on from the last is joined to it."""
        owners = np.zeros(len(offsets), np.int64) if owners is None else owners
        stops = offsets + sizes
        breaks = np.flatnonzero((offsets[1:] != stops[:-1]) | (owners[1:] != owners[:-1]))
        firsts = np.append(0, breaks + 1)[: len(offsets)]
        lasts = np.append(breaks, -1)[: len(offsets)]
        files = map(self.__getitem__, owners[firsts].tolist())
        return list(map(Range, files, offsets[firsts].tolist(), stops[lasts].tolist()))
