"""Tensors that are stored as their bytes, plain or compressed with zlib."""

from __future__ import annotations

import math
import zlib
from collections.abc import Sequence

import numpy as np

from batchwell._native.arrays import Array, Bytes
from batchwell.formats.tfds.features import Leaf
from batchwell.formats.tfds.records.pieces import LARGEST_RECORD, TOO_LARGE

_INFLATE_STEP = 16 << 20


def _measure(stored: memoryview, most: int) -> int:
    """The inflated size, found without keeping the data. Counting stops once it is over `most`."""
    inflater, size = zlib.decompressobj(), 0
    rest: bytes | memoryview = stored
    while size <= most and not inflater.eof:
        piece = inflater.decompress(rest, _INFLATE_STEP)
        if not piece:
            break
        rest, size = inflater.unconsumed_tail, size + len(piece)
    return size


def _inflate(stored: memoryview, most: int) -> bytes:
    inflater = zlib.decompressobj()
    data = inflater.decompress(stored, min(most, _INFLATE_STEP) + 1)
    if len(data) > min(most, _INFLATE_STEP):
        if _measure(stored, most) > most:
            raise ValueError(TOO_LARGE if most == LARGEST_RECORD else "it is larger than its shape")
        data += inflater.decompress(inflater.unconsumed_tail)
    if not inflater.eof:
        raise ValueError("its zlib data is cut short")
    return data


def decode_tensor(leaf: Leaf, stored: Bytes, shape: Sequence[int | None]) -> Array:
    """A tensor that may be read-only. `shape` has at most one None. Raises ValueError or zlib.error if they differ."""
    known = [size for size in shape if size is not None]
    if any(size != fixed for size, fixed in zip(shape, leaf.shape, strict=True) if fixed is not None):
        raise ValueError(f"its shape is {tuple(shape)}, not {leaf.shape}")
    if min(known, default=0) < 0:
        raise ValueError(f"its shape is {tuple(shape)}")
    step = math.prod(known) * leaf.dtype.itemsize
    if step > LARGEST_RECORD:
        raise ValueError(f"its shape is {tuple(shape)}, so {TOO_LARGE}")
    data = _inflate(stored.data, LARGEST_RECORD if None in shape else step) if leaf.encoding == "zlib" else stored.data
    count = len(data) // step if None in shape and step else 1
    if len(data) != count * step:
        raise ValueError(f"{len(data):,} bytes do not make the shape {tuple(shape)} of {leaf.dtype}")
    if leaf.dtype.kind == "b" and np.frombuffer(data, np.uint8).max(initial=0) > 1:
        raise ValueError("it has a value that does not fit bool")
    return np.frombuffer(data, leaf.dtype).reshape([count if size is None else size for size in shape])
