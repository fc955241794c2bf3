"""Runs every command on Parquet, Arrow, tars, zips, plain tables and a recipe that mixes and buckets."""

import json
import shutil

import numpy as np
import pytest

import batchwell as bw
from tests.support import DATA, assert_same

RECIPE = """
data: {fields: [tokens, label]}
train:
  batch_sampler: {Buckets: {field: tokens, max_items: 8}}
  mix: {sources: {a: {source: hf_parquet, split: train}, b: {source: hf_saved, split: test}}, weights: [1, 1]}
"""


@pytest.mark.parametrize(
    ("source", "sample"),
    [
        ("hf_parquet", "one row of the table"),
        ("hf_parquet_older", "one row of the table"),
        ("hf_saved", "one row of the table"),
        ("webdataset/train-{000000..000001}.tar", "the neighbouring members that share a key"),
        ("images.zip", "one image file"),
        ("a.csv", "one row of the table"),
        ("a.jsonl", "one row of the table"),
        ("mix.yaml", "one row"),
    ],
)
def test_every_command(batchwell, tmp_path, monkeypatch, source, sample):
    if source.startswith(("hf_", "mix")):
        pytest.importorskip("pyarrow")
    monkeypatch.chdir(folder := shutil.copytree(DATA / "shards", tmp_path / "data"))
    (folder / "a.csv").write_text("x,y,label\n1.5,2,cat\n,3,dog\n")
    (folder / "a.jsonl").write_text(
        '{"text": "a b", "ids": [1, 2], "tags": ["x"]}\n{"text": "c", "ids": [3], "tags": []}\n'
    )
    (folder / "mix.yaml").write_text(RECIPE)
    assert f"A sample is {sample}" in " ".join(batchwell("info", source).out.split())
    assert json.loads(batchwell("check", source, "--json").out)["ok"]
    assert json.loads(batchwell("bench", source, "--json", "--seconds", "0.01").out)["samples"]
    batchwell("preview", source, "-o", "out.png")
    assert (folder / "out.png").stat().st_size
    batchwell("pack", source, "out.h5")
    data = bw.Recipe.load(source).dataset("train") if source == "mix.yaml" else bw.open(source, split="all")
    packed = bw.open("out.h5", split="all")[:]
    if "json" in packed:
        packed["json"] = list(map(json.loads, packed["json"]))
    assert_same(packed, data[:])


def test_check_names_the_rows_of_a_damaged_group(batchwell, tmp_path):
    pq, pa = pytest.importorskip("pyarrow.parquet"), pytest.importorskip("pyarrow")
    pq.write_table(pa.table({"x": np.arange(30.0)}), path := tmp_path / "a.parquet", 10, write_page_checksum=True)
    content = bytearray(path.read_bytes())
    content[pq.read_metadata(path).row_group(1).column(0).data_page_offset - 3] ^= 1
    path.write_bytes(content)
    (found,) = json.loads(batchwell("check", path, "--json", status=1).out)["unreadable"]
    assert (found["rows"], "a.parquet, row 10" in found["error"]) == (list(range(10, 20)), True)


@pytest.mark.parametrize("name", ["data.yaml", "annotations/instances_train.json"])
def test_every_command_takes_detection_data(batchwell, name):
    source = DATA / "detection" / name
    assert "float32 (None, 4) boxes" in " ".join(batchwell("info", source).out.split())
    batchwell("check", source)
    batchwell("preview", source, "-o", "boxes.png")
    batchwell("pack", source, "packed.h5")
    assert "boxes" in batchwell("info", "packed.h5").out
