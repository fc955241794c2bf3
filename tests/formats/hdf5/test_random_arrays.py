"""Random arrays read as h5py reads them, and directly wherever that is promised."""

import h5py
import numpy as np
import pytest

from batchwell.ext import ReadContext
from tests.formats.hdf5.column_support import FILTERS, assert_reads, column_of, either_path, filter_options

DTYPES = ["u1", "i1", "<i2", ">u2", "<f2", ">f2", "<f4", ">f4", ">i8", "<f8", "?", ">c8", "S5", "<i4,u1,>f8", "(3,)>i2"]


def random_array(path, rng, filters):
    """Write one, and return whether HDF5 misreports the positions of its chunks."""
    shape = tuple(rng.integers(1, rng.choice([4, 14]), rng.integers(1, 5)).tolist())
    dtype, options = np.dtype(rng.choice(DTYPES)), {}
    if filters != "contiguous":
        maxshape = tuple(None if rng.random() < 0.3 else size + int(rng.integers(3)) for size in shape)
        chunks = tuple(
            int(rng.choice([1, size, rng.integers(1, (most or 16) + 1)]))
            for size, most in zip(shape, maxshape, strict=True)
        )
        options = {"chunks": chunks, "maxshape": maxshape, **filter_options(filters)}
    if dtype.kind in "iuf" and rng.random() < 0.5:
        options.update(fillvalue=5, fill_time=rng.choice(["ifset", "never"]) if filters != "contiguous" else None)
    # Few values compress; many do not, and some filters then store the chunk as it is.
    noise = rng.integers(0, 2 if dtype.kind == "b" else rng.choice([2, 256]), np.prod(shape) * dtype.itemsize, np.uint8)
    values = np.ndarray(shape, dtype, noise)
    libver, user_block = rng.choice(["earliest", "latest"]), [None, 512, 4096][rng.integers(3)]
    with h5py.File(path, "w", libver=libver, userblock_size=user_block) as file:
        array = file.create_dataset("x", shape, dtype, **options)
        if rng.random() < 0.7:
            array[...] = values
        else:
            for _ in range(rng.integers(3)):
                box = tuple(slice(start := int(rng.integers(size)), start + int(rng.integers(1, 6))) for size in shape)
                array[box] = values[box]
    unlimited = [axis for axis, most in enumerate(options.get("maxshape", ())) if most is None]
    return libver == "latest" and len(unlimited) == 1 and unlimited != [0]


@either_path
@pytest.mark.parametrize("filters", ["contiguous", *FILTERS])
def test_random_arrays_equal_h5py(tmp_path, monkeypatch, filters, choose_path):
    choose_path(monkeypatch)
    rng = np.random.default_rng([*filters.encode(), len(choose_path.__name__)])
    for number in range(25):
        path = tmp_path / f"{number}.h5"
        misreported = random_array(path, rng, filters)
        with h5py.File(path) as file:
            expected, axis = file["x"][()], int(rng.integers(file["x"].ndim))
        column, expected = column_of(path, row_axis=axis), np.moveaxis(expected, axis, 0)
        assert (column.storage().fallback is not None) == misreported, (number, column.storage())
        assert_reads(column, expected)
        assert_reads(column, expected, rng.integers(len(expected), size=2))


@either_path
@pytest.mark.parametrize("filters", FILTERS)
@pytest.mark.parametrize("chunks", [(1, 30, 100), (70, 7, 33), (200, 30, 100)])
def test_large_reads_on_threads(tmp_path, monkeypatch, filters, chunks, choose_path):
    choose_path(monkeypatch)
    values = np.random.default_rng(0).integers(0, 3, (200, 30, 100)).astype("u2")
    options = {**filter_options(filters), **({"compression_opts": 1} if "gzip" in filters else {})}
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file.create_dataset("x", data=values, chunks=chunks, **options)
    assert_reads(column_of(tmp_path / "a.h5"), values, context=ReadContext(threads=3))
