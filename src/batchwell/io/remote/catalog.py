"""Remembers which objects exist, and their stamps, as each was when it was first listed or met."""

from __future__ import annotations

import contextlib
import errno
import functools
import itertools
import posixpath
from collections.abc import Callable, Iterable, Iterator, Sequence

import numpy as np

from batchwell._native.arrays import Bytes
from batchwell.io.remote import requests
from batchwell.io.remote.client import Listed
from batchwell.io.remote.requests import Task
from batchwell.io.remote.service import Service
from batchwell.io.store import Denied, Stamp, Unlisted
from batchwell.io.urls import divided

# Once two folders of one parent have been listed, this many of the others are listed ahead.
_LISTED_AHEAD = 64
_UNKNOWN = -1


class _Listing:
    """A listing keeps its entries in arrays, which for a million images take a fifth of what objects would."""

    def __init__(self, listed: Iterable[Listed]) -> None:
        stamps = dict(listed)
        self.folders = sorted(name[:-1] for name in stamps if name.endswith("/"))
        # Some tools mark a folder with an empty object of the same name.
        files = sorted(
            (name.encode(), one) for name, one in stamps.items() if not (name[-1] == "/" or f"{name}/" in stamps)
        )
        self._names = np.array([name for name, _ in files], bytes)
        self._sizes = np.array([one.size if one else _UNKNOWN for _, one in files], np.int64)
        self._tags = np.array(
            [str(one.version[0]).encode() if one and len(one.version) == 1 else b"" for _, one in files], bytes
        )
        self._others = {name: one for name, one in files if one and len(one.version) != 1}

    def __len__(self) -> int:
        return len(self._names) + len(self.folders)

    def files(self) -> Iterator[str]:
        return map(bytes.decode, self._names.tolist())

    def find(self, name: str) -> Stamp | bool:
        """Return a file's stamp or, if the listing has none, whether there is such a file."""
        place = int(self._names.searchsorted(key := name.encode(errors="replace")))
        if place == len(self._names) or self._names[place] != key:
            return False
        size = int(self._sizes[place])
        return size == _UNKNOWN or self._others.get(key) or Stamp(size, (self._tags[place].decode(),))


class Catalog:
    """A catalog answers from its listings where it can, and otherwise asks for an object's first bytes."""

    def __init__(self, service: Service) -> None:
        self._service = service
        self._listings: dict[str, _Listing] = {}
        # These have all the files below a folder, at any depth.
        self._trees: dict[str, _Listing] = {}
        self._met: dict[str, Stamp | None] = {}
        self._refusals: dict[str, Unlisted] = {}
        self._coming: dict[str, Task[_Listing]] = {}
        self._unlisted_children: dict[str, Iterator[str] | None] = {}

    def __getstate__(self) -> dict[str, object]:
        return vars(self) | {"_coming": {}, "_unlisted_children": {}}

    def known(self, url: str) -> Stamp | bool | None:
        """Return a file's stamp, or else whether it exists, or None if only a request can tell."""
        if url in self._met:
            return self._met[url] or False
        if not divided(url)[1]:
            return False
        folder, _, name = url.rpartition("/")
        if (listing := self._listings.get(folder)) is not None:
            found = listing.find(name)
            # Index pages leave out the names that start with a dot.
            return None if found is False and name[0] == "." and url.startswith("http") else found
        while self._trees and "/" in folder:
            if (listing := self._trees.get(folder)) is not None:
                return listing.find(url[len(folder) + 1 :])
            folder = folder.rpartition("/")[0]
        return None

    def _meet(self, url: str, size: int, is_wanted: Callable[[], object]) -> tuple[Stamp, Bytes] | None:
        # Unlike HEAD, a GET works with a signed URL, and its answer says why it was refused.
        try:
            found = self._service.get(url, 0, max(1, size), None, is_wanted)
        except FileNotFoundError:
            found = None
        # Some tools mark a folder with an empty object of the same name.
        with contextlib.suppress(Denied, Unlisted):
            if found and not found[0].size and self._service.list(url, 0, is_wanted):
                found = None
        return found if self._met.setdefault(url, found and found[0]) == (found and found[0]) else None

    def meet(self, urls: Sequence[str], size: int) -> Iterator[tuple[str, Stamp, Bytes]]:
        """Ask at once for the stamps that are not known. Yield the first `size` bytes that come with each."""
        unknown = [url for url in dict.fromkeys(urls) if self.known(url) in (None, True)]
        tasks = [requests.start(Task(functools.partial(self._meet, url, size)), True) for url in unknown]
        for url, task in zip(unknown, tasks, strict=True):
            if found := task.result():
                yield url, *found

    def stamp(self, url: str) -> Stamp:
        """Return the stamp of a file that `meet` has been asked about, or raise FileNotFoundError."""
        if not isinstance(found := self.known(url), Stamp):
            raise FileNotFoundError(errno.ENOENT, "there is no such object", url)
        return found

    def _start_listing(self, url: str, most_below: int = 0) -> Task[_Listing]:
        service = self._service
        return requests.start(Task(lambda is_wanted: _Listing(service.list(url, most_below, is_wanted))), True)

    def _list_ahead(self, parent: str) -> None:
        if (listing := self._listings.get(parent)) is None or parent not in self._unlisted_children:
            self._unlisted_children[parent] = None
            return
        children = self._unlisted_children[parent] = self._unlisted_children[parent] or iter(listing.folders)
        for name in itertools.islice(children, _LISTED_AHEAD):
            if (url := posixpath.join(parent, name)) not in self._listings and url not in self._coming:
                self._coming[url] = self._start_listing(url)

    def listing(self, url: str) -> _Listing:
        """Return what lies directly in a folder, which is nothing if there is none. Raise Unlisted if none can tell."""
        if url in self._refusals:
            raise Unlisted(*self._refusals[url].args)
        if url not in self._listings:
            parent, _, name = url.rpartition("/")
            if parent in self._listings and name[:1] != "." and name not in self._listings[parent].folders:
                return _Listing(())
            if url not in self._coming:
                self._coming[url] = self._start_listing(url)
            self._list_ahead(parent)
            try:
                self._listings.setdefault(url, (self._coming.pop(url, None) or self._start_listing(url)).result())
            except Denied as error:
                self._refusals[url] = Unlisted(f"{error} Without the right to list a folder, name its files.")
                return self.listing(url)
            except Unlisted:
                self._refusals[url] = Unlisted(
                    f"{url}: the server has no such file, and no index page for a folder of that name. Check the URL. "
                    "Where folders cannot be listed, name the files: in a list, or as in shard-{000..127}.tar."
                )
                return self.listing(url)
        return self._listings[url]

    def list_below(self, url: str, most: int) -> None:
        """Learn all the files below a folder, if it can be listed and has no more than `most`."""
        try:
            self._trees.setdefault(url, self._start_listing(url, most).result())
        except (Denied, Unlisted):
            return

    def stop_listing_ahead(self) -> None:
        self._coming, self._unlisted_children = {}, {}
