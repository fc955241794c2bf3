"""The files that anndata and SciPy wrote give their values, and so do the layouts of other writers."""

import re

import h5py
import numpy as np
import pytest
import scipy.sparse

import batchwell as bw
from tests.formats.sparse.support import CELLS, EXPECTED, genes, random_matrix, write_anndata
from tests.support import assert_same, refused, write_hdf5

ANNDATA = sorted(key.partition(":")[0] for key in EXPECTED if key.endswith(":obs_names") and "csc" not in key)
MATRIX = scipy.sparse.csr_array(np.float32([[0, 1, 0, 2], [3, 0, 0, 0], [0, 0, 0, 0]]))


def fixture(name):
    if "zarr" in name:
        pytest.importorskip("zarr")
    return CELLS / name


def parts(matrix, prefix):
    return {prefix + name: getattr(matrix, name) for name in ("data", "indices", "indptr")}


@pytest.mark.parametrize("name", ANNDATA)
def test_anndata_gives_its_matrix_and_the_columns_of_obs(name):
    data = bw.open(fixture(name))
    batch, matrix, labels = data[:], EXPECTED[f"{name}:X"], data.fields["obs/cell_type"]
    assert [field for field in batch if field != "obs/age"] == ["X", "obs/_index", "obs/cell_type", "obs/n_genes"]
    assert data.fields["X"] == bw.Field(
        matrix.dtype, matrix.shape[1:], "c", columns=tuple(EXPECTED[f"{name}:var_names"])
    )
    assert_same(batch["X"], matrix)
    assert_same(data[-2]["X"], matrix[-2])
    assert batch["obs/_index"] == EXPECTED[f"{name}:obs_names"].tolist()
    assert batch["obs/cell_type"].dtype == np.int64
    assert np.array([*labels.classes, ""])[batch["obs/cell_type"]].tolist() == EXPECTED[f"{name}:cell_type"].tolist()


@pytest.mark.parametrize("key", [key for key in EXPECTED if re.search(":(layers/.*|raw/X)$", key)])
def test_layers_and_raw_come_on_request(key):
    name, _, path = key.partition(":")
    data = bw.open(fixture(name), fields={"x": path, "same": f"/{path}", "type": "cell_type", "pca": "X_pca"})
    assert_same([data[:]["x"], data[:]["same"]], [EXPECTED[key]] * 2)
    assert data.fields["x"].columns == tuple(EXPECTED[f"{name}:{'raw/' * (path == 'raw/X')}var_names"])
    assert data.fields["type"].classes
    assert data.fields["pca"] == bw.Field(np.dtype("f8"), (3,))


def test_a_nullable_number_has_nan_and_a_graph_has_a_column_for_each_cell():
    name = "raw_nullable_obsp_lzf.h5ad"
    data = bw.open([CELLS / name] * 2, fields=["age", "connectivities", "obs/age/mask"])
    assert_same(data[:]["age"], np.tile(EXPECTED[f"{name}:age"], 2))
    assert_same(data[:]["obs/age/mask"], np.isnan(data[:]["age"]))
    assert data.fields["connectivities"].columns == tuple(EXPECTED[f"{name}:obs_names"])
    assert np.count_nonzero(data[:20]["connectivities"]) == 40


def test_nullable_text_and_an_index_of_it(tmp_path):
    path = write_anndata(tmp_path / "a", MATRIX)
    with h5py.File(path, "a") as file:
        del file["var/_index"]
        for group, texts in (("obs/note", list("abc")), ("var/_index", list("wxyz"))):
            file[f"{group}/values"], file[f"{group}/mask"] = texts, np.array(texts) == "b"
            file[group].attrs["encoding-type"] = "nullable-string-array"
    assert bw.open(path)[:]["obs/note"] == ["a", "", "c"]
    assert bw.open(path).fields["X"].columns == tuple("wxyz")


@pytest.mark.parametrize("name", ["csr.npz", "csr_stored.npz"])
def test_an_npz_of_scipy(name):
    assert_same(bw.open(CELLS / name)[:], {"data": EXPECTED[f"{name}:X"]})


def test_a_10x_file():
    data = bw.open(CELLS / "tenx_v3_by_h5py.h5")
    barcodes = EXPECTED["a_plain.h5ad:obs_names"].tolist()
    assert_same(data[:], {"X": EXPECTED["tenx_v3_by_h5py.h5:X"], "barcodes": barcodes})
    assert data.fields["X"].columns == tuple(genes(range(12)))
    assert list(bw.open(CELLS / "tenx_v3_by_h5py.h5", fields={"x": "X", "cell": "barcodes"}).fields) == ["x", "cell"]


def test_a_10x_file_of_version_2(tmp_path):
    arrays = {"hg19/shape": [4, 3], "hg19/barcodes": list("abc"), "hg19/genes": list("wxyz")}
    data = bw.open(write_hdf5(tmp_path / "a.h5", parts(MATRIX, "hg19/") | arrays | {"hg19/gene_names": list("WXYZ")}))
    assert_same(data[:], {"X": MATRIX.toarray(), "barcodes": list("abc")})
    assert data.fields["X"].columns == tuple("wxyz")


def test_anndata_before_version_0_7(tmp_path):
    obs = np.array([(b"a", 1), (b"b", 0), (b"c", 1)], [("index", "S1"), ("kind", "i1")])
    var = np.array([(name,) for name in "wxyz"], [("index", "S1")])
    path = write_hdf5(
        tmp_path / "a.h5ad", parts(MATRIX, "X/") | {"obs": obs, "var": var, "uns/kind_categories": ["B", "T"]}
    )
    with h5py.File(path, "a") as file:
        file["X"].attrs.update({"h5sparse_format": "csr", "h5sparse_shape": (3, 4)})
    data = bw.open(path)
    assert_same(data[:], {"X": MATRIX.toarray(), "obs/index": list("abc"), "obs/kind": obs["kind"]})
    assert (data.fields["X"].columns, data.fields["obs/kind"].classes) == (tuple("wxyz"), ("B", "T"))


@pytest.mark.parametrize("name", ["csc.npz", "coo.npz"])
def test_the_line_that_converts_an_npz_works(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for fields in (None, {"x": "data"}):
        with pytest.raises(bw.DataError, match=f"sparse matrix in the format {name[:3].upper()}") as caught:
            bw.open(CELLS / name, fields=fields)
    exec(re.search("`(.*?)`", str(caught.value))[1], {"scipy": scipy})
    assert_same(bw.open("csr.npz")[:]["data"], EXPECTED[f"{name}:X"])


def test_anndata_in_csc_is_refused_and_its_obs_offered():
    (obs,) = refused(CELLS / "csc.h5ad", r"format CSC.*a\.X = a\.X\.tocsr\(\)")
    assert list(obs.fields) == ["obs/_index", "obs/cell_type", "obs/n_genes"]


def test_matrices_beside_other_arrays_follow_the_rules_of_splits(tmp_path):
    arrays = {"train/y": np.arange(3), "test/y": np.arange(2), "train/x/shape": [3, 4], "test/x/shape": [2, 4]}
    path = write_hdf5(tmp_path / "a.h5", arrays | parts(MATRIX, "train/x/") | parts(MATRIX[:2], "test/x/"))
    assert_same(bw.open(path, split="test")[:], {"x": MATRIX[:2].toarray(), "y": np.arange(2)})


def test_a_square_matrix_that_does_not_name_its_format_is_refused(tmp_path):
    np.savez(tmp_path / "a.npz", **parts(MATRIX, "attr_"), attr_shape=(3, 4), y=np.arange(3))
    assert_same(bw.open(tmp_path / "a.npz")[:], {"attr": MATRIX.toarray(), "y": np.arange(3)})
    np.savez(tmp_path / "b.npz", **parts(MATRIX[:, :3], "adj_"), adj_shape=(3, 3), y=np.arange(3))
    (labels,) = refused(tmp_path / "b.npz", "'adj' is a sparse matrix whose")
    assert list(labels.fields) == ["y"]


def test_the_stored_arrays_and_the_table_of_genes_open_by_name():
    path = CELLS / "a_plain.h5ad"
    assert len(bw.open(path, fields=["/X/indptr"])) == 21
    assert_same(bw.open(path, fields=["highly_variable"])[:]["highly_variable"], np.arange(12) % 2 == 0)
    with pytest.raises(bw.DataError, match="the rows lie along 'obs'"):
        bw.open(path, fields=["X", "var/highly_variable"])
    with pytest.raises(ValueError, match=r"Did you mean 'layers/counts'"):
        bw.open(path, fields=["layer/count"])
    with pytest.raises(ValueError, match="rows lie along its first axis only"):
        bw.open(path, fields=["X"], axes={"X": "cn"})


def test_a_column_of_obs_names_the_splits(tmp_path):
    path = write_anndata(tmp_path / "a", MATRIX, types=["test", "val", "test"])
    with h5py.File(path, "a") as file:
        file.move("obs/type", "obs/split")
    assert_same(bw.open(path, fields=["X"], split="test")[:]["X"], MATRIX.toarray()[[0, 2]])


def test_a_column_of_obs_that_cannot_be_read_is_not_left_out(tmp_path):
    path = write_anndata(tmp_path / "a", MATRIX, changes={"obs/odd/part": np.arange(5)})
    (others,) = refused(path, "'/obs/odd' belongs to the samples")
    assert list(others.fields) == ["X", "obs/row"]


@pytest.mark.parametrize("kind", ["csr", "csc", "coo", "lil", "dia"])
def test_from_arrays_takes_any_matrix(kind):
    matrix = random_matrix(np.random.default_rng(0), 9, 6).asformat(kind)
    assert_same(bw.from_arrays({"x": matrix})[[8, 0, 3]]["x"], matrix.toarray()[[8, 0, 3]])
    assert_same(bw.from_arrays({"x": matrix}, axes={"x": "cn"})[:]["x"], matrix.toarray().T)
