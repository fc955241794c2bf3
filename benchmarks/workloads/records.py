"""An HDF5 group for each small image and its label."""

import os

import h5py
import numpy as np

import batchwell as bw
from benchmarks import floors, peers
from benchmarks.ours import CACHE, FILES, NO_CACHE, Task, batchwell, files_and_cache
from benchmarks.rows import Contender, Row, Target, generated
from benchmarks.timing import BATCH, cold
from benchmarks.workloads import pictures

LENGTH = 20_000


@generated("records")
def data(out, rng):
    with h5py.File(out / "data.h5", "w") as file:
        for index, image in enumerate(pictures(rng, LENGTH, 64)):
            group = file.create_group(str(index))
            group["data"] = image
            group["target"] = rng.integers(1000)


def task(root):
    return Task(bw.open(root / "data.h5"), output=("data", "target"))


def in_memory_task(root):
    return Task(bw.open(root / "data.h5").cache(), output=("data", "target"))


def cold_trial(root):
    return cold(task(root).epoch(**NO_CACHE), root / "data.h5")


def torch_peer(root):
    objects = peers.hdf5_objects(root)

    def sample(row):
        group = objects("/")[str(row)]
        return group["data"][()], group["target"][()]

    return peers.per_sample(LENGTH, sample)


def ffcv_peer(root):
    from ffcv.fields.decoders import SimpleRGBImageDecoder

    def read_images():
        return [group["data"][()] for group in h5py.File(root / "data.h5").values()]

    return peers.ffcv(root, read_images, [SimpleRGBImageDecoder()], write_mode="raw")


def cold_pread_trial(root):
    """A plain loop of one pread for each record's pixels, from offsets that are already known."""
    with h5py.File(root / "data.h5") as file:
        spans = [(group["data"].nbytes, group["data"].id.get_offset()) for group in file.values()]
    descriptor, rng = os.open(root / "data.h5", os.O_RDONLY), np.random.default_rng(0)

    def epoch():
        for rows in np.array_split(rng.permutation(LENGTH), LENGTH // BATCH):
            yield len([os.pread(descriptor, *spans[row]) for row in rows])

    return cold(epoch, root / "data.h5")


def floor(root):
    return floors.copying(LENGTH, 64 * 64 * 3)


PEERS = {"torch": peers.peer(torch_peer, "torchvision"), "FFCV": peers.peer(ffcv_peer, "ffcv")}
ROWS = {
    "records": Row(
        data,
        {**files_and_cache(task), "after cache()": batchwell(in_memory_task), **PEERS, "floor": floors.floor(floor)},
        (
            Target(CACHE, 50, "torch"),
            Target(CACHE, 2, "FFCV"),
            Target("after cache()", 1.5, "FFCV"),
            Target(CACHE, None, "floor"),
        ),
    ),
    "cold": Row(
        data,
        {FILES: Contender(cold_trial, is_ours=True), "pread loop": Contender(cold_pread_trial, is_peer=True)},
        (Target(FILES, 3),),
    ),
}
