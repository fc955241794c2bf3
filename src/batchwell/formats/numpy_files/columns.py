"""Columns over the values of a .npy file, in either order and with the rows on any axis."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from batchwell._native.arrays import Array, Bytes, Rows, Values, as_bytes
from batchwell.dataset.column import Column, FileColumn, Storage
from batchwell.dataset.field import TEXT, Field
from batchwell.dataset.views import Member
from batchwell.errors import DataError
from batchwell.formats.numpy_files.header import MOST_ROW_BYTES
from batchwell.formats.numpy_files.streams import StoredArray
from batchwell.formats.shared.columns import ContiguousColumn
from batchwell.formats.shared.split_names import Parts
from batchwell.io.context import ReadContext
from batchwell.io.store import FileSet

# How much of an array is in memory at once while rows are picked from it.
_PIECE_BYTES = 1 << 20
# A read call costs about as much as copying this many bytes.
_CALL_BYTES = 4096


class _Strided(FileColumn):
    """An array that is compressed, or whose rows are not end to end.

    On disk it is a number of planes, each with one run of bytes from every row.
    """

    def __init__(self, array: StoredArray, axis: int) -> None:
        header = array.header
        self._array, self._axis = array, axis
        self._shape = header.shape[::-1] if header.fortran_order else header.shape
        self._stored_axis = len(self._shape) - 1 - axis if header.fortran_order else axis
        self._planes = math.prod(self._shape[: self._stored_axis])
        self._run = math.prod(self._shape[self._stored_axis + 1 :]) * header.dtype.itemsize
        field = Field(header.dtype.newbyteorder("="), header.shape[:axis] + header.shape[axis + 1 :])
        super().__init__(array.file, field, header.shape[axis], array.name, axis)
        self._files = FileSet([array.file])

    def read_rows(self, rows: Rows, context: ReadContext) -> Array:
        header, axis = self._array.header, self._stored_axis
        stored = np.empty((*self._shape[:axis], len(rows), *self._shape[axis + 1 :]), header.dtype)
        if stored.nbytes:
            runs = as_bytes(stored).reshape(self._planes, len(rows), self._run)
            if self._array.offset is not None and len(rows) * _CALL_BYTES < len(self) * self._run:
                self._read_runs(self._array.offset, rows, runs, context)
            else:
                self._scan(rows, runs, context)
        values = np.moveaxis(stored.T if header.fortran_order else stored, self._axis, 0)
        return np.ascontiguousarray(values, self.field.dtype)

    def _read_runs(self, offset: int, rows: Rows, runs: Bytes, context: ReadContext) -> None:
        step = max(1, _PIECE_BYTES // 16 // len(rows))
        for first in range(0, self._planes, step):
            planes = np.arange(first, min(first + step, self._planes))
            offsets = offset + (planes[:, None] * len(self) + rows).ravel() * self._run
            out = as_bytes(runs[first : first + step])
            self._files.read_ranges(offsets, np.full(len(offsets), self._run), out, context)

    def _scan(self, rows: Rows, runs: Bytes, context: ReadContext) -> None:
        order = np.argsort(rows, kind="stable")
        ordered = rows[order]
        for plane, row, piece in self._pieces(context):
            low, high = np.searchsorted(ordered, (row, row + piece.shape[1]))
            runs[plane : plane + len(piece), order[low:high]] = piece[:, ordered[low:high] - row]

    def _spans(self) -> Iterator[tuple[int, int, tuple[int, int, int]]]:
        """The whole array in stored order: several planes at a time, or a part of one."""
        length, count = len(self), max(1, _PIECE_BYTES // self._run)
        planes = max(1, count // length)
        for plane in range(0, self._planes, planes):
            for row in range(0, length, count):
                yield plane, row, (min(planes, self._planes - plane), min(count, length - row), self._run)

    def _pieces(self, context: ReadContext) -> Iterator[tuple[int, int, Bytes]]:
        array = self._array
        if array.offset is not None:
            for plane, row, shape in self._spans():
                data = array.file.read(array.offset + (plane * len(self) + row) * self._run, math.prod(shape))
                context.bytes_read += len(data)
                yield plane, row, np.frombuffer(data, np.uint8).reshape(shape)
            return
        with array.inflated() as stream, context.decoding():
            for plane, row, shape in self._spans():
                data = stream.read(math.prod(shape))
                if len(data) < math.prod(shape):
                    raise EOFError(f"the array {array.name!r} ends early")
                context.bytes_decoded += len(data)
                yield plane, row, np.frombuffer(data, np.uint8).reshape(shape)
            while stream.read(_PIECE_BYTES):  # only the end of the member brings its checksum
                pass
        context.bytes_read += array.stored_size

    def blocks(self, rows: Rows) -> Rows | None:
        return np.zeros(len(rows), np.int64) if self._array.offset is None else None

    def storage(self) -> Storage:
        if self._array.offset is None:
            return Storage("compressed", self._array.header.shape, ("zip",), amplification=max(1, len(self)))
        return Storage("contiguous" if self._planes == 1 else "strided")


def _text(value: Any) -> Any:
    if isinstance(value, list):
        return [_text(item) for item in value]
    return value.decode("utf-8", "surrogateescape") if isinstance(value, bytes) else value


class _Part(Member):
    """This is one member of a structured array, or all of a plain one, with strings as text."""

    def __init__(self, base: Column, member: Parts) -> None:
        super().__init__(base, member)
        if self.field.dtype.kind in "US":
            self.field = Field(TEXT, self.field.shape)

    def read_rows(self, rows: Rows, context: ReadContext) -> Values:
        values = np.asarray(super().read_rows(rows, context))
        if values.dtype.kind == "U" and values.nbytes and as_bytes(values).view(np.uint32).max() > 0x10FFFF:
            raise DataError(f"{self.locate(int(rows[0]))} or near it: the text is not Unicode. Restore the file.")
        return list(_text(values.tolist())) if values.dtype.kind in "US" else values

    def row_bytes(self) -> int:
        return self.base.row_bytes()


def whole_column(array: StoredArray, axis: int) -> Column:
    """The array's rows as they are stored, structured or not."""
    header, where = array.header, f"{array.file.path}, array {array.name!r}"
    if header.data_size > MOST_ROW_BYTES * max(1, header.shape[axis]):
        raise DataError(f"{where}: a row is larger than the limit of {MOST_ROW_BYTES:,} bytes. Check the n in axes=.")
    if array.offset is not None and axis == 0 and not header.fortran_order and header.data_size:
        return ContiguousColumn(array.file, array.name, array.offset, header.shape, header.dtype)
    return _Strided(array, axis)


def part_column(whole: Column, member: Parts) -> Column:
    return _Part(whole, member) if member or whole.field.dtype.kind in "US" else whole
