"""Finds the formats and transforms that are built in or installed, and the format of a source."""

from __future__ import annotations

import functools
import warnings
from collections.abc import Iterator
from importlib.metadata import EntryPoint, entry_points
from typing import Any, cast

from batchwell.errors import DataError, listing, unknown
from batchwell.formats.api import Declared, Format, Location, declared_options
from batchwell.formats.layout.refusal import Refusal
from batchwell.formats.layout.signatures import foreign, known_file

FORMAT_GROUP, TRANSFORM_GROUP = "batchwell.formats", "batchwell.transforms"
# These are in the order in which they are asked. Each is imported only when its turn comes.
_BUILT_IN = {
    "hdf5": "batchwell.formats.hdf5",
    "lerobot": "batchwell.formats.lerobot",
    "zarr": "batchwell.formats.zarr",
    "numpy": "batchwell.formats.numpy_files",
    "netcdf3": "batchwell.formats.netcdf3",
    "tfds": "batchwell.formats.tfds",
    "arrow": "batchwell.formats.tables.arrow",
    "parquet": "batchwell.formats.tables.parquet",
    "tar": "batchwell.formats.webdataset",
    "mds": "batchwell.formats.mds",
    "tfrecord": "batchwell.formats.tfds.record_files:TFRecord",
    "array_record": "batchwell.formats.tfds.record_files:ArrayRecord",
    "llmc": "batchwell.formats.tokens:LlmC",
    "megatron": "batchwell.formats.tokens:Megatron",
    "coco": "batchwell.formats.detection.coco",
    "yolo": "batchwell.formats.detection.yolo",
    "voc": "batchwell.formats.detection.voc",
    "folder": "batchwell.formats.images",
    "list": "batchwell.formats.tables.list_file",
    "table": "batchwell.formats.tables.table_file",
    "text": "batchwell.formats.tables.plain_text",
    "patterns": "batchwell.formats.patterns",
    "binary": "batchwell.formats.binary",
}
# Arbitrary numbers can pass for the short signature of an image, or for text.
_EASILY_MISTAKEN = ("folder", "list", "table")
# Their tokens can be read as bare numbers too, and "binary" sees to it that their headers are not.
_TOKEN_FILES = ("llmc", "megatron")
# Each of these finds its own files in a folder, whatever else lies there.
_FOUND_IN_FOLDERS = ("mds", "tfrecord", "array_record", *_TOKEN_FILES)


@functools.cache
def installed(group: str) -> dict[str, EntryPoint]:
    """Return what other packages offer under an entry point group, by name."""
    return {entry.name: entry for entry in sorted(entry_points(group=group), key=lambda entry: entry.name)}


def load(entry: EntryPoint) -> Any:
    """Import what an entry point names. If that fails, the error says which package to mend."""
    try:
        return entry.load()
    except Exception as error:
        if entry.dist is None:
            raise
        raise ImportError(
            f"The plug-in {entry.name!r} cannot be loaded from {entry.value}: {error!r}. "
            f"Upgrade or uninstall the package {entry.dist.name}."
        ) from error


@functools.cache
def formats() -> dict[str, EntryPoint]:
    """Return every format by name. Plug-ins come first, as one may know more about a file than a general format."""
    built_in = {name: EntryPoint(name, module, FORMAT_GROUP) for name, module in _BUILT_IN.items()}
    return {name: entry for name, entry in installed(FORMAT_GROUP).items() if name not in built_in} | built_in


@functools.cache
def _format(name: str) -> Format:
    reader = load(formats()[name])
    return cast(Format, reader() if isinstance(reader, type) else reader)


@functools.cache
def _usable(name: str) -> bool:
    """Tell whether a format loads. A plug-in that does not is reported once, and keeps no other data from opening."""
    if name in _BUILT_IN:
        return True
    try:
        declared_options(_format(name).Options)
    except (ImportError, NameError, AttributeError, TypeError) as error:
        warnings.warn(f"The format {name!r} is left out. {error}", stacklevel=2)
        return False
    return True


def _usable_formats() -> Iterator[tuple[str, Format]]:
    return ((name, _format(name)) for name in formats() if _usable(name))


def all_options() -> dict[str, list[Declared]]:
    """Return the options of all formats by name. Each has its distinct declarations, the built-in one first."""
    options: dict[str, list[Declared]] = {}
    for _, reader in sorted(_usable_formats(), key=lambda item: item[0] not in _BUILT_IN):
        for name, declared in declared_options(reader.Options).items():
            if declared not in options.setdefault(name, []):
                options[name].append(declared)
    return options


def _refuse_rivals(location: Location, name: str) -> None:
    """Refuse a folder that holds the shards of another format too, which would be left out in silence."""
    if name in _FOUND_IN_FOLDERS and location.is_folder():
        names = [other for other in _FOUND_IN_FOLDERS if _format(other).recognises(location)]
        if len(names) > 1:
            cause = f"it holds shards of several formats ({listing(names)}), so it is unclear which hold the samples."
            raise Refusal(str(location.path), cause, [({"format": other}, "only these") for other in names])


def find_format(location: Location, name: str | None, has_dtype: bool = False) -> tuple[str, Format]:
    """Return the format called `name` or, without one, the first that recognises `location`.

    If the user gave a dtype, a file with no sure signature is one with no header.
    """
    if name is not None:
        if name not in formats():
            raise ValueError(f"{unknown('format', name, formats())} CSV, JSON and xlsx are all 'table'.")
        return name, _format(name)
    for candidate, reader in _usable_formats():
        if has_dtype and candidate in _TOKEN_FILES + _EASILY_MISTAKEN and location.is_file():
            return "binary", _format("binary")
        is_first_guess = candidate == _EASILY_MISTAKEN[0] and location.is_file()
        if is_first_guess and location.path and (known := known_file(location.path)):
            raise DataError(f"{location.path}: {known}")
        try:
            if reader.recognises(location):
                _refuse_rivals(location, candidate)
                return candidate, reader
        except DataError:
            # Numbers that start as a zip does would be reported as a damaged one.
            if not has_dtype:
                raise
    path = location.path
    if path is None:
        raise TypeError(
            f"Cannot open a {type(location.value).__name__}. Pass a path, a glob, a list of files, an h5py.File, a "
            "DataFrame or an Arrow table; for arrays in memory use batchwell.from_arrays."
        )
    if known := foreign(path):
        raise DataError(f"{path}: {known}")
    what = "the file is empty" if location.is_file() and not location.file().size else "the content is not recognised"
    raise DataError(
        f"{path}: {what}. Batchwell reads HDF5, Zarr, .npy and .npz, Parquet, Arrow, tar shards, TFRecord, "
        "ArrayRecord, MDS, token files, images, sounds and videos; folders, globs, zips and plain tars of any of "
        "these; tables, list files, COCO, YOLO, VOC, TFDS and LeRobot folders; and path patterns, such as "
        "{'image': '{label}/{id}.png'} with root=. "
        "For a row from each line of plain text, pass format='text'. "
        "For a file with no header, give the type of its numbers, as in dtype='uint16'. "
        f"To force a format, pass format= with one of {listing(formats())}."
    )
