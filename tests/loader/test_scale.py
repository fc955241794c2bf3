"""Many files, many paths and many rows."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import h5py
import numpy as np
import pytest

import batchwell as bw
from tests.support import DATA, run_python, write_hdf5

linux_only = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")


@linux_only
def test_memory_does_not_grow_with_the_files_touched(tmp_path):
    with h5py.File(tmp_path / "0.h5", "w") as file:
        for record in range(200):
            file[f"{record}/x"] = np.full(8, record)
    for number in range(1, 200):
        os.link(tmp_path / "0.h5", tmp_path / f"{number}.h5")
    code = """
        import batchwell as bw
        from tests.support import resident_bytes
        loader, sizes = bw.Loader(bw.open("*.h5"), 4000, shuffle=True, memory=1, output="x"), []
        for epoch in range(7):
            assert sum(batch.sum() for batch in loader) == 200 * 8 * sum(range(200))
            sizes.append(resident_bytes())
        # The heap takes two epochs to settle.
        print(sizes[-1] - sizes[2])
    """
    assert int(run_python(code, cwd=tmp_path)) < 4 << 20


@linux_only
def test_workers_share_a_million_paths(tmp_path):
    (tmp_path / "list.txt").write_text("".join(f"train_{row % 5}.png {row % 7}\n" for row in range(1_000_000)))
    code = """
        import sys, batchwell as bw
        from tests.support import resident_bytes
        data, sizes = bw.open("list.txt", root=sys.argv[1]), []
        for workers in (1, 8):
            with bw.Loader(data, 1000, shuffle=True, num_workers=workers, output="path") as loader:
                sizes.append(max(resident_bytes() for _ in loader))
        print(sizes[1] - sizes[0])
    """
    # The threads and their batches take 12 to 17 MiB. A copy of the paths for each would take 130 more.
    assert int(run_python(code, DATA / "csv" / "img", cwd=tmp_path)) < 32 << 20


def test_a_scattered_split_reads_only_its_own_bytes(tmp_path):
    rows = np.random.default_rng(0).permutation(1_000_000)[:100_000]
    path = write_hdf5(tmp_path / "d.h5", {"data/x": np.arange(1_000_000), "indices/train": rows})
    loader = bw.Loader(bw.open(path, split="train"), len(rows), output="x")
    np.testing.assert_array_equal(next(iter(loader)), rows)
    assert loader.stats()["read_amplification"] == 1


@pytest.mark.parametrize("driver", [None, "core"])
def test_two_loaders_read_one_column_of_text_at_once(tmp_path, driver):
    words = [f"word {row}" * (row % 5) for row in range(2000)]
    with (
        h5py.File(write_hdf5(tmp_path / "d.h5", {"text": words}), driver=driver) as file,
        ThreadPoolExecutor(2) as pool,
    ):
        data = bw.open(file)
        loaders = [bw.Loader(data, 50, shuffle=shuffle, num_workers=3, output="text") for shuffle in (False, True)]
        stored, shuffled = pool.map(lambda loader: [word for batch in loader for word in batch], loaders)
    assert stored == words
    assert sorted(shuffled) == sorted(words)


def test_two_runs_with_processes_share_one_file(tmp_path):
    write_hdf5(tmp_path / "d.h5", {"x": np.ones((400, 5000), np.int32)})
    code = "import batchwell as bw; print(sum(b['x'].sum() for b in bw.Loader(bw.open('d.h5'), 8, processes=True)))"
    both = [subprocess.Popen([sys.executable, "-c", code], cwd=tmp_path, stdout=subprocess.PIPE) for _ in range(2)]
    assert [run.communicate(timeout=120)[0] for run in both] == [b"2000000\n"] * 2
