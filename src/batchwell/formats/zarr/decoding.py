"""Decodes the chunks that the kernels cannot: transposed ones, those of text, and those that need zarr-python."""

from __future__ import annotations

import contextlib
import math
import struct

import numpy as np

from batchwell._native.arrays import Array
from batchwell.codecs.chunks import MAX_CHUNK_BYTES
from batchwell.codecs.filters import DamagedChunk, room_for
from batchwell.formats.zarr.metadata import VLEN_TEXT, ArraySpec, parse_metadata

# Few chunks compress better than this, so room for the largest allowed is rarely set aside.
_USUAL_RATIO = 256


def _by_library(foreign: str, data: bytes, rank: int) -> Array:
    """Decode one chunk. The library sees nothing else of the store, so absence and shards stay our own matter."""
    import zarr
    from zarr.core.buffer.cpu import Buffer

    metadata = parse_metadata(foreign)
    store = zarr.storage.MemoryStore({".".join("0" * rank): Buffer.from_bytes(data)})
    try:
        return np.asarray(zarr.Array(zarr.AsyncArray(metadata, zarr.storage.StorePath(store)))[...])
    except Exception as error:  # Each codec has errors of its own.
        raise DamagedChunk(f"zarr-python says: {error!r:.200}") from error


def _items(data: bytes, count: int, is_text: bool) -> Array:
    """Split the bytes of a chunk whose elements each start with their length."""
    items, stop = [], 4
    with contextlib.suppress(struct.error, UnicodeDecodeError):
        if struct.unpack_from("<I", data)[0] == count:
            for _ in range(count):
                start = stop + 4
                stop = start + struct.unpack_from("<I", data, stop)[0]
                items.append(data[start:stop].decode() if is_text else data[start:stop])
    if len(items) != count or stop != len(data):
        raise DamagedChunk(f"it does not hold {count:,} {'texts in UTF-8' if is_text else 'strings of bytes'}")
    return np.array(items, object)


def _undone(spec: ArraySpec, stored: bytes) -> bytes:
    """Undo our own codecs, where the size of the result is not known."""
    from batchwell.codecs.filter_kernels import undo

    with contextlib.suppress(DamagedChunk):
        return undo(stored, spec.codecs, min(_USUAL_RATIO * len(stored) + 1024, MAX_CHUNK_BYTES))
    return undo(stored, spec.codecs, MAX_CHUNK_BYTES)


def chunk_values(spec: ArraySpec, stored: bytes) -> Array:
    """Return the elements of one chunk in its own shape, or raise DamagedChunk."""
    from batchwell.codecs.filter_kernels import undo

    count = math.prod(spec.chunks)
    if spec.foreign:
        values = _by_library(spec.foreign, _undone(spec, stored), len(spec.chunks))
        return values.astype(spec.dtype, copy=False).reshape(spec.chunks)
    if spec.vlen:
        values = _items(_undone(spec, stored), count, spec.vlen == VLEN_TEXT)
    else:
        size = count * spec.dtype.itemsize
        data = undo(stored, spec.codecs, room_for(size))
        if len(data) != size:
            raise DamagedChunk(f"it decodes to {len(data):,} bytes instead of {size:,}")
        values = np.frombuffer(data, spec.dtype)
    return values.reshape([spec.chunks[axis] for axis in spec.axes]).transpose(np.argsort(spec.axes))
