"""Makes the column of one HDF5 array: direct where everything about it is understood, and else through h5py.

One column reads the elements as they are stored, and others on top of it turn them into samples. Call these functions
inside `Hdf5File.opened`.
"""

from __future__ import annotations

import array as flat
import ctypes
import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import h5py
import numpy as np

from batchwell._native.arrays import Array, DType, Rows
from batchwell._native.symbols import address_of
from batchwell.codecs.chunk_tables import KEY, OFFSET, SIZE, SKIPPED
from batchwell.codecs.chunks import ChunkGrid, check_chunk_size, corner_of, grid_of, key_order
from batchwell.codecs.filters import (
    BITSHUFFLE,
    FLETCHER32,
    GZIP,
    LZ4,
    LZF,
    NAMES,
    SHUFFLE,
    ZSTD,
    Codec,
    call_library,
    room_for,
)
from batchwell.dataset.column import Column, Storage
from batchwell.dataset.views import Member
from batchwell.errors import listing
from batchwell.formats.columns.arrays import ChunkedColumn, ContiguousColumn, PlanarColumn
from batchwell.formats.hdf5.elements import (
    Element,
    ElementKind,
    UnsupportedType,
    describe_array,
    sample_column,
    sequence_items,
    unsupported,
)
from batchwell.formats.hdf5.files import LIBRARY_ERRORS, ArrayLocation, Hdf5File, reporting
from batchwell.formats.hdf5.h5py_reader import Filter, H5pyColumn, filters_of, gaps_of, read_box
from batchwell.formats.hdf5.heap import DamagedHeap, Heap
from batchwell.formats.layout.absent import Gaps
from batchwell.io.store import File, FileSet

_ALL_SKIPPED = 0xFFFFFFFF
_MOST_PLANES = 4

# This is how bitshuffle's parameters name the compression of its blocks.
_BITSHUFFLE_CODECS = {0: 0, 2: LZ4, 3: ZSTD}
_EXTENSIBLE_ARRAY = 4
_DONT_FILTER_PARTIAL_CHUNKS = 2


class NeedsH5py(Exception):
    """This is raised where an array must be read through h5py. Its message says why."""


@functools.cache
def _library_function(name: str) -> Callable[..., int] | None:
    address = address_of(name, "h5py.h5p")
    return ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.c_int64, ctypes.POINTER(ctypes.c_int))(address) if address else None


def _ask(name: str, identifier: int) -> int | None:
    """Call a function of HDF5 that h5py does not wrap. Return None if there is no answer."""
    function, answer = _library_function(name), ctypes.c_int()
    with h5py._objects.phil:  # noqa: SLF001
        return answer.value if function and function(identifier, ctypes.byref(answer)) >= 0 else None


def _codec_of(one: Filter) -> Codec:
    parameters = (*one.parameters, 0, 0, 0, 0, 0)
    if one.number == SHUFFLE:
        return Codec(SHUFFLE, parameters[0])
    if one.number == BITSHUFFLE:
        width, block, codec = parameters[2:5]
        if width and block % 8 == 0 and codec in _BITSHUFFLE_CODECS:
            return Codec(BITSHUFFLE, width, block, _BITSHUFFLE_CODECS[codec])
    elif one.number in NAMES:
        return Codec(one.number)
    raise NeedsH5py(f"only HDF5 decodes {one.name}")


def codecs_of(filters: Sequence[Filter]) -> tuple[Codec, ...]:
    """Return the codec that undoes each filter, or raise NeedsH5py."""
    return tuple(map(_codec_of, filters))


def _misreports_chunks(array: h5py.h5d.DatasetID) -> bool:
    unlimited = [axis for axis, size in enumerate(array.get_space().get_simple_extent_dims(True)) if size >= 1 << 63]
    suspect = len(unlimited) == 1 and unlimited != [0]
    return suspect and _ask("H5Dget_chunk_index_type", array.id) in (None, _EXTENSIBLE_ARRAY)


def list_chunks(array: h5py.h5d.DatasetID, rank: int) -> Rows:
    """Return each chunk's offset, size, skipped filters and position."""
    if not hasattr(array, "chunk_iter"):
        raise NeedsH5py("this build of HDF5 cannot list chunks")
    numbers = flat.array("Q")
    array.chunk_iter(lambda one: numbers.extend((one.byte_offset or 0, one.size, one.filter_mask, *one.chunk_offset)))
    return np.frombuffer(numbers, np.int64).reshape(-1, 3 + rank)


def chunk_table(array: h5py.h5d.DatasetID, creation: h5py.h5p.PropDCID, itemsize: int, row_axis: int) -> Rows:
    """List the chunks that were written, or raise NeedsH5py where HDF5's answers are known to be wrong.

    Offsets and sizes are as the file gives them, so they may be anything.
    """
    shape, chunks = array.shape, creation.get_chunk()
    grid = grid_of(shape, chunks)
    if math.prod(grid) >= 1 << 62:
        raise NeedsH5py("it has too many chunks to number")
    if _misreports_chunks(array):
        raise NeedsH5py("HDF5 misreports where chunks lie when the one unlimited axis is not the first")
    listed = list_chunks(array, len(shape))
    table = np.zeros((len(listed), 4), np.int64)
    table[:, OFFSET:] = listed[:, :3]
    partial = np.zeros(len(listed), bool)
    for axis in key_order(len(shape), row_axis):
        starts = listed[:, 3 + axis]
        if ((starts < 0) | (starts >= shape[axis]) | (starts % chunks[axis] != 0)).any():
            raise NeedsH5py("HDF5 lists chunks that lie outside it")
        table[:, KEY] = table[:, KEY] * grid[axis] + starts // chunks[axis]
        partial |= starts > shape[axis] - chunks[axis]
    # A writer can ask for partial chunks to be left unfiltered, and their masks do not show it.
    if creation.get_nfilters() and partial.any() and (table[partial, SIZE] == math.prod(chunks) * itemsize).all():
        options = _ask("H5Pget_chunk_opts", creation.id)
        if options is None and not table[partial, SKIPPED].all():
            raise NeedsH5py("its partial chunks may be unfiltered")
        if options and options & _DONT_FILTER_PARTIAL_CHUNKS:
            table[partial, SKIPPED] = _ALL_SKIPPED
    del listed
    if (np.diff(table[:, KEY]) <= 0).any():
        table = table[np.argsort(table[:, KEY])]
        if (np.diff(table[:, KEY]) == 0).any():
            raise NeedsH5py("HDF5 lists a chunk twice")
    return table


def _first_unwritten(table: Rows) -> int:
    """Return the lowest key that `table` lacks."""
    gaps = np.flatnonzero(table[:, KEY] != np.arange(len(table)))
    return int(gaps[0]) if len(gaps) else len(table)


_MOST_DECODED_BYTES = 1 << 18
_MOST_STORED_BYTES = 1 << 22
_CONTIGUOUS_BYTES = 4096


def _unfiltered(data: bytes, codecs: Sequence[Codec], skipped: int, size: int) -> bytes | None:
    """Undo h5py's built-in filters without a kernel. Return None for any other filter, and for a damaged chunk."""
    chunk, room = np.frombuffer(data, np.uint8), room_for(size)
    for codec in reversed([codec for index, codec in enumerate(codecs) if not skipped >> index & 1]):
        if codec.number == FLETCHER32:
            chunk = chunk[:-4]
        elif codec.number == SHUFFLE and codec.width and len(chunk) % codec.width == 0:
            chunk = chunk.reshape(codec.width, -1).T.ravel()
        elif codec.number in (GZIP, LZF) and len(chunk):
            target = np.empty(room, np.uint8)
            chunk = target[: max(0, call_library(codec.number, chunk, target))]
        else:
            return None
    return chunk.tobytes() if len(chunk) == size else None


@dataclass(frozen=True)
class SpotCheck:
    """Compares a little of an array, read directly, with what h5py gives. It loads no kernel.

    A difference raises NeedsH5py. Damage does not: it is reported, with its row, by the read that meets it.
    """

    file: File
    array: h5py.h5d.DatasetID
    element: Element
    stored: DType

    def contiguous(self, offset: int) -> None:
        """Compare the last elements."""
        shape, size = self.array.shape, self.stored.itemsize
        count = min(shape[-1], max(1, _CONTIGUOUS_BYTES // size))
        end = offset + math.prod(shape) * size
        if size <= _MOST_STORED_BYTES and end <= self.file.size:
            box = (*[1] * (len(shape) - 1), count)
            values = np.ndarray(box, self.stored, self.file.read(end - count * size, count * size))
            self._compare(values, [whole - part for whole, part in zip(shape, box, strict=True)], box)

    def chunked(self, table: Rows, chunks: tuple[int, ...], filters: Sequence[Filter], row_axis: int) -> None:
        """Compare the last chunk, which is the likeliest to be partial or misplaced."""
        key, offset, size, skipped = table[-1].tolist()
        shape, chunk_bytes = self.array.shape, math.prod(chunks) * self.stored.itemsize
        corner = corner_of(key, shape, chunks, row_axis)
        # Some releases of HDF5 leave the user block out of chunk offsets, so with one the check is never skipped.
        shifted = h5py.h5i.get_file_id(self.array).get_create_plist().get_userblock()
        if not 0 < size <= self.file.size - offset or offset < 0 or (size > _MOST_STORED_BYTES and not shifted):
            return
        data = self.file.read(offset, size)
        try:
            expected = self.array.read_direct_chunk(corner)[1]
        except LIBRARY_ERRORS:
            expected = None
        if data != expected:
            raise NeedsH5py("a chunk is not where HDF5 says it is")
        if chunk_bytes <= _MOST_DECODED_BYTES and (raw := _unfiltered(data, codecs_of(filters), skipped, chunk_bytes)):
            box = [min(side, whole - start) for side, whole, start in zip(chunks, shape, corner, strict=True)]
            self._compare(np.ndarray(chunks, self.stored, raw)[tuple(map(slice, box))], corner, box)

    def _compare(self, values: Array, corner: Sequence[int], box: Sequence[int]) -> None:
        if self.element.on_heap:
            box = [1] * len(box)
            values = values[tuple(map(slice, box))]
        try:
            # Ours first: HDF5 can hang on a damaged heap.
            ours = self._ours(values, self.element)
            theirs = _theirs(read_box(self.array, self.element, corner, box), self.element)
        except (DamagedHeap, *LIBRARY_ERRORS):
            return
        if ours != theirs:
            raise NeedsH5py("a sample read directly differs from h5py's")

    def _ours(self, values: Array, element: Element) -> list[object]:
        if element.kind is ElementKind.COMPOUND:
            return [self._ours(values[name], member) for name, member in element.members.items()]
        if not element.on_heap:
            return _comparable(values, element)
        # h5py will follow every reference of the element, so each must be sound.
        data, *_ = [self._item(element, *reference) for reference in values.reshape(-1).tolist()]
        if element.item is None:
            return [data.partition(b"\0")[0]]
        return _comparable_items(np.frombuffer(data, element.item.stored), element.item)

    def _item(self, element: Element, length: int, collection: int, index: int) -> bytes:
        size = length * (element.item.converted.itemsize if element.item else 1)
        if size > _MOST_STORED_BYTES:
            raise DamagedHeap("it is too large to check quickly")
        heap = Heap.of(self.file, h5py.h5i.get_file_id(self.array))
        return heap.item(collection, index, size, for_hdf5=True) if size or collection else b""


def _comparable(values: Array, element: Element) -> list[object]:
    # Beside a variable-length member, h5py changes the padding of text.
    return (
        [] if element.kind is ElementKind.FIXED_TEXT and element.padding != h5py.h5t.STR_NULLPAD else [values.tobytes()]
    )


def _comparable_items(items: Array, item: Element) -> list[object]:
    comparable = item.kind is ElementKind.NUMBER
    return [items.astype(items.dtype.newbyteorder("=")).tobytes() if comparable else len(items)]


def _theirs(values: Array, element: Element) -> list[object]:
    if element.kind is ElementKind.COMPOUND:
        return [_theirs(values[name], member) for name, member in element.members.items()]
    if not element.on_heap:
        return _comparable(values, element)
    first = values.reshape(-1)[0]
    return (
        [first or b""] if element.item is None else _comparable_items(sequence_items(first, element.item), element.item)
    )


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
    """Say how an array is stored, from its creation properties."""
    layout = "external" if creation.get_external_count() else _LAYOUTS[creation.get_layout()]
    chunks = creation.get_chunk() if layout == "chunked" else None
    return Storage(
        layout, chunks, tuple(one.name for one in filters_of(creation)), _NOT_DIRECT.get(layout), library="h5py"
    )


def _stored_column(
    location: ArrayLocation, array: h5py.h5d.DatasetID, element: Element, fallback: str | None = None
) -> Column:
    """Return the elements as they are stored. `fallback` is a reason to read them through h5py in any case.

    A variable-length element comes as a heap reference or, through h5py, as an object.
    """
    creation = array.get_create_plist()
    storage = storage_of(creation)
    try:
        if location.file.raw is None:
            raise NeedsH5py(NOT_ON_DISK)
        if element.stored is None:
            raise NeedsH5py("HDF5 must convert its type")
        if storage.fallback or fallback:
            raise NeedsH5py(storage.fallback or fallback)
        direct = _DirectArray(location, location.file.raw, array, creation, element, element.stored, storage)
        return direct.contiguous() if storage.chunks is None else direct.chunked(storage.chunks)
    except NeedsH5py as reason:
        storage = dataclasses.replace(storage, fallback=str(reason))
        return H5pyColumn(location, array, element, storage, bool(storage.chunks) and not _misreports_chunks(array))


def _has_fill_text(creation: h5py.h5p.PropDCID) -> bool:
    value = np.zeros(1, h5py.string_dtype())
    creation.get_fill_value(value)
    return bool(value[0])


class _ChunkedArray(ChunkedColumn):
    """An HDF5 array in chunks, which has `gaps` unless all of them were written."""

    gaps: Gaps | None = None


@dataclasses.dataclass(frozen=True)
class _DirectArray:
    """Makes the column that reads an array's bytes itself, or raises NeedsH5py."""

    location: ArrayLocation
    raw: File
    array: h5py.h5d.DatasetID
    creation: h5py.h5p.PropDCID
    element: Element
    dtype: DType
    storage: Storage

    def _column(self, table: Rows, chunks: tuple[int, ...], codecs: Sequence[Codec], fill: bytes | None) -> Column:
        location, stored = self.location, (FileSet([self.raw]), table, self.array.shape, chunks, self.dtype, codecs)
        grid = ChunkGrid(location.where, *stored, row_axis=location.row_axis, fill=fill)
        decoded, kept = len(table) * math.prod(chunks) * self.dtype.itemsize, table[:, SIZE].sum(dtype=float)
        storage = dataclasses.replace(
            self.storage, neighbours="rows", compression=max(1.0, decoded / max(1.0, float(kept)))
        )
        column = _ChunkedArray(location.file, location.file.name, location.name, grid, storage)
        if fill is not None:
            column.gaps = gaps_of(self.creation)
        return column

    def _fill(self, corner: tuple[int, ...]) -> bytes:
        """Ask h5py for an unwritten element, since that is not always the declared fill value."""
        if not self.element.on_heap:
            return read_box(self.array, self.element, corner, [1] * len(corner)).tobytes()
        # HDF5 fails to read a variable-length fill value from a read-only file, so there the declared one is used.
        declared = self.creation.fill_value_defined() == h5py.h5d.FILL_VALUE_USER_DEFINED
        if declared and (self.element.kind is not ElementKind.VARIABLE_TEXT or _has_fill_text(self.creation)):
            raise NeedsH5py("its unwritten parts have a variable-length fill value")
        return bytes(self.dtype.itemsize)

    def contiguous(self) -> Column:
        shape, axis, dtype = self.array.shape, self.location.row_axis, self.dtype
        size, written = math.prod(shape) * dtype.itemsize, self.array.get_storage_size()
        if size == 0:
            empty = (shape[axis], *shape[:axis], *shape[axis + 1 :], *dtype.shape)
            return ContiguousColumn(self.raw, self.location.name, 0, empty, dtype.base)
        if written == 0:
            # The offset means nothing then: behind a user block it is not even None.
            chunks = tuple(1 if other == axis else length for other, length in enumerate(shape))
            nothing, fill = np.empty((0, 4), np.int64), self._fill((0,) * len(shape))
            return self._column(nothing, chunks, (), fill)
        offset = self.array.get_offset()
        if offset is None or written != size:
            raise NeedsH5py("its stored size does not match its shape and type")
        SpotCheck(self.raw, self.array, self.element, self.dtype).contiguous(offset)
        # Made in either case, because it checks that the array lies within the file.
        by_first_axis = ContiguousColumn(self.raw, self.location.name, offset, shape + dtype.shape, dtype.base)
        if axis == 0:
            return by_first_axis
        if axis == 1 and len(shape) == 2 and shape[0] <= _MOST_PLANES and not dtype.shape:
            return PlanarColumn(self.raw, self.location.name, offset, shape, dtype)
        # Each position on the earlier axes starts a stretch that has a piece of every row: in effect, a chunk.
        table = np.zeros((math.prod(shape[:axis]), 4), np.int64)
        table[:, KEY], table[:, SIZE] = np.arange(len(table)), size // len(table)
        table[:, OFFSET] = offset + table[:, KEY] * table[:, SIZE]
        return self._column(table, (1,) * axis + shape[axis:], (), None)

    def chunked(self, chunks: tuple[int, ...]) -> Column:
        shape, axis, filters = self.array.shape, self.location.row_axis, filters_of(self.creation)
        if len(chunks) != len(shape) or 0 in chunks:
            raise NeedsH5py("its chunks do not match its shape")
        if filters:
            check_chunk_size(self.location.where, math.prod(chunks) * self.dtype.itemsize)
        codecs = codecs_of(filters)
        table = chunk_table(self.array, self.creation, self.dtype.itemsize, axis)
        if len(table):
            SpotCheck(self.raw, self.array, self.element, self.dtype).chunked(table, chunks, filters, axis)
        complete = len(table) == math.prod(grid_of(shape, chunks))
        fill = None if complete else self._fill(corner_of(_first_unwritten(table), shape, chunks, axis))
        return self._column(table, chunks, codecs, fill)


def _describe(file: Hdf5File, array: h5py.Dataset, row_axis: int) -> tuple[ArrayLocation, Element]:
    location = ArrayLocation(file.holder(array), h5py.h5i.get_name(array.id) or b"", row_axis)
    if not array.shape:
        raise unsupported(location.where, "a single value or none instead of rows")
    if not 0 <= row_axis < len(array.shape):
        raise ValueError(f"{location.where}: its shape is {array.shape}, so the rows cannot lie along axis {row_axis}.")
    try:
        with reporting(location.where):
            return location, describe_array(array.id)
    except UnsupportedType as error:
        raise unsupported(location.where, error) from error


def _heap(location: ArrayLocation, array: h5py.Dataset, element: Element) -> Heap | None:
    return Heap.of(location.file.raw, h5py.h5i.get_file_id(array.id)) if location.file.raw and element.on_heap else None


def _left_out(element: Element) -> list[str]:
    return [*element.left_out, *(name for member in element.members.values() for name in _left_out(member))]


def array_column(file: Hdf5File, array: h5py.Dataset, row_axis: int = 0) -> Column:
    """Return the rows of `array` along `row_axis`. A compound array gives a structured dtype."""
    location, element = _describe(file, array, row_axis)
    if _left_out(element):
        raise unsupported(location.where, f"references or times in the members {listing(_left_out(element))}")
    with reporting(location.where):
        objects = element.kind is ElementKind.COMPOUND and element.on_heap
        stored = _stored_column(location, array.id, element, "its rows hold Python objects" if objects else None)
        return sample_column(stored, element, _heap(location, array, element))


def member_columns(file: Hdf5File, array: h5py.Dataset, row_axis: int = 0) -> dict[str, Column]:
    """Return a column for each member of a compound array that can be part of a batch. They share one read."""
    location, element = _describe(file, array, row_axis)
    with reporting(location.where):
        stored, heap = _stored_column(location, array.id, element), _heap(location, array, element)

    def below(parent: Element, path: tuple[str, ...]) -> dict[str, Column]:
        columns = {}
        for name, member in parent.members.items():
            if member.kind is ElementKind.COMPOUND:
                columns.update(below(member, (*path, name)))
            else:
                columns["/".join((*path, name))] = sample_column(Member(stored, (*path, name)), member, heap)
        return columns

    return below(element, ())
