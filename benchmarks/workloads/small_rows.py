"""The same rows of 256 bytes in one file and in 300, in each of three kinds of storage."""

import h5py
import numpy as np

import batchwell as bw
from benchmarks.ours import Task, batchwell
from benchmarks.rows import Row, Target, generated

SUFFIXES = ("npy", "h5", "gzip.hdf5")


@generated("small_rows")
def data(out, rng):
    rows = rng.random((30_000, 64), np.float32)
    for name, part in {"all": rows, **{f"part{n}": part for n, part in enumerate(np.split(rows, 300))}}.items():
        np.save(out / f"{name}.npy", part)
        for suffix, options in (("h5", {}), ("gzip.hdf5", {"chunks": (1, 64), "compression": "gzip"})):
            with h5py.File(out / f"{name}.{suffix}", "w") as file:
                file.create_dataset("data", data=part, **options)


def reading(pattern):
    """Inline, so that the rate is the inverse of the CPU time; and with too little memory to cache any rows."""
    return batchwell(lambda root: Task(bw.open(str(root / pattern)), output="data"), num_workers=0, memory="1MiB")


CONTENDERS = {
    f"{count} {suffix}": reading(f"{stem}.{suffix}")
    for suffix in SUFFIXES
    for count, stem in ((1, "all"), (300, "part*"))
}
ROWS = {"many_files": Row(data, CONTENDERS, tuple(Target(f"300 {suffix}", 0.5, f"1 {suffix}") for suffix in SUFFIXES))}
