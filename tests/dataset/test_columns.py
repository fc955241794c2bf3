"""Columns over many files are read in one call, and any column reads regions."""

import pickle

import h5py
import numpy as np
import pytest

import batchwell as bw
from batchwell import ext
from tests.support import assert_same, column_behind, write_hdf5

VALUES = np.random.default_rng(0).integers(0, 1000, (120, 9, 10, 3)).astype(">i2")
NATIVE = VALUES.astype("=i2")
STORAGES = {
    "contiguous": {},
    "a chunk a row": {"chunks": (1, 9, 10, 3), "compression": "gzip"},
    "tiles": {"chunks": (2, 4, 3, 2), "compression": "lzf", "shuffle": True},
    "unfiltered tiles": {"chunks": (3, 4, 10, 3)},
}
# Unequal, and not multiples of the chunks.
EDGES = [5, 8, 30, 37, 64, 100]


def in_files(folder, storage):
    for number, part in enumerate(np.split(VALUES, EDGES)):
        if storage == "npy":
            np.save(folder / f"part{number}.npy", part)
        else:
            write_hdf5(folder / f"part{number}.h5", {"data": part}, **STORAGES[storage])
    return str(folder / ("*.npy" if storage == "npy" else "*.h5"))


@pytest.mark.parametrize("storage", ["npy", *STORAGES])
@pytest.mark.parametrize("options", [{}, {"axes": {"data": "hwc"}}], ids=["plain", "described"])
def test_a_batch_over_many_files_is_one_read(tmp_path, store_reads, storage, options):
    data, rows = bw.open(in_files(tmp_path, storage), **options), np.random.default_rng(1).integers(120, size=200)
    store_reads.clear()
    assert_same(data[rows]["data"], NATIVE[rows])
    assert len(store_reads) == 1
    assert_same(pickle.loads(pickle.dumps(data))[rows]["data"], NATIVE[rows])


@pytest.mark.parametrize("rows", [slice(1, 3), slice(None, None, -2), [2, 0, 2]])
def test_subsets_of_many_files_are_one_read(tmp_path, store_reads, rows):
    in_files(tmp_path, "tiles")
    data = bw.concat(bw.open(tmp_path / f"part{number}.h5").subset(rows) for number in range(len(EDGES) + 1))
    store_reads.clear()
    assert_same(data[:]["data"], np.concatenate([part[rows] for part in np.split(NATIVE, EDGES)]))
    assert len(store_reads) == 1


def test_the_members_of_records_in_many_files_share_one_read(tmp_path, store_reads):
    records = np.array([(row, row / 2, f"n{row}") for row in range(120)], "i4, f4, S5")
    for number, part in enumerate(np.split(records, EDGES)):
        write_hdf5(tmp_path / f"{number}.h5", {"table": part})
    data = bw.open(str(tmp_path / "*.h5"), along=0)
    store_reads.clear()
    batch = data[::-1]
    assert_same([batch["f0"], batch["f1"]], [records["f0"][::-1], records["f1"][::-1]])
    assert batch["f2"] == [f"n{row}" for row in range(119, -1, -1)]
    assert len(store_reads) == 1


def test_files_that_are_stored_differently_take_one_read_for_each_kind(tmp_path, store_reads):
    for number, part in enumerate(np.split(VALUES, EDGES)):
        write_hdf5(tmp_path / f"{number}.h5", {"data": part}, **STORAGES["tiles" if number % 2 else "contiguous"])
    data = bw.concat([bw.open(str(tmp_path / "*.h5"), along=0), bw.from_arrays({"data": VALUES})])
    rows = np.random.default_rng(1).permutation(120)
    assert_same(data[np.append(rows, rows + 120)]["data"], NATIVE[np.tile(rows, 2)])
    store_reads.clear()
    data[rows]
    assert len(store_reads) == 2


def test_a_damaged_chunk_among_many_files_is_named_by_its_own_file_and_row(tmp_path):
    pattern = in_files(tmp_path, "a chunk a row")
    with h5py.File(tmp_path / "part3.h5", "r+") as file:
        file["data"].id.write_direct_chunk((2, 0, 0, 0), b"not gzip")
    with pytest.raises(bw.DataError, match=r"3\.h5, /data, row 2: the chunk"):
        bw.open(pattern)[:]


def column_of(dataset):
    return column_behind(dataset, "data")


def sources(folder, storage):
    """The same values in one file, in many, in memory, and through a view."""
    if storage == "memory":
        return [bw.from_arrays({"data": VALUES})]
    if storage == "compressed npz":
        np.savez_compressed(folder / "all.npz", data=VALUES)
        return [bw.open(folder / "all.npz")]
    if storage == "rows last":
        write_hdf5(folder / "all.h5", {"data": np.moveaxis(VALUES, 0, 2)}, chunks=(4, 3, 7, 2), compression="gzip")
        return [bw.open(folder / "all.h5", axes={"data": "hwnc"})]
    backwards = write_hdf5(folder / "backwards.hdf5", {"data": VALUES[::-1]}, **STORAGES[storage])
    many = bw.open(in_files(folder, storage))
    mixed = bw.concat([many.subset(slice(50)), bw.from_arrays({"data": VALUES[50:]})])
    return [bw.open(backwards).subset(slice(None, None, -1)), many, mixed]


@pytest.mark.parametrize("storage", [*STORAGES, "memory", "compressed npz", "rows last"])
@pytest.mark.parametrize("shape", [(1,), (4,), (5, 7), (9, 10), (2, 1, 2)])
def test_a_region_is_that_part_of_each_sample(tmp_path, storage, shape):
    rng = np.random.default_rng(2)
    rows = rng.integers(120, size=40)
    corners = rng.integers(np.subtract(VALUES.shape[1:][: len(shape)], shape) + 1, size=(40, len(shape)))
    expected = np.stack([NATIVE[row][tuple(map(slice, at, at + shape))] for row, at in zip(rows, corners, strict=True)])
    for data in sources(tmp_path, storage):
        assert_same(column_of(data).read(rows, ext.ReadContext(), ext.Region(corners, shape)), expected)


@pytest.mark.parametrize(
    ("storage", "counter", "size"), [("contiguous", "bytes_read", 78), ("tiles", "bytes_decoded", 192)]
)
def test_a_region_costs_only_its_own_span_or_chunks(tmp_path, storage, counter, size):
    context = ext.ReadContext()
    column_of(bw.open(in_files(tmp_path, storage))).read(
        np.array([50]), context, ext.Region(np.array([[4, 3]]), (2, 3))
    )
    assert getattr(context, counter) == size


def test_regions_of_samples_whose_shapes_vary_are_checked_one_by_one():
    column, region = (
        column_of(bw.from_arrays({"data": [np.arange(9), np.arange(4)]})),
        ext.Region(np.array([[2]]), (3,)),
    )
    assert column.read(np.array([0]), ext.ReadContext(), region).tolist() == [[2, 3, 4]]
    with pytest.raises(IndexError, match="outside"):
        column.read(np.array([1]), ext.ReadContext(), region)


@pytest.mark.parametrize(("corner", "shape"), [([8], (2,)), ([-1], (2,)), ([0], (0,)), ([0] * 4, (1,) * 4)])
def test_a_region_outside_the_sample_is_refused(tmp_path, corner, shape):
    column = column_of(bw.open(in_files(tmp_path, "contiguous")))
    with pytest.raises(IndexError, match="outside"):
        column.read(np.array([0]), ext.ReadContext(), ext.Region(np.array([corner]), shape))


def test_views_of_one_array_share_its_decoded_chunks(tmp_path):
    path = write_hdf5(tmp_path / "d.h5", {"x": VALUES}, chunks=(10, 9, 10, 3), compression="gzip")
    both = bw.open(path, fields={"now": "x", "next": "x"})
    pairs = bw.zip(both.select("now").subset(slice(-1)), both.select("next").subset(slice(1, None))).with_index()
    loader = bw.Loader(pairs, 16, shuffle=True)
    for batch in [*loader, *loader]:
        assert_same([batch["now"], batch["next"]], [NATIVE[batch["index"]], NATIVE[batch["index"] + 1]])
    assert loader.stats()["bytes_decoded"] == VALUES.nbytes
