"""The workloads of windows, and their peers. Each peer returns an epoch: a function that yields each batch's size."""

import functools

import h5py
import numpy as np

from benchmarks.timing import BATCH, WORKERS

OBSERVED, ACTED, CONTEXT = 2, 16, 1024
NAMES = ("obs/agentview_image", "obs/state", "actions")


def write_episodes(out, rng, frames):
    """Write 200 demonstrations of about 50 steps in robomimic's layout, not compressed."""
    with h5py.File(out / "data.h5", "w") as file:
        for index, length in enumerate(rng.integers(36, 65, 200)):
            demo = file.create_group(f"data/demo_{index}")
            demo["obs/agentview_image"] = frames[rng.integers(len(frames), size=length)]
            demo["obs/state"] = rng.standard_normal((length, 9))
            demo["actions"] = rng.uniform(-1, 1, (length, 7))
            demo["rewards"] = demo["dones"] = (np.arange(length) == length - 1).astype("f8")


def write_tokens(out, rng):
    """Write 32 million tokens with no header, as nanoGPT does."""
    chances = 1 / np.arange(1, 50_258)
    rng.choice(len(chances), 32_000_000, p=chances / chances.sum()).astype("u2").tofile(out / "train.bin")


def _steps(array, start, count):
    first, stop = max(start, 0), min(start + count, len(array))
    part = array[first:stop]
    return part if len(part) == count else part[np.clip(np.arange(start, start + count), first, stop - 1) - first]


def h5py_peer(root, workload, in_memory=False):
    """A per-sample Dataset under DataLoader, which repeats the ends of a demonstration as robomimic does."""
    import torch

    torch.set_num_threads(1)

    def demos(read):
        return [[read(demo[name]) for name in NAMES] for demo in h5py.File(root / "data.h5")["data"].values()]

    anchors = [(demo, step) for demo, lengths in enumerate(demos(len)) for step in range(lengths[0])]
    loaded = demos(lambda array: array[()]) if in_memory else None
    held = functools.cache(lambda: loaded or demos(lambda array: array))

    class Windows:
        def __len__(self):
            return len(anchors)

        def __getitem__(self, index):
            demo, step = anchors[index]
            images, states, actions = held()[demo]
            first = step + 1 - OBSERVED
            return _steps(images, first, OBSERVED), _steps(states, first, OBSERVED), _steps(actions, step, ACTED)

    loader = torch.utils.data.DataLoader(Windows(), BATCH, True, num_workers=WORKERS, persistent_workers=True)
    return lambda: (len(batch[0]) for batch in loader)


def nanogpt_peer(root, workload):
    """A fresh map for each batch, in the training process, with inputs and targets as int64."""
    import torch

    torch.set_num_threads(1)

    def batch():
        tokens = np.memmap(root / "train.bin", np.uint16, "r")
        starts = torch.randint(len(tokens) - CONTEXT, (BATCH,)).tolist()
        return [
            torch.stack([torch.from_numpy(tokens[at + shift : at + shift + CONTEXT].astype(np.int64)) for at in starts])
            for shift in (0, 1)
        ]

    return lambda: (len(batch()[0]) for _ in range(100))


def gather_peer(root, workload):
    """The best of plain NumPy, on one thread: one map, and one indexed read of 1,025 tokens a row."""
    windows = np.lib.stride_tricks.sliding_window_view(np.memmap(root / "train.bin", np.uint16, "r"), CONTEXT + 1)
    rng = np.random.default_rng(0)
    return lambda: (len(windows[rng.integers(len(windows), size=BATCH)].astype(np.int64)) for _ in range(100))
