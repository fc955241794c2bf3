"""Two million rows of 40 numbers in Parquet, with pyarrow's defaults: one row group in each of 8 files."""

from functools import partial

import numpy as np

import batchwell as bw
from benchmarks import peers
from benchmarks.ours import CACHE, Task, batchwell, files_and_cache, from_cache
from benchmarks.rows import Row, Target, generated
from benchmarks.timing import WORKERS

BATCH, SHARDS, SHARD_LENGTH = 4096, 8, 250_000


@generated("parquet_table")
def data(out, rng):
    """Write measurements, rounded amounts, categories and a label."""
    import pyarrow as pa
    import pyarrow.parquet as pq

    (out / "data").mkdir()
    for number in range(SHARDS):
        columns = {f"f{n}": rng.standard_normal(SHARD_LENGTH, "f4") for n in range(20)}
        columns |= {f"a{n}": np.round(rng.exponential(20, SHARD_LENGTH), 1).astype("f4") for n in range(10)}
        columns |= {f"c{n}": (rng.zipf(1.3, SHARD_LENGTH) % 4 ** (n + 1)).astype("i4") for n in range(9)}
        columns["label"] = rng.integers(2, size=SHARD_LENGTH, dtype="i4")
        pq.write_table(pa.table(columns), out / f"data/train-{number:05}-of-{SHARDS:05}.parquet")


def task(root, stacked=False):
    dataset = bw.open(root)
    stack = bw.transforms.Stack([name for name in dataset.fields if name != "label"], "x") if stacked else None
    return Task(dataset, batch_size=BATCH, transforms=stack)


def scan_peer(root):
    """Not shuffled: pyarrow reading the files in order, on two threads, to NumPy columns."""
    import pyarrow as pa
    import pyarrow.dataset

    pa.set_cpu_count(WORKERS)
    files = pa.dataset.dataset(root / "data")
    return lambda: (
        min(len(column.to_numpy()) for column in batch.columns) for batch in files.to_batches(batch_size=BATCH)
    )


def datasets_peer(root):
    """The converted table, indexed a batch at a time."""
    from torch.utils.data import BatchSampler, RandomSampler

    table = peers.hugging_face(root).with_format("numpy")
    return peers.data_loader(table, None, "label", sampler=BatchSampler(RandomSampler(table), BATCH, False))


def streaming_peer(root):
    stream = peers.hugging_face(root, streaming=True).with_format("numpy")
    return peers.streaming_loader(peers.shuffled_stream(stream, 100_000).batch(BATCH), None)


CONTENDERS = {
    **files_and_cache(task, in_blocks=True),
    "in 256 MiB": batchwell(task, memory="256MiB"),
    f"{CACHE}, with Stack": from_cache(partial(task, stacked=True)),
    "pyarrow scan": peers.peer(scan_peer, "pyarrow"),
    "datasets, streaming": peers.peer(streaming_peer, "datasets"),
}
TARGETS = (
    Target(CACHE, 0.7, "pyarrow scan"),
    Target("in 256 MiB", 0.6, "pyarrow scan"),
    Target(CACHE, None, "datasets, streaming"),
)
ROWS = {"parquet_table": Row(data, CONTENDERS, TARGETS)}
