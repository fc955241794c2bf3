import numpy as np
import pytest

from tests.formats.hdf5.layout_support import write


@pytest.fixture(params=["h5", "npz", "zarr"])
def saved(request, tmp_path):
    """A function that saves arrays under their paths, in each format whose files are trees."""

    def save(arrays, name="file"):
        path = tmp_path / f"{name}.{request.param}"
        path.parent.mkdir(parents=True, exist_ok=True)
        if request.param == "h5":
            write(path, arrays)
        elif request.param == "npz":
            np.savez(path, **arrays)
        else:
            group = pytest.importorskip("zarr").open_group(path, mode="w")
            for key, values in arrays.items():
                group.create_array(key, data=np.asarray(values), config={"write_empty_chunks": True})
        return path

    return save


@pytest.fixture
def root(tmp_path):
    """A folder whose name would mean something in a glob or a pattern."""
    return tmp_path / "data [v2] {new}"
