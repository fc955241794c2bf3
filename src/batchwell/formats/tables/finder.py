"""Finds the files that a table's cells name, and the column that names them."""

from __future__ import annotations

import contextlib
import functools
import itertools
import os
import re
import unicodedata
from collections.abc import Collection, Sequence
from pathlib import Path

import numpy as np

from batchwell._native.arrays import Rows
from batchwell.dataset.column import Column, Wrapper
from batchwell.dataset.doubts import Choice, ambiguous
from batchwell.dataset.memory import TextColumn
from batchwell.errors import DataError, listing
from batchwell.formats.api import Location
from batchwell.formats.layout.names import IMAGE_EXTENSIONS, is_image_name, list_folder, wrapper_in_archive
from batchwell.formats.tables.cells import Cells, CellTable, is_path_heading
from batchwell.io.context import ReadContext
from batchwell.io.paths import is_folder, is_within, scan
from batchwell.io.store import Unlisted
from batchwell.io.urls import absolute, is_url, joined, normalised

_EXAMPLES = 3
_MOST_FOLDERS_TRIED = 50
_SAMPLED_ROWS = 32
_LONGEST_PREFIX = 1024
_ABSOLUTE = re.compile("(?:[A-Za-z]:|~|file:)?/")


def _spellings(name: str) -> tuple[str, ...]:
    """Return the ways to code a name. macOS stores an accent apart from its letter, and most editors do not."""
    return name, unicodedata.normalize("NFC", name), unicodedata.normalize("NFD", name)


def _prefix_ends(name: str) -> list[int]:
    """Return each place where the prefix of another machine could end. Only an absolute name has one."""
    return [slash.end() for slash in re.finditer("/+", name[:_LONGEST_PREFIX])] if _ABSOLUTE.match(name) else []


class _FolderIndex:
    """This has the names of the files in one folder. Listing it once is far cheaper than a stat for each row."""

    def __init__(self, root: str, prefix: str, is_confined: bool) -> None:
        self.prefix = prefix
        self.path = os.path.join(root, prefix)
        self.files: set[str] = set()
        self.is_unlisted = False
        try:
            if not is_confined or is_within(root, self.path):
                self.files = {name for name, has_entries in scan(self.path, only_readable=True) if not has_entries}
        except Unlisted:
            self.is_unlisted = True
        except (PermissionError, DataError):
            raise
        except (OSError, ValueError):  # no such folder, or not a name that a folder can have
            pass

    @functools.cached_property
    def _by_stem(self) -> dict[str, str]:
        """This maps each stem to its image. A slash, which no name has, joins the images that share one."""
        found: dict[str, str] = {}
        for name in self.files:
            key, _, extension = name.rpartition(".")
            if key and extension.lower() in IMAGE_EXTENSIONS:
                found[key] = f"{found[key]}/{name}" if key in found else name
        return found

    def resembling(self, name: str) -> str | None:
        """Return a name or stem that differs from `name` only in case or leading zeros, if there is one."""
        loose = name.casefold().lstrip("0")
        return min(
            (other for other in (*self.files, *self._by_stem) if other.casefold().lstrip("0") == loose), default=None
        )

    def matches(self, name: str) -> list[str]:
        """Return the files that `name` may stand for, with or without its extension."""
        # A request for each row would be slow, so a name is taken on trust until its image is read.
        if self.is_unlisted:
            return [name] * is_image_name(name)
        for spelling in (name,) if name.isascii() else _spellings(name):
            if spelling in self.files:
                return [spelling]
            if spelling in self._by_stem:
                return self._by_stem[spelling].split("/")
        # Whether case matters is up to the file system.
        return [name] if self.files and os.path.isfile(self.path + name) else []


class ImageFinder:
    """A finder looks up the files that cells name, under `root`. If it `is_confined`, it finds none outside that."""

    def __init__(self, root: str, is_confined: bool = False) -> None:
        self.root, self._is_confined = root, is_confined or not os.path.isdir(root)
        self._folders: dict[str, _FolderIndex] = {}
        # Names may start inside the one folder that an archive unpacks to.
        wrapper = wrapper_in_archive(root)
        self._wrappers = [os.path.basename(wrapper) + "/"] if wrapper else []

    @classmethod
    def beside(cls, location: Location, root: object) -> ImageFinder:
        """Return the finder for the option `root`, which starts at the working folder or else beside the table."""
        home = str(location.path.parent) if location.path else os.getcwd()
        if root is None:
            return cls(home)
        if not isinstance(root, str | os.PathLike):
            raise TypeError(f"root must be the path of the folder that holds the images, not {root!r}.")
        given = os.path.expanduser(os.fspath(root))
        for start in (os.getcwd(), home):
            if is_folder(folder := joined(start, given)):
                return cls(normalised(folder) if is_url(folder) else str(Path(folder)))
        raise DataError(f"{absolute(given)}: no such folder. Pass the folder that holds the images as root=.")

    def _locate(self, name: str) -> tuple[_FolderIndex, str]:
        cut = name.rfind("/") + 1
        prefix = name[:cut]
        if prefix not in self._folders:
            # Lists are often written to be appended to a root, and so start with a slash.
            spellings = [""] if prefix == "/" else [*_spellings(prefix), prefix.lstrip("/")]
            for spelling in dict.fromkeys([*spellings, *(top + one for top in self._wrappers for one in spellings)]):
                self._folders[prefix] = _FolderIndex(self.root, spelling, self._is_confined)
                if self._folders[prefix].files or self._folders[prefix].is_unlisted:
                    break
        return self._folders[prefix], name[cut:]

    def _has_as_written(self, name: str) -> bool:
        with contextlib.suppress(PermissionError):
            folder, base = self._locate(name)
            return any(map(is_image_name, folder.matches(base)))
        return False

    def has(self, name: str) -> bool:
        """Tell whether `name`, which may be any cell at all, names an image, if need be without a foreign prefix."""
        name = name.replace("\\", "/")
        return self._has_as_written(name) or any(self._has_as_written(name[cut:]) for cut in _prefix_ends(name))

    def _fitting_cuts(self, names: Sequence[str]) -> list[int]:
        """Return the length of each prefix without which all the files exist, or else of the one that finds most."""
        if not _ABSOLUTE.match(names[0]) or any(map(self._has_as_written, names)):
            return []
        shared = os.path.commonprefix([name for name in names if name])  # noqa: RUF071 (it is cut at its slashes)
        counts = {cut: sum(self._has_as_written(name[cut:]) for name in names) for cut in _prefix_ends(shared)}
        complete = [cut for cut, count in counts.items() if count == len(names)]
        return complete or ([max(counts, key=counts.__getitem__)] if any(counts.values()) else [])

    def _without_prefix(self, cells: Cells) -> Sequence[str]:
        """Return the names without the prefix of the machine that wrote them, if they have one."""
        cuts, first = self._fitting_cuts(cells.values), cells.values[0]
        if len(cuts) > 1:
            files = [os.path.join(self.root, first[cut:]) for cut in cuts]
            roots = [os.path.join(self.root, first[cut : cuts[-1]]).rstrip("/") for cut in cuts]
            raise ambiguous(
                f"{cells.source}, {cells.line(0)}",
                f"{cells.shown(0)} is not on this machine, and could stand for any of {listing(files)}, as could the "
                "other names. Write the names from the root, or choose a root that holds only one set.",
                [
                    ({"root": root}, f"reads {file}")
                    for root, file in zip(roots, files, strict=True)
                    if len(ImageFinder(root)._fitting_cuts(cells.values)) == 1
                ],
            )
        return [name[cuts[0] :] for name in cells.values] if cuts else cells.values

    def path_of(self, name: str) -> str | None:
        """Return the path from `root` of the file that `name` stands for, if there is one."""
        folder, base = self._locate(name)
        return next((folder.prefix + found for found in folder.matches(base)), None)

    def resembling(self, name: str) -> bool:
        """Tell whether an image's name differs from `name` only in case or leading zeros."""
        with contextlib.suppress(PermissionError):
            folder, base = self._locate(name)
            alike = folder.resembling(base)
            return alike is not None and any(map(is_image_name, folder.matches(alike)))
        return False

    def files(self, cells: Cells) -> TextColumn:
        """Return the path from `root` of the file that each cell names."""
        files: list[str] = []
        missing: list[int] = []
        doubtful: list[int] = []
        names = self._without_prefix(cells)
        for row, name in enumerate(names):
            folder, base = self._locate(name)
            found = folder.matches(base)
            if len(found) == 1:
                files.append(folder.prefix + found[0])
            else:
                (doubtful if found else missing).append(row)
        if missing:
            advice, choices = self._advice(names[missing[0]], cells.values)
            raise ambiguous(
                cells.source,
                f"{len(missing):,} of {len(names):,} images are missing under {self.root} "
                f"(first: {_examples(cells, missing)}). {advice}",
                choices,
            )
        if doubtful:
            folder, base = self._locate(names[doubtful[0]])
            raise DataError(
                f"{cells.source}: {len(doubtful):,} of {len(cells.values):,} names are ambiguous under {self.root} "
                f"(first: {_examples(cells, doubtful)}). The first fits {listing(sorted(folder.matches(base)))}. "
                "Write the extension in each name, or remove the extra files."
            )
        return TextColumn(files)

    def _advice(self, name: str, names: Sequence[str]) -> tuple[str, list[Choice]]:
        """Say what to do about the missing `name`, which is one of `names`."""
        if not name:
            return "Fill in the name, or remove the row.", []
        folder, base = self._locate(name)
        if folder.is_unlisted:
            return "The folder cannot be listed, so each name needs its extension.", []
        if alike := folder.resembling(base):
            return (
                f"There is {alike!r}: correct the names, whose case and leading zeros matter. "
                "Spreadsheets and pandas drop zeros unless the column is read as text."
            ), []
        if roots := self.roots_with(names):
            return f"They are in another folder: pass root={roots[0]!r}.", root_choices(roots)
        if roots := self.roots_with([name]):
            return f"The first is in {roots[0]}, but not all are. Write each name's folder before it.", []
        return "Pass root= if they are elsewhere, or remove their rows.", []

    def roots_with(self, names: Sequence[str]) -> list[str]:
        """Return the nearby folders under which all of `names` are found."""
        return [root for root in dict.fromkeys(self._nearby_folders()) if all(map(ImageFinder(root).has, names))]

    def _nearby_folders(self) -> list[str]:
        """Return the root's own folders, nearest first, and then its parent and a folder of images beside it."""
        found = [self.root]
        for path in itertools.islice(found, _MOST_FOLDERS_TRIED):
            with contextlib.suppress(OSError, Unlisted):
                found += [os.path.join(path, name) for name in sorted(list_folder(path).folders)]
        parent = os.path.dirname(self.root)
        return [*found[1:_MOST_FOLDERS_TRIED], parent, os.path.join(parent, "images")]


def root_choices(roots: list[str]) -> list[Choice]:
    """Return the choices that open a table with each of `roots`."""
    return [({"root": root}, "has the images") for root in roots]


def _examples(cells: Cells, rows: list[int]) -> str:
    return "; ".join(f"{cells.shown(row)}, {cells.line(row)}" for row in rows[:_EXAMPLES])


def sample_of(cells: Cells) -> list[str]:
    """Return a few cells from all over a column, without the blank ones."""
    return [text for text in cells.values[:: max(1, len(cells.values) // _SAMPLED_ROWS)] if text]


def image_columns(table: CellTable, finder: ImageFinder, excluded: Collection[str] = ()) -> tuple[list[str], list[str]]:
    """Return the likeliest of the columns in which images are found, and the columns that only seem to name some."""
    samples = {name: sample_of(cells) for name, cells in table.columns.items() if name not in excluded}
    with_extension = [name for name, texts in samples.items() if any(map(is_image_name, texts))]
    usual = [name for name in samples if is_path_heading(name)]
    found = [name for name, texts in samples.items() if any(map(finder.has, texts))]
    # The labels 0 and 1 are not the images 0.png and 1.png, however many of the real ones are missing.
    named = [name for name in found if not (with_extension or usual) or not all(map(str.isdigit, samples[name]))]
    likeliest = [name for name in found if name in with_extension] or [name for name in found if name in usual] or named
    return likeliest, with_extension + usual


def find_path_column(table: CellTable, finder: ImageFinder, excluded: Collection[str]) -> str:
    """Return the one column that names the images."""
    found, seeming = image_columns(table, finder, excluded)
    if len(found) > 1:
        choices = " or ".join(f"path_column={name!r}" for name in found[:4])
        raise ambiguous(
            table.source,
            f"the columns {listing(found)} all name images. Choose with {choices}.",
            [({"path_column": name}, f"reads {table.columns[name].shown(0)} first") for name in found],
        )
    if not found and not seeming:
        first = next(iter(table.columns.values()))
        raise ambiguous(
            table.source,
            f"none of the columns {listing(table.columns)} names images under {finder.root}: "
            f"{first.shown(0)} on {first.line(0)}, for one, is missing there. If this is a label table, pass the "
            "images' folder as root=, and their column as path_column=.",
            root_choices(finder.roots_with(first.values)),
        )
    return (found or seeming)[0]


class StemColumn(Wrapper):
    """This gives the stems of a column of paths. Only `zip` reads them, so they are worked out when they are read."""

    def __init__(self, paths: Column) -> None:
        super().__init__(paths, paths.field)

    def read_rows(self, rows: Rows, context: ReadContext) -> list[str]:
        paths = list(map(str, self.base.read_rows(np.arange(len(self)), context)))
        paths = [path.rpartition(".")[0] if is_image_name(path) else path for path in paths]
        stems = [path[path.rfind("/") + 1 :] for path in paths]
        # As in a folder of images, stems that repeat keep their folders.
        if len(set(stems)) < len(set(paths)):
            cut = os.path.commonprefix(paths).rfind("/") + 1  # noqa: RUF071 (it is cut at a slash)
            stems = [path[cut:] for path in paths]
        return [stems[row] for row in rows.tolist()]
