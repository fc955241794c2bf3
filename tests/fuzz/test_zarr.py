"""Mutated chunks, shards, metadata and archives give a DataError or a sound result, and never anything else."""

import json
import os
import zipfile

import google_crc32c
import numcodecs
import numpy as np
import pytest
from zarr import codecs

import batchwell as bw
from batchwell.codecs.crc_kernels import crc_matches
from tests.formats.hdf5.column_support import mutated, no_kernels
from tests.formats.zarr.support import ramp, write, zipped
from tests.support import assert_same

ROUNDS = int(os.environ.get("BATCHWELL_FUZZ_ROUNDS", 100))
SEED = int(os.environ.get("BATCHWELL_FUZZ_SEED", 0))
X = ramp(4, 30) // 3
# Each has its version, its options, and whether a checksum covers the values.
STORAGE = {
    "gzip": (2, {"compressors": numcodecs.GZip()}, True),
    "lz4": (2, {"compressors": numcodecs.LZ4()}, False),
    "text": (2, {"compressors": None, "dtype": str}, False),
    "crc32c": (3, {"compressors": codecs.Crc32cCodec()}, True),
    "shard": (3, {"compressors": codecs.Crc32cCodec(), "shards": (4, 30)}, True),
    "bare index": (
        3,
        {
            "serializer": codecs.ShardingCodec(chunk_shape=(1, 9), index_codecs=[codecs.BytesCodec()]),
            "compressors": None,
            "chunks": (4, 36),
        },
        False,
    ),
}
ODD_VALUES = [
    None,
    True,
    -1,
    0,
    1,
    7,
    2**31,
    2**70,
    1.5,
    "",
    "x",
    "/",
    "NaN",
    "0xff",
    "|O",
    "bytes",
    [],
    [0],
    [3, 2],
    {},
]


def outcome(path):
    try:
        data = bw.open(path)
        return data[:4] if all(max(field.shape, default=0) < 1000 for field in data.fields.values()) else None
    except bw.DataError:
        return None


def stored(path, kind):
    version, options, _ = STORAGE[kind]
    return write(path, {"x": X.astype(options.get("dtype", "i4"))}, version, **{"chunks": (2, 30)} | options)


def test_crc32c_is_googles():
    rng = np.random.default_rng(SEED)
    for size in range(40):
        data = rng.bytes(size)
        assert crc_matches(np.frombuffer(data + google_crc32c.value(data).to_bytes(4, "little"), np.uint8))
        assert not crc_matches(np.frombuffer(data, np.uint8))


@pytest.mark.parametrize("kind", STORAGE)
def test_mutated_chunks(tmp_path, monkeypatch, kind):
    rng, file = np.random.default_rng(SEED), stored(tmp_path, kind) / ["x/0.0", "x/c/0/0"][STORAGE[kind][0] - 2]
    sound, refusals = file.read_bytes(), 0
    for _ in range(ROUNDS):
        step = rng.choice([1, -1])  # A shard's index is at its end.
        file.write_bytes(mutated(sound[::step], rng, resize=True)[::step])
        found = outcome(tmp_path)
        refusals += found is None
        with monkeypatch.context() as patch:
            no_kernels(patch)
            if (plainly := outcome(tmp_path)) is not None:
                assert_same(found, plainly)
        if found is not None and STORAGE[kind][2]:
            assert_same(found["x"], X)
    assert refusals


def with_odd_value(value, rng):
    if not (isinstance(value, dict | list) and value and rng.random() < 0.9):
        return ODD_VALUES[rng.integers(len(ODD_VALUES))]
    value = value.copy()
    key = list(value if isinstance(value, dict) else range(len(value)))[rng.integers(len(value))]
    value[key] = with_odd_value(value[key], rng)
    if rng.random() < 0.1:
        del value[key]
    return value


@pytest.mark.parametrize("kind", ["lz4", "text", "crc32c", "shard"])
def test_mutated_metadata(tmp_path, kind):
    rng, file = np.random.default_rng(SEED), stored(tmp_path, kind) / ["x/.zarray", "x/zarr.json"][STORAGE[kind][0] - 2]
    sound, results = json.loads(file.read_text()), []
    for _ in range(ROUNDS):
        file.write_text(json.dumps(with_odd_value(sound, rng)))
        results.append(outcome(tmp_path) is None)
    assert set(results) == {True, False}


@pytest.mark.parametrize("method", [zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED])
def test_mutated_archives(tmp_path, method):
    rng, archive = np.random.default_rng(SEED), zipped(stored(tmp_path / "a.zarr", "crc32c"), method)
    sound, results = archive.read_bytes(), []
    for _ in range(ROUNDS):
        at = rng.integers(len(sound))
        archive.write_bytes(sound[:at] + mutated(sound[at:], rng))
        results.append((found := outcome(archive)) is None)
        if found is not None and method == zipfile.ZIP_DEFLATED:
            assert all((values == X).all() for values in found.values())
    assert set(results) == {True, False}
