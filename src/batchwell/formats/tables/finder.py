"""Looks up the images, sounds or videos that the cells of a table name."""

from __future__ import annotations

import contextlib
import functools
import itertools
import os
import re
import unicodedata
from collections.abc import Callable, Sequence
from pathlib import Path

from batchwell.dataset.field import TIMED_KINDS
from batchwell.errors import DataError, listing
from batchwell.formats.layout.names import (
    KIND_OF_EXTENSION,
    is_left_by_tools,
    is_media_name,
    is_split_name,
    media_kind,
    wrapper_in_archive,
)
from batchwell.io.paths import is_file, is_folder, is_within, scan, shared_folder
from batchwell.io.store import Denied, Unlisted
from batchwell.io.urls import absolute, is_url, joined, normalised

_MOST_FOLDERS_TRIED, _GLANCED_ENTRIES = 50, 256
_LONGEST_PREFIX = 1024
_SOUND_FOLDERS = ("clips", "audio", "wavs")
_ABSOLUTE = re.compile("(?:[A-Za-z]:|~|file:)?/")


def _is_recording(name: str) -> bool:
    return media_kind(name) in TIMED_KINDS


def _spellings(name: str) -> tuple[str, ...]:
    """Return the ways to code a name. macOS stores an accent apart from its letter, and most editors do not."""
    return (name,) if name.isascii() else (name, *(unicodedata.normalize(form, name) for form in ("NFC", "NFD")))


def _prefix_ends(name: str) -> list[int]:
    """Return each place where the prefix of another machine could end. Only an absolute name has one."""
    return [slash.end() for slash in re.finditer("/+", name[:_LONGEST_PREFIX])] if _ABSOLUTE.match(name) else []


class _Folder:
    """The names of the files in one folder. Listing it once is far cheaper than a stat for each row."""

    def __init__(self, root: str, prefix: str, is_confined: bool) -> None:
        self.prefix, self.path = prefix, os.path.join(root, prefix)
        self.files: set[str] = set()
        self.folders: list[str] = []
        self.is_unlisted = False
        try:
            if not is_confined or is_within(root, self.path):
                entries = list(scan(self.path, only_readable=True))
                self.files = {name for name, has_entries in entries if not has_entries}
                self.folders = [name for name, has_entries in entries if has_entries]
        except Unlisted:
            self.is_unlisted = True
        except (PermissionError, DataError):
            raise
        except (OSError, ValueError):  # no such folder, or not a name that a folder can have
            pass

    @functools.cached_property
    def _by_stem(self) -> dict[str, list[str]]:
        images: dict[str, list[str]] = {}
        for name in self.files:
            stem, _, extension = name.rpartition(".")
            if stem and extension.lower() in KIND_OF_EXTENSION:
                images.setdefault(stem, []).append(name)
        return images

    @functools.cached_property
    def may_have_images(self) -> bool:
        return self.is_unlisted or any(map(is_media_name, self.files))

    def matches(self, name: str) -> list[str]:
        """Return the files that `name` may stand for, with or without its extension."""
        for spelling in _spellings(name):
            if spelling in self.files:
                return [spelling]
            if spelling in self._by_stem:
                return self._by_stem[spelling]
        # Without a listing, a name is taken on trust until it is read. Whether case matters is up to the file system.
        is_there = is_media_name(name) and (self.is_unlisted or (self.files and os.path.isfile(self.path + name)))
        return [name] if is_there else []


class ImageFinder:
    """Finds files by their names from `root`. If it `is_confined`, it finds none outside that folder."""

    def __init__(self, root: str, is_confined: bool = False) -> None:
        self.root, self._is_confined = root, is_confined
        self._folders: dict[str, _Folder] = {}

    @functools.cached_property
    def _tops(self) -> list[str]:
        """Where names start: at the root, or inside the one folder that an archive unpacks to."""
        wrapper = wrapper_in_archive(self.root)
        return ["", os.path.basename(wrapper) + "/"] if wrapper else [""]

    def _folder(self, prefix: str) -> _Folder:
        """Return the listing of the folder that names start with. Each is made once."""
        if prefix in self._folders:
            return self._folders[prefix]
        is_confined = self._is_confined or not os.path.isdir(self.root)
        # Lists are often written to be appended to a root, and so start with a slash.
        spellings = [""] if prefix == "/" else [*_spellings(prefix), prefix.lstrip("/")]
        for spelling in dict.fromkeys(top + spelling for top in self._tops for spelling in spellings):
            folder = self._folders[prefix] = _Folder(self.root, spelling, is_confined)
            if folder.files or folder.is_unlisted:
                break
        return folder

    @functools.cached_property
    def _usual_folders(self) -> list[_Folder]:
        """The folders in which collections of sound keep the files that their tables name without a folder."""
        top = self._folder("")
        prefixes = [f"{name}/" for name in _SOUND_FOLDERS if name in top.folders]
        if os.path.basename(self.root) in ("meta", "metadata"):
            prefixes.append("../audio/")
        return list(map(self._folder, prefixes))

    @functools.cached_property
    def _sound_folders(self) -> list[_Folder]:
        return [folder for folder in self._usual_folders if any(map(_is_recording, folder.files))]

    @functools.cached_property
    def _dealt_out(self) -> dict[str, list[str]]:
        """The path of each file by its name, if the files are dealt out among folders, as to folds or speakers."""
        for parent in (self._folder(""), *self._usual_folders):
            names = [name for name in parent.folders if not is_left_by_tools(name)]
            folders = (self._folder(f"{parent.prefix}{name}/") for name in names if not is_split_name(name))
            filled = list(itertools.takewhile(lambda folder: folder.may_have_images, folders))
            files = [(name, [inner.prefix + name]) for inner in filled for name in filter(is_media_name, inner.files)]
            if len(filled) == len(names) > 1 and len(dict(files)) == len(files):
                return dict(files)
        return {}

    def matches(self, name: str) -> list[str]:
        """Return the paths from `root` of the files that `name` may stand for."""
        cut = name.rfind("/") + 1
        folder, base = self._folder(name[:cut]), name[cut:]
        if base in folder.files:
            return [folder.prefix + base]
        files = folder.matches(base)
        if files or cut:
            return [folder.prefix + file for file in files]
        files = [inner.prefix + file for inner in self._sound_folders for file in inner.matches(base)]
        is_elsewhere = not (files or folder.may_have_images) and is_media_name(base)
        return self._dealt_out.get(base, []) if is_elsewhere else files

    def _has_as_written(self, name: str) -> bool:
        try:
            return any(map(is_media_name, self.matches(name)))
        except (PermissionError, Denied):
            return False

    @functools.cached_property
    def has_images_at_top(self) -> bool:
        """Whether a name without a folder could be that of an image."""
        try:
            return self._folder("").may_have_images or bool(self._sound_folders)
        except (PermissionError, Denied):
            return False

    def has(self, cell: str) -> bool:
        """Tell whether any cell at all names an image, if need be without the prefix of another machine."""
        name = cell.replace("\\", "/")
        if "/" not in name and not (self.has_images_at_top or is_media_name(name)):
            return False
        return "://" not in name[1:] and any(self._has_as_written(name[cut:]) for cut in [0, *_prefix_ends(name)])

    def _without_foreign_prefix(self, names: Sequence[str], locate: Callable[[int], str]) -> Sequence[str]:
        """Return absolute names that are not on this machine without the start that keeps them from being found."""
        first = next((row for row, name in enumerate(names) if name), None)
        if first is None or not _ABSOLUTE.match(names[first]) or any(map(self._has_as_written, names)):
            return names
        shared = shared_folder([name for name in names if name])
        counts = {cut: sum(self._has_as_written(name[cut:]) for name in names) for cut in _prefix_ends(shared)}
        cuts = [cut for cut, count in counts.items() if count == max(counts.values()) > 0]
        if len(cuts) > 1:
            raise DataError(
                f"{locate(first)}: {names[first]!r} is not on this machine, and could stand for any of "
                f"{listing(names[first][cut:] for cut in cuts)} under {self.root}. Pass a root= that holds only one."
            )
        return [name[cuts[0] :] for name in names] if cuts else names

    def files(self, names: Sequence[str], locate: Callable[[int], str]) -> list[str]:
        """Return the path from `root` of the file that each name stands for, or "" if it is missing."""
        files = []
        for row, matches in enumerate(map(self.matches, self._without_foreign_prefix(names, locate))):
            if len(matches) > 1:
                raise DataError(
                    f"{locate(row)}: {names[row]!r} could be any of {listing(sorted(matches))}. Write the extension "
                    "in each name, or remove the extra files."
                )
            files.append(matches[0] if matches else "")
        return files

    @property
    def is_unlisted(self) -> bool:
        """Whether a folder that was looked into lies on a server that gives no listings."""
        return any(folder.is_unlisted for folder in self._folders.values())

    def roots_with(self, names: Sequence[str]) -> list[str]:
        """Return the folders near the root under which all of a few `names` are found."""
        parent = os.path.dirname(self.root)
        roots, folders = [], [self.root, parent, os.path.join(parent, "images")]
        for folder in itertools.islice(folders, _MOST_FOLDERS_TRIED):
            with contextlib.suppress(OSError, ValueError, Unlisted):
                # A glance shows the images' extension, so that only the right folder is listed whole.
                entries = sorted(itertools.islice(scan(folder), _GLANCED_ENTRIES))
                if folder != parent:
                    inside = (name for name, has_entries in entries if has_entries and not is_left_by_tools(name))
                    folders += [os.path.join(folder, name) for name in inside]
                suffixes = {"", *(os.path.splitext(name)[1] for name, _ in entries if is_media_name(name))}
                has_first = any(is_file(os.path.join(folder, names[0].lstrip("/") + suffix)) for suffix in suffixes)
                if has_first and all(map(ImageFinder(folder).has, names)):
                    roots.append(folder)
        return roots


def root_of(home: str | None, root: object) -> str:
    """Return the folder that the option `root` names, from the working folder or else from the table's own, `home`."""
    home = home or os.getcwd()
    if root is None:
        return home
    if not isinstance(root, str | os.PathLike):
        raise TypeError(f"root must be the path of the folder that holds the images, not {root!r}.")
    path = os.path.expanduser(os.fspath(root))
    for start in (os.getcwd(), home):
        if is_folder(folder := joined(start, path)):
            return normalised(folder) if is_url(folder) else str(Path(folder))
    raise DataError(f"{absolute(path)}: no such folder. Pass the folder that holds the images as root=.")
