"""Checks while opening that reading an array directly gives what h5py gives."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

import h5py
import numpy as np

from batchwell._native.arrays import Array, DType, Rows
from batchwell.codecs.chunks import corner_of
from batchwell.codecs.filters import (
    FLETCHER32,
    GZIP,
    LZF,
    SHUFFLE,
    Codec,
    call_library,
    room_for,
)
from batchwell.formats.hdf5.chunk_listing import NeedsH5py, codecs_of
from batchwell.formats.hdf5.elements import Element, ElementKind, sequence_items
from batchwell.formats.hdf5.files import LIBRARY_ERRORS
from batchwell.formats.hdf5.filters import Filter
from batchwell.formats.hdf5.h5py_reader import read_box
from batchwell.formats.hdf5.heap import DamagedHeap, Heap
from batchwell.io.store import File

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
            # The direct read comes first: HDF5 can hang on a damaged heap.
            direct = self._direct_values(values, self.element)
            expected = _h5py_values(read_box(self.array, self.element, corner, box), self.element)
        except (DamagedHeap, *LIBRARY_ERRORS):
            return
        if direct != expected:
            raise NeedsH5py("a sample read directly differs from h5py's")

    def _direct_values(self, values: Array, element: Element) -> list[object]:
        if element.kind is ElementKind.COMPOUND:
            return [self._direct_values(values[name], member) for name, member in element.members.items()]
        if not element.on_heap:
            return _comparable(values, element)
        # h5py will follow every reference of the element, so each must be intact.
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
    if element.kind is ElementKind.FIXED_TEXT and element.padding != h5py.h5t.STR_NULLPAD:
        return []
    return [values.tobytes()]


def _comparable_items(items: Array, item: Element) -> list[object]:
    comparable = item.kind is ElementKind.NUMBER
    return [items.astype(items.dtype.newbyteorder("=")).tobytes() if comparable else len(items)]


def _h5py_values(values: Array, element: Element) -> list[object]:
    if element.kind is ElementKind.COMPOUND:
        return [_h5py_values(values[name], member) for name, member in element.members.items()]
    if not element.on_heap:
        return _comparable(values, element)
    first = values.reshape(-1)[0]
    if element.item is None:
        return [first or b""]
    return _comparable_items(sequence_items(first, element.item), element.item)
