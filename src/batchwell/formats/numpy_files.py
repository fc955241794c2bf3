"""Reads NumPy's .npy and .npz files, in either order and with the rows on any axis. Pickles are never loaded."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import io
import math
import tokenize
import warnings
import zipfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import IO

import numpy as np

from batchwell._native.arrays import Array, Bytes, DType, Rows, as_bytes
from batchwell.dataset.column import Column, FileColumn, Storage
from batchwell.dataset.doubts import ambiguous
from batchwell.dataset.field import Field
from batchwell.dataset.table import Source
from batchwell.errors import DataError, unknown
from batchwell.formats.api import Location, Request, option
from batchwell.formats.columns.arrays import ContiguousColumn, TextOrMember
from batchwell.formats.layout.array_layout import (
    UNNAMED,
    ArrayInfo,
    ArrayLayout,
    array_infos,
    resolve,
    short_names,
    source_of_tables,
)
from batchwell.formats.layout.array_samples import matched_tables
from batchwell.formats.layout.file_records import RECORD_NAME, WHOLE_FILE, file_record
from batchwell.formats.layout.names import NodePath, is_image_name
from batchwell.formats.layout.sparse import sparse_in_npz
from batchwell.io.archives import data_offsets, open_zip
from batchwell.io.context import ReadContext
from batchwell.io.store import File, FileObject, FileSet

_MAGIC = b"\x93NUMPY"
_MOST_HEADER_BYTES = 1 << 18


@dataclass(frozen=True)
class _NpyHeader:
    """This is the header of a .npy file, checked before anything is allocated for it."""

    shape: tuple[int, ...]
    dtype: DType
    fortran_order: bool
    size: int  # of the header itself, after which the values start

    @property
    def data_size(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


def _parse(read: Callable[[int], bytes]) -> _NpyHeader:
    start = read(8)
    if len(start) < 8 or not start.startswith(_MAGIC) or start[6] not in (1, 2, 3):
        raise ValueError("it does not start as a .npy file of version 1 to 3 does")
    width = 2 if start[6] == 1 else 4
    length = int.from_bytes(read(width), "little")
    if length > _MOST_HEADER_BYTES:
        raise ValueError(f"its header has {length:,} bytes, and the limit is {_MOST_HEADER_BYTES:,}")
    text = read(length)
    if len(text) < length:
        raise ValueError("it ends within its header")
    if start[6] == 3:
        # NumPy has no public reader for version 3, which differs from 2 only in holding UTF-8.
        text = text.decode().encode("latin-1", "backslashreplace")
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # about the headers that Python 2 wrote
        shape, fortran_order, dtype = np.lib.format.read_array_header_2_0(
            io.BytesIO(len(text).to_bytes(4, "little") + text), max_header_size=len(text)
        )
    if min(shape, default=0) < 0 or any(isinstance(size, bool) for size in shape) or dtype.subdtype:
        raise ValueError(f"its shape is {shape}, of {dtype}")
    if math.prod(max(size, 1) for size in shape) * max(dtype.itemsize, 1) >= 1 << 62:
        raise ValueError(f"its shape {shape} is larger than any file")
    return _NpyHeader(shape, dtype, fortran_order, 8 + width + length)


def _read_header(where: str, read: Callable[[int], bytes], file_size: int) -> _NpyHeader:
    """Return the header of a .npy file of `file_size` bytes, whose next bytes `read(size)` gives."""
    try:
        header = _parse(read)
    except DataError:
        raise
    except (
        ValueError,
        TypeError,
        IndexError,
        SyntaxError,
        RecursionError,
        OverflowError,
        tokenize.TokenError,
    ) as error:
        raise DataError(f"{where}: not a sound NumPy array: {error!s:.200}. Restore it from its source.") from error
    if not header.dtype.hasobject and header.size + header.data_size > file_size:
        raise DataError(
            f"{where}: an array of shape {header.shape} ends at byte {header.size + header.data_size:,}, but there "
            f"are {file_size:,}. It is truncated; restore it from its source."
        )
    return header


@dataclass(frozen=True)
class _StoredArray:
    """This is one .npy file: on disk as it is, or as a member of an archive."""

    file: File
    name: str
    header: _NpyHeader
    offset: int | None  # of the first value in the file; None if the array is compressed
    member: str = ""  # its name in the archive
    stored_size: int = 0  # of that member, compressed
    is_record: bool = False

    def as_record(self) -> _StoredArray:
        """Return the whole array as one row. An axis of length 1 moves no value, in either order."""
        header = dataclasses.replace(self.header, shape=(1, *self.header.shape))
        return dataclasses.replace(self, header=header, is_record=True)

    @contextlib.contextmanager
    def inflated(self) -> Iterator[IO[bytes]]:
        """Yield the values of a compressed array as a stream. Its checksum is verified when the last byte is read."""
        with open_zip(self.file) as archive, archive.open(self.member) as stream:
            stream.read(self.header.size)
            yield stream


def _is_array_member(name: str) -> bool:
    return name.endswith(".npy") and not name.startswith("__MACOSX/")


def _arrays_in_archive(file: File) -> list[_StoredArray]:
    arrays = []
    with open_zip(file) as archive:
        for name in dict.fromkeys(filter(_is_array_member, archive.namelist())):
            member, short = archive.getinfo(name), name.removesuffix(".npy")
            plain = member.compress_type == zipfile.ZIP_STORED
            with archive.open(member) as stream:
                size = min(member.file_size, member.compress_size, file.size) if plain else member.file_size
                header = _read_header(f"{file.path}, array {short!r}", stream.read, size)
            offset = int(data_offsets(file, np.array([member.header_offset]))[0]) + header.size if plain else None
            arrays.append(_StoredArray(file, short, header, offset, name, member.compress_size))
    return arrays


# This much of an array is in memory at once while rows are picked from it.
_PIECE_BYTES = 1 << 20
# A read call costs about as much as copying this many bytes.
_CALL_BYTES = 4096


class _Strided(FileColumn):
    """This is an array that is compressed, or whose rows are not end to end.

    On disk it is a number of planes, each with one run of bytes from every row.
    """

    def __init__(self, array: _StoredArray, axis: int) -> None:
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

    def blocks(self, rows: Rows) -> Rows | None:
        return np.zeros(len(rows), np.int64) if self._array.offset is None and not self._array.is_record else None

    def storage(self) -> Storage:
        if self._array.offset is None:
            return Storage("compressed", self._array.header.shape, ("zip",), amplification=max(1, len(self)))
        return Storage("contiguous" if self._planes == 1 else "strided")


def _whole_column(array: _StoredArray, axis: int) -> Column:
    """Return the array's rows as they are stored, structured or not."""
    header = array.header
    if array.offset is not None and axis == 0 and not header.fortran_order and header.data_size:
        return ContiguousColumn(array.file, array.name, array.offset, header.shape, header.dtype)
    return _Strided(array, axis)


@dataclass(frozen=True)
class Options:
    """These are the options of NumPy files."""

    records: str | None = option("NumPy: '/' if each file is one record, or '*' if each array is.", metavar="PATTERN")

    def __post_init__(self) -> None:
        if not isinstance(self.records, str | None):
            raise TypeError(f"records must be '/' or a pattern of array names, such as '*', not {self.records!r}.")


def recognises(location: Location) -> bool:
    """Tell whether this is a .npy file, or an archive of them."""
    if location.path is None or not location.starts_with(b"PK"):
        return location.starts_with(_MAGIC)
    with contextlib.suppress(DataError), open_zip(location.file()) as archive:
        # A zip of images opens as a folder, whatever arrays lie beside them.
        names = archive.namelist()
        if any(map(_is_array_member, names)) and not any(map(is_image_name, names)):
            return True
    # A truncated archive has lost its list of members, but should still be reported as one.
    return location.path.suffix.lower() == ".npz"


def _infos(path: NodePath, header: _NpyHeader) -> list[ArrayInfo]:
    if header.dtype.hasobject:
        return [ArrayInfo(path, header.shape, unusable="pickled Python objects")]
    return array_infos(path, header.shape, header.dtype)


def _as_record(
    where: str, infos: list[ArrayInfo], request: Request[Options], column: Callable[[ArrayInfo, str, int], Column]
) -> Source:
    by_path = {info.path: info for info in infos}
    names = short_names(by_path)

    def named(name: str) -> Column:
        if (path := resolve(name, names)) is None:
            raise DataError(f"{where}: this file lacks a field. {unknown('field', name, [*names, RECORD_NAME])}")
        if unusable := by_path[path].unusable:
            raise DataError(f"{where}: the array {name!r} holds {unusable}. Save it as numbers or text.")
        return column(by_path[path], name, 0)

    return file_record(where, "numpy", list(names), request, named)


def describe(location: Location, request: Request[Options]) -> Source:
    """Return the file's columns and splits."""
    if location.path is None:
        raise TypeError(
            f"format='numpy' takes a path, not a {type(location.value).__name__}. Use batchwell.from_arrays."
        )
    if not location.is_file():
        raise DataError(f"{location.path}: not a file. Pass a .npy or .npz file, or a glob of them.")
    file = location.file()
    if location.starts_with(b"PK"):
        found = _arrays_in_archive(file)
    else:
        header = _read_header(file.path, FileObject(file).read, file.size)
        found = [_StoredArray(file, UNNAMED, header, header.size)]
    if request.options.records:
        found = [array.as_record() for array in found]
    arrays = {tuple(array.name.split("/")): array for array in found if array.header.shape}
    if not arrays:
        cause = "the file holds no arrays of rows. Scalars are skipped, unless each file is one record."
        raise ambiguous(file.path, cause, [({"records": WHOLE_FILE}, "a row for each file")] if found else [])
    infos = [info for path, array in arrays.items() for info in _infos(path, array.header)]

    # The members of a structured array share what is read for them.
    @functools.cache
    def whole(path: NodePath, axis: int) -> Column:
        return _whole_column(arrays[path], axis)

    def column(info: ArrayInfo, name: str, axis: int) -> Column:
        stored = whole(info.array_path, axis)
        return TextOrMember(stored, info.member) if info.member or stored.field.dtype.kind in "US" else stored

    def one_row(info: ArrayInfo) -> Column:
        if info.unusable:
            raise DataError(f"{file.path}: {'/'.join(info.path)!r} holds {info.unusable}. Save it as numbers or text.")
        return column(info, UNNAMED, 0)

    if request.options.records == WHOLE_FILE:
        return _as_record(file.path, infos, request, column)
    if pattern := request.options.records:
        by_path = {info.path: info for info in infos}
        tables = matched_tables(file.path, by_path, pattern, request.fields, lambda path: one_row(by_path[path]))
        return source_of_tables(file.path, "numpy", tables)
    sparse = sparse_in_npz(file.path, {tuple(array.name.split("/")): array for array in found})
    return ArrayLayout(file.path, infos, request, unreadable=sparse).source("numpy", column)
