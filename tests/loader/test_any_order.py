"""Any order works over any storage, in little memory and across ranks."""

import itertools

import h5py
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import zarr

import batchwell as bw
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
        first = bw.Loader(data, memory=MEMORY, shard=(0, before), seed=0, **options)
        for batch in itertools.islice(first, 7):
            assert_same(batch["x"], X[batch["x"][:, 0]])
        for rank in range(after):
            small, large = (
                bw.Loader(data, memory=size, shard=(rank, after), seed=0, **options) for size in (MEMORY, "1GiB")
            )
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
    loader = bw.Loader(data, 8, shuffle="full", memory=MEMORY, seed=0)
    once = _decodes(bw.Loader(data, 8, memory="1GiB"))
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
