"""Reads ArrayRecord shards. Google's library holds the GIL and starts 65 threads, so it is the last resort."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from batchwell._native.arrays import Bytes, Rows
from batchwell.errors import DataError
from batchwell.formats.columns.records import (
    LARGEST_RECORD,
    RESTORE,
    TOO_LARGE,
    Pieces,
    RecordBytes,
    Shards,
    index_each,
)
from batchwell.formats.tfds.shards import wrong_length
from batchwell.io.context import ReadContext
from batchwell.io.fetching import concurrently
from batchwell.io.store import File

_CODECS = {ord("z"): "zstd", ord("b"): "brotli", ord("s"): "snappy"}
_MALFORMED = "the chunk is malformed"

_BLOCK, _BLOCK_HEADER, _CHUNK_HEADER = 1 << 16, 24, 40
# The last block holds three copies of this message: the footer's offset as a varint, then a magic number.
_POSTSCRIPT = re.compile(rb"\x08([\x80-\xff]{0,8}[\x00-\x7f])\x10\xde\xc0\xeb\xfe\x84\xce\xc3\xc9\x71")
_POSTSCRIPT_BYTES = 80

# Chunks are read about this much at a time, since a batch may want one record from each of many large ones.
_WAVE_BYTES = 32 << 20
# Where the first chunk of records has the letters of its type and of its codec.
_FIRST_TYPE, _FIRST_CODEC = 88, 104
# With these the library leaves its threads unused. A forked child has none, and would crash waiting for them.
_LIBRARY_OPTIONS = "readahead_buffer_size:0,max_parallelism:0"


class _BadChunkError(Exception):
    """The chunk at the place `piece` of some pieces cannot be decoded."""

    def __init__(self, piece: int, cause: str) -> None:
        super().__init__(cause)
        self.piece = piece


def _decompress(codec: str, stored: Bytes, start: int, stop: int, size: int) -> Bytes | None:
    import imagecodecs

    # With a byte to spare, data that is longer than it claims shows.
    try:
        decoded = getattr(imagecodecs, f"{codec}_decode")(stored[start:stop], out=bytearray(size + 1))
    except (RuntimeError, ValueError):
        return None
    return np.frombuffer(decoded, np.uint8) if len(decoded) == size else None


class _Unpacker:
    """Collects a batch of `count` records in `out`, or in a larger array if they do not fit."""

    def __init__(self, count: int, out: Bytes) -> None:
        from batchwell.formats.tfds.array_record_kernels import FACTS

        self._out, self._filled = out, 0
        self._spans = np.empty((2, count), np.int64)
        self._facts = np.zeros(FACTS, np.int64)
        self.bytes_decoded, self.met_transposed = 0, False

    def unpack(self, pieces: Pieces, stored: Bytes) -> None:
        """Add the wanted records of pieces that lie end to end in `stored`, which is overwritten."""
        from batchwell.formats.tfds import array_record_kernels as kernels

        piece = 0
        while piece < len(pieces.offsets):
            self._out, self._filled, done, status = kernels.unpack_chunks(
                stored, pieces.positions[0], pieces.offsets[piece:], pieces.positions[piece:], pieces.entries[piece:],
                pieces.slots, pieces.places, self._spans, self._out, self._filled, self._facts, kernels.CAN_DECOMPRESS,
            )  # fmt: skip
            piece += done
            if status == kernels.OTHER_CODEC:
                self._unpack_with_imagecodecs(pieces, piece, stored)
            elif status == kernels.BAD_HASH:
                raise _BadChunkError(piece, "the hash does not match, so the data is damaged")
            elif status != kernels.DONE:
                raise _BadChunkError(piece, TOO_LARGE if status == kernels.OVER_LIMIT else _MALFORMED)
            piece += 1
        self.bytes_decoded = int(self._facts[kernels.DECODED])
        self.met_transposed = bool(self._facts[kernels.TRANSPOSED])

    def _unpack_with_imagecodecs(self, pieces: Pieces, piece: int, stored: Bytes) -> None:
        from batchwell.formats.tfds import array_record_kernels as kernels

        facts = self._facts.tolist()
        wanted = slice(pieces.entries[piece], pieces.entries[piece + 1])
        if facts[kernels.CODEC] not in _CODECS:
            raise _BadChunkError(piece, f"the codec {chr(facts[kernels.CODEC])!r} is unknown")
        sizes, values = (
            _decompress(_CODECS[facts[kernels.CODEC]], stored, *facts[buffer : buffer + 3])
            for buffer in (kernels.SIZES, kernels.VALUES)
        )
        if sizes is None or values is None:
            raise _BadChunkError(piece, _MALFORMED)
        slots, places = pieces.slots[wanted], pieces.places[wanted]
        self._out, self._filled = kernels.pick_records(
            sizes, values, facts[kernels.COUNT], slots, places, self._spans, self._out, self._filled
        )
        if self._filled < 0:
            raise _BadChunkError(piece, _MALFORMED)
        self._facts[kernels.DECODED] += len(values)

    def records(self) -> RecordBytes:
        """Return the batch. A record of a transposed chunk is left out, and has the start -1."""
        return RecordBytes(self._out[: self._filled], self._spans[0], self._spans[1])


def _bad_footer(file: File, cause: str) -> DataError:
    return DataError(f"{file.path}: the shard's index cannot be read: {cause}. {RESTORE}")


def _find_footer(file: File) -> tuple[int, int]:
    """Return the footer's offset, and how many chunks it lists. Neither is checked against a hash yet."""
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


class _Footer(NamedTuple):
    """The edges of a shard's chunks, how many records each but the last holds, and how many all do."""

    edges: Rows
    group: int
    length: int


def _read_footer(file: File, length: int | None = None) -> _Footer:
    """Return a shard's index. If `length` is given, it must have that many records."""
    from batchwell.formats.tfds.array_record_kernels import read_numbers

    offset, chunks = _find_footer(file)
    size = file.size - _BLOCK - offset
    # The footer is read as one piece, all of whose records are wanted.
    places = np.arange(chunks + 1, dtype=np.int64)
    zero = np.zeros(1, np.int64)
    positions, entries = np.array([[0, size], [0, len(places)]], np.int64)
    footer = Pieces(zero, zero + offset, zero + size, zero, positions, entries, places, places)
    unpacker = _Unpacker(len(places), np.empty(16 * len(places), np.uint8))
    try:
        unpacker.unpack(footer, np.frombuffer(file.read(offset, size), np.uint8).copy())
    except _BadChunkError as cause:
        raise _bad_footer(file, str(cause)) from None
    data, starts, stops = unpacker.records()
    offsets, _, counts = numbers = np.zeros((3, chunks), np.int64)
    if unpacker.met_transposed or not read_numbers(data, starts[1:], stops[1:], numbers):
        raise _bad_footer(file, "it is malformed")
    edges = np.append(offsets, offset)
    group = int(counts[0]) if chunks else 1
    if edges[0] < 0 or (edges[1:] <= edges[:-1]).any():
        raise _bad_footer(file, "its chunks are out of order")
    if chunks and not (0 < counts[-1] <= group <= LARGEST_RECORD and (counts[:-1] == group).all()):
        raise _bad_footer(file, "its chunks differ in length")
    if length is not None and counts.sum() != length:
        raise wrong_length(file, f"{counts.sum():,} records", length)
    return _Footer(edges, group, int(counts.sum()))


def _waves(pieces: Pieces) -> Iterator[Pieces]:
    """Cut the pieces into parts of about _WAVE_BYTES."""
    while pieces.stored_bytes > _WAVE_BYTES:
        count = int(np.searchsorted(pieces.positions, pieces.positions[0] + _WAVE_BYTES))
        if count == len(pieces.sizes):
            break
        yield pieces.part(0, count)
        pieces = pieces.part(count, len(pieces.sizes))
    yield pieces


def _check_unchanged(file: File) -> None:
    with contextlib.suppress(OSError):
        if file.store.stat(file.path) == file.stamp:
            return
    raise file.changed_error()


def _read_with_library(file: File, records: list[int]) -> list[bytes]:
    if file.store.reads_by_request:
        raise DataError(
            f"{file.path}: the shard was written with the option transpose, which is read only from a disk. Download "
            "the dataset, or prepare it again without that option."
        )
    try:
        from array_record.python.array_record_module import ArrayRecordReader
    except ImportError as error:
        raise DataError(
            f"{file.path}: the shard was written with the option transpose, which only the array-record package "
            "reads. Install it with: pip install array-record"
        ) from error
    try:
        reader = ArrayRecordReader(file.path, _LIBRARY_OPTIONS)
        contents: list[bytes] = reader.read(records)
        reader.close()
    except (RuntimeError, IndexError, ValueError) as error:
        raise DataError(f"{file.path}: array-record cannot read the shard: {error}. {RESTORE}") from error
    finally:
        # This comes after the read, so that a change before or during it shows either way.
        _check_unchanged(file)
    return contents


class ArrayRecordShards(Shards):
    """Shards that each end with their index, the footer: a chunk with a record for every other chunk."""

    layout, library = "ArrayRecord", "array-record"

    def __init__(self, files: Sequence[File], lengths: Sequence[int], groups: Sequence[int] | None = None) -> None:
        def group_of(shard: int) -> int:
            with contextlib.closing(files[shard]) as file:
                # TFDS writes a chunk for each record, which two small reads show.
                return 1 if _find_footer(file)[1] == lengths[shard] else _read_footer(file, lengths[shard]).group

        at_once = files[0].store.files_at_once if files else 1
        super().__init__(files, lengths, groups or list(concurrently(group_of, range(len(files)), at_once)))
        # A guess at a decoded record's size, which each batch corrects. Only speed depends on it.
        self._record_bytes = 0

    @classmethod
    def counted(cls, files: Sequence[File]) -> Shards:
        """Return shards whose lengths nothing lists."""
        indexes, groups, lengths = zip(*index_each(files, lambda shard: _read_footer(files[shard])), strict=True)
        shards = cls(files, lengths, groups)
        shards.keep_edges(range(len(files)), indexes)
        return shards

    def _read_edges(self, shard: int) -> Rows:
        edges, group, _ = _read_footer(self.files[shard], self.lengths[shard])
        if group != self._groups[shard]:
            raise self.files[shard].changed_error()
        return edges

    def read(self, rows: Rows, context: ReadContext) -> RecordBytes:
        pieces = self._pieces(rows)
        guess = len(pieces.slots) * self._record_bytes
        if self.largest_group == 1:
            guess = max(guess, pieces.stored_bytes)
        unpacker = _Unpacker(len(pieces.slots), context.empty((min(guess + guess // 8, 8 * _WAVE_BYTES),), np.uint8))
        for wave in _waves(pieces):
            stored = self._fetch(wave, context)
            try:
                with context.decoding():
                    unpacker.unpack(wave, stored)
            except _BadChunkError as cause:
                raise self._damaged(wave, cause.piece, str(cause)) from None
        context.bytes_decoded += unpacker.bytes_decoded
        records = unpacker.records()
        self._record_bytes = len(records.data) // len(pieces.slots)
        return self._add_transposed(pieces, records) if unpacker.met_transposed else records

    def _add_transposed(self, pieces: Pieces, records: RecordBytes) -> RecordBytes:
        counts = np.diff(pieces.entries)
        shards = pieces.shards.repeat(counts)
        numbers = pieces.records.repeat(counts) + pieces.places
        is_transposed = records.starts[pieces.slots] < 0
        contents = [
            record
            for shard in np.unique(shards[is_transposed])
            for record in _read_with_library(self.files[shard], numbers[is_transposed & (shards == shard)].tolist())
        ]
        edges = np.cumsum([len(records.data), *map(len, contents)])
        records.starts[pieces.slots[is_transposed]], records.stops[pieces.slots[is_transposed]] = edges[:-1], edges[1:]
        return records._replace(data=np.concatenate([records.data, np.frombuffer(b"".join(contents), np.uint8)]))

    def _first_letter(self, offset: int) -> int:
        return self.files[0].read(offset, 1)[0] if self.files else 0

    def filters(self) -> tuple[str, ...]:
        codec = _CODECS.get(self._first_letter(_FIRST_CODEC))
        return (codec,) if codec else ()

    def fallback(self) -> str | None:
        return "transposed chunks" if self._first_letter(_FIRST_TYPE) == ord("t") else None
