"""Access to h5py: under one lock, and with few handles left open."""

from __future__ import annotations

import contextlib
import itertools
import os
import uuid
import weakref
from collections import OrderedDict
from collections.abc import Iterator
from typing import Any

import h5py

from batchwell._native.threads import LIBRARY_LOCK
from batchwell.errors import DataError
from batchwell.formats.hdf5.storage.opening import LIBRARY_ERRORS, open_for_reading
from batchwell.io.local import local_file

_MOST_FILES = 8
_MOST_ARRAYS = 16  # of one file
_METADATA_CACHE_BYTES = 1 << 21
_DISK_DRIVERS = ("sec2", "stdio", "windows", "direct")


class _Pooled:
    """A file that is open for reads through h5py. It closes with its last reference."""

    def __init__(self, file: h5py.File) -> None:
        self.file = file
        self.arrays: OrderedDict[bytes, h5py.h5d.DatasetID] = OrderedDict()
        # By itself this cache grows to 32 MiB of file bytes, which take many times that in memory.
        config = file.id.get_mdc_config()
        config.set_initial_size, config.initial_size = True, _METADATA_CACHE_BYTES
        config.min_size = config.max_size = _METADATA_CACHE_BYTES
        file.id.set_mdc_config(config)


_pool: OrderedDict[int, _Pooled] = OrderedDict()
_tokens = itertools.count()


def _before_fork() -> None:
    """A child inherits neither a held lock nor a handle, which would keep the file locked for as long as it lives."""
    LIBRARY_LOCK.acquire()
    _pool.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_before_fork, after_in_parent=LIBRARY_LOCK.release, after_in_child=LIBRARY_LOCK.release)


def _path_of(file: h5py.File) -> str | None:
    """Where the same content can be opened again."""
    if not (file.driver in _DISK_DRIVERS or (file.driver == "core" and file.mode == "r")):
        return None
    path: str = os.path.abspath(file.filename)
    try:
        status = os.stat(path)
        moved = file.driver == "sec2" and os.name == "posix"
        moved = moved and not os.path.samestat(status, os.fstat(file.id.get_vfd_handle()))
    except OSError:
        return None
    return None if moved else path


class Hdf5File:
    """An HDF5 source: a path, or a file that the user opened and keeps owning.

    `raw` is the file's bytes. It is None where they may differ from what h5py gives: in memory, or open for writing.
    """

    def __init__(self, source: str | os.PathLike[str] | h5py.File) -> None:
        self._users: h5py.File | None = None
        self._path: str | None
        if isinstance(source, h5py.File):
            with LIBRARY_LOCK:
                if not source:
                    raise ValueError("The h5py.File is closed. Pass an open one, or the file's path.")
                self.name: str = source.filename
                self._path = _path_of(source)
                if self._path is None or source.mode != "r" or source.driver == "core" or source.swmr_mode:
                    self._users = source
        else:
            self.name = os.fspath(source)
            self._path = os.path.abspath(source)
        self.raw = local_file(self._path) if self._path and self._users is None else None
        self._identity = uuid.uuid4().hex
        self._linked: dict[str, Hdf5File] = {}
        self._join_pool()

    def _join_pool(self) -> None:
        self._open: h5py.File | None = None
        self._token = next(_tokens)
        # Not under the lock: collection can happen in a thread that holds h5py's own, which must be taken second.
        weakref.finalize(self, _pool.pop, self._token, None).atexit = False

    def __getstate__(self) -> dict[str, Any]:
        if self._path is None:
            raise TypeError(
                f"{self.name}: an h5py.File without a path on disk cannot be pickled or sent to another process. "
                "Write it to disk, or copy the data into memory with cache()."
            )
        with LIBRARY_LOCK:
            if self._users and self._users.mode != "r":
                self._users.flush()
        return {**self.__dict__, "_users": None, "_open": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state)
        self._join_pool()

    def _check_unchanged(self) -> None:
        if self.raw is None:
            return
        try:
            stamp = self.raw.store.stat(self.raw.path)
        except OSError as error:
            raise DataError(
                f"{self.raw.path}: cannot open the file: {error.strerror}. Check that it is in place and readable."
            ) from error
        if stamp != self.raw.stamp:
            _pool.pop(self._token, None)
            raise self.raw.changed_error()

    def _open_path(self) -> h5py.File:
        if self._path is None:
            raise DataError(f"{self.name}: the h5py.File was closed. Keep it open for as long as its data is read.")
        self._check_unchanged()
        return open_for_reading(self._path, despite_writer=self.raw is None)

    @contextlib.contextmanager
    def opened(self) -> Iterator[h5py.File]:
        """Hold the lock and yield the open file. What is taken from it is valid only inside the block."""
        with LIBRARY_LOCK:
            if self._users or self._open:
                yield self._users or self._open
                return
            with self._open_path() as self._open:
                try:
                    yield self._open
                finally:
                    self._open = None
            self._check_unchanged()

    def _pooled(self) -> _Pooled:
        pooled = _pool.pop(self._token, None) or _Pooled(self._open_path())
        with contextlib.suppress(KeyError):
            while len(_pool) >= _MOST_FILES:
                _pool.popitem(last=False)
        _pool[self._token] = pooled
        return pooled

    def _array(self, name: bytes, keep: bool) -> h5py.h5d.DatasetID:
        if self._users:
            return h5py.h5d.open(self._users.id, name)
        if self.raw is None:
            # The user may write to this file again, so it is not held.
            return h5py.h5d.open(self._open_path().id, name)
        pooled = self._pooled()
        array = pooled.arrays.pop(name, None) or h5py.h5d.open(pooled.file.id, name)
        if keep:
            pooled.arrays[name] = array
            if len(pooled.arrays) > _MOST_ARRAYS:
                pooled.arrays.popitem(last=False)
        return array

    @contextlib.contextmanager
    def array(self, name: bytes, where: str, *, keep: bool = True) -> Iterator[h5py.h5d.DatasetID]:
        """Hold the lock and lend an array for one read. h5py's errors become a DataError that starts with `where`."""
        with LIBRARY_LOCK:
            try:
                with reporting(where):
                    yield self._array(name, keep)
            finally:
                self._check_unchanged()

    def holder(self, array: h5py.Dataset) -> Hdf5File:
        """The file that `array` is in, which is another one behind an external link."""
        with self.opened() as root:
            if array.id.fileno == root.id.fileno:
                return self
            path = os.path.abspath(array.file.filename)
            if path not in self._linked:
                self._linked[path] = Hdf5File(array.file)
            return self._linked[path]

    def paths(self) -> list[str]:
        return [self._path] if self._path else []

    def fingerprint(self) -> str:
        return self.raw.fingerprint() if self.raw else "open h5py.File"

    def cache_key(self) -> str:
        """Nothing shows whether an open file's content has changed, so what is cached of it is never shared."""
        return self.raw.cache_key() if self.raw else self._identity

    def close(self) -> None:
        with LIBRARY_LOCK:
            _pool.pop(self._token, None)
        if self.raw:
            self.raw.close()


@contextlib.contextmanager
def reporting(where: str) -> Iterator[None]:
    """Turn h5py's errors into DataError."""
    try:
        yield
    except DataError:
        raise
    except LIBRARY_ERRORS as error:
        raise DataError(
            f"{where}: h5py cannot read it. The file is probably damaged; restore it from its source. "
            f"HDF5 says: {error}"
        ) from error
