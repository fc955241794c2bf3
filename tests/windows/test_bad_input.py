"""Bad episodes and bad arguments each get a message that names the cause."""

import h5py
import numpy as np
import pytest

import batchwell as bw
from tests.support import write_hdf5


def demos(folder, actions, states):
    arrays = {f"demo_{n}/action": np.zeros((size, 2)) for n, size in enumerate(actions)}
    arrays |= {f"demo_{n}/state": np.zeros((size, 3)) for n, size in enumerate(states)}
    return bw.open(write_hdf5(folder / "demos.h5", arrays), records="*")


def test_short_episodes_are_counted_and_named(tmp_path):
    data = demos(tmp_path, [9, 3, 0, 6], [9, 3, 0, 6])
    with pytest.warns(UserWarning, match=r"demo_1/action.*episode 1 has 3 steps.*2 of 4 episodes give none"):
        assert data.windows({"action": range(5)})[:]["episode"].tolist() == [0] * 5 + [3] * 2
    with pytest.raises(bw.DataError, match="episode 0 has 9 steps, which is too short for a window, and so is every"):
        data.windows({"action": range(10)})


def test_fields_whose_lengths_disagree(tmp_path):
    data = demos(tmp_path, [5, 5, 5], [6, 6, 3])
    with pytest.raises(bw.DataError, match=r"demo_2.*'action' has 5 steps but 'state' has 3"):
        data.windows({"action": 0, "state": 0})
    assert len(data.subset([0, 1]).windows({"action": 0, "state": 0, "next": ("state", 1)})) == 10


@pytest.mark.parametrize(
    ("ends", "error", "message"),
    [
        ([4, 3, 10], bw.DataError, "episode 1 ends at 3, which is before its start at 4"),
        ([4, 11], bw.DataError, "episode 1 ends at 11, past the 10 rows"),
        ([4, 9], bw.DataError, r"the last 1 rows.*add 1 to each.*subset\(slice\(9\)\)"),
        ([True] * 10, TypeError, "flatnonzero"),
    ],
)
def test_bad_ends(ends, error, message):
    with pytest.raises(error, match=message):
        bw.from_arrays({"x": np.arange(10)}).episodes(ends=ends)


@pytest.mark.parametrize(
    ("fields", "options", "message"),
    [
        ({"z": range(2)}, {}, "Unknown field"),
        ({"x": range(0)}, {}, "cannot be range"),
        ({"x": 0.5}, {}, "cannot be 0.5"),
        ({"x": None}, {}, "needs offsets"),
        ({"x": (range(2), range(2))}, {}, "offsets for 2 of its axes"),
        ({"x": range(3)}, {"pad": 3}, "at most 2"),
        ({"x": range(3)}, {"pad": 1, "fill": -1}, "cannot hold fill=-1"),
        ({"x": range(3)}, {"fill": "egde"}, "edge"),
        ({"x": range(3)}, {"stride": 0}, "stride"),
        ({"x": range(3)}, {"along": "h"}, "along='h'"),
        ({"step": ("x", 0)}, {}, "another name"),
    ],
)
def test_bad_arguments(fields, options, message):
    with pytest.raises(ValueError, match=message):
        bw.from_arrays({"x": np.arange(10, dtype="u1")}).episodes().windows(fields, **options)


def test_a_damaged_chunk_fails_only_its_windows(tmp_path):
    path = write_hdf5(tmp_path / "d.h5", {"demo_0/x": np.arange(100)}, chunks=(10,), compression="gzip")
    with h5py.File(path) as file:
        chunk = file["demo_0/x"].id.get_chunk_info(5)
    with open(path, "r+b") as file:
        file.seek(chunk.byte_offset)
        file.write(bytes(chunk.size))
    windows = bw.open(path, records="*").windows({"x": range(3)})
    with pytest.raises(bw.DataError, match=r"demo_0/x.*step 50.*damaged"):
        list(bw.Loader(windows, 16))
    kept = np.concatenate([batch["step"][batch["valid"]] for batch in bw.Loader(windows, 16, max_errors=12)])
    assert kept.tolist() == [*range(48), *range(60, 98)]


def test_a_list_of_names_that_is_wrong_fails_only_its_split(tmp_path):
    arrays = {f"data/demo_{n}/x": np.full((n + 1, 2), n) for n in range(12)}
    arrays |= {"mask/train": np.array(["demo_10", "demo_2"], "S"), "mask/valid": np.array(["demo_12"], "S")}
    arrays |= {"mask/tenth": np.array(["data/demo_3"], h5py.string_dtype()), "mask/test": np.empty(0)}
    paths = [write_hdf5(tmp_path / name, arrays) for name in ("a.h5", "b.h5")]
    data = bw.open(paths[0], fields={"x": "x", "name": "@"})
    assert (len(data.split("all")), len(data.split("all[:50%]")), len(data.split("test"))) == (12, 6, 0)
    assert data.split("train+tenth")[:]["name"] == ["demo_2", "demo_10", "demo_3"]
    assert (len(bw.open(paths, split="all")), len(bw.open(paths, split="train"))) == (24, 4)
    with pytest.raises(bw.DataError, match=r"/mask/valid.*position 0.*'demo_12'"):
        data.split("valid")


@pytest.mark.parametrize("by", ["shop", np.arange(9) % 3])
def test_series_that_interleave_are_refused_until_they_are_sorted(by):
    sales = bw.from_arrays({"shop": ["a", "b", "c"] * 3, "x": np.arange(9)})
    with pytest.raises(bw.DataError, match=r"row 3.*comes back.*argsort"):
        sales.episodes(by)
    in_order = sales.subset(np.argsort(sales[:]["shop"], kind="stable"))
    assert in_order.episodes("shop")[:]["x"].tolist() == [[0, 3, 6], [1, 4, 7], [2, 5, 8]]


def test_only_time_may_have_a_step_more():
    frames, shorter = np.zeros((1, 6, 8, 8)), np.zeros((1, 5, 8, 8))
    assert len(bw.from_arrays({"a": frames, "b": shorter}).windows({"a": 0, "b": 0})) == 5
    for data, offsets in [
        (bw.from_arrays({"a": frames, "b": shorter}), (range(2), range(2))),
        (bw.from_arrays({"a": frames, "b": shorter}, kinds={"b": "mask"}), 0),
        (bw.from_arrays({"a": frames, "b": shorter}, axes={"a": "dhw"}), 0),
    ]:
        with pytest.raises(bw.DataError, match="out of step"):
            data.windows({"a": offsets, "b": offsets})


def test_rows_that_are_times_are_not_cut_along_their_latitudes(tmp_path):
    xarray = pytest.importorskip("xarray")
    maps = {"air": (("time", "lat", "lon"), np.arange(120.0).reshape(6, 4, 5))}
    xarray.Dataset(maps, {"time": xarray.date_range("2020", periods=6)}).to_netcdf(tmp_path / "a.nc", engine="scipy")
    days = bw.open(tmp_path / "a.nc")
    with pytest.raises(ValueError, match=r"'air' .* first axis is not time.*episodes\(\)"):
        days.windows({"air": [-1, 0]})
    assert days.episodes().windows({"air": [-1, 0]})[0]["air"].shape == (2, 4, 5)
    assert days.windows({"air": (range(2), range(2))})[0]["air"].shape == (2, 2)
    lines = bw.open(tmp_path / "a.nc", axes={"air": "hw"}).windows({"air": [-1, 0]}, along="h")
    assert lines[0]["air"].shape == (2, 5)


@pytest.mark.parametrize(("shape", "axes"), [((6, 7), "c"), ((6, 8, 8, 3), "hwc")])
def test_channels_and_the_lines_of_a_picture_are_not_taken_for_steps(shape, axes):
    steps = bw.from_arrays({"x": np.zeros(shape)}, axes={"x": axes})
    with pytest.raises(ValueError, match=f"first axis is not time.*along='{axes[0]}'"):
        steps.windows({"x": range(4)})
    assert steps.windows({"x": range(4)}, along=axes[0])[0]["x"].shape == (4, *shape[2:])
