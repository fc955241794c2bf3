"""`from_arrays` reads a large array that is not in memory only as its rows are needed."""

import tracemalloc

import h5py
import numpy as np
import pytest
import tables

import batchwell as bw
from tests.support import assert_same, write_hdf5

VALUES = np.arange(600 * 10_000, dtype="f4").reshape(600, 100, 100)


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return write_hdf5(
        tmp_path_factory.mktemp("lazy") / "a.h5", {"x": VALUES, "y": np.arange(600)}, chunks=(8, 100, 100)
    )


@pytest.mark.parametrize("library", ["h5py", "tables"])
def test_a_lazy_array_is_not_loaded_and_gives_the_stream_of_a_loaded_one(path, library):
    with h5py.File(path) if library == "h5py" else tables.open_file(path) as file:
        lazy = file["x"] if library == "h5py" else file.root.x
        bw.from_arrays({"x": lazy})  # so that imports are not counted
        tracemalloc.start()
        data = bw.from_arrays({"x": lazy})
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        assert peak < VALUES.nbytes / 10
        assert_same(data[[599, 3, 0, 3, 9]], {"x": VALUES[[599, 3, 0, 3, 9]]})
        loaded, loader = (bw.Loader(one, 200, shuffle=True, seed=0) for one in (bw.from_arrays({"x": VALUES}), data))
        batches = iter(loaded)
        next(batches)
        loader.load_state_dict(loaded.state_dict())
        assert_same(list(loader), list(batches))


def test_arrays_of_h5py_outlive_their_file_object(path):
    with h5py.File(path) as file:
        data = bw.from_arrays({"x": file["x"], "y": file["y"]})
    assert_same(data[[7, 500]], {"x": VALUES[[7, 500]], "y": np.array([7, 500])})
