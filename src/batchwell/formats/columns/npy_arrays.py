"""The arrays of .npy and .npz files as columns, in either order and with the rows on any axis."""

from __future__ import annotations

import contextlib
import dataclasses
import io
import math
import zipfile
import zlib
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass
from typing import IO, Literal, cast

import numpy as np

from batchwell._native.arrays import Array, Bytes, Rows, Values, as_bytes
from batchwell.dataset.column import Column, FileColumn, Read, Region, Storage
from batchwell.dataset.field import Field
from batchwell.errors import DataError
from batchwell.formats.columns.arrays import ContiguousColumn
from batchwell.formats.columns.npy_header import NpyHeader, read_npy_header
from batchwell.formats.columns.npz_checksums import VerifiedColumn
from batchwell.io.archives import data_offsets, inflate, open_zip
from batchwell.io.context import ReadContext
from batchwell.io.store import File, FileSet, Range

# libdeflate is several times as fast as zlib, but takes only whole arrays. It gets those of up to this size.
_MOST_BYTES_AT_ONCE = 1 << 23
# This much of a larger array is in memory at once while rows are picked from it.
_PIECE_BYTES = 1 << 20
# A read call costs about as much as copying this many bytes.
_CALL_BYTES = 4096


def read_header(where: str, read: Callable[[int], bytes], file_size: int) -> NpyHeader:
    """Return the header of a .npy file of `file_size` bytes, whose next bytes `read(size)` gives."""
    try:
        header = read_npy_header(read)
    except DataError:
        raise
    except ValueError as error:
        raise DataError(f"{where}: not a valid NumPy array: {error!s:.200}. Restore it from its source.") from error
    if not header.dtype.hasobject and header.size + header.data_size > file_size:
        raise DataError(
            f"{where}: an array of shape {header.shape} ends at byte {header.size + header.data_size:,}, but there "
            f"are {file_size:,}. It is truncated; restore it from its source."
        )
    return header


@dataclass(frozen=True)
class StoredArray:
    """One .npy file: on disk as it is, or as a member of an archive."""

    file: File
    name: str
    header: NpyHeader
    offset: int | None  # of the first value in the file; None if the array is compressed
    member: str = ""  # its name in the archive
    stored_size: int = 0  # of that member, compressed
    crc: int = 0  # of that member
    deflated_at: int | None = None  # where the member starts in the file, if it is deflated
    header_crc: int = 0  # of the bytes before the values, if the member is not compressed
    is_record: bool = False

    def as_record(self) -> StoredArray:
        """Return the whole array as one row. An axis of length 1 moves no value, in either order."""
        header = dataclasses.replace(self.header, shape=(1, *self.header.shape))
        return dataclasses.replace(self, header=header, is_record=True)

    @property
    def is_small(self) -> bool:
        return max(self.header.size + self.header.data_size, self.stored_size) <= _MOST_BYTES_AT_ONCE

    def inflated_at_once(self) -> Array | None:
        """Return a small deflated array, read-only. For any other, or a damaged one, None leaves it to `inflated`."""
        if self.deflated_at is None or not self.is_small:
            return None
        return self.inflated_from(self.file.read(self.deflated_at, self.stored_size))

    def inflated_from(self, stored: bytes) -> Array | None:
        """Do as `inflated_at_once` does, given the member as it is stored."""
        header = self.header
        data = inflate(stored, header.size + header.data_size, self.crc)
        order: Literal["F", "C"] = "F" if header.fortran_order else "C"
        return None if data is None else np.ndarray(header.shape, header.dtype, data, header.size, order=order)

    @contextlib.contextmanager
    def inflated(self) -> Iterator[IO[bytes]]:
        """Yield the values of a compressed array as a stream. Its checksum is verified when the last byte is read."""
        with open_zip(self.file) as archive, archive.open(self.member) as stream:
            stream.read(self.header.size)
            yield stream


def is_array_member(name: str) -> bool:
    return name.endswith(".npy") and not name.startswith("__MACOSX/")


def arrays_in_archive(file: File) -> list[StoredArray]:
    arrays = []
    with open_zip(file) as archive:
        for name in dict.fromkeys(filter(is_array_member, archive.namelist())):
            member = archive.getinfo(name)
            short = name.removesuffix(".npy")
            plain = member.compress_type == zipfile.ZIP_STORED
            with archive.open(member) as stream:
                size = min(member.file_size, member.compress_size, file.size) if plain else member.file_size
                header = read_header(f"{file.path}, array {short!r}", stream.read, size)
            start = int(data_offsets(file, np.array([member.header_offset]))[0])
            offset = start + header.size if plain else None
            deflated_at = start if member.compress_type == zipfile.ZIP_DEFLATED else None
            header_crc = zlib.crc32(file.read(start, header.size)) if plain else 0
            stored = name, member.compress_size, member.CRC, deflated_at, header_crc
            arrays.append(StoredArray(file, short, header, offset, *stored))
    return arrays


class StridedColumn(FileColumn):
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
        with context.decoding():
            whole = self._array.inflated_at_once()
        if whole is not None:
            context.bytes_read += self._array.stored_size
            context.bytes_decoded += whole.nbytes
            by_rows = np.moveaxis(whole, self._axis, 0) if self._axis else whole
            return np.ascontiguousarray(by_rows.take(rows, 0), self.field.dtype)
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
        per_call = max(1, _PIECE_BYTES // 16 // len(rows))
        for first in range(0, self._planes, per_call):
            planes = np.arange(first, min(first + per_call, self._planes))
            offsets = offset + (planes[:, None] * len(self) + rows).ravel() * self._run
            out = as_bytes(runs[first : first + per_call])
            self._files.read_ranges(offsets, np.full(len(offsets), self._run), out, context)

    def _scan(self, rows: Rows, runs: Bytes, context: ReadContext) -> None:
        order = np.argsort(rows, kind="stable")
        ordered = rows[order]
        for plane, row, piece in self._pieces(context):
            low, high = np.searchsorted(ordered, (row, row + piece.shape[1]))
            runs[plane : plane + len(piece), order[low:high]] = piece[:, ordered[low:high] - row]

    def _spans(self) -> Iterator[tuple[int, int, tuple[int, int, int]]]:
        """Cover the whole array in stored order: several planes at a time, or a part of one."""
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

    def merge_key(self) -> Hashable | None:
        array = self._array
        is_small_record = array.is_record and array.deflated_at is not None and array.is_small
        return (StridedColumn, array.file.store, self.field.dtype, self.field.shape) if is_small_record else None

    def merge(self, parts: Sequence[Column]) -> Read:
        arrays = [part._array for part in cast("Sequence[StridedColumn]", parts)]  # noqa: SLF001
        files = FileSet(array.file for array in arrays)
        starts, sizes = np.array([(array.deflated_at, array.stored_size) for array in arrays], np.int64).T

        def read(rows: Rows, context: ReadContext, region: Region | None) -> Values:
            stored = context.empty((int(sizes[rows].sum()),), np.uint8)
            files.read_ranges(starts[rows], sizes[rows], stored, context, rows)
            stream = io.BytesIO(stored.data)
            out = context.empty((len(rows), *arrays[0].header.shape[1:]), self.field.dtype)
            with context.decoding():
                for place, row in enumerate(rows.tolist()):
                    values = arrays[row].inflated_from(stream.read(arrays[row].stored_size))
                    # Read alone, a damaged one raises the error that names it.
                    out[place] = (parts[row].read(np.zeros(1, np.int64), context) if values is None else values)[0]
            context.bytes_decoded += out.nbytes
            return out if region is None else region.crop(out)

        return read

    def blocks(self, rows: Rows) -> Rows | None:
        return np.zeros(len(rows), np.int64) if self._array.offset is None and not self._array.is_record else None

    def storage(self) -> Storage:
        if self._array.offset is None:
            return Storage("compressed", self._array.header.shape, ("zip",), amplification=max(1, len(self)))
        return Storage("contiguous" if self._planes == 1 else "strided")


def stored_column(array: StoredArray, axis: int) -> Column:
    """Return the array's rows as they are stored, structured or not."""
    header, offset = array.header, array.offset
    if offset is None or not header.data_size:
        return StridedColumn(array, axis)
    is_contiguous = axis == 0 and not header.fortran_order
    column: Column
    if is_contiguous:
        column = ContiguousColumn(array.file, array.name, offset, header.shape, header.dtype)
    else:
        column = StridedColumn(array, axis)
    if not array.member:
        return column
    member = Range(array.file, offset - header.size, offset - header.size + array.stored_size)
    is_as_stored = is_contiguous and header.dtype.isnative and member.stop == offset + header.data_size
    return VerifiedColumn(column, array.name, member, array.crc, array.header_crc if is_as_stored else None)
