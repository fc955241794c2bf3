"""Converts 8-bit 4:2:0 YUV to RGB. The vectors are written out, since LLVM's own are ten times slower."""

from __future__ import annotations

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.base import BaseContext
from numba.core.typing import Signature
from numba.extending import intrinsic

from batchwell._native.arrays import Bytes
from batchwell._native.jit import kernel
from batchwell._native.vector_kernels import Arguments, Declared, constant, shuffle, splat, vector_address, vector_call

# Factors have this many bits after the point, and sums this many. Both then fit in 16 bits, which doubles the lanes.
FACTOR_BITS, _SUM_BITS = 13, 5
PIXELS_AT_ONCE = 32
_SHORT, _INT = ir.IntType(16), ir.IntType(32)


def _scaled(builder: ir.IRBuilder, samples: ir.Value, factor: ir.Value) -> ir.Value:
    """Return `(samples - 128) * factor` as the high half of a product, which is one instruction on x86."""
    shorts, ints = (ir.VectorType(kind, samples.type.count) for kind in (_SHORT, _INT))
    signed = builder.zext(builder.xor(samples, constant(samples, 128)), shorts)
    operands = builder.shl(signed, constant(signed, 8)), splat(builder, builder.trunc(factor, _SHORT), shorts.count)
    product = builder.mul(*(builder.sext(operand, ints) for operand in operands))
    return builder.trunc(builder.lshr(product, constant(product, 16)), shorts)


def _convert_pixels(
    _: object, planes: types.UniTuple, places: types.UniTuple, factors: types.UniTuple, offset: types.Integer
) -> Declared:
    """Declare `convert_pixels`. `planes` are luma, both chromas and the result, and `places` an index in each."""

    def emit(context: BaseContext, builder: ir.IRBuilder, signature: Signature, arguments: Arguments) -> None:
        arrays, indices, weights = (cgutils.unpack_tuple(builder, argument) for argument in arguments[:3])
        pairs = PIXELS_AT_ONCE // 2
        *sources, target = (
            vector_address(context, builder, planes.dtype, array, index, count)
            for array, index, count in zip(arrays, indices, (2 * pairs, pairs, pairs, 6 * pairs), strict=True)
        )
        y, u, v = (builder.load(source, align=1) for source in sources)
        luma, middle = _scaled(builder, y, weights[0]), splat(builder, builder.trunc(arguments[3], _SHORT), pairs)
        in_green = builder.add(_scaled(builder, v, weights[2]), _scaled(builder, u, weights[3]))
        channels = []
        for chroma in (_scaled(builder, v, weights[1]), in_green, _scaled(builder, u, weights[4])):
            added = builder.add(chroma, middle)
            total = builder.add(luma, shuffle(builder, added, added, [pixel // 2 for pixel in range(2 * pairs)]))
            level = vector_call(builder, "smax", builder.ashr(total, constant(total, _SUM_BITS)), constant(total, 0))
            channels.append(builder.trunc(vector_call(builder, "smin", level, constant(total, 255)), y.type))
        (red, green, blue), both = channels, list(range(4 * pairs))
        red_and_green, blue_twice = shuffle(builder, red, green, both), shuffle(builder, blue, blue, both)
        interleaved = [channel * 2 * pairs + pixel for pixel in range(2 * pairs) for channel in range(3)]
        builder.store(shuffle(builder, red_and_green, blue_twice, interleaved), target, align=1)

    return types.void(planes, places, factors, types.intp), emit


convert_pixels = intrinsic(_convert_pixels)


@kernel
def yuv_to_rgb(planes: tuple[Bytes, ...], factors: tuple[int, ...], box: tuple[int, int, int, int]) -> None:
    """Convert at least the `box` (top, left, bottom, right) of a frame. Each pixel takes its nearest chroma.

    `planes` are luma, blue and red chroma, and the result as (height, 3 * width). The width is even, and no less than
    `PIXELS_AT_ONCE`. `factors` has that of luma, of red chroma in red and green, and of blue chroma in green and blue;
    and then the level to which luma 128 goes.
    """
    (top, left, bottom, right), (luma, blue, red, out) = box, planes
    last_column = out.shape[1] // 3 - PIXELS_AT_ONCE
    # Each product is rounded down, and so is their sum.
    offset = (factors[5] >> FACTOR_BITS - _SUM_BITS) + (1 << _SUM_BITS - 1) + 1
    for row in range(top, bottom):
        for start in range(left - left % 2, right, PIXELS_AT_ONCE):
            column = min(start, last_column)
            places = (
                row * luma.shape[1] + column,
                row // 2 * blue.shape[1] + column // 2,
                row // 2 * red.shape[1] + column // 2,
                row * out.shape[1] + 3 * column,
            )
            convert_pixels(planes, places, factors, offset)
