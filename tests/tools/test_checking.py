import shlex
import shutil

import h5py
import numpy as np
import pytest

import batchwell as bw
from batchwell.cli.arguments import as_flags
from batchwell.tools.checking import check
from tests.support import DATA
from tests.tools.samples import FIXTURES, OPTIONS, fixture_id, hdf5_file, image_folder, noise


@pytest.fixture
def checked(batchwell):
    """Returns the command's report on a path, or on a mapping of splits, which it first writes to a file."""

    def run(source, **options):
        if isinstance(source, dict):
            bw.write("splits.h5", source)
            source = "splits.h5"
        return batchwell("check", source, *shlex.split(" ".join(as_flags(options))), "--json", status=None).json

    return run


def flip_byte(path, offset):
    data = bytearray(path.read_bytes())
    data[offset] ^= 0x10
    path.write_bytes(data)


@pytest.mark.parametrize("source", [path for path in FIXTURES if "blosc" not in path.name], ids=fixture_id)
def test_every_fixture_is_readable(checked, source):
    findings = checked(source, **OPTIONS.get(source.name, {}))
    assert (findings["unreadable"], sum(findings["rows"].values()) > 0) == ([], True)


def test_each_bad_image_is_found(tmp_path):
    data = bw.open(image_folder(tmp_path))
    (tmp_path / "cat/1.png").write_bytes((tmp_path / "cat/1.png").read_bytes()[:-60])
    (tmp_path / "cat/2.png").write_text("<html>")
    (tmp_path / "dog/2.png").unlink()
    findings = check({"all": data})
    assert [(bad.field, bad.rows) for bad in findings.unreadable] == [("image", [1]), ("image", [2]), ("image", [5])]
    assert all(name in bad.error for name, bad in zip(["1.png", "2.png", "2.png"], findings.unreadable, strict=True))
    assert findings.class_counts == {"label": {"all": {"cat": 3, "dog": 3}}}


@pytest.mark.parametrize("chunk_rows", [1, 20])
def test_a_failed_checksum_spoils_the_rows_of_its_chunk(checked, chunk_rows, tmp_path):
    path = hdf5_file(tmp_path / "a.h5", {"x": noise(200, 30)}, chunks=(chunk_rows, 30), fletcher32=True)
    with h5py.File(path) as file:
        offsets = [file["x"].id.get_chunk_info(number).byte_offset for number in (3, 7)]
    for offset in offsets:
        flip_byte(path, offset + 5)
    bad = checked(path)["unreadable"]
    assert [one["rows"] for one in bad] == [list(range(at * chunk_rows, (at + 1) * chunk_rows)) for at in (3, 7)]
    assert all("checksum" in one["error"] for one in bad)


@pytest.mark.parametrize(("container", "word"), [("tfrecord", "CRC"), ("array_record", "hash")])
def test_a_damaged_tfds_shard_is_found(checked, container, word, tmp_path):
    folder = shutil.copytree(DATA / "tfds" / container / "kinds/1.2.3", tmp_path / "kinds")
    flip_byte(next(folder.glob("kinds-train.*")), 200)
    bad = checked(folder)["unreadable"]
    assert {(one["split"], *one["rows"]) for one in bad} == {("train", 0)}
    assert word in bad[0]["error"]


def test_a_split_that_cannot_be_opened_does_not_stop_the_others(checked):
    findings = checked(DATA / "fuel/overlap.hdf5")
    assert [(bad["split"], bad["rows"]) for bad in findings["unreadable"]] == [("unequal", [])]
    assert "train" in findings["rows"]


def test_nan_and_infinity_are_counted_with_their_rows(checked):
    x, records = np.zeros((6, 2, 3), np.float16), np.zeros(6, "i4,f4")
    x[1, 0], x[4, 1, 1], records["f1"][3] = np.nan, -np.inf, np.nan
    ragged = [np.full(size, np.inf if size == 2 else 0.5) for size in range(6)]
    found = checked({"all": bw.from_arrays({"x": x, "ragged": ragged, "records": records})})
    assert found["not_finite"] == [
        {"split": "all", "field": "x", "nan": 3, "infinite": 1, "rows": [1, 4]},
        {"split": "all", "field": "ragged", "nan": 0, "infinite": 2, "rows": [2]},
        {"split": "all", "field": "records", "nan": 1, "infinite": 0, "rows": [3]},
    ]
    assert not found["unreadable"]


def test_labels_are_counted_but_not_measurements_or_identifiers(checked):
    rows = np.arange(30)
    fields = {
        "y": rows[:, None] % 2,
        "float": rows // 20 * 1.0,
        "hot": np.eye(2)[rows // 25],
        "id": rows,
        "x": rows / 7,
    }
    assert checked({"a": bw.from_arrays(fields)})["class_counts"] == {
        "y": {"a": {"0": 15, "1": 15}},
        "float": {"a": {"0": 20, "1": 10}},
        "hot": {"a": {"0": 25, "1": 5}},
    }


def test_tags_blanks_and_absent_classes_are_counted(checked, tmp_path):
    image_folder(tmp_path)
    (tmp_path / "t.csv").write_text("path,label,tags\ncat/0.png,a,x y\ncat/1.png,,y\n")
    counts = checked(tmp_path / "t.csv", multilabel="tags", classes={"label": ["a", "b"]})["class_counts"]
    assert counts == {"label": {"all": {"(blank)": 1, "a": 1, "b": 0}}, "tags": {"all": {"x": 1, "y": 2}}}


def test_an_image_in_two_splits_is_found_whatever_its_name_and_label(checked, tmp_path):
    image_folder(tmp_path, ("train", "test"))
    assert checked(tmp_path)["shared"] == []
    shutil.copy(tmp_path / "train/cat/1.png", tmp_path / "test/dog/copy.png")
    splits = {name: bw.open(tmp_path, split=name) for name in ("train", "test")}
    assert checked(splits)["shared"] == [
        {"splits": ["train", "test"], "fields": ["image"], "count": 1, "examples": [[1, 6]]}
    ]


def test_arrays_are_shared_only_if_all_of_them_are_equal(checked):
    a, b = noise(5, 40), noise(5, 40, seed=1)
    train = bw.from_arrays({"a": a, "b": b, "id": np.arange(5)})
    test = bw.from_arrays({"b": b[[0, 2, 3]], "a": a[[1, 2, 3]], "id": np.arange(5, 8)})
    assert checked({"train": train, "test": test})["shared"] == [
        {"splits": ["train", "test"], "fields": ["a", "b"], "count": 2, "examples": [[2, 1], [3, 2]]}
    ]
