"""Has a field's decoder check its samples against the other fields of their rows, as a photograph with its mask."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence

import numpy as np

from batchwell._native.arrays import Rows, Values
from batchwell.dataset.column import Column, Wrapper
from batchwell.io.context import ReadContext


def _sample_at(column: Column, row: int) -> object:
    return column.read(np.array([row]), ReadContext())[0]


class _Checked(Wrapper):
    """Encoded samples, each of which is an error unless it fits its row of the `others`."""

    def __init__(self, base: Column, others: Sequence[Column]) -> None:
        super().__init__(base, base.field)
        self._others = others

    def read_rows(self, rows: Rows, context: ReadContext) -> Values:
        samples, decoder = self.base.read_rows(rows, context), self.decoder
        assert decoder is not None
        for other in self._others:
            for row, sample in zip(rows.tolist(), samples, strict=True):
                decoder.check_fit(
                    sample, functools.partial(_sample_at, other, row), functools.partial(other.locate, row)
                )
        return samples


def checked_against(columns: Mapping[str, Column], beside: Mapping[str, Column]) -> dict[str, Column]:
    """Return `columns`, each checked against those of `beside` that it must fit. Both have the same rows."""
    candidates = [
        other for other in beside.values() if other.field.kind and (other.encoded or len(other.field.shape) == 2)
    ]
    checked = dict(columns)
    for name, column in columns.items():
        if column.decoder is not None:
            others = [other for other in candidates if column.decoder.must_fit(column.field.kind, other.field.kind)]
            checked[name] = _Checked(column, others) if others else column
    return checked
