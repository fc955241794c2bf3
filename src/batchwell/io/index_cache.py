"""Keeps what took long to work out from source files, in the user's cache folder.

The cache is only ever a shortcut: an entry that is stale, damaged or unwritable counts as absent.
"""

from __future__ import annotations

import contextlib
import hashlib
import io
import json
import os
import zipfile
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path

import numpy as np

from batchwell._native.arrays import Array
from batchwell._version import __version__
from batchwell.io.atomic import atomic_file
from batchwell.io.store import File

_CHECKSUM_BYTES = hashlib.sha256().digest_size
_LARGE_FILE_BYTES = 1 << 26


def _folder() -> Path:
    """Return the user's cache folder, which may not exist or be writable."""
    import platformdirs

    return Path(os.environ.get("BATCHWELL_CACHE_DIR") or platformdirs.user_cache_dir("batchwell"))


def _path(name: object) -> Path:
    return _folder() / "indexes" / f"{hashlib.sha256(json.dumps(name).encode()).hexdigest()[:32]}.index"


def _checksum(state: object, content: bytes) -> bytes:
    """Return a checksum that covers the source's state too, so that stale and damaged entries fail the same test."""
    checksum = hashlib.sha256(json.dumps([__version__, state]).encode())
    checksum.update(content)
    return checksum.digest()


def load_bytes(name: object, state: object) -> bytes | None:
    """Return what `save_bytes` kept under `name` for this very `state`, or None. Both are anything that JSON holds."""
    try:
        with open(_path(name), "rb") as entry:
            checksum, content = entry.read(_CHECKSUM_BYTES), entry.read()
    except OSError:
        return None
    return content if checksum == _checksum([name, state], content) else None


def save_bytes(name: object, state: object, content: bytes) -> None:
    """Keep `content`. It replaces that of any other state, so that entries do not pile up as a file changes."""
    with contextlib.suppress(OSError):
        path = _path(name)
        path.parent.mkdir(parents=True, exist_ok=True)
        with atomic_file(path, is_private=True) as entry:
            entry.write(_checksum([name, state], content))
            entry.write(content)


def load_or_build_bytes(name: object, state: object, build: Callable[[], bytes]) -> bytes:
    """Return what is cached under `name` for this `state`, or else build it and cache it."""
    if (content := load_bytes(name, state)) is None:
        save_bytes(name, state, content := build())
    return content


def _name_and_state(file: File, topic: str) -> tuple[object, object]:
    # A server's version is as good as these, which would each take a request.
    spots = None if file.store.reads_by_request else file.fingerprint()
    return [file.store.canonical(file.path), topic], [file.cache_key(), spots]


def load(file: File, topic: str) -> dict[str, Array] | None:
    """Return the arrays that `save` kept on `topic` for this very state of `file`, or None."""
    content = load_bytes(*_name_and_state(file, topic))
    if content is None:
        return None
    with np.load(io.BytesIO(content), allow_pickle=False) as arrays:
        return dict(arrays)


def save(file: File, topic: str, arrays: Mapping[str, Array]) -> None:
    content = io.BytesIO()
    with zipfile.ZipFile(content, "w") as archive:
        for name, array in arrays.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.save(member, array, allow_pickle=False)
    save_bytes(*_name_and_state(file, topic), content.getvalue())


@contextlib.contextmanager
def _turn(file: File, topic: str) -> Iterator[bool]:
    """Let one process of a machine at a time index a remote or large file, since that may read all of it."""
    is_costly = file.store.reads_by_request or file.size >= _LARGE_FILE_BYTES
    with contextlib.ExitStack() as stack:
        with contextlib.suppress(OSError, ImportError):
            if is_costly:
                import fcntl

                path = _path(_name_and_state(file, topic)[0]).with_suffix(".lock")
                path.parent.mkdir(parents=True, exist_ok=True)
                fcntl.flock(stack.enter_context(path.open("ab")), fcntl.LOCK_EX)
        yield is_costly


def load_or_build(file: File, topic: str, build: Callable[[], dict[str, Array]]) -> dict[str, Array]:
    """Return the arrays that are kept on `topic` for this state of `file`, or else build and keep them."""
    if (arrays := load(file, topic)) is None:
        with _turn(file, topic) as may_have_waited:
            if not may_have_waited or (arrays := load(file, topic)) is None:
                save(file, topic, arrays := build())
    return arrays
