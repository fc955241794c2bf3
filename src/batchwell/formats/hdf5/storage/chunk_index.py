"""Asks HDF5 where an array's chunks are, and doubts the answers that are known to be wrong."""

from __future__ import annotations

import array as flat
import ctypes
import functools
import math
from collections.abc import Sequence
from typing import Any

import h5py
import numpy as np

from batchwell._native.arrays import Rows
from batchwell._native.symbols import address_of
from batchwell.codecs.chunk_tables import KEY, OFFSET, SIZE, SKIPPED
from batchwell.codecs.chunks import grid_of, key_order
from batchwell.codecs.filters import Codec
from batchwell.formats.hdf5.storage.filters import Filter, codec_of

ALL_SKIPPED = 0xFFFFFFFF

_EXTENSIBLE_ARRAY = 4
_DONT_FILTER_PARTIAL_CHUNKS = 2


class NeedsH5py(Exception):
    """The message says why the array must be read through h5py."""


@functools.cache
def _library_function(name: str) -> Any:
    address = address_of(name, "h5py.h5p")
    return address and ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.c_int64, ctypes.POINTER(ctypes.c_int))(address)


def _ask(name: str, identifier: int) -> int | None:
    """Call a function of HDF5 that h5py does not wrap. None if there is no answer."""
    function, answer = _library_function(name), ctypes.c_int()
    with h5py._objects.phil:
        return answer.value if function and function(identifier, ctypes.byref(answer)) >= 0 else None


def codecs_of(filters: Sequence[Filter]) -> tuple[Codec, ...]:
    steps = [codec_of(one) for one in filters]
    if None in steps:
        raise NeedsH5py(f"only HDF5 decodes {filters[steps.index(None)].name}")
    return tuple(step for step in steps if step is not None)


def _check_positions_can_be_trusted(array: h5py.h5d.DatasetID) -> None:
    unlimited = [axis for axis, size in enumerate(array.get_space().get_simple_extent_dims(True)) if size >= 1 << 63]
    suspect = len(unlimited) == 1 and unlimited != [0]
    if suspect and _ask("H5Dget_chunk_index_type", array.id) in (None, _EXTENSIBLE_ARRAY):
        raise NeedsH5py("HDF5 misreports where chunks lie when the one unlimited axis is not the first")


def _list_chunks(array: h5py.h5d.DatasetID, rank: int) -> Rows:
    """For each chunk: offset, size, skipped filters and position."""
    if not hasattr(array, "chunk_iter"):
        raise NeedsH5py("this build of HDF5 cannot list chunks")
    numbers = flat.array("Q")
    array.chunk_iter(lambda one: numbers.extend((one.byte_offset or 0, one.size, one.filter_mask, *one.chunk_offset)))
    return np.frombuffer(numbers, np.int64).reshape(-1, 3 + rank)


def chunk_table(array: h5py.h5d.DatasetID, creation: h5py.h5p.PropDCID, itemsize: int, row_axis: int) -> Rows:
    """The chunks that were written. Offsets and sizes are as the file gives them, so they may be anything."""
    shape, chunks = array.shape, creation.get_chunk()
    grid = grid_of(shape, chunks)
    if math.prod(grid) >= 1 << 62:
        raise NeedsH5py("it has too many chunks to number")
    _check_positions_can_be_trusted(array)
    listed = _list_chunks(array, len(shape))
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
            table[partial, SKIPPED] = ALL_SKIPPED
    del listed
    if (np.diff(table[:, KEY]) <= 0).any():
        table = table[np.argsort(table[:, KEY])]
        if (np.diff(table[:, KEY]) == 0).any():
            raise NeedsH5py("HDF5 lists a chunk twice")
    return table


def first_unwritten(table: Rows) -> int:
    """The lowest key that `table` lacks."""
    gaps = np.flatnonzero(table[:, KEY] != np.arange(len(table)))
    return int(gaps[0]) if len(gaps) else len(table)
