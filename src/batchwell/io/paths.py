"""Finds files and folders by absolute path. A path may lead through a zip or a tar, as `pets.zip/cat/1.jpg` does."""

from __future__ import annotations

import contextlib
import contextvars
import errno
import fnmatch
import glob
import io
import os
import posixpath
import weakref
from collections.abc import Callable, Hashable, Iterator
from pathlib import PurePath
from typing import BinaryIO, TypeAlias, TypeVar, cast

from batchwell.errors import DataError
from batchwell.io.archives import ArchiveStore, open_archive
from batchwell.io.local import LOCAL
from batchwell.io.store import File, FileObject, Stamp, Store

T = TypeVar("T")
AnyPath: TypeAlias = str | os.PathLike[str]

# These are zips by their content, but each is one document.
_DOCUMENT_SUFFIXES = (".xlsx", ".xlsm", ".docx", ".pptx", ".ods", ".odt", ".npz", ".pt", ".pth", ".ckpt")

_archives: weakref.WeakValueDictionary[tuple[str, Stamp], ArchiveStore] = weakref.WeakValueDictionary()
_found: contextvars.ContextVar[dict[Hashable, object] | None] = contextvars.ContextVar("found", default=None)


@contextlib.contextmanager
def listing_once() -> Iterator[None]:
    """Within the block, have `listed_once` keep its results, since every format looks at the same folders."""
    token = _found.set({})
    try:
        yield
    finally:
        _found.reset(token)


def listed_once(key: Hashable, find: Callable[[], T]) -> T:
    """Return what `find` gives. Within `listing_once`, it is called once for each key."""
    found = _found.get()
    if found is None:
        return find()
    if key not in found:
        found[key] = find()
    return cast(T, found[key])


def archive_in(file: File) -> ArchiveStore | None:
    """Return the members of a file, or None if it is not a zip or a plain tar. They are kept while they are in use."""
    key = file.path, file.stamp
    if store := listed_once(key, lambda: _archives.get(key) or open_archive(file)):
        _archives[key] = store
    return store


def on_disk(path: AnyPath) -> str:
    """Return the archive on disk through which a path leads, or else the path itself."""
    above = text = os.fspath(path)
    while not os.path.exists(above) and above != (above := os.path.dirname(above)):
        pass
    return above if os.path.isfile(above) else text


def locate(path: AnyPath) -> tuple[Store, str]:
    """Return the store that would hold `path`, and its key there. No `..` leads out of an archive."""
    text = os.fspath(path)
    outer = on_disk(text)
    store: Store = LOCAL
    key = os.path.abspath(outer)
    inner = posixpath.normpath(text[len(outer) :].replace(os.sep, "/").lstrip("/"))
    for name in () if inner == "." else inner.split("/"):
        if not isinstance(store, ArchiveStore) or store.has_file(key):
            store = archive_in(File(store, key)) or store
        key += "/" + name
    return store, text if store is LOCAL and inner != "." else key


def file_at(path: AnyPath) -> File:
    """Return the file as it is now."""
    return File(*locate(path))


def is_file(path: AnyPath) -> bool:
    """Tell whether `path` is an ordinary file, or a member of an archive."""
    if os.path.isfile(path):
        return True
    store, key = locate(path)
    return isinstance(store, ArchiveStore) and store.has_file(key)


def _as_folder(path: AnyPath) -> tuple[ArchiveStore, str] | None:
    """Return the store and the key of an archive, or of a folder in one."""
    store, key = locate(path)
    if isinstance(store, ArchiveStore) and store.has_folder(key):
        return store, key
    if key.lower().endswith(_DOCUMENT_SUFFIXES) or not is_file(key):
        return None
    archive = archive_in(File(store, key))
    return None if archive is None or archive.is_document else (archive, key)


def is_folder(path: AnyPath) -> bool:
    """Tell whether `path` is a folder, on disk or in an archive, or is an archive itself."""
    return os.path.isdir(path) or _as_folder(path) is not None


def exists(path: AnyPath) -> bool:
    """Tell whether anything is at `path`."""
    return os.path.exists(path) or is_file(path) or is_folder(path)


def folder_in_store(path: AnyPath) -> tuple[Store, str]:
    """Return the store that holds what lies in a folder, and the folder's key there."""
    return (None if os.path.isdir(path) else _as_folder(path)) or (LOCAL, os.path.abspath(path))


def scan(path: AnyPath, *, only_readable: bool = False) -> Iterator[tuple[str, bool]]:
    """Yield the name of each entry of a folder, and whether it is a folder. An archive among them counts as a file.

    `only_readable` leaves out broken links, pipes and devices.
    """
    store, key = folder_in_store(path)
    if isinstance(store, ArchiveStore):
        store.check_readable()
        yield from ((entry.key[len(key) + 1 :], entry.is_folder) for entry in store.list(key))
        return
    # The store's listing takes longer, which shows in a folder of 100,000 files.
    with os.scandir(path) as entries:
        for entry in entries:
            # Only a link costs a system call. Unlike the entry's own method, isdir takes a loop of links for no folder.
            is_link = entry.is_symlink()
            if os.path.isdir(entry.path) if is_link else entry.is_dir():
                yield entry.name, True
            elif not only_readable or (os.path.isfile(entry.path) if is_link else entry.is_file()):
                yield entry.name, False


def open_binary(path: AnyPath) -> BinaryIO:
    """Open a file for reading, as the built-in `open` does."""
    store, key = locate(path)
    return open_member(store, key) if isinstance(store, ArchiveStore) else open(path, "rb")


def open_member(store: ArchiveStore, key: str) -> BinaryIO:
    """Open a member of an archive for reading, or raise OSError if there is none."""
    if not store.has_file(key):
        raise FileNotFoundError(errno.ENOENT, "the archive has no such member", key)
    file = File(store, key)
    # A reader of the first bytes would otherwise leave the whole member among those that the store keeps.
    return io.BytesIO(file.read(0, file.size)) if store.is_compressed(key) else io.BufferedReader(FileObject(file))


def is_within(folder: str, path: str) -> bool:
    """Tell by the names alone whether `path` is in `folder`. The links that a download cache makes are thus allowed."""
    return PurePath(os.path.normpath(path)).is_relative_to(os.path.normpath(folder))


def _matching(folder: str, parts: tuple[str, ...]) -> Iterator[str]:
    part, rest = parts[0], parts[1:]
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
    """Return what a glob matches. If nothing does, the brackets of folders that exist are taken literally."""
    found = glob.glob(pattern, recursive=True)
    whole = PurePath(pattern)
    folder = None if found else next((parent for parent in whole.parents if is_folder(parent)), None)
    if folder is None:
        return found
    if os.path.isdir(folder):
        return glob.glob(os.path.join(glob.escape(str(folder)), whole.relative_to(folder)), recursive=True)
    return list(dict.fromkeys(_matching(str(folder), whole.relative_to(folder).parts)))


def read_small(path: AnyPath, limit: int) -> bytes:
    """Return the content of a file of metadata, which may have up to `limit` bytes."""
    with contextlib.closing(file_at(path)) as file:
        if file.size > limit:
            raise DataError(f"{path}: the file is over the limit of {limit >> 20} MiB. Restore or remove it.")
        return file.read(0, file.size)
