"""Lists a folder of images as a tree, and tells which of its folders are splits and which are classes."""

from __future__ import annotations

import glob
import itertools
import os
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from batchwell.errors import DataError, listing
from batchwell.formats.columns.labels import Classes, is_integer
from batchwell.formats.layout.names import (
    PLURALS,
    in_natural_order,
    is_split_name,
    list_folder,
    media_kind,
    split_affix,
)
from batchwell.formats.layout.refusal import Choice, Refusal
from batchwell.formats.layout.words import IMAGE_FOLDER

_MOST_DEPTH = 64
_LONG_WORD = re.compile("[a-z]{2,}")
_SPLIT_PART = re.compile(r"[-_ ]*[0-9]+$|(?<=[a-z])[-_ ]?[AB]$")
# Naming the format turns off the checks of `belonging`.
UNCHECKED: dict[str, object] = {"format": "folder"}


@dataclass(frozen=True)
class Folder:
    """A folder's images, and those of its folders that hold images at any depth, in natural order."""

    path: str
    prefix: str  # from the folder that was opened, with a slash at the end
    kind: str  # "image", "audio" or "video", which is also the name of the files' field
    images: list[str] = field(default_factory=list)
    folders: dict[str, Folder] = field(default_factory=dict)
    empty_folders: list[str] = field(default_factory=list)
    is_empty: bool = False

    def files(self) -> Iterator[str]:
        """Return the path of each image at any depth."""
        inside = itertools.chain.from_iterable(map(Folder.files, self.folders.values()))
        return itertools.chain(map(self.prefix.__add__, self.images), inside)

    def unlabelled(self) -> Choice:
        """Return the choice to read its images without labels."""
        return {"fields": [self.kind, "path"], **UNCHECKED}, f"all the {PLURALS[self.kind]}, without labels"


def scan(
    path: str, kinds: Sequence[str], others: list[str], first_only: bool, prefix: str = "", above: tuple[str, ...] = ()
) -> Folder:
    """List a folder at every depth. With `first_only`, stop at the first image of each folder within it.

    Files that are named as any of `kinds` are samples of the first. The paths of the rest are added to `others`.
    """
    real = os.path.realpath(path)
    if real in above or len(above) > _MOST_DEPTH:
        raise DataError(
            f"{path}: the folders form a loop, or are over {_MOST_DEPTH} deep. Remove the link that does it."
        )
    # A split's own folder is listed whole, as an image may lie beside its class folders.
    images, names, other_files = list_folder(path, kinds[0], until_image=first_only and bool(above))
    images += [name for name in other_files if media_kind(name) in kinds]
    others += [prefix + name for name in other_files if media_kind(name) not in kinds]
    inside = {
        name: scan(os.path.join(path, name), kinds, others, first_only, f"{prefix}{name}/", (*above, real))
        for name in in_natural_order(names)
    }
    return Folder(
        path,
        prefix,
        kinds[0],
        images=in_natural_order(images),
        folders={name: folder for name, folder in inside.items() if folder.images or folder.folders},
        empty_folders=[name for name, folder in inside.items() if folder.is_empty],
        is_empty=not (images or names or other_files),
    )


def tree_of(root: str, paths: Iterable[str], kind: str) -> Folder:
    """Return the folders that hold `paths`, which start at `root`, without looking at the disk."""
    by_folder: dict[str, list[str]] = {}
    for path in paths:
        parent, _, name = path.rpartition("/")
        by_folder.setdefault(parent, []).append(name)
    tree = Folder(root, "", kind)
    for parent, names in by_folder.items():
        folder = tree
        for part in filter(None, parent.split("/")):
            inner = Folder(os.path.join(folder.path, part), f"{folder.prefix}{part}/", kind)
            folder = folder.folders.setdefault(part, inner)
        folder.images.extend(names)
    return tree


def is_wrapper(name: str) -> bool:
    """Tell whether a folder's name, such as images or test_images, says nothing about a class."""
    affix = split_affix(name)
    return IMAGE_FOLDER.fullmatch(affix[0] if affix else name) is not None


def is_split(name: str) -> bool:
    """Tell whether `name` is that of a split, or of a part of one such as test1 or trainA."""
    return is_split_name(_SPLIT_PART.sub("", name))


def _unwrapped(folder: Folder, classes: Classes) -> Folder:
    """Step into a lone folder such as images/, which is no class."""
    while len(folder.folders) == 1 and not folder.images:
        ((name, inner),) = folder.folders.items()
        if name in classes or not (is_wrapper(name) or name == os.path.basename(folder.path)):
            break
        folder = inner
    return folder


def _top_folder(folder: Folder, classes: Classes) -> Folder:
    """Unwrap a folder, and step into the one that an archive unpacks to, which would otherwise be the only class."""
    inner = folder = _unwrapped(folder, classes)
    while len(inner.folders) == 1 and not inner.images:
        ((name, inner),) = inner.folders.items()
        if name in classes or is_split(name):
            break
        if (len(inner.folders) > 1 or any(map(is_split, inner.folders))) and not inner.images:
            return inner
    return folder


def _affixed_splits(names: list[str]) -> list[str]:
    """Return names such as seg_train and seg_test, with seg_pred beside them, but not train_station and test_tube."""
    rests = {name: tuple(_LONG_WORD.findall(affix[0].lower())) for name in names if (affix := split_affix(name))}
    shared = {rest for rest, count in Counter(rests.values()).items() if count > 1}
    splits = [name for name, rest in rests.items() if rest in shared]
    marks = set().union(*shared)
    return splits + [name for name in names if name not in splits and marks & set(_LONG_WORD.findall(name.lower()))]


def _holds_splits(folder: Folder, classes: Classes) -> bool:
    """Tell whether the folders in `folder` are splits. Refuse it if only some seem to be."""
    names = list(folder.folders)
    if all(name in classes for name in names) or (folder.images and len(names) == 1):
        return False
    splits = list(filter(is_split, names))
    splits += _affixed_splits([name for name in names if name not in splits])
    others = [name for name in names if name not in splits]
    # A folder with the same class folders as the splits, such as extra/, is one too.
    known = {inner for name in splits for inner in folder.folders[name].folders}
    if all(len(inside := folder.folders[name].folders) > 1 and known.issuperset(inside) for name in others):
        return True
    # One folder called train, with no folders inside, is the vehicle.
    if len(splits) > 1 or any(folder.folders[name].folders for name in splits):
        choices: list[Choice] = [({"source": folder.folders[name].path}, "only this split") for name in splits[:3]]
        choices.append(({"classes": names}, "the folders are classes"))
        raise Refusal(folder.path, f"{listing(splits)} look like splits, but {listing(others, 5)} do not.", choices)
    return False


class ClassFolder(NamedTuple):
    """The paths of the images of one class in one split."""

    prefix: str
    name: str  # "" if the images have no class
    files: list[str]


def _groups(folder: Folder, classes: Classes, with_labels: bool) -> list[ClassFolder]:
    """Return the images of one split, by class."""
    if not folder.folders or not with_labels:
        return [ClassFolder(folder.prefix, "", list(folder.files()))]
    if folder.images:
        what = PLURALS[folder.kind]
        raise Refusal(
            folder.path,
            f"{len(folder.images):,} {what} (first: {folder.images[0]!r}) lie beside folders of {what} "
            f"(first: {next(iter(folder.folders))!r}), so their class is unknown.",
            [
                ({"source": f"{glob.escape(folder.path)}/*/**/*.*"}, f"only the {what} in the folders"),
                folder.unlabelled(),
            ],
        )
    filled = [ClassFolder(inner.prefix, name, list(inner.files())) for name, inner in folder.folders.items()]
    if classes or all(map(is_integer, folder.folders)):
        return filled
    # An empty folder holds its class's place in the list.
    return filled + [ClassFolder(folder.prefix + name, name, []) for name in folder.empty_folders]


class FolderLayout(NamedTuple):
    """Each split's folder, and its images by class. Where there are no splits, the one name is ""."""

    top: Folder
    folders: dict[str, Folder]
    groups: dict[str, list[ClassFolder]]

    @property
    def has_splits(self) -> bool:
        return "" not in self.folders

    def every_group(self) -> list[ClassFolder]:
        """Return the class folders of all the splits, in the order of the rows."""
        return [group for groups in self.groups.values() for group in groups]

    def class_names(self) -> set[str]:
        return {group.name for group in self.every_group()} - {""}

    def is_labelled(self, split: str) -> bool:
        return any(group.name for group in self.groups[split])

    def files(self) -> list[str]:
        """Return the path of each image, in the order of the rows."""
        return list(itertools.chain.from_iterable(group.files for group in self.every_group()))


def read_layout(tree: Folder, classes: Classes, with_labels: bool) -> FolderLayout:
    """Return the splits and classes in a tree. Refuse it if they are ambiguous."""
    top = _top_folder(tree, classes)
    has_splits = _holds_splits(top, classes)
    folders = {name: _unwrapped(inner, classes) for name, inner in top.folders.items()} if has_splits else {"": top}
    return FolderLayout(top, folders, {name: _groups(folder, classes, with_labels) for name, folder in folders.items()})
