"""Checks and decodes the chunks of an ArrayRecord file, which is in the Riegeli format.

A chunk is a 40-byte header and its data: a codec's letter, the records' sizes, then the records, the last two
compressed apart. A 24-byte block header interrupts it at every multiple of 64 KiB in the file.
"""

from __future__ import annotations

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from batchwell._native.arrays import Array, Bytes, Rows
from batchwell._native.jit import brief_kernel, inline, kernel, subroutine
from batchwell._native.memory_kernels import copy_memory, little_endian
from batchwell._native.symbols import external
from batchwell._native.vector_kernels import empty
from batchwell.formats.columns.records import LARGEST_RECORD
from batchwell.formats.tfds.record_kernels import VARINT, read_field, read_varint

# Chunks are hashed with the 64-bit HighwayHash, whose state is four vectors of four 64-bit lanes (v0, v1, mul0, mul1).
# Room for one packet follows them, at _SPARE. Both are counted in 32-bit words.
STATE_WORDS, _SPARE = 40, 32
_PACKET = 32

_KEY = np.frombuffer(b"Riegeli/records\n" * 2, "<u8")
_MUL0 = np.array([0xDBE6D5D5FE4CCE2F, 0xA4093822299F31D0, 0x13198A2E03707344, 0x243F6A8885A308D3], np.uint64)
_MUL1 = np.array([0x3BD39E10CB0EF593, 0xC0ACF169B5F18A8C, 0xBE5466CF34E90C6C, 0x452821E638D01377], np.uint64)
_START = np.concatenate([_MUL0 ^ _KEY, _MUL1 ^ (_KEY >> 32 | _KEY << 32), _MUL0, _MUL1]).view(np.uint32)
# Where each byte of a pair of lanes comes from when they are zipped together.
_ZIPPER = (3, 12, 2, 5, 14, 1, 15, 0, 11, 4, 10, 13, 9, 6, 8, 7)

_create_decoder = external("ZSTD_createDCtx", "intp()", "imagecodecs._zstd")
_free_decoder = external("ZSTD_freeDCtx", "intp(intp)", "imagecodecs._zstd")
_decompress = external("ZSTD_decompressDCtx", "intp(intp, intp, intp, intp, intp)", "imagecodecs._zstd")
CAN_DECOMPRESS: bool = _create_decoder.found and _free_decoder.found and _decompress.found

_BLOCK, _BLOCK_HEADER, _HEADER = 1 << 16, 24, 40
_SIMPLE = ord("r")
_TRANSPOSED = ord("t")
_UNCOMPRESSED = 0
_ZSTD = ord("z")

# The statuses of unpacking a chunk.
DONE, BAD_HASH, _MALFORMED, OVER_LIMIT, OTHER_CODEC, _IS_TRANSPOSED = range(6)
# Indices into `facts`. Each buffer has three: its start, its stop and its size when decompressed.
# The last two add up over chunks: the bytes decoded, and how many chunks were transposed.
CODEC, COUNT, SIZES, VALUES, DECODED, TRANSPOSED, FACTS = 0, 1, 2, 5, 8, 9, 10


def _declare_absorb(_: object, state: types.Type, packets: types.Type, count: types.Type) -> tuple[object, object]:
    lanes, octets = ir.VectorType(ir.IntType(64), 4), ir.VectorType(ir.IntType(8), _PACKET)
    order = ir.VectorType(ir.IntType(32), _PACKET)([half + byte for half in (0, 16) for byte in _ZIPPER])

    def generate(context: object, builder: ir.IRBuilder, signature: object, arguments: list[ir.Value]) -> None:
        def vector_at(address: ir.Value, index: ir.Value) -> ir.Value:
            return builder.inttoptr(builder.add(address, builder.mul(index, index.type(_PACKET))), lanes.as_pointer())

        def low_times_high(low: ir.Value, high: ir.Value) -> ir.Value:
            return builder.mul(builder.and_(low, lanes([0xFFFFFFFF] * 4)), builder.lshr(high, lanes([32] * 4)))

        def zipped(vector: ir.Value) -> ir.Value:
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


# _absorb(state_address, packets_address, count) is written as vectors, because LLVM finds none in the scalar form.
_absorb = intrinsic(_declare_absorb)


@subroutine
def highway_hash(data: Bytes, start: int, size: int, state: Array) -> int:
    """Return the hash of `size` bytes at `start`, as an int64. `state` is scratch memory of STATE_WORDS uint32."""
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
    return int(total)


@inline
def _drop_block_headers(stored: Bytes, start: int, size: int, offset: int, spare: Bytes) -> int:
    """Close the gaps in the piece that came from `offset` in the file. Return its new stop."""
    stop = start + size
    target = source = min(stop, start + -offset % _BLOCK)
    address = np.int64(stored.ctypes.data)
    while source + _BLOCK_HEADER < stop:
        run = min(_BLOCK, stop - source) - _BLOCK_HEADER
        # By way of `spare`, since the two ranges overlap.
        copy_memory(np.int64(spare.ctypes.data), address + source + _BLOCK_HEADER, run)
        copy_memory(address + target, np.int64(spare.ctypes.data), run)
        target += run
        source += _BLOCK
    return target


@inline
def _open_chunk(stored: Bytes, start: int, stop: int, state: Array, facts: Rows) -> int:
    """Check both hashes of the chunk, and fill `facts`."""
    if stop - start < _HEADER:
        return _MALFORMED
    if highway_hash(stored, start + 8, _HEADER - 8, state) != little_endian(stored, start, 8):
        return BAD_HASH
    cursor, size = start + _HEADER, little_endian(stored, start + 8, 8)
    if not 2 <= size <= stop - cursor:
        return _MALFORMED
    if highway_hash(stored, cursor, size, state) != little_endian(stored, start + 16, 8):
        return BAD_HASH
    stop, total = cursor + size, little_endian(stored, start + 32, 8)
    if not 0 <= total <= LARGEST_RECORD:
        return OVER_LIMIT
    if stored[start + 24] != _SIMPLE:
        return _IS_TRANSPOSED if stored[start + 24] == _TRANSPOSED else _MALFORMED
    facts[CODEC], facts[COUNT] = stored[cursor], little_endian(stored, start + 25, 7)
    size, cursor = read_varint(stored, cursor + 1, stop)
    if cursor < 0 or not 0 <= size <= stop - cursor:
        return _MALFORMED
    for buffer, first, last in ((SIZES, cursor, cursor + size), (VALUES, cursor + size, stop)):
        decoded = last - first
        if facts[CODEC] != _UNCOMPRESSED:
            decoded, first = read_varint(stored, first, last)
        if first < 0:
            return _MALFORMED
        if not 0 <= decoded <= LARGEST_RECORD:
            return OVER_LIMIT
        facts[buffer], facts[buffer + 1], facts[buffer + 2] = first, last, decoded
    # A record's size takes one to ten bytes.
    is_valid = facts[VALUES + 2] == total and 0 < facts[COUNT] <= facts[SIZES + 2] <= 10 * facts[COUNT]
    return DONE if is_valid else _MALFORMED


@inline
def _decode(stored: Bytes, facts: Rows, buffer: int, decoder: int, target: int | np.int64) -> bool:
    """Decompress or copy one of a chunk's two buffers to the address `target`, and tell whether it was intact."""
    source = np.int64(stored.ctypes.data) + facts[buffer]
    size, decoded = facts[buffer + 1] - facts[buffer], facts[buffer + 2]
    if facts[CODEC] == _ZSTD:
        return bool(_decompress(decoder, target, decoded, source, size) == decoded)
    copy_memory(target, source, size)
    return True


@inline
def _with_room(data: Bytes, filled_bytes: int, more: int) -> Bytes:
    """Return `data` if `more` bytes fit after those that are filled, and otherwise a larger copy."""
    if more <= len(data) - filled_bytes:
        return data
    larger: Bytes = empty(2 * filled_bytes + more, np.uint8)
    copy_memory(np.int64(larger.ctypes.data), np.int64(data.ctypes.data), filled_bytes)
    return larger


@subroutine
def _pick_records(
    sizes: Bytes, values: Bytes, count: int, slots: Rows, places: Rows, spans: Rows, out: Bytes, filled: int
) -> tuple[Bytes, int]:
    """Append the records at the rising `places` of a decoded chunk to `out`, or to a larger copy of it.

    Their starts and stops go to `spans[:, slots]`. Return the array and how much of it is filled, which is -1 if
    the chunk is malformed.
    """
    cursor = start = entry = 0
    for place in range(count):
        size, cursor = read_varint(sizes, cursor, len(sizes))
        if cursor < 0 or not 0 <= size <= len(values) - start:
            return out, -1
        if entry < len(places) and places[entry] == place:
            out = _with_room(out, filled, size)
            copy_memory(np.int64(out.ctypes.data) + filled, np.int64(values.ctypes.data) + start, size)
            while entry < len(places) and places[entry] == place:
                spans[0, slots[entry]], spans[1, slots[entry]] = filled, filled + size
                entry += 1
            filled += size
        start += size
    return out, (filled if start == len(values) and entry == len(places) else -1)


@kernel
def pick_records(
    sizes: Bytes, values: Bytes, count: int, slots: Rows, places: Rows, spans: Rows, out: Bytes, filled: int
) -> tuple[Bytes, int]:
    """Do `_pick_records` for a chunk that Python has decompressed."""
    return _pick_records(sizes, values, count, slots, places, spans, out, filled)


@kernel
def unpack_chunks(
    stored: Bytes,
    origin: int,
    offsets: Rows,
    positions: Rows,
    entries: Rows,
    slots: Rows,
    places: Rows,
    spans: Rows,
    out: Bytes,
    filled: int,
    facts: Rows,
    zstd: bool,
) -> tuple[Bytes, int, int, int]:
    """Check and decode pieces, and append their wanted records to `out` as `_pick_records` does.

    `stored` starts at the position `origin`. Also return how many pieces are done, and what became of the next;
    after OTHER_CODEC, `facts` describes that one. Records in transposed chunks are left out, with the start -1.
    """
    state = empty(STATE_WORDS, np.uint32)
    scratch = empty(_BLOCK, np.uint8)
    decoder = _create_decoder() if zstd else 0
    done, status = 0, DONE
    while done < len(offsets):
        start, first, last = positions[done] - origin, entries[done], entries[done + 1]
        stop = _drop_block_headers(stored, start, positions[done + 1] - positions[done], offsets[done], scratch)
        status = _open_chunk(stored, start, stop, state, facts)
        if status == _IS_TRANSPOSED:
            for entry in range(first, last):
                spans[0, slots[entry]] = -1
            facts[TRANSPOSED] += 1
            done, status = done + 1, DONE
            continue
        if status == DONE and facts[CODEC] != _UNCOMPRESSED and not (facts[CODEC] == _ZSTD and decoder):
            status = OTHER_CODEC
        if status != DONE:
            break
        status, total = _MALFORMED, facts[VALUES + 2]
        if facts[COUNT] == 1:
            # TFDS writes these. The record needs no list of sizes, and is decoded straight into its place.
            out = _with_room(out, filled, total)
            if places[last - 1] or not _decode(stored, facts, VALUES, decoder, np.int64(out.ctypes.data) + filled):
                break
            for entry in range(first, last):
                spans[0, slots[entry]], spans[1, slots[entry]] = filled, filled + total
            filled += total
        else:
            scratch_size = total + facts[SIZES + 2]
            scratch = _with_room(scratch, 0, scratch_size)
            address = np.int64(scratch.ctypes.data)
            if not _decode(stored, facts, VALUES, decoder, address):
                break
            if not _decode(stored, facts, SIZES, decoder, address + total):
                break
            sizes = scratch[total:scratch_size]
            values = scratch[:total]
            wanted = slice(first, last)
            out, filled = _pick_records(sizes, values, facts[COUNT], slots[wanted], places[wanted], spans, out, filled)
            if filled < 0:
                break
        facts[DECODED] += total
        done, status = done + 1, DONE
    if decoder:
        _free_decoder(decoder)
    return out, filled, done, status


@brief_kernel
def read_numbers(data: Bytes, starts: Rows, stops: Rows, numbers: Rows) -> bool:
    """Put the integer field `k + 1` of message `i` in `numbers[k, i]`. Return False if one is malformed."""
    for message in range(len(starts)):
        cursor = starts[message]
        while cursor < stops[message]:
            tag, start, cursor = read_field(data, cursor, stops[message])
            if cursor < 0:
                return False
            if tag & 7 == VARINT and tag >> 3 <= len(numbers):
                numbers[(tag >> 3) - 1, message] = read_varint(data, start, cursor)[0]
    return True
