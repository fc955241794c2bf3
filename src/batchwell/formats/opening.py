"""Defines `open`, which finds a source's files and their format, and gives all that they hold one schema."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import os
import re
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, cast

from batchwell.dataset.alignment import checked_against
from batchwell.dataset.dataset import Dataset
from batchwell.dataset.splits import select_split
from batchwell.dataset.table import Source, Table, like_training
from batchwell.errors import DataError, LayoutWarning
from batchwell.formats import file_sets
from batchwell.formats.api import FileSetKind, Format, Location, Request, declared_options, make_options
from batchwell.formats.columns.alignment import with_masks_on_grid
from batchwell.formats.columns.timed_options import refuse_unused
from batchwell.formats.layout import shards
from batchwell.formats.layout.column_choice import with_chosen_columns, with_entries
from batchwell.formats.layout.names import (
    distinguishing_letters,
    is_media_name,
    lone_entry,
    natural_key,
)
from batchwell.formats.layout.outline import outline_of_paths
from batchwell.formats.layout.refusal import Refusal
from batchwell.formats.layout.siblings import (
    needs_training_schema,
    shares_a_class,
    training_siblings,
    with_shared_schema,
)
from batchwell.formats.layout.signatures import known_file
from batchwell.formats.layout.words import NOTE_FILE, TAG_SEPARATORS
from batchwell.formats.naming import Naming
from batchwell.formats.reaching import RemoteAccess
from batchwell.formats.registry import find_format, formats
from batchwell.formats.remembered import FEWEST_FILES, describe_all
from batchwell.io.fetching import concurrently
from batchwell.io.paths import is_file, is_folder, listed_once, listing_once, outer_store
from batchwell.io.store import Unlisted
from batchwell.io.urls import as_path, is_url

_MOST_COUNTS = 5
_ARCHIVES = (".zip", ".tar")
_SPARK_JOB_ID = re.compile("-[0-9a-f-]{36}")
_TABLE_FILE = re.compile(r".*\.(csv|tsv|jsonl?|ndjson)(\.gz|\.zstd?|\.bz2|\.xz)?", re.IGNORECASE | re.DOTALL)


def _format_of(item: object, name: str | None, has_dtype: bool = False) -> tuple[str, Format]:
    """Do `find_format`, once for each path, since every format may look into a folder."""
    find = functools.partial(find_format, Location(item), name, has_dtype)
    return listed_once(("format", str(item), name, has_dtype), find) if isinstance(item, Path) else find()


def _lone_file(folder: str) -> str | None:
    lone = lone_entry(folder)
    return lone and (_lone_file(lone[0]) if lone[1] else lone[0])


def _files_of(folder: Path) -> tuple[list[object], list[str]]:
    """Return the files of arrays, or else of text tables, of a folder without images; and the names of the rest."""
    data, others = shards.folder_files(str(folder))
    chosen = list(filter(shards.is_array_file, data))
    rest = [name for name in others if not NOTE_FILE.fullmatch(os.path.basename(name))]
    if not data and all(map(_TABLE_FILE.fullmatch, rest)):
        # Tables under unlike names, or in unlike folders, are seldom parts of one.
        kinds = {distinguishing_letters(_SPARK_JOB_ID.sub("", name)) for name in rest}
        has_splits = rest and "/" not in "".join(rest) and shards.split_of_each(rest, by_hub_names=True)
        chosen = rest if len(kinds) == 1 or has_splits else []
    return [folder / name for name in chosen], sorted(set(others) - set(chosen))


def _marks_in_tags(table: Table) -> dict[str, str]:
    """Return the spaces and separators within each multi-hot field's tags, such as "No Finding", if it has any."""
    fields = {name: column.field for name, column in table.columns.items() if column.field.shape}
    letters = {name: set("".join(field.classes or ())) for name, field in fields.items()}
    return {name: marks for name in fields if (marks := "".join(sorted(letters[name] & set(TAG_SEPARATORS))))}


@dataclasses.dataclass(frozen=True)
class _Opening:
    """One call of `open`: its arguments other than the source, and the steps that turn a source into tables."""

    format: str | None
    naming: Naming
    options: Mapping[str, object]
    sort: bool | None
    only_schema: bool = False
    marks_in_tags: Mapping[str, str] = dataclasses.field(default_factory=dict)

    def _reader(self, item: object, file_set: FileSetKind) -> tuple[str, Format, Request[object]]:
        name, reader = _format_of(item, self.format, self.options.get("dtype") is not None)
        options = dict(self.options)
        # Absent shards are `open`'s own concern, whatever the format.
        if options.get("missing") == "drop" and "missing" not in declared_options(reader.Options):
            del options["missing"]
        request = self.naming.request(make_options(name, reader.Options, options))
        request = dataclasses.replace(
            request,
            file_set=file_set,
            format_given=self.format is not None,
            only_schema=self.only_schema,
            marks_in_tags=self.marks_in_tags,
        )
        return name, reader, request

    def _inside(self, item: object) -> tuple[list[object], list[str]]:
        """Return the files that a folder or an archive stands for, if any, and the names of what else it holds."""
        if not isinstance(item, Path) or (is_file(item) and item.suffix.lower() not in _ARCHIVES):
            return [item], []
        # If the folder cannot be read, its format says so.
        with contextlib.suppress(PermissionError, Unlisted):
            if self.format not in (None, "hdf5", "netcdf3", "numpy", "table", "list") or not is_folder(item):
                return [item], []
            name = _format_of(item, None)[0]
            lone = _lone_file(str(item)) if is_file(item) and name == "folder" else None
            if lone and not is_media_name(lone):
                return [as_path(lone)], []
            if self.format is None and name in ("folder", "parquet", "arrow", "tar") and not self._is_shard(item, name):
                file_sets.require_one_type(item)
            if name == "folder" or (self.format in ("hdf5", "netcdf3", "numpy") and not is_file(item)):
                files, others = _files_of(item)
                return files or [item], others
        return [item], []

    @staticmethod
    def _is_shard(path: Path, format_name: str) -> bool:
        return format_name == "tar" and is_file(path)

    def _finished(self, source: Source, request: Request[object]) -> Source:
        """Apply to what a format has read the rules that hold for every format."""
        aligned = source.with_tables(lambda table: table.with_columns(with_masks_on_grid(table.columns, request)))
        named = self.naming.apply(aligned)
        return named.with_tables(lambda table: table.with_columns(checked_against(table.columns, table.columns)))

    def _describe_each(self, items: list[object]) -> list[Source]:
        """Return what each of the paths or objects holds, or what they hold together if their format reads them so."""
        paths = [item for item in items if isinstance(item, Path)]
        are_paths = len(paths) == len(items)
        file_set = file_sets.file_set_kind(paths) if are_paths else "alone"

        def describe(item: object) -> Source:
            _, reader, request = self._reader(item, file_set)
            return self._finished(reader.describe(Location(item), request), request)

        if are_paths and len(paths) > 1:
            # A glob of images may start with a sidecar or a folder.
            images = (path for path in paths if is_media_name(path.name) and is_file(path))
            first = next(images, paths[0]) if self.format in (None, "folder") else paths[0]
            name, reader, request = self._reader(first, file_set)
            together = getattr(reader, "describe_together", None)
            if together and is_file(first) and (name != "folder" or is_media_name(first.name) or not is_folder(first)):
                return [self._finished(together(list(map(Location, items)), request), request)]
            if not self.options.get("records"):
                file_sets.require_one_field(paths)
                if self.options.get("along") is None and not self.naming.marks_rows():
                    file_sets.require_one_name(paths)
        store = outer_store(items[0])
        if are_paths and (len(paths) >= FEWEST_FILES or store.reads_by_request) and is_file(paths[0]):
            _, reader, request = self._reader(paths[0], file_set)
            if library := getattr(reader, "LIBRARY_VERSION", None):
                return describe_all(paths, [library, self.format, list(formats()), self.naming, request], describe)
        return list(concurrently(describe, items, store.files_at_once))

    def _with_whole_shards(self, source: Source) -> Source:
        """Refuse each split whose shards are of two exports, or count more than there are."""
        dropped = list(source.dropped)

        def checked(table: Table) -> Table:
            paths = next((column.paths() for column in table.columns.values() if column.paths()), [])
            problem = shards.mixed_generations(paths)
            absent = shards.absent_shards(paths)
            if absent and self.options.get("missing") == "drop":
                dropped.append(absent)
            elif absent:
                problem = problem or f"{absent} Fetch them or, if that is meant, pass missing='drop'."
            return dataclasses.replace(table, problem=table.problem or problem)

        return dataclasses.replace(source.with_tables(checked), dropped=dropped)

    def _describe_images(self, paths: list[str]) -> Source | None:
        """Return the images that a glob has matched, unless they are for another format than that of folders."""
        if len(paths) < 2 or not is_file(paths[0]):
            return None
        try:
            name, reader, request = self._reader(Path(paths[0]), "unnamed")
            if name != "folder":
                return None
            return with_shared_schema(self._finished(cast(Any, reader).describe_files(paths, [], request), request))
        except (DataError, PermissionError):
            # The way that any files take meets this again, and says more about it.
            return None

    def describe(self, source: object) -> Source:
        """Return all that `source` stands for, joined, with one schema for its splits."""
        if images := self._describe_images(file_sets.globbed_images(source)):
            return images
        given = file_sets.expand(source)
        is_listed = file_sets.names_each_file(source)
        if self.sort and all(isinstance(item, Path) for item in given):
            given.sort(key=lambda path: natural_key(str(path)))
        first = Location(given[0])
        # To look into each of a thousand shards or images would take as long as reading them.
        are_tars = len(given) > 1 and first.path and first.path.suffix == ".tar"
        are_images = len(given) > 1 and all(isinstance(item, Path) and is_media_name(item.name) for item in given)
        try:
            inside: list[tuple[list[object], list[str]]] = [(given, [])]
            if not (are_images or (are_tars and find_format(first, self.format)[0] == "tar")):
                inside = list(map(self._inside, given))
            sources = self._describe_each([file for files, _ in inside for file in files])
            sources = with_chosen_columns(sources, self.options, self.naming.request(None).new_names, self.only_schema)
            (files, others), *_ = inside
            if len(given) == 1 and files != given and first.path and self.format is None and self.naming.takes_all:
                names = [os.path.relpath(str(file), first.path) for file in files]
                file_sets.refuse_unread_labels(first.path, names, others, sources[0])
        except PermissionError as error:
            raise DataError(f"{error.filename or given[0]}: permission denied. Make it readable.") from error
        except Refusal as refusal:
            if not refusal.outline and all(isinstance(item, Path) for item in given):
                refusal.outline = outline_of_paths(list(map(str, given)))
            raise
        except DataError as error:
            # A format may have taken the file for its own by its suffix.
            if first.path and first.is_file() and (known := known_file(first.path)):
                raise DataError(f"{first.path}: {known}") from error
            raise
        joined = file_sets.join_sources(sources if is_listed or self.sort else file_sets.in_time_order(sources))
        joined = dataclasses.replace(joined, skipped=[*joined.skipped, *(name for _, rest in inside for name in rest)])
        # Whoever names a shard, or lists some, has chosen them.
        is_one_file = first.path is None or (
            first.path == Path(str(source)).absolute() and first.is_file() and first.path.suffix not in _ARCHIVES
        )
        if not (is_listed or is_one_file):
            joined = self._with_whole_shards(joined)
        return with_shared_schema(joined)

    def _training_table(self, source: object, table: Table, names: list[str]) -> tuple[Table, str] | None:
        """Return some fields of the training data beside a source that is named for another split, and its name."""
        for sibling, root, is_sure in training_siblings(source, self.options.get("root")):
            # A name that is only similar is too little evidence for refusing sounds of another rate.
            if not (wanted := [name for name in names if is_sure or table.columns[name].field.kind != "audio"]):
                break
            options = {**self.options, "root": root} if root else self.options
            try:
                file_sets.expand(sibling)
            except DataError:
                continue
            try:
                training = _Opening(self.format, self.naming.narrowed(wanted), options, None, True).describe(sibling)
            except DataError:
                if is_sure and type(sibling) is not dict:
                    raise
            except (ValueError, TypeError):  # it lacks these fields, or is of another format
                continue
            else:
                if is_sure or shares_a_class(table, training.tables()[0]):
                    return training.tables()[0], training.name
        return None

    def like_training_sibling(self, source: object, described: Source) -> Source:
        """Give data such as `pets/val` or `test.csv` the schema of the training data that lies beside it."""
        if len(described.tables()) > 1:
            return described
        table = described.tables()[0]
        names = [name for name, column in table.columns.items() if needs_training_schema(name, column, self.options)]
        try:
            training = self._training_table(source, table, names) if names and not table.problem else None
        except DataError as error:
            classes = {name: list(known) for name in names if (known := table.columns[name].field.classes)}
            if not classes:
                return described
            cause = f"its classes must be numbered as those of the training data, which does not open: {error}"
            raise Refusal(described.name, cause.partition("\n")[0], [({"classes": classes}, "its own")]) from error
        if training is None:
            return described
        if self.options.get("multilabel") and (marks := _marks_in_tags(training[0])):
            described = dataclasses.replace(self, marks_in_tags=marks).describe(source)
        return described.with_tables(lambda table: like_training(table, training[0], (described.name, training[1])))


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
        kinds: What a field is: "image", "mask", "boxes", "keypoints", "audio" or "video". A mask is never blended.
        sort: True joins files in the natural order of their names. By default a list keeps its own order.
        storage_options: Settings for URLs, such as `endpoint` or `profile`. They go to obstore or fsspec.
        cache_dir: A local folder in which the bytes that are fetched from URLs are kept.
        cache_size: The most that is kept there; by default "20GiB".
        options: Those of the format, such as `records`, `root`, `classes` or `mode`.

    Raises:
        DataError: The data is bad, or could be read in several ways. The message then gives the arguments to choose by.

    Warns:
        LayoutWarning: An argument such as `missing="drop"` left rows out. It counts them.
    """
    if not isinstance(sort, bool | None):
        raise TypeError(f"sort must be True or False, not {sort!r}.")
    naming = Naming(fields, axes, kinds)
    reach = RemoteAccess(storage_options, cache_dir, cache_size)
    with listing_once(), reach.opening():
        options = {name: reach.admitted(value) if is_url(value) else value for name, value in options.items()}
        source = reach.admitted(source)

        def describe(naming: Naming) -> Source:
            opening = _Opening(format, naming, options, sort)
            return opening.like_training_sibling(source, opening.describe(source))

        described = naming.read(describe)
    if naming.takes_all:
        refuse_unused(described, options)
    if options.get("sparse"):
        described = with_entries(described)
    if described.dropped:
        counts = list(dict.fromkeys(described.dropped))
        more = f" So it is in {len(counts) - _MOST_COUNTS:,} more places." if len(counts) > _MOST_COUNTS else ""
        warnings.warn(f"{described.name}: {' '.join(counts[:_MOST_COUNTS])}{more}", LayoutWarning, stacklevel=2)
    return Dataset(described, None if split is None else select_split(described, split))
