"""Arrays that are read through h5py."""

import os
import pickle

import h5py
import numpy as np
import pytest

from batchwell import DataError
from batchwell.ext import ReadContext
from tests.formats.hdf5.column_support import assert_reads, column_of, compact, filter_options, read, write
from tests.support import run_python

VALUES = (np.arange(600 * 16, dtype=">i4") % 1000).reshape(600, 16)


def plugin(name):
    return getattr(pytest.importorskip("hdf5plugin"), name)()


@pytest.mark.parametrize("row_axis", [0, 1])
@pytest.mark.parametrize(
    ("reason", "options"),
    [
        ("szip", lambda: {"compression": "szip", "chunks": (64, 8)}),
        ("scaleoffset", lambda: {"scaleoffset": 0, "chunks": (1, 16), "dtype": "<i4"}),
        ("compact", lambda: {"dcpl": compact()}),
        ("blosc2", lambda: {**plugin("Blosc2"), "chunks": (100, 5)}),
        ("bzip2", lambda: {**plugin("BZip2"), "chunks": (600, 16)}),
    ],
)
def test_h5py_reads_the_rest_and_the_column_says_why(tmp_path, reason, options, row_axis):
    if reason == "szip" and "szip" not in h5py.filters.encode:
        pytest.skip("this HDF5 cannot write szip")
    column = column_of(write(tmp_path / "a.h5", VALUES, **options()), row_axis=row_axis)
    expected, context = np.moveaxis(VALUES, row_axis, 0), ReadContext()
    assert reason in column.storage().fallback
    assert (column.blocks(np.arange(3)) is None) == ((column.storage().chunks or (1, 1))[row_axis] == 1)
    assert_reads(column, expected, context=context)
    assert context.bytes_read == VALUES.nbytes
    assert_reads(pickle.loads(pickle.dumps(column)), expected, [5, 2, 5, 0, len(expected) - 1])


def test_many_scattered_rows(tmp_path):
    values = np.arange(1_000_000)
    column = column_of(write(tmp_path / "a.h5", values, scaleoffset=0, chunks=(50_000,)))
    assert_reads(column, values, np.random.default_rng(0).permutation(len(values))[:100_000])


def test_an_unknown_filter_is_named(tmp_path):
    write(tmp_path / "a.h5", VALUES, compression=45_678, allow_unknown_filter=True)
    with pytest.raises(DataError, match=r"a\.h5, /x: .*45678.*HDF5_PLUGIN_PATH"):
        column_of(tmp_path / "a.h5")


def test_plugins_are_needed_only_for_filters_that_h5py_undoes(tmp_path):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        for name in ("lz4", "zstd", "blosc", "bitshuffle-lz4"):
            file.create_dataset(name, data=VALUES, **filter_options(name))
        file.create_dataset("blosc2", data=VALUES, **plugin("Blosc2"))
    code = """
        import sys, pytest
        from tests.formats.hdf5.column_support import column_of, read
        sys.modules["hdf5plugin"] = None
        columns = [column_of(sys.argv[1], name) for name in ("lz4", "zstd", "blosc", "bitshuffle-lz4")]
        assert "numba" not in sys.modules
        print(*(read(column).sum() for column in columns))
        with pytest.raises(ValueError, match="'blosc2'.*pip install hdf5plugin"):
            column_of(sys.argv[1], "blosc2")
        del sys.modules["hdf5plugin"]
        print(read(column_of(sys.argv[1], "blosc2")).sum())
    """
    assert run_python(code, tmp_path / "a.h5").split() == [str(VALUES.sum())] * 5


def virtual(folder, parts=2, absolute=False, **options):
    folder.mkdir(exist_ok=True)
    layout, step = h5py.VirtualLayout(VALUES.shape, VALUES.dtype), len(VALUES) // parts
    for part in range(parts):
        path = write(folder / f"{part}.h5", VALUES[part * step : (part + 1) * step], **options)
        layout[part * step : (part + 1) * step] = h5py.VirtualSource(path if absolute else path.name, "x", (step, 16))
    with h5py.File(folder / "all.h5", "w") as file:
        file.create_virtual_dataset("x", layout)
    return folder / "all.h5"


@pytest.mark.parametrize("absolute", [False, True])
def test_a_virtual_array_can_move_with_its_sources(tmp_path, absolute):
    virtual(tmp_path / "old", absolute=absolute, compression="gzip", chunks=(50, 16))
    (tmp_path / "old").rename(tmp_path / "new")
    column = column_of(tmp_path / "new" / "all.h5")
    assert column.storage().layout == "virtual"
    assert column.blocks(np.array([49, 50])).tolist() == [0, 1]
    assert [os.path.basename(path) for path in column.paths()] == ["all.h5", "0.h5", "1.h5"]
    assert_reads(column, VALUES)


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (os.remove, r"'1\.h5' is missing"),
        (lambda path: write(path, VALUES, name="other"), r"1\.h5"),
        (lambda path: os.truncate(path, 3000), r"1\.h5"),
    ],
)
@pytest.mark.parametrize("opened_before", [False, True])
def test_a_spoilt_source_is_never_zeros(tmp_path, spoil, message, opened_before):
    path = virtual(tmp_path)
    column = column_of(path) if opened_before else None
    spoil(tmp_path / "1.h5")
    with pytest.raises(DataError, match=message):
        read(column) if opened_before else column_of(path)


def test_a_source_with_fewer_rows_than_are_mapped(tmp_path):
    path = virtual(tmp_path)
    write(tmp_path / "1.h5", VALUES[:10])
    with pytest.raises(DataError, match=r"all\.h5"):
        read(column_of(path))


def test_a_changed_source_changes_the_cache_key(tmp_path):
    path = virtual(tmp_path)
    before = column_of(path).cache_key()
    write(tmp_path / "1.h5", VALUES[:300], compression="gzip")
    assert column_of(path).cache_key() != before


def test_a_virtual_array_that_is_its_own_source(tmp_path):
    layout = h5py.VirtualLayout((4,), "i4")
    layout[:] = h5py.VirtualSource(".", "x", (4,))
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file.create_virtual_dataset("x", layout)
    with pytest.raises(DataError, match="its own source"):
        column_of(tmp_path / "a.h5")


def test_a_virtual_array_of_more_files_than_descriptors(tmp_path):
    resource = pytest.importorskip("resource")
    path, limits = virtual(tmp_path, parts=200), resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (len(os.listdir("/dev/fd")) + 64, limits[1]))
    try:
        assert_reads(column_of(path), VALUES)
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)


def test_external_storage(tmp_path):
    pieces = [(tmp_path / "first", 8, 1000), (tmp_path / "second", 0, h5py.h5f.UNLIMITED)]
    path = write(tmp_path / "a.h5", VALUES, external=pieces)
    column = column_of(path)
    assert column.storage().layout == "external"
    assert_reads(column, VALUES)
    os.truncate(tmp_path / "second", 100)
    with pytest.raises(DataError, match=r"second.* was changed"):
        read(column)
    with pytest.raises(DataError, match="second' is truncated"):
        column_of(path)


@pytest.mark.parametrize("options", [{}, {"compression": "gzip"}, {"dcpl": compact()}])
def test_an_external_link_is_read_from_the_file_it_leads_to(tmp_path, options):
    write(tmp_path / "data.h5", VALUES, name="deep/y", **options)
    with h5py.File(write(tmp_path / "a.h5", VALUES + 1, name="deep/y", **options), "r+") as file:
        file["x"], file["group"] = h5py.ExternalLink("data.h5", "/deep/y"), h5py.ExternalLink("data.h5", "/deep")
    for name in ("x", "group/y"):
        column = column_of(tmp_path / "a.h5", name)
        assert column.paths() == [str(tmp_path / "data.h5")]
        assert (column.storage().fallback is None) == ("dcpl" not in options)
        assert_reads(column, VALUES)
