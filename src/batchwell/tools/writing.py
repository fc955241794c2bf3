"""`write`: any dataset, streamed into Fuel's HDF5 layout and laid out for random reads."""

from __future__ import annotations

import dataclasses
import functools
import itertools
import json
import os
from collections.abc import Callable, Collection, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from batchwell._native.arrays import Array, Rows, Values
from batchwell.dataset.blocks import scan
from batchwell.dataset.column import Column, read_decoded
from batchwell.dataset.dataset import Dataset
from batchwell.dataset.field import Field, summary
from batchwell.dataset.table import Table
from batchwell.errors import unknown
from batchwell.formats.hdf5 import packed
from batchwell.io.context import ReadContext
from batchwell.tools.output_file import output_file
from batchwell.tools.parts import check_destination, checked_table, named_splits, read_together, refuse_own_source
from batchwell.tools.stores import SCALES_GROUP, Store, can_store, make_store

COMPRESSIONS = ("gzip", "lzf")


@dataclass
class _Source:
    """One array of the file: a field, over all the splits in which it has this description."""

    path: str
    name: str
    field: Field
    encoded: packed.PackedImages | None
    rows: dict[str, range] = dataclasses.field(default_factory=dict)

    @property
    def length(self) -> int:
        return sum(map(len, self.rows.values()))


def _image_options(column: Column) -> packed.PackedImages | None:
    """Return how the column's images are decoded, if every row is an image file and all are decoded alike."""
    decoding = column.decoding
    if decoding is None:
        return None
    return packed.PackedImages(decoding.dtype.name, decoding.convert, decoding.exif, decoding.max_pixels)


def _array_path(name: str, taken: Collection[str]) -> str:
    """The field's own name where HDF5 allows it, and else the nearest that is free."""

    def is_free(path: str) -> bool:
        others = (*taken, SCALES_GROUP)
        return not any(f"{path}/".startswith(f"{other}/") or other.startswith(f"{path}/") for other in others)

    if name.isprintable() and not {"", "."} & set(name.split("/")) and is_free(name):
        return name
    plain = "".join(letter if letter.isprintable() and letter != "/" else "_" for letter in name).strip("_.") or "field"
    return next(filter(is_free, itertools.chain([plain], (f"{plain}_{number}" for number in itertools.count(2)))))


def _plan_sources(tables: Mapping[str, Table]) -> list[_Source]:
    sources: dict[tuple[str, Field, packed.PackedImages | None], _Source] = {}
    for split, table in tables.items():
        for name, column in table.columns.items():
            if not can_store(column.field):
                raise TypeError(
                    f"The field {name!r} is {summary(column.field)}, which HDF5 cannot hold. Drop it with select()."
                )
            key = (name, column.field, _image_options(column))
            if key not in sources:
                sources[key] = _Source(_array_path(name, [source.path for source in sources.values()]), *key)
            start = sources[key].length
            sources[key].rows[split] = range(start, start + len(column))
    # Fields keep their order, however many arrays each has.
    order = {name: place for place, name in enumerate(dict.fromkeys(name for name, _, _ in sources))}
    return sorted(sources.values(), key=lambda source: order[source.name])


def _split_table(splits: Collection[str], sources: list[_Source]) -> Array:
    lines: list[tuple[Any, ...]] = []
    for split, source in itertools.product(splits, sources):
        rows = source.rows.get(split, range(0))
        names = split.encode("utf-8", "surrogateescape"), source.path.encode()
        lines.append((*names, rows.start, rows.stop, h5py.Reference(), split in source.rows, b"."))
    split_type, source_type = (f"S{max(len(line[part]) for line in lines)}" for part in (0, 1))
    members = {"split": split_type, "source": source_type, "start": np.int64, "stop": np.int64}
    members |= {"indices": h5py.ref_dtype, "available": np.bool_, "comment": "S1"}
    return np.array(lines, list(members.items()))


def _description(source: _Source, store: Store) -> packed.Description:
    field = source.field
    return packed.Description(
        source.name, field.shape, field.axes, field.kind, field.classes, source.encoded, store.escaped
    )


def _read(columns: Mapping[str, Column], sources: Mapping[str, _Source], rows: Rows) -> dict[str, Values]:
    context = ReadContext()
    return {
        name: [image.data for image in column.read(rows, context)]
        if sources[name].encoded
        else read_decoded(column, rows, context)
        for name, column in columns.items()
    }


def _copy_split(
    split: str, table: Table, sources: list[_Source], stores: Mapping[str, Store], check: Callable[[], None]
) -> None:
    own = {source.name: source for source in sources if split in source.rows}
    # HDF5 calls back into Python to write. On its own thread, Ctrl-C cannot land inside such a call.
    with ThreadPoolExecutor(1, "batchwell-write") as writer:
        for columns in read_together(table.columns):
            for rows, batch in scan(columns.values(), functools.partial(_read, columns, own), f"Writing {split}"):
                for name, values in batch.items():
                    writer.submit(stores[own[name].path].put, rows + own[name].rows[split].start, values).result()
                    check()


def _table(split: str, dataset: Dataset) -> Table:
    table = dataset._table
    # Fuel lets a split's sources differ in length. Some of them can still be opened together, so all are kept.
    return table if table.columns and not table.problem else checked_table(split, dataset)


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

    Opening the file gives the same splits, fields and values. Encoded images are copied as they are. The file appears
    only when it is complete.

    Args:
        path: The file to write. It may not be one that the datasets read.
        splits: A Dataset for each split's name. A lone Dataset keeps its splits; if it has none, it is named "all".
        compression: "gzip" or "lzf" compresses each row of the fixed-shape fields by itself.
        overwrite: Replace an existing file, instead of raising FileExistsError.
    """
    if compression is not None and compression not in COMPRESSIONS:
        raise ValueError(unknown("compression", compression, COMPRESSIONS))
    if "://" in os.fspath(path):
        raise ValueError(f"{path}: paths with :// are not supported. Write a local file, and copy it.")
    path, datasets = Path(path).expanduser(), _checked_splits(splits)
    tables = {split: _table(split, dataset) for split, dataset in datasets.items()}
    check_destination(path)
    refuse_own_source(path, datasets.values())
    if os.path.lexists(path) and not overwrite:
        raise FileExistsError(f"{path} already exists. Pass overwrite=True to replace it.")
    sources = _plan_sources(tables)
    with output_file(path, overwrite) as (file, check):
        stores = {
            source.path: make_store(file, source.path, source.field, source.length, bool(source.encoded), compression)
            for source in sources
        }
        for split, table in tables.items():
            _copy_split(split, table, sources, stores, check)
        descriptions = {one.path: dataclasses.asdict(_description(one, stores[one.path])) for one in sources}
        file.attrs["split"] = _split_table(tables, sources)
        file.attrs[packed.FIELDS_ATTRIBUTE] = json.dumps(descriptions)
        file.attrs[packed.VERSION_ATTRIBUTE] = packed.VERSION
