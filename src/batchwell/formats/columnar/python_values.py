"""Gives the nested cells of a table in memory whole, as they were before Arrow gave them one type."""

from __future__ import annotations

import copy
import pickle
from typing import Any

import numpy as np

from batchwell._native.arrays import Rows
from batchwell._native.hashing import digest
from batchwell.dataset.column import Column, Storage
from batchwell.dataset.memory import SAMPLED_ROWS
from batchwell.formats.columnar.schema import Leaf
from batchwell.formats.columnar.values import members, whole_samples
from batchwell.io.context import ReadContext


def _copied(value: Any) -> Any:
    """Return a value that the caller may change. pandas holds a list of objects from Parquet as an array."""
    if isinstance(value, dict):
        return {key: _copied(item) for key, item in value.items()}
    if isinstance(value, list | tuple) or (isinstance(value, np.ndarray) and value.dtype == object):
        return list(map(_copied, value))
    return value if isinstance(value, str) else copy.copy(value)


class PythonValues(Column):
    """What lies at a leaf of each of a column's `cells`."""

    def __init__(self, cells: list[Any], leaf: Leaf) -> None:
        self.field, self._cells, self._leaf = leaf.field, cells, leaf

    def __len__(self) -> int:
        return len(self._cells)

    def read_rows(self, rows: Rows, context: ReadContext) -> list[Any]:
        cells = [_copied(self._cells[row]) for row in rows.tolist()]
        return whole_samples(members(cells, self._leaf.steps[1:]), self._leaf)

    def storage(self) -> Storage:
        return Storage("memory", in_memory=True)

    def fingerprint(self) -> str:
        return digest(len(self), self._leaf.name, repr(self._cells[:: max(1, len(self) // SAMPLED_ROWS)]))

    def cache_key(self) -> str:
        # The repr of a long array leaves values out.
        return digest(self._leaf.name, repr(self.field), pickle.dumps(self._cells))
