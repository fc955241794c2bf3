"""Copies of gzip_rows's file in a bucket."""

import functools

import h5py

import batchwell as bw
from benchmarks import remote
from benchmarks.ours import Task, from_files
from benchmarks.peers import per_sample
from benchmarks.rows import Row, Target, generated
from benchmarks.workloads import gzip_rows


@generated("s3_hdf5")
def data(out, rng):
    remote.write_links(out, [gzip_rows.data.build(out.parent) / "data.h5"], "part-{:02}.h5")


def task(root):
    return Task(bw.open(f"s3://{root.name}"), output=("x", "y"))


def s3fs_peer(root, address):
    """The files are held open, and the labels are in memory. A batch of 256 would take seconds, so a batch has 8."""

    @functools.cache
    def parts():
        import s3fs

        store = s3fs.S3FileSystem(endpoint_url=address)
        names = [f"{root.name}/{path.name}" for path in sorted(root.glob("*.h5"))]
        files = [h5py.File(store.open(name, cache_type="blockcache", block_size=1 << 18)) for name in names]
        return [(file["data/x"], file["data/y"][:]) for file in files]

    def sample(row):
        part, row_in_part = divmod(row, gzip_rows.LENGTH)
        return tuple(array[row_in_part] for array in parts()[part])

    return per_sample(gzip_rows.LENGTH * remote.COPIES, sample, 8)


CONTENDERS = {
    **remote.both_shuffles(task),
    "from local disk": from_files(gzip_rows.task).on(gzip_rows.data),
    "h5py over s3fs": remote.peer(s3fs_peer, "s3fs"),
}
ROWS = {"s3_hdf5": Row(data, CONTENDERS, (Target("batchwell", 0.7, "from local disk"),))}
