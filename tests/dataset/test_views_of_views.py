"""Tests that selections stay small over any number of rows, and that episodes keep apart through joins."""

import itertools
import tracemalloc

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import batchwell as bw
from batchwell.dataset.rows import Runs, as_array, compose, join, look_up, stop_of


@pytest.mark.parametrize("seed", range(20))
def test_selections_compose_and_join_as_arrays_do(seed):
    rng = np.random.default_rng(seed)

    def drawn(length):
        spans = np.sort(rng.integers(length + 1, size=(4, 2))).tolist()
        parts = [range(*span) for span in spans] + [rng.integers(length, size=3), range(length)[:8:2]]
        chosen = [parts[place] for place in rng.permutation(len(parts))[: rng.integers(2, 7)]] + [range(length)] * 2
        return join(chosen), np.concatenate([np.array(part, np.int64) for part in chosen])

    outer, outer_rows = drawn(100_000)
    inner, inner_rows = drawn(len(outer))
    both, expected = compose(outer, inner), outer_rows[inner_rows]
    assert isinstance(both, Runs)
    np.testing.assert_array_equal(as_array(both), expected)
    np.testing.assert_array_equal(as_array(both[5:-5:3]), expected[5:-5:3])
    places = rng.integers(len(expected), size=100)
    np.testing.assert_array_equal(look_up(both, places), expected[places])
    assert stop_of(both) == expected.max() + 1


def test_views_of_ten_billion_tokens_list_none(tmp_path):
    half = 5 * 10**9
    for mark, name in enumerate("ab", 1):
        with open(tmp_path / f"{name}.bin", "wb") as file:
            file.seek(2 * half - 2)
            file.write(np.uint16(mark).tobytes())
    tokens = bw.open(tmp_path / "*.bin", dtype="uint16")
    tracemalloc.start()
    data = bw.concat([tokens.split("all[:50%]+all[90%:]"), tokens]).subset(slice(10, None)).with_source()
    windows = data.select("data").episodes().windows({"data": range(3)})
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 1 << 20
    ends = np.array([5, 6, 11, 16]) * 10**9 - 11
    batch = data[ends]
    assert batch["data"].tolist() == [1, 2, 1, 2]
    assert batch["file"].tolist() == [0, 1, 0, 1]
    assert batch["file_row"].tolist() == [half - 1] * 4
    assert windows[ends[:3] - 1]["data"].tolist() == [[0, 1, 0], [0, 2, 0], [0, 1, 0]]
    assert windows[ends - 2]["data"].tolist() == [[0, 0, 1], [0, 0, 2], [0, 0, 1], [0, 0, 2]]


def test_a_range_selects_what_its_list_does():
    data = bw.from_arrays({"row": np.arange(6)})
    for start, stop, step in itertools.product(range(-8, 9), range(-8, 9), (-3, -1, 1, 2)):
        rows = range(start, stop, step)
        if all(-6 <= row < 6 for row in rows):
            assert data.subset(rows)[:]["row"].tolist() == [row % 6 for row in rows]
        else:
            with pytest.raises(IndexError, match="out of range"):
                data.subset(rows)


def test_a_range_of_billions_is_not_listed(tmp_path):
    with open(tmp_path / "a.bin", "wb") as file:
        file.truncate(10**10)
    data = bw.open(tmp_path / "a.bin", dtype="uint8").with_index().subset(range(10**10 - 1, 0, -2))
    assert data[[0, -1]]["index"].tolist() == [10**10 - 1, 1]


def test_datasets_may_be_added_one_at_a_time():
    data = bw.from_arrays({"x": [0]})
    for number in range(1, 400):
        data = bw.concat([data, bw.from_arrays({"x": [number]})])
    assert np.concatenate(list(bw.Loader(data, 64, output="x"))).tolist() == list(range(400))


def _recording(path, first):
    path.parent.mkdir(exist_ok=True)
    pq.write_table(pa.table({"x": first + np.arange(4), "run": [0] * 4}), path)
    return path


def _lengths(episodes):
    return [len(steps) for steps in episodes[:]["x"]]


def test_an_episode_ends_with_its_dataset_or_folder_but_not_with_its_shard(tmp_path):
    paths = [_recording(tmp_path / day / f"part-{part}.parquet", 0) for day in ("mon", "tue") for part in range(2)]
    assert _lengths(bw.open(tmp_path / "*" / "*.parquet").episodes("run")) == [8, 8]
    joined = bw.concat(map(bw.open, paths))
    assert _lengths(joined.episodes("run")) == [4, 4, 4, 4]
    assert _lengths(joined.subset(np.arange(2, 14, 2)).episodes("run")) == [1, 2, 2, 1]
    assert _lengths(bw.zip(bw.from_arrays({"y": np.ones(16)}), joined).episodes("run")) == [4, 4, 4, 4]
    assert _lengths(joined.episodes(np.zeros(16))) == _lengths(joined.episodes()) == [16]


@pytest.mark.parametrize("is_in_file", [False, True])
def test_joined_windows_are_divided_by_the_episodes_that_they_came_from(tmp_path, is_in_file):
    steps = np.arange(12)[:, None] * 100 + np.arange(10)
    np.save(tmp_path / "x.npy", steps)

    def windows(rows):
        data = bw.open(tmp_path / "x.npy", fields={"x": "data"}) if is_in_file else bw.from_arrays({"x": steps})
        return data.subset(rows).windows({"x": range(3)})

    # The parts number their episodes alike, and some episodes are in several.
    joined = bw.concat([windows(slice(4)), windows(slice(4, 8)), windows([11, 2, 10, 5, 9, 8, 8])])
    held = [set((val[:]["x"][:, 0] // 100).tolist()) for _, val in joined.kfold(12)]
    assert sorted(map(sorted, held)) == [[episode] for episode in range(12)]


@pytest.mark.parametrize("change", [lambda data: data.select("run", "x"), lambda data: data.cache()])
def test_an_episode_is_the_same_whatever_became_of_its_fields(tmp_path, change):
    np.savez(tmp_path / "a.npz", x=np.arange(100.0), run=np.arange(100) // 10)
    data = bw.open(tmp_path / "a.npz")
    episodes = [data.episodes("run"), change(data).episodes("run"), change(data.episodes("run"))]
    joined = bw.concat(part.windows({"x": range(3)}) for part in episodes)
    assert [len(np.unique(val[:]["x"] // 10)) for _, val in joined.kfold(10)] == [1] * 10


def test_the_splits_of_a_file_have_episodes_of_their_own(tmp_path):
    np.savez(tmp_path / "a.npz", x_train=np.zeros((3, 10)), x_test=np.ones((2, 10)))
    assert len(bw.open(tmp_path / "a.npz", split="train+test").windows({"x": range(3)}).kfold(5)) == 5


def test_windows_of_separate_series_are_separate_episodes():
    series = [{"time": np.arange(20), "x": np.arange(20) + 100 * number} for number in range(4)]
    joined = bw.concat(bw.from_arrays(arrays).episodes().windows({"x": range(8)}) for arrays in series)
    assert sorted(np.unique(val[:]["x"] // 100).tolist() for _, val in joined.kfold(4)) == [[0], [1], [2], [3]]
