"""Reads the header of a .npy file, and checks it before anything is allocated for it."""

from __future__ import annotations

import functools
import io
import math
import tokenize
import warnings
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from batchwell._native.arrays import DType

NPY_MAGIC = b"\x93NUMPY"
_MOST_HEADER_BYTES = 1 << 18


@dataclass(frozen=True)
class NpyHeader:
    """What a .npy file says of its array."""

    shape: tuple[int, ...]
    dtype: DType
    fortran_order: bool
    size: int  # of the header itself, after which the values start

    @property
    def data_size(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


# The files of one field mostly have the same header, and parsing it takes longer than reading a small array.
@functools.lru_cache(maxsize=256)
def _parsed(text: bytes, version: int, size: int) -> NpyHeader:
    if version == 3:
        # NumPy has no public reader for version 3, which differs from 2 only in holding UTF-8.
        text = text.decode().encode("latin-1", "backslashreplace")
    stream = io.BytesIO(len(text).to_bytes(4, "little") + text)
    try:
        with warnings.catch_warnings(action="ignore"):  # about the headers that Python 2 wrote
            shape, fortran_order, dtype = np.lib.format.read_array_header_2_0(stream, max_header_size=len(text))
    except (TypeError, IndexError, SyntaxError, RecursionError, OverflowError, tokenize.TokenError) as error:
        raise ValueError(str(error)) from error
    if min(shape, default=0) < 0 or any(isinstance(length, bool) for length in shape) or dtype.subdtype:
        raise ValueError(f"its shape is {shape}, of {dtype}")
    if math.prod(max(length, 1) for length in shape) * max(dtype.itemsize, 1) >= 1 << 62:
        raise ValueError(f"its shape {shape} is larger than any file")
    return NpyHeader(shape, dtype, fortran_order, size)


def read_npy_header(read: Callable[[int], bytes]) -> NpyHeader:
    """Return the header of the file whose next bytes `read(size)` gives. Raise ValueError if it is invalid."""
    start = read(8)
    if len(start) < 8 or not start.startswith(NPY_MAGIC) or start[6] not in (1, 2, 3):
        raise ValueError("it does not start as a .npy file of version 1 to 3 does")
    width = 2 if start[6] == 1 else 4
    length = int.from_bytes(read(width), "little")
    if length > _MOST_HEADER_BYTES:
        raise ValueError(f"its header has {length:,} bytes, and the limit is {_MOST_HEADER_BYTES:,}")
    text = read(length)
    if len(text) < length:
        raise ValueError("it ends within its header")
    return _parsed(text, start[6], 8 + width + length)
