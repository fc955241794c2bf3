"""What windows cost, and what a loader guarantees of them, in and out of memory."""

import json

import h5py
import numpy as np
import pytest
import zarr

import batchwell as bw
from tests.support import assert_same, run_python, write_hdf5

STEPS, WIDTH, EPISODES = 24_000, 64, 60
SMALL = "1MiB"


def steps():
    """Return 6 MB of steps, each of which starts with its own number."""
    values = np.zeros((STEPS, WIDTH), "i4")
    values[:, 0] = np.arange(STEPS)
    return values


@pytest.fixture(params=["flat", "records", "zarr"])
def runs(request, tmp_path):
    ends = np.arange(1, EPISODES + 1) * (STEPS // EPISODES)
    if request.param == "zarr":
        zarr.create_array(tmp_path / "d.zarr", name="x", data=steps(), chunks=(50, WIDTH))
        return bw.open(tmp_path / "d.zarr").episodes(ends=ends)
    if request.param == "flat":
        path = write_hdf5(tmp_path / "d.h5", {"x": steps()}, chunks=(50, WIDTH), compression="gzip")
        return bw.open(path).episodes(ends=ends)
    with h5py.File(tmp_path / "d.h5", "w") as file:
        for number, one in enumerate(np.split(steps(), EPISODES)):
            file.create_dataset(f"demo_{number}/x", data=one, chunks=(50, WIDTH), compression="gzip")
    return bw.open(tmp_path / "d.h5")


def firsts(batches):
    return np.concatenate([batch["x"][:, 0, 0] for batch in batches])


@pytest.mark.parametrize(("memory", "shuffle"), [("1GiB", "full"), (SMALL, "blocks")])
def test_each_window_comes_once_well_mixed_and_each_chunk_is_decoded_about_once(runs, memory, shuffle):
    windows = runs.windows({"x": range(8), "next": ("x", 8)})
    loader = bw.Loader(windows, 64, shuffle=True, memory=memory, num_workers=2, seed=0)
    batches = list(loader)
    assert loader.stats()["shuffle"] == shuffle
    # With workers, how often a chunk is decoded again also depends on their timing.
    inline = bw.Loader(windows, 64, shuffle=True, memory=memory, num_workers=0, seed=0)
    assert_same(firsts(inline), firsts(batches))
    assert steps().nbytes <= inline.stats()["bytes_decoded"] < 1.3 * steps().nbytes
    assert_same(np.sort(firsts(batches)), np.flatnonzero(np.arange(STEPS) % 400 < 392).astype("i4"))
    assert all((batch["next"][:, 0] == batch["x"][:, 0, 0] + 8).all() for batch in batches)
    assert np.mean([len(set(batch["episode"])) for batch in batches]) > 6
    assert abs(np.corrcoef(firsts(batches), np.arange(len(windows)))[0, 1]) < 0.2
    assert (firsts(loader) != firsts(batches)).mean() > 0.99


@pytest.mark.parametrize("memory", ["1GiB", SMALL])
def test_ranks_share_an_epoch_and_resume_exactly(runs, memory):
    windows = runs.windows({"x": range(8)}, stride=3, pad="all")

    def loader(rank, **options):
        return bw.Loader(windows, 100, shuffle=True, seed=5, memory=memory, shard=(rank, 3), **options)

    ranks = [list(loader(rank, num_workers=rank)) for rank in range(3)]
    assert len(set(map(len, ranks))) == 1
    assert_same(np.sort(firsts(batch for own in ranks for batch in own)), firsts([windows[:]]))
    first, second = loader(1, num_workers=2), loader(1, num_workers=0)
    batches = iter(first)
    assert_same([next(batches) for _ in range(9)], ranks[1][:9])
    second.load_state_dict(json.loads(json.dumps(first.state_dict())))
    assert_same(list(second), ranks[1][9:])


def test_a_state_is_refused_by_other_windows(runs):
    state = bw.Loader(runs.windows({"x": range(8)}), 10, shuffle=True).state_dict()
    with pytest.raises(ValueError, match="data"):
        bw.Loader(runs.windows({"x": range(-7, 1)}), 10, shuffle=True).load_state_dict(state)


def test_worker_processes_give_the_same_windows(runs):
    windows = runs.windows({"x": range(8)}, stride=9)
    with bw.Loader(windows, 100, shuffle=True, memory=SMALL, num_workers=2, processes=True, seed=0) as loader:
        assert_same(list(loader), list(bw.Loader(windows, 100, shuffle=True, memory=SMALL, seed=0)))


@pytest.mark.parametrize("chunks", [None, (1, 64, 64)])
@pytest.mark.parametrize("records", ["*", "/"])
def test_only_the_steps_asked_for_are_read(records, chunks, tmp_path):
    with h5py.File(tmp_path / "d.h5", "w") as file:
        for name in ["a/x", "b/x"] if records == "*" else ["x"]:
            file.create_dataset(name, data=np.ones((100, 64, 64), "u1"), chunks=chunks)
    loader = bw.Loader(bw.open(tmp_path / "d.h5", records=records).windows({"x": [0, 5]}, stride=20), 4, shuffle=True)
    size = sum(batch["x"].nbytes for batch in loader)
    assert loader.stats()["bytes_read"] == size > 0


@pytest.mark.parametrize("store", ["zarr", "hdf5", "npy"])
@pytest.mark.filterwarnings("ignore:.*decode about 25 steps for each")
def test_patches_of_a_volume_that_is_far_larger_than_memory(store, tmp_path):
    shape, mark = (2048, 2048, 2048), np.arange(64**3).astype("u1").reshape(64, 64, 64)
    if store == "npy":
        volume, options = np.lib.format.open_memmap(tmp_path / "v.npy", "w+", "u1", shape), {}
    elif store == "zarr":
        volume = zarr.create_array(tmp_path / "v.zarr", shape=shape, dtype="u1", chunks=(32,) * 3)
        options = {"missing": "fill"}
    else:
        file, options = h5py.File(tmp_path / "v.h5", "w"), {}
        volume = file.create_dataset("data", shape, "u1", chunks=(32,) * 3, compression="gzip")
    volume[1000:1064, 70:134, 1984:] = mark
    if store == "hdf5":
        file.close()
    del volume
    data = bw.open(next(tmp_path.iterdir()), records="/", **options)
    with pytest.raises(bw.DataError, match=r"8,589,934,592 bytes, over the limit.*windows\(\)"):
        bw.Loader(data, 1)
    patches = data.windows({"data": (range(16),) * 3})
    assert len(patches) == 2033**3
    marked = np.ravel_multi_index((1040, 75, 2032), (2033,) * 3)
    loader = bw.Loader(
        patches, 4, memory="8MiB", sampler=lambda rng, _: [marked, *rng.integers(len(patches), size=40)], seed=0
    )
    batches = list(loader)
    assert_same(batches[0]["data"][0], mark[40:56, 5:21, 48:])
    # The lines of a plain array are read with the gaps between them.
    assert loader.stats()["bytes_read"] + loader.stats()["bytes_decoded"] < (24 if store == "npy" else 8) << 20
    (drawn,) = bw.Loader(patches, 8, memory="8MiB", sampler=bw.samplers.Balanced("episode", 8), seed=0)
    assert len(np.unique(drawn["step"], axis=0)) == 8


def test_a_grid_of_patches_out_of_core(tmp_path):
    volume = np.random.default_rng(0).integers(9, size=(128,) * 3, dtype="i4")
    path = write_hdf5(tmp_path / "v.h5", {"raw": volume}, chunks=(8,) * 3, compression="gzip")
    patches = bw.open(path, records="/").windows({"raw": (range(8),) * 3}, stride=5, cover=True)
    loader, seen = bw.Loader(patches, 64, shuffle=True, memory="4MiB", seed=0), set()
    for batch in loader:
        seen |= set(map(tuple, batch["step"].tolist()))
        assert_same(batch["raw"][0], volume[tuple(map(slice, batch["step"][0], batch["step"][0] + 8))])
    assert (len(seen), loader.stats()["shuffle"]) == (25**3, "blocks")
    assert loader.stats()["bytes_decoded"] < 2 * volume.nbytes


def test_nine_billion_token_windows_shuffle_in_little_memory(tmp_path):
    with open(tmp_path / "train.bin", "wb") as file:
        file.truncate(2 * 9_000_001_024)
    code = """
        import itertools, sys
        import numpy as np
        import batchwell as bw

        text = bw.open(sys.argv[1], dtype="uint16").episodes()
        windows = text.windows({"x": ("data", range(1024)), "y": ("data", range(1, 1025))})
        batches = itertools.islice(bw.Loader(windows, 256, shuffle=True, num_workers=2), 20)
        steps = np.concatenate([batch["step"] for batch in batches])
        print(len(windows), len(set(steps)), np.histogram(steps, 9, (0, 9e9))[0].min())
        print(open("/proc/self/status").read().split("VmHWM:")[1].split()[0])
    """
    # The first run may compile kernels, which takes memory of its own.
    run_python(code, tmp_path / "train.bin")
    count, distinct, fewest, peak_kib = map(int, run_python(code, tmp_path / "train.bin").split())
    assert (count, distinct) == (9_000_000_000, 5120)
    assert fewest > 450
    assert peak_kib * 1024 < 300e6


def test_no_fold_of_windows_has_an_episode_on_both_sides():
    runs = bw.from_arrays({"x": np.arange(200), "run": np.arange(200) // 20}).episodes("run")
    windows = runs.windows({"x": range(4)})
    for data in (windows, windows.select("x"), windows.cache(), windows.subset(slice(5, None))):
        for train, val in [data.holdout(0.3), *data.kfold(3)]:
            assert len(train) + len(val) == len(data)
            assert set(train[:]["x"].ravel() // 20).isdisjoint(val[:]["x"].ravel() // 20)
    with pytest.raises(ValueError, match="one episode"):
        runs.subset([0]).windows({"x": range(4)}).holdout(0.5)


def test_statistics_count_each_step_once_and_can_skip_nan():
    values = np.random.default_rng(0).normal(size=(50, 3))
    values[7, 1] = np.nan
    runs = bw.from_arrays({"x": values}).episodes(ends=[10, 35, 50])
    np.testing.assert_allclose(runs.mean_std("x", skip_nan=True), [np.nanmean(values, 0), np.nanstd(values, 0)])
    np.testing.assert_allclose(runs.min_max("x", skip_nan=True), [np.nanmin(values, 0), np.nanmax(values, 0)])
    with pytest.raises(bw.DataError, match="skip_nan"):
        runs.min_max("x")
