"""Forecast the next day of an hourly series from its last four, with a linear model in NumPy."""

import tempfile
from pathlib import Path

import numpy as np

import batchwell as bw
from batchwell import transforms as T

PAST, FUTURE, HOURS, TRAINING_HOURS = 96, 24, 8760, 7000


def write_series(path: Path) -> None:
    """Write a year of temperature and load, which follow the day and the week, with noise."""
    rng, turns = np.random.default_rng(0), 2 * np.pi * np.arange(HOURS)
    temperature = 15 + 6 * np.sin(turns / 24) + rng.normal(0, 0.5, HOURS)
    load = 300 + 40 * np.cos(turns / 24) + 25 * np.sin(turns / 168) + rng.normal(0, 3, HOURS)
    np.savez(path, values=np.column_stack([temperature, load]).astype(np.float32))


def train_and_score(series: bw.Dataset) -> float:
    # The split is by time. The inputs of validation reach back into training, but its targets do not.
    train = series.subset(slice(TRAINING_HOURS)).episodes()
    val = series.subset(slice(TRAINING_HOURS - PAST, None)).episodes()
    scale = [T.Normalize(*train.mean_std("values")), T.Transpose("ct")]

    def loader(rows: bw.Dataset, shuffle: bool) -> bw.Loader:
        windows = rows.windows({"x": ("values", range(-PAST, 0)), "y": ("values", range(FUTURE))})
        return bw.Loader(windows, 64, shuffle=shuffle, transforms={"x": scale, "y": scale}, output=("x", "y"))

    weights, batches = np.zeros((2, PAST, FUTURE), np.float32), loader(train, shuffle=True)
    for epoch in range(5):
        for x, y in batches:
            error = np.einsum("ncp,cpf->ncf", x, weights) - y
            weights -= 0.02 * np.einsum("ncp,ncf->cpf", x, error) / len(x)
        print(f"epoch {epoch}: loss {np.mean(error**2):.4f}")

    # A forecast counts as right if it is within a quarter of a standard deviation.
    errors = np.concatenate([np.einsum("ncp,cpf->ncf", x, weights) - y for x, y in loader(val, shuffle=False)])
    return float(np.mean(np.abs(errors) < 0.25))


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "series.npz")
        write_series(path)
        with bw.open(path) as series:
            print(f"accuracy: {train_and_score(series):.2f}")


if __name__ == "__main__":
    main()
