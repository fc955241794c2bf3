"""Makes the fields and splits of a table or list, by its options."""

from __future__ import annotations

import dataclasses
import os
import re
from collections.abc import Callable, Iterable, Mapping, Sequence, Set
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np

from batchwell.dataset.column import Column
from batchwell.dataset.doubts import Ambiguous, Choice, ambiguous, offer
from batchwell.dataset.memory import TextColumn
from batchwell.dataset.table import Source, Table
from batchwell.errors import DataError, listing
from batchwell.formats.api import LabelOptions, Request, option
from batchwell.formats.columns.images import image_files
from batchwell.formats.columns.labels import (
    LABEL_HEADINGS,
    Classes,
    class_name,
    column_named,
    columns_named,
    parse_classes,
)
from batchwell.formats.layout.names import is_image_name
from batchwell.formats.tables.cells import (
    Cells,
    CellTable,
    NumberReader,
    flag_column,
    is_numeric,
    label_column,
    table_labels,
    tag_column,
)
from batchwell.formats.tables.finder import ImageFinder, StemColumn, find_path_column, image_columns, sample_of
from batchwell.formats.tables.header import name_first_column
from batchwell.formats.tables.label_review import LabelReview, classes_choice

_MOST_CLASSES_OFFERED = 20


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
    encoding: str | None = option("Tables and lists: the text's encoding, such as cp1251.", metavar="NAME")
    separator: str | None = option("Tables and lists: the character between cells.", metavar="MARK")
    header: int | bool | Sequence[str] | None = option(
        "Tables and lists: the header's line from 1, false if there is none, or names for the columns.", metavar="LINE"
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.encoding is not None:
            try:
                "a".encode(self.encoding)
            except (LookupError, TypeError):
                raise ValueError(
                    f"encoding must name one, such as 'utf-8' or 'cp1251', not {self.encoding!r}."
                ) from None
        if self.separator == "\\t":  # as a shell passes it
            object.__setattr__(self, "separator", "\t")
        if self.separator is not None and not (
            isinstance(self.separator, str) and re.fullmatch(r'[^"\r\n\0]', self.separator)
        ):
            raise ValueError(f"separator must be one character, such as ';' or ' ' for spaces, not {self.separator!r}.")
        object.__setattr__(self, "header", _parse_header(self.header))


def _parse_header(header: object) -> int | list[str] | None:
    if header is None or header is False:
        return header
    if isinstance(header, int | np.integer) and header is not True and header > 0:
        return int(header)
    names = list(header) if isinstance(header, Iterable) and not isinstance(header, str | Mapping | Set) else []
    if not names or not all(isinstance(name, str) and name for name in names):
        raise ValueError(
            "header must be a line's number (header=1 is the first), False if there is no header, or a list of names "
            f"for the columns of a file that has none, not {header!r}."
        )
    return names


def with_choices(error: DataError, choices: Sequence[Choice]) -> Ambiguous:
    """Return the same error, with a line to paste for each choice."""
    return Ambiguous(offer(str(error), choices), [arguments for arguments, _ in choices], str(error))


def _works(function: Callable[..., object], *arguments: object) -> bool:
    try:
        function(*arguments)
    except DataError:
        return False
    return True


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
        self.kinds = request.kinds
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
        return columns_named(names, option, self._table.columns, self._table.source)

    def classes(self, path_column: str | None) -> dict[str, Classes]:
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
            [name for name in wanted if name.lower() in LABEL_HEADINGS and self._fits(name, classes)],
            [name for name in wanted if self._fits(name, classes)],
            [name for name in wanted if name.lower() in LABEL_HEADINGS],
        ):
            if len(candidates) == 1:
                return {candidates[0]: classes}
        raise ambiguous(
            self._table.source,
            f"classes= could be meant for any of {listing(self.tags or wanted)}. "
            f"Say which, as in classes={{{(self.tags or wanted)[0]!r}: ...}}.",
            [
                (classes_choice({name: classes}), f"for {name!r}")
                for name in self.tags or wanted
                if _works(tag_column, self._table.columns[name], classes)
                or _works(label_column, self._table.columns[name], None, classes)
            ],
        )

    def _fits(self, name: str, classes: Classes) -> bool:
        """Tell whether the column holds the same sort of thing as `classes`: numbers or names."""
        cells = self._table.columns[name]
        return is_numeric(cells) == all(map(str.isdigit, classes)) and any(cells.distinct)


def _ways_round(
    table: CellTable, name: str, roles: _ColumnRoles, classes: Mapping[str, Classes], read_labels: _LabelReader
) -> list[Choice]:
    """Return the arguments with which a column that was refused does open. They keep what the user gave for others."""
    cells, choices = table.columns[name], []
    if name in classes:
        try:
            own = tag_column(cells, None) if name in roles.tags else label_column(cells, None, None)
        except DataError:
            return []
        given = set(map(class_name, classes[name]))
        places = map(str, range(own.field.shape[0] or 0)) if own.field.shape else ()
        more = [one for one in own.field.classes or places if one not in given]
        if 0 < len(more) <= _MOST_CLASSES_OFFERED:
            choices.append((classes_choice({**classes, name: (*classes[name], *more)}), "adds what is missing"))
        others = {other: some for other, some in classes.items() if other != name}
        return [*choices, (classes_choice(others), f"finds the classes of {name!r} from its cells")]
    if name in roles.tags:
        tags = [other for other in roles.tags if other != name]
        return [({"multilabel": tags or None, "text": [*roles.text, name]}, "keeps it as written")]
    for mark, word in ((",", "comma"), (".", "point")):
        if _works(read_labels, cells, None, NumberReader(table, mark)):
            choices.append(({"decimal": mark}, f"the {word} starts the decimals"))
    if all(map(is_image_name, cells.distinct)):
        choices += [
            ({"kinds": {**roles.kinds, name: kind}}, f"reads each as {kind} pixels") for kind in ("mask", "image")
        ]
    elif not roles.flags and any(len(text.split()) > 1 for text in cells.distinct) and _works(tag_column, cells, None):
        choices.append(({"multilabel": [*roles.tags, name]}, "reads each word as a tag"))
    return [*choices, ({"text": [*roles.text, name]}, "keeps it as written")]


def _with_slashes(cells: Cells) -> Cells:
    return cells.with_values([text.replace("\\", "/") for text in cells.values])


def _splits(whole: Table, cells: Cells) -> dict[str, Table]:
    if "" in cells.distinct:
        raise cells.error("", "names no split. Fill it in, or remove the row.")
    codes = cells.codes()
    rows = np.split(np.argsort(codes, kind="stable"), np.cumsum(np.bincount(codes))[:-1])
    return {name: whole.take(some) for name, some in zip(cells.distinct, rows, strict=True)}


def _with_stems(table: Table) -> Table:
    """Turn the paths that `table` has for its stems into stems. Whether they repeat is judged within each split."""
    return table if table.stems is None else dataclasses.replace(table, stems=StemColumn(table.stems))


def _images(
    table: CellTable,
    paths: Cells,
    finder: ImageFinder,
    request: Request[ListOptions],
    text: list[str],
    may_be_plain: bool,
) -> Column:
    """Return the images at `paths`. If none is anywhere near, the error also offers the table without them."""
    try:
        return image_files(finder.root, finder.files(paths), request, "image")
    except Ambiguous as error:
        options = request.options
        is_meant = error.choices or options.root or options.path_column or request.fields or request.kinds
        if is_meant or not may_be_plain or any(map(finder.has, sample_of(paths))):
            raise
        seeming = dict.fromkeys([*text, *image_columns(table, finder)[1]])
        raise with_choices(error, [({"text": list(seeming)}, "reads the table without images")]) from None


def describe_cells(
    table: CellTable,
    finder: ImageFinder | None,
    request: Request[ListOptions],
    format_name: str,
    read_labels: _LabelReader,
) -> Source:
    """Return a field for each column that is asked for and, with a `finder`, the images that the table names."""
    roles = _ColumnRoles(table, request)
    numbers = NumberReader(table, request.options.decimal)
    path_column = roles.path_column
    if finder and path_column is None:
        others = {*roles.files, *roles.tags, roles.split_column or ""}
        path_column = find_path_column(table, finder, others)
    classes = roles.classes(path_column)
    paths = None if path_column is None else _with_slashes(table.columns[path_column])
    path_text = None if paths is None else TextColumn(paths.values)

    def field(name: str, cells: Cells) -> Column:
        if name == path_column and path_text is not None:
            return path_text
        if name in roles.files and finder:
            return image_files(finder.root, finder.files(_with_slashes(cells)), request, name)
        if name in roles.text:
            return TextColumn(cells.values)
        try:
            if name in roles.tags:
                return tag_column(cells, classes.get(name))
            return read_labels(cells, classes.get(name), numbers)
        except Ambiguous:
            raise
        except DataError as error:
            raise with_choices(error, _ways_round(table, name, roles, classes, read_labels)) from None

    names = {name: "path" if name == path_column == "image" else name for name in table.columns}
    offered = [*["image"] * bool(finder), *names.values(), *roles.flags]
    clashes = [name for name in ("image", "path") if offered.count(name) > 1]
    if clashes and finder:
        usable = "path" not in table.columns and finder.has(table.columns["image"].values[0])
        raise ambiguous(
            table.source,
            f"the column {clashes[0]!r} has the name of a field that is made from the images' column, "
            f"{path_column!r}. Rename it.",
            [({"path_column": "image"}, "reads the images that it names")] if usable else [],
        )
    # A name in fields= that is not here is reported with all the choices, so they must all be made.
    everything = request.fields is None or not set(request.fields) <= set(offered)
    columns: dict[str, Column] = {}
    if finder and paths and (everything or request.wants("image")):
        is_table = format_name == "table"
        columns["image"] = _images(table, paths, finder, request, roles.text, is_table)
    for name, cells in table.columns.items():
        if everything or request.wants(names[name]):
            columns[names[name]] = field(name, cells)
    for name, members in roles.flags.items():
        columns[name] = flag_column([table.columns[member] for member in members])
    review = LabelReview(table, roles.text, classes)
    columns |= review.findings_with_nan(columns)
    doubts = (*table.doubts, *review.doubts(columns))
    whole = Table(columns, stems=path_text)
    if roles.split_column is None:
        return Source(table.source, format_name, _with_stems(whole), doubts=doubts)
    splits = {name: _with_stems(some) for name, some in _splits(whole, table.columns[roles.split_column]).items()}
    return Source(table.source, format_name, splits=splits, doubts=doubts)


def describe_table(
    table: CellTable, finder: ImageFinder, request: Request[ListOptions], read_labels: _LabelReader = table_labels
) -> Source:
    """Return the images that a table with a header names, with its columns."""
    return describe_cells(name_first_column(table, finder, request.fields), finder, request, "table", read_labels)
