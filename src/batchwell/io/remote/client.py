"""Defines the client, which makes the requests to one bucket or host, and the ways in which a request fails."""

from __future__ import annotations

import importlib
import re
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from types import ModuleType
from typing import TYPE_CHECKING, TypeAlias

import numpy as np

from batchwell._native.arrays import Bytes
from batchwell.errors import DataError
from batchwell.io.store import Denied, Stamp
from batchwell.io.urls import HIDDEN, scrubbed

if TYPE_CHECKING:
    from batchwell.io.remote.retries import Retry

# Stamps by the names below a folder. A folder's name ends with a slash. It has no stamp, nor has an index page's file.
Listed: TypeAlias = dict[str, Stamp | None]

NO_BYTES: Bytes = np.empty(0, np.uint8)
TRANSIENT_STATUSES = frozenset([408, 429, *range(500, 600)]) - {501}
CHANGED = "the object was changed or replaced after it was opened. Open it again"
BROKEN = "the connection failed, broke off or stalled"
UNTRUSTED = (
    "the server's certificate is not trusted. If it comes from a private authority, name that one's PEM file in the "
    "variable SSL_CERT_FILE"
)
_SHORTEST_SECRET = 6


class Outage(DataError):
    """A fault that may pass has outlasted the retries."""


class Client(ABC):
    """Reads the objects of one origin by their paths. It is thread-safe.

    It raises FileNotFoundError or a DataError. The message gives the cause without the URL, and in our own words,
    since those of a library or a server may quote keys and tokens.
    """

    @abstractmethod
    def get(self, path: str, start: int, stop: int, stamp: Stamp | None, retry: Retry) -> tuple[Stamp, Bytes]:
        """Return an object's present stamp and a range of it, which may be cut short by its end.

        With a `stamp`, the server is asked to refuse any other version.
        """

    @abstractmethod
    def list(self, folder: str, most_below: int, retry: Retry) -> Listed:
        """Return what lies directly in a folder or, with `most_below`, all its files. Raise Unlisted if it has more."""


def stamp_of(size: int, etag: str | None, modified: object) -> Stamp:
    """Return the stamp of an object. A strong ETag is a version by itself, and any other version is marked as weak."""
    if etag and not etag.startswith("W/"):
        return Stamp(size, (etag.strip('"'),))
    return Stamp(size, (f"W/{modified} {etag}",) if etag or modified else ())


def strong_etag(stamp: Stamp | None) -> str | None:
    """Return the value of If-Match that asks for a stamp's version, if there is one."""
    return f'"{stamp.version[0]}"' if stamp and stamp.version and not str(stamp.version[0]).startswith("W/") else None


def status_error(status: int, body: str = "") -> Exception:
    """Return the error that an HTTP status means. A cloud's answer has a word for it in its `body`."""
    code = match[1] if (match := re.search(r"<Code>(\w{1,40})</Code>", body)) else ""
    answer = f"the server answered {status} {code}".strip()
    if code in ("NoSuchBucket", "ContainerNotFound"):
        return DataError(f"there is no such bucket ({answer}). Check its name and the endpoint")
    if status == 404:
        return FileNotFoundError(answer)
    if status == 412:
        return DataError(CHANGED)
    if status in (401, 403) or code in ("ExpiredToken", "PublicAccessNotPermitted"):
        return Denied(f"access is denied ({answer})")
    if status in TRANSIENT_STATUSES:
        return Outage(answer)
    return DataError(f"{answer}. Check the URL and storage_options=")


def _texts_in(value: object) -> Iterator[str]:
    if isinstance(value, Mapping | list | tuple):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from _texts_in(item)
    elif isinstance(value, str) and len(value) >= _SHORTEST_SECRET:
        yield value


def redacted(error: Exception, options: object) -> str:
    """Return the first line of a library's message, without any value of `options` or what may be a secret."""
    text = re.sub(r"<\?xml.*|<Error>.*|\{.*", "", scrubbed(str(error).partition("\n")[0]))
    for value in _texts_in(options):
        text = text.replace(value, HIDDEN)
    return re.sub(r"[\w+=%-]{20,}", HIDDEN, text)[:300].strip(" .:") or type(error).__name__


def library(name: str) -> ModuleType:
    """Import a library of the extra `cloud`."""
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError as error:
        message = f"Reading a URL needs {name.partition('.')[0]}. Install it with: pip install 'batchwell[cloud]'"
        raise ModuleNotFoundError(message, name=error.name) from None
