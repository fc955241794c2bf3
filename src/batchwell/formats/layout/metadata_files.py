"""Finds the `metadata.csv` or `metadata.jsonl` that describes a folder of images, as Hugging Face has it."""

from __future__ import annotations

import contextlib
import itertools
import os
import re

from batchwell.formats.layout.names import is_image_name, is_split_name, wrapper_in_archive
from batchwell.io.paths import is_file, is_folder, open_binary, scan

METADATA_NAMES = ("metadata.csv", "metadata.jsonl")
FILE_COLUMN = "file_name"

_HEAD_BYTES, _GLANCED_ENTRIES = 1 << 16, 256


def split_folders(folder: str) -> list[str]:
    """Return the names of the folders of splits that lie in `folder`."""
    entries = itertools.islice(scan(folder), _GLANCED_ENTRIES)
    return [name for name, has_entries in entries if has_entries and is_split_name(name)]


def metadata_in(folder: str) -> list[str]:
    """Return the paths of the tables that lie directly in `folder`, and name images under `file_name`."""
    found = []
    for path in filter(is_file, (os.path.join(folder, name) for name in METADATA_NAMES)):
        with open_binary(path) as file:
            head = file.read(_HEAD_BYTES).decode("ascii", "ignore").replace("\0", "")
        if re.search(rf"{FILE_COLUMN}\b", head) and any(map(is_image_name, re.split(r"[^\w.]", head))):
            found.append(path)
    return found


def described_folder(folder: str) -> str | None:
    """Return the folder, which is this one or its `data`, that has such a table in itself or in a split's folder."""
    with contextlib.suppress(OSError):
        top = wrapper_in_archive(folder) or folder
        for one in filter(is_folder, (top, os.path.join(top, "data"))):
            if any(metadata_in(os.path.join(one, name)) for name in ["", *split_folders(one)]):
                return one
    return None
