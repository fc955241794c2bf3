"""Which file each row comes from, and how `zip` pairs rows by the names of their files."""

import numpy as np
import pytest
from PIL import Image

import batchwell as bw
from tests.support import write_hdf5


def places(data):
    batch = data.with_source()[:]
    names = data.with_source().fields["file"].classes
    return [(names[file], row) for file, row in zip(batch["file"], batch["file_row"].tolist(), strict=True)]


def test_every_view_knows_the_file_and_row_of_its_rows(tmp_path):
    paths = [str(write_hdf5(tmp_path / f"{n}.h5", {"x": 100 * n + np.arange(n + 2)})) for n in range(4)]
    whole = bw.open(tmp_path / "*.h5")
    views = [whole, whole.subset([9, 0, 3, 3]), whole.split("all[2shard]"), whole.cache(), whole.subset([])]
    views += [bw.concat([bw.open(paths[3]).subset([4, 1]), whole]), bw.zip(whole, bw.from_arrays({"y": np.arange(14)}))]
    for data in views:
        assert places(data) == [(paths[x // 100], x % 100) for x in data[:]["x"].tolist()]
    assert views[1].with_source().fields["file"].classes == tuple(paths)
    for train, val in whole.with_source().kfold(2, group="file"):
        assert set(train[:]["x"] // 100).isdisjoint(val[:]["x"] // 100)
    with pytest.raises(ValueError, match="already has a field 'file"):
        whole.with_source().with_source()


def test_rows_of_a_split_are_numbered_as_their_file_numbers_them(tmp_path):
    halves = {"train": bw.from_arrays({"x": np.arange(3)}), "test": bw.from_arrays({"x": np.arange(3, 5)})}
    bw.write(tmp_path / "a.h5", halves)
    assert places(bw.open(tmp_path / "a.h5", split="test+train[:1]")) == [
        (str(tmp_path / "a.h5"), n) for n in (3, 4, 0)
    ]


def folder(root, values):
    root.mkdir()
    for name, value in values.items():
        Image.new("L", (4, 4), value).save(root / name)
    return root


def masks(root, values):
    return bw.open(folder(root, values), fields={"mask": "image"}, kinds={"mask": "mask"})


def pairs(data):
    return [(int(sample["image"][0, 0, 0]), int(sample["mask"][0, 0])) for sample in data]


def test_each_image_is_its_own_file(tmp_path):
    data = bw.open(folder(tmp_path / "x", {"a.png": 1, "b.png": 2}))
    assert places(data.subset([1])) == [(str(tmp_path / "x/b.png"), 0)]


def test_stems_that_differ_by_an_affix_pair_through_a_pattern(tmp_path):
    images = bw.open(folder(tmp_path / "x", {"a.png": 1, "a1.png": 2}))
    with pytest.raises(bw.DataError, match=r"no partner.*\{id\}_mask.png"):
        bw.zip(images, masks(tmp_path / "y", {"a_mask.png": 1, "a1_mask.png": 2}))
    advised = bw.open({"mask": "{id}_mask.png"}, root=tmp_path / "y")
    assert sorted(pairs(bw.zip(images, advised))) == [(1, 1), (2, 2)]


def test_a_table_pairs_by_name_or_is_refused(tmp_path):
    (folder(tmp_path / "x", {"a.png": 1, "b.png": 2}) / "t.csv").write_text("file,label\nb.png,0\na.png,1\n")
    table = bw.open(tmp_path / "x/t.csv")
    alike, other = masks(tmp_path / "y", {"a.png": 1, "b.png": 2}), masks(tmp_path / "z", {"0.png": 2, "1.png": 1})
    assert pairs(bw.zip(table, alike)) == [(2, 2), (1, 1)]
    assert pairs(bw.zip(alike, table)) == [(1, 1), (2, 2)]
    assert pairs(bw.zip(table, alike, by="position")) == [(2, 1), (1, 2)]
    with pytest.raises(bw.DataError, match=r"no partner.*by='position'"):
        bw.zip(table, other)
    assert pairs(bw.zip(table, other, by="position")) == [(2, 2), (1, 1)]
    with pytest.raises(bw.DataError, match="no partner"):
        bw.zip(table, other, by="name")
    with pytest.raises(ValueError, match=r"<arrays>.* pairs only by position"):
        bw.zip(table, bw.from_arrays({"n": [1, 2]}), by="name")
