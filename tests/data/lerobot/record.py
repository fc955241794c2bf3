"""Writes a tiny dataset with the installed LeRobot, and records what its `LeRobotDataset` reads from that.

Release 0.3.3 made `v2.1`, and 0.4.4 made `v3.0`. Run it from the repository's root, offline:

    python -m tests.data.lerobot.record
"""

import os
import shutil
from pathlib import Path

os.environ.update(HF_HUB_OFFLINE="1", HF_HUB_DISABLE_TELEMETRY="1")

import numpy as np
from lerobot.datasets.lerobot_dataset import CODEBASE_VERSION, LeRobotDataset

from tests.video.films import picture

FPS, LENGTHS, TASKS = 10, (5, 4, 7), ("Stack the cups.", "Öffne die Schublade.", "Stack the cups.")
CAMERAS = {"observation.images.top": (64, 96), "observation.images.wrist": (64, 64)}
OFFSETS = {"observation.images.top": [-2, 0], "observation.state": [-1, 0], "action": [0, 1, 2, 3]}


def write(root):
    names = ["height", "width", "channels"]
    features = {name: {"dtype": "video", "shape": (*size, 3), "names": names} for name, size in CAMERAS.items()}
    features |= {name: {"dtype": "float32", "shape": (3,), "names": None} for name in ("observation.state", "action")}
    data, rng = LeRobotDataset.create("local/tiny", FPS, root=root, features=features), np.random.default_rng(0)
    if CODEBASE_VERSION == "v3.0":
        # The cameras then start new files at different episodes.
        data.meta.update_chunk_settings(video_files_size_in_mb=0.0037)
    for episode, (length, task) in enumerate(zip(LENGTHS, TASKS, strict=True)):
        for step in range(length):
            frame = {name: picture(100 * episode + step, *size) for name, size in CAMERAS.items()}
            frame |= {name: rng.normal(size=3).astype(np.float32) for name in ("observation.state", "action")}
            data.add_frame({**frame, "task": task}) if CODEBASE_VERSION == "v3.0" else data.add_frame(frame, task)
        data.save_episode()
    if CODEBASE_VERSION == "v3.0":
        data.finalize()
    shutil.rmtree(root / "images", ignore_errors=True)


def record(root):
    deltas = {name: [offset / FPS for offset in offsets] for name, offsets in OFFSETS.items()}
    data = LeRobotDataset("local/tiny", root=root, delta_timestamps=deltas, video_backend="torchcodec")
    items = [data[row] for row in range(len(data))]
    values = {name: np.array([np.asarray(item[name]) for item in items]) for name in items[0]}
    # Every seventh row and column of the pixels keeps the file small.
    values |= {name: (255 * values[name][..., ::7, ::7]).round().astype(np.uint8) for name in CAMERAS}
    np.savez_compressed(root.with_name(f"{root.name}.npz"), **values)


if __name__ == "__main__":
    folder = Path(__file__).parent / CODEBASE_VERSION
    shutil.rmtree(folder, ignore_errors=True)
    write(folder)
    record(folder)
