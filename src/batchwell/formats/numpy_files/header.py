"""The header of a .npy file, checked before anything is allocated for it."""

from __future__ import annotations

import io
import math
import tokenize
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from batchwell.errors import DataError

MAGIC = b"\x93NUMPY"
MOST_HEADER_BYTES = 1 << 18
# A compressed member can claim any shape, and a row is allocated before it is decoded.
MOST_ROW_BYTES = 1 << 32


@dataclass(frozen=True)
class Header:
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    fortran_order: bool
    size: int  # of the header itself, after which the values start

    @property
    def data_size(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


def _parse(read: Callable[[int], bytes]) -> Header:
    start = read(8)
    if len(start) < 8 or not start.startswith(MAGIC) or start[6] not in (1, 2, 3):
        raise ValueError("it does not start as a .npy file of version 1 to 3 does")
    width = 2 if start[6] == 1 else 4
    length = int.from_bytes(read(width), "little")
    if length > MOST_HEADER_BYTES:
        raise ValueError(f"its header has {length:,} bytes, and the limit is {MOST_HEADER_BYTES:,}")
    text = read(length)
    if len(text) < length:
        raise ValueError("it ends within its header")
    if start[6] == 3:
        # NumPy has no public reader for version 3, which differs from 2 only in holding UTF-8.
        text = text.decode().encode("latin-1", "backslashreplace")
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # about the headers that Python 2 wrote
        shape, fortran_order, dtype = np.lib.format.read_array_header_2_0(
            io.BytesIO(len(text).to_bytes(4, "little") + text), max_header_size=len(text)
        )
    if min(shape, default=0) < 0 or any(isinstance(size, bool) for size in shape) or dtype.subdtype:
        raise ValueError(f"its shape is {shape}, of {dtype}")
    if math.prod(max(size, 1) for size in shape) * max(dtype.itemsize, 1) >= 1 << 62:
        raise ValueError(f"its shape {shape} is larger than any file")
    return Header(shape, dtype, fortran_order, 8 + width + length)


def read_header(where: str, read: Callable[[int], bytes], file_size: int) -> Header:
    """`read(size)` gives the next bytes of a .npy file that has `file_size` in all."""
    try:
        header = _parse(read)
    except DataError:
        raise
    except (
        ValueError,
        TypeError,
        IndexError,
        SyntaxError,
        RecursionError,
        OverflowError,
        tokenize.TokenError,
    ) as error:
        raise DataError(f"{where}: not a sound NumPy array: {error!s:.200}. Restore it from its source.") from error
    if not header.dtype.hasobject and header.size + header.data_size > file_size:
        raise DataError(
            f"{where}: an array of shape {header.shape} ends at byte {header.size + header.data_size:,}, but there "
            f"are {file_size:,}. It is truncated; restore it from its source."
        )
    return header
