"""Makes requests through fsspec, for the schemes that obstore lacks."""

from __future__ import annotations

import contextlib
import re
import threading
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import numpy as np

from batchwell._native.arrays import Bytes
from batchwell.io.remote.client import NOTHING, Client, Failed, Failure, Listed, failure_of, in_safe_words, library
from batchwell.io.remote.web import WebClient
from batchwell.io.store import Stamp
from batchwell.io.urls import divided

T = TypeVar("T")

# Each file system has its own word for what changes with a file's content.
_VERSION_KEYS = ("blob_id", "ETag", "etag", "generation", "md5Hash", "sha", "mtime", "modify", "modificationTime")
_HUB_PATH = re.compile(r"((?:datasets/|spaces/)?[^/@]+/[^/@]+)(?:@(refs/(?:convert|pr)/[^/]+|[^/]+))?/?(.*)")


def _stamp_in(info: Mapping[str, Any]) -> Stamp:
    version = next((str(info[key]) for key in _VERSION_KEYS if info.get(key)), None)
    return Stamp(int(info["size"]), (0, version) if version else ())


def _translated(error: Exception, options: object) -> Failed:
    # The Hub's library gives FileNotFoundError for a repository that it was not let into.
    response: Any = getattr(error, "response", None) or getattr(error.__cause__, "response", None)
    if isinstance(status := getattr(response, "status_code", None), int) and status >= 400:
        failure = failure_of(status, headers=response.headers)
        return _translated(PermissionError(), None) if failure.kind is Failure.DENIED else failure
    if isinstance(error, FileNotFoundError | NotADirectoryError | IsADirectoryError):
        return Failed(Failure.ABSENT, "it is not found")
    if isinstance(error, PermissionError):
        return Failed(Failure.DENIED, "access is denied. Check the name, and log in or pass storage_options=")
    is_passing = isinstance(error, OSError | EOFError) or re.search("Timeout|Connect|Protocol|Read", repr(type(error)))
    return Failed(Failure.PASSING if is_passing else Failure.OTHER, in_safe_words(error, options))


class FileSystemClient(Client):
    """This client reads one host's files through fsspec, which cannot ask for one version of a file."""

    def __init__(self, origin: str, options: Mapping[str, Any], login: str = "") -> None:
        self._origin, self._options = origin, (options, login, login.partition(":")[2])
        url = origin.replace("://", f"://{login}@") if login else origin
        own = {name: value for name, value in options.items() if name != "retry_config"}
        to_file_system = library("fsspec.core").url_to_fs
        try:
            self._system = to_file_system(url, skip_instance_cache=True, **own)[0]
        except (ImportError, ValueError, TypeError) as error:
            failure = Failed(Failure.OTHER, f"{in_safe_words(error, self._options)}. Check the URL and the options")
        except Exception as error:
            failure = _translated(error, self._options)
        else:
            # The others, such as FTP, have one connection.
            self._lock = contextlib.nullcontext() if self._system.async_impl else threading.Lock()
            return
        raise failure

    def _guarded(self, request: Callable[[], T]) -> T:
        try:
            with self._lock:
                return request()
        except Failed:
            raise
        except Exception as error:
            failure = _translated(error, self._options)
        raise failure

    def _own_path(self, path: str) -> str:
        return str(self._system._strip_protocol(f"{self._origin}/{path}"))  # noqa: SLF001

    def _stamp(self, path: str) -> Stamp:
        if (info := self._system.info(path))["type"] == "directory":
            raise IsADirectoryError
        return _stamp_in(info)

    def get(self, path: str, start: int, stop: int, stamp: Stamp | None) -> tuple[Stamp, Bytes]:
        def request() -> tuple[Stamp, Bytes]:
            own = self._own_path(path)
            size = (stamp or self._stamp(own)).size
            data = self._system.cat_file(own, start=start, end=min(stop, size)) if start < size else b""
            # It is asked after the read, so that a change before or during that shows.
            self._system.invalidate_cache(self._system._parent(own))  # noqa: SLF001
            return self._stamp(own), np.frombuffer(data, np.uint8)

        return self._guarded(request)

    def list(self, folder: str, most_below: int = 0) -> list[Listed]:
        def request() -> list[Listed]:
            own, found = self._own_path(folder).rstrip("/"), list[Listed]()
            for info in self._system.ls(own or "/", detail=True):
                if (name := info["name"].rstrip("/")) != own:
                    name = name.rpartition("/")[2]
                    found.append((f"{name}/", None) if info["type"] == "directory" else (name, _stamp_in(info)))
            return found

        if most_below:
            raise Failed(Failure.UNLISTED, "fsspec cannot stop a listing that is too long")
        return self._guarded(request)


class HubClient(FileSystemClient):
    """This client reads the Hugging Face Hub at the commits in `pins`, to which it adds each repository that it meets.

    The Hub allows few requests for a file's address, so each address is used until it expires.
    """

    def __init__(self, origin: str, options: Mapping[str, Any], pins: dict[str, str]) -> None:
        super().__init__(origin, options)
        self._lock, self._pinning, self._pins = contextlib.nullcontext(), threading.Lock(), pins
        self._api = library("huggingface_hub").HfApi(options.get("endpoint"), options.get("token"))
        # Small files lie on the Hub itself, and the token goes to no other host.
        headers = self._api._build_hf_headers()  # noqa: SLF001
        settings = {"client_options": options.get("client_options"), "headers": headers}
        self._addresses: dict[str, str] = {}
        self._web = WebClient(divided(self._api.endpoint)[0], settings, "", self._address)

    def _own_path(self, path: str) -> str:
        if not (found := _HUB_PATH.fullmatch(super()._own_path(path))):
            raise Failed(Failure.OTHER, "it names no repository. Write it as hf://datasets/OWNER/NAME/PATH")
        repository, revision, inner = found.groups()
        with self._pinning:
            if (name := f"{repository}@{revision}") not in self._pins:
                own = self._system.resolve_path(repository + f"@{revision}" * bool(revision))
                self._pins[name] = self._api.repo_info(own.repo_id, revision=own.revision, repo_type=own.repo_type).sha
        return f"{repository}@{self._pins[name]}/{inner}".rstrip("/")

    def _address(self, url: str) -> str:
        if (address := self._addresses.get(url)) is None:
            address = self._addresses[url] = self._api.get_hf_file_metadata(url=url).location
        return address

    def _read(self, url: str, start: int, stop: int) -> Bytes:
        is_signed = "?" in self._address(url)
        try:
            return self._web.get(url, start, stop, None)[1]
        except Failed as failure:
            if failure.kind not in (Failure.DENIED, Failure.ABSENT) or not is_signed:
                raise
        self._addresses.pop(url, None)
        raise Failed(Failure.PASSING, "the address that the Hub gave for it has expired")

    def get(self, path: str, start: int, stop: int, stamp: Stamp | None) -> tuple[Stamp, Bytes]:
        def request() -> tuple[Stamp, Bytes]:
            own = self._own_path(path)
            found = stamp or self._stamp(own)
            return found, self._read(self._system.url(own), start, stop) if start < found.size else NOTHING

        return self._guarded(request)
