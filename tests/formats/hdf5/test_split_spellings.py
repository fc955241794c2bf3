"""Splits of equal length must not pass for the fields of one table, however they are spelt."""

import pytest

import batchwell as bw
from tests.formats.hdf5.layout_support import ramp, write
from tests.support import refused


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
