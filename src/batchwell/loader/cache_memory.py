"""Gives caches their memory, of which the ranks and worker processes of one machine share one copy.

The memory is a file with no name in any folder, so it ends with the last process that has it, even after a kill.
A rank finds it among the descriptors of the rank that made it, which Linux shows only to the same user.
"""

from __future__ import annotations

import contextlib
import math
import mmap
import os
import socket
import struct
import threading
import time
import weakref
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from numpy.typing import DTypeLike

from batchwell._native.arrays import Array, ceil_div
from batchwell._native.hashing import derive_key, digest
from batchwell._native.memory_files import has_memory_files, new_memory_file

# Only the pages that are used take memory.
_FILE_BYTES = 1 << 46
# The file starts with a key and an end for each of this many arrays.
_MOST_ARRAYS = 4096
_DIRECTORY_BYTES = 16 * _MOST_ARRAYS
_CONNECTION_TRIES = 20
# Between them, these tell one job from another under torchrun, Lightning, SLURM, MPI and Ray.
_JOB_VARIABLES = ("MASTER_ADDR", "MASTER_PORT", "SLURM_JOB_ID", "SLURM_STEP_ID", "PMIX_NAMESPACE", "RAY_JOB_ID")

# How many times each rank of this process has made each cache. A later one must not find an earlier one's rows.
_made = Counter[tuple[str, int]]()


def _new_file(name: str) -> int:
    descriptor = new_memory_file(name)
    os.fchmod(descriptor, 0o600)
    os.ftruncate(descriptor, _FILE_BYTES)
    return descriptor


def _file_of(process: int, name: str) -> int:
    """Open the file that another process has under this name."""
    for link in Path(f"/proc/{process}/fd").iterdir():
        with contextlib.suppress(FileNotFoundError):
            if os.readlink(link) == f"/memfd:{name} (deleted)":
                return os.open(link, os.O_RDWR)
    raise FileNotFoundError(name)


def _listening_process(name: str) -> int:
    """Return the process that has claimed a name. The kernel tells that without its help."""
    for _ in range(_CONNECTION_TRIES):
        with socket.socket(socket.AF_UNIX) as connection:
            connection.setblocking(False)
            if not connection.connect_ex(f"\0{name}"):
                process, user, _ = struct.unpack("3i", connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))
                if user != os.geteuid():
                    raise PermissionError(name)
                return int(process)
        # It has bound the name, and is about to listen.
        time.sleep(0.005)
    raise ConnectionRefusedError(name)


class CacheMemory:
    """Memory that is this process's own. A copy of it in another process starts empty."""

    is_shared = False

    def __init__(self) -> None:
        self._lock = threading.Lock()

    def __reduce__(self) -> tuple[object, ...]:
        return CacheMemory, ()

    def zeros(self, label: str, shape: tuple[int, ...], dtype: DTypeLike) -> Array:
        """Return the array of this label, which is zeros until any process that shares it writes to it."""
        return np.zeros(shape, dtype)

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        """Keep all other threads and processes out of a brief block."""
        with self._lock:
            yield

    @contextlib.contextmanager
    def claiming(self, first: int, count: int) -> Iterator[None]:
        """Wait until no other process has claimed any of a run of numbers, and claim them for the block."""
        yield


class SharedMemory(CacheMemory):
    """Memory in the file behind `descriptor`. Forked processes inherit it, and a pickle finds it again."""

    is_shared = True

    def __init__(self, name: str, descriptor: int) -> None:
        super().__init__()
        self._name, self._descriptor = name, descriptor
        weakref.finalize(self, os.close, descriptor)

    def __reduce__(self) -> tuple[object, ...]:
        return _of_process, (os.getpid(), self._name)

    def _mapped(self, start: int, size: int) -> Array:
        from batchwell.loader.shared_memory import map_memory

        return map_memory(self._descriptor, size, lambda: None, offset=start)

    def zeros(self, label: str, shape: tuple[int, ...], dtype: DTypeLike) -> Array:
        key = derive_key(label, str(shape), str(dtype))
        size = math.prod(shape) * np.dtype(dtype).itemsize
        whole_pages = ceil_div(max(1, size), mmap.PAGESIZE) * mmap.PAGESIZE
        keys, ends = self._mapped(0, _DIRECTORY_BYTES).view(np.int64).reshape(2, -1)
        with self.locked():
            place = int(np.argmax((keys == key) | (keys == 0)))
            if not keys[place]:
                ends[place], keys[place] = max(ends.max(), _DIRECTORY_BYTES) + whole_pages, key
        if keys[place] != key:
            raise MemoryError(f"A loader cannot share more than {_MOST_ARRAYS:,} cached arrays. Pass memory=1.")
        return np.ndarray(shape, dtype, self._mapped(int(ends[place]) - whole_pages, whole_pages))

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        import fcntl

        with self._lock:
            fcntl.flock(self._descriptor, fcntl.LOCK_EX)
            try:
                yield
            finally:
                fcntl.flock(self._descriptor, fcntl.LOCK_UN)

    @contextlib.contextmanager
    def claiming(self, first: int, count: int) -> Iterator[None]:
        import fcntl

        # The kernel may see a deadlock where two processes have several threads. Then both do the work.
        with contextlib.suppress(OSError):
            fcntl.lockf(self._descriptor, fcntl.LOCK_EX, count, first)
        try:
            yield
        finally:
            fcntl.lockf(self._descriptor, fcntl.LOCK_UN, count, first)


def _of_process(process: int, name: str) -> CacheMemory:
    return SharedMemory(name, _file_of(process, name))


def memory_for_workers() -> CacheMemory:
    """Return memory that this process's workers can share."""
    name = f"batchwell-cache-{os.urandom(16).hex()}"
    return SharedMemory(name, _new_file(name)) if has_memory_files() else CacheMemory()


def memory_of_ranks(content: str, rank: int) -> CacheMemory:
    """Return the memory in which this job's ranks on this machine cache some `content`. The first to ask makes it."""
    if not has_memory_files():
        return CacheMemory()
    _made[content, rank] += 1
    job = [os.environ.get(variable, "") for variable in _JOB_VARIABLES]
    name = (
        f"batchwell-cache-{digest(content, _made[content, rank], os.geteuid(), *(job if any(job) else [os.getppid()]))}"
    )
    memory = SharedMemory(name, _new_file(name))
    claim = socket.socket(socket.AF_UNIX)
    weakref.finalize(memory, claim.close)
    with contextlib.suppress(OSError):
        # A name that starts with a zero byte is in no folder either.
        claim.bind(f"\0{name}")
        claim.listen(socket.SOMAXCONN)
        return memory
    del memory
    try:
        return _of_process(_listening_process(name), name)
    except OSError:
        return memory_for_workers()
