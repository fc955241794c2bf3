"""Finds files and folders by absolute path or URL. Either may lead through an archive, as `pets.zip/cat/1.jpg` does."""

from __future__ import annotations

import contextlib
import contextvars
import fnmatch
import glob
import io
import os
import posixpath
import weakref
from collections.abc import Callable, Hashable, Iterator, Sequence
from pathlib import PurePath
from typing import TYPE_CHECKING, BinaryIO, TypeAlias, TypeVar, cast

from batchwell.errors import DataError
from batchwell.io.archives import ArchiveStore, open_archive
from batchwell.io.local import LOCAL
from batchwell.io.store import HEADER_BUFFER_BYTES, File, FileObject, Stamp, Store
from batchwell.io.urls import absolute, divided, is_url, normalised

if TYPE_CHECKING:
    from batchwell.io.remote.store import RemoteStore

T = TypeVar("T")
AnyPath: TypeAlias = str | os.PathLike[str]

# These are zips by their content, but each is one document.
_DOCUMENT_SUFFIXES = (".xlsx", ".xlsm", ".docx", ".pptx", ".ods", ".odt", ".npz", ".pt", ".pth", ".ckpt")

_ARCHIVE_SUFFIXES = (".zip", ".tar")

_archives: weakref.WeakValueDictionary[tuple[Store, str, Stamp], ArchiveStore] = weakref.WeakValueDictionary()
_listings: contextvars.ContextVar[dict[Hashable, object] | None] = contextvars.ContextVar("listings", default=None)
_remote: contextvars.ContextVar[Callable[[], RemoteStore]] = contextvars.ContextVar("remote")


@contextlib.contextmanager
def reaching(store: Callable[[], RemoteStore]) -> Iterator[None]:
    """Within the block, find URLs in the store that this function gives, which has the user's options."""
    token = _remote.set(store)
    try:
        yield
    finally:
        _remote.reset(token)


def remote_store() -> RemoteStore:
    """Return the store of URLs. Only `reaching` gives one."""
    return _remote.get()()


def outer_store(path: object) -> Store:
    """Return the store in which a path starts, which says what a read costs. Unlike `locate`, it reads nothing."""
    return remote_store() if is_url(path) else LOCAL


@contextlib.contextmanager
def listing_once() -> Iterator[None]:
    """Within the block, have `listed_once` keep its results, since every format looks at the same folders."""
    token = _listings.set({})
    try:
        yield
    finally:
        _listings.reset(token)


def listed_once(key: Hashable, find: Callable[[], T]) -> T:
    """Return what `find` gives. Within `listing_once`, it is called once for each key."""
    listings = _listings.get()
    if listings is None:
        return find()
    if key not in listings:
        listings[key] = find()
    return cast(T, listings[key])


def archive_in(file: File) -> ArchiveStore | None:
    """Return the members of a file, or None if it is not a zip or a plain tar. They are kept while they are in use."""
    key = file.store, file.path, file.stamp
    if store := listed_once(key, lambda: _archives.get(key) or open_archive(file)):
        _archives[key] = store
    return store


def on_disk(path: AnyPath) -> str:
    """Return the archive on disk through which a path leads, or else the path itself."""
    above = text = os.fspath(path)
    while not os.path.exists(above) and above != (above := os.path.dirname(above)):
        pass
    return above if os.path.isfile(above) else text


def _in_remote_store(url: str) -> tuple[Store, str, str]:
    """Return the store of a URL, the object through which it leads or else itself, and the rest of it."""
    store = remote_store()
    key, path = divided(normalised(url))
    names = path.split("/") if path else []
    while names:
        key += "/" + names.pop(0)
        # To ask about every folder on the way would take a request for each.
        if names and (store.has_file(key) if key.lower().endswith(_ARCHIVE_SUFFIXES) else store.is_known_file(key)):
            break
    return store, key, "/".join(names) or "."


def locate(path: AnyPath) -> tuple[Store, str]:
    """Return the store that would hold `path`, and its key there. No `..` leads out of an archive."""
    if is_url(text := os.fspath(path)):
        store, key, inner = _in_remote_store(text)
    elif os.path.isfile(text):
        return LOCAL, os.path.abspath(text)
    else:
        store, key = LOCAL, os.path.abspath(outer := on_disk(text))
        inner = posixpath.normpath(text[len(outer) :].replace(os.sep, "/").lstrip("/"))
    for name in () if inner == "." else inner.split("/"):
        if store is LOCAL or _has_file(store, key):
            store = archive_in(File(store, key)) or store
        key += "/" + name
    return store, text if store is LOCAL and inner != "." else key


def _has_file(store: Store, key: str) -> bool:
    return store is not LOCAL and cast("ArchiveStore | RemoteStore", store).has_file(key)


def survey(urls: Sequence[str]) -> None:
    """Ask at once about many URLs that are about to be looked at. A fault is left for that look to report."""
    with contextlib.suppress(DataError):
        if urls:
            remote_store().survey(urls)


def file_at(path: AnyPath) -> File:
    """Return the file as it is now."""
    return File(*locate(path))


def is_file(path: AnyPath) -> bool:
    """Tell whether `path` is an ordinary file, an object, or a member of an archive."""
    return (not is_url(path) and os.path.isfile(path)) or _has_file(*locate(path))


def _as_folder(path: AnyPath) -> tuple[Store, str] | None:
    """Return the store and the key of an archive, or of a folder in one or at a URL."""
    store, key = locate(path)
    if store is not LOCAL and cast("ArchiveStore | RemoteStore", store).has_folder(key):
        return store, key
    if key.lower().endswith(_DOCUMENT_SUFFIXES) or not is_file(key):
        return None
    archive = archive_in(File(store, key))
    return None if archive is None or archive.is_document else (archive, key)


def is_folder(path: AnyPath) -> bool:
    """Tell whether `path` is a folder, on disk, at a URL or in an archive, or is an archive itself."""
    return os.path.isdir(path) or _as_folder(path) is not None


def exists(path: AnyPath) -> bool:
    """Tell whether anything is at `path`."""
    return os.path.exists(path) or is_file(path) or is_folder(path)


def folder_in_store(path: AnyPath) -> tuple[Store, str]:
    """Return the store that holds what lies in a folder, and the folder's key there."""
    return (None if os.path.isdir(path) else _as_folder(path)) or (
        locate(path) if is_url(path) else (LOCAL, absolute(path))
    )


def _leads_to_folder(entry: os.DirEntry[str]) -> bool:
    # Only a link costs a system call. Unlike the entry's own method, isdir takes a loop of links for no folder.
    return entry.is_dir(follow_symlinks=False) or os.path.isdir(entry.path)


def scan(path: AnyPath, *, only_readable: bool = False) -> Iterator[tuple[str, bool]]:
    """Yield the name of each entry of a folder, and whether it is a folder. An archive among them counts as a file.

    `only_readable` leaves out broken links, pipes and devices.
    """
    store, key = folder_in_store(path)
    if isinstance(store, ArchiveStore):
        store.check_readable()
    if store is not LOCAL:
        yield from ((entry.key[len(key) + 1 :], entry.is_folder) for entry in store.list(key))
        return
    # The store's listing takes longer, which shows in a folder of 100,000 files.
    with os.scandir(path) as entries:
        for entry in entries:
            if entry.is_file(follow_symlinks=False):
                yield entry.name, False
            elif _leads_to_folder(entry):
                yield entry.name, True
            elif not only_readable or os.path.isfile(entry.path):
                yield entry.name, False


def files_and_folders(path: AnyPath) -> tuple[list[str], list[str]]:
    """Return the names that `scan` gives, of files and of folders, in less time for each."""
    if not os.path.isdir(path):
        listed = list(scan(path))
        return [name for name, is_folder in listed if not is_folder], [name for name, is_folder in listed if is_folder]
    files, folders = list[str](), list[str]()
    with os.scandir(path) as entries:
        for entry in entries:
            (files if entry.is_file(follow_symlinks=False) or not _leads_to_folder(entry) else folders).append(
                entry.name
            )
    return files, folders


def open_binary(path: AnyPath) -> BinaryIO:
    """Open a file for reading, as the built-in `open` does."""
    store, key = locate(path)
    return open(path, "rb") if store is LOCAL else open_member(store, key)


def open_member(store: Store, key: str) -> BinaryIO:
    """Open an object, or a member of an archive, for reading. Raise OSError if there is none."""
    store.stat(key)
    file = File(store, key)
    # A reader of the first bytes would otherwise leave the whole member among those that the store keeps.
    is_whole = isinstance(store, ArchiveStore) and store.is_compressed(key)
    return io.BytesIO(file.read(0, file.size)) if is_whole else io.BufferedReader(FileObject(file), HEADER_BUFFER_BYTES)


def is_within(folder: str, path: str) -> bool:
    """Tell by the names alone whether `path` is in `folder`. The links that a download cache makes are thus allowed."""
    return PurePath(normalised(path)).is_relative_to(normalised(folder))


def _matching(folder: str, parts: tuple[str, ...]) -> Iterator[str]:
    part, rest = parts[0], parts[1:]
    if is_url(folder) and rest and not glob.has_magic(part):
        # The folders on the way may be huge, or not for this user to list.
        yield from _matching(f"{folder}/{part}", rest)
        return
    if part == "**" and rest:
        yield from _matching(folder, rest)
    for name, has_entries in scan(folder):
        path = f"{folder}/{name}"
        if name == "__MACOSX" or (name[0] == "." and part[0] != "."):
            continue
        if not rest and fnmatch.fnmatchcase(name, part):
            yield path
        if has_entries and (part == "**" or (rest and fnmatch.fnmatchcase(name, part))):
            yield from _matching(path, parts if part == "**" else rest)


def matches(pattern: str) -> list[str]:
    """Return what a glob matches. A folder that exists is taken as it is spelt, even with brackets in its name."""
    if is_url(pattern):
        origin, path = divided(pattern)
        return list(dict.fromkeys(_matching(origin, tuple(path.split("/"))))) if glob.has_magic(path) else []
    whole = PurePath(pattern)
    folder = next((parent for parent in whole.parents if is_folder(parent)), None)
    if folder is None:
        return []
    if not os.path.isdir(folder):
        return list(dict.fromkeys(_matching(str(folder), whole.relative_to(folder).parts)))
    if glob.has_magic(str(folder)):
        pattern = os.path.join(glob.escape(str(folder)), whole.relative_to(folder))
    above, last = os.path.split(pattern)
    if not glob.has_magic(last) or last == "**" or not above.strip("*/"):
        return glob.glob(pattern, recursive=True)
    # The last folders hold nearly all the names, and glob spends several times as long on each as listing it takes.
    paths: list[str] = []
    for prefix in glob.glob(os.path.join(above, ""), recursive=True):
        with contextlib.suppress(OSError):
            names = fnmatch.filter(os.listdir(prefix), last)
            paths += [prefix + name for name in names if name[0] != "." or last[0] == "."]
    return paths


def read_small(path: AnyPath, limit: int) -> bytes:
    """Return the content of a file of metadata, which may have up to `limit` bytes."""
    with contextlib.closing(file_at(path)) as file:
        if file.size > limit:
            raise DataError(f"{path}: the file is over the limit of {limit >> 20} MiB. Restore or remove it.")
        return file.read(0, file.size)


def shared_folder(paths: Sequence[str]) -> str:
    """Return the start that all of `paths` share, up to and with its last slash. That may be empty."""
    # `commonpath` would drop a slash of a URL, and is several times slower.
    shared = os.path.commonprefix(list(paths))  # noqa: RUF071
    return shared[: max(shared.rfind("/"), shared.rfind(os.sep)) + 1]
