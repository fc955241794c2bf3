"""What the tools share: a dataset's splits, the files behind it, and one pass over all of it."""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

import h5py

from batchwell.dataset.blocks import blocks_of
from batchwell.dataset.column import Column
from batchwell.dataset.dataset import Dataset
from batchwell.dataset.table import Table

# The name of rows that are not one of a source's splits.
ALL = "all"


def named_splits(dataset: Dataset) -> dict[str, Dataset]:
    """Every split if none is chosen, and else the chosen rows. Whether each can be read is not yet checked."""
    source, chosen = dataset._source, dataset._chosen
    if chosen is None:
        return {name: Dataset(source, table) for name, table in source.splits.items()}
    return {next((name for name, table in source.splits.items() if table is chosen), ALL): dataset}


def checked_table(split: str, dataset: Dataset) -> Table:
    return dataset._table.checked(f"{dataset._source.name}, split {split!r}")


def read_together(columns: Mapping[str, Column]) -> list[dict[str, Column]]:
    """Group the columns whose rows form the same blocks, so that a scan of each group decodes every block once."""
    groups: dict[int | str, dict[str, Column]] = {}
    for name, column in columns.items():
        blocks = blocks_of(column)
        groups.setdefault(len(column) if blocks is None else blocks.digest(), {})[name] = column
    return list(groups.values())


def _source_files(dataset: Dataset, every_file: bool) -> Iterator[str]:
    yield dataset._source.name
    for table in [*dataset._source.tables(), dataset._table]:
        for column in table.columns.values():
            yield from column.files_read() if every_file else column.paths()


def refuse_own_source(path: Path, datasets: Iterable[Dataset], others: Iterable[str] = ()) -> None:
    """Raise if `path` is, by any name, a file that the datasets read or one of `others`."""
    if not path.is_file():
        return
    target = path.stat()
    # No image is an HDF5 file, which saves looking at each of a million.
    with_images = not h5py.is_hdf5(path)
    for files in (others, *(_source_files(dataset, with_images) for dataset in datasets)):
        for file in files:
            try:
                same = os.path.samestat(target, os.stat(file))
            except (OSError, ValueError):
                continue
            if same:
                raise ValueError(f"{path}: the output is its own source, {file}. Write to another path.")


def check_destination(path: Path) -> None:
    if path.exists() and not path.is_file():
        raise ValueError(f"{path}: this is a folder or a device. Give the name of the file to write.")
    if not path.parent.is_dir():
        raise FileNotFoundError(f"{path}: the folder {path.parent} does not exist. Make it first.")
