import io
import json
import shutil

import h5py
import numpy as np
import pytest
from PIL import Image

import batchwell as bw
from batchwell.dataset.dataset import table_of
from tests.support import DATA, assert_same

FUEL = DATA / "fuel"


@pytest.mark.parametrize("name", ["slices", "overlap", "offsets", "refs"])
def test_each_split_has_the_rows_of_its_table_in_stored_order(name):
    data = bw.open(FUEL / f"{name}.hdf5")
    lines = json.loads((FUEL / f"{name}.expected.json").read_text())["split_rows"]
    assert set(data.splits) == {line["split"] for line in lines}
    with h5py.File(FUEL / f"{name}.hdf5") as file:
        for split in set(data.splits) - {"unequal"}:
            split_lines = [line for line in lines if line["split"] == split and line["available"]]
            rows = {line["source"]: line["indices"] or list(range(line["start"], line["stop"])) for line in split_lines}
            assert_same(data.split(split)[:], {source: file[source][:][rows[source]] for source in sorted(rows)})
            origin, distinct = table_of(data.split(split)).origin, set(map(tuple, rows.values()))
            assert origin is None if len(distinct) > 1 else {tuple(origin)} == distinct


def test_joined_splits_keep_the_sources_paired():
    batch = bw.open(FUEL / "offsets.hdf5", split="all")[:]
    assert (batch["features"][:, 0, 0, 0] // 100).tolist() == batch["targets"][:, 0].tolist()


def test_an_unequal_split_opens_with_one_source():
    with pytest.raises(bw.DataError, match="differ in length"):
        bw.open(FUEL / "overlap.hdf5", split="unequal")
    assert len(bw.open(FUEL / "overlap.hdf5", split="unequal", fields=["features"]))


def test_unavailable_and_unknown_sources_are_named():
    with pytest.raises(bw.DataError, match="no 'targets'"):
        bw.open(FUEL / "slices.hdf5", split="unlabeled", fields=["targets"])
    with pytest.raises(ValueError, match="Did you mean 'targets'"):
        bw.open(FUEL / "slices.hdf5", fields=["target"])


def test_absolute_paths_ignore_the_split_table():
    data = bw.open(FUEL / "slices.hdf5", fields={"x": "/features"})
    assert (data.splits, len(data)) == ((), 30)


def test_axis_labels_and_variable_shapes():
    assert [field.axes for field in bw.open(FUEL / "slices.hdf5").fields.values()] == ["chw", None]
    data = bw.open(FUEL / "vlen.hdf5", split="train")
    assert (data.fields["image_features"].shape, data.fields["image_features"].axes) == ((None, None, None), "chw")
    with h5py.File(FUEL / "vlen.hdf5") as file:
        expected = [file["image_features"][row].reshape(file["image_features_shapes"][row]) for row in (4, 0, 4)]
    assert_same(data[[4, 0, 4]]["image_features"], expected)


def test_a_wrong_shape_names_its_row(tmp_path):
    with h5py.File(shutil.copy(FUEL / "vlen.hdf5", tmp_path), "r+") as file:
        file["image_features_shapes"][2, 1] += 1
    with pytest.raises(bw.DataError, match=r"row 2.*recorded shape"):
        bw.open(tmp_path / "vlen.hdf5", split="train")[:]


def test_a_broken_split_leaves_the_others_usable(tmp_path):
    with h5py.File(shutil.copy(FUEL / "refs.hdf5", tmp_path), "r+") as file:
        file["test_indices"][1] = 16
        table = file.attrs["split"]
        table["stop"][table["split"] == b"sliced"] = 99
        file.attrs["split"] = table
    data = bw.open(tmp_path / "refs.hdf5")
    assert len(data.split("train")) == 6
    for split, cause in {"test": "holds 16 at position 1", "sliced": "to 99, but it has 16"}.items():
        with pytest.raises(bw.DataError, match=cause):
            data.split(split)


def test_encoded_images_are_decoded_unless_told_not_to():
    data = bw.open(FUEL / "ilsvrc.hdf5", split="all")
    raw = bw.open(FUEL / "ilsvrc.hdf5", split="all", decode=False)[:]["encoded_images"]
    with np.load(FUEL / "ilsvrc.expected.npz") as expected:
        assert_same(raw, [expected[f"bytes_{row}"] for row in range(12)])
    assert_same(data[:]["encoded_images"], [np.asarray(Image.open(io.BytesIO(file)).convert("RGB")) for file in raw])
    assert data[3]["filenames"] == ["img_0003.JPEG"]
