"""Keeps fetched bytes on a local disk, through diskcache, whose SQLite files the processes of a machine can share.

The cache is only ever a shortcut: what is damaged counts as absent, and what cannot be written is not kept.
"""

from __future__ import annotations

import os
import shutil
import sqlite3
import time
import warnings
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import diskcache
import numpy as np

from batchwell._native.arrays import Bytes
from batchwell._native.hashing import digest
from batchwell.io.remote.pool import Pool, Task
from batchwell.io.store import File

T = TypeVar("T")

_BLOCK_BYTES, _CHECKSUM_BYTES, _PAGE_BYTES = 64 << 10, 4, 4096
# Each database has a log, which may grow beyond its limit for a while, and an index of that.
_MOST_LOG_BYTES, _LOG_INDEX_BYTES = 4 << 20, 32 << 10


class _WithoutPickle(diskcache.Disk):  # type: ignore[misc]
    """Gives keys and values as SQLite has them. diskcache's own would unpickle whatever an entry says is a pickle."""

    def get(self, key: object, raw: bool) -> object:
        return key

    def fetch(self, mode: int, filename: str | None, value: object, read: bool) -> object:
        return value


def _checksum(key: str, block: bytes | memoryview) -> bytes:
    return zlib.crc32(block, zlib.crc32(key.encode())).to_bytes(_CHECKSUM_BYTES)


def _verified(key: str, entry: object) -> Bytes | None:
    if isinstance(entry, bytes) and entry[:_CHECKSUM_BYTES] == _checksum(key, memoryview(entry)[_CHECKSUM_BYTES:]):
        return np.frombuffer(entry, np.uint8, offset=_CHECKSUM_BYTES)
    return None


class DiskCache:
    """Aligned blocks of objects, which go by a digest of their object's URL and stamp.

    When it is full, it evicts the objects that have not been used since it was opened. It never evicts the others:
    epochs go round all the data, so under LRU each block would be gone just before it is wanted again.
    """

    block_bytes = _BLOCK_BYTES

    def __init__(self, folder: Path, size: int) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        # diskcache would expand variables in the path, and so write outside the folder that is made private.
        self._folder = Path(os.path.expandvars(folder)) / "batchwell-fetched-2"
        self._size, self._opened = size, time.time()
        self.__setstate__({})

    def __getstate__(self) -> dict[str, object]:
        return {"_folder": self._folder, "_size": self._size, "_opened": self._opened}

    def __setstate__(self, state: dict[str, object]) -> None:
        vars(self).update(state)
        # diskcache opens a connection for each thread that calls it.
        self._thread = Pool(1, self._disconnect)
        self._log_bytes = min(self._size // 64, _MOST_LOG_BYTES)
        self._is_full = self._has_warned = False
        self._caches: list[Any] = []

    def _disconnect(self) -> None:
        """Close this thread's connections."""
        for cache in self._caches:
            cache.close()

    def _connect(self) -> None:
        # The bytes may have taken a key to fetch.
        self._folder.mkdir(0o700, parents=True, exist_ok=True)
        self._folder.chmod(0o700)
        settings = {
            # Values lie in the database, so that a kill leaves no stray file.
            "disk_min_file_size": 2 * _BLOCK_BYTES,
            "cull_limit": 0,
            "eviction_policy": "none",
            "tag_index": True,
            "sqlite_journal_size_limit": self._log_bytes,
            "sqlite_wal_autocheckpoint": self._log_bytes // _PAGE_BYTES,
            "sqlite_mmap_size": 0,
            "sqlite_synchronous": 0,
        }
        for name in ("blocks", "uses"):
            self._caches.append(diskcache.Cache(self._folder / name, disk=_WithoutPickle, **settings))
        # `uses` has the time at which each object was last used, with the earliest first.
        (self._blocks, self._uses), self._used = self._caches, set[str]()
        # The cache may have been filled under a larger limit.
        self._make_room(0)

    def _guarded(self, work: Callable[..., T], *arguments: object) -> T | None:
        """Call `work` with the cache open. Return None after a fault, and start anew if that shows damage."""
        try:
            if not self._caches:
                self._connect()
            return work(*arguments)
        except (OSError, sqlite3.Error, diskcache.Timeout, LookupError, TypeError, ValueError) as error:
            self._disconnect()
            self._caches = []
            if not isinstance(error, OSError | sqlite3.OperationalError | diskcache.Timeout):
                shutil.rmtree(self._folder, ignore_errors=True)
            elif not self._has_warned:
                self._has_warned = True
                warnings.warn(f"{self._folder}: the cache cannot be used: {error!r}. Check cache_dir=.", stacklevel=1)
        return None

    def _run(self, work: Callable[..., T], *arguments: object) -> T | None:
        return self._thread.submit(Task(self._guarded, work, *arguments)).result()

    def _mark_used(self, name: str) -> None:
        with self._uses.transact():
            self._uses.delete(name)
            self._uses[name] = time.time()
        self._used.add(name)

    def _make_room(self, size: int) -> bool:
        """Evict until `size` more bytes fit, and tell whether they do."""
        overhead = 2 * (2 * self._log_bytes + _LOG_INDEX_BYTES) + size // 32
        while self._blocks.volume() + self._uses.volume() + size + overhead > self._size:
            name, used_at = self._uses.peekitem(last=False) if len(self._uses) else (None, self._opened)
            if used_at >= self._opened:
                return False
            self._blocks.evict(name)
            self._uses.delete(name)
        return True

    def _load(self, name: str, keys: list[str]) -> list[object]:
        entries = list(map(self._blocks.get, keys))
        if any(entries) and name not in self._used:
            self._mark_used(name)
        return entries

    def _store(self, name: str, entries: dict[str, bytes]) -> None:
        self._mark_used(name)
        self._is_full = not self._make_room(sum(map(len, entries.values())))
        if not self._is_full:
            with self._blocks.transact():
                for key, entry in entries.items():
                    self._blocks.set(key, entry, tag=name)

    def read(self, file: File, start: int, stop: int, fetch: Callable[[int, int], Bytes]) -> Bytes:
        """Return a range of a file. What the disk lacks takes one call of `fetch`, in whole blocks if there is room."""
        name = digest(file.cache_key())
        offsets = range(start - start % _BLOCK_BYTES, stop, _BLOCK_BYTES)
        keys = {offset: f"{name} {offset}" for offset in offsets}
        entries = self._run(self._load, name, list(keys.values())) or [None] * len(keys)
        blocks = {offset: _verified(keys[offset], entry) for offset, entry in zip(offsets, entries, strict=True)}
        parts = {offset: block for offset, block in blocks.items() if block is not None}
        if missing := [offset for offset in offsets if offset not in parts]:
            first, last = missing[0], min(missing[-1] + _BLOCK_BYTES, file.size)
            if self._is_full:
                parts[max(first, start)] = fetch(max(first, start), min(last, stop))
            else:
                parts[first] = fetch(first, last)
                new = {keys[offset]: parts[first].data[offset - first :][:_BLOCK_BYTES] for offset in missing}
                self._run(self._store, name, {key: _checksum(key, block) + block for key, block in new.items()})
        out = np.empty(stop - start, np.uint8)
        for offset, part in parts.items():
            wanted = part[max(0, start - offset) : stop - offset]
            out[max(0, offset - start) :][: len(wanted)] = wanted
        return out
