"""Reads a folder of media by its `metadata.csv` or `metadata.jsonl`, or by one of those in each split's folder."""

from __future__ import annotations

import dataclasses
import itertools
import os
import posixpath
from collections.abc import Iterator

import numpy as np
import pyarrow as pa

from batchwell.dataset.table import Source
from batchwell.errors import DataError, listing
from batchwell.formats.api import Location, Request
from batchwell.formats.layout.metadata_files import metadata_in, split_folders
from batchwell.formats.layout.names import (
    MEDIA_EXTENSIONS,
    PLURALS,
    in_natural_order,
    in_split_order,
    is_media_name,
    is_split_name,
    list_folder,
    media_kind,
)
from batchwell.formats.layout.refusal import Choice, Refusal
from batchwell.formats.layout.words import is_path_heading
from batchwell.formats.tables.finder import ImageFinder
from batchwell.formats.tables.options import TextOptions
from batchwell.formats.tables.part import Part
from batchwell.formats.tables.reading import describe_parts, read_part
from batchwell.formats.tables.roles import has_label_heading
from batchwell.io.urls import as_path

_FILE_COLUMN = "file_name"
_MOST_DEPTH = 64


def _images(root: str, prefix: str, kind: str) -> Iterator[str]:
    contents = list_folder(os.path.join(root, prefix), kind)
    yield from (prefix + name for name in in_natural_order(contents.images))
    if prefix.count("/") < _MOST_DEPTH:
        for name in in_natural_order(contents.folders):
            yield from _images(root, f"{prefix}{name}/", kind)


def _read_table(root: str, prefix: str, options: TextOptions) -> Part | None:
    folder = os.path.join(root, prefix)
    paths = metadata_in(folder)
    if len(paths) > 1:
        raise DataError(f"{paths[0]}: {os.path.basename(paths[1])} lies beside it. Keep one, or open it by its path.")
    return read_part(Location(as_path(paths[0])), ImageFinder(folder, is_confined=True), options) if paths else None


def _path_column(part: Part) -> str:
    """Return the column of the images, which Hugging Face calls `file_name`."""
    names = [name for name in part.columns if is_path_heading(name) or name.endswith(_FILE_COLUMN)]
    names = [name for name in names if is_media_name(str(part.columns[name][0]))] or names
    if not names:
        raise DataError(f"{part.name}: there is no column {_FILE_COLUMN!r}, but {listing(part.columns)}. Add one.")
    return _FILE_COLUMN if _FILE_COLUMN in names else names[0]


def _kind_in(part: Part, column: str) -> str:
    return media_kind(str(part.columns[column][0])) or "image"


def _from_top(part: Part, prefix: str, main: str) -> Part:
    """Name a part's files from the top folder. A column such as `mask_file_name` becomes `mask`."""
    columns = {}
    for name, cells in part.columns.items():
        if name == main or (name.endswith(f"_{_FILE_COLUMN}") and not cells.null_count):
            names = (str(cell or "").replace("\\", "/") for cell in cells.to_pylist())
            cells = pa.array([name and posixpath.normpath(posixpath.join(prefix, name)) for name in names], pa.string())
            short = name.removesuffix(f"_{_FILE_COLUMN}")
            name = name if name == main or short in (*MEDIA_EXTENSIONS, *part.columns) else short
        columns[name] = cells
    return dataclasses.replace(part, columns=columns)


def _by_split(part: Part, main: str) -> Iterator[tuple[str | None, Part]]:
    """Divide a part whose images all lie in the folders of splits. A split has no column that it leaves blank."""
    tops = np.array([path.partition("/")[0] if "/" in path else "" for path in part.columns[main].to_pylist()])
    if not all(map(is_split_name, splits := set(tops.tolist()))):
        yield None, part
        return
    for split in in_split_order(splits):
        rows = part.take(np.flatnonzero(tops == split))
        filled = {name: cells for name, cells in rows.columns.items() if cells.null_count < len(cells)}
        yield split, dataclasses.replace(rows, columns=filled)


def _class_folder(path: str) -> str | None:
    return next((name for name in reversed(path.split("/")[:-1]) if not is_split_name(name)), None)


def describe_folder(name: str, root: str, request: Request[TextOptions]) -> Source:
    """Return the images that the metadata in `root` lists, in its order and with its columns."""
    options = request.options
    options.refuse(("root", "path_column"), "a folder with metadata")
    prefixes = [""] if metadata_in(root) else [f"{split}/" for split in in_split_order(split_folders(root))]
    tables = {prefix: _read_table(root, prefix, options) for prefix in prefixes}
    first = next(table for table in tables.values() if table is not None)
    main = _path_column(first)
    kind = _kind_in(first, main)
    images = {prefix: list(_images(root, prefix, kind)) for prefix in prefixes}
    parts = []
    for prefix, table in tables.items():
        if table is not None:
            path_column = _path_column(table)
            renamed = {main if column == path_column else column: cells for column, cells in table.columns.items()}
            parts.append(_from_top(dataclasses.replace(table, columns=renamed), prefix, main))
        elif images[prefix]:
            # A split without a table, as that of unlabelled test images, has just its images.
            parts.append(Part(os.path.join(root, prefix), {main: pa.array(images[prefix])}, "image {}".format, "text"))
    files = [column for column in parts[0].columns if f"{column}_{_FILE_COLUMN}" in first.columns]
    finder = ImageFinder(root, is_confined=True)
    named = [cell for part in parts for column in (main, *files) for cell in part.columns.get(column, [])]
    listed = {file for cell in named for file in finder.matches(str(cell))}
    unlisted = [path for paths in images.values() for path in paths if path not in listed]
    left_out = f"{len(unlisted):,} {PLURALS[kind]} are not in the metadata (first: {listing(unlisted[:1])})."
    if unlisted and options.missing != "drop" and not request.format_given:
        choices: list[Choice] = [
            ({"missing": "drop"}, "only those that it lists"),
            ({"format": "folder"}, "no metadata"),
        ]
        raise Refusal(name, left_out, choices)

    folders = [list(map(_class_folder, part.columns[main].to_pylist())) for part in parts]
    has_labels = any(has_label_heading(column) for part in parts for column in part.columns)
    has_class_folders = not has_labels and len(set(itertools.chain(*folders)) - {None}) > 1
    adds_path = "path" not in first.columns and main != kind
    placed = []
    for part, labels in zip(parts, folders, strict=True):
        added = {"label": pa.array(labels, pa.string())} if has_class_folders and any(labels) else {}
        if adds_path:
            added["path"] = part.columns[main]
        part = dataclasses.replace(part, columns=part.columns | added, incidental=part.incidental | set(added))
        placed += [(rows, split, finder) for split, rows in _by_split(part, main)]
    kinds = {column: _kind_in(parts[0], column) for column in files} | dict(request.kinds)
    request = dataclasses.replace(request.with_options(path_column=main), kinds=kinds)
    source = describe_parts(name, placed, request, "table")
    has_dropped = unlisted and options.missing == "drop"
    return dataclasses.replace(source, dropped=[*source.dropped, left_out]) if has_dropped else source
