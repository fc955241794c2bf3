"""Indexes one array or attribute of every record group, and reads it as a column without calling h5py.

The index of an array holds these arrays:

- `shapes` has each record's shape in items (see `_item_form`), or only one row if all are equal.
- `offsets` has where a contiguous record starts, or `_CHUNKED`, or `_BY_H5PY`.
- `values` has the bytes of every record, if all are tiny.
- `table`, `layouts` and `codecs` are those of a `ChunkReader`. `chunked` has each record's first key, count and layout.
- `unwritten` has the records that were created but never written.
- `reason` says why the first record that needs h5py does. `files` has the stamp of each file met, in order.
"""

from __future__ import annotations

import array as flat
import copy
import dataclasses
import json
import math
import os
from collections.abc import Hashable, Mapping, Sequence
from typing import Any, cast

import h5py
import numpy as np

from batchwell._native.arrays import Array, DType, Rows, Values, as_bytes, made_native
from batchwell._native.buffers import split_rows
from batchwell._native.hashing import digest
from batchwell.codecs.chunk_tables import KEY
from batchwell.codecs.chunks import ChunkReader, check_chunk_size, grid_of, layout_of
from batchwell.codecs.filters import Codec
from batchwell.dataset.column import Column, FileColumn, Read, Storage
from batchwell.dataset.field import Field, pick
from batchwell.dataset.memory import TextColumn, memory_column
from batchwell.dataset.views import starts_of
from batchwell.errors import DataError
from batchwell.formats.hdf5.columns import (
    NOT_ON_DISK,
    NeedsH5py,
    SpotCheck,
    check_row_size,
    chunk_table,
    codecs_of,
    storage_of,
)
from batchwell.formats.hdf5.elements import (
    Element,
    ElementKind,
    UnsupportedType,
    describe_array,
    sample_column,
    unsupported,
)
from batchwell.formats.hdf5.files import Hdf5File, bytes_of, reporting, text_of
from batchwell.formats.hdf5.h5py_reader import (
    ExternalFiles,
    filters_of,
    library_dtype,
    never_written,
    read_whole,
    require_in_library,
)
from batchwell.formats.hdf5.heap import Heap
from batchwell.io.context import ReadContext
from batchwell.io.local import LOCAL
from batchwell.io.store import File, FileSet, Stamp

_BY_H5PY, _CHUNKED = -1, -2
# Keeping labels and the like saves a system call for each row of each batch.
_TINY_BYTES = 16


def _item_form(element: Element, dtype: DType) -> tuple[DType, tuple[int, ...]]:
    """Return the type and shape of the items in an element of `dtype`. Text counts as bytes, so its length may vary."""
    if element.kind in (ElementKind.FIXED_TEXT, ElementKind.OPAQUE):
        return np.dtype(np.uint8), (*dtype.shape, dtype.base.itemsize)
    return dtype.base, dtype.shape


def _meaning(element: Element) -> tuple[object, ...]:
    """Return a value that is equal for elements that give samples of one type, however each is stored."""
    dtype, shape = _item_form(element, element.converted)
    inner = [(name, _meaning(member), member.converted.itemsize) for name, member in element.members.items()]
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
    return f"{kind}{f' of {element.item.converted}' if element.item else ''} with {rank} axes"


class RecordIndexer:
    """An indexer notes where one array of every record is stored."""

    def __init__(self) -> None:
        self._shapes, self._offsets, self._chunked, self._table = (flat.array("q") for _ in range(4))
        self._values: bytearray | None = bytearray()
        self._layouts: dict[tuple[int, ...], int] = {}
        self._codec_lists: dict[tuple[Codec, ...], range] = {}
        self._files: dict[bytes, Stamp] = {}
        self._unwritten: list[int] = []
        self._reason = ""

    def _start(self, array: h5py.h5d.DatasetID) -> None:
        self._first, self._type, self._element = _record_name(array), array.get_type().copy(), _describe(array)
        self._first_shape, self._home = array.shape or (), h5py.h5f.get_name(array)
        self._form = self._form_of(self._element)
        self._buffer = np.zeros(_TINY_BYTES, np.uint8)

    def _form_of(self, element: Element) -> tuple[tuple[int, ...], int, bool]:
        """Return an element's shape in items, its size, and whether those are stored as the first record's are."""
        dtype = library_dtype(element) if element.stored is None else element.stored
        first = self._element
        item, shape = _item_form(element, dtype)
        if element.stored is None or first.stored is None:
            return shape, dtype.itemsize, False
        return shape, dtype.itemsize, item == _item_form(first, first.stored)[0]

    def add(self, array: h5py.h5d.DatasetID) -> None:
        """Note the next record's array, while its file is open."""
        if not self._offsets:
            self._start(array)
        shape, usual = array.shape, array.get_type() == self._type
        if shape is None:
            raise DataError(f"{_record_name(array)} has no value, not even an empty array.")
        element = self._element if usual else _describe(array)
        if len(shape) != len(self._first_shape) or (not usual and _meaning(element) != _meaning(self._element)):
            raise DataError(
                f"{_record_name(array)} is {_in_words(element, len(shape))}, but {self._first} is "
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
        check_row_size(_record_name(array), size)
        creation = array.get_create_plist()
        if never_written(array, creation):
            self._unwritten.append(len(self._offsets))
        try:
            if not alike:
                raise NeedsH5py("HDF5 must convert its type")
            if file != self._home:
                raise NeedsH5py("it is in another file")
            if creation.get_layout() == h5py.h5d.CHUNKED:
                self._add_chunks(array, creation, inner, itemsize)
                return _CHUNKED
            if (fallback := storage_of(creation).fallback) or not offset or array.get_storage_size() != size:
                raise NeedsH5py(fallback or "it was never written")
        except NeedsH5py as reason:
            external = ExternalFiles()
            external.survey(_record_name(array), array)
            require_in_library(_record_name(array), list(external.filters))
            self._files.update((os.fsencode(path), stamp) for path, stamp in external.files.values())
            self._reason = self._reason or f"for {_record_name(array)}, {reason}"
            return _BY_H5PY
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

    def finish(self) -> dict[str, Array]:
        """Return the index."""
        offsets = np.array(self._offsets, np.int64)
        shapes = np.array(self._shapes, np.int64).reshape(len(offsets), len(self._shapes) // max(1, len(offsets)))
        index: dict[str, Array] = {
            "shapes": shapes[:1].copy() if (shapes == shapes[:1]).all() else shapes,
            "offsets": offsets,
            "unwritten": np.array(self._unwritten, np.int64),
            "reason": np.array(self._reason),
            "files": np.array([repr(stamp) for stamp in self._files.values()]),
        }
        if self._values:
            index["values"] = np.frombuffer(self._values, np.uint8)
        elif self._chunked:
            index["chunked"] = np.zeros((len(offsets), 3), np.int64)
            index["chunked"][offsets == _CHUNKED] = np.array(self._chunked, np.int64).reshape(-1, 3)
            index["table"] = np.array(self._table, np.int64).reshape(-1, 4)
            index["layouts"] = np.array(list(self._layouts), np.int64)
            codecs = [codec for own in self._codec_lists for codec in own]
            index["codecs"] = np.array(codecs, np.int64).reshape(-1, len(Codec._fields))
        return index


class _RecordColumn(FileColumn):
    """This has the items of each record, as they are stored. Without `raw`, every record is read through h5py."""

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
        self._starts: Rows | None = None  # After a merge, this has the first row of each file in `_raw`.
        self._stamps, self._shapes, self._blank = index["files"].tolist(), index["shapes"], index["unwritten"]
        stored = library_dtype(element) if raw is None or element.stored is None else element.stored
        self._dtype = _item_form(element, stored)[0]
        first, alike = self._shapes[0].tolist(), (self._shapes == self._shapes[0]).all(axis=0)
        shape = tuple(size if same else None for size, same in zip(first, alike, strict=True))
        super().__init__(file, Field(self._dtype.newbyteorder("="), shape), len(paths), paths.fingerprint())
        self._shape = None if None in shape else tuple(first)
        self._counts = self._shapes.prod(axis=1)
        self._values = self._chunks = self._chunked = None
        if "values" in index:
            self._values = index["values"].view(self._dtype).reshape(len(paths), *first).astype(self.field.dtype)
            return
        self._offsets = np.full(len(paths), _BY_H5PY) if raw is None else index["offsets"]
        self._all_contiguous = bool((self._offsets >= 0).all())
        if self._raw is not None and "chunked" in index:
            self._chunked = index["chunked"]
            self._chunks = ChunkReader(
                self._raw, index["table"], index["layouts"], index["codecs"], -1, self._dtype.itemsize
            )

    def read_rows(self, rows: Rows, context: ReadContext) -> Values:
        if self._values is not None:
            return pick(self._values, rows, context)
        counts = self._counts[rows] if self._shape is None else np.full(len(rows), self._counts[0])
        total = int(counts.sum()) if self._shape is None else len(rows) * math.prod(self._shape)
        out = context.empty((total,), self._dtype)
        if self._all_contiguous and self._raw is not None:
            owners = None if self._starts is None else split_rows(self._starts, rows, self._starts[:-1])[0]
            self._raw.read_ranges(self._offsets[rows], counts * self._dtype.itemsize, as_bytes(out), context, owners)
        else:
            self._read_mixed(rows, counts, out, context)
        out = made_native(out)
        if self._shape is not None:
            return out.reshape(len(rows), *self._shape)
        spans = zip(counts.tolist(), counts.cumsum().tolist(), self._shapes[rows].tolist(), strict=True)
        return [out[stop - count : stop].reshape(shape) for count, stop, shape in spans]

    def merge_key(self) -> Hashable | None:
        if self._values is not None:
            return _RecordColumn, self.field.dtype, self.field.shape
        return (
            (_RecordColumn, self._raw[0].store, self._dtype, self.field.shape)
            if self._raw and self._all_contiguous
            else None
        )

    def merge(self, parts: Sequence[Column]) -> Read:
        columns, merged = cast("Sequence[_RecordColumn]", parts), copy.copy(self)
        if self._values is not None:
            merged._values = np.concatenate([one._values for one in columns if one._values is not None])
            return merged.read
        merged._raw, merged._starts = FileSet(file for one in columns for file in one._raw or ()), starts_of(parts)
        merged._offsets = np.concatenate([one._offsets for one in columns])
        if self._shape is None:
            merged._shapes = np.concatenate([one._shapes for one in columns])
            merged._counts = merged._shapes.prod(axis=1)
        return merged.read

    def _read_mixed(self, rows: Rows, counts: Rows, out: Array, context: ReadContext) -> None:
        offsets, starts = self._offsets[rows], counts.cumsum() - counts
        if (chosen := offsets == _CHUNKED).any():
            self._read_chunked(rows[chosen], starts[chosen] * self._dtype.itemsize, out, context)
        if (chosen := offsets >= 0).any() and self._raw is not None:
            packed = np.empty(int(counts[chosen].sum()), self._dtype)
            self._raw.read_ranges(offsets[chosen], counts[chosen] * self._dtype.itemsize, as_bytes(packed), context)
            for start, piece in zip(starts[chosen], np.split(packed, counts[chosen].cumsum()[:-1]), strict=True):
                out[start : start + len(piece)] = piece
        for place in np.flatnonzero(offsets == _BY_H5PY).tolist():
            out[starts[place] : starts[place] + counts[place]] = self._read_by_h5py(int(rows[place]), context)

    def _read_chunked(self, rows: Rows, starts: Rows, out: Array, context: ReadContext) -> None:
        assert self._chunks is not None
        assert self._chunked is not None
        from batchwell.codecs.chunk_kernels import plan_wholes

        first_keys, counts, layouts = self._chunked[rows].T.copy()
        runs, picks = plan_wholes(first_keys, counts, layouts, starts)
        self._chunks.fill(out, runs, picks, context, lambda byte: self.locate(int(rows[starts == byte][0])))

    def _read_by_h5py(self, row: int, context: ReadContext) -> Array:
        where, external = self.locate(row), ExternalFiles()
        with context.decoding(), self._file.array(bytes_of(self._paths.at(row)), where, keep=False) as array:
            external.survey(where, array)
            require_in_library(where, list(external.filters))
            element = describe_array(array)
            dtype, inner = _item_form(element, library_dtype(element))
            shape = self._shapes[row if self._shape is None else 0].tolist()
            if _meaning(element) != _meaning(self._element) or [*(array.shape or ()), *inner] != shape:
                raise DataError(f"{where}: the record was changed after the file was opened. Open it again.")
            values = read_whole(array, element).reshape(-1)
            del array
        context.bytes_read += values.nbytes
        return values.view(dtype) if element.kind in (ElementKind.FIXED_TEXT, ElementKind.OPAQUE) else values

    def _unwritten(self, rows: Rows) -> Array | None:
        return np.isin(rows, self._blank) if len(self._blank) else None

    def row_bytes(self) -> int:
        return int(self._counts.mean() * self._dtype.itemsize)

    def storage(self) -> Storage:
        return self._storage

    def cache_key(self) -> str:
        return digest(super().cache_key(), *self._stamps)

    def locate(self, row: int) -> str:
        return f"{self._file.name}, {self._paths.at(row)} (row {row})"


def _spot_check(raw: File, root: h5py.File, index: Mapping[str, Array], paths: TextColumn) -> None:
    """Compare a contiguous record and a chunked one with h5py."""
    offsets = index["offsets"]
    for row in [*np.flatnonzero(offsets > 0)[:1], *np.flatnonzero(offsets == _CHUNKED)[:1]]:
        array = h5py.h5d.open(root.id, bytes_of(paths.at(row)))
        element, creation = describe_array(array), array.get_create_plist()
        assert element.stored is not None
        if offsets[row] > 0 and array.shape:
            SpotCheck(raw, array, element, element.stored).contiguous(int(offsets[row]))
        elif offsets[row] == _CHUNKED and "chunked" in index:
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
    if element.stored is None or (element.on_heap and (index["offsets"] == _BY_H5PY).any()):
        raise NeedsH5py(str(index["reason"]) or "HDF5 must convert its type")
    if element.on_heap and element.kind is ElementKind.COMPOUND:
        raise NeedsH5py("its rows hold Python objects")
    _spot_check(file.raw, root, index, paths)
    return file.raw


def record_column(file: Hdf5File, index: Mapping[str, Array], paths: TextColumn) -> Column:
    """Return the column whose row `i` is the array at the absolute path `paths.at(i)`, from those arrays' index."""
    with file.opened() as root, reporting(f"{file.name}, {paths.at(0)}"):
        first = h5py.h5d.open(root.id, bytes_of(paths.at(0)))
        element, storage = describe_array(first), storage_of(first.get_create_plist())
        raw, reason = None, str(index["reason"]) or None
        try:
            raw = _direct_file(file, root, index, paths, first, element)
        except NeedsH5py as error:
            reason = str(error)
        kept = "values" in index
        storage = dataclasses.replace(storage, layout="records", fallback=None if kept else reason, in_memory=kept)
        heap = Heap.of(raw, root.id) if raw and element.on_heap else None
        return sample_column(_RecordColumn(file, raw, index, paths, element, storage), element, heap)


def pack_json(value: object) -> Array:
    """Return a value as JSON in an array of bytes, which the index cache can keep."""
    return np.frombuffer(json.dumps(value).encode(), np.uint8)


def unpack_json(packed: Array) -> Any:
    """Undo `pack_json`."""
    return json.loads(packed.tobytes())


def attribute_value(value: object) -> Array:
    """Return an attribute as numbers, or as text in an array of objects. The error is the end of a sentence."""
    array = np.asarray(value)
    if array.dtype.kind in "OSU" and all(isinstance(item, str | bytes) for item in array.flat):
        return np.array([text_of(item) for item in array.flat], object).reshape(array.shape)
    if array.dtype.kind not in "biufc":
        raise DataError(f"is neither text nor numbers, but {value!r:.60}")
    return array


class AttributeIndexer:
    """An indexer collects one attribute of every record."""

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


def attribute_column(name: str, index: dict[str, Array]) -> Column:
    """Return the values that an `AttributeIndexer` collected, as a column in memory."""
    if "text" in index:
        texts = unpack_json(index["text"])
        return (
            TextColumn(texts) if isinstance(texts[0], str) else memory_column(name, [np.array(t, str) for t in texts])
        )
    flat, shapes = index["flat"], index["shapes"]
    if (shapes == shapes[0]).all():
        return memory_column(name, flat.reshape(len(shapes), *shapes[0]))
    pieces = np.split(flat, np.cumsum(shapes.prod(axis=1))[:-1])
    return memory_column(name, [piece.reshape(shape) for piece, shape in zip(pieces, shapes, strict=True)])
