"""Many HDF5 or NumPy files open a second time from the index cache."""

import os
import pickle
import zipfile

import h5py
import numpy as np
import pytest

import batchwell as bw
from batchwell.formats import remembered
from tests.support import assert_same

COUNT = 64


def write(path, number):
    with h5py.File(path, "w") as file:
        file.create_dataset("x", data=np.full((3, 4), number, "f4"), chunks=(2, 4), compression="gzip")
        file["y"] = np.arange(3) + number
        file["name"] = [f"{number}-{row}" for row in range(3)]
        file["pair"] = np.array([(number, 0.5)] * 3, [("a", "i2"), ("b", "f8")])
        file.attrs["site"] = number


@pytest.fixture
def folder(tmp_path):
    for number in range(COUNT):
        write(tmp_path / f"part{number}.h5", number)
    return tmp_path


@pytest.fixture
def opened(monkeypatch):
    """The names of the files that h5py is asked to open."""
    names, real = [], h5py.File.__init__

    def counting(self, name, *arguments, **options):
        names.extend([os.path.basename(name)] if isinstance(name, str) else [])
        real(self, name, *arguments, **options)

    monkeypatch.setattr(h5py.File, "__init__", counting)
    return names


@pytest.mark.parametrize("arguments", [{}, {"fields": {"z": "y"}}, {"records": "/", "fields": ["x", "@site", "@"]}])
def test_the_second_time_opens_no_file_and_gives_the_same(folder, opened, arguments):
    first = bw.open(folder, **arguments)
    assert len(set(opened)) == COUNT
    opened.clear()
    second = bw.open(folder, **arguments)
    assert not opened
    assert second.fields == first.fields
    assert_same(second.with_source()[:], first.with_source()[:])
    assert bw.Loader(second, 4, seed=0).state_dict() == bw.Loader(first, 4, seed=0).state_dict()
    assert_same(pickle.loads(pickle.dumps(second))[:], first[:])


def test_only_changed_and_new_files_are_opened_again(folder, opened):
    bw.open(folder)
    times = (folder / "part3.h5").stat()
    write(folder / "part3.h5", 1000)
    os.utime(folder / "part3.h5", ns=(times.st_atime_ns, times.st_mtime_ns))
    write(folder / "part64.h5", 2000)
    (folder / "part5.h5").unlink()
    opened.clear()
    data = bw.open(folder)
    assert set(opened) == {"part3.h5", "part64.h5"}
    assert data[:]["y"][::3].tolist() == [0, 1, 2, 1000, 4, *range(6, COUNT), 2000]


def test_other_arguments_are_described_afresh(folder):
    assert list(bw.open(folder, fields=["x"]).fields) == ["x"]
    assert bw.open(folder, fields={"x": "y"}).fields["x"].dtype == np.int64
    assert len(bw.open(folder, fields=["x"], axes={"x": "an"})) == 4 * COUNT


def test_a_file_that_links_to_another_follows_that(folder):
    (folder / "linked").mkdir()
    with h5py.File(folder / "part0.h5", "r+") as file:
        del file["y"]
        file["y"] = h5py.ExternalLink("linked/other.hdf5", "y")
    for number in (100, 200):
        write(folder / "linked" / "other.hdf5", number)
        assert bw.open(folder / "*.h5", fields=["y"])[0]["y"] == number


def test_a_description_that_holds_anything_but_our_classes_is_not_loaded(folder, opened, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(remembered, "_pickled", lambda *_: pickle.dumps(os.getcwd))
        bw.open(folder)
    opened.clear()
    assert len(bw.open(folder)) == 3 * COUNT
    assert len(set(opened)) == COUNT


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_many_npz_files_are_remembered_and_still_verified(tmp_path, monkeypatch, save):
    arrays = np.random.default_rng(0).random((COUNT, 20, 40))
    for number, array in enumerate(arrays):
        save(tmp_path / f"{number}.npz", x=np.asfortranarray(array) if number % 2 else array)
    bw.open(tmp_path, records="/")
    with monkeypatch.context() as patch:
        patch.delattr(zipfile, "ZipFile")
        data = bw.open(tmp_path, records="/")
        np.testing.assert_array_equal(data[10:]["x"], arrays[10:])
    damaged = bytearray((tmp_path / "9.npz").read_bytes())
    damaged[damaged.rindex(b"PK\1\2") + 16] ^= 1  # in the checksum
    (tmp_path / "9.npz").write_bytes(damaged)
    with pytest.raises(bw.DataError, match=r"9\.npz"):
        bw.open(tmp_path, records="/")[9]
