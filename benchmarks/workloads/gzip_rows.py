"""Network flows in HDF5, with a gzip chunk for each row."""

from functools import partial

import h5py
import numpy as np

import batchwell as bw
from benchmarks import floors, peers
from benchmarks.ours import FILES, Task, files_and_cache, from_files
from benchmarks.rows import Contender, Data, Row, Target
from benchmarks.timing import BATCH, busy, steady

LENGTH = 20_000


def flows(rng):
    """Return the delays and sizes of each flow's packets, and its label."""
    delays = np.round(rng.exponential(8, (LENGTH, 4, 300)), 2)
    sizes = rng.choice([0.052, 0.595, 1.138, 1.5], (LENGTH, 4, 300))
    return np.concatenate([delays, sizes], axis=1).astype("f4"), rng.integers(2, size=LENGTH).astype("f4")


def write(out, rng, chunks):
    x, y = flows(rng)
    with h5py.File(out / "data.h5", "w") as file:
        file.create_dataset("data/x", data=x, chunks=chunks, compression="gzip")
        file["data/y"] = y


data = Data("gzip_rows", partial(write, chunks=(1, 8, 300)))


def task(root):
    return Task(bw.open(root / "data.h5"), output=("x", "y"))


def torch_peer(root, batch_size=BATCH):
    array = peers.hdf5_objects(root)
    return peers.per_sample(LENGTH, lambda row: (array("data/x")[row], array("data/y")[row]), batch_size)


def floor(root):
    with h5py.File(root / "data.h5") as file:
        array, offsets = file["data/x"], []
        array.id.chunk_iter(lambda chunk: offsets.append(chunk.chunk_offset))
        chunks = [array.id.read_direct_chunk(offset)[1] for offset in offsets]
        return floors.inflating(chunks, np.prod(array.chunks) * array.dtype.itemsize, LENGTH / len(chunks))


ROWS = {
    "gzip_rows": Row(
        data,
        {
            **files_and_cache(task),
            "1 worker": from_files(task, num_workers=1),
            "torch": peers.peer(torch_peer, "torchvision"),
            "sorted h5py": peers.peer(peers.sorted_h5py),
            "floor": floors.floor(floor),
        },
        (Target(FILES, 4, "torch"), Target(FILES, 1.7, "1 worker"), Target(FILES, None, "floor")),
    ),
    "busy_consumer": Row(
        data,
        {
            "batchwell": Contender(lambda root: steady(busy(task(root).epoch(memory=1))), is_ours=True),
            "consumer alone": Contender(lambda root: steady(busy(lambda: [BATCH] * 100))),
        },
        (Target("batchwell", 0.9, "consumer alone"),),
    ),
}
