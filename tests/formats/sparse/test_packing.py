"""A packed file holds sparse fields as plain CSR."""

import h5py
import numpy as np
import pytest
import scipy.sparse

import batchwell as bw
from tests.formats.sparse.support import CELLS, EXPECTED, genes, random_matrix, write_anndata
from tests.support import DATA, assert_same

A, X = CELLS / "a_plain.h5ad", EXPECTED["a_plain.h5ad:X"]


def version_of(path):
    with h5py.File(path) as file:
        return file.attrs["batchwell_format"]


@pytest.mark.parametrize("columns", ["all", "shared"])
def test_shuffled_splits_of_unlike_files_reopen(tmp_path, columns):
    rng = np.random.default_rng(0)
    write_anndata(tmp_path / "part0", random_matrix(rng, 200, 9), "gzip", genes(range(9)))
    write_anndata(tmp_path / "part1", random_matrix(rng, 50, 7, "i2"), "chunked", genes(range(10, 3, -1)))
    write_anndata(tmp_path / "part2", random_matrix(rng, 30, 9).toarray())
    data, rows = bw.open(tmp_path / "*.h5ad", columns=columns), rng.permutation(280)
    splits = {"train": data.subset(rows[:200]), "val": data.subset(np.sort(rows[200:])), "test": data.subset([])}
    bw.write(tmp_path / "packed.h5", splits, compression="gzip")
    for name, split in splits.items():
        packed = bw.open(tmp_path / "packed.h5", split=name)
        assert packed.fields == split.fields
        assert_same(packed[:], split[:])
    with h5py.File(tmp_path / "packed.h5") as file:
        group = file["_batchwell/X"]
        arrays = tuple(group[name][()] for name in ("data", "indices", "indptr"))
        assert (group["data"].chunks, group.attrs["encoding-type"]) == (None, "csr_matrix")
        assert_same(
            scipy.sparse.csr_array(arrays, tuple(group.attrs["shape"])).toarray()[:200], splits["train"][:]["X"]
        )


def test_only_a_sparse_field_needs_version_3(tmp_path):
    for data, version in ((bw.open(A), 3), (bw.open(CELLS / "dense.h5ad"), 1), (bw.open(A, sparse=True), 1)):
        bw.write(path := tmp_path / "packed.h5", data, overwrite=True)
        assert (version_of(path), bw.open(path).fields) == (version, data.fields)
        assert_same(bw.open(path)[:], data[:])


def test_a_file_of_version_3_opens_with_the_right_values():
    """It was written from `X` and `cell_type` of a_plain.h5ad, with the first 15 rows for training."""
    path = DATA / "released/packed_version3.h5"
    assert version_of(path) == 3
    assert bw.open(path).fields["X"] == bw.Field(np.dtype("f4"), (12,), "c", columns=tuple(genes(range(12))))
    assert_same(bw.open(path, split="train")[:]["X"], X[:15])
    assert_same(bw.open(path, split="test", columns=["G7", "G2"])[:]["X"], X[15:, [7, 2]])
    assert_same(bw.open(path, split="train", sparse=True)[1]["X_columns"], np.flatnonzero(X[1]))


@pytest.mark.parametrize("part", ["data", "indptr", "shape"])
def test_a_damaged_matrix_is_refused(tmp_path, part):
    bw.write(path := tmp_path / "packed.h5", bw.open(A))
    with h5py.File(path, "a") as file:
        group = file["_batchwell/X"]
        if part == "shape":
            group.attrs["shape"] = (20, 11)
        elif part == "indptr":
            group["indptr"][5] = 1000
        else:
            del group[part]
    with pytest.raises(bw.DataError, match=r"packed\.h5.*damaged"):
        bw.open(path)
