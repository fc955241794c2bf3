"""Mutated heap collections and references give a DataError or a sound result."""

import os
import struct

import h5py
import numpy as np
import pytest

from batchwell import DataError
from batchwell.ext import Location
from batchwell.formats.hdf5.heap import DamagedHeap, Heap
from tests.formats.hdf5.column_support import column_of, mutated, no_kernels, overwrite, read, write
from tests.support import assert_same

ROUNDS = int(os.environ.get("BATCHWELL_FUZZ_ROUNDS", 150))
SEED = int(os.environ.get("BATCHWELL_FUZZ_SEED", 0))


def outcome(column, rows):
    try:
        return read(column, rows)
    except DataError as error:
        assert "changed while it was read" not in str(error), "the kernels refused what the plain walker accepts"  # noqa: PT017
        return None


def walked_plainly(path, offset, rows, dtype):
    """Return what the walker without kernels finds for the references at `offset`, or None if it finds damage."""
    heap, samples = Heap(Location(path).file(), 512, 8), []
    for row in rows:
        length, collection, index = struct.unpack("<IqI", heap.file.read(offset + 16 * row, 16))
        try:
            data = (
                heap.item(collection, index, length * (dtype.itemsize if dtype is not None else 1)) if length else b""
            )
        except DamagedHeap:
            return None
        text = data.partition(b"\0")[0].decode("utf-8", "surrogateescape")
        samples.append(np.frombuffer(data, dtype) if dtype is not None else text)
    return samples


@pytest.mark.parametrize("kind", ["text", "arrays"])
def test_mutated_heaps(tmp_path, monkeypatch, kind):
    rng, path = np.random.default_rng([SEED, len(kind)]), tmp_path / "a.h5"
    lengths = [3, 0, 17, 9000, 8, 1, 40, 5]
    values = ["x" * length if kind == "text" else np.arange(length, dtype="i4") for length in lengths]
    with h5py.File(path, "w", userblock_size=512) as file:
        array = file.create_dataset("x", (len(values),), h5py.vlen_dtype(str if kind == "text" else np.dtype("i4")))
        for row, value in enumerate(values):
            array[row] = value
        references = array.id.get_offset()
    sound = path.read_bytes()
    regions = [(references, 16 * len(values)), (sound.index(b"GCOL"), 400), (sound.rindex(b"GCOL"), 48)]
    refused = 0
    for _ in range(ROUNDS):
        start, size = regions[rng.integers(len(regions))]
        path.write_bytes(sound[:start] + mutated(sound[start : start + size], rng) + sound[start + size :])
        column, rows = column_of(path), rng.integers(len(values), size=5)
        assert column.storage().fallback is None
        found = outcome(column, rows)
        with monkeypatch.context() as patch:
            no_kernels(patch)
            without_pread = outcome(column, rows)
        assert (without_pread is None) == (found is None)
        if found is not None:
            assert_same(found, without_pread)
        plainly = walked_plainly(path, references, rows, None if kind == "text" else np.dtype("i4"))
        refused += found is None
        assert found is None or len(found) == len(rows)
        if plainly is not None:
            assert_same(found, plainly)
    assert refused


@pytest.mark.parametrize("text", ["", "12345678"])
def test_free_space_of_the_wrong_size_does_not_hang_the_check_at_open(tmp_path, text):
    path = write(tmp_path / "a.h5", [text])
    free_space = path.read_bytes().index(b"GCOL") + 16 + 16 + len(text)
    overwrite(path, free_space + 8, (32).to_bytes(8, "little"))
    assert read(column_of(path)) == [text]
