"""Caches the descriptions of many files, so that opening them again costs a `stat` for each."""

from __future__ import annotations

import contextlib
import functools
import importlib
import io
import os
import pickle
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from batchwell._native.hashing import code_digest, digest
from batchwell._native.symbols import DISABLE_VARIABLE
from batchwell.dataset.table import Source
from batchwell.errors import DataError
from batchwell.io import index_cache
from batchwell.io.fetching import concurrently
from batchwell.io.paths import file_at, outer_store, remote_store
from batchwell.io.progress import progress
from batchwell.io.store import File, Stamp, Store

# Fewer files than this are described about as fast as they are looked up.
FEWEST_FILES = 64
# Beside Batchwell's own classes, a description may be made only of these, so that loading one runs nothing else.
_PLAIN_NAMES = {
    "builtins": {"range", "slice"},
    "numpy": {"dtype", "ndarray"},
    "numpy._core.multiarray": {"_reconstruct", "scalar"},
    "numpy._core.numeric": {"_frombuffer"},
    "batchwell.io.local": {"LOCAL"},
}


@functools.cache
def _allowed(module: str, name: str) -> object:
    is_plain = name in _PLAIN_NAMES.get(module, ())
    if is_plain or module.startswith("batchwell."):
        value = getattr(importlib.import_module(module), name, None)
        if is_plain or (isinstance(value, type) and value.__module__ == module):
            return value
    raise pickle.UnpicklingError(f"A description may not hold {module}.{name}.")


class _DescribedFile:
    """Stands in a pickle for the file that is described."""


class _Pickler(pickle.Pickler):
    """Pickles a description without its file, and refuses one that depends on any other file."""

    file: File

    # Unlike `persistent_id`, this is not called for each number and string.
    def reducer_override(self, value: object) -> Any:
        if isinstance(value, File) and (value.path, value.stamp) == (self.file.path, self.file.stamp):
            return _DescribedFile, ()
        # A remote store holds the user's secrets.
        if isinstance(value, File | Stamp) or (isinstance(value, Store) and value.reads_by_request):
            raise pickle.PicklingError("The description depends on another file.")
        return NotImplemented


class _Unpickler(pickle.Unpickler):
    """Makes a description of its file as that is now."""

    file: File

    def find_class(self, module: str, name: str) -> object:
        if (kind := _allowed(module, name)) is not _DescribedFile:
            return kind
        # To refer to `self` would make a cycle through the unpickler's memo.
        file = self.file
        return lambda: file


def _pickled(source: Source, file: File) -> bytes | None:
    pickler = _Pickler(content := io.BytesIO(), pickle.HIGHEST_PROTOCOL)
    pickler.file = file
    with contextlib.suppress(pickle.PicklingError):
        pickler.dump(source)
        return content.getvalue()
    return None


def _unpickled(content: bytes, file: File) -> Source | None:
    unpickler = _Unpickler(io.BytesIO(content))
    unpickler.file = file
    with contextlib.suppress(pickle.UnpicklingError):
        source: Source = unpickler.load()
        return source
    return None


def describe_all(paths: Sequence[Path], asked: object, describe: Callable[[Path], Source]) -> list[Source]:
    """Describe each file, unless the same was `asked` of it before and it has not changed since."""
    try:
        topic = digest(pickle.dumps(asked))
    except (pickle.PicklingError, TypeError, AttributeError):
        return list(map(describe, paths))
    # One entry serves any of the files beside the first, so that a growing folder describes only its new ones.
    name = [str(paths[0].parent), topic]
    state = [code_digest(), np.__version__, os.environ.get(DISABLE_VARIABLE)]
    entry = index_cache.load_bytes(name, state)
    cached: dict[str, tuple[str, bytes]] = _Unpickler(io.BytesIO(entry)).load() if entry else {}
    new: dict[str, tuple[str, bytes]] = {}

    def remembered(path: Path) -> Source:
        try:
            file = file_at(path)
        except DataError:
            return describe(path)
        # A local path is looked up as it is, which saves following its links.
        version = file.cache_key() if file.store.reads_by_request else repr(file.stamp)
        cached_version, content = cached.get(file.path, ("", b""))
        source = _unpickled(content, file) if cached_version == version else None
        if source is None:
            source = describe(path)
            if pickled := _pickled(source, file):
                new[file.path] = version, pickled
        return source

    sources, store = [], outer_store(paths[0])
    with progress("Opening files", len(paths)) as advance:
        for source in concurrently(remembered, paths, store.files_at_once):
            sources.append(source)
            advance(1)
    # A description that met a fault of the network may lack what could not be read.
    if new and not (store.reads_by_request and remote_store().service.outage):
        present = {
            path: description for path, description in cached.items() if store.reads_by_request or os.path.exists(path)
        }
        index_cache.save_bytes(name, state, pickle.dumps(present | new))
    return sources
