"""Tests the commands on Zarr stores, and the flags of netCDF and of files with no header."""

import shutil

import numpy as np
import pytest
import zarr
from PIL import Image

import batchwell as bw
from tests.formats.zarr.support import FIXTURES, write
from tests.support import assert_same, numbered_images


def test_every_command_takes_a_store(batchwell, tmp_path):
    arrays = {"image": numbered_images(12), "label": np.arange(12) % 3}
    write(tmp_path / "a.zarr", arrays)
    report = batchwell("info", "a.zarr", "--json").json
    assert (report["format"], report["fields"]["image"]["storage"]["filters"]) == ("zarr", ["zstd"])
    assert "Every row is readable" in batchwell("check", "a.zarr").out
    batchwell("pack", "a.zarr", "a.h5")
    assert_same(bw.open("a.h5", split="all")[:], arrays)
    for source in ("a.zarr", "a.h5"):
        batchwell("preview", source, "--output", f"{source}.png")
    with Image.open("a.zarr.png") as found, Image.open("a.h5.png") as expected:
        assert_same(found, expected)


@pytest.mark.parametrize("shards", [None, (2, 2)])
def test_check_lists_the_rows_of_absent_chunks(batchwell, tmp_path, shards):
    array = zarr.create_array("a.zarr", shape=(8, 4), dtype="i4", chunks=(1, 2), shards=shards)
    array[:7] = 1
    shutil.rmtree(tmp_path / "a.zarr/c/0")
    (tmp_path / "a.zarr/c/1/1").unlink()
    wholly = [0, 1, 7] if shards else [0, 7]
    assert "data: int32 (8, 4)" in batchwell("info", "a.zarr").out
    assert "One choice is --missing fill" in batchwell("check", "a.zarr", status=1).err
    assert batchwell("check", "a.zarr", "--missing", "fill", "--json").json["unwritten"][0]["rows"] == wholly


def test_the_options_are_flags(batchwell, tmp_path):
    fields = batchwell("info", FIXTURES / "xarray_v3.zarr", "--unpack", "--along", "time", "--json").json["fields"]
    assert {name: one["dtype"] for name, one in fields.items()} == {"rain": "float32", "t2m": "float64"}
    (tmp_path / "a.bin").write_bytes(bytes(50))
    report = batchwell("info", "a.bin", "--dtype", "uint16", "--shape", "2,3", "--offset", "2", "--json").json
    assert (report["splits"]["all"]["rows"], report["fields"]["data"]["shape"]) == (4, [2, 3])
