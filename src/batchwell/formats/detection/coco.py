"""Reads COCO JSON, which lists images, categories, and an annotation for each object."""

from __future__ import annotations

import functools
import json
import os
import re
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import numpy as np

from batchwell._native.arrays import Array
from batchwell.dataset.doubts import Choice, ambiguous
from batchwell.dataset.memory import memory_column
from batchwell.dataset.table import Source
from batchwell.errors import DataError
from batchwell.formats.api import Location, Request
from batchwell.formats.columns.labels import class_name, parse_integer
from batchwell.formats.detection.objects import (
    MOST_KEYPOINTS,
    Objects,
    Options,
    annotated_table,
    image_sizes,
    paths_from,
    unannotated_table,
)
from batchwell.io import index_cache
from batchwell.io.paths import is_file, is_within
from batchwell.io.store import File
from batchwell.io.urls import joined, normalised

__all__ = ["Options", "describe", "recognises"]

T = TypeVar("T")

_HEAD_BYTES, _MOST_BYTES = 1 << 16, 1 << 33
_LIST_OF_ENTRIES = re.compile(rb'"(images|annotations|categories)"\s*:\s*\[\s*[{\]]')
# In JSON Lines an object follows another with no comma.
_NEXT_LINE = re.compile(rb"\}\s*\n\s*\{")
_TRIED_IMAGES = 8
# These fields come only when `fields` names them.
_ON_REQUEST = ("image_id", "area")


def recognises(location: Location) -> bool:
    """Tell whether this is a `.json` file of one object that has one of COCO's lists."""
    if location.path is None or location.path.suffix.lower() != ".json" or not location.is_file():
        return False
    file = location.file()
    head = file.read(0, min(file.size, _HEAD_BYTES)).replace(b"\0", b"").lstrip(b"\xef\xbb\xbf\xff\xfe \t\r\n")
    return head.startswith(b"{") and bool(_LIST_OF_ENTRIES.search(head)) and not _NEXT_LINE.search(head)


def _without_outlines(entry: dict[str, Any]) -> dict[str, Any]:
    """Drop the outlines, which would take most of the memory."""
    entry.pop("segmentation", None)
    return entry


def _parsed(file: File) -> dict[str, Any]:
    if file.size > _MOST_BYTES:
        raise DataError(f"{file.path}: the file is over the limit of {_MOST_BYTES >> 30} GiB. Divide it into several.")
    try:
        found = json.loads(file.read(0, file.size), object_hook=_without_outlines)
    except UnicodeError as error:
        raise DataError(f"{file.path}: the text is not Unicode ({error}). Save the file as UTF-8.") from None
    except (ValueError, RecursionError) as error:
        raise DataError(f"{file.path}: this is not JSON: {error}. If it was cut short, fetch it again.") from None
    if not (isinstance(found, dict) and isinstance(found.get("images"), list) and found["images"]):
        raise DataError(f"{file.path}: the file has no list of 'images'. Open a file of COCO's annotations instead.")
    return found


def _entry(key: str, place: int, identity: object) -> str:
    return f"{key}[{place}]" + ("" if identity in (None, "") else f" (id {identity})")


def _each(path: str, document: dict[str, Any], key: str, read: Callable[[dict[str, Any]], T]) -> Iterator[T]:
    """Yield what `read` gives for each entry of a list. It raises KeyError, or ValueError with a cause and a fix."""
    if not isinstance(entries := document.get(key) or [], list):
        raise DataError(f"{path}: {key!r} is not a list. Give it an object for each entry, in square brackets.")
    for place, entry in enumerate(entries):
        if not isinstance(entry, dict):
            raise DataError(f"{path}, {key}[{place}]: {entry!r:.60} is not an object in braces. Correct or remove it.")
        try:
            yield read(entry)
        except (KeyError, ValueError) as error:
            cause = f"there is no {error}. Add it, or remove the entry." if isinstance(error, KeyError) else error
            raise DataError(f"{path}, {_entry(key, place, entry.get('id'))}: {cause}") from None


def _whole(entry: dict[str, Any], key: str, default: int | None = None) -> int:
    """Return a whole number, which some tools write as text or as a float."""
    value = entry[key] if default is None else entry.get(key) or default
    number = int(value) if isinstance(value, int) and abs(value) < 2**62 else parse_integer(str(value))
    if number is None:
        raise ValueError(f"{key} is {value!r:.60}, which is not a whole number. Correct it.")
    return number


def _numbers(key: str, values: Any) -> list[float]:
    try:
        return list(map(float, values if isinstance(values, list) else [values]))
    except (TypeError, ValueError, OverflowError):
        raise ValueError(f"{key} is {values!r:.60}, but must hold only numbers. Correct it.") from None


def _identity(value: object) -> str:
    """Return one spelling for 7, 7.0 and "7"."""
    return str(int(value) if isinstance(value, float) and value.is_integer() else value)


def _image(entry: dict[str, Any]) -> tuple[str, str, tuple[int, int]]:
    if not (isinstance(name := entry["file_name"], str) and name and "\0" not in name):
        raise ValueError(f"file_name is {name!r:.60}, which is not a path. Correct it.")
    return _identity(entry["id"]), name.replace("\\", "/"), (_whole(entry, "height", 0), _whole(entry, "width", 0))


def _category(entry: dict[str, Any]) -> tuple[int, str]:
    """Return a category's id and its name, for which the id stands in if it is blank."""
    name = "" if entry.get("name") is None else class_name(str(entry["name"]))
    return (number := _whole(entry, "id")), name or str(number)


def _annotation(entry: dict[str, Any]) -> tuple[Any, ...]:
    box, points = _numbers("bbox", entry["bbox"]), _numbers("keypoints", entry.get("keypoints") or [])
    if len(box) != 4:
        raise ValueError(f"bbox has {len(box)} numbers. Give it the left, the top, the width and the height.")
    if len(points) % 3 or len(points) > 3 * MOST_KEYPOINTS:
        raise ValueError(
            f"keypoints has {len(points):,} numbers. Give x, y and the visibility for each of up to "
            f"{MOST_KEYPOINTS:,} points."
        )
    area = _numbers("area", entry.get("area") or box[2] * box[3])[0]
    figures = _whole(entry, "category_id"), _whole(entry, "iscrowd", 0) != 0, area
    return str(entry.get("id", "")), _identity(entry["image_id"]), box, points, *figures


def _places(path: str, key: str, identities: list[Any]) -> dict[Any, int]:
    """Return the place of each id in a list."""
    places: dict[Any, int] = {}
    for place, identity in enumerate(identities):
        if places.setdefault(identity, place) != place:
            raise DataError(
                f"{path}, {_entry(key, place, identity)}: {key}[{places[identity]}] has the same id. Give each its own."
            )
    return places


def _index(file: File) -> dict[str, Array]:
    """Return all that is used of the file, as arrays for the index cache."""
    path, document = file.path, _parsed(file)
    identities, paths, sizes = zip(*_each(path, document, "images", _image), strict=True)
    rows = _places(path, "images", list(identities))
    found = {"image_id": np.array(identities), "paths": np.array(paths), "sizes": np.array(sizes, np.int64).clip(0)}
    if "annotations" not in document:
        return found
    if "categories" in document:
        listed = list(_each(path, document, "categories", _category))
        found["numbers"] = np.array(list(_places(path, "categories", [number for number, _ in listed])), np.int64)
        found["names"] = np.array([name for _, name in listed], str)
    entries = list(_each(path, document, "annotations", _annotation))
    ids, images, boxes, points, categories, crowds, areas = zip(*entries, strict=True) if entries else [()] * 7
    if most := max(map(len, points), default=0):
        # The points that an object lacks have a visibility of 0.
        found["keypoints"] = np.zeros((len(entries), most // 3, 3), np.float32)
        for target, own in zip(found["keypoints"].reshape(len(entries), -1), points, strict=True):
            target[: len(own)] = own
    return found | {
        "ids": np.array(ids, str),
        "images": np.array(images, str),
        "owners": np.array([rows.get(image, -1) for image in images], np.int64),
        "boxes": np.array(boxes, np.float64).reshape(-1, 4),
        "categories": np.array(categories, np.int64),
        "iscrowd": np.array(crowds, bool),
        "area": np.array(areas, np.float32),
    }


def _objects(path: str, index: dict[str, Array], request: Request[Options]) -> Objects:
    def locate(place: int) -> str:
        return f"{path}, {_entry('annotations', place, index['ids'][place])}"

    boxes = np.concatenate([index["boxes"][:, :2], index["boxes"][:, :2] + index["boxes"][:, 2:]], axis=1)
    if request.options.missing != "drop":
        Objects(index["owners"], boxes, index["categories"], {}, locate).refuse(
            index["owners"] < 0,
            lambda at: (
                f"the image {index['images'][at]} is not among the 'images'. List it, or pass missing='drop' to leave "
                "out such annotations."
            ),
        )
    kept = np.flatnonzero(index["owners"] >= 0)
    others: dict[str, Array] = {name: index[name][kept] for name in ("keypoints", "iscrowd", "area") if name in index}
    return Objects(index["owners"][kept], boxes[kept], index["categories"][kept], others, lambda at: locate(kept[at]))


def _root(path: str, names: list[str], given: str | None) -> str:
    """Return the folder that has the images: the one given, or one of those in which COCO's tools put them."""
    folder, stem = os.path.dirname(path), os.path.splitext(os.path.basename(path))[0]
    # The images of instances_train2017.json lie in train2017.
    parts = dict.fromkeys([stem, stem.rpartition("_")[2]])
    inner = ["", "images", "data", *parts, *(f"images/{part}" for part in parts)]
    tried = [given] if given else [normalised(f"{top}/{one}") for top in (folder, f"{folder}/..") for one in inner]
    for name in names[:_TRIED_IMAGES]:
        found = [one for one in dict.fromkeys(tried) if is_file(joined(one, name))]
        if len({os.path.realpath(joined(one, name)) for one in found}) > 1:
            choices: list[Choice] = [({"root": one}, "the images there") for one in found]
            raise ambiguous(path, f"the image {name!r} is in several folders.", choices)
        if found:
            return next((one for one in found if is_within(one, joined(one, name))), found[0])
    raise DataError(
        f"{path}, images[0]: {names[0]!r} is not in {given or 'this folder, or in the usual ones near it'}. Pass the "
        "folder at which each file_name starts as root=."
    )


def describe(location: Location, request: Request[Options]) -> Source:
    """Return a row for each of the file's images, in its order, with the objects that are annotated in it."""
    file = location.file()
    index = index_cache.load_or_build(file, "coco", functools.partial(_index, file))
    listed = index["paths"].tolist()
    root = _root(file.path, listed, request.options.given_root())
    for place, name in enumerate(listed):
        if (name[0] == "/" or ".." in name or ":" in name) and not is_within(root, joined(root, name)):
            raise DataError(
                f"{file.path}, images[{place}]: {name!r} leads out of {root}. Pass a folder that holds all the images "
                "as root=, and write each file_name from there or in full."
            )
    paths = paths_from(root, listed)
    table = unannotated_table(root, paths, request)
    if "owners" in index:
        sizes = index["sizes"] if index["sizes"].all() else image_sizes(root, paths, request.options)
        names = dict(zip(index["numbers"].tolist(), index["names"].tolist(), strict=True)) if "names" in index else None
        table = annotated_table(table, sizes, _objects(file.path, index, request), names, request.options, file.path)
    identities = index["image_id"].tolist()
    numbers = list(map(parse_integer, identities))
    are_numbers = list(map(str, numbers)) == identities
    columns = {**table.columns, "image_id": memory_column("image_id", np.array(numbers) if are_numbers else identities)}
    shown = {name: one for name, one in columns.items() if request.fields or name not in _ON_REQUEST}
    return Source(file.path, "coco", table.with_columns(shown))
