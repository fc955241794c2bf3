"""Reads Pascal VOC data, in which each image has an XML file with an element for each of its objects."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import re
from typing import NamedTuple

import numpy as np

from batchwell.dataset.table import Source
from batchwell.errors import DataError
from batchwell.formats.api import Location, Request
from batchwell.formats.columns.labels import class_name, parse_integer
from batchwell.formats.detection import folders
from batchwell.formats.detection.label_files import LabelFiles
from batchwell.formats.detection.objects import Objects, Options
from batchwell.formats.layout.refusal import Refusal
from batchwell.io.paths import is_file

__all__ = ["Options", "describe", "recognises"]

_SIGNATURE = re.compile(r"<annotation[\s>].*<(bndbox|height)>", re.DOTALL)
LABEL_FILES = LabelFiles("voc", ".xml", ("annotations", "labels"), _SIGNATURE, is_required=True)
_YEAR_FOLDER = re.compile("VOC[0-9]{4}")


class _Object(NamedTuple):
    name: str
    box: list[float]
    difficult: bool


def _exports(path: str) -> list[str]:
    """Return the folder of each year in a VOCdevkit, or else the one folder that `path` stands for."""
    folder = folders.unwrapped(path)
    devkit = folders.subfolder(folder, ["vocdevkit"]) or folder
    years = sorted(filter(_YEAR_FOLDER.fullmatch, folders.contents(devkit).folders))
    return [f"{devkit}/{year}" for year in years] or [folder]


def recognises(location: Location) -> bool:
    """Tell whether this is a folder whose images have VOC's XML files."""
    # If the folder cannot be read, the format for folders of images says so.
    with contextlib.suppress(OSError, DataError):
        return location.is_folder() and any(map(LABEL_FILES.are_in, _exports(str(location.path))))
    return False


def _parsed(path: str, data: bytes) -> tuple[list[int], list[_Object]]:
    """Return the height and width in an XML file, or zeros, and its objects. Parts, such as hands, do not count."""
    from xml.etree import ElementTree

    # Entities can make a small file expand, and no tool writes them here.
    if b"<!ENTITY" in data.replace(b"\0", b""):
        raise DataError(f"{path}: the XML declares entities, which are not read. Write their text in their place.")
    try:
        annotation = ElementTree.fromstring(data)
    except (ElementTree.ParseError, ValueError, LookupError) as error:
        raise DataError(f"{path}: the XML cannot be parsed: {error}. Correct it, and save it as UTF-8.") from None
    if annotation.tag != "annotation":
        raise DataError(f"{path}: the XML holds <{annotation.tag:.60}>, not VOC's <annotation>. Replace or remove it.")
    objects = []
    for number, element in enumerate(annotation.findall("object"), 1):
        where = f"{path}, object {number}"
        if not (name := class_name(element.findtext("name", ""))):
            raise DataError(f"{where}: there is no <name>. Add it, or remove the object.")
        corners = {child.tag: child.text or "" for box in element.findall("bndbox")[:1] for child in box}
        try:
            box = [float(corners[tag]) for tag in ("xmin", "ymin", "xmax", "ymax")]
        except (KeyError, ValueError):
            raise DataError(f"{where}: it needs a <bndbox> with numbers for xmin, ymin, xmax and ymax.") from None
        objects.append(_Object(name, box, element.findtext("difficult", "").strip().lower() in ("1", "true")))
    size = [parse_integer(annotation.findtext(f"size/{tag}", "").strip()) or 0 for tag in ("height", "width")]
    return size, objects


def _listed_classes(folder: str) -> list[str]:
    """Return the classes in CVAT's `labelmap.txt`, without the background that it adds for masks."""
    path = f"{folder}/labelmap.txt"
    lines = folders.read_lines(path) if is_file(path) else []
    names = (class_name(line.rsplit(":", 3)[0]) for line in lines if not line.startswith("#"))
    return [name for name in names if name not in ("", "background")]


def _objects(folder: str, labels: dict[int, str], image_count: int) -> Objects:
    """Read the XML files, which are given by the rows of their images."""
    sizes, owners = np.zeros((image_count, 2), np.int64), []
    objects: list[_Object] = []
    for row, data in zip(labels, folders.read_files(folder, list(labels.values())), strict=True):
        sizes[row], in_image = _parsed(labels[row], data)
        owners += [row] * len(in_image)
        objects += in_image
    classes = dict.fromkeys([*_listed_classes(folder), *sorted({entry.name for entry in objects})])
    numbers = {name: number for number, name in enumerate(classes)}

    def locate(place: int) -> str:
        return f"{labels[owners[place]]}, object {place - owners.index(owners[place]) + 1}"

    return Objects(
        owners=np.array(owners, np.int64),
        boxes=np.array([entry.box for entry in objects]).reshape(-1, 4),
        categories=np.array([numbers[entry.name] for entry in objects], np.int64),
        names=dict(enumerate(classes)),
        others={"difficult": np.array([entry.difficult for entry in objects], bool)},
        locate=locate,
        sizes=sizes.clip(0),
    )


def describe(location: Location, request: Request[Options]) -> Source:
    """Return a row for each image, with the objects in its XML file."""
    name = str(location.path)
    if not location.is_folder():
        raise DataError(f"{name}: this is not a folder. Open the one that holds the images and their XML files.")
    folder, *others = exports = _exports(name)
    if others:
        raise Refusal(name, "it holds the data of several years.", [({"source": path}, "one year") for path in exports])
    source = LABEL_FILES.source(name, folder, functools.partial(_objects, folder), request)
    masks = [inner for inner in sorted(folders.contents(folder).folders) if inner.startswith("Segmentation")]
    return dataclasses.replace(source, skipped=[*source.skipped, *masks])
