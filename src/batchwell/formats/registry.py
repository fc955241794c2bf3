"""The table of formats, and how a source finds its own."""

from __future__ import annotations

import importlib
from pathlib import Path
from typing import Any, Protocol, cast

from batchwell.dataset.table import Source
from batchwell.errors import DataError, listing, unknown
from batchwell.formats.request import Request

# In the order that they are asked. Each is imported only when its turn comes.
FORMATS = {
    "hdf5": "batchwell.formats.hdf5",
    "numpy": "batchwell.formats.numpy_files",
    "tfds": "batchwell.formats.tfds",
    "folder": "batchwell.formats.images.folder",
    "list": "batchwell.formats.images.list_file",
    "table": "batchwell.formats.images.label_table",
}


class Format(Protocol):
    """A module that reads one kind of source. `source` is a Path that exists, or an object such as an h5py.File."""

    def recognises(self, source: Any) -> bool:
        """Quickly, by content."""

    def describe(self, source: Any, request: Request) -> Source: ...


def _load(name: str) -> Format:
    return cast(Format, importlib.import_module(FORMATS[name]))


def find_format(source: Any, name: str | None) -> Format:
    if name is not None:
        if name not in FORMATS:
            raise ValueError(unknown("format", name, FORMATS))
        return _load(name)
    for candidate in map(_load, FORMATS):
        if candidate.recognises(source):
            return candidate
    if not isinstance(source, Path):
        raise TypeError(
            f"Cannot open a {type(source).__name__}. Pass a path, a glob, a list of files, an h5py.File or a "
            "DataFrame; for arrays in memory use batchwell.from_arrays."
        )
    what = "the file is empty" if source.is_file() and not source.stat().st_size else "the content is not recognised"
    raise DataError(
        f"{source}: {what}. Batchwell reads HDF5, .npy and .npz, image folders, label tables, list files and TFDS "
        f"folders. For images, pass their folder rather than the files. To force a format, pass format= with one of "
        f"{listing(FORMATS)}."
    )
