"""HDF5 files in any layout."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import h5py

from batchwell.dataset.table import Source
from batchwell.formats.request import Request


def recognises(source: Any) -> bool:
    return isinstance(source, h5py.File) or (isinstance(source, Path) and source.is_file() and h5py.is_hdf5(source))


def describe(source: Any, request: Request) -> Source:
    # Every source is shown to this format first, so the rest of it loads only for HDF5 files.
    from batchwell.formats.hdf5.layouts import describe_file

    return describe_file(source, request)
