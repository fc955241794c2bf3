"""Windows over 32 million tokens in a file with no header, as nanoGPT writes it."""

import numpy as np

import batchwell as bw
from benchmarks.ours import CACHE, Task, files_and_cache
from benchmarks.peers import peer
from benchmarks.rows import Row, Target, generated
from benchmarks.timing import BATCH

CONTEXT = 1024


@generated("tokens")
def data(out, rng):
    chances = 1 / np.arange(1, 50_258)
    rng.choice(len(chances), 32_000_000, p=chances / chances.sum()).astype("u2").tofile(out / "train.bin")


def task(root):
    windows = bw.open(root / "train.bin", dtype="uint16").episodes().windows({"data": range(CONTEXT + 1)})
    return Task(windows, transforms={"data": [bw.transforms.Cast("int64")]}, output="data")


def nanogpt_peer(root):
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


def gather_peer(root):
    """The best of plain NumPy, on one thread: one map, and one indexed read of 1,025 tokens a row."""
    windows = np.lib.stride_tricks.sliding_window_view(np.memmap(root / "train.bin", np.uint16, "r"), CONTEXT + 1)
    rng = np.random.default_rng(0)
    return lambda: (len(windows[rng.integers(len(windows), size=BATCH)].astype(np.int64)) for _ in range(100))


PEERS = {"nanoGPT's way": peer(nanogpt_peer, "torch"), "NumPy gather": peer(gather_peer)}
ROWS = {"tokens": Row(data, files_and_cache(task) | PEERS, (Target(CACHE, 10, "nanoGPT's way"),))}
