"""Lists the splits of a dataset and groups their columns, for the tools that go through all of them."""

from __future__ import annotations

from collections.abc import Iterator, Mapping

import numpy as np

from batchwell._native.arrays import Rows
from batchwell.dataset.blocks import blocks_of
from batchwell.dataset.column import Column
from batchwell.dataset.dataset import Dataset, source_of, table_of
from batchwell.dataset.rows import as_array
from batchwell.dataset.table import Table
from batchwell.errors import DataError

# The name of rows that are not one of a source's splits.
ALL = "all"
_ROWS_AT_ONCE = 1 << 22


def named_splits(dataset: Dataset) -> dict[str, Dataset]:
    """Return every split if none is chosen, and otherwise the chosen rows, without checking that they can be read."""
    source = source_of(dataset)
    try:
        chosen = table_of(dataset)
    except DataError:  # No split is chosen.
        tables = dict(source.splits)
        if source.table is not None:
            # Lists of rows need not cover them all, and the rest must not be lost.
            listed = [as_array(table.origin) for table in tables.values() if table.origin is not None]
            if not listed or len(np.unique(np.concatenate(listed))) < len(source.table):
                tables[ALL] = source.table
        return {name: Dataset(source, table) for name, table in tables.items()}
    return {next((name for name, table in source.splits.items() if table is chosen), ALL): dataset}


def checked_table(split: str, dataset: Dataset) -> Table:
    """Return the table of a split, or raise DataError if it cannot be read."""
    return table_of(dataset).checked(f"{source_of(dataset).name}, split {split!r}")


def read_together(columns: Mapping[str, Column]) -> list[dict[str, Column]]:
    """Group the columns whose rows form the same blocks, so that a scan of each group decodes every block once."""
    groups: dict[int | str, dict[str, Column]] = {}
    for name, column in columns.items():
        blocks = blocks_of(column)
        groups.setdefault(len(column) if blocks is None else blocks.digest(), {})[name] = column
    return list(groups.values())


def unwritten_rows(column: Column) -> Iterator[Rows]:
    """Yield, in order, the rows that the file's writer never wrote. Only metadata is read."""
    for start in range(0, len(column), _ROWS_AT_ONCE):
        rows = np.arange(start, min(start + _ROWS_AT_ONCE, len(column)))
        if (marks := column.unwritten_rows(rows)) is not None:
            yield rows[marks]
