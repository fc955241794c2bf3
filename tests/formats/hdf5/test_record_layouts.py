import h5py
import numpy as np
import pytest

import batchwell as bw
from tests.formats.hdf5.layout_support import groups, ramp, targets, write
from tests.support import DATA, assert_same, refused


@pytest.mark.parametrize("name", ["fixed", "ragged_gzip"])
def test_recorded_files_read_as_their_own_class_read_them(name):
    batch = bw.open(DATA / "records" / f"{name}.h5")[:]
    with np.load(DATA / "records" / f"{name}.expected.npz") as expected:
        assert_same(list(batch["data"]), [expected[f"x_{row}"] for row in range(12)])
        assert_same(batch["target"], expected["y"])


@pytest.mark.parametrize("spelling", ["{}", "data/demo_{}", "s1_trial{}.rec"])
def test_numbered_groups_are_found_despite_gaps_and_metadata(path, spelling):
    names = [spelling.format(number) for number in (0, 1, 2, 9, 10, 11, 100)]
    extras = {"metadata/classes": ramp(5), "metadata/cam1/k": ramp(3), "count": 7, "latest": h5py.SoftLink(names[-1])}
    data = bw.open(write(path, groups(names) | extras))
    assert (list(data.fields), targets(data)) == (["data", "target"], list(range(7)))
    assert_same(bw.open(path, fields=["metadata/classes"])[:], {"metadata/classes": ramp(5)})


def test_links_out_of_a_record_are_not_followed(path):
    with h5py.File(write(path, groups("012")), "r+") as file:
        file["0/top"], file["0/next"], file["1/gone"] = file["/"], h5py.SoftLink("/1"), h5py.SoftLink("/no")
    assert list(bw.open(path).fields) == ["data", "target"]


def test_a_file_of_one_record_joins_the_others(tmp_path):
    write(tmp_path / "part2.h5", groups("01"))
    write(tmp_path / "part10.h5", groups("0", start=2))
    assert targets(bw.open(tmp_path / "part*.h5")) == [0, 1, 2]


@pytest.mark.parametrize("spelling", ["{}/{}", "{}/data/r{}", "{}_{}"])
def test_records_lie_in_splits(path, spelling):
    names = [spelling.format(*pair) for pair in [("train", 2), ("train", 10), ("train", 11), ("test", 5)]]
    data = bw.open(write(path, groups(names)))
    assert {name: targets(data.split(name)) for name in data.splits} == {"train": [0, 1, 2], "test": [3]}
    assert targets(data.split("all")) == [0, 1, 2, 3]


def test_row_lists_split_records(path):
    data = bw.open(write(path, groups("0123") | {"indices/train": [3, 0], "indices/test": [1]}))
    assert targets(data.split("train+test")) == [3, 0, 1]


def test_other_names_need_a_pattern(path):
    write(path, groups(["data/ann", "data/bo", "data/cy"]) | {"data/about/classes": ramp(5), "data/mean": ramp(2, 3)})
    assert targets(refused(path, "samples or fields")[0]) == [0, 1, 2]
    assert targets(bw.open(path, records="/data/[bc]?")) == [1, 2]
    with pytest.raises(bw.DataError, match=r"matches nothing.*'/data'"):
        bw.open(path, records="date/*")


def test_a_pattern_finds_splits(path):
    write(path, groups(["train/r/a", "train/r/b", "val/r/c"]))
    for pattern in ("*/r/*", "r/*"):
        assert targets(bw.open(path, records=pattern, split="val+train")) == [2, 0, 1]


def test_hashes_that_happen_to_differ_by_a_number_are_not_taken_for_all(path):
    write(path, groups(["3f2a", "7f1a", "beef"]))
    assert targets(refused(path)[0]) == [0, 1, 2]


def test_rival_sets_of_groups_are_offered_together_and_apart(path):
    write(path, groups(["cat_1", "cat_2", "dog_1", "dog_2"]))
    assert [targets(data) for data in refused(path)] == [[0, 1, 2, 3], [0, 1], [2, 3]]


def test_nested_numbers_are_offered_at_each_level(path):
    write(path, groups(["1/patch0", "1/patch1", "2/patch0", "2/patch1"]))
    assert [len(data) for data in refused(path)] == [4, 2]


def test_a_few_numbered_groups_do_not_hide_the_rows(path):
    data = bw.open(write(path, {"x": ramp(9, 4), "fold0/rows": ramp(3), "fold1/rows": ramp(3)}))
    assert_same(data[:], {"x": ramp(9, 4)})


def test_each_array_may_be_a_record(path):
    write(path, {f"images/{row}": ramp(2, 3, start=row) for row in range(12)})
    assert_same(refused(path)[0][:], {"data": np.stack([ramp(2, 3, start=row) for row in range(12)])})


def test_a_record_that_lacks_an_array_is_named(path):
    arrays = groups(map(str, range(30)))
    del arrays["17/target"]
    (data,) = refused(write(path, arrays), "'17/target' is missing")
    assert (list(data.fields), len(data)) == (["data"], 30)
    with pytest.raises(bw.DataError, match="'17/target' is missing"):
        bw.open(path, fields=["target"])


def test_attributes_and_plain_arrays_join_the_records(path):
    with h5py.File(write(path, groups("012") | {"labels": [7, 8, 9]}), "r+") as file:
        for row in range(3):
            file[f"{row}/data"].attrs["scale"] = row / 2
            file[str(row)].attrs.update(
                age=row, name=["é", np.bytes_("b"), ""][row], box=ramp(row + 1), odd=[1, "a", 2][row]
            )
    fields = {"age": "@age", "name": "@name", "box": "@box", "scale": "data@scale", "y": "/labels"}
    batch = bw.open(path, fields=fields)[[2, 0]]
    assert_same(
        batch, {"age": np.array([2, 0]), "name": ["", "é"], "box": [ramp(3), ramp(1)], "scale": [1.0, 0.0], "y": [9, 7]}
    )
    for name, cause in {"@odd": "'odd' of '1' cannot be used", "@none": "'none' of '0' is missing"}.items():
        with pytest.raises(bw.DataError, match=cause):
            bw.open(path, fields=[name])
    with pytest.raises(ValueError, match="Did you mean '@age'"):
        bw.open(path, fields=["age"])
