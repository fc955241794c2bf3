"""The flows of gzip_rows in h5py's automatic chunks, each of which has a small piece of 1,250 rows."""

from functools import partial

import h5py

from benchmarks import floors, peers
from benchmarks.ours import CACHE, FILES, batchwell, files_and_cache
from benchmarks.rows import Data, Row, Target
from benchmarks.workloads import gzip_rows

data, task = Data("gzip_auto", partial(gzip_rows.write, chunks=True)), gzip_rows.task


def scan_peer(root):
    """Not shuffled: h5py reading the whole array in file order."""
    x = h5py.File(root / "data.h5", rdcc_nbytes=0)["data/x"]
    return lambda: [len(x[:])]


def floor(root):
    return floors.copying(gzip_rows.LENGTH, 8 * 300 * 4)


CONTENDERS = {
    **files_and_cache(task, in_blocks=True),
    "in 48 MiB": batchwell(task, memory="48MiB"),
    "fully shuffled in 48 MiB": batchwell(task, memory="48MiB", shuffle="full"),
    # A batch of 256 would take minutes.
    "torch": peers.peer(partial(gzip_rows.torch_peer, batch_size=8), "torchvision"),
    "sorted h5py": peers.peer(peers.sorted_h5py),
    "h5py scan": peers.peer(scan_peer),
    "floor": floors.floor(floor),
    "codec floor": floors.floor(gzip_rows.floor),
}
TARGETS = (
    Target(CACHE, 1000, "sorted h5py"),
    Target("in 48 MiB", 2, "h5py scan"),
    Target(CACHE, None, "floor"),
    Target(FILES, None, "codec floor"),
    Target("in 48 MiB", None, "codec floor"),
)
ROWS = {"gzip_auto": Row(data, CONTENDERS, TARGETS)}
