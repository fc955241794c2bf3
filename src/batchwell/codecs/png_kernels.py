"""Decodes a batch of plain PNGs (8 bits, not interlaced) in one GIL-free call.

It checks the chunks, inflates with libdeflate, and undoes the row filters.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
from llvmlite import ir
from numba import carray, types
from numba.core.base import BaseContext
from numba.core.typing import Signature
from numba.extending import intrinsic

from batchwell._native.arrays import Array, Bytes, Rows
from batchwell._native.jit import inline, kernel
from batchwell._native.memory_kernels import address_of_bytes
from batchwell._native.symbols import external
from batchwell._native.vector_kernels import constant, lanes, load, pointer, store

_LIBRARY = "imagecodecs._deflate"
_new_inflater = external("libdeflate_alloc_decompressor", "intp()", _LIBRARY)
_free_inflater = external("libdeflate_free_decompressor", "void(intp)", _LIBRARY)
_inflate = external("libdeflate_zlib_decompress", "int32(intp, intp, intp, intp, intp, intp)", _LIBRARY)
_crc32 = external("libdeflate_crc32", "uint32(uint32, intp, intp)", _LIBRARY)

CAN_DECODE: bool = all(function.found for function in (_new_inflater, _free_inflater, _inflate, _crc32))

# These are the rows of `jobs`, which has a column for each image. _FILE and _OUT are addresses.
_FILE, _FILE_SIZE, _OUT, _HEIGHT, _WIDTH, _CHANNELS, _FIGURES = range(7)
# This is the widest vector, by which reads and writes may pass the end of a row.
_MARGIN = 32

_IHDR, _PLTE, _IDAT, _IEND, _ACTL = (int.from_bytes(name) for name in (b"IHDR", b"PLTE", b"IDAT", b"IEND", b"acTL"))
_TRNS, _EXIF = int.from_bytes(b"tRNS"), int.from_bytes(b"eXIf")
# The keywords of text that may hold an orientation start so.
_TAG_KEYWORDS = tuple(map(int.from_bytes, (b"Raw ", b"XML:", b"exif")))
_SIGNATURE = 0x89504E47, 0x0D0A1A0A
_ANCILLARY = 0x20000000
_FIRST_CHUNK, _HEADER_END = 8, 33
_RGB, _PALETTE = 2, 3
# These are by the number of channels.
_COLOUR_TYPES = (-1, 0, 4, 2, 6)
_NONE, _SUB, _UP, _AVERAGE, _PAETH = range(5)


def _add_bytes(_: object, first: types.Type, second: types.Type) -> object:
    def emit(context: BaseContext, builder: ir.IRBuilder, signature: Signature, arguments: list[ir.Value]) -> ir.Value:
        return builder.and_(builder.add(*arguments), constant(arguments[0], 255))

    return first(first, first), emit


def _mean_of(_: object, left: types.Type, above: types.Type) -> object:
    def emit(context: BaseContext, builder: ir.IRBuilder, signature: Signature, arguments: list[ir.Value]) -> ir.Value:
        return builder.lshr(builder.add(*arguments), constant(arguments[0], 1))

    return left(left, left), emit


def _paeth_of(_: object, left: types.Type, above: types.Type, corner: types.Type) -> object:
    """Choose the neighbour nearest to `left + above - corner`. Each pixel waits for `left`, so little follows it."""

    def emit(context: BaseContext, builder: ir.IRBuilder, signature: Signature, arguments: list[ir.Value]) -> ir.Value:
        a, b, c = arguments
        threshold = builder.sub(builder.sub(builder.mul(c, constant(c, 3)), b), a)
        ordered = builder.icmp_signed("<", a, b)
        low, high = builder.select(ordered, a, b), builder.select(ordered, b, a)
        unless_high = builder.select(builder.icmp_signed(">", high, threshold), c, low)
        return builder.select(builder.icmp_signed(">", threshold, low), unless_high, high)

    return left(left, left, left), emit


_add, _mean, _paeth = map(intrinsic, (_add_bytes, _mean_of, _paeth_of))


@inline
def _word(data: Bytes, at: int) -> int:
    return int(np.int64(data[at]) << 24 | np.int64(data[at + 1]) << 16 | np.int64(data[at + 2]) << 8 | data[at + 3])


@inline
def _copy(source: Bytes, target: Bytes) -> None:
    for at in range(len(source)):
        target[at] = source[at]


@inline
def _has_header(data: Bytes, height: int, width: int, channels: int, indices: bool) -> bool:
    if len(data) < _HEADER_END or channels >= len(_COLOUR_TYPES):
        return False
    return bool(
        (_word(data, 0) == _SIGNATURE[0])
        & (_word(data, 4) == _SIGNATURE[1])
        & (_word(data, 8) == 13)
        & (_word(data, 12) == _IHDR)
        & (_word(data, 16) == width)
        & (_word(data, 20) == height)
        & (data[24] == 8)
        & ((data[25] == _COLOUR_TYPES[channels]) | (indices & (channels == 1) & (data[25] == _PALETTE)))
        & ((data[26] | data[27] | data[28]) == 0)
    )


@inline
def _gather_stream(data: Bytes, stream: Bytes, leaves_tagged: bool) -> int:
    """Join the IDAT chunks in `stream` and return their size, or 0 unless every chunk is sound and understood."""
    at, filled, previous = _FIRST_CHUNK, 0, 0
    while at + 12 <= len(data):
        size, name = _word(data, at), _word(data, at + 4)
        end = at + 8 + size
        if end + 4 > len(data) or _crc32(0, np.int64(data.ctypes.data) + at + 4, size + 4) != _word(data, end):
            return 0
        if name == _IEND:
            return filled
        if name == _IDAT and (filled == 0 or previous == _IDAT):
            _copy(data[at + 8 : end], stream[filled:])
            filled += size
        else:
            is_understood = name & _ANCILLARY != 0 or name == _PLTE or at == _FIRST_CHUNK
            changes_pixels = name == _ACTL or (name == _TRNS and data[25] == _RGB)
            is_tag = name == _EXIF or _word(data, at + 8) in _TAG_KEYWORDS
            if not is_understood or changes_pixels or (is_tag and leaves_tagged):
                return 0
        at, previous = end + 4, name
    return 0


@inline
def _unfilter(scratch: Bytes, height: int, length: int, channels: int) -> bool:
    """Undo the filters of the rows at `length + _MARGIN`, and move them end to end, to follow a row of zeros."""
    zeros, wide = lanes(np.int16(0), 4), lanes(np.uint8(0), _MARGIN)
    for x in range(length):
        scratch[x] = 0
    for row in range(height):
        over, to, at = row * length, (row + 1) * length, length + _MARGIN + row * (length + 1) + 1
        kind = scratch[at - 1]
        left = corner = zeros
        if kind == _PAETH:
            for x in range(0, length, channels):
                above = load(scratch, over + x, zeros)
                left, corner = _add(load(scratch, at + x, zeros), _paeth(left, above, corner)), above
                store(scratch, to + x, left)
        elif kind == _AVERAGE:
            for x in range(0, length, channels):
                left = _add(load(scratch, at + x, zeros), _mean(left, load(scratch, over + x, zeros)))
                store(scratch, to + x, left)
        elif kind == _SUB:
            for x in range(0, length, channels):
                left = _add(load(scratch, at + x, zeros), left)
                store(scratch, to + x, left)
        elif kind == _UP:
            for x in range(0, length, _MARGIN):
                store(scratch, to + x, _add(load(scratch, at + x, wide), load(scratch, over + x, wide)))
        elif kind == _NONE:
            for x in range(0, length, _MARGIN):
                store(scratch, to + x, load(scratch, at + x, wide))
        else:
            return False
    return True


@kernel
def _decode(jobs: Rows, indices: bool, leaves_tagged: bool, stream: Bytes, scratch: Bytes, done: Array) -> None:
    """Decode the images of `jobs`, and set `done` for each that decodes.

    `stream` has room for any file, and `scratch` for any image's filtered rows, one more row and two margins.
    """
    inflater = _new_inflater()
    if not inflater:
        return
    for index in range(len(done)):
        data = carray(pointer(jobs[_FILE, index], np.uint8), jobs[_FILE_SIZE, index])
        height, channels = jobs[_HEIGHT, index], jobs[_CHANNELS, index]
        length = jobs[_WIDTH, index] * channels
        if not _has_header(data, height, jobs[_WIDTH, index], channels, indices):
            continue
        size = _gather_stream(data, stream, leaves_tagged)
        rows = np.int64(scratch.ctypes.data) + length + _MARGIN
        # Given no place to report a size, libdeflate accepts only a stream that exactly fills the rows.
        if size == 0 or _inflate(inflater, np.int64(stream.ctypes.data), size, rows, height * (length + 1), 0):
            continue
        if _unfilter(scratch, height, length, channels):
            _copy(
                scratch[length : (height + 1) * length], carray(pointer(jobs[_OUT, index], np.uint8), height * length)
            )
            done[index] = True
    _free_inflater(inflater)


def decode_into(
    files: Sequence[Bytes], outs: Array | Sequence[Array], indices: bool, leaves_tagged: bool = False
) -> list[int]:
    """Fill each of `outs`, C-contiguous uint8, from its file, and return the places left for Pillow to judge.

    Those are the files that are not sound, plain PNGs of their output's shape. With `indices`, a palette image counts
    as one of a single channel. With `leaves_tagged`, a file that may have an orientation is left too.
    """
    if not CAN_DECODE:
        return list(range(len(files)))
    jobs = np.empty((_FIGURES, len(files)), np.int64)
    jobs[_FILE] = list(map(address_of_bytes, files))
    jobs[_FILE_SIZE] = sizes = list(map(len, files))
    if isinstance(outs, np.ndarray):
        jobs[_OUT] = np.arange(len(outs)) * outs[0].nbytes + outs.ctypes.data
        shapes = [(*outs.shape[1:], 1)[:3]]
    else:
        jobs[_OUT] = [out.ctypes.data for out in outs]
        shapes = [(*out.shape, 1)[:3] for out in outs]
    jobs[_HEIGHT], jobs[_WIDTH], jobs[_CHANNELS] = zip(*shapes, strict=True)
    room = max((height + 1) * (width * channels + 1) for height, width, channels in shapes) + 2 * _MARGIN
    done = np.zeros(len(files), np.bool_)
    _decode(jobs, indices, leaves_tagged, np.empty(max(sizes), np.uint8), np.empty(room, np.uint8), done)
    return [place for place, finished in enumerate(done.tolist()) if not finished]
