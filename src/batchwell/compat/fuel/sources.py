"""The core's columns, with their values in the forms that h5py and PyTables gave to Fuel."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import h5py
import numpy as np

from batchwell._native.arrays import Array, Rows
from batchwell.dataset.column import Column, read_decoded
from batchwell.dataset.field import sample_bytes
from batchwell.dataset.memory import MemoryColumn
from batchwell.formats.hdf5.columns import array_column
from batchwell.formats.hdf5.conventions import is_boolean, with_booleans
from batchwell.formats.hdf5.fuel_shapes import with_shapes
from batchwell.formats.hdf5.nodes import bytes_of
from batchwell.formats.hdf5.storage.handles import Hdf5File
from batchwell.formats.shared.split_names import Parts
from batchwell.io.context import ReadContext

# Labels and the like are kept in memory: reading a few bytes costs a system call, as does reading an image.
_LONGEST_KEPT_ROW = 64
_MOST_KEPT_BYTES = 1 << 24


def object_array(samples: Sequence[Any] | Array) -> Array:
    """One axis of objects, even if the samples' shapes agree."""
    return np.fromiter(samples, object, len(samples))


def _encoded(text: Any) -> Any:
    return [_encoded(item) for item in text] if isinstance(text, list) else bytes_of(text)


def _with_boolean_members(dtype: np.dtype[Any], array: h5py.Dataset, member: Parts = ()) -> np.dtype[Any]:
    base: np.dtype[Any]
    if dtype.base.names:
        names = dtype.base.names
        base = np.dtype([(name, _with_boolean_members(dtype.base[name], array, (*member, name))) for name in names])
    else:
        base = np.dtype(bool) if dtype.base == np.uint8 and is_boolean(array, member) else dtype.base
    return np.dtype((base, dtype.shape)) if dtype.shape else base


class Source:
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
    def _fastest(self) -> Column:
        column, size = self._column, sample_bytes(self._column.field)
        if self._may_change or size is None or size > _LONGEST_KEPT_ROW or size * len(self) > _MOST_KEPT_BYTES:
            return column
        return MemoryColumn(read_decoded(column, np.arange(len(self), dtype=np.int64), ReadContext()), column.field)

    def read(self, rows: Rows, context: ReadContext) -> Array:
        values = read_decoded(self._fastest, rows, context)
        if self.dtype.kind == "S":
            return np.array(_encoded(values), self.dtype)
        if self.dtype.kind == "O" and len(self.shape) == 1:
            return object_array(values)
        return np.asarray(values, self.dtype)

    def close(self) -> None:
        self._column.close()
