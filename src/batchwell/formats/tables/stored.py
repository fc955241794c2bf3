"""Gives Parquet, Arrow and tables in hand their meaning, and reads no more of them than that takes."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import os
import re
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import pyarrow as pa

from batchwell.dataset.column import read_decoded
from batchwell.dataset.table import Source
from batchwell.errors import DataError
from batchwell.formats.api import Request
from batchwell.formats.columnar import source as columnar
from batchwell.formats.columnar.hub import HubLayout
from batchwell.formats.columnar.shards import FileShard
from batchwell.formats.columns.class_names import label_texts
from batchwell.formats.layout.words import GENERAL_HEADING, RECORDING_HEADING, is_path_heading
from batchwell.formats.tables.finder import ImageFinder, root_of
from batchwell.formats.tables.meaning import Meaning
from batchwell.formats.tables.options import HubOptions
from batchwell.formats.tables.part import is_string, leaf_names
from batchwell.formats.tables.piece import Piece
from batchwell.formats.tables.roles import Roles
from batchwell.io.context import ReadContext
from batchwell.io.paths import file_at
from batchwell.io.store import File

_SAMPLED_ROWS = 8


def _with_meaning(
    describe: Callable[[Request[HubOptions], bool], Source],
    schemas: list[pa.Schema],
    name: str,
    home: str | None,
    request: Request[HubOptions],
) -> Source:
    """Describe the columns that the fields are made from, and apply their roles.

    `describe` is told whether a sample of the first rows is enough.
    """
    kinds = {field.name: field.type for schema in schemas for field in schema}
    names = [leaf for column, kind in kinds.items() for leaf in leaf_names(column, kind)]
    # An image is a struct of `bytes` and `path`, and a field under the struct's name.
    images = [leaf.removesuffix("/bytes") for leaf in names if leaf.endswith("/bytes")]

    @functools.cache
    def sample(column: str) -> list[str]:
        if column in kinds and (is_string(kinds[column]) or pa.types.is_integer(kinds[column])):
            with contextlib.suppress(DataError):
                for table in describe(Request(HubOptions(decode=False), (column,)), True).tables():
                    cells = table.columns.get(column)
                    if cells:
                        values = read_decoded(cells, np.arange(min(len(cells), _SAMPLED_ROWS)), ReadContext())
                        return list(filter(None, label_texts(np.asarray(values).tolist(), cells.field)))
        return []

    roles = Roles(name, [*names, *images], sample, request)
    # A table from elsewhere may not name files outside its own folder, unless the user says where they are.
    is_confined = home is not None and not roles.asks_for_images
    finder = ImageFinder(root_of(home, request.options.root), is_confined)
    headed = [column for column in kinds if is_path_heading(column) or RECORDING_HEADING.fullmatch(column)]
    if roles.asks_for_images:
        roles.find_images(finder, [column for column in kinds if column in headed or is_string(kinds[column])])
    elif not images and ("image" not in kinds or is_string(kinds["image"])):
        specific = [column for column in headed if not GENERAL_HEADING.fullmatch(column)]
        roles.find_images(finder, specific, must_exist=True)
    roles.find_lone_label(["__index_level_0__"])
    source = describe(dataclasses.replace(request, fields=roles.needed()), False)
    tables = source.splits if source.table is None else {None: source.table}
    pieces = [
        Piece(name, split, table, finder, next(iter(table.columns.values())).locate if table.columns else str)
        for split, table in tables.items()
    ]
    result = Meaning(pieces, roles, request).source(source.name, source.format)
    return dataclasses.replace(source, table=result.table, splits=result.splits, dropped=result.dropped)


def describe_files(
    layout: HubLayout, format_name: str, open_shard: Callable[[File], FileShard], request: Request[HubOptions]
) -> Source:
    """Return the source whose splits are these files."""
    # The first file of each split shows the columns, and is opened only once.
    first_shards: dict[str, FileShard] = {}
    for path in (paths[0] for paths in layout.splits.values() if paths):
        with contextlib.suppress(DataError), contextlib.closing(file_at(path)) as file:
            first_shards[file.path] = open_shard(file)

    def describe(request: Request[HubOptions], is_sample: bool) -> Source:
        files = dataclasses.replace(layout, splits={"train": list(first_shards)[:1]}) if is_sample else layout
        return columnar.describe_files(
            files, format_name, lambda file: first_shards.get(file.path) or open_shard(file), request
        )

    paths = (os.path.relpath(path, layout.root) for path in first_shards)
    keys = pa.schema({key: pa.null() for path in paths for key in re.findall(r"([^/=]+)=[^/]*/", path)})
    schemas = [keys, *(shard.schema for shard in first_shards.values())]
    return _with_meaning(describe, schemas, layout.name, layout.root, request)


def describe_in_hand(value: Any, request: Request[HubOptions]) -> Source:
    """Return the source of a pyarrow table, or of a Dataset or DatasetDict of `datasets`."""
    tables: list[Any] = list(value.values()) if isinstance(value, Mapping) else [value]
    schemas = [getattr(table, "data", table).schema for table in tables]
    name = f"<{type(value).__name__}>"
    return _with_meaning(lambda request, _: columnar.describe_in_hand(value, request), schemas, name, None, request)
