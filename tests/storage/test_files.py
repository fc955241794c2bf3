import os

import numpy as np
import pytest

import batchwell as bw
from batchwell.io.context import ReadContext
from batchwell.io.local import local_file
from tests.support import numbered_images, run_python, write_hdf5

CONTENT = np.random.default_rng(0).integers(0, 256, 100_000, np.uint8)


@pytest.fixture
def file(tmp_path):
    CONTENT.tofile(tmp_path / "bytes")
    return local_file(tmp_path / "bytes")


def read(file, offsets, sizes):
    out = np.empty(sum(max(size, 0) for size in sizes), np.uint8)
    file.read_ranges(np.array(offsets), np.array(sizes), out, ReadContext())
    return out


@pytest.mark.parametrize("cold", [False, True])
def test_ranges_are_read_end_to_end(file, cold):
    if cold and hasattr(os, "posix_fadvise"):
        with open(file.path) as handle:
            os.fsync(handle.fileno())
            os.posix_fadvise(handle.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    offsets, sizes = [99_990, 500, 510, 510, 0, 70_000, 500], [10, 10, 0, 30, 7, 9000, 10]
    expected = np.concatenate([CONTENT[offset : offset + size] for offset, size in zip(offsets, sizes, strict=True)])
    np.testing.assert_array_equal(read(file, offsets, sizes), expected)


@pytest.mark.parametrize(("offset", "size"), [(99_995, 10), (-1, 4), (2**62, 4), (10, -4)])
def test_a_range_outside_the_file_is_an_error(file, offset, size):
    with pytest.raises(bw.DataError, match=r"bytes.*truncated or damaged"):
        read(file, [0, offset], [4, size])


@pytest.mark.parametrize("missing", ["1", "posix_fadvise,statx"])
def test_platforms_without_these_calls_read_the_same(tmp_path, missing):
    write_hdf5(tmp_path / "d.h5", {"x": numbered_images(300)})
    code = """
        import os, batchwell as bw
        from batchwell.storage import read_kernels
        from tests.support import assert_same, numbered_images
        data = bw.open("d.h5").with_index()
        for batch in bw.Loader(data, 7, shuffle=True, num_workers=4):
            assert_same(batch["x"], numbered_images(300)[batch["index"]])
        os.truncate("d.h5", 50_000)
        try:
            data[0]
        except bw.DataError:
            print(read_kernels.CAN_READ, read_kernels.CAN_ADVISE)
    """
    assert run_python(code, cwd=tmp_path, env={"BATCHWELL_NO_NATIVE": missing}) == f"{missing != '1'} False\n"
