import os
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest

import batchwell as bw
from batchwell.storage.context import ReadContext
from batchwell.storage.files import SourceFile
from tests.support import numbered_images, run_python, write_hdf5

CONTENT = np.random.default_rng(0).integers(0, 256, 100_000, np.uint8)


@pytest.fixture
def file(tmp_path):
    CONTENT.tofile(tmp_path / "bytes")
    return SourceFile(tmp_path / "bytes")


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


SHUFFLE = (
    "import batchwell as bw; print(sorted(next(iter(bw.Loader([1, 2, 3], 3, shuffle=True))).tolist()), bw.__file__)"
)


def test_a_read_only_install_with_no_home_works(tmp_path):
    # Permissions do not bind root, so files stand where the cache folders would go.
    shutil.copytree(Path(bw.__file__).parent, tmp_path / "batchwell", ignore=shutil.ignore_patterns("__pycache__"))
    for folder in {path.parent for path in tmp_path.rglob("*.py")}:
        (folder / "__pycache__").touch()
    nowhere = dict.fromkeys(("HOME", "XDG_CACHE_HOME", "NUMBA_CACHE_DIR"), os.devnull + "/none")
    assert run_python(SHUFFLE, cwd=tmp_path, env=nowhere).startswith(f"[1, 2, 3] {tmp_path}")
    assert not list(tmp_path.rglob("*.nbi"))


@pytest.mark.skipif(sys.platform == "win32", reason="limits the size of files")
def test_a_full_or_damaged_kernel_cache_only_costs_a_compilation(tmp_path):
    env = {"NUMBA_CACHE_DIR": str(tmp_path)}
    full = "import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (3000, 3000)); "
    assert run_python(full + SHUFFLE, env=env).startswith("[1, 2, 3]")
    indexes = list(tmp_path.rglob("*.nbi"))
    assert indexes
    for index in indexes:
        index.write_bytes(index.read_bytes()[:-40])
    assert run_python(SHUFFLE, env=env).startswith("[1, 2, 3]")
