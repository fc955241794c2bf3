"""Reads meaning from names: which are images, sounds or videos and which mark splits, and their natural order."""

from __future__ import annotations

import bisect
import itertools
import operator
import os
import re
import string
from collections import Counter
from collections.abc import Collection, Iterable
from typing import NamedTuple, TypeAlias

from batchwell.formats.layout.words import SPLIT_STAGES
from batchwell.io.paths import files_and_folders, is_file, scan

IMAGE_EXTENSIONS = frozenset(
    {"jpg", "jpeg", "jpe", "jfif", "png", "webp", "bmp", "gif", "tif", "tiff", "ppm", "pgm", "pbm", "pnm"}
    | {"avif", "jp2", "j2k"}
)
# The kinds of file that are each one sample. `columns/media.py` makes their columns.
MEDIA_EXTENSIONS = {
    "image": IMAGE_EXTENSIONS,
    "audio": frozenset(
        {
            "wav",
            "flac",
            "mp3",
            "ogg",
            "oga",
            "opus",
            "m4a",
            "aac",
            "mka",
            "aif",
            "aiff",
            "aifc",
            "au",
            "caf",
            "sph",
            "w64",
            "wma",
        }
    ),
    "video": frozenset(
        {"mp4", "m4v", "mov", "3gp", "mkv", "webm", "avi", "ts", "mts", "m2ts", "mpg", "mpeg", "flv", "wmv", "ogv"}
    ),
}
PLURALS = {"image": "images", "audio": "sounds", "video": "videos"}
KIND_OF_EXTENSION = {extension: kind for kind, extensions in MEDIA_EXTENSIONS.items() for extension in extensions}
_LONGEST_ENDING = 1 + max(map(len, KIND_OF_EXTENSION))
_LEFT_BY_TOOLS = frozenset({"__MACOSX", "__pycache__", "@eaDir", "$RECYCLE.BIN", "lost+found"})

NUMBER_MARK = "\0"  # no name holds one
_DIGITS = re.compile(r"([0-9]{1,100})")


def media_kind(name: str) -> str | None:
    """Return "image", "audio" or "video" if `name` ends with the extension of such a file."""
    stem, _, extension = name.rpartition(".")
    return KIND_OF_EXTENSION.get(extension.lower()) if stem else None


def is_media_name(name: str) -> bool:
    """Tell whether `name` ends with the extension of an image, a sound or a video."""
    return media_kind(name) is not None


def is_image_name(name: str) -> bool:
    """Tell whether `name` ends with the extension of an image."""
    return media_kind(name) == "image"


def count_kinds(names: Iterable[str]) -> Counter[str]:
    """Count the images, sounds and videos among `names`, in that order."""
    counts = Counter(dict.fromkeys(MEDIA_EXTENSIONS, 0))
    for ending, count in Counter(map(operator.itemgetter(slice(-_LONGEST_ENDING, None)), names)).items():
        if kind := media_kind(f"_{ending}"):
            counts[kind] += count
    return +counts


class FolderContents(NamedTuple):
    """The names of what lies directly in a folder, in no order. `images` has the files of the wanted kind."""

    images: list[str]
    folders: list[str]
    other_files: list[str]


def _up_to_a_sample(path: str, kind: str) -> tuple[list[str], list[str]]:
    files, folders = list[str](), list[str]()
    for name, is_folder in scan(path):
        (folders if is_folder else files).append(name)
        if not is_folder and name[0] != "." and media_kind(name) == kind:
            break
    return files, folders


def list_folder(path: str, kind: str = "image", *, until_image: bool = False) -> FolderContents:
    """Return what a folder holds, without hidden entries and those that tools leave behind."""
    files, folders = _up_to_a_sample(path, kind) if until_image else files_and_folders(path)
    # Most files of a folder end alike, so each ending is judged once.
    endings = {name[-_LONGEST_ENDING:] for name in files}
    if all(media_kind(f"_{ending}") == kind for ending in endings) and "\0." not in "\0".join(["", *files]):
        images, files = files, []
    else:
        images = [name for name in files if name[0] != "." and media_kind(name) == kind]
        files = [name for name in files if not (is_left_by_tools(name) or media_kind(name) == kind)]
    return FolderContents(images, list(itertools.filterfalse(is_left_by_tools, folders)), files)


def lone_entry(path: str) -> tuple[str, bool] | None:
    """Return the path of a folder's only entry, and whether that is a folder. Return None unless it has just one."""
    entries = list(itertools.islice((entry for entry in scan(path) if not is_left_by_tools(entry[0])), 2))
    return (os.path.join(path, entries[0][0]), entries[0][1]) if len(entries) == 1 else None


def wrapper_in_archive(path: str) -> str | None:
    """Return the one folder that an archive unpacks to, if `path` is such an archive."""
    lone = lone_entry(path) if is_file(path) else None
    return lone[0] if lone and lone[1] else None


def template_of(name: str) -> str:
    """Return what names share that differ only by their numbers."""
    return _DIGITS.sub(NUMBER_MARK, name)


def natural_key(name: str) -> tuple[list[str | int], str]:
    """Return the key that sorts `name` in natural order."""
    parts: list[str | int] = list(_DIGITS.split(name))
    parts[1::2] = map(int, parts[1::2])
    return parts, name


def in_natural_order(names: list[str]) -> list[str]:
    """Return the names sorted by `natural_key`."""
    names = sorted(names)
    if len(names) < 2:
        return names
    # Most names differ only in one number, and then need no key of several parts, which is slow.
    start = os.path.commonprefix([names[0], names[-1]]).rstrip(string.digits)  # noqa: RUF071 (of characters)
    end = names[0][len(start) :].lstrip(string.digits)
    numbers = "\0".join([end, *names, start]).split(f"{end}\0{start}")[1:-1]
    if len(numbers) == len(names) and all(numbers) and (digits := "".join(numbers)).isascii() and digits.isdigit():
        # A longer number is larger, unless it starts with a zero. Those that do come first.
        padded = numbers[: bisect.bisect(numbers, False, key=lambda number: number[0] != "0")]
        if max(map(len, padded), default=0) <= min(map(len, numbers)):
            return sorted(names, key=len)
    if NUMBER_MARK in "".join(names):
        return sorted(names, key=natural_key)
    # Once all numbers have one width, names compare as text. The mark puts a number before any other character.
    parts = _DIGITS.split("\0\0".join(names))
    width = max(map(len, parts[1::2]), default=0)
    parts[1::2] = [NUMBER_MARK + number.zfill(width) for number in parts[1::2]]
    keys = "".join(parts).split("\0\0")
    return [names[place] for place in sorted(range(len(names)), key=keys.__getitem__)]


# A path inside a source, as the names along it.
NodePath: TypeAlias = tuple[str, ...]


def parts_of(path: str) -> NodePath:
    """Split a path into its names."""
    return tuple(part for part in path.split("/") if part not in ("", "."))


def absolute(path: NodePath) -> str:
    """Spell a path from the top of the file."""
    return "/" + "/".join(path)


_NAME = "|".join(SPLIT_STAGES)
_SEPARATOR = "[-_. ]"
_YEAR = "(?:(?:19|20)[0-9]{2})?"
_SPLIT = re.compile(f"(?:{_NAME}){_YEAR}", re.IGNORECASE)
# A capital starts a word too, as in "KDDTrain" and "testA".
_WORD_START = "(?:(?<![A-Za-z])|(?<=[a-z])(?=[A-Z])|(?=[A-Z][a-z]))"
_WORD_END = "(?:(?![A-Za-z])|(?<=[a-z])(?=[A-Z]))"
_SPLIT_WORD = re.compile(f"{_WORD_START}(?i:{_NAME})(?=(?i:set|data)?{_WORD_END})")
_FIELD_WORDS = "[xy]|[xy]?data|set|labels?|images?|imgs?|features|targets"
_AFFIXES = (
    re.compile(rf"(?P<split>{_NAME})(?:{_SEPARATOR}?set)?{_SEPARATOR}(?P<field>.+)", re.IGNORECASE),
    re.compile(rf"(?P<field>.+?){_SEPARATOR}(?P<split>{_NAME})(?:{_SEPARATOR}?set)?", re.IGNORECASE),
    # With no separator only a capital, or a usual word for a field, shows where a word ends: "interval" has no affix.
    re.compile(rf"(?P<split>(?i:{_NAME}))(?P<field>[A-Z][a-z].*|(?i:{_FIELD_WORDS}))"),
    re.compile(rf"(?P<field>.*?[a-z0-9](?=[A-Z])|[XYxy])(?P<split>(?i:{_NAME}))"),
    re.compile(rf"(?P<field>.+?){_SEPARATOR}(?P<split>{_NAME})(?P<end>{_SEPARATOR}.+)", re.IGNORECASE),
)


def is_split_name(name: str) -> bool:
    """Tell whether `name` is a recognised split, in upper or lower case."""
    return _SPLIT.fullmatch(name) is not None


def split_words(text: str) -> set[str]:
    """Return the words of a path that name splits, in lower case."""
    return set(map(str.lower, _SPLIT_WORD.findall(text)))


def without_split_words(text: str) -> str:
    """Return a name in lower case, less the words that name splits."""
    return _SPLIT_WORD.sub("", text).lower()


def distinguishing_letters(name: str) -> str:
    """Return what is left of a name without its split, numbers and marks, which the shards of one table share."""
    return re.sub("[^a-z]", "", without_split_words(name))


def split_affix(name: str) -> tuple[str, str] | None:
    """Return the field and the split in a name such as "X_train", "x_test_raw" or "trainImages", as spelt there."""
    if not is_split_name(name):
        for pattern in _AFFIXES:
            if match := pattern.fullmatch(name):
                return match["field"] + match.groupdict().get("end", ""), match["split"]
    return None


def in_split_order(names: Iterable[str]) -> list[str]:
    """Sort names: training splits, then validation, then test, then any others."""

    def stage(name: str) -> int:
        matches = (index for index, stage in enumerate(SPLIT_STAGES) if re.fullmatch(f"(?i:{stage}){_YEAR}", name))
        return next(matches, len(SPLIT_STAGES))

    return sorted(names, key=lambda name: (stage(name), name))


def _without_repeats(places: dict[NodePath, tuple[str, NodePath]]) -> dict[NodePath, tuple[str, NodePath]]:
    """Make one field of "train/x_train" and "test/x_test", but leave "train/is_train" beside "test/is_train"."""
    shorter = {
        path: (split, (*rest[:-1], affix[0]))
        for path, (split, rest) in places.items()
        if rest and (affix := split_affix(rest[-1])) and affix[1].lower() == split.lower()
    }
    counts = Counter(rest for _, rest in shorter.values())
    taken = set(places.values())
    return places | {path: place for path, place in shorter.items() if counts[place[1]] > 1 and place not in taken}


def find_splits(paths: Collection[NodePath]) -> dict[NodePath, tuple[str, NodePath]]:
    """Map each path that lies in a split to that split and to the path without it."""
    places: dict[NodePath, tuple[str, NodePath]] = {}
    contents: dict[NodePath, set[NodePath]] = {}  # by the group that holds split groups: what they hold
    for path in paths:
        depth = next((depth for depth, part in enumerate(path) if is_split_name(part)), None)
        if depth is not None:
            places[path] = path[depth], path[:depth] + path[depth + 1 :]
            if depth < len(path) - 1:
                contents.setdefault(path[:depth], set()).add(path[depth + 1 :])

    # A group beside the splits that holds only what they hold, such as "extra" or "test_unseen", is one too.
    for parent, known in contents.items():
        depth = len(parent)
        siblings: dict[str, list[NodePath]] = {}
        for path in paths:
            if path not in places and len(path) > depth + 1 and path[:depth] == parent:
                siblings.setdefault(path[depth], []).append(path)
        for name, members in siblings.items():
            if all(path[depth + 1 :] in known for path in members):
                places.update({path: (name, parent + path[depth + 1 :]) for path in members})

    for path in paths:
        for depth, part in enumerate(path):
            if path not in places and (affix := split_affix(part)):
                places[path] = affix[1].lower(), (*path[:depth], affix[0], *path[depth + 1 :])
    return _without_repeats(places)


def is_left_by_tools(name: str) -> bool:
    """Tell whether a file or folder is hidden, or is one that tools leave behind."""
    return name[0] == "." or name in _LEFT_BY_TOOLS
