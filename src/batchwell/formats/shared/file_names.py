"""Lists the images in a folder, and sorts names in natural order, in which 2 comes before 10."""

from __future__ import annotations

import os
import re
import string
from typing import NamedTuple

IMAGE_EXTENSIONS = frozenset(
    {"jpg", "jpeg", "jpe", "jfif", "png", "webp", "bmp", "gif", "tif", "tiff", "ppm", "pgm", "pbm", "pnm"}
)
_LEFT_BY_TOOLS = frozenset({"__MACOSX", "__pycache__", "@eaDir", "$RECYCLE.BIN", "lost+found"})

_DIGITS = re.compile(r"([0-9]{1,100})")


def is_image_name(name: str) -> bool:
    """Tell whether `name` ends with the extension of an image."""
    stem, _, extension = name.rpartition(".")
    return bool(stem) and extension.lower() in IMAGE_EXTENSIONS


class FolderContents(NamedTuple):
    """These are the names of what lies directly in a folder, in no order."""

    images: list[str]
    folders: list[str]
    has_other_files: bool


def list_folder(path: str) -> FolderContents:
    """Return what a folder holds, without hidden entries and those that tools leave behind."""
    images, folders, has_other_files = [], [], False
    # The store's listing takes longer, which shows in a folder of 100,000 files.
    with os.scandir(path) as entries:
        for entry in entries:
            name = entry.name
            if name[0] == "." or name in _LEFT_BY_TOOLS:
                continue
            # Only a link costs a system call. Unlike the entry's own method, isdir takes a loop of links for no folder.
            if os.path.isdir(entry.path) if entry.is_symlink() else entry.is_dir():
                folders.append(name)
            elif is_image_name(name):
                images.append(name)
            else:
                has_other_files = True
    return FolderContents(images, folders, has_other_files)


def natural_key(name: str) -> tuple[list[str | int], str]:
    """Return the key that sorts `name` in natural order."""
    parts: list[str | int] = list(_DIGITS.split(name))
    parts[1::2] = map(int, parts[1::2])
    return parts, name


def _shared_start(names: list[str]) -> int:
    """Return how many characters all the names start with, not counting a last run of digits."""
    return len(os.path.commonprefix(names).rstrip(string.digits))  # noqa: RUF071 (characters are what is wanted)


def in_natural_order(names: list[str]) -> list[str]:
    """Return the names sorted by `natural_key`."""
    names = sorted(names)
    # Most names differ only in one number, and then need no key of several parts, which is slow.
    start, stop = _shared_start(names), -_shared_start([name[::-1] for name in names]) or None
    numbers = [name[start:stop] for name in names]
    if all(numbers) and (digits := "".join(numbers)).isascii() and digits.isdigit():
        return [name for _, name in sorted(zip(map(int, numbers), names, strict=True))]
    return sorted(names, key=natural_key)
