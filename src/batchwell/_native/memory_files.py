"""Makes Linux's files that lie in memory and in no folder.

They come from the C library, since the Pythons of conda are built without `os.memfd_create`.
"""

from __future__ import annotations

import ctypes
import os
import sys

from batchwell._native.symbols import address_of

_CLOSE_ON_EXEC = 1


def has_memory_files() -> bool:
    """Tell whether this platform has such files."""
    return sys.platform == "linux" and address_of("memfd_create") is not None


def new_memory_file(name: str) -> int:
    """Return the descriptor of a new, empty file. Its name is only a label."""
    descriptor: int = ctypes.CDLL(None, use_errno=True).memfd_create(name.encode(), _CLOSE_ON_EXEC)
    if descriptor < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return descriptor
