"""The Dataset: an immutable view of rows and fields."""

from __future__ import annotations

import dataclasses
import os
from collections.abc import Iterator, Mapping, Sequence
from types import MappingProxyType
from typing import Any, Self

import numpy as np

from batchwell.dataset import caching, folds, statistics
from batchwell.dataset.column import Column
from batchwell.dataset.field import Field, summary
from batchwell.dataset.memory import IndexColumn
from batchwell.dataset.rows import as_array, out_of_range, parse_rows
from batchwell.dataset.splits import select_split
from batchwell.dataset.table import Source, Table
from batchwell.dataset.values import read_decoded
from batchwell.errors import DataError, listing, unknown
from batchwell.storage.context import ReadContext
from batchwell.storage.machine import core_share
from batchwell.storage.types import Array

_ITERATION_ROWS = 64


class Dataset:
    """Rows of named fields. Made by `open`, `from_arrays`, `concat` and `zip`.

    Immutable and picklable, cheap to derive, and safe across threads, fork and spawn.
    """

    def __init__(self, source: Source, table: Table | None = None) -> None:
        if table is None and len(source.tables()) == 1:
            table = source.tables()[0].checked(source.name)
        self._source = source
        self._chosen = table

    @property
    def _table(self) -> Table:
        if self._chosen is None:
            raise DataError(
                f"{self._source.name} has the splits {listing(self.splits)}. "
                f"Choose with split={self.splits[0]!r} or .split({self.splits[0]!r}); 'all' takes every row."
            )
        return self._chosen

    def _view(self, table: Table) -> Dataset:
        return Dataset(Source(self._source.name, self._source.format, table))

    def _column(self, name: str) -> Column:
        if name not in self._table.columns:
            raise ValueError(f"{self._source.name}: {unknown('field', name, self._table.columns)}")
        return self._table.columns[name]

    def __len__(self) -> int:
        return len(self._table)

    @property
    def fields(self) -> Mapping[str, Field]:
        """Each field's description, by name. Before a split is chosen, those of all the splits."""
        fields: dict[str, Field] = {}
        for table in self._source.tables() if self._chosen is None else [self._chosen]:
            for name, column in table.columns.items():
                fields.setdefault(name, column.field)
        return MappingProxyType(fields)

    @property
    def splits(self) -> tuple[str, ...]:
        """The names of the source's splits. A subset has none."""
        return tuple(self._source.splits)

    def __getitem__(self, rows: Any) -> dict[str, Any]:
        """One sample for an integer; a batch, in the order asked, for a slice, list, array or mask."""
        table = self._table
        if isinstance(rows, str):
            raise TypeError(f"A dataset is indexed by row. For a field, write d.select({rows!r})[:][{rows!r}].")
        if hasattr(rows, "__index__") and np.ndim(rows) == 0 and np.asarray(rows).dtype.kind in "iuO":
            if not -len(table) <= rows < len(table):
                raise out_of_range(int(rows), len(table))
            return self.__getitems__([int(rows)])[0]
        wanted = as_array(parse_rows(rows, len(table)))
        context = ReadContext(threads=core_share() if len(wanted) > 1 else 1)
        return {name: read_decoded(column, wanted, context) for name, column in table.columns.items()}

    def __getitems__(self, rows: Sequence[int]) -> list[dict[str, Any]]:
        """Several samples from one read. torch's DataLoader calls this."""
        batch = self[rows]
        return [dict(zip(batch, sample, strict=True)) for sample in zip(*batch.values(), strict=True)]

    def __iter__(self) -> Iterator[dict[str, Any]]:
        for start in range(0, len(self), _ITERATION_ROWS):
            yield from self.__getitems__(range(start, min(start + _ITERATION_ROWS, len(self))))

    def split(self, expression: str) -> Dataset:
        """Choose rows as TFDS does: "train", "train[:10%]+test", "train[-5:]", "train[1shard]" or "all"."""
        return Dataset(self._source, select_split(self._source, expression))

    def subset(self, rows: Any) -> Dataset:
        """A view of a slice, list, array or mask of rows, in that order."""
        return self._view(self._table.take(parse_rows(rows, len(self))))

    def select(self, *names: str) -> Dataset:
        """A view of these fields, in this order."""
        if not names or not all(isinstance(name, str) for name in names):
            raise TypeError(f"select() takes one or more field names, such as select({next(iter(self.fields))!r}).")
        return self._view(self._table.with_columns({name: self._column(name) for name in names}))

    def with_index(self) -> Dataset:
        """Add the field `index`: each row's position in this dataset."""
        if "index" in self._table.columns:
            raise ValueError(
                f"{self._source.name} already has a field 'index'. Rename it with fields=, or leave it out."
            )
        return self._view(self._table.with_columns({**self._table.columns, "index": IndexColumn(len(self))}))

    def holdout(
        self, fraction: float, *, seed: int = 0, stratify: Any = None, group: Any = None
    ) -> tuple[Dataset, Dataset]:
        """Divide the rows into `(rest, held)`.

        `stratify` keeps the share of each class, and `group` keeps each group on one side. Each is a field's name or
        an array with a value for every row.
        """
        rest, held = folds.holdout(self._table, fraction, seed, stratify, group)
        return self.subset(rest), self.subset(held)

    def kfold(self, k: int, *, seed: int = 0, stratify: Any = None, group: Any = None) -> list[tuple[Dataset, Dataset]]:
        """`k` pairs of `(train, val)`, in which every row is validated once. The options are those of `holdout`."""
        return [(self.subset(a), self.subset(b)) for a, b in folds.kfold(self._table, k, seed, stratify, group)]

    def folds(self, source: Any, *, stratify: Any = None, group: Any = None) -> list[tuple[Dataset, Dataset]]:
        """Pairs of `(train, val)` from a fold column's name, a scikit-learn splitter, or a fold file.

        A file (JSON, npz or pickle) holds `train_0`, `val_0`, ... as rows of the source, which must lie in this view.
        A splitter gets `stratify` as its `y`, and `group` as its `groups`.
        """
        return [(self.subset(a), self.subset(b)) for a, b in folds.given(self._table, source, stratify, group)]

    def mean_std(self, field: str, *, transforms: Any = None) -> tuple[Array, Array]:
        """The mean and standard deviation of each channel after a list of `transforms`, streamed, in float64."""
        return statistics.mean_std(field, self._column(field), transforms)

    def cache(self, directory: str | os.PathLike[str] | None = None, *, transforms: Any = None) -> Dataset:
        """Decode and transform every row now, and keep the result in memory, or in `directory` across runs.

        Random transforms are refused. A file in `directory` is reused only for the same source, rows, options and
        transforms, and appears only when complete.
        """
        columns = caching.cache(self._table.columns, directory, transforms)
        return self._view(dataclasses.replace(self._table, columns=columns))

    def close(self) -> None:
        """Release the files. They open again if this dataset, or another view of them, is read later."""
        for table in [*self._source.tables(), *filter(None, [self._chosen])]:
            for column in table.columns.values():
                column.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        size = "no split chosen" if self._chosen is None else f"{len(self):,} rows"
        lines = [f"Dataset({self._source.name!r}, {self._source.format}, {size})"]
        lines += [f"  {name!r}: {summary(field)}" for name, field in self.fields.items()]
        if self.splits:
            lines.append("  splits: " + ", ".join(f"{n!r} ({len(t):,})" for n, t in self._source.splits.items()))
        return "\n".join(lines)


def table_of(dataset: Dataset) -> Table:
    """The columns behind a dataset, for the layers above."""
    return dataset._table


def source_of(dataset: Dataset) -> Source:
    return dataset._source


def chosen_table(dataset: Dataset) -> Table | None:
    """As `table_of`, but None before a split is chosen."""
    return dataset._chosen
