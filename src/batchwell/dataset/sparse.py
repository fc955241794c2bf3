"""Defines the field that a sparse matrix gives: dense rows, which stay sparse for as long as they are cached."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import weakref
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass
from typing import cast

import numpy as np

from batchwell._native.arrays import Array, Bytes, DType, Rows, Values
from batchwell._native.hashing import digest
from batchwell._native.pickling import attributes_except
from batchwell.codecs.encoded import Decoder, Encoded
from batchwell.dataset.column import Column, Read, Region, Storage
from batchwell.dataset.csr import CsrMatrix, CsrReader, summing_type
from batchwell.dataset.field import Field
from batchwell.dataset.ragged import Ragged
from batchwell.errors import DataError
from batchwell.io.context import ReadContext
from batchwell.io.store import Range

# The `layout` of a sparse matrix's `Storage`.
SPARSE = "sparse"
# What a cached row takes beside its entries.
_OBJECT_BYTES = 192
_MEASURED_ROWS = 32


@dataclass(frozen=True)
class RowDecoder(Decoder):
    """Makes sparse rows dense."""

    dtype: DType
    width: int

    @functools.cached_property
    def record(self) -> DType:
        """The type of one entry."""
        return np.dtype(
            [("value", summing_type(self.dtype)), ("column", np.uint16 if self.width <= 1 << 16 else np.int32)]
        )

    def decode(self, samples: Sequence[SparseRow], context: ReadContext) -> Array:
        from batchwell.dataset.sparse_kernels import densify

        stored = [sample.data for sample in samples]
        lengths = np.fromiter(map(len, stored), np.int64, len(stored)) // self.record.itemsize
        entries = Ragged.of_lengths(np.concatenate(stored).view(self.record), lengths)
        out = context.empty((len(samples), self.width), summing_type(self.dtype))
        bad = densify(entries.values["value"], entries.values["column"], entries.offsets, np.arange(len(out)), out)
        assert bad < 0, "Indices are checked when they are read."
        return out.astype(self.dtype, copy=False)

    def is_exact(self) -> bool:
        # The cache of samples takes those that are, and would hold these rows dense.
        return False


class SparseRow(Encoded):
    """The entries of one row, as the bytes of its decoder's records."""

    __slots__ = ("_decoder", "data")

    def __init__(self, data: Bytes, decoder: RowDecoder) -> None:
        self.data, self._decoder = data, decoder

    def detached(self) -> SparseRow:
        return SparseRow(self.data.copy(), self._decoder)

    @property
    def decoder(self) -> RowDecoder:
        return self._decoder

    def size(self) -> tuple[int]:
        return (self._decoder.width,)


class SparseColumn(Column):
    """The rows of a matrix, as the dense samples of `field`.

    Rows that are cheap to read again are made dense straight into the batch. Those that a loader would cache, since
    they are compressed or remote, come as `SparseRow`.

    Args:
        matrix: The stored matrix.
        field: A type at least as wide as the matrix's, and one axis.
        table: Each stored column's place in the field, or -1 to drop it. None keeps the columns as they are.
    """

    def __init__(self, matrix: CsrMatrix, field: Field, table: Array | None = None) -> None:
        self.matrix, self.field, self.table = matrix, field, table
        self.width = cast(int, field.shape[0])
        self._decoder = RowDecoder(field.dtype, self.width)
        self._arrays = matrix.values, matrix.indices
        self.encoded = self.is_remote() or any(
            array.storage().filters or array.storage().neighbours == "none" or array.stored_layout().has_blocks
            for array in self._arrays
        )
        self.decoder = self._decoder if self.encoded else None

    def __getstate__(self) -> dict[str, object]:
        return attributes_except(self, "reader")

    def __len__(self) -> int:
        return len(self.matrix)

    @functools.cached_property
    def reader(self) -> CsrReader:
        """What reads this column alone."""
        return shared_reader([self])

    def _read(self, reader: CsrReader, rows: Rows, context: ReadContext, region: Region | None = None) -> Values:
        if region is not None:
            return region.crop(reader.read_dense(rows, context))
        if not self.encoded:
            return reader.read_dense(rows, context)
        decoder = self._decoder
        return [SparseRow(data, decoder) for data in reader.read_records(rows, decoder.record, context)]

    def read_rows(self, rows: Rows, context: ReadContext) -> Values:
        return self._read(self.reader, rows, context)

    def merge_key(self) -> Hashable:
        arrays = ((array.field.dtype, array.merge_key()) for array in self._arrays)
        return SparseColumn, self._decoder, self.encoded, *arrays

    def merge(self, parts: Sequence[Column]) -> Read:
        return functools.partial(self._read, shared_reader(cast("Sequence[SparseColumn]", parts)))

    @functools.cached_property
    def drops_columns(self) -> bool:
        """Whether some stored columns are not in the field."""
        return self.table is not None and bool((self.table < 0).any())

    @functools.cached_property
    def mean_entries(self) -> float:
        """About how many entries a row has in the field's columns."""
        stored = int(self.matrix.offsets[-1]) / max(1, len(self))
        if self.drops_columns and stored and not self.is_remote():
            # Columns are often chosen for being full, so their share of the columns would mislead.
            rows = np.arange(len(self) // 2, min(len(self), len(self) // 2 + _MEASURED_ROWS))
            # The batch that has a bad row reports it.
            with contextlib.suppress(DataError):
                if total := int(self.matrix.spans(rows)[1].sum()):
                    return stored * sum(map(len, self.reader.read_entries(rows, ReadContext())[0])) / total
        return min(stored, self.width)

    def row_bytes(self) -> int:
        if not self.encoded:
            return super().row_bytes()
        return _OBJECT_BYTES + int(self.mean_entries * self._decoder.record.itemsize)

    def blocks(self, rows: Rows) -> Rows | None:
        return self.matrix.blocks(rows)

    def byte_ranges(self, rows: Rows) -> Iterator[Range]:
        return self.matrix.byte_ranges(rows)

    def unwritten_rows(self, rows: Rows) -> Array | None:
        return self.matrix.unwritten_rows(rows)

    def storage(self) -> Storage:
        stored = max((array.storage() for array in self._arrays), key=lambda storage: storage.amplification)
        row_entries = max(1, int(self.matrix.offsets[-1])) / max(1, len(self))
        # A row is decoded with the rest of the chunks at its two ends.
        rows_decoded = min(max(1, len(self)), 1 + (stored.amplification - 1) / row_entries)
        return dataclasses.replace(stored, layout=SPARSE, amplification=rows_decoded)

    def _digest(self, *parts: str) -> str:
        return digest(*parts, self.matrix.offsets, self.width, "" if self.table is None else self.table)

    def fingerprint(self) -> str:
        return self._digest(*(array.fingerprint() for array in self._arrays))

    def cache_key(self) -> str:
        return self._digest(*(array.cache_key() for array in self._arrays), repr(self.field))

    def paths(self) -> list[str]:
        return list(dict.fromkeys(path for array in self._arrays for path in array.paths()))

    def files_read(self) -> Iterator[str]:
        return (path for array in self._arrays for path in array.files_read())

    def locate(self, row: int) -> str:
        return f"{self.matrix.where}, row {row}"

    def close(self) -> None:
        for array in self._arrays:
            array.close()


# Each value holds its matrices and tables, so the numbers in its key cannot come to mean others.
_readers: weakref.WeakValueDictionary[Hashable, CsrReader] = weakref.WeakValueDictionary()


def shared_reader(parts: Sequence[SparseColumn]) -> CsrReader:
    """Return the reader of columns that have one merge key. Fields that are cut from the same ones share it."""
    matrices, tables = [part.matrix for part in parts], [part.table for part in parts]
    dtype, width = parts[0].field.dtype, parts[0].width
    key = (*map(id, matrices), *map(id, tables), dtype, width)
    return _readers.get(key) or _readers.setdefault(key, CsrReader(matrices, tables, dtype, width))


def sparse_column(matrix: CsrMatrix) -> SparseColumn:
    """Return all the columns of a matrix, in its own type."""
    return SparseColumn(matrix, Field(matrix.dtype, (matrix.width,), "c"))
