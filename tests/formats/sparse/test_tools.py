"""Statistics, caches, recipes, URLs and the command line on sparse fields."""

import json
import shutil

import numpy as np
import pytest

import batchwell as bw
from batchwell import transforms as T
from tests.formats.sparse.support import CELLS, EXPECTED, delivered, random_matrix, write_anndata
from tests.remote.conftest import root, server  # noqa: F401
from tests.support import assert_same

NAMES = ["a_plain.h5ad", "b_gzip_other_genes.h5ad"]


@pytest.mark.parametrize("name", NAMES)
def test_statistics_and_normalising_go_by_column(name):
    data, logarithms = bw.open(CELLS / name).with_index(), np.log1p(EXPECTED[f"{name}:X"])
    mean, std = data.mean_std("X", transforms=T.Log1p())
    np.testing.assert_allclose([mean, std], [logarithms.mean(axis=0), logarithms.std(axis=0)], rtol=1e-5)
    loader = bw.Loader(data, 8, shuffle=True, transforms={"X": [T.Log1p(), T.Normalize(mean, std)]})
    np.testing.assert_allclose(delivered(loader), (logarithms - mean) / std, atol=1e-5)


@pytest.mark.parametrize("on_disk", [False, True])
def test_a_cache_keeps_the_names_and_knows_its_columns(tmp_path, on_disk):
    for columns in (["G5", "G4"], ["G4", "G5"]):
        data = bw.open(CELLS / NAMES[1], columns=columns)
        cached = data.cache(tmp_path if on_disk else None)
        assert cached.fields == data.fields
        assert_same(cached[:], data[:])


@pytest.mark.parametrize("columns", ["shared", "[G5, G4]", "{x: [G5, G4]}"])
def test_a_recipe_names_the_columns(tmp_path, columns):
    for name in NAMES:
        shutil.copy(CELLS / name, tmp_path)
    data = f"data: {{source: '*.h5ad', fields: {{x: layers/counts}}, columns: {columns}}}"
    train = "train: {batch_size: 64, shuffle: false, transforms: {x: [{Log1p: {total: 10}}]}}"
    (tmp_path / "recipe.yaml").write_text(f"{data}\n{train}")
    (batch,) = bw.Recipe.load(tmp_path / "recipe.yaml").loader("train")
    chosen = "shared" if columns == "shared" else ["G5", "G4"]
    counts = bw.open(tmp_path / "*.h5ad", fields=["counts"], columns=chosen)[:]["counts"]
    expected = np.log1p(10 * counts / np.maximum(counts.sum(axis=1, keepdims=True), 1))
    np.testing.assert_allclose(batch["x"] if isinstance(batch, dict) else batch, expected, rtol=1e-6)


def test_info_check_and_preview(batchwell, tmp_path):
    matrix = random_matrix(np.random.default_rng(0), 60, 40)
    path = write_anndata(tmp_path / "a", matrix, "gzip", chunk=64)
    report = json.loads(batchwell("info", path, "--columns", "G3,G1", "--json").out)
    field = report["fields"]["X"]
    assert (field["shape"], field["storage"]["layout"], field["storage"]["filters"]) == ([2], "sparse", ["gzip"])
    assert "batchwell pack" in report["pack"]
    assert "--columns shared" in batchwell("info", *(CELLS / name for name in NAMES)).out
    batchwell("preview", path, "-o", "sheet.png")
    assert (tmp_path / "sheet.png").stat().st_size
    batchwell("check", path, "--sparse")
    matrix.indices[matrix.indptr[np.diff(matrix.indptr).argmax()]] = 40
    report = json.loads(batchwell("check", write_anndata(tmp_path / "b", matrix, "gzip"), "--json", status=1).out)
    assert [problem["rows"] for problem in report["unreadable"]] == [[np.diff(matrix.indptr).argmax()]]


@pytest.mark.parametrize("container", ["chunked", "gzip", "zarr3"])
def test_rows_at_a_url_are_fetched_about_once(root, server, container):  # noqa: F811
    matrix = random_matrix(np.random.default_rng(0), 300, 500, mean=100)
    path = write_anndata(root / "a", matrix, container, chunk=4000)
    loader = bw.Loader(bw.open(f"s3://b/{path.name}", fields=["X"]).with_index(), 16, shuffle=True, seed=0)
    for _ in range(2):
        assert_same(delivered(loader), matrix.toarray())
    assert loader.stats()["bytes_read"] < 1.5 * 8 * matrix.nnz


def test_worker_processes_give_the_same_rows():
    data = bw.open([CELLS / name for name in NAMES], columns="all").with_index()
    with bw.Loader(
        data, 8, shuffle=True, num_workers=1, processes=True, transforms={"X": T.PerSample(np.sqrt)}
    ) as loader:
        assert_same(delivered(loader), np.sqrt(data[:]["X"]))
