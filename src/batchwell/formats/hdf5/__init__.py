"""HDF5 files in any layout."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import h5py

from batchwell.dataset.table import Source, Table
from batchwell.formats.hdf5.columns import array_column
from batchwell.formats.request import Request
from batchwell.storage.hdf5.handles import Hdf5File


def recognises(source: Any) -> bool:
    return isinstance(source, h5py.File) or (isinstance(source, Path) and h5py.is_hdf5(source))


def describe(source: Any, request: Request) -> Source:
    file = Hdf5File(source)
    with file.opened() as root:
        names = request.fields or [name for name, node in root.items() if isinstance(node, h5py.Dataset)]
        return Source(file.name, "hdf5", Table({name: array_column(file, root[name]) for name in names}))
