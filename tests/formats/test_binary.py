"""Tests files with no header."""

import os

import numpy as np
import pytest

import batchwell as bw
from tests.support import assert_same


@pytest.mark.parametrize("start", [b"", b"BM", b"\x80\x02", b"PK\x03\x04", b"a.png,1\nb.png,2\n"])
def test_tokens_whatever_they_start_with(tmp_path, start):
    (tmp_path / "train.bin").write_bytes(content := start + bytes(range(100)))
    assert_same(bw.open(tmp_path / "train.bin", dtype="uint16")[:], {"data": np.frombuffer(content, "u2")})


def test_shape_offset_and_byte_order_over_several_files(tmp_path):
    values = np.arange(60, dtype="f4").reshape(10, 2, 3)
    for name, part in [("2.bin", values[:4]), ("10.bin", values[4:])]:
        (tmp_path / name).write_bytes(b"magic" + part.astype(">f4").tobytes())
    assert_same(bw.open(tmp_path / "*.bin", dtype=">f4", shape=(2, 3), offset=5)[:]["data"], values)
    recipe = {"data": {"source": str(tmp_path / "*.bin"), "dtype": ">f4", "shape": 6, "offset": 5}}
    assert_same(bw.Recipe.load(recipe | {"train": {"batch_size": 2}}).dataset("train")[3]["data"], values[3].ravel())


def test_a_disk_cache_tells_readings_apart(tmp_path):
    (tmp_path / "a.bin").write_bytes(bytes([0, 1]))
    found = [bw.open(tmp_path / "a.bin", dtype=dtype).cache(tmp_path / "cache")[0]["data"] for dtype in ("<u2", ">u2")]
    assert found == [256, 1]


def test_a_sparse_file_of_nine_billion_tokens(tmp_path):
    with open(tmp_path / "train.bin", "wb") as file:
        file.seek(18 * 10**9 - 2)
        file.write(b"\x07\x00")
    data = bw.open(tmp_path / "train.bin", dtype=np.uint16)
    assert (len(data), data[-2:]["data"].tolist()) == (9 * 10**9, [0, 7])
    os.remove(tmp_path / "train.bin")


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ({}, "not recognised.*dtype='uint16'"),
        ({"dtype": "u2", "shape": (3,)}, "its 100 bytes are 16 rows of 6 bytes and 4 more"),
        ({"dtype": "u2", "offset": 102}, "fewer than offset= skips"),
        ({"dtype": "u2", "shape": (0,)}, "each size in shape must be at least 1"),
        ({"dtype": "object"}, "dtype must be a type of number"),
        ({"format": "binary"}, "dtype must be a type of number"),
    ],
)
def test_what_does_not_fit(tmp_path, arguments, words):
    (tmp_path / "train.bin").write_bytes(bytes(range(100)))
    with pytest.raises(ValueError, match=words):
        bw.open(tmp_path / "train.bin", **arguments)


def test_a_header_is_not_read_as_numbers(tmp_path):
    np.save(tmp_path / "a.npy", np.zeros(4, "u2"))
    with pytest.raises(TypeError, match="option for the format 'numpy': 'dtype'"):
        bw.open(tmp_path / "a.npy", dtype="u2")
