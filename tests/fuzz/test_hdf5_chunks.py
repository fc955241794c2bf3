"""Mutated chunks give a DataError or a sound result, and the kernel and the plain decoder agree on the values."""

import os

import h5py
import numpy as np
import pytest

from batchwell import DataError
from tests.formats.hdf5.column_support import FILTERS, column_of, filter_options, mutated, no_kernels, read

ROUNDS = int(os.environ.get("BATCHWELL_FUZZ_ROUNDS", 150))
SEED = int(os.environ.get("BATCHWELL_FUZZ_SEED", 0))


def outcome(column, row):
    try:
        return read(column, [row])[0]
    except DataError:
        return None


@pytest.mark.parametrize("filters", [name for name in FILTERS if name != "plain"])
def test_mutated_chunks(tmp_path, monkeypatch, filters):
    rng = np.random.default_rng([SEED, *filters.encode()])
    values = np.repeat(rng.integers(0, 500, 67), 3).astype("<i4")
    with h5py.File(tmp_path / "a.h5", "w") as file:
        shape = (ROUNDS + 1, len(values))
        array = file.create_dataset("x", shape, values.dtype, chunks=(1, len(values)), **filter_options(filters))
        # The sound row is the last, which is the one that is also given to HDF5's decoders.
        array[ROUNDS] = values
        skipped, sound = array.id.read_direct_chunk((ROUNDS, 0))
        for row in range(ROUNDS):
            array.id.write_direct_chunk((row, 0), mutated(sound, rng, resize=True), skipped)
    column = column_of(tmp_path / "a.h5")
    assert column.storage().fallback is None
    by_kernel = [outcome(column, row) for row in range(ROUNDS + 1)]
    no_kernels(monkeypatch)
    assert any(found is None for found in by_kernel)
    np.testing.assert_array_equal(by_kernel[-1], values)
    for row, found in enumerate(by_kernel):
        plainly = outcome(column, row)
        if plainly is not None:
            np.testing.assert_array_equal(found, plainly)
        # A sum modulo 65535 cannot tell 0x0000 from 0xFFFF, so fletcher32 alone promises less.
        if found is not None and "gzip" in filters:
            np.testing.assert_array_equal(found, values)
