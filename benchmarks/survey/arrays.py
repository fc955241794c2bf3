"""Cases about files of arrays."""

import h5py
import hdf5plugin
import numpy as np
import zarr

import batchwell as bw
from batchwell.compat import fuel
from batchwell.compat.records import H5Dataset
from benchmarks.survey.cases import case, first_epoch, plain_epoch, shuffled_batches, smooth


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


@case
def stored_npz_file_per_sample(root, rng):
    for row in range(800):
        np.savez(root / f"{row}.npz", x=smooth(rng, rng.integers(20, 60), 100), y=row)

    def sample(row):
        with np.load(root / f"{row}.npz") as file:
            return file["x"], file["y"]

    return first_epoch(str(root / "*.npz"), 32, {"records": "/"}), plain_epoch(sample, 800, 32, list)


@case
def small_compressed_npz(root, rng):
    """Data of the size of MNIST's test set, opened once for an epoch."""
    images = rng.integers(0, 256, (10000, 28, 28), "u1") * (rng.random((10000, 28, 28)) < 0.2)
    np.savez_compressed(root / "data.npz", x=images, y=rng.integers(0, 10, 10000))
    batches = shuffled_batches(10000, 128)

    def plain():
        with np.load(root / "data.npz") as file:
            x, y = file["x"], file["y"]
        return [len(x[rows]) + len(y[rows]) for rows in batches]

    return first_epoch(root / "data.npz", 128), plain


@case
def zarr_chunk_per_sample(root, rng):
    zarr.open_group(root / "data.zarr", mode="w").create_array("x", data=smooth(rng, 600, 64, 64), chunks=(1, 64, 64))
    batches = shuffled_batches(600, 32)

    def plain():
        stored = zarr.open_group(root / "data.zarr", mode="r")["x"]
        return [len(stored.oindex[rows]) for rows in batches]

    return first_epoch(root / "data.zarr", 32), plain


@case
def iterate_over_hdf5(root, rng):
    hdf5_epoch(root, smooth(rng, 20000, 256))
    data, stored = bw.open(root / "data.h5"), h5py.File(root / "data.h5")["x"]
    return lambda: sum(1 for _ in data), lambda: sum(1 for _ in stored)


@case
def compat_records(root, rng):
    with h5py.File(root / "data.h5", "w") as file:
        for row in range(1000):
            file[f"{row}/data"], file[f"{row}/target"] = rng.integers(0, 255, (32, 32, 3), "u1"), row % 10

    def plain():
        with h5py.File(root / "data.h5") as file:
            return plain_epoch(lambda row: (file[f"{row}/data"][()], file[f"{row}/target"][()]), 1000, 32, list)()

    return lambda: plain_epoch(H5Dataset(root / "data.h5").__getitem__, 1000, 32, list)(), plain


@case
def compat_fuel(root, rng):
    arrays = {"features": rng.integers(0, 255, (10000, 3, 32, 32), "u1"), "targets": rng.integers(0, 10, (10000, 1))}
    bw.write(root / "data.h5", {"train": bw.from_arrays(arrays)})
    batches = shuffled_batches(10000, 128)

    def ours():
        train = fuel.H5PYDataset(root / "data.h5", which_sets=("train",))
        stream = fuel.DataStream(train, iteration_scheme=fuel.ShuffledScheme(train.num_examples, 128))
        return sum(1 for _ in stream.get_epoch_iterator())

    def plain():
        with h5py.File(root / "data.h5") as file:
            stored = [file[name] for name in arrays]
            return [len(array[np.sort(rows)]) for rows in batches for array in stored]

    return ours, plain
