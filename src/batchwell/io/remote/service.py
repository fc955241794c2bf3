"""Sends each request to the client of its origin, with the user's options and secrets, and counts it."""

from __future__ import annotations

import errno
import re
import threading
from collections.abc import Callable, Mapping
from typing import Any, TypeVar
from urllib.parse import parse_qsl

from batchwell._native.arrays import Bytes
from batchwell._native.hashing import digest
from batchwell.errors import DataError
from batchwell.io.fetching import Traffic, count_traffic
from batchwell.io.remote.buckets import BucketClient
from batchwell.io.remote.client import CHANGED, Client, Failed, Failure, Listed
from batchwell.io.remote.credentials import CLOUDS
from batchwell.io.remote.file_systems import FileSystemClient, HubClient
from batchwell.io.remote.requests import Retries
from batchwell.io.remote.web import WebClient
from batchwell.io.store import Denied, Stamp, Unlisted
from batchwell.io.urls import Address, divided, is_web, normalised

T = TypeVar("T")

# These arguments of a query only grant access. Any other may choose the file.
_SIGNING = re.compile(
    "x-amz-.*|x-goog-.*|s[a-z]{1,4}|.*(signature|token|accesskeyid|accessid)|expires|policy|key-pair-id"
)
_PAGE_ENTRIES = 1000


class Service:
    """A service makes the requests of one call of `open`. Its methods block, and run on the pool's threads."""

    def __init__(self, options: Mapping[str, Any]) -> None:
        self._options, self._retries = dict(options), Retries.of(options.get("retry_config") or {})
        self._logins: dict[str, str] = {}
        self._queries: dict[str, str] = {}
        self._pins: dict[str, str] = {}
        self.traffic = Traffic()
        self.__setstate__({})

    def __getstate__(self) -> dict[str, object]:
        return {name: value for name, value in vars(self).items() if name not in ("_clients", "_lock")}

    def __setstate__(self, state: dict[str, object]) -> None:
        vars(self).update(state)
        self._clients: dict[str, Client] = {}
        self._lock = threading.Lock()
        # This is the message of the latest request that used up its retries.
        self.outage: str | None = None

    def admit(self, url: str) -> str:
        """Keep the secrets of a URL that the user gave, and return it without them."""
        address = Address.of(url)
        name = normalised(address.name)
        origin = divided(name)[0]
        if address.query and not is_web(name):
            raise ValueError(f"{name}: only an http(s) URL takes a query. Pass a token in storage_options=.")
        if address.login:
            self._logins[origin] = address.login
        if is_web(name):
            # The query of a pattern goes with all that lies in the folder where the pattern starts.
            start = re.sub(r"/[^/]*[*{].*", "", name)
            if self._queries.get(start, address.query) != address.query:
                raise ValueError(f"{name}: two URLs differ only in their queries. Open each, and use batchwell.concat.")
            if address.query or start == name:
                self._queries[start] = address.query
        return name

    def _query_of(self, url: str) -> str:
        while url not in self._queries and "/" in url:
            url = url.rpartition("/")[0]
        return self._queries.get(url, "")

    def identity(self, url: str) -> str:
        """Return text that tells this object from any other, and has no secret."""
        choosing = [pair for pair in parse_qsl(self._query_of(url), True) if not _SIGNING.fullmatch(pair[0].lower())]
        return f"{url} {digest(repr(choosing))}" if choosing else url

    def _client(self, origin: str) -> Client:
        with self._lock:
            if origin not in self._clients:
                scheme, login = origin.partition(":")[0], self._logins.get(origin, "")
                options = {name: value for name, value in self._options.items() if name != "retry_config"}
                if scheme in CLOUDS and login:
                    raise Failed(Failure.OTHER, "a bucket's URL takes no login. Pass the keys in storage_options=")
                if scheme in CLOUDS:
                    client: Client = BucketClient(origin.replace("gcs://", "gs://"), options)
                elif is_web(origin):
                    client = WebClient(origin, options, login, lambda path: self._query_of(f"{origin}/{path}"))
                elif scheme == "hf":
                    client = HubClient(origin, options, self._pins)
                else:
                    client = FileSystemClient(origin, options, login)
                self._clients[origin] = client
            return self._clients[origin]

    def _count(self, requests: int, size: int) -> None:
        self.traffic.add(requests, size)
        count_traffic(requests, size)

    def _request(self, url: str, request: Callable[[Client, str], T], is_wanted: Callable[[], object]) -> T:
        origin, path = divided(url)

        def attempt() -> T:
            client = self._client(origin)
            self._count(1, 0)
            return request(client, path)

        try:
            return self._retries.run(origin, attempt, is_wanted)
        except Failed as failure:
            kind, message = failure.kind, f"{url}: {failure}."
        if kind is Failure.ABSENT:
            raise FileNotFoundError(errno.ENOENT, "there is no such object", url)
        if kind is Failure.PASSING:
            self.outage = message
        raise {Failure.DENIED: Denied, Failure.UNLISTED: Unlisted}.get(kind, DataError)(message)

    def get(
        self, url: str, start: int, stop: int, stamp: Stamp | None, is_wanted: Callable[[], object]
    ) -> tuple[Stamp, Bytes]:
        """Return an object's stamp and a range of it. Raise DataError unless it has `stamp`, if that is given."""

        def request(client: Client, path: str) -> tuple[Stamp, Bytes]:
            found, data = client.get(path, start, stop, stamp)
            self._count(0, len(data))
            # Not every server heeds If-Match.
            if stamp and found != stamp:
                raise Failed(Failure.OTHER, CHANGED)
            if len(data) != min(stop, found.size) - start:
                raise Failed(Failure.PASSING, "the answer was cut short")
            return found, data

        try:
            return self._request(url, request, is_wanted)
        except FileNotFoundError:
            if stamp is None:
                raise
        raise DataError(f"{url}: the object was removed after it was opened. Restore it, or open the data again.")

    def list(self, url: str, most_below: int, is_wanted: Callable[[], object]) -> list[Listed]:
        """Do `Client.list`. A folder that does not exist is empty."""
        try:
            found = self._request(url, lambda client, path: client.list(path, most_below), is_wanted)
        except FileNotFoundError:
            return []
        self._count(max(0, len(found) - 1) // _PAGE_ENTRIES, 0)
        return found
