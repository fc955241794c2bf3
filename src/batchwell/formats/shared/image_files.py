"""A column with a whole file in each row."""

from __future__ import annotations

import hashlib
import itertools
import os
import stat
from collections.abc import Iterable

import numpy as np

from batchwell._native.arrays import Bytes, Rows
from batchwell.codecs.decoding import UINT8
from batchwell.dataset.column import Column, Storage
from batchwell.dataset.field import Field
from batchwell.dataset.memory import TextColumn
from batchwell.errors import DataError
from batchwell.io.context import ReadContext
from batchwell.io.local import LOCAL

# A file may take this much for each pixel allowed (four 16-bit channels, uncompressed), and this much more.
BYTES_PER_PIXEL, METADATA_BYTES = 8, 1 << 26
# The memory for a batch's files, of which only what they fill is touched. Files beyond it are read one at a time.
_ROW_BYTES, _BATCH_BYTES = 1 << 19, 1 << 26
_SAMPLED_SIZES = 16


def _without_waiting(path: str, flags: int) -> int:
    """Opening a named pipe would wait for a writer."""
    return os.open(path, flags | getattr(os, "O_NONBLOCK", 0))


class FileBytes(Column):
    """Row `i` is the bytes of the file `names.at(i)` under `root`. No descriptor outlives a read."""

    field = Field(UINT8, (None,))

    def __init__(self, root: str, names: TextColumn, max_pixels: int) -> None:
        self._root = root
        self._names = names
        self._largest = max_pixels * BYTES_PER_PIXEL + METADATA_BYTES

    def __len__(self) -> int:
        return len(self._names)

    def path_of(self, row: int) -> str:
        return os.path.join(self._root, self._names.at(row))

    def locate(self, row: int) -> str:
        return f"{self.path_of(row)}, row {row}"

    def read_one(self, row: int) -> Bytes:
        try:
            with open(self.path_of(row), "rb", opener=_without_waiting) as file:
                status = os.fstat(file.fileno())
                if stat.S_ISREG(status.st_mode) and status.st_size <= self._largest:
                    data = np.empty(status.st_size, np.uint8)
                    return data[: file.readinto(data.data)]
        except (OSError, ValueError) as error:
            cause = getattr(error, "strerror", None) or error
            raise DataError(
                f"{self.locate(row)}: cannot read the file: {cause}. Check that it is in place and readable."
            ) from error
        if not stat.S_ISREG(status.st_mode):
            raise DataError(f"{self.locate(row)}: not a regular file. Replace it or leave it out.")
        raise DataError(
            f"{self.locate(row)}: the file has {status.st_size:,} bytes, over the limit of {self._largest:,} that "
            "follows from the limit on pixels. If it is sound, raise max_pixels= when opening the data."
        )

    def read_some(self, rows: Rows, context: ReadContext) -> list[Bytes | None]:
        """Read the files that fit a bounded buffer, in one call. None leaves a row to `read_one`."""
        paths = [os.path.join(self._root, name) for name in self._names.read_rows(rows, context)]
        buffer = context.empty((min(len(rows) * _ROW_BYTES, _BATCH_BYTES),), np.uint8)
        edges = LOCAL.read_whole(paths, buffer).tolist()
        context.bytes_read += edges[-1]
        return [buffer[start:stop] if stop > start else None for start, stop in itertools.pairwise(edges)]

    def read_rows(self, rows: Rows, context: ReadContext) -> list[Bytes]:
        files = []
        for row, data in zip(rows.tolist(), self.read_some(rows, context), strict=True):
            # A copy, because the caller may keep one file and would hold the whole buffer.
            files.append(self.read_one(row) if data is None else np.frombuffer(bytearray(data.data), np.uint8))
            context.bytes_read += len(files[-1]) if data is None else 0
        return files

    def _status(self, row: int) -> tuple[int, ...]:
        """The size, then whatever else changes with the content."""
        try:
            status = os.stat(self.path_of(row))
        except (OSError, ValueError):
            return (0,)
        return status.st_size, status.st_ino, status.st_mtime_ns, status.st_ctime_ns

    def _some_sizes(self) -> list[int]:
        return [self._status(row)[0] for row in range(0, len(self), len(self) // _SAMPLED_SIZES + 1)]

    def row_bytes(self) -> int:
        sizes = self._some_sizes()
        return max(1, sum(sizes) // max(1, len(sizes)))

    def storage(self) -> Storage:
        return Storage("image files")

    def paths(self) -> list[str]:
        return [self._root]

    def files_read(self) -> Iterable[str]:
        return map(self.path_of, range(len(self)))

    def fingerprint(self) -> str:
        # Numbered files have the same names in many datasets.
        return f"{self._names.fingerprint()} {self._some_sizes()}"

    def cache_key(self) -> str:
        digest = hashlib.sha256()
        for row in range(len(self)):
            digest.update(repr(self._status(row)).encode())
        return repr((os.path.realpath(self._root), self._names.cache_key(), digest.hexdigest()))
