"""Checks `fields`, `axes` and `kinds`, and applies them to what a format has found."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

from batchwell.dataset.column import Column
from batchwell.dataset.field import KINDS, POINT_KINDS, check_points, fixed_shape
from batchwell.dataset.provenance import file_rows
from batchwell.dataset.table import Source, Table
from batchwell.dataset.views import AsList, as_named, with_field
from batchwell.errors import listing, unknown
from batchwell.formats.api import Request


def _parse_fields(fields: Any) -> dict[str, str] | None:
    if fields is None:
        return None
    if isinstance(fields, str) or not isinstance(fields, Mapping | Sequence):
        raise TypeError(f"fields must be a list of names or a mapping of new name to name, not {fields!r}.")
    pairs = list(fields.items()) if isinstance(fields, Mapping) else [(name, name) for name in fields]
    if not pairs or not all(isinstance(name, str) for pair in pairs for name in pair):
        raise ValueError(f"fields must hold one or more names, as text, not {fields!r}.")
    return dict(pairs)


def _parse_mapping(argument: str, given: Any, example: str) -> dict[str, str]:
    if given is None:
        return {}
    if not isinstance(given, Mapping) or not all(isinstance(value, str) for value in given.values()):
        raise TypeError(f"{argument} must map field names to text, such as {example}, not {given!r}.")
    return dict(given)


class Naming:
    """The user's `fields`, `axes` and `kinds`."""

    def __init__(self, fields: Any, axes: Any, kinds: Any) -> None:
        self._names = _parse_fields(fields)
        self._axes = _parse_mapping("axes", axes, "{'x': 'hwc'}")
        self._kinds = _parse_mapping("kinds", kinds, "{'mask': 'mask'}")
        for name, letters in self._axes.items():
            if (letters and not letters.isalpha()) or any(letters.count(letter) > 1 for letter in "hwcn"):
                raise ValueError(f"axes for {name!r} must be a letter for each axis, such as 'hwc', not {letters!r}.")
        for kind in self._kinds.values():
            if kind not in KINDS:
                raise ValueError(unknown("kind", kind, KINDS))

    def narrowed(self, names: Collection[str]) -> Naming:
        """Return the naming that asks for only some of the fields, by their new names."""
        fields = {name: (self._names or {}).get(name, name) for name in names}
        kept = {*fields, *fields.values()}
        axes, kinds = ({k: v for k, v in given.items() if k in kept} for given in (self._axes, self._kinds))
        return Naming(fields, axes, kinds)

    def _given(self, by_name: Mapping[str, str], new: str, old: str) -> str | None:
        """Return what `axes` or `kinds` says of a field."""
        # The source's name stands in for the new one, unless it now names another field.
        return by_name.get(new, None if self._names and old in self._names else by_name.get(old))

    def _without(self, names: Collection[str]) -> Naming:
        parts = self._names or {}, self._axes, self._kinds
        return Naming(*({name: value for name, value in part.items() if name not in names} for part in parts))

    def read(self, describe: Callable[[Naming], Source]) -> Source:
        """Return what `describe` gives for this naming.

        A format reads each of its fields as one kind. So one that is wanted as several, such as a video and its sound,
        is described once for each.
        """
        names = self._names or {}
        kinds = {new: self._given(self._kinds, new, old) for new, old in names.items()}
        first_kinds = {old: kinds[new] for new, old in reversed(names.items())}
        later = [new for new, old in names.items() if kinds[new] != first_kinds[old]]
        if not later:
            return describe(self)
        earlier = [new for new, old in names.items() if new not in later and old in map(names.get, later)]
        source = describe(self._without(later))
        other = self._without(earlier).read(describe)

        def joined(table: Table, other_table: Table) -> Table:
            columns = {**other_table.columns, **table.columns}
            return table.with_columns({name: columns[name] for name in names if name in columns})

        whole = None if source.table is None or other.table is None else joined(source.table, other.table)
        splits = {name: joined(table, other.splits[name]) for name, table in source.splits.items()}
        return dataclasses.replace(source, table=whole, splits=splits)

    @property
    def takes_all(self) -> bool:
        """Whether the user left the choice of fields to `open`."""
        return self._names is None

    def marks_rows(self) -> bool:
        """Tell whether `axes` says which axis holds the rows."""
        return any("n" in letters for letters in self._axes.values())

    def request(self, options: object) -> Request[object]:
        """Return what a format is asked for, in the source's own names."""
        names = self._names or {}
        if in_source_names := getattr(options, "_in_source_names", None):
            options = in_source_names(names)
        # What is said of a new name counts before what is said of the source's.
        kinds = sorted(self._kinds.items(), key=lambda pair: pair[0] in names)
        return Request(
            options,
            tuple(dict.fromkeys(names.values())) or None,
            {names.get(name, name): letters for name, letters in self._axes.items()},
            {names.get(name, name): kind for name, kind in kinds},
            {old: new for new, old in names.items()},
        )

    def apply(self, source: Source) -> Source:
        """Return the source with its fields chosen, renamed and described."""
        offered = list(dict.fromkeys(name for table in source.tables() for name in table.columns))
        names = self._names or {name: name for name in offered}
        for name in names.values():
            if name not in offered:
                raise ValueError(f"{source.name}: {unknown('field', name, offered)}")
        for name in [*self._axes, *self._kinds]:
            if name not in names and name not in names.values():
                raise ValueError(f"{source.name}: {unknown('field in axes= or kinds=:', name, names)}")

        split_names = {id(table): name for name, table in source.splits.items()}

        def renamed(table: Table) -> Table:
            columns = {
                new: self._described(source.name, new, old, table.columns[old])
                for new, old in names.items()
                if old in table.columns
            }
            missing = [old for old in self._names.values() if old not in table.columns] if self._names else []
            problem = f"this split has no {listing(missing)}. Leave that out of fields=." if missing else None
            files = table.files or file_rows(source.name, table, split_names.get(id(table), ""))
            return dataclasses.replace(table, columns=columns, problem=table.problem or problem, files=files)

        return source.with_tables(renamed)

    def _described(self, where: str, new: str, old: str, column: Column) -> Column:
        field = column.field
        letters = self._given(self._axes, new, old)
        if letters is not None:
            # An axis that offsets cut into rows stays in the samples, as their first.
            if "n" in letters and len(letters) == len(field.shape) and field.shape[0] is None:
                letters = "t" + letters
            if len(letters.replace("n", "")) != len(field.shape):
                raise ValueError(
                    f"{where}: axes {letters!r} does not fit {new!r}, whose samples have the shape {field.shape}. "
                    "Give one letter for each axis."
                )
            field = dataclasses.replace(field, axes=letters.replace("n", "") or None)
        kind = self._given(self._kinds, new, old) or field.kind
        column = as_named(new, with_field(column, dataclasses.replace(field, kind=kind)))
        if kind in POINT_KINDS:
            column = AsList(column) if field.shape and fixed_shape(field) else column
            check_points(new, column.field)
        return column
