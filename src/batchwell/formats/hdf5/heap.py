"""Reads variable-length elements from a file's global heap.

An array holds a reference for each: its length, the address of a collection, and an index. A collection is a header
and then objects in any order, each with a header that gives its index and size.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import NamedTuple

import h5py
import numpy as np

from batchwell._native.arrays import Array, Bytes, Rows, ceil_div
from batchwell.errors import DataError
from batchwell.io.context import ReadContext
from batchwell.io.store import File, FileSet

MAX_ITEM_BYTES = 1 << 30
_HEADER_BYTES = 16
_WINDOW_BYTES = 1 << 15


class DamagedHeap(Exception):
    """An item on the heap is damaged. The message says how."""


class Heap(NamedTuple):
    """The global heap of one file. Its methods need no kernel, so they serve while opening and to explain damage."""

    file: File
    base: int  # Unlike the offsets that h5py reports, heap addresses count from the end of the user block.
    size_width: int

    @classmethod
    def of(cls, file: File, opened: h5py.h5f.FileID) -> Heap:
        """Return the heap of `file`, which h5py has open as `opened`."""
        creation = opened.get_create_plist()
        return cls(file, creation.get_userblock(), min(8, creation.get_sizes()[1]))

    def item(self, collection: int, index: int, size: int, *, for_hdf5: bool = False) -> bytes:
        """Return one item, having checked its whole collection.

        `for_hdf5` also checks the free space, on which HDF5 loops for ever if its size is wrong.
        """
        offset, stored_size = self._objects(collection, for_hdf5).get(index, (0, None))
        if stored_size != size:
            raise DamagedHeap(f"its heap collection has no object {index} of {size:,} bytes")
        return self.file.read(offset, size)

    def _objects(self, collection: int, for_hdf5: bool) -> dict[int, tuple[int, int]]:
        """Return the offset and size of each object in a collection, by index."""
        start = self.base + collection
        if not 0 < collection <= self.file.size - self.base - _HEADER_BYTES:
            raise DamagedHeap("its address is outside the file")
        window = self.file.read(start, min(_WINDOW_BYTES, self.file.size - start))
        end = start + self._size(window, 0)
        if not window.startswith(b"GCOL\x01") or end > self.file.size:
            raise DamagedHeap(f"there is no heap collection at byte {start:,}")
        objects: dict[int, tuple[int, int]] = {}
        position = start + _HEADER_BYTES
        while position + _HEADER_BYTES <= end:
            if position + _HEADER_BYTES > start + len(window):
                start = position
                window = self.file.read(position, min(_WINDOW_BYTES, end - position))
            index = int.from_bytes(window[position - start : position - start + 2], "little")
            size = self._size(window, position - start)
            if index == 0:
                if for_hdf5 and size != end - position:
                    raise DamagedHeap("the free space in its heap collection has the wrong size")
                break
            if size > end - position - _HEADER_BYTES or index in objects:
                raise DamagedHeap(f"the heap object at byte {position:,} has an impossible size or index")
            objects[index] = (position + _HEADER_BYTES, size)
            position += _HEADER_BYTES + ceil_div(size, 8) * 8
        return objects

    def _size(self, window: bytes, header: int) -> int:
        return int.from_bytes(window[header + 8 : header + 8 + self.size_width], "little")


class HeapReader:
    """Fetches a batch of items from the heaps of some files of one store, in a few calls of that store."""

    def __init__(self, heaps: Iterable[Heap]) -> None:
        self.heaps = tuple(heaps)
        self._files = FileSet(heap.file for heap in self.heaps)
        self._table = np.array([(heap.base, heap.size_width, heap.file.size) for heap in self.heaps], np.int64)

    def read(
        self, references: Array, owners: Rows, itemsize: int, context: ReadContext, locate: Callable[[int], str]
    ) -> tuple[Bytes, Rows]:
        """Return the bytes of the items that the flat `references` name in the heaps `owners`, and each one's start."""
        from batchwell.formats.hdf5 import heap_kernels as kernels

        lengths, collections, indices = (references[name].astype(np.int64) for name in references.dtype.names or ())
        sizes, total, too_large, exceed_file = kernels.measure(self._table, owners, lengths, itemsize, MAX_ITEM_BYTES)
        if too_large >= 0:
            raise DataError(
                f"{locate(too_large)}: a variable-length item claims {int(lengths[too_large]) * itemsize:,} bytes, "
                f"more than the file holds or than the limit of {MAX_ITEM_BYTES:,}. If the file is damaged, restore it."
            )
        if exceed_file:
            self._refuse_excess(references, owners, itemsize, locate)

        out = context.empty((total,), np.uint8)
        starts = np.zeros(len(sizes), np.int64)
        items, free = self._walk(owners, collections, indices, sizes, out, starts, locate)
        ranges = kernels.remaining_ranges(items, owners, starts)
        if free:
            self._files.read_ranges(ranges[1], ranges[2], out[:free], ReadContext(), ranges[0])
        # The counter is of the items' bytes, without the headers and neighbours that a window brings along.
        context.bytes_read += total
        return out, starts

    def _refuse_excess(self, references: Array, owners: Rows, itemsize: int, locate: Callable[[int], str]) -> None:
        """Refuse distinct items that add up to more than their file. Repeated rows can rightly do so."""
        for owner in np.unique(owners).tolist():
            if int(np.unique(references[owners == owner])["length"].sum()) * itemsize > self._files[owner].size:
                longest = int(np.where(owners == owner, references["length"], 0).argmax())
                raise DataError(
                    f"{locate(longest)}: this and other variable-length items claim more bytes than the file holds. "
                    "It is damaged; restore it from its source."
                )

    def offsets(self, references: Array, itemsize: int) -> Rows:
        """Return the byte at which each item starts in the first file, or 0 for an empty one."""
        lengths, collections, indices = (references[name].astype(np.int64) for name in references.dtype.names or ())
        owners, offsets = np.zeros((2, len(lengths)), np.int64)
        items = self._walk(owners, collections, indices, lengths * itemsize, np.empty(0, np.uint8), offsets, str)[0]
        offsets[items[0]] = items[-1]
        return offsets

    def _walk(
        self,
        owners: Rows,
        collections: Rows,
        indices: Rows,
        sizes: Rows,
        out: Bytes,
        starts: Rows,
        locate: Callable[[int], str],
    ) -> tuple[Rows, int]:
        """Find the items, and copy those that come along into `out`. Return their table, and the room that is left."""
        from batchwell.formats.hdf5 import heap_kernels as kernels

        walks, items, damaged = kernels.plan_walks(self._table, owners, collections, indices, sizes, int(sizes.sum()))
        free = len(out)
        while damaged < 0:
            chosen, ranges, size = kernels.next_windows(walks)
            if not size:
                return items, free
            windows = np.empty(size, np.uint8)
            self._files.read_ranges(ranges[1], ranges[2], windows, ReadContext(), ranges[0])
            free, damaged = kernels.walk_windows(self._table, walks, chosen, items, windows, out, free, starts)
        reference = (int(numbers[damaged]) for numbers in (collections, indices, sizes))
        cause = _damage(self.heaps[owners[damaged]], *reference)
        raise DataError(
            f"{locate(damaged)}: a variable-length item is damaged: {cause}. Restore the file from its source."
        )


def _damage(heap: Heap, collection: int, index: int, size: int) -> str:
    """Say what is wrong with an item at which the kernels stopped."""
    try:
        heap.item(collection, index, size)
    except DamagedHeap as damage:
        return str(damage)
    return "its heap collection changed while it was read"
