"""Reads outlast the brief faults of a network mount, and still notice a file that was replaced."""

import os
import shutil
import subprocess
import sys
import time

import numpy as np
import pytest

import batchwell as bw
from tests.support import numbered_images, run_python, write_hdf5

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
