"""The chunks of an ArrayRecord file, which is in the Riegeli format.

A chunk is a 40-byte header and its data: a codec's letter, the records' sizes, then the records, the last two
compressed apart. A 24-byte block header interrupts it at every multiple of 64 KiB in the file.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from batchwell._native.arrays import Array, Bytes, Rows
from batchwell._native.jit import brief_kernel, inline, kernel
from batchwell._native.memory_kernels import copy_memory
from batchwell._native.symbols import external
from batchwell.formats.tfds.records.highway_kernels import STATE_WORDS, highway_hash
from batchwell.formats.tfds.records.pieces import FIRST, LARGEST_RECORD, LAST, OFFSET, POSITION, SIZE
from batchwell.formats.tfds.records.wire_kernels import VARINT, little_endian, read_field, read_varint

_create_decoder = external("ZSTD_createDCtx", "intp()", "imagecodecs._zstd")
_free_decoder = external("ZSTD_freeDCtx", "intp(intp)", "imagecodecs._zstd")
_decompress = external("ZSTD_decompressDCtx", "intp(intp, intp, intp, intp, intp)", "imagecodecs._zstd")
CAN_DECOMPRESS: bool = _create_decoder.found and _free_decoder.found and _decompress.found

_BLOCK, _BLOCK_HEADER, _HEADER = 1 << 16, 24, 40
_SIMPLE, _TRANSPOSED, _UNCOMPRESSED, _ZSTD = ord("r"), ord("t"), 0, ord("z")

# What became of a chunk.
DONE, BAD_HASH, MALFORMED, OVER_LIMIT, OTHER_CODEC, _LEFT = range(6)
# What `_open_chunk` finds. Each buffer has three entries: its start, its stop and its size when decompressed.
# The last two add up over chunks: the bytes decoded, and how many chunks were transposed.
CODEC, COUNT, SIZES, VALUES, DECODED, TRANSPOSED, FACTS = 0, 1, 2, 5, 8, 9, 10


@inline
def _drop_block_headers(stored: Bytes, start: int, size: int, offset: int, spare: Bytes) -> int:
    """Close the gaps in the piece that came from `offset` in the file. Returns its new stop."""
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
        return MALFORMED
    if highway_hash(stored, start + 8, np.int64(_HEADER - 8), state) != little_endian(stored, start, 8):
        return BAD_HASH
    at, size = start + _HEADER, little_endian(stored, start + 8, 8)
    if not 2 <= size <= stop - at:
        return MALFORMED
    if highway_hash(stored, at, size, state) != little_endian(stored, start + 16, 8):
        return BAD_HASH
    stop, total = at + size, little_endian(stored, start + 32, 8)
    if not 0 <= total <= LARGEST_RECORD:
        return OVER_LIMIT
    if stored[start + 24] != _SIMPLE:
        return _LEFT if stored[start + 24] == _TRANSPOSED else MALFORMED
    facts[CODEC], facts[COUNT] = stored[at], little_endian(stored, start + 25, 7)
    size, at = read_varint(stored, at + 1, stop)
    if at < 0 or not 0 <= size <= stop - at:
        return MALFORMED
    for buffer, first, last in ((SIZES, at, at + size), (VALUES, at + size, stop)):
        decoded = last - first
        if facts[CODEC] != _UNCOMPRESSED:
            decoded, first = read_varint(stored, first, last)
        if first < 0:
            return MALFORMED
        if not 0 <= decoded <= LARGEST_RECORD:
            return OVER_LIMIT
        facts[buffer], facts[buffer + 1], facts[buffer + 2] = first, last, decoded
    # A record's size takes one to ten bytes.
    sound = facts[VALUES + 2] == total and 0 < facts[COUNT] <= facts[SIZES + 2] <= 10 * facts[COUNT]
    return DONE if sound else MALFORMED


@inline
def _decode(stored: Bytes, facts: Rows, buffer: int, decoder: int, target: Any) -> Any:
    source, size, decoded = (
        np.int64(stored.ctypes.data) + facts[buffer],
        facts[buffer + 1] - facts[buffer],
        facts[buffer + 2],
    )
    if facts[CODEC] == _ZSTD:
        return _decompress(decoder, target, decoded, source, size) == decoded
    copy_memory(target, source, size)
    return True


@inline
def _with_room(data: Bytes, kept: int, more: int) -> Bytes:
    if more <= len(data) - kept:
        return data
    larger = np.empty(2 * kept + more, np.uint8)
    copy_memory(np.int64(larger.ctypes.data), np.int64(data.ctypes.data), kept)
    return larger


@kernel
def pick_records(
    sizes: Bytes, values: Bytes, count: int, slots: Rows, places: Rows, spans: Rows, out: Bytes, filled: int
) -> tuple[Bytes, int]:
    """Append the records at the rising `places` of a decoded chunk to `out`, or to a larger copy of it.

    Their starts and stops go to `spans[:, slots]`. Returns the array and how much of it is filled, or -1 for that.
    """
    at = start = entry = 0
    for place in range(count):
        size, at = read_varint(sizes, at, len(sizes))
        if at < 0 or not 0 <= size <= len(values) - start:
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
def unpack_chunks(
    stored: Bytes,
    origin: int,
    pieces: Rows,
    slots: Rows,
    places: Rows,
    spans: Rows,
    out: Bytes,
    filled: int,
    facts: Rows,
    zstd: bool,
) -> tuple[Bytes, int, int, int]:
    """Check and decode pieces, and append their wanted records to `out` as `pick_records` does.

    `stored` starts at the position `origin`. Also returns how many pieces are done, and what became of the next;
    after OTHER_CODEC, `facts` describes that one. Records in transposed chunks are left out, with the start -1.
    """
    state = np.empty(STATE_WORDS, np.uint32)
    scratch = np.empty(_BLOCK, np.uint8)
    decoder = _create_decoder() if zstd else 0
    done, status = 0, DONE
    while done < len(pieces):
        start, first, last = pieces[done, POSITION] - origin, pieces[done, FIRST], pieces[done, LAST]
        stop = _drop_block_headers(stored, start, pieces[done, SIZE], pieces[done, OFFSET], scratch)
        status = _open_chunk(stored, start, stop, state, facts)
        if status == _LEFT:
            for entry in range(first, last):
                spans[0, slots[entry]] = -1
            facts[TRANSPOSED] += 1
            done, status = done + 1, DONE
            continue
        if status == DONE and facts[CODEC] != _UNCOMPRESSED and not (facts[CODEC] == _ZSTD and decoder):
            status = OTHER_CODEC
        if status != DONE:
            break
        status, total = MALFORMED, facts[VALUES + 2]
        if facts[COUNT] == 1:
            # As TFDS writes them: the record needs no list of sizes, and is decoded straight into its place.
            out = _with_room(out, filled, total)
            if places[last - 1] or not _decode(stored, facts, VALUES, decoder, np.int64(out.ctypes.data) + filled):
                break
            for entry in range(first, last):
                spans[0, slots[entry]], spans[1, slots[entry]] = filled, filled + total
            filled += total
        else:
            both = total + facts[SIZES + 2]
            scratch = _with_room(scratch, 0, both)
            address = np.int64(scratch.ctypes.data)
            if not _decode(stored, facts, VALUES, decoder, address):
                break
            if not _decode(stored, facts, SIZES, decoder, address + total):
                break
            out, filled = pick_records(
                scratch[total:both],
                scratch[:total],
                facts[COUNT],
                slots[first:last],
                places[first:last],
                spans,
                out,
                filled,
            )
            if filled < 0:
                break
        facts[DECODED] += total
        done, status = done + 1, DONE
    if decoder:
        _free_decoder(decoder)
    return out, filled, done, status


@brief_kernel
def read_numbers(data: Bytes, starts: Rows, stops: Rows, numbers: Rows) -> bool:
    """Put the integer field `k + 1` of message `i` in `numbers[k, i]`. False if a message is malformed."""
    for message in range(len(starts)):
        at = starts[message]
        while at < stops[message]:
            tag, start, at = read_field(data, at, stops[message])
            if at < 0:
                return False
            if tag & 7 == VARINT and tag >> 3 <= len(numbers):
                numbers[(tag >> 3) - 1, message] = read_varint(data, start, at)[0]
    return True
