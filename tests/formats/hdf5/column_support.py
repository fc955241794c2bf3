"""Columns of HDF5 arrays, and what h5py says they hold."""

from pathlib import Path

import h5py
import numpy as np
import pytest

from batchwell.ext import Location, ReadContext, Request
from batchwell.formats import hdf5
from batchwell.formats.hdf5.columns import member_columns
from batchwell.formats.hdf5.files import Hdf5File


def write(path, data=None, name="x", file_options=None, **options):
    with h5py.File(path, "w", **(file_options or {})) as file:
        file.create_dataset(name, data=data, **options)
    return path


def column_of(source, name="x", row_axis=0):
    """Ask the format for one array, as `open` does."""
    field, location = f"/{name}", Location(source if isinstance(source, h5py.File) else Path(source))
    request = Request(hdf5.Options(missing="fill"), (field,), {field: "x" * row_axis + "n"})
    return hdf5.describe(location, request).table.columns[field]


def members_of(source, name="x", row_axis=0):
    file = Hdf5File(source)
    with file.opened() as root:
        return member_columns(file, root[name], row_axis)


def read(column, rows=None, context=None):
    rows = np.array(range(len(column)) if rows is None else rows, np.int64)
    return column.read(rows, context or ReadContext())


def _plain(value):
    if isinstance(value, list):
        return [_plain(item) for item in value]
    if isinstance(value, np.ndarray) and value.dtype.kind in "OS":
        return _plain(value.tolist())
    return value.decode("utf-8", "surrogateescape") if isinstance(value, bytes) else value


def assert_equal(actual, expected):
    """`actual` is a batch that holds what h5py gave as `expected`."""
    expected = _plain(expected)
    if isinstance(expected, list):
        assert isinstance(actual, list)
        assert len(actual) == len(expected)
        for actual_item, expected_item in zip(actual, expected, strict=True):
            assert_equal(actual_item, expected_item)
    elif isinstance(expected, str):
        assert actual == expected
    elif expected.dtype.names:
        assert actual.dtype.names == expected.dtype.names
        for name in expected.dtype.names:
            member = actual[name]
            assert_equal(_plain(member) if member.dtype.kind in "OS" else np.array(member, order="C"), expected[name])
    else:
        assert actual.flags.c_contiguous
        assert actual.flags.writeable
        assert actual.dtype.isnative
        # Random bytes hold signalling NaNs, of which NumPy's own comparison may warn.
        with np.errstate(invalid="ignore"):
            np.testing.assert_array_equal(actual, expected.astype(expected.dtype.newbyteorder("=")), strict=True)


def assert_reads(column, expected, rows=None, context=None):
    """Shuffled rows with repeats, unless `rows` are given, equal those of `expected` and fit the column's field."""
    assert len(column) == len(expected)
    if rows is None:
        rng = np.random.default_rng(len(expected))
        rows = rng.permutation(np.concatenate([np.arange(len(expected)), np.arange(len(expected))[:3]]))
    if len(rows):
        actual = read(column, rows, context)
        assert_equal(actual, expected[rows] if isinstance(expected, np.ndarray) else [expected[row] for row in rows])
        if None not in column.field.shape and column.field.dtype.kind not in "UO":
            assert (actual.dtype, actual.shape[1:]) == (column.field.dtype, column.field.shape)


def overwrite(path, offset, data):
    with open(path, "r+b") as file:
        file.seek(offset)
        file.write(data)


def compact():
    creation = h5py.h5p.create(h5py.h5p.DATASET_CREATE)
    creation.set_layout(h5py.h5d.COMPACT)
    return creation


def filter_options(name):
    """Arguments of `create_dataset` for filters that are decoded directly, such as "shuffle+gzip"."""
    options = {}
    for part in name.split("+"):
        if part in ("shuffle", "fletcher32"):
            options[part] = True
        elif part in ("gzip", "lzf"):
            options["compression"] = part
        elif part != "plain":
            plugins = pytest.importorskip("hdf5plugin")
            options.update(
                {
                    "lz4": plugins.LZ4(),
                    "lz4-blocks": plugins.LZ4(nbytes=100),
                    "zstd": plugins.Zstd(),
                    "blosc": plugins.Blosc(),
                    "blosc-zstd": plugins.Blosc("zstd", shuffle=plugins.Blosc.BITSHUFFLE),
                    "bitshuffle": plugins.Bitshuffle(cname="none"),
                    "bitshuffle-lz4": plugins.Bitshuffle(cname="lz4"),
                    "bitshuffle-zstd": plugins.Bitshuffle(nelems=16, cname="zstd"),
                }[part]
            )
    return options


FILTERS = [
    *("plain", "gzip", "shuffle", "fletcher32", "lzf", "shuffle+gzip+fletcher32", "shuffle+lzf"),
    *("lz4", "shuffle+lz4-blocks", "zstd+fletcher32", "blosc", "blosc-zstd"),
    *("bitshuffle", "bitshuffle-lz4", "bitshuffle-zstd"),
]


def only_kernels(monkeypatch):
    """Fail the test if a kernel leaves work to a library's Python call."""
    from batchwell.codecs import filter_kernels

    if filter_kernels.HAS_C_FUNCTIONS:
        monkeypatch.delattr(filter_kernels, "call_library")


def no_kernels(monkeypatch):
    """Act as a platform without pread or the codecs' C functions does."""
    monkeypatch.setattr("batchwell.io.local_kernels.CAN_READ", False)
    monkeypatch.setattr("batchwell.codecs.filter_kernels.HAS_C_FUNCTIONS", False)
    monkeypatch.setenv("BATCHWELL_NO_NATIVE", "pread")


either_path = pytest.mark.parametrize("choose_path", [only_kernels, no_kernels])


def mutated(data, rng, resize=False):
    """`data` with a few bytes changed, most often near its start, where the headers are."""
    data = bytearray(data)
    for _ in range(rng.integers(1, 4)):
        position, damage = rng.integers(min(len(data), rng.choice([24, len(data)]))), rng.integers(6 if resize else 4)
        if damage == 0:
            data[position] ^= 1 << rng.integers(8)
        elif damage == 1:
            data[position] = rng.integers(256)
        elif damage < 4:
            span = len(data[position : position + rng.choice([1, 2, 4, 8])])
            data[position : position + span] = (b"\xff" if damage == 2 else b"\0") * span
        elif damage == 4:
            del data[position + 1 : position + 1 + rng.choice([1, 4, len(data)])]
        else:
            data[position:position] = rng.bytes(rng.choice([1, 4, 3000]))
    return bytes(data)
