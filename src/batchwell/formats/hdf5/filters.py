"""Names an array's filters, and checks that HDF5 has the plugins for them."""

from __future__ import annotations

import contextlib
import importlib
from collections.abc import Iterable
from typing import NamedTuple

import h5py

from batchwell.codecs.filters import BITSHUFFLE, BLOSC, FLETCHER32, GZIP, LZ4, LZF, SHUFFLE, ZSTD
from batchwell.errors import DataError

_BUILT_IN = {GZIP: "gzip", SHUFFLE: "shuffle", FLETCHER32: "fletcher32", 4: "szip", 5: "nbit", 6: "scaleoffset"}
_PLUGINS = {
    307: "bzip2",
    BLOSC: "blosc",
    LZ4: "lz4",
    BITSHUFFLE: "bitshuffle",
    32013: "zfp",
    ZSTD: "zstd",
    32017: "sz",
    32018: "fcidecomp",
    32024: "sz3",
    32026: "blosc2",
    32028: "sperr",
}
_NAMES = {**_BUILT_IN, LZF: "lzf", 305: "lzo", **_PLUGINS}


class Filter(NamedTuple):
    """One of an array's filters, as HDF5 numbers it."""

    number: int
    parameters: tuple[int, ...]

    @property
    def name(self) -> str:
        return _NAMES.get(self.number, f"filter {self.number}")


def filters_of(creation: h5py.h5p.PropDCID) -> tuple[Filter, ...]:
    """Return an array's filters, in the order in which they were applied."""
    entries = (creation.get_filter(index) for index in range(creation.get_nfilters()))
    return tuple(Filter(number, tuple(parameters)) for number, _, parameters, _ in entries)


def require_in_library(where: str, filters: Iterable[Filter]) -> None:
    """Make sure that h5py can undo `filters`, in this process."""
    for needed in filters:
        if h5py.h5z.filter_avail(needed.number):
            continue
        with contextlib.suppress(ImportError):
            importlib.import_module("hdf5plugin")
        if not h5py.h5z.filter_avail(needed.number):
            fix = "Put its plugin in a folder named by HDF5_PLUGIN_PATH, or rewrite the file with gzip."
            if needed.number in _PLUGINS:
                fix = "Install the package that has it: pip install hdf5plugin"
            elif needed.number not in _BUILT_IN:
                fix = f"The package hdf5plugin does not have it either. {fix}"
            raise DataError(
                f"{where}: it needs the HDF5 filter {needed.name!r} (id {needed.number}), which h5py lacks. {fix}"
            )
