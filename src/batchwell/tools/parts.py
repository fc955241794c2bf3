"""What the tools share: a dataset's splits, the files behind it, and one pass over all of it."""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

import h5py

from batchwell.dataset.blocks import blocks_of
from batchwell.dataset.column import Column, Wrapper
from batchwell.dataset.dataset import Dataset, chosen_table, source_of, table_of
from batchwell.dataset.table import Table
from batchwell.dataset.views import Joined

# The name of rows that are not one of a source's splits.
ALL = "all"


def named_splits(dataset: Dataset) -> dict[str, Dataset]:
    """Every split if none is chosen, and else the chosen rows. Whether each can be read is not yet checked."""
    source, chosen = source_of(dataset), chosen_table(dataset)
    if chosen is None:
        return {name: Dataset(source, table) for name, table in source.splits.items()}
    return {next((name for name, table in source.splits.items() if table is chosen), ALL): dataset}


def checked_table(split: str, dataset: Dataset) -> Table:
    return table_of(dataset).checked(f"{source_of(dataset).name}, split {split!r}")


def read_together(columns: Mapping[str, Column]) -> list[dict[str, Column]]:
    """Group the columns whose rows form the same blocks, so that a scan of each group decodes every block once."""
    groups: dict[int | str, dict[str, Column]] = {}
    for name, column in columns.items():
        blocks = blocks_of(column)
        groups.setdefault(len(column) if blocks is None else blocks.digest(), {})[name] = column
    return list(groups.values())


def columns_within(column: Column) -> Iterator[Column]:
    """The column, and all those that it is made from."""
    yield column
    for part in column.parts if isinstance(column, Joined) else [column.base] if isinstance(column, Wrapper) else []:
        yield from columns_within(part)


def _source_files(dataset: Dataset, with_images: bool) -> Iterator[str]:
    from batchwell.formats.images.files import FileBytes

    source = source_of(dataset)
    yield source.name
    for table in [*source.tables(), table_of(dataset)]:
        paths = dict.fromkeys(path for column in table.columns.values() for path in column.paths())
        yield from paths
        if source.format == "tfds":
            for folder in {Path(path).parent for path in paths}:
                yield from map(str, [*folder.glob("*.json"), *folder.glob("*.labels.txt")])
        for column in table.columns.values() if with_images else ():
            for files in columns_within(column):
                if isinstance(files, FileBytes):
                    yield from map(files.path_of, range(len(files)))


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
