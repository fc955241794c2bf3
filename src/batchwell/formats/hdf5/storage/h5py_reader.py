"""Reads through h5py, in the forms that the direct path gives. Call these under the lock."""

from __future__ import annotations

import functools
import io
from collections.abc import Sequence
from typing import Any

import h5py
import numpy as np

from batchwell._native.arrays import Array, Rows
from batchwell.formats.hdf5.storage.elements import Element


def library_dtype(element: Element) -> np.dtype[Any]:
    """The dtype of what this module reads: the stored bytes, unless h5py must make objects or convert numbers."""
    return element.converted if element.on_heap or element.stored is None else element.stored


def _read(array: h5py.h5d.DatasetID, element: Element, selection: h5py.h5s.SpaceID, shape: Sequence[int]) -> Array:
    dtype = library_dtype(element)
    # Zeros, because HDF5 leaves the memory alone where nothing was written and the fill time is "never".
    out = np.zeros(shape, dtype)
    if out.size:
        memory = h5py.h5s.create_simple(tuple(shape)) if shape else h5py.h5s.create(h5py.h5s.SCALAR)
        as_stored = element.stored is not None and not element.on_heap
        array.read(memory, selection, out, array.get_type() if as_stored else h5py.h5t.py_create(dtype))
    return out


def read_whole(array: h5py.h5d.DatasetID, element: Element) -> Array:
    return _read(array, element, h5py.h5s.ALL, array.shape)


def read_box(array: h5py.h5d.DatasetID, element: Element, corner: Sequence[int], shape: Sequence[int]) -> Array:
    selection = array.get_space()
    selection.select_hyperslab(tuple(corner), tuple(shape))
    return _read(array, element, selection, shape)


def read_rows(array: h5py.h5d.DatasetID, element: Element, rows: Rows, row_axis: int, spare_rows: int) -> Array:
    """Read increasing rows in one call, so that HDF5 decodes each chunk once. The result has its rows first.

    A selection of many pieces is slow, so up to `spare_rows` unwanted rows in between are read too.
    """
    corner, shape = [0] * array.rank, list(array.shape)
    span = int(rows[-1] - rows[0]) + 1
    if span - len(rows) <= spare_rows:
        corner[row_axis], shape[row_axis] = int(rows[0]), span
        values = np.moveaxis(read_box(array, element, corner, shape), row_axis, 0)
        return values if span == len(rows) else values[rows - rows[0]]
    selection = array.get_space()
    selection.select_none()
    starts = np.flatnonzero(np.diff(rows, prepend=-2) != 1)
    for corner[row_axis], shape[row_axis] in zip(
        rows[starts].tolist(), np.diff(starts, append=len(rows)).tolist(), strict=True
    ):
        selection.select_hyperslab(tuple(corner), tuple(shape), op=h5py.h5s.SELECT_OR)
    shape[row_axis] = len(rows)
    return np.moveaxis(_read(array, element, selection, shape), row_axis, 0)


@functools.cache
def _mislabels_byte_order() -> bool:
    """Whether h5py calls the numbers in a variable-length array native without swapping them, as 3.16 does."""
    foreign = np.dtype(np.int16).newbyteorder()
    with h5py.File(io.BytesIO(), "w") as file:
        probe = file.create_dataset("probe", (2,), h5py.vlen_dtype(foreign))
        probe[0] = np.array([1, 2], foreign)
        return bool(probe[0][0] != 1)


def sequence_items(sequence: Array | None, item: Element) -> Array:
    """The items of a variable-length array as h5py gave it, in their true byte order."""
    dtype = item.converted
    if sequence is None or not sequence.size:
        return np.empty(0, dtype)
    if dtype.names is None and not dtype.base.isnative and _mislabels_byte_order():
        return sequence.view(dtype.base)
    return sequence
