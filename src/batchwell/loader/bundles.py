"""Gathers many small fields that are in memory in one call, as the columns of a wide table need."""

from __future__ import annotations

from collections.abc import Hashable, Mapping

import numpy as np

from batchwell._native.arrays import Array, Rows, Values
from batchwell._native.buffers import gather_from
from batchwell.dataset.column import Column
from batchwell.dataset.field import sample_bytes
from batchwell.dataset.rows import look_up
from batchwell.dataset.views import unwrap
from batchwell.io.context import ReadContext

_FEWEST_FIELDS, _MOST_ROW_BYTES = 4, 256


class Bundle:
    """A bundle has columns of one type and shape, which are the same rows of equally long arrays."""

    def __init__(self, columns: Mapping[str, Column]) -> None:
        self._names, self._bases = list(columns), [unwrap(column)[0] for column in columns.values()]
        self._selection = unwrap(columns[self._names[0]])[1]
        self._held: tuple[list[Array], Rows] | None = None

    def _find_arrays(self) -> tuple[list[Array], Rows] | None:
        """Return the arrays and their addresses, once every column holds all its rows in one."""
        arrays = []
        for base in self._bases:
            array = base._held_array()
            if array is None or not array.flags.c_contiguous or array.dtype != base.field.dtype:
                return None
            arrays.append(array)
        return arrays, np.array([array.ctypes.data for array in arrays], np.int64)

    def read(self, rows: Rows, context: ReadContext) -> dict[str, Values]:
        """Return the batch of every field, or of none while some are still to be read."""
        self._held = held = self._held or self._find_arrays()
        if held is None:
            return {}
        (first, *_), addresses = held
        out = context.empty((len(addresses), len(rows), *first.shape[1:]), first.dtype)
        gather_from(addresses, len(first), look_up(self._selection, rows), out)
        return dict(zip(self._names, out, strict=True))


def bundles_of(columns: Mapping[str, Column]) -> list[Bundle]:
    """Return the groups of columns that are worth gathering together."""
    groups: dict[Hashable, dict[str, Column]] = {}
    for name, column in columns.items():
        base, rows = unwrap(column)
        if 0 < (sample_bytes(base.field) or 0) <= _MOST_ROW_BYTES and len(base) and base.storage().in_memory:
            key = base.field.dtype, base.field.shape, len(base), rows if isinstance(rows, range) else id(rows)
            groups.setdefault(key, {})[name] = column
    return [Bundle(group) for group in groups.values() if len(group) >= _FEWEST_FIELDS]
