"""Makes the source of some Parquet or Arrow files, or of a table in hand."""

from __future__ import annotations

import contextlib
import dataclasses
import os
import re
import urllib.parse
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import pyarrow as pa

from batchwell.dataset.column import Column
from batchwell.dataset.table import Source, Table
from batchwell.dataset.views import RowView
from batchwell.errors import DataError
from batchwell.formats.api import Request
from batchwell.formats.columnar.fields import Fields
from batchwell.formats.columnar.hub import HubLayout
from batchwell.formats.columnar.shards import FileShard, MemoryShard
from batchwell.formats.columns.labels import folder_labels
from batchwell.formats.columns.spans import FileGroup
from batchwell.formats.layout.shards import source_of_splits
from batchwell.io.fetching import concurrently
from batchwell.io.paths import file_at, outer_store
from batchwell.io.progress import progress
from batchwell.io.store import File

_PARTITION = re.compile(r"([^/=]+)=([^/]*)/")


def _partitions(root: str, paths: list[str]) -> dict[str, Column]:
    """Return a column with a row for each file, for each key of folders such as `year=2020/`."""
    names = (os.path.relpath(path, root).replace(os.sep, "/") if "=" in path else "" for path in paths)
    pairs = [dict(_PARTITION.findall(name)) for name in names]

    def labels(key: str) -> Column:
        def error(text: str, problem: str) -> DataError:
            return DataError(f"{root}: {text!r} in {key!r} {problem}")

        values = [urllib.parse.unquote(pair.get(key, "")).replace("__HIVE_DEFAULT_PARTITION__", "") for pair in pairs]
        return folder_labels(values, np.arange(len(values)), None, error)

    return {key: labels(key) for key in dict.fromkeys(key for pair in pairs for key in pair)}


def describe_files(
    layout: HubLayout, format_name: str, open_shard: Callable[[File], FileShard], request: Request[Any]
) -> Source:
    """Return the source whose splits are these files."""

    def shard_at(path: str) -> FileShard | DataError:
        try:
            with contextlib.closing(file_at(path)) as file:
                return open_shard(file)
        except DataError as error:
            return error

    results: dict[str, FileShard | DataError] = {}
    paths = list(dict.fromkeys(path for split_paths in layout.splits.values() for path in split_paths))
    with progress("Opening files", len(paths)) as advance:
        shards_or_errors = concurrently(shard_at, paths, outer_store(layout.root).files_at_once)
        for path, shard in zip(paths, shards_or_errors, strict=True):
            results[path] = shard
            advance(1)
    opened = {path: shard for path, shard in results.items() if not isinstance(shard, DataError)}
    fields = Fields(request, list(opened.values()), layout.features, layout.root)
    partitions = _partitions(layout.root, paths)
    place_of = {path: place for place, path in enumerate(paths)}

    def table_of(split_paths: list[str]) -> Table:
        for path in split_paths:
            if isinstance(result := results[path], DataError):
                raise result
        if not split_paths:
            raise DataError(f"none of its files is in {layout.root}. Fetch them.")
        shards = [opened[path] for path in split_paths]
        files = FileGroup([shard.file for shard in shards], [sum(shard.lengths) for shard in shards])
        columns = fields.columns(shards, files)
        if keys := [key for key in partitions if key not in columns]:
            owners = np.repeat([place_of[path] for path in split_paths], files.lengths)
            columns |= {key: RowView(partitions[key], owners, partitions[key].field) for key in keys}
        return files.table(columns)

    source = source_of_splits(layout.name, format_name, layout.splits, table_of)
    return dataclasses.replace(source, skipped=layout.skipped)


def _shard_in(name: str, value: Any, originals: Mapping[str, list[Any]]) -> MemoryShard:
    if isinstance(value, pa.Table | pa.RecordBatch):
        return MemoryShard(name, pa.table(value), is_mapped=False, originals=originals)
    if value.format["type"] == "custom":
        raise DataError(
            f"{name}: the dataset has a transform, which reading its table would skip. Open "
            "`dataset.with_format(None)`, and give the function to the loader in transforms=[T.PerBatch(...)]."
        )
    table = value.data.table.replace_schema_metadata(value.features.arrow_schema.metadata)
    return MemoryShard(name, table, is_mapped=bool(value.cache_files), originals=originals)


def describe_in_hand(value: Any, request: Request[Any], originals: Mapping[str, list[Any]] | None = None) -> Source:
    """Return the source of a pyarrow table, or of a Dataset or DatasetDict of `datasets`. Images are not copied.

    `originals` is as for `MemoryShard`.
    """
    name = f"<{type(value).__name__}>"
    parts = dict(value) if isinstance(value, Mapping) else {"": value}
    shards = {split: _shard_in(name, part, originals or {}) for split, part in parts.items()}
    # The paths of images in hand are the user's own, so they may lead anywhere.
    fields = Fields(request, list(shards.values()), {}, root=None)
    tables = {split: Table(fields.columns([shard], None)) for split, shard in shards.items()}
    for split, part in parts.items():
        # A Dataset that was shuffled, filtered or cut lists its rows, and keeps its table whole.
        if (indices := getattr(part, "_indices", None)) is not None:
            rows = indices.column(0).to_numpy().astype(np.int64)
            tables[split] = dataclasses.replace(tables[split].take(rows), origin=None)
    return Source(name, "arrow", tables.pop("", None), tables)
