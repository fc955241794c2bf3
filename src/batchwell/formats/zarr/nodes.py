"""Finds the groups and arrays of a Zarr store by listing it. Consolidated metadata goes stale, so it is not used."""

from __future__ import annotations

import base64
import contextlib
import functools
import itertools
import json
import math
import os
import struct
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from batchwell._native.arrays import Array
from batchwell.dataset.column import read_decoded
from batchwell.errors import DataError, as_data_error
from batchwell.formats.layout.absent import is_annotation
from batchwell.formats.layout.array_layout import UNNAMED
from batchwell.formats.layout.names import NodePath, is_left_by_tools
from batchwell.formats.layout.trees import Tree
from batchwell.formats.zarr.chunk_files import ChunkFiles, stamp_of
from batchwell.formats.zarr.columns import array_column
from batchwell.formats.zarr.metadata import FILE_NAMES, Unusable, array_spec, sizes
from batchwell.io.context import ReadContext
from batchwell.io.store import File, Store, Unlisted

_MOST_METADATA_BYTES, _MOST_DEPTH = 1 << 28, 32
# A folder without metadata is a group if one of its first few folders, or of theirs, has some.
_PROBED_FOLDERS, _PROBED_DEPTH = 16, 2
# The name of the full resolution of an OME-Zarr image.
OME_IMAGE = "image"
_METADATA_ERRORS = (ValueError, TypeError, LookupError, AttributeError, OverflowError, RecursionError, SyntaxError)


def _parsing(key: str) -> contextlib.AbstractContextManager[None]:
    def message(error: Exception) -> str:
        cause = f"it lacks {error}" if isinstance(error, KeyError) else f"{error!s:.200}"
        return f"{key}: this is not valid Zarr metadata: {cause}. Restore it from its source."

    return as_data_error(_METADATA_ERRORS, message)


class _Document(NamedTuple):
    """A file of metadata, and the JSON object in it."""

    file: File
    content: dict[str, Any]


@dataclass
class ZarrGroup:
    """A group. That of an OME-Zarr image has the paths of its `levels`, the largest first, and their axes."""

    folder: str
    attrs: dict[str, Any]
    levels: list[str] = field(default_factory=list)
    axes: tuple[str, ...] = ()


class ZarrArray:
    """An array. If it cannot be part of a batch, `unusable` says what it holds."""

    def __init__(self, tree: ZarrTree, file: File, meta: dict[str, Any], attrs: dict[str, Any]) -> None:
        self._tree, self._file, self.attrs = tree, file, attrs
        folder = os.path.dirname(file.path)
        self.name = folder.removeprefix(tree.folder).replace(os.sep, "/") or "/"
        self.shape = sizes(meta["shape"], "shape")
        self.size = math.prod(self.shape)
        self.dtype = np.dtype(object)
        self.unusable: str | None = None
        # The group of the OME-Zarr image that the array is a level of.
        self.image: ZarrGroup | None = None
        is_version_2 = meta["zarr_format"] == 2
        names = attrs.get("_ARRAY_DIMENSIONS") if is_version_2 else meta.get("dimension_names")
        has_each_name = isinstance(names, list) and len(names) == len(self.shape)
        self.dimensions = tuple(str(name or "") for name in names or ()) if has_each_name else ()
        self._fill_is_missing = is_version_2 and names is not None and meta.get("fill_value") is not None
        if is_version_2 and not meta.get("dimension_separator"):
            # Early writers nested their keys without saying so.
            meta = meta | {"dimension_separator": "/" if len(self.shape) > 1 and tree.has_folders(folder) else "."}
        try:
            self._spec = array_spec(meta)
            self.dtype = self._spec.dtype
        except Unusable as error:
            self.unusable = str(error)

    @functools.cached_property
    def files(self) -> ChunkFiles:
        """The files of the array's chunks."""
        if self.unusable:
            raise DataError(
                f"{self._tree.where}: the array {self.name!r} holds {self.unusable}, which cannot be part of a batch. "
                "Leave it out of the fields, or save it as numbers or text."
            )
        self._tree.arrays_read.append(self)
        return ChunkFiles(self._tree.where, self._file, self._spec)

    def __getitem__(self, everything: tuple[()]) -> Array:
        column = array_column(self.files, self.name, self.shape, None)
        return np.asarray(read_decoded(column, np.zeros(1, np.int64), ReadContext())[0])

    def cf_attribute(self, name: str) -> Any:
        """Return an attribute as netCDF would have it. xarray spells `_FillValue` its own way in each version."""
        value = self.attrs.get(name)
        if name == "_FillValue" and self._fill_is_missing and self.image is None:
            fill = np.frombuffer(self._spec.fill, self.dtype)
            # Zarr 2 gives every array a fill value, which is 0 unless it is set. In plain integers, 0 is a value.
            is_plain = self.dtype.kind != "f" and self.attrs.keys().isdisjoint(("scale_factor", "add_offset"))
            return value if is_plain and not fill.any() else fill
        if name == "_FillValue" and isinstance(value, str):
            with contextlib.suppress(ValueError, struct.error):
                return struct.unpack("<d", base64.b64decode(value))[0]
        return value


class ZarrTree(Tree):
    """The Zarr store at `folder` of `store`, which the user knows as `where`.

    A lone array appears as the one child of a group.
    """

    dead_end = "a folder with no metadata"

    def __init__(self, store: Store, where: str, folder: str) -> None:
        self._store, self.where, self.folder = store, where, folder
        self.arrays_read: list[ZarrArray] = []
        self._nodes: dict[str, ZarrGroup | ZarrArray | None] = {}
        top = self._node(folder)
        if top is None:
            raise DataError(
                f"{where}: there is no zarr.json, .zgroup or .zarray, so this is not a Zarr store. If it is a copy of "
                "one, check that the files whose names start with a dot were copied too."
            )
        self._lone = top if isinstance(top, ZarrArray) else None
        super().__init__(ZarrGroup(folder, top.attrs) if self._lone else top)

    def _folders(self, folder: str) -> Iterator[str]:
        try:
            names = (os.path.basename(key) for key, is_folder in self._store.list(folder) if is_folder)
            yield from (name for name in names if not is_left_by_tools(name))
        except (FileNotFoundError, NotADirectoryError):
            return
        except Unlisted:
            if not self._consolidated and folder == self.folder:
                raise Unlisted(
                    f"{self.where}: the server cannot list the store's arrays. Call zarr.consolidate_metadata on it, "
                    "or open each array by its own URL and pair them with batchwell.zip."
                ) from None
            start = f"{folder}/"
            below = (path.removeprefix(start) for path in self._consolidated if path.startswith(start))
            yield from {path.partition("/")[0] for path in below}

    @functools.cached_property
    def _consolidated(self) -> list[str]:
        """The nodes that the store's top lists. That can be stale, so a listing comes first."""
        names = []
        if document := self._json(f"{self.folder}/zarr.json"):
            with _parsing(document.file.path):
                names = list((document.content.get("consolidated_metadata") or {}).get("metadata", ()))
        elif document := self._json(f"{self.folder}/.zmetadata"):
            with _parsing(document.file.path):
                names = [key.rpartition("/")[0] for key in document.content["metadata"]]
        return [f"{self.folder}/{name}" for name in names if name]

    def has_folders(self, folder: str) -> bool:
        """Tell whether the first few entries of a folder include another."""
        with contextlib.suppress(Unlisted):
            first = itertools.islice(self._store.list(folder), _PROBED_FOLDERS)
            return any(is_folder and os.path.basename(key).isdigit() for key, is_folder in first)
        return False

    def _json(self, key: str) -> _Document | None:
        if stamp_of(self._store, key) is None:
            return None
        file = File(self._store, key)
        with _parsing(key), contextlib.closing(file):
            if file.size > _MOST_METADATA_BYTES:
                raise ValueError(f"it has {file.size:,} bytes, and the limit is {_MOST_METADATA_BYTES:,}")
            if not isinstance(content := json.loads(file.read(0, file.size)), dict):
                raise TypeError("it is not a JSON object")
        return _Document(file, content)

    def _holds_metadata(self, folder: str, depth: int) -> bool:
        inside = [f"{folder}/{name}" for name in itertools.islice(self._folders(folder), _PROBED_FOLDERS)]
        marks = (f"{inner}/{mark}" for inner in inside for mark in FILE_NAMES)
        if any(stamp_of(self._store, key) for key in marks):
            return True
        return depth > 1 and any(self._holds_metadata(inner, depth - 1) for inner in inside)

    def _load(self, folder: str) -> ZarrGroup | ZarrArray | None:
        document = None if os.path.isfile(folder) and folder != self.folder else self._first_json(folder)
        if document is None:
            return ZarrGroup(folder, {}) if self._holds_metadata(folder, _PROBED_DEPTH) else None
        file, meta = document
        version = 3 if file.path.endswith(".json") else 2
        with _parsing(file.path):
            if meta["zarr_format"] != version:
                raise ValueError(f"its version is {meta['zarr_format']!r:.20}")
            if version == 3:
                attrs = dict(meta.get("attributes") or {})
                is_array = {"array": True, "group": False}[meta["node_type"]]
            else:
                zattrs = self._json(f"{folder}/.zattrs")
                attrs = zattrs.content if zattrs else {}
                is_array = file.path.endswith(".zarray")
            if is_array:
                return ZarrArray(self, file, meta, attrs)
        return ZarrGroup(folder, attrs, *_ome_levels(attrs))

    def _first_json(self, folder: str) -> _Document | None:
        return next(filter(None, (self._json(f"{folder}/{name}") for name in FILE_NAMES)), None)

    def _node(self, folder: str) -> ZarrGroup | ZarrArray | None:
        if folder not in self._nodes:
            if folder.count("/") - self.folder.count("/") > _MOST_DEPTH:
                raise DataError(
                    f"{self.where}: its groups are nested more than {_MOST_DEPTH} deep, which is the limit. "
                    "Open an inner group by its own path."
                )
            self._nodes[folder] = self._load(folder)
        return self._nodes[folder]

    def _child(self, group: ZarrGroup, name: str) -> ZarrGroup | ZarrArray | None:
        if self._lone:
            return self._lone if name == UNNAMED else None
        if group.levels and name == OME_IMAGE:
            name = group.levels[0]
        # A name comes from the user or from metadata, and may not lead out of the store.
        if {"", ".", ".."} & set(name.replace("\\", "/").split("/")) or "\0" in name:
            return None
        child = self._node(f"{group.folder}/{name}")
        if isinstance(child, ZarrArray) and name in group.levels:
            axes = group.axes or tuple("tczyx"[-len(child.shape) :])
            child.image = group
            if len(axes) == len(child.shape):
                child.dimensions = axes
        return child

    def has_larger_unread_array(self) -> bool:
        """Tell whether an array that was met but not read, and is no label or mask, is larger than all that were."""
        if self._lone:
            return False
        # Paths in `fields` lead straight to their arrays. Listing their groups pays only if chunks are absent.
        with contextlib.suppress(DataError, Unlisted):
            groups = {array.files.folder.rpartition("/")[0] for array in self.arrays_read if array.files.has_gaps}
            for folder in groups:
                for name in self._folders(folder):
                    self._node(f"{folder}/{name}")
        largest = max((array.size for array in self.arrays_read), default=0)
        arrays = (node for node in self._nodes.values() if isinstance(node, ZarrArray))
        return any(array.size > largest and not is_annotation(array.name) for array in arrays)

    def below(self, group: Any, path: NodePath) -> Any:
        for name in path:
            group = self._child(group, name) if isinstance(group, ZarrGroup) else None
        return group

    def child_names(self, group: ZarrGroup) -> list[str]:
        if self._lone:
            return [UNNAMED]
        levels = {path.partition("/")[0] for path in group.levels}
        names = sorted(name for name in self._folders(group.folder) if name not in levels)
        return list(dict.fromkeys([OME_IMAGE, *names])) if levels else names

    def is_array(self, value: object) -> bool:
        return isinstance(value, ZarrArray)

    def is_group(self, value: object) -> bool:
        return isinstance(value, ZarrGroup)

    def holds_values(self, array: ZarrArray) -> bool:
        return array.dimensions != (array.name.rpartition("/")[2],)

    def identity(self, group: ZarrGroup) -> str:
        return self._store.canonical(group.folder)


def _ome_levels(attrs: dict[str, Any]) -> tuple[list[str], tuple[str, ...]]:
    """Return the levels and the axes of the image that a group's attributes describe, if they describe one."""
    with contextlib.suppress(*_METADATA_ERRORS):
        image = attrs.get("ome", attrs)["multiscales"][0]
        axes = tuple(str(axis if isinstance(axis, str) else axis["name"]) for axis in image.get("axes", ()))
        return [str(level["path"]) for level in image["datasets"]], axes
    return [], ()
