"""HDF5 files in any layout."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import h5py

from batchwell.dataset.table import Source
from batchwell.formats.shared.format import ImageOptions, Location, Request, option


@dataclass(frozen=True)
class Options(ImageOptions):
    records: str | None = option("HDF5: the groups that each hold a record, as 'data/*'.", metavar="PATTERN")


def recognises(location: Location) -> bool:
    source: Any = location.value
    return isinstance(source, h5py.File) or (isinstance(source, Path) and source.is_file() and h5py.is_hdf5(source))


def describe(location: Location, request: Request) -> Source:
    source: Any = location.value
    # Every source is shown to this format first, so the rest of it loads only for HDF5 files.
    from batchwell.formats.hdf5.layouts import describe_file

    return describe_file(source, request)
