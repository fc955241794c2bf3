"""An HDF5 file that appears only when it is complete."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, BinaryIO

import h5py

from batchwell.storage.atomic import atomic_file

# The first version whose attributes may pass 64 KiB, as the split table of many fields does.
_HDF5_VERSION = "v108"


class _Shielded:
    """Keeps a file's first error from HDF5, which cannot close a file after a failed write, and may crash at exit."""

    def __init__(self, file: BinaryIO) -> None:
        self._file = file
        self._failure: OSError | None = None

    def _attempt(self, method: str, *arguments: Any) -> Any:
        if self._failure is None:
            try:
                return getattr(self._file, method)(*arguments)
            except OSError as error:
                self._failure = error
        return 0

    def read(self, size: int = -1) -> bytes:
        return self._attempt("read", size) or b""

    def write(self, data: memoryview) -> int:
        self._attempt("write", data)
        return len(data)

    def seek(self, offset: int, whence: int = 0) -> Any:
        return self._attempt("seek", offset, whence)

    def tell(self) -> Any:
        return self._attempt("tell")

    def truncate(self, size: int) -> Any:
        return self._attempt("truncate", size)

    def flush(self) -> None:
        self._attempt("flush")

    def check(self) -> None:
        if self._failure:
            raise self._failure


@contextlib.contextmanager
def output_file(path: Path, overwrite: bool) -> Iterator[tuple[h5py.File, Callable[[], None]]]:
    """Yield the file, and a function that raises once a write has failed."""
    try:
        with atomic_file(path, overwrite=overwrite) as raw:
            shielded = _Shielded(raw)
            try:
                with h5py.File(shielded, "w", libver=(_HDF5_VERSION, _HDF5_VERSION)) as file:
                    yield file, shielded.check
            finally:
                shielded.check()
    except OSError as error:
        if error.errno is None:
            raise
        raise OSError(error.errno, f"{error.strerror}; nothing was written", str(path)) from error
