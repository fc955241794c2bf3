"""One array from each of many groups, as a column. `record_index` describes the index that it reads by."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Mapping
from typing import Any

import h5py
import numpy as np

from batchwell._native.arrays import Array, Rows, Values, as_bytes, made_native
from batchwell._native.hashing import digest
from batchwell.codecs.chunk_tables import KEY
from batchwell.codecs.chunks import ChunkReader
from batchwell.dataset.column import Column, Storage
from batchwell.dataset.field import Field
from batchwell.dataset.memory import TextColumn
from batchwell.dataset.values import pick
from batchwell.errors import DataError
from batchwell.formats.hdf5.columns.record_index import CHUNKED, ODD, RecordIndexer, item_form, meaning
from batchwell.formats.hdf5.columns.samples import sample_column
from batchwell.formats.hdf5.columns.stored import NOT_ON_DISK, storage_of
from batchwell.formats.hdf5.storage.checks import Check
from batchwell.formats.hdf5.storage.chunk_index import NeedsH5py
from batchwell.formats.hdf5.storage.elements import Element, Kind, describe_array
from batchwell.formats.hdf5.storage.external_files import ExternalFiles
from batchwell.formats.hdf5.storage.filters import filters_of, require_in_library
from batchwell.formats.hdf5.storage.h5py_reader import library_dtype, read_whole
from batchwell.formats.hdf5.storage.handles import Hdf5File, reporting
from batchwell.formats.hdf5.storage.heap import Heap
from batchwell.io.context import ReadContext
from batchwell.io.store import File, FileSet

__all__ = ["RecordIndexer", "record_column"]


def _path(paths: TextColumn, row: int) -> bytes:
    return paths.at(row).encode("utf-8", "surrogateescape")


class _RecordColumn(Column):
    """The items of each record, as they are stored. Without `raw`, every record is read through h5py."""

    def __init__(
        self,
        file: Hdf5File,
        raw: File | None,
        index: Mapping[str, Array],
        paths: TextColumn,
        element: Element,
        storage: Storage,
    ) -> None:
        self._file, self._paths, self._element, self._storage = file, paths, element, storage
        self._raw = None if raw is None else FileSet([raw])
        self._stamps, self._shapes = index["files"].tolist(), index["shapes"]
        stored = library_dtype(element) if raw is None or element.stored is None else element.stored
        self._dtype = item_form(element, stored)[0]
        first, alike = self._shapes[0].tolist(), (self._shapes == self._shapes[0]).all(axis=0)
        shape = tuple(size if same else None for size, same in zip(first, alike, strict=True))
        self.field = Field(self._dtype.newbyteorder("="), shape)
        self._shape = None if None in shape else tuple(first)
        self._counts = self._shapes.prod(axis=1)
        self._values = self._chunks = self._chunked = None
        if "values" in index:
            self._values = index["values"].view(self._dtype).reshape(len(paths), *first).astype(self.field.dtype)
            return
        self._offsets = np.full(len(paths), ODD) if raw is None else index["offsets"]
        self._all_contiguous = bool((self._offsets >= 0).all())
        if self._raw is not None and "chunked" in index:
            self._chunked = index["chunked"]
            self._chunks = ChunkReader(
                self._raw, index["table"], index["layouts"], index["steps"], -1, self._dtype.itemsize
            )

    def __len__(self) -> int:
        return len(self._paths)

    def read_rows(self, rows: Rows, context: ReadContext) -> Values:
        if self._values is not None:
            return pick(self._values, rows, context)
        counts = self._counts[rows] if self._shape is None else np.full(len(rows), self._counts[0])
        total = int(counts.sum()) if self._shape is None else len(rows) * math.prod(self._shape)
        out = context.empty((total,), self._dtype)
        if self._all_contiguous and self._raw is not None:
            self._raw.read_ranges(self._offsets[rows], counts * self._dtype.itemsize, as_bytes(out), context)
        else:
            self._read_mixed(rows, counts, out, context)
        out = made_native(out)
        if self._shape is not None:
            return out.reshape(len(rows), *self._shape)
        spans = zip(counts.tolist(), counts.cumsum().tolist(), self._shapes[rows].tolist(), strict=True)
        return [out[stop - count : stop].reshape(shape) for count, stop, shape in spans]

    def _read_mixed(self, rows: Rows, counts: Rows, out: Array, context: ReadContext) -> None:
        offsets, starts = self._offsets[rows], counts.cumsum() - counts
        if (chosen := offsets == CHUNKED).any():
            self._read_chunked(rows[chosen], starts[chosen] * self._dtype.itemsize, out, context)
        if (chosen := offsets >= 0).any() and self._raw is not None:
            packed = np.empty(int(counts[chosen].sum()), self._dtype)
            self._raw.read_ranges(offsets[chosen], counts[chosen] * self._dtype.itemsize, as_bytes(packed), context)
            for start, piece in zip(starts[chosen], np.split(packed, counts[chosen].cumsum()[:-1]), strict=True):
                out[start : start + len(piece)] = piece
        for place in np.flatnonzero(offsets == ODD).tolist():
            out[starts[place] : starts[place] + counts[place]] = self._read_odd(int(rows[place]), context)

    def _read_chunked(self, rows: Rows, starts: Rows, out: Array, context: ReadContext) -> None:
        assert self._chunks is not None
        assert self._chunked is not None
        from batchwell.codecs.chunk_kernels import plan_wholes

        first_keys, counts, layouts = self._chunked[rows].T.copy()
        runs, picks = plan_wholes(first_keys, counts, layouts, starts)
        self._chunks.fill(out, runs, picks, context, lambda byte: self.locate(int(rows[starts == byte][0])))

    def _read_odd(self, row: int, context: ReadContext) -> Array:
        where, outside = self.locate(row), ExternalFiles()
        with context.decoding(), self._file.array(_path(self._paths, row), where, keep=False) as array:
            outside.survey(where, array)
            require_in_library(where, list(outside.filters))
            element = describe_array(array)
            dtype, inner = item_form(element, library_dtype(element))
            shape = self._shapes[row if self._shape is None else 0].tolist()
            if meaning(element) != meaning(self._element) or [*(array.shape or ()), *inner] != shape:
                raise DataError(f"{where}: the record was changed after the file was opened. Open it again.")
            values = read_whole(array, element).reshape(-1)
            del array
        context.bytes_read += values.nbytes
        return values.view(dtype) if element.kind in (Kind.FIXED_TEXT, Kind.OPAQUE) else values

    def row_bytes(self) -> int:
        return int(self._counts.mean() * self._dtype.itemsize)

    def storage(self) -> Storage:
        return self._storage

    def fingerprint(self) -> str:
        return digest(self._file.fingerprint(), self._paths.fingerprint())

    def cache_key(self) -> str:
        return digest(self._file.cache_key(), self._paths.fingerprint(), *self._stamps)

    def paths(self) -> list[str]:
        return self._file.paths()

    def locate(self, row: int) -> str:
        return f"{self._file.name}, {self._paths.at(row)} (row {row})"

    def close(self) -> None:
        self._file.close()


def _check(raw: File, root: h5py.File, index: Mapping[str, Array], paths: TextColumn) -> None:
    """Compare a contiguous record and a chunked one with h5py."""
    offsets = index["offsets"]
    for row in [*np.flatnonzero(offsets > 0)[:1], *np.flatnonzero(offsets == CHUNKED)[:1]]:
        array = h5py.h5d.open(root.id, _path(paths, row))
        element, creation = describe_array(array), array.get_create_plist()
        assert element.stored is not None
        if offsets[row] > 0 and array.shape:
            Check(raw, array, element, element.stored).contiguous(int(offsets[row]))
        elif offsets[row] == CHUNKED and "chunked" in index:
            first_key, count, _ = index["chunked"][row]
            table = index["table"][first_key : first_key + count].copy()
            table[:, KEY] -= first_key
            Check(raw, array, element, element.stored).chunked(table, creation.get_chunk(), filters_of(creation), 0)


def _direct(
    file: Hdf5File, root: h5py.File, index: Mapping[str, Array], paths: TextColumn, first: Any, element: Element
) -> File:
    if file.raw is None:
        raise NeedsH5py(NOT_ON_DISK)
    if first.fileno != root.id.fileno:
        raise NeedsH5py("the records are in other files")
    # h5py gives objects where the direct path gives heap references, so the two do not mix.
    if element.stored is None or (element.on_heap and (index["offsets"] == ODD).any()):
        raise NeedsH5py(str(index["reason"]) or "HDF5 must convert its type")
    if element.on_heap and element.kind is Kind.COMPOUND:
        raise NeedsH5py("its rows hold Python objects")
    _check(file.raw, root, index, paths)
    return file.raw


def record_column(file: Hdf5File, index: Mapping[str, Array], paths: TextColumn) -> Column:
    """Row `i` is the array at the absolute path `paths.at(i)`. `index` is what `RecordIndexer` made of those arrays."""
    with file.opened() as root, reporting(f"{file.name}, {paths.at(0)}"):
        first = h5py.h5d.open(root.id, _path(paths, 0))
        element, storage = describe_array(first), storage_of(first.get_create_plist())
        raw, reason = None, str(index["reason"]) or None
        try:
            raw = _direct(file, root, index, paths, first, element)
        except NeedsH5py as aside:
            reason = str(aside)
        kept = "values" in index
        storage = dataclasses.replace(storage, layout="records", fallback=None if kept else reason, in_memory=kept)
        heap = Heap(raw, root.id) if raw and element.on_heap else None
        return sample_column(_RecordColumn(file, raw, index, paths, element, storage), element, heap)
