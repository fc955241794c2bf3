"""A damaged file of records or tokens gives a DataError or rows, and the right rows where a checksum covers them."""

import contextlib
import gzip
import shutil

import numpy as np
import pytest

import batchwell as bw
from batchwell.formats import tokens
from tests.formats.records.samples import FOLDER, example
from tests.formats.records.test_tokens import TOKENS, write_llmc
from tests.formats.tfds import writers
from tests.formats.tfds.mutation import generator, mutated, rounds
from tests.support import assert_same


def mutations(path, count):
    """Damage a file in a new way for each round, mostly without changing its size, which would show at once."""
    rng, content = generator(), path.read_bytes()
    for number in rounds(count):
        path.write_bytes(mutated(content, rng, resize=number % 4 == 0))
        yield


@pytest.mark.parametrize("name", ["plain/train-00000-of-00002", "gzip/train-00000-of-00002.tfrecord.gz"])
def test_tfrecord_files(tmp_path, name):
    path = shutil.copy(FOLDER / "tfrecord" / name, tmp_path / "file")
    expected = bw.open(path, parse=False)[:]["data"]
    for _ in mutations(path, 150):
        with contextlib.suppress(bw.DataError):
            records = bw.open(path, format="tfrecord", parse=False)[:]["data"]
            assert_same(records, expected[: len(records)])


@pytest.mark.parametrize("container", [writers.tfrecord, lambda records: gzip.compress(writers.tfrecord(records))])
def test_examples_that_were_damaged_before_they_were_written(tmp_path, container):
    rng, records, sound = generator(), [writers.example(example(row + 1)) for row in range(3)], 0
    for _ in rounds(80):
        (tmp_path / "file").write_bytes(container([mutated(records[0], rng), *records[1:]]))
        with contextlib.suppress(bw.DataError):
            sound += len(bw.open(tmp_path / "file")[:]["label"]) == 3
    assert sound


def test_array_record_files(tmp_path):
    rng, records, path = generator(), [b"ab", b"", b"cde"], tmp_path / "file"
    content = writers.array_record(records, group=2)
    for _ in rounds(100):
        # The rest is padding.
        start = int(rng.choice([0, writers.BLOCK]))
        part = slice(start, start + 400)
        path.write_bytes(content[: part.start] + mutated(content[part], rng, resize=False) + content[part.stop :])
        with contextlib.suppress(bw.DataError):
            assert [record.tobytes() for record in bw.open(path, format="array_record")[:]["data"]] == records


@pytest.mark.parametrize("name", ["kinds/shard.00000.mds", "kinds/index.json", "zstd/index.json"])
def test_mds_shards_and_indexes(tmp_path, name):
    shutil.copytree(FOLDER / "mds", tmp_path / "mds")
    for _ in mutations(tmp_path / "mds" / name, 100):
        with contextlib.suppress(bw.DataError):
            assert len(bw.open((tmp_path / "mds" / name).parent, format="mds")[:]) > 0


@pytest.mark.parametrize("compression", ["br", "bz2", "gz", "snappy", "zstd"])
def test_compressed_mds_shards_without_hashes(tmp_path, compression):
    folder = shutil.copytree(FOLDER / "mds" / compression, tmp_path / "set")
    writers.edit_json(folder / "index.json", lambda index: index["shards"][0]["zip_data"].pop("hashes"))
    for _ in mutations(folder / f"shard.00000.mds.{compression}", 40):
        with contextlib.suppress(bw.DataError):
            assert len(bw.open(folder)[:]["text"]) == 6


@pytest.mark.parametrize("smallest_mapped", [0, 1 << 20])
def test_megatron_indexes(tmp_path, monkeypatch, smallest_mapped):
    monkeypatch.setattr(tokens, "_SMALLEST_MAPPED", smallest_mapped)
    for end in (".bin", ".idx"):
        path = shutil.copy(FOLDER / f"megatron/web_text_sentence{end}", tmp_path / f"web{end}")
    for _ in mutations(path, 300):
        with contextlib.suppress(bw.DataError):
            # An edge between two documents can move unseen, but no token can be lost or come twice.
            assert np.concatenate(bw.open(path, format="megatron")[:]["tokens"]).tolist() == TOKENS


def test_llmc_headers(tmp_path):
    rng, path = generator(), write_llmc(tmp_path / "shard.bin", range(9))
    content = path.read_bytes()
    for _ in rounds(200):
        path.write_bytes(mutated(content[:16], rng) + content[16:])
        with contextlib.suppress(bw.DataError):
            assert bw.open(path, format="llmc")[:]["tokens"].tolist() == list(range(9))
