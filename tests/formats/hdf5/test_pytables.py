"""Files that PyTables wrote give the values that it reads."""

import pickle

import numpy as np
import pytest

import batchwell as bw
from tests.formats.hdf5.layout_support import ramp
from tests.support import DATA, assert_same, refused

X = ramp(5, 2, 3)
FLAGS = np.array([True, False, False, True, False])


@pytest.mark.parametrize("library", ["zlib", "blosc", "blosc:zstd", "blosc2", "bzip2"])
def test_what_pytables_compresses_reads_back(tmp_path, library):
    tables = pytest.importorskip("tables")
    pytest.importorskip("hdf5plugin")
    x = np.arange(6000, dtype=np.int32).reshape(200, 30)
    with tables.open_file(tmp_path / "d.h5", "w") as file:
        file.create_carray("/", "x", obj=x, chunkshape=(16, 30), filters=tables.Filters(5, library))
    rows = np.random.default_rng(0).permutation(200)
    np.testing.assert_array_equal(bw.open(tmp_path / "d.h5")[rows]["x"], x[rows], strict=True)


@pytest.mark.filterwarnings("ignore:serializing objects with pickle")
def test_pytables_nodes_read_as_pytables_reads_them(path):
    tables = pytest.importorskip("tables")
    rows = np.array(list(zip(range(5), FLAGS, strict=True)), [("id", "i4"), ("ok", "?")])
    texts = ["é", "", "ab", "\U0001f600", "z"]
    with tables.open_file(path, "w") as file:
        file.create_array("/", "flag", FLAGS)
        file.create_earray("/", "grown", tables.Int32Atom(), (2, 0, 3)).append(X.transpose(1, 0, 2))
        file.create_table("/", "table", rows).cols.id.create_index()
        ragged = {
            "bits": (tables.BoolAtom(), [FLAGS[:count] for count in range(5)]),
            "bytes": (tables.VLStringAtom(), [text.encode() for text in texts]),
            "objects": (tables.ObjectAtom(), [{"row": row} for row in range(5)]),
            "unicode": (tables.VLUnicodeAtom(), texts),
        }
        for name, (atom, samples) in ragged.items():
            array = file.create_vlarray("/", name, atom)
            for sample in samples:
                array.append(sample)
    batch = pickle.loads(pickle.dumps(bw.open(path)))[:]
    assert [pickle.loads(data.tobytes()) for data in batch.pop("objects")] == ragged["objects"][1]
    expected = {"bits": ragged["bits"][1], "bytes": texts, "flag": FLAGS, "grown": X}
    assert_same(batch, expected | {"table/id": rows["id"], "table/ok": FLAGS, "unicode": texts})


def test_pytables_booleans_in_records_stay_booleans(path):
    tables = pytest.importorskip("tables")
    flags = np.array([np.roll(FLAGS, row) for row in range(3)])
    with tables.open_file(path, "w") as file:
        for row in range(3):
            file.create_array(f"/demo_{row}", "done", flags[row], createparents=True)
    assert_same(bw.open(path, records="*")[:], {"done": flags})


def test_a_recorded_pytables_file_needs_no_pytables():
    data = refused(DATA / "fuel" / "pytables_plain.h5")[1]
    assert set(data.fields) == {"X", "flag", "flat", "ragged", "table/a", "table/b", "y"}
    assert_same(data[:4]["flag"], FLAGS[:4])
