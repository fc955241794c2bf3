"""A batch takes few calls of the store, however many files and heap collections its rows lie in."""

import h5py
import numpy as np
import pytest

import batchwell as bw
from batchwell.ext import File, ReadContext, Stamp, Store
from batchwell.formats.hdf5.heap import Heap, HeapReader
from tests.formats.hdf5.column_support import assert_equal, overwrite, write

FILES, ROWS = 24, 5


def ragged(sizes, dtype="i4"):
    values = np.empty(len(sizes), h5py.vlen_dtype(np.dtype(dtype)))
    values[:] = [(np.arange(size) + row).astype(dtype) for row, size in enumerate(sizes)]
    return values


def texts(numbers):
    return np.array([f"row {number}" * (number % 4) for number in numbers], h5py.string_dtype())


def shuffled(count):
    return np.random.default_rng(0).integers(count, size=2 * count)


# Each kind has its values for some row numbers, its attributes, and the most calls that a batch may take.
ARRAYS = {
    "numbers": (lambda numbers: np.outer(numbers, [1, 2]).astype(">i4"), {}, 1),
    "booleans": (lambda numbers: (numbers % 3).astype("u1"), {"MATLAB_class": "logical"}, 1),
    "fixed text": (lambda numbers: numbers.astype("S4"), {}, 1),
    "structured": (lambda numbers: np.array([(n, b"%d" % n) for n in numbers], ">i2,S3"), {}, 1),
    "variable text": (texts, {}, 3),
    "sequences": (lambda numbers: ragged(numbers % 7 * 3, ">i2"), {}, 3),
    "coded text": (lambda numbers: ragged(numbers % 7, "u1"), {"PSEUDOATOM": "vlstring"}, 3),
}


@pytest.mark.parametrize("options", [{}, {"compression": "gzip"}])
@pytest.mark.parametrize("kind", ARRAYS)
def test_arrays_in_many_files(tmp_path, store_reads, kind, options):
    make, attributes, most = ARRAYS[kind]
    pieces = []
    for number in range(FILES):
        pieces.append(make(number * ROWS + np.arange(ROWS)))
        with h5py.File(tmp_path / f"{number}.h5", "w", userblock_size=512 * (number % 2)) as file:
            file.create_dataset("x", data=pieces[-1], **options).attrs.update(attributes)
    rows = shuffled(FILES * ROWS)
    expected = np.concatenate(pieces)[rows]
    if attributes:
        expected = expected != 0 if kind == "booleans" else [codes.tobytes() for codes in expected]
    data = bw.open(str(tmp_path / "*.h5"), fields={"x": "/x"}, axes={"x": "n"} if kind == "booleans" else None)
    store_reads.clear()
    assert_equal(data[rows]["x"], expected)
    assert 0 < len(store_reads) <= most


@pytest.mark.parametrize(
    ("make", "most"),
    [
        (lambda number: np.full((3, 4), number, ">f4"), 1),
        (lambda number: np.full((2 + number % 3, 4), number, "i4"), 1),
        (lambda number: np.array(number), 0),
        (lambda number: f"row {number}", 3),
    ],
    ids=["fixed", "ragged", "tiny", "text"],
)
def test_record_groups_in_many_files(tmp_path, store_reads, monkeypatch, make, most):
    for number in range(FILES):
        with h5py.File(tmp_path / f"{number}.h5", "w", userblock_size=512 * (number % 2)) as file:
            for row in range(ROWS):
                file[f"{row}/x"] = make(number * ROWS + row)
    data, rows, reads = bw.open(str(tmp_path / "*.h5"), records="*"), shuffled(FILES * ROWS), []
    expected, empty = [make(row) for row in rows], ReadContext.empty
    monkeypatch.setattr(ReadContext, "empty", lambda *arguments: reads.append(1) or empty(*arguments))
    store_reads.clear()
    actual = data[rows]["x"]
    assert_equal(actual, expected if isinstance(actual, list) else np.array(expected))
    assert len(store_reads) <= most
    assert len(reads) <= 2


def test_damage_names_its_own_file_and_row(tmp_path):
    paths = [write(tmp_path / f"{number}.h5", ["a", "b", "c"]) for number in range(4)]
    with h5py.File(paths[2]) as file:
        offset = file["x"].id.get_offset()
    overwrite(paths[2], offset + 16 + 12, b"\x09")
    data = bw.open(paths)
    assert data[[11, 6, 0]]["x"] == ["c", "a", "a"]
    with pytest.raises(bw.DataError, match=r"2\.h5, /x, row 1: .*no object 9 of 1 bytes"):
        data[[11, 7, 0]]


@pytest.mark.parametrize(
    ("sizes", "most_bytes_each"),
    [((0, 40), 1 << 16), ((1000, 3000), 1 << 16), ((9000, 12_000), 20_000), ((70_000, 80_000), 81_000)],
)
def test_a_batch_of_variable_length_items_takes_few_calls_and_bytes(tmp_path, store_reads, sizes, most_bytes_each):
    rng = np.random.default_rng(0)
    values = ragged(rng.integers(*sizes, min(20_000, 8_000_000 // sizes[1])), "u1")
    data, rows = bw.open(write(tmp_path / "a.h5", values)), rng.integers(len(values), size=32)
    store_reads.clear()
    assert_equal(data[rows]["x"], values[rows])
    assert len(store_reads) <= 7
    assert sum(store_reads) <= len(rows) * most_bytes_each


def test_large_items_behind_many_small_ones(tmp_path, store_reads):
    values = ragged([20_000 if row % 500 == 499 else row % 9 for row in range(5000)], "u1")
    data, rows = bw.open(write(tmp_path / "a.h5", values)), np.arange(499, 5000, 500)
    store_reads.clear()
    assert_equal(data[rows]["x"], values[rows])
    assert len(store_reads) <= 7
    assert_equal(data[:]["x"], values)


class MemoryStore(Store):
    def __init__(self, content):
        self.content = content

    def stat(self, key):
        return Stamp(len(self.content), ())

    def list(self, prefix):
        return []

    def read_many(self, keys, owners, offsets, sizes, out):
        ranges = zip(offsets, offsets + sizes, strict=True)
        out[:] = np.frombuffer(b"".join(self.content[start:stop] for start, stop in ranges), np.uint8)


def test_the_heap_is_read_from_any_store(tmp_path):
    values = ragged([3, 0, 100_000, 9000, 1], "u1")
    path = write(tmp_path / "a.h5", values)
    with h5py.File(path) as opened:
        heap, offset = Heap.of(File(MemoryStore(path.read_bytes()), "a"), opened.id), opened["x"].id.get_offset()
    path.unlink()
    references = np.frombuffer(heap.file.read(offset, 16 * len(values)), "<u4,<u8,<u4")
    data, starts = HeapReader([heap]).read(references, np.zeros(len(values), np.int64), 1, ReadContext(), str)
    assert_equal([data[start:][: len(value)] for start, value in zip(starts, values, strict=True)], values)
