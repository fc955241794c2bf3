"""Reads folders of images: flat, with a folder for each class, or either of those in a folder for each split."""

from __future__ import annotations

import itertools
import os
import re
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from batchwell.dataset.column import Column
from batchwell.dataset.memory import TextColumn
from batchwell.dataset.table import Source, Table
from batchwell.errors import DataError, listing
from batchwell.formats.shared.format import LabelOptions, Location, Request
from batchwell.formats.shared.images import image_files
from batchwell.formats.shared.labels import Classes, column_named, folder_labels, is_integer, parse_classes
from batchwell.formats.shared.names import IMAGE_EXTENSIONS, in_natural_order, is_split_name, list_folder, split_affix

Options = LabelOptions

_MOST_DEPTH = 64
_WRAPPER = re.compile(r"images?|imgs?|jpegimages|unknown|unlabell?ed|unsorted", re.IGNORECASE)
_SPLIT_PART = re.compile(r"[-_ ]*[0-9]+$|(?<=[a-z])[-_ ]?[AB]$")
_IMAGES = re.compile(r"(.*[-_ ])?(images?|imgs?|jpegimages|inputs?|frames?|photos|rgb|leftimg8bit)(_dir)?", re.I)
_MASKS = re.compile(
    r"(.*[-_ ])?(masks?|labels?|ann|annotations?|segs?|segmentation.*|trimaps?|targets|gt|gtfine|ground_?truth)(_dir)?",
    re.IGNORECASE,
)


@dataclass(frozen=True)
class _Folder:
    """This has a folder's images, and those of its folders that hold images at any depth, in natural order."""

    path: str
    prefix: str  # from the folder that was opened, with a slash at the end
    images: list[str]
    folders: dict[str, _Folder]
    empty_folders: list[str]
    is_empty: bool

    def files(self) -> Iterator[str]:
        yield from (self.prefix + name for name in self.images)
        for folder in self.folders.values():
            yield from folder.files()


def _scan(path: str, prefix: str = "", above: tuple[str, ...] = ()) -> _Folder:
    real = os.path.realpath(path)
    if real in above or len(above) > _MOST_DEPTH:
        raise DataError(
            f"{path}: the folders form a loop, or are over {_MOST_DEPTH} deep. Remove the link that does it."
        )
    images, names, has_other_files = list_folder(path)
    names = in_natural_order(names)
    inside = {name: _scan(os.path.join(path, name), f"{prefix}{name}/", (*above, real)) for name in names}
    return _Folder(
        path,
        prefix,
        in_natural_order(images),
        {name: folder for name, folder in inside.items() if folder.images or folder.folders},
        [name for name, folder in inside.items() if folder.is_empty],
        not (images or names or has_other_files),
    )


def _is_wrapper(name: str) -> bool:
    """Tell whether a folder's name, such as images or test_images, says nothing about a class."""
    affix = split_affix(name)
    return _WRAPPER.fullmatch(affix[0] if affix else name) is not None


def _unwrapped(folder: _Folder, classes: Classes) -> _Folder:
    """Step into a lone folder such as images/, which is no class."""
    while len(folder.folders) == 1 and not folder.images:
        ((name, inner),) = folder.folders.items()
        if name in classes or not (_is_wrapper(name) or name == os.path.basename(folder.path)):
            break
        folder = inner
    return folder


def _top_folder(folder: _Folder, classes: Classes) -> _Folder:
    """Unwrap a folder, and step into the one that an archive unpacks to, which would otherwise be the only class."""
    inner = folder = _unwrapped(folder, classes)
    while len(inner.folders) == 1 and not inner.images:
        ((name, inner),) = inner.folders.items()
        if name in classes or _is_split(name):
            break
        if len(inner.folders) > 1 and not inner.images:
            return inner
    return folder


def _refuse_masks(folder: _Folder, classes: Classes) -> None:
    """Raise DataError if two folders seem to hold images and their masks."""
    names = [name for name in folder.folders if name not in classes]
    images, masks = (next(filter(pattern.fullmatch, names), None) for pattern in (_IMAGES, _MASKS))
    if images and masks:
        first, second = folder.folders[images], folder.folders[masks]
        split = next(filter(is_split_name, first.folders), None)
        chosen = f", split={split!r}" if split else ""
        raise DataError(
            f"{folder.path}: {images!r} and {masks!r} look like images and their masks, not two classes. Pair them by "
            f"file stem with bw.zip(bw.open({first.path!r}{chosen}), bw.open({second.path!r}{chosen}, "
            "fields={'mask': 'image'}, kinds={'mask': 'mask'})). "
            f"If they are classes, pass classes={sorted(folder.folders)[:30]!r}."
        )


def _is_split(name: str) -> bool:
    """Tell whether `name` is that of a split, or of a part of one such as test1 or trainA."""
    return is_split_name(_SPLIT_PART.sub("", name))


def _affixed_splits(names: list[str]) -> list[str]:
    """Return names such as seg_train and seg_test, with seg_pred beside them, but not train_station and test_tube."""
    remainders = Counter(affix[0] for affix in map(split_affix, names) if affix)
    shared = {remainder for remainder, count in remainders.items() if count > 1}
    splits = [name for name in names if (affix := split_affix(name)) and affix[0] in shared]
    return splits + [name for name in names if name not in splits and not shared.isdisjoint(re.split("[-_. ]", name))]


def _holds_splits(folder: _Folder, classes: Classes) -> bool:
    """Tell whether the folders in `folder` are splits. Raise DataError if only some seem to be."""
    names = list(folder.folders)
    if all(name in classes for name in names) or (folder.images and len(names) == 1):
        return False
    splits = list(filter(_is_split, names))
    splits += _affixed_splits([name for name in names if name not in splits])
    others = [name for name in names if name not in splits]
    # A folder with the same class folders as the splits, such as extra/, is one too.
    known = {inner for name in splits for inner in folder.folders[name].folders}
    if all(len(inside := folder.folders[name].folders) > 1 and known.issuperset(inside) for name in others):
        return True
    # One folder called train, with no folders inside, is the vehicle.
    if len(splits) > 1 or any(folder.folders[name].folders for name in splits):
        raise DataError(
            f"{folder.path}: {listing(splits)} look like splits, but {listing(others, 5)} do not. Open one split, "
            f"as in bw.open({folder.folders[splits[0]].path!r}), or move the others away. "
            "If all are classes, list them in classes=."
        )
    return False


class _ClassFolder(NamedTuple):
    prefix: str
    name: str  # "" if the images have no class
    files: list[str]


def recognises(location: Location) -> bool:
    """Tell whether `location` is a folder."""
    return location.path is not None and location.path.is_dir()


def _given_classes(request: Request[LabelOptions], source: str) -> Classes:
    """Return the classes that the user gave, which are none by default."""
    given = request.options.classes
    if isinstance(given, Mapping):
        given = {column_named(name, "classes", ["label"], source): one for name, one in given.items()}.get("label")
    return () if given is None else parse_classes(given)


def _groups(folder: _Folder, classes: Classes, request: Request[LabelOptions]) -> list[_ClassFolder]:
    """Return the images of one split, by class."""
    _refuse_masks(folder, classes)
    if not folder.folders or not request.wants("label"):
        return [_ClassFolder(folder.prefix, "", list(folder.files()))]
    if folder.images:
        raise DataError(
            f"{folder.path}: {len(folder.images):,} images (first: {folder.images[0]!r}) lie beside folders of images "
            f"(first: {next(iter(folder.folders))!r}), so their class is unknown. Move them into a class folder, or "
            "pass fields=['image', 'path'] to read every image without labels."
        )
    filled = [_ClassFolder(inner.prefix, name, list(inner.files())) for name, inner in folder.folders.items()]
    if classes or all(map(is_integer, folder.folders)):
        return filled
    # An empty folder holds its class's place in the list.
    return filled + [_ClassFolder(folder.prefix + name, name, []) for name in folder.empty_folders]


def _labels(groups: list[_ClassFolder], classes: Classes, source: str) -> Column:
    def error(name: str, problem: str) -> DataError:
        prefix = next(group.prefix for group in groups if group.name == name)
        return DataError(f"{source}, folder {prefix}: {name!r} in 'label' {problem}")

    codes = np.repeat(np.arange(len(groups)), [len(group.files) for group in groups])
    return folder_labels([group.name for group in groups], codes, classes or None, error)


def _stems(groups: list[_ClassFolder], prefix: str) -> list[str]:
    """Return bare stems, so that class folders pair with a flat folder. If any repeat, keep their folders."""
    paths = [path.rpartition(".")[0] for group in groups for path in group.files]
    bare = [path[path.rfind("/") + 1 :] for path in paths]
    return bare if len(set(bare)) == len(bare) else [path[len(prefix) :] for path in paths]


def describe(location: Location, request: Request[LabelOptions]) -> Source:
    """Return the images in a folder, with their paths and any labels and splits."""
    root = str(location.value)
    if not recognises(location):
        raise DataError(f"{root}: this is not a folder. Leave format= out to have the format found.")
    classes = _given_classes(request, root)
    top = _top_folder(_scan(root), classes)
    if not top.images and not top.folders:
        raise DataError(
            f"{root}: the folder holds no images ({', '.join(sorted(IMAGE_EXTENSIONS))}) and no TFDS dataset. "
            f"To open other files in it, pass their path or a glob, such as {os.path.join(root, '*.h5')!r}."
        )
    _refuse_masks(top, classes)
    has_splits = _holds_splits(top, classes)
    folders = {name: _unwrapped(inner, classes) for name, inner in top.folders.items()} if has_splits else {"": top}
    splits = {name: _groups(folder, classes, request) for name, folder in folders.items()}

    groups = list(itertools.chain.from_iterable(splits.values()))
    paths = TextColumn(path for group in groups for path in group.files)
    stems = TextColumn(text for name, some in splits.items() for text in _stems(some, folders[name].prefix))
    columns = {"image": image_files(root, paths, request, "image")}
    if any(group.name for group in groups):
        columns["label"] = _labels(groups, classes, root)
    whole = Table({**columns, "path": paths}, stems=stems)
    if not has_splits:
        return Source(root, "folder", whole)
    tables, start = {}, 0
    for split, some in splits.items():
        rows = range(start, start := start + sum(len(group.files) for group in some))
        table = whole.take(rows)
        labelled = any(group.name for group in some)
        tables[split] = table.with_columns({k: v for k, v in table.columns.items() if labelled or k != "label"})
    return Source(root, "folder", splits=tables)
