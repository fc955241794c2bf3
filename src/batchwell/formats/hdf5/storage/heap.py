"""Variable-length elements, read from the file's global heap.

An array holds a reference for each: its length, the address of a collection, and an index. A collection is a header
and then objects in any order, each with a header that gives its index and size.
"""

from __future__ import annotations

from collections.abc import Callable

import h5py
import numpy as np

from batchwell._native.arrays import Array, Bytes, Rows
from batchwell.errors import DataError
from batchwell.formats.hdf5.storage.limits import MAX_ITEM_BYTES
from batchwell.io.context import ReadContext
from batchwell.io.local import LOCAL
from batchwell.io.store import File

SIGNATURE = b"GCOL\x01"
HEADER_BYTES = 16
WINDOW_BYTES = 1 << 15


class DamagedHeap(Exception):
    """The message says what is wrong with the item."""


class Heap:
    def __init__(self, file: File, opened: h5py.h5f.FileID) -> None:
        creation = opened.get_create_plist()
        self._file = file
        # Unlike the offsets that h5py reports, heap addresses count from the end of the user block.
        self._base: int = creation.get_userblock()
        self._size_width: int = min(8, creation.get_sizes()[1])

    def read(
        self, references: Array, itemsize: int, context: ReadContext, locate: Callable[[int], str]
    ) -> tuple[Bytes, Rows]:
        """The items of a flat array of references: their bytes, and the edges between them."""
        from batchwell.formats.hdf5.storage import heap_kernels
        from batchwell.io import local_kernels

        lengths, collections, indices = (references[name].astype(np.int64) for name in references.dtype.names or ())
        edges = np.empty(len(references) + 1, np.int64)
        large = heap_kernels.add_up(lengths, itemsize, min(MAX_ITEM_BYTES, self._file.size), edges)
        if large >= 0:
            raise DataError(
                f"{locate(large)}: a variable-length item claims {int(lengths[large]) * itemsize:,} bytes, more than "
                f"the file holds or than the limit of {MAX_ITEM_BYTES:,}. If the file is damaged, restore it."
            )
        if edges[-1] > self._file.size and int(np.unique(references)["length"].sum()) * itemsize > self._file.size:
            raise DataError(
                f"{locate(int(lengths.argmax()))}: this and other variable-length items claim more bytes than the file "
                "holds. It is damaged; restore it from its source."
            )
        out, done = context.empty((int(edges[-1]),), np.uint8), False
        if local_kernels.CAN_READ:
            with LOCAL.reading(self._file) as descriptor:
                geometry = (self._base, self._size_width, self._file.size)
                done = heap_kernels.read_items(descriptor.number, *geometry, collections, indices, edges, out)
        # The plain loop serves platforms without pread, and finds out why the kernel stopped.
        if not done:
            self._read_plainly(collections, indices, edges, out, locate)
        context.bytes_read += len(out)
        return out, edges

    def _read_plainly(
        self, collections: Rows, indices: Rows, edges: Rows, out: Bytes, locate: Callable[[int], str]
    ) -> None:
        current, objects = None, {}
        for place in np.argsort(collections, kind="stable").tolist():
            start, stop = edges[place : place + 2].tolist()
            try:
                if start < stop:
                    if collections[place] != current:
                        current = int(collections[place])
                        objects = self.objects(current)
                    out[start:stop] = np.frombuffer(self.item(objects, int(indices[place]), stop - start), np.uint8)
            except DamagedHeap as damage:
                raise DataError(
                    f"{locate(place)}: a variable-length item is damaged: {damage}. Restore the file from its source."
                ) from damage

    def objects(self, collection: int, *, for_hdf5: bool = False) -> dict[int, tuple[int, int]]:
        """The offset and size of each object in a collection, by index.

        `for_hdf5` also checks the free space, on which HDF5 loops for ever if its size is wrong.
        """
        start = self._base + collection
        if not 0 < collection <= self._file.size - self._base - HEADER_BYTES:
            raise DamagedHeap("its address is outside the file")
        window = self._file.read(start, min(WINDOW_BYTES, self._file.size - start))
        end = start + self._size(window, 0)
        if not window.startswith(SIGNATURE) or end > self._file.size:
            raise DamagedHeap(f"there is no heap collection at byte {start:,}")
        objects: dict[int, tuple[int, int]] = {}
        at = start + HEADER_BYTES
        while at + HEADER_BYTES <= end:
            if at + HEADER_BYTES > start + len(window):
                start, window = at, self._file.read(at, min(WINDOW_BYTES, end - at))
            index, size = int.from_bytes(window[at - start : at - start + 2], "little"), self._size(window, at - start)
            if index == 0:
                if for_hdf5 and size != end - at:
                    raise DamagedHeap("the free space in its heap collection has the wrong size")
                break
            if size > end - at - HEADER_BYTES or index in objects:
                raise DamagedHeap(f"the heap object at byte {at:,} has an impossible size or index")
            objects[index] = (at + HEADER_BYTES, size)
            at += HEADER_BYTES + -(-size // 8) * 8
        return objects

    def _size(self, window: bytes, header: int) -> int:
        return int.from_bytes(window[header + 8 : header + 8 + self._size_width], "little")

    def item(self, objects: dict[int, tuple[int, int]], index: int, size: int) -> bytes:
        if index not in objects or objects[index][1] != size:
            raise DamagedHeap(f"its heap collection has no object {index} of {size:,} bytes")
        return self._file.read(*objects[index])
