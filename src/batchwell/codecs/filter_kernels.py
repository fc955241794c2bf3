"""Undoes chunk filters without the GIL. Each helper returns the size of its result, or -1 for bad input.

Where the libraries' C functions cannot be reached, the same kernels call back into Python for them.
"""

from __future__ import annotations

import ctypes
import threading
from collections.abc import Sequence
from typing import Any

import numpy as np

from batchwell._native.arrays import Bytes, Rows
from batchwell._native.jit import inline, kernel
from batchwell._native.memory_kernels import copy_memory, little_endian
from batchwell._native.symbols import external, link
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
    NAMES,
    SHUFFLE,
    ZSTD,
    Codec,
    DamagedChunk,
    call_library,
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
_unlz4 = external("LZ4_decompress_safe", "int32(intp, intp, int32, int32)", "imagecodecs._lz4")
_unlzf = external("lzf_decompress", "uint32(intp, uint32, intp, uint32)", "imagecodecs._lzf")
_untranspose = external("bshuf_untrans_bit_elem", "int64(intp, intp, intp, intp)", "imagecodecs._bitshuffle")
_fletcher32 = external("H5_checksum_fletcher32", "uint32(intp, intp)", "imagecodecs._h5checksum")

_FUNCTIONS = (_new_inflater, _free_inflater, _inflate, _gunzip, _new_zstd, _free_zstd, _unzstd, _unblosc, _unlz4)
HAS_C_FUNCTIONS: bool = all(function.found for function in (*_FUNCTIONS, _unlzf, _untranspose, _fletcher32))

# The entries of `state`: decoders, made at first use; a word for callees to write to; and HAS_C_FUNCTIONS, which
# as a global would be frozen into cached code.
_INFLATER, _ZSTD_CONTEXT, _RESULT, _NATIVE = range(4)
# The status of a chunk for which Python raised. An exception cannot pass through a kernel, so it waits in `_thread`.
_RAISED = -2
_thread = threading.local()


@ctypes.CFUNCTYPE(None, *[ctypes.c_ssize_t] * 7)  # type: ignore[untyped-decorator]
def _callback(number: int, source: int, size: int, target: int, room: int, width: int, result: int) -> None:
    try:
        data = np.asarray((ctypes.c_uint8 * size).from_address(source))
        out = np.asarray((ctypes.c_uint8 * room).from_address(target))
        ctypes.c_int64.from_address(result).value = call_library(number, data, out, width)
    except BaseException as error:
        _thread.error = error


_call_back = link("call_library", f"void({'intp,' * 7})", ctypes.cast(_callback, ctypes.c_void_p).value)


@inline
def _by_library(number: Any, state: Rows, source: Any, size: int, target: Any, room: int, width: int) -> Any:
    state[_RESULT] = _RAISED
    _call_back(number, source, size, target, room, width, np.int64(state.ctypes.data) + 8 * _RESULT)
    return state[_RESULT]


@inline
def new_state(native: bool) -> Rows:
    state = np.zeros(4, np.int64)
    state[_NATIVE] = native
    return state


@inline
def free_state(state: Rows) -> None:
    if state[_INFLATER]:
        _free_inflater(state[_INFLATER])
    if state[_ZSTD_CONTEXT]:
        _free_zstd(state[_ZSTD_CONTEXT])


@inline
def _big_endian(memory: Bytes, offset: int) -> Any:
    value = np.int64(0)
    for index in range(offset, offset + 4):
        value = value << 8 | memory[index]
    return value


@inline
def _decompress(inner: Any, state: Rows, memory: Bytes, offset: int, size: int, target: Any, room: int) -> Any:
    source = np.int64(memory.ctypes.data) + offset
    result = np.int64(state.ctypes.data) + 8 * _RESULT
    if size <= (15 if inner == BLOSC else 0):
        return -1
    if inner == BLOSC:
        # Blosc trusts its header to say how much input there is.
        stated = little_endian(memory, offset + 12, 4)
        if not 16 <= stated <= size or little_endian(memory, offset + 4, 4) > room:
            return -1
        size = stated
    if not state[_NATIVE]:
        return _by_library(inner, state, source, size, target, room, 0)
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
    return max(-1, np.int64(_unblosc(source, target, room, 1)))


@inline
def _interleave(planes: Bytes, out: Bytes, count: Any, width: Any) -> None:
    for element in range(count):
        for byte in range(width):
            out[element * width + byte] = planes[byte * count + element]


@inline
def _unshuffle(memory: Bytes, offset: int, size: int, to: int, width: int) -> int:
    if width == 0:
        return -1
    planes = memory[offset : offset + size]
    out = memory[to : to + size]
    count = np.uint64(size // width)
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
def _verify_fletcher32(memory: Bytes, offset: int, size: int, state: Rows) -> int:
    if size <= 4:
        return -1
    source = np.int64(memory.ctypes.data) + offset
    if state[_NATIVE]:
        checksum = np.int64(_fletcher32(source, size - 4))
    else:
        checksum = _by_library(FLETCHER32, state, source, size - 4, source, 0, 0)
    stored = _big_endian(memory, offset + size - 4)
    # Read as big-endian, the sum of HDF5 before 1.6.3 has its halves swapped, and a later one their bytes too.
    old = (stored & 0xFFFF) << 16 | stored >> 16
    new = (old & 0x00FF00FF) << 8 | (old >> 8 & 0x00FF00FF)
    return size - 4 if checksum == old or checksum == new else -1  # noqa: SIM109 (a tuple would compile slowly)


@inline
def _unblock(memory: Bytes, offset: int, size: int, to: int, room: int, codec: Rows, state: Rows) -> tuple[int, int]:
    """Undo the framing that lz4 and bitshuffle share. Also returns the bytes in a block."""
    if size < 12 or _big_endian(memory, offset):
        return -1, 0
    total, block = _big_endian(memory, offset + 4), _big_endian(memory, offset + 8)
    inner, whole = np.int64(LZ4), total
    if codec[0] == BITSHUFFLE:
        inner = codec[3]
        block = _block_bytes(block // codec[1], codec[1])
        whole = total - total % (8 * codec[1])
    if total > room or block == 0:
        return -1, 0
    address, end = np.int64(memory.ctypes.data), offset + size
    offset += 12
    for start in range(0, whole, block):
        if end - offset < 4:
            return -1, 0
        wanted = min(block, whole - start)
        stored = _big_endian(memory, offset)
        offset += 4
        if stored > end - offset:
            return -1, 0
        if codec[0] == LZ4 and stored == wanted:
            copy_memory(address + to + start, address + offset, stored)
        elif _decompress(inner, state, memory, offset, stored, address + to + start, wanted) != wanted:
            return -1, 0
        offset += stored
    if total - whole > end - offset:
        return -1, 0
    copy_memory(address + to + whole, address + offset, total - whole)
    return total, block


@inline
def _block_bytes(elements: int, width: int) -> int:
    return (elements if elements else max(128, 8192 // width // 8 * 8)) * width


@inline
def _unbitshuffle(source: Any, size: int, target: Any, width: int, block: int, state: Rows) -> int:
    if size % width or block % (8 * width):
        return -1
    whole = size - size % (8 * width)
    for start in range(0, whole, block):
        length = min(block, whole - start)
        if state[_NATIVE]:
            written = _untranspose(source + start, target + start, length // width, width)
        else:
            written = _by_library(BITSHUFFLE, state, source + start, length, target + start, length, width)
        if written < 0:
            return -1
    copy_memory(target + whole, source + whole, size - whole)
    return size


@inline
def decode_chunk(memory: Bytes, offset: int, size: int, room: int, codecs: Rows, skipped: int, state: Rows) -> Any:
    """Undo `codecs` on the `size` bytes at `offset`, but for those with a bit in `skipped`.

    Each codec writes to one of the two stretches of `room` bytes that `memory` starts with.

    Returns:
        Where the result is; its size, or a negative status for `failure`; and the number of the last codec tried.
    """
    address, number = np.int64(memory.ctypes.data), np.int64(0)
    for index in range(len(codecs) - 1, -1, -1):
        if skipped >> index & 1:
            continue
        codec = codecs[index]
        to = room if offset == 0 else 0
        number = codec[0]
        if number == FLETCHER32:
            size, to = _verify_fletcher32(memory, offset, size, state), offset
        elif number == CRC32C:
            size, to = verify_crc(memory, offset, size), offset
        elif number == LZ4_BLOCK:
            size = _decompress(np.int64(LZ4), state, memory, offset + 4, size - 4, address + to, room)
            size = size if size >= 0 and size == little_endian(memory, offset, 4) else -1
        elif number == SHUFFLE:
            size = _unshuffle(memory, offset, size, to, codec[1]) if size <= room else -1
        elif number != LZ4 and number != BITSHUFFLE:
            size = _decompress(number, state, memory, offset, size, address + to, room)
        else:
            block = 0
            if number == LZ4 or codec[3]:
                size, block = _unblock(memory, offset, size, to, room, codec, state)
                offset = to
            else:
                block = _block_bytes(codec[2], codec[1])
            if number == BITSHUFFLE:
                to = room if offset == 0 else 0
                fits = 0 <= size <= room
                size = _unbitshuffle(address + offset, size, address + to, codec[1], block, state) if fits else -1
        if size < 0:
            break
        offset = to
    return offset, _RAISED if state[_RESULT] == _RAISED else size, number


def failure(number: int, status: int) -> BaseException:
    """Return the exception for a negative status, which the codec of that `number` gave on this thread."""
    if status == _RAISED:
        # Only a signal can raise before the callback's first line.
        return vars(_thread).pop("error", KeyboardInterrupt())  # type: ignore[no-any-return]
    if number in (FLETCHER32, CRC32C):
        return DamagedChunk(f"its {NAMES[number]} checksum does not match")
    return DamagedChunk(f"its {NAMES[number]} data is corrupt, cut short or too long")


@kernel
def _decode_alone(memory: Bytes, room: int, codecs: Rows, native: bool) -> Any:
    state = new_state(native)
    result = decode_chunk(memory, 2 * room, len(memory) - 2 * room, room, codecs, 0, state)
    free_state(state)
    return result


def undo(data: bytes, codecs: Sequence[Codec], room: int) -> bytes:
    """Undo `codecs` on a single chunk, or raise DamagedChunk. No step may give more than `room` bytes."""
    if not codecs:
        return data
    memory = np.empty(2 * room + len(data), np.uint8)
    memory[2 * room :] = np.frombuffer(data, np.uint8)
    offset, size, number = _decode_alone(memory, room, np.array(codecs, np.int64), HAS_C_FUNCTIONS)
    if size < 0:
        raise failure(number, size)
    return memory[offset : offset + size].tobytes()
