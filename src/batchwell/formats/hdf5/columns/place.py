"""Which array of which file a column reads."""

from __future__ import annotations

from dataclasses import dataclass

from batchwell.formats.hdf5.storage.handles import Hdf5File


@dataclass(frozen=True)
class ArrayLocation:
    file: Hdf5File
    path: bytes
    row_axis: int

    @property
    def name(self) -> str:
        return self.path.decode("utf-8", "surrogateescape")

    @property
    def where(self) -> str:
        return f"{self.file.name}, {self.name}"
