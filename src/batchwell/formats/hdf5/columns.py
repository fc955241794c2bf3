"""Makes the column of one HDF5 array: direct where everything about it is understood, and else through h5py.

One column reads the elements as they are stored, and others on top of it turn them into samples. Call these functions
inside `Hdf5File.opened`.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Sequence

import h5py
import numpy as np

from batchwell._native.arrays import DType, Rows
from batchwell.codecs.chunk_tables import KEY, OFFSET, SIZE
from batchwell.codecs.chunks import ChunkGrid, check_chunk_size, corner_of, grid_of
from batchwell.codecs.filters import (
    Codec,
)
from batchwell.dataset.column import Column, Storage
from batchwell.dataset.views import Member
from batchwell.errors import listing
from batchwell.formats.columns.arrays import ChunkedColumn, ContiguousColumn, PlanarColumn
from batchwell.formats.hdf5.chunk_listing import NeedsH5py, chunk_table, codecs_of, misreports_chunks
from batchwell.formats.hdf5.element_columns import sample_column
from batchwell.formats.hdf5.elements import Element, ElementKind, UnsupportedType, describe_array, unsupported
from batchwell.formats.hdf5.files import ArrayLocation, Hdf5File, reporting
from batchwell.formats.hdf5.filters import filters_of
from batchwell.formats.hdf5.h5py_reader import H5pyColumn, gaps_of, read_box
from batchwell.formats.hdf5.heap import Heap
from batchwell.formats.hdf5.spot_check import SpotCheck
from batchwell.formats.layout.absent import Gaps
from batchwell.io.store import File, FileSet

_MOST_PLANES = 4


def _first_unwritten(table: Rows) -> int:
    """Return the lowest key that `table` lacks."""
    gaps = np.flatnonzero(table[:, KEY] != np.arange(len(table)))
    return int(gaps[0]) if len(gaps) else len(table)


_LAYOUTS = {
    h5py.h5d.COMPACT: "compact",
    h5py.h5d.CONTIGUOUS: "contiguous",
    h5py.h5d.CHUNKED: "chunked",
    h5py.h5d.VIRTUAL: "virtual",
}
_NOT_DIRECT = {
    "compact": "it is compact: stored within the file's metadata",
    "virtual": "it is virtual: made of other arrays",
    "external": "it is external: stored in other files",
}
NOT_ON_DISK = "the h5py.File is in memory or open for writing"


def storage_of(creation: h5py.h5p.PropDCID) -> Storage:
    """Say how an array is stored, from its creation properties."""
    layout = "external" if creation.get_external_count() else _LAYOUTS[creation.get_layout()]
    chunks = creation.get_chunk() if layout == "chunked" else None
    return Storage(
        layout,
        chunks,
        tuple(hdf5_filter.name for hdf5_filter in filters_of(creation)),
        _NOT_DIRECT.get(layout),
        library="h5py",
    )


def _stored_column(
    location: ArrayLocation, array: h5py.h5d.DatasetID, element: Element, fallback: str | None = None
) -> Column:
    """Return the elements as they are stored. `fallback` is a reason to read them through h5py in any case.

    A variable-length element comes as a heap reference or, through h5py, as an object.
    """
    creation = array.get_create_plist()
    storage = storage_of(creation)
    try:
        if location.file.raw is None:
            raise NeedsH5py(NOT_ON_DISK)
        if element.stored is None:
            raise NeedsH5py("HDF5 must convert its type")
        if storage.fallback or fallback:
            raise NeedsH5py(storage.fallback or fallback)
        direct = _DirectArray(location, location.file.raw, array, creation, element, element.stored, storage)
        return direct.contiguous() if storage.chunks is None else direct.chunked(storage.chunks)
    except NeedsH5py as reason:
        storage = dataclasses.replace(storage, fallback=str(reason))
        return H5pyColumn(location, array, element, storage, bool(storage.chunks) and not misreports_chunks(array))


def _has_fill_text(creation: h5py.h5p.PropDCID) -> bool:
    """Tell whether an array of variable-length text has a fill value other than ""."""
    value = np.zeros(1, h5py.string_dtype())
    creation.get_fill_value(value)
    return bool(value[0])


class _ChunkedArray(ChunkedColumn):
    """An HDF5 array in chunks, which has `gaps` unless all of them were written."""

    gaps: Gaps | None = None


@dataclasses.dataclass(frozen=True)
class _DirectArray:
    """Makes the column that reads an array's bytes itself, or raises NeedsH5py."""

    location: ArrayLocation
    raw: File
    array: h5py.h5d.DatasetID
    creation: h5py.h5p.PropDCID
    element: Element
    dtype: DType
    storage: Storage

    def _column(self, table: Rows, chunks: tuple[int, ...], codecs: Sequence[Codec], fill: bytes | None) -> Column:
        location = self.location
        files = FileSet([self.raw])
        shape = self.array.shape
        grid = ChunkGrid(
            location.where, files, table, shape, chunks, self.dtype, codecs, row_axis=location.row_axis, fill=fill
        )
        decoded_bytes = len(table) * math.prod(chunks) * self.dtype.itemsize
        stored_bytes = max(1.0, float(table[:, SIZE].sum(dtype=float)))
        compression = max(1.0, decoded_bytes / stored_bytes)
        storage = dataclasses.replace(self.storage, neighbours="rows", compression=compression)
        column = _ChunkedArray(location.file, location.file.name, location.name, grid, storage)
        if fill is not None:
            column.gaps = gaps_of(self.creation)
        return column

    def _fill(self, corner: tuple[int, ...]) -> bytes:
        """Ask h5py for an unwritten element, since that is not always the declared fill value."""
        if not self.element.on_heap:
            return read_box(self.array, self.element, corner, [1] * len(corner)).tobytes()
        # HDF5 fails to read a variable-length fill value from a read-only file, so there the declared one is used.
        declared = self.creation.fill_value_defined() == h5py.h5d.FILL_VALUE_USER_DEFINED
        if declared and (self.element.kind is not ElementKind.VARIABLE_TEXT or _has_fill_text(self.creation)):
            raise NeedsH5py("its unwritten parts have a variable-length fill value")
        return bytes(self.dtype.itemsize)

    def contiguous(self) -> Column:
        shape, axis, dtype = self.array.shape, self.location.row_axis, self.dtype
        size = math.prod(shape) * dtype.itemsize
        written = self.array.get_storage_size()
        if size == 0:
            empty = (shape[axis], *shape[:axis], *shape[axis + 1 :], *dtype.shape)
            return ContiguousColumn(self.raw, self.location.name, 0, empty, dtype.base)
        if written == 0:
            # The offset means nothing then: behind a user block it is not even None.
            chunks = tuple(1 if other == axis else length for other, length in enumerate(shape))
            return self._column(np.empty((0, 4), np.int64), chunks, (), self._fill((0,) * len(shape)))
        offset = self.array.get_offset()
        if offset is None or written != size:
            raise NeedsH5py("its stored size does not match its shape and type")
        SpotCheck(self.raw, self.array, self.element, self.dtype).contiguous(offset)
        # Made in either case, because it checks that the array lies within the file.
        by_first_axis = ContiguousColumn(self.raw, self.location.name, offset, shape + dtype.shape, dtype.base)
        if axis == 0:
            return by_first_axis
        if axis == 1 and len(shape) == 2 and shape[0] <= _MOST_PLANES and not dtype.shape:
            return PlanarColumn(self.raw, self.location.name, offset, shape, dtype)
        # Each position on the earlier axes starts a stretch that has a piece of every row: in effect, a chunk.
        table = np.zeros((math.prod(shape[:axis]), 4), np.int64)
        table[:, KEY], table[:, SIZE] = np.arange(len(table)), size // len(table)
        table[:, OFFSET] = offset + table[:, KEY] * table[:, SIZE]
        return self._column(table, (1,) * axis + shape[axis:], (), None)

    def chunked(self, chunks: tuple[int, ...]) -> Column:
        shape = self.array.shape
        axis = self.location.row_axis
        filters = filters_of(self.creation)
        if len(chunks) != len(shape) or 0 in chunks:
            raise NeedsH5py("its chunks do not match its shape")
        if filters:
            check_chunk_size(self.location.where, math.prod(chunks) * self.dtype.itemsize)
        codecs = codecs_of(filters)
        table = chunk_table(self.array, self.creation, self.dtype.itemsize, axis)
        if len(table):
            SpotCheck(self.raw, self.array, self.element, self.dtype).chunked(table, chunks, filters, axis)
        complete = len(table) == math.prod(grid_of(shape, chunks))
        fill = None if complete else self._fill(corner_of(_first_unwritten(table), shape, chunks, axis))
        return self._column(table, chunks, codecs, fill)


def _describe(file: Hdf5File, array: h5py.Dataset, row_axis: int) -> tuple[ArrayLocation, Element]:
    location = ArrayLocation(file.holder(array), h5py.h5i.get_name(array.id) or b"", row_axis)
    if not array.shape:
        raise unsupported(location.where, "a single value or none instead of rows")
    if not 0 <= row_axis < len(array.shape):
        raise ValueError(f"{location.where}: its shape is {array.shape}, so the rows cannot lie along axis {row_axis}.")
    try:
        with reporting(location.where):
            return location, describe_array(array.id)
    except UnsupportedType as error:
        raise unsupported(location.where, error) from error


def _heap(location: ArrayLocation, array: h5py.Dataset, element: Element) -> Heap | None:
    return Heap.of(location.file.raw, h5py.h5i.get_file_id(array.id)) if location.file.raw and element.on_heap else None


def _left_out(element: Element) -> list[str]:
    return [*element.left_out, *(name for member in element.members.values() for name in _left_out(member))]


def array_column(file: Hdf5File, array: h5py.Dataset, row_axis: int = 0) -> Column:
    """Return the rows of `array` along `row_axis`. A compound array gives a structured dtype."""
    location, element = _describe(file, array, row_axis)
    if _left_out(element):
        raise unsupported(location.where, f"references or times in the members {listing(_left_out(element))}")
    with reporting(location.where):
        holds_objects = element.kind is ElementKind.COMPOUND and element.on_heap
        stored = _stored_column(location, array.id, element, "its rows hold Python objects" if holds_objects else None)
        return sample_column(stored, element, _heap(location, array, element))


def member_columns(file: Hdf5File, array: h5py.Dataset, row_axis: int = 0) -> dict[str, Column]:
    """Return a column for each member of a compound array that can be part of a batch. They share one read."""
    location, element = _describe(file, array, row_axis)
    with reporting(location.where):
        stored = _stored_column(location, array.id, element)
        heap = _heap(location, array, element)

    def below(compound: Element, path: tuple[str, ...]) -> dict[str, Column]:
        columns = {}
        for name, member in compound.members.items():
            if member.kind is ElementKind.COMPOUND:
                columns.update(below(member, (*path, name)))
            else:
                columns["/".join((*path, name))] = sample_column(Member(stored, (*path, name)), member, heap)
        return columns

    return below(element, ())
