"""One array from each of many groups."""

import io
import pickle

import h5py
import numpy as np
import pytest

import batchwell as bw
from batchwell import DataError
from tests.codecs.support import encode, noise
from tests.formats.hdf5.column_support import assert_reads, compact, overwrite, read
from tests.support import calls_of, column_behind


def records_of(source, **options):
    return column_behind(bw.open(source, records="*", fields=["x"], missing="fill", **options), "x")


def written(path, values, options=lambda row: {}, **file_options):
    with h5py.File(path, "w", **file_options) as file:
        for row, value in enumerate(values):
            file.create_dataset(f"{row}/x", data=value, **options(row))
    return records_of(path)


def pictures(count, ragged, dtype="u1"):
    shapes = [(5 + row % 4 * ragged, 7 + row % 3 * ragged, 3) for row in range(count)]
    rng = np.random.default_rng(0)
    return [rng.integers(0, 9, shape).astype(dtype) for shape in shapes]


STORAGES = {
    "contiguous": lambda row: {},
    "gzip": lambda row: {"compression": "gzip"},
    "tiles": lambda row: {"compression": "lzf", "shuffle": True, "fletcher32": True, "chunks": (2, 4, 1 + row % 3)},
    "mixed": lambda row: [{}, {"compression": "gzip"}, {"chunks": (3, 3, 3)}, {"compression": "lzf"}][row % 4],
}


@pytest.mark.parametrize("storage", STORAGES)
@pytest.mark.parametrize("ragged", [False, True])
@pytest.mark.parametrize(("dtype", "user_block"), [("u1", None), (">f4", 512)])
def test_records_are_read_without_h5py(tmp_path, monkeypatch, storage, ragged, dtype, user_block):
    values = pictures(13, ragged, dtype)
    column = written(tmp_path / "a.h5", values, STORAGES[storage], userblock_size=user_block)
    opened = [calls_of(monkeypatch, module, "open") for module in (h5py.h5o, h5py.h5d)]
    assert column.field.shape == ((None, None, 3) if ragged else (5, 7, 3))
    assert column.storage().fallback is None
    assert column.blocks(np.arange(13)) is None
    assert_reads(pickle.loads(pickle.dumps(column)), values if ragged else np.array(values))
    assert not any(opened)


@pytest.mark.parametrize("dtype", ["i8", ">i2", "?", "f2", "c16"])
def test_tiny_records_are_kept_in_the_index(tmp_path, dtype):
    values = (np.arange(9) % 4).astype(dtype)
    column = written(tmp_path / "a.h5", [values[row, ...] for row in range(9)])
    assert column.storage().in_memory
    assert_reads(column, values)


def test_empty_records(tmp_path):
    values = [np.arange(row % 3 * 4.0).reshape(-1, 4) for row in range(7)]
    assert_reads(written(tmp_path / "a.h5", values), values)


@pytest.mark.parametrize("convert", [str, lambda text: np.bytes_(text.encode())], ids=["variable", "fixed"])
def test_text(tmp_path, convert):
    texts = ["cat", "", "großer Hund", "x" * 5000]
    column = written(tmp_path / "a.h5", [convert(text) for text in texts])
    assert (column.field.dtype, column.field.shape, column.storage().fallback) == (np.dtype(str), (), None)
    assert_reads(column, texts)


def test_lists_of_text_of_any_length(tmp_path):
    texts = [["a", "bc"], [], ["def"]]
    column = written(tmp_path / "a.h5", [np.array(row, h5py.string_dtype()) for row in texts])
    assert column.field.shape == (None,)
    assert_reads(column, texts)


@pytest.mark.parametrize("convert", [np.void, lambda data: np.array(data, f"S{len(data)}")], ids=["opaque", "string"])
def test_files_stored_as_one_element(tmp_path, convert):
    files = [encode(noise(3 + row, 4, 3), "JPEG") + b"\0\0" for row in range(5)]
    written(tmp_path / "a.h5", [convert(data) for data in files])
    assert_reads(records_of(tmp_path / "a.h5", decode=False), [np.frombuffer(data, np.uint8) for data in files])


@pytest.mark.parametrize("user_block", [None, 512])
def test_odd_records_go_through_h5py(tmp_path, user_block):
    values = [np.arange(20 + row, dtype="<i4") for row in range(8)]
    with h5py.File(tmp_path / "other.h5", "w") as other:
        other["x"] = values[5]
    with h5py.File(tmp_path / "a.h5", "w", userblock_size=user_block) as file:
        file["0/x"] = values[0]
        file.create_dataset("1/x", data=values[1], dcpl=compact())
        file["2/x"] = values[2].astype(">i4")
        file.create_dataset("3/x", data=values[3], scaleoffset=0)
        file.create_dataset("4/x", (24,), "<i4", fillvalue=7)
        file["5/x"] = h5py.ExternalLink("other.h5", "x")
        file.create_dataset("6/x", (26,), "<i4", chunks=(13,))[:13] = 1
        file.create_dataset("7/x", data=values[7], external=[(tmp_path / "raw", 0, 1000)])
    values[4][:], values[6][:13], values[6][13:] = 7, 1, 0
    column = records_of(tmp_path / "a.h5")
    assert "'/1/x'" in column.storage().fallback
    assert_reads(column, values)


def test_odd_records_of_text(tmp_path):
    texts = ["one", "two", "three"]
    options = [{}, {"dcpl": compact()}, {}]
    assert_reads(written(tmp_path / "a.h5", [[text] for text in texts], options.__getitem__), [[t] for t in texts])


def test_first_record_in_another_file(tmp_path):
    values = pictures(2, False)
    written(tmp_path / "other.h5", values)
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file["0"], file["1/x"] = h5py.ExternalLink("other.h5", "0"), values[1]
    assert_reads(records_of(tmp_path / "a.h5"), np.array(values))


def test_records_in_memory():
    values = pictures(4, True)
    with h5py.File(io.BytesIO(), "w") as file:
        for row, value in enumerate(values):
            file[f"{row}/x"] = value
        assert_reads(records_of(file), values)


def test_compound_records(tmp_path):
    values = [np.array([(row, b"ab", 0.5)] * (row + 1), ">i2,S3,<f8") for row in range(4)]
    assert_reads(written(tmp_path / "a.h5", values), values)


@pytest.mark.parametrize("other", [np.zeros(3, "f4"), np.zeros((3, 1), "i4"), ["a"], h5py.Empty("i4")])
def test_records_that_disagree_are_named(tmp_path, other):
    with pytest.raises(DataError, match="'/2/x'"):
        written(tmp_path / "a.h5", [np.zeros(3, "i4"), np.zeros(4, "i4"), other])


def test_references_are_refused(tmp_path):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file["0/x"] = np.array([h5py.Reference()], h5py.ref_dtype)
    with pytest.raises(DataError, match="references"):
        bw.open(tmp_path / "a.h5", records="*")


def test_a_damaged_record_is_named_and_spares_the_others(tmp_path):
    path, values = tmp_path / "a.h5", pictures(6, True)
    written(path, values, STORAGES["gzip"])
    with h5py.File(path) as file:
        offset = file["4/x"].id.get_chunk_info(0).byte_offset
    overwrite(path, offset + 9, b"\xff\xff\xff")
    column = records_of(path)
    assert_reads(column, values, [5, 0, 3])
    with pytest.raises(DataError, match=r"a\.h5, /4/x \(row 4\).*damaged"):
        read(column)
