"""Reads YOLO data, in which each image has a text file with a line for each of its objects."""

from __future__ import annotations

import contextlib
import dataclasses
import itertools
import math
import os

import numpy as np

from batchwell.dataset.table import Source
from batchwell.errors import DataError
from batchwell.formats.api import Location, Request
from batchwell.formats.detection import folders, voc, yolo_layout
from batchwell.formats.detection.objects import Objects, RootOptions
from batchwell.formats.detection.yolo_layout import LABEL_FILES, YoloLayout
from batchwell.io.paths import is_file

Options = RootOptions


def recognises(location: Location) -> bool:
    """Tell whether this is a `data.yaml` or an `obj.data`, or a folder whose images have YOLO's label files."""
    if not location.is_folder():
        return location.path is not None and yolo_layout.is_config(str(location.path))
    # If the folder cannot be read, the format for folders of images says so.
    with contextlib.suppress(OSError, DataError):
        folder = folders.unwrapped(str(location.path))
        if LABEL_FILES.are_in(folder):
            # Labels that were converted from VOC's files have lost the names of their classes, unless those are given.
            if not voc.recognises(location) or voc.LABEL_FILES.count_in(folder) < LABEL_FILES.count_in(folder):
                return True
            return bool(yolo_layout.configs_in(folder) or any(yolo_layout.from_folder(folder, None).shared_names))
        # Class folders may have a data.yaml too.
        layouts = (yolo_layout.from_config(path, folder, folder) for path in yolo_layout.configs_in(folder))
        places = (place for layout in layouts for split in (layout.splits or {}).values() for place in split)
        return any(is_file(place) or LABEL_FILES.paired_files(place) for place in places)
    return False


def _numbers(words: list[str], keypoints: tuple[int, int]) -> tuple[float, ...]:
    """Return a line's class, the middle and size of its box, and its keypoints. Raise ValueError if it is bad."""
    count, per_point = keypoints
    is_outline = not count and len(words) > 6 and len(words) % 2 == 1
    if len(words) != 5 + count * per_point and not is_outline:
        wanted = f", and {per_point} for each of the {count} keypoints" if count else ""
        fix = "Correct the line." if count or len(words) < 7 else "For keypoints, set kpt_shape in data.yaml."
        raise ValueError(
            f"the line has {len(words)} values, but needs {5 + count * per_point}: the class, the x and y of the "
            f"middle, the width and the height{wanted}, with spaces between them. {fix}"
        )
    try:
        numbers = tuple(map(float, words))
    except ValueError as error:
        raise ValueError(f"{error!s:.100}. Write only numbers, with a point for decimals.") from None
    if not (numbers[0].is_integer() and 0 <= numbers[0] < 2**31):
        raise ValueError(f"the class is {words[0]:.60}, but must be a whole number from 0 upwards. Correct it.")
    if not is_outline:
        return numbers
    if not math.isfinite(sum(numbers)):
        raise ValueError("the outline is not finite. Correct or remove it.")
    xs, ys = numbers[1::2], numbers[2::2]
    left = min(xs)
    top = min(ys)
    right = max(xs)
    bottom = max(ys)
    return numbers[0], (left + right) / 2, (top + bottom) / 2, right - left, bottom - top


def _objects(layout: YoloLayout, labels: dict[int, str]) -> Objects:
    """Read the label files, which are given by the rows of their images."""
    owners: list[int] = []
    line_numbers: list[int] = []
    entries: list[tuple[float, ...]] = []
    for row, data in zip(labels, folders.read_files(layout.root, list(labels.values())), strict=True):
        # As in Ultralytics, an object that is repeated in a file counts once.
        first_lines: dict[tuple[float, ...], int] = {}
        for number, line in enumerate(folders.as_text(data).splitlines(), 1):
            try:
                if words := line.split():
                    first_lines.setdefault(_numbers(words, layout.keypoints), number)
            except ValueError as error:
                raise DataError(f"{labels[row]}, line {number}: {error}") from None
        owners += [row] * len(first_lines)
        line_numbers += first_lines.values()
        entries += first_lines
    count, per_point = layout.keypoints
    values = np.array(entries).reshape(-1, 5 + count * per_point)
    middles, halves = values[:, 1:3], values[:, 3:5] / 2
    with np.errstate(invalid="ignore", over="ignore"):
        boxes = np.hstack([middles - halves, middles + halves])
    objects = Objects(
        owners=np.array(owners, np.int64),
        boxes=boxes,
        categories=values[:, 0].astype(np.int64),
        names=None,
        others={"keypoints": values[:, 5:].reshape(-1, count, per_point)} if count else {},
        locate=lambda place: f"{labels[owners[place]]}, line {line_numbers[place]}",
        sizes=None,
        flip_idx=layout.flip_idx,
    )
    return _named(objects, layout, {row: os.path.dirname(path) for row, path in labels.items()})


def _named(objects: Objects, layout: YoloLayout, label_folders: dict[int, str]) -> Objects:
    """Give the objects their classes. Those of folders that number them differently are joined by name."""
    names_in = {folder: layout.names_in(folder) for folder in dict.fromkeys(label_folders.values())}
    classes, *others = dict.fromkeys(names_in.values())
    if not others:
        return dataclasses.replace(objects, names=dict(enumerate(classes)) or None)
    numbers = {name: number for number, name in enumerate(dict.fromkeys(itertools.chain(classes, *others)))}
    lists = [names_in[label_folders[row]] for row in objects.owners.tolist()]
    is_unnamed = objects.categories >= np.array(list(map(len, lists)))
    objects.refuse(
        is_unnamed, lambda _: "the category is not among those listed for its folder. Correct it, or list it."
    )
    categories = [numbers[names[number]] for names, number in zip(lists, objects.categories.tolist(), strict=True)]
    return dataclasses.replace(objects, categories=np.array(categories, np.int64), names=dict(enumerate(numbers)))


def describe(location: Location, request: Request[Options]) -> Source:
    """Return a row for each image, with the objects in its label file. An image with no label file has none."""
    name, root = str(location.path), request.options.given_root()
    if location.is_folder():
        layout = yolo_layout.from_folder(folders.unwrapped(name), root)
    else:
        layout = yolo_layout.from_config(location.file().path, root)
    return LABEL_FILES.source(name, layout.root, lambda labels, _: _objects(layout, labels), request, layout.splits)
