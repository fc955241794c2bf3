"""The chunk filters that are decoded without HDF5, in plain Python. `filter_kernels` does the same without the GIL."""

from __future__ import annotations

import contextlib
import importlib
import struct
import zlib
from collections.abc import Callable, Sequence
from typing import NamedTuple

import h5py
import numpy as np

from batchwell.errors import DataError

GZIP, SHUFFLE, FLETCHER32, LZF, BLOSC, LZ4, BITSHUFFLE, ZSTD = 1, 2, 3, 32000, 32001, 32004, 32008, 32015
# How bitshuffle's parameters name the compression of its blocks.
_BITSHUFFLE_CODECS = {0: 0, 2: LZ4, 3: ZSTD}

_BUILT_IN = {GZIP: "gzip", SHUFFLE: "shuffle", FLETCHER32: "fletcher32", 4: "szip", 5: "nbit", 6: "scaleoffset"}
_PLUGINS = {
    307: "bzip2",
    BLOSC: "blosc",
    LZ4: "lz4",
    BITSHUFFLE: "bitshuffle",
    32013: "zfp",
    ZSTD: "zstd",
    32017: "sz",
    32018: "fcidecomp",
    32024: "sz3",
    32026: "blosc2",
    32028: "sperr",
}
_NAMES = {**_BUILT_IN, LZF: "lzf", 305: "lzo", **_PLUGINS}


class Filter(NamedTuple):
    number: int
    parameters: tuple[int, ...]

    @property
    def name(self) -> str:
        return _NAMES.get(self.number, f"filter {self.number}")


class Step(NamedTuple):
    """A filter, with what undoing it takes."""

    number: int
    width: int = 0  # of the elements that were shuffled
    block: int = 0  # bitshuffle's elements in a block; 0 for its default
    codec: int = 0  # of bitshuffle's blocks


class DamagedChunk(Exception):
    """The message says what is wrong with the chunk."""


def filters_of(creation: h5py.h5p.PropDCID) -> tuple[Filter, ...]:
    found = (creation.get_filter(index) for index in range(creation.get_nfilters()))
    return tuple(Filter(number, tuple(parameters)) for number, _, parameters, _ in found)


def step_of(one: Filter) -> Step | None:
    """None if only HDF5 can undo the filter."""
    parameters = (*one.parameters, 0, 0, 0, 0, 0)
    if one.number == SHUFFLE:
        return Step(SHUFFLE, parameters[0])
    if one.number == BITSHUFFLE:
        width, block, codec = parameters[2:5]
        known = width and block % 8 == 0 and codec in _BITSHUFFLE_CODECS
        return Step(BITSHUFFLE, width, block, _BITSHUFFLE_CODECS[codec]) if known else None
    return Step(one.number) if one.number in _UNDO else None


def library_has(filters: Sequence[Filter]) -> bool:
    return all(h5py.h5z.filter_avail(one.number) for one in filters)


def require_in_library(where: str, filters: Sequence[Filter]) -> None:
    """Make sure that h5py can undo `filters`, in this process."""
    if not library_has(filters):
        with contextlib.suppress(ImportError):
            importlib.import_module("hdf5plugin")
    for one in filters:
        if not library_has([one]):
            fix = "Put its plugin in a folder named by HDF5_PLUGIN_PATH, or rewrite the file with gzip."
            if one.number in _PLUGINS:
                fix = "Install the package that has it: pip install hdf5plugin"
            elif one.number not in _BUILT_IN:
                fix = f"The package hdf5plugin does not have it either. {fix}"
            raise DataError(
                f"{where}: it needs the HDF5 filter {one.name!r} (id {one.number}), which h5py lacks. {fix}"
            )


def room_for(size: int) -> int:
    """The most that a chunk of `size` bytes may take between two filters."""
    return size + size // 2 + 1024


def decode_chunk(data: bytes, steps: Sequence[Step], skipped: int, size: int) -> bytes:
    """Undo `steps`, but for those with a bit in `skipped`, which must give `size` bytes."""
    for index in reversed(range(len(steps))):
        if not skipped >> index & 1:
            try:
                data = _UNDO[steps[index].number](data, steps[index], room_for(size))
            except (RuntimeError, ValueError, struct.error, zlib.error) as error:
                raise DamagedChunk(f"its {_NAMES[steps[index].number]} data cannot be decoded ({error})") from error
    if len(data) != size:
        raise DamagedChunk(f"it decodes to {len(data):,} bytes instead of {size:,}")
    return data


def _inflate(data: bytes, step: Step, room: int) -> bytes:
    stream = zlib.decompressobj()
    plain = stream.decompress(data, room)
    if not stream.eof:
        raise ValueError("the stream is cut short or too long")
    return plain


def _unshuffle(data: bytes, step: Step, room: int) -> bytes:
    if step.width == 0:
        raise ValueError("no element size is recorded")
    whole = len(data) - len(data) % step.width
    return np.frombuffer(data, np.uint8, whole).reshape(step.width, whole // step.width).T.tobytes() + data[whole:]


def _verify(data: bytes, step: Step, room: int) -> bytes:
    import imagecodecs

    payload, stored = data[:-4], data[-4:]
    found = struct.pack("<I", imagecodecs.h5checksum_fletcher32(payload) if payload else 0)
    # HDF5 before 1.6.3 swapped the bytes of each half.
    if stored not in (found, bytes(found[index] for index in (1, 0, 3, 2))):
        raise DamagedChunk("its fletcher32 checksum does not match")
    return payload


def _decompressor(codec: str) -> Callable[[bytes, Step, int], bytes]:
    def decompress(data: bytes, step: Step, room: int) -> bytes:
        import imagecodecs

        if not data:
            raise ValueError("it is empty")
        return bytes(getattr(imagecodecs, f"{codec}_decode")(data, out=np.empty(room, np.uint8).data))

    return decompress


_BLOCK_CODECS = {LZ4: _decompressor("lz4"), ZSTD: _decompressor("zstd")}


def _unblosc(data: bytes, step: Step, room: int) -> bytes:
    # Blosc trusts its header to say how much input there is.
    size, _, stored = struct.unpack_from("<4x3I", data)
    if not 16 <= stored <= len(data) or size > room:
        raise ValueError("its header gives impossible sizes")
    return _decompressor("blosc")(data[:stored], step, size)


def _unblock(data: bytes, step: Step, codec: int, total: int, block: int) -> tuple[bytes, bytes]:
    """Decompress `total` bytes from blocks that each start with their size. Also returns what follows them."""
    pieces, at = [], 12
    for start in range(0, total, block):
        wanted, (size,) = min(block, total - start), struct.unpack_from(">I", data, at)
        piece = data[at + 4 : at + 4 + size]
        at += 4 + size
        if step.number != LZ4 or size != wanted:
            piece = _BLOCK_CODECS[codec](piece, step, wanted)
        if len(piece) != wanted or at > len(data):
            raise ValueError("a block has the wrong size")
        pieces.append(piece)
    return b"".join(pieces), data[at:]


def _unlz4(data: bytes, step: Step, room: int) -> bytes:
    total, block = struct.unpack_from(">QI", data)
    if total > room or block == 0:
        raise ValueError("its header gives impossible sizes")
    return _unblock(data, step, LZ4, total, block)[0]


def _unbitshuffle(data: bytes, step: Step, room: int) -> bytes:
    import imagecodecs

    total, block = len(data), step.block
    if step.codec:
        total, block_bytes = struct.unpack_from(">QI", data)
        block = block_bytes // step.width
    block = block or max(128, 8192 // step.width // 8 * 8)
    if total > room or total % step.width or block % 8:
        raise ValueError("its header gives impossible sizes")
    # The last 0 to 7 elements are stored as they are.
    whole = total - total % (8 * step.width)
    shuffled, rest = data[:whole], data[whole:]
    if step.codec:
        shuffled, rest = _unblock(data, step, step.codec, whole, block * step.width)
    if whole:
        block = min(block, whole // step.width)
        shuffled = bytes(imagecodecs.bitshuffle_decode(shuffled, itemsize=step.width, blocksize=block))
    return shuffled + rest[: total - whole]


_UNDO: dict[int, Callable[[bytes, Step, int], bytes]] = {
    GZIP: _inflate,
    SHUFFLE: _unshuffle,
    FLETCHER32: _verify,
    LZF: _decompressor("lzf"),
    BLOSC: _unblosc,
    LZ4: _unlz4,
    BITSHUFFLE: _unbitshuffle,
    ZSTD: _BLOCK_CODECS[ZSTD],
}
