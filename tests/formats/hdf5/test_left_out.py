"""What a file of arrays holds beyond its fields is said once, and so is a second reading."""

import shutil

import h5py
import numpy as np
import pytest

import batchwell as bw
from tests.formats.hdf5.layout_support import ramp, write
from tests.support import DATA, assert_same, refused, warned

SPLITS = {"train/x": ramp(9, 4), "train/y": ramp(9), "test/x": ramp(5, 4), "test/y": ramp(5)}


@pytest.fixture(params=["h5", "npz"])
def saved(request, tmp_path):
    def save(arrays):
        path = tmp_path / f"file.{request.param}"
        if request.param == "h5":
            return write(path, arrays)
        np.savez(path, **arrays)
        return path

    return save


def records(count, name="demo_{}"):
    return {f"{name.format(number)}/x": ramp(2 + number % 3, start=number) for number in range(count)}


def test_an_array_beside_the_splits(saved):
    path = saved(SPLITS | {"stats/mean": ramp(4), "class_names": ramp(3), "version": 2})
    data, (same, mean) = warned(path, "stats/mean' is left out", split="test")
    assert_same(same[:], data[:])
    assert_same(mean[:], {"stats/mean": ramp(4)})


def test_splits_with_other_fields_each_get_a_choice(saved):
    path = saved({name: one for name, one in SPLITS.items() if name != "test/y"} | {"mean": ramp(4)})
    _, (train, test, _) = warned(path, "mean", split="test")
    assert (list(train.fields), len(train), list(test.fields), len(test)) == (["x", "y"], 9, ["x"], 5)


@pytest.mark.parametrize("count", [12, 300])
def test_arrays_beside_records_are_said_from_the_cache_too(tmp_path, count):
    others = {"labels": ramp(count), "a/b/grid": ramp(7, 2), "a/fold1/w": ramp(3), "a/fold2/w": ramp(3)}
    path = write(tmp_path / "a.h5", records(count) | others)
    for _ in range(2):
        data, (same, labelled, _, grid) = warned(path, r"'/labels', '/a/b/grid', '/a/fold\[0-9\]\*' are left out")
        assert len(data) == len(same) == count
        assert labelled[:]["labels"].tolist() == list(range(count))
        assert_same(grid[:], {"a/b/grid": ramp(7, 2)})
    assert len(bw.open(path, records="demo_*")) == count


@pytest.mark.parametrize("arguments", [{}, {"records": "*"}])
def test_an_array_that_few_records_hold(tmp_path, arguments):
    path = write(tmp_path / "a.h5", records(40) | {"demo_2/depth": ramp(3)})
    _, (same,) = warned(path, "'/demo_2/depth' is left out", **arguments)
    assert list(same.fields) == ["x"]


def test_a_match_that_holds_other_data(tmp_path):
    path = write(tmp_path / "a.h5", {"ann/ct": ramp(3), "bo/ct": ramp(4), "cy/mri": ramp(5), "meta/mean": ramp(2)})
    data, (same,) = warned(path, ": '/cy' is left out", records="*")
    assert len(data) == len(same) == 2


@pytest.mark.parametrize("link", [h5py.SoftLink("/gone"), h5py.ExternalLink("gone.h5", "/y")])
@pytest.mark.parametrize("arrays", [{"x": ramp(3)}, SPLITS, records(12)])
def test_a_link_that_leads_nowhere(tmp_path, arrays, link):
    data, (same,) = warned(write(tmp_path / "a.h5", arrays | {"more/y": link}), r"/more/y \(a broken link\)")
    assert same.splits == data.splits


def test_members_and_cell_arrays_of_references(tmp_path):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file.create_dataset("t", (3,), [("n", "i4"), ("to", h5py.ref_dtype)])
        file.create_dataset("scans", (1, 3), h5py.ref_dtype).attrs["MATLAB_class"] = "cell"
    _, (same,) = warned(tmp_path / "a.h5", "'/scans', '/t/to' are left out")
    assert list(same.fields) == ["n"]


def test_an_array_that_fuels_table_does_not_list(tmp_path):
    path = shutil.copy(DATA / "fuel" / "refs.hdf5", tmp_path)
    with h5py.File(path, "a") as file:
        file["weights"] = ramp(6)
    _, choices = warned(path, ": '/weights' is left out")
    assert_same(choices[-1][:], {"weights": ramp(6)})


@pytest.mark.parametrize(
    ("names", "shape", "dtype"),
    [
        ([f"P{n:05}" for n in range(200)], (1024,), "f4"),
        ([f"emb/utt{n}" for n in range(20)], (50,), "f4"),
        (["f.wav", "g.wav", "h.wav"], (9,), "i2"),
        ([f"scan_{n}" for n in range(5)], (6, 8, 8), "f4"),
        (["ant", "bee", "cow", "doe", "eel"], (8, 8, 3), "u1"),
        ([letter * 3 for letter in "abcdefghijklm"], (300,), "f4"),
    ],
)
def test_an_array_for_each_sample(saved, names, shape, dtype):
    path = saved({name: np.full(shape, number, dtype) for number, name in enumerate(names)})
    data, (rows, same) = warned(path, "each name could be one sample")
    assert (len(data), len(data.fields)) == (shape[0], len(names))
    assert_same(same[:], data[:])
    assert rows.fields["data"].shape == shape
    assert rows[:]["data"].reshape(len(names), -1)[:, 0].tolist() == list(range(len(names)))
    named = bw.open(path, records=names[0].replace(names[0].split("/")[-1], "*"), fields=["@"])
    assert named[:]["@"] == [name.split("/")[-1] for name in names]


def test_an_array_for_each_sample_under_splits(saved):
    path = saved({f"{'train' if n < 14 else 'test'}/Q{n:05}": np.full(6, n) for n in range(20)})
    _, (rows, _) = warned(path, "one sample")
    assert rows.splits == ("train", "test")
    assert bw.open(path, records="*/*", split="test")[:]["data"][:, 0].tolist() == list(range(14, 20))


def test_samples_of_unequal_length(saved):
    path = saved({name: ramp(3 + n, 2) for n, name in enumerate(["A0A0B4", "P12345", "Q9Y6K9"])})
    assert_same(refused(path, "differ in length")[0][2], {"data": ramp(5, 2)})


@pytest.mark.parametrize("name", ["col_{}", "feature_{:04}", "f{}", "jet{}_pt", "pop_20{:02}"])
def test_a_wide_table_is_quiet(saved, name):
    data = bw.open(saved({name.format(n): ramp(1024, dtype="f4") for n in range(60)} | {"label": ramp(1024)}))
    assert (len(data), len(data.fields)) == (1024, 61)


@pytest.mark.parametrize(
    ("arrays", "fields"),
    [
        ({"robot0/qpos": ramp(50, 7), "robot1/qpos": ramp(50, 7), "action": ramp(50, 14)}, None),
        (
            {f"obs/camera_{n}/{k}": ramp(*shape) for n in (0, 1) for k, shape in (("rgb", (50, 4)), ("k", (3, 3)))},
            ["obs/camera_0/rgb", "obs/camera_1/rgb"],
        ),
    ],
)
def test_numbered_groups_that_are_parts_of_one_sample(tmp_path, arrays, fields):
    data, (steps, same) = warned(write(tmp_path / "a.h5", arrays), "parts of the same rows")
    assert_same(steps[:], {name: arrays[name] for name in fields or arrays})
    assert len(data) == len(same) == 2


def test_a_few_episodes_of_one_length_are_quiet(tmp_path):
    assert len(bw.open(write(tmp_path / "a.h5", {f"episode_{n}/x": ramp(5, 2) for n in range(3)}))) == 3
