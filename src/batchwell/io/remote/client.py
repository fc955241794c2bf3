"""Defines the client, which makes single requests of one bucket or host, and the ways in which a request fails."""

from __future__ import annotations

import importlib
import re
import time
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from email.utils import mktime_tz, parsedate_tz
from enum import Enum, auto
from types import ModuleType
from typing import TypeAlias

import numpy as np

from batchwell._native.arrays import Bytes
from batchwell.io.store import Stamp
from batchwell.io.urls import scrubbed

# This is a name below a folder, with a file's stamp. A folder's name ends with a slash. Index pages give no stamps.
Listed: TypeAlias = tuple[str, Stamp | None]

NOTHING: Bytes = np.empty(0, np.uint8)
CHANGED = "the object was changed or replaced after it was opened. Open it again"
BROKEN = "the connection failed, broke off or stalled"
UNTRUSTED = (
    "the server's certificate is not trusted. If it comes from a private authority, name that one's PEM file in the "
    "variable SSL_CERT_FILE"
)
MOST_IN_FLIGHT, PAST_THE_END, REQUEST_THREAD = 128, 416, "batchwell-request"
_SHORTEST_SECRET = 6


class Failure(Enum):
    ABSENT = auto()
    DENIED = auto()
    # Only such a request is tried again.
    PASSING = auto()
    UNLISTED = auto()
    OTHER = auto()


class Failed(Exception):
    """This says why a request failed, in our own words: those of a library or a server may quote keys and tokens."""

    def __init__(self, kind: Failure, cause: str, status: int = 0, wait: float = 0.0) -> None:
        super().__init__(cause)
        # A server may say how many seconds to `wait`.
        self.kind, self.status, self.wait = kind, status, wait


def stamp_of(size: int, etag: str | None, modified: int) -> Stamp:
    """Return the stamp of an object from its headers. Only a strong ETag is a version by itself."""
    if etag and not etag.startswith("W/"):
        return Stamp(size, (etag.strip('"'),))
    return Stamp(size, (modified, etag or "") if etag or modified else ())


def _asked_wait(headers: Mapping[str, str]) -> float:
    """Return the seconds that a server asks for, in Retry-After or, as the Hub does, in RateLimit."""
    asked = headers.get("Retry-After") or headers.get("RateLimit", "")
    if date := parsedate_tz(asked):
        return mktime_tz(date) - time.time()
    return float(seconds[1]) if (seconds := re.search(r"(?:^|\bt=)([0-9]+)", asked)) else 0.0


def failure_of(status: int, code: str = "", headers: Mapping[str, str] | None = None) -> Failed:
    """Return what an HTTP status means. `code` is the word for it in the body of a cloud's answer."""
    answer = f"the server answered {status} {code}".strip()
    if code in ("NoSuchBucket", "ContainerNotFound"):
        return Failed(Failure.OTHER, f"there is no such bucket ({answer}). Check its name and the endpoint", status)
    if status == 404:
        return Failed(Failure.ABSENT, answer, status)
    if status == 412:
        return Failed(Failure.OTHER, CHANGED, status)
    if status in (401, 403) or code in ("ExpiredToken", "PublicAccessNotPermitted"):
        return Failed(Failure.DENIED, answer, status)
    if status in (408, 429) or (status >= 500 and status != 501) or code == "RequestTimeout":
        return Failed(Failure.PASSING, answer, status, _asked_wait(headers or {}))
    return Failed(Failure.OTHER, f"{answer}. Check the URL and storage_options=", status)


def _texts_in(value: object) -> Iterator[str]:
    if isinstance(value, Mapping | list | tuple):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from _texts_in(item)
    elif isinstance(value, str) and len(value) >= _SHORTEST_SECRET:
        yield value


def in_safe_words(error: Exception, options: object) -> str:
    """Return the first line of a library's message, without any value of `options` or what may be a secret."""
    text = re.sub(r"<\?xml.*|<Error>.*|\{.*", "", scrubbed(str(error).partition("\n")[0]))
    for value in _texts_in(options):
        text = text.replace(value, "***")
    return re.sub(r"[\w+=%-]{20,}", "***", text)[:300].strip(" .:") or type(error).__name__


def library(name: str) -> ModuleType:
    """Import a library of the extra `cloud`."""
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(
            f"Reading a URL needs {name.partition('.')[0]}. Install it with: pip install 'batchwell[cloud]'",
            name=error.name,
        ) from None


class Client(ABC):
    """A client reaches the objects of one origin by their paths. It is thread-safe, and raises only `Failed`."""

    @abstractmethod
    def get(self, path: str, start: int, stop: int, stamp: Stamp | None) -> tuple[Stamp, Bytes]:
        """Return an object's present stamp and a range of it, which may be cut short by its end.

        With a `stamp`, the server is asked to refuse any other version.
        """

    @abstractmethod
    def list(self, folder: str, most_below: int = 0) -> list[Listed]:
        """Return what lies directly in a folder. With `most_below`, return all its files, if they are no more."""
