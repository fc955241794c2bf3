import numpy as np
import pytest

import batchwell as bw


@pytest.mark.parametrize("library", ["zlib", "blosc", "blosc:zstd", "blosc2", "bzip2"])
def test_what_pytables_compresses_reads_back(tmp_path, library):
    tables = pytest.importorskip("tables")
    pytest.importorskip("hdf5plugin")
    x = np.arange(6000, dtype=np.int32).reshape(200, 30)
    with tables.open_file(tmp_path / "d.h5", "w") as file:
        file.create_carray("/", "x", obj=x, chunkshape=(16, 30), filters=tables.Filters(5, library))
    rows = np.random.default_rng(0).permutation(200)
    np.testing.assert_array_equal(bw.open(tmp_path / "d.h5")[rows]["x"], x[rows], strict=True)
