"""The flows of gzip_rows in Zarr 3 with its default codec, zstd: a chunk for each row, and 1,000 chunks in a shard."""

import numpy as np

import batchwell as bw
from benchmarks.ours import FILES, Task, files_and_cache
from benchmarks.peers import peer, sorted_batches
from benchmarks.rows import Row, Target, generated
from benchmarks.timing import WORKERS
from benchmarks.workloads.gzip_rows import flows


@generated("zarr")
def data(out, rng):
    import zarr

    x, y = flows(rng)
    group = zarr.open_group(out / "data.zarr", mode="w", zarr_format=3)
    group.create_array("x", data=x, chunks=(1, *x.shape[1:]), shards=(1000, *x.shape[1:]))
    group.create_array("y", data=y, chunks=y.shape)


def task(root):
    return Task(bw.open(root / "data.zarr"), output=("x", "y"))


def tensorstore_peer(root):
    """One read for each batch, with four under way. The cache holds the shards' indexes, but few chunks."""
    import tensorstore as ts

    limit = {"limit": WORKERS}
    context = ts.Context(
        {"data_copy_concurrency": limit, "file_io_concurrency": limit, "cache_pool": {"total_bytes_limit": 16 << 20}}
    )

    def array(name):
        spec = {"driver": "zarr3", "kvstore": f"file://{root}/data.zarr/{name}/", "recheck_cached_data": False}
        return ts.open(spec, context=context, read=True).result()

    x, y, rng = array("x"), array("y").read().result(), np.random.default_rng(0)

    def epoch():
        reads = []
        for rows in sorted_batches(rng, len(y)):
            reads.append((x[rows].read(), y[rows]))
            if len(reads) > 3:
                yield len(reads.pop(0)[0].result())
        yield from (len(read.result()) for read, _ in reads)

    return epoch


def zarr_peer(root):
    """One sorted read for each batch, with the labels in memory."""
    import zarr

    group, rng = zarr.open_group(root / "data.zarr", mode="r"), np.random.default_rng(0)
    x, y = group["x"], group["y"][:]
    return lambda: (min(len(x.oindex[rows]), len(y[rows])) for rows in sorted_batches(rng, len(y)))


PEERS = {"tensorstore": peer(tensorstore_peer, "tensorstore"), "zarr-python": peer(zarr_peer, "zarr")}
TARGETS = (Target(FILES, 1.7, "tensorstore"), Target(FILES, None, "zarr-python"))
ROWS = {"zarr": Row(data, files_and_cache(task, in_blocks=True) | PEERS, TARGETS)}
