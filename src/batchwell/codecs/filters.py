"""Undoes the compression and the other filters of a chunk, in plain Python. `filter_kernels` is its GIL-free twin."""

from __future__ import annotations

import struct
import zlib
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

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
    """A codec is one filter of a chunk, with the settings that undoing it takes."""

    number: int
    width: int = 0  # of the elements that were shuffled
    block: int = 0  # bitshuffle's elements in a block; 0 for its default
    inner: int = 0  # what compresses bitshuffle's blocks


class DamagedChunk(Exception):
    """The message says what is wrong with the chunk."""


def room_for(size: int) -> int:
    """Return the most that a chunk of `size` bytes may take between two filters."""
    return size + size // 2 + 1024


def undo(data: bytes, codecs: Sequence[Codec], room: int, skipped: int = 0) -> bytes:
    """Undo `codecs`, but for those with a bit in `skipped`. No step may give more than `room` bytes."""
    for index in reversed(range(len(codecs))):
        if not skipped >> index & 1:
            try:
                data = _UNDO[codecs[index].number](data, codecs[index], room)
            except (RuntimeError, ValueError, struct.error, zlib.error) as error:
                raise DamagedChunk(f"its {NAMES[codecs[index].number]} data cannot be decoded ({error})") from error
    return data


def decode_chunk(data: bytes, codecs: Sequence[Codec], skipped: int, size: int) -> bytes:
    """Undo `codecs`, but for those with a bit in `skipped`. The result must have `size` bytes."""
    data = undo(data, codecs, room_for(size), skipped)
    if len(data) != size:
        raise DamagedChunk(f"it decodes to {len(data):,} bytes instead of {size:,}")
    return data


def _inflate(data: bytes, codec: Codec, room: int) -> bytes:
    stream = zlib.decompressobj(zlib.MAX_WBITS + 16 * (codec.number == GZIP_FILE))
    plain = stream.decompress(data, room)
    if not stream.eof:
        raise ValueError("the stream is cut short or too long")
    return plain


def _unshuffle(data: bytes, codec: Codec, room: int) -> bytes:
    if codec.width == 0:
        raise ValueError("no element size is recorded")
    whole = len(data) - len(data) % codec.width
    return np.frombuffer(data, np.uint8, whole).reshape(codec.width, whole // codec.width).T.tobytes() + data[whole:]


def _verify(data: bytes, codec: Codec, room: int) -> bytes:
    import imagecodecs

    payload, stored = data[:-4], data[-4:]
    found = struct.pack("<I", imagecodecs.h5checksum_fletcher32(payload) if payload else 0)
    # HDF5 before 1.6.3 swapped the bytes of each half.
    if stored not in (found, bytes(found[index] for index in (1, 0, 3, 2))):
        raise DamagedChunk("its fletcher32 checksum does not match")
    return payload


def _verify_crc(data: bytes, codec: Codec, room: int) -> bytes:
    from batchwell.codecs.crc_kernels import crc_matches

    if not crc_matches(np.frombuffer(data, np.uint8)):
        raise DamagedChunk("its crc32c checksum does not match")
    return data[:-4]


def _decompressor(name: str) -> Callable[[bytes, Codec, int], bytes]:
    def decompress(data: bytes, codec: Codec, room: int) -> bytes:
        import imagecodecs

        if not data:
            raise ValueError("it is empty")
        return bytes(getattr(imagecodecs, f"{name}_decode")(data, out=np.empty(room, np.uint8).data))

    return decompress


_BLOCK_CODECS = {LZ4: _decompressor("lz4"), ZSTD: _decompressor("zstd")}


def _unblosc(data: bytes, codec: Codec, room: int) -> bytes:
    # Blosc trusts its header to say how much input there is.
    size, _, stored = struct.unpack_from("<4x3I", data)
    if not 16 <= stored <= len(data) or size > room:
        raise ValueError("its header gives impossible sizes")
    return _decompressor("blosc")(data[:stored], codec, size)


def _unblock(data: bytes, codec: Codec, inner: int, total: int, block: int) -> tuple[bytes, bytes]:
    """Decompress `total` bytes from blocks that each start with their size. Also returns what follows them."""
    pieces, at = [], 12
    for start in range(0, total, block):
        wanted, (size,) = min(block, total - start), struct.unpack_from(">I", data, at)
        piece = data[at + 4 : at + 4 + size]
        at += 4 + size
        if codec.number != LZ4 or size != wanted:
            piece = _BLOCK_CODECS[inner](piece, codec, wanted)
        if len(piece) != wanted or at > len(data):
            raise ValueError("a block has the wrong size")
        pieces.append(piece)
    return b"".join(pieces), data[at:]


def _unlz4(data: bytes, codec: Codec, room: int) -> bytes:
    total, block = struct.unpack_from(">QI", data)
    if total > room or block == 0:
        raise ValueError("its header gives impossible sizes")
    return _unblock(data, codec, LZ4, total, block)[0]


def _unlz4_block(data: bytes, codec: Codec, room: int) -> bytes:
    (size,) = struct.unpack_from("<I", data)
    if size > room or len(plain := _BLOCK_CODECS[LZ4](data[4:], codec, size)) != size:
        raise ValueError("its header gives an impossible size")
    return plain


def _unbitshuffle(data: bytes, codec: Codec, room: int) -> bytes:
    import imagecodecs

    total, block = len(data), codec.block
    if codec.inner:
        total, block_bytes = struct.unpack_from(">QI", data)
        block = block_bytes // codec.width
    block = block or max(128, 8192 // codec.width // 8 * 8)
    if total > room or total % codec.width or block % 8:
        raise ValueError("its header gives impossible sizes")
    # The last 0 to 7 elements are stored as they are.
    whole = total - total % (8 * codec.width)
    shuffled, rest = data[:whole], data[whole:]
    if codec.inner:
        shuffled, rest = _unblock(data, codec, codec.inner, whole, block * codec.width)
    if whole:
        block = min(block, whole // codec.width)
        shuffled = bytes(imagecodecs.bitshuffle_decode(shuffled, itemsize=codec.width, blocksize=block))
    return shuffled + rest[: total - whole]


_UNDO: dict[int, Callable[[bytes, Codec, int], bytes]] = {
    GZIP: _inflate,
    SHUFFLE: _unshuffle,
    FLETCHER32: _verify,
    LZF: _decompressor("lzf"),
    BLOSC: _unblosc,
    LZ4: _unlz4,
    BITSHUFFLE: _unbitshuffle,
    ZSTD: _BLOCK_CODECS[ZSTD],
    GZIP_FILE: _inflate,
    LZ4_BLOCK: _unlz4_block,
    CRC32C: _verify_crc,
}
