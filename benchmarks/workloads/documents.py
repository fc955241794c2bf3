"""Three Parquet files of documents, as tokens and as text, with a median of 150 tokens. They have no peer."""

import numpy as np

import batchwell as bw
from benchmarks.ours import Task, files_and_cache
from benchmarks.rows import Row, generated

LENGTH, MOST_TOKENS = 50_000, 1 << 15


@generated("documents")
def data(out, rng):
    import pyarrow as pa
    import pyarrow.parquet as pq

    for name in ("web", "books", "code"):
        lengths = rng.lognormal(5, 0.8, LENGTH).clip(1, 2048).astype(int)
        tokens = pa.ListArray.from_arrays(np.append(0, lengths.cumsum()), rng.integers(50_257, size=lengths.sum()))
        columns = {"tokens": tokens.cast(pa.list_(pa.int32())), "text": ["word " * length for length in lengths]}
        pq.write_table(pa.table(columns), out / f"{name}.parquet", row_group_size=1000)


def text(root):
    return Task(bw.open(root / "web.parquet"), output="text")


def buckets(root):
    order = {"batch_sampler": bw.samplers.Buckets("tokens", MOST_TOKENS), "batch_size": None, "shuffle": False}
    padding = {"tokens": [bw.transforms.PadToLongest()]}
    return Task(bw.open(root / "web.parquet"), transforms=padding, output="tokens", **order)


def mix(root):
    sources = {path.stem: bw.open(path) for path in sorted(root.glob("*.parquet"))}
    return Task(bw.mix(sources, [1, 2, 5]), shuffle=False, output="tokens")


ROWS = {task.__name__: Row(data, files_and_cache(task, in_blocks=True)) for task in (text, buckets, mix)}
