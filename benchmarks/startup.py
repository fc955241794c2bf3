"""Trials of a start. Each counts as one sample, so a rate of 2 is half a second."""

import os
import subprocess
import sys
import tempfile

from benchmarks.timing import MEAN, STD, timed

_FIRST_BATCH = f"""
import os, sys
import batchwell as bw
from batchwell import transforms as T
root, workload = sys.argv[1:]
scaled = [T.ToFloat(), T.Normalize({MEAN.tolist()}, {STD.tolist()})]
if workload == "fuel":
    data, name = bw.open(root + "/data.h5", split="train"), "features"
    steps = [T.RandomCrop(32, padding=4), T.RandomHorizontalFlip(), *scaled]
elif workload == "tfds":
    data, name = bw.open(root + "/imagenet_resized", split="train"), "image"
    steps = [T.RandomCrop(64, padding=4, padding_mode="reflect"), T.RandomHorizontalFlip()]
    steps += [T.TrivialAugmentWide(interpolation="bilinear"), *scaled, T.ChannelsFirst()]
else:
    data, name = bw.open(root), "image"
    steps = [T.RandomResizedCrop(224), T.RandomHorizontalFlip(), T.ColorJitter(0.4, 0.4, 0.4, 0.1), T.RandAugment()]
    steps += [*scaled, T.RandomErasing()]
next(iter(bw.Loader(data, 256, shuffle=True, transforms={{name: steps}})))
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


def first_batch(root, workload):
    _run(_FIRST_BATCH, root, workload)
    return lambda: timed(lambda: _run(_FIRST_BATCH, root, workload))


def first_sight(make, root, workload):
    """A trial of the time from opening to the first batch, with no index or converted copy. Imports are not timed."""

    def trial():
        with tempfile.TemporaryDirectory(dir=root.parent) as empty:
            os.environ["BATCHWELL_CACHE_DIR"] = os.environ["BENCHMARK_COPIES"] = empty
            started = []
            # The pass is kept, so that stopping its workers is not timed.
            return timed(lambda: started.append(make(root, workload)()) or min(1, next(started[0])))

    trial()
    return trial


def first_batch_ever(root, workload):
    def trial():
        with tempfile.TemporaryDirectory() as empty:
            return timed(lambda: _run(_FIRST_BATCH, root, workload, NUMBA_CACHE_DIR=empty))

    return trial
