import os

import numpy as np
import pytest
import scipy.sparse

import batchwell as bw
from tests.formats.sparse.support import random_matrix, write_anndata
from tests.support import assert_same

ROUNDS = int(os.environ.get("BATCHWELL_FUZZ_ROUNDS", "300"))
SEED = int(os.environ.get("BATCHWELL_FUZZ_SEED", "0"))
OPTIONS = [{}, {"columns": [5, 0, 3]}, {"sparse": True}]


def mutated(array, rng):
    array = array.astype(rng.choice(["i4", "i8", "u8", "i1"]))
    limits = np.iinfo(array.dtype)
    for place in rng.integers(len(array), size=rng.integers(3)):
        choices = [int(array[place]) + 1, int(array[place]) - 1, -1, 7, 8, limits.min, limits.max]
        array[place] = min(max(choices[rng.integers(len(choices))], limits.min), limits.max)
    return array[:-1] if rng.random() < 0.05 else array


def is_sound(values, indices, offsets):
    indices, offsets = indices.tolist(), offsets.tolist()
    has_lengths = len(offsets) == 13 and offsets[0] == 0 and offsets[-1] == len(values) == len(indices)
    return has_lengths and offsets == sorted(offsets) and all(0 <= index < 8 for index in indices)


def dense(batch, options):
    if "sparse" not in options:
        return batch["x"]
    return np.float32([np.bincount(*entries, 8) for entries in zip(batch["x_columns"], batch["x"], strict=True)])


@pytest.mark.parametrize("container", ["chunked", "gzip", "npz"])
def test_offsets_and_indices_are_refused_exactly_when_they_are_unsound(tmp_path, container):
    rng, outcomes = np.random.default_rng(SEED), set()
    for number in range(ROUNDS // 2):
        matrix, options = random_matrix(rng, 12, 8), OPTIONS[number % 3]
        arrays = {"data": matrix.data, "indices": mutated(matrix.indices, rng), "indptr": mutated(matrix.indptr, rng)}
        if container == "npz":
            np.savez(path := tmp_path / f"{number}.npz", **arrays, shape=matrix.shape, format=b"csr")
        else:
            changes = {f"X/{name}": array for name, array in arrays.items()}
            path = write_anndata(tmp_path / str(number), matrix, container, changes=changes)
        try:
            with bw.open(path, fields={"x": "data" if container == "npz" else "X"}, **options) as data:
                batch, message = data[:], None
        except bw.DataError as error:
            message = str(error)
        outcomes.add(message is None)
        assert (message is None) == is_sound(*arrays.values())
        if message is None:
            expected = scipy.sparse.csr_array(tuple(arrays.values()), matrix.shape).toarray()
            assert_same(dense(batch, options), expected[:, options.get("columns", slice(None))])
        else:
            assert path.name in message
    assert outcomes == {True, False}


@pytest.mark.parametrize("container", ["chunked", "gzip"])
def test_damaged_bytes_are_refused_or_read_in_their_declared_shape(tmp_path, container):
    rng, refusals = np.random.default_rng(SEED), 0
    original = write_anndata(tmp_path / "a", random_matrix(rng, 12, 8), container, types=list("BT") * 6).read_bytes()
    # HDF5 itself can hang on a damaged heap, in which the attributes' text lies.
    heap = original.index(b"GCOL")
    places = [place for place in np.flatnonzero(np.frombuffer(original, np.uint8)) if not 0 <= place - heap < 4096]
    for number in range(ROUNDS // 2):
        content = bytearray(original)
        content[rng.choice(places)] = rng.integers(256)
        (path := tmp_path / f"{number}.h5ad").write_bytes(content)
        try:
            with bw.open(path, format="hdf5") as data:
                batch = data[:100]
        except bw.DataError:
            refusals += 1
        else:
            assert all(np.shape(values)[1:] == data.fields[name].shape for name, values in batch.items())
    assert refusals
