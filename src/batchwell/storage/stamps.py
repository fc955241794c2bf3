"""Tells whether a file is still the one that was opened."""

from __future__ import annotations

import ctypes
import os
import struct
from typing import Any, NamedTuple

from batchwell.storage.native import disabled


class Stamp(NamedTuple):
    inode: int
    size: int
    modified: int

    @classmethod
    def of(cls, status: os.stat_result) -> Stamp:
        return cls(status.st_ino, status.st_size, status.st_mtime_ns)


def _find_statx() -> Any:
    try:
        return None if disabled("statx") else ctypes.PyDLL(None).statx
    except (AttributeError, OSError, TypeError):
        return None


_statx = _find_statx()
_STATX_BUFFER = ctypes.c_char * 256
_STATX_FIELDS = struct.Struct("=32xQQ64xqI")
AT_EMPTY_PATH = 0x1000
STATX_BASIC_STATS = 0x7FF


def unchanged(descriptor: int, stamp: Stamp) -> bool:
    """Whether the open file still has `stamp`."""
    # This runs on every batch, and os.fstat would give up the GIL for 5 ms under a busy training loop.
    if _statx is not None:
        buffer = _STATX_BUFFER()
        if _statx(descriptor, b"", AT_EMPTY_PATH, STATX_BASIC_STATS, buffer) == 0:
            inode, size, seconds, nanoseconds = _STATX_FIELDS.unpack_from(buffer)
            if (inode, size, seconds * 1_000_000_000 + nanoseconds) == stamp:
                return True
    return Stamp.of(os.fstat(descriptor)) == stamp
