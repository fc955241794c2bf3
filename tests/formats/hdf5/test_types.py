"""Every kind of element, on each way of reading it."""

import contextlib

import h5py
import numpy as np
import pytest
from h5py import h5t

import batchwell as bw
from batchwell.ext import ReadContext
from batchwell.formats.hdf5.element_columns import raw_bytes_column
from tests.formats.hdf5.column_support import (
    assert_reads,
    column_of,
    members_of,
    no_kernels,
    only_kernels,
    read,
    write,
)

TEXTS = [b"plain", b"", "größe ✓".encode(), b"\xff\xfe invalid", b"  spaces  "]


class Way:
    """How a test's array is stored and opened."""

    def __init__(self, name, path, files):
        self.path, self._name, self._files = path, name, files
        self.options = {"chunks": True, "compression": "gzip", "shuffle": True} if name == "chunked" else {}

    def create(self):
        return h5py.File(self.path, "w", userblock_size=512)

    def source(self):
        return self._files.enter_context(h5py.File(self.path, "r+")) if self._name == "h5py" else self.path

    def column(self):
        column = column_of(self.source())
        assert (column.storage().fallback is not None) == (self._name == "h5py")
        return column

    def column_of(self, data, **options):
        with self.create() as file:
            file.create_dataset("x", data=data, **options, **self.options)
        return self.column()

    def store(self, type_id, stored, shape):
        """Write bytes as they are, under a type that h5py has no dtype for."""
        with self.create() as file:
            array = h5py.h5d.create(file.id, b"x", type_id, h5py.h5s.create_simple(shape))
            array.write(h5py.h5s.ALL, h5py.h5s.ALL, stored, type_id)


@pytest.fixture(params=["contiguous", "chunked", "plain", "h5py"])
def way(request, tmp_path, monkeypatch):
    (no_kernels if request.param == "plain" else only_kernels)(monkeypatch)
    with contextlib.ExitStack() as files:
        yield Way(request.param, tmp_path / "a.h5", files)


@pytest.mark.parametrize("dtype", ["?", ">f2", ">u8", ">c16", "longdouble"])
def test_numbers(way, dtype):
    values = (np.arange(12).reshape(6, 2) % 5).astype(dtype)
    assert_reads(way.column_of(values), values)


def test_dates_that_h5py_stores_as_opaque(way):
    values = np.arange(5).astype("M8[s]")
    assert_reads(way.column_of(values.astype(h5py.opaque_dtype(values.dtype))), values)


@pytest.mark.parametrize(("labels", "classes"), [({"b": 1, "a": 2, "c": 0}, ("c", "b", "a")), ({"a": 1, "b": 2}, None)])
def test_enumerations_name_their_classes_if_they_count_from_zero(way, labels, classes):
    values = np.array([1, 2, 1], ">i2")
    column = way.column_of(values, dtype=h5py.enum_dtype(labels, ">i2"))
    assert column.field.classes == classes
    assert_reads(column, values)


def test_an_integer_that_does_not_fill_its_bytes_is_converted(way):
    packed = h5t.STD_I16LE.copy()
    packed.set_precision(12)
    packed.set_offset(4)
    way.store(packed, np.array([16, 32, -16], "<i2"), (3,))
    column = column_of(way.source())
    assert column.storage().fallback is not None
    assert_reads(column, np.array([1, 2, -1], "i2"))


def test_bitfields(way):
    values = np.array([1, 0, 258], ">u2")
    way.store(h5t.STD_B16BE, values, (3,))
    assert_reads(way.column(), values)


def test_opaque_elements_are_bytes(way):
    values, opaque = np.arange(12, dtype="u1").reshape(4, 3), h5t.create(h5t.OPAQUE, 3)
    opaque.set_tag(b"image/jpeg")
    way.store(opaque, values, (4,))
    assert_reads(way.column(), values)


@pytest.mark.parametrize("dtype", ["S16", h5py.string_dtype(), h5py.string_dtype("ascii")])
@pytest.mark.parametrize("shape", [(10,), (5, 2), (1, 2, 5)])
def test_text(way, dtype, shape):
    values = np.array(TEXTS * 2, dtype).reshape(shape)
    column = way.column_of(values)
    assert (column.field.dtype, column.field.shape) == (np.dtype(str), shape[1:])
    assert_reads(column, values)


@pytest.mark.parametrize("padding", [h5t.STR_NULLTERM, h5t.STR_NULLPAD, h5t.STR_SPACEPAD])
def test_padding_is_removed_as_h5py_does(way, padding):
    stored, text = np.array([b"ab\0cd", b"ab   ", b"abcde", b"a \0\0\0", b"     "]), h5t.C_S1.copy()
    text.set_size(5)
    text.set_strpad(padding)
    way.store(text, stored, (5,))
    with h5py.File(way.path) as file:
        expected = file["x"][()]
    column = way.column()
    assert_reads(column, expected)
    assert_reads(raw_bytes_column(column), stored.view("u1").reshape(5, 5))


def test_only_fixed_strings_have_raw_bytes(way):
    assert raw_bytes_column(way.column_of(["a", "b"])) is None


@pytest.mark.parametrize("dtype", ["u1", "<i2", ">i2", ">f8", "f2", "?", "<i2,<f4"])
def test_variable_length_arrays(way, dtype):
    values = [(np.arange(length) % 99).astype(dtype) for length in (2, 0, 5000, 1, 70_000, 3, 0)]
    with way.create() as file:
        array = file.create_dataset("x", (len(values),), h5py.vlen_dtype(np.dtype(dtype)), **way.options)
        for row in (4, 0, 5, 2, 3):
            array[row] = values[row]
    column = way.column()
    assert column.field.shape == (None,)
    assert column.row_bytes() > 10_000
    assert_reads(column, values)


def test_repeated_variable_length_rows_do_not_share_memory(way):
    ragged = np.array([np.arange(2), np.arange(3)], h5py.vlen_dtype("i8"))
    assert not np.shares_memory(*read(way.column_of(ragged), [1, 1]))


def test_several_variable_length_arrays_in_a_row(way):
    values = np.empty((3, 2), h5py.vlen_dtype("i4"))
    for row, place in np.ndindex(3, 2):
        values[row, place] = np.arange(row + place, dtype="i4")
    column = way.column_of(values)
    assert column.field.shape == (2, None)
    assert_reads(column, values)


def test_many_strings_across_heap_collections(way):
    texts = [f"{row} " * (row % 40) for row in range(3000)]
    assert_reads(way.column_of(texts), texts)


@pytest.mark.parametrize("fill", [None, ""])
def test_unwritten_strings(way, fill):
    with way.create() as file:
        file.create_dataset("x", (6,), h5py.string_dtype(), chunks=(2,), fillvalue=fill)[2] = "two"
    assert_reads(column_of(way.source()), ["", "", "two", "", "", ""])


def test_unwritten_strings_with_a_fill_value_are_left_to_h5py(tmp_path):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file.create_dataset("x", (6,), h5py.string_dtype(), chunks=(2,), fillvalue="none")[2] = "two"
    column = column_of(tmp_path / "a.h5")
    assert "fill value" in column.storage().fallback
    assert read(column, [2, 3]) == ["two", "none"]


@pytest.mark.parametrize("sizes", [(4, 4), (8, 4), (4, 8)])
def test_files_with_narrow_addresses(tmp_path, monkeypatch, sizes):
    only_kernels(monkeypatch)
    creation = h5py.h5p.create(h5py.h5p.FILE_CREATE)
    creation.set_sizes(*sizes)
    with h5py.File(h5py.h5f.create(bytes(tmp_path / "a.h5"), fcpl=creation)) as file:
        file["x"] = TEXTS
    column = column_of(tmp_path / "a.h5")
    assert column.storage().fallback is None
    assert_reads(column, TEXTS)


def test_large_items_under_a_filter_are_read_alone(tmp_path):
    files = np.array([np.zeros(9000 + row, "u1") for row in range(20)], h5py.vlen_dtype("u1"))
    assert column_of(write(tmp_path / "a.h5", files, compression="gzip")).blocks(np.arange(20)) is None
    assert column_of(write(tmp_path / "b.h5", ["a"] * 20, compression="gzip")).blocks(np.arange(20)) is not None


def table():
    point = np.dtype([("x", ">f4"), ("note", h5py.string_dtype())], align=True)
    dtype = [("name", h5py.string_dtype()), ("id", ">i2"), ("at", point), ("code", "S3"), ("box", "<f8", (2, 2))]
    rows = [(TEXTS[row], row, (row / 2, "n" * row), b"c%d" % row, np.eye(2) * row) for row in range(5)]
    return np.array(rows, np.dtype(dtype, align=True))


def test_members_of_a_compound_share_one_read(way):
    values = table()
    with way.create() as file:
        file.create_dataset("x", data=values, **way.options)
    source = way.source()
    members = members_of(source)
    assert list(members) == ["name", "id", "at/x", "at/note", "code", "box"]
    assert len({column.fingerprint() for column in members.values()}) == len(members)
    assert (members["id"].storage().fallback is None) == (source is way.path)
    for name, column in members.items():
        assert_reads(column, values["at"][name[3:]] if "/" in name else values[name])
    context = ReadContext()
    read(members["id"], [3, 1], context)
    once = context.bytes_read
    read(members["box"], [3, 1], context)
    assert context.bytes_read == once > 0
    assert_reads(column_of(source), values)


def test_references_are_refused_and_the_members_beside_them_are_read(tmp_path):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file.create_dataset("refs", data=[file.ref], dtype=h5py.ref_dtype)
        file["x"] = np.array([(7, file.ref, "a")], [("n", "i4"), ("to", h5py.ref_dtype), ("s", h5py.string_dtype())])
        file["scalar"] = 1
    for name in ("refs", "x", "scalar"):
        with pytest.raises(bw.DataError, match=rf"a\.h5.*/{name}\b.*fields"):
            (members_of if name == "scalar" else column_of)(tmp_path / "a.h5", name)
    members = members_of(tmp_path / "a.h5")
    assert {name: list(read(column)) for name, column in members.items()} == {"n": [7], "s": ["a"]}


def test_variable_length_arrays_of_array_types(tmp_path):
    tables = pytest.importorskip("tables")
    values = [np.arange(6, dtype="i4").reshape(3, 2), np.empty((0, 2), "i4"), np.ones((1, 2), "i4")]
    with tables.open_file(tmp_path / "a.h5", "w") as file:
        pairs = file.create_vlarray("/", "x", tables.Int32Atom(shape=(2,)))
        words = file.create_vlarray("/", "words", tables.StringAtom(3))
        for value in values:
            pairs.append(value)
            words.append([b"ab"] * len(value))
    assert column_of(tmp_path / "a.h5").field.shape == (None, 2)
    assert_reads(column_of(tmp_path / "a.h5"), values)
    assert_reads(column_of(tmp_path / "a.h5", "words"), [["ab"] * len(value) for value in values])
