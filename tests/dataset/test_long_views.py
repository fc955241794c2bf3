"""Views stay small over any number of rows."""

import itertools
import tracemalloc

import numpy as np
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
