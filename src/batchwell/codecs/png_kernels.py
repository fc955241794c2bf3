"""Decodes a batch of plain PNGs (8 bits, not interlaced) in one GIL-free call.

It checks the chunks, inflates with libdeflate, and undoes the row filters.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
from llvmlite import ir
from numba import carray, types
from numba.core import cgutils
from numba.core.base import BaseContext
from numba.core.typing import Signature
from numba.extending import intrinsic

from batchwell._native.arrays import Array, Bytes, Rows
from batchwell._native.jit import inline, kernel
from batchwell._native.memory_kernels import addresses_of
from batchwell._native.symbols import external
from batchwell._native.vector_kernels import Arguments, Declared, Vector, constant, empty, lanes, load, pointer, store

_LIBRARY = "imagecodecs._deflate"
_new_inflater = external("libdeflate_alloc_decompressor", "intp()", _LIBRARY)
_free_inflater = external("libdeflate_free_decompressor", "void(intp)", _LIBRARY)
_inflate = external("libdeflate_zlib_decompress", "int32(intp, intp, intp, intp, intp, intp)", _LIBRARY)
_crc32 = external("libdeflate_crc32", "uint32(uint32, intp, intp)", _LIBRARY)

CAN_DECODE: bool = all(function.found for function in (_new_inflater, _free_inflater, _inflate, _crc32))

# The rows of `jobs`, which has a column for each image. _FILE and _OUT are addresses.
_FILE, _FILE_SIZE, _OUT, _HEIGHT, _WIDTH, _CHANNELS, _JOB_SIZE = range(7)
# The filters of a band of rows are undone together, in a vector that has a pixel of four lanes from each row.
_BAND, _PIXEL = 8, 4
_LANES = _BAND * _PIXEL
# Reads and writes may pass either end of a row by up to a vector.
_MARGIN = 2 * _LANES

_IHDR, _PLTE, _IDAT, _IEND, _ACTL = (int.from_bytes(name) for name in (b"IHDR", b"PLTE", b"IDAT", b"IEND", b"acTL"))
_TRNS, _EXIF = int.from_bytes(b"tRNS"), int.from_bytes(b"eXIf")
# The keywords of text that may hold an orientation start so.
_TAG_KEYWORDS = tuple(map(int.from_bytes, (b"Raw ", b"XML:", b"exif")))
_SIGNATURE = 0x89504E47, 0x0D0A1A0A
_ANCILLARY = 0x20000000
_FIRST_CHUNK, _HEADER_END = 8, 33
_RGB, _PALETTE = 2, 3
# PNG's colour type for each number of channels.
_COLOUR_TYPES = (-1, 0, 4, 2, 6)
_NONE, _SUB, _UP, _AVERAGE, _PAETH = range(5)
_WORDS, _BYTES = ir.VectorType(cgutils.int32_t, _BAND), ir.VectorType(cgutils.int8_t, _LANES)


def _add_bytes(_: object, first: Vector, second: Vector, mask: Vector) -> Declared:
    """Declare `_add(first, second, mask)`, which is `(first + second) & mask`."""

    def emit(context: BaseContext, builder: ir.IRBuilder, signature: Signature, arguments: Arguments) -> ir.Value:
        return builder.and_(builder.add(*arguments[:2]), arguments[2])

    return first(first, first, first), emit


def _paeth(builder: ir.IRBuilder, left: ir.Value, above: ir.Value, corner: ir.Value) -> ir.Value:
    """Choose the neighbour nearest to `left + above - corner`. Each pixel waits for `left`, so little follows it."""
    threshold = builder.sub(builder.sub(builder.mul(corner, constant(corner, 3)), above), left)
    ordered = builder.icmp_signed("<", left, above)
    low, high = builder.select(ordered, left, above), builder.select(ordered, above, left)
    unless_high = builder.select(builder.icmp_signed(">", high, threshold), corner, low)
    return builder.select(builder.icmp_signed(">", threshold, low), unless_high, high)


def _prediction(_: object, filters: Vector, left: Vector, above: Vector, corner: Vector) -> Declared:
    """Declare `_predict(filters, left, above, corner)`, which is what each lane's filter has subtracted."""

    def emit(context: BaseContext, builder: ir.IRBuilder, signature: Signature, arguments: Arguments) -> ir.Value:
        filters, left, above, corner = arguments
        mean, chosen = builder.lshr(builder.add(left, above), constant(left, 1)), constant(left, 0)
        for kind, value in {
            _SUB: left,
            _UP: above,
            _AVERAGE: mean,
            _PAETH: _paeth(builder, left, above, corner),
        }.items():
            chosen = builder.select(builder.icmp_signed("==", filters, constant(filters, kind)), value, chosen)
        return chosen

    return left(left, left, left, left), emit


def _one_row_down(_: object, first: Vector, band: Vector) -> Declared:
    """Declare `_move_down(first, band)`, which puts the first pixel of `first` above those of `band`."""

    def emit(context: BaseContext, builder: ir.IRBuilder, signature: Signature, arguments: Arguments) -> ir.Value:
        picks = [*range(_PIXEL), *range(_LANES, 2 * _LANES - _PIXEL)]
        return builder.shuffle_vector(*arguments, ir.Constant(ir.VectorType(cgutils.int32_t, _LANES), picks))

    return band(band, band), emit


def _pixel_pointers(builder: ir.IRBuilder, address: ir.Value, stride: ir.Value) -> list[ir.Value]:
    addresses = (builder.add(address, builder.mul(stride, stride.type(row))) for row in range(_BAND))
    return [builder.inttoptr(each, cgutils.int32_t.as_pointer()) for each in addresses]


def _pixels_at(_: object, address: types.Integer, stride: types.Integer) -> Declared:
    """Declare `_load_pixels(address, stride)`, which takes a pixel from each row of a band."""

    def emit(context: BaseContext, builder: ir.IRBuilder, signature: Signature, arguments: Arguments) -> ir.Value:
        words = ir.Constant(_WORDS, ir.Undefined)
        for row, pixel in enumerate(_pixel_pointers(builder, *arguments)):
            words = builder.insert_element(words, builder.load(pixel, align=1), cgutils.int32_t(row))
        return builder.zext(builder.bitcast(words, _BYTES), context.get_value_type(signature.return_type))

    return Vector(types.int16, _LANES)(types.intp, types.intp), emit


def _pixels_to(_: object, address: types.Integer, stride: types.Integer, band: Vector) -> Declared:
    """Declare `_store_pixels(address, stride, band)`, the reverse of `_load_pixels`."""

    def emit(context: BaseContext, builder: ir.IRBuilder, signature: Signature, arguments: Arguments) -> None:
        words = builder.bitcast(builder.trunc(arguments[2], _BYTES), _WORDS)
        for row, pixel in enumerate(_pixel_pointers(builder, *arguments[:2])):
            builder.store(builder.extract_element(words, cgutils.int32_t(row)), pixel, align=1)

    return types.void(types.intp, types.intp, band), emit


_add, _predict, _move_down = map(intrinsic, (_add_bytes, _prediction, _one_row_down))
_load_pixels, _store_pixels = intrinsic(_pixels_at), intrinsic(_pixels_to)


@inline
def _word(data: Bytes, i: int) -> int:
    """Return the big-endian number in the four bytes from `data[i]`."""
    return int(np.int64(data[i]) << 24 | np.int64(data[i + 1]) << 16 | np.int64(data[i + 2]) << 8 | data[i + 3])


@inline
def _copy(source: Bytes, target: Bytes) -> None:
    for place in range(len(source)):
        target[place] = source[place]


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
    """Join the IDAT chunks in `stream` and return their size, or 0 unless every chunk is intact and understood."""
    offset, filled, previous = _FIRST_CHUNK, 0, 0
    while offset + 12 <= len(data):
        size, name = _word(data, offset), _word(data, offset + 4)
        end = offset + 8 + size
        if end + 4 > len(data) or _crc32(0, np.int64(data.ctypes.data) + offset + 4, size + 4) != _word(data, end):
            return 0
        if name == _IEND:
            return filled
        if name == _IDAT and (filled == 0 or previous == _IDAT):
            _copy(data[offset + 8 : end], stream[filled:])
            filled += size
        else:
            is_understood = name & _ANCILLARY != 0 or name == _PLTE or offset == _FIRST_CHUNK
            changes_pixels = name == _ACTL or (name == _TRNS and data[25] == _RGB)
            is_tag = name == _EXIF or _word(data, offset + 8) in _TAG_KEYWORDS
            if not is_understood or changes_pixels or (is_tag and leaves_tagged):
                return 0
        offset, previous = end + 4, name
    return 0


@inline
def _unfilter_band(source: int | np.int64, filters: Vector, length: int, channels: int, band: Bytes) -> None:
    """Undo the filters of the rows at the address `source` into `band`, which starts with the row above them.

    A pixel waits for those to its left and above it. So each row keeps one pixel behind the row above, and a step
    does a pixel of every row. Those that lie outside their rows go to the margins.
    """
    pitch, every_bit = length + _MARGIN, lanes(np.int16(255), _LANES)
    target = np.int64(band.ctypes.data) + pitch
    left = corner = begun = lanes(np.int16(0), _LANES)
    for x in range(0, length + (_BAND - 1) * channels, channels):
        above = _move_down(load(band, x, left), left)
        begun = _move_down(every_bit, begun)
        stored = _load_pixels(source + x, length + 1 - channels)
        left, corner = _add(stored, _predict(filters, left, above, corner), begun), above
        _store_pixels(target + x, pitch - channels, left)


@inline
def _unfilter(rows: Bytes, height: int, length: int, channels: int, band: Bytes, out: Bytes) -> bool:
    """Undo the filters of `rows` into `out`. Return False if one is unknown."""
    wide = lanes(np.uint8(255), _LANES)
    filters = empty(_LANES, np.int16)
    pitch = length + _MARGIN
    for row in range(height):
        if rows[row * (length + 1)] > _PAETH:
            return False
    for x in range(length):
        band[x] = 0
    row = 0
    while row < height:
        offset, count = row * (length + 1) + 1, 1
        if rows[offset - 1] == _NONE:
            _copy(rows[offset : offset + length], band)
        elif rows[offset - 1] == _UP:
            for x in range(0, length, _LANES):
                store(band, x, _add(load(rows, offset + x, wide), load(band, x, wide), wide))
        else:
            count = min(_BAND, height - row)
            for lane in range(_LANES):
                filters[lane] = rows[offset - 1 + lane // _PIXEL * (length + 1)]
            band_filters = load(filters, 0, lanes(np.int16(0), _LANES))
            _unfilter_band(np.int64(rows.ctypes.data) + offset, band_filters, length, channels, band)
            for place in range(1, count):
                _copy(band[place * pitch : place * pitch + length], out[(row + place - 1) * length :])
            _copy(band[count * pitch : count * pitch + length], band)
        row += count
        _copy(band[:length], out[(row - 1) * length :])
    return True


@kernel
def _decode(
    jobs: Rows, indices: bool, leaves_tagged: bool, stream: Bytes, rows: Bytes, band: Bytes, done: Array
) -> None:
    """Decode the images of `jobs`, and set `done` for each that decodes.

    `stream` has room for any file, `rows` for any image's filtered rows with a band and a margin more, and `band` for
    a band and one more row, each with a margin.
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
        source, target = np.int64(stream.ctypes.data), np.int64(rows.ctypes.data)
        # Given no place to report a size, libdeflate accepts only a stream that exactly fills the rows.
        if size and not _inflate(inflater, source, size, target, height * (length + 1), 0):
            out = carray(pointer(jobs[_OUT, index], np.uint8), height * length)
            done[index] = _unfilter(rows, height, length, channels, band, out)
    _free_inflater(inflater)


def decode_into(
    files: Sequence[Bytes], outs: Array | Sequence[Array], indices: bool, leaves_tagged: bool = False
) -> list[int]:
    """Fill each of `outs`, C-contiguous uint8, from its file, and return the places left for Pillow to judge.

    Those are the files that are not intact, plain PNGs of their output's shape. With `indices`, a palette image counts
    as one of a single channel. With `leaves_tagged`, a file that may have an orientation is left too.
    """
    if not CAN_DECODE:
        return list(range(len(files)))
    jobs = np.empty((_JOB_SIZE, len(files)), np.int64)
    jobs[_FILE] = addresses_of(files)
    jobs[_FILE_SIZE] = sizes = list(map(len, files))
    if isinstance(outs, np.ndarray):
        jobs[_OUT] = np.arange(len(outs)) * outs[0].nbytes + outs.ctypes.data
        shapes = [(*outs.shape[1:], 1)[:3]]
    else:
        jobs[_OUT] = addresses_of(outs)
        shapes = [(*out.shape, 1)[:3] for out in outs]
    jobs[_HEIGHT], jobs[_WIDTH], jobs[_CHANNELS] = zip(*shapes, strict=True)
    rows = max((height + _BAND) * (width * channels + 1) for height, width, channels in shapes) + _MARGIN
    band = (_BAND + 1) * (max(width * channels for _, width, channels in shapes) + _MARGIN)
    done = np.zeros(len(files), np.bool_)
    stream = np.empty(max(sizes), np.uint8)
    _decode(jobs, indices, leaves_tagged, stream, np.empty(rows, np.uint8), np.empty(band, np.uint8), done)
    return np.flatnonzero(~done).tolist()
