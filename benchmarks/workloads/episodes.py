"""Padded windows over 200 demonstrations of about 50 steps, in robomimic's HDF5, not compressed."""

import functools

import h5py
import numpy as np

import batchwell as bw
from benchmarks.ours import CACHE, Task, batchwell, files_and_cache
from benchmarks.peers import peer, per_sample
from benchmarks.rows import Row, Target, generated
from benchmarks.workloads import pictures

OBSERVED, ACTED = 2, 16
NAMES = ("obs/agentview_image", "obs/state", "actions")


@generated("episodes")
def data(out, rng):
    frames = pictures(rng, 500, 84)
    with h5py.File(out / "data.h5", "w") as file:
        for index, length in enumerate(rng.integers(36, 65, 200)):
            demo = file.create_group(f"data/demo_{index}")
            demo["obs/agentview_image"] = frames[rng.integers(len(frames), size=length)]
            demo["obs/state"] = rng.standard_normal((length, 9))
            demo["actions"] = rng.uniform(-1, 1, (length, 7))
            demo["rewards"] = demo["dones"] = (np.arange(length) == length - 1).astype("f8")


def task(root, in_memory=False):
    demos, observed = bw.open(root / "data.h5", fields=NAMES), range(1 - OBSERVED, 1)
    offsets = dict(zip(NAMES, (observed, observed, range(ACTED)), strict=True))
    return Task((demos.cache() if in_memory else demos).windows(offsets, pad="all"), output=NAMES)


def _steps(array, start, count):
    first, stop = max(start, 0), min(start + count, len(array))
    part = array[first:stop]
    return part if len(part) == count else part[np.clip(np.arange(start, start + count), first, stop - 1) - first]


def torch_peer(root, in_memory=False):
    """It repeats the ends of a demonstration, as robomimic does."""

    def demos(read):
        return [[read(demo[name]) for name in NAMES] for demo in h5py.File(root / "data.h5")["data"].values()]

    anchors = [(demo, step) for demo, lengths in enumerate(demos(len)) for step in range(lengths[0])]
    loaded = demos(lambda array: array[()]) if in_memory else None
    arrays = functools.cache(lambda: loaded or demos(lambda array: array))

    def window(row):
        demo, step = anchors[row]
        images, states, actions = arrays()[demo]
        first = step + 1 - OBSERVED
        return _steps(images, first, OBSERVED), _steps(states, first, OBSERVED), _steps(actions, step, ACTED)

    return per_sample(len(anchors), window)


CONTENDERS = {
    **files_and_cache(task),
    "after cache()": batchwell(functools.partial(task, in_memory=True)),
    "torch, h5py": peer(torch_peer, "torch"),
    "torch, in memory": peer(functools.partial(torch_peer, in_memory=True), "torch"),
}
TARGETS = (Target(CACHE, 8, "torch, h5py"), Target("after cache()", 10, "torch, in memory"))
ROWS = {"episodes": Row(data, CONTENDERS, TARGETS)}
