"""Rows held in numbered slots."""

from __future__ import annotations

import copy
from collections.abc import Mapping

import numpy as np

from batchwell.dataset.column import Column
from batchwell.dataset.field import fixed_shape
from batchwell.dataset.values import owned
from batchwell.storage.context import ReadContext
from batchwell.storage.copying import gather, scatter
from batchwell.storage.encoded import Encoded
from batchwell.storage.types import Array, Rows, Values


class Store:
    """Takes memory only as slots are filled. Images stay encoded."""

    def __init__(self, columns: Mapping[str, Column], capacity: int) -> None:
        self.columns = columns
        self._arrays: dict[str, Array] = {}
        for name, column in columns.items():
            shape = None if column.encoded else fixed_shape(column.field)
            self._arrays[name] = (
                np.empty(capacity, object) if shape is None else np.empty((capacity, *shape), column.field.dtype)
            )

    def read(self, rows: Rows, context: ReadContext) -> dict[str, Values]:
        """Read rows from the columns, to `put`."""
        return {name: column.read(rows, context) for name, column in self.columns.items()}

    def put(self, slots: Rows, batch: Mapping[str, Values]) -> None:
        for name, array in self._arrays.items():
            values = batch[name]
            if array.dtype.kind == "O":
                # Copied, since a view would keep the whole of its batch alive.
                for slot, sample in zip(slots.tolist(), values, strict=True):
                    array[slot] = copy.deepcopy(sample) if isinstance(sample, Encoded) else owned(sample)
            else:
                scatter(array, slots, np.asarray(values))

    def blank(self, count: int, context: ReadContext) -> dict[str, Values]:
        """A batch for `copy_out` to fill."""
        return {
            name: [None] * count if array.dtype.kind == "O" else context.empty((count, *array.shape[1:]), array.dtype)
            for name, array in self._arrays.items()
        }

    def copy_out(self, slots: Rows, batch: Mapping[str, Values], start: int = 0) -> None:
        for name, values in batch.items():
            if isinstance(values, list):
                values[start : start + len(slots)] = map(owned, self._arrays[name][slots])
            else:
                gather(self._arrays[name], slots, values[start : start + len(slots)])

    def get(self, slots: Rows, context: ReadContext) -> dict[str, Values]:
        batch = self.blank(len(slots), context)
        self.copy_out(slots, batch)
        return batch
