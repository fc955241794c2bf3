"""Reads YOLO's data, in which each image has a text file with a line for each of its objects."""

from __future__ import annotations

import contextlib
import functools
import os
import re
from collections.abc import Iterator

import numpy as np

from batchwell._native.arrays import Rows
from batchwell.dataset.doubts import ambiguous
from batchwell.dataset.table import Source, Table
from batchwell.errors import DataError, listing
from batchwell.formats.api import Location, Request
from batchwell.formats.columns.file_bytes import FileBytes
from batchwell.formats.detection import yolo_layout
from batchwell.formats.detection.objects import (
    Objects,
    Options,
    annotated_table,
    image_sizes,
    paths_from,
    unannotated_table,
)
from batchwell.formats.detection.yolo_layout import NAME_LISTS, Layout, as_text, files_below, label_folder
from batchwell.formats.layout.names import wrapper_in_archive
from batchwell.io.context import ReadContext
from batchwell.io.paths import exists, is_folder, open_binary
from batchwell.io.store import Unlisted

__all__ = ["Options", "describe", "recognises"]

# Shares with two decimals can put an edge this far outside the image.
_ROUNDING = 0.01
_FILES_AT_ONCE = 256
# Other detection data, such as KITTI, has the same folders but words in its lines.
_LABELS_START = re.compile(r"\s*([0-9][0-9.]*\s|$)")


def _is_label_name(path: str) -> bool:
    return path.endswith(".txt") and os.path.basename(path) not in NAME_LISTS


def recognises(location: Location) -> bool:
    """Tell whether this is a `data.yaml`, or a folder with `images` and with `labels` that holds YOLO's text files."""
    if location.path is None or not location.is_folder():
        return location.path is not None and yolo_layout.is_config(str(location.path))
    # If the folder cannot be read, the format for folders of images says so.
    with contextlib.suppress(OSError, Unlisted):
        folder = wrapper_in_archive(str(location.path)) or str(location.path)
        for (place,) in yolo_layout.image_folders(folder).values():
            for path in filter(_is_label_name, files_below(label_folder(place))):
                with open_binary(path) as file:
                    return bool(_LABELS_START.match(as_text(file.read(64))))
    return False


def _lines(root: str, paths: list[str]) -> Iterator[tuple[int, int, list[str]]]:
    """Yield the place of each line's file among `paths`, its number, and its words. Blank lines are left out."""
    files = FileBytes(root, paths_from(root, paths), 0)
    for first in range(0, len(paths), _FILES_AT_ONCE):
        places = np.arange(first, min(first + _FILES_AT_ONCE, len(paths)))
        for place, data in zip(places.tolist(), files.read_rows(places, ReadContext()), strict=True):
            lines = enumerate(map(str.split, as_text(data.tobytes()).splitlines()), 1)
            yield from ((place, number, words) for number, words in lines if words)


def _numbers(words: list[str], keypoints: tuple[int, int]) -> list[float]:
    """Return the numbers of a line. Raise ValueError, with the cause and a fix, if they are not those of an object."""
    count, each = keypoints
    if len(words) != 5 + count * each:
        wanted = f", and {each} for each of the {count} keypoints" if count else ""
        fix = "Correct the line."
        if len(words) > 6 and not count:
            fix = "For keypoints, set kpt_shape in data.yaml. Outlines and rotated boxes are not read: export boxes."
        raise ValueError(
            f"the line has {len(words)} values, but needs {5 + count * each}: the class, the x and y of the middle, "
            f"the width and the height{wanted}, with spaces between them. {fix}"
        )
    try:
        numbers = list(map(float, words))
    except ValueError as error:
        raise ValueError(f"{error!s:.100}. Write only numbers, with a point for decimals.") from None
    if not (numbers[0].is_integer() and 0 <= numbers[0] < 2**31):
        raise ValueError(f"the class is {words[0]}, but must be a whole number from 0 upwards. Correct it.")
    return numbers


def _objects(layout: Layout, labels: dict[int, str], sizes: Rows) -> Objects:
    """Read the label files, which are given by the rows of their images."""
    paths, entries, numbers = list(labels.values()), [], []
    for place, number, words in _lines(layout.root, paths):
        try:
            numbers.append(_numbers(words, layout.keypoints))
        except ValueError as error:
            raise DataError(f"{paths[place]}, line {number}: {error}") from None
        entries.append((place, number))
    count, each = layout.keypoints
    values = np.array(numbers).reshape(-1, 5 + count * each)
    owners = np.array(list(labels), np.int64)[[place for place, _ in entries]]
    scales, middles, halves = sizes[owners, ::-1], values[:, 1:3], values[:, 3:5] / 2
    points = values[:, 5:].reshape(len(values), count, each)
    with np.errstate(invalid="ignore", over="ignore"):
        boxes = np.concatenate([(middles - halves) * scales, (middles + halves) * scales], axis=1)
        points[..., :2] *= scales[:, None]

    def locate(at: int) -> str:
        return f"{paths[entries[at][0]]}, line {entries[at][1]}"

    return Objects(owners, boxes, values[:, 0].astype(np.int64), {"keypoints": points} if count else {}, locate)


def _label_files(images: list[str], places: list[str], may_lack_images: bool) -> dict[int, str]:
    """Return the label file of each image that has one, by its row. An image without one has no objects."""
    folder_of = functools.cache(label_folder)
    wanted = [f"{folder_of(folder)}/{name.rpartition('.')[0]}.txt" for folder, name in map(os.path.split, images)]
    whole = {folder_of(place) for place in places if is_folder(place)}
    listed = {os.path.dirname(path) for path in wanted} if len(whole) < len(places) else set()
    found = {folder: list(filter(_is_label_name, files_below(folder))) for folder in whole | listed}
    # A list may name only some of a folder's images, and other text may lie among images.
    alone = {path for folder in whole.difference(places) for path in found[folder]}.difference(wanted)
    if alone and not may_lack_images:
        raise DataError(
            f"{min(alone)}: these labels have no image of the same name in {listing(places)}. Add the image, or pass "
            f"missing='drop' to leave out such files. There {f'are {len(alone):,}' if len(alone) > 1 else 'is 1'}."
        )
    present = {path for paths in found.values() for path in paths}
    return {row: path for row, path in enumerate(wanted) if path in present}


def _table(source: str, layout: Layout, places: list[str], request: Request[Options]) -> Table:
    for place in places:
        if not exists(place):
            return Table({}, problem=f"{place} does not exist. Put the images there, or correct the path.")
    images = [path for place in places for path in yolo_layout.images_at(place, layout.root)]
    if not images:
        return Table({}, problem=f"there are no images in {listing(places)}. Check the path.")
    paths = paths_from(layout.root, images)
    table = unannotated_table(layout.root, paths, request)
    if not (labels := _label_files(images, places, request.options.missing == "drop")):
        return table
    sizes = image_sizes(layout.root, paths, request.options)
    objects = _objects(layout, labels, sizes)
    return annotated_table(table, sizes, objects, layout.names, request.options, source, _ROUNDING)


def _layout(location: Location, root: str | None) -> Layout:
    path = str(location.path)
    if not location.is_folder():
        return yolo_layout.from_config(location.file().path, root)
    folder = wrapper_in_archive(path) or path
    configs = yolo_layout.configs_in(folder)
    if len(configs) > 1:
        raise ambiguous(path, "several files describe the data.", [({"source": one}, "as it says") for one in configs])
    return yolo_layout.from_config(configs[0], root or folder) if configs else yolo_layout.from_folders(folder)


def describe(location: Location, request: Request[Options]) -> Source:
    """Return a row for each image, with the objects in its label file, by split."""
    source, layout = str(location.path), _layout(location, request.options.given_root())
    # YOLO's tools show and read images upright, so that is how the boxes were drawn.
    request = request.with_options(exif=request.options.exif is None or request.options.exif)
    tables = {split: _table(source, layout, places, request) for split, places in layout.splits.items()}
    if not any("boxes" in table.columns for table in tables.values()):
        next(iter(tables.values())).checked(source)
        raise DataError(
            f"{source}: no image has a label file. Those of images/a.jpg belong in labels/a.txt. To read only the "
            "images, open their folder with format='folder'."
        )
    return Source(source, "yolo", tables.pop("", None), tables)
