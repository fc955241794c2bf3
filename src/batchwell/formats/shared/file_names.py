"""What the name of a file says, and which names in a folder count."""

from __future__ import annotations

import os
from typing import NamedTuple

EXTENSIONS = frozenset(
    {"jpg", "jpeg", "jpe", "jfif", "png", "webp", "bmp", "gif", "tif", "tiff", "ppm", "pgm", "pbm", "pnm"}
)
_LEFT_BY_TOOLS = frozenset({"__MACOSX", "__pycache__", "@eaDir", "$RECYCLE.BIN", "lost+found"})


def is_image_name(name: str) -> bool:
    stem, _, extension = name.rpartition(".")
    return bool(stem) and extension.lower() in EXTENSIONS


def stem(name: str) -> str:
    """An image's name without its extension."""
    return name.rpartition(".")[0]


class Listing(NamedTuple):
    images: list[str]
    folders: list[str]
    has_other_files: bool


def list_folder(path: str) -> Listing:
    """What a folder holds, less hidden entries, in no order."""
    images, folders, has_other_files = [], [], False
    with os.scandir(path) as entries:
        for entry in entries:
            name = entry.name
            if name[0] == "." or name in _LEFT_BY_TOOLS:
                continue
            if is_folder(entry):
                folders.append(name)
            elif is_image_name(name):
                images.append(name)
            else:
                has_other_files = True
    return Listing(images, folders, has_other_files)


def is_folder(entry: os.DirEntry[str]) -> bool:
    # Only a link costs a system call. Unlike the entry's own method, isdir takes a loop of links for no folder.
    return os.path.isdir(entry.path) if entry.is_symlink() else entry.is_dir()
