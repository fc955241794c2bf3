"""Clone a policy from episodes in robomimic's layout: two frames in, four actions out. Needs the `torch` extra."""

import tempfile
from pathlib import Path

import h5py
import numpy as np
import torch
from torch import nn

import batchwell as bw
from batchwell import transforms as T

SIDE, HORIZON = 12, 4


def write_demos(path: Path) -> None:
    """Write demonstrations in which a dot steers to the middle of the picture, and lists of their names."""
    rng, grid = np.random.default_rng(0), np.indices((SIDE, SIDE)).transpose(1, 2, 0)
    with h5py.File(path, "w") as file:
        for number in range(120):
            offsets = rng.uniform(-5, 5, 2) * 0.85 ** np.arange(rng.integers(8, 16))[:, None]
            distances = ((grid - (SIDE - 1) / 2 - offsets[:, None, None]) ** 2).sum(axis=-1, keepdims=True)
            file[f"data/demo_{number}/obs/image"] = (255 * np.exp(-distances / 4)).astype(np.uint8).repeat(3, axis=-1)
            file[f"data/demo_{number}/actions"] = (-0.15 * offsets).astype(np.float32)
        names = np.array([f"demo_{number}" for number in range(120)], "S")
        file["mask/train"], file["mask/valid"] = names[:100], names[100:]


def train_and_score(demos: bw.Dataset) -> float:
    # Statistics come from whole training episodes, so each step counts once and padding not at all.
    low, high = demos.split("train").min_max("actions")
    transforms = {
        "obs/image": [T.ToFloat(), T.Transpose("tchw")],
        "actions": [T.Normalize((high + low) / 2, (high - low) / 2)],
    }

    def loader(split: str) -> bw.Loader:
        windows = demos.split(split).windows({"obs/image": [-1, 0], "actions": range(HORIZON)}, pad="all")
        output = ("obs/image", "actions", "actions_valid")
        return bw.Loader(windows, 64, shuffle=split == "train", transforms=transforms, output=output, to="torch")

    torch.manual_seed(0)
    layers = nn.Flatten(), nn.Linear(2 * 3 * SIDE**2, 64), nn.ReLU(), nn.Linear(64, HORIZON * 2)
    policy = nn.Sequential(*layers, nn.Unflatten(1, (HORIZON, 2)))
    optimizer, batches = torch.optim.Adam(policy.parameters(), lr=0.003), loader("train")
    for epoch in range(10):
        for frames, actions, real in batches:
            loss = (policy(frames) - actions)[real].square().mean()
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
        print(f"epoch {epoch}: loss {loss.item():.5f}")

    # An action counts as right if it is within a twentieth of the range.
    with torch.no_grad():
        errors = torch.cat([(policy(frames) - actions)[real] for frames, actions, real in loader("valid")])
    return (errors.abs() < 0.1).float().mean().item()


def main() -> None:
    torch.set_num_threads(1)  # The model is too small to gain from more.
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "demos.hdf5")
        write_demos(path)
        with bw.open(path, axes={"actions": "tc"}) as demos:
            print(f"accuracy: {train_and_score(demos):.2f}")


if __name__ == "__main__":
    main()
