"""Train a torch model on an HDF5 file that holds a group for each record. Needs the `torch` extra."""

import tempfile
from pathlib import Path

import h5py
import numpy as np
import torch
from sklearn.datasets import load_digits
from torch import nn

import batchwell as bw
from batchwell import transforms as T


def write_records(path: Path) -> None:
    """Groups "0", "1", ..., each with `data` (height x width x 3, uint8) and `target`."""
    digits = load_digits()
    with h5py.File(path, "w") as file:
        for number, (image, label) in enumerate(zip(digits.images, digits.target, strict=True)):
            file[f"{number}/data"] = np.kron(image[..., None] * 15, np.ones((2, 2, 3))).astype(np.uint8)
            file[f"{number}/target"] = label


def train_and_score(data: bw.Dataset) -> float:
    train, test = data.holdout(0.2, stratify="target")
    mean, std = train.mean_std("data", transforms=[T.ToFloat()])
    prepare = [T.ToFloat(), T.Normalize(mean, std), T.ChannelsFirst()]
    augment = [T.RandomCrop(16, padding=1), *prepare]
    output = ("data", "target")
    train_loader = bw.Loader(train, 64, shuffle=True, transforms={"data": augment}, output=output, to="torch")
    test_loader = bw.Loader(test, 256, transforms={"data": prepare}, output=output, to="torch")

    torch.manual_seed(0)
    model = nn.Sequential(nn.Conv2d(3, 16, 4, stride=2), nn.ReLU(), nn.Flatten(), nn.Linear(16 * 7 * 7, 10))
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    for epoch in range(10):
        total = 0.0
        for images, labels in train_loader:
            loss = nn.functional.cross_entropy(model(images), labels)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            total += loss.item()
        print(f"epoch {epoch}: loss {total / len(train_loader):.3f}")

    with torch.no_grad():
        return sum((model(images).argmax(1) == labels).sum().item() for images, labels in test_loader) / len(test)


def main() -> None:
    torch.set_num_threads(1)  # The model is too small to gain from more.
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "digits.h5")
        write_records(path)
        with bw.open(path) as data:
            print(f"accuracy: {train_and_score(data):.2f}")


if __name__ == "__main__":
    main()
