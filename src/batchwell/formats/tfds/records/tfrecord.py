"""TFRecord shards. They have no index, so one is made by hopping from each record's length to the next."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from batchwell._native.arrays import Rows
from batchwell.errors import DataError
from batchwell.formats.tfds.records.pieces import Plan, Records
from batchwell.formats.tfds.records.shards import RESTORE, Shards, wrong_length
from batchwell.io import index_cache
from batchwell.io.context import ReadContext
from batchwell.io.local import LOCAL
from batchwell.io.store import File

# The bytes around each record: its length and two checksums.
FRAMING = 16
# The index of a smaller shard is as quick to make as to load.
SMALLEST_CACHED = 8 << 20
_TOPIC = "tfrecord edges"


def _scan(file: File, length: int) -> Rows:
    from batchwell.formats.tfds.records import tfrecord_kernels
    from batchwell.io import local_kernels

    edges, found = np.zeros(length + 1, np.int64), 0
    if local_kernels.CAN_READ:
        with LOCAL.reading(file) as descriptor:
            found = tfrecord_kernels.find_edges(descriptor.number, file.size, edges)
    # The plain loop serves platforms without pread, and finds out why the kernel stopped.
    for record in range(found, length):
        at = int(edges[record])
        if at == file.size:
            raise wrong_length(file, f"{record:,} records", length)
        size = int.from_bytes(file.read(at, min(8, file.size - at)), "little") + FRAMING
        if size > file.size - at:
            raise DataError(
                f"{file.path}, record {record}: it runs past the end of the shard, which is truncated or damaged. "
                f"{RESTORE}"
            )
        edges[record + 1] = at + size
    if edges[-1] != file.size:
        raise wrong_length(file, f"{file.size - edges[-1]:,} more bytes after {length:,} records", length)
    return edges


class TFRecordShards(Shards):
    layout = "TFRecord"

    def __init__(self, files: Sequence[File], lengths: Sequence[int]) -> None:
        for file, length in zip(files, lengths, strict=True):
            if length * FRAMING > file.size:
                raise wrong_length(file, f"{file.size:,} bytes, too few for its records", length)
        super().__init__(files, lengths, [1] * len(files))

    def _read_edges(self, shard: int) -> Rows:
        file, length = self.files[shard], self.lengths[shard]
        if file.size < SMALLEST_CACHED:
            return _scan(file, length)
        cached = index_cache.load(file, _TOPIC)
        if cached is not None and len(cached["edges"]) == length + 1:
            return cached["edges"]
        edges = _scan(file, length)
        index_cache.save(file, _TOPIC, {"edges": edges})
        return edges

    def _read_plan(self, plan: Plan, context: ReadContext) -> Records:
        from batchwell.formats.tfds.records.tfrecord_kernels import USE_INSTRUCTION, check_records

        stored = self._fetch(plan.pieces, context)
        starts, stops = np.empty((2, len(plan.slots)), np.int64)
        bad = check_records(stored, plan.pieces, plan.slots, starts, stops, USE_INSTRUCTION)
        if bad >= 0:
            raise self._damaged(plan.pieces[bad], "its CRC does not match, so the data is damaged")
        return Records(stored, starts, stops)
