"""Pairs the images of a YOLO or VOC export with their label files, and reads the lists of each split's images."""

from __future__ import annotations

import contextlib
import functools
import itertools
import os
import re
from collections.abc import Callable, Collection
from dataclasses import dataclass, replace

from batchwell.dataset.table import Source, Table
from batchwell.errors import DataError
from batchwell.formats.api import Request
from batchwell.formats.detection.folders import (
    IN_IMAGE_FOLDER,
    MOST_SNIFFED,
    as_text,
    contents,
    files_below,
    images_below,
    is_test,
    read_lines,
    source_of,
    split_folders,
    stage,
    stem,
    subfolder,
)
from batchwell.formats.detection.objects import Missing, Objects, Options, detection_table
from batchwell.formats.layout.names import (
    in_split_order,
    is_image_name,
    is_split_name,
    split_words,
)
from batchwell.io.paths import is_file, is_folder, open_binary
from batchwell.io.urls import joined, normalised

# Of a path in a list, up to this many last parts are looked for.
_LONGEST_TAIL = 8
# Of those, the heads of this many that are not empty are compared with its signature.
_COMPARED_HEADS, _HEAD_BYTES = 3, 1 << 12


def _head(path: str) -> str:
    with open_binary(path) as file:
        return as_text(file.read(_HEAD_BYTES)).strip()


def _split_lists(export: str) -> dict[str, list[str]]:
    """Return each split's list of images, from the first of ImageSets/Main, ImageSets and `export` that has any."""
    sets = subfolder(export, ["imagesets"])
    main = subfolder(sets, ["main"]) if sets else None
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
        parts = written.split("/")[-_LONGEST_TAIL:]
        starts = [os.path.dirname(path), root]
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
        match = IN_IMAGE_FOLDER.fullmatch(images)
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
                sampled = paths[:: len(paths) // MOST_SNIFFED + 1]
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
        missing = Missing(request.options)
        by_folder = self.image_folders(root)
        by_list = _split_lists(root)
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
                lines = entries(split, place)
                needs_labels = self.is_required and bool(labels) and not is_folder(place)
                usable = {
                    line: image for line, image in lines.items() if image and (image in labels or not needs_labels)
                }
                if absent := lines.keys() - usable.keys():
                    what = "lines that name no image" + (f" with a {self.suffix} file" if needs_labels else "")
                    missing.report(len(absent), what, f"{place}, line {min(absent)}")
                images += usable.values()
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
