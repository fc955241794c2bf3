"""Reads a folder of images by its `metadata.csv` or `metadata.jsonl`, or by one of those in each split's folder."""

from __future__ import annotations

import contextlib
import dataclasses
import os
import posixpath
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from batchwell.dataset.doubts import Choice, Doubt
from batchwell.dataset.table import Source, Table
from batchwell.errors import DataError, listing
from batchwell.formats.api import Request
from batchwell.formats.columns.labels import LABEL_HEADINGS
from batchwell.formats.layout.metadata_files import FILE_COLUMN, metadata_in, split_folders
from batchwell.formats.layout.names import in_natural_order, in_split_order, is_split_name, list_folder
from batchwell.formats.tables.cells import CellTable
from batchwell.formats.tables.finder import ImageFinder
from batchwell.formats.tables.json_lines import read_objects
from batchwell.formats.tables.plain import labels_or_text, read_plain
from batchwell.formats.tables.source import ListOptions, describe_cells, with_choices
from batchwell.formats.tables.text_file import TextFile, read_rows
from batchwell.formats.tables.typed import typed_cells
from batchwell.io.urls import as_path

_AS_FOLDER: Choice = {"format": "folder"}, "every image, without the metadata"
_MOST_DEPTH = 64


class _Part(NamedTuple):
    """A part has the values of one table by column, with the files named from the top, and where each row lies."""

    columns: dict[str, Sequence[Any]]
    lines: list[str]


def _images(root: str, prefix: str) -> Iterator[str]:
    contents = list_folder(os.path.join(root, prefix))
    yield from (prefix + name for name in in_natural_order(contents.images))
    for name in in_natural_order(contents.folders) if prefix.count("/") < _MOST_DEPTH else ():
        yield from _images(root, f"{prefix}{name}/")


def _read_part(root: str, prefix: str, options: ListOptions) -> _Part:
    """Return the table in a folder. One that has none, as that of unlabelled test images, gives just their names."""
    paths = metadata_in(os.path.join(root, prefix))
    if not paths:
        names = list(_images(root, prefix))
        return _Part({FILE_COLUMN: names}, names)
    if len(paths) > 1:
        raise DataError(
            f"{paths[0]}: {os.path.basename(paths[1])} lies beside it. Keep one, or open it by its own path."
        )
    file = TextFile(as_path(paths[0]), options.encoding, options.separator)
    columns: dict[str, Sequence[Any]]
    lines: Sequence[int | str]
    if paths[0].endswith(".jsonl"):
        objects, lines = read_objects(file)
        columns = dict(objects)
    else:
        with contextlib.closing(read_rows(file, separator := file.separator())) as rows:
            table = read_plain(rows, paths[0], separator, options.header)
        columns = {name: cells.values for name, cells in table.columns.items() if name}
        lines = next(iter(table.columns.values())).lines
    for name in filter(_names_files, columns):
        given = (str(one or "").replace("\\", "/") for one in columns[name])
        columns[name] = [posixpath.normpath(posixpath.join(prefix, one)) if one else "" for one in given]
    return _Part(columns, [f"{prefix}{os.path.basename(paths[0])}, line {line}" for line in lines])


def _names_files(column: str) -> bool:
    return column == FILE_COLUMN or column.endswith(f"_{FILE_COLUMN}")


def _class_folders(paths: Sequence[str]) -> list[str]:
    """Return the name of the folder that each image lies in, within its split."""
    folders = ([part for part in path.split("/")[:-1] if not is_split_name(part)] for path in paths)
    return [own[-1] if own else "" for own in folders]


def _joined(root: str, parts: Sequence[_Part]) -> tuple[dict[str, list[Any]], str]:
    """Return the parts' columns end to end, with blanks where a part lacks one, and the column of the images."""
    names = list(dict.fromkeys(name for part in parts for name in part.columns))
    main = next(filter(_names_files, [name for name in names if name == FILE_COLUMN] or names), None)
    if main is None:
        raise DataError(f"{root}: the metadata has no column {FILE_COLUMN!r}, but {listing(names)}. Add one.")
    return {
        name: [one for part in parts for one in part.columns.get(name) or [None] * len(part.lines)] for name in names
    }, main


def _without_absent(table: Table, blank: Sequence[str]) -> Table:
    return table.with_columns({name: column for name, column in table.columns.items() if name not in blank})


def _describe(root: str, request: Request[ListOptions]) -> Source:
    prefixes = [""] if metadata_in(root) else [f"{name}/" for name in in_split_order(split_folders(root))]
    columns, main = _joined(root, parts := [_read_part(root, prefix, request.options) for prefix in prefixes])
    paths = [path or "" for path in columns[main]]
    folders = _class_folders(paths)
    if LABEL_HEADINGS.isdisjoint(map(str.lower, columns)) and len(set(folders) - {""}) > 1:
        columns["label"] = folders
    # Further columns of files, such as `mask_file_name`, are images too.
    others = {name: name.removesuffix(f"_{FILE_COLUMN}") for name in filter(_names_files, columns) if name != main}
    others = {name: short for name, short in others.items() if all(columns[name]) and short not in ("image", *columns)}
    lines = [line for part in parts for line in part.lines]
    cells = {
        others.get(name, name): typed_cells(root, others.get(name, name), own, lines, "file")
        for name, own in columns.items()
    }
    text = request.options.text
    if "path" not in cells:
        cells["path"] = dataclasses.replace(cells[main], name="path")
        text = ["path", *([text] if isinstance(text, str) else text or ())]
    kinds = dict.fromkeys(others.values(), "image") | dict(request.kinds)
    request = dataclasses.replace(request.with_options(path_column=main, text=text), kinds=kinds)
    finder = ImageFinder(root, is_confined=True)
    source = describe_cells(CellTable(root, cells), finder, request, "table", labels_or_text)
    listed = {finder.path_of(path) for path in paths}
    if unlisted := [path for prefix in prefixes for path in _images(root, prefix) if path not in listed]:
        cause = f"{len(unlisted):,} images are not in the metadata, and are left out (first: {unlisted[0]!r})."
        doubt = Doubt(cause, [({"format": "table"}, "only those that it lists, as now"), _AS_FOLDER], left_out=True)
        source = dataclasses.replace(source, doubts=(*source.doubts, doubt))
    tops = np.array([path.partition("/")[0] if "/" in path else "" for path in paths])
    if source.table is None or not all(map(is_split_name, names := set(tops.tolist()))):
        return source
    splits = {}
    for split in in_split_order(names):
        rows = np.flatnonzero(tops == split)
        blank = [name for name, own in columns.items() if all(own[row] in (None, "") for row in rows.tolist())]
        splits[split] = _without_absent(source.table.take(rows), blank)
    return dataclasses.replace(source, table=None, splits=splits)


def describe_folder(root: str, request: Request[ListOptions]) -> Source:
    """Return the images that a folder's metadata lists, in its order and with its columns."""
    for name in ("root", "path_column"):
        if getattr(request.options, name) is not None:
            raise TypeError(
                f"{name}= has no meaning for a folder with metadata. Leave it out, or open the table itself."
            )
    try:
        return _describe(root, request)
    except DataError as error:
        raise (error if getattr(error, "choices", None) else with_choices(error, [_AS_FOLDER])) from None
