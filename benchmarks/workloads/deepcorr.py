"""DeepCorr's HDF5 file of flows, through the class that replaces its loader."""

import json

import h5py
import numpy as np

from benchmarks.peers import peer
from benchmarks.rows import Contender, Row, Target, generated
from benchmarks.timing import BATCH, steady


@generated("deepcorr")
def data(out, rng):
    with h5py.File(out / "data.h5", "w") as file:
        file["data/x"] = rng.exponential(8, (5_000, 8, 300))
        file["data/y"] = rng.integers(2, size=5_000).astype("f8")
        file["indices/train"], file["indices/test"] = np.split(rng.permutation(5_000), [1_000])


def compat_trial(root):
    from batchwell.compat.deepcorr import Dataset

    config = root / "config.yml"
    config.write_text(json.dumps({"data": {"h5_path": str(root / "data.h5")}, "test": {"batch_size": BATCH}}))
    generator = Dataset(config, test_only=True, in_mem=False).test_generator
    return steady(lambda: (len(x) for x, _ in generator.epoch()))


def reopening_peer(root):
    """It opens the file again for every sample."""
    with h5py.File(root / "data.h5") as file:
        rows = file["indices/test"][:]

    def sample(row):
        with h5py.File(root / "data.h5") as file:
            return file["data/x"][row], file["data/y"][row]

    def epoch():
        for batch in np.array_split(rows, len(rows) // BATCH):
            yield len(np.array([sample(row)[0] for row in batch]))

    return epoch


CONTENDERS = {"batchwell": Contender(compat_trial, is_ours=True), "reopening": peer(reopening_peer)}
ROWS = {"compat_deepcorr": Row(data, CONTENDERS, (Target("batchwell", 20),))}
