"""tests/data/packed/version1.h5 was written once, and must open with these values in every later release."""

import json
import shutil

import h5py
import numpy as np
import pytest

import batchwell as bw
from tests.support import DATA, assert_same
from tests.tools.samples import assert_identical

VERSION_1 = DATA / "packed" / "version1.h5"
ROWS = np.arange(5)
EXPECTED = {
    "signal": np.arange(5 * 2 * 20, dtype=np.float32).reshape(5, 2, 20) / 4,
    "image": [np.arange((2 + row) * 4 * 3, dtype=np.uint8).reshape(-1, 4, 3) for row in ROWS],
    "mask": [np.arange((2 + row) * 4, dtype=np.uint8).reshape(-1, 4) % 3 for row in ROWS],
    "label": np.array([0, 1, 1, 0, 1]),
    "objects/boxes": [np.arange(4 * row, dtype=np.int16).reshape(-1, 4) for row in ROWS],
    "/notes": ["plain", "é", "", "nul\0inside", "json:"],
    "pieces": [[np.arange(row, dtype=np.int32), np.arange(2, dtype=np.int32)] for row in ROWS],
}


def test_a_file_of_version_1_opens_with_the_right_values():
    data = bw.open(VERSION_1)
    assert data.splits == ("train", "test")
    assert_identical(data.split("train")[:], {name: values[:3] for name, values in EXPECTED.items()})
    assert_identical(data.split("test")[:], {name: values[3:] for name, values in EXPECTED.items() if name != "label"})
    described = {name: (field.shape, field.axes, field.kind, field.classes) for name, field in data.fields.items()}
    assert described["signal"] == ((2, 20), "ct", None, None)
    assert described["image"] == ((None, None, 3), "hwc", "image", None)
    assert described["mask"] == ((None, None), "hw", "mask", None)
    assert described["label"] == ((), None, None, ("cat", "dog"))


def test_its_fields_can_be_chosen_and_renamed():
    data = bw.open(VERSION_1, split="train", fields={"y": "label", "x": "image"}, mode="L")
    assert (data.fields["y"].classes, data[0]["x"].shape) == (("cat", "dog"), (2, 4))


@pytest.fixture
def copy(tmp_path):
    return shutil.copy(VERSION_1, tmp_path / "copy.h5")


def test_a_later_version_is_refused(copy):
    with h5py.File(copy, "r+") as file:
        file.attrs["batchwell_format"] = 4
    with pytest.raises(bw.DataError, match=r"format version 4.*Upgrade"):
        bw.open(copy)


@pytest.mark.parametrize(
    ("source", "key", "value"),
    [("signal", "shape", [3, 20]), ("signal", "axes", "c"), ("label", "classes", 3), ("image", "encoded", {})],
)
def test_a_description_that_does_not_fit_is_refused(source, key, value, copy):
    with h5py.File(copy, "r+") as file:
        fields = json.loads(file.attrs["batchwell_fields"])
        fields[source][key] = value
        file.attrs["batchwell_fields"] = json.dumps(fields)
    with pytest.raises(bw.DataError, match="batchwell_fields"):
        bw.open(copy)


def test_a_file_of_version_2_opens_with_the_right_values():
    """It was written with the limit of the heap lowered to 64 bytes, so that a small sample counts as large."""
    data = bw.open(DATA / "released/packed_version2.h5")
    visits = np.array([("é", "2020-01-02"), ("abc", "NaT"), ("", "1969-12-31")], [("name", "U3"), ("day", "M8[D]")])
    batch = data[:]
    assert (batch["visit"].dtype, batch["visit"].tolist()) == (visits.dtype, visits.tolist())
    assert [sample.tolist() for sample in batch["history"]] == [visits[:count].tolist() for count in (0, 3, 1)]
    assert_identical(batch["steps"], [np.arange(2 * count, dtype=np.int32).reshape(-1, 2) for count in (2, 20, 0)])


def test_tiffs_keep_the_values_that_they_were_packed_with():
    """The first release read these through Pillow, which changes some types and leaves out bands and pages."""
    assert_same(bw.open(DATA / "packed/version1_tiffs.h5")[0], dict(np.load(DATA / "packed/version1_tiffs.npz")))


def test_stored_groups_keep_rows_together():
    """`whole` holds two overlapping windows from each of three episodes, and `first` holds the first two again."""
    data = bw.open(DATA / "packed/groups.h5", split="all")
    assert data[:]["x"].tolist() == [[0, 1], [1, 2], [3, 4], [4, 5], [6, 7], [7, 8]]
    assert sorted(val[:]["x"][:, 0].tolist() for _, val in data.kfold(3)) == [[0, 1], [3, 4], [6, 7]]


@pytest.mark.parametrize("path", ["absent", "x", "_batchwell", 3])
def test_groups_that_do_not_fit_are_refused(path, tmp_path):
    copy = shutil.copy(DATA / "packed/groups.h5", tmp_path)
    with h5py.File(copy, "r+") as file:
        file.attrs["batchwell_groups"] = path
    with pytest.raises(bw.DataError, match="batchwell_groups"):
        bw.open(copy)


def test_stored_recordings_keep_their_rates_and_values():
    """The videos have 6 and 9 numbered frames at 30 a second, and were opened with fps=10."""
    pytest.importorskip("av")
    from tests.video.films import numbers_in

    data = bw.open(DATA / "packed/version3_recordings.h5")
    assert {name: (field.kind, field.rate) for name, field in data.fields.items()} == {
        "video": ("video", 10),
        "audio": ("audio", 8000),
    }
    assert [numbers_in(video).tolist() for video in data[:]["video"]] == [[0, 3], [0, 3, 6]]
    assert_same(list(data[:]["audio"]), [np.arange(length, dtype=np.float32) / 128 for length in (40, 41)])


def test_stored_times_keep_windows_from_crossing_a_gap():
    """The rows are at 0, 6, 12, 48 and 54 hours."""
    episodes = bw.open(DATA / "packed/version1_times.h5").episodes("time", step="6h")
    assert episodes.windows({"x": [0, 1]}).column("x").tolist() == [[0, 1], [1, 2], [3, 4]]
