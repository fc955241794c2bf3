"""Finds the splits and the classes of YOLO data, from its `data.yaml`, Darknet's `obj.data`, or its folders."""

from __future__ import annotations

import contextlib
import os
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from batchwell.errors import DataError, listing
from batchwell.formats.columns.labels import MOST_CLASSES, parse_integer
from batchwell.formats.detection import folders
from batchwell.formats.detection.label_files import LabelFiles
from batchwell.formats.detection.objects import MOST_KEYPOINTS
from batchwell.formats.layout.names import is_split_name
from batchwell.formats.layout.refusal import Refusal
from batchwell.io.documents import load_yaml
from batchwell.io.paths import is_file, open_binary, read_small
from batchwell.io.store import Unlisted
from batchwell.io.urls import joined, normalised

# A line starts with a class and four shares of the image's size. Notes, and KITTI's labels, have words or pixels.
_LINE_START = re.compile(r"\A[0-9]+(\.0*)?([ \t]+(-?[01]|-?[01]?\.[0-9]*|[0-9.]+[eE]-[0-9]+)(?!\S)){4}")
LABEL_FILES = LabelFiles("yolo", ".txt", ("labels",), _LINE_START)

_NAME_LISTS = ("classes.txt", "obj.names", "_darknet.labels")
_CONFIG_SUFFIXES, _MOST_CONFIG_BYTES = (".yaml", ".yml", ".data"), 1 << 22
_CONFIG_KEYS = [
    re.compile(rf"(^|[\r\n])[\"']?({keys})[\"']?[ \t]*[:=]")
    for keys in ("names|nc", "[Tt]rain|val|valid|[Vv]alidation|[Tt]est|default")
]


@dataclass(frozen=True)
class YoloLayout:
    """Where each split's images are, and what the numbers in their label files mean."""

    # The paths of the images start here.
    root: str
    # The folders or the lists of each split's images, and the classes, as far as a `data.yaml` gives them.
    splits: dict[str, list[str]] | None = None
    names: tuple[str, ...] = ()
    # The number of keypoints of each object, and of numbers for each keypoint.
    keypoints: tuple[int, int] = (0, 2)
    flip_idx: tuple[int, ...] | None = None
    # Without `names`, these are the classes of a folder that has no list of its own.
    shared_names: tuple[str, ...] = ()

    def names_in(self, folder: str) -> tuple[str, ...]:
        """Return the classes that the numbers in a folder of label files stand for."""
        listed = _listed_names(folder, self.root)
        for number, name in enumerate(listed):
            if name in self.names and self.names[number : number + 1] != (name,):
                raise DataError(
                    f"{folder}: its list of classes gives {name!r:.60} the number {number}, but the data's names give "
                    f"it {self.names.index(name)}. Remove the list if it is out of date, or else renumber the labels."
                )
        return self.names or listed or self.shared_names


def _listed_names(folder: str, root: str) -> tuple[str, ...]:
    """Return the classes in the nearest list, such as `classes.txt`, in `folder` or between it and `root`."""
    for name in _NAME_LISTS:
        if is_file(path := f"{folder}/{name}"):
            return tuple(folders.read_lines(path))
    parent = os.path.dirname(folder)
    return _listed_names(parent, root) if parent.startswith(f"{root}/") else ()


def is_config(path: str) -> bool:
    """Tell whether this is a `data.yaml` or an `obj.data`, which has classes and splits."""
    if not (path.lower().endswith(_CONFIG_SUFFIXES) and is_file(path)):
        return False
    with open_binary(path) as file:
        text = folders.as_text(file.read(_MOST_CONFIG_BYTES))
    return all(keys.search(text) for keys in _CONFIG_KEYS)


def _has_content(path: str) -> bool:
    """Tell whether this is a file, or a folder with entries. On a web server, any other path may seem a folder."""
    with contextlib.suppress(Unlisted):
        return is_file(path) or any(folders.contents(path))
    return False


def _resolved(entry: str, root: str, test: Callable[[str], bool] = _has_content) -> str | None:
    """Return the path of an entry. Roboflow's may start with a `../`, and CVAT's with a `data/`, that leads nowhere."""
    entry = entry.replace("\\", "/")
    spellings = (entry.removeprefix("../"), entry, entry.removeprefix("data/"))
    return next(filter(test, (normalised(joined(root, spelling)) for spelling in spellings)), None)


def _read_config(path: str) -> dict[Any, Any]:
    """Return the settings of either kind of file, under Ultralytics' keys. A `download` script is never run."""
    text = folders.as_text(read_small(path, _MOST_CONFIG_BYTES))
    if path.lower().endswith(".data"):
        pairs = (line.partition("#")[0].partition("=") for line in text.splitlines())
        # Here `eval` names a metric, and not a split.
        settings = {key.strip(): value.strip() for key, _, value in pairs if key.strip() != "eval"}
        if not (names := _resolved(settings.get("names", ""), os.path.dirname(path), test=is_file)):
            raise DataError(f"{path}: names does not lead to a file of classes. Write its path from this folder.")
        return {**settings, "names": folders.read_lines(names), "nc": parse_integer(settings.get("classes", ""))}
    if not isinstance(config := load_yaml(text, path), dict):
        raise DataError(f"{path}: the file does not map train, val and names to their values. Correct it.")
    import yaml

    # Now that the document is known to be small, this loader keeps a class called no or 007 as it is written.
    return config | {"names": config.get("names") and yaml.load(text, yaml.BaseLoader).get("names")}


def _names(path: str, config: dict[Any, Any]) -> tuple[str, ...]:
    written, count = config["names"], config.get("nc")
    count = parse_integer(str(count)) if isinstance(count, int | str) else None
    if not written:
        return tuple(map(str, range(min(count or 0, MOST_CLASSES))))
    names: dict[int | None, object] = {}
    if isinstance(written, dict):
        names = {parse_integer(str(number)): name for number, name in written.items()}
    elif isinstance(written, list):
        names = dict(enumerate(written))
    if names.keys() != set(range(len(written))) or not all(isinstance(name, str) for name in names.values()):
        raise DataError(f"{path}: names must be a list of the classes, or map each number from 0 upwards to its class.")
    if count not in (None, len(names)):
        raise DataError(f"{path}: the count of classes is {count}, but there are {len(names)} names. Correct either.")
    return tuple(str(names[number]) for number in range(len(names)))


def _keypoints(path: str, config: dict[Any, Any]) -> tuple[tuple[int, int], tuple[int, ...] | None]:
    """Return the shape of an object's keypoints, and their order in a mirrored image."""
    match config.get("kpt_shape"):
        case None:
            return (0, 2), None
        case [int(count), int(each)] if 0 < count <= MOST_KEYPOINTS and each in (2, 3):
            if not (order := config.get("flip_idx")):
                return (count, each), None
            if not isinstance(order, list) or set(map(type, order)) != {int} or sorted(order) != list(range(count)):
                raise DataError(f"{path}: flip_idx must list each number from 0 to {count - 1} once. Correct it.")
            return (count, each), tuple(order)
    raise DataError(f"{path}: kpt_shape must be the number of points, up to {MOST_KEYPOINTS:,}, and then 2 or 3.")


def _entries(path: str, config: dict[Any, Any]) -> dict[str, list[str]]:
    """Return each split's paths as they are written. CVAT gives a subset of any name a list of that name."""
    splits = {
        str(key): value if isinstance(value, list) else [value]
        for key, value in config.items()
        if value and (is_split_name(str(key)) or value == f"{key}.txt")
    }
    if not splits or not all(isinstance(entry, str) for entries in splits.values() for entry in entries):
        raise DataError(f"{path}: train, val or test must be the path of a folder or a list of images, or several.")
    return {split: list(dict.fromkeys(entries)) for split, entries in splits.items()}


def from_config(path: str, root: str | None, export: str | None = None) -> YoloLayout:
    """Read a `data.yaml` or an `obj.data`. If none of its paths exists, the splits are those found in `export`."""
    config, folder = _read_config(path), os.path.dirname(path)
    entries = _entries(path, config)
    names = _names(path, config)
    keypoints = _keypoints(path, config)
    # The `path` is often that on another machine, or starts at the folder where a tool keeps all its data.
    top = config["path"] if isinstance(config.get("path"), str) else ""
    tried = [root] if root else [joined(folder, top), folder, f"{folder}/{os.path.basename(top)}"]
    for start in map(normalised, tried):
        splits = {
            split: [_resolved(entry, start) or joined(start, entry) for entry in entries[split]] for split in entries
        }
        if any(_has_content(place) for places in splits.values() for place in places):
            return YoloLayout(start, splits, names, *keypoints)
    if export:
        return YoloLayout(export, None, names, *keypoints)
    raise DataError(
        f"{path}: none of {listing(entry for split in entries for entry in entries[split])} is in "
        f"{normalised(tried[0])}. Correct path there, or pass the folder at which they start as root=."
    )


def configs_in(folder: str) -> list[str]:
    """Return the paths of the files in a folder that describe such data."""
    return list(filter(is_config, folders.documents_in(folder, _CONFIG_SUFFIXES)))


def from_folder(folder: str, root: str | None) -> YoloLayout:
    """Describe an export, or one split's folder, whose classes the export around it may name."""
    export = folders.export_around(folder)
    inner_configs = configs_in(folder)
    configs = inner_configs or (configs_in(export) if export else [])
    if len(configs) > 1:
        cause = "several files describe the data."
        raise Refusal(folder, cause, [({"source": path}, "as it says") for path in configs])
    if inner_configs:
        return from_config(configs[0], root or folder, folder)
    if configs:
        config = _read_config(configs[0])
        return YoloLayout(folder, None, _names(configs[0], config), *_keypoints(configs[0], config))
    label_folders = [LABEL_FILES.folder_for(path) for _, (path,) in sorted(LABEL_FILES.image_folders(folder).items())]
    places = filter(None, [folder, f"{folder}/labels", *label_folders, export])
    return YoloLayout(folder, shared_names=next(filter(None, (_listed_names(place, folder) for place in places)), ()))
