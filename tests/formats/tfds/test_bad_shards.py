"""Shards that are missing, truncated, damaged, changed or too large."""

import os
import shutil
import struct
import sys
import zlib

import pytest

import batchwell as bw
from batchwell.formats.tfds import columns
from tests.formats.tfds import writers
from tests.formats.tfds.writers import FORMS, edit_json, tensor, varint
from tests.support import DATA, run_python

ID = {"id": tensor("int64")}
CHANGES = ["truncate", "rewrite", "replace", "delete"]


@pytest.fixture(params=FORMS)
def shard(request, tmp_path):
    """The second of the four training shards, which has rows 31 to 61."""
    folder = shutil.copytree(DATA / "tfds" / request.param / "imagenet_resized/64x64/0.1.0", tmp_path / "copy")
    return next(folder.glob("*train*00001-of-00004"))


def assert_only_train_is_refused(shard, problem):
    data = bw.open(shard.parent)
    assert list(data.fields) == ["image", "label"]
    assert len(data.split("validation")[:]["label"]) == 25
    for split in ("train", "train[:1]", "all"):
        with pytest.raises(bw.DataError, match=f"{shard.name}.*{problem}"):
            data.split(split)


def test_a_missing_shard(shard):
    shard.unlink()
    assert_only_train_is_refused(shard, "is missing")


@pytest.mark.parametrize("share", [0, 0.3, 0.5, 0.9999])
def test_a_truncated_shard(shard, monkeypatch, share):
    # As for a split too large to index when it is opened.
    monkeypatch.setattr(columns, "_MOST_INDEXED_AT_OPEN", 0)
    os.truncate(shard, int(shard.stat().st_size * share))
    assert_only_train_is_refused(shard, "truncated")


@pytest.mark.parametrize("lengths", [(30, 32), (32, 32), (32, 31), (0, 32), (10**15, 32)])
def test_lengths_that_disagree(shard, lengths):
    listed = [str(length) for length in (31, *lengths, 31)]
    edit_json(shard.parent / "dataset_info.json", lambda content: content["splits"][0].update(shardLengths=listed))
    assert_only_train_is_refused(shard, rf"dataset_info\.json lists {lengths[0]:,}")


def test_a_large_tfrecord_split_is_indexed_shard_by_shard(tmp_path, monkeypatch):
    monkeypatch.setattr(columns, "_MOST_INDEXED_AT_OPEN", 0)
    writers.write(tmp_path, "tfrecord", ID, [{"id": 0}], [{"id": 1}])
    os.truncate(next(tmp_path.glob("*00001-of*")), 20)
    data = bw.open(tmp_path)
    assert data[0] == {"id": 0}
    with pytest.raises(bw.DataError, match=r"00001-of-00002, record 0.*truncated"):
        data[1]


def test_a_damaged_record_spoils_only_itself(shard):
    content = bytearray(shard.read_bytes())
    content[300] ^= 1
    shard.write_bytes(content)
    data = bw.open(shard.parent, split="train", fields=["label"])
    with pytest.raises(bw.DataError, match=f"{shard.name}, record 0: .*(hash|CRC) does not match"):
        data[:]
    assert len(data[32:]["label"]) == 93
    with bw.Loader(data, 25, max_errors=1) as loader:
        assert len(list(loader)) == 5


def change_shard(shard, other, change):
    if change == "truncate":
        os.truncate(shard, shard.stat().st_size // 2)
    elif change == "rewrite":
        shard.write_bytes(other.read_bytes())
    elif change == "replace":
        os.replace(shutil.copy(other, shard.with_name("new")), shard)
    else:
        shard.unlink()


@pytest.mark.parametrize("change", CHANGES)
def test_a_shard_that_changes_after_opening(shard, change):
    data = bw.open(shard.parent, split="train")
    data[:]
    change_shard(shard, shard.with_name(shard.name.replace("00001", "00000")), change)
    data.close()
    with pytest.raises(bw.DataError, match=shard.name):
        data[:]


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_to_a_shard_that_the_library_reads(tmp_path, change):
    paths = writers.describe(tmp_path, "array_record", ID, [4, 4])
    for path in paths:
        writers.write_with_library(path, [writers.example({"id": row}) for row in range(4)], "group_size:2,transpose")
    os.utime(paths[1], ns=(0, 0))
    data = bw.open(tmp_path)
    data[:]
    # The shard is still open, so its chunks can be fetched even after it has lost its name.
    change_shard(paths[1], paths[0], change)
    with pytest.raises(bw.DataError, match=f"{paths[1].name}.*changed"):
        data[:]


@pytest.mark.skipif(sys.platform != "linux", reason="sets a limit on descriptors")
def test_changes_among_more_shards_than_descriptors(tmp_path):
    for form in FORMS:
        for change in CHANGES:
            writers.write(tmp_path / f"{form}-{change}", form, ID, *([{"id": row}] for row in range(70)))
    code = """
        import resource, sys, batchwell as bw
        from pathlib import Path
        from tests.formats.tfds.test_bad_shards import change_shard
        resource.setrlimit(resource.RLIMIT_NOFILE, (64, 64))
        for folder in Path(sys.argv[1]).iterdir():
            data, shards = bw.open(folder), sorted(folder.glob("set-*"))
            data[:]
            change_shard(shards[-1], shards[0], folder.name.partition("-")[2])
            data.close()
            data[:-1]
            try:
                data[:]
            except bw.DataError as error:
                print(shards[-1].name in str(error))
    """
    assert run_python(code, tmp_path).split() == ["True"] * len(FORMS) * len(CHANGES)


@pytest.mark.skipif(sys.platform != "linux", reason="caps the address space")
def test_records_over_the_limit_are_refused_under_a_memory_cap(tmp_path):
    huge, x = 1 << 31, {"x": tensor("int64")}
    (path,) = writers.describe(tmp_path / "stored", "tfrecord", x, [1])
    path.write_bytes(struct.pack("<Q", huge) + writers.masked_crc(struct.pack("<Q", huge)))
    os.truncate(path, huge + 16)

    (path,) = writers.describe(tmp_path / "decoded", "array_record", x, [1])
    claim = writers.sealed(b"z\x02\x01\x00" + varint(huge) + bytes(9), 1, huge)
    path.write_bytes(writers.array_record_of_chunks([claim], [1]))

    squeezer = zlib.compressobj()
    first, repeated = (squeezer.compress(bytes(1 << 23)) + squeezer.flush(zlib.Z_FULL_FLUSH) for _ in range(2))
    bomb = {"x": first + repeated * 130}
    writers.write(tmp_path / "inflated", "array_record", {"x": tensor("uint8", (None,), "zlib")}, [bomb])
    shaped = {"x/value": zlib.compress(b""), "x/shape": [huge, huge]}
    writers.write(tmp_path / "shaped", "tfrecord", {"x": tensor("uint8", (None, None), "zlib")}, [shaped])

    code = """
        import resource, sys, batchwell as bw
        from pathlib import Path
        for form in ("tfrecord", "array_record"):
            bw.open(Path(sys.argv[2], form, "kinds"), split="test", fields=["id"])[0]
        used = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
        resource.setrlimit(resource.RLIMIT_AS, (used + (300 << 20),) * 2)
        for path in Path(sys.argv[1]).iterdir():
            try:
                bw.open(path)[0]
            except bw.DataError as error:
                print(error)
    """
    lines = run_python(code, tmp_path, DATA / "tfds").splitlines()
    assert len(lines) == 4
    assert all("record 0" in line and "over the limit of 1 GiB" in line for line in lines)
