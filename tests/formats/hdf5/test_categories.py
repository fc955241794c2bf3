"""Category codes keep their meaning when files are joined."""

import h5py
import numpy as np
import pytest

import batchwell as bw

ENCODINGS = ["anndata", "anndata 0.7", "anndata 0.6", "enum from 0", "enum from 1"]


def categorical(path, encoding, names, codes=(0, 1, 1)):
    """Write codes as `encoding` does, and return their path in the file."""
    codes = np.array(codes, "i1")
    with h5py.File(path, "w") as file:
        if encoding == "anndata":
            file["obs/kind/codes"], file["obs/kind/categories"] = codes, names
            file["obs/kind"].attrs["encoding-type"] = "categorical"
            return "/obs/kind/codes"
        if encoding == "anndata 0.7":
            file["obs/kind"], file["obs/__categories/kind"] = codes, names
            file["obs/kind"].attrs["categories"] = file["obs/__categories/kind"].ref
        elif encoding == "anndata 0.6":
            file["obs"], file["uns/kind_categories"] = codes.view([("kind", "i1")]), names
        else:
            start = int(encoding[-1])
            dtype = h5py.enum_dtype({name: start + code for code, name in enumerate(names)}, "i1")
            file.create_dataset("obs/kind", data=codes + start, dtype=dtype)
    return "/obs/kind"


@pytest.mark.parametrize("encoding", ENCODINGS)
def test_codes_that_disagree_are_joined_by_name(tmp_path, encoding):
    for name, classes in (("a", ["B", "T"]), ("b", ["NK", "T"]), ("c", ["T", "DC"])):
        fields = {"y": categorical(tmp_path / f"{name}.h5", encoding, classes)}
    parts = [bw.open(tmp_path / f"{name}.h5", fields=fields) for name in "abc"]
    for data in (bw.open(tmp_path / "*.h5", fields=fields), bw.concat(parts)):
        assert data.fields["y"].classes == ("B", "T", "NK", "DC")
        assert data[:]["y"].tolist() == [0, 1, 1, 2, 1, 1, 1, 3, 3]


@pytest.mark.parametrize("encoding", ENCODINGS)
def test_codes_that_agree_are_joined_as_they_are(tmp_path, encoding):
    for name in "ab":
        fields = {"y": categorical(tmp_path / f"{name}.h5", encoding, ["B", "T"])}
    data = bw.open(tmp_path / "*.h5", fields=fields)
    assert (data[:]["y"] - (encoding == "enum from 1")).tolist() == [0, 1, 1] * 2


def test_classes_keep_a_blank_and_refuse_what_they_lack(tmp_path):
    path = tmp_path / "a.h5"
    fields = {"y": categorical(path, "anndata", ["B", "T"], (1, -1, 0, 7))}
    data = bw.open(path, fields=fields, classes=["T", "B"])
    assert data[:3]["y"].tolist() == [0, -1, 1]
    with pytest.raises(bw.DataError, match=r"row 3.*code 7 has no name"):
        data[:]
    with pytest.raises(bw.DataError, match=r"'B' .* is not one of"):
        bw.open(path, fields=fields, classes=["T"])


def test_codes_do_not_join_plain_numbers(tmp_path):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file.create_dataset("y", data=[1, 0], dtype=h5py.enum_dtype({"cat": 0, "dog": 1}, "i8"))
    with pytest.raises(bw.DataError, match="'y' has no classes, but another part has 'cat', 'dog'"):
        bw.concat([bw.open(tmp_path / "a.h5"), bw.from_arrays({"y": np.array([5])})])
