"""Defines `open`, which chooses, renames and describes the fields that a format finds."""

from __future__ import annotations

import contextlib
import dataclasses
import os
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from batchwell.dataset.column import Column
from batchwell.dataset.dataset import Dataset
from batchwell.dataset.doubts import Doubt, ambiguous, offer
from batchwell.dataset.field import KINDS, POINT_KINDS, check_points, fixed_shape
from batchwell.dataset.provenance import file_rows
from batchwell.dataset.splits import select_split
from batchwell.dataset.table import Source, Table
from batchwell.dataset.views import AsList, with_field
from batchwell.errors import DataError, LayoutWarning, listing, unknown
from batchwell.formats.api import Format, Location, Request, make_options
from batchwell.formats.file_sets import blank_doubt, expand, files_in_folder, join_sources, one_sample_doubt
from batchwell.formats.layout.names import is_image_name, lone_entry
from batchwell.formats.reaching import Reach
from batchwell.formats.registry import find_format, formats
from batchwell.formats.remembered import FEWEST_FILES, describe_all
from batchwell.io.fetching import concurrently
from batchwell.io.paths import is_file, is_folder, listing_once
from batchwell.io.store import Unlisted
from batchwell.io.urls import as_path, is_url

_ARCHIVES = (".zip", ".tar")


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
        if in_source_names := getattr(options, "_in_source_names", None):
            options = in_source_names(names)
        return Request(
            options,
            tuple(dict.fromkeys(names.values())) or None,
            {names.get(name, name): letters for name, letters in self._axes.items()},
            {names.get(name, name): kind for name, kind in self._kinds.items()},
            {old: new for new, old in names.items()},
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
            files = file_rows(source.name, table) if table.files is None else table.files
            return dataclasses.replace(table, columns=columns, problem=table.problem or problem, files=files)

        return source._with_tables(renamed)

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
        kind = self._kinds.get(new, self._kinds.get(old, field.kind))
        column = with_field(column, dataclasses.replace(field, kind=kind))
        if kind in POINT_KINDS:
            column = AsList(column) if field.shape and fixed_shape(field) else column
            check_points(new, column.field)
        return column


def _distinct_doubts(sources: Sequence[Source]) -> list[Doubt]:
    """Return the doubts of all the files, with one for all those that the same arguments settle."""
    found: dict[str, Doubt] = {}
    for source in sources:
        columns = (column for table in source.tables() for column in table.columns.values())
        for doubt in [*source.doubts, *(doubt for column in columns for doubt in column._doubts())]:
            found.setdefault(repr([arguments for arguments, _ in doubt.choices] or doubt.cause), doubt)
    return list(found.values())


def _unsettled(doubts: Sequence[Doubt], format: str) -> list[Doubt]:
    """Return the doubts that naming the format does not settle. To name "folder" says to read images as they lie."""
    return [one for one in doubts if format != "folder" and all(own != {"format": format} for own, _ in one.choices)]


def _describe(items: list[object], format: str | None, naming: Naming, options: Mapping[str, object]) -> list[Source]:
    """Return what each of the paths or objects holds, or what they hold together if their format reads them so."""
    has_dtype = options.get("dtype") is not None

    def reader_of(item: object) -> tuple[str, Format, Request[object]]:
        name, reader = find_format(Location(item), format, has_dtype)
        return name, reader, naming.request(make_options(name, reader.Options, options))

    def describe(item: object) -> Source:
        _, reader, request = reader_of(item)
        return naming.apply(reader.describe(Location(item), request))

    paths = [one for one in items if isinstance(one, Path)]
    if len(items) > 1 and len(paths) == len(items):
        # A glob of images may start with a sidecar or a folder.
        images = (one for one in paths if format in (None, "folder") and is_image_name(one.name) and is_file(one))
        first = next(images, paths[0])
        name, reader, request = reader_of(first)
        together = getattr(reader, "describe_together", None)
        if together and is_file(first) and (name != "folder" or is_image_name(first.name) or not is_folder(first)):
            return [naming.apply(together(list(map(Location, items)), request))]
    if len(paths) == len(items) and (len(paths) >= FEWEST_FILES or is_url(paths[0])) and is_file(paths[0]):
        _, reader, request = reader_of(paths[0])
        if library := getattr(reader, "_LIBRARY", None):
            return describe_all(paths, [library, format, list(formats()), naming, request.options], describe)
    return list(concurrently(describe, items, is_url(items[0])))


def _lone_file(folder: str) -> str | None:
    lone = lone_entry(folder)
    return lone and (_lone_file(lone[0]) if lone[1] else lone[0])


def _inside(item: object, format: str | None, each_is_a_record: bool) -> list[object]:
    """Return the HDF5 or NumPy files of a folder, or the one file of an archive. Anything else stands for itself."""
    if not isinstance(item, Path) or format == "binary" or (is_file(item) and item.suffix.lower() not in _ARCHIVES):
        return [item]
    # If the folder cannot be read, its format says so.
    with contextlib.suppress(PermissionError, Unlisted):
        if format in (None, "hdf5", "numpy", "table", "list") and is_folder(item):
            found = find_format(Location(item), None)[0]
            lone = _lone_file(str(item)) if is_file(item) and found == "folder" else None
            if lone and not is_image_name(lone):
                return [as_path(lone)]
            if format in (None, "hdf5", "numpy") and (found == "folder" or (format and not is_file(item))):
                return files_in_folder(item, each_is_a_record) or [item]
    return [item]


def _all_inside(given: list[object], format: str | None, each_is_a_record: bool) -> list[object]:
    first = Location(given[0])
    # To look into each of a thousand shards would take as long as reading them.
    if len(given) > 1 and first.path and first.path.suffix == ".tar" and find_format(first, format)[0] == "tar":
        return given
    return [file for item in given for file in _inside(item, format, each_is_a_record)]


def open(
    source: Any,
    *,
    split: str | None = None,
    fields: Sequence[str] | Mapping[str, str] | None = None,
    format: str | None = None,
    axes: Mapping[str, str] | None = None,
    kinds: Mapping[str, str] | None = None,
    sort: bool | None = None,
    storage_options: Mapping[str, Any] | None = None,
    cache_dir: str | os.PathLike[str] | None = None,
    cache_size: int | str | None = None,
    **options: Any,
) -> Dataset:
    """Open data where it lies. Files are only read, never changed or executed.

    Args:
        source: A path or URL, a glob or list of them, an open h5py.File, a DataFrame, or a mapping of field to pattern.
        split: A split expression, such as "train[:10%]+test". A source with several splits needs one before it is read.
        fields: The names to keep, or a mapping of new name to name or path in the source. Sets the fields' order.
        format: Overrides the format found from the content.
        axes: Letters for the axes of a field's samples, such as {"x": "hwc"}. An "n" marks the stored axis of rows.
        kinds: What a field is: "image", "mask", "boxes" or "keypoints". A mask's values are never blended or converted.
        sort: Whether a list of files joins in natural order. Left out, it does, with a warning if that changes it.
        storage_options: Settings for URLs, such as `endpoint` or `profile`. They go to obstore or fsspec.
        cache_dir: A local folder in which the bytes that are fetched from URLs are kept.
        cache_size: The most that is kept there; by default "20GiB".
        options: Those of the format, such as `records`, `root`, `classes` or `mode`.

    Raises:
        DataError: The data is bad, or ambiguous; the message then gives the argument that settles it.

    Warns:
        LayoutWarning: Data was left out, or a second reading fits. The arguments that it gives silence it.
    """
    naming, reach = Naming(fields, axes, kinds), Reach(storage_options, cache_dir, cache_size)
    with listing_once(), reach.opening():
        options = {name: reach.admitted(value) if is_url(value) else value for name, value in options.items()}
        given, doubts = expand(reach.admitted(source), sort)
        items = _all_inside(given, format, options.get("records") == "/")
        try:
            sources = _describe(items, format, naming, options)
        except PermissionError as error:
            raise DataError(f"{error.filename or given[0]}: permission denied. Make it readable.") from error
    if format is not None:
        sources = [dataclasses.replace(one, doubts=_unsettled(one.doubts, format)) for one in sources]
    says_rows = options.get("records") or any("n" in letters for letters in (axes or {}).values())
    if not says_rows and (doubt := one_sample_doubt(sources, axes)):
        # Globs have always joined their files' rows, so only a folder is refused.
        if items != given:
            raise ambiguous(str(given[0]), doubt.cause, doubt.choices)
        doubts.append(doubt)
    doubts += filter(None, [blank_doubt(sources)])
    found = dataclasses.replace(join_sources(sources), doubts=[*doubts, *_distinct_doubts(sources)])
    for doubt in found.doubts:
        warnings.warn(offer(f"{found.name}: {doubt.cause}", doubt.choices), LayoutWarning, stacklevel=2)
    for sentence in dict.fromkeys(sentence for source in sources for sentence in source.dropped):
        warnings.warn(f"{found.name}: {sentence}", LayoutWarning, stacklevel=2)
    return Dataset(found, None if split is None else select_split(found, split))
