"""Remembers which objects exist, and their stamps, as each was when it was first listed or asked for."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Iterator, Sequence

import numpy as np

from batchwell._native.arrays import Bytes
from batchwell.io.remote.client import Listed
from batchwell.io.remote.pool import Task, submit
from batchwell.io.remote.service import Service
from batchwell.io.store import Denied, Stamp, Unlisted
from batchwell.io.urls import divided, is_web

# Once two folders of one parent have been listed, this many of the others are listed ahead.
_LISTED_AHEAD = 64


class Listing:
    """The entries of a folder. They lie in arrays, which for a million images take a fifth of what objects would."""

    def __init__(self, listed: Listed) -> None:
        self.folders = sorted(name[:-1] for name in listed if name.endswith("/"))
        # Some tools mark a folder with an empty object of the same name.
        names = sorted(name for name in listed if not name.endswith("/") and f"{name}/" not in listed)
        stamps = [listed[name] or Stamp(-1, ()) for name in names]
        self._names = np.array([name.encode() for name in names], bytes)
        self._sizes = np.array([stamp.size for stamp in stamps], np.int64)
        self._versions = np.array(["".join(map(str, stamp.version)).encode() for stamp in stamps], bytes)

    def __len__(self) -> int:
        return len(self._names) + len(self.folders)

    def files(self) -> Iterator[str]:
        return map(bytes.decode, self._names.tolist())

    def find(self, name: str) -> Stamp | bool:
        """Return a file's stamp or, if the listing has none, whether there is such a file."""
        place = int(self._names.searchsorted(key := name.encode(errors="replace")))
        if place == len(self._names) or self._names[place] != key:
            return False
        size, version = int(self._sizes[place]), self._versions[place].decode()
        return True if size < 0 else Stamp(size, (version,) if version else ())


class Catalog:
    """Answers from its listings where it can, and otherwise asks for an object's first bytes."""

    def __init__(self, service: Service) -> None:
        self._service = service
        # By folder: what lies directly in it, all the files at any depth below it, and why it cannot be listed.
        self._listings: dict[str, Listing] = {}
        self._trees: dict[str, Listing] = {}
        self._refusals: dict[str, str] = {}
        self._probed: dict[str, Stamp | bool] = {}
        self.stop_listing_ahead()

    def stop_listing_ahead(self) -> None:
        self._coming: dict[str, Task[Listing]] = {}
        self._unlisted_children: dict[str, Iterator[str]] = {}

    def __getstate__(self) -> dict[str, object]:
        return vars(self) | {"_coming": {}, "_unlisted_children": {}}

    def known(self, url: str) -> Stamp | bool | None:
        """Return a file's stamp, or else whether it exists, or None if only a request can tell."""
        if url in self._probed:
            return self._probed[url]
        if not divided(url)[1]:
            return False
        folder, _, name = url.rpartition("/")
        if (listing := self._listings.get(folder)) is not None:
            # Index pages leave out the names that start with a dot.
            return listing.find(name) or (None if name[0] == "." and is_web(url) else False)
        while self._trees and "/" in folder:
            if (listing := self._trees.get(folder)) is not None:
                return listing.find(url[len(folder) + 1 :])
            folder = folder.rpartition("/")[0]
        return None

    def _probe(self, url: str, size: int) -> Bytes | None:
        # Unlike HEAD, a GET works with a signed URL, and its answer says why it was refused.
        try:
            stamp, data = self._service.get(url, 0, max(1, size), None)
        except FileNotFoundError:
            self._probed.setdefault(url, False)
            return None
        # Some tools mark a folder with an empty object of the same name.
        with contextlib.suppress(Denied, Unlisted):
            if not stamp.size and self._service.list(url):
                self._probed.setdefault(url, False)
        # Another thread may have seen another version first.
        return data if self._probed.setdefault(url, stamp) == stamp else None

    def probe(self, urls: Sequence[str], size: int) -> Iterator[tuple[str, Bytes | None]]:
        """Ask at once for the stamps that are not known. Yield the first `size` bytes that come with each."""
        unknown = [url for url in dict.fromkeys(urls) if self.known(url) in (None, True)]
        tasks = [submit(url, Task(self._probe, url, size)) for url in unknown]
        return zip(unknown, map(Task.result, tasks), strict=True)

    def _start_listing(self, url: str, most_below: int = 0) -> Task[Listing]:
        service = self._service
        return submit(url, Task(lambda: Listing(service.list(url, most_below))))

    def _list_ahead(self, parent: str) -> None:
        """List some more of a folder's children, unless only one has been asked for so far."""
        if parent not in self._unlisted_children:
            self._unlisted_children[parent] = iter(self._listings[parent].folders)
            return
        for name in itertools.islice(self._unlisted_children[parent], _LISTED_AHEAD):
            if (url := f"{parent}/{name}") not in self._listings and url not in self._coming:
                self._coming[url] = self._start_listing(url)

    def _list(self, url: str) -> None:
        parent = url.rpartition("/")[0]
        task = self._coming[url] = self._coming.get(url) or self._start_listing(url)
        if parent in self._listings:
            self._list_ahead(parent)
        try:
            self._listings.setdefault(url, task.result())
        except Denied as error:
            self._refusals[url] = f"{error} Without the right to list a folder, name its files."
        except Unlisted:
            self._refusals[url] = (
                f"{url}: the server has no such file, and no index page for a folder of that name. Check the URL. "
                "Where folders cannot be listed, name the files: in a list, or as in shard-{000..127}.tar."
            )
        finally:
            self._coming.pop(url, None)

    def listing(self, url: str) -> Listing:
        """Return what lies directly in a folder, which is nothing if there is none. Raise Unlisted if none can tell."""
        if url not in self._listings and url not in self._refusals:
            parent, _, name = url.rpartition("/")
            if parent in self._listings and name[:1] != "." and name not in self._listings[parent].folders:
                return Listing({})
            self._list(url)
        if url in self._refusals:
            raise Unlisted(self._refusals[url])
        return self._listings[url]

    def list_below(self, url: str, most: int) -> None:
        """Learn all the files below a folder, if it can be listed and has no more than `most`."""
        with contextlib.suppress(Denied, Unlisted):
            self._trees.setdefault(url, self._start_listing(url, most).result())
