"""Folders of images: flat, a folder for each class, or either of those in a folder for each split."""

from __future__ import annotations

import itertools
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from batchwell.dataset.column import Column
from batchwell.dataset.field import Field
from batchwell.dataset.memory import MemoryColumn, TextColumn
from batchwell.dataset.table import Source, Table
from batchwell.errors import DataError
from batchwell.formats.images.folder_layout import Folder, holds_splits, refuse_masks, scan, top_folder, unwrapped
from batchwell.formats.shared.cells import Cells
from batchwell.formats.shared.file_names import EXTENSIONS, stem
from batchwell.formats.shared.format import LabelOptions, Location, Request
from batchwell.formats.shared.images import image_files
from batchwell.formats.shared.labels import Classes, check_name, folder_labels, is_integer, parse_classes

# A folder, the class of its images ("" for none), and their paths.
Group = tuple[str, str, list[str]]


Options = LabelOptions


def recognises(location: Location) -> bool:
    source: Any = location.value
    return isinstance(source, Path) and source.is_dir()


def _given_classes(request: Request, source: str) -> Classes | None:
    given = request.options.classes
    if isinstance(given, Mapping):
        given = {check_name(name, "classes", ["label"], source): one for name, one in given.items()}.get("label")
    return None if given is None else parse_classes(given)


def _groups(folder: Folder, classes: Classes | None, request: Request) -> list[Group]:
    """The images of one split, by class."""
    refuse_masks(folder, classes or ())
    if not folder.folders or not request.wants("label"):
        return [(folder.prefix, "", list(folder.files()))]
    if folder.images:
        raise DataError(
            f"{folder.path}: {len(folder.images):,} images (first: {folder.images[0]!r}) lie beside folders of images "
            f"(first: {next(iter(folder.folders))!r}), so their class is unknown. Move them into a class folder, or "
            "pass fields=['image', 'path'] to read every image without labels."
        )
    filled = [(inner.prefix, name, list(inner.files())) for name, inner in folder.folders.items()]
    if classes is not None or all(map(is_integer, folder.folders)):
        return filled
    # An empty folder holds its class's place in the list.
    return filled + [(folder.prefix + name, name, []) for name in folder.empty_folders]


def _labels(groups: list[Group], classes: Classes | None, source: str) -> Column:
    names = Cells(source, "label", [name for _, name, _ in groups], [place for place, _, _ in groups], "folder")
    labels, classes = folder_labels(names, classes)
    return MemoryColumn(
        np.repeat(labels, [len(files) for *_, files in groups]), Field(labels.dtype, (), classes=classes)
    )


def _stems(groups: list[Group], prefix: str) -> list[str]:
    """Bare stems, so that class folders pair with a flat folder; but with their folders if they repeat."""
    paths = [stem(path) for *_, files in groups for path in files]
    bare = [path[path.rfind("/") + 1 :] for path in paths]
    return bare if len(set(bare)) == len(bare) else [path[len(prefix) :] for path in paths]


def describe(location: Location, request: Request) -> Source:
    source: Any = location.value
    root = str(source)
    if not recognises(location):
        raise DataError(f"{root}: this is not a folder. Leave format= out to have the format found.")
    classes = _given_classes(request, root)
    top = top_folder(scan(root), classes or ())
    if not top.images and not top.folders:
        raise DataError(
            f"{root}: the folder holds no images ({', '.join(sorted(EXTENSIONS))}) and no TFDS dataset. "
            f"To open other files in it, pass their path or a glob, such as {str(source / '*.h5')!r}."
        )
    refuse_masks(top, classes or ())
    has_splits = holds_splits(top, classes or ())
    folders = (
        {name: unwrapped(inner, classes or ()) for name, inner in top.folders.items()} if has_splits else {"": top}
    )
    splits = {name: _groups(folder, classes, request) for name, folder in folders.items()}

    groups = list(itertools.chain.from_iterable(splits.values()))
    paths = TextColumn(path for *_, files in groups for path in files)
    stems = TextColumn(text for name, some in splits.items() for text in _stems(some, folders[name].prefix))
    columns = {"image": image_files(root, paths, request, "image")}
    if any(name for _, name, _ in groups):
        columns["label"] = _labels(groups, classes, root)
    whole = Table({**columns, "path": paths}, stems=stems)
    if not has_splits:
        return Source(root, "folder", whole)
    tables, start = {}, 0
    for split, some in splits.items():
        rows = range(start, start := start + sum(len(files) for *_, files in some))
        table = whole.take(rows)
        labelled = any(name for _, name, _ in some)
        tables[split] = table.with_columns({k: v for k, v in table.columns.items() if labelled or k != "label"})
    return Source(root, "folder", splits=tables)
