"""Sends each request to the client of its origin, with the user's options and secrets, and counts it."""

from __future__ import annotations

import errno
import re
import threading
import time
from collections.abc import Callable, Mapping
from datetime import timedelta
from typing import Any, TypeVar
from urllib.parse import parse_qsl, quote, unquote

from batchwell._native.arrays import Bytes
from batchwell._native.hashing import digest
from batchwell._native.pickling import attributes_except
from batchwell._native.secrets import WITHHELD, may_pickle_secrets
from batchwell.errors import DataError
from batchwell.io.fetching import count_traffic
from batchwell.io.remote.buckets import BucketClient
from batchwell.io.remote.client import CHANGED, Client, Listed, Outage
from batchwell.io.remote.credentials import CLOUDS
from batchwell.io.remote.file_systems import FileSystemClient, HubClient
from batchwell.io.remote.retries import Interrupted, Retry, RetryConfig, retrying
from batchwell.io.remote.web import WebClient
from batchwell.io.store import Stamp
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
_ENTRIES_PER_PAGE = 1000
# For this long after a request has used up its retries, those to the same origin get none. Readers look again at what
# failed, to find the row, and each look would otherwise take as long.
_FAIL_FAST_SECONDS = 5.0


def _nearest(known: Mapping[str, str], url: str) -> str:
    """Return the URL itself or the nearest folder above it that is `known`, or else nothing."""
    while url and url not in known:
        url = url.rpartition("/")[0]
    return url


def _with_durations(client_options: Mapping[str, Any]) -> dict[str, Any]:
    """Return the options with each timeout that is a number of seconds as a timedelta, which obstore asks for."""
    return {
        name: timedelta(seconds=value) if name.endswith("timeout") and isinstance(value, int | float) else value
        for name, value in client_options.items()
    }


class Service:
    """Makes the requests of one call of `open`, and alone holds its secrets. It runs on the pool's threads."""

    def __init__(self, storage_options: Mapping[str, Any]) -> None:
        self._options = dict(storage_options)
        self._retries = RetryConfig.of(self._options.pop("retry_config", None) or {})
        if isinstance(client_options := self._options.get("client_options"), Mapping):
            self._options["client_options"] = _with_durations(client_options)
        self._logins: dict[str, str] = {}
        self._queries: dict[str, str] = {}
        # URLs and folders as the user escaped them, since `%2F` is no slash and a signature covers the text.
        self._typed: dict[str, str] = {}
        self._hub_commits: dict[str, str] = {}
        self._lacks_secrets = False
        self.__setstate__({})

    def __getstate__(self) -> dict[str, object]:
        state = attributes_except(self, "_clients", "_lock")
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
        self._fail_fast_until: dict[str, float] = {}
        # The message of the latest request that used up its retries.
        self.outage: str | None = None

    def admit(self, url: str) -> str:
        """Keep the secrets of a URL that the user gave, and return it without them."""
        address = Address.of(url)
        name = normalised(address.name)
        if address.query and not is_web(name):
            raise ValueError(f"{name}: only an http(s) URL takes a query. Pass a token in storage_options=.")
        if address.login:
            self._logins[divided(name)[0]] = address.login
        if is_web(name):
            # The query of a pattern goes with all that lies in the folder where the pattern starts.
            start = re.sub(r"/[^/]*[*{].*", "", name)
            if self._queries.get(start, address.query) != address.query:
                raise ValueError(f"{name}: two URLs differ only in their queries. Open each, and use batchwell.concat.")
            if address.query or start == name:
                self._queries[start] = address.query
            typed_start = re.sub(r"(?i)(/|%2F)(?:(?!%2F)[^/])*[*{].*", r"\1", address.typed)
            if quote(typed_start, "/:") != typed_start:
                self._typed[normalised(unquote(typed_start))] = typed_start
        return name

    def _check_secrets(self, url: str) -> None:
        if self._lacks_secrets:
            raise DataError(f"{url}: {WITHHELD}.")

    def _query_of(self, url: str) -> str:
        return self._queries.get(_nearest(self._queries, url), "")

    def _whole_url(self, url: str) -> str:
        """Return what to ask a web server for."""
        start = _nearest(self._typed, url) or divided(url)[0]
        typed = self._typed.get(start, start)
        rest = quote(url[len(start) :])
        query = self._query_of(url)
        address = typed + (rest[1:] if typed.upper().endswith(("/", "%2F")) else rest)
        return f"{address}?{query}" if query else address

    def identity(self, url: str) -> str:
        """Return text that tells this object from any other, and has no secret."""
        self._check_secrets(url)
        arguments = parse_qsl(self._query_of(url), keep_blank_values=True)
        signing = "|".join(_SIGNING[name.lower()] for name, _ in arguments if name.lower() in _SIGNING)
        choosing = [(name, value) for name, value in arguments if not re.fullmatch(signing, name.lower())]
        return f"{url} {digest(repr(choosing))}" if choosing else url

    def _new_client(self, origin: str) -> Client:
        scheme = origin.partition(":")[0]
        login = self._logins.get(origin, "")
        if scheme in CLOUDS and login:
            raise DataError("a bucket's URL takes no login. Pass the keys in storage_options=")
        if scheme in CLOUDS:
            return BucketClient(origin.replace("gcs://", "gs://"), self._options)
        if is_web(origin):
            return WebClient(origin, self._options, login, lambda path: self._whole_url(f"{origin}/{path}"))
        if scheme == "hf":
            return HubClient(origin, self._options, self._hub_commits)
        return FileSystemClient(origin, self._options, login)

    def _request(self, url: str, request: Callable[[Client, str, Retry], T]) -> T:
        """Call `request` with the URL's client and path, and name the URL in any error."""
        self._check_secrets(url)
        origin, path = divided(url)

        def attempt(retry: Retry) -> T:
            with self._lock:
                if origin not in self._clients:
                    self._clients[origin] = self._new_client(origin)
            count_traffic(1, 0)
            return request(self._clients[origin], path, retry)

        fails_fast = time.monotonic() < self._fail_fast_until.get(origin, 0.0)
        fault: Exception
        try:
            result = retrying(attempt, self._retries._replace(max_retries=0) if fails_fast else self._retries)
        except FileNotFoundError:
            fault = FileNotFoundError(errno.ENOENT, "there is no such object", url)
        except Outage as error:
            self._fail_fast_until[origin] = time.monotonic() + _FAIL_FAST_SECONDS
            fix = "Check the network and the service; storage_options={'retry_config': ...} allows more tries"
            self.outage = f"{url}: {error}. {fix}."
            fault = DataError(self.outage)
        except DataError as error:
            fault = type(error)(f"{url}: {error}.")
        else:
            self._fail_fast_until.pop(origin, None)
            return result
        # Out here it has no context, in which a library's error may quote a secret.
        raise fault

    def get(self, url: str, start: int, stop: int, stamp: Stamp | None) -> tuple[Stamp, Bytes]:
        """Return an object's stamp and a range of it. Raise DataError unless it has `stamp`, if that is given."""

        def request(client: Client, path: str, retry: Retry) -> tuple[Stamp, Bytes]:
            present, data = client.get(path, start, stop, stamp, retry)
            count_traffic(0, len(data))
            # Not every server heeds If-Match.
            if stamp and present != stamp:
                raise DataError(CHANGED)
            if len(data) != min(stop, present.size) - start:
                raise Interrupted("the answer was cut short")
            return present, data

        try:
            return self._request(url, request)
        except FileNotFoundError:
            if stamp is None:
                raise
        raise DataError(f"{url}: the object was removed after it was opened. Restore it, or open the data again.")

    def list(self, url: str, most_below: int = 0) -> Listed:
        """Do `Client.list`. A folder that does not exist is empty."""
        try:
            listed = self._request(url, lambda client, path, retry: client.list(path, most_below, retry))
        except FileNotFoundError:
            return {}
        count_traffic(max(0, len(listed) - 1) // _ENTRIES_PER_PAGE, 0)
        return listed
