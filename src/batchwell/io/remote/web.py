"""Reads the files of a web server, and takes its index pages for listings."""

from __future__ import annotations

import base64
import re
from collections.abc import Callable, Mapping
from html.parser import HTMLParser
from typing import Any
from urllib.parse import unquote, urljoin, urlsplit

import numpy as np
from urllib3 import BaseHTTPResponse

from batchwell._native.arrays import Bytes
from batchwell.errors import DataError
from batchwell.io.remote.client import NO_BYTES, TRANSIENT_STATUSES, Client, Listed, stamp_of, status_error, strong_etag
from batchwell.io.remote.connections import Connections
from batchwell.io.remote.retries import Retry
from batchwell.io.store import Denied, Stamp, Unlisted

# From a server that ignores Range, a file up to this size is fetched whole whenever a part of it is wanted.
_MOST_WHOLE_BYTES = 16 << 20
_MOST_PAGE_BYTES = 256 << 20
_LOG_IN = "If the URL is signed, it may have expired. A token goes in storage_options={'headers': {...}}"


class _Links(HTMLParser):
    def __init__(self) -> None:
        super().__init__()
        self.links: list[str] = []
        self.asks_for_password = False

    def handle_starttag(self, tag: str, attributes: list[tuple[str, str | None]]) -> None:
        self.links += [value for name, value in attributes if (tag, name) == ("a", "href") and value]
        self.asks_for_password |= ("type", "password") in attributes


def _path(url: str | None) -> str:
    return unquote(urlsplit(url or "").path)


def _is_page(response: BaseHTTPResponse) -> bool:
    return response.status == 200 and response.headers.get("Content-Type", "").startswith("text/html")


def _stamp(response: BaseHTTPResponse, size: int) -> Stamp:
    return stamp_of(size, response.headers.get("ETag"), response.headers.get("Last-Modified"))


def _body(response: BaseHTTPResponse, most_bytes: int) -> bytes | None:
    """Return all of an answer, or None if that is too long."""
    if (size := response.length_remaining) is not None:
        return response.read() if size <= most_bytes else None
    return body if len(body := response.read(most_bytes + 1)) <= most_bytes else None


def _range_in(response: BaseHTTPResponse, start: int, stop: int) -> tuple[Stamp, Bytes]:
    """Return the stamp and the wanted range, from an answer with a part of a file or with all of it."""
    if response.status == 206:
        sent = re.fullmatch(rf"bytes {start}-[0-9]+/([0-9]+)", response.headers.get("Content-Range", ""))
        if not sent or (part := _body(response, stop - start)) is None:
            raise DataError("the server sent other bytes than those asked for. Download the file")
        return _stamp(response, int(sent[1])), np.frombuffer(part, np.uint8)
    if (whole := _body(response, _MOST_WHOLE_BYTES)) is None:
        raise DataError(
            "the server ignores Range, so no part of the file can be read alone, and it is over the limit of "
            f"{_MOST_WHOLE_BYTES:,} bytes for such a file. Download it, or serve it with nginx or another server that "
            "honours Range"
        )
    return _stamp(response, len(whole)), np.frombuffer(whole, np.uint8)[start:stop].copy()


class WebClient(Client):
    """Reads the files of one host. `url_of` gives the whole URL of a path, with its query."""

    def __init__(self, origin: str, options: Mapping[str, Any], login: str, url_of: Callable[[str], str]) -> None:
        headers = options.get("headers") or {}
        if not isinstance(headers, Mapping) or not all(isinstance(value, str) for value in headers.values()):
            raise DataError("headers in storage_options= must map each name to text")
        # A token that was read from a file often ends with a newline.
        self._url_of = url_of
        headers = {name: value.strip() for name, value in headers.items()}
        if login:
            pair = unquote(login if ":" in login else f"{login}:")
            headers["Authorization"] = "Basic " + base64.b64encode(pair.encode()).decode()
        self._connections = Connections(origin, options.get("client_options") or {}, headers)

    def get(self, path: str, start: int, stop: int, stamp: Stamp | None, retry: Retry) -> tuple[Stamp, Bytes]:
        url, headers = self._url_of(path), {"Range": f"bytes={start}-{stop - 1}"}
        if etag := strong_etag(stamp):
            headers["If-Match"] = etag
        with self._connections.request("GET", url, headers, retry) as response:
            if response.status == 416:
                # The file is empty, or else shorter than its stamp says.
                return _stamp(response, 0), NO_BYTES
            # A server that shows no index pages forbids its folders.
            if response.status in (200, 206, 403) and _path(response.url) == _path(url).rstrip("/") + "/":
                raise FileNotFoundError("it is a folder")
            if response.status not in (200, 206):
                error = status_error(response.status, response.read(4096).decode(errors="replace"))
                raise Denied(f"{error}. {_LOG_IN}") if isinstance(error, Denied) else error
            if _is_page(response) and not path.lower().endswith((".html", ".htm")):
                raise Denied(f"the server sent a web page in place of the file. {_LOG_IN}")
            return _range_in(response, start, stop)

    def _index_page(self, url: str, retry: Retry) -> str:
        """Return the page at a folder's URL, or nothing if there is none or the server leads elsewhere."""
        with self._connections.request("GET", url, {}, retry) as response:
            if response.status in TRANSIENT_STATUSES:
                raise status_error(response.status)
            # A link such as `latest/` may lead to another folder, but a login page is no folder.
            if not (_is_page(response) and _path(response.url).endswith("/")):
                return ""
            return (_body(response, _MOST_PAGE_BYTES) or b"").decode(errors="replace")

    def list(self, folder: str, most_below: int, retry: Retry) -> Listed:
        address, mark, query = self._url_of(folder).partition("?")
        base, parser = address.rstrip("/") + "/", _Links()
        page = "" if most_below else self._index_page(base + mark + query, retry)
        parser.feed(page)
        urls = (unquote(urljoin(base, link)) for link in parser.links if not set(link) & set("?#"))
        below = (url.removeprefix(unquote(base)) for url in urls if url.startswith(unquote(base)))
        names = [name for name in below if name and "/" not in name.removesuffix("/")]
        # Any other page would pass for an empty folder, and its files for absent ones.
        is_index = names or re.search(r"(?i)index of|directory listing|href=.\.\.|<pre>\s*</pre>", page)
        if parser.asks_for_password or not is_index:
            raise Unlisted("the server has no index page for it")
        return dict.fromkeys(names)
