"""The two kinds of data that a loader reads: a Dataset's columns, and any object with a length and items."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from batchwell.dataset.column import Column
from batchwell.dataset.digest import digest
from batchwell.dataset.table import Table
from batchwell.storage.types import Values
from batchwell.transforms.base import Run
from batchwell.transforms.collate import collate
from batchwell.transforms.seeding import seed_globals


class ColumnReader:
    def __init__(self, columns: Mapping[str, Column], length: int) -> None:
        self.columns = columns
        self.length = length

    def read(self, run: Run, held: Mapping[str, Values]) -> Any:
        """The batch at `run.rows`, of which the loader already holds some fields."""
        return {
            name: held[name] if name in held else column.read(run.rows, run.context)
            for name, column in self.columns.items()
        }


class ObjectReader:
    """Reads an existing torch Dataset, or anything like one."""

    def __init__(self, data: Any) -> None:
        if isinstance(data, str | bytes | Mapping) or not (hasattr(data, "__len__") and hasattr(data, "__getitem__")):
            raise TypeError(
                f"data must be a Dataset or an object with __len__ and __getitem__, not {type(data).__name__}. "
                "Open a path with batchwell.open, and a mapping of arrays with batchwell.from_arrays."
            )
        self.columns: Mapping[str, Column] = {}
        self.length = len(data)
        self._data = data

    def read(self, run: Run, held: Mapping[str, Values]) -> Any:
        samples = []
        for index, row in enumerate(run.rows.tolist()):
            seed_globals(run, "item", index)
            try:
                samples.append(self._data[row])
            except Exception as error:
                error.add_note(f"Raised while reading row {row} of the {type(self._data).__name__}.")
                raise
        return collate(samples, run.context)


def data_fingerprint(table: Table | None, length: int) -> str:
    """Of a Dataset's content and rows. Of other data only the length is known."""
    if table is None:
        return f"{length} items"
    return digest(length, *(column.fingerprint() for column in table.columns.values()))
