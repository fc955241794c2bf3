"""Tests that a mix keeps its shares and walks each source without repeats, in memory and out of it."""

import json
import pickle

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import batchwell as bw
from tests.support import assert_same, write_hdf5

pytestmark = pytest.mark.filterwarnings("ignore:.*mixes only")

SIZES = {"web": 1201, "books": 803, "few": 7}


def wide(name):
    return np.repeat(np.arange(SIZES[name]) + 10_000 * list(SIZES).index(name), 64).reshape(-1, 64)


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    """The same field in row groups, in compressed chunks and in memory."""
    folder = tmp_path_factory.mktemp("mix")
    pq.write_table(
        pa.table({"x": pa.FixedSizeListArray.from_arrays(wide("web").ravel(), 64)}), folder / "web.parquet", 10
    )
    write_hdf5(folder / "books.h5", {"x": wide("books")}, chunks=(10, 64), compression="gzip")
    return {
        "web": bw.open(folder / "web.parquet"),
        "books": bw.open(folder / "books.h5"),
        "few": bw.from_arrays({"x": wide("few")}),
    }


def values(batches):
    assert all((batch["x"] // 10_000 == batch["source"][:, None]).all() for batch in batches)
    return np.concatenate([batch["x"][:, 0] for batch in batches])


def assert_passes(stream):
    for source, size in enumerate(SIZES.values()):
        own = stream[stream // 10_000 == source] % 10_000
        passes = np.split(own, range(size, len(own), size))
        assert all(len(set(one.tolist())) == len(one) for one in passes)
        assert len(passes) > 2
        assert not np.array_equal(passes[0], passes[1])


@pytest.mark.parametrize("seed", range(12))
def test_any_stretch_holds_each_share(seed):
    rng = np.random.default_rng(seed)
    weights = (
        rng.random(count := rng.integers(1, 9)) ** 3 if seed % 2 else rng.integers(1, 5, count := rng.integers(1, 9))
    )
    mixed = bw.mix({str(n): bw.from_arrays({"x": np.arange(9)}) for n in range(count)}, weights, 997)
    loader = bw.Loader(mixed, 50, shuffle=True, output="source", seed=seed)
    stream = np.concatenate([batch for _ in range(3) for batch in loader])
    for source, weight in enumerate(weights / weights.sum()):
        assert np.ptp(np.cumsum(stream == source) - weight * np.arange(1, len(stream) + 1)) < 3


@pytest.mark.parametrize(("memory", "shuffle"), [("1GiB", "full"), ("200KB", "blocks")])
@pytest.mark.parametrize("ranks", [1, 3])
def test_no_row_repeats_before_its_source_ends(sources, memory, shuffle, ranks):
    mixed = bw.mix(sources, [3, 2, 1], length=1000)
    loaders = [bw.Loader(mixed, 32, shuffle=True, memory=memory, shard=(rank, ranks), seed=0) for rank in range(ranks)]
    epochs = []
    for _ in range(6):
        own = list(map(list, loaders))
        assert {len(batches) for batches in own} == {len(loaders[0])}
        # Under block shuffle the ranks take turns row by row, and otherwise batch by batch.
        for step in zip(*own, strict=True):
            parts = [values([batch]) for batch in step]
            turns = np.concatenate([np.arange(len(part)) for part in parts]) * (shuffle == "blocks")
            epochs.append(np.concatenate(parts)[np.argsort(turns, kind="stable")])
    stream = np.concatenate(epochs)
    assert np.abs(np.bincount(stream // 10_000) - [3000, 2000, 1000]).max() <= ranks
    assert_passes(stream)
    assert loaders[0].stats()["shuffle"] == shuffle


def test_out_of_core_each_block_is_decoded_about_once(sources):
    loader = bw.Loader(bw.mix(sources, length=4000), 32, shuffle=True, memory="200KB", seed=0)
    stream = values(list(loader))
    assert 0.9 < loader.stats()["bytes_decoded"] / (4000 * 512) < 1.2
    assert abs(np.corrcoef(web := stream[stream < 10_000][:1201], np.arange(len(web)))[0, 1]) < 0.25


@pytest.mark.parametrize("memory", ["1GiB", "200KB"])
@pytest.mark.parametrize("options", [{"num_workers": 0}, {"num_workers": 2, "processes": True}, {"pad_last": True}])
def test_a_resume_is_exact_whatever_the_workers(sources, memory, options):
    def loader(**more):
        mixed = pickle.loads(pickle.dumps(bw.mix(sources, {"few": 1, "web": 3, "books": 2}, 1500)))
        return bw.Loader(mixed, 40, shuffle=True, seed=3, memory=memory, shard=(1, 2), **more)

    first = loader(pad_last="pad_last" in options)
    list(first)
    for _ in zip(range(7), batches := iter(first), strict=False):
        pass
    with loader(**options) as second:
        second.load_state_dict(json.loads(json.dumps(first.state_dict())))
        assert_same([list(second), list(second)], [list(batches), list(first)])


def test_in_memory_the_order_does_not_depend_on_the_ranks(sources):
    mixed = bw.mix(sources, [3, 2, 1], 960)
    whole, halves = bw.Loader(mixed, 32, seed=0), [bw.Loader(mixed, 16, shard=(rank, 2), seed=0) for rank in range(2)]
    assert_same(values([batch for step in zip(*halves, strict=True) for batch in step]), values(list(whole)))
    with pytest.raises(ValueError, match="another order"):
        bw.Loader(bw.mix(sources, [3, 2, 2], 960), 32, seed=0).load_state_dict(whole.state_dict())


def test_by_default_an_epoch_has_every_row_once(sources):
    mixed = bw.mix(sources)
    assert (len(mixed), mixed.fields["source"].classes) == (2011, tuple(SIZES))
    assert_same(
        np.sort(values(list(bw.Loader(mixed, 100, shuffle=True, seed=0)))),
        np.concatenate([wide(name)[:, 0] for name in SIZES]),
    )
    assert set(np.concatenate(list(bw.Loader(bw.mix(sources, [1, 0, 1]), 100, output="source", seed=0)))) == {0, 2}


def test_a_source_of_a_billion_rows_takes_no_array(tmp_path):
    with open(tmp_path / "a.bin", "wb") as file:
        file.truncate(10**9)
    huge = bw.open(tmp_path / "a.bin", dtype="uint8")
    loader = bw.Loader(
        bw.mix({"a": huge, "b": huge.subset(slice(5))}, [0.9, 0.1]), 100, memory="1MB", shard=(7, 512), seed=0
    )
    loader.set_epoch(10**6)
    assert next(iter(loader))["source"].sum() == 10


def test_windows_that_do_not_fit_are_mixed_too(sources):
    windows = {name: sources[name].episodes().windows({"x": range(3)}) for name in ("web", "books")}
    loader = bw.Loader(bw.mix(windows), 50, shuffle=True, memory="200KB", output="x")
    firsts = np.concatenate([batch[:, :, 0] for batch in loader])
    assert_same(np.sort(firsts[:, 0]), np.concatenate([wide(name)[:-2, 0] for name in windows]))
    assert (np.diff(firsts) == 1).all()
    assert loader.stats()["shuffle"] == "blocks"


def test_a_recipe_mixes(sources, tmp_path):
    web, books = (sources[name].with_source().fields["file"].classes[0] for name in ("web", "books"))
    (tmp_path / "r.yaml").write_text(
        f"train:\n  batch_size: 8\n  mix:\n    weights: [3, 1]\n    length: 40\n    sources:\n"
        f"      web: {{source: {web}, split: 'train[:10]'}}\n      books: {{source: {books}}}\n"
    )
    recipe = bw.Recipe.load(tmp_path / "r.yaml")
    mixed = bw.mix({"web": sources["web"].split("train[:10]"), "books": sources["books"]}, [3, 1], 40)
    assert_same(list(recipe.loader("train", seed=0)), list(bw.Loader(mixed, 8, seed=0)))
    assert len(recipe.dataset("train")) == 813
    assert bw.preview(mixed).size == bw.preview(recipe.loader("train", seed=0)).size


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"weights": [1, 2]}, "a number for each"),
        ({"weights": [1, -1, 1]}, "at least 0"),
        ({"weights": [1, np.nan, 1]}, "finite"),
        ({"weights": {"web": 1}}, "the sources are"),
        ({"length": 0}, "at least 1"),
        ({"sources": {"a": bw.from_arrays({"x": np.zeros(0)})}, "weights": [1]}, "'a' has no rows"),
        ({"sources": {"a": bw.from_arrays({"x": [1]}), "b": bw.from_arrays({"y": [1]})}}, "the fields are 'y'"),
        ({"sources": {"a": bw.from_arrays({"source": [1]})}}, "already has a field 'source'"),
    ],
)
def test_bad_arguments(sources, change, cause):
    with pytest.raises(ValueError, match=cause):
        bw.mix(**{"sources": sources, **change})


def test_a_mix_takes_no_sampler(sources):
    with pytest.raises(ValueError, match="gives the order itself"):
        bw.Loader(bw.mix(sources), 4, sampler=[0, 1])


def test_a_recipe_may_mix_mixes(tmp_path):
    for mark in range(3):
        np.save(tmp_path / f"{mark}.npy", np.full(100, mark))
    web, books, code = ({"source": str(tmp_path / f"{mark}.npy")} for mark in range(3))
    text = {"mix": {"sources": {"web": web, "books": books}, "weights": [3, 1]}}
    train = {"batch_size": 300, "mix": {"sources": {"text": text, "code": code}}}
    (batch,) = bw.Recipe.load({"train": train}).loader("train")
    assert np.bincount(batch["data"]).tolist() == [150, 50, 100]


def test_the_sources_of_an_inner_mix_divide_its_share():
    web, books, code = (bw.from_arrays({"x": np.full(100, mark)}) for mark in range(3))
    text = bw.mix({"web": web, "books": books}, [3, 1])
    mixed = bw.mix({"text": text, "code": code}, [4, 1], length=1000)
    assert mixed.fields["source"].classes == ("text/web", "text/books", "code")
    (batch,) = bw.Loader(mixed, 1000, seed=0)
    assert np.bincount(batch["x"]).tolist() == np.bincount(batch["source"]).tolist() == [600, 200, 200]
    with pytest.raises(ValueError, match="called 'text/web'"):
        bw.mix({"text": text, "text/web": code})
