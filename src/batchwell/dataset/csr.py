"""Reads the rows of matrices that are stored as CSR, from any number of files at once, and checks their indices."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from batchwell._native.arrays import Array, DType, Rows, offsets_of, part_at
from batchwell._native.buffers import split_rows
from batchwell.dataset.blocks import bad_rows, merge_pieces
from batchwell.dataset.column import MOST_SAMPLE_BYTES, Column, too_large
from batchwell.dataset.field import LARGEST_EXACT_INTEGER
from batchwell.dataset.ragged import Ragged
from batchwell.dataset.ragged_column import RaggedColumn, checked_offsets
from batchwell.dataset.rows import rows_of_runs
from batchwell.dataset.views import by_number, shared_concat, starts_of
from batchwell.errors import DataError
from batchwell.io.context import ReadContext
from batchwell.io.store import Range

MOST_COLUMNS = (1 << 31) - 1
# A large read takes this many stored entries at a time, since it may keep few of them.
_PIECE_ENTRIES, _PIECE_CHUNKS = 1 << 19, 8
# The last row of a block runs into the next chunk, which is then decoded twice. So small chunks share a block.
_CHUNKS_IN_BLOCK, _MOST_BLOCK_ENTRIES = 8, 1 << 18


def summing_type(dtype: DType) -> DType:
    """Return the type in which the kernels take values of `dtype`."""
    return np.dtype(np.float32) if dtype == np.float16 else dtype


def _chunk_length(array: Column) -> int:
    return max(1, *array.storage().chunks or (1,))


def _in_each_chunk(array: Column, starts: Rows, counts: Rows) -> tuple[Rows, Rows]:
    """Return an item of each chunk that some runs lie in, and the run of each."""
    step = _chunk_length(array)
    firsts = starts // step
    chunk_counts = np.where(counts > 0, (starts + counts - 1) // step - firsts + 1, 0)
    return rows_of_runs(firsts, chunk_counts) * step, np.arange(len(starts)).repeat(chunk_counts)


def _unwritten(array: Column, starts: Rows, counts: Rows) -> Array:
    """Mark the runs that lie in part in a chunk which is not stored."""
    marks = np.zeros(len(starts), bool)
    if counts.any():
        has_chunks = array.storage().chunks
        runs = np.flatnonzero(counts)
        items, runs = _in_each_chunk(array, starts, counts) if has_chunks else (starts[runs], runs)
        if (is_absent := array.unwritten_rows(items)) is not None:
            marks[runs[is_absent]] = True
    return marks


class CsrMatrix:
    """A stored matrix. Row `i` has the values and the column indices from `offsets[i]` to `offsets[i + 1]`.

    Indices may be in any order, and the values of one that repeats add up. Making a matrix checks its offsets, which
    are all that it holds in memory. Indices are checked as they are read.

    Args:
        where: The file and the matrix, for messages.
        values: SciPy's `data`.
        indices: SciPy's `indices`.
        offsets: SciPy's `indptr`.
        width: The number of columns.
        refuses_gaps: Whether reading must look for absent chunks, and refuse their rows.
    """

    def __init__(
        self, where: str, values: Column, indices: Column, offsets: Array, width: int, refuses_gaps: bool = False
    ) -> None:
        self.where, self.values, self.indices, self.width = where, values, indices, width
        self.dtype, index_type, self.refuses_gaps = values.field.dtype, indices.field.dtype, refuses_gaps
        are_flat = not (values.field.shape or indices.field.shape)
        if self.dtype.char not in "?bhilqBHILQefdFD" or index_type.kind not in "iu" or not are_flat:
            raise DataError(
                f"{where}: a sparse matrix needs values of up to 64 bits and whole indices, but has {self.dtype} and "
                f"{index_type}. Save it with types such as float32 and int32."
            )
        if len(values) != len(indices):
            raise DataError(
                f"{where}: there are {len(values):,} values, but {len(indices):,} indices. The file is "
                "damaged or unfinished; restore it from its source."
            )
        if not 0 <= width <= MOST_COLUMNS:
            raise DataError(f"{where}: it has {width:,} columns, and the limit is {MOST_COLUMNS:,}. Save fewer.")
        self.offsets = checked_offsets(offsets, len(values), where)

    def __len__(self) -> int:
        return len(self.offsets) - 1

    def spans(self, rows: Rows) -> tuple[Rows, Rows]:
        """Return each row's first entry, and its number of entries."""
        starts = self.offsets[rows]
        return starts, self.offsets[rows + 1] - starts

    def blocks(self, rows: Rows) -> Rows | None:
        """Number the rows by the compressed chunks in which they start."""
        if self.offsets[-1]:
            for array in (self.values, self.indices):
                chunks = array.blocks(np.minimum(self.offsets[rows], self.offsets[-1] - 1))
                if chunks is not None:
                    return chunks // max(1, min(_CHUNKS_IN_BLOCK, _MOST_BLOCK_ENTRIES // _chunk_length(array)))
        return None

    def byte_ranges(self, rows: Rows) -> Iterator[Range]:
        """Yield the stored bytes that reading the rows takes."""
        starts, counts = self.spans(rows)
        if counts.any():
            for array in (self.values, self.indices):
                if array.stored_layout().has_blocks:
                    yield from array.byte_ranges(_in_each_chunk(array, starts, counts)[0])
                else:
                    yield from RaggedColumn(array, self.offsets).ranges_of_spans(starts, counts)

    def unwritten_rows(self, rows: Rows) -> Array | None:
        """Mark the rows of which some entries have no stored chunk. Return None if there are none."""
        starts, counts = self.spans(rows)
        # Zarr leaves out a chunk of zeros, which indices are where rows have only the first column.
        marks = _unwritten(self.values, starts, counts) | (_unwritten(self.indices, starts, counts) & (counts > 1))
        return marks if marks.any() else None


class Entries(NamedTuple):
    """The entries of some rows of a read, whose places in it are `places`."""

    places: Rows
    values: Array
    indices: Array
    offsets: Rows


def _joined(arrays: Sequence[Column]) -> Column:
    return arrays[0] if len(arrays) == 1 else shared_concat(arrays)


class CsrReader:
    """Reads the rows of several matrices end to end, whose values have one type, as have their indices.

    Args:
        matrices: The matrices.
        tables: For each, the new number of every stored column or -1 to drop it; or None to keep them as they are.
        dtype: The type of the result, which is at least as wide as theirs.
        width: The number of columns in the result.
    """

    def __init__(self, matrices: Sequence[CsrMatrix], tables: Sequence[Array | None], dtype: DType, width: int) -> None:
        self._matrices, self._given_tables, self.dtype, self.width = matrices, tables, dtype, width
        self._values = _joined([matrix.values for matrix in matrices])
        self._indices = _joined([matrix.indices for matrix in matrices])
        self._first_rows = offsets_of(list(map(len, matrices)))
        self._first_entries = starts_of([matrix.values for matrix in matrices])
        # Each matrix has one offset more than it has rows.
        self._offset_shifts = np.arange(len(matrices))
        self._offsets = matrices[0].offsets
        if len(matrices) > 1:
            self._offsets = np.concatenate([matrix.offsets for matrix in matrices])
            # The matrices take views of the same numbers, so that memory holds them once.
            for matrix, first in zip(matrices, self._first_rows[:-1] + self._offset_shifts, strict=True):
                matrix.offsets = self._offsets[first : first + len(matrix) + 1]
        self._widths = np.array([matrix.width for matrix in matrices], np.int64)
        distinct = {id(table): table for table in tables if table is not None}
        table_starts = dict(zip(distinct, itertools.accumulate(map(len, distinct.values()), initial=0), strict=False))
        self._tables = np.concatenate([np.empty(0, np.int32), *distinct.values()])
        self._table_starts = np.array([table_starts.get(id(table), -1) for table in tables], np.int64)
        self._has_tables = bool(distinct)
        self._refuses_gaps = any(matrix.refuses_gaps for matrix in matrices)
        self._piece_entries = max(
            _PIECE_ENTRIES, *(_PIECE_CHUNKS * _chunk_length(matrix.values) for matrix in matrices)
        )

    def _locate(self, row: int) -> str:
        owner = int(part_at(self._first_rows, row))
        return f"{self._matrices[owner].where}, row {row - self._first_rows[owner]}"

    def _spans(self, rows: Rows) -> tuple[Rows, Rows, Rows]:
        """Return each row's matrix, its first entry among those of all the matrices, and its number of entries."""
        owners, places = split_rows(self._first_rows, rows, self._offset_shifts)
        starts = self._offsets[places]
        return owners, starts + self._first_entries[owners], self._offsets[places + 1] - starts

    def _refuse_gaps(self, rows: Rows, owners: Rows) -> None:
        for owner, places in by_number(owners):
            matrix = self._matrices[owner]
            marks = matrix.unwritten_rows(rows[places] - self._first_rows[owner]) if matrix.refuses_gaps else None
            if marks is not None:
                raise DataError(
                    f"{self._locate(int(rows[places][marks][0]))}: some of its entries have no stored chunk. If the "
                    "data is still being written or copied, wait for that to end. Otherwise pass missing='fill' if "
                    "they hold the fill value, or missing='drop' to leave such rows out."
                )

    def _fetch(self, starts: Rows, counts: Rows, context: ReadContext) -> tuple[Ragged, Array]:
        # These buffers are soon freed, and would push batches out of the pool.
        scratch = ReadContext(threads=context.threads)
        values = self._values.read_runs(starts, counts, scratch)
        indices = self._indices.read_runs(starts, counts, scratch).values
        context.add_counts(scratch)
        return values, indices

    def _stored(self, rows: Rows, starts: Rows, counts: Rows, context: ReadContext) -> tuple[Ragged, Array]:
        """Return the values of some rows, in the type of the kernels, and their indices, which are not yet checked."""
        dtype = summing_type(self.dtype)
        if not counts.any():
            return Ragged.of_lengths(np.empty(0, dtype), counts), np.empty(0, np.int32)
        try:
            runs, indices = self._fetch(starts, counts, context)
        except DataError as error:
            if self._matrices[0].values.is_remote():
                raise
            # The arrays' own errors count entries, not rows.
            for at, cause in bad_rows(np.flatnonzero(counts), lambda at: self._fetch(starts[at], counts[at], context)):
                raise DataError(f"{self._locate(int(rows[at[0]]))}: its entries cannot be read. {cause}") from error
            raise
        values = runs.values.astype(dtype, copy=False)
        is_widened_integer = runs.values.dtype.kind in "iu" and runs.values.itemsize == 8 and dtype.kind in "fc"
        if is_widened_integer and (is_rounded := np.abs(values) > LARGEST_EXACT_INTEGER).any():
            entry = int(is_rounded.argmax())
            raise DataError(
                f"{self._locate(_row_of(entry, rows, runs.offsets))}: {runs.values[entry]} would be rounded, as the "
                "field holds fractions in another part. Open this part by itself."
            )
        return Ragged(values, runs.offsets), indices if indices.dtype.char in "il" else indices.astype(np.int64)

    def _pieces(self, rows: Rows, context: ReadContext) -> Iterator[tuple[Rows, Entries]]:
        """Yield the stored entries of the rows a piece at a time, each with the matrices of its rows."""
        owners, starts, counts = self._spans(rows)
        if self._refuses_gaps:
            self._refuse_gaps(rows, owners)
        if counts.sum() <= self._piece_entries:
            runs, indices = self._stored(rows, starts, counts, context)
            yield owners, Entries(np.arange(len(rows)), runs.values, indices, runs.offsets)
            return
        if (size := int(counts.max()) * self.dtype.itemsize) > MOST_SAMPLE_BYTES:
            raise too_large(self._locate(int(rows[counts.argmax()])), size)
        order = np.argsort(rows, kind="stable")
        ends = offsets_of(counts[order])
        # Empty rows count as one entry, so that every row has an edge of its own.
        ends += np.arange(len(ends))
        for places in np.split(order, np.searchsorted(ends, merge_pieces(ends, self._piece_entries))[1:-1]):
            runs, indices = self._stored(rows[places], starts[places], counts[places], context)
            yield owners[places], Entries(places, runs.values, indices, runs.offsets)

    def _bad_index(self, entry: int, rows: Rows, owners: Rows, stored: Entries) -> DataError:
        width = self._widths[_row_of(entry, owners, stored.offsets)]
        return DataError(
            f"{self._locate(_row_of(entry, rows[stored.places], stored.offsets))}: the column index "
            f"{stored.indices[entry]} lies outside its {width:,} columns. The matrix is damaged; restore it from its "
            "source."
        )

    def _select(self, rows: Rows, owners: Rows, stored: Entries, values: Array, indices: Array) -> Entries:
        """Put the wanted entries in `values` and `indices`, which have room for all the stored ones."""
        from batchwell.dataset.sparse_kernels import select_entries

        offsets = np.empty_like(stored.offsets)
        tables = (self._table_starts[owners], self._tables)
        bad = select_entries(*stored[1:], self._widths[owners], *tables, values, indices, offsets)
        if bad >= 0:
            raise self._bad_index(bad, rows, owners, stored)
        return Entries(stored.places, values[: offsets[-1]], indices[: offsets[-1]], offsets)

    def read_dense(self, rows: Rows, context: ReadContext) -> Array:
        """Return the rows as one array."""
        from batchwell.dataset.sparse_kernels import densify

        out = context.empty((len(rows), self.width), summing_type(self.dtype))
        for owners, stored in self._pieces(rows, context):
            kept = self._select(rows, owners, stored, stored.values, stored.indices) if self._has_tables else stored
            if (bad := densify(*kept[1:], kept.places, out)) >= 0:
                raise self._bad_index(bad, rows, owners, kept)
        return out.astype(self.dtype, copy=False)

    def read_records(self, rows: Rows, record: DType, context: ReadContext) -> list[Array]:
        """Return the bytes of each row's entries, as records that have a `value` and a `column`."""
        samples: list[Array] = [np.empty(0)] * len(rows)
        for owners, stored in self._pieces(rows, context):
            records = np.empty(len(stored.values), record)
            offsets = self._select(rows, owners, stored, records["value"], records["column"]).offsets * record.itemsize
            _put(samples, stored.places, _cut(records.view(np.uint8), offsets))
        return samples

    def read_entries(self, rows: Rows, context: ReadContext) -> tuple[list[Array], list[Array]]:
        """Return each row's values, and their columns as int64, in stored order."""
        values: list[Array] = [np.empty(0)] * len(rows)
        columns = list(values)
        for owners, stored in self._pieces(rows, context):
            indices = np.empty(len(stored.indices), np.int64)
            offsets = self._select(rows, owners, stored, stored.values, indices).offsets
            _put(values, stored.places, _cut(stored.values.astype(self.dtype, copy=False), offsets))
            _put(columns, stored.places, _cut(indices, offsets))
        return values, columns


def _row_of(entry: int, by_row: Rows, offsets: Rows) -> int:
    """Return what `by_row` has for the row that holds an entry."""
    return int(by_row[part_at(offsets, entry)])


def _cut(buffer: Array, offsets: Rows) -> list[Array]:
    """Cut a buffer into samples, which do not keep its unused end alive."""
    return Ragged(buffer if offsets[-1] == len(buffer) else buffer[: offsets[-1]].copy(), offsets).samples()


def _put(samples: list[Array], places: Rows, some: list[Array]) -> None:
    for place, sample in zip(places.tolist(), some, strict=True):
        samples[place] = sample
