"""Episodes stay apart when datasets are joined."""

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import batchwell as bw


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
