"""Rows of equal size, end to end in a file."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from batchwell.dataset.column import Column, Storage
from batchwell.dataset.digest import digest
from batchwell.dataset.field import Field
from batchwell.errors import DataError
from batchwell.storage.buffers import as_bytes
from batchwell.storage.context import ReadContext
from batchwell.storage.files import SourceFile
from batchwell.storage.types import Array, Rows


def made_native(values: Array) -> Array:
    """`values` in native byte order. Their memory is reused, unless they are structured."""
    native = values.dtype.newbyteorder("=")
    if values.dtype == native:
        return values
    return values.astype(native) if values.dtype.names else values.byteswap(inplace=True).view(native)


class ContiguousColumn(Column):
    """The C-ordered array `name`, whose first byte is at `offset`."""

    def __init__(self, file: SourceFile, name: str, offset: int, shape: tuple[int, ...], dtype: np.dtype[Any]) -> None:
        self.field = Field(dtype.newbyteorder("="), shape[1:])
        self._file, self._name, self._offset, self._shape, self._stored = file, name, offset, shape, dtype
        self._row_size = math.prod(shape[1:]) * dtype.itemsize
        if offset + shape[0] * self._row_size > file.size:
            raise DataError(
                f"{file.path}: the array {name!r} ends at byte {offset + shape[0] * self._row_size:,}, but the file "
                f"has {file.size:,}. It is truncated; restore it from its source."
            )

    def __len__(self) -> int:
        return self._shape[0]

    def read(self, rows: Rows, context: ReadContext) -> Array:
        out = context.empty((len(rows), *self._shape[1:]), self._stored)
        sizes = np.full(len(rows), self._row_size, np.int64)
        self._file.read_ranges(rows * self._row_size + self._offset, sizes, as_bytes(out), context)
        return made_native(out)

    def storage(self) -> Storage:
        return Storage("contiguous")

    def fingerprint(self) -> str:
        return digest(self._file.fingerprint(), self._name)

    def cache_key(self) -> str:
        return digest(self._file.cache_key(), self._name)

    def paths(self) -> list[str]:
        return [self._file.path]

    def locate(self, row: int) -> str:
        return f"{self._file.path}, {self._name}, row {row}"

    def close(self) -> None:
        self._file.close()
