"""JSON and plain text in a bucket give the rows of the local files, for about the bytes that they take."""

import gzip
import json

import numpy as np
import pyarrow as pa
import pytest

import batchwell as bw
from tests.remote.helpers import assert_same_data, size_of

COMPRESSIONS = {"": bytes, ".gz": gzip.compress, ".zst": lambda data: pa.compress(data, "zstd", asbytes=True)}


@pytest.mark.parametrize("suffix", COMPRESSIONS)
def test_a_folder_of_shards(root, server, suffix):
    rng = np.random.default_rng(0)
    (folder := root / "corpus").mkdir()
    for number in range(4):
        rows = [{"n": 500 * number + row, "text": rng.bytes(1000).hex()} for row in range(500)]
        content = COMPRESSIONS[suffix]("\n".join(map(json.dumps, rows)).encode())
        (folder / f"part-{number}.jsonl{suffix}").write_bytes(content)
    for source, options in (("corpus", {}), (f"corpus/*.jsonl{suffix}", {"format": "text"})):
        assert_same_data(bw.open(f"s3://b/{source}", **options), bw.open(root / source, **options))
    loader = bw.Loader(bw.open("s3://b/corpus"), 50, shuffle=True)
    assert sorted(np.concatenate([batch["n"] for batch in loader])) == list(range(2000))
    assert loader.stats()["bytes_fetched"] < 1.5 * size_of(folder)
