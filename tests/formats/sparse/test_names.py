"""Tests that genes are matched by name on the less usual ways to a matrix."""

import shutil

import h5py
import numpy as np
import pytest

import batchwell as bw
from batchwell import transforms as T
from tests.support import DATA, assert_same

DENSE, REVERSED = DATA / "cells/dense.h5ad", DATA / "cells/dense_genes_reversed.h5ad"


@pytest.mark.parametrize("verb", ["map", "cache"])
def test_a_function_does_not_make_other_genes_join_by_position(verb):
    def logged(path):
        return getattr(bw.open(path, fields=["X"]), verb)(transforms={"X": T.PerSample(np.log1p)})

    assert len(bw.concat([logged(DENSE), logged(DENSE)])) == 40
    with pytest.raises(bw.DataError, match="columns before the transforms"):
        bw.concat([logged(DENSE), logged(REVERSED)])


def test_anndata_within_a_file_has_its_own_genes(tmp_path):
    for number, source in enumerate([DENSE, REVERSED]):
        with h5py.File(source) as inner, h5py.File(tmp_path / f"{number}.h5mu", "w") as file:
            file.copy(inner["/"], "mod/rna")
    cells = bw.open(tmp_path / "*.h5mu", fields={"X": "mod/rna/X"})
    assert_same(cells.column("X"), bw.open([DENSE, REVERSED]).column("X"))


def test_a_pandas_mask_goes_by_its_index_and_one_name_is_a_list():
    marks = pytest.importorskip("pandas").Series([True, False, True], index=["G5", "G4", "G3"])
    assert bw.open(DENSE, columns=marks).fields["X"].columns == ("G5", "G3")
    assert bw.open(DENSE, columns="G5").fields["X"].columns == ("G5",)


def test_layers_stand_in_for_an_absent_x(tmp_path):
    with h5py.File(shutil.copy(DATA / "cells/a_plain.h5ad", tmp_path), "r+") as file:
        del file["X"]
    assert "layers/counts" in bw.open(tmp_path / "a_plain.h5ad").fields


def test_classes_make_labels_of_whole_numbers():
    counts = bw.open(DENSE).column("obs/n_genes")
    classes = sorted(set(counts.tolist()), reverse=True)
    labels = bw.open(DENSE, classes={"obs/n_genes": classes}).column("obs/n_genes")
    assert_same(np.array(classes)[labels], counts)
