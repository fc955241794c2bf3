"""Reads S3, Google Cloud Storage and Azure through obstore, which signs, retries and keeps the connections."""

from __future__ import annotations

import contextlib
import posixpath
import re
import threading
import urllib.request
from collections.abc import Callable, Mapping
from typing import Any, TypeVar
from urllib.parse import urlsplit

import numpy as np

from batchwell._native.arrays import Bytes
from batchwell.errors import DataError
from batchwell.io.remote.client import (
    BROKEN,
    NO_BYTES,
    UNTRUSTED,
    Client,
    Listed,
    Outage,
    library,
    redacted,
    stamp_of,
    status_error,
    strong_etag,
)
from batchwell.io.remote.connections import Connections
from batchwell.io.remote.credentials import Options, boto3_client, endpoint_of, has_loose_secret, identities
from batchwell.io.remote.retries import Interrupted, Retry, RetryConfig
from batchwell.io.store import Denied, Stamp, Unlisted
from batchwell.io.urls import is_web

T = TypeVar("T")

# A request fails when nothing arrives for a while. obstore's own limit is on the whole body, which a slow line exceeds.
_TIMEOUTS = {"read_timeout": "20s", "timeout": "10m"}
_NO_RETRIES = RetryConfig(max_retries=0)
# Most machines have no identity, and should not take minutes to say so.
_BRIEF_RETRIES = RetryConfig(max_retries=4, retry_timeout=10, init_backoff=0.02, max_backoff=0.2)

# A proxy at which nothing can listen.
_DEAD_END = "127.0.0.1:0"

_LEADS_AWAY = (
    "the endpoint redirects to another host, which would be sent your token or headers. If you trust that host, name "
    "it in storage_options={'client_options': {'proxy_excludes': HOST}}"
)
_NO_CREDENTIALS = "no credentials could be had from the machine's identity or role"
_WRONG_REGION = "the bucket is in another region. Name it, as in storage_options={'region': 'eu-west-1'}"
_ODD_KEY = "a key there has `//` or a control character, which cannot be read. Rename it, or name the files"
_NO_RANGES = (
    "the server will not send a part of it, as Google does not for an object with `Content-Encoding: gzip`. Download "
    "it, or upload it again without that encoding"
)
# Only the text of obstore's errors has the details. The first pattern that matches counts.
_MEANINGS = [
    (r"token request|/latest/(api/token|meta-data)|/v[12]/credentials|Action=AssumeRole", Outage, _NO_CREDENTIALS),
    ("get-access-token|azure cli", Outage, _NO_CREDENTIALS),
    ("redirect without LOCATION|AuthorizationHeaderMalformed|IllegalLocationConstraint", DataError, _WRONG_REGION),
    ("Range request not supported|non-partial response|Content-Length Header", DataError, _NO_RANGES),
    ("empty path segment|illegal character sequence", DataError, _ODD_KEY),
    ("list response body: HTTP error", Interrupted, BROKEN),
    ("HTTP error: ", Outage, BROKEN),
]


def _translated(error: Exception, options: Options) -> Exception:
    """Return what one of obstore's errors means."""
    if isinstance(error, DataError):
        return error
    text, _, details = str(error).partition("\n\nDebug source")
    if "InvalidCertificate" in details:
        return DataError(UNTRUSTED)
    if _DEAD_END in details:
        return DataError(_LEADS_AWAY)
    for pattern, kind, cause in _MEANINGS:
        if re.search(pattern, text):
            return kind(cause)
    if status := re.search(r"status code: ([0-9]{3})", text):
        return status_error(int(status[1]), text)
    return status_error(404) if isinstance(error, FileNotFoundError) else DataError(redacted(error, options))


def _client_options(origin: str, options: Options) -> Options:
    given = options.get("client_options") or {}
    endpoint = endpoint_of(origin, options)
    if endpoint and not is_web(endpoint):
        raise DataError("the endpoint must start with http:// or https://. Check storage_options= and the environment")
    is_plain = (endpoint or "").startswith("http://")
    client_options = {"allow_http": is_plain, **({} if "timeout" in given else _TIMEOUTS), **given}
    if not endpoint or not has_loose_secret(options) or "proxy_url" in given:
        return client_options
    # obstore follows every redirect, and has no option against that. So all other hosts are put behind a dead proxy.
    host = urlsplit(endpoint).hostname or ""
    proxies = urllib.request.getproxies()
    if proxies.keys() & {urlsplit(endpoint).scheme, "all"} and not urllib.request.proxy_bypass(host):
        return client_options
    allowed = ",".join(filter(None, [host, given.get("proxy_excludes")]))
    return client_options | {"proxy_url": f"http://{_DEAD_END}", "proxy_excludes": allowed}


def _new_store(origin: str, options: Options, retries: RetryConfig) -> Any:
    arguments = options | {"client_options": _client_options(origin, options), "retry_config": retries.for_obstore()}
    stores = library("obstore.store")
    try:
        # `from_url` cannot take the one name of S3's endpoint that wins over the environment.
        if origin.startswith("s3"):
            return stores.S3Store(origin.partition("://")[2], **arguments)
        return stores.from_url(origin, **arguments)
    except Exception as error:
        raise DataError(f"{redacted(error, options)}. Check storage_options=") from None


def _stamp_in(meta: Mapping[str, Any]) -> Stamp:
    return stamp_of(meta["size"], meta["e_tag"], int(meta["last_modified"].timestamp()))


def _region(origin: str, options: Options) -> str | None:
    """Ask S3 for a bucket's region, which obstore cannot do."""
    endpoint = endpoint_of(origin, options) or "https://s3.amazonaws.com"
    url = f"{endpoint.rstrip('/')}/{origin.partition('://')[2]}"
    with contextlib.suppress(DataError):
        connections = Connections(url, options.get("client_options") or {}, {})
        with connections.request("HEAD", url, {}, Retry(_BRIEF_RETRIES)) as response:
            return response.headers.get("x-amz-bucket-region")
    return None


def _list_with_boto3(origin: str, options: Options, prefix: str) -> Listed:
    """List a folder of S3 in which one key, such as macOS's `Icon\\r`, makes obstore refuse a whole page."""
    try:
        paginator = boto3_client(origin, options).get_paginator("list_objects_v2")
        bucket = origin.partition("://")[2]
        entries = paginator.paginate(Bucket=bucket, Prefix=prefix, Delimiter="/").build_full_result()
        folders = [folder["Prefix"] for folder in entries.get("CommonPrefixes", ())]
        doubled = paginator.paginate(Bucket=bucket, Prefix=f"{prefix}/") if f"{prefix}/" in folders else ()
        unreadable = [file["Key"] for page in doubled for file in page.get("Contents", ())]
    except Exception:
        raise DataError(_ODD_KEY) from None
    listed: Listed = {file["Key"]: stamp_of(file["Size"], file["ETag"], 0) for file in entries.get("Contents", ())}
    # A key with `//` is passed over only if it is unlike the folder's files, as a log beside arrays is.
    suffixes = {posixpath.splitext(key)[1] for key in listed if key != prefix}
    for key in unreadable:
        if not suffixes or posixpath.splitext(key)[1] in suffixes:
            raise DataError(f"the key {key!r} has `//`, and cannot be read. Rename it, or name the other files")
    listed |= dict.fromkeys(folders)
    return {key[len(prefix) :]: stamp for key, stamp in listed.items() if key not in (prefix, f"{prefix}/")}


class BucketClient(Client):
    """Reads one bucket. It tries each identity that may have the rights, and corrects S3's region."""

    def __init__(self, origin: str, options: Options) -> None:
        self._origin, self._lock = origin, threading.Lock()
        self._options, *self._untried = identities(origin, options)
        self._stores: dict[RetryConfig, Any] = {}
        self._has_moved = self._has_tried = False

    def _adapt(self, fault: Exception, request: Callable[[Any], object]) -> None:
        """Change the region or the identity, if that may help."""
        if str(fault) == _WRONG_REGION and not self._has_moved and (region := _region(self._origin, self._options)):
            moved = [options | {"region": region} for options in (self._options, *self._untried)]
            self._options, self._untried, self._stores, self._has_moved = moved[0], moved[1:], {}, True
        # Azure hides a private container behind a 404.
        while self._untried and (isinstance(fault, Denied) or "ResourceNotFound" in str(fault)):
            options = self._untried.pop(0)
            try:
                request(_new_store(self._origin, options, _BRIEF_RETRIES))
            except Exception as error:
                if str(_translated(error, options)) == _NO_CREDENTIALS:
                    continue
            self._options, self._stores = options, {}
            return

    def _request(self, request: Callable[[Any], T], retry: Retry) -> T:
        """Call `request` with an obstore store, and translate its errors."""
        # obstore would spend all its retries on a certificate that is not trusted, so the very first try has none.
        is_first = not self._has_tried
        retries = _NO_RETRIES if is_first else retry.config
        with self._lock:
            if retries not in self._stores:
                self._stores[retries] = _new_store(self._origin, self._options, retries)
            store, options = self._stores[retries], self._options
        try:
            return request(store)
        except Exception as error:
            fault = _translated(error, options)
        finally:
            self._has_tried = True
        with self._lock:
            if self._options is options:
                self._adapt(fault, request)
        if self._options is not options:
            return self._request(request, retry)
        if isinstance(fault, Denied) and options.get("skip_signature"):
            fix = "Log in with the cloud's own tool, or pass keys in storage_options="
            raise Denied(f"{fault}. No credentials were used. {fix}")
        if isinstance(fault, Denied):
            fix = "For a public bucket, pass storage_options={'skip_signature': True}"
            raise Denied(f"{fault}. Check that the credentials are current, and may read and list it. {fix}")
        raise Interrupted(str(fault)) if is_first and isinstance(fault, Outage) else fault

    def get(self, path: str, start: int, stop: int, stamp: Stamp | None, retry: Retry) -> tuple[Stamp, Bytes]:
        conditions = {"if_match": etag} if (etag := strong_etag(stamp)) else {}

        def request(store: Any) -> tuple[Stamp, Bytes]:
            try:
                answer = store.get(path, options={"range": (start, stop), **conditions})
            except Exception as error:
                if "status code: 416" not in str(error):
                    raise
                # The object is empty, or else shorter than its stamp says.
                return _stamp_in(store.head(path)), NO_BYTES
            return _stamp_in(answer.meta), np.frombuffer(answer.bytes(), np.uint8)

        return self._request(request, retry)

    def list(self, folder: str, most_below: int, retry: Retry) -> Listed:
        prefix = f"{folder}/" if folder else ""

        def request(store: Any) -> Listed:
            if most_below:
                objects, folders = [], []
                for page in store.list(folder, chunk_size=1000):
                    objects += page
                    if len(objects) > most_below:
                        raise Unlisted("the folder has too many files")
            else:
                entries = store.list_with_delimiter(folder)
                objects, folders = entries["objects"], entries["common_prefixes"]
            # A console marks a folder with an empty object of the folder's own name.
            files = {meta["path"][len(prefix) :]: _stamp_in(meta) for meta in objects if meta["path"] != folder}
            return {**files, **{f"{name[len(prefix) :]}/": None for name in folders}}

        try:
            return self._request(request, retry)
        except DataError as error:
            if str(error) != _ODD_KEY or not self._origin.startswith("s3"):
                raise
        if most_below:
            raise Unlisted(_ODD_KEY)
        return _list_with_boto3(self._origin, self._options, prefix)
