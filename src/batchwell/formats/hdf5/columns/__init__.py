"""From one HDF5 array to the column that reads it."""

from __future__ import annotations

import h5py

from batchwell.dataset.column import Column
from batchwell.formats.arrays import memory_column
from batchwell.formats.contiguous import ContiguousColumn
from batchwell.storage.hdf5.handles import Hdf5File


def array_column(file: Hdf5File, array: h5py.Dataset, row_axis: int = 0) -> Column:
    """Describe `array`, with rows along `row_axis`. Call inside `file.opened()`."""
    offset = array.id.get_offset()
    if file.raw and offset and row_axis == 0 and array.dtype.kind in "biuf":
        return ContiguousColumn(file.raw, array.name, offset, array.shape, array.dtype)
    return memory_column(array.name, array[()], "_" * row_axis + "n" + "_" * (array.ndim - row_axis - 1))
