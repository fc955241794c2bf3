"""Rows equal SciPy's in every container and type, through views and loaders, and bad ones are named."""

import pickle
import tracemalloc

import h5py
import numpy as np
import pytest
import scipy.sparse

import batchwell as bw
from batchwell.dataset import csr
from tests.formats.sparse.support import CONTAINERS, delivered, genes, random_matrix, write_anndata
from tests.support import assert_same, refused


@pytest.mark.parametrize("seed", range(2 * len(CONTAINERS)))
def test_random_files_columns_and_rows_equal_scipys(tmp_path, monkeypatch, seed):
    rng, paths, dense = np.random.default_rng(seed), [], []
    monkeypatch.setattr(csr, "_PIECE_ENTRIES", int(rng.choice([1, 1 << 20])))
    for number in range(rng.integers(1, 4)):
        stored = rng.permutation(30)[: rng.integers(20, 30)]
        shape, mean = (rng.integers(1, 40), len(stored)), rng.choice([3, 300])
        matrix = random_matrix(rng, *shape, index_type=rng.choice(["i4", "i8"]), mean=mean)
        container = CONTAINERS[seed] if seed < len(CONTAINERS) else str(rng.choice(CONTAINERS))
        chunk = int(mean * rng.integers(2, 9) + rng.integers(3))
        paths.append(write_anndata(tmp_path / f"part{number}", matrix, container, genes(stored), chunk=chunk))
        dense.append(np.zeros((shape[0], 30), "f4"))
        dense[-1][:, stored] = matrix.toarray()
    every = [int(name[1:]) for name in bw.open(paths, columns="all").fields["X"].columns]
    chosen = rng.permutation(every)[: rng.integers(1, len(every))]
    expected = np.concatenate(dense)[:, chosen]
    data = pickle.loads(pickle.dumps(bw.open(paths, columns=genes(chosen), missing="fill")))
    rows = rng.integers(len(data), size=50)
    assert_same(data[rows]["X"], expected[rows])
    assert_same(delivered(bw.Loader(data.subset(rows).with_index(), 7, shuffle=True)), expected[rows])
    entries = bw.open(paths, columns=genes(chosen), missing="fill", sparse=True)[rows]
    for values, columns, row in zip(entries["X"], entries["X_columns"], expected[rows], strict=True):
        assert_same(np.bincount(columns, values, len(chosen)).astype("f4"), row)


@pytest.mark.parametrize("container", ["chunked", "gzip"])
@pytest.mark.parametrize("dtype", ["?", "u2", ">f4", "f2", "c8"])
def test_values_keep_their_type(tmp_path, container, dtype):
    matrix = random_matrix(np.random.default_rng(0), 20, 9, "f4")
    changes = {"X/data": matrix.data.astype(dtype), "X/indices": matrix.indices.astype(">u2")}
    data = bw.open(write_anndata(tmp_path / "a", matrix, container, changes=changes))
    assert_same(data[:]["X"], matrix.toarray().astype(np.dtype(dtype).newbyteorder("=")))


@pytest.mark.parametrize("container", ["contiguous", "gzip", "zarr3", "npz"])
@pytest.mark.parametrize("shape", [(5, 4), (0, 4)])
def test_a_matrix_with_no_entries(tmp_path, container, shape):
    matrix = scipy.sparse.csr_array(shape, dtype="f4")
    scipy.sparse.save_npz(path := tmp_path / "a.npz", matrix)
    data = bw.open(path if container == "npz" else write_anndata(tmp_path / "a", matrix, container))
    assert_same(next(iter(data[:].values())), np.zeros(shape, "f4"))
    assert sum(len(next(iter(batch.values()))) for batch in bw.Loader(data, 2, shuffle=True)) == shape[0]


def test_a_deflated_npz_of_many_pieces_and_a_wide_one(tmp_path):
    matrix = random_matrix(np.random.default_rng(0), 3000, 70_000, "f8", mean=450)
    scipy.sparse.save_npz(tmp_path / "a.npz", matrix)
    rows = [2999, 5, 1500, 5, *range(100, 140)]
    assert_same(bw.open(tmp_path / "a.npz")[rows]["data"], matrix[rows].toarray())


def test_entries_come_as_they_are_stored(tmp_path):
    matrix = random_matrix(np.random.default_rng(0), 30, 9)
    data = bw.open(write_anndata(tmp_path / "a", matrix, "gzip"), fields={"x": "X", "row": "row"}, sparse=True)
    assert list(data.fields) == ["x", "x_columns", "row"]
    assert data.fields["x_columns"] == bw.Field(np.dtype("i8"), (None,), columns=tuple(genes(range(9))))
    for batch in bw.Loader(data, batch_sampler=bw.samplers.Buckets("x", 24)):
        for values, columns, row in zip(*batch.values(), strict=True):
            stored = slice(*matrix.indptr[row : row + 2])
            assert_same([values, columns], [matrix.data[stored], matrix.indices[stored].astype("i8")])


def test_compressed_rows_are_cached_sparse_and_after_the_choice_of_columns(tmp_path):
    matrix = random_matrix(np.random.default_rng(0), 2000, 5000, mean=250)
    path = write_anndata(tmp_path / "a", matrix, "gzip", chunk=2000)
    # Dense rows would take 40 MB, and 4 MB. All the entries take 2.4 MB.
    for columns, memory in ((None, "4MiB"), (range(500), "1MiB")):
        loader = bw.Loader(bw.open(path, columns=columns).with_index(), 50, shuffle=True, memory=memory, seed=0)
        assert_same(delivered(loader), matrix.toarray()[:, : len(columns or range(5000))])
        decoded = loader.stats()["bytes_decoded"]
        list(loader)
        assert (loader.stats()["shuffle"], loader.stats()["bytes_decoded"]) == ("full", decoded)
    with pytest.warns(UserWarning, match=r"its 2\.7 MiB do not fit"):
        loader = bw.Loader(bw.open(path).with_index(), 50, shuffle=True, memory="1MiB", num_workers=0, seed=0)
    assert_same(delivered(loader), matrix.toarray())
    assert loader.stats()["shuffle"] == "blocks"
    assert loader.stats()["bytes_decoded"] < 1.3 * 8 * matrix.nnz


@pytest.mark.parametrize("container", ["chunked", "gzip"])
def test_more_rows_take_only_their_offsets(tmp_path, container):
    def held(rows):
        matrix = random_matrix(np.random.default_rng(0), rows, 100, mean=20)
        paths = [write_anndata(tmp_path / f"{rows}{name}", matrix, container, chunk=rows) for name in "ab"]
        tracemalloc.start()
        (data := bw.open(paths, fields=["X"]))[[0, rows + 1]]
        size = tracemalloc.get_traced_memory()[0]
        tracemalloc.stop()
        data.close()
        return size / 2

    held(100)
    assert held(50_000) - held(5_000) < 1.2 * 8 * 45_000


MATRIX = scipy.sparse.csr_array(np.arange(1, 25, dtype="f4").reshape(6, 4))


def changed(array, place, value):
    array = array.copy()
    array[place] = value
    return array


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"X/indptr": changed(MATRIX.indptr, 0, 1)}, "row 0: it starts at 1"),
        ({"X/indptr": changed(MATRIX.indptr, 3, 2)}, "row 2: it ends at 2, which is before its start"),
        ({"X/indptr": changed(MATRIX.indptr, 3, 99)}, "row 2: it ends at 99, which is past the 24 values"),
        ({"X/indptr": changed(MATRIX.indptr, 6, 23)}, "row 5: the last row ends at 23"),
        ({"X/indptr": MATRIX.indptr[:-1]}, "needs three flat arrays, with 7 offsets"),
        ({"X/indptr": MATRIX.indptr * 1.0}, "must hold whole numbers"),
        ({"X/indices": MATRIX.indices[:-1]}, "24 values, but 23 indices"),
        ({"X/indices": MATRIX.indices * 1.0}, "whole indices"),
        ({"X/data": MATRIX.data.astype("S4")}, "values of up to 64 bits"),
        ({"var/_index": np.array(list("abc"), "S")}, "has 4 columns, but '/var' names 3"),
    ],
)
def test_a_bad_matrix_is_refused_when_it_is_opened(tmp_path, changes, message):
    with pytest.raises(bw.DataError, match=rf"a\.h5ad.*{message}"):
        bw.open(write_anndata(tmp_path / "a", MATRIX, changes=changes))


@pytest.mark.parametrize("container", ["chunked", "gzip"])
@pytest.mark.parametrize("options", [{}, {"columns": ["G0"]}, {"sparse": True}])
@pytest.mark.parametrize("index", [-1, 4, 1 << 32])
def test_an_index_out_of_range_names_its_file_and_row(tmp_path, container, options, index):
    changes = {"X/indices": changed(MATRIX.indices.astype("i8"), 9, index)}
    paths = [write_anndata(tmp_path / "a", MATRIX), write_anndata(tmp_path / "b", MATRIX, container, changes=changes)]
    data = bw.open(paths, **options)
    with pytest.raises(bw.DataError, match=rf"b\.h5ad, /X, row 2: the column index {index} lies outside its 4"):
        data[::-1]
    assert len(data[9:]["X"]) == 3


def test_a_bad_row_is_replaced_under_max_errors(tmp_path):
    path = write_anndata(tmp_path / "a", MATRIX, "gzip", changes={"X/indices": changed(MATRIX.indices, 9, 4)})
    (batch,) = bw.Loader(bw.open(path), 6, max_errors=1)
    assert batch["valid"].tolist() == [True, True, False, True, True, True]
    assert_same(batch["X"], MATRIX.toarray()[batch["obs/row"]])


def test_a_matrix_in_hand_that_is_changed_later_is_still_checked():
    data = bw.from_arrays({"x": (matrix := MATRIX.copy())})
    matrix.indices[5], matrix.indptr[3] = 1000, 1000
    with pytest.raises(bw.DataError, match="'x', row 1: the column index 1000"):
        data[:]


def test_a_damaged_chunk_names_a_row_that_lies_in_it(tmp_path):
    path = write_anndata(tmp_path / "a", MATRIX, "gzip", chunk=8)
    with h5py.File(path, "a") as file:
        file["X/data"].id.write_direct_chunk((8,), b"not gzip")
    with pytest.raises(bw.DataError, match=r"/X, row 2: its entries cannot be read.*damaged"):
        bw.open(path)[:]


@pytest.mark.parametrize("array", ["data", "indices"])
def test_a_lost_chunk_is_an_error_unless_it_is_meant(tmp_path, array):
    path = write_anndata(tmp_path / "a", MATRIX, "zarr3", chunk=2)
    (path / f"X/{array}/c/4").unlink()
    with pytest.warns(bw.LayoutWarning, match="left out 1 of the 6"):
        filled, dropped = refused(path, "1 of the 6 rows.*row 2")
    assert_same(dropped[:]["X"], np.delete(MATRIX.toarray(), 2, 0))
    assert filled[2]["X"].tolist() == ([0, 0, 11, 12] if array == "data" else [19, 0, 11, 12])


def test_a_chunk_that_is_lost_beside_a_larger_array_is_found_when_it_is_read(tmp_path):
    path = write_anndata(tmp_path / "a", MATRIX, "zarr3", chunk=2, changes={"X/other": np.ones(40)})
    (path / "X/data/c/4").unlink()
    with pytest.raises(bw.DataError, match="row 2"):
        bw.open(path, fields=["X"])[:]


def test_offsets_that_lost_their_first_chunk_are_refused(tmp_path):
    path = write_anndata(tmp_path / "a", MATRIX, "zarr3", chunk=3)
    (path / "X/indptr/c/0").unlink()
    with pytest.raises(bw.DataError, match="row 2: the offsets up to it have no stored chunk"):
        bw.open(path)


def test_zarr_may_leave_out_indices_that_are_all_zero(tmp_path):
    matrix = scipy.sparse.csr_array(np.float32([[5, 0], [3, 0]]))
    path = write_anndata(tmp_path / "a", matrix, "zarr3")
    (path / "X/indices/c/0").unlink()
    assert_same(bw.open(path)[:]["X"], matrix.toarray())


@pytest.mark.parametrize("container", ["chunked", "gzip"])
def test_concatenated_entries_are_csr(tmp_path, container):
    matrix = random_matrix(np.random.default_rng(0), 30, 9)
    data = bw.open(write_anndata(tmp_path / "a", matrix, container), sparse=True)
    for batch in bw.Loader(data, 8, shuffle=True, transforms=bw.transforms.Concatenate(["X", "X_columns"])):
        joined = scipy.sparse.csr_array((batch["X"], batch["X_columns"], batch["X_ptr"]), (len(batch["obs/row"]), 9))
        assert_same(joined.toarray(), matrix.toarray()[batch["obs/row"]])
