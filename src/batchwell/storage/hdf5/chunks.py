"""Fills an array from chunks, by a plan. A plan is two tables:

- A run is a stretch of chunks with consecutive keys, all wanted for the same rows. Reading one of them is a job.
  The table ends with an extra run, which holds only the totals of jobs and of picks.
- A pick is one wanted row: its byte offset in each chunk of its run, and its byte offset in the result.
"""

from __future__ import annotations

import contextlib
import math
from bisect import bisect_right
from collections.abc import Callable, Sequence

import numpy as np

from batchwell.errors import DataError
from batchwell.storage.context import ReadContext
from batchwell.storage.files import SourceFile
from batchwell.storage.hdf5.chunk_index import KEY, SIZE
from batchwell.storage.hdf5.filters import DamagedChunk, Step, decode_chunk, room_for
from batchwell.storage.types import Array, Rows

# The columns of a run. With a SPAN, only that many bytes of each unfiltered chunk are read, after SKIP.
RUN_COLUMNS = 6
FIRST_JOB, FIRST_KEY, FIRST_PICK, SKIP, SPAN, LAYOUT = range(RUN_COLUMNS)
# The columns of a layout. From SHAPE on come the shape of the array and then that of its chunks.
FIRST_STEP, STOP_STEP, CHUNK_BYTES, SHAPE = range(4)

STAGING_BYTES = 1 << 19
# Threads take stripes of jobs in turn, because one half of an array often compresses far better than the other.
_STRIPES_PER_LANE = 8


def layout_of(steps: range, shape: Sequence[int], chunks: Sequence[int], itemsize: int) -> list[int]:
    return [steps.start, steps.stop, math.prod(chunks) * itemsize, *shape, *chunks]


class ChunkReader:
    """The chunks in `table`, of one or many arrays, each with a row of `layouts` that names some rows of `steps`.

    A `row_axis` of -1 means that a whole array is one row. With a `window`, every run has a span, no longer than it.
    """

    def __init__(
        self, file: SourceFile, table: Rows, layouts: Rows, steps: Rows, row_axis: int, itemsize: int, window: int = 0
    ) -> None:
        self._file, self._table, self._layouts, self._steps = file, table, layouts, steps
        self._row_axis, self._itemsize = row_axis, itemsize
        self._codecs = frozenset(steps[:, [0, 3]].ravel().tolist())
        self._job_bytes = window or int(layouts[:, CHUNK_BYTES].max(initial=0))
        self._room = room_for(self._job_bytes) if len(steps) else 0
        # A chunk that claims to be larger than this goes the plain way, which checks the claim against the file.
        largest = window or min(int(table[:, SIZE].max(initial=0)), room_for(self._job_bytes))
        self._memory = 2 * self._room + max(STAGING_BYTES, largest)

    def fill(self, out: Array, runs: Rows, picks: Rows, context: ReadContext, locate: Callable[[int], str]) -> None:
        """Carry out a plan. What unwritten chunks hold is left alone. `locate` names the row at a byte of `out`."""
        from batchwell.storage import read_kernels
        from batchwell.storage.hdf5 import chunk_kernels, filter_kernels

        jobs = int(runs[-1, FIRST_JOB])
        lanes = max(1, min(context.threads, jobs))
        stripe = max(1, jobs // (lanes * _STRIPES_PER_LANE))

        def work(low: int, high: int) -> tuple[int, int]:
            job = read = decoded = 0
            if read_kernels.CAN_READ and self._codecs.isdisjoint(filter_kernels.MISSING):
                share = (stripe, lanes, low, high)
                tables = (self._table, self._layouts, self._steps, self._row_axis, self._itemsize)
                space = (self._room, np.empty(self._memory, np.uint8), out.ctypes.data)
                with self._file.descriptor() as descriptor:
                    job, read, decoded = chunk_kernels.read_chunks(
                        descriptor, runs, picks, share, *tables, *space, read_kernels.CAN_ADVISE
                    )
            # The plain loop serves platforms that lack a C function, and finds out why the kernel stopped.
            rest = (one for one in range(job, jobs) if low <= one // stripe % lanes < high)
            counts = [self._do_plainly(one, out, runs, picks, locate) for one in rest]
            return read + sum(count[0] for count in counts), decoded + sum(count[1] for count in counts)

        with context.decoding() if len(self._steps) else contextlib.nullcontext():
            for read, decoded in context.spread(
                work, lanes, jobs * self._job_bytes if len(self._steps) else out.nbytes
            ):
                context.bytes_read += read
                context.bytes_decoded += decoded

    def _do_plainly(
        self, job: int, out: Array, runs: Rows, picks: Rows, locate: Callable[[int], str]
    ) -> tuple[int, int]:
        from batchwell.storage.hdf5.chunk_kernels import scatter_chunk

        run = bisect_right(runs[:, FIRST_JOB], job) - 1
        first_job, first_key, first_pick, skip, span, layout_number = runs[run].tolist()
        tile, layout = job - first_job, self._layouts[layout_number]
        entry = bisect_right(self._table[:, KEY], first_key + tile) - 1
        if entry < 0 or self._table[entry, KEY] != first_key + tile:
            return 0, 0
        _, offset, size, skipped = self._table[entry].tolist()
        steps = [Step(*step) for step in self._steps[layout[FIRST_STEP] : layout[STOP_STEP]].tolist()]
        try:
            if not (offset >= 0 and skip + span <= size <= self._file.size - offset):
                raise DamagedChunk(f"its recorded size of {size:,} bytes does not fit the array or the file")
            data = self._file.read(offset + skip, span or size)
            chunk = np.frombuffer(data if span else decode_chunk(data, steps, skipped, int(layout[CHUNK_BYTES])), "u1")
        except DamagedChunk as damage:
            raise DataError(
                f"{locate(int(picks[first_pick, 1]))}: the chunk at byte {offset:,} is damaged: {damage}. "
                "Restore the file from its source."
            ) from damage
        own_picks = picks[first_pick : runs[run + 1, FIRST_PICK]]
        scatter_chunk(chunk.ctypes.data, tile, layout, self._row_axis, self._itemsize, own_picks, out.ctypes.data)
        return len(data), len(chunk) if steps else 0
