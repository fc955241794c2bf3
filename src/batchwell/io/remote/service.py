"""Sends each request to the client of its origin, with the user's options and secrets, and counts it."""

from __future__ import annotations

import errno
import re
import threading
from collections.abc import Callable, Mapping
from typing import Any, TypeVar
from urllib.parse import parse_qsl, quote, unquote

from batchwell._native.arrays import Bytes
from batchwell._native.hashing import digest
from batchwell._native.secrets import WITHHELD, may_pickle_secrets
from batchwell.errors import DataError
from batchwell.io.fetching import Traffic, count_traffic
from batchwell.io.remote.buckets import BucketClient
from batchwell.io.remote.client import CHANGED, Client, Failed, Failure, Listed
from batchwell.io.remote.credentials import CLOUDS
from batchwell.io.remote.file_systems import FileSystemClient, HubClient
from batchwell.io.remote.requests import Retries
from batchwell.io.remote.web import WebClient
from batchwell.io.store import Denied, Stamp, Unlisted
from batchwell.io.urls import Address, divided, has_secrets, is_web, normalised

T = TypeVar("T")

# By an argument that marks a cloud's signature, the arguments that only grant access. Any other may choose the file.
_SIGNING = {
    "x-amz-signature": "x-amz-.*",
    "x-goog-signature": "x-goog-.*",
    "sv": "sig|s[vsrpeti]|srt|sip|spr|sdd|ses|sk(oid|tid|[tesv])|s[au]oid|scid",
    **dict.fromkeys(
        ("awsaccesskeyid", "googleaccessid", "key-pair-id"),
        "awsaccesskeyid|googleaccessid|key-pair-id|signature|expires|policy|x-amz-security-token",
    ),
}
_PAGE_ENTRIES = 1000


def _nearest(known: Mapping[str, str], url: str) -> str:
    """Return the URL itself or the nearest folder above it that is `known`, or else nothing."""
    while url and url not in known:
        url = url.rpartition("/")[0]
    return url


class Service:
    """A service makes the requests of one call of `open`. Its methods block, and run on the pool's threads."""

    def __init__(self, options: Mapping[str, Any]) -> None:
        self._options, self._retries = dict(options), Retries.of(options.get("retry_config") or {})
        self._logins: dict[str, str] = {}
        self._queries: dict[str, str] = {}
        # These are URLs and folders as the user escaped them, since `%2F` is no slash and a signature covers the text.
        self._typed: dict[str, str] = {}
        self._pins: dict[str, str] = {}
        self._lacks_secrets = False
        self.traffic = Traffic()
        self.__setstate__({})

    def __getstate__(self) -> dict[str, object]:
        state = {name: value for name, value in vars(self).items() if name not in ("_clients", "_lock")}
        is_secret = self._logins or any(self._queries.values()) or has_secrets({"storage_options": self._options})
        if is_secret and not may_pickle_secrets():
            state |= {"_options": {}, "_logins": {}, "_queries": {}, "_lacks_secrets": True}
        return state

    def __deepcopy__(self, memo: object) -> Service:
        return self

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
            typed = re.match(r"(?i)(.*?(?:/|%2F))(?:(?!%2F)[^/])*[*{]|.*", address.typed)
            assert typed is not None
            if "%" in typed[0] or quote(typed[0], "/:") != typed[0]:
                self._typed[normalised(unquote(typed[1] or typed[0]))] = typed[1] or typed[0]
        return name

    def _query_of(self, url: str) -> str:
        if self._lacks_secrets:
            raise DataError(f"{url}: {WITHHELD}.")
        return self._queries.get(_nearest(self._queries, url), "")

    def _whole_url(self, url: str) -> str:
        """Return what to ask a web server for."""
        start = _nearest(self._typed, url) or divided(url)[0]
        typed, rest, query = self._typed.get(start, start), quote(url[len(start) :]), self._query_of(url)
        return typed + (rest[1:] if typed.upper().endswith(("/", "%2F")) else rest) + "?" * bool(query) + query

    def identity(self, url: str) -> str:
        """Return text that tells this object from any other, and has no secret."""
        pairs = parse_qsl(self._query_of(url), keep_blank_values=True)
        signing = "|".join(_SIGNING[name.lower()] for name, _ in pairs if name.lower() in _SIGNING)
        choosing = [pair for pair in pairs if not re.fullmatch(signing, pair[0].lower())]
        return f"{url} {digest(repr(choosing))}" if choosing else url

    def _client(self, origin: str) -> Client:
        if self._lacks_secrets:
            raise Failed(Failure.OTHER, WITHHELD)
        with self._lock:
            if origin not in self._clients:
                scheme, login = origin.partition(":")[0], self._logins.get(origin, "")
                options = {name: value for name, value in self._options.items() if name != "retry_config"}
                if scheme in CLOUDS and login:
                    raise Failed(Failure.OTHER, "a bucket's URL takes no login. Pass the keys in storage_options=")
                if scheme in CLOUDS:
                    client: Client = BucketClient(origin.replace("gcs://", "gs://"), options)
                elif is_web(origin):
                    client = WebClient(origin, options, login, lambda path: self._whole_url(f"{origin}/{path}"))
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
