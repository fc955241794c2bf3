"""Reads local files by position, through one bounded pool of descriptors."""

from __future__ import annotations

import contextlib
import errno
import os
import sys
import threading
import time
import weakref
from collections import OrderedDict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, TypeVar, cast

import numpy as np

from batchwell._native.arrays import Bytes, Rows
from batchwell._native.symbols import disabled
from batchwell.errors import DataError
from batchwell.io.store import Entry, File, FileSet, Stamp, Store

T = TypeVar("T")

_MOST_DESCRIPTORS = 1024
# Opening a file takes about as long as listing this many descriptors for a kernel.
_LENT_PER_OPENING = 16
# Each of many small files is read too seldom to be worth keeping open.
_FEW_FILES, _SMALL_FILE_BYTES = 8, 1 << 18
_PASSING_ERRORS = (errno.EIO, errno.ESTALE, errno.EAGAIN, errno.ETIMEDOUT, errno.ENOTCONN, errno.ECONNRESET)
# These are the seconds before each further try. With a bad sector, each row that is looked at waits for all of them.
_PAUSES = (0.0, 0.02, 0.1, 0.5)


def pool_limit() -> int:
    """Return a quarter of the process's limit on descriptors, which leaves the rest to the training program."""
    try:
        import resource
    except ImportError:
        return 128
    soft = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    return _MOST_DESCRIPTORS if soft < 0 else max(1, min(soft // 4, _MOST_DESCRIPTORS))


@dataclass(frozen=True, eq=False)
class _LocalStamp(Stamp):
    """The `version` of a local file is its modification time, which a copy can be given too.

    A copy differs in both its inode and the time of its last change of status. Either can move alone: some mounts
    renumber their inodes, and a chmod changes the status. Caches are keyed by the repr, so it leaves the inode out.
    """

    status_changed: int
    inode: int = field(repr=False)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _LocalStamp) and self.matches(
            other.size, other.version[0], other.status_changed, other.inode
        )

    def matches(self, size: int, modified: object, status_changed: int, inode: int) -> bool:
        """Tell whether a file with this status is the one that was stamped, unchanged."""
        is_same_file = inode == self.inode or status_changed == self.status_changed
        return is_same_file and size == self.size and modified == self.version[0]

    def __hash__(self) -> int:
        return hash((self.size, self.version))


def _retried(file: File, action: str, attempt: Callable[..., T], *arguments: object) -> T:
    """Call `attempt`, and again with a new descriptor after an error of the kind that a mount recovers from."""
    failures = 0
    while True:
        try:
            return attempt(*arguments)
        except OSError as error:
            if failures == len(_PAUSES) or error.errno not in _PASSING_ERRORS:
                fix = (
                    "Check the disk or the mount"
                    if error.errno in _PASSING_ERRORS
                    else "Check that it is in place and readable"
                )
                raise DataError(f"{file.path}: cannot {action}: {error.strerror}. {fix}.") from error
        _pool.drop(id(file))
        time.sleep(_PAUSES[failures])
        failures += 1


class _Descriptor:
    """A descriptor that closes with its last reference, so the pool can drop one that a thread is still reading."""

    def __init__(self, file: File) -> None:
        # Without O_NONBLOCK, a named pipe that has taken the file's place would wait for a writer.
        flags = os.O_RDONLY | getattr(os, "O_BINARY", 0) | getattr(os, "O_NONBLOCK", 0)
        self.number = _retried(file, "open the file", os.open, file.path, flags)
        weakref.finalize(self, os.close, self.number).atexit = False
        # At exit, a file may outlive this module's names.
        identity, drop = id(file), _pool.drop
        self._watch = weakref.ref(file, lambda _: drop(identity))
        self._stamp = cast(_LocalStamp, file.stamp)
        self._seek_lock = threading.Lock()
        self._has_pread = hasattr(os, "pread") and not disabled("pread")

    def read(self, file: File, offset: int, size: int) -> bytes:
        """Return `size` bytes of the file, which must still have its stamp."""
        read_some = os.pread if self._has_pread else self._seek_and_read
        data = read_some(self.number, size, offset) if size > 0 else b""
        while len(data) < size and (piece := read_some(self.number, size - len(data), offset + len(data))):
            data += piece
        # Checked after the read: a change before or during it shows either way.
        now, stamp = os.fstat(self.number), self._stamp
        if len(data) < size or not stamp.matches(now.st_size, now.st_mtime_ns, now.st_ctime_ns, now.st_ino):
            raise file.changed_error()
        return data

    def _seek_and_read(self, number: int, size: int, offset: int) -> bytes:
        with self._seek_lock:
            os.lseek(number, offset, os.SEEK_SET)
            return os.read(number, size)


class _Loan(NamedTuple):
    """The whole pool in the form that a kernel searches. Its descriptors stay open while it is held."""

    identities: Rows
    numbers: Rows
    descriptors: list[_Descriptor]


_NO_LOAN = _Loan(np.zeros(0, np.int64), np.zeros(0, np.int64), [])


class _Pool:
    """Open descriptors, by the `id` of their File. The pool takes no lock, since a collection can change it."""

    def __init__(self) -> None:
        self.clear()

    def clear(self) -> None:
        self._open: OrderedDict[int, _Descriptor] = OrderedDict()
        self._loan: list[_Loan] = []
        self._unserved_ranges = 0

    def drop(self, identity: int) -> None:
        if self._open.pop(identity, None):
            self._loan = []

    def take(self, file: File, *, makes_room: bool = True) -> _Descriptor:
        """Return the file's descriptor. In a full pool a new one replaces the longest unused, or else is not kept."""
        try:
            self._open.move_to_end(id(file))
            return self._open[id(file)]
        except KeyError:
            pass
        if not makes_room and len(self._open) >= pool_limit():
            return _Descriptor(file)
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
        least_size = _SMALL_FILE_BYTES if len(files) > _FEW_FILES else 0
        if room > 0:
            wanted = map(files.__getitem__, set(owners.tolist()))
            missing = [file for file in wanted if id(file) not in self._open and file.size >= least_size]
            for file in missing[:room]:
                with contextlib.suppress(DataError):
                    self.take(file)

    def lend(self, range_count: int) -> _Loan:
        """Return the descriptors for reading some ranges. The kernel opens any file that the loan lacks."""
        # A change to the pool replaces this list, so a loan that was made meanwhile is not kept.
        kept = self._loan
        if not kept:
            # Small reads of a pool that keeps changing would spend more time on loans than on opening their files.
            self._unserved_ranges += range_count
            if self._unserved_ranges * _LENT_PER_OPENING < len(self._open):
                return _NO_LOAN
            self._unserved_ranges = 0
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
            stamp = cast(_LocalStamp, file.stamp)
            times = [int(stamp.version[0]) % 2**64, stamp.status_changed % 2**64]
            table.append([id(file), len(paths), file.size, stamp.inode, *times])
            paths += os.fsencode(file.path) + b"\0"
        files.prepared = np.array(table, np.uint64).view(np.int64), np.frombuffer(paths, np.uint8)
    return cast("tuple[Rows, Bytes]", files.prepared)


def _read_range(file: File, offset: int, size: int) -> bytes:
    return _pool.take(file).read(file, offset, size)


def _read_ranges(file: File, ranges: Sequence[tuple[int, int]]) -> list[bytes]:
    """Read some ranges without replacing a descriptor, since each worker's loan would keep the replaced one open."""
    descriptor = _pool.take(file, makes_room=False)
    return [descriptor.read(file, offset, size) for offset, size in ranges]


class LocalStore(Store):
    """The files of local disks and mounts, by absolute path. A batch is read in one GIL-free call."""

    def __reduce__(self) -> str:
        return "LOCAL"

    def stat(self, key: str) -> Stamp:
        status = os.stat(key)
        return _LocalStamp(status.st_size, (status.st_mtime_ns,), status.st_ctime_ns, status.st_ino)

    def list(self, prefix: str) -> Iterator[Entry]:
        with os.scandir(prefix) as entries:
            yield from (Entry(entry.path, entry.is_dir()) for entry in entries)

    def canonical(self, key: str) -> str:
        return os.path.realpath(key)

    def release(self, file: File) -> None:
        _pool.drop(id(file))

    def read(self, file: File, offset: int, size: int) -> bytes:
        file.check_within_file(offset, size)
        return _retried(file, "read the file", _read_range, file, offset, size)

    def read_many(self, keys: FileSet, owners: Rows, offsets: Rows, sizes: Rows, out: Bytes) -> None:
        from batchwell.io import local_kernels as kernels

        if not len(owners) == len(offsets) == len(sizes):
            raise ValueError("Each range needs an owner, an offset and a size.")
        done = checked = opened = False
        if kernels.CAN_READ:
            loan, abilities = _pool.lend(len(sizes)), (kernels.CAN_ADVISE, kernels.CAN_CHECK)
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
            file, places = keys[owner], np.flatnonzero(owners == owner)
            # If the kernel has read all, an empty range checks the stamp.
            ranges = [(0, 0)] if done else [*zip(offsets[places].tolist(), sizes[places].tolist(), strict=True)]
            for offset, size in ranges:
                file.check_within_file(offset, size)
            pieces = _retried(file, "read the file", _read_ranges, file, ranges)
            for start, data in zip(starts[places], pieces, strict=False):
                out[start : start + len(data)] = np.frombuffer(data, np.uint8)

    def read_whole(self, keys: Sequence[str], out: Bytes) -> Rows:
        return self.read_starts(keys, sys.maxsize, out)

    def read_starts(self, keys: Sequence[str], size: int, out: Bytes) -> Rows:
        """Do as `read_whole` does, with up to `size` bytes of each file."""
        from batchwell.io import local_kernels as kernels

        paths = bytearray(os.fsencode("\0".join(keys) + "\0"))
        edges = np.zeros(len(keys) + 1, np.int64)
        # Otherwise all are left empty, for the caller to read one by one, which holds no descriptor in the pool.
        if kernels.CAN_READ and paths.count(0) == len(keys):
            kernels.read_starts(np.frombuffer(paths, np.uint8), size, out, edges)
        return edges


LOCAL = LocalStore()


def local_file(path: str | os.PathLike[str]) -> File:
    """Return the file at a local path, as it is now."""
    return File(LOCAL, os.path.abspath(path))
