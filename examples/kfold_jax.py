"""Choose a learning rate by k-fold cross-validation in JAX, with channels last. Needs the `jax` extra."""

import tempfile
from pathlib import Path

import h5py
import jax
import jax.numpy as jnp
import numpy as np
from sklearn.datasets import load_digits

import batchwell as bw
from batchwell import transforms as T

Weights = tuple[jax.Array, jax.Array]
TRANSFORMS = {"x": [T.ToFloat(max=16), T.ChannelsLast()], "y": [T.Cast("int32")]}


def write_arrays(path: Path) -> None:
    """Float64 arrays /data/x and /data/y, with the rows of each split listed under /indices."""
    digits = load_digits()
    rows = np.random.default_rng(0).permutation(len(digits.target))
    with h5py.File(path, "w") as file:
        file["data/x"], file["data/y"] = digits.images, digits.target.astype(np.float64)
        file["indices/train"], file["indices/test"] = rows[360:], rows[:360]


def loader(rows: bw.Dataset, shuffle: bool) -> bw.Loader:
    # Every batch is padded to one shape, so that JAX compiles each function once. `valid` marks the real rows.
    output = ("x", "y", "valid")
    return bw.Loader(rows, 64, shuffle=shuffle, transforms=TRANSFORMS, output=output, pad_last=True, to="jax")


def logits(weights: Weights, x: jax.Array) -> jax.Array:
    filters, dense = weights
    features = jax.lax.conv_general_dilated(x, filters, (1, 1), "VALID", dimension_numbers=("NHWC", "HWIO", "NHWC"))
    return jax.nn.relu(features).reshape(len(x), -1) @ dense


@jax.jit
def step(weights: Weights, rate: float, x: jax.Array, y: jax.Array, valid: jax.Array) -> Weights:
    def loss(weights: Weights) -> jax.Array:
        return -jnp.mean(jax.nn.log_softmax(logits(weights, x))[jnp.arange(len(y)), y] * valid)

    return jax.tree.map(lambda weight, slope: weight - rate * slope, weights, jax.grad(loss)(weights))


@jax.jit
def count_correct(weights: Weights, x: jax.Array, y: jax.Array, valid: jax.Array) -> jax.Array:
    return jnp.sum((logits(weights, x).argmax(1) == y) & valid)


def train_and_score(train: bw.Dataset, held_out: bw.Dataset, rate: float) -> float:
    filters = np.random.default_rng(0).normal(0, 0.3, (3, 3, 1, 8))
    weights = jnp.asarray(filters), jnp.asarray(np.zeros((6 * 6 * 8, 10)))
    batches = loader(train, shuffle=True)
    for _ in range(8):
        for batch in batches:
            weights = step(weights, rate, *batch)
    return sum(int(count_correct(weights, *batch)) for batch in loader(held_out, shuffle=False)) / len(held_out)


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "digits.h5")
        write_arrays(path)
        with bw.open(path) as data:
            train, test = data.split("train"), data.split("test")
            folds = train.kfold(3, stratify="y")
            scores = {}
            for rate in (0.03, 0.3):
                scores[rate] = np.mean([train_and_score(rest, val, rate) for rest, val in folds])
                print(f"learning rate {rate}: {scores[rate]:.3f} over {len(folds)} folds")
            print(f"accuracy: {train_and_score(train, test, max(scores, key=scores.get)):.2f}")


if __name__ == "__main__":
    main()
