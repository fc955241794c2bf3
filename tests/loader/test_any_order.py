"""Tests, from a seed, that any order works over any storage, and that substitutes come from the order."""

import itertools
from contextlib import nullcontext

import h5py
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import zarr

import batchwell as bw
from batchwell import transforms as T
from tests.support import assert_same

ROWS, WIDTH, CHUNK = 3000, 256, 50
X = (np.arange(ROWS)[:, None] + np.arange(WIDTH)).astype("i4")
MEMORY = X.nbytes // 6


@pytest.fixture(scope="module", params=["hdf5", "zarr", "parquet"])
def data(request, tmp_path_factory):
    path = tmp_path_factory.mktemp("any_order") / f"rows.{request.param}"
    if request.param == "hdf5":
        with h5py.File(path, "w") as file:
            file.create_dataset("x", data=X, chunks=(CHUNK, WIDTH), compression="gzip")
    elif request.param == "zarr":
        zarr.open_group(path).create_array("x", data=X, chunks=(CHUNK, WIDTH))
    else:
        pq.write_table(pa.table({"x": pa.FixedSizeListArray.from_arrays(X.ravel(), WIDTH)}), path, row_group_size=CHUNK)
    with bw.open(path) as opened:
        yield opened


def _orders(rng, length):
    cuts = np.unique(rng.integers(1, length, 60))
    return [
        {"batch_size": 32, "shuffle": "full", "pad_last": True},
        {"batch_size": 32, "sampler": range(length), "drop_last": True},
        {"batch_size": 32, "sampler": bw.samplers.Weighted(rng.random(length) ** 8)},
        {"batch_size": 32, "sampler": np.repeat(rng.integers(length, size=4), 700)},
        {"batch_sampler": np.split(rng.permutation(length), cuts)},
    ]


@pytest.mark.filterwarnings("ignore:.*for each that it gives")
@pytest.mark.parametrize("order", range(5))
def test_an_order_gives_the_same_batches_in_little_memory_across_ranks_and_a_resume(data, order):
    rng = np.random.default_rng(order)
    data = [data, data.subset(rng.permutation(ROWS)[:2500]), bw.concat([data, data.subset(slice(500))])][order % 3]
    options = _orders(rng, len(data))[order] | {"num_workers": 2 * (order % 2)}
    for before, after in ((1, 1), (2, 3)):
        first = bw.Loader(data, memory=MEMORY, shard=(0, before), **options)
        for batch in itertools.islice(first, 7):
            assert_same(batch["x"], X[batch["x"][:, 0]])
        for rank in range(after):
            small, large = (bw.Loader(data, memory=size, shard=(rank, after), **options) for size in (MEMORY, "1GiB"))
            small.load_state_dict(first.state_dict()), large.load_state_dict(first.state_dict())
            assert_same(list(small), list(large))


def _rows_given(loader, steps=None):
    batches = list(itertools.islice(loader, steps))
    for batch in batches:
        rows = batch["x"].reshape(len(batch["x"]), -1, WIDTH)[:, 0]
        assert_same(rows, X[rows[:, 0]])
    return [int(sample.flat[0]) for batch in batches for sample in batch["x"]]


@pytest.mark.filterwarnings("ignore:.*(for each that it gives|mixes only)")
@pytest.mark.parametrize("ranks", [(1, 2, 1), (2, 3, 2), (4, 1, 3), (3, 2, 5)])
@pytest.mark.parametrize("kind", ["rows", "windows", "buckets", "mix"])
def test_a_block_shuffle_resumes_in_mid_epoch_on_any_ranks_again_and_again(data, kind, ranks):
    options = {"batch_size": 7, "shuffle": True}
    if kind == "windows":
        data = data.episodes().windows({"x": range(3)})
    elif kind == "buckets":
        data = bw.zip(data, bw.from_arrays({"length": np.arange(ROWS) % 9 + 1}))
        options = {"batch_sampler": bw.samplers.Buckets("length", 60)}
    elif kind == "mix":
        data = bw.mix({"most": data.subset(slice(2800)), "few": data.subset(slice(2800, None))}, [3, 1])

    def loaders(count, state=None):
        made = [
            bw.Loader(data, memory=MEMORY, shard=(rank, count), num_workers=rank % 2, seed=0, **options)
            for rank in range(count)
        ]
        for loader in made if state else ():
            loader.load_state_dict(state)
        return made

    expected, rows, state = [row for loader in loaders(ranks[0]) for row in _rows_given(loader)], [], None
    for count, steps in zip(ranks, (11, 13, None), strict=True):
        running = loaders(count, state)
        assert running[0].stats()["shuffle"] == "blocks"
        rows += [row for loader in running for row in _rows_given(loader, steps)]
        state = running[0].state_dict()
        assert all(loader.state_dict() == state for loader in running)
    if kind == "mix":
        # A source's pass outlasts the epoch. None gives a row again before it has given all the others.
        rows += [row for loader in running for row in _rows_given(loader)]
        most, few = np.split(np.bincount(rows, minlength=ROWS), [2800])
        assert (np.ptp(most), np.ptp(few), len(rows)) == (1, 1, 2 * ROWS)
        assert abs(few.sum() - len(rows) / 4) <= 8
        return
    assert sorted(rows) == sorted(expected)
    assert len(set(rows)) == len(data)
    # The next epoch is laid out for the ranks that there now are.
    fresh = loaders(ranks[-1])[0]
    fresh.set_epoch(1)
    assert _rows_given(running[0], 5) == _rows_given(fresh, 5)


@pytest.mark.filterwarnings("ignore:.*mixes only")
def test_buckets_give_each_rank_rows_though_a_few_have_most_of_the_items(data):
    lengths = np.where(np.arange(ROWS) < 3, 9000, 1)
    data, buckets = bw.zip(data, bw.from_arrays({"length": lengths})), bw.samplers.Buckets("length", 9000)
    loaders = [bw.Loader(data, batch_sampler=buckets, seed=0, memory=MEMORY, shard=(rank, 4)) for rank in range(4)]
    assert len({len(loader) for loader in loaders}) == 1
    assert sorted(row for loader in loaders for row in _rows_given(loader)) == list(range(ROWS))


def _decodes(loader):
    list(loader)
    return loader.stats()["bytes_decoded"] / X.nbytes


def test_a_sampler_in_stored_order_decodes_each_row_about_once(data):
    once = _decodes(bw.Loader(data, 8, memory="1GiB"))
    assert _decodes(bw.Loader(data, 8, sampler=range(ROWS), memory=MEMORY)) < 1.25 * once


def test_a_costly_order_runs_and_says_once_what_it_costs(data):
    loader, once = bw.Loader(data, 8, shuffle="full", memory=MEMORY), _decodes(bw.Loader(data, 8, memory="1GiB"))
    with pytest.warns(UserWarning, match=r"rows\..*decodes \d+ rows for each.*Raise memory=") as caught:
        measured = _decodes(loader) / once
    told = int(str(caught[0].message).split("decodes ")[1].split()[0])
    # Each batch by itself would decode nearly a chunk for each row.
    assert abs(measured - told) < 1
    assert measured < CHUNK / 4
    list(loader)


def test_a_sampler_over_windows_that_do_not_fit_says_what_it_costs(data):
    episodes = data.episodes()
    with pytest.warns(UserWarning, match=r"decode about \d\d steps for each"):
        bw.Loader(episodes.windows({"x": range(2)}), 8, sampler=[0], memory=MEMORY)
    bw.Loader(episodes.windows({"x": range(100)}), 8, sampler=[0], memory=MEMORY)


@pytest.mark.filterwarnings("ignore:.*mixes only")
@pytest.mark.parametrize(("classes", "group_rows"), [(2, 1000), (5, 500), (30, 100), (300, 500)])
@pytest.mark.parametrize("is_sorted", [False, True])
def test_a_shuffle_that_would_barely_mix_sorted_rows_is_refused(tmp_path, classes, group_rows, is_sorted):
    labels = np.arange(ROWS) * classes // ROWS
    labels = labels if is_sorted else np.random.default_rng(0).permutation(labels)
    table = {"x": pa.FixedSizeListArray.from_arrays(X.ravel(), WIDTH), "day": np.arange(ROWS) // 100, "label": labels}
    pq.write_table(pa.table(table), tmp_path / "a.parquet", row_group_size=group_rows)
    data = bw.open(tmp_path / "a.parquet")
    with pytest.raises(ValueError, match=r"by 'label'.*shuffle='full'.*'blocks'") if is_sorted else nullcontext():
        bw.Loader(data, 60, shuffle=True, memory=MEMORY, seed=0)
    pinned = bw.Loader(data, 60, shuffle="blocks", memory=MEMORY, seed=0)
    assert (np.mean([len(set(batch["label"].tolist())) for batch in pinned]) < 0.7 * min(classes, 60)) == is_sorted


@pytest.mark.filterwarnings("ignore:.*mixes only")
@pytest.mark.parametrize("order", ["buckets", "windows"])
@pytest.mark.parametrize("is_sorted", [False, True])
def test_buckets_and_windows_that_would_barely_mix_are_refused_too(tmp_path, order, is_sorted):
    labels = np.arange(ROWS) // 250
    labels = labels if is_sorted else np.random.default_rng(0).permutation(labels)
    if order == "buckets":
        table = pa.table({"x": [row[: WIDTH - row[0] % 9] for row in X], "label": labels})
        pq.write_table(table, tmp_path / "a.parquet", row_group_size=250)
        data, options = bw.open(tmp_path / "a.parquet"), {"batch_sampler": bw.samplers.Buckets("x", 60 * WIDTH)}
    else:
        with h5py.File(tmp_path / "a.h5", "w") as file:
            file.create_dataset("x", data=X, chunks=(250, WIDTH), compression="gzip")
            file["label"] = labels
        data = bw.open(tmp_path / "a.h5").episodes().windows({"x": range(4), "label": 0})
        options = {"batch_size": 60, "shuffle": True}
    with pytest.raises(ValueError, match=r"by 'label'.*shuffle='full'.*'blocks'") if is_sorted else nullcontext():
        bw.Loader(data, memory=MEMORY, seed=0, **options)
    pinned = bw.Loader(data, memory=MEMORY, seed=0, **options | {"shuffle": "blocks"})
    assert (np.mean([len(set(batch["label"].tolist())) for batch in pinned]) < 6) == is_sorted


def _labelled(path, labels):
    table = {"x": pa.FixedSizeListArray.from_arrays(X.ravel(), WIDTH), "label": labels}
    pq.write_table(pa.table(table), path, row_group_size=500)
    return bw.open(path)


@pytest.mark.parametrize("form", ["float", "one-hot"])
def test_sorted_labels_are_noticed_in_other_forms(tmp_path, form):
    classes = np.arange(ROWS) // 500
    one_hot = pa.FixedSizeListArray.from_arrays(np.eye(6, dtype="u1")[classes].ravel(), 6)
    data = _labelled(tmp_path / "a.parquet", classes / 1 if form == "float" else one_hot)
    with pytest.raises(ValueError, match="sorted by 'label'"):
        bw.Loader(data, 60, shuffle=True, seed=0, memory=MEMORY)


def test_a_few_rows_of_a_rare_class_do_not_make_a_file_sorted(tmp_path):
    for first in range(0, ROWS, 300):
        data = _labelled(tmp_path / f"{first}.parquet", np.isin(np.arange(ROWS) - first, [0, 9, 20]).astype("i8"))
        with pytest.warns(UserWarning, match="mixes only"):
            bw.Loader(data, 60, shuffle=True, seed=0, memory=MEMORY)


def _fails_every_tenth(sample):
    if sample["index"] % 10 == 3:
        raise bw.DataError("a damaged row.")
    return sample


@pytest.mark.parametrize("processes", [False, True])
@pytest.mark.parametrize("order", ["list", "weights", "batches", "mix"])
def test_a_substitute_is_a_row_that_the_order_gives(order, processes):
    data = bw.from_arrays({"x": np.zeros(400)}).with_index()
    data, options = {
        "list": (data, {"batch_size": 10, "sampler": range(100)}),
        "weights": (data, {"batch_size": 10, "sampler": bw.samplers.Weighted(np.arange(400) < 100)}),
        "batches": (data, {"batch_sampler": [[row] for row in range(100)]}),
        "mix": (bw.mix({"a": data.subset(slice(100)), "b": data.subset(slice(100, None))}, [1, 0]), {"batch_size": 10}),
    }[order]
    stage = T.PerSample(_fails_every_tenth)
    batches = list(bw.Loader(data, transforms=stage, max_errors=99, num_workers=1, processes=processes, **options))
    substitutes = np.concatenate([batch["index"][~batch["valid"]] for batch in batches])
    assert len(set(substitutes.tolist())) > 5
    assert substitutes.max() < 100


def test_a_lone_sound_row_is_found():
    data, rows = bw.from_arrays({"x": np.zeros(1000)}).with_index(), [*range(3, 1000, 10), 4]
    (batch,) = bw.Loader(data, 101, sampler=rows, transforms=T.PerSample(_fails_every_tenth), max_errors=100)
    assert batch["index"].tolist() == [4] * 101


def test_substitutes_keep_the_bound_of_buckets():
    # Every row of the length 8 is bad, so its batches have no sound row of their own.
    lengths = np.where(np.arange(600) % 10 == 3, 8, np.where(np.arange(600) % 2, 4, 200))
    data = bw.from_arrays({"tokens": [np.ones(length) for length in lengths]}).with_index()
    stages = [T.PerSample(_fails_every_tenth), {"tokens": [T.PadToLongest()]}]
    loader = bw.Loader(data, batch_sampler=bw.samplers.Buckets("tokens", 200), transforms=stages, max_errors=60)
    assert max(batch["tokens"].size for batch in loader) <= 200
    assert len(loader.stats()["skipped_rows"]) == 60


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
    (batch,) = bw.Loader(mixed, 1000)
    assert np.bincount(batch["x"]).tolist() == np.bincount(batch["source"]).tolist() == [600, 200, 200]
    with pytest.raises(ValueError, match="called 'text/web'"):
        bw.mix({"text": text, "text/web": code})
