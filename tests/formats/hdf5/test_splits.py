"""Splits come from groups, affixes and lists of rows, however they are spelt."""

import h5py
import numpy as np
import pytest

import batchwell as bw
from tests.formats.hdf5.layout_support import ramp, write
from tests.support import DATA, assert_same, refused

X, Y = ramp(6, 2, 3), ramp(6, start=50)


@pytest.mark.parametrize(
    ("spelling", "split", "field"),
    [
        ("{field}_{split}_orig", "test", "labels_orig"),
        ("{split}{field}", "test", "labels"),
        ("{split}set/{field}", "test", "labels"),
        ("{split}2017/{field}", "test2017", "labels"),
        ("{split}/{field}_{split}", "test", "labels"),
    ],
)
def test_spellings(tmp_path, spelling, split, field):
    arrays = {
        spelling.format(field=name, split=part): ramp(3, start=start)
        for part, start in [("train", 0), ("test", 10)]
        for name in ("data", "labels")
    }
    data = bw.open(write(tmp_path / "a.h5", arrays))
    assert data.splits == (split.replace("test", "train"), split)
    assert len(data.fields) == 2
    assert data.split(split)[:][field].tolist() == [10, 11, 12]


def test_a_split_word_inside_one_name_is_no_split(tmp_path):
    data = bw.open(write(tmp_path / "a.h5", {"x": ramp(3, 2), "is_valid_row": ramp(3), "max_val_seen": ramp(3)}))
    assert (data.splits, set(data.fields)) == ((), {"x", "is_valid_row", "max_val_seen"})


def test_a_field_that_every_split_has_keeps_its_name(tmp_path):
    data = bw.open(write(tmp_path / "a.h5", {"train/is_train": ramp(3), "test/is_train": ramp(2)}))
    assert [list(data.split(split).fields) for split in data.splits] == [["is_train"]] * 2


@pytest.mark.parametrize("spelling", ["{}_{}", "scan_{}_{}"])
def test_an_array_for_each_image_is_not_a_field_for_each(tmp_path, spelling):
    arrays = {spelling.format(split, row): ramp(4, 4) for split in ("train", "val") for row in range(8)}
    data = refused(write(tmp_path / "a.h5", arrays), "samples or fields")[0]
    assert [len(data.split(split)) for split in ("train", "val")] == [8, 8]
    assert data.fields["data"].shape == (4, 4)


def test_masks_stored_as_integers_are_not_row_numbers(tmp_path):
    arrays = {"x": ramp(4, start=10), "splits/train": [1, 0, 1, 1], "splits/test": [0, 1, 0, 0], "splits/val": [1]}
    data = bw.open(write(tmp_path / "a.h5", arrays))
    assert [data.split(split)[:]["x"].tolist() for split in data.splits] == [[10, 12, 13], [11], [11]]


def test_a_split_with_an_unknown_name_is_not_dropped(tmp_path):
    arrays = {"x_train": ramp(9, 2), "y_train": ramp(9), "x_cv": ramp(4, 2), "y_cv": ramp(4)}
    assert {len(data) for data in refused(write(tmp_path / "a.h5", arrays), "x_cv")} == {9, 4}


@pytest.mark.parametrize("spelling", ["{s}/{f}", "top/{s}/{f}", "{f}/{s}", "{f}_{s}", "{s}_set_{f}", "{s}_set/{f}"])
def test_splits_come_from_groups_and_affixes(path, spelling):
    parts = {"test": slice(4, 6), "train": slice(0, 4)}
    arrays = {spelling.format(s=s, f=f): a[rows] for s, rows in parts.items() for f, a in {"x": X, "y": Y}.items()}
    data = bw.open(write(path, {**arrays, "classes": ramp(3)}))
    assert data.splits == ("train", "test")
    assert_same(data.split("test")[:], {"x": X[4:], "y": Y[4:]})
    assert_same(bw.open(path, split="all", fields={"t": "y"})[:], {"t": Y})
    assert_same(bw.open(path, fields={"x": spelling.format(s="test", f="x")})[:], {"x": X[4:]})


def test_one_split_may_fill_a_file(path):
    data = bw.open(write(path, {"train_set_x": X, "train_set_y": Y, "list_classes": ramp(2)}))
    assert data.splits == ("train",)
    assert_same(data[:], {"x": X, "y": Y})


def test_a_group_that_holds_what_the_splits_hold_is_a_split(path):
    data = bw.open(write(path, {"train/x": X, "train/y": Y, "test_unseen/x": X[:2], "extra/x": X[:3]}))
    assert data.splits == ("train", "extra", "test_unseen")
    assert list(data.split("extra").fields) == ["x"]


@pytest.mark.parametrize(
    "names",
    [
        ["val"],
        ["TestArray"],
        ["x", "test"],
        ["row", "col", "val"],
        ["y", "is_train", "is_test"],
        ["min_val", "std_dev"],
    ],
)
def test_names_that_only_look_like_splits_stay_fields(path, names):
    data = bw.open(write(path, dict.fromkeys(names, Y)), along=0)
    assert (data.splits, set(data.fields)) == ((), set(names))


def test_compound_arrays_may_be_splits_but_their_members_are_not(path):
    rows = np.zeros(3, [("test_a", "i4"), ("test_b", "i4")])
    assert list(bw.open(write(path, {"table": rows})).fields) == ["test_a", "test_b"]
    data = bw.open(write(path, {"train": rows, "test": rows[:1]}))
    assert (data.splits, list(data.fields)) == (("train", "test"), ["test_a", "test_b"])
    assert list(bw.open(write(path, {"train": X, "test": X[:1]})).fields) == ["data"]


def test_rows_outside_the_splits_are_an_ambiguity(path):
    write(path, {"x": X, "y": Y, "test/x": X[:2], "test/y": Y[:2]})
    assert [(data.splits, len(data)) for data in refused(path)] == [(("test",), 2), ((), 6)]


def test_an_uneven_split_leaves_the_others_usable(path):
    data = bw.open(write(path, {"train/x": X, "train/y": Y, "test/x": X[:2], "test/y": Y[:3]}))
    assert len(data.split("train")) == 6
    with pytest.raises(bw.DataError, match=r"split 'test'(?s:.*)fields=\['x'\]"):
        data.split("test")


def test_choices_keep_the_splits(path):
    write(path, {f"{s}/{f}": a for s in ("train", "val") for f, a in {"x": X, "y": Y, "z": ramp(5)}.items()})
    assert_same(refused(path)[0].split("val")[:], {"x": X, "y": Y})


def test_row_lists_keep_their_order_and_the_rows_numbers():
    path = next((DATA / "deepcorr" / "data").glob("*.h5"))
    expected = np.load(DATA / "deepcorr" / "expected.npz")
    for split in ("train", "test"):
        data = bw.open(path, split=split)
        assert_same(data[:], {"x": expected["x"][expected[split]], "y": expected["y"][expected[split]]})
        assert data.with_source().column("file_row").tolist() == expected[split].tolist()
    assert_same(bw.open(path, fields={"x": "/data/x"})[:], {"x": expected["x"]})
    mixed = bw.open(path, split="test", fields={"x": "x", "y": "/data/y"})
    assert_same(mixed[:]["y"], expected["y"][expected["test"]])
    expected.close()


def test_row_lists_are_validated_one_by_one(path):
    lists = {"train_idx": [5, 0, 5], "mask": Y % 2 == 1, "none": [], "far": [6], "negative": [-1], "short": [True]}
    data = bw.open(write(path, {"x": X, **{f"splits/{name}": rows for name, rows in lists.items()}}))
    assert_same(data.split("train")[:]["x"], X[[5, 0, 5]])
    assert_same(data.split("mask")[:]["x"], X[1::2])
    assert len(data.split("none")) == 0
    for name, cause in {"far": "holds 6 at position 0", "negative": "holds -1", "short": "mask of 1 entries"}.items():
        with pytest.raises(bw.DataError, match=cause):
            data.split(name)


def test_choices_keep_the_row_lists(path):
    write(path, {"data/x": X, "data/y": Y, "z": ramp(9, 1), "indices/train": [3, 1], "indices/test": [2]})
    assert_same(refused(path)[0].split("train")[:], {"data/x": X[[3, 1]], "data/y": Y[[3, 1]]})


def test_a_split_may_be_a_link_to_another_or_to_another_file(path, tmp_path):
    write(tmp_path / "other.h5", {"rows/x": X[:1]})
    links = {"val": h5py.SoftLink("/test"), "train": h5py.ExternalLink("other.h5", "/rows")}
    data = bw.open(write(path, {"test/x": X, **links}))
    assert_same([data.split(name)[:]["x"] for name in data.splits], [X[:1], X, X])


@pytest.mark.parametrize(
    ("names", "field", "splits"),
    [
        (("X_train", "X_test"), "X", ("train", "test")),
        (("train_set_y", "valid_set_y"), "y", ("train", "valid")),
        (("trainImages", "testImages"), "Images", ("train", "test")),
        (("ytrain", "ytest"), "y", ("train", "test")),
        (("TRAIN", "TEST"), "data", ("TRAIN", "TEST")),
    ],
)
def test_a_split_may_be_spelt_at_either_end_of_a_name(path, names, field, splits):
    data = bw.open(write(path, dict.fromkeys(names, X)))
    assert (list(data.fields), data.splits) == ([field], splits)


@pytest.mark.parametrize("name", ["interval", "values", "device", "contest"])
def test_affixes_end_at_a_word(path, name):
    for spelling in (name, name.upper()):
        data = bw.open(write(path, {spelling: X}))
        assert (list(data.fields), data.splits) == ([spelling], ())
