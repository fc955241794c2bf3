"""Notes where one array of every record is stored, so that reading needs no call of h5py.

An index holds these arrays:

- `shapes`: each record's shape in items (see `item_form`); only one row if all are equal.
- `offsets`: where a contiguous record starts, or CHUNKED, or ODD for a record that only h5py can read.
- `values`: the bytes of every record, if all are tiny.
- `table`, `layouts`, `steps`: the tables of a `ChunkReader`. `chunked` has each record's first key, count and layout.
- `reason`: why the first odd record is odd. `files`: the stamp of each file met, the first record's first.
"""

from __future__ import annotations

import array as flat
import math
import os
from typing import Any

import h5py
import numpy as np

from batchwell._native.arrays import Array
from batchwell.codecs.chunk_tables import KEY
from batchwell.codecs.chunks import check_chunk_size, grid_of, layout_of
from batchwell.codecs.filters import Codec
from batchwell.errors import DataError
from batchwell.formats.hdf5.columns.stored import storage_of
from batchwell.formats.hdf5.columns.unsupported import unsupported
from batchwell.formats.hdf5.storage.chunk_index import NeedsH5py, chunk_table, codecs_of
from batchwell.formats.hdf5.storage.elements import Element, Kind, UnsupportedType, describe_array
from batchwell.formats.hdf5.storage.external_files import ExternalFiles
from batchwell.formats.hdf5.storage.filters import filters_of, require_in_library
from batchwell.formats.hdf5.storage.h5py_reader import library_dtype
from batchwell.formats.hdf5.storage.limits import check_row_size
from batchwell.io.local import LOCAL
from batchwell.io.store import Stamp

ODD, CHUNKED = -1, -2
# Labels and the like. Keeping them saves a system call for each row of each batch.
_TINY_BYTES = 16


def item_form(element: Element, dtype: np.dtype[Any]) -> tuple[np.dtype[Any], tuple[int, ...]]:
    """The items that an element of `dtype` counts as, and their shape. Text is bytes, so its length may vary."""
    if element.kind in (Kind.FIXED_TEXT, Kind.OPAQUE):
        return np.dtype(np.uint8), (*dtype.shape, dtype.base.itemsize)
    return dtype.base, dtype.shape


def meaning(element: Element) -> tuple[Any, ...]:
    """Equal for elements that give samples of one type, however each is stored."""
    dtype, shape = item_form(element, element.converted)
    inner = [(name, meaning(member), member.converted.itemsize) for name, member in element.members.items()]
    number = dtype.newbyteorder("=") if element.kind is Kind.NUMBER else None
    return element.kind, str(number), len(shape), element.padding, element.names, element.item, inner


def _name(array: h5py.h5d.DatasetID) -> str:
    return f"the record {(h5py.h5i.get_name(array) or b'').decode('utf-8', 'surrogateescape')!r}"


def _describe(array: h5py.h5d.DatasetID) -> Element:
    try:
        return describe_array(array)
    except UnsupportedType as error:
        raise unsupported(_name(array), error) from error


def _in_words(element: Element, rank: int) -> str:
    plain = element.kind in (Kind.NUMBER, Kind.COMPOUND)
    kind = element.converted if plain else element.kind.name.lower().replace("_", " ")
    return f"{kind}{f' of {element.item.converted}' if element.item else ''} with {rank} axes"


class RecordIndexer:
    """Call `add` for each record in order, with its file open, and then `finish`."""

    def __init__(self) -> None:
        self._shapes, self._offsets, self._chunked, self._table = (flat.array("q") for _ in range(4))
        self._values: bytearray | None = bytearray()
        self._layouts: dict[tuple[int, ...], int] = {}
        self._pipelines: dict[tuple[Codec, ...], range] = {}
        self._files: dict[bytes, Stamp] = {}
        self._reason = ""

    def _start(self, array: h5py.h5d.DatasetID) -> None:
        self._first, self._type, self._element = _name(array), array.get_type().copy(), _describe(array)
        self._first_shape, self._home = array.shape or (), h5py.h5f.get_name(array)
        self._form = self._form_of(self._element)
        self._buffer = np.zeros(_TINY_BYTES, np.uint8)

    def _form_of(self, element: Element) -> tuple[tuple[int, ...], int, bool]:
        """An element's shape in items, its size, and whether those are stored as the first record's are."""
        dtype = library_dtype(element) if element.stored is None else element.stored
        first = self._element
        item, shape = item_form(element, dtype)
        if element.stored is None or first.stored is None:
            return shape, dtype.itemsize, False
        return shape, dtype.itemsize, item == item_form(first, first.stored)[0]

    def add(self, array: h5py.Dataset | h5py.h5d.DatasetID) -> None:
        if isinstance(array, h5py.Dataset):
            array = array.id
        if not self._offsets:
            self._start(array)
        shape, usual = array.shape, array.get_type() == self._type
        if shape is None:
            raise DataError(f"{_name(array)} has no value, not even an empty array.")
        element = self._element if usual else _describe(array)
        if len(shape) != len(self._first_shape) or (not usual and meaning(element) != meaning(self._element)):
            raise DataError(
                f"{_name(array)} is {_in_words(element, len(shape))}, but {self._first} is "
                f"{_in_words(self._element, len(self._first_shape))}. All records must agree in type and in axes."
            )
        inner, itemsize, alike = self._form if usual else self._form_of(element)
        size = math.prod(shape) * itemsize
        self._keep_if_tiny(array, size, usual and alike and shape == self._first_shape)
        self._offsets.append(self._locate(array, shape, inner, itemsize, alike))
        self._shapes.extend(shape + inner)

    def _keep_if_tiny(self, array: h5py.h5d.DatasetID, size: int, like_first: bool) -> None:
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
        file, size = h5py.h5f.get_name(array), math.prod(shape) * itemsize
        if file not in self._files:
            self._files[file] = LOCAL.stat(os.fsdecode(file)) if os.path.isfile(file) else Stamp(0, ())
        if size == 0:
            return 0
        offset: int | None = array.get_offset()
        # Where there is no offset, a file with a user block gives its size, a power of two, less one.
        if alike and file == self._home and offset and offset & (offset + 1) and array.get_storage_size() == size:
            return offset
        check_row_size(_name(array), size)
        creation = array.get_create_plist()
        try:
            if not alike:
                raise NeedsH5py("HDF5 must convert its type")
            if file != self._home:
                raise NeedsH5py("it is in another file")
            if creation.get_layout() == h5py.h5d.CHUNKED:
                self._add_chunks(array, creation, inner, itemsize)
                return CHUNKED
            if (fallback := storage_of(creation).fallback) or not offset or array.get_storage_size() != size:
                raise NeedsH5py(fallback or "it was never written")
        except NeedsH5py as reason:
            outside = ExternalFiles()
            outside.survey(_name(array), array)
            require_in_library(_name(array), list(outside.filters))
            self._files.update((os.fsencode(path), stamp) for path, stamp in outside.files.values())
            self._reason = self._reason or f"for {_name(array)}, {reason}"
            return ODD
        return offset

    def _add_chunks(
        self, array: h5py.h5d.DatasetID, creation: h5py.h5p.PropDCID, inner: tuple[int, ...], itemsize: int
    ) -> None:
        shape, chunks = array.shape, creation.get_chunk()
        check_chunk_size(_name(array), math.prod(chunks) * itemsize)
        steps = codecs_of(filters_of(creation))
        table = chunk_table(array, creation, itemsize, 0)
        if len(table) != math.prod(grid_of(shape, chunks)):
            raise NeedsH5py("parts of it were never written")
        if steps not in self._pipelines:
            start = sum(map(len, self._pipelines))
            self._pipelines[steps] = range(start, start + len(steps))
        layout = layout_of(self._pipelines[steps], shape + inner, chunks + inner, itemsize // math.prod(inner))
        first_key = len(self._table) // table.shape[1]
        table[:, KEY] += first_key
        self._table.frombytes(table.tobytes())
        self._chunked.extend((first_key, len(table), self._layouts.setdefault(tuple(layout), len(self._layouts))))

    def finish(self) -> dict[str, Array]:
        offsets = np.array(self._offsets, np.int64)
        shapes = np.array(self._shapes, np.int64).reshape(len(offsets), len(self._shapes) // max(1, len(offsets)))
        index: dict[str, Array] = {
            "shapes": shapes[:1].copy() if (shapes == shapes[:1]).all() else shapes,
            "offsets": offsets,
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
            steps = [step for pipeline in self._pipelines for step in pipeline]
            index["steps"] = np.array(steps, np.int64).reshape(-1, len(Codec._fields))
        return index
