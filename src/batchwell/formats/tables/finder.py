"""Finds the files that a table or list names. It lists each folder once, which is far cheaper than a stat a row."""

from __future__ import annotations

import contextlib
import functools
import itertools
import os
import unicodedata
from pathlib import Path
from typing import Any

from batchwell.dataset.memory import TextColumn
from batchwell.errors import DataError, listing
from batchwell.formats.shared.cells import Cells
from batchwell.formats.shared.file_names import EXTENSIONS, is_image_name, list_folder

_EXAMPLES = 3
_MOST_FOLDERS_TRIED = 50


def _spellings(name: str) -> tuple[str, ...]:
    """macOS stores an accent apart from its letter, and most editors do not."""
    return name, unicodedata.normalize("NFC", name), unicodedata.normalize("NFD", name)


class _Folder:
    def __init__(self, root: str, prefix: str) -> None:
        self.prefix = prefix
        self.path = os.path.join(root, prefix)
        self.files: set[str] = set()
        try:
            with os.scandir(self.path) as entries:
                self.files = {e.name for e in entries if (os.path.isfile(e) if e.is_symlink() else e.is_file())}
        except PermissionError:
            raise
        except (OSError, ValueError):  # no such folder, or not a name that a folder can have
            pass

    @functools.cached_property
    def _by_stem(self) -> dict[str, str]:
        """The image with each stem. A slash, which no name has, joins those that share one."""
        found: dict[str, str] = {}
        for name in self.files:
            key, _, extension = name.rpartition(".")
            if key and extension.lower() in EXTENSIONS:
                found[key] = f"{found[key]}/{name}" if key in found else name
        return found

    def resembling(self, name: str) -> str | None:
        """A name or stem that differs from `name` only in case or leading zeros."""
        loose = name.casefold().lstrip("0")
        return min(
            (other for other in (*self.files, *self._by_stem) if other.casefold().lstrip("0") == loose), default=None
        )

    def matches(self, name: str) -> list[str]:
        for spelling in (name,) if name.isascii() else _spellings(name):
            if spelling in self.files:
                return [spelling]
            if spelling in self._by_stem:
                return self._by_stem[spelling].split("/")
        # Whether case matters is up to the file system.
        return [name] if self.files and os.path.isfile(self.path + name) else []


class ImageFinder:
    """Looks names up under `root`."""

    def __init__(self, root: str) -> None:
        self.root = root
        self._folders: dict[str, _Folder] = {}

    @classmethod
    def beside(cls, source: object, root: Any) -> ImageFinder:
        """From the option `root`. A relative one starts at the working folder, or failing that beside the table."""
        home = str(source.parent) if isinstance(source, Path) else os.getcwd()
        if root is None:
            return cls(home)
        if not isinstance(root, str | os.PathLike):
            raise TypeError(f"root must be the path of the folder that holds the images, not {root!r}.")
        given = os.path.expanduser(os.fspath(root))
        for start in (os.getcwd(), home):
            if os.path.isdir(os.path.join(start, given)):
                return cls(str(Path(start, given)))
        raise DataError(f"{os.path.abspath(given)}: no such folder. Pass the folder that holds the images as root=.")

    def _locate(self, name: str) -> tuple[_Folder, str]:
        cut = name.rfind("/") + 1
        prefix = name[:cut]
        if prefix not in self._folders:
            # Lists are often written to be appended to a root, and so start with a slash.
            for spelling in dict.fromkeys([""] if prefix == "/" else (*_spellings(prefix), prefix.lstrip("/"))):
                self._folders[prefix] = _Folder(self.root, spelling)
                if self._folders[prefix].files:
                    break
        return self._folders[prefix], name[cut:]

    def has(self, name: str) -> bool:
        """Whether `name` names an image. It may be any cell at all."""
        with contextlib.suppress(PermissionError):
            folder, base = self._locate(name.replace("\\", "/"))
            return any(map(is_image_name, folder.matches(base)))
        return False

    def files(self, cells: Cells) -> TextColumn:
        """The file that each cell names, from `root`."""
        files: list[str] = []
        missing: list[int] = []
        doubtful: list[int] = []
        for row, name in enumerate(cells.values):
            folder, base = self._locate(name)
            found = folder.matches(base)
            if len(found) == 1:
                files.append(folder.prefix + found[0])
            else:
                (doubtful if found else missing).append(row)
        if missing:
            raise DataError(
                f"{cells.source}: {len(missing):,} of {len(cells.values):,} images are missing under {self.root} "
                f"(first: {_examples(cells, missing)}). {self._advice(cells.values[missing[0]])}"
            )
        if doubtful:
            folder, base = self._locate(cells.values[doubtful[0]])
            raise DataError(
                f"{cells.source}: {len(doubtful):,} of {len(cells.values):,} names are ambiguous under {self.root} "
                f"(first: {_examples(cells, doubtful)}). The first fits {listing(sorted(folder.matches(base)))}. "
                "Write the extension in each name, or remove the extra files."
            )
        return TextColumn(files)

    def _advice(self, name: str) -> str:
        if not name:
            return "Fill in the name, or remove the row."
        folder, base = self._locate(name)
        if alike := folder.resembling(base):
            return (
                f"There is {alike!r}: correct the names, whose case and leading zeros matter. "
                "Spreadsheets and pandas drop zeros unless the column is read as text."
            )
        for root in self._nearby_folders():
            if ImageFinder(root).has(name):
                return f"The first is in another folder: pass root={root!r}."
        return "Pass root= if they are elsewhere, or remove their rows."

    def _nearby_folders(self) -> list[str]:
        """The root's own folders, nearest first, then its parent and a folder of images beside it."""
        found = [self.root]
        for path in itertools.islice(found, _MOST_FOLDERS_TRIED):
            with contextlib.suppress(OSError):
                found += [os.path.join(path, name) for name in sorted(list_folder(path).folders)]
        parent = os.path.dirname(self.root)
        return [*found[1:_MOST_FOLDERS_TRIED], parent, os.path.join(parent, "images")]


def _examples(cells: Cells, rows: list[int]) -> str:
    return "; ".join(f"{cells.shown(row)}, {cells.line(row)}" for row in rows[:_EXAMPLES])
