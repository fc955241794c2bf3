"""Makes the fields and splits of a table or list: it applies the options, and finds the files that the cells name."""

from __future__ import annotations

import contextlib
import functools
import itertools
import os
import unicodedata
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TypeAlias

import numpy as np

from batchwell.dataset.column import Column
from batchwell.dataset.memory import TextColumn
from batchwell.dataset.table import Source, Table
from batchwell.errors import DataError, listing
from batchwell.formats.shared.format import LabelOptions, Location, Request, option
from batchwell.formats.shared.images import image_files
from batchwell.formats.shared.labels import Classes, column_named, parse_classes
from batchwell.formats.shared.names import IMAGE_EXTENSIONS, is_image_name, list_folder
from batchwell.formats.tables.cells import (
    Cells,
    CellTable,
    NumberReader,
    flag_column,
    is_numeric,
    is_path_heading,
    tag_column,
)

_EXAMPLES = 3
_MOST_FOLDERS_TRIED = 50
_SAMPLED_ROWS = 32
_LABEL_HEADINGS = frozenset({"label", "labels", "class", "target", "category"})

# This makes a field of a column that is not text, tags or files.
_LabelReader: TypeAlias = Callable[[Cells, Classes | None, NumberReader], Column]


@dataclass(frozen=True)
class ListOptions(LabelOptions):
    """These are the options of list files, which label tables share."""

    root: str | os.PathLike[str] | None = option("Tables and lists: the folder of the images.", metavar="FOLDER")
    path_column: str | None = option("Tables: the column that names the images.", metavar="NAME")
    split_column: str | None = option("Tables: the column that names each row's split.", metavar="NAME")
    text: str | Sequence[str] | None = option("Tables: columns to leave as text.", metavar="NAMES")
    multilabel: str | Sequence[str] | Mapping[str, str | Sequence[str]] | None = option(
        "Tables: columns of tags.", metavar="NAMES"
    )
    decimal: str | None = option("Tables: the decimal mark.", metavar="MARK")


def _spellings(name: str) -> tuple[str, ...]:
    """Return the ways to code a name. macOS stores an accent apart from its letter, and most editors do not."""
    return name, unicodedata.normalize("NFC", name), unicodedata.normalize("NFD", name)


class _FolderIndex:
    """This has the names of the files in one folder. Listing it once is far cheaper than a stat for each row."""

    def __init__(self, root: str, prefix: str) -> None:
        self.prefix = prefix
        self.path = os.path.join(root, prefix)
        self.files: set[str] = set()
        try:
            # The store's listing takes longer, and does not tell a regular file from a pipe or a broken link.
            with os.scandir(self.path) as entries:
                self.files = {e.name for e in entries if (os.path.isfile(e) if e.is_symlink() else e.is_file())}
        except PermissionError:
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
        for spelling in (name,) if name.isascii() else _spellings(name):
            if spelling in self.files:
                return [spelling]
            if spelling in self._by_stem:
                return self._by_stem[spelling].split("/")
        # Whether case matters is up to the file system.
        return [name] if self.files and os.path.isfile(self.path + name) else []


class ImageFinder:
    """A finder looks up the files that cells name, under `root`."""

    def __init__(self, root: str) -> None:
        self.root = root
        self._folders: dict[str, _FolderIndex] = {}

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
            if os.path.isdir(os.path.join(start, given)):
                return cls(str(Path(start, given)))
        raise DataError(f"{os.path.abspath(given)}: no such folder. Pass the folder that holds the images as root=.")

    def _locate(self, name: str) -> tuple[_FolderIndex, str]:
        cut = name.rfind("/") + 1
        prefix = name[:cut]
        if prefix not in self._folders:
            # Lists are often written to be appended to a root, and so start with a slash.
            for spelling in dict.fromkeys([""] if prefix == "/" else (*_spellings(prefix), prefix.lstrip("/"))):
                self._folders[prefix] = _FolderIndex(self.root, spelling)
                if self._folders[prefix].files:
                    break
        return self._folders[prefix], name[cut:]

    def has(self, name: str) -> bool:
        """Tell whether `name`, which may be any cell at all, names an image."""
        with contextlib.suppress(PermissionError):
            folder, base = self._locate(name.replace("\\", "/"))
            return any(map(is_image_name, folder.matches(base)))
        return False

    def files(self, cells: Cells) -> TextColumn:
        """Return the path from `root` of the file that each cell names."""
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
        """Return the root's own folders, nearest first, and then its parent and a folder of images beside it."""
        found = [self.root]
        for path in itertools.islice(found, _MOST_FOLDERS_TRIED):
            with contextlib.suppress(OSError):
                found += [os.path.join(path, name) for name in sorted(list_folder(path).folders)]
        parent = os.path.dirname(self.root)
        return [*found[1:_MOST_FOLDERS_TRIED], parent, os.path.join(parent, "images")]


def _examples(cells: Cells, rows: list[int]) -> str:
    return "; ".join(f"{cells.shown(row)}, {cells.line(row)}" for row in rows[:_EXAMPLES])


def _sample(cells: Cells) -> list[str]:
    return [text for text in cells.values[:: max(1, len(cells.values) // _SAMPLED_ROWS)] if text]


def image_columns(table: CellTable, finder: ImageFinder, excluded: Collection[str] = ()) -> tuple[list[str], list[str]]:
    """Return the likeliest of the columns in which images are found, and the columns that only seem to name some."""
    samples = {name: _sample(cells) for name, cells in table.columns.items() if name not in excluded}
    with_extension = [name for name, texts in samples.items() if any(map(is_image_name, texts))]
    usual = [name for name in samples if is_path_heading(name)]
    found = [name for name, texts in samples.items() if any(map(finder.has, texts))]
    # The labels 0 and 1 are not the images 0.png and 1.png, however many of the real ones are missing.
    named = [name for name in found if not (with_extension or usual) or not all(map(str.isdigit, samples[name]))]
    likeliest = [name for name in found if name in with_extension] or [name for name in found if name in usual] or named
    return likeliest, with_extension + usual


def _find_path_column(table: CellTable, finder: ImageFinder, excluded: Collection[str]) -> str:
    found, seeming = image_columns(table, finder, excluded)
    if len(found) > 1:
        choices = " or ".join(f"path_column={name!r}" for name in found[:4])
        raise DataError(f"{table.source}: the columns {listing(found)} all name images. Choose with {choices}.")
    if not found and not seeming:
        first = next(iter(table.columns.values()))
        raise DataError(
            f"{table.source}: none of the columns {listing(table.columns)} names images under {finder.root}: "
            f"{first.shown(0)} on {first.line(0)}, for one, is missing there. If this is a label table, pass the "
            "images' folder as root=, and their column as path_column=."
        )
    return (found or seeming)[0]


class _ColumnRoles:
    """This says what each column is to become, by the options, which it checks against the table."""

    def __init__(self, table: CellTable, request: Request[ListOptions]) -> None:
        self._table, self._request = table, request
        options = request.options
        self.path_column = self._one(options.path_column, "path_column")
        self.split_column = self._one(options.split_column, "split_column")
        self.text = self._several(options.text, "text")
        self.tags: list[str] = []
        self.flags: dict[str, list[str]] = {}
        multilabel = options.multilabel
        if isinstance(multilabel, Mapping):
            self.flags = {name: self._several(columns, "multilabel") for name, columns in multilabel.items()}
        else:
            self.tags = self._several(multilabel, "multilabel")
        # These are further columns of files, such as masks.
        self.files = [name for name in request.kinds if name in table.columns and name != "image"]
        for name, columns in self.flags.items():
            if not isinstance(name, str) or not columns or len(set(columns)) < len(columns):
                raise ValueError(f"multilabel must map a new name to different columns, not {name!r} to {columns!r}.")
            if name in table.columns or name == "image":
                raise ValueError(
                    f"{table.source}: there is already a field {name!r}. Choose a new name in multilabel=."
                )
        if both := [name for name in self.tags if name in self.text or name == self.path_column]:
            raise ValueError(f"The column {both[0]!r} cannot be both text and tags. Leave it out of one option.")

    def _one(self, name: object, option: str) -> str | None:
        return None if name is None else column_named(name, option, self._table.columns, self._table.source)

    def _several(self, names: object, option: str) -> list[str]:
        if names is None:
            return []
        listed = names if isinstance(names, Iterable) and not isinstance(names, str) else [names]
        return [column_named(name, option, self._table.columns, self._table.source) for name in listed]

    def classes(self, path_column: str) -> dict[str, Classes]:
        """Return the classes that were given, by column."""
        given = self._request.options.classes
        if given is None:
            return {}
        labels = [name for name in self._table.columns if name not in (path_column, *self.text, *self.files)]
        if isinstance(given, Mapping):
            source = self._table.source
            return {column_named(name, "classes", labels, source): parse_classes(one) for name, one in given.items()}
        classes = parse_classes(given)
        wanted = [name for name in labels if name != self.split_column and self._request.wants(name)]
        if not wanted:
            return {}  # an unlabelled test table, opened like the training one
        for candidates in (
            self.tags or wanted,
            [name for name in wanted if name.lower() in _LABEL_HEADINGS and self._fits(name, classes)],
            [name for name in wanted if self._fits(name, classes)],
            [name for name in wanted if name.lower() in _LABEL_HEADINGS],
        ):
            if len(candidates) == 1:
                return {candidates[0]: classes}
        raise DataError(
            f"{self._table.source}: classes= could be meant for any of {listing(self.tags or wanted)}. "
            f"Say which, as in classes={{{(self.tags or wanted)[0]!r}: ...}}."
        )

    def _fits(self, name: str, classes: Classes) -> bool:
        """Tell whether the column holds the same sort of thing as `classes`: numbers or names."""
        cells = self._table.columns[name]
        return is_numeric(cells) == all(map(str.isdigit, classes)) and any(cells.distinct)


def _with_slashes(cells: Cells) -> Cells:
    return cells.with_values([text.replace("\\", "/") for text in cells.values])


def _splits(whole: Table, cells: Cells) -> dict[str, Table]:
    if "" in cells.distinct:
        raise cells.error("", "names no split. Fill it in, or remove the row.")
    codes = cells.codes()
    rows = np.split(np.argsort(codes, kind="stable"), np.cumsum(np.bincount(codes))[:-1])
    return {name: whole.take(some) for name, some in zip(cells.distinct, rows, strict=True)}


def describe_cells(
    table: CellTable, finder: ImageFinder, request: Request[ListOptions], format_name: str, read_labels: _LabelReader
) -> Source:
    """Return the images that a table names, with a field for each of its columns that is asked for."""
    roles = _ColumnRoles(table, request)
    numbers = NumberReader(table, request.options.decimal)
    path_column = roles.path_column
    if path_column is None:
        others = {*roles.files, *roles.tags, roles.split_column or ""}
        path_column = _find_path_column(table, finder, others)
    classes = roles.classes(path_column)
    paths = _with_slashes(table.columns[path_column])

    def field(name: str, cells: Cells) -> Column:
        if name == path_column:
            return TextColumn(paths.values)
        if name in roles.files:
            return image_files(finder.root, finder.files(_with_slashes(cells)), request, name)
        if name in roles.text:
            return TextColumn(cells.values)
        if name in roles.tags:
            return tag_column(cells, classes.get(name))
        return read_labels(cells, classes.get(name), numbers)

    names = {name: "path" if name == path_column == "image" else name for name in table.columns}
    offered = ["image", *names.values(), *roles.flags]
    clashes = [name for name in ("image", "path") if offered.count(name) > 1]
    if clashes:
        raise DataError(
            f"{table.source}: the column {clashes[0]!r} has the name of a field that is made from the images' column, "
            f"{path_column!r}. Rename it, or pass path_column={clashes[0]!r} if it names the images."
        )
    # A name in fields= that is not here is reported with all the choices, so they must all be made.
    everything = request.fields is None or not set(request.fields) <= set(offered)
    columns = {}
    if everything or request.wants("image"):
        columns["image"] = image_files(finder.root, finder.files(paths), request, "image")
    for name, cells in table.columns.items():
        if everything or request.wants(names[name]):
            columns[names[name]] = field(name, cells)
    for name, members in roles.flags.items():
        columns[name] = flag_column([table.columns[member] for member in members])
    if roles.split_column is None:
        return Source(table.source, format_name, Table(columns))
    return Source(table.source, format_name, splits=_splits(Table(columns), table.columns[roles.split_column]))
