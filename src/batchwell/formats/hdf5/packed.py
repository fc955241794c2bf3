"""Reads the fields of a packed file as they were written, from the sources of Fuel's layout and their descriptions."""

from __future__ import annotations

import dataclasses
import functools
import json
import math
from collections.abc import Iterator, Mapping
from typing import Any, cast

import h5py
import numpy as np

from batchwell._native.arrays import Array, Rows, Values
from batchwell._native.hashing import digest
from batchwell.dataset.column import Column, Layout, Region, Wrapper
from batchwell.dataset.field import Field, fits, is_text, shared_shape
from batchwell.dataset.lineage import StoredGroups
from batchwell.dataset.memory import MemoryColumn
from batchwell.dataset.rows import rows_of_runs
from batchwell.dataset.table import Table
from batchwell.dataset.views import ConcatColumn, Conversion, RowView, with_field, with_meaning
from batchwell.errors import DataError
from batchwell.formats.api import MediaOptions, Request
from batchwell.formats.columns.media import media_column
from batchwell.formats.hdf5.columns import array_column
from batchwell.formats.hdf5.conventions import row_scale, with_images
from batchwell.formats.hdf5.elements import describe_array
from batchwell.formats.hdf5.files import Hdf5File, attribute, find, text_of
from batchwell.formats.hdf5.heap import Heap, HeapReader
from batchwell.formats.hdf5.packed_format import (
    ARRAY_FOLLOWS,
    ESCAPE,
    FIELDS_ATTRIBUTE,
    GROUPS_ATTRIBUTE,
    TIMES_ATTRIBUTE,
    WRITE_AGAIN,
    PackedField,
    PackedImages,
    as_bytes_field,
    large_path,
    matrix_path,
)
from batchwell.formats.hdf5.packed_matrices import packed_matrix
from batchwell.io.context import ReadContext
from batchwell.io.store import FileSet


def with_groups(where: str, root: h5py.File, tables: Mapping[str, Table], lengths: list[int]) -> dict[str, Table]:
    """Return the splits with what the file records of rows that share data. `lengths` has the rows in each."""
    path = attribute(root, GROUPS_ATTRIBUTE)
    if path is None:
        return dict(tables)
    array = find(root, (text_of(path),))
    is_array = isinstance(array, h5py.Dataset) and array.shape == (sum(lengths), 3) and array.dtype == np.int64
    if not is_array or array.id.get_storage_size() != array.nbytes:
        raise DataError(f"{where}: {GROUPS_ATTRIBUTE} does not name an array of 3 numbers for each row. {WRITE_AGAIN}")
    parts = np.split(array[()], np.cumsum(lengths)[:-1])
    return {
        split: dataclasses.replace(table, lineage=StoredGroups(where, part[:, 0], part[:, 1]), identities=part[:, 2])
        for (split, table), part in zip(tables.items(), parts, strict=True)
    }


def with_times(where: str, root: h5py.File, tables: Mapping[str, Table], lengths: list[int]) -> dict[str, Table]:
    """Return the splits with the time of each row, if the file records it. `lengths` has the rows in each."""
    path = attribute(root, TIMES_ATTRIBUTE)
    if path is None:
        return dict(tables)
    array = find(root, (text_of(path),))
    is_array = isinstance(array, h5py.Dataset) and array.shape == (sum(lengths),) and array.dtype == np.int64
    dtype = text_of(attribute(array, "dtype") or "") if is_array else ""
    if dtype not in ("<M8[ns]", "<m8[ms]") or array.id.get_storage_size() != array.nbytes:
        raise DataError(f"{where}: {TIMES_ATTRIBUTE} does not name an array of a time for each row. {WRITE_AGAIN}")
    meaning = {"name": text_of(attribute(array, "name") or "time")}
    parts = np.split(array[()].view(dtype), np.cumsum(lengths)[:-1])
    return {
        split: dataclasses.replace(table, times=with_meaning(MemoryColumn(part, Field(part.dtype, ())), meaning))
        for (split, table), part in zip(tables.items(), parts, strict=True)
    }


def _is_text_of_rank(value: object, rank: int) -> bool:
    if rank == 0:
        return isinstance(value, str)
    return isinstance(value, list) and all(_is_text_of_rank(item, rank - 1) for item in value)


class _Unescaped(Conversion):
    """Text that was stored as JSON, restored."""

    def _restore(self, stored: str | list[Any]) -> object:
        if isinstance(stored, list):
            return list(map(self._restore, stored))
        return json.loads(stored.removeprefix(ESCAPE)) if stored.startswith(ESCAPE) else stored

    def read_rows(self, rows: Rows, context: ReadContext) -> Values:
        samples = []
        for row, stored in zip(rows.tolist(), self.base.read(rows, context), strict=True):
            try:
                samples.append(self._restore(stored))
            except (ValueError, RecursionError):
                samples.append(None)
            if not _is_text_of_rank(samples[-1], len(self.field.shape)):
                raise DataError(f"{self.locate(row)}: the escaped text cannot be read. {WRITE_AGAIN}")
        return samples


def _unflatten(flat: Array, numbers: Iterator[int], rank: int) -> tuple[object, Array]:
    """Return the next list or array that `numbers` describes, and the values left over."""
    count = next(numbers)
    if count == ARRAY_FOLLOWS:
        shape = [next(numbers) for _ in range(rank)]
        if min(shape, default=0) < 0:
            raise ValueError
        return flat[: math.prod(shape)].reshape(shape), flat[math.prod(shape) :]
    if count < 0 or rank == 0:
        raise ValueError
    items = []
    for _ in range(count):
        item, flat = _unflatten(flat, numbers, rank - 1)
        items.append(item)
    return items, flat


class _InPlace(Wrapper):
    """Samples of varying shape, read as ranges of the file so that a region costs only its own bytes.

    A sample's offset is found in HDF5's heap when its collection is first read, and cached. Whatever is amiss is left
    to `base`, whose errors name the row.
    """

    def __init__(self, base: Column, field: Field, references: Column, heap: Heap) -> None:
        super().__init__(base, field)
        self._references = references
        self._heap = HeapReader([heap])
        self._files = FileSet([heap.file])
        self._shapes = np.column_stack([cast(Rows, base.sizes_on_axis(axis)) for axis in range(len(field.shape))])
        self._offsets = np.full(len(base), -1)
        self._is_remote = base.is_remote()

    @functools.cached_property
    def _by_collection(self) -> tuple[Array, Rows, Rows]:
        """Each row's heap reference, the rows in the order of their collections, and those collections."""
        references = np.asarray(self._references.read(np.arange(len(self)), ReadContext()))
        order = np.argsort(references["collection"], kind="stable")
        return references, order, references["collection"][order]

    def _find(self, rows: Rows) -> Rows | None:
        """Return the byte at which each sample starts, or None if the file is damaged there."""
        unknown = rows[self._offsets[rows] < 0]
        if len(unknown):
            references, order, collections = self._by_collection
            wanted = np.unique(references["collection"][unknown])
            firsts = np.searchsorted(collections, wanted)
            stops = np.searchsorted(collections, wanted, side="right")
            neighbours = order[rows_of_runs(firsts, stops - firsts)]
            shapes = self._shapes[neighbours]
            if shapes.min() < 0 or (shapes.prod(axis=1, dtype=float) != references["length"][neighbours]).any():
                return None
            try:
                self._offsets[neighbours] = self._heap.offsets(references[neighbours], self.field.dtype.itemsize)
            except DataError:
                return None
        return self._offsets[rows]

    def read_rows(self, rows: Rows, context: ReadContext) -> Values:
        # At a URL, the request that finds a small sample brings it too.
        if self._is_remote or (offsets := self._find(rows)) is None:
            return list(self.base.read(rows, context))
        shapes, dtype = self._shapes[rows], self.field.dtype
        sizes = shapes.prod(axis=1) * dtype.itemsize
        data = context.empty((int(sizes.sum()),), np.uint8)
        self._files.read_ranges(offsets, sizes, data, context)
        starts = (np.cumsum(sizes) - sizes).tolist()
        return [np.ndarray(shape, dtype, data, start) for shape, start in zip(shapes.tolist(), starts, strict=True)]

    def read_region(self, rows: Rows, context: ReadContext, region: Region) -> Values:
        if (offsets := self._find(rows)) is None:
            return super().read_region(rows, context, region)
        return region.fetch(self._files, None, offsets, self._shapes[rows], self.field.dtype, context)

    def sizes_on_axis(self, axis: int) -> Rows:
        return self._shapes[:, axis]

    def stored_layout(self) -> Layout:
        return Layout((), False)


class _FromBytes(Conversion):
    """Elements of a type that HDF5 lacks, from their bytes along a last axis."""

    def _restore(self, stored: Values) -> Any:
        if isinstance(stored, list):
            return list(map(self._restore, stored))
        return stored.view(self.field.dtype)[..., 0]

    def read_rows(self, rows: Rows, context: ReadContext) -> Any:
        return self._restore(self.base.read(rows, context))

    def read_region(self, rows: Rows, context: ReadContext, region: Region) -> Any:
        return self._restore(self.base.read(rows, context, region))


class _Varying(Wrapper):
    """Samples as a list, even if their shapes happen to agree. A row with a `nesting` is lists of arrays."""

    def __init__(self, base: Column, field: Field, nesting: Column | None) -> None:
        super().__init__(base, field)
        self._nesting = nesting

    def _sample(self, row: int, values: Array, nesting: list[int]) -> object:
        if not nesting and fits(values.shape, self.field):
            return values
        numbers = iter(nesting)
        try:
            sample, rest = _unflatten(values.reshape(-1), numbers, len(self.field.shape))
            if not rest.size and next(numbers, None) is None:
                return sample
        except (ValueError, StopIteration):
            pass
        raise DataError(f"{self.locate(row)}: the sample does not have its recorded shape. {WRITE_AGAIN}")

    def read_rows(self, rows: Rows, context: ReadContext) -> Values:
        nestings = (
            [nesting.tolist() for nesting in self._nesting.read(rows, context)] if self._nesting else [[]] * len(rows)
        )
        return list(map(self._sample, rows.tolist(), self.base.read(rows, context), nestings))

    def sizes_on_axis(self, axis: int) -> Rows | None:
        is_as_stored = self._nesting is None and len(self.base.field.shape) == len(self.field.shape)
        return self.base.sizes_on_axis(axis) if is_as_stored else Column.sizes_on_axis(self, axis)

    def cache_key(self) -> str:
        return digest(super().cache_key(), self._nesting.cache_key() if self._nesting else "")


def _images(files: Column, described: PackedField, stored: PackedImages, request: Request[MediaOptions]) -> Column:
    """Decode `files` with the options that they were written with, unless `request` gives others."""
    from batchwell.codecs.decoding import MAX_PIXELS
    from batchwell.formats.columns.images import image_column

    name = described.name
    kind = described.kind or "image"
    # A file may not lift the limit that guards against it.
    options: dict[str, object] = {"exif": stored.exif, "max_pixels": min(stored.max_pixels, MAX_PIXELS)}
    if not stored.convert:
        options["mode"] = "unchanged"
    defaults = {option: value for option, value in options.items() if getattr(request.options, option) is None}
    with_defaults = dataclasses.replace(request.with_options(**defaults), kinds={name: kind, **request.kinds})
    now_unchanged = stored.convert and (
        with_defaults.options.mode == "unchanged" or with_defaults.kinds[name] == "mask"
    )
    declared = None if now_unchanged or stored.without_mode else Field(np.dtype(stored.dtype), described.shape)
    column = image_column(files, with_defaults, name, field=declared)
    if column.field.shape != described.shape or not column.encoded:
        return column
    return with_field(column, dataclasses.replace(column.field, axes=described.axes, classes=described.classes))


def _with_large(file: Hdf5File, array: h5py.Dataset, column: Column, rows: tuple[int, ...]) -> Column | None:
    """Return `column` with its large `rows` read from their own arrays, or None if those do not fit."""
    arrays = [find(array.file, (large_path(text_of(array.name)[1:], row),)) for row in rows]
    if not all(isinstance(large, h5py.Dataset) for large in arrays) or not 0 <= min(rows) <= max(rows) < len(column):
        return None
    parts = [array_column(file, large) for large in arrays]
    if not all(len(part) == 1 and part.field.dtype == column.field.dtype for part in parts):
        return None
    places = np.arange(len(column))
    places[list(rows)] = len(column) + np.arange(len(rows))
    field = dataclasses.replace(column.field, shape=shared_shape([part.field.shape for part in (column, *parts)]))
    # A split takes its rows from below a bare view.
    return Wrapper(RowView(ConcatColumn([column, *parts], field), places, field), field)


def _varying(
    file: Hdf5File, array: h5py.Dataset, column: Column, field: Field, large: tuple[int, ...]
) -> Column | None:
    """Return the samples of a source whose shapes vary, or None if its parts do not agree."""
    scale = row_scale(array, "nesting")
    nesting = None if scale is None else array_column(file, scale)
    if nesting is not None and (nesting.field != Field(np.dtype(np.int64), (None,)) or len(nesting) != len(column)):
        return None
    item = describe_array(array.id).item
    has_references = row_scale(array, "shapes") is not None and file.holder(array) is file and array.ndim == 1
    is_plain = nesting is None and item is not None and item.stored == field.dtype
    if file.raw and has_references and is_plain and shared_shape([column.field.shape, field.shape]) == field.shape:
        references = cast(Wrapper, array_column(file, array)).base
        if not references.field.dtype.hasobject:
            column = _InPlace(column, field, references, Heap.of(file.raw, h5py.h5i.get_file_id(array.id)))
    whole = _with_large(file, array, column, large) if large else column
    if whole is None or (isinstance(column, _InPlace) and whole.field == field):
        return whole
    return _Varying(whole, field, nesting)


def _as_written(
    file: Hdf5File, array: h5py.Dataset, column: Column, described: PackedField, request: Request[MediaOptions]
) -> Column | None:
    """Return the field that `described` tells of, or None if the stored `column` does not fit that."""
    stored, shape = column.field, described.shape
    field = Field(
        stored.dtype,
        shape,
        axes=described.axes,
        kind=described.kind,
        classes=described.classes,
        flip_idx=described.flip_idx,
        columns=described.columns,
        rate=described.rate,
    )
    varies = None in shape
    if described.sparse:
        matrix = packed_matrix(file, array.file, matrix_path(text_of(array.name)[1:]))
        expected = (len(column), field.dtype, shape)
        if matrix is None or (len(matrix), matrix.field.dtype, matrix.field.shape) != expected:
            return None
        return with_field(matrix, field)
    if described.encoded:
        if stored.dtype != np.uint8 or stored.shape != (None,):
            return None
        if isinstance(described.encoded, PackedImages):
            return _images(column, described, described.encoded, request)
        at_rate = request.with_options(fps=request.options.fps or described.encoded.fps)
        return media_column(column, at_rate, described.name, "video")
    if is_text(stored):
        if stored.shape != (() if varies else shape):
            return None
        return _Unescaped(column, field) if described.escaped or varies else with_field(column, field)
    if described.dtype is not None:
        field = dataclasses.replace(field, dtype=np.lib.format.descr_to_dtype(described.dtype))
    form = field if described.dtype is None else as_bytes_field(field)
    if stored.dtype != form.dtype or len(stored.shape) != len(form.shape) or not (varies or stored.shape == form.shape):
        return None
    samples = _varying(file, array, column, form, described.large) if varies else with_field(column, form)
    if samples is not None and described.dtype is not None:
        return _FromBytes(samples, field)
    # Bytes that were written as bytes stay so, even if they are image files.
    return with_images(samples, request, described.name) if samples is not None and request.options.decode else samples


def packed_column(
    file: Hdf5File, array: h5py.Dataset, column: Column, described: PackedField, request: Request[MediaOptions]
) -> Column:
    """Return the field that was written, from `column`, which is the source as Fuel's layout gives it."""
    written = _as_written(file, array, column, described, request)
    if written is None:
        raise DataError(
            f"{file.name}: {text_of(array.name)!r} is not what {FIELDS_ATTRIBUTE} says that it is. {WRITE_AGAIN}"
        )
    if written.field.kind == "audio" and (request.options.sample_rate or request.options.channels):
        from batchwell.formats.columns.sound_arrays import with_sound_options

        return with_sound_options(written, request.options)
    return written
