"""Tests records="/", by which each HDF5 or NumPy file is one sample."""

import h5py
import numpy as np
import pytest

import batchwell as bw
from tests.support import refused


def image(number, lines=4):
    return np.arange(lines * 3, dtype="float32").reshape(lines, 3) + 100 * number


def write_scans(folder, count, lines=lambda number: 4, **storage):
    for number in range(count):
        with h5py.File(folder / f"case{number}.h5", "w") as file:
            file.create_dataset("kspace", data=image(number, lines(number)), **storage).attrs["unit"] = f"u{number}"
            file["header"], file["meta/age"] = "<xml/>" * (number + 1), 30 + number
            file.attrs.update(max=number / 2, spacing=[1.0, number], coils=["a", "b" * (number + 1)])
    return str(folder / "*.h5")


@pytest.mark.parametrize("storage", [{}, {"compression": "gzip"}, {"scaleoffset": 2}])
def test_each_hdf5_file_is_a_row(tmp_path, storage):
    files = write_scans(tmp_path, 11, lambda number: 2 + number % 3, **storage)
    data = bw.open(files, records="/")
    assert (len(data), list(data.fields)) == (11, ["header", "kspace", "meta/age"])
    assert data.fields["kspace"].shape == (None, 3)
    rows = [10, 2, 0, 2]
    batch = data[rows]
    assert [array.tolist() for array in batch["kspace"]] == [image(row, 2 + row % 3).tolist() for row in rows]
    assert batch["header"] == ["<xml/>" * (row + 1) for row in rows]
    assert batch["meta/age"].tolist() == [40, 32, 30, 32]


def test_attributes_and_names_are_fields(tmp_path):
    fields = {"x": "/kspace", "max": "@max", "name": "@", "unit": "kspace@unit", "at": "@spacing", "coils": "@coils"}
    batch = bw.open(write_scans(tmp_path, 11), records="/", fields=fields)[[10, 1]]
    np.testing.assert_array_equal(batch["x"], [image(10), image(1)])
    assert (batch["name"], batch["unit"], batch["max"].tolist()) == (["case10", "case1"], ["u10", "u1"], [5, 0.5])
    assert (batch["at"].tolist(), batch["coils"]) == ([[1, 10], [1, 1]], [["a", "b" * 11], ["a", "bb"]])


@pytest.mark.parametrize(
    ("groups", "pattern", "names"),
    [(["data/b", "data/a"], "data/*", ["a", "b"]), (["p/a", "q/a"], "*/*", ["p/a", "q/a"])],
)
def test_a_group_is_named_by_what_tells_it_from_the_others(tmp_path, groups, pattern, names):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        for group in groups:
            file[f"{group}/x"] = group
    batch = bw.open(tmp_path / "a.h5", records=pattern, fields={"name": "@", "x": "x"})[:]
    assert (batch["name"], batch["x"]) == (names, sorted(groups))


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
@pytest.mark.parametrize("order", "CF")
def test_each_archive_is_a_row(tmp_path, save, order):
    for number in range(3):
        x = np.asarray(image(number, 2 + number), order=order)
        save(tmp_path / f"s{number}.npz", x=x, label=number, note="n" * (number + 1), x_train=[number])
    data = bw.open(str(tmp_path / "*.npz"), records="/")
    batch = data[[2, 0]]
    assert [array.tolist() for array in batch["x"]] == [image(2, 4).tolist(), image(0, 2).tolist()]
    assert (batch["label"].tolist(), batch["note"], batch["x_train"].tolist()) == ([2, 0], ["nnn", "n"], [[2], [0]])
    assert len(next(iter(bw.Loader(data, 3, shuffle=True, to="numpy")))["x"]) == 3


def test_files_of_one_shape_take_one_read_a_batch(tmp_path, store_reads):
    for number in range(20):
        np.save(tmp_path / f"case{number}.npy", image(number))
    sources = [(str(tmp_path / "*.npy"), "data"), (write_scans(tmp_path, 20), "kspace")]
    opened = [bw.open(files, records="/", fields={"x": name}) for files, name in sources]
    store_reads.clear()
    for data in opened:
        np.testing.assert_array_equal(data[[19, 3, 11]]["x"], [image(19), image(3), image(11)])
    assert len(store_reads) == 2


def test_files_zip_by_name(tmp_path):
    scans = bw.open(write_scans(tmp_path, 3), records="/", fields=["@max"])
    for number, folder in enumerate("cba"):
        (tmp_path / folder).mkdir()
        np.save(tmp_path / folder / f"case{number}.npy", number)
    batch = bw.zip(scans, bw.open(str(tmp_path / "*/*.npy"), records="/"))[:]
    assert (batch["@max"].tolist(), batch["data"].tolist()) == ([0, 0.5, 1], [0, 1, 2])


@pytest.mark.parametrize("fields", [None, ["kspace"], ["@max"], ["kspace@unit"]])
def test_a_file_that_lacks_a_field_is_named(tmp_path, fields):
    files = write_scans(tmp_path, 3)
    with h5py.File(tmp_path / "case1.h5", "a") as file:
        del file["kspace"], file.attrs["max"]
    with pytest.raises(bw.DataError, match=r"case1\.h5: "):
        bw.open(files, records="/", fields=fields)


def test_what_cannot_be_read_comes_with_a_way_round(tmp_path):
    np.savez(tmp_path / "a.npz", x=image(1), info=np.array({}, object))
    (data,) = refused(tmp_path / "a.npz", "'info' holds pickled", records="/")
    np.testing.assert_array_equal(data[0]["x"], image(1))
    np.save(tmp_path / "b.npy", 7)
    (data,) = refused(tmp_path / "b.npy", "no arrays of rows")
    assert data[:]["data"].tolist() == [7]
    with pytest.raises(ValueError, match="records"):
        bw.open(tmp_path / "b.npy", records="data/x*")
    with pytest.raises(ValueError, match="can have no n"):
        bw.open(tmp_path / "a.npz", records="/", axes={"x": "nw"})


def test_an_array_that_does_not_open_is_not_dropped(tmp_path):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file["x"], file["y"] = image(1), h5py.ExternalLink("gone.h5", "y")
    (data,) = refused(tmp_path / "a.h5", "'y' is damaged, or a link", records="/")
    np.testing.assert_array_equal(data[0]["x"], image(1))


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_damage_to_one_of_many_npz_records_is_found(tmp_path, save):
    values = np.random.default_rng(0).random((12, 40, 50))
    for row, sample in enumerate(values):
        save(tmp_path / f"{row}.npz", x=np.asfortranarray(sample) if row == 3 else sample)
    content = bytearray((tmp_path / "7.npz").read_bytes())
    content[-1000] ^= 1
    (tmp_path / "7.npz").write_bytes(content)
    data, sound = bw.open(f"{tmp_path}/*.npz", records="/"), [11, 3, 0, 3, 8]
    np.testing.assert_array_equal(data[sound]["x"], values[sound])
    for _ in range(2):
        with pytest.raises(bw.DataError, match=r"7\.npz"):
            data[[1, 7, 2]]
