"""`Buckets` batches rows of similar length, up to a number of items."""

import json

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import batchwell as bw
from batchwell import transforms as T
from batchwell.samplers import Buckets
from tests.loader.streams import lists
from tests.support import assert_same

LENGTHS = np.clip(np.random.default_rng(0).lognormal(4, 1, 6000), 0, 900).astype(int)


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    path = tmp_path_factory.mktemp("texts") / "a.parquet"
    tokens = pa.array([np.full(length, row) for row, length in enumerate(LENGTHS)], pa.list_(pa.int32()))
    pq.write_table(pa.table({"tokens": tokens, "n": range(6000), "text": ["é" * n for n in LENGTHS]}), path, 20)
    return path


@pytest.fixture(scope="module")
def texts(path):
    return bw.open(path)


def bucketed(data, field="tokens", **options):
    padded = {"transforms": {"tokens": [T.PadToLongest(-1)]}, "output": ("tokens", "n")}
    return bw.Loader(data, batch_sampler=Buckets(field, 2048), **{"seed": 0, **padded, **options})


@pytest.mark.parametrize(("memory", "shuffle"), [("1GiB", "buckets"), ("1MB", "blocks")])
@pytest.mark.parametrize("ranks", [1, 3])
def test_buckets_give_every_row_once_with_little_padding(texts, memory, shuffle, ranks):
    loaders, epochs = [bucketed(texts, memory=memory, shard=(rank, ranks)) for rank in range(ranks)], []
    for _ in range(2):
        own = list(map(list, loaders))
        assert (
            {len(batches) for batches in own}
            == {len(loaders[0])}
            == {len(epochs[0]) // ranks if epochs else len(own[0])}
        )
        epochs.append(batches := [batch for step in zip(*own, strict=True) for batch in step])
        assert sorted(np.concatenate([rows for _, rows in batches])) == list(range(6000))
        for tokens, rows in batches:
            assert_same(
                tokens, np.where(np.arange(tokens.shape[1]) < LENGTHS[rows, None], rows[:, None], -1).astype("i4")
            )
            assert tokens.size <= 2048
        assert LENGTHS.sum() / sum(tokens.size for tokens, _ in batches) > 0.92
        assert LENGTHS.sum() / (len(batches) * 2048) > (0.85 if shuffle == "buckets" else 0.6)
        assert abs(np.corrcoef([tokens.shape[1] for tokens, _ in batches], range(len(batches)))[0, 1]) < 0.2
    first, second = ({frozenset(rows.tolist()) for _, rows in batches} for batches in epochs)
    assert len(first & second) < (0.1 if shuffle == "buckets" else 0.4) * len(first)
    assert loaders[0].stats()["shuffle"] == shuffle
    if shuffle == "blocks":
        assert sum(loader.stats()["bytes_decoded"] for loader in loaders) < 2 * 1.2 * 4 * LENGTHS.sum()


@pytest.mark.parametrize("memory", ["1GiB", "1MB"])
@pytest.mark.parametrize("options", [{"num_workers": 0}, {"num_workers": 2, "processes": True}])
def test_buckets_resume_exactly(texts, memory, options):
    first = bucketed(texts, memory=memory, shard=(1, 2), seed=2)
    first.set_epoch(3)
    for _ in zip(range(50), batches := iter(first), strict=False):
        pass
    with bucketed(texts, memory=memory, shard=(1, 2), seed=2, **options) as second:
        second.load_state_dict(json.loads(json.dumps(first.state_dict())))
        assert_same(list(second), list(batches))


def test_lengths_come_from_text_or_from_a_number_too(texts):
    with_lengths = bw.zip(texts, bw.from_arrays({"length": LENGTHS}))
    expected = list(bucketed(texts))
    for field in ("text", "length"):
        assert_same(list(bucketed(with_lengths, field)), expected)


def test_buckets_over_a_mix_keep_its_shares(texts):
    mixed = bw.mix({"a": texts.subset(slice(5000)), "b": texts.subset(slice(5000, None))}, [1, 1], 2000)
    loader = bucketed(mixed)
    rows = np.concatenate([rows for _ in range(2) for _, rows in loader])
    assert (len(rows), len(set(rows[rows < 5000])), set(np.bincount(rows)[5000:])) == (4000, 2000, {2})
    small = bucketed(mixed, memory="1MB")
    rows = np.concatenate([rows for _, rows in small])
    assert (len(rows), len(set(rows[rows < 5000])), small.stats()["shuffle"]) == (2000, 1000, "blocks")
    assert small.stats()["bytes_decoded"] <= 1.5 * loader.stats()["bytes_decoded"]


def test_a_recipe_names_buckets(path, texts):
    section = {"batch_sampler": {"Buckets": {"field": "tokens", "max_items": 2048}}, "output": "n"}
    loader = bw.Recipe.load({"data": path, "train": section}).loader("train", seed=0)
    assert lists(loader) == [rows.tolist() for _, rows in bucketed(texts)]
    assert bw.preview(loader, count=3).width
