"""The options of tables and lists, checked against the columns that they name."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping
from typing import Any

from batchwell.errors import DataError, listing, unknown
from batchwell.formats.images.cells import Sheet
from batchwell.formats.images.labels import Classes, parse_classes
from batchwell.formats.images.numbers import is_numeric
from batchwell.formats.request import Request

TABLE_OPTIONS = ("root", "path_column", "text", "multilabel", "classes", "split_column", "decimal")
_LABEL_HEADINGS = frozenset({"label", "labels", "class", "target", "category"})


def check_name(name: Any, option: str, choices: Collection[str], source: str) -> str:
    """The column that an option names, in any case."""
    # A DataFrame's columns may be numbered.
    name = str(name) if type(name) is int else name
    if not isinstance(name, str):
        raise TypeError(f"{option} takes the names of columns, not {name!r}.")
    found = [name] if name in choices else [choice for choice in choices if choice.casefold() == name.casefold()]
    if len(found) != 1:
        raise DataError(f"{source}: {unknown(f'column in {option}=:', name, choices)}")
    return found[0]


class TableOptions:
    """What each column is to become."""

    def __init__(self, sheet: Sheet, request: Request) -> None:
        self._sheet, self._request = sheet, request
        options = request.options
        self.path_column = self._one(options.get("path_column"), "path_column")
        self.split_column = self._one(options.get("split_column"), "split_column")
        self.text = self._several(options.get("text"), "text")
        self.tags: list[str] = []
        self.flags: dict[str, list[str]] = {}
        multilabel = options.get("multilabel")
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
        given = self._request.options.get("classes")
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
