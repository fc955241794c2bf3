"""Makes the columns of each split from the leaves of its shards, and applies the options."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any, cast

import numpy as np
from pyarrow import types

from batchwell.codecs.decoding import MAX_PIXELS
from batchwell.dataset.column import Column
from batchwell.dataset.field import POINT_KINDS, TIMED_KINDS, Field, sample_bytes
from batchwell.dataset.memory import MemoryColumn
from batchwell.dataset.schema import refuse_other_spellings
from batchwell.errors import DataError
from batchwell.formats.api import Request
from batchwell.formats.columnar.columns import ArrowText, GroupColumn, WholeValues
from batchwell.formats.columnar.image_lists import image_lists
from batchwell.formats.columnar.media_bytes import ImageBytes, ImageListBytes
from batchwell.formats.columnar.nesting import with_whole_values
from batchwell.formats.columnar.schema import DECLARED_KINDS, Leaf, leaves_of, media_of
from batchwell.formats.columnar.shards import FileShard, Shard
from batchwell.formats.columnar.unify import unified, with_nulls_typed
from batchwell.formats.columns.class_names import with_classes
from batchwell.formats.columns.images import image_column, images_if_encoded
from batchwell.formats.columns.labels import Classes, class_name, columns_named
from batchwell.formats.columns.media import media_column, media_if_encoded
from batchwell.formats.columns.spans import FileGroup, Utf8
from batchwell.formats.layout.refusal import Choice, Refusal
from batchwell.io.context import ReadContext

# In a table in hand, rows up to this size are joined into one array, since its chunks are slow to pick from.
_JOINED_ROW_BYTES = 256


def _leaves_by_shard(shards: Sequence[Shard], features: Mapping[str, Any]) -> dict[Shard, dict[str, Leaf]]:
    """Return the leaves of each shard. Neighbours with one schema share them, since there may be thousands."""
    schemas: list[dict[str, Leaf]] = []
    places = []
    for previous, shard in zip([None, *shards], shards, strict=False):
        if not (previous and previous.schema.equals(shard.schema, check_metadata=True)):
            schemas.append(leaves_of(shard.schema, features, shard.name))
        places.append(len(schemas) - 1)
    typed = with_nulls_typed(schemas)
    return {shard: typed[place] for shard, place in zip(shards, places, strict=True)}


def _has_nulls(shards: Sequence[Shard], leaves: Sequence[Leaf]) -> bool:
    return any(shard.has_nulls(leaf) for shard, leaf in zip(shards, leaves, strict=True))


def _column_in_hand(shards: Sequence[Shard], leaves: list[Leaf], is_as_stored: bool) -> Column:
    """Return the quickest column of a table in memory."""
    shard, leaf = shards[0], leaves[0]
    if is_as_stored and leaf.field == ArrowText.field and not shard.is_mapped:
        return ArrowText(shard.arrays(leaf))
    if is_as_stored and leaf.field == Field(leaf.dtype, ()) and len(shard.lengths) == 1:
        (array,) = shard.arrays(leaf)
        if types.is_floating(array.type) or (types.is_integer(array.type) and not array.null_count):
            return MemoryColumn(array.to_numpy(zero_copy_only=False).astype(leaf.dtype, copy=False), leaf.field)
    column = GroupColumn(shards, leaves, None)
    if len(column) and (sample_bytes(column.field) or np.inf) <= _JOINED_ROW_BYTES:
        with contextlib.suppress(DataError):
            return MemoryColumn(column.read_rows(np.arange(len(column)), ReadContext()), column.field)
    return column


def _stored_column(shards: Sequence[Shard], leaves: list[Leaf], files: FileGroup | None) -> Column:
    """Return the quickest column that gives the leaves' field. `files` is None for a table in hand."""
    first = leaves[0]
    is_whole_number = first.dtype.kind in "iub" and first.content == "numbers" and not first.shape
    if is_whole_number and not (first.classes or first.as_text) and _has_nulls(shards, leaves):
        leaves = [replace(leaf, dtype=np.dtype(np.float64)) for leaf in leaves]
    if (direct_column := shards[0].direct_column(leaves[0])) is not None:
        return direct_column
    is_as_stored = not any(leaf.as_text or leaf.is_converted or leaf.content == "objects" for leaf in leaves)
    if files is None:
        return _column_in_hand(shards, leaves, is_as_stored)
    stored = cast("Sequence[FileShard]", shards)
    if not (is_as_stored and all(shard.stores_whole(leaf) for shard, leaf in zip(stored, leaves, strict=True))):
        return GroupColumn(shards, leaves, files)
    whole = WholeValues(stored, leaves, files)
    return Utf8(whole) if first.content == "text" else whole


def _media(column: Column, leaf: Leaf, request: Request[Any], name: str) -> Column:
    """Return the media in a column of bytes, or the images in lists of them, if it is declared or starts as such."""
    kind = DECLARED_KINDS.get(leaf.declared or "")
    if not leaf.shape:
        return media_column(column, request, name, kind) if kind else media_if_encoded(column, request, name)
    if len(leaf.shape) > 1 or kind in TIMED_KINDS:
        return column
    return image_lists(
        column, functools.partial(image_column if kind else images_if_encoded, request=request, name=name)
    )


def _range_index(shards: Sequence[Shard]) -> dict[str, Column]:
    """Return a named index such as 1, 2, 3, of which pandas stores only the bounds. Stale ones do not fit the rows."""
    with contextlib.suppress(ValueError, TypeError, LookupError, ArithmeticError, RecursionError):
        indexes = []
        for shard in shards:
            indexes.append(shard.schema.pandas_metadata["index_columns"][0])
            if indexes[-1]["name"] is None:
                return {}
        ranges = [range(index["start"], index["stop"], index["step"]) for index in indexes]
        (name,) = {index["name"] for index in indexes}
        if list(map(len, ranges)) == [sum(shard.lengths) for shard in shards]:
            values = np.concatenate([run.start + run.step * np.arange(len(run), dtype=np.int64) for run in ranges])
            return {str(name): MemoryColumn(values, Field(values.dtype, ()))}
    return {}


def _as_points(shards: Sequence[Shard], leaves: list[Leaf], kind: str) -> list[Leaf]:
    """Fix the number of coordinates, which a schema may leave open, at that of the first box or point."""
    lengths = (shard.first_length(leaf) for shard, leaf in zip(shards, leaves, strict=True))
    shape = (*leaves[0].shape[:-1], next(filter(None, lengths), 4 if kind == "boxes" else 2))
    return [replace(leaf.with_shape(shape), is_converted=True) for leaf in leaves]


class Fields:
    """The fields of one source.

    Args:
        request: What the user asked for, with the option `text` and those of images.
        shards: The shards of all the splits.
        features: What the folder says of the columns, which counts before what the shards say.
        root: The folder within which the paths of images must lead, or None if they may lead anywhere.
    """

    def __init__(
        self, request: Request[Any], shards: Sequence[Shard], features: Mapping[str, Any], root: str | None
    ) -> None:
        self._request, self._root = request, root
        self._leaves = with_whole_values(_leaves_by_shard(shards, features), request)
        self._names = dict.fromkeys(name for leaves in self._leaves.values() for name in leaves)
        self._asked = None if request.fields is None else set(request.fields)

    def _wanted(self, offered: Mapping[str, Leaf]) -> list[str]:
        """Return the leaves that the fields asked for are made from, or all of them if a name is unknown."""
        images = {name: media_of(leaf, offered) for name, leaf in offered.items()}
        if self._asked is None or not self._asked <= {*offered, *images.values()}:
            return list(offered)
        return [name for name in offered if name in self._asked or images[name] in self._asked]

    def _agreeing(self, shards: Sequence[Shard], text: Sequence[str]) -> dict[str, list[Leaf]]:
        """Return each wanted leaf as every shard is to read it. Refuse those asked for that no field can hold."""
        schemas = [self._leaves[shard] for shard in shards]
        offered = {name: leaf for leaves in schemas for name, leaf in leaves.items()}
        agreeing: dict[str, list[Leaf]] = {}
        faults: dict[str, tuple[str, str]] = {}
        for name in self._wanted(offered):
            present = [leaves[name] for leaves in schemas if name in leaves]
            if len(present) < len(shards) or not (leaves := unified(present)):
                faults[name] = _disagreement(name, shards, [leaves.get(name) for leaves in schemas])
            elif leaves[0].content == "unreadable" and name not in text:
                faults[name] = shards[0].name, f"{name!r} holds {leaves[0].describe()}, which no field can."
            else:
                agreeing[name] = leaves
        for name, (where, cause) in faults.items():
            if self._asked is None or {name, media_of(offered[name], offered)} & self._asked:
                others = dict.fromkeys(media_of(offered[other], offered) or other for other in agreeing)
                raise Refusal(where, cause, [({"fields": list(others)}, "the other fields")] if others else [])
        return agreeing

    def _categories(self, name: str, shards: Iterable[Shard]) -> Classes:
        """Return the categories that a column of text has in some shards, in their stored order."""
        parts = {
            shard.name: dict(enumerate(map(class_name, shard.categories(leaf))))
            for shard in shards
            if (leaf := self._leaves[shard].get(name)) and leaf.content == "text" and not leaf.shape
        }
        if self._request.options.classes is None:
            refuse_other_spellings(name, list(parts.values()), list(parts))
        return tuple(filter(None, dict.fromkeys(text for part in parts.values() for text in part.values())))

    def _struct_of_files(
        self, name: str, shards: Sequence[Shard], agreeing: Mapping[str, list[Leaf]], files: FileGroup | None
    ) -> dict[str, Column]:
        """Return the column of a struct of `bytes` and `path`, unless it turns out not to hold media."""
        request, leaves = self._request, agreeing[f"{name}/bytes"]
        stored, paths = (_stored_column(shards, agreeing[f"{name}/{part}"], files) for part in ("bytes", "path"))
        has_nulls = functools.partial(_has_nulls, shards, leaves)
        with_files = ImageListBytes if leaves[0].shape else ImageBytes
        encoded = with_files(stored, paths, has_nulls, self._root, request.options.max_pixels or MAX_PIXELS)
        if leaves[0].sample_rate and request.options.sample_rate is None:
            request = request.with_options(sample_rate=leaves[0].sample_rate)
        if leaves[0].declared is None or (leaves[0].shape and leaves[0].declared != "Image"):
            column = _media(encoded, leaves[0], request, name)
            return {name: column} if column is not encoded or name in (self._asked or ()) else {}
        if (mode := leaves[0].image_mode) and request.options.mode is None and request.options.decodes:
            if mode not in ("RGB", "L"):
                choices: list[Choice] = [({"mode": "unchanged"}, "as they are stored"), ({"mode": "RGB"}, "in colour")]
                cause = f"`datasets` converts the images {name!r} to the mode {mode!r}, which Batchwell does not."
                raise Refusal(shards[0].name, cause, choices)
            request = request.with_options(mode=mode)
        return {name: _media(encoded, leaves[0], request, name)}

    def _column(self, shards: Sequence[Shard], leaves: list[Leaf], files: FileGroup | None, as_text: bool) -> Column:
        """Return one leaf's column, with its categories, its classes and its number of coordinates settled."""
        first, name = leaves[0], leaves[0].name
        if self._request.options.classes is None and any(leaf.stored_classes for leaf in leaves):
            parts = [dict(enumerate(leaf.stored_classes or leaf.classes or ())) for leaf in leaves]
            refuse_other_spellings(name, parts, [shard.name for shard in shards])
        if as_text and (first.content != "text" or first.shape):
            return _stored_column(shards, [replace(leaf, as_text=True) for leaf in leaves], files)
        if first.content == "text":
            is_categorical = any(leaf.is_categorical for leaf in leaves) and not (as_text or first.classes)
            # A split that has only blanks takes the categories of the others.
            if is_categorical and (classes := self._categories(name, shards) or self._categories(name, self._leaves)):
                leaves = [
                    replace(leaf, classes=classes, dtype=np.dtype(np.int64), is_converted=True) for leaf in leaves
                ]
                return _stored_column(shards, leaves, files)
            column = _stored_column(shards, [replace(leaf, classes=None) for leaf in leaves], files)
            return with_classes(column, first.classes) if first.classes and not as_text else column
        kind = self._request.kinds.get(name)
        if kind in POINT_KINDS and len(first.list_lengths) == len(first.shape) > 1 and first.shape[-1] is None:
            leaves = _as_points(shards, leaves, kind)
        return _stored_column(shards, leaves, files)

    def columns(self, shards: Sequence[Shard], files: FileGroup | None) -> dict[str, Column]:
        """Return the columns of the split that has these shards."""
        request, where = self._request, shards[0].name
        text = columns_named(request.options.text, "text", self._names, where)
        agreeing = self._agreeing(shards, text)
        offered = self._leaves[shards[0]]
        asked = self._asked or set()
        columns: dict[str, Column] = {}
        for name, leaves in agreeing.items():
            image = media_of(leaves[0], offered)
            if name == f"{image}/bytes" and f"{image}/path" in agreeing:
                columns |= self._struct_of_files(str(image), shards, agreeing, files)
            if image in columns and name not in asked:
                continue
            columns[name] = self._column(shards, leaves, files, name in text)
            if leaves[0].content == "bytes" and not image and name not in text:
                columns[name] = _media(columns[name], leaves[0], request, name)
        return columns | {name: index for name, index in _range_index(shards).items() if name not in offered}


def _disagreement(name: str, shards: Sequence[Shard], leaves: Sequence[Leaf | None]) -> tuple[str, str]:
    """Return the first shard whose leaf does not go with those before it, and how it differs."""
    first = leaves[0]

    def differs(leaf: Leaf | None) -> bool:
        if leaf is None or first is None:
            return leaf is not first
        return unified([first, leaf]) is None

    place = next((place for place, leaf in enumerate(leaves) if differs(leaf)), len(leaves) - 1)
    here, there = (leaf.describe() if leaf else "absent" for leaf in (leaves[place], first))
    return shards[place].name, (
        f"the shards' schemas differ: {name!r} is {here} here, but {there} in {shards[0].name}. Write the files with "
        "one schema, or open those of each kind by themselves."
    )
