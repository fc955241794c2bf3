"""Columns and categories are chosen and joined by name, and never by position without a word."""

import shutil

import numpy as np
import pandas as pd
import pytest
import scipy.sparse

import batchwell as bw
from tests.formats.sparse.support import CELLS, EXPECTED, delivered, genes, random_matrix, write_anndata
from tests.support import assert_same, refused

A, B = CELLS / "a_plain.h5ad", CELLS / "b_gzip_other_genes.h5ad"
DENSE, REVERSED = CELLS / "dense.h5ad", CELLS / "dense_genes_reversed.h5ad"
X = EXPECTED["a_plain.h5ad:X"]


def as_anndata_joins(data, join):
    names = EXPECTED[f"a+b {join}:var_names"].tolist()
    assert sorted(data.fields["X"].columns) == sorted(names)
    assert_same(data[:]["X"], EXPECTED[f"a+b {join}:X"][:, list(map(names.index, data.fields["X"].columns))])


def test_files_whose_genes_differ_are_refused_with_both_joins():
    shared, every = refused([A, B], r"(?s)b_gzip.*other columns than in .*a_plain.*the 9 that.*all 13")
    as_anndata_joins(shared, "inner")
    as_anndata_joins(every, "outer")
    assert shared.fields["X"].columns == tuple(genes(range(3, 12)))
    assert every.fields["X"].columns == tuple(genes([*range(12), 20]))
    names = np.array([*every.fields["obs/cell_type"].classes, ""])
    assert names.tolist() == ["B", "NK", "T", "Mono", ""]
    assert names[every[:]["obs/cell_type"]].tolist() == [
        *EXPECTED[f"{A.name}:cell_type"],
        *EXPECTED[f"{B.name}:cell_type"],
    ]


def test_the_same_genes_in_another_order_are_matched_by_name(tmp_path):
    turned = scipy.sparse.csr_array(X[:, ::-1])
    paths = [shutil.copy(path, tmp_path) for path in (A, REVERSED, DENSE)]
    paths.insert(2, write_anndata(tmp_path / "c", turned, "gzip", genes(range(12))[::-1]))
    parts = [bw.open(path, fields=["X"]) for path in paths]
    assert_same(bw.open(paths, fields=["X"])[:]["X"], np.tile(X, (4, 1)))
    assert_same(bw.concat([parts[0], bw.concat(parts[1:]).subset(slice(5, None))])[20:]["X"], np.tile(X, (3, 1))[5:])
    mixed = bw.mix({str(number): part.with_index() for number, part in enumerate(parts)})
    for batch in bw.Loader(mixed, 16):
        assert_same(batch["X"], X[batch["index"]])


def test_datasets_that_cannot_be_matched_do_not_join():
    first, other = bw.open(A, fields=["X"]), bw.open(B, fields=["X"])
    for join in (bw.concat, lambda parts: bw.mix(dict(zip("ab", parts, strict=True)))):
        with pytest.raises(bw.DataError, match=r"of which they share 9\. Give both the same list"):
            join([first, other])
        with pytest.raises(bw.DataError, match=r"no names.*along=0"):
            join([first, bw.from_arrays({"X": X})])
        with pytest.raises(bw.DataError, match="another order"):
            join([bw.open(path, fields=["X"], sparse=True) for path in (A, REVERSED)])
    assert len(bw.concat([bw.open(A, fields=["X"], along=0), bw.from_arrays({"X": X})])) == 40


@pytest.mark.parametrize("path", [A, DENSE])
@pytest.mark.parametrize("columns", [["G7", "G2"], pd.Index(["G7", "G2"]), [7, 2], np.array([7, 2]), ["7", "2"]])
def test_columns_come_in_the_order_that_is_asked(path, columns):
    data = bw.open(path, columns=columns)
    assert data.fields["X"].columns == ("G7", "G2")
    assert_same(data[:]["X"], X[:, [7, 2]])


def test_a_mask_and_a_mapping_of_fields():
    fields = {"x": "X", "counts": "layers/counts", "pca": "obsm/X_pca"}
    data = bw.open(A, fields=fields, columns={"X": np.arange(12) % 2 == 0, "pca": [2]})
    assert [field.shape for field in data.fields.values()] == [(6,), (12,), (1,)]
    assert_same(data[:]["x"], X[:, ::2])
    assert_same(data[:]["pca"], bw.open(A, fields=fields)[:]["pca"][:, 2:])
    assert [field.shape for field in bw.open(A, fields=fields, columns=["G1"]).fields.values()] == [(1,), (1,), (3,)]


def test_dense_files_give_entries_too():
    sparse, dense = (bw.open(path, fields=["X"], columns=genes(range(5)), sparse=True) for path in (A, DENSE))
    assert_same(dense[:], sparse[:])


@pytest.mark.parametrize(
    ("arguments", "kind", "message"),
    [
        ({"columns": ["G1", "G99"], "missing": "fill"}, bw.DataError, "Unknown column of 'X': 'G99'"),
        ({"columns": [11]}, bw.DataError, "b_gzip.* has 10 columns, which count from 0, so it lacks 11"),
        ({"columns": [0]}, bw.DataError, "other columns than in"),
        ({"columns": ["G4", "G4"]}, ValueError, "'G4' more than once"),
        ({"columns": ["G4", 4]}, ValueError, "all by name or all by number"),
        ({"columns": []}, ValueError, "one or more"),
        ({"columns": [True, False]}, ValueError, "marks 2 columns, but there are 12"),
        ({"columns": {"G4", "G5"}}, TypeError, "must be a list"),
        ({"columns": {"Y": "all"}}, ValueError, "Unknown field with columns"),
        ({"columns": "all", "fields": ["n_genes"]}, ValueError, "no field is sparse"),
        ({"sparse": True, "fields": ["n_genes"]}, ValueError, "no field is sparse"),
        ({"sparse": True, "columns": "all", "fields": {"x": "X", "x_columns": "n_genes"}}, ValueError, "Rename it"),
    ],
)
def test_a_bad_choice_is_named(arguments, kind, message):
    with pytest.raises(kind, match=message):
        bw.open([A, B], **arguments)


def test_a_gene_that_one_file_lacks_is_zeros_only_on_request():
    (data,) = refused([A, B], r"b_gzip.* lacks the columns 'G0'", columns=["G0", "G5"])
    assert_same(data[:]["X"][:, 0], np.append(X[:, 0], np.zeros(20, "f4")))


def test_a_repeated_name_is_an_error_only_where_it_must_be_matched(tmp_path):
    matrix = scipy.sparse.csr_array(np.float32([[1, 2, 3]]))
    first, other = (write_anndata(tmp_path / names, matrix, names=list(names)) for names in ("aab", "baa"))
    assert bw.open([first, first]).fields["X"].columns == ("a", "a", "b")
    assert bw.open([first, other], columns=["b"])[:]["X"].tolist() == [[3], [1]]
    for columns in (None, "all", ["a"]):
        with pytest.raises(bw.DataError, match="several columns are called 'a'"):
            bw.open([first, other], columns=columns)


def test_matrices_without_names_must_be_equally_wide(tmp_path):
    for width in (4, 5):
        scipy.sparse.save_npz(tmp_path / f"part{width}.npz", scipy.sparse.csr_array(X[:, :width]))
    with pytest.raises(bw.DataError, match="has 5 columns, but 4 in"):
        bw.open(tmp_path / "*.npz")
    with pytest.raises(bw.DataError, match="have no names"):
        bw.open(tmp_path / "*.npz", columns=["G1"])
    assert_same(bw.open(tmp_path / "*.npz", columns=[3, 1])[:]["data"], np.tile(X[:, [3, 1]], (2, 1)))


def test_types_are_settled_over_the_files(tmp_path):
    matrices = [random_matrix(np.random.default_rng(0), 9, 5, dtype) for dtype in ("i8", "f4", "f4")]
    containers = ("gzip", "gzip", "chunked")
    paths = [write_anndata(tmp_path / f"p{at}", matrices[at], containers[at]) for at in range(3)]
    expected = scipy.sparse.vstack(matrices).toarray()
    assert_same(delivered(bw.Loader(bw.open(paths).with_index(), 4, shuffle=True)), expected)
    matrices[0].data[0] = (1 << 60) + 1
    write_anndata(tmp_path / "p0", matrices[0], "gzip")
    with pytest.raises(bw.DataError, match=r"p0\.h5ad, /X, row \d: 1152921504606846977 would be rounded"):
        bw.open(paths)[:]


def test_splits_have_the_columns_of_training(tmp_path):
    write_anndata(tmp_path / "train", scipy.sparse.csr_array(X), names=genes(range(12)))
    val = write_anndata(tmp_path / "val", scipy.sparse.csr_array(X[:, ::-1]), names=genes(range(12))[::-1])
    for data in (bw.open(val), bw.open(val, columns="all"), bw.open(tmp_path, split="val")):
        assert_same(data[:]["X"], X)
    assert bw.open(val, sparse=True).fields["X_columns"].columns == tuple(genes(range(12)))
    write_anndata(tmp_path / "val", scipy.sparse.csr_array(X[:, 2:]), names=genes(range(2, 12)))
    with pytest.raises(bw.DataError, match=r"other columns than in .*train"):
        bw.open(val, columns="shared")
    assert_same(bw.open(tmp_path, split="train", columns="shared")[:]["X"], X[:, 2:])


def test_many_files_join_their_categories_and_share_their_names(tmp_path):
    rng, types = np.random.default_rng(0), []
    for number in range(70):
        types.append(rng.choice(["", "B", "T", "NK", "DC"], 3).tolist() if number else [""] * 3)
        write_anndata(tmp_path / f"p{number}", scipy.sparse.csr_array(X[1:4] * number), types=types[-1])
    # The second time, the files' descriptions are remembered.
    for data in [bw.open(tmp_path) for _ in range(2)]:
        rows = rng.permutation(210)
        assert_same(np.array([*data.fields["obs/type"].classes, ""])[data[rows]["obs/type"]], np.ravel(types)[rows])
        assert_same(data[rows]["X"], np.concatenate([X[1:4] * number for number in range(70)])[rows])
        assert data.fields["X"].columns is bw.open(A).fields["X"].columns


def test_classes_join_text_with_a_categorical(tmp_path):
    matrix = scipy.sparse.csr_array(X[:2])
    text = write_anndata(tmp_path / "a", matrix, changes={"obs/type": np.array(["T", "B"], "S")})
    paths = [text, write_anndata(tmp_path / "b", matrix, types=["T", "T"])]
    with pytest.raises(bw.DataError, match="same classes="):
        bw.open(paths)
    assert bw.open(paths, classes={"obs/type": ["T", "B"]})[:]["obs/type"].tolist() == [0, 1, 0, 0]


def test_a_code_without_a_category_names_its_file_and_row(tmp_path):
    matrix, changes = scipy.sparse.csr_array(X[:2]), {"obs/type/codes": np.int8([0, 1])}
    good = write_anndata(tmp_path / "a", matrix, types=["B", "T"])
    bad = write_anndata(tmp_path / "b", matrix, types=["T", "T"], changes=changes)
    for paths in ([bad], [good, bad]):
        with pytest.raises(bw.DataError, match=r"b\.h5ad, /obs/type/codes, row 1: the code 1 has no name"):
            bw.open(paths)[:]


def test_a_saved_state_knows_its_columns():
    state = bw.Loader(bw.open(A, columns=[1, 2]), 4, seed=0).state_dict()
    bw.Loader(bw.open(A, columns=["G1", "G2"]), 4, seed=0).load_state_dict(state)
    with pytest.raises(ValueError, match="data"):
        bw.Loader(bw.open(A, columns=[2, 1]), 4, seed=0).load_state_dict(state)
