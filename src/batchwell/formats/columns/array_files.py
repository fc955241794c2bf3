"""Reads a column that has a .npy or NIfTI file for each row, on disk or as a member of a tar."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import gzip
import io
import math
import zlib
from collections.abc import Callable
from typing import IO, Any, Literal, NamedTuple, TypeAlias, cast

import numpy as np

from batchwell._native.arrays import Array, DType, Rows, Values
from batchwell.dataset.column import MOST_SAMPLE_BYTES, Column, Storage, Wrapper
from batchwell.dataset.field import Field, fits, fixed_shape, shared_shape, summary
from batchwell.errors import DataError
from batchwell.formats.columns import nifti
from batchwell.formats.columns.file_bytes import FileBytes
from batchwell.formats.columns.images import bytes_at
from batchwell.formats.columns.npy_header import NPY_MAGIC, read_npy_header
from batchwell.io.context import ReadContext
from batchwell.io.progress import progress

_GZIP_MAGIC = b"\x1f\x8b"
_PROBED_ROWS, _PROBED_MEMBERS = 8, 32
# This much of a .npy file holds the header of any plain array. This many such starts are read in one call.
_NPY_START_BYTES, _STARTS_AT_ONCE = 128, 1024
_FORMAT_ERRORS = (ValueError, TypeError, OverflowError, EOFError, OSError, zlib.error)


class _Header(NamedTuple):
    """What a file's header says of its array."""

    shape: tuple[int, ...]
    dtype: DType
    order: Literal["C", "F"]
    offset: int
    # NIfTI may store a slope and an intercept, by which the stored numbers become the values.
    scale: tuple[float, float] | None = None
    nifti_header: Any = None

    @property
    def result_type(self) -> DType:
        return np.result_type(self.dtype, np.float64) if self.scale else self.dtype.newbyteorder("=")

    @property
    def data_size(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


_HeaderReader: TypeAlias = Callable[[IO[bytes]], _Header]
# The first row with each shape and type.
_Forms: TypeAlias = dict[tuple[tuple[int, ...], DType], int]


def _npy_header(stream: IO[bytes]) -> _Header:
    header = read_npy_header(stream.read)
    return _Header(header.shape, header.dtype, "F" if header.fortran_order else "C", header.size)


def _nifti_header(stream: IO[bytes]) -> _Header:
    header = nifti.read_header(stream)
    slope, intercept = header.get_slope_inter()
    scale = None if slope is None or (slope, intercept) == (1, 0) else (slope, intercept)
    offset = max(header.get_data_offset(), header.single_vox_offset)
    return _Header(header.get_data_shape(), header.get_data_dtype(), "F", offset, scale, header)


def _unpacked(file: IO[bytes]) -> IO[bytes]:
    """Return a file's content, decompressed if need be."""
    is_gzipped = file.read(2) == _GZIP_MAGIC
    file.seek(0)
    return cast("IO[bytes]", gzip.GzipFile(fileobj=file)) if is_gzipped else file


def _unreadable(where: str, error: Exception) -> DataError:
    if isinstance(error, DataError):
        return error
    return DataError(f"{where}: cannot read the array: {error!s:.200}. Replace the file, or move it away.")


def _checked(stored: _Header) -> _Header:
    if stored.dtype.kind not in "biufc":
        raise ValueError(f"it holds {stored.dtype}, and only numbers can be read")
    if min(stored.shape, default=0) < 0 or stored.data_size > MOST_SAMPLE_BYTES:
        raise ValueError(f"its shape is {stored.shape}, and the limit is {MOST_SAMPLE_BYTES:,} bytes")
    return stored


@functools.lru_cache(maxsize=1024)
def _plain_npy_header(start: bytes) -> _Header | None:
    """Return the header at the start of an uncompressed .npy file, or None unless it is whole and valid."""
    with contextlib.suppress(*_FORMAT_ERRORS):
        return _checked(_npy_header(io.BytesIO(start)))
    return None


class ArrayFiles(Wrapper):
    """The array in each row's file."""

    def __init__(self, base: Column, field: Field, read_header: _HeaderReader, shapes: Rows | None) -> None:
        """Read the files of `base`. `shapes` has each one's, if they vary and every header could be read."""
        super().__init__(base, field)
        self._read_header, self.shapes = read_header, shapes

    @property
    def is_nifti(self) -> bool:
        return self._read_header is _nifti_header

    def on_grid_of(self, images: ArrayFiles) -> Column:
        """Return these NIfTI volumes, each in the orientation of its row's image."""
        return _OnGrid(self, images)

    def nifti_header(self, row: int) -> Any:
        """Read nibabel's header of a row's file."""
        return _header_at(self.base, _nifti_header, row).nifti_header

    def sizes_on_axis(self, axis: int) -> Rows | None:
        return Column.sizes_on_axis(self, axis) if self.shapes is None else self.shapes[:, axis]

    def _oriented(self, values: Array, stored: _Header, row: int) -> Array:
        return values

    def _header_and_content(self, data: Array) -> tuple[_Header, Array | bytes]:
        if not self.is_nifti and (stored := _plain_npy_header(data[:_NPY_START_BYTES].tobytes())):
            return stored, data[stored.offset :]
        stream = _unpacked(io.BytesIO(data.data))
        stored = _checked(self._read_header(stream))
        stream.seek(stored.offset)
        # Asking for a byte more reaches the checksum of a compressed file.
        return stored, stream.read(stored.data_size + 1)

    def _decode(self, data: Array, row: int) -> Array:
        try:
            stored, content = self._header_and_content(data)
            if len(content) < stored.data_size:
                raise ValueError(f"it is truncated, with {len(content):,} of {stored.data_size:,} bytes of values")
            values = np.ndarray(stored.shape, stored.dtype, content, order=stored.order)
            values = self._oriented(values, stored, row)
        except _FORMAT_ERRORS as error:
            raise _unreadable(self.locate(row), error) from None
        is_exact = stored.dtype == self.field.dtype and not stored.scale
        has_type = is_exact or np.can_cast(stored.result_type, self.field.dtype)
        if not (has_type and fits(values.shape, self.field)):
            raise DataError(
                f"{self.locate(row)}: the array is {stored.dtype} {stored.shape}, unlike the {summary(self.field)} "
                "of its field. If it was changed after the data was opened, open it again; otherwise save all alike."
            )
        return values.astype(stored.result_type) * stored.scale[0] + stored.scale[1] if stored.scale else values

    def read_rows(self, rows: Rows, context: ReadContext) -> Values:
        base, shape = self.base, fixed_shape(self.field)
        files = base.read_some(rows, context) if isinstance(base, FileBytes) else base.read_rows(rows, context)
        out: Values = [None] * len(rows) if shape is None else context.empty((len(rows), *shape), self.field.dtype)
        with context.decoding():
            for place, (row, data) in enumerate(zip(rows.tolist(), files, strict=True)):
                values = self._decode(cast(FileBytes, base).read_one(row) if data is None else data, row)
                out[place] = np.array(values, self.field.dtype, order="C") if shape is None else values
        return out

    def row_bytes(self) -> int:
        return self.base.row_bytes() if fixed_shape(self.field) is None else Column.row_bytes(self)

    def storage(self) -> Storage:
        storage = self.base.storage()
        return dataclasses.replace(storage, layout="array files") if isinstance(self.base, FileBytes) else storage


class _OnGrid(ArrayFiles):
    """NIfTI masks or other volumes, with their axes ordered and directed as those of their images."""

    def __init__(self, masks: ArrayFiles, images: ArrayFiles) -> None:
        shape = masks.field.shape
        self._spatial_rank = min(3, len(shape), len(images.field.shape))
        shape = images.field.shape[: self._spatial_rank] + shape[self._spatial_rank :]
        super().__init__(masks.base, dataclasses.replace(masks.field, shape=shape), _nifti_header, masks.shapes)
        self._images = images

    def sizes_on_axis(self, axis: int) -> Rows | None:
        return self._images.sizes_on_axis(axis) if axis < self._spatial_rank else super().sizes_on_axis(axis)

    def _oriented(self, values: Array, stored: _Header, row: int) -> Array:
        image = _header_at(self._images.base, _nifti_header, row)
        turned = nifti.reoriented(values, stored.nifti_header, image.nifti_header)
        if turned is None:
            raise DataError(
                f"{self.locate(row)}: the volume {stored.shape} does not lie on the grid of its image {image.shape}, "
                f"{self._images.locate(row)}. Resample it with nibabel.processing.resample_from_to(volume, image), "
                "with order=0 for a mask, or save it with the image's affine if only its header is wrong. If the grids "
                "are meant to differ, open each pattern by itself and pair them with batchwell.zip."
            )
        return turned

    def cache_key(self) -> str:
        return f"{super().cache_key()} on {self._images.cache_key()}"


def _header_at(files: Column, read_header: _HeaderReader, row: int) -> _Header:
    with files.open(row) if isinstance(files, FileBytes) else io.BytesIO(bytes_at(files, row).data) as file:
        try:
            return _checked(read_header(_unpacked(file)))
        except _FORMAT_ERRORS as error:
            raise _unreadable(files.locate(row), error) from None


def _header_reader(files: FileBytes) -> _HeaderReader | None:
    for row in range(min(len(files), _PROBED_ROWS)):
        with contextlib.suppress(*_FORMAT_ERRORS), files.open(row) as file:
            start = _unpacked(file).read(len(NPY_MAGIC))
            if start == NPY_MAGIC or start[:4] in nifti.VERSIONS:
                return _npy_header if start == NPY_MAGIC else _nifti_header
    return None


def _shared_field(files: Column, forms: _Forms) -> Field:
    """Return the field that covers all the shapes and types."""
    first_shape, first_type = first = next(iter(forms))
    common_type = np.result_type(*(dtype for _, dtype in forms))
    for (shape, dtype), row in forms.items():
        # No float holds every integer of 64 bits.
        is_rounded = dtype.kind in "iu" and dtype.itemsize == 8 and common_type.kind in "fc"
        if is_rounded or len(shape) != len(first_shape):
            other = next(form for form in forms if form[1] != first_type) if row == forms[first] else first
            raise DataError(
                f"{files.locate(row)}: the array is {dtype} {shape}, but that of {files.locate(forms[other])} is "
                f"{other[1]} {other[0]}, so they cannot share a field. Save them alike, or narrow the pattern."
            )
    return Field(common_type, shared_shape(shape for shape, _ in forms))


def array_members(files: Column, sizes: Rows, is_npy: bool) -> Column:
    """Return the arrays in a column of bytes. A few headers give the type; the shape is fixed if all `sizes` agree."""
    read_header = _npy_header if is_npy else _nifti_header
    forms: _Forms = {}
    errors = []
    for row in range(0, len(files), len(files) // _PROBED_MEMBERS + 1):
        try:
            stored = _header_at(files, read_header, row)
            forms.setdefault((stored.shape, stored.result_type), row)
        except DataError as error:
            errors.append(error)
    if not forms:
        raise errors[0]
    field = _shared_field(files, forms)
    shape = field.shape if (sizes == sizes[0]).all() else (None,) * len(field.shape)
    return ArrayFiles(files, Field(field.dtype, shape), read_header, None)


def array_files(files: FileBytes, kind: str | None = None) -> Column | None:
    """Return the arrays in `files`, or None if they are not .npy or NIfTI files. This reads every header."""
    read_header = _header_reader(files)
    if read_header is None:
        return None
    forms: _Forms = {}
    first_error, first_rows = None, np.zeros(len(files), np.int64)
    with progress("Reading headers", len(files)) as advance:
        for first in range(0, len(files), _STARTS_AT_ONCE):
            rows = np.arange(first, min(first + _STARTS_AT_ONCE, len(files)))
            starts = files.read_starts(rows, _NPY_START_BYTES) if read_header is _npy_header else [b""] * len(rows)
            for row, start in enumerate(starts, first):
                # A bad file does not stop the data from opening. Reading its row raises again.
                try:
                    stored = _plain_npy_header(start) or _header_at(files, read_header, row)
                    first_rows[row] = forms.setdefault((stored.shape, stored.result_type), row)
                except DataError as error:
                    first_error = first_error or error
                advance(1)
    if first_error and not forms:
        raise first_error
    field, shapes = _shared_field(files, forms), None
    if None in field.shape and not first_error:
        shapes = np.array([shape for shape, _ in forms], np.int64)[np.searchsorted(list(forms.values()), first_rows)]
    field = dataclasses.replace(field, kind=kind if len(field.shape) > 1 else None)
    return ArrayFiles(files, field, read_header, shapes)
