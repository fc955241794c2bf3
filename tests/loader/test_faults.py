"""Each fault ends in a clear error or a right result."""

import gc
import itertools
import os
import shutil
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import batchwell as bw
from batchwell import transforms as T
from tests.loader.streams import ORDERS, augmented
from tests.support import assert_same, numbered_images, resources, run_python, write_hdf5

X = numbered_images(203)


@pytest.mark.parametrize("workers", [0, 3])
def test_an_error_in_a_worker_is_raised_at_its_own_batch(chunked, workers):
    def fail(rows):
        if 30 in rows:
            raise KeyError("third")
        return rows

    before, taken = resources()[0], []
    with pytest.raises(KeyError, match="third"):
        taken.extend(bw.Loader(chunked, 10, transforms={"row": [T.PerBatch(fail)]}, num_workers=workers))
    assert len(taken) == 3
    assert resources()[0] == before


@pytest.mark.parametrize("order", ["full", "blocks"])
def test_threads_end_with_each_pass_however_it_ends(chunked, order):
    # An epoch that takes next to no time would be made inline.
    slow = T.PerBatch(lambda batch: time.sleep(0.001) or batch, thread_safe=True)
    loader, before = bw.Loader(chunked, 60, transforms=slow, num_workers=3, **ORDERS[order]), resources()[0]
    gc.disable()
    try:
        for _ in range(200):
            iter(loader)
            for _ in loader:
                assert resources()[0] > before
                break
            assert resources()[0] == before
        # A caller that counts its steps never sees the end.
        counted = iter(loader)
        list(itertools.islice(counted, len(loader)))
        assert resources()[0] == before
        left = iter(loader)
        next(left)
        loader.close()
        assert resources()[0] == before
        assert list(left) == []
    finally:
        gc.enable()


def test_a_program_exits_with_a_pass_still_open():
    code = """
        import numpy as np, batchwell as bw
        stream = iter(bw.Loader(bw.from_arrays({"x": np.ones((9000, 4000))}), 100, shuffle=True))
        print(next(stream)["x"].sum())
    """
    assert run_python(code) == "400000.0\n"


@pytest.mark.parametrize("processes", [False, True])
def test_ctrl_c_ends_a_wait_on_a_stuck_worker(processes):
    code = (
        "import signal, time, batchwell as bw\n"
        # A test run that was started in the background ignores Ctrl-C, and so do its children.
        "signal.signal(signal.SIGINT, signal.default_int_handler)\n"
        "def stuck(n):\n"
        "    print('stuck', flush=True)\n"
        "    time.sleep(90)\n"
        "stage = {'n': [bw.transforms.PerSample(stuck)]}\n"
        f"list(bw.Loader(bw.from_arrays({{'n': [1]}}), 1, transforms=stage, processes={processes}))"
    )
    with subprocess.Popen(
        [sys.executable, "-c", code], stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True
    ) as run:
        assert run.stdout.readline() == "stuck\n"
        run.send_signal(signal.SIGINT)
        assert run.communicate(timeout=60)[1].endswith("KeyboardInterrupt\n")


def test_two_loaders_share_one_dataset(chunked):
    expected = [list(augmented(chunked, 16, order)) for order in ORDERS]
    with ThreadPoolExecutor(len(ORDERS)) as pool:
        assert_same(list(pool.map(lambda order: list(augmented(chunked, 16, order, num_workers=2)), ORDERS)), expected)


def test_a_fork_while_loaders_run_harms_neither_side(chunked_file):
    code = """
        import os, sys, batchwell as bw
        from tests.loader.streams import augmented
        from tests.support import assert_same
        data = bw.open(sys.argv[1])
        for order in ("full", "blocks"):
            expected = list(augmented(data, 8, order))
            loader = augmented(data, 8, order, num_workers=2)
            stream = iter(loader)
            for batch in expected[:10]:
                assert_same(next(stream), batch)
                if not (child := os.fork()):
                    try:
                        next(stream)
                    except RuntimeError as error:
                        loader.set_epoch(0)
                        assert_same(list(loader), expected)
                        os._exit("forked" not in str(error))
                    os._exit(1)
                print(os.waitpid(child, 0)[1], end="")
            assert_same(list(stream), expected[10:])
    """
    assert run_python(code, chunked_file) == "0" * 20


@pytest.mark.parametrize("options", [{}, {"chunks": (1, 8, 8, 3), "compression": "gzip"}])
@pytest.mark.parametrize("fault", ["truncated", "rewritten", "replaced", "deleted"])
@pytest.mark.parametrize("reopened", [False, True])
def test_a_file_that_changes_in_mid_epoch_never_gives_other_values(tmp_path, options, fault, reopened):
    path, other = (write_hdf5(tmp_path / name, {"x": x}, **options) for name, x in (("d.h5", X), ("o.h5", 255 - X)))
    os.utime(path, (1, 1))
    data = bw.open(path)
    stream = iter(bw.Loader(data, 10, output="x", num_workers=0))
    taken = [next(stream)]
    {
        "truncated": lambda: os.truncate(path, 3000),
        "rewritten": lambda: shutil.copyfile(other, path),
        "replaced": lambda: other.replace(path),
        "deleted": path.unlink,
    }[fault]()
    if reopened:
        data.close()
    if reopened or fault in ("truncated", "rewritten"):
        with pytest.raises(bw.DataError, match=r"d\.h5"):
            next(stream)
    else:
        assert_same(np.concatenate([*taken, *stream]), X)


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_two_hundred_epochs_leave_memory_descriptors_and_threads_flat(tmp_path):
    x = numbered_images(600, (32, 32, 3))
    write_hdf5(tmp_path / "plain.h5", {"x": x, "y": np.arange(600)})
    write_hdf5(tmp_path / "chunked.h5", {"x": x, "y": np.arange(600)}, chunks=(4, 32, 32, 3), compression="lzf")
    code = """
        import batchwell as bw
        from batchwell import transforms as T
        from tests.support import DATA, resident_bytes, resources
        steps = [T.RandomCrop(32, 4), T.RandomHorizontalFlip(), T.ToFloat()]
        common = {"shuffle": True, "num_workers": 2}
        loaders = [
            bw.Loader(bw.open("plain.h5"), 128, transforms={"x": steps}, **common),
            bw.Loader(bw.open("plain.h5"), 128, transforms={"x": steps}, processes=True, **common),
            bw.Loader(bw.open("chunked.h5"), 128, transforms={"x": steps}, memory="800KiB", **common),
            bw.Loader(bw.open(DATA / "fuel/ilsvrc.hdf5", split="all"), 2, **common),
            bw.Loader(bw.open(DATA / "tfds/array_record/imagenet_resized/64x64", split="train"), 32, **common),
        ]
        figures = []
        for epoch in range(200):
            for loader in loaders:
                for batch in loader:
                    loader.state_dict()
            figures.append((resident_bytes(), resources()))
        early, late = (max(size for size, _ in part) for part in (figures[:100], figures[100:]))
        print(late - early, len({counts for _, counts in figures}))
    """
    growth, different_counts = map(int, run_python(code, cwd=tmp_path).split())
    assert different_counts == 1
    assert growth < 8 << 20


def test_the_garbage_collector_may_end_a_pass_from_a_worker(chunked_file):
    code = """
        import gc, sys, threading, time, batchwell as bw
        gc.set_threshold(20, 1, 1_000_000)
        data = bw.open(sys.argv[1])
        for _ in range(150):
            loader = bw.Loader(data, 4, shuffle=True, num_workers=4)
            cycle = [iter(loader)]
            cycle.append(cycle)
            next(cycle[0])
            del cycle
            next(iter(loader))
        gc.collect()
        while threading.active_count() > 1:
            time.sleep(0.01)
        print("ended")
    """
    assert run_python(code, chunked_file, timeout=120) == "ended\n"


def test_ctrl_c_in_the_training_step_does_not_wait_for_a_slow_worker():
    code = """
        import threading, time, numpy as np, batchwell as bw
        from batchwell import transforms as T
        finished = []
        def slow(batch):
            time.sleep(20 * bool(batch[0]))
            finished.append(batch[0])
            return batch
        try:
            for batch in bw.Loader(bw.from_arrays({"x": np.arange(9)}), 1, transforms={"x": [T.PerBatch(slow)]}):
                time.sleep(0.3)
                raise KeyboardInterrupt
        except KeyboardInterrupt:
            print(len(finished))
    """
    assert run_python(code) == "1\n"


@pytest.mark.parametrize("options", ["", "memory=23_000", "processes=True"])
def test_a_program_that_ends_in_mid_pass_prints_nothing(chunked_file, options):
    code = f"""import sys, batchwell as bw, warnings; warnings.simplefilter("ignore", UserWarning)
stream = iter(bw.Loader(bw.open(sys.argv[1]), 4, shuffle=True, num_workers=2, {options})); next(stream)
cycle = [stream]; cycle.append(cycle)"""
    done = subprocess.run([sys.executable, "-c", code, chunked_file], capture_output=True, text=True, check=True)
    assert done.stderr == ""
