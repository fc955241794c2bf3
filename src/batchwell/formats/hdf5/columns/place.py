"""Which array of which file a column reads."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np

from batchwell.dataset.column import Column
from batchwell.dataset.digest import digest
from batchwell.dataset.field import Field
from batchwell.storage.context import ReadContext
from batchwell.storage.hdf5.handles import Hdf5File
from batchwell.storage.types import Array


@dataclass(frozen=True)
class Place:
    file: Hdf5File
    path: bytes
    row_axis: int

    @property
    def name(self) -> str:
        return self.path.decode("utf-8", "surrogateescape")

    @property
    def where(self) -> str:
        return f"{self.file.name}, {self.name}"


class PlacedColumn(Column):
    """The elements of an array of this `shape`, with the rows first."""

    def __init__(self, place: Place, shape: tuple[int, ...], dtype: np.dtype[Any]) -> None:
        self._place, self._shape, self._stored = place, shape, dtype
        self._sample = shape[: place.row_axis] + shape[place.row_axis + 1 :]
        self.field = Field(dtype.base.newbyteorder("="), self._sample + dtype.shape)

    def __len__(self) -> int:
        return self._shape[self._place.row_axis]

    def _empty(self, count: int, dtype: np.dtype[Any], context: ReadContext) -> Array:
        return context.empty((count, *self._sample, *self._stored.shape), dtype)

    def _identify(self, file_part: str) -> str:
        # Equal to a contiguous column's, so that a saved state does not depend on which path reads the array.
        return digest(file_part, self._place.name, *([self._place.row_axis] if self._place.row_axis else []))

    def fingerprint(self) -> str:
        return self._identify(self._place.file.fingerprint())

    def cache_key(self) -> str:
        return self._identify(self._place.file.cache_key())

    def paths(self) -> list[str]:
        return self._place.file.paths()

    def locate(self, row: int) -> str:
        return f"{self._place.where}, row {row}"

    def close(self) -> None:
        self._place.file.close()
