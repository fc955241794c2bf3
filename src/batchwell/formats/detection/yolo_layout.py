"""Finds the images, the label files and the classes of YOLO's data, from its `data.yaml` or from its folders."""

from __future__ import annotations

import json
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from batchwell.errors import DataError, listing
from batchwell.formats.columns.labels import MOST_CLASSES, parse_integer
from batchwell.formats.detection.objects import MOST_KEYPOINTS
from batchwell.formats.layout.names import in_natural_order, in_split_order, is_image_name, is_split_name, list_folder
from batchwell.io.paths import exists, is_file, is_folder, open_binary, read_small
from batchwell.io.urls import joined, normalised

NAME_LISTS = ("classes.txt", "obj.names")

_MOST_CONFIG_BYTES, _MOST_LIST_BYTES = 1 << 22, 1 << 30
_SPLITS = ("train", "val", "valid", "validation", "test")
_CONFIG_KEYS = [re.compile(rf"(^|[\r\n])[\"']?({keys})[\"']?\s*:") for keys in ("names|nc", "|".join(_SPLITS))]


@dataclass(frozen=True)
class Layout:
    """A layout says where each split's images are. The only split may be called ""."""

    # The paths of the images start here.
    root: str
    # Each split has folders of images, or text files that list images.
    splits: dict[str, list[str]]
    names: dict[int, str] | None
    # These are the number of keypoints of each object, and the numbers for each of them.
    keypoints: tuple[int, int] = (0, 2)


def as_text(data: bytes) -> str:
    """Return the text of a file in any encoding of Unicode."""
    return data.decode(json.detect_encoding(data), "replace")


def is_config(path: str) -> bool:
    """Tell whether this is a YAML file that has classes and splits."""
    if not (path.lower().endswith((".yaml", ".yml")) and is_file(path)):
        return False
    with open_binary(path) as file:
        text = as_text(file.read(_MOST_CONFIG_BYTES))
    return all(keys.search(text) for keys in _CONFIG_KEYS)


def _names(path: str, config: dict[str, Any]) -> dict[int, str] | None:
    given, count = config.get("names") or None, parse_integer(str(config.get("nc")))
    if given is None:
        return {number: str(number) for number in range(min(count or 0, MOST_CLASSES))} or None
    pairs = given.items() if isinstance(given, dict) else enumerate(given if isinstance(given, list) else [None])
    names = {parse_integer(str(number)): name for number, name in pairs}
    if names.keys() != set(range(len(given))) or not all(isinstance(name, str) for name in names.values()):
        raise DataError(f"{path}: names must be a list of the classes, or map each number from 0 upwards to its class.")
    if count not in (None, len(names)):
        raise DataError(f"{path}: nc is {count}, but there are {len(names)} names. Correct one of them.")
    return {number: str(names[number]) for number in range(len(names))}


def _keypoints(path: str, given: object) -> tuple[int, int]:
    shape = (
        [parse_integer(str(size)) or 0 for size in given if isinstance(size, str)] if isinstance(given, list) else []
    )
    if given and not (len(shape) == 2 and 0 < shape[0] <= MOST_KEYPOINTS and shape[1] in (2, 3)):
        raise DataError(f"{path}: kpt_shape must be the number of points, up to {MOST_KEYPOINTS:,}, and then 2 or 3.")
    return (shape[0], shape[1]) if given else (0, 2)


def _place(root: str, entry: str) -> str:
    """Return the path of a split's entry. Roboflow starts those with a `../` that leads nowhere."""
    entry = entry.replace("\\", "/")
    places = [normalised(joined(root, one)) for one in (entry, entry.removeprefix("../"))]
    return next(filter(exists, places), places[-1])


def from_config(path: str, root: str | None) -> Layout:
    """Read a `data.yaml`. Its `download` script is never run."""
    import yaml

    try:
        # This loader leaves every value as text, so a class may be called "no" or "007".
        config = yaml.load(as_text(read_small(path, _MOST_CONFIG_BYTES)), yaml.BaseLoader)
    except (yaml.YAMLError, RecursionError) as error:
        raise DataError(f"{path}: this is not YAML: {' '.join(str(error).split())}. Correct it.") from None
    given = {split: config.get(split) for split in _SPLITS} if isinstance(config, dict) else {}
    splits = {
        split: own if isinstance(own, list) else [own]
        for split, own in given.items()
        if own and own not in ("null", "~")
    }
    if not splits or not all(isinstance(entry, str) for own in splits.values() for entry in own):
        raise DataError(f"{path}: train, val or test must be the path of a folder or a list of images, or several.")
    folder, top = os.path.dirname(path), config.get("path") if isinstance(config.get("path"), str) else ""
    # The `path` is often that on another machine, or starts at the folder where a tool keeps all its data.
    tried = [root] if root else [joined(folder, top), folder, f"{folder}/{os.path.basename(top)}"]
    entries = [entry for own in splits.values() for entry in own]
    for one in map(normalised, tried):
        if any(exists(_place(one, entry)) for entry in entries):
            found = {split: [_place(one, entry) for entry in own] for split, own in splits.items()}
            return Layout(one, found, _names(path, config), _keypoints(path, config.get("kpt_shape")))
    raise DataError(
        f"{path}: none of {listing(entries)} is in {normalised(tried[0])}. Correct path there, or pass the folder at "
        "which they start as root=."
    )


def configs_in(folder: str) -> list[str]:
    """Return the paths of the YAML files in a folder that describe such data."""
    return sorted(filter(is_config, (f"{folder}/{name}" for name in list_folder(folder).other_files)))


def image_folders(folder: str) -> dict[str, list[str]]:
    """Return the folders called `images` that have one called `labels` beside them, or their parts, by split."""

    def has_both(top: str) -> bool:
        return is_folder(f"{top}/labels") and is_folder(f"{top}/images")

    if has_both(folder):
        inside = list_folder(f"{folder}/images")
        if inside.images or not any(map(is_split_name, inside.folders)):
            return {"": [f"{folder}/images"]}
        return {name: [f"{folder}/images/{name}"] for name in in_split_order(inside.folders)}
    names = in_split_order(filter(is_split_name, list_folder(folder).folders))
    if not any(has_both(f"{folder}/{name}") for name in names):
        return {}
    return {name: [f"{folder}/{name}/images"] for name in names if is_folder(f"{folder}/{name}/images")}


def from_folders(folder: str) -> Layout:
    """Describe a folder that has no `data.yaml`. Without `images` and `labels`, each label file lies by its image."""
    splits = image_folders(folder) or {"": [folder]}
    places = [folder, f"{folder}/labels", *(label_folder(own[0]) for own in splits.values())]
    path = next(filter(is_file, (f"{place}/{name}" for place in places for name in NAME_LISTS)), None)
    lines = as_text(read_small(path, _MOST_CONFIG_BYTES)).strip().splitlines() if path else []
    return Layout(folder, splits, dict(enumerate(map(str.strip, lines))) or None)


def label_folder(folder: str) -> str:
    """Return the folder that has the label files of a folder of images. It has `labels` in place of `images`."""
    before, found, after = f"{folder}/".rpartition("/images/")
    return f"{before}/labels/{after}".rstrip("/") if found and is_folder(f"{before}/labels") else folder


def files_below(folder: str, above: frozenset[str] = frozenset()) -> Iterator[str]:
    """Yield the paths of the files in a folder and in those within it, in natural order."""
    if is_folder(folder) and (real := os.path.realpath(folder)) not in above:
        inside = list_folder(folder)
        yield from (f"{folder}/{name}" for name in in_natural_order([*inside.images, *inside.other_files]))
        for name in in_natural_order(inside.folders):
            yield from files_below(f"{folder}/{name}", above | {real})


def images_at(place: str, root: str) -> list[str]:
    """Return the paths of the images in a folder, or of those that a text file lists."""
    if is_folder(place):
        return list(filter(is_image_name, files_below(place)))
    found = []
    for number, line in enumerate(as_text(read_small(place, _MOST_LIST_BYTES)).splitlines(), 1):
        if name := line.strip().replace("\\", "/"):
            paths = [normalised(joined(top, name)) for top in (os.path.dirname(place), root)]
            if not (is_image_name(name) and (path := next(filter(is_file, paths), None))):
                raise DataError(
                    f"{place}, line {number}: there is no image {name!r:.200}. Write its path from this file's folder, "
                    "or remove the line."
                )
            found.append(path)
    return found
