"""The rows that time a start. A start counts as one sample, so a rate of 2 is half a second."""

import os
import subprocess
import sys
import tempfile

import batchwell as bw
from benchmarks import remote
from benchmarks.rows import Contender, Row, Target
from benchmarks.timing import MEAN, STD, timed
from benchmarks.workloads import fuel, imagenet, parquet_images, parquet_table, s3_hdf5, s3_tar, tar, tfds

_FIRST_BATCH = f"""
import os, sys
import batchwell as bw
from batchwell import transforms as T
root, workload = sys.argv[1:]
scaled = [T.ToFloat(), T.Normalize({MEAN.tolist()}, {STD.tolist()})]
if workload == "fuel":
    data, name = bw.open(root + "/data.h5", split="train"), "features"
    steps = [T.RandomCrop(32, padding=4), T.RandomHorizontalFlip(), *scaled]
elif workload == "tfds":
    data, name = bw.open(root + "/imagenet_resized", split="train"), "image"
    steps = [T.RandomCrop(64, padding=4, padding_mode="reflect"), T.RandomHorizontalFlip()]
    steps += [T.TrivialAugmentWide(interpolation="bilinear"), *scaled, T.ChannelsFirst()]
else:
    data, name = bw.open(root), "image"
    steps = [T.RandomResizedCrop(224), T.RandomHorizontalFlip(), T.ColorJitter(0.4, 0.4, 0.4, 0.1), T.RandAugment()]
    steps += [*scaled, T.RandomErasing()]
next(iter(bw.Loader(data, 256, shuffle=True, seed=0, transforms={{name: steps}})))
os._exit(0)
"""


def _run(code, *arguments, times=1, **variables):
    for _ in range(times):
        subprocess.run([sys.executable, "-c", code, *arguments], check=True, env={**os.environ, **variables})
    return times


def importing(statement):
    def prepare(root):
        # With bytecode, as after an install.
        _run(statement, PYTHONDONTWRITEBYTECODE="")
        return lambda: timed(lambda: _run(statement, times=5))

    return Contender(prepare)


def first_batch(root):
    _run(_FIRST_BATCH, root, root.name)
    return lambda: timed(lambda: _run(_FIRST_BATCH, root, root.name))


def first_batch_ever(root):
    def trial():
        with tempfile.TemporaryDirectory() as empty:
            return timed(lambda: _run(_FIRST_BATCH, root, root.name, NUMBA_CACHE_DIR=empty))

    return trial


def first_sight(data, make_epoch, needs=None):
    """The time from opening to the first batch, with no index or converted copy. Imports are not timed."""

    def prepare(root):
        def trial():
            with tempfile.TemporaryDirectory(dir=root.parent) as empty:
                os.environ["BATCHWELL_CACHE_DIR"] = os.environ["BENCHMARK_COPIES"] = empty
                started = []
                # The iteration is kept, so that stopping its workers is not timed.
                return timed(lambda: started.append(make_epoch(root)()) or min(1, next(started[0])))

        trial()
        return trial

    return Contender(prepare, needs, data)


def remote_opening(data, is_cold):
    """The time to open a bucket, with no index in the cache or with all of them."""

    def prepare(root):
        remote.serve(root)
        bw.open(f"s3://{root.name}")

        def trial():
            with tempfile.TemporaryDirectory() as empty:
                os.environ.update({"BATCHWELL_CACHE_DIR": empty} if is_cold else {})
                return timed(lambda: bool(bw.open(f"s3://{root.name}")))

        return remote.with_traffic(trial)

    return Contender(prepare, "obstore", data)


S3_OPENING = {
    f"{data.name}, {when}": remote_opening(data, when == "cold")
    for data in (s3_hdf5.data, s3_tar.data)
    for when in ("cold", "again")
}
FIRST_SIGHT = {
    "parquet_images": first_sight(parquet_images.data, lambda root: imagenet.task(root).epoch()),
    "the same, whole values": first_sight(parquet_images.uncompressed_data, lambda root: imagenet.task(root).epoch()),
    "by datasets": first_sight(parquet_images.data, parquet_images.datasets_peer, "datasets"),
    "by LitData": first_sight(parquet_images.data, parquet_images.litdata_peer, "litdata"),
    "tar": first_sight(tar.data, lambda root: tar.task(root).epoch()),
    "by webdataset": first_sight(tar.data, tar.webdataset_peer, "webdataset"),
    "by mlx-data": first_sight(tar.data, tar.mlx_peer, "mlx.data"),
    "parquet_table": first_sight(parquet_table.data, lambda root: parquet_table.task(root).epoch()),
    "that by datasets": first_sight(parquet_table.data, parquet_table.datasets_peer, "datasets"),
}
COMPILING = Contender(first_batch_ever, is_ours=True)
STARTUP = {
    "import batchwell": importing("import batchwell"),
    "with open and Loader": importing("from batchwell import Loader, open"),
    "import numpy, h5py": importing("import numpy, h5py"),
    "first batch": Contender(first_batch, is_ours=True),
    "first batch, compiling": COMPILING,
    "tfds, compiling": COMPILING.on(tfds.data),
    "imagenet, compiling": COMPILING.on(imagenet.data),
}
TARGETS = (
    Target("import batchwell", 1 / 1.5, "import numpy, h5py"),
    Target("with open and Loader", None, "import numpy, h5py"),
)
TIME_LIMITS = {"first batch": 2, "first batch, compiling": 15, "tfds, compiling": 11, "imagenet, compiling": 12.5}
ROWS = {
    "s3_opening": Row(s3_hdf5.data, S3_OPENING, time_limits={}),
    "first_sight": Row(parquet_images.data, FIRST_SIGHT, time_limits={}),
    "startup": Row(fuel.data, STARTUP, TARGETS, TIME_LIMITS),
}
