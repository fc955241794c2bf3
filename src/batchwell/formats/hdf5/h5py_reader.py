"""Reads through h5py whatever cannot be read directly, in the forms that the direct path gives.

Whatever takes an h5py object must be called under the library lock.
"""

from __future__ import annotations

import contextlib
import dataclasses
import itertools
import math
from collections.abc import Iterator, Sequence

import h5py
import numpy as np

from batchwell._native.arrays import Array, DType, Rows, Values
from batchwell._native.hashing import digest
from batchwell.codecs.chunks import amplification, check_chunk_size
from batchwell.dataset.column import Layout, Region, Storage
from batchwell.dataset.field import Field
from batchwell.errors import DataError
from batchwell.formats.columns.arrays import ArrayColumn
from batchwell.formats.hdf5.elements import Element, describe_array
from batchwell.formats.hdf5.external_files import (
    ExternalFiles,
)
from batchwell.formats.hdf5.files import ArrayLocation
from batchwell.formats.hdf5.filters import require_in_library
from batchwell.formats.layout.absent import Gaps
from batchwell.io.context import ReadContext


def library_dtype(element: Element) -> DType:
    """Return the dtype that this module reads: the stored bytes, unless h5py must make objects or convert numbers."""
    return element.converted if element.on_heap or element.stored is None else element.stored


def _read(array: h5py.h5d.DatasetID, element: Element, selection: h5py.h5s.SpaceID, shape: Sequence[int]) -> Array:
    dtype = library_dtype(element)
    # Zeros, because HDF5 leaves the memory alone where nothing was written and the fill time is "never".
    out = np.zeros(shape, dtype)
    if out.size:
        memory = h5py.h5s.create_simple(tuple(shape)) if shape else h5py.h5s.create(h5py.h5s.SCALAR)
        as_stored = element.stored is not None and not element.on_heap
        array.read(memory, selection, out, array.get_type() if as_stored else h5py.h5t.py_create(dtype))
    return out


def read_whole(array: h5py.h5d.DatasetID, element: Element) -> Array:
    """Read all of an array."""
    return _read(array, element, h5py.h5s.ALL, array.shape)


def read_box(array: h5py.h5d.DatasetID, element: Element, corner: Sequence[int], shape: Sequence[int]) -> Array:
    """Read the box of `shape` that starts at `corner`."""
    selection = array.get_space()
    selection.select_hyperslab(tuple(corner), tuple(shape))
    return _read(array, element, selection, shape)


def _read_rows(array: h5py.h5d.DatasetID, element: Element, rows: Rows, row_axis: int, spare_rows: int) -> Array:
    """Read increasing rows in one call, so that HDF5 decodes each chunk once. The result has its rows first.

    A selection of many pieces is slow, so up to `spare_rows` unwanted rows in between are read too.
    """
    corner, shape = [0] * array.rank, list(array.shape)
    span = int(rows[-1] - rows[0]) + 1
    if span - len(rows) <= spare_rows:
        corner[row_axis], shape[row_axis] = int(rows[0]), span
        values = np.moveaxis(read_box(array, element, corner, shape), row_axis, 0)
        return values if span == len(rows) else values[rows - rows[0]]
    selection = array.get_space()
    selection.select_none()
    starts = np.flatnonzero(np.diff(rows, prepend=-2) != 1)
    for start, count in zip(rows[starts].tolist(), np.diff(starts, append=len(rows)).tolist(), strict=True):
        corner[row_axis], shape[row_axis] = start, count
        selection.select_hyperslab(tuple(corner), tuple(shape), op=h5py.h5s.SELECT_OR)
    shape[row_axis] = len(rows)
    return np.moveaxis(_read(array, element, selection, shape), row_axis, 0)


def never_written(array: h5py.h5d.DatasetID, creation: h5py.h5p.PropDCID) -> bool:
    """Tell whether an array has values, and no space in the file was ever given to them."""
    is_in_this_file = (
        creation.get_layout() in (h5py.h5d.CONTIGUOUS, h5py.h5d.CHUNKED) and not creation.get_external_count()
    )
    return is_in_this_file and 0 not in array.shape and not array.get_storage_size()


def gaps_of(creation: h5py.h5p.PropDCID) -> Gaps:
    """Describe the unwritten parts of an array. A writer that sets a fill value, as netCDF does, may mean them."""
    return Gaps(may_be_meant=creation.fill_value_defined() == h5py.h5d.FILL_VALUE_USER_DEFINED)


def _written_spans(array: h5py.h5d.DatasetID, axis: int, lists_chunks: bool) -> list[tuple[int, int]] | None:
    """Return the first and last row of each chunk or virtual source, or None if all rows may have been written."""
    creation = array.get_create_plist()
    if never_written(array, creation):
        return []
    if creation.get_layout() == h5py.h5d.CHUNKED and lists_chunks and hasattr(array, "chunk_iter"):
        starts: set[int] = set()
        array.chunk_iter(lambda chunk: starts.add(chunk.chunk_offset[axis]))
        step = creation.get_chunk()[axis]
        return [(start, start + step - 1) for start in starts]
    if creation.get_layout() == h5py.h5d.VIRTUAL and array.shape == array.get_space().get_simple_extent_dims(True):
        spaces = map(creation.get_virtual_vspace, range(creation.get_virtual_count()))
        return [(bounds[0][axis], bounds[1][axis]) for space in spaces if (bounds := space.get_select_bounds())]
    return None


def _incomplete_spans(spans: list[tuple[int, int]] | None, length: int) -> Rows | None:
    """Return the spans' first rows and their last rows, each in order, or None if they cover all `length` rows."""
    if spans is None:
        return None
    firsts, lasts = bounds = np.sort(np.array(spans, np.uint64).astype(np.int64).reshape(-1, 2), axis=0).T
    return None if (np.append(firsts, length) <= np.append(0, lasts + 1)).all() else bounds


# One call of HDF5 reads this much, unless a block is larger. The lock is given up between calls.
_ROWS_PER_CALL = 256
_BYTES_PER_CALL = 1 << 23
# This much of unwanted rows is read if it makes the selection one piece.
_SPARE_BYTES = 1 << 18
# HDF5 holds each source of a virtual array open until the array closes, and gives zeros when descriptors run out.
_MOST_SOURCES = 16


class H5pyColumn(ArrayColumn):
    """An array that h5py reads. Variable-length elements come as Python objects."""

    def __init__(
        self, location: ArrayLocation, array: h5py.h5d.DatasetID, element: Element, storage: Storage, lists_chunks: bool
    ) -> None:
        """`lists_chunks` tells whether HDF5 says truly where the array's chunks lie."""
        self._location = location
        self._shape = array.shape
        self._stored = library_dtype(element)
        self._sample = self._shape[: location.row_axis] + self._shape[location.row_axis + 1 :]
        field = Field(self._stored.base.newbyteorder("="), self._sample + self._stored.shape)
        super().__init__(
            location.file, location.file.name, location.name, field, self._shape[location.row_axis], location.row_axis
        )
        if not location.path:
            raise DataError(f"{location.file.name}: an array without a name cannot be read when {storage.fallback}.")
        self._element, self._external = element, ExternalFiles()
        self._external.survey(location.where, array)
        require_in_library(location.where, self._external.filters)
        self._row_size = max(1, math.prod(self._sample) * self._stored.itemsize)
        self._block_rows = 1
        self._spare_rows = 0 if element.on_heap else _SPARE_BYTES // self._row_size
        chunks = self._external.chunks
        if chunks is not None and len(chunks) == len(self._shape):
            chunk_bytes = math.prod(chunks) * self._stored.itemsize
            check_chunk_size(location.where, chunk_bytes)
            self._block_rows = chunks[location.row_axis]
            # Rows of another block would cost a decode, and a damaged one would fail rows that are intact.
            self._spare_rows = 0 if element.on_heap else min(self._block_rows - 1, chunk_bytes // self._row_size)
            storage = dataclasses.replace(storage, amplification=amplification(self._shape, chunks, location.row_axis))
        self._storage = storage
        self._source_edges = self._edges_between_sources(array)
        self._written = _incomplete_spans(_written_spans(array, location.row_axis, lists_chunks), len(self))
        self.gaps = None if self._written is None else gaps_of(array.get_create_plist())

    def _edges_between_sources(self, array: h5py.h5d.DatasetID) -> Rows | None:
        """Return the rows that part a virtual array of many files into stretches of a few, or None for any other."""
        creation = array.get_create_plist()
        if len(self._external.files) <= _MOST_SOURCES or creation.get_layout() != h5py.h5d.VIRTUAL:
            return None
        spaces = [creation.get_virtual_vspace(index) for index in range(creation.get_virtual_count())]
        starts = sorted(bounds[0][self._location.row_axis] for space in spaces if (bounds := space.get_select_bounds()))
        return np.array(starts[::_MOST_SOURCES], np.int64)

    def _calls(self, wanted: Rows) -> list[int]:
        """Return the places at which to cut increasing rows into calls, never within a block."""
        blocks = wanted // self._block_rows
        per_call = max(1, min(_ROWS_PER_CALL, _BYTES_PER_CALL // self._row_size))
        cuts = {len(wanted), *np.searchsorted(blocks, blocks[::per_call]).tolist()}
        if self._source_edges is not None:
            cuts.update(np.searchsorted(wanted, self._source_edges).tolist())
        return sorted(cuts)

    def _check_alike(self, array: h5py.h5d.DatasetID) -> None:
        """Refuse an array that its owner has replaced, since an open file has no stamp. More rows do no harm."""
        axis = self._location.row_axis
        shape = array.shape or ()
        fits = len(shape) == len(self._shape) and shape[axis] >= len(self)
        if not fits or shape[:axis] + shape[axis + 1 :] != self._sample or describe_array(array) != self._element:
            raise DataError(f"{self._location.where}: the array was resized or replaced after opening. Open it again.")

    def read_rows(self, rows: Rows, context: ReadContext) -> Array:
        try:
            return self._read(rows, context)
        finally:
            # Checked after the read: a change before or during it shows either way.
            self._external.check_unchanged(self._location.where)

    def read_region(self, rows: Rows, context: ReadContext, region: Region) -> Values:
        location, rank = self._location, len(region.shape)
        if rank > len(self._sample) or self._block_rows > 1:
            return super().read_region(rows, context, region)
        shape = [*region.shape, *self._sample[rank:]]
        out = context.empty((len(rows), *shape, *self._stored.shape), self.field.dtype)
        shape.insert(location.row_axis, 1)
        for place, (row, corner) in enumerate(zip(rows.tolist(), region.corners.tolist(), strict=True)):
            corner += [0] * (len(self._sample) - rank)
            corner.insert(location.row_axis, row)
            with self._opened(self.locate(row), context) as array:
                out[place] = read_box(array, self._element, corner, shape).squeeze(location.row_axis)
                del array
        self._external.check_unchanged(location.where)
        context.bytes_read += out.nbytes
        return out

    def stored_layout(self) -> Layout:
        chunks = self._storage.chunks or ()
        axis = self._location.row_axis
        return Layout(None, True) if self._block_rows > 1 else Layout(chunks[:axis] + chunks[axis + 1 :], False)

    @contextlib.contextmanager
    def _opened(self, where: str, context: ReadContext) -> Iterator[h5py.h5d.DatasetID]:
        location = self._location
        with context.decoding(), location.file.array(location.path, where, keep=not self._external.files) as array:
            require_in_library(location.where, self._external.filters)
            if location.file.raw is None:
                self._check_alike(array)
            yield array
            del array

    def _read(self, rows: Rows, context: ReadContext) -> Array:
        location = self._location
        order = np.argsort(rows, kind="stable")
        wanted, firsts, inverse = np.unique(rows[order], return_index=True, return_inverse=True)
        firsts = np.append(firsts, len(rows))
        out = context.empty((len(rows), *self._sample, *self._stored.shape), self.field.dtype)
        for start, stop in itertools.pairwise(self._calls(wanted)):
            where = self.locate(int(wanted[start]))
            if stop - start > 1:
                where += f" or another up to {wanted[stop - 1]}"
            with self._opened(where, context) as array:
                values = _read_rows(array, self._element, wanted[start:stop], location.row_axis, self._spare_rows)
                del array
            asked = slice(firsts[start], firsts[stop])
            out[order[asked]] = values if len(wanted) == len(rows) else values[inverse[asked] - start]
        context.bytes_read += len(wanted) * self._row_size
        if self._external.filters:
            context.bytes_decoded += len(np.unique(wanted // self._block_rows)) * self._block_rows * self._row_size
        return out

    def blocks(self, rows: Rows) -> Rows | None:
        return rows // self._block_rows if self._block_rows > 1 else None

    def unwritten_rows(self, rows: Rows) -> Array | None:
        if self._written is None:
            return None
        firsts, lasts = self._written
        # No span holds a row if as many have ended before it as have begun.
        return np.equal(np.searchsorted(firsts, rows, side="right"), np.searchsorted(lasts, rows))

    def storage(self) -> Storage:
        return self._storage

    def cache_key(self) -> str:
        return digest(super().cache_key(), repr(list(self._external.files.values())))

    def paths(self) -> list[str]:
        return [*super().paths(), *(path for path, _ in self._external.files.values())]
