"""The 64-bit HighwayHash, under the key with which ArrayRecord files are hashed."""

from __future__ import annotations

from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from batchwell._native.arrays import Array, Bytes
from batchwell._native.jit import kernel

_PACKET = 32
# Four vectors of four 64-bit lanes (v0, v1, mul0, mul1), then room for one packet. Counted in 32-bit words.
STATE_WORDS = 40
_SPARE = 32

_KEY = np.frombuffer(b"Riegeli/records\n" * 2, "<u8")
_MUL0 = np.array([0xDBE6D5D5FE4CCE2F, 0xA4093822299F31D0, 0x13198A2E03707344, 0x243F6A8885A308D3], np.uint64)
_MUL1 = np.array([0x3BD39E10CB0EF593, 0xC0ACF169B5F18A8C, 0xBE5466CF34E90C6C, 0x452821E638D01377], np.uint64)
_START = np.concatenate([_MUL0 ^ _KEY, _MUL1 ^ (_KEY >> 32 | _KEY << 32), _MUL0, _MUL1]).view(np.uint32)
# Where each byte of a pair of lanes comes from when they are zipped together.
_ZIPPER = (3, 12, 2, 5, 14, 1, 15, 0, 11, 4, 10, 13, 9, 6, 8, 7)


def _declare_absorb(_: Any, state: Any, packets: Any, count: Any) -> Any:
    lanes, octets = ir.VectorType(ir.IntType(64), 4), ir.VectorType(ir.IntType(8), _PACKET)
    order = ir.VectorType(ir.IntType(32), _PACKET)([half + byte for half in (0, 16) for byte in _ZIPPER])

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        def vector_at(address: Any, index: Any) -> Any:
            return builder.inttoptr(builder.add(address, builder.mul(index, index.type(_PACKET))), lanes.as_pointer())

        def low_times_high(low: Any, high: Any) -> Any:
            return builder.mul(builder.and_(low, lanes([0xFFFFFFFF] * 4)), builder.lshr(high, lanes([32] * 4)))

        def zipped(vector: Any) -> Any:
            flat = builder.bitcast(vector, octets)
            return builder.bitcast(builder.shuffle_vector(flat, flat, order), lanes)

        stored = [vector_at(arguments[0], arguments[0].type(index)) for index in range(4)]
        held = [cgutils.alloca_once_value(builder, builder.load(place, align=1)) for place in stored]
        with cgutils.for_range(builder, arguments[2]) as loop:
            v0, v1, mul0, mul1 = map(builder.load, held)
            v1 = builder.add(v1, builder.add(mul0, builder.load(vector_at(arguments[1], loop.index), align=1)))
            mul0 = builder.xor(mul0, low_times_high(v1, v0))
            v0 = builder.add(v0, mul1)
            mul1 = builder.xor(mul1, low_times_high(v0, v1))
            v0 = builder.add(v0, zipped(v1))
            v1 = builder.add(v1, zipped(v0))
            for vector, place in zip((v0, v1, mul0, mul1), held, strict=True):
                builder.store(vector, place)
        for register, place in zip(held, stored, strict=True):
            builder.store(builder.load(register), place, align=1)

    return types.void(types.intp, types.intp, types.intp), generate


# _absorb(state_address, packets_address, count). Written as vectors, because LLVM finds none in the scalar form.
_absorb: Any = intrinsic(_declare_absorb)


@kernel
def highway_hash(data: Bytes, start: int, size: Any, state: Array) -> Any:
    """The hash of `data[start : start + size]`, as an int64. `state` is scratch of STATE_WORDS uint32."""
    address = np.int64(state.ctypes.data)
    for word in range(_SPARE):
        state[word] = _START[word]
    _absorb(address, np.int64(data.ctypes.data) + start, size // _PACKET)
    rest, stop = size % _PACKET, start + size
    if rest:
        for word in range(0, 8, 2):
            low = np.int64(state[word]) + rest
            state[word] = low
            state[word + 1] += rest + (low >> 32)
        for word in range(8):
            half = np.int64(state[8 + word])
            state[8 + word] = half << rest | half >> (32 - rest)
            state[_SPARE + word] = 0
        odd = rest % 4
        for byte in range(rest - odd):
            state[_SPARE + byte // 4] |= np.int64(data[stop - rest + byte]) << (byte % 4 * 8)
        if rest >= 16:
            for byte in range(4):
                state[_SPARE + 7] |= np.int64(data[stop - 4 + byte]) << (byte * 8)
        elif odd:
            first, middle, last = data[stop - odd], data[stop - odd + odd // 2], data[stop - 1]
            state[_SPARE + 4] = np.int64(first) | np.int64(middle) << 8 | np.int64(last) << 16
        _absorb(address, address + 4 * _SPARE, 1)
    for _ in range(4):
        # v0 with its halves swapped, and the halves of each lane too.
        for word in range(8):
            state[_SPARE + word] = state[word ^ 5]
        _absorb(address, address + 4 * _SPARE, 1)
    total = np.int64(0)
    for word in range(0, _SPARE, 8):
        total += np.int64(state[word]) | np.int64(state[word + 1]) << 32
    return total
