"""The index of an ArrayRecord file: a chunk near its end, with a record for each other chunk."""

from __future__ import annotations

import re

import numpy as np

from batchwell._native.arrays import Rows
from batchwell.errors import DataError
from batchwell.formats.tfds.records.chunks import BadChunkError, Unpacker
from batchwell.formats.tfds.records.pieces import COLUMNS, LARGEST_RECORD, LAST, OFFSET, SIZE, Plan
from batchwell.formats.tfds.records.shards import RESTORE, wrong_length
from batchwell.io.store import File

_BLOCK, _BLOCK_HEADER, _CHUNK_HEADER = 1 << 16, 24, 40
# The last block holds three copies of this message: the footer's offset as a varint, then a magic number.
_POSTSCRIPT = re.compile(rb"\x08([\x80-\xff]{0,8}[\x00-\x7f])\x10\xde\xc0\xeb\xfe\x84\xce\xc3\xc9\x71")
_POSTSCRIPT_BYTES = 80


def _bad_footer(file: File, cause: str) -> DataError:
    return DataError(f"{file.path}: the shard's index cannot be read: {cause}. {RESTORE}")


def _find(file: File) -> tuple[int, int]:
    """The footer's offset, and how many chunks it lists. Neither is checked against a hash yet."""
    last_block, postscript = file.size - _BLOCK, None
    if last_block > 0 and not last_block % _BLOCK:
        postscript = _POSTSCRIPT.search(file.read(last_block + _BLOCK_HEADER + _CHUNK_HEADER, _POSTSCRIPT_BYTES))
    if not postscript:
        raise _bad_footer(file, "the file is truncated or unfinished, or is not an ArrayRecord file")
    offset = sum((byte & 0x7F) << 7 * place for place, byte in enumerate(postscript[1]))
    if not 0 < last_block - offset <= LARGEST_RECORD:
        raise _bad_footer(file, "its place is wrong, so the data is damaged")
    header, gap = file.read(offset, _BLOCK_HEADER + _CHUNK_HEADER), -offset % _BLOCK
    # The footer's first record describes the file, and is not a chunk's.
    chunks = int.from_bytes((header[:gap] + header[gap + _BLOCK_HEADER :])[25:32], "little") - 1
    if not 0 <= chunks <= offset // _CHUNK_HEADER:
        raise _bad_footer(file, "its length is wrong, so the data is damaged")
    return offset, chunks


def read_index(file: File, length: int) -> tuple[Rows, int]:
    """The edges of the chunks, and how many records each but the last holds. The file must hold `length` in all."""
    from batchwell.formats.tfds.records.chunk_kernels import read_numbers

    offset, chunks = _find(file)
    pieces = np.zeros((1, COLUMNS), np.int64)
    pieces[0, [OFFSET, SIZE, LAST]] = offset, file.size - _BLOCK - offset, chunks + 1
    every = np.arange(chunks + 1, dtype=np.int64)
    unpacker = Unpacker(Plan(pieces, every, every), np.empty(16 * len(every), np.uint8))
    try:
        unpacker.unpack(pieces, np.frombuffer(file.read(offset, pieces[0, SIZE]), np.uint8).copy())
    except BadChunkError as cause:
        raise _bad_footer(file, str(cause)) from None
    data, starts, stops = unpacker.records()
    offsets, _, counts = numbers = np.zeros((3, chunks), np.int64)
    if unpacker.met_transposed or not read_numbers(data, starts[1:], stops[1:], numbers):
        raise _bad_footer(file, "it is malformed")
    edges, group = np.append(offsets, offset), int(counts[0]) if chunks else 1
    if edges[0] < 0 or (edges[1:] <= edges[:-1]).any():
        raise _bad_footer(file, "its chunks are out of order")
    if chunks and not (0 < counts[-1] <= group <= LARGEST_RECORD and (counts[:-1] == group).all()):
        raise _bad_footer(file, "its chunks differ in length")
    if counts.sum() != length:
        raise wrong_length(file, f"{counts.sum():,} records", length)
    return edges, group


def group_size(file: File, length: int) -> int:
    """How many records share a chunk. For a whole file as TFDS writes it, this takes two small reads."""
    return 1 if _find(file)[1] == length else read_index(file, length)[1]
