"""ArrayRecord and TFRecord files: against Google's library and plain twins of the checksums."""

import os
import platform
import shutil
import sys

import numpy as np
import pytest

import batchwell as bw
from batchwell import ext
from batchwell._native.jit import kernel
from batchwell.codecs import crc_kernels
from batchwell.formats.tfds import array_record, array_record_kernels
from batchwell.formats.tfds import shards as tfrecord
from batchwell.formats.tfds.shards import TFRecordShards
from tests.formats.tfds import writers
from tests.formats.tfds.writers import BLOCK, FORMS, records_of, tensor
from tests.support import assert_same, column_behind, run_python

ID = {"id": tensor("int64")}


def noise(sizes):
    rng = np.random.default_rng(0)
    return [rng.bytes(size) for size in sizes]


def stored_records(batch):
    return [record.tobytes() for record in batch["data"]]


def test_the_hash_of_every_length_of_tail():
    data, state = noise([140])[0], np.empty(array_record_kernels.STATE_WORDS, np.uint32)
    highway_hash = kernel(array_record_kernels.highway_hash)
    for size in range(130):
        found = highway_hash(np.frombuffer(data, np.uint8).copy(), 3, size, state)
        assert np.int64(found).tobytes() == writers.highway_hash(data[3 : 3 + size])


@pytest.mark.parametrize("instruction", [crc_kernels.USE_INSTRUCTION, False])
def test_tfrecords_of_every_length(tmp_path, monkeypatch, instruction):
    monkeypatch.setattr(crc_kernels, "USE_INSTRUCTION", instruction)
    records = noise([*range(40), 5000, 70_000, *[700] * 100, 0])
    (tmp_path / "file").write_bytes(writers.tfrecord(records))
    data = bw.open(tmp_path / "file", format="tfrecord", parse=False)
    assert stored_records(data[::-1]) == records[::-1]
    with pytest.raises(IndexError):
        data[[len(records)]]


@pytest.mark.parametrize("group", [1, 7, 1000])
@pytest.mark.parametrize(
    "options", ["zstd:3", "uncompressed", "brotli:1", "snappy", "transpose", "pad_to_block_boundary"]
)
def test_every_option_of_the_library(tmp_path, monkeypatch, batchwell, group, options):
    monkeypatch.setattr(array_record, "_WAVE_BYTES", 100_000)
    records = [*noise([0, 1, 200_000, *range(0, 9000, 300)]), bytes(300_000), b""]
    writers.write_with_library(tmp_path / "file", records, f"group_size:{group},{options}")
    data = bw.open([tmp_path / "file", shutil.copy(tmp_path / "file", tmp_path / "copy")], parse=False)
    for rows in (np.random.default_rng(0).integers(2 * len(records), size=150), [0], range(len(records))):
        assert stored_records(data[rows]) == [records[row % len(records)] for row in rows]
    storage = batchwell("info", "file", "--no-parse", "--json").json["fields"]["data"]["storage"]
    assert storage["direct"] == (options != "transpose")


def test_chunks_and_footers_that_meet_a_block_header_anywhere(tmp_path):
    for size in range(BLOCK - 220, BLOCK - 100):
        records = noise([size, 30])
        writers.write_with_library(tmp_path / "file", records, "group_size:1,uncompressed")
        assert stored_records(bw.open(tmp_path / "file", parse=False)[[1, 0]]) == records[::-1]


@pytest.mark.parametrize("group", [1, 4096])
def test_sixty_thousand_tiny_records(tmp_path, group):
    (path,) = writers.describe(tmp_path, "array_record", ID, [60_000])
    records = [writers.raw_example({"id": writers.field(3, b"\x08" + writers.varint(row))}) for row in range(60_000)]
    writers.write_with_library(path, records, f"group_size:{group}")
    data, rows = bw.open(tmp_path), np.random.default_rng(0).permutation(60_000)
    assert_same(data[rows]["id"], rows)
    column = column_behind(data, "id")
    blocks = column.blocks(rows)
    assert blocks is None if group == 1 else (blocks // group == rows // group).all()
    assert (column.storage().amplification, column.storage().filters) == (group, ("zstd",))
    with bw.Loader(data, 512, shuffle=True, seed=0, output="id") as loader:
        assert_same(np.sort(np.concatenate(list(loader))), np.arange(60_000))


@pytest.fixture
def transposed(tmp_path):
    (path,) = writers.describe(tmp_path, "array_record", ID, [20])
    writers.write_with_library(path, [writers.example({"id": row}) for row in range(20)], "group_size:2,transpose")
    return tmp_path


def test_transposed_chunks_name_the_extra(transposed, monkeypatch):
    monkeypatch.setitem(sys.modules, "array_record.python.array_record_module", None)
    with pytest.raises(bw.DataError, match="pip install array-record"):
        bw.open(transposed)[0]


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_the_library_reads_in_a_forked_child(transposed):
    code = """
        import os, signal, sys, time, batchwell as bw
        data = bw.open(sys.argv[1])
        expected = data[:]["id"].tolist()
        # The library has just started its threads, and one that is not yet idle may hold a lock.
        time.sleep(0.5)
        if not os.fork():
            signal.alarm(60)
            os._exit(data[:]["id"].tolist() != expected)
        print(os.wait()[1], sum(expected))
    """
    assert run_python(code, transposed).split() == ["0", "190"]


@pytest.mark.parametrize("form", FORMS)
def test_an_empty_shard_between_others(tmp_path, form):
    data = bw.open(writers.write(tmp_path, form, ID, [{"id": 0}, {"id": 1}], [], [{"id": 2}]))
    assert data[[2, 0, 1, 2]]["id"].tolist() == [2, 0, 1, 2]


@pytest.mark.skipif(
    (sys.platform, platform.machine()) != ("linux", "x86_64") or "BATCHWELL_NO_NATIVE" in os.environ,
    reason="the fast paths are promised only here",
)
def test_the_fast_paths_are_on():
    assert crc_kernels.USE_INSTRUCTION
    assert array_record_kernels.CAN_DECOMPRESS


class BytesStore(ext.Store):
    """This store has one file, in memory, and notes the size of each range that is read."""

    def __init__(self, content):
        self.content, self.sizes = content, []

    def stat(self, key):
        return ext.Stamp(len(self.content), ())

    def list(self, prefix):
        return []

    def read_many(self, keys, owners, offsets, sizes, out):
        self.sizes += sizes.tolist()
        out[:] = np.frombuffer(b"".join(self.content[at : at + n] for at, n in zip(offsets, sizes, strict=True)), "u1")


@pytest.mark.parametrize(
    ("sizes", "most_reads", "most_bytes"),
    [([300] * 2000, 3, 650_000), ([40_000] * 5, 5, 40), ([*[9] * 20, 300_000, 0, 9], 2, 270_000)],
    ids=["short", "long", "mixed"],
)
def test_a_tfrecord_is_indexed_from_any_store(sizes, most_reads, most_bytes):
    records = noise(sizes)
    store = BytesStore(writers.tfrecord(records))
    shards = TFRecordShards([ext.File(store, "shard")], [len(records)])
    shards.index([0])
    assert len(store.sizes) <= most_reads
    assert sum(store.sizes) <= most_bytes
    assert records_of(shards, range(len(records))) == records


def test_a_length_that_meets_the_end_of_a_scanned_window_anywhere(monkeypatch):
    records = noise([5, 0, 30, 1, 12])
    file = ext.File(BytesStore(writers.tfrecord(records)), "shard")
    for size in range(8, file.size + 2):
        monkeypatch.setattr(tfrecord, "_SCANNED_BYTES", size)
        assert records_of(TFRecordShards([file], [5]), range(5)) == records


@pytest.mark.skipif(sys.platform != "linux", reason="sets a limit on descriptors")
@pytest.mark.parametrize("env", [{}, {"BATCHWELL_NO_NATIVE": "1"}], ids=["native", "plain"])
def test_more_shards_than_descriptors(tmp_path, env):
    records = [writers.example({"id": row}) for row in range(3)]
    for form, content in zip(FORMS, (writers.array_record(records), writers.tfrecord(records)), strict=True):
        first, *others = writers.describe(tmp_path / form, form, ID, [3] * 1100)
        first.write_bytes(content)
        for path in others:
            os.link(first, path)
    code = """
        import resource, sys, batchwell as bw
        resource.setrlimit(resource.RLIMIT_NOFILE, (64, 64))
        for path in sys.argv[1:]:
            loader = bw.Loader(bw.open(path).with_index(), 512, shuffle=True, num_workers=4)
            print(sum((batch["id"] == batch["index"] % 3).sum() for _ in range(2) for batch in loader))
    """
    assert run_python(code, *(tmp_path / form for form in FORMS), env=env).split() == ["6600", "6600"]


def test_a_tfrecord_index_is_cached_until_the_shard_changes(tmp_path, monkeypatch, saved_indexes):
    monkeypatch.setattr(tfrecord, "_SMALLEST_CACHED", 0)
    listings = []
    for records in ([b"a", b"bcd"], [b"abcd", b"e"]):
        (tmp_path / "file").write_bytes(writers.tfrecord(records))
        for _ in range(2):
            assert stored_records(bw.open(tmp_path / "file", format="tfrecord")[:]) == records
            listings.append(saved_indexes())
    assert {} != listings[0] == listings[1] != listings[2] == listings[3]


@pytest.mark.skipif(sys.platform != "linux", reason="empties the page cache and counts descriptors")
def test_cold_shards_leave_no_descriptor_open(tmp_path):
    writers.write(tmp_path, "tfrecord", ID, *[[{"id": row, "rest": bytes(3000)} for row in range(4)]] * 70)
    code = """
        import os, resource, sys, batchwell as bw
        from pathlib import Path
        resource.setrlimit(resource.RLIMIT_NOFILE, (64, 64))
        data, paths = bw.open(sys.argv[1]), set(Path(sys.argv[1]).resolve().glob("set-*"))
        for path in paths:
            with path.open("rb") as file:
                os.fsync(file)
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        held = lambda: sum(link.resolve() in paths for link in list(Path("/proc/self/fd").iterdir()))
        print(data[::2]["id"].tolist() == [0, 2] * 70, held() <= 16)
        data.close()
        print(held())
    """
    assert run_python(code, tmp_path).split() == ["True", "True", "0"]
