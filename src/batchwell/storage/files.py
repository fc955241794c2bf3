"""Source files, read by position through one bounded pool of descriptors."""

from __future__ import annotations

import contextlib
import hashlib
import itertools
import os
import threading
import weakref
from collections import OrderedDict
from collections.abc import Iterator
from typing import Any

import numpy as np

from batchwell.errors import DataError
from batchwell.storage.context import ReadContext
from batchwell.storage.native import disabled
from batchwell.storage.stamps import Stamp, unchanged
from batchwell.storage.types import Bytes, Rows

_MOST_DESCRIPTORS = 1024
_DIGEST_SPOTS, _DIGEST_SPOT_BYTES = 16, 4096


class _Descriptor:
    """Closes with its last reference, so the pool can drop one that a thread is still reading."""

    def __init__(self, path: str) -> None:
        self.number = os.open(path, os.O_RDONLY | getattr(os, "O_BINARY", 0))
        self.seek_lock = threading.Lock()
        weakref.finalize(self, os.close, self.number).atexit = False

    def read(self, offset: int, size: int) -> bytes:
        if hasattr(os, "pread") and not disabled("pread"):
            return os.pread(self.number, size, offset)
        with self.seek_lock:
            os.lseek(self.number, offset, os.SEEK_SET)
            return os.read(self.number, size)


_pool: OrderedDict[int, _Descriptor] = OrderedDict()
_tokens = itertools.count()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_pool.clear)


def pool_limit() -> int:
    """A quarter of the process's limit, which leaves the rest to the training program."""
    try:
        import resource
    except ImportError:
        return 128
    soft = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    return _MOST_DESCRIPTORS if soft < 0 else max(1, min(soft // 4, _MOST_DESCRIPTORS))


class SourceFile:
    """A file as it was when this object was made. Once the file differs, reads raise DataError.

    Safe across threads, fork and pickling. `close()` gives up the descriptor; a later read takes a new one.
    """

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = os.path.abspath(path)
        try:
            status = os.stat(self.path)
        except OSError as error:
            raise DataError(f"{self.path}: cannot open the file: {error.strerror}. Check the path.") from error
        self.stamp = Stamp.of(status)
        self._status_changed = status.st_ctime_ns
        self._digest: str | None = None
        self._join_pool()

    def _join_pool(self) -> None:
        self._token = next(_tokens)
        weakref.finalize(self, _pool.pop, self._token, None).atexit = False

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state)
        self._join_pool()

    @property
    def size(self) -> int:
        return self.stamp.size

    def close(self) -> None:
        _pool.pop(self._token, None)

    def changed_error(self) -> DataError:
        return DataError(
            f"{self.path}: the file was changed, truncated or replaced after it was opened. Open it again."
        )

    def _descriptor(self) -> _Descriptor:
        descriptor = _pool.pop(self._token, None)
        if descriptor is None:
            with contextlib.suppress(KeyError):
                while len(_pool) >= pool_limit():
                    _pool.popitem(last=False)
            try:
                descriptor = _Descriptor(self.path)
            except OSError as error:
                raise DataError(
                    f"{self.path}: cannot open the file: {error.strerror}. Check that it is in place and readable."
                ) from error
        _pool[self._token] = descriptor
        return descriptor

    @contextlib.contextmanager
    def _reading(self) -> Iterator[_Descriptor]:
        descriptor = self._descriptor()
        try:
            yield descriptor
        finally:
            # Checked after the read: a change before or during it shows either way.
            if not unchanged(descriptor.number, self.stamp):
                raise self.changed_error()

    @contextlib.contextmanager
    def descriptor(self) -> Iterator[int]:
        """Lend a descriptor to a kernel that calls `pread`. Leaving the block checks that the file is unchanged."""
        with self._reading() as descriptor:
            yield descriptor.number

    def read(self, offset: int, size: int) -> bytes:
        """Exactly `size` bytes at `offset`."""
        with self._reading() as descriptor:
            return self._read(descriptor, int(offset), int(size))

    def _read(self, descriptor: _Descriptor, offset: int, size: int) -> bytes:
        if size and (offset < 0 or size < 0 or offset + size > self.size):
            raise DataError(
                f"{self.path}: data is recorded at bytes {offset:,} to {offset + size:,}, but the file has "
                f"{self.size:,}. It is truncated or damaged; restore it from its source."
            )
        pieces = []
        while size > 0:
            try:
                piece = descriptor.read(offset, size)
            except OSError as error:
                raise DataError(
                    f"{self.path}: reading at byte {offset:,} failed: {error.strerror}. Check the disk or the mount."
                ) from error
            if not piece:
                raise self.changed_error()
            pieces.append(piece)
            offset, size = offset + len(piece), size - len(piece)
        return b"".join(pieces)

    def read_ranges(self, offsets: Rows, sizes: Rows, out: Bytes, context: ReadContext) -> None:
        """Fill the flat array `out` with the ranges, end to end, in one GIL-free call. Any range is safe to pass."""
        from batchwell.storage import read_kernels as kernels

        with self._reading() as descriptor:
            stopped = 0
            if kernels.CAN_READ:
                stopped = kernels.read_ranges(descriptor.number, offsets, sizes, out, kernels.CAN_ADVISE)
            # The plain loop serves platforms without pread, and finds out why the kernel stopped.
            if stopped >= 0:
                filled = int(sizes[:stopped].sum())
                for offset, size in zip(offsets[stopped:].tolist(), sizes[stopped:].tolist(), strict=True):
                    out[filled : filled + size] = np.frombuffer(self._read(descriptor, offset, size), np.uint8)
                    filled += size
        context.bytes_read += len(out)

    def fingerprint(self) -> str:
        """A digest of the size and of a few spots in the file. Equal for a copy elsewhere."""
        if self._digest is None:
            spot = min(_DIGEST_SPOT_BYTES, self.size)
            digest = hashlib.sha256(str(self.size).encode())
            for index in range(_DIGEST_SPOTS):
                digest.update(self.read((self.size - spot) * index // (_DIGEST_SPOTS - 1), spot))
            self._digest = digest.hexdigest()
        return self._digest

    def cache_key(self) -> str:
        """Text that differs after any write to the file, even one that restores its modification time."""
        return repr((os.path.realpath(self.path), *self.stamp, self._status_changed))
