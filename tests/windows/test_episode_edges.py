"""Tests episodes that are told by a token, by gaps in time, or by ends that repeat."""

import datetime

import numpy as np
import pytest

import batchwell as bw
from batchwell.dataset import episode_edges
from tests.support import assert_same

HOURS = np.array([0, 6, 12, 30, 36, 48], "m8[h]") + np.datetime64("2020-01-01", "ns")


def lists(data, name):
    return [row.tolist() for row in data.column(name)]


@pytest.mark.parametrize(
    ("tokens", "marker", "expected"),
    [
        ([9, 1, 9, 9, 2], {"start": 9}, [[9, 1], [9], [9, 2]]),
        ([1, 9, 2, 9], {"start": 9}, [[1], [9, 2], [9]]),
        ([1, 9, 9, 2, 9], {"end": 9}, [[1, 9], [9], [2, 9]]),
        ([9, 1, 2], {"end": 9}, [[9], [1, 2]]),
    ],
)
def test_a_token_starts_or_ends_each_document(tokens, marker, expected):
    flat = bw.from_arrays({"tokens": np.array(tokens, np.uint16)})
    assert lists(flat.episodes(**marker), "tokens") == expected
    assert lists(flat.with_index().episodes("tokens", **marker), "tokens") == expected
    other = bw.from_arrays({"tokens": np.array(tokens, np.uint16)})
    assert lists(bw.concat([flat, other]).episodes(**marker), "tokens") == expected * 2


def test_files_are_searched_once_and_a_document_runs_on_through_shards(tmp_path, monkeypatch, saved_indexes):
    monkeypatch.setattr(episode_edges, "_SEARCHED_AT_ONCE", 3)
    for number, tokens in enumerate([[1, 0, 2, 3], [4, 0, 5, 0]]):
        np.array(tokens, np.uint16).tofile(tmp_path / f"shard_{number}.bin")

    def documents():
        return lists(bw.open(tmp_path / "*.bin", dtype="uint16").episodes(end=0), "data")

    assert documents() == [[1, 0], [2, 3, 4, 0], [5, 0]]
    saved = saved_indexes()
    assert (len(saved), len(documents()), saved_indexes()) == (1, 3, saved)
    np.array([4, 4, 5, 0], np.uint16).tofile(tmp_path / "shard_1.bin")
    assert documents() == [[1, 0], [2, 3, 4, 4, 5, 0]]


def test_an_end_that_repeats_gives_an_empty_episode():
    episodes = bw.from_arrays({"x": np.arange(4)}).episodes(ends=[0, 3, 3, 4, 4])
    assert lists(episodes, "x") == [[], [0, 1, 2], [], [3], []]
    assert episodes[2]["x"].shape == (0,)
    assert sorted(map(len, episodes.holdout(0.4))) == [2, 3]
    with pytest.warns(UserWarning, match="3 of 5 episodes"):
        assert lists(episodes.windows({"x": range(2)}, pad="all"), "x") == [[0, 1], [1, 2], [2, 2], [3, 3]]


@pytest.mark.parametrize(
    ("times", "step"),
    [
        (HOURS, "6h"),
        (HOURS, "360 minutes"),
        (HOURS, datetime.timedelta(hours=6)),
        (HOURS - HOURS[0], np.timedelta64(6, "h")),
        (np.array([0, 1, 2, 5, 6, 8], np.uint8), 1),
        (np.array([0, 1, 2, 5, 6, 8], np.float32) * 0.1 + 100, 0.1),
        (
            np.array(["2020-01-31", "2020-02-29", "2020-03-31", "2020-06-30", "2020-07-31", "2021-01-31"], "M8[s]"),
            "1month",
        ),
    ],
)
def test_no_window_crosses_a_gap(times, step):
    episodes = bw.from_arrays({"time": times, "x": np.arange(6)}).episodes("time", step=step)
    assert lists(episodes, "x") == [[0, 1, 2], [3, 4], [5]]


def test_one_episode_over_uneven_times_is_refused_with_calls_that_work():
    data = bw.from_arrays({"date": HOURS, "x": np.arange(6)})
    with pytest.raises(bw.DataError, match=r"row 3: .*episodes\('date', step='6h'\).*episodes\(ends=\[6\]\)"):
        data.episodes()
    assert len(data.episodes(ends=[6])) == len(data.subset(slice(3)).episodes()) == 1
    months = np.arange("2019-01", "2021-01", dtype="M8[M]").astype("M8[ns]")
    unsorted = np.random.default_rng(0).permutation(HOURS)
    assert [len(bw.from_arrays({"date": dates}).episodes()) for dates in (months, unsorted)] == [1, 1]


@pytest.mark.parametrize("fields", [None, ["air"]])
def test_a_gap_between_files_is_refused_even_if_time_is_no_field(fields, tmp_path):
    xr = pytest.importorskip("xarray")
    for name, part in (("a", slice(3)), ("b", slice(3, 5))):
        air = (("time", "lat"), np.arange(12.0).reshape(6, 2)[part])
        xr.Dataset({"air": air}, {"time": HOURS[part]}).to_netcdf(tmp_path / f"{name}.nc")
    with pytest.raises(bw.DataError, match=r"episodes\('time', step='6h'\)"):
        bw.open(tmp_path / "*.nc", fields=fields).episodes()
    assert len(bw.open(tmp_path / "a.nc", fields=fields).episodes()) == 1
    episodes = bw.open(tmp_path / "*.nc", fields=["air", "time"]).episodes("time", step="6h")
    assert_same(episodes[1]["air"], np.arange(6.0, 10).reshape(2, 2))


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({"by": "time", "step": "1h"}, "usual step is '6h'"),
        ({"by": "time", "step": "6 parsecs"}, "such as '15min'"),
        ({"by": "time", "step": 6}, "such as '15min'"),
        ({"by": "x", "step": "6h"}, "plain numbers"),
        ({"step": "6h"}, "Name it first"),
        ({"end": 3}, "Name it first"),
        ({"by": "x", "end": 77}, "no row holds 77"),
        ({"by": "time", "end": 0}, "a whole number in each row"),
        ({"by": "x", "start": 1, "end": 2}, "one of start and end"),
    ],
)
def test_bad_arguments(arguments, cause):
    with pytest.raises(ValueError, match=cause):
        bw.from_arrays({"time": HOURS, "x": np.arange(6)}).episodes(**arguments)


@pytest.mark.parametrize(
    ("frequency", "step", "calendar", "encoding"),
    [
        ("h", "1h", "standard", {"units": "days since 1900-01-01", "dtype": "f8"}),
        ("10min", "10min", "standard", {"units": "hours since 1900-01-01", "dtype": "f8"}),
        ("h", "1h", "standard", {"units": "days since 2020-01-01", "dtype": "f4"}),
        ("MS", "1month", "noleap", {}),
        ("MS", "1month", "360_day", {}),
        ("6h", "6h", "noleap", {}),
    ],
)
def test_only_real_gaps_count_in_any_encoding_of_time_and_after_packing(frequency, step, calendar, encoding, tmp_path):
    xr = pytest.importorskip("xarray")
    times = xr.date_range("2020-03-01", periods=30, freq=frequency, calendar=calendar)
    series = xr.Dataset({"air": (("time", "lat"), np.ones((30, 2)))}, {"time": times})
    series.to_netcdf(tmp_path / "even.nc", encoding={"time": encoding})
    series.drop_isel(time=[10]).to_netcdf(tmp_path / "gap.nc", encoding={"time": encoding})
    assert len(bw.open(tmp_path / "even.nc").episodes()) == 1
    bw.write(tmp_path / "packed.h5", bw.open(tmp_path / "gap.nc"))
    for data in map(bw.open, [tmp_path / "gap.nc", tmp_path / "packed.h5"]):
        assert list(map(len, data.episodes("time", step=step).column("air"))) == [10, 19]
        with pytest.raises(bw.DataError, match=r"row 10: .*episodes\('time', step="):
            data.episodes()
