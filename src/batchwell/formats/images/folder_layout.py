"""What the folders under a folder are: splits, classes, or images beside their masks."""

from __future__ import annotations

import os
import re
import string
from collections import Counter
from collections.abc import Collection, Iterator
from dataclasses import dataclass

from batchwell.errors import DataError, listing
from batchwell.formats.shared.file_names import list_folder
from batchwell.formats.shared.natural import natural_key
from batchwell.formats.shared.split_names import is_split_name, split_affix

_MOST_DEPTH = 64
_WRAPPER = re.compile(r"images?|imgs?|jpegimages|unknown|unlabell?ed|unsorted", re.IGNORECASE)
_SPLIT_PART = re.compile(r"[-_ ]*[0-9]+$|(?<=[a-z])[-_ ]?[AB]$")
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


def _is_wrapper(name: str) -> bool:
    """Also test_images."""
    affix = split_affix(name)
    return _WRAPPER.fullmatch(affix[0] if affix else name) is not None


def unwrapped(folder: Folder, classes: Collection[str]) -> Folder:
    """Steps into a lone folder such as images/, which is no class."""
    while len(folder.folders) == 1 and not folder.images:
        ((name, inner),) = folder.folders.items()
        if name in classes or not (_is_wrapper(name) or name == os.path.basename(folder.path)):
            break
        folder = inner
    return folder


def top_folder(folder: Folder, classes: Collection[str]) -> Folder:
    """Also steps into the one folder that an archive unpacks to, which would otherwise be the only class."""
    inner = folder = unwrapped(folder, classes)
    while len(inner.folders) == 1 and not inner.images:
        ((name, inner),) = inner.folders.items()
        if name in classes or _is_split(name):
            break
        if len(inner.folders) > 1 and not inner.images:
            return inner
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
    """Also test1 and trainA."""
    return is_split_name(_SPLIT_PART.sub("", name))


def _affixed_splits(names: list[str]) -> list[str]:
    """Such as seg_train and seg_test, with seg_pred beside them; but not train_station and test_tube."""
    remainders = Counter(affix[0] for affix in map(split_affix, names) if affix)
    shared = {remainder for remainder, count in remainders.items() if count > 1}
    splits = [name for name in names if (affix := split_affix(name)) and affix[0] in shared]
    return splits + [name for name in names if name not in splits and not shared.isdisjoint(re.split("[-_. ]", name))]


def holds_splits(folder: Folder, classes: Collection[str]) -> bool:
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
