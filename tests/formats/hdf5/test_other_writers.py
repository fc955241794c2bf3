"""What SciPy and pandas store cannot be read by rows, so it is named with a way round."""

import re

import h5py
import numpy as np
import pandas as pd
import pytest
import scipy.sparse

import batchwell as bw
from tests.formats.hdf5.layout_support import ramp, write
from tests.support import advice_in, following

pytestmark = pytest.mark.filterwarnings("ignore:serializing objects with pickle")

DENSE = np.array([[0, 1, 0, 2, 0, 0], [3, 0, 0, 0, 0, 4], [0, 0, 5, 6, 7, 0], [0, 8, 0, 0, 0, 0]], "f4")


def way_round(message):
    code = re.search("Use `(.*?)`", str(message))[1]
    return eval(code, {"bw": bw, "pd": pd})


def assert_named_sparse(path):
    with pytest.raises(bw.DataError, match="sparse matrix") as caught:
        bw.open(path)
    offered = advice_in(caught.value)
    assert not re.search("data|indices|indptr|/ir|/jc", str(offered))
    return following(caught.value, path) if offered else []


def parts(matrix, prefix, names=("data", "indices", "indptr")):
    return dict(zip((prefix + name for name in names), (matrix.data, matrix.indices, matrix.indptr), strict=True))


@pytest.mark.parametrize(
    ("arrays", "attributes"),
    [
        (parts(scipy.sparse.csr_matrix(DENSE), "X/"), {"encoding-type": "csr_matrix"}),
        (parts(scipy.sparse.csc_matrix(DENSE), "X/"), {"encoding-type": "csc_matrix", "shape": (4, 6)}),
        (parts(scipy.sparse.csc_matrix(DENSE), "X/"), {"h5sparse_format": "csc", "h5sparse_shape": (4, 6)}),
        (parts(scipy.sparse.csc_matrix(DENSE), "X/", ("data", "ir", "jc")), {"MATLAB_sparse": 4}),
    ],
    ids=["no shape", "csc", "h5sparse", "matlab"],
)
def test_a_sparse_matrix_in_hdf5(tmp_path, arrays, attributes):
    path = write(tmp_path / "a.h5", arrays | {"obs/label": ramp(4)})
    with h5py.File(path, "a") as file:
        file["X"].attrs.update(attributes)
    assert [len(data) for data in assert_named_sparse(path)] == [4]


@pytest.mark.parametrize("kind", ["csc", "coo", "bsr", "dia", "by hand"])
def test_a_sparse_matrix_in_npz(tmp_path, kind):
    if kind == "by hand":
        np.savez(tmp_path / "a.npz", **parts(scipy.sparse.csc_matrix(DENSE), "adj_"), adj_shape=(4, 6), y=ramp(4))
    else:
        scipy.sparse.save_npz(tmp_path / "a.npz", scipy.sparse.csr_matrix(DENSE).asformat(kind))
    assert_named_sparse(tmp_path / "a.npz")


FRAME = pd.DataFrame({"height": [1.5, 1.6, 1.7], "label": [0, 1, 0], "name": list("abc"), "kg": [5.0, 6.0, 7.0]})


def test_a_pandas_table(tmp_path):
    FRAME.to_hdf(tmp_path / "a.h5", key="df", format="table")
    with pytest.raises(bw.DataError, match="'/df' is a pandas store") as caught:
        bw.open(tmp_path / "a.h5")
    assert {name: list(column) for name, column in way_round(caught.value)[:].items()} == FRAME.to_dict("list")


@pytest.mark.parametrize("keys", [["df"], ["train", "test"], ["a", "b", "c"]])
def test_a_pandas_store_in_fixed_format(tmp_path, keys):
    for key in keys:
        FRAME.to_hdf(tmp_path / "a.h5", key=key)
    with pytest.raises(bw.DataError, match="pandas store") as caught:
        bw.open(tmp_path / "a.h5")
    assert way_round(caught.value)[:]["kg"].tolist() == [5, 6, 7]


def test_pandas_stores_with_numbered_keys(tmp_path):
    for key in ("day1", "day2"):
        FRAME.to_hdf(tmp_path / "a.h5", key=key, format="table")
    with pytest.raises(bw.DataError, match="'/day1' is a pandas store"):
        bw.open(tmp_path / "a.h5")


def test_a_pandas_table_with_its_own_columns_is_quiet(tmp_path):
    FRAME.to_hdf(tmp_path / "a.h5", key="df", format="table", data_columns=True)
    assert list(bw.open(tmp_path / "a.h5").fields) == ["index", *FRAME]
