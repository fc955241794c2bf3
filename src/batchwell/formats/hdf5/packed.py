"""Reads what `write` adds to Fuel's layout. docs/formats/packed-files.md describes the format."""

from __future__ import annotations

import dataclasses
import functools
import json
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, cast

import h5py
import numpy as np

from batchwell._native.arrays import Array, Rows, Values
from batchwell._native.hashing import digest
from batchwell.dataset.column import Column, Layout, Region, Wrapper
from batchwell.dataset.field import KINDS, Field, fits, is_text, shared_shape
from batchwell.dataset.lineage import StoredGroups
from batchwell.dataset.matrices import column_names
from batchwell.dataset.rows import rows_of_runs
from batchwell.dataset.table import Table
from batchwell.dataset.views import ConcatColumn, Conversion, RowView, with_field
from batchwell.errors import DataError
from batchwell.formats.api import ImageOptions, Request
from batchwell.formats.hdf5.columns import array_column
from batchwell.formats.hdf5.conventions import row_scale, with_images
from batchwell.formats.hdf5.elements import describe_array
from batchwell.formats.hdf5.files import Hdf5File, attribute, find, text_of
from batchwell.formats.hdf5.heap import Heap, HeapReader
from batchwell.formats.hdf5.packed_matrices import packed_matrix
from batchwell.io.context import ReadContext
from batchwell.io.store import FileSet

VERSION = 3
# This group holds the arrays that are not sources.
EXTRAS_GROUP = "_batchwell"
VERSION_ATTRIBUTE, FIELDS_ATTRIBUTE, GROUPS_ATTRIBUTE = "batchwell_format", "batchwell_fields", "batchwell_groups"
# This starts a string that holds JSON in place of what HDF5's strings cannot hold.
ESCAPE = "json:"
# In a row of the scale "nesting", this stands before an array's shape. Any other number is the length of a list.
ARRAY_FOLLOWS = -1

_AGAIN = "The file is damaged; write it again."


@dataclass(frozen=True)
class PackedImages:
    """This says how a source's image files decode to the values that were written."""

    dtype: str
    convert: bool
    exif: bool
    max_pixels: int
    # Whether they were opened without a mode, so that transparency shows and nothing is cut. Older files lack it.
    without_mode: bool


@dataclass(frozen=True)
class PackedField:
    """This is one source's entry in the attribute `batchwell_fields`."""

    name: str
    shape: tuple[int | None, ...]
    axes: str | None
    kind: str | None
    classes: tuple[str, ...] | None
    encoded: PackedImages | None
    escaped: bool
    # Version 2: NumPy's description of a type that is stored as bytes, and the rows that are arrays of their own.
    dtype: Any = None
    large: tuple[int, ...] = ()
    flip_idx: tuple[int, ...] | None = None
    columns: tuple[str, ...] | None = None
    # Version 3: whether the samples are the rows of a matrix at `matrix_path`.
    sparse: bool = False


def _is_list_of(value: object, *types: type) -> bool:
    return isinstance(value, list) and all(type(item) in types for item in value)


def _parse_image_options(entry: dict[str, Any]) -> PackedImages:
    entry = {"without_mode": False, **entry}
    options = PackedImages(*(entry[field.name] for field in dataclasses.fields(PackedImages)))
    types = [type(value) for value in dataclasses.astuple(options)]
    if types != [str, bool, bool, int, bool] or options.max_pixels < 1 or not options.dtype.isalnum():
        raise ValueError(f"bad image options {entry!r:.200}")
    if np.dtype(options.dtype).kind not in "biuf":
        raise ValueError(f"no image has the type {options.dtype!r}")
    return options


def _parse_description(entry: dict[str, Any]) -> PackedField:
    entry = {"dtype": None, "large": [], "flip_idx": None, "columns": None, "sparse": False, **entry}
    keys = dataclasses.fields(PackedField)
    name, shape, axes, kind, classes, encoded, escaped, *later = (entry[key.name] for key in keys)
    dtype, large, flip_idx, columns, sparse = later
    if not (
        isinstance(name, str)
        and _is_list_of(shape, int, type(None))
        and all(size is None or size >= 0 for size in shape)
        and (axes is None or (isinstance(axes, str) and len(axes) == len(shape)))
        and kind in (None, *KINDS)
        and (classes is None or _is_list_of(classes, str))
        and isinstance(escaped, bool)
        and (dtype is None or not np.lib.format.descr_to_dtype(dtype).hasobject)
        and _is_list_of(large, int)
        and (flip_idx is None or _is_list_of(flip_idx, int))
        and (columns is None or _is_list_of(columns, str))
        and isinstance(sparse, bool)
    ):
        raise ValueError(f"bad entry {entry!r:.200}")
    images = None if encoded is None else _parse_image_options(encoded)
    classes, flip_idx = (None if items is None else tuple(items) for items in (classes, flip_idx))
    later = [dtype, tuple(large), flip_idx, None if columns is None else column_names(columns), sparse]
    return PackedField(name, tuple(shape), axes, kind, classes, images, escaped, *later)


def read_descriptions(where: str, root: h5py.File) -> dict[str, PackedField]:
    """Return each source's entry, in the fields' order. There are none in a file that another program wrote."""
    version = attribute(root, VERSION_ATTRIBUTE)
    if version is None:
        return {}
    if not isinstance(version, np.integer) or version < 1:
        raise DataError(f"{where}: {VERSION_ATTRIBUTE} is {version!r:.40}, which is not a format version. {_AGAIN}")
    if version > VERSION:
        raise DataError(
            f"{where}: the file has format version {version}, and this Batchwell reads up to {VERSION}. Upgrade it."
        )
    try:
        entries = json.loads(text_of(attribute(root, FIELDS_ATTRIBUTE)))
        return {source: _parse_description(entry) for source, entry in entries.items()}
    except (ValueError, TypeError, KeyError, AttributeError, RecursionError) as error:
        raise DataError(f"{where}: the attribute {FIELDS_ATTRIBUTE} cannot be read ({error}). {_AGAIN}") from error


def with_groups(where: str, root: h5py.File, tables: Mapping[str, Table], lengths: list[int]) -> dict[str, Table]:
    """Return the splits with what the file records of rows that share data. `lengths` has the rows in each."""
    path = attribute(root, GROUPS_ATTRIBUTE)
    if path is None:
        return dict(tables)
    array = find(root, (text_of(path),))
    is_array = isinstance(array, h5py.Dataset) and array.shape == (sum(lengths), 3) and array.dtype == np.int64
    if not is_array or array.id.get_storage_size() != array.nbytes:
        raise DataError(f"{where}: {GROUPS_ATTRIBUTE} does not name an array of 3 numbers for each row. {_AGAIN}")
    parts = np.split(array[()], np.cumsum(lengths)[:-1])
    return {
        split: dataclasses.replace(table, lineage=StoredGroups(where, part[:, 0], part[:, 1]), identities=part[:, 2])
        for (split, table), part in zip(tables.items(), parts, strict=True)
    }


def _is_text_of_rank(value: object, rank: int) -> bool:
    if rank == 0:
        return isinstance(value, str)
    return isinstance(value, list) and all(_is_text_of_rank(item, rank - 1) for item in value)


class _Unescaped(Conversion):
    """This restores text that was stored as JSON."""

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
                raise DataError(f"{self.locate(row)}: the escaped text cannot be read. {_AGAIN}")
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

    A sample's offset is found in HDF5's heap when its collection is first read, and kept. Whatever is amiss is left to
    `base`, whose errors name the row.
    """

    def __init__(self, base: Column, field: Field, references: Column, heap: Heap) -> None:
        super().__init__(base, field)
        self._references, self._heap, self._files = references, HeapReader([heap]), FileSet([heap.file])
        self._shapes = np.column_stack([cast(Rows, base.sizes_on_axis(axis)) for axis in range(len(field.shape))])
        self._offsets, self._is_remote = np.full(len(base), -1), base.is_remote()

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
            firsts, stops = np.searchsorted(collections, wanted), np.searchsorted(collections, wanted, side="right")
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
    """This gives a batch as a list even if the shapes happen to agree. A row with a `nesting` is lists of arrays."""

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
        raise DataError(f"{self.locate(row)}: the sample does not have its recorded shape. {_AGAIN}")

    def read_rows(self, rows: Rows, context: ReadContext) -> Values:
        nestings = [one.tolist() for one in self._nesting.read(rows, context)] if self._nesting else [[]] * len(rows)
        return list(map(self._sample, rows.tolist(), self.base.read(rows, context), nestings))

    def sizes_on_axis(self, axis: int) -> Rows | None:
        is_as_stored = self._nesting is None and len(self.base.field.shape) == len(self.field.shape)
        return self.base.sizes_on_axis(axis) if is_as_stored else Column.sizes_on_axis(self, axis)

    def cache_key(self) -> str:
        return digest(super().cache_key(), self._nesting.cache_key() if self._nesting else "")


def _images(files: Column, described: PackedField, stored: PackedImages, request: Request[ImageOptions]) -> Column:
    """Decode `files` with the options that they were written with, unless `request` gives others."""
    from batchwell.codecs.decoding import MAX_PIXELS
    from batchwell.formats.columns.images import image_column

    name, kind = described.name, described.kind or "image"
    # A file may not lift the limit that guards against it.
    options: dict[str, object] = {"exif": stored.exif, "max_pixels": min(stored.max_pixels, MAX_PIXELS)}
    options |= {} if stored.convert else {"mode": "unchanged"}
    unasked = {option: value for option, value in options.items() if getattr(request.options, option) is None}
    asked = dataclasses.replace(request.with_options(**unasked), kinds={name: kind, **request.kinds})
    now_unchanged = stored.convert and (asked.options.mode == "unchanged" or asked.kinds[name] == "mask")
    declared = None if now_unchanged or stored.without_mode else Field(np.dtype(stored.dtype), described.shape)
    column = image_column(files, asked, name, field=declared)
    if column.field.shape != described.shape or not column.encoded:
        return column
    return with_field(column, dataclasses.replace(column.field, axes=described.axes, classes=described.classes))


def large_path(source: str, row: int) -> str:
    """Return the path of the array that holds a sample too large for HDF5's heap."""
    return f"{EXTRAS_GROUP}/{source}/row_{row}"


def matrix_path(source: str) -> str:
    """Return the path of the group that holds a sparse source."""
    return f"{EXTRAS_GROUP}/{source}"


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


def _written(
    file: Hdf5File, array: h5py.Dataset, column: Column, described: PackedField, request: Request[ImageOptions]
) -> Column | None:
    stored, shape = column.field, described.shape
    field = Field(stored.dtype, shape, described.axes, described.kind, described.classes, described.flip_idx)
    field, varies = dataclasses.replace(field, columns=described.columns), None in shape
    if described.sparse:
        matrix = packed_matrix(file, array.file, matrix_path(text_of(array.name)[1:]))
        expected = (len(column), field.dtype, shape)
        if matrix is None or (len(matrix), matrix.field.dtype, matrix.field.shape) != expected:
            return None
        return with_field(matrix, field)
    if described.encoded:
        is_flat_bytes = stored.dtype == np.uint8 and stored.shape == (None,)
        return _images(column, described, described.encoded, request) if is_flat_bytes else None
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


def as_bytes_field(field: Field) -> Field:
    """Return the form in which a field is stored if HDF5 lacks its type."""
    return Field(np.dtype(np.uint8), (*field.shape, field.dtype.itemsize))


def packed_column(
    file: Hdf5File, array: h5py.Dataset, column: Column, described: PackedField, request: Request[ImageOptions]
) -> Column:
    """Return the field that was written, from `column`, which is the source as Fuel's layout gives it."""
    written = _written(file, array, column, described, request)
    if written is None:
        raise DataError(
            f"{file.name}: {text_of(array.name)!r} is not what {FIELDS_ATTRIBUTE} says that it is. {_AGAIN}"
        )
    return written
