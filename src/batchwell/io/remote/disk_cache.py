"""Keeps fetched bytes on local disk, in one SQLite file that the processes of a machine share.

The cache is only ever a shortcut: what is damaged counts as absent, and what cannot be written is not kept.
"""

from __future__ import annotations

import contextlib
import sqlite3
import threading
import time
import warnings
import weakref
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

import numpy as np

from batchwell._native.arrays import Bytes
from batchwell.io.remote.spans import Extent, united

T = TypeVar("T")

# Bytes are kept in pieces of up to this size, each of which is read and verified whole.
_PIECE_BYTES = 128 << 10
_PAGE_BYTES = 4096
# The journal takes some room too.
_JOURNAL_SHARE, _MOST_JOURNAL_BYTES = 16, 8 << 20
_PATIENCE_SECONDS = 30
_SCHEMA = """
    PRAGMA page_size = 4096; PRAGMA auto_vacuum = INCREMENTAL; PRAGMA synchronous = OFF; PRAGMA secure_delete = OFF;
    PRAGMA journal_mode = TRUNCATE;
    CREATE TABLE IF NOT EXISTS objects (name BLOB PRIMARY KEY, used REAL);
    CREATE TABLE IF NOT EXISTS pieces (name BLOB, start INTEGER, stop INTEGER, checksum INTEGER, data BLOB);
    CREATE UNIQUE INDEX IF NOT EXISTS places ON pieces (name, start, stop);
"""
_REACHING = "FROM pieces WHERE name = ? AND start > ? AND start < ? AND stop > ? ORDER BY start"


def _checksum(name: bytes, start: int, data: Bytes | bytes) -> int:
    return zlib.crc32(memoryview(data), zlib.crc32(b"%s %d" % (name, start)))  # type: ignore[arg-type]


def _reaching(name: bytes, start: int, stop: int) -> tuple[object, ...]:
    return name, start - _PIECE_BYTES, stop, start


class DiskCache:
    """A cache has pieces of objects, each of which goes by a digest of its URL and its stamp.

    When it is full, it drops the objects that have not been used since it was opened. It never drops the others:
    epochs go round all the data, so each piece would be dropped just before it is wanted again.
    """

    def __init__(self, folder: Path, size: int) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        self._path, self._size, self._opened = folder / "batchwell-fetched-1.sqlite", size, time.time()
        self.__setstate__({})

    def __getstate__(self) -> dict[str, object]:
        return {"_path": self._path, "_size": self._size, "_opened": self._opened}

    def __setstate__(self, state: dict[str, object]) -> None:
        vars(self).update(state)
        self._lock, self._is_full, self._has_warned = threading.Lock(), False, False
        self._connection: sqlite3.Connection | None = None
        self._used: set[bytes] = set()

    def _connect(self) -> sqlite3.Connection:
        # The bytes may have taken a key to fetch. SQLite gives its journal the file's own mode.
        self._path.touch(0o600)
        self._path.chmod(0o600)
        connection = sqlite3.connect(
            self._path, timeout=_PATIENCE_SECONDS, check_same_thread=False, isolation_level="IMMEDIATE"
        )
        self._close = weakref.finalize(self, connection.close)
        self._close.atexit = False
        connection.executescript(_SCHEMA)
        most = (self._size - min(self._size // _JOURNAL_SHARE, _MOST_JOURNAL_BYTES)) // _PAGE_BYTES
        # The file may have been filled under a larger limit.
        while connection.execute(f"PRAGMA max_page_count = {most}").fetchone()[0] > most and self._drop(connection):
            connection.executescript("PRAGMA incremental_vacuum")
        return connection

    def _drop(self, connection: sqlite3.Connection) -> bool:
        """Drop the object that was used longest ago, and tell whether any could be."""
        with connection:
            query = "SELECT name FROM objects WHERE used < ? ORDER BY used LIMIT 1"
            for found in connection.execute(query, [self._opened]).fetchall():
                connection.execute("DELETE FROM pieces WHERE name = ?", found)
                connection.execute("DELETE FROM objects WHERE name = ?", found)
                return True
        return False

    def _using(self, work: Callable[[sqlite3.Connection], T]) -> T | None:
        with self._lock:
            try:
                self._connection = self._connection or self._connect()
                return work(self._connection)
            except (sqlite3.Error, OSError) as error:
                problem = error
            if getattr(problem, "sqlite_errorname", "").startswith(("SQLITE_CORRUPT", "SQLITE_NOTADB")):
                self._close()
                self._connection, self._used = None, set()
                with contextlib.suppress(OSError):
                    self._path.unlink()
                    return None
            is_new, self._has_warned = not self._has_warned, True
        if is_new:
            warnings.warn(f"{self._path}: the cache cannot be used: {problem}. Check cache_dir=.", stacklevel=2)
        return None

    def _mark(self, connection: sqlite3.Connection, name: bytes) -> None:
        if name not in self._used:
            connection.execute("INSERT OR REPLACE INTO objects VALUES (?, ?)", [name, time.time()])

    def extents(self, name: bytes, start: int, stop: int) -> list[Extent]:
        """Return the stretches of an object that are kept, and that reach into a range."""
        query = f"SELECT start, stop {_REACHING}"
        return united(self._using(lambda own: own.execute(query, _reaching(name, start, stop)).fetchall()) or [])

    def read(self, name: bytes, start: int, stop: int) -> Bytes | None:
        """Return a range, or None unless all of it is kept and sound."""

        def select(connection: sqlite3.Connection) -> list[tuple[int, int, int, bytes]]:
            query = f"SELECT rowid, start, checksum, data {_REACHING}"
            if (
                pieces := connection.execute(query, _reaching(name, start, stop)).fetchall()
            ) and name not in self._used:
                with connection:
                    self._mark(connection, name)
                self._used.add(name)
            return pieces

        out, done = np.empty(stop - start, np.uint8), start
        for number, first, checksum, data in self._using(select) or ():
            if not isinstance(data, bytes) or _checksum(name, first, data) != checksum:
                self._using(lambda own: own.executescript(f"DELETE FROM pieces WHERE rowid = {int(number)}"))  # noqa: B023
            elif first <= done < (end := min(stop, first + len(data))):
                out[done - start : end - start] = np.frombuffer(data, np.uint8)[done - first : end - first]
                done = end
        return out if done == stop else None

    def write(self, name: bytes, start: int, data: Bytes) -> None:
        """Keep those of some bytes that are new, if there is room."""

        def insert(connection: sqlite3.Connection) -> None:
            while not self._is_full:
                try:
                    with connection:
                        self._mark(connection, name)
                        connection.executemany("INSERT OR IGNORE INTO pieces VALUES (?, ?, ?, ?, ?)", rows)
                except sqlite3.OperationalError as error:
                    if error.sqlite_errorname != "SQLITE_FULL":
                        raise
                    self._is_full = not self._drop(connection)
                else:
                    self._used.add(name)
                    return

        rows, done, stop = [], start, start + len(data)
        for first, last in [] if self._is_full else [*self.extents(name, start, stop), (stop, stop)]:
            for at in range(done, first, _PIECE_BYTES):
                piece = data[at - start : min(at + _PIECE_BYTES, first) - start]
                rows.append((name, at, at + len(piece), _checksum(name, at, piece), piece.data))
            done = last
        if rows:
            self._using(insert)
