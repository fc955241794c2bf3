import shutil

import pytest

import batchwell as bw
from tests.formats.records.samples import FOLDER
from tests.formats.records.test_tokens import write_llmc
from tests.support import assert_same

SOURCES = {
    "tfrecord": "tfrecord/gzip",
    "array_record": "array_record",
    "mds": "mds/zstd",
    "megatron": "megatron/web_text_sentence",
    "llmc": "shard.bin",
}


@pytest.fixture(autouse=True)
def samples(tmp_path):
    shutil.copytree(FOLDER, tmp_path, dirs_exist_ok=True)
    write_llmc(tmp_path / "shard.bin", range(6))


@pytest.mark.parametrize(("name", "source"), SOURCES.items())
def test_every_command_and_a_recipe(batchwell, tmp_path, name, source):
    assert name in batchwell("info", source).out
    batchwell("check", source)
    batchwell("preview", source)
    batchwell("pack", source, "packed.h5")
    assert_same(bw.open("packed.h5")[:], bw.open(source)[:])
    (tmp_path / "recipe.yaml").write_text(f"data: {{source: {source}, format: {name}}}\ntrain: {{batch_size: 6}}")
    assert len(next(iter(bw.Recipe.load("recipe.yaml").loader("train")))["tokens"]) == 6


def test_every_encoding_of_mds_is_described_checked_and_shown(batchwell):
    for command in ("info", "check", "preview"):
        batchwell(command, "mds/kinds")
    batchwell("pack", "mds/kinds", "packed.h5", "--fields", "pil,png,tokens,fixed,text")
    assert_same(bw.open("packed.h5")[:], bw.open("mds/kinds", fields=["pil", "png", "tokens", "fixed", "text"])[:])


def test_check_names_a_damaged_record(batchwell, tmp_path):
    shard = tmp_path / "tfrecord/plain/train-00001-of-00002"
    shard.write_bytes(shard.read_bytes().replace("naïve 5".encode(), "naïve 6".encode()))
    assert "train-00001-of-00002, record 1" in "".join(batchwell("check", "tfrecord/plain", status=1).out.split("\n"))


def test_a_recipe_names_decode_and_the_options(tmp_path):
    recipe = """
    data: {source: array_record, decode: false, varying: [point], fields: {image: image/encoded, point: point}}
    train: {batch_size: 2, transforms: {image: [{Decode: {mode: L}}, {Resize: {size: [3, 3]}}]}}
    """
    (tmp_path / "recipe.yaml").write_text(recipe)
    batch = next(iter(bw.Recipe.load(tmp_path / "recipe.yaml").loader("train")))
    assert batch["image"].shape == (2, 3, 3)
    assert isinstance(batch["point"], list)
