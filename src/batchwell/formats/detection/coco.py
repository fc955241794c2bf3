"""Reads COCO data, from one JSON file or from a folder that has such files for its splits."""

from __future__ import annotations

import contextlib
import dataclasses
import os
import re

import numpy as np

from batchwell._native.arrays import Array
from batchwell.dataset.column import Column
from batchwell.dataset.field import TEXT, Field
from batchwell.dataset.memory import MemoryColumn, memory_column
from batchwell.dataset.table import Source, Table
from batchwell.errors import DataError
from batchwell.formats.api import Location, Request
from batchwell.formats.columns.json_arrays import unpack_json
from batchwell.formats.columns.labels import parse_integer
from batchwell.formats.detection import folders, yolo
from batchwell.formats.detection.coco_file import entry_name, is_coco, load_index
from batchwell.formats.detection.objects import Missing, Objects, RootOptions, detection_table, wants_only_labels
from batchwell.formats.layout.names import is_split_name, split_affix
from batchwell.formats.layout.refusal import Refusal
from batchwell.io.paths import is_file, is_within
from batchwell.io.urls import joined, normalised

Options = RootOptions

_TRIED_IMAGES = 8
# These fields come only when `fields` names them.
_ON_REQUEST = ("image_id", "area")
# COCO and CVAT name a file for its task and its split. Of a split's files, that of the first task here is read.
_TASKS = ("instances", "person_keypoints", "captions", "image_info", "stuff", "panoptic", "labels")
_TASK_AND_SPLIT = re.compile(f"({'|'.join(_TASKS)})(?:_(.+))?")


def _task_and_split(path: str) -> tuple[str, str]:
    """Return what a file's name says of its task and its split, which may be ""."""
    name = folders.stem(os.path.basename(path))
    if match := _TASK_AND_SPLIT.fullmatch(name):
        return match[1], match[2] or ""
    if affix := split_affix(name):
        return "instances", affix[1]
    return "instances", next(filter(is_split_name, re.split("[-_. ]", name)), "")


def _files_in(folder: str) -> list[str]:
    places = filter(None, [folder, folders.subfolder(folder, ["annotations"])])
    return [path for place in places for path in folders.documents_in(place, (".json",)) if is_coco(path)]


def _files_by_split(folder: str) -> dict[str, list[str]]:
    """Return the COCO files of an export, or those that the export around it has for one split's folder."""
    files: dict[str, list[str]] = {}
    for path in _files_in(folder):
        files.setdefault(_task_and_split(path)[1], []).append(path)
    for split, inner in folders.split_folders(folder).items():
        for path in _files_in(inner):
            files.setdefault(split, []).append(path)
    if not files and folders.contents(folder).images and (export := folders.export_around(folder)):
        for path in _files_in(export):
            if _task_and_split(path)[1] == os.path.basename(folder):
                files.setdefault("", []).append(path)
    return files


def recognises(location: Location) -> bool:
    """Tell whether this is a COCO file, or a folder that has some. One that has YOLO's labels too is left to YOLO."""
    path = str(location.path)
    if not location.is_folder():
        return path.lower().endswith(".json") and location.is_file() and is_coco(path)
    # If the folder cannot be read, the format for folders of images says so.
    with contextlib.suppress(OSError, DataError):
        return bool(_files_by_split(folders.unwrapped(path))) and not yolo.recognises(location)
    return False


def _files_to_read(folder: str, paths: list[str], request: Request[Options]) -> list[str]:
    """Return the file that gives a split's rows, and then any other that adds their captions."""
    by_task = {_task_and_split(path)[0]: path for path in paths}
    if len(by_task) < len(paths):
        raise _several_files(folder, paths)
    if request.fields and "keypoints" in request.fields and "person_keypoints" in by_task:
        by_task.pop("instances", None)
    first = by_task.pop(min(by_task, key=_TASKS.index))
    return [first, by_task["captions"]] if "captions" in by_task and request.wants("captions") else [first]


def _several_files(folder: str, paths: list[str]) -> Refusal:
    cause = "several COCO files may annotate the same images, and their names do not tell them apart as splits."
    return Refusal(folder, cause, [({"source": path}, "only this file") for path in paths])


def _root(path: str, names: list[str], root_option: str | None) -> str:
    """Return the folder that has the images: that of `root=`, or one of those in which COCO's tools put them."""
    folder = os.path.dirname(path)
    name = folders.stem(os.path.basename(path))
    # The images of instances_train2017.json lie in train2017.
    parts = [name, name.rpartition("_")[2], _task_and_split(path)[1]]
    inner = ["", "images", "JPEGImages", "data", *parts, *(f"images/{part}" for part in parts)]
    usual = [normalised(f"{top}/{end}") for top in (folder, f"{folder}/..") for end in inner]
    tried = [root_option] if root_option else usual
    for image in names[:_TRIED_IMAGES]:
        roots = [root for root in dict.fromkeys(tried) if is_file(joined(root, image))]
        if len({os.path.realpath(joined(root, image)) for root in roots}) > 1:
            cause = f"the image {image!r} is in several folders."
            raise Refusal(path, cause, [({"root": root}, "the images there") for root in roots])
        if roots:
            return next((root for root in roots if is_within(root, joined(root, image))), roots[0])
    place = root_option or "this folder, or in the usual ones near it"
    raise DataError(
        f"{path}, images[0]: {names[0]!r:.200} is not in {place}. Pass the folder at which each file_name starts as "
        "root=."
    )


def _check_within(path: str, names: list[str], root: str) -> None:
    for place, name in enumerate(names):
        if (name[0] == "/" or ".." in name or ":" in name) and not is_within(root, joined(root, name)):
            raise DataError(
                f"{path}, images[{place}]: {name!r:.200} leads out of {root}. Pass a folder that holds all the images "
                "as root=, and write each file_name from there or in full."
            )


def _objects(path: str, index: dict[str, Array], missing: Missing) -> Objects:
    def locate(place: int) -> str:
        return f"{path}, {entry_name('annotations', place, unpack_json(index['ids'])[place])}"

    if len(orphans := np.flatnonzero(index["owners"] < 0)):
        missing.report(len(orphans), "annotations whose image is not among the 'images'", locate(orphans[0]))
    with_image = np.flatnonzero(index["owners"] >= 0)
    return Objects(
        owners=index["owners"][with_image],
        boxes=index["boxes"][with_image],
        categories=index["categories"][with_image],
        names=dict(unpack_json(index["names"])) if "names" in index else None,
        others={name: index[name][with_image] for name in ("keypoints", "iscrowd", "area") if name in index},
        locate=lambda place: locate(with_image[place]),
        sizes=index["sizes"],
        flip_idx=tuple(index["flip_idx"].tolist()) if "flip_idx" in index else None,
    )


def _captions(path: str, captions: list[tuple[str, str]], names: list[str], missing: Missing) -> Column:
    """Return the captions of each of the images `names`, from pairs of an image's name and a caption."""
    by_image: dict[str, list[str]] = {name: [] for name in names}
    if orphans := [place for place, (name, _) in enumerate(captions) if name not in by_image]:
        missing.report(len(orphans), "captions whose image is not among the rows", f"{path}, annotations[{orphans[0]}]")
    for name, text in captions:
        if name in by_image:
            by_image[name].append(text)
    return MemoryColumn([by_image[name] for name in names], Field(TEXT, (None,)))


def _image_ids(texts: list[str]) -> Column:
    numbers = list(map(parse_integer, texts))
    return memory_column("image_id", np.array(numbers) if list(map(str, numbers)) == texts else texts)


def _table(paths: list[str], request: Request[Options], missing: Missing) -> Table:
    """Return a row for each image of the first file, in its order. The last file gives the captions."""
    path, index = paths[0], load_index(paths[0])
    names = unpack_json(index["paths"])
    objects = _objects(path, index, missing) if "owners" in index else None
    if objects and wants_only_labels(request):
        return detection_table(os.path.dirname(path), names, objects, request)
    root = _root(path, names, request.options.given_root())
    _check_within(path, names, root)
    table = detection_table(root, names, objects, request)
    columns = {**table.columns, "image_id": _image_ids(unpack_json(index["image_id"]))}
    captions_index = load_index(paths[-1]) if len(paths) > 1 else index
    if (captions := captions_index.get("captions")) is not None:
        columns["captions"] = _captions(paths[-1], unpack_json(captions), names, missing)
    columns["path"] = columns.pop("path")  # it comes last
    return table.with_columns({name: columns[name] for name in columns if request.fields or name not in _ON_REQUEST})


def _folder_source(name: str, request: Request[Options], missing: Missing) -> Source:
    folder = folders.unwrapped(name)
    files = _files_by_split(folder)
    if not files:
        raise DataError(f"{name}: no COCO file lies here, in annotations or in a split's folder. Open the file itself.")
    every_file = [path for paths in files.values() for path in paths]
    if "" in files and len(files) > 1:
        raise _several_files(name, every_file)
    chosen = {split: _files_to_read(name, paths, request) for split, paths in files.items()}
    has_splits = any(map(is_split_name, files))
    image_folders = folders.split_folders(folders.subfolder(folder) or folder) if has_splits else {}
    unannotated = [split for split in image_folders if folders.stage(split) not in map(folders.stage, files)]

    def table_of(split: str) -> Table:
        if split in chosen:
            table = _table(chosen[split], request, missing)
        else:
            table = detection_table(folder, folders.images_below(image_folders[split]), None, request)
        if table.columns.keys() & {"labels", "captions"} or folders.is_test(split or os.path.basename(folder)):
            return table
        raise DataError(
            f"{image_folders.get(split, name)}: no COCO file has annotations for these images. Add one, or open "
            "their folder with format='folder'."
        )

    unread = sorted(path.removeprefix(f"{name}/") for path in set(every_file).difference(*chosen.values()))
    source = folders.source_of(name, "coco", [*chosen, *unannotated], table_of, missing)
    return dataclasses.replace(source, skipped=unread)


def describe(location: Location, request: Request[Options]) -> Source:
    """Return a row for each image, with the objects and the captions that annotate it."""
    missing = Missing(request.options)
    if location.is_folder():
        return _folder_source(str(location.path), request, missing)
    path = location.file().path
    return Source(path, "coco", _table([path], request, missing), dropped=missing.dropped)
