import contextlib
import io

import h5py
import numpy as np
import pytest
from PIL import Image

import batchwell as bw
from tests.formats.hdf5.layout_support import ramp, write
from tests.support import advice_in, assert_same, corpus_files, refused

X = ramp(5, 2, 3)
FLAGS = np.array([True, False, False, True, False])


def test_matlab_files_require_the_axis_of_rows(path):
    arrays = {"X": (X.T, "int32"), "ok": (FLAGS[None].astype("u1"), "logical"), "rate": ([[2.0]], "double")}
    with h5py.File(path, "w", userblock_size=512) as file:
        for name, (values, kind) in (arrays | {"title": ([[97], [98]], "char"), "#refs#/a": ([1], "double")}).items():
            file.create_dataset(name, data=values).attrs["MATLAB_class"] = np.bytes_(kind)
    expected = {"X": X.transpose(0, 2, 1), "ok": FLAGS[:, None]}
    assert_same(refused(path, "MATLAB")[0][:], expected)
    assert_same(refused(path, "MATLAB", fields=["/X"])[0][:]["/X"], expected["X"])
    assert_same(refused(path, "MATLAB", fields={"x": "X"})[0][:]["x"], expected["X"])
    assert bw.open(path, fields={"x": "X"}, axes={"x": "whn"}).fields["x"].axes == "wh"
    with pytest.raises(ValueError, match=r"'n' does not fit 'ok', which is stored with the shape \(1, 5\)"):
        bw.open(path, axes={"X": "whn", "ok": "n"})


def image_files():
    files = []
    for size, kind in [(8, "JPEG"), (9, "PNG"), (12, "JPEG")]:
        buffer = io.BytesIO()
        Image.fromarray(ramp(size, 7, 3, dtype="u1")).save(buffer, kind)
        files.append(buffer.getvalue() + bytes(size - 8))
    return files


@pytest.mark.parametrize("form", ["vlen", "padded", "strings", "opaque", "records", "opaque records"])
def test_encoded_images_are_found_in_each_form(path, form):
    files = image_files()
    codes, longest = [np.frombuffer(file, "u1") for file in files], max(map(len, files))
    padded = np.array(files, f"S{longest}")
    arrays = {
        "vlen": {"x": np.fromiter(codes, h5py.vlen_dtype("u1"))},
        "padded": {"x": padded.view("u1").reshape(3, -1)},
        "strings": {"x": padded},
        "opaque": {"x": padded.view(f"V{longest}")},
        "records": {f"{row}/x": file for row, file in enumerate(codes)},
        "opaque records": {f"{row}/x": np.void(file) for row, file in enumerate(files)},
    }
    write(path, arrays[form])
    for mode in ("RGB", "L"):
        expected = [np.asarray(Image.open(io.BytesIO(file)).convert(mode)) for file in files]
        assert_same(bw.open(path, mode=mode)[:]["x"], expected)
    raw = bw.open(path, decode=False)[:]["x"]
    assert [row.tobytes().rstrip(b"\0") for row in raw] == [file.rstrip(b"\0") for file in files]


def test_bytes_and_text_that_are_no_images_stay_as_they_are(path):
    write(path, {"codes": ramp(2, 40, dtype="u1"), "text": np.array(["BMW", "GIF89a is a format"], "S40")})
    for options in ({}, {"decode": False}):
        assert_same(
            bw.open(path, **options)[:], {"codes": ramp(2, 40, dtype="u1"), "text": ["BMW", "GIF89a is a format"]}
        )


@pytest.mark.parametrize("file", corpus_files("hdf5"), ids=lambda file: file.name)
def test_public_files_open_or_offer_an_argument_that_works(file):
    pytest.importorskip("hdf5plugin")
    try:
        opened = [bw.open(file, missing="fill")]
    except bw.DataError as error:
        if any(cause in str(error) for cause in ("no arrays of rows", "virtual", "pandas store", "sparse matrix")):
            return
        opened = []
        for choice in advice_in(error):
            with contextlib.suppress(bw.DataError):
                opened.append(bw.open(file, missing="fill", **choice))
    assert opened
    for data in opened:
        for split in data.splits or ["all"]:
            assert set(data.split(split)[:2]) == set(data.split(split).fields)


def test_axis_labels_that_are_not_text_are_ignored(path):
    with h5py.File(write(path, {"x": X, "y": X}), "r+") as file:
        file["x"].attrs["DIMENSION_LABELS"] = [1, 2, 3]
        file["y"].attrs["DIMENSION_LABELS"] = ["batch", "time", "channel"]
    assert [field.axes for field in bw.open(path).fields.values()] == [None, "xc"]
