"""Checks the arguments of `open` that are about URLs, and gives a call of `open` its store for them."""

from __future__ import annotations

import contextlib
import os
import re
import threading
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from batchwell.errors import DataError, parse_bytes
from batchwell.io.paths import reaching
from batchwell.io.urls import is_url

if TYPE_CHECKING:
    from batchwell.io.remote.store import RemoteStore

_USUAL_CACHE_SIZE, _SMALLEST_CACHE = "20GiB", 1 << 20


class RemoteAccess:
    """The options for URLs. It makes their store only when a URL is met, so that local data imports none of it."""

    def __init__(self, storage_options: object = None, cache_dir: object = None, cache_size: Any = None) -> None:
        if not isinstance(storage_options, Mapping | None):
            raise TypeError(f"storage_options must be a mapping, not a {type(storage_options).__name__}.")
        if not isinstance(cache_dir, str | os.PathLike | None) or is_url(cache_dir):
            raise TypeError("cache_dir must be the path of a folder on a local disk.")
        if cache_size is not None and cache_dir is None:
            raise ValueError("cache_size limits what is kept in cache_dir. Pass that too.")
        self._size = parse_bytes("cache_size", _USUAL_CACHE_SIZE if cache_size is None else cache_size, _SMALLEST_CACHE)
        self._options = storage_options or {}
        self._folder = cache_dir and Path(cache_dir).expanduser().absolute()
        if self._folder and self._folder.is_file():
            raise ValueError(f"cache_dir must be a folder, but {self._folder} is a file.")
        self._lock = threading.Lock()
        self._store: RemoteStore | None = None

    def store(self) -> RemoteStore:
        """Return the store of URLs, which the first call makes."""
        with self._lock:
            self._store = self._store or self._new_store()
            return self._store

    def _new_store(self) -> RemoteStore:
        from batchwell.io.remote.client import library

        # These modules subclass their libraries, so a missing one is named before they are imported.
        library("urllib3")
        from batchwell.io.remote.store import RemoteStore

        if not self._folder:
            return RemoteStore(self._options, None)
        library("diskcache")
        from batchwell.io.remote.disk_cache import DiskCache

        return RemoteStore(self._options, DiskCache(self._folder, self._size))

    def admitted(self, value: Any) -> Any:
        """Return a source or a path with each URL in it bare. The store keeps their logins and queries."""
        if isinstance(value, list | tuple):
            return list(map(self.admitted, value))
        if type(value) is dict:
            return {name: self.admitted(item) if is_url(item) else item for name, item in value.items()}
        if isinstance(value, Path) and re.match(r"[a-z][a-z0-9]+:/[^/]", str(value)) and not value.exists():
            raise TypeError("A Path cannot hold a URL, since it drops a slash. Pass the URL as a str.")
        if not is_url(value):
            return value
        if str(value).lower().startswith("file://"):
            from urllib.request import url2pathname

            return url2pathname(str(value)[len("file://") :].removeprefix("localhost"))
        return self.store().service.admit(str(value))

    @contextlib.contextmanager
    def opening(self) -> Iterator[None]:
        """Let the block read URLs. If a request fails for good, so does the block."""
        try:
            with reaching(self.store):
                yield
        except (ValueError, OSError):
            if not (self._store and self._store.service.outage):
                raise
        finally:
            if self._store:
                self._store.settle()
        # Formats pass over a file that they cannot read, and would take the data for something else.
        if self._store and self._store.service.outage:
            raise DataError(self._store.service.outage)
