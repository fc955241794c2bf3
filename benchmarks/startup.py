"""Trials of a whole process. Each counts as one sample, so a rate of 2 is half a second."""

import os
import subprocess
import sys
import tempfile

from benchmarks.timing import MEAN, STD, timed

_FIRST_BATCH = f"""
import os, sys
import batchwell as bw
from batchwell import transforms as T
steps = [T.RandomCrop(32, padding=4), T.RandomHorizontalFlip()]
steps += [T.ToFloat(), T.Normalize({MEAN.tolist()}, {STD.tolist()})]
next(iter(bw.Loader(bw.open(sys.argv[1], split="train"), 256, shuffle=True, transforms={{"features": steps}})))
os._exit(0)
"""


def _run(code, *arguments, times=1, **variables):
    for _ in range(times):
        subprocess.run([sys.executable, "-c", code, *arguments], check=True, env={**os.environ, **variables})
    return times


def importing(statement):
    # With bytecode, as after an install.
    _run(statement, PYTHONDONTWRITEBYTECODE="")
    return lambda: timed(lambda: _run(statement, times=5))


def first_batch(root):
    _run(_FIRST_BATCH, root / "data.h5")
    return lambda: timed(lambda: _run(_FIRST_BATCH, root / "data.h5"))


def first_batch_ever(root):
    def trial():
        with tempfile.TemporaryDirectory() as empty:
            return timed(lambda: _run(_FIRST_BATCH, root / "data.h5", NUMBA_CACHE_DIR=empty))

    return trial
