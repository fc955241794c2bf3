"""Reads a column that is stored as values and a mask of its blanks, as pandas holds one."""

from __future__ import annotations

import itertools
from collections.abc import Hashable, Iterable, Sequence
from typing import cast

import numpy as np

from batchwell._native.arrays import Array, Rows, Values
from batchwell._native.hashing import digest
from batchwell.dataset.column import Column, Read, Wrapper
from batchwell.dataset.field import LARGEST_EXACT_INTEGER, Field, is_text
from batchwell.dataset.views import shared_concat
from batchwell.errors import DataError
from batchwell.io.context import ReadContext
from batchwell.io.store import Range


class Nullable(Wrapper):
    """Values of which `mask` marks the blanks. Numbers become float64 with NaN for those, and text has ""."""

    def __init__(self, base: Column, mask: Column) -> None:
        super().__init__(base, base.field if is_text(base.field) else Field(np.dtype(np.float64), ()))
        self._mask = mask

    def read_rows(self, rows: Rows, context: ReadContext) -> Values:
        values = self.base.read_rows(rows, context)
        is_blank = np.asarray(self._mask.read_rows(rows, context), bool)
        if isinstance(values, list):
            return ["" if blank else text for text, blank in zip(values, is_blank.tolist(), strict=True)]
        numbers: Array = np.where(is_blank, np.nan, values.astype(np.float64))
        if values.dtype.kind in "iu" and (is_rounded := np.abs(numbers) >= LARGEST_EXACT_INTEGER).any():
            raise DataError(
                f"{self.locate(int(rows[is_rounded][0]))}: {values[is_rounded][0]} would be rounded, as the column may "
                "hold blanks. Name its two arrays in fields= instead, as its path and '/values' or '/mask'."
            )
        return numbers

    def byte_ranges(self, rows: Rows) -> Iterable[Range]:
        return itertools.chain(self.base.byte_ranges(rows), self._mask.byte_ranges(rows))

    def merge_key(self) -> Hashable:
        return Nullable, self.base.field, self._mask.field

    def merge(self, parts: Sequence[Column]) -> Read:
        arrays = [(part.base, part._mask) for part in cast("Sequence[Nullable]", parts)]  # noqa: SLF001
        return Nullable(*map(shared_concat, zip(*arrays, strict=True))).read

    def row_bytes(self) -> int:
        return Column.row_bytes(self)

    def cache_key(self) -> str:
        return digest(super().cache_key(), self._mask.cache_key())
