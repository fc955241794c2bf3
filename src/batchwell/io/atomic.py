"""Writes files that appear whole or not at all."""

from __future__ import annotations

import contextlib
import os
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from batchwell._native.symbols import disabled


def _unnamed(folder: Path) -> int | None:
    """Open a file with no name, which even a kill cannot leave behind. Only Linux has them, and not on every disk."""
    if hasattr(os, "O_TMPFILE") and not disabled("O_TMPFILE") and os.path.isdir("/proc/self/fd"):
        with contextlib.suppress(OSError):
            return os.open(folder, os.O_TMPFILE | os.O_RDWR, 0o666)
    return None


def _link_unnamed(descriptor: int, path: Path) -> None:
    folder = os.open("/proc/self/fd", os.O_RDONLY)
    try:
        os.link(str(descriptor), path, src_dir_fd=folder, follow_symlinks=True)
    finally:
        os.close(folder)


def _publish_new(partial: Path, path: Path) -> None:
    try:
        os.link(partial, path)
    except OSError:
        # Either the name is taken, or this file system has no hard links.
        if os.path.lexists(path):
            raise FileExistsError(f"{path} already exists.") from None
        os.replace(partial, path)


@contextlib.contextmanager
def atomic_file(path: Path, *, overwrite: bool = True, is_private: bool = False) -> Iterator[BinaryIO]:
    """Yield a readable, writable file that takes the name `path` once the block ends without an error.

    Only its owner can read a private one. That suits a cache, since no one else is known to have access to its source.
    """
    partial = path.with_name(f".{path.name[:100]}.{uuid.uuid4().hex}.partial")
    unnamed = _unnamed(path.parent)
    try:
        with open(partial, "x+b") if unnamed is None else open(unnamed, "r+b") as file:
            if is_private:
                os.chmod(file.fileno() if os.chmod in os.supports_fd else partial, 0o600)
            yield file
            file.flush()
            os.fsync(file.fileno())
            if unnamed is not None:
                _link_unnamed(unnamed, partial)
        if overwrite:
            os.replace(partial, path)
        else:
            _publish_new(partial, path)
    finally:
        with contextlib.suppress(OSError):
            partial.unlink()
