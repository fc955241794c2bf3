"""Worker processes give the batches that threads do, and end with their loader."""

import os
import signal
import subprocess
import sys
import threading
import time

import numpy as np
import pytest

import batchwell as bw
from batchwell import transforms as T
from tests.loader.streams import augmented
from tests.support import assert_same, numbered_images, resources

NUMBERS = bw.from_arrays({"n": np.arange(40)})
WORKER_ID = {"n": [T.PerSample(lambda n: os.getpid())]}


def running(pid):
    return subprocess.run(["ps", "-o", "stat=", "-p", str(pid)], capture_output=True).stdout.strip()[:1] not in (
        b"",
        b"Z",
    )


@pytest.mark.parametrize("order", ["full", "blocks"])
def test_processes_give_the_same_stream(chunked, order):
    reference = augmented(chunked, 100, order, pad_last=True)
    with augmented(chunked, 100, order, pad_last=True, num_workers=2, processes=True) as loader:
        assert_same([*loader, *loader], [*reference, *reference])
        assert loader.stats()["bytes_decoded"] == reference.stats()["bytes_decoded"]


@pytest.mark.parametrize("missing", ["", "memfd_create"])
def test_large_batches_come_in_shared_memory_that_the_caller_owns(monkeypatch, missing):
    monkeypatch.setenv("BATCHWELL_NO_NATIVE", missing)
    x = numbered_images(200, (128, 128, 3))
    data = bw.from_arrays({"x": x, "ragged": [np.full(9000 + n, n) for n in range(200)]})
    before = resources()
    with bw.Loader(data, 2, num_workers=1, processes=True) as loader:
        kept = list(loader)
        assert resources()[1] <= before[1] + 1
        for batch in loader:
            batch["x"][:] = 0
        assert_same(next(iter(loader)), data[:2])
    assert_same(kept, [data[start : start + 2] for start in range(0, 200, 2)])
    assert not kept[0]["x"].flags.owndata
    assert resources() == before


def test_workers_start_once_and_end_with_the_loader():
    loader = bw.Loader(NUMBERS, 2, transforms=WORKER_ID, num_workers=2, processes=True, output="n")
    next(iter(loader))
    workers = set(np.concatenate([*loader, *loader, *loader]).tolist())
    assert len(workers - {os.getpid()}) == len(workers) <= 2
    assert all(map(running, workers))
    del loader
    assert not any(map(running, workers))


def test_a_worker_that_dies_is_an_error_and_is_replaced(tmp_path):
    def die_once(n):
        if n == 21 and not (tmp_path / "died").exists():
            (tmp_path / "died").touch()
            os.kill(os.getpid(), signal.SIGKILL)
        return n

    with bw.Loader(NUMBERS, 4, transforms={"n": [T.PerSample(die_once)]}, num_workers=1, processes=True) as loader:
        with pytest.raises(RuntimeError, match="died with signal 9"):
            list(loader)
        assert len(list(loader)) == 10


def test_an_error_in_a_worker_keeps_its_type_and_place():
    def fail(n):
        return 1 // int(n - 9)

    with (
        bw.Loader(NUMBERS, 4, transforms={"n": [T.PerSample(fail)]}, num_workers=1, processes=True) as loader,
        pytest.raises(ZeroDivisionError, match=r"(?s)row 9.*in fail"),
    ):
        list(loader)


def test_what_cannot_be_sent_is_a_clear_error():
    lock = threading.Lock()
    with pytest.raises(TypeError, match="cannot be pickled"):
        list(bw.Loader(NUMBERS, 4, transforms={"n": [T.PerSample(lambda n: lock and n)]}, processes=True))


def test_a_killed_script_without_a_main_guard_leaves_nothing_behind(tmp_path):
    (tmp_path / "train.py").write_text(
        "import os, time, numpy as np, batchwell as bw\n"
        "class Items:\n"
        "    def __len__(self): return 100\n"
        "    def __getitem__(self, row):\n"
        "        time.sleep(0 if row < 4 else 600)\n"
        "        return np.full(100_000, os.getpid())\n"
        "for batch in bw.Loader(Items(), 4, processes=True, num_workers=1):\n"
        "    print(batch[0, 0], flush=True)\n"
    )
    with subprocess.Popen([sys.executable, "train.py"], cwd=tmp_path, stdout=subprocess.PIPE) as script:
        try:
            worker = int(script.stdout.readline())
            for pid in (script.pid, worker) if sys.platform == "linux" else ():
                with open(f"/proc/{pid}/maps") as maps:
                    mapped = maps.read()
                assert "memfd:batchwell" in mapped
                assert "/dev/shm" not in mapped
        finally:
            script.kill()
    deadline = time.monotonic() + 30
    while running(worker) and time.monotonic() < deadline:
        time.sleep(0.1)
    assert not running(worker)
