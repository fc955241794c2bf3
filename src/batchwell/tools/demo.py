"""Runs `batchwell demo`, which trains a classifier on shuffled and shifted digits from an HDF5 file."""

from __future__ import annotations

import functools
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

import h5py
import numpy as np

from batchwell import transforms as T
from batchwell._native.arrays import Array
from batchwell.dataset.dataset import Dataset
from batchwell.formats.opening import open as open_dataset
from batchwell.io.progress import progress
from batchwell.loader.loader import Loader

_SIDE = 8
_DARKEST = 16
_BATCH_SIZE = 128
_EPOCHS = 100
_TIMED_SECONDS = 0.5


@dataclass(frozen=True)
class Demo:
    """The figures of one run of the demo."""

    train_rows: int
    test_rows: int
    epochs: int
    accuracy: float
    samples_per_second: float
    h5py_samples_per_second: float


def _write_digits(path: Path) -> None:
    """Write the digits as an ordinary HDF5 file, with h5py alone."""
    from sklearn.datasets import load_digits
    from sklearn.model_selection import train_test_split

    digits = load_digits()
    train, test = train_test_split(np.arange(len(digits.target)), test_size=0.2, random_state=0, stratify=digits.target)
    with h5py.File(path, "w") as file:
        for split, rows in (("train", train), ("test", test)):
            file[f"{split}/image"] = digits.images[rows].astype(np.uint8)
            file[f"{split}/label"] = digits.target[rows]


def _augmented_loader(train: Dataset) -> Loader:
    transforms = {"image": [T.RandomCrop(_SIDE, padding=1), T.ToFloat(max=_DARKEST)]}
    return Loader(
        train, _BATCH_SIZE, shuffle=True, seed=0, shard=False, transforms=transforms, output=("image", "label")
    )


def _h5py_epoch(group: h5py.Group, rng: np.random.Generator) -> Iterator[tuple[Array, Array]]:
    """Do the loader's work as it is usually written, a sample at a time."""
    images, labels = group["image"], group["label"]
    order = rng.permutation(len(images))
    for start in range(0, len(order), _BATCH_SIZE):
        rows = order[start : start + _BATCH_SIZE]
        crops = []
        for row, (top, left) in zip(rows, rng.integers(0, 3, (len(rows), 2)), strict=True):
            padded = np.zeros((_SIDE + 2, _SIDE + 2), np.float32)
            padded[1:-1, 1:-1] = images[row]
            crops.append(padded[top : top + _SIDE, left : left + _SIDE] / _DARKEST)
        yield np.stack(crops), np.array([labels[row] for row in rows])


def _rate(epoch: Callable[[], Iterable[tuple[Array, Array]]]) -> float:
    samples, started = 0, time.perf_counter()
    while (seconds := time.perf_counter() - started) < _TIMED_SECONDS:
        samples += sum(len(labels) for _, labels in epoch())
    return samples / seconds


def _accuracy_after_training(loader: Loader, test: Dataset) -> float:
    from sklearn.neural_network import MLPClassifier

    model = MLPClassifier((128,), learning_rate_init=0.005, random_state=0)
    with progress("Training", _EPOCHS) as advance:
        for _ in range(_EPOCHS):
            for images, labels in loader:
                model.partial_fit(images.reshape(len(images), -1), labels, classes=np.arange(10))
            advance(1)
    batch = test[:]
    return float(model.score(batch["image"].reshape(len(test), -1) / _DARKEST, batch["label"]))


def run_demo() -> Demo:
    """Train on the digits, and time the loader against a plain h5py loop."""
    with tempfile.TemporaryDirectory(prefix="batchwell-demo-") as folder:
        path = Path(folder, "digits.h5")
        _write_digits(path)
        with open_dataset(path) as digits, _augmented_loader(train := digits.split("train")) as loader:
            test = digits.split("test")
            accuracy = _accuracy_after_training(loader, test)
            rate = _rate(lambda: loader)
        with h5py.File(path, "r") as file:
            plain_rate = _rate(functools.partial(_h5py_epoch, file["train"], np.random.default_rng(0)))
    return Demo(len(train), len(test), _EPOCHS, accuracy, rate, plain_rate)
