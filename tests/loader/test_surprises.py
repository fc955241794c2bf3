"""What a training script does around a loader either works as it would under torch's DataLoader, or is said."""

import logging
import os
import shutil
import subprocess
import sys
import time

import numpy as np
import pytest
from PIL import Image

import batchwell as bw
from batchwell import transforms as T
from tests.support import assert_same, numbered_images, run_python, write_hdf5

ROWS = bw.from_arrays({"row": np.arange(20)})


def test_an_epoch_that_drop_last_would_empty_is_refused():
    loader = bw.Loader(ROWS, 32, drop_last=True)
    for use in (len, lambda loader: next(iter(loader))):
        with pytest.raises(ValueError, match="20 rows do not fill one step of 32"):
            use(loader)


def test_a_sampler_that_gives_no_rows_is_said():
    with pytest.warns(UserWarning, match="gives no rows"):
        assert list(bw.Loader(ROWS, 32, sampler=[])) == []


def test_padding_that_nothing_would_mark_is_refused():
    with pytest.raises(ValueError, match="'valid'"):
        bw.Loader(ROWS, 8, pad_last=True, output="row")
    assert [int(valid.sum()) for _, valid in bw.Loader(ROWS, 8, pad_last=True, output=("row", "valid"))] == [8, 8, 4]


def test_an_epoch_that_is_set_on_the_sampler_holds():
    data = pytest.importorskip("torch.utils.data")

    def orders(make, epochs):
        sampler = data.DistributedSampler(range(20), num_replicas=1, rank=0)
        sampler.set_epoch(epochs[0])
        loader, found = make(list(range(20)), 20, sampler=sampler), []
        for epoch in epochs:
            sampler.set_epoch(epoch)
            found += [batch.tolist() for batch in loader]
        return found

    assert orders(bw.Loader, [7, 8, 0, 3]) == orders(data.DataLoader, [7, 8, 0, 3])
    # A sampler that the user leaves alone moves on with the loader, and starts again with a new one.
    sampler = data.DistributedSampler(range(20), num_replicas=1, rank=0)
    first, second = (bw.Loader(list(range(20)), 20, sampler=sampler) for _ in range(2))
    assert [batch.tolist() for batch in [*first, *first, *second]] == orders(data.DataLoader, [0, 1, 0])


def test_ranks_with_samplers_of_their_own_draw_differently(monkeypatch):
    def draws(rank, **options):
        monkeypatch.setenv("RANK", str(rank))
        monkeypatch.setenv("WORLD_SIZE", "3")
        noise = {"row": [T.PerSample(lambda row, rng: rng.random())]}
        return {
            float(x) for batch in bw.Loader(ROWS, 20, transforms=noise, output="row", seed=0, **options) for x in batch
        }

    own = [draws(rank, sampler=range(20), shard=False) for rank in range(3)]
    assert len(set.union(*own)) == 60
    assert own[0] == draws(1, sampler=range(20), shard=(0, 1)) == draws(2, shard=False)


def test_a_skipped_row_is_logged_without_control_codes(tmp_path, caplog):
    Image.new("RGB", (4, 4)).save(tmp_path / "good.png")
    (tmp_path / "bad\x1b[2J.png").write_text("x")
    with caplog.at_level(logging.WARNING, "batchwell"):
        list(bw.Loader(bw.open(tmp_path), 2, max_errors=1))
    assert "bad\\x1b[2J.png" in caplog.records[0].getMessage()


@pytest.mark.skipif(os.name != "posix", reason="forks")
def test_a_batch_does_not_change_under_a_forked_child():
    code = """
        import os, numpy as np, batchwell as bw
        data = bw.from_arrays({"x": np.repeat(np.arange(200, dtype="int32")[:, None], 8192, 1)})
        wait, go = os.pipe()
        for step, batch in enumerate(bw.Loader(data, 4, output="x", num_workers=1, processes=True)):
            if step == 1 and not os.fork():
                os.read(wait, 1)
                print(batch[:, -1].tolist(), flush=True)
                os._exit(0)
            batch[:2] = -1
        os.write(go, b"!")
        os.wait()
    """
    assert run_python(code) == "[4, 5, 6, 7]\n"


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


SHIM = r"""
#define _GNU_SOURCE
#include <dlfcn.h>
#include <errno.h>
#include <unistd.h>
#include <sys/stat.h>
volatile int reads, stats, renumber;
#define FAIL(count, code) if (count > 0) { count--; errno = code; return -1; }
#define NEXT(name) ((__typeof__(&name))dlsym(RTLD_NEXT, #name))
ssize_t pread(int f, void *b, size_t n, off_t o) { FAIL(reads, EIO) return NEXT(pread)(f, b, n, o); }
ssize_t pread64(int f, void *b, size_t n, off64_t o) { FAIL(reads, EIO) return NEXT(pread64)(f, b, n, o); }
int statx(int f, const char *p, int l, unsigned m, struct statx *s) {
    FAIL(stats, ESTALE) int status = NEXT(statx)(f, p, l, m, s); s->stx_ino += renumber; return status;
}
int fstat64(int f, struct stat64 *s) {
    FAIL(stats, ESTALE) int status = NEXT(fstat64)(f, s); s->st_ino += renumber; return status;
}
/* A Python that was built for an older C library calls this. */
int __fxstat64(int version, int f, struct stat64 *s) { return fstat64(f, s); }
"""


@pytest.mark.skipif(sys.platform != "linux" or not shutil.which("gcc"), reason="builds a stand-in for a mount")
def test_a_mount_may_fail_briefly_or_renumber_its_inodes(tmp_path):
    build = ["gcc", "-shared", "-fPIC", "-xc", "-", "-o", tmp_path / "mount.so", "-ldl"]
    subprocess.run(build, input=SHIM, text=True, check=True)
    write_hdf5(tmp_path / "d.h5", {"x": numbered_images(64)})
    code = """
        import ctypes, os, pytest, numpy as np, batchwell as bw
        from tests.support import assert_same, numbered_images
        def fault(name, count):
            ctypes.c_int.in_dll(ctypes.CDLL(os.environ["LD_PRELOAD"]), name).value = count
        data = bw.open("d.h5")
        data[0]
        for name in ("reads", "stats", "renumber"):
            fault(name, 3)
            assert_same(data[::-1]["x"], numbered_images(64)[::-1])
            print(ctypes.c_int.in_dll(ctypes.CDLL(os.environ["LD_PRELOAD"]), name).value)
        for name in ("reads", "stats"):
            fault(name, 100)
            with pytest.raises(bw.DataError, match="d.h5: cannot read the file: .*the mount"):
                data[0]
            fault(name, 0)
    """
    assert run_python(code, cwd=tmp_path, env={"LD_PRELOAD": str(tmp_path / "mount.so")}) == "0\n0\n3\n"


def test_a_copy_with_the_same_size_and_time_is_still_another_file(tmp_path):
    np.save(tmp_path / "x.npy", np.zeros(9))
    data = bw.open(tmp_path / "x.npy")
    data.close()
    time.sleep(0.02)
    np.save(tmp_path / "other.npy", np.ones(9))
    shutil.copystat(tmp_path / "x.npy", tmp_path / "other.npy")
    os.replace(tmp_path / "other.npy", tmp_path / "x.npy")
    with pytest.raises(bw.DataError, match="changed"):
        data[0]


@pytest.mark.parametrize("options", [{"num_workers": 0}, {"num_workers": 2}, {"num_workers": 1, "processes": True}])
def test_new_transforms_apply_from_the_next_pass_as_in_a_new_loader(options):
    data = bw.from_arrays({"x": numbered_images(40)})
    small, large = ({"x": [T.RandomResizedCrop(size)]} for size in (4, 12))
    with bw.Loader(data, 4, shuffle=True, transforms=small, seed=0, **options) as loader:
        stream = iter(loader)
        first = [next(stream)]
        loader.transforms = large
        assert_same(first + list(stream), list(bw.Loader(data, 4, shuffle=True, transforms=small, seed=0)))
        fresh = bw.Loader(data, 4, shuffle=True, transforms=large, seed=0)
        fresh.set_epoch(1)
        assert_same(list(loader), list(fresh))


def test_other_assignments_are_refused():
    transforms = [T.RandomResizedCrop(4), T.Resize(4), T.RandomCrop(4), T.Normalize([0.5], [0.5]), T.PerSample(abs)]
    loader = bw.Loader(bw.from_arrays({"x": np.zeros((4, 8, 8), "f4")}), 2, transforms={"x": transforms})
    for transform in transforms:
        with pytest.raises(AttributeError, match=r"loader\.transforms ="):
            setattr(transform, next(iter(vars(transform))), (96, 96))
    for name in ("batch_size", "shuffle", "seed", "num_workers", "sampler"):
        with pytest.raises(AttributeError, match="new Loader"):
            setattr(loader, name, 1)
    assert next(iter(loader))["x"].shape == (2, 4, 4)


def test_a_subclass_keeps_its_own_attributes():
    class Own(bw.Loader):
        def __init__(self, data, transforms):
            self.transforms = transforms
            super().__init__(data, 2, transforms=transforms)
            self.data, self.seed = data, 2

    assert next(iter(Own(bw.from_arrays({"x": np.ones((2, 1), "u1")}), {"x": [T.ToFloat()]})))["x"].dtype == "f4"


def test_a_disk_cache_follows_the_settings_in_the_users_other_modules(tmp_path):
    code = """
        import numpy as np, batchwell as bw, config
        from config import Settings, scaled
        for fn in (lambda x: x * config.SCALE, lambda x: x * Settings.scale, lambda x: scaled(x)):
            stage = {"x": [bw.transforms.PerBatch(fn)]}
            print(bw.from_arrays({"x": np.ones(2, int)}).cache("cache", transforms=stage)[0]["x"], end=" ")
    """
    for scale in (2, 100, 2):
        text = f"SCALE = {scale}\nclass Settings:\n    scale = {scale}\ndef scaled(x):\n    return x * {scale}\n"
        (tmp_path / "config.py").write_text(text)
        assert run_python(code, cwd=tmp_path, env={"PYTHONDONTWRITEBYTECODE": "1"}) == f"{scale} " * 3
    assert len(list((tmp_path / "cache").iterdir())) == 6
