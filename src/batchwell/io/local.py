"""Reads local files by position, through one bounded pool of descriptors."""

from __future__ import annotations

import contextlib
import os
import threading
import weakref
from collections import OrderedDict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, cast

import numpy as np

from batchwell._native.arrays import Bytes, Rows
from batchwell._native.symbols import disabled
from batchwell.errors import DataError
from batchwell.io.store import Entry, File, FileSet, Stamp, Store

_MOST_DESCRIPTORS = 1024


def pool_limit() -> int:
    """Return a quarter of the process's limit on descriptors, which leaves the rest to the training program."""
    try:
        import resource
    except ImportError:
        return 128
    soft = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    return _MOST_DESCRIPTORS if soft < 0 else max(1, min(soft // 4, _MOST_DESCRIPTORS))


@dataclass(frozen=True)
class _LocalStamp(Stamp):
    # This also moves when the content has not, so it makes a cache stale but does not fail a read.
    touched: int = field(compare=False)


def _stamp(status: os.stat_result) -> Stamp:
    return _LocalStamp(status.st_size, (status.st_ino, status.st_mtime_ns), status.st_ctime_ns)


class _Descriptor:
    """A descriptor closes with its last reference, so the pool can drop one that a thread is still reading."""

    def __init__(self, file: File) -> None:
        try:
            # Without O_NONBLOCK, a named pipe that has taken the file's place would wait for a writer.
            self.number = os.open(file.path, os.O_RDONLY | getattr(os, "O_BINARY", 0) | getattr(os, "O_NONBLOCK", 0))
        except OSError as error:
            raise DataError(
                f"{file.path}: cannot open the file: {error.strerror}. Check that it is in place and readable."
            ) from error
        weakref.finalize(self, os.close, self.number).atexit = False
        identity = id(file)
        self._watch = weakref.ref(file, lambda _: _pool.drop(identity))
        self._seek_lock = threading.Lock()

    def read(self, offset: int, size: int) -> bytes:
        if hasattr(os, "pread") and not disabled("pread"):
            return os.pread(self.number, size, offset)
        with self._seek_lock:
            os.lseek(self.number, offset, os.SEEK_SET)
            return os.read(self.number, size)


class _Loan(NamedTuple):
    """A loan is the whole pool in the form that a kernel searches. Its descriptors stay open while it is held."""

    identities: Rows
    numbers: Rows
    descriptors: list[_Descriptor]


class _Pool:
    """The pool holds descriptors by the `id` of their File. It takes no lock, since a collection can change it."""

    def __init__(self) -> None:
        self.clear()

    def clear(self) -> None:
        self._open: OrderedDict[int, _Descriptor] = OrderedDict()
        self._loan: list[_Loan] = []

    def drop(self, identity: int) -> None:
        if self._open.pop(identity, None):
            self._loan = []

    def take(self, file: File) -> _Descriptor:
        """Return the file's descriptor, making room for a new one by dropping the longest unused."""
        with contextlib.suppress(KeyError):
            self._open.move_to_end(id(file))
            return self._open[id(file)]
        with contextlib.suppress(KeyError):
            while len(self._open) >= pool_limit():
                self._open.popitem(last=False)
        self._loan = []
        descriptor = self._open[id(file)] = _Descriptor(file)
        self._loan = []
        return descriptor

    def admit(self, files: FileSet, owners: Rows) -> None:
        """Keep files open while there is room. Shuffled reads of more files would only push each other out."""
        room = pool_limit() - len(self._open)
        if room > 0:
            missing = [files[owner] for owner in set(owners.tolist()) if id(files[owner]) not in self._open]
            for file in missing[:room]:
                with contextlib.suppress(DataError):
                    self.take(file)

    def lend(self) -> _Loan:
        # A change to the pool replaces this list, so a loan that was made meanwhile is not kept.
        kept = self._loan
        if not kept:
            held = dict(sorted(dict.copy(self._open).items()))
            numbers = np.array([descriptor.number for descriptor in held.values()], np.int64)
            kept.append(_Loan(np.array(list(held), np.int64), numbers, list(held.values())))
        return kept[0]


_pool = _Pool()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_pool.clear)


def _prepare(files: FileSet) -> tuple[Rows, Bytes]:
    """Return the table of files that `local_kernels` reads by, and their paths."""
    if files.prepared is None:
        paths, table = bytearray(), []
        for file in files:
            inode, modified = cast("tuple[int, int]", file.stamp.version)
            table.append([id(file), len(paths), file.size, inode, modified % 2**64])
            paths += os.fsencode(file.path) + b"\0"
        files.prepared = np.array(table, np.uint64).view(np.int64), np.frombuffer(paths, np.uint8)
    return cast("tuple[Rows, Bytes]", files.prepared)


class LocalStore(Store):
    """This store has the files of local disks and mounts, by absolute path. A batch is read in one GIL-free call."""

    def __reduce__(self) -> str:
        return "LOCAL"

    def stat(self, key: str) -> Stamp:
        return _stamp(os.stat(key))

    def list(self, prefix: str) -> Iterator[Entry]:
        with os.scandir(prefix) as entries:
            yield from (Entry(entry.path, entry.is_dir()) for entry in entries)

    def canonical(self, key: str) -> str:
        return os.path.realpath(key)

    def release(self, file: File) -> None:
        _pool.drop(id(file))

    @contextlib.contextmanager
    def _reading(self, file: File) -> Iterator[_Descriptor]:
        """Lend the file's descriptor. Leaving the block checks that the file is unchanged."""
        descriptor = _pool.take(file)
        try:
            yield descriptor
        finally:
            # Checked after the read: a change before or during it shows either way.
            if _stamp(os.fstat(descriptor.number)) != file.stamp:
                raise file._changed_error()

    def read(self, file: File, offset: int, size: int) -> bytes:
        with self._reading(file) as descriptor:
            return self._read(file, descriptor, offset, size)

    def _read(self, file: File, descriptor: _Descriptor, offset: int, size: int) -> bytes:
        file._check_range(offset, size)
        pieces = []
        while size > 0:
            try:
                piece = descriptor.read(offset, size)
            except OSError as error:
                raise DataError(
                    f"{file.path}: reading at byte {offset:,} failed: {error.strerror}. Check the disk or the mount."
                ) from error
            if not piece:
                raise file._changed_error()
            pieces.append(piece)
            offset, size = offset + len(piece), size - len(piece)
        return b"".join(pieces)

    def read_many(self, keys: FileSet, owners: Rows, offsets: Rows, sizes: Rows, out: Bytes) -> None:
        from batchwell.io import local_kernels as kernels

        if not len(owners) == len(offsets) == len(sizes):
            raise ValueError("Each range needs an owner, an offset and a size.")
        done = checked = opened = False
        if kernels.CAN_READ:
            loan, abilities = _pool.lend(), (kernels.CAN_ADVISE, kernels.CAN_CHECK)
            done, checked, opened = kernels.read_ranges(
                loan.identities, loan.numbers, *_prepare(keys), owners, offsets, sizes, out, *abilities
            )
        if done and checked:
            if opened:
                _pool.admit(keys, owners)
            return
        # This loop serves platforms that lack the kernel's calls, and finds out why the kernel stopped.
        starts = np.cumsum(sizes) - sizes
        for owner in np.unique(owners).tolist():
            with self._reading(keys[owner]) as descriptor:
                for index in () if done else np.flatnonzero(owners == owner):
                    data = self._read(keys[owner], descriptor, int(offsets[index]), int(sizes[index]))
                    out[starts[index] : starts[index] + len(data)] = np.frombuffer(data, np.uint8)

    def read_whole(self, keys: Sequence[str], out: Bytes) -> Rows:
        from batchwell.io import local_kernels as kernels

        paths, edges = bytearray(os.fsencode("\0".join(keys) + "\0")), np.zeros(len(keys) + 1, np.int64)
        # Otherwise all are left empty, for the caller to read one by one, which holds no descriptor in the pool.
        if kernels.CAN_READ and paths.count(0) == len(keys):
            kernels.read_whole(np.frombuffer(paths, np.uint8), out, edges)
        return edges


LOCAL = LocalStore()


def local_file(path: str | os.PathLike[str]) -> File:
    """Return the file at a local path, as it is now."""
    return File(LOCAL, os.path.abspath(path))
