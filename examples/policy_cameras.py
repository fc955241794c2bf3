"""Clone a policy from the camera of a LeRobot dataset: two frames in, four actions out. Needs `torch` and `video`."""

import json
import tempfile
from pathlib import Path

import av
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import torch
from torch import nn

import batchwell as bw
from batchwell import transforms as T

CAMERA, FPS, SIDE, SMALL_SIDE, HORIZON, EPISODES = "observation.images.top", 10, 48, 12, 4, 120
DATA_PATH, VIDEO_PATH = "data/episode_{episode_index:06d}.parquet", "videos/{video_key}_{episode_index:06d}.mp4"


def write_episode(root: Path, number: int, offsets: np.ndarray) -> None:
    """Film a dot at these offsets from the middle, and write the actions that steer it there."""
    grid, steps = np.indices((SIDE, SIDE)).transpose(1, 2, 0) - (SIDE - 1) / 2, np.arange(len(offsets))
    with av.open(str(root / VIDEO_PATH.format(video_key=CAMERA, episode_index=number)), "w") as file:
        stream = file.add_stream("libx264", FPS, {"g": "2"})
        stream.codec_context.height = stream.codec_context.width = SIDE
        for offset in offsets:
            pixels = (255 * np.exp(-((grid - offset) ** 2).sum(axis=-1) / 64)).astype(np.uint8)
            file.mux(stream.encode(av.VideoFrame.from_ndarray(pixels, "gray")))
        file.mux(stream.encode())
    columns = {"action": pa.FixedSizeListArray.from_arrays(np.float32(-0.15 * offsets).ravel(), 2)}
    columns |= {"timestamp": steps / FPS, "frame_index": steps, "episode_index": np.full(len(steps), number)}
    pq.write_table(pa.table(columns), root / DATA_PATH.format(episode_index=number))


def write_dataset(root: Path) -> None:
    rng, episodes = np.random.default_rng(0), []
    for folder in ("data", "videos", "meta"):
        (root / folder).mkdir()
    for number, length in enumerate(rng.integers(8, 16, EPISODES).tolist()):
        write_episode(root, number, rng.uniform(-20, 20, 2) * 0.85 ** np.arange(length)[:, None])
        episodes.append(json.dumps({"episode_index": number, "length": length}))
    info = {"codebase_version": "v2.1", "fps": FPS, "total_episodes": EPISODES, "chunks_size": 1000}
    info |= {"features": {CAMERA: {"dtype": "video"}}, "splits": {"train": "0:100", "valid": "100:120"}}
    (root / "meta/info.json").write_text(json.dumps(info | {"data_path": DATA_PATH, "video_path": VIDEO_PATH}))
    (root / "meta/episodes.jsonl").write_text("\n".join(episodes))
    (root / "meta/tasks.jsonl").write_text(json.dumps({"task_index": 0, "task": "Steer to the middle."}))


def train_and_score(frames: bw.Dataset) -> float:
    low, high = frames.split("train").min_max("action")
    transforms = {
        CAMERA: [T.Resize(SMALL_SIDE), T.ToFloat(), T.Transpose("tchw")],
        "action": [T.Normalize((high + low) / 2, (high - low) / 2)],
    }

    def loader(split: str) -> bw.Loader:
        episodes = frames.split(split).episodes("episode_index")
        windows = episodes.windows({CAMERA: [-1, 0], "action": range(HORIZON)}, pad="all")
        output = (CAMERA, "action", "action_valid")
        return bw.Loader(windows, 64, shuffle=split == "train", transforms=transforms, output=output, to="torch")

    torch.manual_seed(0)
    layers = nn.Flatten(), nn.Linear(2 * 3 * SMALL_SIDE**2, 64), nn.ReLU(), nn.Linear(64, HORIZON * 2)
    policy = nn.Sequential(*layers, nn.Unflatten(1, (HORIZON, 2)))
    optimizer, batches = torch.optim.Adam(policy.parameters(), lr=0.003), loader("train")
    for epoch in range(10):
        for images, actions, real in batches:
            loss = (policy(images) - actions)[real].square().mean()
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
        print(f"epoch {epoch}: loss {loss.item():.5f}")

    # An action counts as right if it is within a twentieth of the range.
    with torch.no_grad():
        errors = torch.cat([(policy(images) - actions)[real] for images, actions, real in loader("valid")])
    return (errors.abs() < 0.1).float().mean().item()


def main() -> None:
    torch.set_num_threads(1)  # The model is too small to gain from more.
    with tempfile.TemporaryDirectory() as folder:
        write_dataset(Path(folder))
        with bw.open(folder, axes={"action": "c"}) as frames:
            print(f"accuracy: {train_and_score(frames):.2f}")


if __name__ == "__main__":
    main()
