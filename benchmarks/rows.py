"""The benchmark's rows: who runs on which data, and the targets."""

import dataclasses
import functools
import importlib
from collections.abc import Callable
from dataclasses import dataclass, replace

from benchmarks import (
    document_workloads,
    peers,
    remote_workloads,
    shard_workloads,
    startup,
    vision_workloads,
    window_workloads,
    zarr_workload,
)
from benchmarks.timing import BATCH, busy, cold, steady


@dataclass(frozen=True)
class Contender:
    # Takes the workload's folder and name, and gives a trial.
    prepare: Callable
    needs: str | None = None  # a module, without which it is left out
    workload: str | None = None  # if not the row's
    is_ours: bool = False


@dataclass(frozen=True)
class Target:
    """`ours` should reach `ratio` times the rate of the best of `against`."""

    ours: str
    against: tuple[str, ...]
    ratio: float | None  # None only reports it


@dataclass(frozen=True)
class Row:
    workload: str
    contenders: dict[str, Contender]
    targets: tuple[Target, ...] = ()
    # For whole processes: the most seconds that each contender may take.
    seconds: dict[str, float | None] | None = None


def _late(module, name):
    """Each contender's process imports only what it runs."""
    return getattr(importlib.import_module(f"benchmarks.{module}"), name)


def ours(name="loader", wrap=steady, **options):
    return Contender(lambda root, workload: wrap(_late("ours", name)(root, workload, **options)), is_ours=True)


def peer(make, needs=None):
    return Contender(lambda root, workload: steady(make(root, workload)), needs)


def floor(name):
    return Contender(lambda root, workload: _late("floors", "floor")(_late("floors", name), root, workload))


def _cold(make):
    return Contender(lambda root, workload: cold(make(root, workload), root / "data.h5"))


def _unseen(module, name, needs=None):
    return Contender(lambda root, workload: startup.first_sight(_late(module, name), root, workload), needs)


def target(ours, ratio, *against):
    return Target(ours, against, ratio)


TORCH, FFCV, H5PY = peer(peers.torch_peer, "torchvision"), peer(peers.ffcv_peer, "ffcv"), peer(peers.h5py_peer)
IMAGE_PEERS = {
    "torch": TORCH,
    "FFCV": FFCV,
    "DALI": peer(peers.dali_peer, "nvidia.dali"),
    "mlx-data": peer(peers.mlx_peer, "mlx.data"),
}
PARQUET_PEERS = {
    "datasets": peer(shard_workloads.datasets_peer, "datasets"),
    "datasets, streaming": peer(shard_workloads.streaming_peer, "datasets"),
    "LitData, converted": peer(shard_workloads.litdata_peer, "litdata"),
}
TAR_PEERS = {
    "webdataset": peer(shard_workloads.webdataset_peer, "webdataset"),
    "DALI": peer(shard_workloads.dali_peer, "nvidia.dali"),
    "mlx-data": peer(shard_workloads.mlx_peer, "mlx.data"),
}
ONE_AND_TWO = {"batchwell": ours(), "1 worker": ours(num_workers=1)}
SCALING = target("batchwell", 1.7, "1 worker")
FLOOR = target("batchwell", None, "floor")
SUFFIXES = ("npy", "h5", "gzip.hdf5")

ROWS = {
    "fuel": Row(
        "fuel",
        {"batchwell": ours(), "torch": TORCH, "FFCV": FFCV, "floor": floor("copy")},
        (target("batchwell", 40, "torch"), target("batchwell", 8, "FFCV"), FLOOR),
    ),
    "records": Row(
        "records",
        {"batchwell": ours(), "cached": ours("cached"), "torch": TORCH, "FFCV": FFCV, "floor": floor("copy")},
        (target("batchwell", 50, "torch"), target("batchwell", 1.2, "FFCV"), target("cached", 1.5, "FFCV"), FLOOR),
    ),
    "gzip_rows": Row(
        "gzip_rows",
        {**ONE_AND_TWO, "torch": TORCH, "sorted h5py": H5PY, "floor": floor("inflate")},
        (target("batchwell", 4, "torch"), SCALING, FLOOR),
    ),
    "gzip_auto": Row(
        "gzip_auto",
        {
            "batchwell": ours(),
            "in 48 MiB": ours(memory="48MiB"),
            "fully shuffled in 48 MiB": ours(memory="48MiB", shuffle="full"),
            "torch": TORCH,
            "sorted h5py": H5PY,
            "h5py scan": peer(peers.scan_peer),
            "floor": floor("copy"),
            "codec floor": floor("inflate"),
        },
        (
            target("batchwell", 1000, "sorted h5py"),
            target("in 48 MiB", 2, "h5py scan"),
            FLOOR,
            target("in 48 MiB", None, "codec floor"),
        ),
    ),
    "zarr": Row(
        "zarr",
        {
            "batchwell": ours(),
            "tensorstore": peer(zarr_workload.tensorstore_peer, "tensorstore"),
            "zarr-python": peer(zarr_workload.zarr_peer, "zarr"),
        },
        (target("batchwell", 1.7, "tensorstore"), target("batchwell", None, "zarr-python")),
    ),
    "episodes": Row(
        "episodes",
        {
            "batchwell": ours("episodes"),
            "cached": ours("episodes", cache=True),
            "torch, h5py": peer(window_workloads.h5py_peer, "torch"),
            "torch, in memory": peer(functools.partial(window_workloads.h5py_peer, in_memory=True), "torch"),
        },
        (target("batchwell", 8, "torch, h5py"), target("cached", 10, "torch, in memory")),
    ),
    "tokens": Row(
        "tokens",
        {
            "batchwell": ours("tokens"),
            "nanoGPT's way": peer(window_workloads.nanogpt_peer, "torch"),
            "NumPy gather": peer(window_workloads.gather_peer),
        },
        (target("batchwell", 10, "nanoGPT's way"), target("batchwell", None, "NumPy gather")),
    ),
    **{
        name: Row(
            "documents", {"batchwell": dataclasses.replace(peer(getattr(document_workloads, name)), is_ours=True)}
        )
        for name in ("text", "buckets", "mix")
    },
    "planet": Row(
        "planet",
        {**ONE_AND_TWO, "fast JPEG": ours("fast_jpeg"), **IMAGE_PEERS, "floor": floor("jpeg")},
        (target("batchwell", 1.2, *IMAGE_PEERS), target("fast JPEG", 1.6, *IMAGE_PEERS), SCALING, FLOOR),
    ),
    "imagenet": Row(
        "imagenet",
        {**ONE_AND_TWO, **IMAGE_PEERS, "floor": floor("jpeg")},
        (target("batchwell", 1.5, *IMAGE_PEERS), SCALING, FLOOR),
    ),
    "tfds": Row(
        "tfds",
        {**ONE_AND_TWO, "torch": TORCH, "Grain": peer(peers.grain_peer, "grain"), "floor": floor("png")},
        (target("batchwell", 12, "torch"), SCALING, FLOOR),
    ),
    **{
        job: Row(
            "objects" if job in ("segmentation", "detection") else "imagenet",
            {
                "batchwell": peer(functools.partial(vision_workloads.ours, job=job), "torchvision"),
                "torch": peer(functools.partial(vision_workloads.dataloader_peer, job=job), "torchvision"),
                "torch, on tensors": peer(
                    functools.partial(vision_workloads.dataloader_peer, job=job, as_tensors=True), "torchvision"
                ),
            },
            (target("batchwell", 2.5, "torch", "torch, on tensors"),),
        )
        for job in ("classification", "segmentation", "detection", "dino")
    },
    "timm": Row(
        "imagenet",
        {
            "batchwell": peer(functools.partial(vision_workloads.ours, job="timm"), "timm"),
            "torch": peer(functools.partial(vision_workloads.dataloader_peer, job="timm"), "timm"),
        },
        (target("batchwell", 2.5, "torch"),),
    ),
    "parquet_images": Row(
        "parquet_images",
        {
            "batchwell": ours(),
            "in 48 MiB": ours(memory="48MiB"),
            "whole values in 48 MiB": replace(ours(memory="48MiB"), workload="parquet_whole"),
            **PARQUET_PEERS,
        },
        tuple(target(name, 1.5, *PARQUET_PEERS) for name in ("batchwell", "in 48 MiB", "whole values in 48 MiB")),
    ),
    "parquet_table": Row(
        "parquet_table",
        {
            "batchwell": ours("table"),
            "in 256 MiB": ours("table", memory="256MiB"),
            "with Stack": ours("table", stacked=True),
            "pyarrow scan": peer(shard_workloads.scan_peer, "pyarrow"),
            "datasets, streaming": PARQUET_PEERS["datasets, streaming"],
        },
        (
            target("batchwell", 0.7, "pyarrow scan"),
            target("in 256 MiB", 0.4, "pyarrow scan"),
            target("with Stack", None, "pyarrow scan"),
            target("batchwell", None, "datasets, streaming"),
        ),
    ),
    "tar": Row(
        "tar",
        {"batchwell": ours(), "a deflated zip": replace(ours(), workload="zip_images"), **TAR_PEERS},
        (target("batchwell", 1.4, *TAR_PEERS), target("a deflated zip", None, "batchwell")),
    ),
    "s3_tar": Row(
        "s3_tar",
        {
            "batchwell": Contender(remote_workloads.whole_epochs, "obstore"),
            "a full shuffle": Contender(remote_workloads.row_by_row, "obstore"),
            "webdataset": Contender(remote_workloads.peer(remote_workloads.webdataset_peer), "webdataset"),
            "LitData, converted": Contender(remote_workloads.peer(remote_workloads.litdata_peer), "litdata"),
        },
        tuple(
            target(name, ratio, "webdataset", "LitData, converted")
            for name, ratio in (("batchwell", 1.5), ("a full shuffle", None))
        ),
    ),
    "s3_hdf5": Row(
        "s3_hdf5",
        {
            "batchwell": Contender(remote_workloads.whole_epochs, "obstore"),
            "a full shuffle": Contender(remote_workloads.row_by_row, "obstore"),
            "from local disk": replace(ours(), workload="gzip_rows"),
            "h5py over s3fs": Contender(remote_workloads.peer(remote_workloads.s3fs_peer), "s3fs"),
        },
        (target("batchwell", 0.7, "from local disk"), target("batchwell", None, "h5py over s3fs")),
    ),
    "s3_opening": Row(
        "s3_hdf5",
        S3_OPENING := {
            f"{workload}, {when}": Contender(remote_workloads.opening(when == "cold"), "obstore", workload)
            for workload in ("s3_hdf5", "s3_tar")
            for when in ("cold", "again")
        },
        seconds=dict.fromkeys(S3_OPENING),
    ),
    "first_sight": Row(
        "parquet_images",
        FIRST_SIGHT := {
            "parquet_images": _unseen("ours", "loader"),
            "the same, whole values": replace(_unseen("ours", "loader"), workload="parquet_whole"),
            "by datasets": _unseen("shard_workloads", "datasets_peer", "datasets"),
            "by LitData": _unseen("shard_workloads", "litdata_peer", "litdata"),
            "tar": replace(_unseen("ours", "loader"), workload="tar"),
            "by webdataset": replace(_unseen("shard_workloads", "webdataset_peer", "webdataset"), workload="tar"),
            "by mlx-data": replace(_unseen("shard_workloads", "mlx_peer", "mlx.data"), workload="tar"),
            "parquet_table": replace(_unseen("ours", "table"), workload="parquet_table"),
            "that by datasets": replace(
                _unseen("shard_workloads", "datasets_peer", "datasets"), workload="parquet_table"
            ),
        },
        seconds=dict.fromkeys(FIRST_SIGHT),
    ),
    "per_sample": Row(
        "imagenet",
        {"batchwell": replace(ours("per_sample"), needs="torchvision"), "torch": TORCH},
        (target("batchwell", 1, "torch"),),
    ),
    "busy_consumer": Row(
        "gzip_rows",
        {
            "batchwell": ours(wrap=lambda epoch: steady(busy(epoch))),
            "consumer alone": Contender(lambda *_: steady(busy(lambda: [BATCH] * 100))),
        },
        (target("batchwell", 0.9, "consumer alone"),),
    ),
    "cold": Row(
        "records",
        {
            "batchwell": replace(_cold(lambda *where: _late("ours", "loader")(*where)), is_ours=True),
            "pread loop": _cold(peers.pread_peer),
        },
        (target("batchwell", 3, "pread loop"),),
    ),
    "ten_times": Row(
        "fuel",
        # Neither may keep its rows, which only the smaller could.
        {"batchwell": ours(memory="16MiB"), "10 times the rows": replace(ours(memory="16MiB"), workload="fuel_large")},
        (target("10 times the rows", 0.8, "batchwell"),),
    ),
    "many_files": Row(
        "small_rows",
        {
            f"{count} {suffix}": ours("files", pattern=f"{stem}.{suffix}")
            for suffix in SUFFIXES
            for count, stem in ((1, "all"), (300, "part*"))
        },
        tuple(target(f"300 {suffix}", 0.5, f"1 {suffix}") for suffix in SUFFIXES),
    ),
    "compat_fuel": Row(
        "fuel",
        {"batchwell": ours("fuel_class"), "sorted h5py": H5PY},
        (target("batchwell", 10, "sorted h5py"),),
    ),
    "compat_deepcorr": Row(
        "deepcorr",
        {"batchwell": ours("deepcorr_class"), "reopening": peer(peers.reopening_peer)},
        (target("batchwell", 20, "reopening"),),
    ),
    "startup": Row(
        "fuel",
        {
            "import batchwell": Contender(lambda *_: startup.importing("import batchwell")),
            "with open and Loader": Contender(lambda *_: startup.importing("from batchwell import Loader, open")),
            "import numpy, h5py": Contender(lambda *_: startup.importing("import numpy, h5py")),
            "first batch": Contender(startup.first_batch, is_ours=True),
            "first batch, compiling": Contender(startup.first_batch_ever, is_ours=True),
            "tfds, compiling": Contender(startup.first_batch_ever, workload="tfds", is_ours=True),
            "imagenet, compiling": Contender(startup.first_batch_ever, workload="imagenet", is_ours=True),
        },
        (
            target("import batchwell", 1 / 1.5, "import numpy, h5py"),
            target("with open and Loader", None, "import numpy, h5py"),
        ),
        {
            "import batchwell": None,
            "with open and Loader": None,
            "import numpy, h5py": None,
            "first batch": 2,
            "first batch, compiling": 15,
            "tfds, compiling": 11,
            "imagenet, compiling": 12.5,
        },
    ),
}
