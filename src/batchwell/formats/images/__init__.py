"""Reads folders of images, flat or with a folder for each class and split, and globs or lists of image files."""

from __future__ import annotations

import contextlib
import dataclasses
import itertools
import os
from collections.abc import Mapping, Sequence

import numpy as np

from batchwell._native.arrays import Rows
from batchwell.dataset.column import Column
from batchwell.dataset.doubts import Doubt
from batchwell.dataset.memory import TextColumn
from batchwell.dataset.provenance import FilePaths
from batchwell.dataset.table import Source, Table
from batchwell.errors import DataError
from batchwell.formats.api import LabelOptions, Location, Request
from batchwell.formats.columns.images import image_files
from batchwell.formats.columns.labels import Classes, column_named, folder_labels, parse_classes
from batchwell.formats.images.layout import ClassFolder, Layout, Unclear, read_layout, scan, tree_of
from batchwell.formats.images.left_out import beside_splits, no_images, unread_files, unread_metadata
from batchwell.formats.images.readings import Readings
from batchwell.formats.layout.metadata_files import described_folder
from batchwell.formats.layout.names import is_image_name, is_left_by_tools

Options = LabelOptions


def recognises(location: Location) -> bool:
    """Tell whether `location` is a folder that has no table of metadata, or a file with the extension of an image."""
    if location.path is None:
        return False
    return described_folder(str(location.path)) is None if location.is_folder() else is_image_name(location.path.name)


def _given_classes(request: Request[LabelOptions], source: str) -> Classes:
    """Return the classes that the user gave, which are none by default."""
    given = request.options.classes
    if isinstance(given, Mapping):
        given = {column_named(name, "classes", ["label"], source): one for name, one in given.items()}.get("label")
    return () if given is None else parse_classes(given)


def _labels(groups: list[ClassFolder], classes: Classes, source: str) -> Column:
    def error(name: str, problem: str) -> DataError:
        prefix = next(group.prefix for group in groups if group.name == name)
        return DataError(f"{source}, folder {prefix}: {name!r} in 'label' {problem}")

    codes = np.repeat(np.arange(len(groups)), [len(group.files) for group in groups])
    return folder_labels([group.name for group in groups], codes, classes or None, error)


def _stems(groups: list[ClassFolder], prefix: str) -> list[str]:
    """Return bare stems, so that class folders pair with a flat folder. If any repeat, keep their folders."""
    paths = [path.rpartition(".")[0] for group in groups for path in group.files]
    bare = [path[path.rfind("/") + 1 :] for path in paths]
    return bare if len(set(bare)) == len(bare) else [path[len(prefix) :] for path in paths]


def _tables(root: str, layout: Layout, classes: Classes, request: Request[LabelOptions]) -> dict[str, Table]:
    """Return the table of each split in the layout."""
    groups = list(itertools.chain.from_iterable(layout.groups.values()))
    paths = TextColumn(layout.files())
    prefixes = {name: folder.prefix for name, folder in layout.folders.items()}
    stems = TextColumn(text for name, some in layout.groups.items() for text in _stems(some, prefixes[name]))
    columns = {"image": image_files(root, paths, request, "image")}
    if any(group.name for group in groups):
        columns["label"] = _labels(groups, classes, root)
    whole = Table({**columns, "path": paths}, stems=stems, files=FilePaths(root, paths))
    if not layout.has_splits:
        return {"": whole}
    tables, start = {}, 0
    for split, some in layout.groups.items():
        rows = range(start, start := start + sum(len(group.files) for group in some))
        table = whole.take(rows)
        labelled = any(group.name for group in some)
        tables[split] = table.with_columns({k: v for k, v in table.columns.items() if labelled or k != "label"})
    return tables


def _source(root: str, tables: dict[str, Table], doubts: Sequence[Doubt | None]) -> Source:
    splits = {name: table for name, table in tables.items() if name}
    return Source(root, "folder", tables.get(""), splits, list(filter(None, doubts)))


def describe(location: Location, request: Request[LabelOptions]) -> Source:
    """Return the images in a folder, with their paths and any labels and splits."""
    root = str(location.value)
    if not location.is_folder():
        if not recognises(location):
            raise DataError(f"{root}: this is not a folder or an image. Leave format= out to have the format found.")
        return describe_together([location], request)
    classes, with_labels = _given_classes(request, root), request.wants("label")
    others: list[str] = []
    tree = scan(root, others)
    if not tree.images and not tree.folders:
        raise no_images(root, others)
    readings = Readings(tree, others, classes)
    try:
        layout = read_layout(tree, classes, with_labels)
    except Unclear as error:
        raise readings.refusal(error, with_labels) from None
    doubts = [
        unread_files(layout.top, tree, others),
        beside_splits(layout),
        unread_metadata(others),
        readings.companions() or readings.paired_folders() or (readings.nested(layout) if with_labels else None),
    ]
    return _source(root, _tables(root, layout, classes, request), doubts)


def _places(paths: list[str], listed: list[str]) -> Rows:
    """Return the place in `listed` of each of `paths` that it has."""
    place_of = dict(zip(listed, itertools.count()))
    return np.array([place_of[path] for path in paths if path in place_of], np.int64)


def describe_together(locations: Sequence[Location], request: Request[LabelOptions]) -> Source:
    """Return some image files in the order given, with the labels and splits that their folders plainly give."""
    given = [str(location.value).replace(os.sep, "/") for location in locations]
    is_image = [is_image_name(path[path.rfind("/") + 1 :]) for path in given]
    if not any(is_image):
        raise DataError(f"{given[0]}: this is not a folder or an image. Leave format= out to have the format found.")
    parents = {path[: path.rfind("/") + 1] for path in itertools.compress(given, is_image)}
    shared = os.path.commonprefix(list(parents))  # noqa: RUF071 (it is cut back to a whole folder)
    shared = shared[: shared.rfind("/") + 1]
    root = shared.rstrip("/") or "/"
    paths = [path[len(shared) :] for path in itertools.compress(given, is_image)]
    # A recursive glob also matches the folders above the images.
    above = {parent[:end] for parent in parents for end, letter in enumerate(parent) if letter == "/"}
    others = [
        path.removeprefix(shared)
        for path, wanted in zip(given, is_image, strict=True)
        if not (wanted or is_left_by_tools(os.path.basename(path)) or path in above)
    ]
    classes, tree = _given_classes(request, root), tree_of(root, paths)
    readings = Readings(tree, others, classes, is_whole=False)
    layout = Layout(tree, {"": tree}, {"": [ClassFolder("", "", paths)]})
    other_reading = readings.paired_folders()
    with contextlib.suppress(Unclear):
        found = read_layout(tree, classes, request.wants("label"))
        other_reading = other_reading or readings.nested(found)
        if not (other_reading or beside_splits(found)):
            layout = found
    tables = _tables(root, layout, classes, request)
    for name, some in layout.groups.items():
        listed = [path for group in some for path in group.files]
        if listed != paths:
            tables[name] = dataclasses.replace(tables[name].take(_places(paths, listed)), origin=None)
    return _source(root, tables, [unread_files(tree, tree, others), readings.companions() or other_reading])
