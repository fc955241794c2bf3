"""ArrayRecord shards, read directly. Google's library holds the GIL and starts 65 threads, so it is the last resort."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import numpy as np

from batchwell._native.arrays import Rows
from batchwell.errors import DataError
from batchwell.formats.tfds.records import footer
from batchwell.formats.tfds.records.chunks import CODECS, BadChunkError, Unpacker
from batchwell.formats.tfds.records.pieces import FIRST, LAST, POSITION, RECORD, SHARD, Plan, Records, stored_size
from batchwell.formats.tfds.records.shards import RESTORE, Shards
from batchwell.io.context import ReadContext
from batchwell.io.local import LOCAL
from batchwell.io.store import File

# Chunks are read about this much at a time, since a batch may want one record from each of many large ones.
_WAVE_BYTES = 32 << 20
# Where the first chunk of records has the letters of its type and of its codec.
_FIRST_TYPE, _FIRST_CODEC = 88, 104
# With these the library leaves its threads unused. A forked child has none, and would crash waiting for them.
_LIBRARY_OPTIONS = "readahead_buffer_size:0,max_parallelism:0"


def _waves(pieces: Rows) -> Iterator[Rows]:
    while stored_size(pieces) > _WAVE_BYTES:
        count = np.searchsorted(pieces[:, POSITION], pieces[0, POSITION] + _WAVE_BYTES)
        if count == len(pieces):
            break
        yield pieces[:count]
        pieces = pieces[count:]
    yield pieces


def _read_with_library(file: File, records: list[int]) -> list[bytes]:
    try:
        from array_record.python.array_record_module import ArrayRecordReader
    except ImportError as error:
        raise DataError(
            f"{file.path}: the shard was written with the option transpose, which only the array-record package "
            "reads. Install it with: pip install array-record"
        ) from error
    # The block is there for its check that the file is unchanged.
    with LOCAL.reading(file):
        reader = ArrayRecordReader(file.path, _LIBRARY_OPTIONS)
        try:
            found: list[bytes] = reader.read(records)
            reader.close()
        except (RuntimeError, IndexError, ValueError) as error:
            raise DataError(f"{file.path}: array-record cannot read the shard: {error}. {RESTORE}") from error
    return found


class ArrayRecordShards(Shards):
    layout = "ArrayRecord"

    def __init__(self, files: Sequence[File], lengths: Sequence[int]) -> None:
        groups = []
        for file, length in zip(files, lengths, strict=True):
            groups.append(footer.group_size(file, length))
            file.close()
        super().__init__(files, lengths, groups)
        # A guess at a decoded record's size, which each batch corrects. Only speed depends on it.
        self._record_bytes = 0

    def _read_edges(self, shard: int) -> Rows:
        edges, group = footer.read_index(self.files[shard], self.lengths[shard])
        if group != self._groups[shard]:
            raise self.files[shard].changed_error()
        return edges

    def _read_plan(self, plan: Plan, context: ReadContext) -> Records:
        guess = len(plan.slots) * self._record_bytes
        if self.largest_group == 1:
            guess = max(guess, stored_size(plan.pieces))
        unpacker = Unpacker(plan, context.empty((min(guess + guess // 8, 8 * _WAVE_BYTES),), np.uint8))
        for pieces in _waves(plan.pieces):
            stored = self._fetch(pieces, context)
            try:
                with context.decoding():
                    unpacker.unpack(pieces, stored)
            except BadChunkError as cause:
                raise self._damaged(cause.piece, str(cause)) from None
        context.bytes_decoded += unpacker.bytes_decoded
        records = unpacker.records()
        self._record_bytes = len(records.data) // len(plan.slots)
        return self._add_transposed(plan, records) if unpacker.met_transposed else records

    def _add_transposed(self, plan: Plan, records: Records) -> Records:
        entries = plan.pieces[:, LAST] - plan.pieces[:, FIRST]
        shards = np.repeat(plan.pieces[:, SHARD], entries)
        numbers = np.repeat(plan.pieces[:, RECORD], entries) + plan.places
        left = records.starts[plan.slots] < 0
        found = [
            record
            for shard in np.unique(shards[left])
            for record in _read_with_library(self.files[shard], numbers[left & (shards == shard)].tolist())
        ]
        edges = np.cumsum([len(records.data), *map(len, found)])
        records.starts[plan.slots[left]], records.stops[plan.slots[left]] = edges[:-1], edges[1:]
        return records._replace(data=np.concatenate([records.data, np.frombuffer(b"".join(found), np.uint8)]))

    def _first_letter(self, offset: int) -> int:
        return self.files[0].read(offset, 1)[0] if self.files else 0

    def filters(self) -> tuple[str, ...]:
        codec = CODECS.get(self._first_letter(_FIRST_CODEC))
        return (codec,) if codec else ()

    def fallback(self) -> str | None:
        return "transposed chunks" if self._first_letter(_FIRST_TYPE) == ord("t") else None
