import os
import shutil
from concurrent.futures import ThreadPoolExecutor

import h5py
import numpy as np
import pytest

import batchwell as bw
from batchwell.formats.hdf5 import record_tables
from batchwell.formats.layout import tree_layout
from tests.formats.hdf5.layout_support import ramp, write
from tests.support import DATA, assert_same, refused, run_python


@pytest.fixture
def path(tmp_path):
    return tmp_path / "data.h5"


def groups(names, start=0):
    arrays = {}
    for row, name in enumerate(names, start):
        arrays |= {f"{name}/data": ramp(2, 3, start=row), f"{name}/target": row}
    return arrays


def targets(data):
    return data[:]["target"].tolist()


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


COUNT = record_tables.FEWEST_CACHED_RECORDS


@pytest.fixture(scope="module")
def large_original(tmp_path_factory):
    return write(tmp_path_factory.mktemp("large") / "large.h5", groups(map(str, range(COUNT))))


@pytest.fixture
def large(large_original, path):
    return shutil.copy(large_original, path)


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("BATCHWELL_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


def test_the_index_is_built_once(large, cache, monkeypatch):
    first = bw.open(large)[:]
    monkeypatch.delattr(record_tables, "_Indexing")
    monkeypatch.delattr(tree_layout, "Survey")
    assert_same(bw.open(large)[:], first)
    assert targets(bw.open(large, fields=["target"])) == list(range(COUNT))


def test_a_changed_file_replaces_its_index(large, cache):
    bw.open(large)
    entries, before = sorted(cache.rglob("*.index")), os.stat(large)
    with h5py.File(large, "r+") as file:
        file.move("0", "999")
    os.utime(large, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert targets(bw.open(large)) == [*range(1, COUNT), 0]
    assert sorted(cache.rglob("*.index")) == entries


@pytest.mark.parametrize("damage", [lambda b: b"", lambda b: b[:-9], lambda b: b[:300] + bytes([b[300] ^ 1]) + b[301:]])
def test_a_damaged_index_is_built_again(large, cache, damage):
    first = bw.open(large)[:]
    entries = {entry: entry.read_bytes() for entry in cache.rglob("*.index")}
    assert len(entries) == 3
    for entry, content in entries.items():
        entry.write_bytes(damage(content))
    assert_same(bw.open(large)[:], first)
    assert all(entry.read_bytes() != damage(content) for entry, content in entries.items())


def test_an_unwritable_cache_is_no_error(large, cache):
    cache.write_text("a file where the folder should be")
    assert targets(bw.open(large)) == list(range(COUNT))


def test_processes_may_build_at_once_and_on_a_full_disk(large, cache):
    pytest.importorskip("resource")
    code = """
        import resource, signal, sys, batchwell as bw
        if sys.argv[2] == "full":
            signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
            resource.setrlimit(resource.RLIMIT_FSIZE, (100, 100))
        print(len(bw.open(sys.argv[1])))
    """
    with ThreadPoolExecutor() as pool:
        lengths = pool.map(lambda disk: int(run_python(code, large, disk)), ["full", "free", "free"])
    assert list(lengths) == [COUNT] * 3
    assert targets(bw.open(large)) == list(range(COUNT))
    assert not list(cache.rglob("*.partial"))


def test_records_in_other_files_are_not_cached(large, cache, tmp_path):
    links = {str(row): h5py.ExternalLink(os.path.basename(large), f"/{row}") for row in range(COUNT)}
    assert targets(bw.open(write(tmp_path / "links.h5", links))) == list(range(COUNT))
    assert not list(cache.rglob("*.index"))
