"""Chooses how an array's elements are read: directly where everything about it is understood, else through h5py."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import h5py
import numpy as np

from batchwell._native.arrays import Rows
from batchwell.codecs.chunk_tables import KEY, OFFSET, SIZE
from batchwell.codecs.chunks import ChunkGrid, check_chunk_size, corner_of, grid_of
from batchwell.codecs.filters import Codec
from batchwell.dataset.column import Column, Storage
from batchwell.formats.hdf5.columns.fallback import FallbackColumn
from batchwell.formats.hdf5.columns.place import ArrayLocation
from batchwell.formats.hdf5.storage.checks import Check
from batchwell.formats.hdf5.storage.chunk_index import NeedsH5py, chunk_table, codecs_of, first_unwritten
from batchwell.formats.hdf5.storage.elements import Element, Kind
from batchwell.formats.hdf5.storage.filters import filters_of
from batchwell.formats.hdf5.storage.h5py_reader import library_dtype, read_box
from batchwell.formats.hdf5.storage.limits import check_row_size
from batchwell.formats.shared.columns import ChunkedColumn, ContiguousColumn
from batchwell.io.store import File, FileSet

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
    layout = "external" if creation.get_external_count() else _LAYOUTS[creation.get_layout()]
    chunks = creation.get_chunk() if layout == "chunked" else None
    return Storage(
        layout, chunks, tuple(one.name for one in filters_of(creation)), _NOT_DIRECT.get(layout), library="h5py"
    )


def stored_column(
    place: ArrayLocation, array: h5py.h5d.DatasetID, element: Element, fallback: str | None = None
) -> Column:
    """A variable-length element comes as a heap reference or, through h5py, as an object. `fallback` forces h5py."""
    creation = array.get_create_plist()
    storage = storage_of(creation)
    sample = [size for axis, size in enumerate(array.shape) if axis != place.row_axis]
    check_row_size(place.where, math.prod(sample) * library_dtype(element).itemsize)
    try:
        if place.file.raw is None:
            raise NeedsH5py(NOT_ON_DISK)
        if element.stored is None:
            raise NeedsH5py("HDF5 must convert its type")
        if storage.fallback or fallback:
            raise NeedsH5py(storage.fallback or fallback)
        direct = _Direct(place, place.file.raw, array, creation, element, element.stored, storage)
        return direct.contiguous() if storage.chunks is None else direct.chunked(storage.chunks)
    except NeedsH5py as reason:
        return FallbackColumn(place, array, element, dataclasses.replace(storage, fallback=str(reason)))


def _fill_text(creation: h5py.h5p.PropDCID) -> Any:
    value = np.zeros(1, h5py.string_dtype())
    creation.get_fill_value(value)
    return value[0]


@dataclasses.dataclass(frozen=True)
class _Direct:
    place: ArrayLocation
    raw: File
    array: h5py.h5d.DatasetID
    creation: h5py.h5p.PropDCID
    element: Element
    dtype: np.dtype[Any]
    storage: Storage

    def _check(self) -> Check:
        return Check(self.raw, self.array, self.element, self.dtype)

    def _column(self, table: Rows, chunks: tuple[int, ...], codecs: Sequence[Codec], fill: bytes | None) -> Column:
        place, stored = self.place, (FileSet([self.raw]), table, self.array.shape, chunks, self.dtype, codecs)
        grid = ChunkGrid(place.where, *stored, row_axis=place.row_axis, fill=fill)
        return ChunkedColumn(place.file, place.file.name, place.name, grid, self.storage)

    def _fill(self, corner: tuple[int, ...]) -> bytes:
        """Asks h5py for an unwritten element, since that is not always the declared fill value."""
        if not self.element.on_heap:
            return read_box(self.array, self.element, corner, [1] * len(corner)).tobytes()
        # HDF5 fails to read a variable-length fill value from a read-only file, so there the declared one is used.
        declared = self.creation.fill_value_defined() == h5py.h5d.FILL_VALUE_USER_DEFINED
        if declared and (self.element.kind is not Kind.VARIABLE_TEXT or _fill_text(self.creation)):
            raise NeedsH5py("its unwritten parts have a variable-length fill value")
        return bytes(self.dtype.itemsize)

    def contiguous(self) -> Column:
        shape, axis, dtype = self.array.shape, self.place.row_axis, self.dtype
        size, written = math.prod(shape) * dtype.itemsize, self.array.get_storage_size()
        if size == 0:
            empty = (shape[axis], *shape[:axis], *shape[axis + 1 :], *dtype.shape)
            return ContiguousColumn(self.raw, self.place.name, 0, empty, dtype.base)
        if written == 0:
            # The offset means nothing then: behind a user block it is not even None.
            chunks = tuple(1 if other == axis else length for other, length in enumerate(shape))
            nothing, fill = np.empty((0, 4), np.int64), self._fill((0,) * len(shape))
            return self._column(nothing, chunks, (), fill)
        offset = self.array.get_offset()
        if offset is None or written != size:
            raise NeedsH5py("its stored size does not match its shape and type")
        self._check().contiguous(offset)
        # Made in either case, because it checks that the array lies within the file.
        by_first_axis = ContiguousColumn(self.raw, self.place.name, offset, shape + dtype.shape, dtype.base)
        if axis == 0:
            return by_first_axis
        # Each position on the earlier axes starts a stretch that has a piece of every row: in effect, a chunk.
        table = np.zeros((math.prod(shape[:axis]), 4), np.int64)
        table[:, KEY], table[:, SIZE] = np.arange(len(table)), size // len(table)
        table[:, OFFSET] = offset + table[:, KEY] * table[:, SIZE]
        return self._column(table, (1,) * axis + shape[axis:], (), None)

    def chunked(self, chunks: tuple[int, ...]) -> Column:
        shape, axis, filters = self.array.shape, self.place.row_axis, filters_of(self.creation)
        if len(chunks) != len(shape) or 0 in chunks:
            raise NeedsH5py("its chunks do not match its shape")
        if filters:
            check_chunk_size(self.place.where, math.prod(chunks) * self.dtype.itemsize)
        steps = codecs_of(filters)
        table = chunk_table(self.array, self.creation, self.dtype.itemsize, axis)
        if len(table):
            self._check().chunked(table, chunks, filters, axis)
        complete = len(table) == math.prod(grid_of(shape, chunks))
        fill = None if complete else self._fill(corner_of(first_unwritten(table), shape, chunks, axis))
        return self._column(table, chunks, steps, fill)
