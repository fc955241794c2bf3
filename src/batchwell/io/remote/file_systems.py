"""Reads through fsspec, for the schemes that obstore lacks, the Hugging Face Hub's among them."""

from __future__ import annotations

import contextlib
import re
import threading
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import urllib3

from batchwell._native.arrays import Bytes
from batchwell.errors import DataError
from batchwell.io.remote.client import NO_BYTES, Client, Listed, Outage, library, redacted, stamp_of, status_error
from batchwell.io.remote.retries import Interrupted, Retry
from batchwell.io.remote.web import WebClient
from batchwell.io.store import Denied, Stamp, Unlisted
from batchwell.io.urls import divided

# Each file system has its own word for what changes with a file's content.
_VERSION_KEYS = ("blob_id", "ETag", "etag", "generation", "md5Hash", "sha", "mtime", "modify", "modificationTime")
_HUB_PATH = re.compile(r"((?:datasets/|spaces/)?[^/@]+/[^/@]+)(?:@(refs/(?:convert|pr)/[^/]+|[^/]+))?/?(.*)")
_DENIED = "access is denied. Check the name, and log in or pass storage_options="


def _stamp_in(info: Mapping[str, Any]) -> Stamp:
    return stamp_of(int(info["size"]), None, next(filter(None, map(info.get, _VERSION_KEYS)), None))


def _translated(error: Exception, secrets: object) -> Exception:
    # The Hub's library gives FileNotFoundError for a repository that it was not let into, so the status comes first.
    response: Any = getattr(error, "response", None) or getattr(error.__cause__, "response", None)
    if isinstance(status := getattr(response, "status_code", None), int) and status >= 400:
        fault = status_error(status)
        if isinstance(fault, Outage):
            fault = Interrupted(str(fault))
            fault.response = urllib3.HTTPResponse(headers=dict(response.headers), status=status)
        return Denied(_DENIED) if isinstance(fault, Denied) else fault
    if isinstance(error, FileNotFoundError | NotADirectoryError | IsADirectoryError):
        return FileNotFoundError()
    if isinstance(error, PermissionError):
        return Denied(_DENIED)
    if isinstance(error, OSError | EOFError) or re.search("Timeout|Connect|Protocol|Read", repr(type(error))):
        return Interrupted(redacted(error, secrets))
    return DataError(f"{redacted(error, secrets)}. Check the URL and the options")


class FileSystemClient(Client):
    """Reads one host's files through fsspec, which neither retries nor can ask for one version of a file."""

    def __init__(self, origin: str, options: Mapping[str, Any], login: str = "") -> None:
        self._origin, self._secrets = origin, (options, login, login.partition(":")[2])
        self._lock: contextlib.AbstractContextManager[object] = contextlib.nullcontext()
        url = origin.replace("://", f"://{login}@") if login else origin
        fsspec = library("fsspec.core")
        with self._requesting():
            self._system = fsspec.url_to_fs(url, skip_instance_cache=True, **options)[0]
        # Such a file system, as FTP's, has one connection.
        if not self._system.async_impl and not origin.startswith("hf:"):
            self._lock = threading.Lock()

    @contextlib.contextmanager
    def _requesting(self) -> Iterator[None]:
        try:
            with self._lock:
                yield
        except DataError:
            raise
        except Exception as error:
            raise _translated(error, self._secrets) from None

    def _full_path(self, path: str) -> str:
        return str(self._system._strip_protocol(f"{self._origin}/{path}"))  # noqa: SLF001

    def _stamp(self, full_path: str) -> Stamp:
        if (info := self._system.info(full_path))["type"] == "directory":
            raise IsADirectoryError
        return _stamp_in(info)

    def get(self, path: str, start: int, stop: int, stamp: Stamp | None, retry: Retry) -> tuple[Stamp, Bytes]:
        with self._requesting():
            full_path = self._full_path(path)
            size = (stamp or self._stamp(full_path)).size
            data = self._system.cat_file(full_path, start=start, end=min(stop, size)) if start < size else b""
            # The stamp is taken after the read, so that a change before or during that shows.
            self._system.invalidate_cache(self._system._parent(full_path))  # noqa: SLF001
            return self._stamp(full_path), np.frombuffer(data, np.uint8)

    def list(self, folder: str, most_below: int, retry: Retry) -> Listed:
        if most_below:
            raise Unlisted("fsspec cannot stop a listing that is too long")
        listed: Listed = {}
        with self._requesting():
            full_path = self._full_path(folder).rstrip("/")
            for info in self._system.ls(full_path or "/", detail=True):
                if (child := info["name"].rstrip("/")) != full_path:
                    name = child.rpartition("/")[2]
                    listed |= {f"{name}/": None} if info["type"] == "directory" else {name: _stamp_in(info)}
        return listed


class HubClient(FileSystemClient):
    """Reads the Hugging Face Hub at the `commits`, to which it adds that of each repository that it meets.

    The Hub allows few requests for a file's address, so each address is used until it expires.
    """

    def __init__(self, origin: str, options: Mapping[str, Any], commits: dict[str, str]) -> None:
        super().__init__(origin, options)
        self._commits, self._commits_lock = commits, threading.Lock()
        self._addresses: dict[str, str] = {}
        self._api = library("huggingface_hub").HfApi(options.get("endpoint"), options.get("token"))
        # Small files lie on the Hub itself, and the token goes to no other host.
        headers = self._api._build_hf_headers()  # noqa: SLF001
        web_options = {"client_options": options.get("client_options"), "headers": headers}
        self._web = WebClient(divided(self._api.endpoint)[0], web_options, "", lambda address: address)

    def _full_path(self, path: str) -> str:
        if not (match := _HUB_PATH.fullmatch(super()._full_path(path))):
            raise DataError("it names no repository. Write it as hf://datasets/OWNER/NAME/PATH")
        repository, revision, inner = match.groups()
        name = f"{repository}@{revision}" if revision else repository
        with self._commits_lock:
            if name not in self._commits:
                place = self._system.resolve_path(name)
                info = self._api.repo_info(place.repo_id, revision=place.revision, repo_type=place.repo_type)
                self._commits[name] = info.sha
        return f"{repository}@{self._commits[name]}/{inner}".rstrip("/")

    def get(self, path: str, start: int, stop: int, stamp: Stamp | None, retry: Retry) -> tuple[Stamp, Bytes]:
        with self._requesting():
            full_path = self._full_path(path)
            stamp = stamp or self._stamp(full_path)
            if start >= stamp.size:
                return stamp, NO_BYTES
            if (address := self._addresses.get(path)) is None:
                metadata = self._api.get_hf_file_metadata(url=self._system.url(full_path))
                address = self._addresses[path] = metadata.location
        try:
            return stamp, self._web.get(address, start, stop, None, retry)[1]
        except (Denied, FileNotFoundError):
            if "?" not in address:
                raise
            self._addresses.pop(path, None)
            raise Interrupted("the address that the Hub gave for it has expired") from None
