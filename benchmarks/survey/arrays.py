"""Cases about files of arrays."""

import h5py
import hdf5plugin
import numpy as np

import batchwell as bw
from benchmarks.survey.cases import case, first_epoch, plain_epoch, smooth


def hdf5_epoch(root, values, batch_size=64, **storage):
    with h5py.File(root / "data.h5", "w") as file:
        file.create_dataset("x", data=values, **storage)
    stored = h5py.File(root / "data.h5")["x"]
    collate = list if values.dtype == object else np.stack
    return first_epoch(root / "data.h5", batch_size), plain_epoch(stored.__getitem__, len(values), batch_size, collate)


@case
def hdf5_lzf(root, rng):
    return hdf5_epoch(root, smooth(rng, 2000, 64, 64), chunks=(1, 64, 64), compression="lzf")


@case
def hdf5_blosc(root, rng):
    return hdf5_epoch(root, smooth(rng, 2000, 64, 64), chunks=(1, 64, 64), **hdf5plugin.Blosc())


@case
def hdf5_large_rows(root, rng):
    return hdf5_epoch(root, smooth(rng, 48, 4, 512, 512), batch_size=4)


@case
def hdf5_variable_length(root, rng):
    values = np.array([rng.integers(0, 99, rng.integers(20, 900), dtype="i4") for _ in range(8000)], object)
    return hdf5_epoch(root, values, dtype=h5py.vlen_dtype("i4"))


@case
def hdf5_text(root, rng):
    values = np.array(["word " * rng.integers(3, 60) for _ in range(20000)], object)
    return hdf5_epoch(root, values, dtype=h5py.string_dtype())


@case
def hdf5_batches_of_one(root, rng):
    return hdf5_epoch(root, smooth(rng, 5000, 256), batch_size=1)


@case
def hdf5_one_row_by_index(root, rng):
    _, plain = hdf5_epoch(root, smooth(rng, 5000, 256))
    data = bw.open(root / "data.h5")
    return plain_epoch(lambda row: data[row]["x"], 5000, 64), plain


@case
def hdf5_file_per_sample(root, rng):
    for row in range(400):
        with h5py.File(root / f"{row}.h5", "w") as file:
            file["x"], file["y"] = smooth(rng, 32, 64), row

    def sample(row):
        with h5py.File(root / f"{row}.h5") as file:
            return file["x"][()] + file["y"][()]

    return first_epoch(str(root / "*.h5"), 32, {"records": "/"}), plain_epoch(sample, 400, 32)


@case
def npy_file_per_sample(root, rng):
    for row in range(3000):
        np.save(root / f"{row}.npy", smooth(rng, 40, 100))
    plain = plain_epoch(lambda row: np.load(root / f"{row}.npy"), 3000, 32)
    return first_epoch({"x": "{id}.npy"}, 32, {"root": root}), plain


@case
def npz_file_per_sample(root, rng):
    for row in range(800):
        np.savez_compressed(root / f"{row}.npz", x=smooth(rng, 40, 100), y=row)

    def sample(row):
        with np.load(root / f"{row}.npz") as file:
            return file["x"] + file["y"]

    return first_epoch(str(root / "*.npz"), 32, {"records": "/"}), plain_epoch(sample, 800, 32)
