"""Columns whose values are in memory."""

from __future__ import annotations

from typing import Any

import numpy as np

from batchwell.dataset.column import Column, Storage
from batchwell.dataset.digest import digest
from batchwell.dataset.field import Field
from batchwell.dataset.values import pick
from batchwell.storage.context import ReadContext
from batchwell.storage.types import Rows, Values

SAMPLED_ROWS = 64


def content_digest(values: Any) -> str:
    if isinstance(values, np.ndarray):
        return digest(str(values.shape), values)
    return digest(*map(content_digest, values)) if isinstance(values, list) else digest(values)


class MemoryColumn(Column):
    """An array of rows, or a list of samples (arrays whose shapes vary, or text)."""

    def __init__(self, values: Values, field: Field) -> None:
        self.values = values
        self.field = field

    def __len__(self) -> int:
        return len(self.values)

    def read(self, rows: Rows, context: ReadContext) -> Values:
        return pick(self.values, rows, context)

    def storage(self) -> Storage:
        return Storage("memory", in_memory=True)

    def fingerprint(self) -> str:
        return digest(len(self), content_digest(self.values[:: max(1, len(self) // SAMPLED_ROWS)]))

    def cache_key(self) -> str:
        return digest(repr(self.field), content_digest(self.values))


class IndexColumn(Column):
    """Each row's own number."""

    field = Field(np.dtype(np.int64), ())

    def __init__(self, length: int) -> None:
        self._length = length

    def __len__(self) -> int:
        return self._length

    def read(self, rows: Rows, context: ReadContext) -> Values:
        return rows.copy()

    def storage(self) -> Storage:
        return Storage("computed", in_memory=True)

    def fingerprint(self) -> str:
        return f"index {self._length}"

    def cache_key(self) -> str:
        return self.fingerprint()
