"""Defines `open` and `from_arrays`, which choose, rename and describe the fields of a source."""

from __future__ import annotations

import dataclasses
import glob
import os
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from batchwell.dataset.column import Column
from batchwell.dataset.dataset import Dataset
from batchwell.dataset.doubts import Doubt, offer
from batchwell.dataset.field import KINDS
from batchwell.dataset.memory import memory_column
from batchwell.dataset.splits import select_split
from batchwell.dataset.table import Source, Table, join_tables
from batchwell.dataset.views import with_field
from batchwell.errors import DataError, LayoutWarning, listing, unknown
from batchwell.formats.registry import find_format
from batchwell.formats.shared.format import Location, Request, make_options
from batchwell.formats.shared.names import natural_key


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


class _Naming:
    """This checks `fields`, `axes` and `kinds`, tells a format what they ask for, and applies them to its source."""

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

    def request(self, options: object) -> Request[object]:
        names = self._names or {}
        return Request(
            options,
            tuple(dict.fromkeys(names.values())) or None,
            {names.get(name, name): letters for name, letters in self._axes.items()},
            {names.get(name, name): kind for name, kind in self._kinds.items()},
        )

    def apply(self, source: Source) -> Source:
        offered = list(dict.fromkeys(name for table in source.tables() for name in table.columns))
        names = self._names or {name: name for name in offered}
        for name in names.values():
            if name not in offered:
                raise ValueError(f"{source.name}: {unknown('field', name, offered)}")
        for name in [*self._axes, *self._kinds]:
            if name not in names and name not in names.values():
                raise ValueError(f"{source.name}: {unknown('field in axes= or kinds=:', name, names)}")

        def renamed(table: Table) -> Table:
            columns = {
                new: self._described(source.name, new, old, table.columns[old])
                for new, old in names.items()
                if old in table.columns
            }
            missing = [old for old in self._names.values() if old not in table.columns] if self._names else []
            problem = f"this split has no {listing(missing)}. Leave that out of fields=." if missing else None
            return dataclasses.replace(table, columns=columns, problem=table.problem or problem)

        if source.table is not None:
            return dataclasses.replace(source, table=renamed(source.table))
        return dataclasses.replace(source, splits={name: renamed(table) for name, table in source.splits.items()})

    def _described(self, where: str, new: str, old: str, column: Column) -> Column:
        field = column.field
        # The source's name stands in for the new one, unless it now names another field.
        old = new if self._names and old in self._names else old
        letters = self._axes.get(new, self._axes.get(old))
        if letters is not None:
            if len(letters.replace("n", "")) != len(field.shape):
                raise ValueError(
                    f"{where}: axes {letters!r} does not fit {new!r}, whose samples have the shape {field.shape}. "
                    "Give one letter for each axis."
                )
            field = dataclasses.replace(field, axes=letters.replace("n", "") or None)
        return with_field(
            column, dataclasses.replace(field, kind=self._kinds.get(new, self._kinds.get(old, field.kind)))
        )


def _expand(source: Any) -> list[Any]:
    """Return the paths or open objects that `source` stands for."""
    if isinstance(source, list | tuple):
        if not source:
            raise ValueError("The list of sources is empty.")
        found = [item for entry in source for item in _expand(entry)]
        return (
            sorted(found, key=lambda path: natural_key(str(path))) if all(isinstance(p, Path) for p in found) else found
        )
    if not isinstance(source, str | os.PathLike):
        return [source]
    text = os.path.expanduser(os.fspath(source))
    if "://" in text:
        raise ValueError(f"{text}: sources with :// are not supported. Copy or mount the data, and pass its path.")
    if os.path.exists(text):
        return [Path(text).absolute()]
    matches = sorted(glob.glob(text, recursive=True), key=natural_key)
    if not matches:
        cause = "no file matches this pattern" if glob.has_magic(text) else "no such file or folder"
        raise DataError(f"{text}: {cause}. Check the path; a relative one starts at {os.getcwd()}.")
    return [Path(match).absolute() for match in matches]


def _join(sources: Sequence[Source]) -> Source:
    """Join several files into one source, split by split."""
    first = sources[0]
    if len(sources) == 1:
        return first
    for source in sources:
        if bool(source.splits) != bool(first.splits):
            raise DataError(
                f"{source.name} has the splits {listing(source.splits)}, but {first.name} has {listing(first.splits)}. "
                "Open them one by one, and join them with batchwell.concat."
            )
    name = f"{first.name} and {len(sources) - 1:,} more"
    if not first.splits:
        return Source(name, first.format, join_tables([s.tables()[0] for s in sources], [s.name for s in sources]))
    splits = {}
    for split in dict.fromkeys(split for source in sources for split in source.splits):
        having = [source for source in sources if split in source.splits]
        try:
            joined = join_tables([source.splits[split] for source in having], [source.name for source in having])
            splits[split] = dataclasses.replace(joined, origin=None)
        except DataError as error:
            splits[split] = Table(having[0].splits[split].columns, problem=str(error))
    return Source(name, first.format, splits=splits)


def _distinct_doubts(sources: Sequence[Source]) -> list[Doubt]:
    """Return the doubts of all the files, with one for all those that the same arguments settle."""
    found: dict[str, Doubt] = {}
    for source in sources:
        for doubt in source.doubts:
            found.setdefault(repr([arguments for arguments, _ in doubt.choices] or doubt.cause), doubt)
    return list(found.values())


def open(
    source: Any,
    *,
    split: str | None = None,
    fields: Sequence[str] | Mapping[str, str] | None = None,
    format: str | None = None,
    axes: Mapping[str, str] | None = None,
    kinds: Mapping[str, str] | None = None,
    **options: Any,
) -> Dataset:
    """Open data where it lies. Files are only read, never changed or executed.

    Args:
        source: A path, an open h5py.File, a DataFrame, or a glob or list of files, which join in natural order.
        split: A split expression, such as "train[:10%]+test". A source with several splits needs one before it is read.
        fields: The names to keep, or a mapping of new name to name or path in the source. Sets the fields' order.
        format: Overrides the format found from the content.
        axes: Letters for the axes of a field's samples, such as {"x": "hwc"}. An "n" marks the stored axis of rows.
        kinds: What a field is, "image" or "mask".
        options: Those of the format, such as `records`, `root`, `classes` or `mode`.

    Raises:
        DataError: The data is bad, or ambiguous; the message then gives the argument that settles it.
    """
    naming = _Naming(fields, axes, kinds)
    sources = []
    for item in _expand(source):
        try:
            name, reader = find_format(Location(item), format)
            request = naming.request(make_options(name, reader.Options, options))
            sources.append(naming.apply(reader.describe(Location(item), request)))
        except PermissionError as error:
            raise DataError(f"{error.filename or item}: permission denied. Make it readable.") from error
    found = dataclasses.replace(_join(sources), doubts=_distinct_doubts(sources))
    for doubt in found.doubts:
        warnings.warn(offer(f"{found.name}: {doubt.cause}", doubt.choices), LayoutWarning, stacklevel=2)
    return Dataset(found, None if split is None else select_split(found, split))


def from_arrays(
    mapping: Mapping[str, Any], *, axes: Mapping[str, str] | None = None, kinds: Mapping[str, str] | None = None
) -> Dataset:
    """Return a Dataset over arrays, lists of arrays whose shapes vary, or lists of text. Arrays are not copied."""
    if not isinstance(mapping, Mapping) or not all(isinstance(name, str) for name in mapping):
        raise TypeError("from_arrays takes a mapping of field name to array, such as {'x': x, 'y': y}.")
    naming = _Naming(None, axes, kinds)
    columns = {name: memory_column(name, values, (axes or {}).get(name, "")) for name, values in mapping.items()}
    return Dataset(naming.apply(Source("<arrays>", "arrays", Table(columns))))
