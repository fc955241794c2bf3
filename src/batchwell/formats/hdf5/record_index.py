"""Indexes one array or attribute of every record group, so that it can be read without calling h5py.

The index of an array holds these arrays:

- `shapes` has each record's shape in items (see `item_form`), or only one row if all are equal.
- `offsets` has where a contiguous record starts, or `CHUNKED`, or `BY_H5PY`.
- `values` has the bytes of every record, if all are tiny.
- `table`, `layouts` and `codecs` are those of a `ChunkReader`. `chunked` has each record's first key, count and layout.
- `unwritten` has the records that were created but never written.
- `model` is the record that shows the type of all: the first that is not empty.
- `reason` says why the first record that needs h5py does. `files` has the stamp of each file met, in order.
"""

from __future__ import annotations

import array as flat
import math
import os

import h5py
import numpy as np

from batchwell._native.arrays import Array, DType
from batchwell.codecs.chunk_tables import KEY
from batchwell.codecs.chunks import check_chunk_size, grid_of, layout_of
from batchwell.codecs.filters import Codec
from batchwell.errors import DataError
from batchwell.formats.columns.json_arrays import pack_json
from batchwell.formats.hdf5.chunk_listing import NeedsH5py, chunk_table, codecs_of
from batchwell.formats.hdf5.columns import storage_of
from batchwell.formats.hdf5.elements import (
    Element,
    ElementKind,
    UnsupportedType,
    describe_array,
    unsupported,
)
from batchwell.formats.hdf5.external_files import ExternalFiles
from batchwell.formats.hdf5.files import text_of
from batchwell.formats.hdf5.filters import filters_of, require_in_library
from batchwell.formats.hdf5.h5py_reader import library_dtype, never_written
from batchwell.io.local import LOCAL
from batchwell.io.store import Stamp

BY_H5PY, CHUNKED = -1, -2
# Holding labels and the like in the index saves a system call for each row of each batch.
_TINY_BYTES = 16


def item_form(element: Element, dtype: DType) -> tuple[DType, tuple[int, ...]]:
    """Return the type and shape of the items in an element of `dtype`. Text counts as bytes, so its length may vary."""
    if element.kind in (ElementKind.FIXED_TEXT, ElementKind.OPAQUE):
        return np.dtype(np.uint8), (*dtype.shape, dtype.base.itemsize)
    return dtype.base, dtype.shape


def meaning(element: Element) -> tuple[object, ...]:
    """Return a value that is equal for elements that give samples of one type, however each is stored."""
    dtype, shape = item_form(element, element.converted)
    inner = [(name, meaning(member), member.converted.itemsize) for name, member in element.members.items()]
    number = dtype.newbyteorder("=") if element.kind is ElementKind.NUMBER else None
    return element.kind, str(number), len(shape), element.padding, element.names, element.item, inner


def _record_name(array: h5py.h5d.DatasetID) -> str:
    return f"the record {text_of(h5py.h5i.get_name(array) or b'')!r}"


def _describe(array: h5py.h5d.DatasetID) -> Element:
    try:
        return describe_array(array)
    except UnsupportedType as error:
        raise unsupported(_record_name(array), error) from error


def _in_words(element: Element, rank: int) -> str:
    plain = element.kind in (ElementKind.NUMBER, ElementKind.COMPOUND)
    kind = element.converted if plain else element.kind.name.lower().replace("_", " ")
    items = f" of {element.item.converted}" if element.item else ""
    return f"{kind}{items} with {rank} axes"


class RecordIndexer:
    """Collects where one array of every record is stored, and checks that the records agree in type."""

    def __init__(self) -> None:
        self._shapes, self._offsets, self._chunked, self._table = (flat.array("q") for _ in range(4))
        self._values: bytearray | None = bytearray()
        self._layouts: dict[tuple[int, ...], int] = {}
        self._codec_lists: dict[tuple[Codec, ...], range] = {}
        self._files: dict[bytes, Stamp] = {}
        self._unwritten: list[int] = []
        self._empty_shapes: dict[int, tuple[int, ...]] = {}
        self._reason = ""

    def _start(self, array: h5py.h5d.DatasetID) -> None:
        self._first = _record_name(array)
        self._type = array.get_type().copy()
        self._element = _describe(array)
        self._first_shape = array.shape or ()
        self._file_name = h5py.h5f.get_name(array)
        self._form, self._model = self._form_of(self._element), len(self._offsets)
        self._buffer = np.zeros(_TINY_BYTES, np.uint8)

    def _form_of(self, element: Element) -> tuple[tuple[int, ...], int, bool]:
        """Return an element's shape in items, its size, and whether those are stored as the first record's are."""
        dtype = library_dtype(element) if element.stored is None else element.stored
        first = self._element
        item, shape = item_form(element, dtype)
        if element.stored is None or first.stored is None:
            return shape, dtype.itemsize, False
        return shape, dtype.itemsize, item == item_form(first, first.stored)[0]

    def add(self, array: h5py.h5d.DatasetID) -> None:
        """Note the next record's array, while its file is open."""
        shape = array.shape
        if shape is None:
            raise DataError(f"{_record_name(array)} has no value, not even an empty array.")
        # A writer often saves an empty list, whose type and axes say nothing of the other records'.
        if not self._offsets or (0 in self._first_shape and shape and 0 not in shape):
            self._start(array)
        if 0 in shape and self._first_shape:
            self._empty_shapes[len(self._offsets)], self._values = shape, None
            self._offsets.append(self._locate(array, shape, (), 0, alike=True))
            return
        has_first_type = array.get_type() == self._type
        element = self._element if has_first_type else _describe(array)
        if len(shape) != len(self._first_shape) or (not has_first_type and meaning(element) != meaning(self._element)):
            raise DataError(
                f"{_record_name(array)} is {_in_words(element, len(shape))}, but {self._first} is "
                f"{_in_words(self._element, len(self._first_shape))}. All records must agree in type and in axes."
            )
        inner, itemsize, alike = self._form if has_first_type else self._form_of(element)
        size = math.prod(shape) * itemsize
        self._copy_if_tiny(array, size, has_first_type and alike and shape == self._first_shape)
        self._offsets.append(self._locate(array, shape, inner, itemsize, alike))
        self._shapes.extend(shape + inner)

    def _copy_if_tiny(self, array: h5py.h5d.DatasetID, size: int, like_first: bool) -> None:
        if self._values is not None and like_first and 0 < size <= _TINY_BYTES and not self._element.on_heap:
            self._buffer[:] = 0
            try:
                array.read(h5py.h5s.ALL, h5py.h5s.ALL, self._buffer, self._type)
            except OSError:
                self._values = None
            else:
                self._values += self._buffer.data[:size]
        else:
            self._values = None

    def _locate(
        self, array: h5py.h5d.DatasetID, shape: tuple[int, ...], inner: tuple[int, ...], itemsize: int, alike: bool
    ) -> int:
        file = h5py.h5f.get_name(array)
        size = math.prod(shape) * itemsize
        if file not in self._files:
            self._files[file] = LOCAL.stat(os.fsdecode(file)) if os.path.isfile(file) else Stamp(0, ())
        if size == 0:
            return 0
        offset: int | None = array.get_offset()
        # Where there is no offset, a file with a user block gives its size, a power of two, less one.
        if alike and file == self._file_name and offset and offset & (offset + 1) and array.get_storage_size() == size:
            return offset
        creation = array.get_create_plist()
        if never_written(array, creation):
            self._unwritten.append(len(self._offsets))
        try:
            if not alike:
                raise NeedsH5py("HDF5 must convert its type")
            if file != self._file_name:
                raise NeedsH5py("it is in another file")
            if creation.get_layout() == h5py.h5d.CHUNKED:
                self._add_chunks(array, creation, inner, itemsize)
                return CHUNKED
            if (fallback := storage_of(creation).fallback) or not offset or array.get_storage_size() != size:
                raise NeedsH5py(fallback or "it was never written")
        except NeedsH5py as reason:
            external = ExternalFiles()
            external.survey(_record_name(array), array)
            require_in_library(_record_name(array), external.filters)
            self._files.update((os.fsencode(path), stamp) for path, stamp in external.files.values())
            self._reason = self._reason or f"for {_record_name(array)}, {reason}"
            return BY_H5PY
        return offset

    def _add_chunks(
        self, array: h5py.h5d.DatasetID, creation: h5py.h5p.PropDCID, inner: tuple[int, ...], itemsize: int
    ) -> None:
        shape, chunks = array.shape, creation.get_chunk()
        check_chunk_size(_record_name(array), math.prod(chunks) * itemsize)
        codecs = codecs_of(filters_of(creation))
        table = chunk_table(array, creation, itemsize, 0)
        if len(table) != math.prod(grid_of(shape, chunks)):
            raise NeedsH5py("parts of it were never written")
        if codecs not in self._codec_lists:
            start = sum(map(len, self._codec_lists))
            self._codec_lists[codecs] = range(start, start + len(codecs))
        layout = layout_of(self._codec_lists[codecs], shape + inner, chunks + inner, itemsize // math.prod(inner))
        first_key = len(self._table) // table.shape[1]
        table[:, KEY] += first_key
        self._table.frombytes(table.tobytes())
        self._chunked.extend((first_key, len(table), self._layouts.setdefault(tuple(layout), len(self._layouts))))

    def _all_shapes(self) -> Array:
        """Return each record's shape in items. An empty one with other axes becomes the model's, with no steps."""
        model, inner = self._first_shape, self._form[0]
        shapes = np.empty((len(self._offsets), len(model + inner)), np.int64)
        has_values = np.ones(len(shapes), bool)
        for row, shape in self._empty_shapes.items():
            shapes[row], has_values[row] = (shape if len(shape) == len(model) else (0, *model[1:])) + inner, False
        shapes[has_values] = np.array(self._shapes, np.int64).reshape(has_values.sum(), shapes.shape[1])
        return shapes

    def finish(self) -> dict[str, Array]:
        """Return the index."""
        offsets = np.array(self._offsets, np.int64)
        shapes = self._all_shapes()
        index: dict[str, Array] = {
            "shapes": shapes[:1].copy() if (shapes == shapes[:1]).all() else shapes,
            "offsets": offsets,
            "unwritten": np.array(self._unwritten, np.int64),
            "model": np.array(self._model),
            "reason": np.array(self._reason),
            "files": np.array([repr(stamp) for stamp in self._files.values()]),
        }
        if self._values:
            index["values"] = np.frombuffer(self._values, np.uint8)
        elif self._chunked:
            index["chunked"] = np.zeros((len(offsets), 3), np.int64)
            index["chunked"][offsets == CHUNKED] = np.array(self._chunked, np.int64).reshape(-1, 3)
            index["table"] = np.array(self._table, np.int64).reshape(-1, 4)
            index["layouts"] = np.array(list(self._layouts), np.int64)
            codecs = [codec for chain in self._codec_lists for codec in chain]
            index["codecs"] = np.array(codecs, np.int64).reshape(-1, len(Codec._fields))
        return index


def attribute_value(value: object) -> Array:
    """Return an attribute as numbers, or as text in an array of objects. The error is the end of a sentence."""
    array = np.asarray(value)
    if array.dtype.kind in "OSU" and all(isinstance(item, str | bytes) for item in array.flat):
        return np.array([text_of(item) for item in array.flat], object).reshape(array.shape)
    if array.dtype.kind not in "biufc":
        raise DataError(f"is neither text nor numbers, but {value!r:.60}")
    return array


class AttributeIndexer:
    """Collects one attribute of every record."""

    def __init__(self) -> None:
        self._values: list[Array] = []

    def add(self, value: object) -> None:
        """Note the next record's value. Errors name neither the file nor the record."""
        array = attribute_value(value)
        first = self._values[0] if self._values else array
        if (array.dtype.hasobject, array.ndim) != (first.dtype.hasobject, first.ndim):
            raise DataError(f"is {array.tolist()!r:.60}, but the first record's is {first.tolist()!r:.60}")
        self._values.append(array)

    def finish(self) -> dict[str, Array]:
        """Return the index."""
        if self._values[0].dtype.hasobject:
            return {"text": pack_json([value.tolist() for value in self._values])}
        dtype = np.result_type(*{value.dtype for value in self._values})
        shapes = np.array([value.shape for value in self._values], np.int64)
        return {"flat": np.concatenate([value.ravel() for value in self._values], dtype=dtype), "shapes": shapes}
