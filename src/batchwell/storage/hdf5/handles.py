"""Access to h5py: under one lock, and with no handle left open."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Iterator
from pathlib import Path

import h5py

from batchwell.errors import DataError
from batchwell.storage.files import SourceFile

LOCK = threading.RLock()


class Hdf5File:
    """An HDF5 source: a path, or a file that the user opened and keeps owning."""

    def __init__(self, source: Path | h5py.File) -> None:
        self._users = source if isinstance(source, h5py.File) else None
        self.name = str(source) if self._users is None else self._users.filename
        # The file's bytes, or None where they cannot be read directly.
        self.raw = SourceFile(source) if self._users is None else None

    @contextlib.contextmanager
    def opened(self) -> Iterator[h5py.File]:
        """Hold the lock and yield the open file."""
        with LOCK:
            if self._users is not None:
                yield self._users
                return
            try:
                file = h5py.File(self.name)
            except OSError as error:
                raise DataError(f"{self.name}: {error}") from error
            with file:
                yield file
