"""Defines `from_arrays`, which makes a Dataset of arrays in memory, or of objects that read like arrays."""

from __future__ import annotations

import math
import os
import sys
import uuid
from collections.abc import Mapping
from typing import Any

import numpy as np

from batchwell._native.arrays import Array, Rows
from batchwell._native.hashing import digest
from batchwell._native.threads import LIBRARY_LOCK
from batchwell.dataset.column import Column, Storage, Wrapper
from batchwell.dataset.csr import CsrMatrix
from batchwell.dataset.dataset import Dataset, table_of
from batchwell.dataset.field import Field
from batchwell.dataset.memory import SAMPLED_ROWS, content_digest, memory_column
from batchwell.dataset.sparse import sparse_column
from batchwell.dataset.table import Source, Table
from batchwell.formats import opening
from batchwell.formats.naming import Naming
from batchwell.io.context import ReadContext

# A smaller lazy array is read whole, which is faster and lets its file be closed or deleted.
_MOST_LOADED_BYTES = 1 << 24


class _SlicedColumn(Column):
    """Reads an object such as a Zarr or Dask array by slices of rows, on one thread at a time."""

    def __init__(self, array: Any) -> None:
        self.field = Field(array.dtype.newbyteorder("="), tuple(map(int, array.shape[1:])))
        self._array, self._identity = array, uuid.uuid4().hex
        chunks = getattr(array, "chunks", None) or getattr(array, "chunkshape", None) or [1]
        self._chunk_rows = max(1, int(np.ravel(chunks[0])[0]))

    def __len__(self) -> int:
        return int(self._array.shape[0])

    def read_rows(self, rows: Rows, context: ReadContext) -> Array:
        out = context.empty((len(rows), *map(int, self._array.shape[1:])), self.field.dtype)
        order = np.argsort(rows)
        # The rows of one chunk are read as one slice, so that it is decoded once.
        for places in np.split(order, np.flatnonzero(np.diff(rows[order] // self._chunk_rows)) + 1):
            first, last = int(rows[places[0]]), int(rows[places[-1]])
            with LIBRARY_LOCK:
                values = self._array[first : last + 1]
                if np.ma.is_masked(values):
                    raise ValueError(f"Rows {first} to {last} have masked values. Pass the array's [:].filled(value).")
                out[places] = np.asarray(values)[rows[places] - first]
        return out

    def blocks(self, rows: Rows) -> Rows | None:
        return rows // self._chunk_rows if self._chunk_rows > 1 else None

    def storage(self) -> Storage:
        library = type(self._array).__module__.partition(".")[0]
        return Storage("lazy array", fallback="it is read by slicing", amplification=self._chunk_rows, library=library)

    def fingerprint(self) -> str:
        return self._identity

    def cache_key(self) -> str:
        return self._identity


class _KnownByValues(Wrapper):
    """A column with the fingerprint that its values would have in memory, so that a saved state serves for both."""

    _fingerprint = ""

    def fingerprint(self) -> str:
        if not self._fingerprint:
            rows = np.arange(0, len(self), max(1, len(self) // SAMPLED_ROWS))
            self._fingerprint = digest(len(self), content_digest(self.read(rows, ReadContext())))
        return self._fingerprint


def _is_large_and_lazy(values: Any) -> bool:
    in_memory = any(hasattr(values, name) for name in ("__array_interface__", "__dlpack__", "iloc"))
    dtype = getattr(values, "dtype", None)
    if in_memory or not (isinstance(dtype, np.dtype) and dtype.kind in "biufc" and hasattr(values, "__getitem__")):
        return False
    return bool(math.prod(getattr(values, "shape", ())) * dtype.itemsize > _MOST_LOADED_BYTES)


def _sparse_column(name: str, values: Any, axes: str) -> Column:
    if len(values.shape) != 2:
        raise ValueError(f"The field {name!r} is sparse with the shape {values.shape}, but needs rows and columns.")
    matrix = (values.T if axes[1:] == "n" else values).tocsr()
    # SciPy may keep spare room after the last entry.
    stored = (memory_column(name, array[: matrix.indptr[-1]]) for array in (matrix.data, matrix.indices))
    values_column, indices_column = stored
    # The offsets are checked once, so they are copied.
    offsets = np.array(matrix.indptr)
    return sparse_column(CsrMatrix(f"The field {name!r}", values_column, indices_column, offsets, matrix.shape[1]))


def _column(name: str, values: Any, axes: str) -> Column:
    if hasattr(values, "tocsr"):
        return _sparse_column(name, values, axes)
    if not _is_large_and_lazy(values) or "n" in axes[1:]:
        return memory_column(name, values, axes)
    if "h5py" not in sys.modules or not isinstance(values, sys.modules["h5py"].Dataset):
        return _KnownByValues(sliced := _SlicedColumn(values), sliced.field)
    if values.name is None or values.file.driver != "sec2" or not os.path.isfile(values.file.filename):
        return memory_column(name, values, axes)
    # Our own reader is faster, and goes on by the file's path once the user has closed it.
    rows_first = {name: "n" + "a" * (values.ndim - 1)}
    data = opening.open(
        values.file, fields={name: values.name}, axes=rows_first, decode=False, unpack=False, missing="fill"
    )
    column = table_of(data).columns[name]
    return _KnownByValues(column, Field(column.field.dtype, column.field.shape))


def from_arrays(
    mapping: Mapping[str, Any], *, axes: Mapping[str, str] | None = None, kinds: Mapping[str, str] | None = None
) -> Dataset:
    """Return a Dataset over arrays, SciPy's sparse matrices, lists of arrays whose shapes vary, or lists of text.

    Arrays are not copied. One of over 16 MiB that is not in memory, as from h5py or Zarr, is read as rows are needed.
    A sparse matrix is kept as CSR, and its rows are made dense as they are read.
    """
    if not isinstance(mapping, Mapping) or not all(isinstance(name, str) for name in mapping):
        raise TypeError("from_arrays takes a mapping of field name to array, such as {'x': x, 'y': y}.")
    naming = Naming(None, axes, kinds)
    columns = {name: _column(name, values, (axes or {}).get(name, "")) for name, values in mapping.items()}
    return Dataset(naming.apply(Source("<arrays>", "arrays", Table(columns))))
