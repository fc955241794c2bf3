"""Records and tokens give from a URL what they give from a disk."""

import shutil

import pytest

import batchwell as bw
from tests.formats.records.samples import FOLDER
from tests.formats.records.test_tokens import write_llmc
from tests.remote.helpers import assert_same_data


@pytest.fixture
def served(root, server):
    shutil.copytree(FOLDER, root, dirs_exist_ok=True)
    (root / "llmc").mkdir()
    for name in ("train_1", "train_2", "val_0"):
        write_llmc(root / f"llmc/{name}.bin", range(len(name)))
    return server


@pytest.mark.parametrize(
    "name",
    [
        "tfrecord/plain",
        "tfrecord/plain/train-*",
        "tfrecord/gzip",
        "array_record",
        "mds/kinds",
        "mds/zstd",
        "mds/parts",
        "mds/gz/*",
        "llmc",
        "llmc/train_1.bin",
        "megatron",
        "megatron/web_text_sentence",
        "megatron/web_text_document.*",
    ],
)
def test_in_a_bucket(served, root, name):
    assert_same_data(bw.open(f"s3://b/{name}"), bw.open(root / name))


@pytest.mark.parametrize("name", ["mds/zstd/index.json", "megatron/with_modes.bin", "tfrecord/zlib.tfrecord"])
def test_on_a_server_without_listings(served, root, name):
    served.has_index_pages = False
    assert_same_data(bw.open(f"{served.address}/b/{name}"), bw.open(root / name))
