import json

import h5py
import numpy as np
import pytest

import batchwell as bw
from tests.support import DATA, assert_same

TFDS = DATA / "tfds"
RECORDED = json.loads((TFDS / "imagenet_resized.splits.expected.json").read_text())["splits"]
# TFDS reads the first two as percentages, and gives the third a negative length.
TFDS_BUGS = ("train[10:50%]", "train[10%:50]", "train[20:10]")


@pytest.fixture(scope="module", params=["array_record", "tfrecord"])
def tfds(request):
    return bw.open(TFDS / request.param / "imagenet_resized", fields=["label"])


@pytest.fixture(scope="module")
def labels():
    with np.load(TFDS / "imagenet_resized.expected.npz") as expected:
        return {split: expected[f"{split}_label"] for split in ("train", "validation")}


@pytest.fixture(scope="module")
def hdf5(labels, tmp_path_factory):
    path = tmp_path_factory.mktemp("splits") / "labels.h5"
    with h5py.File(path, "w") as file:
        for split, values in labels.items():
            file[f"{split}/label"] = values
    return bw.open(path)


def check_recorded(data, labels, expression):
    if "error" in RECORDED[expression] or expression in TFDS_BUGS:
        with pytest.raises(ValueError, match="split") as caught:
            data.split(expression)
        assert repr(expression) in str(caught.value)
    else:
        expected = np.concatenate([labels[split][start:stop] for split, start, stop in RECORDED[expression]["runs"]])
        assert_same(data.split(expression)[:]["label"], expected)


@pytest.mark.parametrize("expression", RECORDED)
def test_what_tfds_recorded(tfds, labels, expression):
    check_recorded(tfds, labels, expression)


@pytest.mark.parametrize("expression", [expression for expression in RECORDED if "shard" not in expression])
def test_the_same_on_another_format(hdf5, labels, expression):
    check_recorded(hdf5, labels, expression)


def rows(length, expression):
    return bw.from_arrays({"row": np.arange(length)}).split(expression)[:]["row"].tolist()


@pytest.mark.parametrize("length", [25, 101, 125, 150])
def test_negative_percentages_round_from_the_end(length):
    for percent in range(3, 98):
        # Of 125 rows, -10% is 113 while 90% is 112: each is a half, rounded to even from its own end.
        edge = length + int(np.rint(-percent * length / 100))
        assert rows(length, f"all[-{percent}%:]") == list(range(edge, length))
        assert rows(length, f"all[:-{percent}%]") == list(range(edge))


def test_a_negative_share_of_less_than_a_row_is_not_the_whole_split():
    with pytest.raises(ValueError, match="selects none"):
        rows(25, "all[-1%:]")
    assert rows(25, "all[:-1%]") == list(range(25))


def test_percent_slices_tile_a_split():
    for length in (10, 35, 125):
        assert rows(length, "+".join(f"all[{start}%:{start + 10}%]" for start in range(0, 100, 10))) == [*range(length)]


def test_spaces_and_a_bare_zero_are_accepted():
    assert rows(10, " all[ 0 : 20% ] + all[-1:] ") == [0, 1, 9]


@pytest.mark.parametrize(
    "expression",
    ["", "+", "all+", "all[", "all[]", "all[1:2][:1]", "all[1.5:]", "all[1e1:]", "all[--1:]", "all[:-11]", "all[5%:0]"],
)
def test_malformed_expressions(expression):
    with pytest.raises(ValueError, match="split"):
        rows(10, expression)


def test_wrong_names_and_types(tfds):
    with pytest.raises(ValueError, match="Did you mean 'validation'"):
        tfds.split("valdation[:5]")
    with pytest.raises(ValueError, match="has no splits"):
        rows(3, "train")
    with pytest.raises(TypeError):
        tfds.split(["train"])


def test_shard_bounds(tfds):
    assert [len(tfds.split(f"train[{part}]")) for part in ("-4shard", "-2shard:", ":-1shard", "0:4shard")] == [
        *(31, 63, 94, 125)
    ]
    for part in ("4shard", "-5shard", ":5shard", "2shard:2shard", "1shard:50%"):
        with pytest.raises(ValueError, match="split"):
            tfds.split(f"train[{part}]")


def test_each_file_of_a_list_is_a_shard(tmp_path):
    for number, length in enumerate((2, 0, 3)):
        np.savez(tmp_path / f"part{number}.npz", x=np.full(length, number))
    assert bw.open(tmp_path / "*.npz", split="all[2shard]")[:]["x"].tolist() == [2, 2, 2]
    with pytest.raises(ValueError, match="selects none"):
        bw.open(tmp_path / "*.npz", split="all[1shard]")
