"""The workload of documents whose lengths vary, with its loaders. Each returns an epoch, which yields batch sizes."""

import numpy as np

from benchmarks.timing import BATCH, WORKERS

DOCUMENTS, MOST_TOKENS = 50_000, 1 << 15


def documents(out, rng):
    """Write three Parquet files of documents, as tokens and as text. Their median length is 150 tokens."""
    import pyarrow as pa
    import pyarrow.parquet as pq

    for name in ("web", "books", "code"):
        lengths = rng.lognormal(5, 0.8, DOCUMENTS).clip(1, 2048).astype(int)
        tokens = pa.ListArray.from_arrays(np.append(0, lengths.cumsum()), rng.integers(50_257, size=lengths.sum()))
        columns = {"tokens": tokens.cast(pa.list_(pa.int32())), "text": ["word " * length for length in lengths]}
        pq.write_table(pa.table(columns), out / f"{name}.parquet", row_group_size=1000)


def _epoch(data, *arguments, **options):
    import batchwell as bw

    loader = bw.Loader(data, *arguments, num_workers=WORKERS, **options)
    return lambda: map(len, loader)


def text(root, workload):
    import batchwell as bw

    return _epoch(bw.open(root / "web.parquet"), BATCH, shuffle=True, output="text")


def buckets(root, workload):
    import batchwell as bw

    sampler, padding = bw.samplers.Buckets("tokens", MOST_TOKENS), {"tokens": [bw.transforms.PadToLongest()]}
    return _epoch(bw.open(root / "web.parquet"), batch_sampler=sampler, transforms=padding, output="tokens")


def mix(root, workload):
    import batchwell as bw

    sources = {path.stem: bw.open(path) for path in sorted(root.glob("*.parquet"))}
    return _epoch(bw.mix(sources, [1, 2, 5]), BATCH, output="tokens")
