"""Datasets made of other datasets."""

from __future__ import annotations

import builtins
import dataclasses
from collections import Counter
from collections.abc import Iterable, Sequence

import numpy as np

from batchwell.dataset.column import Column
from batchwell.dataset.dataset import Dataset, source_of, table_of
from batchwell.dataset.table import Source, Table, join_tables
from batchwell.dataset.values import read_decoded
from batchwell.errors import DataError, listing
from batchwell.storage.context import ReadContext
from batchwell.storage.types import Rows


def _parts(datasets: Sequence[Dataset], verb: str) -> tuple[list[Table], list[str], str]:
    """The tables, where each comes from, and a name for the whole."""
    if not datasets:
        raise ValueError(f"{verb} needs at least one dataset.")
    for dataset in datasets:
        if not isinstance(dataset, Dataset):
            raise TypeError(f"{verb} takes Datasets, not {type(dataset).__name__}. Open each with batchwell.open.")
    places = [source_of(dataset).name for dataset in datasets]
    name = places[0] if len(set(places)) == 1 else f"{places[0]} and {len(places) - 1} more"
    return [table_of(dataset) for dataset in datasets], places, name


def concat(datasets: Iterable[Dataset]) -> Dataset:
    """The rows of all the datasets, in order. Their fields, types and class lists must agree."""
    if isinstance(datasets, Dataset):
        raise TypeError("concat takes a list of Datasets, as in concat([first, second]).")
    tables, places, name = _parts(list(datasets), "concat")
    return Dataset(Source(name, "concat", join_tables(tables, places)))


def _pair_by_stem(first: Column, second: Column, places: tuple[str, str]) -> Rows | None:
    """For each row of `first`, the row of `second` with its stem. None if they already line up."""
    wanted, offered = (list(read_decoded(c, np.arange(len(c)), ReadContext())) for c in (first, second))
    for stems, where in builtins.zip((wanted, offered), places, strict=True):
        repeated = [stem for stem, count in Counter(stems).items() if count > 1]
        if repeated and wanted != offered:
            raise DataError(f"{where}: several files share the stems {listing(repeated, 3)}. Rename them to be paired.")
    if wanted == offered:
        return None
    for stems, others, (where, elsewhere) in ((wanted, offered, places), (offered, wanted, places[::-1])):
        alone = sorted(set(stems) - set(others))
        if alone:
            raise DataError(
                f"{where}: {len(alone):,} of {len(stems):,} files have no partner with the same stem in {elsewhere} "
                f"(first: {listing(alone, 3)}). Add the missing files or remove these."
            )
    row_of = {stem: row for row, stem in enumerate(offered)}
    return np.array([row_of[stem] for stem in wanted], np.int64)


def zip(*datasets: Dataset) -> Dataset:
    """The fields of all the datasets, side by side. Folders pair by file stem, and the rest by position."""
    tables, places, name = _parts(datasets, "zip")
    first, columns = tables[0], dict(tables[0].columns)
    stems, stems_place = first.stems, places[0]
    for table, where in builtins.zip(tables[1:], places[1:], strict=True):
        if stems is None:
            stems, stems_place = table.stems, where
        elif table.stems is not None:
            partners = _pair_by_stem(stems, table.stems, (stems_place, where))
            table = table if partners is None else table.take(partners)
        if len(table) != len(first):
            raise DataError(
                f"{where} has {len(table):,} rows, but {places[0]} has {len(first):,}. zip needs equal lengths."
            )
        clashes = [field for field in table.columns if field in columns]
        if clashes:
            raise ValueError(
                f"{where}: an earlier dataset already has the fields {listing(clashes)}. "
                f"Rename or leave them out when opening, as in fields={{'other': {clashes[0]!r}}}."
            )
        columns.update(table.columns)
    return Dataset(Source(name, "zip", dataclasses.replace(first, columns=columns, stems=stems)))
