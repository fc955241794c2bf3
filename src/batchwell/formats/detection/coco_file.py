"""Parses a COCO JSON file, which lists images, categories, and an annotation for each object or caption."""

from __future__ import annotations

import functools
import itertools
import json
import re
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, TypeVar

import numpy as np

from batchwell._native.arrays import Array
from batchwell.errors import DataError
from batchwell.formats.columns.json_arrays import pack_json
from batchwell.formats.columns.labels import class_name, parse_integer
from batchwell.formats.detection.objects import MOST_KEYPOINTS
from batchwell.io import index_cache
from batchwell.io.paths import file_at
from batchwell.io.store import File

T = TypeVar("T")

_HEAD_BYTES, _LONG_HEAD_BYTES, _MOST_BYTES = 1 << 16, 1 << 26, 1 << 33
_SECTION = re.compile(rb'"(info|licenses|categories|images|annotations)"\s*:')
_ENTRIES = [re.compile(rb'"(images|annotations)"\s*:\s*\[\s*\{'), re.compile(rb'"(file_name|image_id)"\s*:')]
# In JSON Lines an object follows another with no comma.
_NEXT_LINE = re.compile(rb"\}[ \t\r]*+\n\s*+\{")
# A side is a whole word, as in left_eye, leftEye and eye.L, or a capital before another, as in LShoulder.
_SIDE = re.compile(r"(?<![A-Za-z])(?:[LR](?=[A-Z][a-z])|[lrLR](?![a-z])(?!(?<=[LR])[A-Z]))|(?i:left|right)")


def is_coco(path: str) -> bool:
    """Tell whether a JSON file is one object with COCO's entries, which other long sections may come before."""
    file = file_at(path)
    for size in (_HEAD_BYTES, _LONG_HEAD_BYTES):
        head = file.read(0, min(file.size, size)).replace(b"\0", b"").lstrip(b"\xef\xbb\xbf\xff\xfe \t\r\n")
        if not (head.startswith(b"{") and _SECTION.search(head)) or _NEXT_LINE.search(head):
            return False
        if all(pattern.search(head) for pattern in _ENTRIES):
            return True
    return False


def _without_outlines(entry: dict[str, Any]) -> dict[str, Any]:
    """Drop the outlines, which would take most of the memory."""
    entry.pop("segmentation", None)
    return entry


def _parsed(file: File) -> dict[str, Any]:
    if file.size > _MOST_BYTES:
        raise DataError(f"{file.path}: the file is over the limit of {_MOST_BYTES >> 30} GiB. Divide it into several.")
    try:
        document = json.loads(file.read(0, file.size), object_hook=_without_outlines)
    except UnicodeError as error:
        raise DataError(f"{file.path}: the text is not Unicode ({error}). Save the file as UTF-8.") from None
    except (ValueError, RecursionError) as error:
        raise DataError(f"{file.path}: this is not JSON: {error}. If it was cut short, fetch it again.") from None
    if not (isinstance(document, dict) and isinstance(document.get("images"), list) and document["images"]):
        raise DataError(f"{file.path}: the file has no list of 'images'. Open a file of COCO's annotations instead.")
    return document


def entry_name(key: str, place: int, identity: object) -> str:
    """Name an entry of one of the file's lists, for a message."""
    return f"{key}[{place}]" + ("" if identity in (None, "") else f" (id {identity})")


def _entries(path: str, document: dict[str, Any], key: str, read: Callable[[dict[str, Any]], T]) -> Iterator[T]:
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
            raise DataError(f"{path}, {entry_name(key, place, entry.get('id'))}: {cause}") from None


def _whole_number(entry: dict[str, Any], key: str, default: int | None = None) -> int:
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
    return (
        _identity(entry["id"]),
        name.replace("\\", "/"),
        (_whole_number(entry, "height", 0), _whole_number(entry, "width", 0)),
    )


def _category(entry: dict[str, Any]) -> tuple[int, str, str]:
    """Return a category's id, its name, for which the id stands in if it is blank, and its supercategory."""
    number = _whole_number(entry, "id")
    name = "" if entry.get("name") is None else class_name(str(entry["name"]))
    return number, name or str(number), class_name(str(entry.get("supercategory")))


def _caption(entry: dict[str, Any]) -> tuple[str, str]:
    if not isinstance(entry["caption"], str):
        raise ValueError(f"caption is {entry['caption']!r:.60}, which is not text. Correct it.")
    return _identity(entry["image_id"]), entry["caption"]


class _Annotation(NamedTuple):
    id: str
    image_id: str
    box: list[float]  # left, top, width and height
    keypoints: list[float]
    category: int
    is_crowd: bool
    area: float


def _annotation(entry: dict[str, Any]) -> _Annotation:
    box = _numbers("bbox", entry["bbox"])
    points = _numbers("keypoints", entry.get("keypoints") or [])
    if len(box) != 4:
        raise ValueError(f"bbox has {len(box)} numbers. Give it the left, the top, the width and the height.")
    if len(points) % 3 or len(points) > 3 * MOST_KEYPOINTS:
        raise ValueError(
            f"keypoints has {len(points):,} numbers. Give x, y and the visibility for each of up to "
            f"{MOST_KEYPOINTS:,} points."
        )
    area = _numbers("area", entry.get("area") or box[2] * box[3])[0]
    category = _whole_number(entry, "category_id")
    is_crowd = _whole_number(entry, "iscrowd", 0) != 0
    return _Annotation(str(entry.get("id", "")), _identity(entry["image_id"]), box, points, category, is_crowd, area)


def _places(path: str, key: str, identities: list[Any]) -> dict[Any, int]:
    """Return the place of each id in a list."""
    places: dict[Any, int] = {}
    for place, identity in enumerate(identities):
        if places.setdefault(identity, place) != place:
            where = f"{path}, {entry_name(key, place, identity)}"
            raise DataError(f"{where}: {key}[{places[identity]}] has the same id. Give each its own.")
    return places


def _category_names(path: str, document: dict[str, Any], used: tuple[int, ...]) -> list[tuple[int, str]]:
    """Return each category's id and name."""
    categories = list(_entries(path, document, "categories", _category))
    _places(path, "categories", [number for number, _, _ in categories])
    names = {number: name for number, name, _ in categories}
    # Roboflow adds the category 0 as the supercategory of all the others. It is no class, and may share one's name.
    if {parent for number, _, parent in categories if number} == {names.get(0)} and 0 not in used:
        del names[0]
    return list(names.items())


def _mirrored(names: list[Any], count: int) -> tuple[int, ...]:
    """Return, for each of `count` keypoints, the place of the one whose name differs only in left and right."""

    def spelled(name: object, left: str, right: str) -> str:
        return _SIDE.sub(lambda side: left if side[0][0] in "lL" else right, str(name))

    places = {spelled(name, "<", ">"): place for place, name in enumerate(names[:count])}
    order = [places.get(spelled(name, ">", "<"), place) for place, name in enumerate(names[:count])]
    # Names that repeat tell nothing.
    return (*order, *range(len(order), count)) if len(places) == len(order) else tuple(range(count))


def _flip_idx(document: dict[str, Any], used: set[int], count: int) -> tuple[int, ...]:
    """Return the order of the keypoints in a mirrored image, or () if the `used` categories differ in it."""
    skeletons = [
        entry.get("keypoints") for entry in document.get("categories") or [] if _whole_number(entry, "id") in used
    ]
    orders = {_mirrored(names if isinstance(names, list) else [], count) for names in skeletons or [[]]}
    return orders.pop() if len(orders) == 1 else ()


def _object_index(path: str, document: dict[str, Any], rows: dict[str, int]) -> dict[str, Array]:
    entries = list(_entries(path, document, "annotations", _annotation))
    by_member = zip(*entries, strict=True) if entries else [()] * len(_Annotation._fields)
    ids, images, boxes, points, categories, crowds, areas = by_member
    index = {
        "ids": pack_json(ids),
        "owners": np.array([rows.get(image, -1) for image in images], np.int64),
        "boxes": np.array(boxes, np.float64).reshape(-1, 4),
        "categories": np.array(categories, np.int64),
        "iscrowd": np.array(crowds, bool),
        "area": np.array(areas, np.float32),
    }
    index["boxes"][:, 2:] += index["boxes"][:, :2]
    if "categories" in document:
        index["names"] = pack_json(_category_names(path, document, categories))
    if most := max(map(len, points), default=0):
        # The points that an object lacks have a visibility of 0.
        index["keypoints"] = np.zeros((len(entries), most // 3, 3), np.float32)
        for target, values in zip(index["keypoints"].reshape(len(entries), -1), points, strict=True):
            target[: len(values)] = values
        order = _flip_idx(document, set(itertools.compress(categories, points)), most // 3)
        if order != tuple(range(most // 3)):
            index["flip_idx"] = np.array(order, np.int64)
    return index


def _index(file: File) -> dict[str, Array]:
    path, document = file.path, _parsed(file)
    identities, paths, sizes = zip(*_entries(path, document, "images", _image), strict=True)
    rows = _places(path, "images", list(identities))
    index = {"image_id": pack_json(identities), "paths": pack_json(paths), "sizes": np.array(sizes, np.int64).clip(0)}
    first = next(_entries(path, document, "annotations", dict), None)
    if first is not None and "bbox" not in first:
        if "caption" not in first:
            raise DataError(
                f"{path}, annotations[0]: there is no 'bbox' or 'caption'. Open a file of instances or captions, or "
                "the folder of images with format='folder'."
            )
        captions = _entries(path, document, "annotations", _caption)
        index["captions"] = pack_json([(paths[rows[image]] if image in rows else "", text) for image, text in captions])
    elif "annotations" in document:
        # Numbers that overflow are refused with the others that are not finite.
        with np.errstate(invalid="ignore", over="ignore"):
            index |= _object_index(path, document, rows)
    return index


def load_index(path: str) -> dict[str, Array]:
    """Return all that is used of a file, as arrays. It is parsed once, and then comes from the index cache."""
    file = file_at(path)
    return index_cache.load_or_build(file, "coco index with flip_idx", functools.partial(_index, file))
