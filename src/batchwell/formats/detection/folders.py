"""Finds the splits, the images and the label files in the folders that annotation tools export."""

from __future__ import annotations

import contextlib
import functools
import itertools
import json
import os
import re
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, replace

import numpy as np

from batchwell.dataset.table import Source, Table
from batchwell.errors import DataError
from batchwell.formats.api import Request
from batchwell.formats.columns.file_bytes import FileBytes
from batchwell.formats.detection.objects import Missing, Objects, Options, detection_table, paths_from
from batchwell.formats.layout.names import (
    FolderContents,
    in_natural_order,
    in_split_order,
    is_image_name,
    is_split_name,
    list_folder,
    split_words,
)
from batchwell.formats.layout.shards import source_of_splits
from batchwell.formats.layout.words import SPLIT_STAGES
from batchwell.io.context import ReadContext
from batchwell.io.paths import is_file, is_folder, listed_once, open_binary, read_small
from batchwell.io.store import Unlisted
from batchwell.io.urls import joined, normalised

_IMAGE_FOLDERS = ("images", "jpegimages")
_IN_IMAGE_FOLDER = re.compile(rf"(.*)/(?:{'|'.join(_IMAGE_FOLDERS)})(/.*)?", re.IGNORECASE)
_MOST_WRAPPERS, _LONGEST_TAIL, _FILES_AT_ONCE = 3, 8, 256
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
    """Step out of `images` that lie beside their labels, or into a folder that is all that its parent holds."""
    parent = os.path.dirname(folder)
    is_beside_labels = _IN_IMAGE_FOLDER.fullmatch(folder) and subfolder(parent, ("labels", "annotations"))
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


def _head(path: str) -> str:
    with open_binary(path) as file:
        return as_text(file.read(_HEAD_BYTES)).strip()


def _split_lists(export: str) -> dict[str, list[str]]:
    """Return each split's list of images, from the first of ImageSets/Main, ImageSets and `export` that has any."""
    sets = subfolder(export, ["imagesets"])
    main = sets and subfolder(sets, ["main"])
    for folder in filter(None, [main, sets, export]):
        texts = {stem(name): name for name in contents(folder).other_files if name.lower().endswith(".txt")}
        lists = {}
        for split in texts.keys() - map(stem, contents(folder).images):
            path = f"{folder}/{texts[split]}"
            # `cat_val.txt` beside `val.txt` is the list of a class.
            if any(split[underscore.end() :] in texts for underscore in re.finditer("_", split)):
                continue
            if folder == main or is_split_name(split) or (split_words(split) and _starts_with_image(path)):
                lists[split] = [path]
        if lists:
            return lists
    return {}


def _starts_with_image(path: str) -> bool:
    return any(map(is_image_name, _head(path).partition("\n")[0].split()))


def _listed_images(path: str, root: str, image_folders: list[str]) -> dict[int, str | None]:
    """Return the image, if any, that each line of a list names by its path or its stem."""

    @functools.cache
    def images_in(written: str) -> dict[str, str]:
        # A path often starts on another machine, or at a tool's folder, so its first parts are dropped until it fits.
        parts, starts = written.split("/")[-_LONGEST_TAIL:], [os.path.dirname(path), root]
        attempts = [[joined(start, written) for start in [*starts, *image_folders]]]
        attempts += [["/".join([start, *parts[cut + 1 :]]) for start in starts] for cut in range(len(parts))]
        for attempt in attempts:
            places = map(normalised, reversed(attempt))
            with contextlib.suppress(PermissionError):
                if images := {name: f"{place}/{name}" for place in places for name in sorted(contents(place).images)}:
                    return {stem(name): image for name, image in images.items()} | images
        return {}

    def image_of(line: str) -> str | None:
        # Some tools write the label file, or the boxes, after the image.
        first_word = line.split()[0]
        written, _, name = (first_word if is_image_name(first_word) else line).replace("\\", "/").rpartition("/")
        return images_in(written).get(name)

    return {number: image_of(line) for number, line in enumerate(read_lines(path), 1) if line}


@dataclass(frozen=True)
class LabelFiles:
    """A format with a label file for each image, under the image's stem.

    It lies beside its image, or in the same place below a folder of labels that lies beside the folder of images.
    """

    format_name: str
    suffix: str
    folder_names: tuple[str, ...]
    # Tells the start of such a file from a note with the same suffix.
    signature: re.Pattern[str]
    # Whether an image that a list names needs one, unless its split has none at all.
    is_required: bool = False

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
        for (images,) in self.image_folders(export).values():
            if paths := self.paired_files(images):
                sampled = paths[:: len(paths) // _MOST_SNIFFED + 1]
                heads = list(itertools.islice(filter(None, map(_head, sampled)), _COMPARED_HEADS))
                # Most frames of a video may have no objects. Empty files count if they have a folder of their own.
                if any(map(self.signature.search, heads)) or (not heads and self.folder_for(images) != images):
                    return True
        return False

    def count_in(self, export: str) -> int:
        """Return the number of label files that `paired_files` finds in an export."""
        return sum(len(self.paired_files(images)) for (images,) in self.image_folders(export).values())

    def source(
        self,
        name: str,
        root: str,
        objects_of: Callable[[dict[int, str], int], Objects],
        request: Request[Options],
        given_splits: dict[str, list[str]] | None = None,
    ) -> Source:
        """Return an export's source. `objects_of` takes a split's label files by row, and its number of rows.

        The splits are those given, or else the lists, or else the folders. Each has folders or lists of images.
        """
        missing, by_folder, by_list = Missing(request.options), self.image_folders(root), _split_lists(root)
        splits = dict(given_splits or by_list or by_folder)

        @functools.cache
        def entries(split: str, place: str) -> dict[int, str | None]:
            if is_folder(place):
                return dict(enumerate(images_below(place)))
            # Stems may repeat between splits, so the split's own folder comes first.
            order = sorted(in_split_order(by_folder), key=lambda other: stage(other) != stage(split))
            image_folders = [subfolder(root) or root, *(by_folder[other][0] for other in order)]
            return _listed_images(place, root, image_folders) if is_file(place) else {}

        def images_of(split: str, places: list[str]) -> list[str]:
            return [image for place in places for image in entries(split, place).values() if image]

        def table_of(split: str) -> Table:
            places = splits[split]
            images: list[str] = []
            labels = self._of_images(images_of(split, places), list(filter(is_folder, places)), missing)
            for place in places:
                if not (is_folder(place) or is_file(place)):
                    raise DataError(f"{place} does not exist. Put the images there, or correct the path.")
                lines, needs_labels = entries(split, place), self.is_required and labels and not is_folder(place)
                kept = {line: image for line, image in lines.items() if image and (image in labels or not needs_labels)}
                if absent := lines.keys() - kept.keys():
                    what = "lines that name no image" + (f" with a {self.suffix} file" if needs_labels else "")
                    missing.report(len(absent), what, f"{place}, line {min(absent)}")
                images += kept.values()
            if not images:
                raise DataError(f"{places[0]}: there are no images. Check the path, or export them with the data.")
            if not labels:
                self._check_unlabelled(split, images[0])
            by_row = {row: labels[image] for row, image in enumerate(images) if image in labels}
            return detection_table(root, images, objects_of(by_row, len(images)) if labels else None, request)

        # A list or a folder whose images are in no split is one more, unless there is a split of its kind already.
        others = {split: places for split, places in (by_folder | by_list).items() if places not in splits.values()}
        used = {image for split in splits for image in images_of(split, splits[split])} if any(others) else set()
        skipped = []
        for split in sorted(filter(None, others)):
            # A test set that is not asked for may be kept from this user.
            with contextlib.suppress(PermissionError):
                if (images := images_of(split, others[split])) and used.isdisjoint(images):
                    if is_split_name(split) and stage(split) not in map(stage, splits):
                        splits[split] = others[split]
                    else:
                        skipped.append(others[split][0].removeprefix(f"{root}/"))
        return replace(source_of(name, self.format_name, splits, table_of, missing), skipped=skipped)

    def _of_images(self, images: list[str], whole_folders: list[str], missing: Missing) -> dict[str, str]:
        """Return the label file of each image that has one. In `whole_folders`, every label file needs an image."""
        folder_for = functools.cache(self.folder_for)
        wanted = [f"{folder_for(folder)}/{stem(name)}" for folder, name in map(os.path.split, images)]
        below = self._by_stem(list(map(folder_for, whole_folders)))
        unpaired = sorted(below[key] for key in below.keys() - wanted)
        if images and (orphans := [path for path in unpaired if self.signature.search(_head(path))]):
            missing.report(len(orphans), "label files with no image", orphans[0])
        present = self._by_stem({key.rpartition("/")[0] for key in wanted if key not in below}) | below
        return {image: present[key] for image, key in zip(images, wanted, strict=True) if key in present}

    def _by_stem(self, folders: Collection[str]) -> dict[str, str]:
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
