import numpy as np
import pytest

import batchwell as bw
from tests.support import numbered_images, write_hdf5


@pytest.fixture(scope="session")
def chunked_file(tmp_path_factory):
    """203 images of 192 bytes in compressed chunks of 3 rows, with their row numbers."""
    arrays = {"x": numbered_images(203), "row": np.arange(203)}
    return write_hdf5(tmp_path_factory.mktemp("loader") / "d.h5", arrays, chunks=(3, 8, 8, 3), compression="gzip")


@pytest.fixture
def chunked(chunked_file):
    return bw.open(chunked_file)
