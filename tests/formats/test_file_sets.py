"""Lists, globs and folders of HDF5 and NumPy files: their order, and whether they are rows of one dataset."""

import glob

import numpy as np
import pytest

import batchwell as bw
from tests.support import assert_same, refused, warned, write_hdf5


def saved(root, arrays):
    for name, values in arrays.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        write_hdf5(root / name, values) if isinstance(values, dict) else np.save(root / name, values)
    return root


def rows(data, field="data"):
    return data[:][field].tolist()


@pytest.mark.parametrize("names", [["spring.npy", "autumn.npy"], ["10.npy", "9.npy"]])
def test_a_list_that_sorting_changes_is_said(tmp_path, names):
    saved(tmp_path, {names[0]: [1], names[1]: [2]})
    paths = [tmp_path / name for name in names]
    data, (natural, given) = warned(paths, "natural order")
    assert (rows(data), rows(natural), rows(given)) == ([2, 1], [2, 1], [1, 2])
    assert rows(bw.open(paths[::-1])) == [2, 1]
    recipe = bw.Recipe.load({"data": {"source": list(map(str, paths)), "sort": False}, "train": {}})
    assert rows(recipe.dataset("train")) == [1, 2]


@pytest.mark.parametrize("folder", ["scans [v2]", "a[1]/b[2]"])
def test_brackets_in_a_folder_that_exists_are_literal(tmp_path, folder):
    root = saved(tmp_path / folder, {"a1.npy": [1], "a2.npy": [2]})
    for source in (root, root / "*.npy", root / "a[12].npy", glob.escape(str(root)) + "/*.npy"):
        assert rows(bw.open(source)) == [1, 2]


def test_a_folder_of_shards_opens_as_its_glob_does(tmp_path):
    shards = {f"deep/{name}.h5": {"x": np.full((2, 3), n), "y": [n, n]} for n, name in enumerate(["b2", "b10", "c"])}
    (saved(tmp_path, shards | {".old/a.h5": {"z": [0]}}) / "README.txt").write_text("Three shards.")
    assert rows(bw.open(tmp_path), "y") == [0, 0, 1, 1, 2, 2]
    assert_same(bw.open(tmp_path, format="hdf5")[:], bw.open(tmp_path / "deep/*.h5")[:])


@pytest.mark.parametrize(
    ("files", "words", "readings"),
    [
        ({"train.h5": {"data": [1]}, "test.h5": {"data": [2]}}, "several splits", [[2], [1]]),
        ({"train/0.npy": [1], "train/1.npy": [2], "val/0.npy": [3]}, "several splits", [None, [1, 2], [3]]),
        ({"x0.npy": [1], "x1.npy": [2], "y0.npy": [3]}, "several ways", [[[1], [2], [3]], [1, 2], [3]]),
        ({"cat/1.npy": [1], "dog/1.npy": [2]}, "several ways", [[[1], [2]], [[1], [2]], [1], [2]]),
        ({"a.h5": {"data": [1]}, "mean.npy": [2]}, "several types", [[1], [2]]),
    ],
)
def test_a_folder_whose_files_may_not_belong_together_offers_the_parts(tmp_path, files, words, readings):
    offered = refused(saved(tmp_path / "set [1]", files), words)
    assert [None if data.splits else rows(data) for data in offered] == readings


@pytest.mark.parametrize(
    ("suffix", "shapes"),
    [
        ("h5", {"image": (64, 48), "label": (64, 48)}),
        ("h5", {"volume": (20, 32, 32)}),
        ("npy", {"data": (3, 32, 32)}),
        ("npy", {"data": (24, 32, 3)}),
        ("npy", {"data": (128,)}),
    ],
)
def test_files_that_may_each_be_one_sample_are_said(tmp_path, suffix, shapes):
    arrays = [{name: np.full(shape, number, "f4") for name, shape in shapes.items()} for number in range(5)]
    saved(tmp_path, {f"case{n}.{suffix}": one if suffix == "h5" else one["data"] for n, one in enumerate(arrays)})
    data, offered = warned(tmp_path / f"*.{suffix}", "each file may be one sample")
    for records, lines in (offered, refused(tmp_path, "each file may be one sample")):
        assert_same(records[:], {name: np.stack([one[name] for one in arrays]) for name in shapes})
        assert_same(lines[:], {name: np.concatenate([one[name] for one in arrays]) for name in shapes})
    assert_same(data[:], lines[:])


@pytest.mark.parametrize(
    ("name", "shapes"),
    [
        ("a", {"x": (32, 32), "y": (32,)}),
        ("a", {"x": (50, 32, 32, 3)}),
        ("a", {"x": (50, 3, 32, 32)}),
        ("a", {"x": (1000, 64)}),
        ("shard", {"x": (64, 64)}),
    ],
)
def test_plain_shards_are_quiet(tmp_path, name, shapes):
    saved(tmp_path, {f"{name}{n}.h5": {key: np.zeros(size, "u1") for key, size in shapes.items()} for n in range(5)})
    assert len(bw.open(tmp_path)) == len(bw.open(tmp_path / "*.h5")) == 5 * shapes["x"][0]
