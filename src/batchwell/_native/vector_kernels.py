"""Pointers, and short vectors for loops that LLVM does not vectorise by itself. The IR suits any processor.

Importing this imports Numba. Indices count elements from the start of a C-contiguous array, and are checked only
under NUMBA_BOUNDSCHECK.
"""

from __future__ import annotations

from typing import Any

import numpy as np
from llvmlite import ir
from numba import config, types
from numba.core import cgutils
from numba.extending import intrinsic, models, register_model

_INDEX = ir.IntType(32)


class Vector(types.Type):  # type: ignore[misc]
    def __init__(self, element: Any, count: int) -> None:
        self.element = element
        self.count = count
        super().__init__(f"Vector({element}, {count})")


@register_model(Vector)
class _VectorModel(models.PrimitiveModel):  # type: ignore[misc]
    def __init__(self, manager: Any, vector: Vector) -> None:
        super().__init__(manager, vector, ir.VectorType(manager.lookup(vector.element).get_value_type(), vector.count))


def constant(like: Any, value: float) -> Any:
    """The IR for `value` in every lane."""
    return ir.Constant(like.type, [value] * like.type.count)


def _shuffle(builder: Any, first: Any, second: Any, picks: list[int]) -> Any:
    return builder.shuffle_vector(first, second, ir.Constant(ir.VectorType(_INDEX, len(picks)), picks))


def _splat(builder: Any, scalar: Any, count: int) -> Any:
    blank = ir.Constant(ir.VectorType(scalar.type, count), ir.Undefined)
    return _shuffle(builder, builder.insert_element(blank, scalar, _INDEX(0)), blank, [0] * count)


def _call(builder: Any, name: str, *arguments: Any) -> Any:
    kind = arguments[0].type
    name = f"llvm.{name}.v{kind.count}{kind.element.intrinsic_name}"
    function = cgutils.get_or_insert_function(builder.module, ir.FunctionType(kind, [kind] * len(arguments)), name)
    return builder.call(function, arguments)


def _address(context: Any, builder: Any, array_type: Any, array: Any, index: Any, count: int) -> Any:
    array = context.make_array(array_type)(context, builder, array)
    if config.BOUNDSCHECK:
        for reached in (index, builder.add(index, index.type(count - 1))):
            cgutils.do_boundscheck(context, builder, reached, array.nitems)
    kind = ir.VectorType(context.get_data_type(array_type.dtype), count)
    return builder.bitcast(builder.gep(array.data, [index]), kind.as_pointer())


def _convert(context: Any, builder: Any, vector: Any, source: Any, target: Any) -> Any:
    """Floats become the nearest integer in range, halves going up. Between integers, bytes widen and the rest wrap."""
    kind = ir.VectorType(context.get_value_type(target), vector.type.count)
    if kind == vector.type:
        return vector
    if isinstance(target, types.Float):
        return builder.sitofp(vector, kind) if source.signed else builder.uitofp(vector, kind)
    if isinstance(source, types.Integer):
        return builder.zext(vector, kind) if target.bitwidth > source.bitwidth else builder.trunc(vector, kind)
    vector = builder.fadd(vector, constant(vector, 0.5))
    if target.signed:
        vector = _call(builder, "floor", vector)
    if target.bitwidth < 32:
        # Clamped as integers, which narrowing instructions do at no cost.
        vector = builder.fptosi(vector, ir.VectorType(_INDEX, kind.count))
        vector = _call(builder, "smax", vector, constant(vector, target.minval))
        return builder.trunc(_call(builder, "smin", vector, constant(vector, target.maxval)), kind)
    vector = _call(builder, "maxnum", vector, constant(vector, float(target.minval)))
    vector = _call(builder, "minnum", vector, constant(vector, float(np.nextafter(float(target.maxval + 1), 0))))
    return builder.fptosi(vector, kind) if target.signed else builder.fptoui(vector, kind)


def _lanes(_: Any, scalar: Any, count: Any) -> Any:
    """`lanes(scalar, count)`: a vector with `scalar` in each lane. `count` is a constant power of 2."""
    if not isinstance(count, types.IntegerLiteral):
        return None

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return _splat(builder, arguments[0], count.literal_value)

    return Vector(scalar, count.literal_value)(scalar, count), emit


def _load(_: Any, array: Any, index: Any, like: Any) -> Any:
    """`load(array, index, like)`: the elements from `index` on, as a vector of the type of `like`."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        stored = builder.load(_address(context, builder, array, arguments[0], arguments[1], like.count), align=1)
        return _convert(context, builder, stored, array.dtype, like.element)

    return like(array, types.intp, like), emit


def _store(_: Any, array: Any, index: Any, vector: Any) -> Any:
    """`store(array, index, vector)`: set the elements from `index` on."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        converted = _convert(context, builder, arguments[2], vector.element, array.dtype)
        builder.store(converted, _address(context, builder, array, arguments[0], arguments[1], vector.count), align=1)

    return types.void(array, types.intp, vector), emit


def _multiply_add(_: Any, vector: Any, scalar: Any, total: Any) -> Any:
    """`multiply_add(vector, scalar, total)`: `vector * scalar + total`, in floats."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return _call(builder, "fmuladd", arguments[0], _splat(builder, arguments[1], vector.count), arguments[2])

    return vector(vector, vector.element, vector), emit


def _transpose(_: Any, source: Any, start: Any, stride: Any, target: Any, to: Any, target_stride: Any) -> Any:
    """`transpose(source, start, stride, target, to, target_stride)`: copy a block of 8 x 8, rows becoming columns."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        def row(array_type: Any, block: Any, number: int) -> Any:
            array, first, step = block
            index = builder.add(first, builder.mul(step, step.type(number)))
            return _address(context, builder, array_type, array, index, 8)

        rows = [builder.load(row(source, arguments[:3], number), align=1) for number in range(8)]
        # Interleave elements, then pairs, then halves: each is one instruction on x86 and on Arm.
        for firsts, apart, low, high in (
            ((0, 2, 4, 6), 1, [0, 8, 1, 9, 4, 12, 5, 13], [2, 10, 3, 11, 6, 14, 7, 15]),
            ((0, 1, 4, 5), 2, [0, 1, 8, 9, 4, 5, 12, 13], [2, 3, 10, 11, 6, 7, 14, 15]),
            ((0, 1, 2, 3), 4, [0, 1, 2, 3, 8, 9, 10, 11], [4, 5, 6, 7, 12, 13, 14, 15]),
        ):
            rows = [_shuffle(builder, rows[at], rows[at + apart], picks) for at in firsts for picks in (low, high)]
        for at, column in enumerate(rows):
            builder.store(column, row(target, arguments[3:], at // 2 + at % 2 * 4), align=1)

    return types.void(source, types.intp, types.intp, target, types.intp, types.intp), emit


def _declare_pointer(_: Any, address: Any, kind: Any) -> Any:
    """`pointer(address, numpy_type)`, for `numba.carray`."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.inttoptr(arguments[0], context.get_value_type(signature.return_type))

    return types.CPointer(kind.dtype)(types.intp, kind), emit


pointer = intrinsic(_declare_pointer)
lanes = intrinsic(prefer_literal=True)(_lanes)
load = intrinsic(_load)
store = intrinsic(_store)
multiply_add = intrinsic(_multiply_add)
transpose = intrinsic(_transpose)
