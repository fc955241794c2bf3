"""Gives kernels arrays, pointers, and short vectors for loops that LLVM does not vectorise. The IR suits any processor.

Indices count elements from the start of a C-contiguous array, and are checked only under NUMBA_BOUNDSCHECK.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TypeAlias

import numpy as np
from llvmlite import ir
from numba import config, types
from numba.core import cgutils
from numba.core.base import BaseContext
from numba.core.datamodel import DataModelManager
from numba.core.typing import Signature
from numba.extending import intrinsic, models, register_model
from numba.np import arrayobj

# An intrinsic is declared by a function of its arguments' types, which returns its signature and what emits its IR.
Declared: TypeAlias = tuple[Signature, Callable[..., ir.Value | None]]
Arguments: TypeAlias = Sequence[ir.Value]

_INDEX = ir.IntType(32)


class Vector(types.Type):  # type: ignore[misc]
    """Numba's type for `count` numbers that are worked on at once."""

    def __init__(self, element: types.Number, count: int) -> None:
        self.element = element
        self.count = count
        super().__init__(f"Vector({element}, {count})")


@register_model(Vector)
class _VectorModel(models.PrimitiveModel):  # type: ignore[misc]
    def __init__(self, manager: DataModelManager, vector: Vector) -> None:
        super().__init__(manager, vector, ir.VectorType(manager.lookup(vector.element).get_value_type(), vector.count))


def constant(like: ir.Value, value: float) -> ir.Value:
    """Return the IR for `value` in every lane."""
    return ir.Constant(like.type, [value] * like.type.count)


def shuffle(builder: ir.IRBuilder, first: ir.Value, second: ir.Value, picks: list[int]) -> ir.Value:
    return builder.shuffle_vector(first, second, ir.Constant(ir.VectorType(_INDEX, len(picks)), picks))


def splat(builder: ir.IRBuilder, scalar: ir.Value, count: int) -> ir.Value:
    blank = ir.Constant(ir.VectorType(scalar.type, count), ir.Undefined)
    return shuffle(builder, builder.insert_element(blank, scalar, _INDEX(0)), blank, [0] * count)


def vector_call(builder: ir.IRBuilder, name: str, *arguments: ir.Value) -> ir.Value:
    kind = arguments[0].type
    name = f"llvm.{name}.v{kind.count}{kind.element.intrinsic_name}"
    function = cgutils.get_or_insert_function(builder.module, ir.FunctionType(kind, [kind] * len(arguments)), name)
    return builder.call(function, arguments)


def vector_address(
    context: BaseContext, builder: ir.IRBuilder, kind: types.Array, array: ir.Value, index: ir.Value, count: int
) -> ir.Value:
    array = context.make_array(kind)(context, builder, array)
    if config.BOUNDSCHECK:
        for reached in (index, builder.add(index, index.type(count - 1))):
            cgutils.do_boundscheck(context, builder, reached, array.nitems)
    vector = ir.VectorType(context.get_data_type(kind.dtype), count)
    return builder.bitcast(builder.gep(array.data, [index]), vector.as_pointer())


def _convert(
    context: BaseContext, builder: ir.IRBuilder, vector: ir.Value, source: types.Number, target: types.Number
) -> ir.Value:
    """Convert each lane. A float becomes the nearest integer in range, halves going up; integers widen or wrap."""
    kind = ir.VectorType(context.get_value_type(target), vector.type.count)
    if kind == vector.type:
        return vector
    if isinstance(target, types.Float):
        return builder.sitofp(vector, kind) if source.signed else builder.uitofp(vector, kind)
    if isinstance(source, types.Integer):
        return builder.zext(vector, kind) if target.bitwidth > source.bitwidth else builder.trunc(vector, kind)
    vector = builder.fadd(vector, constant(vector, 0.5))
    if target.signed:
        vector = vector_call(builder, "floor", vector)
    if target.bitwidth < 32:
        # They are clamped as integers, which narrowing instructions do at no cost.
        vector = builder.fptosi(vector, ir.VectorType(_INDEX, kind.count))
        vector = vector_call(builder, "smax", vector, constant(vector, target.minval))
        return builder.trunc(vector_call(builder, "smin", vector, constant(vector, target.maxval)), kind)
    vector = vector_call(builder, "maxnum", vector, constant(vector, float(target.minval)))
    vector = vector_call(builder, "minnum", vector, constant(vector, float(np.nextafter(float(target.maxval + 1), 0))))
    return builder.fptosi(vector, kind) if target.signed else builder.fptoui(vector, kind)


def _lanes(_: object, scalar: types.Number, count: types.Integer) -> Declared | None:
    """Declare `lanes(scalar, count)`, a vector with `scalar` in each lane. `count` is a constant power of 2."""
    if not isinstance(count, types.IntegerLiteral):
        return None

    def emit(context: BaseContext, builder: ir.IRBuilder, signature: Signature, arguments: Arguments) -> ir.Value:
        return splat(builder, arguments[0], count.literal_value)

    return Vector(scalar, count.literal_value)(scalar, count), emit


def _load(_: object, array: types.Array, index: types.Integer, like: Vector) -> Declared:
    """Declare `load(array, index, like)`, the elements from `index` on as a vector of the type of `like`."""

    def emit(context: BaseContext, builder: ir.IRBuilder, signature: Signature, arguments: Arguments) -> ir.Value:
        stored = builder.load(vector_address(context, builder, array, arguments[0], arguments[1], like.count), align=1)
        return _convert(context, builder, stored, array.dtype, like.element)

    return like(array, types.intp, like), emit


def _store(_: object, array: types.Array, index: types.Integer, vector: Vector) -> Declared:
    """Declare `store(array, index, vector)`, which sets the elements from `index` on."""

    def emit(context: BaseContext, builder: ir.IRBuilder, signature: Signature, arguments: Arguments) -> None:
        converted = _convert(context, builder, arguments[2], vector.element, array.dtype)
        builder.store(
            converted, vector_address(context, builder, array, arguments[0], arguments[1], vector.count), align=1
        )

    return types.void(array, types.intp, vector), emit


def _multiply_add(_: object, vector: Vector, scalar: types.Float, total: Vector) -> Declared:
    """Declare `multiply_add(vector, scalar, total)`, which is `vector * scalar + total` in floats."""

    def emit(context: BaseContext, builder: ir.IRBuilder, signature: Signature, arguments: Arguments) -> ir.Value:
        return vector_call(builder, "fmuladd", arguments[0], splat(builder, arguments[1], vector.count), arguments[2])

    return vector(vector, vector.element, vector), emit


def _transpose(
    _: object,
    source: types.Array,
    source_start: types.Integer,
    source_stride: types.Integer,
    target: types.Array,
    target_start: types.Integer,
    target_stride: types.Integer,
) -> Declared:
    """Declare `transpose`, which copies a block of 8 x 8 elements so that its rows become columns."""

    def emit(context: BaseContext, builder: ir.IRBuilder, signature: Signature, arguments: Arguments) -> None:
        def row(array_type: types.Array, block: Arguments, number: int) -> ir.Value:
            array, first, pitch = block
            index = builder.add(first, builder.mul(pitch, pitch.type(number)))
            return vector_address(context, builder, array_type, array, index, 8)

        rows = [builder.load(row(source, arguments[:3], number), align=1) for number in range(8)]
        # Interleave elements, then pairs, then halves: each is one instruction on x86 and on Arm.
        for firsts, apart, low, high in (
            ((0, 2, 4, 6), 1, [0, 8, 1, 9, 4, 12, 5, 13], [2, 10, 3, 11, 6, 14, 7, 15]),
            ((0, 1, 4, 5), 2, [0, 1, 8, 9, 4, 5, 12, 13], [2, 3, 10, 11, 6, 7, 14, 15]),
            ((0, 1, 2, 3), 4, [0, 1, 2, 3, 8, 9, 10, 11], [4, 5, 6, 7, 12, 13, 14, 15]),
        ):
            pairs = [(rows[first], rows[first + apart]) for first in firsts]
            rows = [shuffle(builder, upper, lower, picks) for upper, lower in pairs for picks in (low, high)]
        for number, column in zip((0, 4, 1, 5, 2, 6, 3, 7), rows, strict=True):
            builder.store(column, row(target, arguments[3:], number), align=1)

    return types.void(source, types.intp, types.intp, target, types.intp, types.intp), emit


def _pointer(_: object, address: types.Integer, kind: types.NumberClass | types.Array) -> Declared:
    """Declare `pointer(address, kind)`, for `numba.carray`. `kind` is a NumPy type, or an array of that type."""

    def emit(context: BaseContext, builder: ir.IRBuilder, signature: Signature, arguments: Arguments) -> ir.Value:
        return builder.inttoptr(arguments[0], context.get_value_type(signature.return_type))

    return types.CPointer(kind.dtype)(types.intp, kind), emit


def _empty(_: object, shape: types.Integer | types.UniTuple, kind: types.NumberClass | types.DType) -> Declared:
    """Declare `empty(shape, kind)`. It is `np.empty`, which Numba compiles anew for each type and number of axes."""
    rank = len(shape) if isinstance(shape, types.BaseTuple) else 1

    def emit(context: BaseContext, builder: ir.IRBuilder, signature: Signature, arguments: Arguments) -> ir.Value:
        array, sizes = arrayobj._parse_empty_args(context, builder, signature, arguments)  # noqa: SLF001
        return arrayobj._empty_nd_impl(context, builder, array, sizes)._getvalue()  # noqa: SLF001

    return types.Array(kind.dtype, rank, "C")(shape, kind), emit


empty = intrinsic(_empty)
pointer = intrinsic(_pointer)
lanes = intrinsic(prefer_literal=True)(_lanes)
load = intrinsic(_load)
store = intrinsic(_store)
multiply_add = intrinsic(_multiply_add)
transpose = intrinsic(_transpose)
