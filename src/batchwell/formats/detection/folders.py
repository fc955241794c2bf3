"""Finds the splits and the images in the folders that annotation tools export."""

from __future__ import annotations

import contextlib
import json
import os
import re
from collections.abc import Callable, Collection, Iterator

import numpy as np

from batchwell.dataset.table import Source, Table
from batchwell.formats.columns.file_bytes import FileBytes
from batchwell.formats.detection.objects import Missing, paths_from
from batchwell.formats.layout.names import (
    FolderContents,
    in_natural_order,
    in_split_order,
    is_image_name,
    is_split_name,
    list_folder,
)
from batchwell.formats.layout.shards import source_of_splits
from batchwell.formats.layout.words import SPLIT_STAGES
from batchwell.io.context import ReadContext
from batchwell.io.paths import is_folder, listed_once, read_small
from batchwell.io.store import Unlisted

_IMAGE_FOLDERS = ("images", "jpegimages")
IN_IMAGE_FOLDER = re.compile(rf"(.*)/(?:{'|'.join(_IMAGE_FOLDERS)})(/.*)?", re.IGNORECASE)
_MOST_WRAPPERS, _FILES_AT_ONCE = 3, 256
# To tell a format, up to this many files are opened.
MOST_SNIFFED = 32
_MOST_LIST_BYTES = 1 << 30


def as_text(data: bytes) -> str:
    """Return the text of a file in any encoding of Unicode."""
    return data.decode(json.detect_encoding(data), "replace")


def read_lines(path: str) -> list[str]:
    """Return the lines of a list of names, without the spaces around them."""
    return [line.strip() for line in as_text(read_small(path, _MOST_LIST_BYTES)).rstrip().splitlines()]


def stem(path: str) -> str:
    """Return a path without its extension."""
    return path.rpartition(".")[0]


def stage(split: str) -> int | None:
    """Return the place in `SPLIT_STAGES` of a split's name, so that "val" and "valid" are alike."""
    return next((place for place, words in enumerate(SPLIT_STAGES) if re.match(words, split, re.IGNORECASE)), None)


def is_test(split: str) -> bool:
    """Tell whether a split is a test set, which is the only kind that may have no annotations."""
    return stage(split) == stage("test")


def contents(folder: str) -> FolderContents:
    """Return what lies in a folder, or nothing if there is none. The three formats share one listing."""
    return listed_once(
        (contents, folder), lambda: list_folder(folder) if is_folder(folder) else FolderContents([], [], [])
    )


def subfolder(folder: str, names: Collection[str] = _IMAGE_FOLDERS) -> str | None:
    """Return the path of the subfolder that has one of these names, in any case."""
    # A folder above the one that is opened need not be readable.
    with contextlib.suppress(PermissionError, Unlisted):
        spellings = {name.lower(): name for name in sorted(contents(folder).folders)}
        return next((f"{folder}/{spellings[name]}" for name in names if name in spellings), None)
    return None


def _split_of(name: str) -> str | None:
    """Return the split that a folder is named for. In Darknet's layout, `obj_train_data` is one."""
    split = name.removeprefix("obj_").removesuffix("_data")
    return split if is_split_name(split) else None


def split_folders(folder: str) -> dict[str, str]:
    """Return the path of each subfolder that is named for a split, by that split."""
    return {split: f"{folder}/{name}" for name in contents(folder).folders if (split := _split_of(name))}


def documents_in(folder: str, suffixes: tuple[str, ...]) -> list[str]:
    """Return the files with these suffixes, unless they are too many to be descriptions of the whole folder."""
    names = [name for name in contents(folder).other_files if name.lower().endswith(suffixes)]
    return [f"{folder}/{name}" for name in sorted(names)] if len(names) <= MOST_SNIFFED else []


def unwrapped(folder: str) -> str:
    """Step out of `images` that lie beside their labels, or into a folder that is all that its parent holds."""
    parent = os.path.dirname(folder)
    is_beside_labels = IN_IMAGE_FOLDER.fullmatch(folder) and subfolder(parent, ("labels", "annotations"))
    if is_beside_labels and subfolder(parent) == folder and not split_folders(parent):
        return parent
    for _ in range(_MOST_WRAPPERS):
        inside = contents(folder)
        if len(inside.folders) != 1 or inside.images or inside.other_files or is_split_name(inside.folders[0]):
            break
        folder = f"{folder}/{inside.folders[0]}"
    return folder


def export_around(folder: str) -> str | None:
    """Return the export that a split's own folder, such as `valid` or `images/val`, is a part of."""
    parent, name = os.path.split(folder)
    if _split_of(name):
        with contextlib.suppress(PermissionError, Unlisted):
            export = os.path.dirname(parent) if os.path.basename(parent).lower() in _IMAGE_FOLDERS else parent
            return export if contents(export).folders else None
    return None


def files_below(folder: str, above: frozenset[str] = frozenset()) -> Iterator[str]:
    """Yield the paths of the files in a folder and in those within it, in natural order."""
    if (real := os.path.realpath(folder)) not in above:
        inside = contents(folder)
        yield from (f"{folder}/{name}" for name in in_natural_order([*inside.images, *inside.other_files]))
        for name in in_natural_order(inside.folders):
            yield from files_below(f"{folder}/{name}", above | {real})


def images_below(folder: str) -> list[str]:
    """Return the paths of the images in a folder and in those within it."""
    return list(filter(is_image_name, files_below(folder)))


def read_files(root: str, paths: list[str]) -> Iterator[bytes]:
    """Yield the content of many small files, which are read in batches."""
    files = FileBytes(root, paths_from(root, paths), 0)
    for first in range(0, len(paths), _FILES_AT_ONCE):
        rows = np.arange(first, min(first + _FILES_AT_ONCE, len(paths)))
        yield from (data.tobytes() for data in files.read_rows(rows, ReadContext()))


def source_of(
    name: str, format_name: str, splits: Collection[str], table_of: Callable[[str], Table], missing: Missing
) -> Source:
    """Return the source that has a table for each split. A split at fault does not keep the others shut."""
    tables = dict(
        source_of_splits(name, format_name, {split: split for split in in_split_order(splits)}, table_of).splits
    )
    # CVAT puts the images of a task that has no splits in a subset called "default".
    table = tables.popitem()[1] if len(tables) == 1 and not is_split_name(min(tables)) else None
    return Source(name, format_name, table, tables, dropped=missing.dropped)
