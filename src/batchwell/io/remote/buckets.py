"""Makes requests of S3, Google Cloud Storage and Azure, through obstore."""

from __future__ import annotations

import builtins
import contextlib
import posixpath
import re
import threading
from collections.abc import Callable, Mapping
from datetime import timedelta
from typing import Any, TypeVar

import numpy as np

from batchwell._native.arrays import Bytes
from batchwell.io.remote.client import (
    BROKEN,
    NOTHING,
    PAST_THE_END,
    UNTRUSTED,
    Client,
    Failed,
    Failure,
    Listed,
    failure_of,
    in_safe_words,
    library,
    stamp_of,
)
from batchwell.io.remote.connections import Connections
from batchwell.io.remote.credentials import endpoint_of, identities, s3_client
from batchwell.io.store import Stamp

T = TypeVar("T")

# A request fails when nothing arrives for a while. obstore's own limit is on the whole body, which a slow line exceeds.
_TIMEOUTS = {"read_timeout": "20s", "timeout": "10m"}
# One call of obstore fetches all the pages of a listing, or an identity and then an object, so it must try again.
_BRIEF_RETRIES = {
    "max_retries": 4,
    "backoff": {"init_backoff": timedelta(milliseconds=20), "max_backoff": timedelta(seconds=1), "base": 2},
    "retry_timeout": timedelta(seconds=10),
}
_ABOUT_CREDENTIALS = re.compile(r"token request|/latest/(api/token|meta-data)|/v[12]/credentials|Action=AssumeRole")
_WRONG_REGION = re.compile("redirect without LOCATION|AuthorizationHeaderMalformed|IllegalLocationConstraint")
_OTHER_REGION, _ODD_KEY = -1, -2


def _stamp_in(meta: Mapping[str, Any]) -> Stamp:
    return stamp_of(meta["size"], meta["e_tag"], int(meta["last_modified"].timestamp()))


def _translated(error: Exception, options: object) -> Failed:
    """Say what one of obstore's errors means. Only its text has the details."""
    text = str(error).partition("\n\nDebug source")[0]
    status, code = re.search(r"status code: ([0-9]{3})", text), re.search(r"<Code>(\w{1,40})</Code>", text)
    # A 404 from the service that gives out credentials says nothing of the object.
    if _ABOUT_CREDENTIALS.search(text):
        return Failed(Failure.PASSING, "no credentials could be had from the machine's identity or role", 401)
    if _WRONG_REGION.search(text):
        cause = "the bucket is in another region. Name it, as in storage_options={'region': 'eu-west-1'}"
        return Failed(Failure.OTHER, cause, _OTHER_REGION)
    if status:
        return failure_of(int(status[1]), code[1] if code else "")
    if isinstance(error, FileNotFoundError):
        return failure_of(404)
    if re.search("Range request not supported|non-partial response|Content-Length", text):
        cause = "the server will not send a part of it, as Google does not for an object with `Content-Encoding: gzip`"
        return Failed(Failure.OTHER, f"{cause}. Download it, or upload it again without that encoding")
    if re.search("empty path segment|illegal character sequence", text):
        cause = "a key there has `//` or a control character, which cannot be read. Rename it, or name the files"
        return Failed(Failure.OTHER, cause, _ODD_KEY)
    if "InvalidCertificate" in str(error):
        return Failed(Failure.OTHER, UNTRUSTED)
    if "HTTP error" in text:
        return Failed(Failure.PASSING, BROKEN)
    return Failed(Failure.OTHER, in_safe_words(error, options))


def _new_store(url: str, options: Mapping[str, Any], *, tries_again: bool = False) -> Any:
    """Return an obstore store, which by default makes one attempt at each request."""
    given = dict(options.get("client_options") or {})
    is_plain = (endpoint_of(url, options) or url).startswith("http://")
    defaults = {"allow_http": is_plain, **({} if "timeout" in given else _TIMEOUTS)}
    retries = _BRIEF_RETRIES if tries_again else {"max_retries": 0}
    stores = library("obstore.store")
    # `from_url` cannot take the one name of S3's endpoint that wins over the environment.
    make, place = (stores.S3Store, url.partition("://")[2]) if url.startswith("s3") else (stores.from_url, url)
    try:
        return make(place, **{**options, "client_options": defaults | given, "retry_config": retries})
    except Exception as error:
        cause = in_safe_words(error, options)
    raise Failed(Failure.OTHER, f"{cause}. Check storage_options=")


def _get_range(store: Any, path: str, start: int, stop: int, stamp: Stamp | None) -> tuple[Stamp, Bytes]:
    """Do `Client.get` with an obstore store, and raise its errors."""
    options: dict[str, object] = {"range": (start, stop)}
    if stamp and len(stamp.version) == 1:
        options["if_match"] = f'"{stamp.version[0]}"'
    try:
        answer = store.get(path, options=options)
    except Exception as error:
        if _translated(error, None).status != PAST_THE_END:
            raise
        return _stamp_in(store.head(path)), NOTHING
    return _stamp_in(answer.meta), np.frombuffer(answer.bytes(), np.uint8)


class BucketClient(Client):
    """Tries each identity that may have the rights, and finds an S3 bucket's region if it must."""

    def __init__(self, origin: str, options: Mapping[str, Any]) -> None:
        self._origin, self._lock = origin, threading.Lock()
        first, *self._untried = identities(origin, options)
        self._use(first)
        self._has_moved = False

    def _use(self, options: Mapping[str, Any]) -> None:
        stores = _new_store(self._origin, options), _new_store(self._origin, options, tries_again=True)
        self._options, self._stores = options, stores

    def _region(self) -> str | None:
        bucket, endpoint = self._origin.partition("://")[2], endpoint_of(self._origin, self._options)
        url = f"{(endpoint or 'https://s3.amazonaws.com').rstrip('/')}/{bucket}"
        with contextlib.suppress(Failed):
            connections = Connections(url, self._options.get("client_options") or {}, {})
            with connections.request("HEAD", url, {}) as (_, response):
                return response.headers.get("x-amz-bucket-region")
        return None

    def _recovers(self, failure: Failed, used: object, request: Callable[[Any, Any], object]) -> bool:
        """Change the region or the identity if that may help, and tell whether to make the request again."""
        with self._lock:
            if used is not self._stores:
                return True
            if failure.status == _OTHER_REGION and not self._has_moved and (region := self._region()):
                self._has_moved = True
                own, *self._untried = ({**one, "region": region} for one in [self._options, *self._untried])
                self._use(own)
                return True
            # Azure hides a private container behind a 404.
            while self._untried and (failure.kind is Failure.DENIED or "ResourceNotFound" in str(failure)):
                other = self._untried.pop(0)
                try:
                    request(store := _new_store(self._origin, other, tries_again=True), store)
                except Exception as error:
                    if isinstance(error, Failed) or _translated(error, other).status in (0, 401):
                        continue
                self._use(other)
                return True
        return False

    def _request(self, request: Callable[[Any, Any], T]) -> T:
        while True:
            stores = self._stores
            try:
                return request(*stores)
            except Failed:
                raise
            except Exception as error:
                failure = _translated(error, self._options)
            if self._recovers(failure, stores, request):
                continue
            if failure.kind is not Failure.DENIED:
                raise failure
            if self._options.get("skip_signature"):
                fix = "No credentials were used. Log in with the cloud's own tool, or pass keys in storage_options="
            else:
                fix = (
                    "Check that the credentials are current, and may read and list it. For a public bucket, pass "
                    "storage_options={'skip_signature': True}"
                )
            raise Failed(Failure.DENIED, f"access is denied ({failure}). {fix}", failure.status)

    def get(self, path: str, start: int, stop: int, stamp: Stamp | None) -> tuple[Stamp, Bytes]:
        return self._request(lambda store, _: _get_range(store, path, start, stop, stamp))

    def list(self, folder: str, most_below: int = 0) -> list[Listed]:
        def request(_: Any, store: Any) -> list[Listed]:
            objects, folders = [], []
            if not most_below:
                found = store.list_with_delimiter(folder)
                objects, folders = found["objects"], found["common_prefixes"]
            for page in store.list(folder, chunk_size=1000) if most_below else ():
                if len(objects := objects + page) > most_below:
                    raise Failed(Failure.UNLISTED, "the folder has too many files")
            cut = len(folder) + bool(folder)
            # A console marks a folder with an empty object of the folder's own name.
            files: list[Listed] = [(one["path"][cut:], _stamp_in(one)) for one in objects if one["path"] != folder]
            return files + [(f"{one[cut:]}/", None) for one in folders]

        try:
            return self._request(request)
        except Failed as failure:
            if failure.status != _ODD_KEY or not self._origin.startswith("s3"):
                raise
        if most_below:
            raise Failed(Failure.UNLISTED, "obstore cannot list all of the folder's keys")
        return self._list_odd_keys(f"{folder}/" * bool(folder))

    def _list_odd_keys(self, prefix: str) -> builtins.list[Listed]:
        """List a folder of S3 through boto3. One key such as macOS's `Icon\\r` makes obstore refuse a whole page."""
        listed: builtins.list[Listed] = []
        try:
            pages = s3_client(self._origin, self._options).get_paginator("list_objects_v2")
            bucket = self._origin.partition("://")[2]
            for page in pages.paginate(Bucket=bucket, Prefix=prefix, Delimiter="/"):
                listed += [(folder["Prefix"], None) for folder in page.get("CommonPrefixes", ())]
                listed += [(file["Key"], stamp_of(file["Size"], file["ETag"], 0)) for file in page.get("Contents", ())]
            doubled = pages.paginate(Bucket=bucket, Prefix=f"{prefix}/") if (f"{prefix}/", None) in listed else ()
            unreadable = [file["Key"] for page in doubled for file in page.get("Contents", ())]
        except Exception as error:
            cause = in_safe_words(error, self._options)
        else:
            # A key with `//` is passed over only if it is unlike the folder's files, as a log beside arrays is.
            suffixes = {posixpath.splitext(key)[1] for key, stamp in listed if stamp and key != prefix}
            if not (lost := [key for key in unreadable if not suffixes or posixpath.splitext(key)[1] in suffixes]):
                return [(key[len(prefix) :], stamp) for key, stamp in listed if key not in (prefix, f"{prefix}/")]
            cause = f"the key {lost[0]!r} has `//`, and cannot be read. Rename it, or name the other files"
        raise Failed(Failure.OTHER, cause)
