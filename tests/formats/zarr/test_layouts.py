"""Tests that a store's fields, splits and records are found as those of an HDF5 file are."""

import shutil
import warnings
import zipfile

import h5py
import numpy as np
import pytest
import zarr

import batchwell as bw
from tests.formats.zarr.support import ramp, write, zipped
from tests.support import assert_same, refused

DEMOS = {f"data/demo_{n}/{name}": ramp(n + 1, 2) * n for n in (0, 2, 10) for name in ("action", "obs/pose")}
PEOPLE = {"north/scan": ramp(3, 2), "north/age": 30, "south/scan": ramp(4, 2), "south/age": 31, "meta/n": [1, 2]}
PEOPLE |= {"west/scan": ramp(1, 2), "west/age": 32}
ATTRIBUTES = {"north": {"site": "a", "box": [1, 2]}, "south": {"site": "b", "box": [3, 4]}, "": {"max": 2.5}}
ATTRIBUTES["west"] = ATTRIBUTES["south"]
LAYOUTS = [
    ({"run/x": ramp(4, 2), "run/labels/y": ramp(4), "scalar": 3}, {}),
    ({"run/x": ramp(4, 2), "run/labels/y": ramp(4)}, {"fields": {"a": "y", "b": "/run/x"}}),
    ({"train/x": ramp(4, 2), "test/x": ramp(2, 2), "mean": ramp(2)}, {}),
    ({"X_train": ramp(4, 2), "y_train": ramp(4), "X_test": ramp(2, 2), "y_test": ramp(2)}, {}),
    ({"x": ramp(5, 2), "indices/train": [4, 0, 0], "indices/test": [1]}, {}),
    ({"x": ramp(5, 2), "names": ramp(3)}, {}),
    ({"x": ramp(5, 2)}, {"fields": ["y"]}),
    (DEMOS | {"extra": ramp(3, 2)}, {}),
    (DEMOS, {"records": "data/*", "fields": {"id": "@", "pose": "pose"}}),
    ({f"robot{n}/pose": ramp(6, 2) for n in range(2)}, {}),
    ({f"P{n:05}": ramp(4) for n in range(4)}, {}),
    (PEOPLE, {"records": "*"}),
    (PEOPLE, {"records": "*", "fields": ["scan", "@site", "@box", "@"]}),
    (PEOPLE, {"records": "/", "fields": ["north/scan", "south/age", "@max", "north@box", "@"]}),
    (PEOPLE, {"records": "/"}),
]


def outcome(path, arguments):
    """All that opening gives: each split's rows and the warnings, or else the error."""
    with warnings.catch_warnings(record=True, action="always") as caught:
        try:
            data = bw.open(path, **arguments)
        except ValueError as error:
            return str(error).replace(str(path), "")
    rows = {split: data.split(split)[:] for split in data.splits or ["all"]}
    return rows, [str(warning.message).replace(str(path), "") for warning in caught]


@pytest.mark.parametrize(("number", "case"), list(enumerate(LAYOUTS)))
def test_the_same_tree_opens_alike_in_hdf5(tmp_path, number, case):
    arrays, arguments = case
    attributes = ATTRIBUTES if arrays is PEOPLE else {}
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file.update(arrays)
        for name, node_attributes in attributes.items():
            file[name or "/"].attrs.update(node_attributes)
    path = write(tmp_path / "a.zarr", arrays, 2 + number % 2, attributes)
    for source in (path, zipped(path, zipfile.ZIP_DEFLATED, "a.zarr/")):
        assert_same(outcome(source, arguments), outcome(tmp_path / "a.h5", arguments))


def test_stores_join_or_are_records(tmp_path):
    for number in (10, 2):
        write(tmp_path / f"part{number}.zarr", {"x": ramp(number, 3)}, attributes={"": {"max": number}})
    for source in (tmp_path / "*.zarr", tmp_path):
        assert_same(bw.open(source)[:]["x"], np.vstack([ramp(2, 3), ramp(10, 3)]))
    each = bw.open(tmp_path / "*.zarr", records="/", fields=["x", "@max", "@"])
    assert_same(each[:], {"x": [ramp(2, 3), ramp(10, 3)], "@max": np.array([2, 10]), "@": ["part2", "part10"]})
    with pytest.raises(bw.DataError, match=r"part2.zarr: .*'@max'"):
        bw.open(tmp_path / "*.zarr", records="/", fields=["@mux"])


@pytest.mark.parametrize("version", [2, 3])
def test_consolidated_metadata_hides_nothing(tmp_path, version):
    with warnings.catch_warnings(action="ignore"):
        zarr.consolidate_metadata(write(tmp_path, {"old": ramp(3), "gone": ramp(3)}, version))
    shutil.rmtree(tmp_path / "gone")
    zarr.create_array(tmp_path / "new", data=ramp(3), zarr_format=version)
    assert_same(bw.open(tmp_path, along=0)[:], {"new": ramp(3), "old": ramp(3)})


def test_groups_without_metadata_and_folders_that_lost_theirs(tmp_path):
    for name in ("deep/x", "y"):
        zarr.create_array(tmp_path / "a.zarr" / name, data=ramp(3), zarr_format=2)
    assert list(bw.open(tmp_path / "a.zarr").fields) == ["y", "deep/x"]
    (tmp_path / "a.zarr/y/.zarray").unlink()
    assert list(refused(tmp_path / "a.zarr", r"/y \(a folder with no metadata\)")[0].fields) == ["x"]
    (tmp_path / "a.zarr/deep/x/.zarray").unlink()
    with pytest.raises(bw.DataError, match="names start with a dot were copied"):
        bw.open(tmp_path / "a.zarr")


@pytest.mark.parametrize("version", [2, 3])
def test_ome_zarr_gives_its_full_resolution(tmp_path, version):
    def described(axes, *paths):
        image = {"multiscales": [{"axes": [{"name": a} for a in axes], "datasets": [{"path": p} for p in paths]}]}
        return {"ome": image} if version == 3 else image

    full, cells = ramp(3, 2, 8, 8), ramp(3, 8, 8)
    arrays = {"0": full, "1": full[..., ::2, ::2], "labels/cells/s0": cells}
    write(tmp_path, arrays, version, {"": described("tcyx", "0", "1"), "labels/cells": described("tyx", "s0")})
    data, whole, lower = bw.open(tmp_path), bw.open(tmp_path, records="/"), bw.open(tmp_path, fields={"image": "/1"})
    assert_same(data[:], {"image": full, "labels/cells/image": cells})
    assert data.fields["image"].axes == "chw"
    assert_same(whole[0]["image"], full)
    assert_same(lower[:]["image"], arrays["1"])


def test_a_sparse_matrix_is_named(tmp_path):
    parts = {"X/data": ramp(5), "X/indices": ramp(5), "X/indptr": ramp(4), "label": ramp(3)}
    write(tmp_path, parts, attributes={"X": {"encoding-type": "csc_matrix", "shape": [3, 3]}})
    (labels,) = refused(tmp_path, "'X' is a sparse matrix")
    assert list(labels.fields) == ["label"]
