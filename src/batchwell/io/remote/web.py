"""Makes requests of a web server through obstore, and takes its index pages for listings."""

from __future__ import annotations

import base64
import functools
import http.client
import urllib.error
import urllib.request
from collections.abc import Callable, Mapping
from html.parser import HTMLParser
from typing import Any
from urllib.parse import quote, unquote, urljoin

import numpy as np

from batchwell._native.arrays import Bytes
from batchwell.io.remote.buckets import NO_LENGTH, NO_RANGES, get_range, new_store, stamp_in, translated
from batchwell.io.remote.client import Client, Failed, Failure, Listed, failure_of
from batchwell.io.store import Stamp

# From a server that ignores Range, a file up to this size is fetched whole whenever a part of it is wanted.
MOST_WHOLE_BYTES = 16 << 20
_MOST_PAGE_BYTES = 256 << 20
# Each signed URL needs a store of its own, which holds connections.
_MOST_STORES = 32
_IS_A_PAGE = "this is a web page"


class _Links(HTMLParser):
    def __init__(self) -> None:
        super().__init__()
        self.links: list[str] = []

    def handle_starttag(self, tag: str, attributes: list[tuple[str, str | None]]) -> None:
        self.links += [value for name, value in attributes if (tag, name) == ("a", "href") and value]


def _with_advice(failure: Failed) -> Failed:
    if failure.kind is not Failure.DENIED:
        return failure
    fix = "If the URL is signed, it may have expired. A token goes in storage_options={'headers': {...}}"
    return Failed(Failure.DENIED, f"access is denied ({failure}). {fix}", failure.status)


class WebClient(Client):
    """This client reads the files of one host. `query_of` gives the query that goes with a path."""

    def __init__(self, origin: str, options: Mapping[str, Any], login: str, query_of: Callable[[str], str]) -> None:
        self._origin, self._query_of = origin, query_of
        settings = dict(options.get("client_options") or {})
        self._headers = {**settings.get("default_headers", {}), **options.get("headers", {})}
        if login:
            pair = unquote(login if ":" in login else f"{login}:")
            self._headers["Authorization"] = "Basic " + base64.b64encode(pair.encode()).decode()
        self._options = {"client_options": settings | {"default_headers": self._headers}}
        self._store = functools.lru_cache(_MOST_STORES)(self._new_store)

    def _new_store(self, query: str) -> Any:
        return new_store(f"{self._origin}/?{query}" if query else self._origin, self._options)

    def _get_whole(self, store: Any, path: str, start: int, stop: int) -> tuple[Stamp, Bytes]:
        answer = store.get(path)
        # A folder's address leads to its index page, which no server sends in parts.
        if answer.attributes.get("Content-Type", "").startswith("text/html"):
            raise Failed(Failure.ABSENT, _IS_A_PAGE)
        if (stamp := stamp_in(answer.meta)).size > MOST_WHOLE_BYTES:
            raise Failed(
                Failure.OTHER,
                f"the server ignores Range, so no part of these {stamp.size:,} bytes can be read alone; the limit for "
                f"such a file is {MOST_WHOLE_BYTES:,}. Download it, or serve it with nginx or another server that "
                "honours Range",
            )
        return stamp, np.frombuffer(answer.bytes(), np.uint8)[start:stop].copy()

    def get(self, path: str, start: int, stop: int, stamp: Stamp | None) -> tuple[Stamp, Bytes]:
        store = self._store(self._query_of(path))
        try:
            try:
                return get_range(store, path, start, stop, stamp)
            except Exception as error:
                if translated(error, self._options).status != NO_RANGES:
                    raise
            return self._get_whole(store, path, start, stop)
        except Failed:
            raise
        except Exception as error:
            failure = translated(error, self._options)
        if failure.status == NO_LENGTH and self._page(path) is not None:
            raise Failed(Failure.ABSENT, _IS_A_PAGE)
        raise _with_advice(failure)

    def _page(self, folder: str) -> str | None:
        """Return a folder's index page, if it has one. obstore cannot ask for it, nor read one of unknown length."""
        query = self._query_of(folder)
        request = urllib.request.Request(
            f"{self._origin}/{quote(folder)}{'/' * bool(folder)}{'?' * bool(query)}{query}"
        )
        for name, value in self._headers.items():
            request.add_unredirected_header(name, value)
        try:
            with urllib.request.urlopen(request, timeout=20) as answer:
                if answer.headers.get_content_type() != "text/html":
                    return None
                page: bytes = answer.read(_MOST_PAGE_BYTES)
                if not (answer.length or answer.read(1)):
                    return page.decode(errors="replace")
            failure = Failed(Failure.PASSING, "the index page was cut short, or is too long")
        except urllib.error.HTTPError as refusal:
            with refusal:
                failure = failure_of(refusal.code)
        except (OSError, http.client.HTTPException):
            failure = Failed(Failure.PASSING, "the connection failed, broke off or stalled")
        if failure.kind is Failure.PASSING:
            raise failure
        return None

    def list(self, folder: str, most_below: int = 0) -> list[Listed]:
        if most_below or (page := self._page(folder)) is None:
            raise Failed(Failure.UNLISTED, "the server has no index page for it")
        parser, base = _Links(), f"{self._origin}/{quote(folder)}".rstrip("/") + "/"
        parser.feed(page)
        urls = (unquote(urljoin(base, link)) for link in parser.links if not set(link) & set("?#"))
        names = (url.removeprefix(unquote(base)) for url in urls)
        return [(name, None) for name in dict.fromkeys(names) if name and "/" not in name.removesuffix("/")]
