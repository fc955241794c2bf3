"""Reads the rows of one HDF5 array in the types that h5py gave to Fuel."""

from __future__ import annotations

import functools

import h5py
import numpy as np

from batchwell._native.arrays import Array, DType, Rows, Values
from batchwell.dataset.column import Column, read_decoded
from batchwell.dataset.field import sample_bytes
from batchwell.dataset.memory import MemoryColumn
from batchwell.formats.hdf5.columns import array_column
from batchwell.formats.hdf5.conventions import is_boolean, with_booleans
from batchwell.formats.hdf5.files import Hdf5File, bytes_of
from batchwell.formats.hdf5.fuel import with_shapes
from batchwell.io.context import ReadContext

# Labels and the like are cached: reading a few bytes costs a system call, as does reading an image.
_MAX_CACHED_ROW_BYTES = 64
_MAX_CACHED_BYTES = 1 << 24


def object_array(samples: Values) -> Array:
    """Return the samples on one axis of objects, even if their shapes agree."""
    return np.fromiter(samples, object, len(samples))


def _encoded(text: Values | str) -> object:
    return bytes_of(text) if isinstance(text, str) else [_encoded(item) for item in text]


def _with_boolean_members(dtype: DType, array: h5py.Dataset, member: tuple[str, ...] = ()) -> DType:
    """Return a compound type in which the members that the file marks as boolean are so."""
    base: DType
    if dtype.base.names:
        names = dtype.base.names
        base = np.dtype([(name, _with_boolean_members(dtype.base[name], array, (*member, name))) for name in names])
    else:
        base = np.dtype(bool) if dtype.base == np.uint8 and is_boolean(array, member) else dtype.base
    return np.dtype((base, dtype.shape)) if dtype.shape else base


class FuelSource:
    """All the rows of one array. Make it inside `file.opened()`."""

    def __init__(self, file: Hdf5File, array: h5py.Dataset) -> None:
        self.shape: tuple[int, ...] = array.shape
        self._column = with_shapes(file.name, with_booleans(array_column(file, array), array), array)
        self._may_change = file.raw is None
        self.dtype = self._column.field.dtype
        if array.dtype.base.kind in "SO":
            self.dtype = np.dtype(array.dtype.base.str)
        elif self.dtype.names:
            self.dtype = _with_boolean_members(self.dtype, array)

    def __len__(self) -> int:
        return self.shape[0]

    @functools.cached_property
    def _cached_if_small(self) -> Column:
        column = self._column
        row_bytes = sample_bytes(column.field)
        if self._may_change or row_bytes is None:
            return column
        if row_bytes > _MAX_CACHED_ROW_BYTES or row_bytes * len(self) > _MAX_CACHED_BYTES:
            return column
        # One read of everything decodes each chunk once, where shuffled requests would do so again and again.
        return MemoryColumn(read_decoded(column, np.arange(len(self), dtype=np.int64), ReadContext()), column.field)

    def read(self, rows: Rows, context: ReadContext) -> Array:
        """Return rows in the form that h5py gave to Fuel."""
        values = read_decoded(self._cached_if_small, rows, context)
        if self.dtype.kind == "S":
            return np.array(_encoded(values), self.dtype)
        if self.dtype.kind == "O" and len(self.shape) == 1:
            return object_array(values)
        return np.asarray(values, self.dtype)

    def close(self) -> None:
        self._column.close()
