"""Makes requests of S3, Google Cloud Storage and Azure, through obstore."""

from __future__ import annotations

import contextlib
import re
import threading
import urllib.error
import urllib.request
from collections.abc import Callable, Mapping
from datetime import timedelta
from typing import Any, TypeVar

import numpy as np

from batchwell._native.arrays import Bytes
from batchwell.io.remote.client import NOTHING, Client, Failed, Failure, Listed, failure_of, in_safe_words, library
from batchwell.io.remote.credentials import endpoint_of, identities
from batchwell.io.store import Stamp

T = TypeVar("T")

# A request fails when nothing arrives for a while. obstore's own limit is on the whole body, which a slow line exceeds.
_TIMEOUTS = {"read_timeout": "20s", "timeout": "10m"}
# obstore fetches all the pages of a listing in one call, so it must itself try a page again.
_RETRIES_OF_A_PAGE = {
    "max_retries": 4,
    "backoff": {"init_backoff": timedelta(milliseconds=20), "max_backoff": timedelta(seconds=1), "base": 2},
    "retry_timeout": timedelta(seconds=10),
}
_ABOUT_CREDENTIALS = re.compile(r"token request|/latest/(api/token|meta-data)|/v[12]/credentials|Action=AssumeRole")
_WRONG_REGION = re.compile("redirect without LOCATION|AuthorizationHeaderMalformed|IllegalLocationConstraint")
NO_RANGES, NO_LENGTH, OTHER_REGION = -1, -2, -3
PAST_THE_END = 416


def stamp_in(meta: Mapping[str, Any]) -> Stamp:
    """Return the stamp that obstore's description gives. Only a strong ETag is text by itself."""
    tag, seconds = meta["e_tag"] or "", int(meta["last_modified"].timestamp())
    if tag and not tag.startswith("W/"):
        return Stamp(meta["size"], (tag.strip('"'),))
    return Stamp(meta["size"], (seconds, tag) if tag or seconds else ())


def translated(error: Exception, options: object) -> Failed:
    """Say what one of obstore's errors means. Only its text has the details."""
    text = str(error).partition("\n\nDebug source")[0]
    status, code = re.search(r"status code: ([0-9]{3})", text), re.search(r"<Code>(\w{1,40})</Code>", text)
    # A 404 from the service that gives out credentials says nothing of the object.
    if _ABOUT_CREDENTIALS.search(text):
        return Failed(Failure.PASSING, "no credentials could be had from the machine's identity or role", 401)
    if _WRONG_REGION.search(text):
        cause = "the bucket is in another region. Name it, as in storage_options={'region': 'eu-west-1'}"
        return Failed(Failure.OTHER, cause, OTHER_REGION)
    if status:
        return failure_of(int(status[1]), code[1] if code else "")
    if isinstance(error, FileNotFoundError):
        return failure_of(404)
    if re.search("Range request not supported|non-partial response", text):
        return Failed(Failure.OTHER, "the server ignores Range, so no part of a file can be read alone", NO_RANGES)
    if "Content-Length" in text:
        return Failed(Failure.OTHER, "the server does not say how long the file is. Download it", NO_LENGTH)
    if "HTTP error" in text:
        return Failed(Failure.PASSING, "the connection failed, broke off or stalled")
    return Failed(Failure.OTHER, in_safe_words(error, options))


def new_store(url: str, options: Mapping[str, Any], *, for_listing: bool = False) -> Any:
    """Return an obstore store that makes one attempt at each request."""
    given = dict(options.get("client_options") or {})
    is_plain = (endpoint_of(url, options) or url).startswith("http://")
    defaults = {"allow_http": is_plain, **({} if "timeout" in given else _TIMEOUTS)}
    retries = _RETRIES_OF_A_PAGE if for_listing else {"max_retries": 0}
    from_url = library("obstore.store").from_url
    try:
        return from_url(url, **{**options, "client_options": defaults | given, "retry_config": retries})
    except Exception as error:
        cause = in_safe_words(error, options)
    raise Failed(Failure.OTHER, f"{cause}. Check storage_options=")


def get_range(store: Any, path: str, start: int, stop: int, stamp: Stamp | None) -> tuple[Stamp, Bytes]:
    """Do `Client.get` with an obstore store, and raise its errors."""
    options: dict[str, object] = {"range": (start, stop)}
    if stamp and len(stamp.version) == 1:
        options["if_match"] = f'"{stamp.version[0]}"'
    try:
        answer = store.get(path, options=options)
    except Exception as error:
        if translated(error, None).status != PAST_THE_END:
            raise
        return stamp_in(store.head(path)), NOTHING
    return stamp_in(answer.meta), np.frombuffer(answer.bytes(), np.uint8)


class BucketClient(Client):
    """This client tries each identity that may have the rights, and finds an S3 bucket's region if it must."""

    def __init__(self, origin: str, options: Mapping[str, Any]) -> None:
        self._origin, self._lock = origin, threading.Lock()
        first, *self._untried = identities(origin, options)
        self._use(first)
        self._has_moved = False

    def _use(self, options: Mapping[str, Any]) -> None:
        stores = new_store(self._origin, options), new_store(self._origin, options, for_listing=True)
        self._options, self._stores = options, stores

    def _region(self) -> str | None:
        bucket, endpoint = self._origin.partition("://")[2], endpoint_of(self._origin, self._options)
        request = urllib.request.Request(f"{(endpoint or 'https://s3.amazonaws.com').rstrip('/')}/{bucket}")
        request.method = "HEAD"
        with contextlib.suppress(OSError):
            try:
                answer = urllib.request.urlopen(request, timeout=10)
            except urllib.error.HTTPError as refusal:
                answer = refusal
            with answer:
                return str(answer.headers.get("x-amz-bucket-region") or "") or None
        return None

    def _recovers(self, failure: Failed, used: object, request: Callable[[Any, Any], object]) -> bool:
        """Change the region or the identity if that may help, and tell whether to make the request again."""
        with self._lock:
            if used is not self._stores:
                return True
            if failure.status == OTHER_REGION and not self._has_moved and (region := self._region()):
                self._has_moved = True
                own, *self._untried = ({**one, "region": region} for one in [self._options, *self._untried])
                self._use(own)
                return True
            # Azure hides a private container behind a 404.
            while self._untried and (failure.kind is Failure.DENIED or "ResourceNotFound" in str(failure)):
                other = self._untried.pop(0)
                try:
                    request(store := new_store(self._origin, other), store)
                except Exception as error:
                    if isinstance(error, Failed) or translated(error, other).status in (0, 401):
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
                failure = translated(error, self._options)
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
        return self._request(lambda store, _: get_range(store, path, start, stop, stamp))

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
            files: list[Listed] = [(one["path"][cut:], stamp_in(one)) for one in objects if one["path"] != folder]
            return files + [(f"{one[cut:]}/", None) for one in folders]

        return self._request(request)
