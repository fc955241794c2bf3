"""Makes the fields and splits of some shards: checks that they agree, and applies the options."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import os
import re
import urllib.parse
from collections.abc import Callable, Mapping, Sequence
from typing import Any, cast

import numpy as np
import pyarrow as pa

from batchwell.codecs.decoding import MAX_PIXELS
from batchwell.dataset.column import Column
from batchwell.dataset.doubts import Doubt, ambiguous
from batchwell.dataset.field import sample_bytes
from batchwell.dataset.memory import MemoryColumn
from batchwell.dataset.table import Source, Table
from batchwell.dataset.views import RowView
from batchwell.errors import DataError, listing
from batchwell.formats.api import Request
from batchwell.formats.columnar import Options
from batchwell.formats.columnar.columns import ArrowText, GroupColumn, ImageBytes, WholeValues
from batchwell.formats.columnar.hub import Layout
from batchwell.formats.columnar.schema import Leaf, leaves_of
from batchwell.formats.columnar.shards import FileShard, MemoryShard, Shard
from batchwell.formats.columns.class_names import with_classes, with_given_classes
from batchwell.formats.columns.images import image_column, images_if_encoded
from batchwell.formats.columns.labels import Classes, class_name, columns_named, folder_labels
from batchwell.formats.columns.spans import FileGroup, Utf8
from batchwell.formats.layout.shards import source_of_splits
from batchwell.io import index_cache
from batchwell.io.context import ReadContext
from batchwell.io.fetching import concurrently
from batchwell.io.paths import file_at
from batchwell.io.progress import progress
from batchwell.io.store import File
from batchwell.io.urls import is_url

# In a table in hand, rows up to this size are joined into one array, since its chunks are slow to pick from.
_JOINED_ROW_BYTES = 256
_PARTITION = re.compile(r"([^/=]+)=([^/]*)/")


class _Fields:
    """This makes the columns of each split of one source. `every_shard` has the shards of all its splits."""

    def __init__(
        self,
        request: Request[Options],
        features: Mapping[str, Any],
        root: str | None,
        every_shard: Sequence[Shard],
    ) -> None:
        self._request, self._features, self._root, self._every_shard = request, features, root, every_shard
        self._known: list[tuple[pa.Schema, dict[str, Leaf]]] = []
        self._categories: dict[str, Classes] = {}
        self.unreadable: dict[str, Leaf] = {}

    def _leaves(self, shard: Shard) -> dict[str, Leaf]:
        for schema, leaves in self._known[-2:]:
            if schema.equals(shard.schema, check_metadata=True):
                return leaves
        self._known.append((shard.schema, leaves_of(shard.schema, self._features, shard.name)))
        return self._known[-1][1]

    @functools.cached_property
    def _every_name(self) -> list[str]:
        return list(dict.fromkeys(name for shard in self._every_shard for name in self._leaves(shard)))

    def _wanted(self, offered: Sequence[str]) -> list[str]:
        """Return the leaves that the fields asked for are made from, or all of them if a name is unknown."""
        asked = self._request.fields
        images = {name: [f"{name}/bytes", f"{name}/path"] for name in asked or () if f"{name}/bytes" in offered}
        if asked is None or not all(name in offered or name in images for name in asked):
            return list(offered)
        return [leaf for name in asked for leaf in images.get(name, [name]) if leaf in offered]

    def _agreeing(self, shards: Sequence[Shard]) -> dict[str, list[Leaf]]:
        """Return each wanted leaf as every shard has it, or raise DataError if they differ."""
        own = list(map(self._leaves, shards))
        names = self._wanted(list(dict.fromkeys(name for leaves in own for name in leaves)))
        found = {name: [leaves.get(name) for leaves in own] for name in names}

        def form(leaf: Leaf | None) -> object:
            return leaf and (leaf.content, leaf.field)

        differing = {
            name: place
            for name, leaves in found.items()
            if (place := next((at for at, leaf in enumerate(leaves) if form(leaf) != form(leaves[0])), 0))
        }
        for name, place in differing.items():
            if self._request.wants(name) or self._request.wants(name.rpartition("/")[0]):
                first, other = found[name][0], found[name][place]
                texts = ["is absent" if leaf is None else f"is {leaf.describe()}" for leaf in (other, first)]
                if first and other and texts[0] == texts[1]:
                    texts = [f"has the classes {listing(leaf.classes or ())}" for leaf in (other, first)]
                shared = [one for one, leaves in found.items() if one not in differing and leaves[0]]
                shared = [one for one in shared if own[0][one].content != "unreadable"]
                shared = list(dict.fromkeys(self._image_of(own[0][one], own[0]) or one for one in shared))
                raise ambiguous(
                    shards[place].name,
                    f"the shards' schemas differ: {name!r} {texts[0]} here, but {texts[1]} in {shards[0].name}. Write "
                    "the files with one schema, or open those of each kind by themselves.",
                    [({"fields": shared}, "the fields on which they agree")] * bool(shared),
                )
        return {name: cast("list[Leaf]", leaves) for name, leaves in found.items() if name not in differing}

    @staticmethod
    def _image_of(leaf: Leaf, leaves: Mapping[str, Leaf]) -> str | None:
        """Return the name of the struct of `bytes` and `path` that a leaf belongs to, if that may be an image."""
        parent, _, member = leaf.name.rpartition("/")
        stored, path = leaves.get(f"{parent}/bytes"), leaves.get(f"{parent}/path")
        is_pair = stored and path and stored.content == "bytes" and member in ("bytes", "path")
        return parent if is_pair and leaf.declared in ("Image", None) else None

    def _classes_of(self, name: str) -> Classes:
        """Return the categories of a column, from every split so that each gives a name the same number."""
        if name not in self._categories:
            names = []
            for shard in self._every_shard:
                leaf = self._leaves(shard).get(name)
                names += _categories(shard, leaf) if leaf and leaf.content == "text" and not leaf.shape else []
            self._categories[name] = tuple(filter(None, dict.fromkeys(map(class_name, names))))
        return self._categories[name]

    def _stored(self, shards: Sequence[Shard], leaves: list[Leaf], files: FileGroup | None) -> Column:
        first, pairs = leaves[0], list(zip(shards, leaves, strict=True))
        is_whole_number = first.dtype.kind in "iub" and first.content == "numbers" and not first.shape
        if is_whole_number and not (first.classes or first.as_text) and any(s.has_nulls(leaf) for s, leaf in pairs):
            leaves = [dataclasses.replace(leaf, dtype=np.dtype(np.float64)) for leaf in leaves]
        if files is None:
            if first.field == ArrowText.field and not (first.as_text or shards[0].is_mapped):
                return ArrowText(shards[0].arrays(first))
            column = GroupColumn(shards, leaves, None)
            if len(column) and (sample_bytes(column.field) or np.inf) <= _JOINED_ROW_BYTES:
                with contextlib.suppress(DataError):
                    return MemoryColumn(column.read_rows(np.arange(len(column)), ReadContext()), column.field)
            return column
        stored = cast("Sequence[FileShard]", shards)
        if first.as_text or first.is_categorical or first.content == "unreadable":
            return GroupColumn(shards, leaves, files)
        if not all(shard.stores_whole(leaf) for shard, leaf in zip(stored, leaves, strict=True)):
            return GroupColumn(shards, leaves, files)
        whole = WholeValues(stored, leaves, files)
        return Utf8(whole) if first.content == "text" else whole

    def _image(self, name: str, stored: Column, paths: Column, is_declared: bool) -> Column | None:
        request, options = self._request, self._request.options
        files = ImageBytes(stored, paths, self._root, options.max_pixels or MAX_PIXELS)
        if is_declared:
            # `datasets` turns each image upright.
            return image_column(files, request.with_options(exif=options.exif is not False), name)
        found = images_if_encoded(files, request, name)
        return found if found is not files or name in (request.fields or ()) else None

    def columns(self, shards: Sequence[Shard], files: FileGroup | None) -> dict[str, Column]:
        """Return the columns of the split that has these shards."""
        request, where = self._request, shards[0].name
        found, offered = self._agreeing(shards), self._leaves(shards[0])
        text = columns_named(request.options.text, "text", self._every_name, where)
        columns: dict[str, Column] = {}
        for name, leaves in found.items():
            first, image = leaves[0], self._image_of(leaves[0], offered)
            if image and name.endswith("/bytes") and f"{image}/path" in found and self._offers(image, offered):
                stored, paths = (self._stored(shards, found[f"{image}/{one}"], files) for one in ("bytes", "path"))
                if (column := self._image(image, stored, paths, first.declared == "Image")) is not None:
                    columns[image] = column
            if image in columns and name not in (request.fields or ()):
                continue
            if first.content == "unreadable" and name not in text:
                self._leave_out(first, where)
                continue
            if name in text and (first.content != "text" or first.shape):
                leaves = [dataclasses.replace(leaf, as_text=True) for leaf in leaves]
            elif first.content == "text":
                leaves = [dataclasses.replace(leaf, classes=None) for leaf in leaves]
            if name not in text and first.is_categorical and (classes := first.classes or self._classes_of(name)):
                leaves = [dataclasses.replace(leaf, classes=classes, dtype=np.dtype(np.int64)) for leaf in leaves]
            column = self._stored(shards, leaves, files)
            if name not in text and first.content == "text" and first.classes and not first.is_categorical:
                column = with_classes(column, first.classes)
            elif name not in text and first.content == "bytes" and not image:
                column = images_if_encoded(column, request, name)
            columns[name] = column
        return with_given_classes(columns, _given_for(request.options.classes, columns, self._every_name), where)

    def _offers(self, image: str, offered: Mapping[str, Leaf]) -> bool:
        return self._request.wants(image) or not offered.keys() >= set(self._request.fields or ())

    def _leave_out(self, leaf: Leaf, where: str) -> None:
        if leaf.name in (self._request.fields or ()):
            raise DataError(f"{where}: {leaf.name!r} holds {leaf.stored_type}, which no field can. Leave it out.")
        self.unreadable[leaf.name] = leaf

    def doubts(self, source: Source) -> list[Doubt]:
        """Return a doubt if some columns were left out."""
        tables = [table for table in source.tables() if table.columns]
        if not self.unreadable or self._request.fields is not None or not tables:
            return []
        kept = [name for name in tables[0].columns if all(name in table.columns for table in tables)]
        left = ", ".join(f"{name!r} ({leaf.stored_type})" for name, leaf in list(self.unreadable.items())[:5])
        return [Doubt(f"no field can hold {left}, which is left out.", [({"fields": kept}, "the others")], True)]


def _given_for(classes: object, columns: Mapping[str, Column], every_name: Sequence[str]) -> object:
    """Return the option `classes` without the columns that this split lacks, or that are not asked for."""
    if not isinstance(classes, Mapping):
        return classes
    return {name: own for name, own in classes.items() if name in columns or name not in every_name}


def _categories(shard: Shard, leaf: Leaf) -> list[str]:
    if not isinstance(shard, FileShard):
        return shard.categories(leaf)
    topic = f"categories of {leaf.name}"
    kept = index_cache.load_or_build(shard.file, topic, lambda: {"names": np.array(shard.categories(leaf), str)})
    return list(kept["names"].tolist())


def _partitions(layout: Layout, files: FileGroup) -> dict[str, Column]:
    """Return a column for each key of folders such as `year=2020/`, whose values the files themselves lack."""
    paths = [path for own in layout.splits.values() for path in own]
    values = [dict(_PARTITION.findall(os.path.relpath(path, layout.root).replace(os.sep, "/"))) for path in paths]
    place_of = {path: place for place, path in enumerate(paths)}
    columns: dict[str, Column] = {}
    for key in (key for key in values[0] if all(key in own for own in values)):
        names = [urllib.parse.unquote(own[key]).replace("__HIVE_DEFAULT_PARTITION__", "") for own in values]

        def error(text: str, problem: str, key: str = key) -> DataError:
            return DataError(f"{layout.name}: {text!r} in {key!r} {problem}")

        labels = folder_labels(names, np.arange(len(names)), None, error)
        rows = np.repeat([place_of[path] for path in files.paths()], files.lengths)
        columns[key] = RowView(labels, rows, labels.field)
    return columns


def describe_files(
    layout: Layout, format_name: str, open_shard: Callable[[File], FileShard], request: Request[Options]
) -> Source:
    """Return the source whose splits are these files."""

    def shard_at(path: str) -> FileShard | DataError:
        try:
            with contextlib.closing(file_at(path)) as file:
                return open_shard(file)
        except DataError as error:
            return error

    opened: dict[str, FileShard] = {}
    errors: dict[str, DataError] = {}
    paths = list(dict.fromkeys(path for own in layout.splits.values() for path in own))
    with progress("Opening files", len(paths)) as advance:
        for path, shard in zip(paths, concurrently(shard_at, paths, is_url(layout.root)), strict=True):
            if isinstance(shard, DataError):
                errors[path] = shard
            else:
                opened[path] = shard
            advance(1)
    fields = _Fields(request, layout.features, layout.root, list(opened.values()))

    def table_of(own: list[str]) -> Table:
        if error := next((errors[path] for path in own if path in errors), None):
            raise error
        if not own:
            raise DataError(f"none of its files is in {layout.root}. Fetch them.")
        shards = [opened[path] for path in own]
        files = FileGroup([shard.file for shard in shards], [sum(shard.lengths) for shard in shards])
        columns = fields.columns(shards, files)
        return files.table(columns | {k: v for k, v in _partitions(layout, files).items() if k not in columns})

    source = source_of_splits(layout.name, format_name, layout.splits, table_of)
    return dataclasses.replace(source, doubts=[*layout.doubts, *fields.doubts(source)])


def describe_in_hand(value: Any, request: Request[Options]) -> Source:
    """Return the source of a pyarrow table, or of a Dataset or DatasetDict of `datasets`. Images are not copied."""
    name, given = f"<{type(value).__name__}>", dict(value) if isinstance(value, Mapping) else {"": value}
    shards = {split: MemoryShard(name, _table_in(one), bool(getattr(one, "cache_files", ()))) for split, one in given.items()}
    tables: dict[str, Table] = {}
    # The paths of images in hand are the user's own, so they may lead anywhere.
    fields = _Fields(request, {}, None, list(shards.values()))
    for split, one in given.items():
        tables[split] = Table(fields.columns([shards[split]], None))
        # A Dataset that was shuffled, filtered or cut lists its rows, and keeps its table whole.
        if (indices := getattr(one, "_indices", None)) is not None:
            rows = indices.column(0).to_numpy().astype(np.int64)
            tables[split] = dataclasses.replace(tables[split].take(rows), origin=None)
    source = Source(name, "arrow", tables.pop("", None), tables)
    return dataclasses.replace(source, doubts=fields.doubts(source))


def _table_in(value: Any) -> pa.Table:
    if isinstance(value, pa.Table | pa.RecordBatch):
        return pa.table(value)
    return value.data.table.replace_schema_metadata(value.features.arrow_schema.metadata)
