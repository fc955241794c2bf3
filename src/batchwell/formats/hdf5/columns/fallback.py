"""Rows read through h5py, for arrays that the direct path does not fully understand."""

from __future__ import annotations

import dataclasses
import itertools
import math

import h5py
import numpy as np

from batchwell._native.arrays import Array, Rows
from batchwell._native.hashing import digest
from batchwell.codecs.chunks import amplification, check_chunk_size
from batchwell.dataset.column import Storage
from batchwell.dataset.field import Field
from batchwell.errors import DataError
from batchwell.formats.hdf5.columns.place import ArrayLocation
from batchwell.formats.hdf5.storage.elements import Element, describe_array
from batchwell.formats.hdf5.storage.external_files import ExternalFiles
from batchwell.formats.hdf5.storage.filters import require_in_library
from batchwell.formats.hdf5.storage.h5py_reader import library_dtype, read_rows
from batchwell.formats.shared.columns import ArrayColumn
from batchwell.io.context import ReadContext

# What one call of HDF5 reads, unless a block is larger. The lock is given up between calls.
_ROWS_PER_CALL = 256
_BYTES_PER_CALL = 1 << 23
# Unwanted rows that are read so that the selection is one piece.
_SPARE_BYTES = 1 << 18
# HDF5 holds each source of a virtual array open until the array closes, and gives zeros when descriptors run out.
_MOST_SOURCES = 16


class FallbackColumn(ArrayColumn):
    """Variable-length elements come as Python objects."""

    def __init__(self, place: ArrayLocation, array: h5py.h5d.DatasetID, element: Element, storage: Storage) -> None:
        self._place, self._shape, self._stored = place, array.shape, library_dtype(element)
        self._sample = self._shape[: place.row_axis] + self._shape[place.row_axis + 1 :]
        field = Field(self._stored.base.newbyteorder("="), self._sample + self._stored.shape)
        super().__init__(place.file, place.file.name, place.name, field, self._shape[place.row_axis], place.row_axis)
        if not place.path:
            raise DataError(f"{place.file.name}: an array without a name cannot be read when {storage.fallback}.")
        self._element, self._outside = element, ExternalFiles()
        self._outside.survey(place.where, array)
        require_in_library(place.where, list(self._outside.filters))
        self._row_size = max(1, math.prod(self._sample) * self._stored.itemsize)
        self._block_rows, self._spare_rows = 1, 0 if element.on_heap else _SPARE_BYTES // self._row_size
        chunks = self._outside.chunks
        if chunks is not None and len(chunks) == len(self._shape):
            chunk_bytes = math.prod(chunks) * self._stored.itemsize
            check_chunk_size(place.where, chunk_bytes)
            self._block_rows = chunks[place.row_axis]
            # Rows of another block would cost a decode, and a damaged one would fail rows that are sound.
            self._spare_rows = 0 if element.on_heap else min(self._block_rows - 1, chunk_bytes // self._row_size)
            storage = dataclasses.replace(storage, amplification=amplification(self._shape, chunks, place.row_axis))
        self._storage = storage
        self._source_edges = self._edges_between_sources(array)

    def _edges_between_sources(self, array: h5py.h5d.DatasetID) -> Rows | None:
        """For a virtual array of many files: rows that part it into stretches of a few."""
        creation = array.get_create_plist()
        if len(self._outside.files) <= _MOST_SOURCES or creation.get_layout() != h5py.h5d.VIRTUAL:
            return None
        spaces = [creation.get_virtual_vspace(index) for index in range(creation.get_virtual_count())]
        starts = sorted(bounds[0][self._place.row_axis] for space in spaces if (bounds := space.get_select_bounds()))
        return np.array(starts[::_MOST_SOURCES], np.int64)

    def _calls(self, wanted: Rows) -> list[int]:
        """Where to cut increasing rows into calls, never within a block."""
        blocks = wanted // self._block_rows
        step = max(1, min(_ROWS_PER_CALL, _BYTES_PER_CALL // self._row_size))
        cuts = {len(wanted), *np.searchsorted(blocks, blocks[::step]).tolist()}
        if self._source_edges is not None:
            cuts.update(np.searchsorted(wanted, self._source_edges).tolist())
        return sorted(cuts)

    def _check_alike(self, array: h5py.h5d.DatasetID) -> None:
        """An open file has no stamp, and its owner may have replaced the array. More rows do no harm."""
        axis, shape = self._place.row_axis, array.shape or ()
        fits = len(shape) == len(self._shape) and shape[axis] >= len(self)
        if not fits or shape[:axis] + shape[axis + 1 :] != self._sample or describe_array(array) != self._element:
            raise DataError(f"{self._place.where}: the array was resized or replaced after opening. Open it again.")

    def read_rows(self, rows: Rows, context: ReadContext) -> Array:
        try:
            return self._read(rows, context)
        finally:
            # Checked after the read: a change before or during it shows either way.
            self._outside.check_unchanged(self._place.where)

    def _read(self, rows: Rows, context: ReadContext) -> Array:
        place = self._place
        order = np.argsort(rows, kind="stable")
        wanted, firsts, which = np.unique(rows[order], return_index=True, return_inverse=True)
        firsts = np.append(firsts, len(rows))
        out = context.empty((len(rows), *self._sample, *self._stored.shape), self.field.dtype)
        for start, stop in itertools.pairwise(self._calls(wanted)):
            where = self.locate(int(wanted[start])) + (f" or another up to {wanted[stop - 1]}" * (stop - start > 1))
            with context.decoding(), place.file.array(place.path, where, keep=not self._outside.files) as array:
                require_in_library(place.where, list(self._outside.filters))
                if place.file.raw is None:
                    self._check_alike(array)
                values = read_rows(array, self._element, wanted[start:stop], place.row_axis, self._spare_rows)
                del array
            asked = slice(firsts[start], firsts[stop])
            out[order[asked]] = values if len(wanted) == len(rows) else values[which[asked] - start]
        context.bytes_read += len(wanted) * self._row_size
        if self._outside.filters:
            context.bytes_decoded += len(np.unique(wanted // self._block_rows)) * self._block_rows * self._row_size
        return out

    def blocks(self, rows: Rows) -> Rows | None:
        return rows // self._block_rows if self._block_rows > 1 else None

    def storage(self) -> Storage:
        return self._storage

    def cache_key(self) -> str:
        return digest(super().cache_key(), repr(list(self._outside.files.values())))

    def paths(self) -> list[str]:
        return [*super().paths(), *(path for path, _ in self._outside.files.values())]
