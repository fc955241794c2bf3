"""Reads an array's list of filters, and finds the codec or the plugin that undoes each."""

from __future__ import annotations

import contextlib
import importlib
from collections.abc import Sequence
from typing import NamedTuple

import h5py

from batchwell.codecs.filters import BITSHUFFLE, BLOSC, FLETCHER32, GZIP, LZ4, LZF, NAMES, SHUFFLE, ZSTD, Codec
from batchwell.errors import DataError

# How bitshuffle's parameters name the compression of its blocks.
_BITSHUFFLE_CODECS = {0: 0, 2: LZ4, 3: ZSTD}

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
    number: int
    parameters: tuple[int, ...]

    @property
    def name(self) -> str:
        return _NAMES.get(self.number, f"filter {self.number}")


def filters_of(creation: h5py.h5p.PropDCID) -> tuple[Filter, ...]:
    found = (creation.get_filter(index) for index in range(creation.get_nfilters()))
    return tuple(Filter(number, tuple(parameters)) for number, _, parameters, _ in found)


def codec_of(one: Filter) -> Codec | None:
    """None if only HDF5 can undo the filter."""
    parameters = (*one.parameters, 0, 0, 0, 0, 0)
    if one.number == SHUFFLE:
        return Codec(SHUFFLE, parameters[0])
    if one.number == BITSHUFFLE:
        width, block, codec = parameters[2:5]
        known = width and block % 8 == 0 and codec in _BITSHUFFLE_CODECS
        return Codec(BITSHUFFLE, width, block, _BITSHUFFLE_CODECS[codec]) if known else None
    return Codec(one.number) if one.number in NAMES else None


def library_has(filters: Sequence[Filter]) -> bool:
    return all(h5py.h5z.filter_avail(one.number) for one in filters)


def require_in_library(where: str, filters: Sequence[Filter]) -> None:
    """Make sure that h5py can undo `filters`, in this process."""
    if not library_has(filters):
        with contextlib.suppress(ImportError):
            importlib.import_module("hdf5plugin")
    for one in filters:
        if not library_has([one]):
            fix = "Put its plugin in a folder named by HDF5_PLUGIN_PATH, or rewrite the file with gzip."
            if one.number in _PLUGINS:
                fix = "Install the package that has it: pip install hdf5plugin"
            elif one.number not in _BUILT_IN:
                fix = f"The package hdf5plugin does not have it either. {fix}"
            raise DataError(
                f"{where}: it needs the HDF5 filter {one.name!r} (id {one.number}), which h5py lacks. {fix}"
            )
