"""Holds columns whose values are in memory."""

from __future__ import annotations

from collections.abc import Iterable

import numpy as np

from batchwell._native.arrays import Rows, Values
from batchwell._native.hashing import digest
from batchwell.dataset.column import Column, Region, Storage
from batchwell.dataset.field import TEXT, Field
from batchwell.dataset.values import pick
from batchwell.io.context import ReadContext

SAMPLED_ROWS = 64


def content_digest(values: Values | str) -> str:
    if isinstance(values, np.ndarray):
        return digest(str(values.shape), values)
    return digest(*map(content_digest, values)) if isinstance(values, list) else digest(values)


class MemoryColumn(Column):
    """This holds an array of rows, or a list of samples: arrays whose shapes vary, or text."""

    def __init__(self, values: Values, field: Field) -> None:
        self.values = values
        self.field = field

    def __len__(self) -> int:
        return len(self.values)

    def read_rows(self, rows: Rows, context: ReadContext) -> Values:
        return pick(self.values, rows, context)

    def read_region(self, rows: Rows, context: ReadContext, region: Region) -> Values:
        return region.crop([self.values[row] for row in rows.tolist()])

    def storage(self) -> Storage:
        return Storage("memory", in_memory=True)

    def fingerprint(self) -> str:
        return digest(len(self), content_digest(self.values[:: max(1, len(self) // SAMPLED_ROWS)]))

    def cache_key(self) -> str:
        return digest(repr(self.field), content_digest(self.values))


class IndexColumn(Column):
    """This gives each row's own number."""

    field = Field(np.dtype(np.int64), ())

    def __init__(self, length: int) -> None:
        self._length = length

    def __len__(self) -> int:
        return self._length

    def read_rows(self, rows: Rows, context: ReadContext) -> Values:
        return rows.copy()

    def storage(self) -> Storage:
        return Storage("computed", in_memory=True)

    def fingerprint(self) -> str:
        return f"index {self._length}"

    def cache_key(self) -> str:
        return self.fingerprint()


class TextColumn(Column):
    """This holds text in two flat arrays, where row `i` is the UTF-8 in `data[edges[i]:edges[i + 1]]`.

    Forked workers would each copy a list of strings, just by counting references.
    """

    field = Field(TEXT, ())

    def __init__(self, texts: Iterable[str]) -> None:
        pieces = [text.encode("utf-8", "surrogateescape") for text in texts]
        self.data = b"".join(pieces)
        self.edges = np.zeros(len(pieces) + 1, np.int64)
        np.cumsum(np.fromiter(map(len, pieces), np.int64, len(pieces)), out=self.edges[1:])

    def __len__(self) -> int:
        return len(self.edges) - 1

    def at(self, row: int) -> str:
        return self.data[self.edges[row] : self.edges[row + 1]].decode("utf-8", "surrogateescape")

    def read_rows(self, rows: Rows, context: ReadContext) -> list[str]:
        spans = zip(self.edges[rows].tolist(), self.edges[rows + 1].tolist(), strict=True)
        return [self.data[start:stop].decode("utf-8", "surrogateescape") for start, stop in spans]

    def storage(self) -> Storage:
        return Storage("memory", in_memory=True)

    def fingerprint(self) -> str:
        return digest(self.data, self.edges)

    def cache_key(self) -> str:
        return self.fingerprint()
