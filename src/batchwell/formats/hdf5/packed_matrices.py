"""Writes the sparse matrices of a packed file as plain CSR, in AnnData's encoding, and reads them again."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Sequence

import h5py
import numpy as np

from batchwell._native.arrays import DType, Rows, Values, offsets_of
from batchwell.dataset.column import Column, Wrapper
from batchwell.dataset.matrices import entry_columns
from batchwell.dataset.tiles import sizes_of
from batchwell.errors import DataError
from batchwell.formats.hdf5.columns import array_column
from batchwell.formats.hdf5.files import Hdf5File, Hdf5Tree
from batchwell.formats.layout.composites import matrix_column
from batchwell.formats.layout.names import parts_of
from batchwell.formats.layout.sparse import matrix_in_group
from batchwell.io.context import ReadContext


def consecutive_spans(rows: Rows) -> Iterable[tuple[int, int]]:
    """Return the start and stop, among `rows`, of each stretch of consecutive ones."""
    return itertools.pairwise([0, *(np.flatnonzero(np.diff(rows) != 1) + 1).tolist(), len(rows)])


class MatrixToPack(Wrapper):
    """A sparse field as it is written: each sample is a pair of its values and their columns."""

    def __init__(self, base: Column) -> None:
        super().__init__(base, base.field)
        self.encoded, self.decoder, self.fixed_bytes = False, None, 0
        self._entry_columns = entry_columns(base)

    def read_rows(self, rows: Rows, context: ReadContext) -> Values:
        return list(zip(*(part.read(rows, context) for part in self._entry_columns), strict=True))

    def row_bytes(self) -> int:
        return sum(part.row_bytes() for part in self._entry_columns)

    def entry_counts(self) -> Rows:
        """Return how many entries each row has. That reads every row if only some columns are chosen."""
        return sizes_of(self._entry_columns[0], 0)


class MatrixWriter:
    """Fills the group `path` with the rows of `parts` end to end. They may come in any order."""

    def __init__(self, file: h5py.File, path: str, parts: Sequence[MatrixToPack]) -> None:
        field = parts[0].field
        counts = np.concatenate([part.entry_counts() for part in parts])
        self._offsets = offsets_of(counts)
        group = file.create_group(path)
        group.attrs.update({"encoding-type": "csr_matrix", "encoding-version": "0.1.0"})
        group.attrs["shape"], group["indptr"] = (len(counts), *field.shape), self._offsets
        types: dict[str, DType] = {"data": field.dtype, "indices": np.dtype(np.int32)}
        self._arrays = [group.create_dataset(name, (int(self._offsets[-1]),), dtype) for name, dtype in types.items()]

    def put(self, rows: Rows, samples: Values) -> None:
        """Write the samples that a `MatrixToPack` gave, each stretch of consecutive rows in one call."""
        for first, stop in consecutive_spans(rows):
            start, end = self._offsets[rows[first]], self._offsets[rows[stop - 1] + 1]
            for array, pieces in zip(self._arrays, zip(*samples[first:stop], strict=True), strict=True):
                items = np.concatenate(pieces, dtype=array.dtype)
                if len(items) != end - start:
                    raise DataError("The entries of a sparse matrix changed while it was written. Write it again.")
                if len(items):
                    array[start:end] = items


def packed_matrix(file: Hdf5File, root: h5py.File, path: str) -> Column | None:
    """Return the rows of the matrix in the group `path`, or None if there is none."""
    tree = Hdf5Tree(root)
    layout = matrix_in_group(tree, parts_of(path))
    if layout is None or not layout.is_by_rows:
        return None
    return matrix_column(file.name, tree, layout, lambda part: array_column(file, tree.find(part)), fills_gaps=False)
