"""Reads any number of rows that vary in length, or slices of them, into one buffer."""

from __future__ import annotations

import functools
from collections.abc import Iterable

import numpy as np

from batchwell._native.arrays import Array, Rows, Values
from batchwell._native.pickling import attributes_except
from batchwell.dataset.column import Column, Region, read_decoded
from batchwell.dataset.field import fixed_shape
from batchwell.dataset.lengths import forget_lengths, lengths_of
from batchwell.dataset.ragged import Ragged
from batchwell.dataset.ragged_column import RaggedColumn, as_one_ragged
from batchwell.dataset.rows import Selection, look_up
from batchwell.errors import DataError
from batchwell.io.context import ReadContext
from batchwell.io.store import Range

# A slice is read by itself, where the format allows, if its row has this many bytes more than are wanted of it.
_MOST_SPARE_BYTES = 1 << 18


class RaggedReader:
    """Reads rows of numbers that vary only in their length, or slices of them, into one buffer.

    Rows that are runs of flat columns take one read, through any views and across files. Others are read and joined.
    """

    def __init__(self, column: Column) -> None:
        self.column = column

    def __getstate__(self) -> dict[str, object]:
        return attributes_except(self, "_flat")

    @functools.cached_property
    def _flat(self) -> tuple[RaggedColumn, Selection] | None:
        flat = as_one_ragged(self.column)
        return flat if flat and fixed_shape(flat[0].base.field) is not None else None

    @functools.cached_property
    def _all_lengths(self) -> Rows:
        return lengths_of(self.column)

    def lengths(self, rows: Rows) -> Rows:
        """Return the rows' lengths. Where no offsets tell them, the first call measures every row."""
        if self._flat is None:
            return self._all_lengths[rows]
        ragged, selection = self._flat
        return ragged.spans(look_up(selection, rows))[1]

    def read(self, rows: Rows, context: ReadContext) -> Ragged:
        """Read one or more whole rows."""
        if self._flat is None:
            return Ragged.of_samples(read_decoded(self.column, rows, context), context)
        ragged, selection = self._flat
        return ragged.read_spans(*ragged.checked_spans(look_up(selection, rows)), context)

    def read_slices(self, rows: Rows, firsts: Rows, counts: Rows, context: ReadContext) -> Array:
        """Read `counts[i]` items of each row, from its item `firsts[i]` on, end to end. None of them may be empty."""
        if self._flat is not None:
            ragged, selection = self._flat
            return ragged.read_spans(ragged.offsets[look_up(selection, rows)] + firsts, counts, context).values
        column, slices = self.column, [np.empty(0)] * len(rows)
        distinct, which = np.unique(rows, return_inverse=True)
        spare_items = self.lengths(distinct) - np.bincount(which, counts)
        is_whole = spare_items * column.field.dtype.itemsize <= _MOST_SPARE_BYTES
        if not is_whole.all() and column.stored_layout().tile is None:
            is_whole[:] = True
        samples = dict(zip(distinct[is_whole].tolist(), self._read_checked(distinct[is_whole], context), strict=True))
        for place, (row, first, count) in enumerate(zip(rows.tolist(), firsts.tolist(), counts.tolist(), strict=True)):
            if row in samples:
                slices[place] = samples[row][first : first + count]
            else:
                slices[place] = column.read(np.array([row]), context, Region(np.array([[first]]), (count,)))[0]
        return Ragged.of_samples(slices, context).values

    def _read_checked(self, rows: Rows, context: ReadContext) -> Values:
        """Read whole rows, which must have the lengths that they were known to have."""
        samples = read_decoded(self.column, rows, context)
        known = self.lengths(rows)
        for place in np.flatnonzero(np.fromiter(map(len, samples), np.int64, len(rows)) != known).tolist():
            forget_lengths(self.column)
            raise DataError(
                f"{self.column.locate(int(rows[place]))}: it has the length {len(samples[place]):,}, but had "
                f"{known[place]:,} when it was measured. Its source must give the same values at every read. If "
                "that has changed since, run the program again, which measures the rows anew."
            )
        return samples

    def ranges_of_slices(self, rows: Rows, firsts: Rows, counts: Rows) -> Iterable[Range]:
        """Return the stored bytes that `read_slices` takes."""
        if self._flat is None:
            return self.column.byte_ranges(np.unique(rows))
        ragged, selection = self._flat
        return ragged.ranges_of_spans(ragged.offsets[look_up(selection, rows)] + firsts, counts)
