"""What the folders under a folder are: splits, classes, or images beside their masks."""

from __future__ import annotations

import os
import re
import string
from collections.abc import Collection, Iterator
from dataclasses import dataclass

from batchwell.errors import DataError, listing
from batchwell.formats.images.names import list_folder
from batchwell.formats.natural import natural_key
from batchwell.formats.split_names import is_split_name, split_affix

_MOST_DEPTH = 64
_WRAPPER = re.compile(r"images?|imgs?|jpegimages|unknown|unlabell?ed", re.IGNORECASE)
_IMAGES = re.compile(r"(.*[-_ ])?(images?|imgs?|jpegimages|inputs?|frames?|photos|rgb|leftimg8bit)(_dir)?", re.I)
_MASKS = re.compile(
    r"(.*[-_ ])?(masks?|labels?|ann|annotations?|segs?|segmentation.*|trimaps?|targets|gt|gtfine|ground_?truth)(_dir)?",
    re.IGNORECASE,
)


@dataclass(frozen=True)
class Folder:
    """A folder's images, and those of its folders that hold images at any depth, in natural order."""

    path: str
    prefix: str  # from the folder that was opened, with a slash at the end
    images: list[str]
    folders: dict[str, Folder]
    empty_folders: list[str]
    is_empty: bool

    def files(self) -> Iterator[str]:
        yield from (self.prefix + name for name in self.images)
        for folder in self.folders.values():
            yield from folder.files()


def _shared_start(names: list[str]) -> int:
    """How many characters all the names start with, not counting a last run of digits."""
    return len(os.path.commonprefix(names).rstrip(string.digits))  # noqa: RUF071 (characters are what is wanted)


def _in_natural_order(names: list[str]) -> list[str]:
    names = sorted(names)
    # Most names differ only in one number, and then need no key of several parts, which is slow.
    start, stop = _shared_start(names), -_shared_start([name[::-1] for name in names]) or None
    numbers = [name[start:stop] for name in names]
    if all(numbers) and (digits := "".join(numbers)).isascii() and digits.isdigit():
        return [name for _, name in sorted(zip(map(int, numbers), names, strict=True))]
    return sorted(names, key=natural_key)


def scan(path: str, prefix: str = "", above: tuple[str, ...] = ()) -> Folder:
    real = os.path.realpath(path)
    if real in above or len(above) > _MOST_DEPTH:
        raise DataError(
            f"{path}: the folders form a loop, or are over {_MOST_DEPTH} deep. Remove the link that does it."
        )
    images, names, has_other_files = list_folder(path)
    names = _in_natural_order(names)
    inside = {name: scan(os.path.join(path, name), f"{prefix}{name}/", (*above, real)) for name in names}
    return Folder(
        path,
        prefix,
        _in_natural_order(images),
        {name: folder for name, folder in inside.items() if folder.images or folder.folders},
        [name for name, folder in inside.items() if folder.is_empty],
        not (images or names or has_other_files),
    )


def unwrapped(folder: Folder, classes: Collection[str]) -> Folder:
    """Steps into a lone folder such as images/, which is no class."""
    while len(folder.folders) == 1 and not folder.images:
        ((name, inner),) = folder.folders.items()
        if name in classes or not (_WRAPPER.fullmatch(name) or name == os.path.basename(folder.path)):
            break
        folder = inner
    return folder


def refuse_masks(folder: Folder, classes: Collection[str]) -> None:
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
    """Also train2017 and test1."""
    return is_split_name(name.rstrip("0123456789").rstrip("-_ "))


def holds_splits(folder: Folder, classes: Collection[str]) -> bool:
    names = list(folder.folders)
    if all(name in classes for name in names) or (folder.images and len(names) == 1):
        return False
    splits = list(filter(_is_split, names))
    # Such as seg_train and seg_test, but not train_station and test_tube.
    remainders = {affix and affix[0] for affix in map(split_affix, names)}
    if len(splits) == len(names) or (len(names) > 1 and len(remainders) == 1 and None not in remainders):
        return True
    # One folder called train, with no folders inside, is the vehicle.
    if len(splits) > 1 or any(folder.folders[name].folders for name in splits):
        others = [name for name in names if name not in splits]
        raise DataError(
            f"{folder.path}: {listing(splits)} look like splits, but {listing(others, 5)} do not. Open one split, "
            f"as in bw.open({folder.folders[splits[0]].path!r}), or move the others away. "
            "If all are classes, list them in classes=."
        )
    return False
