"""Reads arrays that are stored as a grid of chunks, in any format and across any number of files."""

from __future__ import annotations

import contextlib
import copy
import itertools
import math
from collections.abc import Callable, Hashable, Sequence

import numpy as np

from batchwell._native.arrays import Array, Bytes, DType, Rows, as_bytes, ceil_div, made_native, offsets_of
from batchwell.codecs import chunk_tables as t
from batchwell.codecs.filters import Codec, DamagedChunk, room_for
from batchwell.errors import DataError
from batchwell.io.context import ReadContext, on_threads
from batchwell.io.store import FileSet, Range

MAX_CHUNK_BYTES = 1 << 30
# A read fetches this many stored bytes before it decodes them, so that most batches take one fetch.
_ROUND_BYTES = 4 << 20
# Threads take rounds as they come free, because one half of an array often compresses far better than the other.
_ROUNDS_PER_THREAD = 2
# Near rows of an unfiltered chunk are fetched together, up to this many bytes.
_SPAN_BYTES = 1 << 18
# A row of an unfiltered array is worth reading alone if it lies in this few pieces, or in pieces this large.
_FEW_PIECES, _LARGE_PIECE_BYTES = 8, 2048


def check_chunk_size(where: str, size: int) -> None:
    """Raise DataError if a chunk decodes to more bytes than are ever held at once."""
    if size > MAX_CHUNK_BYTES:
        raise DataError(
            f"{where}: a chunk decodes to {size:,} bytes, over the limit of {MAX_CHUNK_BYTES:,}. "
            "Rewrite the array with smaller chunks, such as with h5repack or rechunker."
        )


def grid_of(shape: Sequence[int], chunks: Sequence[int]) -> list[int]:
    """Return how many chunks lie along each axis."""
    return [ceil_div(size, step) for size, step in zip(shape, chunks, strict=True)]


def key_order(rank: int, row_axis: int) -> list[int]:
    """Return the axes over which keys count chunks in C order, so that the chunks of a row have consecutive keys."""
    return sorted(range(rank), key=lambda axis: axis != row_axis)


def corner_of(key: int, shape: Sequence[int], chunks: Sequence[int], row_axis: int) -> tuple[int, ...]:
    """Return the position of a chunk's first element."""
    grid, corner = grid_of(shape, chunks), [0] * len(shape)
    for axis in reversed(key_order(len(shape), row_axis)):
        key, place = divmod(key, grid[axis])
        corner[axis] = place * chunks[axis]
    return tuple(corner)


def amplification(shape: Sequence[int], chunks: Sequence[int], row_axis: int) -> float:
    """Return how many elements the chunks of one row hold for each element of the row, or 1 if that is more."""
    covered = [count * step for count, step in zip(grid_of(shape, chunks), chunks, strict=True)]
    across = math.prod(covered[axis] / max(1, size) for axis, size in enumerate(shape) if axis != row_axis)
    return max(1.0, chunks[row_axis] * across)


def layout_of(codecs: range, shape: Sequence[int], chunks: Sequence[int], itemsize: int) -> list[int]:
    """Return a row for a table of layouts."""
    return [codecs.start, codecs.stop, math.prod(chunks) * itemsize, *shape, *chunks]


class ChunkReader:
    """Fetches and decodes the chunks in `table`, which are of one array or of many.

    `owners` has each chunk's place in `files`, and is empty if there is one file. A `row_axis` of -1 means that a
    whole array is one row. `chunk_tables` describes the tables.
    """

    def __init__(
        self,
        files: FileSet,
        table: Rows,
        layouts: Rows,
        codecs: Rows,
        row_axis: int,
        itemsize: int,
        owners: Rows | None = None,
    ) -> None:
        self.files, self.table = files, table
        self.owners = np.empty(0, np.int64) if owners is None else owners
        self.layouts, self.codecs, self.row_axis, self.itemsize = layouts, codecs, row_axis, itemsize
        self._largest = int(layouts[:, t.CHUNK_BYTES].max(initial=0))
        self._numbers = frozenset(codecs[:, [0, 3]].ravel().tolist())

    def with_layout(self, layout: list[int]) -> ChunkReader:
        """Return a reader of the same chunks as whole arrays of `layout`."""
        other = copy.copy(self)
        other.layouts, other.row_axis = np.array([layout]), -1
        return other

    def grid_at(self, first_key: int, count: int, layout: int, dtype: DType, as_one_row: bool) -> ChunkGrid:
        """Return one of the whole arrays, whose chunks all exist, by its first axis or else as a single row."""
        table = self.table[first_key : first_key + count].copy()
        row = self.layouts[layout].tolist()
        table[:, t.KEY] -= first_key
        shape, chunks = map(tuple, np.reshape(row[t.SHAPE :], (2, -1)).tolist())
        if as_one_row:
            shape, chunks = (1, *shape), (1, *chunks)
        codecs = [Codec(*codec) for codec in self.codecs[row[t.FIRST_CODEC] : row[t.STOP_CODEC]].tolist()]
        return ChunkGrid("", self.files, table, shape, chunks, dtype, codecs)

    def _name(self, entry: int) -> str:
        return f"the chunk at byte {self.table[entry, t.OFFSET]:,}"

    def _file_sizes(self) -> Rows:
        return self.files.sizes

    def _fetch(self, jobs: Rows, memory: Bytes, context: ReadContext) -> int:
        """Put the stored bytes of the jobs into `memory`, end to end. Return how many of them are to be decoded."""
        files, offsets, sizes = jobs[: t.JOB_RUN]
        self.files.read_ranges(offsets, sizes, memory, context, files)
        return len(sizes)

    def _decode(
        self, jobs: Rows, span: range, runs: Rows, picks: Rows, room: int, memory: Bytes, out: Array
    ) -> tuple[int, BaseException | None, int]:
        """Decode a span of fetched jobs into `out`. Return the first that is not done, why, and the bytes decoded."""
        from batchwell.codecs import chunk_kernels, filter_kernels

        tables = (runs, picks, self.table, self.layouts, self.codecs, self.row_axis, self.itemsize)
        job, decoded, size, number = chunk_kernels.decode_jobs(
            jobs, span.start, span.stop, *tables, room, memory, out.ctypes.data, filter_kernels.HAS_C_FUNCTIONS
        )
        if job == span.stop:
            return job, None, decoded
        if size < 0:
            return job, filter_kernels.failure(number, size), decoded
        expected = self.layouts[runs[jobs[t.JOB_RUN, job], t.LAYOUT], t.CHUNK_BYTES]
        return job, DamagedChunk(f"it decodes to {size:,} bytes instead of {expected:,}"), decoded

    def ranges(self, runs: Rows) -> Sequence[Range]:
        """Return the stored bytes that `fill` would fetch."""
        from batchwell.codecs.chunk_kernels import list_jobs

        jobs, misfit = list_jobs(runs, self.table, self.owners, self._file_sizes())
        return [] if misfit >= 0 else self.files.byte_ranges(jobs[t.JOB_OFFSET], jobs[t.JOB_SIZE], jobs[t.JOB_FILE])

    def fill(self, out: Array, runs: Rows, picks: Rows, context: ReadContext, locate: Callable[[int], str]) -> None:
        """Copy the picks into `out`, but for those of unwritten chunks. `locate` names the row at a byte of `out`."""
        from batchwell.codecs import chunk_kernels

        def damaged(job: int, cause: object) -> DataError:
            where = locate(int(picks[runs[jobs[t.JOB_RUN, job], t.FIRST_PICK], 1]))
            chunk = self._name(int(jobs[t.JOB_ENTRY, job]))
            return DataError(f"{where}: {chunk} is damaged: {cause}. Restore the file from its source.")

        jobs, misfit = chunk_kernels.list_jobs(runs, self.table, self.owners, self._file_sizes())
        if misfit >= 0:
            size = self.table[jobs[t.JOB_ENTRY, misfit], t.SIZE]
            raise damaged(misfit, f"its recorded size of {size:,} bytes does not fit the array or the file")
        count, filtered = jobs.shape[1], bool(len(self.codecs))
        threads = context.threads_for(count, count * self._largest if filtered else out.nbytes)
        most_jobs = count if threads == 1 else ceil_div(count, threads * _ROUNDS_PER_THREAD)
        rounds = iter(chunk_kernels.cut_rounds(jobs[t.JOB_SIZE], most_jobs, _ROUND_BYTES // threads**2).tolist())
        room = room_for(self._largest) if filtered else 0

        def work() -> ReadContext:
            counts = ReadContext()
            for start, stop, size in rounds:
                memory = np.empty(2 * room + size, np.uint8)
                fetched = range(start, start + self._fetch(jobs[:, start:stop], memory[2 * room :], counts))
                job, error, decoded = self._decode(jobs, fetched, runs, picks, room, memory, out)
                if error:
                    raise damaged(job, error) if isinstance(error, DamagedChunk) else error
                counts.bytes_decoded += decoded
                del memory
            return counts

        with context.decoding() if filtered else contextlib.nullcontext():
            for counts in on_threads(threads, lambda _: work()):
                context.add_counts(counts)


class ChunkGrid:
    """One array of `shape` in equal `chunks`, read by its rows along `row_axis`.

    `table` lists the chunks that were written, and `fill` is the element that any others hold. With
    `whole_chunks`, not even an unfiltered chunk is read in part.
    """

    def __init__(
        self,
        where: str,
        files: FileSet,
        table: Rows,
        shape: tuple[int, ...],
        chunks: tuple[int, ...],
        dtype: DType,
        codecs: Sequence[Codec] = (),
        *,
        row_axis: int = 0,
        fill: bytes | None = None,
        owners: Rows | None = None,
        whole_chunks: bool = False,
    ) -> None:
        self.shape, self.chunks, self.row_axis = shape, chunks, row_axis
        self._dtype, self._codecs, self._fill = dtype, tuple(codecs), fill
        self._sample = shape[:row_axis] + shape[row_axis + 1 :]
        self.sample_shape = self._sample + dtype.shape
        self.dtype = dtype.base.newbyteorder("=")
        self._tiles = math.prod(grid_of(self._sample, chunks[:row_axis] + chunks[row_axis + 1 :]))
        self._stride = math.prod(chunks[row_axis + 1 :]) * dtype.itemsize
        self.row_size = math.prod(self._sample) * dtype.itemsize
        # A row of unfiltered chunks can be fetched without the rest of them, if it is one stretch of each.
        if codecs or whole_chunks or math.prod(chunks[:row_axis]) > 1:
            check_chunk_size(where, math.prod(chunks) * dtype.itemsize)
            self._span, self.block_rows = 0, chunks[row_axis]
            self.amplification = amplification(shape, chunks, row_axis)
        else:
            check_chunk_size(where, self._stride if len(table) else 0)
            self._span, self.amplification = max(self._stride, _SPAN_BYTES), 1.0
            scattered = self._tiles > _FEW_PIECES
            self.block_rows = min(chunks[row_axis], ceil_div(_LARGE_PIECE_BYTES, self._stride)) if scattered else 1
        self.reader = ChunkReader(
            files,
            table,
            np.array([layout_of(range(len(codecs)), shape, chunks, dtype.itemsize)], np.int64),
            np.array(codecs, np.int64).reshape(-1, len(Codec._fields)),
            row_axis,
            dtype.itemsize,
            owners,
        )

    def _blank(self, shape: tuple[int, ...], context: ReadContext) -> Array:
        out = context.empty((*shape, *self._dtype.shape), self._dtype.base)
        if self._fill is not None:
            # NumPy repeats an integer many times faster than it does raw bytes.
            kind = f"{'u' if len(self._fill) in (1, 2, 4, 8) else 'V'}{len(self._fill)}"
            as_bytes(out).view(kind)[:] = np.frombuffer(self._fill, kind)
        return out

    def read(self, rows: Rows, context: ReadContext, locate: Callable[[int], str]) -> Array:
        """Read whole rows. `locate` names the row at a place in `rows`."""
        from batchwell.codecs.chunk_kernels import plan_rows

        out = self._blank((len(rows), *self._sample), context)
        runs, picks = plan_rows(rows, self.chunks[self.row_axis], self._tiles, self._stride, self.row_size, self._span)
        self.reader.fill(out, runs, picks, context, lambda byte: locate(byte // self.row_size))
        return made_native(out)

    @property
    def has_whole_rows(self) -> bool:
        """Whether each chunk is some rows end to end, so that `read_runs` applies."""
        return self.row_axis == 0 and self.chunks[1:] == self.shape[1:]

    def read_runs(self, starts: Rows, counts: Rows, context: ReadContext, locate: Callable[[int], str]) -> Array:
        """Read `counts[i]` rows from each `starts[i]`, end to end. `locate` names the row at which a run starts."""
        from batchwell.codecs.chunk_kernels import plan_ranges

        out = self._blank((int(counts.sum()), *self._sample), context)
        ends = np.cumsum(counts) * self.row_size
        sizes = self.chunks[0] * self.row_size, self._span > 0
        runs, picks = plan_ranges(starts * self.row_size, counts * self.row_size, *sizes)
        self.reader.fill(out, runs, picks, context, lambda byte: locate(int(np.searchsorted(ends, byte, "right"))))
        return made_native(out)

    def ranges(self, rows: Rows) -> Sequence[Range]:
        """Return the stored bytes that `read` would fetch."""
        from batchwell.codecs.chunk_kernels import plan_rows

        step = self.chunks[self.row_axis]
        return self.reader.ranges(plan_rows(rows, step, self._tiles, self._stride, self.row_size, self._span)[0])

    def unwritten(self, rows: Rows) -> Array | None:
        """Mark the rows of which no chunk was written. Return None if the array has all its chunks."""
        if self._fill is None:
            return None
        keys, first = self.reader.table[:, t.KEY], rows // self.chunks[self.row_axis] * self._tiles
        return np.equal(np.searchsorted(keys, first), np.searchsorted(keys, first + self._tiles))

    def reads_boxes(self, rank: int) -> bool:
        """Tell whether `read_boxes` can cut that many axes. It holds whole chunks, which may be huge if unfiltered."""
        size = math.prod(self.chunks) * self._dtype.itemsize
        small = size <= max(_ROUND_BYTES, min(self.row_size // 2, MAX_CHUNK_BYTES))
        return rank <= len(self._sample) and (small or not self._span)

    def read_boxes(
        self,
        rows: Rows,
        count: int,
        corners: Rows,
        shape: tuple[int, ...],
        context: ReadContext,
        locate: Callable[[int], str],
    ) -> Array:
        """Read a box of `shape` at its corner from `count` rows on from each of `rows`. Only its chunks are fetched."""
        from batchwell.codecs.chunk_kernels import plan_wholes

        order = key_order(len(self.shape), self.row_axis)
        box = (count, *shape, *self._sample[len(shape) :])
        steps = np.take(self.chunks, order)
        grid = np.take(grid_of(self.shape, self.chunks), order)
        starts = np.column_stack([rows, corners, np.zeros((len(rows), len(box) - 1 - len(shape)), np.int64)])
        wanted: dict[tuple[int, ...], list[int]] = {}
        for place, (low, high) in enumerate(zip(starts // steps, (starts + box - 1) // steps + 1, strict=True)):
            for cell in itertools.product(*map(range, low, high)):
                wanted.setdefault(cell, []).append(place)
        out = context.empty((len(rows), *box, *self._dtype.shape), self.dtype)
        cells = sorted(wanted)
        layout = layout_of(range(len(self._codecs)), self.chunks, self.chunks, self._dtype.itemsize)
        reader, size = self.reader.with_layout(layout), layout[t.CHUNK_BYTES]
        at_once = max(1, _ROUND_BYTES // size)
        for first in range(0, len(cells), at_once):
            group = cells[first : first + at_once]
            keys = np.ravel_multi_index(tuple(np.transpose(group)), grid.tolist())
            decoded = self._blank((len(group), *self.chunks), context)
            runs, picks = plan_wholes(keys, np.ones_like(keys), np.zeros_like(keys), np.arange(len(keys)) * size)
            reader.fill(decoded, runs, picks, context, lambda byte: locate(wanted[group[byte // size]][0]))  # noqa: B023
            for cell, chunk in zip(group, np.moveaxis(decoded, self.row_axis + 1, 1), strict=True):
                for place in wanted[cell]:
                    shift = starts[place] - steps * cell
                    low = np.maximum(shift, 0)
                    high = np.minimum(shift + box, steps)
                    out[place][tuple(map(slice, low - shift, high - shift))] = chunk[tuple(map(slice, low, high))]
        return out

    def form(self) -> Hashable:
        """Return what grids must share to be joined. The length of their rows' axis is not part of it."""
        store = self.reader.files[0].store
        return store, self._sample, self.chunks, self.row_axis, self._dtype, self._codecs, self._fill

    @staticmethod
    def joined(grids: Sequence[ChunkGrid]) -> tuple[ChunkGrid, Rows]:
        """Join grids of one form. Each starts on a new chunk, so also return the row at which each starts."""
        first: ChunkGrid = grids[0]
        readers = [grid.reader for grid in grids]
        axis, step = first.row_axis, first.chunks[first.row_axis]
        starts = offsets_of([ceil_div(grid.shape[axis], step) for grid in grids])
        table = np.concatenate([reader.table for reader in readers])
        counts = [len(reader.table) for reader in readers]
        table[:, t.KEY] += np.repeat(starts[:-1] * first._tiles, counts)
        owners = np.repeat(offsets_of([len(reader.files) for reader in readers[:-1]]), counts)
        owners += np.concatenate(
            [reader.owners if len(reader.owners) else np.zeros(len(reader.table), int) for reader in readers]
        )
        files = FileSet(file for reader in readers for file in reader.files)
        shape = (*first.shape[:axis], int(starts[-1]) * step, *first.shape[axis + 1 :])
        options = (first.chunks, first._dtype, first._codecs)
        grid = ChunkGrid("", files, table, shape, *options, row_axis=axis, fill=first._fill, owners=owners)
        return grid, starts[:-1] * step
