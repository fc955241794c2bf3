"""Reads one array or attribute of every record group as a column, from the index that `record_index` made."""

from __future__ import annotations

import copy
import dataclasses
import functools
import math
from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import Any, cast

import h5py
import numpy as np

from batchwell._native.arrays import Array, Rows, Values, as_bytes, made_native
from batchwell._native.buffers import split_rows
from batchwell._native.hashing import digest
from batchwell.codecs.chunk_tables import KEY
from batchwell.codecs.chunks import ChunkReader
from batchwell.dataset.column import (
    MOST_SAMPLE_BYTES,
    Column,
    FileColumn,
    Layout,
    Read,
    Region,
    Storage,
    joined_if_alike,
    too_large,
)
from batchwell.dataset.field import Field, pick, shared_shape
from batchwell.dataset.memory import TextColumn, memory_column
from batchwell.dataset.views import ConcatColumn, by_number
from batchwell.errors import DataError
from batchwell.formats.columns.json_arrays import unpack_json
from batchwell.formats.hdf5.chunk_listing import NeedsH5py
from batchwell.formats.hdf5.columns import NOT_ON_DISK, storage_of
from batchwell.formats.hdf5.element_columns import sample_column
from batchwell.formats.hdf5.elements import Element, ElementKind, describe_array
from batchwell.formats.hdf5.external_files import ExternalFiles
from batchwell.formats.hdf5.files import Hdf5File, bytes_of, reporting
from batchwell.formats.hdf5.filters import filters_of, require_in_library
from batchwell.formats.hdf5.h5py_reader import gaps_of, library_dtype, read_box, read_whole
from batchwell.formats.hdf5.heap import Heap
from batchwell.formats.hdf5.record_index import BY_H5PY, CHUNKED, item_form, meaning
from batchwell.formats.hdf5.spot_check import SpotCheck
from batchwell.formats.layout.absent import Gaps
from batchwell.io.context import ReadContext
from batchwell.io.store import File, FileSet, Range

# Where records differ in their chunks, a tile spans this many of the largest, so that few chunks lie in two.
_UNEVEN_CHUNKS = 4


class _RecordColumn(FileColumn):
    """The items of each record, as they are stored. Without `raw`, every record is read through h5py."""

    gaps: Gaps | None = None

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
        self.raw_files = None if raw is None else FileSet([raw])
        self._joined: ConcatColumn | None = None  # After a merge, it has a part for each of `raw_files`.
        self._stamps = index["files"].tolist()
        self.shapes = index["shapes"]
        self._unwritten = index["unwritten"]
        stored = library_dtype(element) if raw is None or element.stored is None else element.stored
        self._dtype = item_form(element, stored)[0]
        first = self.shapes[0].tolist()
        alike = (self.shapes == self.shapes[0]).all(axis=0)
        shape = tuple(size if same else None for size, same in zip(first, alike, strict=True))
        super().__init__(file, Field(self._dtype.newbyteorder("="), shape), len(paths), paths.fingerprint())
        self._shape = None if None in shape else tuple(first)
        self._counts = self.shapes.prod(axis=1)
        self.held_values = self._chunks = self._chunked = None
        if "values" in index:
            self.held_values = index["values"].view(self._dtype).reshape(len(paths), *first).astype(self.field.dtype)
            return
        self.offsets = np.full(len(paths), BY_H5PY) if raw is None else index["offsets"]
        self._all_contiguous = bool((self.offsets >= 0).all())
        if self.raw_files is not None and "chunked" in index:
            self._chunked = index["chunked"]
            self._chunks = ChunkReader(
                self.raw_files, index["table"], index["layouts"], index["codecs"], -1, self._dtype.itemsize
            )

    def read_rows(self, rows: Rows, context: ReadContext) -> Values:
        if self.held_values is not None:
            return pick(self.held_values, rows, context)
        counts = self._counts[rows] if self._shape is None else np.full(len(rows), self._counts[0])
        if self._shape is None and (size := int(counts.max()) * self._dtype.itemsize) > MOST_SAMPLE_BYTES:
            raise too_large(self.locate(int(rows[counts.argmax()])), size)
        total = int(counts.sum()) if self._shape is None else len(rows) * math.prod(self._shape)
        out = context.empty((total,), self._dtype)
        if self._all_contiguous and self.raw_files is not None:
            sizes = counts * self._dtype.itemsize
            self.raw_files.read_ranges(self.offsets[rows], sizes, as_bytes(out), context, self._owners(rows))
        else:
            self._read_mixed(rows, counts, out, context)
        out = made_native(out)
        if self._shape is not None:
            return out.reshape(len(rows), *self._shape)
        spans = zip(counts.tolist(), counts.cumsum().tolist(), self.shapes[rows].tolist(), strict=True)
        return [out[stop - count : stop].reshape(shape) for count, stop, shape in spans]

    def byte_ranges(self, rows: Rows) -> Iterator[Range]:
        from batchwell.codecs.chunk_kernels import plan_wholes

        if self.held_values is not None or self.raw_files is None:
            return
        plain, chunked = rows[self.offsets[rows] >= 0], rows[self.offsets[rows] == CHUNKED]
        counts = self._counts[plain if self._shape is None else np.zeros_like(plain)]
        yield from self.raw_files.byte_ranges(self.offsets[plain], counts * self._dtype.itemsize)
        if len(chunked) and self._chunks and self._chunked is not None:
            first_keys, counts, layouts = self._chunked[chunked].T.copy()
            yield from self._chunks.ranges(plan_wholes(first_keys, counts, layouts, np.zeros_like(chunked))[0])

    def _owners(self, rows: Rows) -> Rows | None:
        return None if self._joined is None else split_rows(self._joined.starts, rows, self._joined.starts[:-1])[0]

    def read_region(self, rows: Rows, context: ReadContext, region: Region) -> Values:
        if self.held_values is not None:
            return super().read_region(rows, context, region)
        shapes = self.shapes if self._shape is not None else self.shapes[rows]
        if self.raw_files is not None and (self.offsets[rows] >= 0).all():
            return region.fetch(self.raw_files, self._owners(rows), self.offsets[rows], shapes, self._dtype, context)
        region.check_each(shapes)
        boxes: list[Any] = [None] * len(rows)
        for row, places in by_number(rows):
            row_region = region.at(places)
            if self.offsets[row] == CHUNKED:
                row_boxes = self._chunked_boxes(row, row_region, context)
            elif self.offsets[row] == BY_H5PY:
                row_boxes = [
                    self._read_by_h5py(row, context, corner, row_region.shape) for corner in row_region.corners.tolist()
                ]
            else:
                row_boxes = self.read_region(rows[places], context, row_region)
            if len(places) == len(rows) and isinstance(row_boxes, np.ndarray):
                return row_boxes
            for place, box in zip(places.tolist(), row_boxes, strict=True):
                boxes[place] = box.astype(self.field.dtype, copy=False)
        return joined_if_alike(boxes)

    def _chunked_boxes(self, row: int, region: Region, context: ReadContext) -> Values:
        assert self._chunks is not None
        assert self._chunked is not None
        where, count = self.locate(row), len(region.corners)
        first_key, chunk_count, layout = self._chunked[row].tolist()
        grid_of_row = functools.partial(self._chunks.grid_at, first_key, chunk_count, layout, self._dtype)
        if len(region.shape) > 1 and (whole := grid_of_row(as_one_row=True)).reads_boxes(len(region.shape)):
            return whole.read_boxes(
                np.zeros(count, np.int64), 1, region.corners, region.shape, context, lambda _: where
            )[:, 0]
        steps = np.add.outer(region.corners[:, 0], np.arange(region.shape[0]))
        values = grid_of_row(as_one_row=False).read(
            steps.ravel(), context, lambda place: f"{where}, step {steps.flat[place]}"
        )
        values = values.reshape(*steps.shape, *values.shape[1:])
        corners = np.column_stack([np.zeros(count, np.int64), region.corners[:, 1:]])
        return values if len(region.shape) == 1 else Region(corners, region.shape).crop(values)

    def sizes_on_axis(self, axis: int) -> Rows:
        return np.broadcast_to(self.shapes[:, axis], len(self))

    def stored_layout(self) -> Layout:
        if self._chunks is None:
            return Layout(self._storage.chunks or (), False)
        chunks = self._chunks.layouts[:, -self.shapes.shape[1] :]
        most = chunks.max(axis=0)
        return Layout(tuple(np.where(chunks.min(axis=0) == most, most, most * _UNEVEN_CHUNKS).tolist()), False)

    def merge_key(self) -> Hashable | None:
        if self.held_values is not None:
            return _RecordColumn, self.field.dtype, self.field.shape
        if not (self.raw_files and self._all_contiguous):
            return None
        return _RecordColumn, self.raw_files[0].store, self._dtype, len(self.field.shape)

    def merge(self, parts: Sequence[Column]) -> Read:
        columns = cast("Sequence[_RecordColumn]", parts)
        merged: _RecordColumn = copy.copy(self)
        if self.held_values is not None:
            merged.held_values = np.concatenate([part.held_values for part in columns if part.held_values is not None])
            return merged.read
        merged.raw_files = FileSet(file for part in columns for file in part.raw_files or ())
        merged._joined = ConcatColumn(parts, self.field)
        merged.offsets = np.concatenate([part.offsets for part in columns])
        shape = shared_shape(part.field.shape for part in columns)
        if None in shape:
            merged.field = Field(self.field.dtype, shape)
            merged._shape = None
            merged.fixed_bytes = 0
            merged.shapes = np.concatenate([np.broadcast_to(part.shapes, (len(part), len(shape))) for part in columns])
            merged._counts = merged.shapes.prod(axis=1)
        return merged.read

    def _read_mixed(self, rows: Rows, counts: Rows, out: Array, context: ReadContext) -> None:
        offsets, starts = self.offsets[rows], counts.cumsum() - counts
        if (chosen := offsets == CHUNKED).any():
            self._read_chunked(rows[chosen], starts[chosen] * self._dtype.itemsize, out, context)
        if (chosen := offsets >= 0).any() and self.raw_files is not None:
            packed = np.empty(int(counts[chosen].sum()), self._dtype)
            self.raw_files.read_ranges(
                offsets[chosen], counts[chosen] * self._dtype.itemsize, as_bytes(packed), context
            )
            for start, piece in zip(starts[chosen], np.split(packed, counts[chosen].cumsum()[:-1]), strict=True):
                out[start : start + len(piece)] = piece
        for place in np.flatnonzero((offsets == BY_H5PY) & (counts > 0)).tolist():
            out[starts[place] : starts[place] + counts[place]] = self._read_by_h5py(int(rows[place]), context).ravel()

    def _read_chunked(self, rows: Rows, starts: Rows, out: Array, context: ReadContext) -> None:
        assert self._chunks is not None
        assert self._chunked is not None
        from batchwell.codecs.chunk_kernels import plan_wholes

        first_keys, counts, layouts = self._chunked[rows].T.copy()
        runs, picks = plan_wholes(first_keys, counts, layouts, starts)
        self._chunks.fill(out, runs, picks, context, lambda byte: self.locate(int(rows[starts == byte][0])))

    def _read_by_h5py(
        self, row: int, context: ReadContext, corner: Sequence[int] = (), box: Sequence[int] = ()
    ) -> Array:
        """Read a record, or the `box` at `corner` on its leading axes."""
        where, external = self.locate(row), ExternalFiles()
        with context.decoding(), self._file.array(bytes_of(self._paths.at(row)), where, keep=False) as array:
            external.survey(where, array)
            require_in_library(where, external.filters)
            element = describe_array(array)
            dtype, inner = item_form(element, library_dtype(element))
            shape = self.shapes[row if self._shape is None else 0].tolist()
            if meaning(element) != meaning(self._element) or [*(array.shape or ()), *inner] != shape:
                raise DataError(f"{where}: the record was changed after the file was opened. Open it again.")
            rank, whole_axes = array.rank, shape[len(box) :]
            corner, box = [*corner, *[0] * len(whole_axes)], [*box, *whole_axes]
            values = read_box(array, element, corner[:rank], box[:rank]) if rank else read_whole(array, element)
            del array
        context.bytes_read += values.nbytes
        if element.kind in (ElementKind.FIXED_TEXT, ElementKind.OPAQUE):
            values = values.reshape(-1).view(dtype).reshape(*box[:rank], *inner)
        cuts = [slice(start, start + size) for start, size in zip(corner[rank:], box[rank:], strict=True)]
        return values[(slice(None),) * rank + tuple(cuts)] if cuts else values

    def unwritten_rows(self, rows: Rows) -> Array | None:
        return np.isin(rows, self._unwritten) if len(self._unwritten) else None

    def row_bytes(self) -> int:
        return int(self._counts.mean() * self._dtype.itemsize)

    def storage(self) -> Storage:
        return self._storage

    def cache_key(self) -> str:
        return digest(super().cache_key(), *self._stamps)

    def locate(self, row: int) -> str:
        return self._joined.locate(row) if self._joined else f"{self._file.name}, {self._paths.at(row)} (row {row})"


def _spot_check(raw: File, root: h5py.File, index: Mapping[str, Array], paths: TextColumn) -> None:
    """Compare a contiguous record and a chunked one with h5py."""
    offsets = index["offsets"]
    for row in [*np.flatnonzero(offsets > 0)[:1], *np.flatnonzero(offsets == CHUNKED)[:1]]:
        array = h5py.h5d.open(root.id, bytes_of(paths.at(row)))
        element = describe_array(array)
        creation = array.get_create_plist()
        assert element.stored is not None
        if offsets[row] > 0 and array.shape:
            SpotCheck(raw, array, element, element.stored).contiguous(int(offsets[row]))
        elif offsets[row] == CHUNKED and "chunked" in index:
            first_key, count, _ = index["chunked"][row]
            table = index["table"][first_key : first_key + count].copy()
            table[:, KEY] -= first_key
            SpotCheck(raw, array, element, element.stored).chunked(table, creation.get_chunk(), filters_of(creation), 0)


def _direct_file(
    file: Hdf5File,
    root: h5py.File,
    index: Mapping[str, Array],
    paths: TextColumn,
    first: h5py.h5d.DatasetID,
    element: Element,
) -> File:
    """Return the file's bytes if the records can be read from them, or raise NeedsH5py."""
    if file.raw is None:
        raise NeedsH5py(NOT_ON_DISK)
    if first.fileno != root.id.fileno:
        raise NeedsH5py("the records are in other files")
    # h5py gives objects where the direct path gives heap references, so the two do not mix.
    if element.stored is None or (element.on_heap and (index["offsets"] == BY_H5PY).any()):
        raise NeedsH5py(str(index["reason"]) or "HDF5 must convert its type")
    if element.on_heap and element.kind is ElementKind.COMPOUND:
        raise NeedsH5py("its rows hold Python objects")
    _spot_check(file.raw, root, index, paths)
    return file.raw


def record_column(file: Hdf5File, index: Mapping[str, Array], paths: TextColumn) -> Column:
    """Return the column whose row `i` is the array at the absolute path `paths.at(i)`, from those arrays' index."""
    model_path = paths.at(int(index["model"]))
    with file.opened() as root, reporting(f"{file.name}, {model_path}"):
        first = h5py.h5d.open(root.id, bytes_of(model_path))
        element = describe_array(first)
        storage = storage_of(first.get_create_plist())
        raw, reason = None, str(index["reason"]) or None
        try:
            raw = _direct_file(file, root, index, paths, first, element)
        except NeedsH5py as error:
            reason = str(error)
        is_in_index = "values" in index
        storage = dataclasses.replace(
            storage, layout="records", fallback=None if is_in_index else reason, in_memory=is_in_index
        )
        heap = Heap.of(raw, root.id) if raw and element.on_heap else None
        column = _RecordColumn(file, raw, index, paths, element, storage)
        if len(index["unwritten"]):
            column.gaps = gaps_of(first.get_create_plist())
        return sample_column(column, element, heap)


def attribute_column(name: str, index: dict[str, Array]) -> Column:
    """Return the values that an `AttributeIndexer` collected, as a column in memory."""
    if "text" in index:
        texts = unpack_json(index["text"])
        if isinstance(texts[0], str):
            return TextColumn(texts)
        return memory_column(name, [np.array(text, str) for text in texts])
    flat, shapes = index["flat"], index["shapes"]
    if (shapes == shapes[0]).all():
        return memory_column(name, flat.reshape(len(shapes), *shapes[0]))
    pieces = np.split(flat, np.cumsum(shapes.prod(axis=1))[:-1])
    return memory_column(name, [piece.reshape(shape) for piece, shape in zip(pieces, shapes, strict=True)])
