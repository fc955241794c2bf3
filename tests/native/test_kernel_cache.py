"""Compiled kernels are kept between runs, and never outlive the sources that they were compiled from."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import batchwell as bw
from tests.support import run_python

PROBE = """
from batchwell import probe_constant
from batchwell._native.jit import kernel

@kernel
def scaled(values):
    return values[0] * probe_constant.FACTOR
"""
RUN = """
import sys, numpy as np
if sys.argv[2] == "full":
    import resource
    resource.setrlimit(resource.RLIMIT_FSIZE, (3000, 3000))
if sys.argv[2] == "read-only":
    import tempfile
    # Permissions do not bind root. This is how Numba tries whether it can write.
    tempfile.TemporaryFile = lambda **_: open(".", "w")
from batchwell.probe import scaled
print(scaled(np.array([-3]).astype(sys.argv[1])), "loaded" if scaled.stats.cache_hits else "compiled")
"""


@pytest.fixture
def package(tmp_path):
    """A copy of the package, with one more kernel that takes a constant from another module."""
    ignore = shutil.ignore_patterns("__pycache__")
    copy = shutil.copytree(Path(bw.__file__).parent, tmp_path / "batchwell", ignore=ignore)
    (copy / "probe.py").write_text(PROBE)
    (copy / "probe_constant.py").write_text("FACTOR = 2")
    return copy


def run(package, dtype="int16", disk="ok", **env):
    env = {"NUMBA_CACHE_DIR": str(package.parent / "kernels"), "PYTHONDONTWRITEBYTECODE": "1", **env}
    return run_python(RUN, dtype, disk, cwd=package.parent, env=env).strip()


@pytest.mark.skipif(sys.platform == "win32", reason="limits the size of files")
def test_an_upgrade_on_a_full_disk_runs_no_stale_code(package):
    assert [run(package, "uint16"), run(package, "uint16")] == ["131066 compiled", "131066 loaded"]
    (package / "probe_constant.py").write_text("FACTOR = 10")
    assert [run(package, disk="full"), run(package), run(package)] == ["-30 compiled", "-30 compiled", "-30 loaded"]
    assert len(list(package.parent.rglob("*.nbc"))) == 1


def test_code_with_bounds_checks_is_kept_apart(package):
    assert [run(package), run(package, NUMBA_BOUNDSCHECK="1"), run(package)] == ["-6 compiled"] * 2 + ["-6 loaded"]


def test_a_damaged_file_only_costs_a_compilation(package):
    run(package)
    (file,) = package.parent.rglob("*.nbc")
    content = bytearray(file.read_bytes())
    content[len(content) // 4] ^= 1
    file.write_bytes(content)
    assert [run(package), run(package)] == ["-6 compiled", "-6 loaded"]


def test_a_read_only_install_with_no_home_works(package):
    # Permissions do not bind root, so files stand where the cache folders would go.
    for folder in {path.parent for path in package.rglob("*.py")}:
        (folder / "__pycache__").touch()
    nowhere = dict.fromkeys(("HOME", "XDG_CACHE_HOME", "NUMBA_CACHE_DIR"), os.devnull + "/none")
    assert [run(package, **nowhere), run(package, **nowhere)] == ["-6 compiled"] * 2


def test_kernels_compiled_ahead_load_from_a_read_only_folder(package):
    assert [run(package), run(package, disk="read-only")] == ["-6 compiled", "-6 loaded"]


LOAD = """
import gc, numpy as np, batchwell as bw
from batchwell import transforms as T
list(bw.Loader([np.eye(4)] * 8, 2, shuffle=True, transforms={0: [T.RandomErasing()]}, num_workers=2, processes=True))
bw.from_arrays({"x": np.eye(4)})[[0, 1]]
assert gc.isenabled()
"""


@pytest.mark.skipif(sys.platform == "win32", reason="uses worker processes")
def test_only_a_first_run_says_that_it_compiles_and_only_once(tmp_path):
    env = {**os.environ, "PYTHONPATH": str(Path(bw.__file__).parent.parent), "BATCHWELL_QUIET": ""}
    env["NUMBA_CACHE_DIR"] = str(tmp_path)
    first, second = (
        subprocess.run([sys.executable, "-c", LOAD], env=env, capture_output=True, text=True, check=True, timeout=240)
        for _ in range(2)
    )
    assert ["compiling" in line for line in first.stderr.splitlines()] == [True]
    assert first.stdout + second.stdout + second.stderr == ""


def test_disabling_numba_applies_only_to_the_users_functions(tmp_path):
    code = """
        import h5py, numba, numpy as np, batchwell as bw, batchwell.transforms as T
        images = np.arange(16 * 192).astype(np.uint8).reshape(16, 8, 8, 3)
        with h5py.File("a.h5", "w") as file:
            file.create_dataset("image", data=images, chunks=(1, 8, 8, 3), compression="gzip")
        assert len(list(bw.Loader(bw.open("a.h5"), 4, shuffle=True))) == 4
        (batch,) = bw.Loader(bw.open("a.h5"), 16, transforms={"image": [T.RandomHorizontalFlip(1.0)]})
        assert np.array_equal(batch["image"], images[:, :, ::-1])
        assert numba.njit(plain := lambda: 0) is plain
    """
    run_python(code, cwd=tmp_path, env={"NUMBA_DISABLE_JIT": "1", "NUMBA_CACHE_DIR": str(tmp_path / "kernels")})


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_a_helper_compiles_the_last_transform_and_ends_with_the_first_batch(tmp_path):
    code = """
        import glob, os, time, numpy as np, batchwell as bw
        from pathlib import Path
        from batchwell import transforms as T

        def wait_for_the_helper(batch):
            deadline = time.monotonic() + 100
            while not glob.glob("kernels/*/*transforms*.nbc") and time.monotonic() < deadline:
                time.sleep(0.05)
            print(len(glob.glob("kernels/*/*transforms*.nbc")) > 0)
            return batch

        images = np.arange(4 * 8 * 8 * 3, dtype="u1").reshape(4, 8, 8, 3)
        steps = [{"y": T.PerBatch(wait_for_the_helper, thread_safe=True)}, {"x": T.RandomHorizontalFlip(1.0)}]
        np.savez("a.npz", x=images, y=np.arange(4))
        data = bw.open("a.npz", axes={"x": "nhwc"})
        batch = next(iter(bw.Loader(data, 4, shuffle=True, transforms=steps, num_workers=2, processes=False)))
        print((batch["x"] == images[batch["y"], :, ::-1]).all())
        print("".join(path.read_text() for path in Path("/proc/self/task").glob("*/children")) == "")
    """
    assert run_python(code, cwd=tmp_path, env={"NUMBA_CACHE_DIR": str(tmp_path / "kernels")}).split() == ["True"] * 3
