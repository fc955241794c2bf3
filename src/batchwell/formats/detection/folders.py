"""Finds the splits, the images and the label files in the folders that annotation tools export."""

from __future__ import annotations

import contextlib
import functools
import itertools
import json
import os
import re
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass

import numpy as np

from batchwell.dataset.table import Source, Table
from batchwell.errors import DataError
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
from batchwell.io.paths import is_folder, listed_once, open_binary, read_small
from batchwell.io.store import Unlisted

_IMAGE_FOLDERS = ("images", "jpegimages")
_IN_IMAGE_FOLDER = re.compile(rf"(.*)/(?:{'|'.join(_IMAGE_FOLDERS)})(/.*)?", re.IGNORECASE)
_MOST_WRAPPERS, _FILES_AT_ONCE = 3, 256
# To tell a format, up to this many files are opened, until this many are found that are not empty.
_MOST_SNIFFED, _COMPARED_HEADS = 32, 3
_HEAD_BYTES, _MOST_LIST_BYTES = 1 << 12, 1 << 30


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
    return [f"{folder}/{name}" for name in sorted(names)] if len(names) <= _MOST_SNIFFED else []


def unwrapped(folder: str) -> str:
    """Step into a folder that is all that its parent holds, as in an archive."""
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


def _head(path: str) -> str:
    with open_binary(path) as file:
        return as_text(file.read(_HEAD_BYTES)).strip()


@dataclass(frozen=True)
class LabelFiles:
    """A format with a label file for each image, under the image's stem.

    It lies beside its image, or in the same place below a folder of labels that lies beside the folder of images.
    """

    suffix: str
    folder_names: tuple[str, ...]
    # Tells the start of such a file from a note with the same suffix.
    signature: re.Pattern[str]

    def folder_for(self, images: str) -> str:
        """Return the folder that has the label files for a folder of images."""
        match = _IN_IMAGE_FOLDER.fullmatch(images)
        if match and (labels := subfolder(match[1] or "/", self.folder_names)):
            return labels + (match[2] or "")
        return images

    def image_folders(self, export: str) -> dict[str, list[str]]:
        """Return each split's folder of images. Without splits, the only one is called ""."""
        images = subfolder(export)
        if images and (self.folder_for(images) != images or not split_folders(export)):
            if contents(images).images or not split_folders(images):
                return {"": [images]}
            return {name: [f"{images}/{name}"] for name in contents(images).folders}
        return {name: [subfolder(path) or path] for name, path in split_folders(export).items()} or {"": [export]}

    def paired_files(self, images: str) -> list[str]:
        """Return the label files of one folder of images. Class folders with files beside their images have none."""
        labels = self.folder_for(images)
        if names := [name for name in contents(labels).other_files if name.lower().endswith(self.suffix)]:
            stems = set(map(stem, contents(images).images))
            names = [name for name in names if stem(name) in stems]
        if names or labels == images:
            return [f"{labels}/{name}" for name in sorted(names)]
        shared = set(contents(labels).folders).intersection(contents(images).folders)
        return self.paired_files(f"{images}/{min(shared)}") if shared else []

    def are_in(self, export: str) -> bool:
        """Tell, from a few listings and the starts of a few files, whether a folder is such an export."""
        # Whoever opens only the folder of images has chosen to leave the labels out.
        if os.path.basename(export).lower() in _IMAGE_FOLDERS and self.folder_for(export) != export:
            return False
        for (images,) in self.image_folders(export).values():
            if paths := self.paired_files(images):
                sampled = paths[:: len(paths) // _MOST_SNIFFED + 1]
                heads = list(itertools.islice(filter(None, map(_head, sampled)), _COMPARED_HEADS))
                # Most frames of a video may have no objects. Empty files count if they have a folder of their own.
                if any(map(self.signature.search, heads)) or (not heads and self.folder_for(images) != images):
                    return True
        return False

    def of_split(self, split: str, images: list[str], places: list[str], missing: Missing) -> dict[int, str]:
        """Return the label file of each of a split's images that has one, by its row.

        `places` are the folders or the lists that the images come from. A list may name only some of a folder's.
        """
        if not images:
            raise DataError(f"{places[0]}: there are no images. Check the path, or export the data with its images.")
        folder_for = functools.cache(self.folder_for)
        wanted = [f"{folder_for(folder)}/{stem(name)}" for folder, name in map(os.path.split, images)]
        whole = [folder_for(place) for place in places if is_folder(place)]
        others = {os.path.dirname(path) for path in wanted} if len(whole) < len(places) else set()
        below = self.by_stem(whole)
        unpaired = sorted(below[key] for key in below.keys() - wanted)
        if orphans := [path for path in unpaired if self.signature.search(_head(path))]:
            missing.report(len(orphans), "label files with no image", orphans[0])
        present = self.by_stem(others) | below
        if not (labels := {row: present[key] for row, key in enumerate(wanted) if key in present}):
            self._check_unlabelled(split, images[0])
        return labels

    def by_stem(self, folders: Collection[str]) -> dict[str, str]:
        """Return the label files below some folders, by their paths without the suffix."""
        paths = itertools.chain.from_iterable(map(files_below, folders))
        return {stem(path): path for path in paths if path.lower().endswith(self.suffix)}

    def _check_unlabelled(self, split: str, image: str) -> None:
        """Refuse a split that has no label files, unless it is a test set whose labels are not merely misplaced."""
        expected = self.folder_for(os.path.dirname(image))
        parent, name = os.path.split(expected)
        misplaced = [other for other in contents(parent).folders if other != name and is_test(other)]
        if not is_test(split) or (misplaced and not is_folder(expected)):
            raise DataError(
                f"{image}: there is no {self.suffix} file in {expected} for this image, nor one for any other of its "
                "split. Put the labels there, or open the folder of images with format='folder'."
            )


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
