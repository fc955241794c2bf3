"""Text in two flat arrays. Forked workers would each copy a list of strings, just by counting references."""

from __future__ import annotations

from collections.abc import Iterable

import numpy as np

from batchwell.dataset.column import Column, Storage
from batchwell.dataset.digest import digest
from batchwell.dataset.field import TEXT, Field
from batchwell.storage.context import ReadContext
from batchwell.storage.types import Rows


class TextColumn(Column):
    """Row `i` is the UTF-8 in `data[edges[i]:edges[i + 1]]`."""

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

    def read(self, rows: Rows, context: ReadContext) -> list[str]:
        spans = zip(self.edges[rows].tolist(), self.edges[rows + 1].tolist(), strict=True)
        return [self.data[start:stop].decode("utf-8", "surrogateescape") for start, stop in spans]

    def storage(self) -> Storage:
        return Storage("memory", in_memory=True)

    def fingerprint(self) -> str:
        return digest(self.data, self.edges)

    def cache_key(self) -> str:
        return self.fingerprint()
