"""Finds the `metadata.csv` or `metadata.jsonl` that describes a folder of images, as Hugging Face has it."""

from __future__ import annotations

import contextlib
import itertools
import os
import re

from batchwell.formats.layout.names import is_media_name, is_split_name, wrapper_in_archive
from batchwell.formats.layout.words import is_path_heading
from batchwell.io.paths import is_file, is_folder, open_binary, scan

METADATA_NAMES = ("metadata.csv", "metadata.jsonl")

_HEAD_BYTES, _GLANCED_ENTRIES, _GLANCED_IMAGES = 1 << 16, 256, 8


def split_folders(folder: str) -> list[str]:
    """Return the names of the folders of splits that lie in `folder`."""
    entries = itertools.islice(scan(folder), _GLANCED_ENTRIES)
    return [name for name, has_entries in entries if has_entries and is_split_name(name)]


def metadata_in(folder: str) -> list[str]:
    """Return the paths of the tables that lie directly in `folder`, and name images under a usual heading."""
    tables = []
    for path in filter(is_file, (os.path.join(folder, name) for name in METADATA_NAMES)):
        with open_binary(path) as file:
            head = file.read(_HEAD_BYTES).decode("ascii", "ignore").replace("\0", "")
        cells = [cell.strip() for cell in re.split(r'[\r\n\t,;|"]', head)]
        images = list(itertools.islice(filter(is_media_name, cells), _GLANCED_IMAGES))
        # Under any heading but Hugging Face's, only the files show that the table is about this folder.
        if (images and "file_name" in head) or (
            any(map(is_path_heading, cells)) and any(is_file(os.path.join(folder, image)) for image in images)
        ):
            tables.append(path)
    return tables


def described_folder(folder: str) -> str | None:
    """Return the folder, which is this one or its `data`, that has such a table in itself or in a split's folder."""
    with contextlib.suppress(OSError):
        top = wrapper_in_archive(folder) or folder
        for place in filter(is_folder, (top, os.path.join(top, "data"))):
            if any(metadata_in(os.path.join(place, name)) for name in ["", *split_folders(place)]):
                return place
    return None
