"""Compares a little of an array, read directly, with what h5py gives. This needs no kernel, so opening stays quick.

A difference raises NeedsH5py. Damage does not: it is reported, with its row, by the read that meets it.
"""

from __future__ import annotations

import contextlib
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import h5py
import numpy as np

from batchwell._native.arrays import Array, Rows
from batchwell.codecs.chunks import corner_of
from batchwell.codecs.filters import DamagedChunk, decode_chunk
from batchwell.formats.hdf5.storage.chunk_index import NeedsH5py, codecs_of
from batchwell.formats.hdf5.storage.elements import Element, Kind
from batchwell.formats.hdf5.storage.filters import Filter, library_has
from batchwell.formats.hdf5.storage.h5py_reader import read_box, sequence_items
from batchwell.formats.hdf5.storage.heap import DamagedHeap, Heap
from batchwell.formats.hdf5.storage.opening import LIBRARY_ERRORS
from batchwell.io.store import File

_MOST_DECODED_BYTES = 1 << 18
_MOST_STORED_BYTES = 1 << 22
_CONTIGUOUS_BYTES = 4096


@dataclass(frozen=True)
class Check:
    file: File
    array: h5py.h5d.DatasetID
    element: Element
    stored: np.dtype[Any]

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
        if chunk_bytes <= _MOST_DECODED_BYTES and library_has(filters):
            with contextlib.suppress(DamagedChunk):
                values = np.ndarray(chunks, self.stored, decode_chunk(data, codecs_of(filters), skipped, chunk_bytes))
                box = [min(step, whole - start) for step, whole, start in zip(chunks, shape, corner, strict=True)]
                self._compare(values[tuple(map(slice, box))], corner, box)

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

    def _ours(self, values: Array, element: Element) -> list[Any]:
        if element.kind is Kind.COMPOUND:
            return [self._ours(values[name], member) for name, member in element.members.items()]
        if not element.on_heap:
            return _plain(values, element)
        # h5py will follow every reference of the element, so each must be sound.
        data, *_ = [self._item(element, *reference) for reference in values.reshape(-1).tolist()]
        if element.item is None:
            return [data.partition(b"\0")[0]]
        return _sequence(np.frombuffer(data, element.item.stored), element.item)

    def _item(self, element: Element, length: int, collection: int, index: int) -> bytes:
        size = length * (element.item.converted.itemsize if element.item else 1)
        if size > _MOST_STORED_BYTES:
            raise DamagedHeap("it is too large to check quickly")
        heap = Heap(self.file, h5py.h5i.get_file_id(self.array))
        return heap.item(heap.objects(collection, for_hdf5=True), index, size) if size or collection else b""


def _plain(values: Array, element: Element) -> list[Any]:
    # Beside a variable-length member, h5py changes the padding of text.
    return [] if element.kind is Kind.FIXED_TEXT and element.padding != h5py.h5t.STR_NULLPAD else [values.tobytes()]


def _sequence(items: Array, item: Element) -> list[Any]:
    comparable = item.kind is Kind.NUMBER
    return [items.astype(items.dtype.newbyteorder("=")).tobytes() if comparable else len(items)]


def _theirs(values: Array, element: Element) -> list[Any]:
    if element.kind is Kind.COMPOUND:
        return [_theirs(values[name], member) for name, member in element.members.items()]
    if not element.on_heap:
        return _plain(values, element)
    first = values.reshape(-1)[0]
    return [first or b""] if element.item is None else _sequence(sequence_items(first, element.item), element.item)
