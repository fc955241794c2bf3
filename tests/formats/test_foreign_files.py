"""Tests that files which no format reads are named, and that the way round works."""

import bz2
import gzip
import lzma
import pickle
import re
import shlex
import shutil
import subprocess
import sys
import tarfile

import h5py
import nibabel
import numpy as np
import pandas
import pyarrow as pa
import pytest
import scipy.io

import batchwell as bw

X = np.arange(1200, dtype="float32").reshape(300, 4)


def advice(source, match):
    """Return the first piece of code in the error."""
    with pytest.raises(bw.DataError, match=match) as caught:
        bw.open(source)
    return re.search("`(.*?)`", str(caught.value))[1]


def pasted(code):
    return eval(code, {"bw": bw, "h5py": h5py, "pandas": pandas, "scipy": scipy})


def run(command, folder):
    program, *words = shlex.split(command)
    if program != "python" and not shutil.which(program):
        pytest.skip(f"{program} is not installed")
    subprocess.run([sys.executable if program == "python" else program, *words], cwd=folder, check=True)


@pytest.mark.parametrize(
    ("head", "words"),
    [
        (b"\x0e\x03\x13\x01\x00\xc8", "HDF4.*h4toh5"),
        (bytes(128) + b"DICM", "DICOM"),
        (pickle.dumps({"x": X}), "a pickle"),
        (pa.compress(bytes(range(256)), "zstd", asbytes=True), "zstd"),
        (b"\x1f\x8b\x08 damaged", "gzip"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_file_is_named_by_its_content(tmp_path, head, words):
    (tmp_path / "data").write_bytes(head + bytes(600))
    with pytest.raises(bw.DataError, match=f"data: .*{words}"):
        bw.open(tmp_path / "data")


@pytest.mark.parametrize("zipped", [True, False])
def test_a_pytorch_file_is_named(tmp_path, zipped):
    torch = pytest.importorskip("torch")
    torch.save({"x": torch.from_numpy(X)}, tmp_path / "a.pt", _use_new_zipfile_serialization=zipped)
    np.testing.assert_array_equal(bw.from_arrays(eval(advice(tmp_path / "a.pt", "PyTorch")))[:]["x"], X)


def test_an_old_matlab_file_is_loaded(tmp_path):
    scipy.io.savemat(tmp_path / "a.mat", {"x": X})
    np.testing.assert_array_equal(pasted(advice(tmp_path / "a.mat", "MATLAB"))[:]["x"], X)


@pytest.mark.parametrize(("pattern", "libver"), [("a%d.h5", "earliest"), ("run0-%03d.h5", "latest")])
def test_a_family_is_opened_whole(tmp_path, pattern, libver):
    with h5py.File(tmp_path / pattern, "w", driver="family", memb_size=2048, libver=libver) as file:
        file["x"] = X
    for source in (pattern % 0, pattern % 2, "*.h5"):
        np.testing.assert_array_equal(pasted(advice(str(tmp_path / source), "HDF5 family"))[:]["x"], X)


@pytest.mark.parametrize(("module", "name"), [(gzip, "a b.h5.gz"), (bz2, "a.npy.bz2"), (lzma, "a.h5.xz")])
def test_a_compressed_file_is_unpacked(tmp_path, module, name):
    plain = (tmp_path / name).with_suffix("")
    if plain.suffix == ".npy":
        np.save(plain, X)
    else:
        with h5py.File(plain, "w") as file:
            file["data"] = X
    (tmp_path / name).write_bytes(module.compress(plain.read_bytes()))
    plain.unlink()
    run(advice(tmp_path / name, "(HDF5|NumPy) file compressed"), tmp_path)
    np.testing.assert_array_equal(bw.open(plain)[:]["data"], X)


@pytest.mark.parametrize(("name", "mode"), [("a b.tar.gz", "gz"), ("a b.tgz", "gz"), ("a b.tar.xz", "xz")])
def test_a_compressed_tar_is_made_plain(tmp_path, name, mode):
    with h5py.File(tmp_path / "packed.h5", "w") as file:
        file["x"] = X
    with tarfile.open(tmp_path / name, f"w:{mode}") as archive:
        archive.add(tmp_path / "packed.h5", "x.h5")
    command = advice(tmp_path / name, "tar archive compressed with .*cannot be read in any order")
    if not shutil.which(command.split()[0]):
        pytest.skip("the program is not installed")
    subprocess.run(command, shell=True, check=True)
    np.testing.assert_array_equal(bw.open(tmp_path / "a b.tar")[:]["x"], X)


@pytest.mark.parametrize("name", ["a.nii", "sub.01.nii.gz"])
def test_a_lone_volume_is_opened_by_a_pattern(tmp_path, name):
    nibabel.save(nibabel.Nifti1Image(X.reshape(30, 10, 4), np.eye(4)), tmp_path / name)
    np.testing.assert_array_equal(pasted(advice(tmp_path / name, "NIfTI"))[0]["image"], X.reshape(30, 10, 4))
