import io
import pickle
import tracemalloc
import zipfile

import numpy as np
import pytest

import batchwell as bw
from batchwell.formats.columns import npy_arrays
from tests.formats.hdf5.layout_support import ramp
from tests.support import assert_same, column_behind, refused, run_python

X = ramp(7, 2, 3)
ROWS = [5, 0, 5, 6, 2]


def save(folder, container, array):
    if container == "npy":
        np.save(folder / "data.npy", array)
        return folder / "data.npy"
    getattr(np, container)(folder / "data.npz", data=array)
    return folder / "data.npz"


containers = pytest.mark.parametrize("container", ["npy", "savez", "savez_compressed"])


@containers
@pytest.mark.parametrize("order", "CF")
@pytest.mark.parametrize("dtype", ["u1", ">i4", ">f8", "f2", "?", "c8", "M8[s]"])
def test_any_type_and_order_equals_numpy(tmp_path, container, order, dtype):
    array = X.astype(dtype, order=order)
    batch = pickle.loads(pickle.dumps(bw.open(save(tmp_path, container, array))))[ROWS]
    assert_same(batch, {"data": array[ROWS].astype(array.dtype.newbyteorder("="))})
    assert batch["data"].flags.c_contiguous
    assert batch["data"].flags.writeable


@containers
@pytest.mark.parametrize("order", "CF")
@pytest.mark.parametrize(("piece", "call"), [(16, 0), (16, 4096), (100, 4096), (1 << 20, 0)])
def test_rows_lie_on_any_axis(tmp_path, monkeypatch, container, order, piece, call):
    monkeypatch.setattr(npy_arrays, "_PIECE_BYTES", piece)
    monkeypatch.setattr(npy_arrays, "_CALL_BYTES", call)
    for axes in ("nhw", "hnw", "hwn"):
        path = save(tmp_path, container, np.moveaxis(X, 0, axes.index("n")).copy(order))
        assert_same(bw.open(path, axes={"data": axes})[ROWS], {"data": X[ROWS]})


@containers
@pytest.mark.filterwarnings("ignore:Stored array in format")
def test_structured_arrays_and_strings(tmp_path, container):
    dtype = np.dtype([("n", ">i2", 2), ("名", ">U3"), ("in", [("b", "S2")])], align=True)
    path = save(tmp_path, container, np.array([((1, 2), "é", (b"\xff",)), ((3, 4), "", (b"ab",))], dtype))
    assert_same(bw.open(path)[[1, 0]], {"n": np.int16([[3, 4], [1, 2]]), "名": ["", "é"], "in/b": ["ab", "\udcff"]})
    assert bw.open(save(tmp_path, container, np.array([["a", "bc"]])))[:] == {"data": [["a", "bc"]]}


@containers
@pytest.mark.parametrize("shape", [(0, 3), (3, 0)])
def test_empty_arrays(tmp_path, container, shape):
    assert_same(bw.open(save(tmp_path, container, np.zeros(shape)))[:], {"data": np.zeros(shape)})


def test_an_archive_has_splits_and_ambiguities(tmp_path):
    np.savez(tmp_path / "a.npz", x_train=X, y_train=X[:, 0, 0], x_test=X[:2], y_test=X[:2, 0, 0], version=1)
    assert_same(bw.open(tmp_path / "a.npz", split="test")[:], {"x": X[:2], "y": X[:2, 0, 0]})
    np.savez(tmp_path / "b.npz", x=X, z=np.arange(5))
    assert [len(data) for data in refused(tmp_path / "b.npz")] == [7, 5, 1]


def test_files_join_and_zip(tmp_path):
    for name, array in {"x2": X[:3], "x10": X[3:], "y": X[:, 0, 0]}.items():
        np.save(tmp_path / name, array)
    x, y = bw.open(tmp_path / "x*.npy", fields={"x": "data"}), bw.open(tmp_path / "y.npy", fields={"y": "data"})
    assert_same(bw.zip(x, y)[:], {"x": X, "y": X[:, 0, 0]})


@containers
def test_pickles_are_refused(tmp_path, container):
    with pytest.raises(bw.DataError, match="pickle"):
        bw.open(save(tmp_path, container, np.array([{}, {}])))


def test_a_pickle_among_arrays_is_left_out_on_request(tmp_path):
    np.savez(tmp_path / "a.npz", x=X, notes=np.array([{}] * 7), settings={"a": 1})
    (data,) = refused(tmp_path / "a.npz", "pickle")
    assert_same(data[:], {"x": X})


@containers
def test_truncation_is_reported(tmp_path, container):
    path = save(tmp_path, container, X)
    path.write_bytes(path.read_bytes()[:-30])
    with pytest.raises(bw.DataError, match=r"truncated|archive cannot be read"):
        bw.open(path)


def test_a_compressed_array_is_one_block_read_in_little_memory(tmp_path):
    array = np.zeros((64, 1 << 19), "u1")
    array[:, 0] = range(64)
    data = bw.open(save(tmp_path, "savez_compressed", array))
    assert set(column_behind(data, "data").blocks(np.arange(64))) == {0}
    tracemalloc.start()
    try:
        assert data[[63, 1]]["data"][:, 0].tolist() == [63, 1]
        assert tracemalloc.get_traced_memory()[1] < array.nbytes // 4
    finally:
        tracemalloc.stop()


def test_a_compressed_arrays_checksum_is_verified(tmp_path):
    path = save(tmp_path, "savez_compressed", ramp(9000))
    content = bytearray(path.read_bytes())
    content[content.rindex(b"PK\x01\x02") + 16] ^= 1
    path.write_bytes(content)
    with pytest.raises(bw.DataError, match="CRC"):
        bw.open(path)[0]


def test_a_claim_of_huge_rows_is_refused_before_allocating(tmp_path):
    pytest.importorskip("resource")
    header = io.BytesIO()
    np.lib.format.write_array_header_1_0(header, {"descr": "|u1", "fortran_order": False, "shape": (1, 1 << 36)})
    with zipfile.ZipFile(tmp_path / "a.npz", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("x.npy", header.getvalue() + bytes(9000))
        archive.getinfo("x.npy").file_size = 1 << 37
    code = """
        import resource, sys, batchwell as bw
        resource.setrlimit(resource.RLIMIT_AS, (4 << 30, 4 << 30))
        try:
            bw.open(sys.argv[1])[0]
        except bw.DataError as error:
            print(error)
    """
    assert "limit" in run_python(code, tmp_path / "a.npz")
