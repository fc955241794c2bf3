"""Reads a netCDF-3 variable by its rows, which may lie along any axis and between the records of other variables."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Sequence
from typing import cast

import numpy as np

from batchwell._native.arrays import Rows, Values
from batchwell._native.buffers import split_rows
from batchwell.dataset.box_reads import read_strided
from batchwell.dataset.column import Column, Layout, Read, Region, Storage
from batchwell.dataset.field import Field
from batchwell.dataset.ragged import Ragged
from batchwell.dataset.views import starts_of
from batchwell.formats.columns.arrays import ArrayColumn
from batchwell.formats.netcdf3.header import Variable
from batchwell.io.context import ReadContext
from batchwell.io.store import File, FileSet, Range


class VariableColumn(ArrayColumn):
    """A variable by its rows along `axis`, or as one row if that is None."""

    def __init__(self, file: File, variable: Variable, axis: int | None) -> None:
        shape, strides = list(variable.shape), list(variable.strides)
        length, self._row_stride = (1, 0) if axis is None else (shape.pop(axis), strides.pop(axis))
        field = Field(variable.dtype.newbyteorder("="), tuple(shape))
        super().__init__(file, file.path, variable.name, field, length, -1 if axis is None else axis)
        self.files, self.offset = FileSet([file]), variable.offset
        self._stored, self._shape, self._strides = variable.dtype, tuple(shape), tuple(strides)
        # The bytes from a row's first value to its last.
        self._extent = variable.end - variable.offset - (length - 1) * self._row_stride

    def _boxes(self, starts: Rows, region: Region | None) -> tuple[Rows, tuple[int, ...]]:
        """Return the first byte of what is read of each row that starts at `starts`, and the shape of that."""
        if region is None:
            return starts, self._shape
        rank = len(region.shape)
        return starts + region.corners @ self._strides[:rank], region.shape + self._shape[rank:]

    def _fetch(
        self, files: FileSet, owners: Rows | None, starts: Rows, context: ReadContext, region: Region | None
    ) -> Values:
        starts, shape = self._boxes(starts, region)
        return read_strided(files, owners, starts, np.array([self._strides], np.int64), shape, self._stored, context)

    def read_rows(self, rows: Rows, context: ReadContext) -> Values:
        return self.read_region(rows, context, None)

    def read_region(self, rows: Rows, context: ReadContext, region: Region | None) -> Values:
        return self._fetch(self.files, None, rows * self._row_stride + self.offset, context, region)

    def read_runs(self, starts: Rows, counts: Rows, context: ReadContext, region: Region | None = None) -> Ragged:
        if self._extent > self._row_stride or (counts != counts[0]).any():
            return super().read_runs(starts, counts, context, region)
        if region is not None:
            region.check(self._shape)
        firsts, shape = self._boxes(starts * self._row_stride + self.offset, region)
        strides, count = np.array([[self._row_stride, *self._strides]]), int(counts[0])
        runs = read_strided(self.files, None, firsts, strides, (count, *shape), self._stored, context)
        return Ragged.of_lengths(np.reshape(runs, (len(starts) * count, *shape)), counts)

    def byte_ranges(self, rows: Rows) -> Iterable[Range]:
        # A row on a later axis reaches over nearly all of the variable.
        is_compact = self._extent == self.fixed_bytes
        return self.files.byte_ranges(rows * self._row_stride + self.offset, self._extent) if is_compact else ()

    def stored_layout(self) -> Layout:
        return Layout((), False)

    def merge_key(self) -> Hashable:
        return VariableColumn, self.files[0].store, self._stored, self._shape, self._strides, self._row_stride

    def merge(self, parts: Sequence[Column]) -> Read:
        variables = cast("Sequence[VariableColumn]", parts)
        starts = starts_of(parts)
        files = FileSet(variable.files[0] for variable in variables)
        shifts = -starts[:-1]
        offsets = np.array([variable.offset for variable in variables], np.int64)

        def read(rows: Rows, context: ReadContext, region: Region | None) -> Values:
            owners, rows_in_files = split_rows(starts, rows, shifts)
            return self._fetch(files, owners, rows_in_files * self._row_stride + offsets[owners], context, region)

        return read

    def storage(self) -> Storage:
        if self._extent == self.fixed_bytes and self._row_stride in (0, self._extent):
            return Storage("contiguous", neighbours="rows")
        return Storage("strided")
