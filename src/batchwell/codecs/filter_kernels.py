"""Undoes chunk filters without the GIL. Each function returns the size of its result, or -1 for bad input."""

from __future__ import annotations

from typing import Any

import numpy as np

from batchwell._native.arrays import Bytes, Rows
from batchwell._native.jit import inline
from batchwell._native.memory_kernels import copy_memory, little_endian
from batchwell._native.symbols import external
from batchwell.codecs.crc_kernels import verify_crc
from batchwell.codecs.filters import (
    BITSHUFFLE,
    BLOSC,
    CRC32C,
    FLETCHER32,
    GZIP,
    GZIP_FILE,
    LZ4,
    LZ4_BLOCK,
    LZF,
    SHUFFLE,
    ZSTD,
)

_DEFLATE, _ZSTD, _BLOSC = "imagecodecs._deflate", "imagecodecs._zstd", "imagecodecs._blosc"
_new_inflater = external("libdeflate_alloc_decompressor", "intp()", _DEFLATE)
_free_inflater = external("libdeflate_free_decompressor", "void(intp)", _DEFLATE)
_inflate = external("libdeflate_zlib_decompress", "int32(intp, intp, intp, intp, intp, intp)", _DEFLATE)
_gunzip = external("libdeflate_gzip_decompress", "int32(intp, intp, intp, intp, intp, intp)", _DEFLATE)
_new_zstd = external("ZSTD_createDCtx", "intp()", _ZSTD)
_free_zstd = external("ZSTD_freeDCtx", "intp(intp)", _ZSTD)
_unzstd = external("ZSTD_decompressDCtx", "intp(intp, intp, intp, intp, intp)", _ZSTD)
_unblosc = external("blosc_decompress_ctx", "int32(intp, intp, intp, int32)", _BLOSC)
_validate_blosc = external("blosc_cbuffer_validate", "int32(intp, intp, intp)", _BLOSC)
_unlz4 = external("LZ4_decompress_safe", "int32(intp, intp, int32, int32)", "imagecodecs._lz4")
_unlzf = external("lzf_decompress", "uint32(intp, uint32, intp, uint32)", "imagecodecs._lzf")
_untranspose = external("bshuf_untrans_bit_elem", "int64(intp, intp, intp, intp)", "imagecodecs._bitshuffle")
_fletcher32 = external("H5_checksum_fletcher32", "uint32(intp, intp)", "imagecodecs._h5checksum")

_NEEDS = {
    GZIP: (_new_inflater, _free_inflater, _inflate),
    ZSTD: (_new_zstd, _free_zstd, _unzstd),
    BLOSC: (_unblosc, _validate_blosc),
    GZIP_FILE: (_new_inflater, _free_inflater, _gunzip),
    LZ4: (_unlz4,),
    LZ4_BLOCK: (_unlz4,),
    LZF: (_unlzf,),
    BITSHUFFLE: (_untranspose,),
    FLETCHER32: (_fletcher32,),
}
MISSING = frozenset(number for number, needs in _NEEDS.items() if not all(function.found for function in needs))

# The entries of `state`: decoders, made at first use, and a word for C functions to write to.
_INFLATER, _ZSTD_CONTEXT, _RESULT = range(3)


@inline
def new_state() -> Rows:
    return np.zeros(3, np.int64)


@inline
def free_state(state: Rows) -> None:
    if state[_INFLATER]:
        _free_inflater(state[_INFLATER])
    if state[_ZSTD_CONTEXT]:
        _free_zstd(state[_ZSTD_CONTEXT])


@inline
def _big_endian(memory: Bytes, at: int) -> Any:
    value = np.int64(0)
    for index in range(at, at + 4):
        value = value << 8 | memory[index]
    return value


@inline
def _decompress(inner: Any, state: Rows, source: Any, size: int, target: Any, room: int) -> Any:
    result = np.int64(state.ctypes.data) + 8 * _RESULT
    if size <= 0:
        return -1
    if inner == GZIP or inner == GZIP_FILE:  # noqa: SIM109 (a tuple would compile slowly)
        if not state[_INFLATER]:
            state[_INFLATER] = _new_inflater()
        if not state[_INFLATER]:
            return -1
        if inner == GZIP_FILE:
            return -1 if _gunzip(state[_INFLATER], source, size, target, room, result) else state[_RESULT]
        return -1 if _inflate(state[_INFLATER], source, size, target, room, result) else state[_RESULT]
    if inner == ZSTD:
        if not state[_ZSTD_CONTEXT]:
            state[_ZSTD_CONTEXT] = _new_zstd()
        return max(-1, _unzstd(state[_ZSTD_CONTEXT], target, room, source, size)) if state[_ZSTD_CONTEXT] else -1
    if inner == LZ4:
        return max(-1, np.int64(_unlz4(source, target, size, room)))
    if inner == LZF:
        count = np.int64(_unlzf(source, size, target, room))
        return count if count else -1
    if _validate_blosc(source, size, result):
        return -1
    return max(-1, np.int64(_unblosc(source, target, room, 1)))


@inline
def _interleave(planes: Bytes, out: Bytes, count: Any, width: Any) -> None:
    for element in range(count):
        for byte in range(width):
            out[element * width + byte] = planes[byte * count + element]


@inline
def _unshuffle(memory: Bytes, at: int, size: int, to: int, width: int) -> int:
    if width == 0:
        return -1
    planes, out, count = memory[at : at + size], memory[to : to + size], np.uint64(size // width)
    # With a constant width, LLVM turns the loop into vector shuffles.
    if width == 2:
        _interleave(planes, out, count, np.uint64(2))
    elif width == 4:
        _interleave(planes, out, count, np.uint64(4))
    elif width == 8:
        _interleave(planes, out, count, np.uint64(8))
    else:
        _interleave(planes, out, count, np.uint64(width))
    for index in range(size - size % width, size):
        out[index] = planes[index]
    return size


@inline
def _verify(memory: Bytes, at: int, size: int) -> int:
    if size <= 4:
        return -1
    found = np.int64(_fletcher32(np.int64(memory.ctypes.data) + at, size - 4))
    stored = _big_endian(memory, at + size - 4)
    # Read as big-endian, the sum of HDF5 before 1.6.3 has its halves swapped, and a later one their bytes too.
    old = (stored & 0xFFFF) << 16 | stored >> 16
    new = (old & 0x00FF00FF) << 8 | (old >> 8 & 0x00FF00FF)
    return size - 4 if found == old or found == new else -1  # noqa: SIM109 (a tuple would compile slowly)


@inline
def _unblock(memory: Bytes, at: int, size: int, to: int, room: int, codec: Rows, state: Rows) -> tuple[int, int]:
    """Undo the framing that lz4 and bitshuffle share. Also returns the bytes in a block."""
    if size < 12 or _big_endian(memory, at):
        return -1, 0
    total, block = _big_endian(memory, at + 4), _big_endian(memory, at + 8)
    inner, whole = np.int64(LZ4), total
    if codec[0] == BITSHUFFLE:
        inner, block, whole = codec[3], _block_bytes(block // codec[1], codec[1]), total - total % (8 * codec[1])
    if total > room or block == 0:
        return -1, 0
    address, end = np.int64(memory.ctypes.data), at + size
    at += 12
    for start in range(0, whole, block):
        if end - at < 4:
            return -1, 0
        wanted, stored = min(block, whole - start), _big_endian(memory, at)
        at += 4
        if stored > end - at:
            return -1, 0
        if codec[0] == LZ4 and stored == wanted:
            copy_memory(address + to + start, address + at, stored)
        elif _decompress(inner, state, address + at, stored, address + to + start, wanted) != wanted:
            return -1, 0
        at += stored
    if total - whole > end - at:
        return -1, 0
    copy_memory(address + to + whole, address + at, total - whole)
    return total, block


@inline
def _block_bytes(elements: int, width: int) -> int:
    return (elements if elements else max(128, 8192 // width // 8 * 8)) * width


@inline
def _unbitshuffle(source: Any, size: int, target: Any, width: int, block: int) -> int:
    if size % width or block % (8 * width):
        return -1
    whole = size - size % (8 * width)
    for start in range(0, whole, block):
        if _untranspose(source + start, target + start, min(block, whole - start) // width, width) < 0:
            return -1
    copy_memory(target + whole, source + whole, size - whole)
    return size


@inline
def decode_chunk(memory: Bytes, at: int, size: int, room: int, codecs: Rows, skipped: int, state: Rows) -> Any:
    """Undo `codecs` on the `size` bytes at `at`. Returns where the result is, and its size.

    Each codec writes to one of the two stretches of `room` bytes that `memory` starts with.
    """
    address = np.int64(memory.ctypes.data)
    for index in range(len(codecs) - 1, -1, -1):
        if skipped >> index & 1:
            continue
        codec, to = codecs[index], room if at == 0 else 0
        if codec[0] == FLETCHER32:
            size, to = _verify(memory, at, size), at
        elif codec[0] == CRC32C:
            size, to = verify_crc(memory, at, size), at
        elif codec[0] == LZ4_BLOCK:
            found: Any = np.int64(_unlz4(address + at + 4, address + to, size - 4, room)) if size > 4 else -1
            size = found if found >= 0 and found == little_endian(memory, at, 4) else -1
        elif codec[0] == SHUFFLE:
            size = _unshuffle(memory, at, size, to, codec[1]) if size <= room else -1
        elif codec[0] != LZ4 and codec[0] != BITSHUFFLE:
            size = _decompress(codec[0], state, address + at, size, address + to, room)
        else:
            block = 0
            if codec[0] == LZ4 or codec[3]:
                size, block = _unblock(memory, at, size, to, room, codec, state)
                at = to
            else:
                block = _block_bytes(codec[2], codec[1])
            if codec[0] == BITSHUFFLE:
                to = room if at == 0 else 0
                size = _unbitshuffle(address + at, size, address + to, codec[1], block) if 0 <= size <= room else -1
        if size < 0:
            break
        at = to
    return at, size
