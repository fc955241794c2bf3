"""Keeps arrays that took long to work out from a source file, in the user's cache folder.

The cache is only ever a shortcut: an entry that is stale, damaged or unwritable counts as absent.
"""

from __future__ import annotations

import contextlib
import hashlib
import io
import json
import os
import zipfile
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from batchwell._native.arrays import Array
from batchwell._version import __version__
from batchwell.io.atomic import atomic_file
from batchwell.io.store import File

_CHECKSUM_BYTES = hashlib.sha256().digest_size


def _folder() -> Path:
    """Return the user's cache folder, which may not exist or be writable."""
    import platformdirs

    return Path(os.environ.get("BATCHWELL_CACHE_DIR") or platformdirs.user_cache_dir("batchwell"))


def _path(file: File, topic: str) -> Path:
    # Not named by the file's state, so that a changed file replaces its entries and they do not pile up.
    name = hashlib.sha256(json.dumps([file.store.canonical(file.path), topic]).encode()).hexdigest()[:32]
    return _folder() / "indexes" / f"{name}.index"


def _checksum(file: File, topic: str, content: bytes | memoryview) -> bytes:
    """Return a checksum that covers the source's state too, so that stale and damaged entries fail the same test."""
    state = hashlib.sha256(json.dumps([__version__, file.cache_key(), file.fingerprint(), topic]).encode())
    state.update(content)
    return state.digest()


def load(file: File, topic: str) -> dict[str, Array] | None:
    """Return what `save` kept on `topic` for this very state of `file`, or None."""
    try:
        with open(_path(file, topic), "rb") as entry:
            checksum, content = entry.read(_CHECKSUM_BYTES), entry.read()
    except OSError:
        return None
    if checksum != _checksum(file, topic, content):
        return None
    with np.load(io.BytesIO(content), allow_pickle=False) as arrays:
        return dict(arrays)


def save(file: File, topic: str, arrays: Mapping[str, Array]) -> None:
    content = io.BytesIO()
    with zipfile.ZipFile(content, "w") as archive:
        for name, array in arrays.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.save(member, array, allow_pickle=False)
    with contextlib.suppress(OSError):
        path = _path(file, topic)
        path.parent.mkdir(parents=True, exist_ok=True)
        with atomic_file(path) as entry:
            entry.write(_checksum(file, topic, content.getbuffer()))
            entry.write(content.getbuffer())
