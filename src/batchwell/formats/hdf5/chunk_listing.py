"""Lists an array's chunks and their codecs, so that they can be read without HDF5."""

from __future__ import annotations

import array as flat
import ctypes
import functools
import math
from collections.abc import Callable, Sequence

import h5py
import numpy as np

from batchwell._native.arrays import Rows
from batchwell._native.symbols import address_of
from batchwell.codecs.chunk_tables import KEY, OFFSET, SIZE, SKIPPED
from batchwell.codecs.chunks import grid_of, key_order
from batchwell.codecs.filters import (
    BITSHUFFLE,
    LZ4,
    NAMES,
    SHUFFLE,
    ZSTD,
    Codec,
)
from batchwell.formats.hdf5.filters import Filter

_ALL_SKIPPED = 0xFFFFFFFF
# The codec that each of bitshuffle's own numbers stands for.
_BITSHUFFLE_CODECS = {0: 0, 2: LZ4, 3: ZSTD}
_EXTENSIBLE_ARRAY = 4
_DONT_FILTER_PARTIAL_CHUNKS = 2


class NeedsH5py(Exception):
    """An array cannot be read directly, and must go through h5py. The message says why."""


@functools.cache
def _library_function(name: str) -> Callable[..., int] | None:
    address = address_of(name, "h5py.h5p")
    return ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.c_int64, ctypes.POINTER(ctypes.c_int))(address) if address else None


def _query_library(name: str, identifier: int) -> int | None:
    """Call a function of HDF5 that h5py does not wrap. Return None if there is no answer."""
    function, answer = _library_function(name), ctypes.c_int()
    with h5py._objects.phil:  # noqa: SLF001
        return answer.value if function and function(identifier, ctypes.byref(answer)) >= 0 else None


def _codec_of(hdf5_filter: Filter) -> Codec:
    parameters = (*hdf5_filter.parameters, 0, 0, 0, 0, 0)
    if hdf5_filter.number == SHUFFLE:
        return Codec(SHUFFLE, parameters[0])
    if hdf5_filter.number == BITSHUFFLE:
        width, block, codec = parameters[2:5]
        if width and block % 8 == 0 and codec in _BITSHUFFLE_CODECS:
            return Codec(BITSHUFFLE, width, block, _BITSHUFFLE_CODECS[codec])
    elif hdf5_filter.number in NAMES:
        return Codec(hdf5_filter.number)
    raise NeedsH5py(f"only HDF5 decodes {hdf5_filter.name}")


def codecs_of(filters: Sequence[Filter]) -> tuple[Codec, ...]:
    """Return the codec that undoes each filter, or raise NeedsH5py."""
    return tuple(map(_codec_of, filters))


def misreports_chunks(array: h5py.h5d.DatasetID) -> bool:
    """Tell whether HDF5 may list wrong positions, as it does if the one unlimited axis is not the first."""
    unlimited = [axis for axis, size in enumerate(array.get_space().get_simple_extent_dims(True)) if size >= 1 << 63]
    suspect = len(unlimited) == 1 and unlimited != [0]
    return suspect and _query_library("H5Dget_chunk_index_type", array.id) in (None, _EXTENSIBLE_ARRAY)


def list_chunks(array: h5py.h5d.DatasetID, rank: int) -> Rows:
    """Return each chunk's offset, size, skipped filters and position."""
    if not hasattr(array, "chunk_iter"):
        raise NeedsH5py("this build of HDF5 cannot list chunks")
    numbers = flat.array("Q")
    array.chunk_iter(
        lambda chunk: numbers.extend((chunk.byte_offset or 0, chunk.size, chunk.filter_mask, *chunk.chunk_offset))
    )
    return np.frombuffer(numbers, np.int64).reshape(-1, 3 + rank)


def chunk_table(array: h5py.h5d.DatasetID, creation: h5py.h5p.PropDCID, itemsize: int, row_axis: int) -> Rows:
    """List the chunks that were written, or raise NeedsH5py where HDF5's answers are known to be wrong.

    Offsets and sizes are as the file gives them, so they may be anything.
    """
    shape, chunks = array.shape, creation.get_chunk()
    grid = grid_of(shape, chunks)
    if math.prod(grid) >= 1 << 62:
        raise NeedsH5py("it has too many chunks to number")
    if misreports_chunks(array):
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
        options = _query_library("H5Pget_chunk_opts", creation.id)
        if options is None and not table[partial, SKIPPED].all():
            raise NeedsH5py("its partial chunks may be unfiltered")
        if options is not None and options & _DONT_FILTER_PARTIAL_CHUNKS:
            table[partial, SKIPPED] = _ALL_SKIPPED
    del listed
    if (np.diff(table[:, KEY]) <= 0).any():
        table = table[np.argsort(table[:, KEY])]
        if (np.diff(table[:, KEY]) == 0).any():
            raise NeedsH5py("HDF5 lists a chunk twice")
    return table
