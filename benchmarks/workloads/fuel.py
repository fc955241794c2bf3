"""Small images in Fuel's HDF5, which are cropped, flipped and normalised."""

from functools import partial

import h5py
import numpy as np

import batchwell as bw
from benchmarks import floors, peers
from benchmarks.ours import CACHE, Task, batchwell, files_and_cache
from benchmarks.rows import Contender, Data, Row, Target
from benchmarks.timing import BATCH, MEAN, STD, steady
from benchmarks.workloads import pictures

LENGTH, LARGE_LENGTH = 50_000, 500_000


def write(out, rng, length=LENGTH):
    with h5py.File(out / "data.h5", "w") as file:
        file["features"] = pictures(rng, length, 32).transpose(0, 3, 1, 2)
        file["targets"] = rng.integers(10, size=(length, 1), dtype="u1")
        for name, labels in (("features", "batch channel height width"), ("targets", "batch index")):
            for dim, label in zip(file[name].dims, labels.split(), strict=True):
                dim.label = label
        columns = {"split": "S5", "source": "S8", "start": "i8", "stop": "i8"}
        columns |= {"indices": h5py.ref_dtype, "available": "?", "comment": "S1"}
        splits = [("train", name, 0, length, h5py.Reference(), True, ".") for name in ("features", "targets")]
        file.attrs["split"] = np.array(splits, list(columns.items()))


data, large_data = Data("fuel", write), Data("fuel_large", partial(write, length=LARGE_LENGTH))


def task(root):
    T = bw.transforms
    steps = [T.RandomCrop(32, padding=4), T.RandomHorizontalFlip(), T.ToFloat(), T.Normalize(MEAN, STD)]
    dataset = bw.open(root / "data.h5", split="train")
    return Task(dataset, transforms={"features": steps}, output=("features", "targets"))


def compat_trial(root):
    from batchwell.compat.fuel import H5PYDataset

    dataset, rng = H5PYDataset(str(root / "data.h5"), which_sets=("train",)), np.random.default_rng(0)
    state = dataset.open()

    def epoch():
        for rows in np.array_split(rng.permutation(LENGTH), LENGTH // BATCH):
            yield len(dataset.get_data(state, rows.tolist())[0])

    return steady(epoch)


def torch_peer(root):
    import torch
    from torchvision.transforms import v2

    moves = [v2.RandomCrop(32, padding=4), v2.RandomHorizontalFlip()]
    augment = v2.Compose([*moves, v2.ToDtype(torch.float, scale=True), v2.Normalize(MEAN, STD)])
    array = peers.hdf5_objects(root)
    return peers.per_sample(
        LENGTH, lambda row: (augment(torch.from_numpy(array("features")[row])), array("targets")[row])
    )


def ffcv_peer(root):
    from ffcv import transforms as T
    from ffcv.fields.decoders import SimpleRGBImageDecoder

    def read_images():
        return np.ascontiguousarray(h5py.File(root / "data.h5")["features"][:].transpose(0, 2, 3, 1))

    normalize = T.NormalizeImage(MEAN * 255, STD * 255, np.float32)
    steps = [SimpleRGBImageDecoder(), T.RandomTranslate(4), T.RandomHorizontalFlip(), normalize]
    return peers.ffcv(root, read_images, steps, write_mode="raw")


def floor(root):
    return floors.copying(LENGTH, 3 * 32 * 32, growth=4)


PEERS = {"torch": peers.peer(torch_peer, "torchvision"), "FFCV": peers.peer(ffcv_peer, "ffcv")}
SORTED_H5PY = peers.peer(partial(peers.sorted_h5py, samples="features", labels="targets"))
# Neither size may be cached, which only the smaller could.
IN_16_MIB = batchwell(task, memory="16MiB")
ROWS = {
    "fuel": Row(
        data,
        {**files_and_cache(task), **PEERS, "floor": floors.floor(floor)},
        (Target(CACHE, 40, "torch"), Target(CACHE, 10, "FFCV"), Target(CACHE, None, "floor")),
    ),
    "ten_times": Row(
        data,
        {"batchwell": IN_16_MIB, "10 times the rows": IN_16_MIB.on(large_data)},
        (Target("10 times the rows", 0.8, "batchwell"),),
    ),
    "compat_fuel": Row(
        data,
        {"batchwell": Contender(compat_trial, is_ours=True), "sorted h5py": SORTED_H5PY},
        (Target("batchwell", 10),),
    ),
}
