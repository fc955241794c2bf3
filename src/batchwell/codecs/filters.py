"""Names the filters that `filter_kernels` undoes, and calls the libraries that have them from Python."""

from __future__ import annotations

import zlib
from typing import NamedTuple

import numpy as np

from batchwell._native.arrays import Bytes

# The numbers are those that the HDF Group has registered.
GZIP, SHUFFLE, FLETCHER32, LZF, BLOSC, LZ4, BITSHUFFLE, ZSTD = 1, 2, 3, 32000, 32001, 32004, 32008, 32015
# These are Zarr's. HDF5's "gzip" is a zlib stream, and its "lz4" has several blocks.
GZIP_FILE, LZ4_BLOCK, CRC32C = -1, -2, -3
NAMES = {
    GZIP: "gzip",
    SHUFFLE: "shuffle",
    FLETCHER32: "fletcher32",
    LZF: "lzf",
    BLOSC: "blosc",
    LZ4: "lz4",
    BITSHUFFLE: "bitshuffle",
    ZSTD: "zstd",
    GZIP_FILE: "gzip",
    LZ4_BLOCK: "lz4",
    CRC32C: "crc32c",
}


class Codec(NamedTuple):
    """One filter of a chunk, with the settings that undoing it takes."""

    number: int
    width: int = 0  # of the elements that were shuffled
    block: int = 0  # bitshuffle's elements in a block; 0 for its default
    inner: int = 0  # what compresses bitshuffle's blocks


class DamagedChunk(Exception):
    """A chunk cannot be decoded. The message says why."""


def room_for(size: int) -> int:
    """Return the most that a chunk of `size` bytes may take between two filters."""
    return size + size // 2 + 1024


def call_library(number: int, source: Bytes, target: Bytes, width: int = 0) -> int:
    """Do the work of a codec's C function by its library's Python call. The kernels deal with any framing.

    Returns:
        The bytes written to `target`, or -1 for bad input. For fletcher32, the checksum of `source`.
    """
    try:
        if number in (GZIP, GZIP_FILE):
            stream = zlib.decompressobj(zlib.MAX_WBITS + (16 if number == GZIP_FILE else 0))
            decoded = np.frombuffer(stream.decompress(source.data, len(target)), np.uint8)
            target[: len(decoded)] = decoded
            return len(decoded) if stream.eof else -1
        import imagecodecs

        if number == FLETCHER32:
            return int(imagecodecs.h5checksum_fletcher32(source.tobytes()))
        options = {"itemsize": width, "blocksize": len(source) // width} if number == BITSHUFFLE else {}
        return len(getattr(imagecodecs, f"{NAMES[number]}_decode")(source.data, out=target.data, **options))
    except (RuntimeError, ValueError, zlib.error):
        return -1
