"""Defines `write`, which streams any dataset into a packed file, and guards the files that tools write."""

from __future__ import annotations

import functools
import json
import os
from collections.abc import Collection, Iterable, Iterator, Mapping
from pathlib import Path

import h5py
import numpy as np

from batchwell._native.arrays import Array, Rows, Values
from batchwell.codecs.encoded import Encoded
from batchwell.codecs.image import image_decoding
from batchwell.codecs.video.recording import VideoDecoder
from batchwell.dataset.blocks import scan
from batchwell.dataset.collate import OBJECTS
from batchwell.dataset.column import Column, read_decoded
from batchwell.dataset.dataset import Dataset, source_of, table_of
from batchwell.dataset.field import TEXT, Field
from batchwell.dataset.lineage import lineage_of, sharing_groups
from batchwell.dataset.matrices import is_sparse
from batchwell.dataset.memory import MemoryColumn
from batchwell.dataset.rows import Selection, as_array, look_up, selection_digest
from batchwell.dataset.table import Table
from batchwell.dataset.views import ConcatColumn, RowView, unwrap
from batchwell.errors import unknown
from batchwell.formats.columns.spans import Parsed
from batchwell.formats.hdf5.packed_matrices import MatrixToPack
from batchwell.formats.hdf5.packed_writer import packed_file
from batchwell.io.context import ReadContext
from batchwell.io.paths import on_disk
from batchwell.tools.splits import checked_table, named_splits, read_together

_COMPRESSIONS = ("gzip", "lzf")


def _source_files(dataset: Dataset, every_file: bool) -> Iterator[str]:
    yield source_of(dataset).name
    for table in [*source_of(dataset).tables(), table_of(dataset)]:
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
                same = os.path.samestat(target, os.stat(on_disk(file)))
            except (OSError, ValueError):
                continue
            if same:
                raise ValueError(f"{path}: the output is its own source, {file}. Write to another path.")


def check_destination(path: Path) -> None:
    """Raise unless `path` could be written as a file."""
    if path.exists() and not path.is_file():
        raise ValueError(f"{path}: this is a folder or a device. Give the name of the file to write.")
    if not path.parent.is_dir():
        raise FileNotFoundError(f"{path}: the folder {path.parent} does not exist. Make it first.")


def _rows_in_memory(column: Column, rows: Rows) -> Values | None:
    """Return consecutive rows that lie in memory without a copy, or else None."""
    base, selection = unwrap(column)
    if type(base) is not MemoryColumn or base.field.dtype != getattr(base.values, "dtype", base.field.dtype):
        return None
    stored = look_up(selection, rows)
    return base.values[stored[0] : stored[-1] + 1] if (np.diff(stored) == 1).all() else None


def _read(columns: Mapping[str, Column], rows: Rows) -> dict[str, Values]:
    """Read rows as they are to be written. Images and videos stay encoded."""
    context = ReadContext()
    batch: dict[str, Values] = {}
    for name, column in columns.items():
        if isinstance(column.decoder, VideoDecoder):
            batch[name] = [video.data for video in column.read(rows, context)]
            continue
        if (decoding := image_decoding(column.decoder)) is None:
            values = _rows_in_memory(column, rows)
            batch[name] = read_decoded(column, rows, context) if values is None else values
            continue
        images = column.read(rows, context)
        if not decoding.convert:
            # The new file does not record what the first images showed, so one that differs is refused now.
            for image in images:
                image.decode()
        batch[name] = [image.data for image in images]
    return batch


class _AsJson(Parsed):
    """Spells each of a column's objects as JSON, since a packed file holds only numbers and text."""

    def __init__(self, base: Column) -> None:
        super().__init__(base, Field(TEXT, ()))

    def parse(self, sample: object) -> str:
        return json.dumps(sample, ensure_ascii=False, default=_as_plain_value)


def _as_plain_value(value: object) -> object:
    if isinstance(value, bytes | Encoded):
        raise ValueError("a packed file cannot hold lists of images, or bytes within objects. Leave the field out.")
    return value.tolist() if isinstance(value, np.ndarray | np.generic) else str(value)


def _table_to_pack(split: str, dataset: Dataset) -> Table:
    table = table_of(dataset)
    objects = {name: _AsJson(column) for name, column in table.columns.items() if column.field == OBJECTS}
    matrices = {name: MatrixToPack(column) for name, column in table.columns.items() if is_sparse(column)}
    table = table.with_columns({**table.columns, **objects, **matrices})
    # Fuel lets a split's sources differ in length. Some of them can still be opened together, so all are kept.
    return table if table.columns and not table.problem else checked_table(split, dataset)


def _identities(datasets: Iterable[Dataset], lengths: list[int]) -> Rows:
    """Number the rows of all the splits, alike where they are the same row of one dataset."""
    views: dict[object, int] = {}
    numbers = []
    for dataset, length in zip(datasets, lengths, strict=True):
        source, table = source_of(dataset), table_of(dataset)
        bases, selections = zip(*map(unwrap, table.columns.values()), strict=True)
        key: object = object()
        rows: Selection = range(length)
        is_numbered = source.splits and all(split.shared_numbers is not None for split in source.splits.values())
        if is_numbered and table.shared_numbers is not None:
            key, rows = (id(source), table.identities is None), table.shared_numbers
        elif len(set(map(selection_digest, selections))) == 1:
            key, rows = bases, selections[0]
        numbers.append(as_array(rows) * len(lengths) + views.setdefault(key, len(views)))
    return np.concatenate(numbers)


def _groups(datasets: Collection[Dataset]) -> Array | None:
    """Return each row's group by episode, its group by overlap and its identity, or None if no rows share data."""
    tables = list(map(table_of, datasets))
    lengths = [max(map(len, table.columns.values())) for table in tables]
    lineages = [
        RowView(lineage_of(table), range(length), Field(TEXT, ()))
        for table, length in zip(tables, lengths, strict=True)
    ]
    lineage = ConcatColumn(lineages, lineages[0].field)
    whole = Table({"rows": lineage}, lineage=lineage)
    by_episode = sharing_groups(whole, by_episode=True)
    if by_episode is None:
        return None
    by_overlap = sharing_groups(whole)
    by_overlap = np.arange(len(whole)) if by_overlap is None else by_overlap
    return np.column_stack([by_episode, by_overlap, _identities(datasets, lengths)])


def _checked_splits(splits: object) -> Mapping[str, Dataset]:
    if isinstance(splits, Dataset):
        return named_splits(splits)
    if not isinstance(splits, Mapping) or not all(isinstance(dataset, Dataset) for dataset in splits.values()):
        raise TypeError(
            "write takes a Dataset, or a mapping of split name to Dataset, such as {'train': train}. "
            "Wrap arrays with batchwell.from_arrays."
        )
    if not splits:
        raise ValueError("There are no splits to write. Pass a mapping such as {'train': train}.")
    for name in splits:
        if not isinstance(name, str):
            raise TypeError(f"A split's name must be text, not {name!r}.")
        if not name or "\0" in name:
            raise ValueError(f"{name!r} cannot be the name of a split. Give it one such as 'train'.")
    return splits


def write(
    path: str | os.PathLike[str],
    splits: Mapping[str, Dataset] | Dataset,
    *,
    compression: str | None = None,
    overwrite: bool = False,
) -> None:
    """Stream datasets into one HDF5 file, in Fuel's layout, from which any row can be read alone.

    Opening the file gives the same splits, fields and values. Encoded images and videos are copied as they are, and
    sounds are stored decoded. The file appears only when it is complete.

    Args:
        path: The file to write. It may not be one that the datasets read.
        splits: A Dataset for each split's name. A lone Dataset keeps its splits; if it has none, it is named "all".
        compression: "gzip" or "lzf" compresses each row of the fixed-shape fields by itself.
        overwrite: Replace an existing file, instead of raising FileExistsError.
    """
    if compression is not None and compression not in _COMPRESSIONS:
        raise ValueError(unknown("compression", compression, _COMPRESSIONS))
    if "://" in os.fspath(path):
        raise ValueError(f"{path}: paths with :// are not supported. Write a local file, and copy it.")
    path = Path(path).expanduser()
    datasets = _checked_splits(splits)
    tables = {split: _table_to_pack(split, dataset) for split, dataset in datasets.items()}
    check_destination(path)
    refuse_own_source(path, datasets.values())
    if os.path.lexists(path) and not overwrite:
        raise FileExistsError(f"{path} already exists. Pass overwrite=True to replace it.")
    with packed_file(path, tables, compression, overwrite, groups=_groups(datasets.values())) as put:
        for split, table in tables.items():
            for columns in read_together(table.columns):
                read = functools.partial(_read, columns)
                for rows, batch in scan(columns.values(), read, f"Writing {split}", decodes=False):
                    for name, values in batch.items():
                        put(split, name, rows, values)
