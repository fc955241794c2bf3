"""An HDF5 file that appears only when it is complete."""

from __future__ import annotations

import contextlib
import io
import os
from collections.abc import Callable, Iterator
from pathlib import Path

import h5py

from batchwell.io.atomic import atomic_file

# The first version whose attributes may pass 64 KiB, as the split table of many fields does.
_HDF5_VERSION = "v108"


class _Shielded(io.RawIOBase):
    """A file whose writes never fail, since HDF5 cannot close a file after that, and may crash.

    From the first failure on they are kept in memory, where HDF5 can read them back, until `check` is called.
    """

    def __init__(self, file: io.FileIO) -> None:
        self._file = file
        self._position = 0
        self._unwritten: list[tuple[int, bytes]] = []
        # Not the exception: its frames would hold HDF5's objects, which hold this one, in a cycle that is never freed.
        self._errno: int | None = None

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._position = self._file.seek(offset, whence) if whence == os.SEEK_END else offset
        return self._position

    def tell(self) -> int:
        return self._position

    def readinto(self, buffer: memoryview) -> int:  # type: ignore[override]
        start, stop = self._position, self._position + len(buffer)
        self._file.seek(start)
        data = bytearray(self._file.read(stop - start).ljust(stop - start, b"\0"))
        for offset, kept in self._unwritten:
            if (first := max(start, offset)) < (last := min(stop, offset + len(kept))):
                data[first - start : last - start] = kept[first - offset : last - offset]
        memoryview(buffer).cast("B")[:] = data
        self._position = stop
        return stop - start

    @contextlib.contextmanager
    def _noting_failure(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            self._errno = self._errno or error.errno

    def write(self, data: memoryview) -> int:  # type: ignore[override]
        rest = memoryview(data).cast("B")
        with self._noting_failure():
            self._file.seek(self._position)
            while rest and self._errno is None:
                rest = rest[self._file.write(rest) :]
        if rest:
            self._unwritten.append((self._position, bytes(data)))
        self._position += len(data)
        return len(data)

    def truncate(self, size: int | None = None) -> int:
        with self._noting_failure():
            self._file.truncate(size)
        return size or 0

    def check(self) -> None:
        if self._errno is not None:
            raise OSError(self._errno, os.strerror(self._errno))


@contextlib.contextmanager
def output_file(path: Path, overwrite: bool) -> Iterator[tuple[h5py.File, Callable[[], None]]]:
    """Yield the file, and a function that raises once a write has failed."""
    try:
        with atomic_file(path, overwrite=overwrite) as buffered, io.FileIO(buffered.fileno(), "r+", False) as raw:
            shielded = _Shielded(raw)
            with h5py.File(shielded, "w", libver=(_HDF5_VERSION, _HDF5_VERSION)) as file:
                yield file, shielded.check
            shielded.check()
    except OSError as error:
        if error.errno is None:
            raise
        raise OSError(error.errno, f"{error.strerror}; nothing was written", str(path)) from error
