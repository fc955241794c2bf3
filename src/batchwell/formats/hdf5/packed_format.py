"""Defines what `write` adds to Fuel's layout, and parses it. docs/formats/packed-files.md describes the format."""

from __future__ import annotations

import dataclasses
import json
import math
from dataclasses import dataclass
from typing import Any

import h5py
import numpy as np

from batchwell.dataset.field import KINDS, Field
from batchwell.dataset.matrices import column_names
from batchwell.errors import DataError
from batchwell.formats.hdf5.files import attribute, text_of

VERSION = 3
# The group of the arrays that are not sources.
EXTRAS_GROUP = "_batchwell"
VERSION_ATTRIBUTE, FIELDS_ATTRIBUTE, GROUPS_ATTRIBUTE = "batchwell_format", "batchwell_fields", "batchwell_groups"
TIMES_ATTRIBUTE = "batchwell_times"
# Starts a string that holds JSON in place of what HDF5's strings cannot hold.
ESCAPE = "json:"
# In a row of the scale "nesting", it stands before an array's shape. Any other number is the length of a list.
ARRAY_FOLLOWS = -1
WRITE_AGAIN = "The file is damaged; write it again."


@dataclass(frozen=True)
class PackedImages:
    """How a source's image files decode to the values that were written."""

    dtype: str
    convert: bool
    exif: bool
    max_pixels: int
    # Whether they were opened without a mode, so that transparency shows and nothing is cut. Older files lack it.
    without_mode: bool


@dataclass(frozen=True)
class PackedVideos:
    """How a source's video files decode to the frames that were written."""

    fps: float | None


@dataclass(frozen=True)
class PackedField:
    """One source's entry in the attribute `batchwell_fields`."""

    name: str
    shape: tuple[int | None, ...]
    axes: str | None
    kind: str | None
    classes: tuple[str, ...] | None
    encoded: PackedImages | PackedVideos | None
    escaped: bool
    # Version 2: NumPy's description of a type that is stored as bytes, and the rows that are arrays of their own.
    dtype: Any = None
    large: tuple[int, ...] = ()
    flip_idx: tuple[int, ...] | None = None
    columns: tuple[str, ...] | None = None
    # Version 3: whether the samples are the rows of a matrix at `matrix_path`.
    sparse: bool = False
    rate: float | None = None


def _is_list_of(value: object, *types: type) -> bool:
    return isinstance(value, list) and all(type(item) in types for item in value)


def _is_rate(value: Any) -> bool:
    return value is None or (type(value) in (int, float) and 0 < value < math.inf)


def _parse_decoding(entry: dict[str, Any]) -> PackedImages | PackedVideos:
    if "fps" in entry and _is_rate(entry["fps"]):
        return PackedVideos(entry["fps"])
    entry = {"without_mode": False, **entry}
    options = PackedImages(*(entry[field.name] for field in dataclasses.fields(PackedImages)))
    types = [type(value) for value in dataclasses.astuple(options)]
    if types != [str, bool, bool, int, bool] or options.max_pixels < 1 or not options.dtype.isalnum():
        raise ValueError(f"bad image options {entry!r:.200}")
    if np.dtype(options.dtype).kind not in "biuf":
        raise ValueError(f"no image has the type {options.dtype!r}")
    return options


def _is_valid(entry: dict[str, Any]) -> bool:
    shape, axes, dtype = entry["shape"], entry["axes"], entry["dtype"]
    optional_lists = {"classes": str, "flip_idx": int, "columns": str}
    return (
        isinstance(entry["name"], str)
        and _is_list_of(shape, int, type(None))
        and all(size is None or size >= 0 for size in shape)
        and (axes is None or (isinstance(axes, str) and len(axes) == len(shape)))
        and entry["kind"] in (None, *KINDS)
        and all(entry[key] is None or _is_list_of(entry[key], item) for key, item in optional_lists.items())
        and isinstance(entry["escaped"], bool)
        and isinstance(entry["sparse"], bool)
        and _is_rate(entry["rate"])
        and (dtype is None or not np.lib.format.descr_to_dtype(dtype).hasobject)
        and _is_list_of(entry["large"], int)
    )


def _parse_description(entry: dict[str, Any]) -> PackedField:
    entry = {"dtype": None, "large": [], "flip_idx": None, "columns": None, "sparse": False, "rate": None, **entry}
    if not _is_valid(entry):
        raise ValueError(f"bad entry {entry!r:.200}")
    return PackedField(
        name=entry["name"],
        shape=tuple(entry["shape"]),
        axes=entry["axes"],
        kind=entry["kind"],
        classes=None if entry["classes"] is None else tuple(entry["classes"]),
        encoded=None if entry["encoded"] is None else _parse_decoding(entry["encoded"]),
        escaped=entry["escaped"],
        dtype=entry["dtype"],
        large=tuple(entry["large"]),
        flip_idx=None if entry["flip_idx"] is None else tuple(entry["flip_idx"]),
        columns=None if entry["columns"] is None else column_names(entry["columns"]),
        sparse=entry["sparse"],
        rate=entry["rate"],
    )


def read_descriptions(where: str, root: h5py.File) -> dict[str, PackedField]:
    """Return each source's entry, in the fields' order. There are none in a file that another program wrote."""
    version = attribute(root, VERSION_ATTRIBUTE)
    if version is None:
        return {}
    if not isinstance(version, np.integer) or version < 1:
        raise DataError(
            f"{where}: {VERSION_ATTRIBUTE} is {version!r:.40}, which is not a format version. {WRITE_AGAIN}"
        )
    if version > VERSION:
        raise DataError(
            f"{where}: the file has format version {version}, and this Batchwell reads up to {VERSION}. Upgrade it."
        )
    try:
        entries = json.loads(text_of(attribute(root, FIELDS_ATTRIBUTE)))
        return {source: _parse_description(entry) for source, entry in entries.items()}
    except (ValueError, TypeError, KeyError, AttributeError, RecursionError) as error:
        raise DataError(f"{where}: the attribute {FIELDS_ATTRIBUTE} cannot be read ({error}). {WRITE_AGAIN}") from error


def large_path(source: str, row: int) -> str:
    """Return the path of the array that holds a sample too large for HDF5's heap."""
    return f"{EXTRAS_GROUP}/{source}/row_{row}"


def matrix_path(source: str) -> str:
    """Return the path of the group that holds a sparse source."""
    return f"{EXTRAS_GROUP}/{source}"


def as_bytes_field(field: Field) -> Field:
    """Return the form in which a field is stored if HDF5 lacks its type."""
    return Field(np.dtype(np.uint8), (*field.shape, field.dtype.itemsize))
