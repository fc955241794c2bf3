"""Arrays that took long to work out from a source file, kept in the user's cache folder.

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

from batchwell._version import __version__
from batchwell.storage.atomic import atomic_file, cache_folder
from batchwell.storage.files import SourceFile
from batchwell.storage.types import Array

_CHECKSUM_BYTES = hashlib.sha256().digest_size


def _path(file: SourceFile, topic: str) -> Path:
    # Not named by the file's state, so that a changed file replaces its entries and they do not pile up.
    name = hashlib.sha256(json.dumps([os.path.realpath(file.path), topic]).encode()).hexdigest()[:32]
    return cache_folder() / "indexes" / f"{name}.index"


def _checksum(file: SourceFile, topic: str, content: bytes | memoryview) -> bytes:
    """Covers the source's state too, so that stale and damaged entries fail the same test."""
    state = hashlib.sha256(json.dumps([__version__, file.cache_key(), file.fingerprint(), topic]).encode())
    state.update(content)
    return state.digest()


def load(file: SourceFile, topic: str) -> dict[str, Array] | None:
    """What `save` kept on `topic` for this very state of `file`, or None."""
    try:
        with open(_path(file, topic), "rb") as entry:
            checksum, content = entry.read(_CHECKSUM_BYTES), entry.read()
    except OSError:
        return None
    if checksum != _checksum(file, topic, content):
        return None
    with np.load(io.BytesIO(content), allow_pickle=False) as arrays:
        return dict(arrays)


def save(file: SourceFile, topic: str, arrays: Mapping[str, Array]) -> None:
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
