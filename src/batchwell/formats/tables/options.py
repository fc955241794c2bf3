"""The options of tables and lists, checked against the columns that they name."""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from batchwell.errors import DataError, listing
from batchwell.formats.shared.cells import Sheet
from batchwell.formats.shared.format import LabelOptions, Request, option
from batchwell.formats.shared.labels import Classes, check_name, parse_classes
from batchwell.formats.shared.numbers import is_numeric

_LABEL_HEADINGS = frozenset({"label", "labels", "class", "target", "category"})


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


class TableOptions:
    """What each column is to become."""

    def __init__(self, sheet: Sheet, request: Request) -> None:
        self._sheet, self._request = sheet, request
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
        # Further columns of files, such as masks.
        self.files = [name for name in request.kinds if name in sheet.columns and name != "image"]
        for name, columns in self.flags.items():
            if not isinstance(name, str) or not columns or len(set(columns)) < len(columns):
                raise ValueError(f"multilabel must map a new name to different columns, not {name!r} to {columns!r}.")
            if name in sheet.columns or name == "image":
                raise ValueError(
                    f"{sheet.source}: there is already a field {name!r}. Choose a new name in multilabel=."
                )
        if both := [name for name in self.tags if name in self.text or name == self.path_column]:
            raise ValueError(f"The column {both[0]!r} cannot be both text and tags. Leave it out of one option.")

    def _one(self, name: Any, option: str) -> str | None:
        return None if name is None else check_name(name, option, self._sheet.columns, self._sheet.source)

    def _several(self, names: Any, option: str) -> list[str]:
        if names is None:
            return []
        names = names if isinstance(names, Iterable) and not isinstance(names, str) else [names]
        return [check_name(name, option, self._sheet.columns, self._sheet.source) for name in names]

    def classes(self, path_column: str) -> dict[str, Classes]:
        """The classes that were given, by column."""
        given = self._request.options.classes
        if given is None:
            return {}
        labels = [name for name in self._sheet.columns if name not in (path_column, *self.text, *self.files)]
        if isinstance(given, Mapping):
            source = self._sheet.source
            return {check_name(name, "classes", labels, source): parse_classes(one) for name, one in given.items()}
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
            f"{self._sheet.source}: classes= could be meant for any of {listing(self.tags or wanted)}. "
            f"Say which, as in classes={{{(self.tags or wanted)[0]!r}: ...}}."
        )

    def _fits(self, name: str, classes: Classes) -> bool:
        """Whether the column holds the same sort of thing as `classes`: numbers or names."""
        cells = self._sheet.columns[name]
        return is_numeric(cells) == all(map(str.isdigit, classes)) and any(cells.distinct)
