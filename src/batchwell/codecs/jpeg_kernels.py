"""Decodes a window of a JPEG from within a kernel, with the libjpeg-turbo that Pillow has loaded.

Outside the window the data is only entropy-decoded, which still finds damage. Any warning or error gives up on the
image, and the ordinary decoders then judge it.
"""

from __future__ import annotations

import struct
from collections.abc import Sequence

import numpy as np
from llvmlite import ir
from numba import carray, types
from numba.core import cgutils
from numba.core.base import BaseContext
from numba.core.typing import Signature
from numba.extending import intrinsic
from PIL import features

from batchwell._native.arrays import Array, Bytes, Rows
from batchwell._native.jit import inline, kernel, subroutine
from batchwell._native.memory_kernels import addresses_of
from batchwell._native.symbols import external
from batchwell._native.vector_kernels import empty, pointer
from batchwell.codecs.decoding import COLUMNS_REVERSED, ROWS_REVERSED, TRANSPOSED

_LIBRARY = "PIL._imaging"
_standard_errors = external("jpeg_std_error", "intp(intp)", _LIBRARY)
_create = external("jpeg_CreateDecompress", "void(intp, int32, intp)", _LIBRARY)
_set_source = external("jpeg_mem_src", "void(intp, intp, intp)", _LIBRARY)
_read_header = external("jpeg_read_header", "int32(intp, int32)", _LIBRARY)
_has_several_scans = external("jpeg_has_multiple_scans", "int32(intp)", _LIBRARY)
_start = external("jpeg_start_decompress", "int32(intp)", _LIBRARY)
_crop = external("jpeg_crop_scanline", "void(intp, intp, intp)", _LIBRARY)
_skip = external("jpeg_skip_scanlines", "uint32(intp, uint32)", _LIBRARY)
_read = external("jpeg_read_scanlines", "uint32(intp, intp, uint32)", _LIBRARY)
_finish = external("jpeg_finish_decompress", "int32(intp)", _LIBRARY)
_destroy = external("jpeg_destroy_decompress", "void(intp)", _LIBRARY)
_setjmp = external("_setjmp", "int32(intp)")
_longjmp = external("_longjmp", "void(intp, int32)")
_FUNCTIONS = (_standard_errors, _create, _set_source, _read_header, _has_several_scans, _start, _crop, _skip, _read)

# The interface's version and the size of its `jpeg_decompress_struct`. The library refuses any but its own.
INTERFACE = {"6.2": (62, 632), "8.0": (80, 656)}.get(features.version_codec("jpg") or "", (0, 0))
CAN_DECODE: bool = (
    INTERFACE[0] > 0
    and struct.calcsize("l") == 8
    # Earlier releases have faults in skipping rows.
    and int((features.version_feature("libjpeg_turbo") or "0").split(".")[0]) >= 3
    and all(function.found for function in (*_FUNCTIONS, _finish, _destroy, _setjmp, _longjmp))
)

# The columns of a table of files. ADDRESS is that of its bytes, the size is as stored, and FACTOR shrinks it.
ADDRESS, BYTES, HEIGHT, WIDTH, FACTOR, ORIENTATION = range(6)

# The state is one block of 64-bit words: the decompressor, its error manager, a `jmp_buf`, a crop and row addresses.
_ERRORS, _JUMP, _CROP, _ROWS, _MOST_ROWS = 128, 192, 320, 321, 16
STATE_WORDS = _ROWS + _MOST_ROWS
# Members of the decompressor, in 32-bit words. Both versions agree on them.
_IMAGE_WIDTH, _IMAGE_HEIGHT, _OUT_COLOUR_SPACE, _SCALE_NUMERATOR, _SCALE_DENOMINATOR = 12, 13, 16, 17, 18
_OUT_WIDTH, _OUT_HEIGHT, _OUT_CHANNELS = 34, 35, 37
_GREY, _RGB = 1, 2
# Colours are interpolated from their neighbours, so those at the edges of a crop are not the whole image's.
_CROP_MARGIN = 8
# An image is turned in squares of this side, which stay in the processor's cache.
_TILE = 32


def table_of(files: Sequence[Bytes], details: Sequence[tuple[int, ...]]) -> Rows:
    """Return the table of some files. `details` has each one's columns after ADDRESS."""
    table = np.array([(0, *rest) for rest in details], np.int64)
    table[:, ADDRESS] = addresses_of(files)
    return table


def _declare_handler(_: object, of_messages: types.Type) -> object:
    """Give the address of an `error_exit` or an `emit_message`, which jumps back to `_mark` unless given a trace."""
    if not isinstance(of_messages, types.BooleanLiteral):
        return None

    def emit(context: BaseContext, builder: ir.IRBuilder, signature: Signature, arguments: list[ir.Value]) -> ir.Value:
        word, level = cgutils.intp_t, cgutils.int32_t
        jump_type = ir.FunctionType(ir.VoidType(), [word, level])
        handler_type = jump_type if of_messages.literal_value else ir.FunctionType(ir.VoidType(), [word])
        handler = ir.Function(builder.module, handler_type, builder.module.get_unique_name("jpeg_handler"))
        handler.linkage = "internal"
        body = ir.IRBuilder(handler.append_basic_block())
        failed = body.icmp_signed("<", handler.args[1], level(0)) if of_messages.literal_value else cgutils.true_bit
        with body.if_then(failed):
            jump = cgutils.get_or_insert_function(builder.module, jump_type, _longjmp.symbol)
            body.call(jump, [body.add(handler.args[0], word(8 * _JUMP)), level(1)])
        body.ret_void()
        return builder.ptrtoint(handler, word)

    return types.intp(of_messages), emit


def _declare_mark(_: object, address: types.Type) -> object:
    """Call `_setjmp`, and tell LLVM that it returns twice."""

    def emit(context: BaseContext, builder: ir.IRBuilder, signature: Signature, arguments: list[ir.Value]) -> ir.Value:
        kind = ir.FunctionType(cgutils.int32_t, [cgutils.intp_t])
        function = cgutils.get_or_insert_function(builder.module, kind, _setjmp.symbol)
        function.attributes.add("returns_twice")
        return builder.call(function, arguments)

    return types.int32(types.intp), emit


_handler = intrinsic(prefer_literal=True)(_declare_handler)
_mark = intrinsic(_declare_mark)


@inline
def _read_rows(state: int, target: int, stride: int, count: int) -> bool:
    words = carray(pointer(state, np.int64), STATE_WORDS)
    while count > 0:
        for row in range(_MOST_ROWS):
            words[_ROWS + row] = target + row * stride
        rows_read = _read(state, state + 8 * _ROWS, min(count, _MOST_ROWS))
        if rows_read == 0:
            return False
        target, count = target + rows_read * stride, count - rows_read
    return True


@subroutine
def _decode_or_jump(
    state: int,
    interface: tuple[int, int],
    file: tuple[int, int, int, int, int],
    window: tuple[int, int, int, int],
    channels: int,
    out: int,
) -> bool:
    """Decode the window, and tell whether that worked. It takes no arrays, as a jump would upset their counts."""
    if _mark(state + 8 * _JUMP):
        return False
    members = carray(pointer(state, np.uint32), 2 * STATE_WORDS)
    top, bottom, left, right = window
    height, width = -(-file[HEIGHT] // file[FACTOR]), -(-file[WIDTH] // file[FACTOR])
    _create(state, interface[0], interface[1])
    _set_source(state, file[ADDRESS], file[BYTES])
    if _read_header(state, 1) != 1 or members[_IMAGE_HEIGHT] != file[HEIGHT] or members[_IMAGE_WIDTH] != file[WIDTH]:
        return False
    if _has_several_scans(state):
        top, bottom, left, right = 0, height, 0, width
    members[_OUT_COLOUR_SPACE] = _RGB if channels == 3 else _GREY
    members[_SCALE_NUMERATOR], members[_SCALE_DENOMINATOR] = 1, file[FACTOR]
    _start(state)
    if members[_OUT_HEIGHT] != height or members[_OUT_WIDTH] != width or members[_OUT_CHANNELS] != channels:
        return False
    # The library moves the crop's start back to a block's edge.
    members[2 * _CROP] = max(left - _CROP_MARGIN, 0)
    members[2 * _CROP + 1] = min(right + _CROP_MARGIN, width) - members[2 * _CROP]
    _crop(state, state + 8 * _CROP, state + 8 * _CROP + 4)
    stride, out = width * channels, out + int(np.int64(members[2 * _CROP])) * channels
    if _skip(state, top) != top or not _read_rows(state, out + top * stride, stride, bottom - top):
        return False
    if bottom < height:
        # Skipping the last row too would leave the rest of the data unread, and its damage unseen.
        spare = height - 1 - bottom
        if _skip(state, spare) != spare or not _read_rows(state, out + (height - 1) * stride, stride, 1):
            return False
    return bool(_finish(state))


@inline
def _decode_stored(
    state: Rows, interface: tuple[int, int], file: Rows, window: tuple[int, int, int, int], channels: int, out: int
) -> bool:
    """Decode at least the `(top, bottom, left, right)` window of the shrunk image as it is stored."""
    address = int(np.int64(state.ctypes.data))
    for word in range(_ERRORS):
        state[word] = 0
    state[0] = _standard_errors(address + 8 * _ERRORS)
    state[_ERRORS], state[_ERRORS + 1] = _handler(False), _handler(True)
    details = file[ADDRESS], file[BYTES], file[HEIGHT], file[WIDTH], file[FACTOR]
    decoded = _decode_or_jump(address, interface, details, window, channels, out)
    _destroy(address)
    return decoded


@inline
def upright_size(file: Rows) -> tuple[int, int]:
    """Return the height and width of the whole image, once it is turned."""
    return (file[WIDTH], file[HEIGHT]) if file[ORIENTATION] in TRANSPOSED else (file[HEIGHT], file[WIDTH])


@inline
def _copy_turned(
    source: Bytes, steps: tuple[int, int, int], window: tuple[int, int, int, int], channels: int, out: Array
) -> None:
    """Fill a window of `out`, whose pixel (y, x) lies in `source` at `steps` times (1, y, x)."""
    top, bottom, left, right = window
    for tile_top in range(top, bottom, _TILE):
        for tile_left in range(left, right, _TILE):
            for y in range(tile_top, min(tile_top + _TILE, bottom)):
                for x in range(tile_left, min(tile_left + _TILE, right)):
                    start = np.uint64(steps[0] + y * steps[1] + x * steps[2])
                    column = np.uint64(x * channels)
                    out[y, column] = source[start]
                    if channels == 3:
                        out[y, column + np.uint64(1)] = source[start + np.uint64(1)]
                        out[y, column + np.uint64(2)] = source[start + np.uint64(2)]


@inline
def decode_window(
    state: Rows, interface: tuple[int, int], file: Rows, window: tuple[int, int, int, int], channels: int, out: int
) -> bool:
    """Decode at least the `(top, bottom, left, right)` window of the shrunk, upright image, which has room at `out`."""
    orientation, factor = file[ORIENTATION], file[FACTOR]
    if orientation == 1:
        return _decode_stored(state, interface, file, window, channels, out)
    height, width = upright_size(file)
    height, width = -(-height // factor), -(-width // factor)
    is_transposed = orientation in TRANSPOSED
    down, across = (channels, height * channels) if is_transposed else (width * channels, channels)
    top, bottom, left, right = window
    start = 0
    if orientation in ROWS_REVERSED:
        top, bottom, start, down = height - bottom, height - top, (height - 1) * down, -down
    if orientation in COLUMNS_REVERSED:
        left, right, start, across = width - right, width - left, start + (width - 1) * across, -across
    stored = empty(height * width * channels, np.uint8)
    stored_window = (left, right, top, bottom) if is_transposed else (top, bottom, left, right)
    if not _decode_stored(state, interface, file, stored_window, channels, int(np.int64(stored.ctypes.data))):
        return False
    turned = carray(pointer(out, np.uint8), (height, width * channels))
    _copy_turned(stored, (start, down, across), window, channels, turned)
    return True


@kernel
def decode(interface: tuple[int, int], files: Rows, channels: int, outs: Rows, done: Array) -> None:
    """Decode whole images to the addresses `outs`, setting `done` for each that decodes."""
    state = empty(STATE_WORDS, np.int64)
    for index in range(len(files)):
        height, width = upright_size(files[index])
        done[index] = decode_window(state, interface, files[index], (0, height, 0, width), channels, outs[index])
