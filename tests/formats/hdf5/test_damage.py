"""Tests that damage to a file's metadata is always a DataError that names the file."""

import h5py
import numpy as np
import pytest

import batchwell as bw
from batchwell.tools.checking import check


def read_all(path, arguments):
    with bw.open(path, **arguments) as data:
        if len(data) < 100:
            check({"all": data})


@pytest.mark.filterwarnings("ignore::batchwell.LayoutWarning")
@pytest.mark.parametrize(("name", "arguments"), [("x", {}), ("x", {"records": "/"}), ("a/x", {"records": "*"})])
def test_a_damaged_byte_is_reported_with_the_path(tmp_path, name, arguments):
    with h5py.File(tmp_path / "sound.h5", "w") as file:
        file[name] = np.ones((4, 2))
    data, errors = (tmp_path / "sound.h5").read_bytes(), []
    root, tree = int.from_bytes(data[64:72], "little"), data.rindex(b"TREE")
    for offset in [52, *range(root, root + 40), *range(tree, tree + 24)]:
        path = tmp_path / f"{offset}.h5"
        path.write_bytes(data[:offset] + bytes([data[offset] ^ 0x99]) + data[offset + 1 :])
        try:
            read_all(str(path), arguments)
        except bw.DataError as error:
            errors.append(str(error).startswith(str(path)))
    assert set(errors) == {True}


@pytest.mark.parametrize("arguments", [{"fields": ["y"]}, {"axes": {"x": "hwcn"}}, {"records": 1}])
def test_a_wrong_argument_is_not_taken_for_damage(tmp_path, arguments):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file["x"] = np.ones((4, 2))
    with pytest.raises((ValueError, TypeError)) as caught:
        bw.open(tmp_path / "a.h5", **arguments)
    assert not isinstance(caught.value, bw.DataError)
