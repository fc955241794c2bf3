"""Reads many whole files in one GIL-free call."""

from __future__ import annotations

import os
from typing import Any

import numpy as np

from batchwell.storage.jit import kernel
from batchwell.storage.native import external
from batchwell.storage.read_kernels import CAN_READ, read_exactly
from batchwell.storage.types import Bytes, Rows

_open = external("open", "int32(intp, int32)")
_lseek = external("lseek", "int64(int32, int64, int32)")
_close = external("close", "int32(int32)")

CAN_READ_FILES: bool = CAN_READ and _open.found and _lseek.found and _close.found

# Without O_NONBLOCK, opening a named pipe would wait for a writer.
_FLAGS = os.O_RDONLY | getattr(os, "O_CLOEXEC", 0) | getattr(os, "O_NONBLOCK", 0)
_SEEK_END = os.SEEK_END


@kernel
def read_files(paths: Bytes, out: Bytes, edges: Rows) -> None:
    """Read file `i` of `paths`, each of which ends with a zero, into `out[edges[i]:edges[i + 1]]`.

    That range is left empty for a file that cannot be read or does not fit.
    """
    at = filled = edges[0] = 0
    address: Any = np.int64(out.ctypes.data)
    for index in range(1, len(edges)):
        descriptor = _open(np.int64(paths.ctypes.data) + at, _FLAGS)
        if descriptor >= 0:
            size = _lseek(descriptor, 0, _SEEK_END)
            if 0 < size <= len(out) - filled and read_exactly(descriptor, address + filled, size, 0):
                filled += size
            _close(descriptor)
        edges[index] = filled
        while paths[at]:
            at += 1
        at += 1
