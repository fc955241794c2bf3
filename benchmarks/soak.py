"""Runs many epochs over windows, a mix, a remote source and videos, and checks that the process does not grow."""

import argparse
import importlib.util
import os
import statistics
import sys
import tempfile
import time
from pathlib import Path

import h5py
import numpy as np
import psutil

import batchwell as bw
from batchwell import transforms as T
from benchmarks import films, object_server
from benchmarks.timing import WORKERS

# None of the sources fits in this, so each epoch decodes or fetches all of it again.
MEMORY = "16MiB"
# Their indexes do not all fit in memory either.
VIDEOS = 8000
# The last quarter of the epochs may exceed the second by this much.
SLACK = {"MiB": 8, "descriptors": 0, "sockets": 0, "threads": 0}


def write(path, rows, chunk):
    frames = np.random.default_rng(0).integers(0, 16, (rows, 16, 16, 3), np.uint8)
    with h5py.File(path, "w") as file:
        file.create_dataset("x", data=frames, chunks=(chunk, 16, 16, 3), compression="gzip")
        file["run"] = np.arange(rows) // 100


def video_files(folder):
    """Write many short videos of 24 widths, which take more kinds of decoder than are kept."""
    rng = np.random.default_rng(0)
    (folder / "a").mkdir(parents=True)
    scenes = (films.scene(rng, width, 32, 24) for width in range(32, 80, 2))
    takes = [films.encoded(scene, "libx264", {"g": "8"}) for scene in scenes]
    for number in range(VIDEOS):
        (folder / f"a/{number}.mp4").write_bytes(takes[number % len(takes)])
    return bw.open(folder, fields={"x": "video"})


def sources(folder):
    """Yield a name, a dataset, its transforms, and how many times longer than usual an epoch takes."""
    steps = [T.RandomCrop(12), T.RandomHorizontalFlip(), T.ToFloat()]
    write(folder / "a.h5", 40_000, 50)
    write(folder / "b.h5", 2_000, 1)
    large, small = bw.open(folder / "a.h5"), bw.open(folder / "b.h5")
    yield "windows", large.episodes("run").windows({"x": range(4)}, stride=4), steps, 1
    yield "a mix", bw.mix({"large": large, "small": small}, weights=[3, 1]), steps, 1
    yield "a remote source", bw.open(f"s3://{folder.name}/a.h5"), steps, 1
    if importlib.util.find_spec("av"):
        yield "videos", video_files(folder / "videos"), [T.RandomClip(4, stride=2), T.RandomResizedCrop(12)], 10


def usage():
    # The threads of the epoch that has just ended may still be on their way out.
    time.sleep(0.05)
    process = psutil.Process()
    sockets = len(process.net_connections("all"))
    return {
        "MiB": process.memory_info().rss / 2**20,
        "descriptors": process.num_fds() - sockets,
        "sockets": sockets,
        "threads": process.num_threads(),
    }


def soak(name, data, steps, epochs):
    """Print the median use in each quarter of the epochs, and tell whether it is flat."""
    with bw.Loader(data, 256, shuffle=True, transforms={"x": steps}, memory=MEMORY, num_workers=WORKERS) as loader:
        found = [usage() for _ in range(epochs) if sum(1 for _ in loader)]
        print(f"{name}: {loader.stats()['samples']:,} samples, {loader.stats()['requests']:,} requests")
    is_flat = True
    for what, slack in SLACK.items():
        quarters = [statistics.median(part) for part in np.array_split([one[what] for one in found], 4)]
        is_flat &= (holds := quarters[3] <= quarters[1] + slack)
        print(f"  {what:12}", *(f"{figure:8.0f}" for figure in quarters), "  flat" if holds else "  GROWS", flush=True)
    return is_flat


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.soak", description=__doc__)
    parser.add_argument("--epochs", type=int, default=200)
    epochs = parser.parse_args().epochs
    object_server.confine_clients()
    with tempfile.TemporaryDirectory() as top:
        (folder := Path(top, "bucket")).mkdir()
        os.environ["AWS_ENDPOINT_URL"], server = object_server.in_own_process(top, 0.005)
        with server:
            results = [soak(*source, max(4, epochs // cost)) for *source, cost in sources(folder)]
    sys.exit(not all(results))


if __name__ == "__main__":
    main()
