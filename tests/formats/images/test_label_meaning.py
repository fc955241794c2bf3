"""Labels keep their types, their order and their blanks."""

import numpy as np
import pandas as pd
import pytest
from PIL import Image

import batchwell as bw
from tests.formats.images.samples import make_images, open_text, values
from tests.support import assert_same, warned

NAN = np.nan


@pytest.fixture
def folder(tmp_path):
    return make_images(tmp_path, "a.png", "b.png", "c.png")


def saved(folder, **columns):
    rows = zip(["id", *"abc"], *([name, *cells] for name, cells in columns.items()), strict=True)
    (folder / "t.csv").write_text("".join(",".join(map(str, row)) + "\n" for row in rows))
    return folder / "t.csv"


def framed(folder, cells, dtype, **options):
    pandas = pytest.importorskip("pandas")
    dtype = pandas.CategoricalDtype(dtype) if isinstance(dtype, list) else dtype
    return bw.open(
        pandas.DataFrame({"id": list("abc"), "x": pandas.Series(cells, dtype=dtype)}), root=folder, **options
    )


@pytest.mark.parametrize(
    ("cells", "dtype", "expected", "classes"),
    [
        ([0.1, 2, None], "float32", np.float32([0.1, 2, NAN]), None),
        ([20, 3, None], "float64", np.float64([20, 3, NAN]), None),
        ([0.5, None, 1], "Float32", np.float32([0.5, NAN, 1]), None),
        ([True, False, True], "bool", np.array([True, False, True]), None),
        ([True, None, False], "boolean", np.int64([1, -1, 0]), ("False", "True")),
        ([1, -1, 3], "int8", np.int8([1, -1, 3]), None),
        ([2**64 - 1, 0, 1], "uint64", np.uint64([2**64 - 1, 0, 1]), None),
        ([1, None, 3], "Int16", np.int16([1, -1, 3]), None),
        ([255, None, 3], "UInt8", np.int16([255, -1, 3]), None),
        ([-1, None, 3], "Int8", np.float64([-1, NAN, 3]), None),
        (["10", "2", None], "string", np.int64([1, 0, -1]), ("2", "10")),
        (["none", "severe", None], ["none", "mild", "severe"], np.int64([0, 2, -1]), ("none", "mild", "severe")),
        ([1, 3, 2], [3, 2, 1], np.int64([2, 0, 1]), ("3", "2", "1")),
        ([10, 30, None], [10, 20, 30], np.int64([10, 30, -1]), None),
    ],
)
def test_a_frame_keeps_its_types(folder, cells, dtype, expected, classes):
    data = framed(folder, cells, dtype)
    assert_same(data[:]["x"], expected)
    assert data.fields["x"].classes == classes


def test_given_classes_come_before_a_frames_type(folder):
    assert values(framed(folder, ["p", "q", "p"], ["p", "q"], classes=["q", "p"]), "x") == [1, 0, 1]
    assert values(framed(folder, [2, None, 0], "float64", classes=3), "x") == [2, -1, 0]


@pytest.mark.parametrize(("cells", "expected"), [(["", "1.0", "0.0"], [NAN, 1, 0]), (["", "", ""], [NAN] * 3)])
@pytest.mark.parametrize("fields", [None, ["y"]])
def test_all_findings_have_nan_for_a_blank(folder, cells, expected, fields):
    data = bw.open(saved(folder, x=["1.0", "-1.0", ""], y=cells), fields=fields)
    assert_same(data[:]["y"], np.float64(expected))


def test_a_blank_beside_a_real_minus_one_is_said(folder):
    data, readings = warned(saved(folder, x=[1, -1, 0], y=[2, "", 0]), r"blanks in 'y' \(first: line 3\).* 'x'")
    assert [values(one, "y") for one in (data, *readings)] == [[2, -1, 0], [2, -1, 0], ["2", "", "0"]]
    assert values(bw.open(saved(folder, x=[-5, -1, 0], y=[2, "", 0])), "y") == [2, -1, 0]


def test_a_blank_and_a_minus_one_in_one_column(folder):
    _, (numbers, classes) = warned(saved(folder, x=[1, -1, ""]), "both blanks and -1", classes=2)
    assert_same(numbers[:]["x"], np.float64([1, -1, NAN]))
    assert values(classes, "x") == [1, 2, -1]


def test_a_blank_in_a_matrix(folder):
    assert_same(open_text(folder, "a.png 1 NA\nb.png -1 0\n")[:]["label"], np.float64([[1, NAN], [-1, 0]]))
    with pytest.raises(bw.DataError, match="line 3: a blank cell in 'y'"):
        bw.open(saved(folder, x=[1, -1, 1], y=[1, "", -1]), multilabel={"both": ["x", "y"]})


@pytest.mark.parametrize(
    "cells", [["dog", "DOG", "cat"], ["dog", "dog.", "cat"], ["dog", "\uff44og", "cat"], ["about 0", "1", "2"]]
)
def test_a_slip_that_makes_a_class_is_said(folder, cells):
    data, (kept, text) = warned(saved(folder, x=cells), "If that is a slip")
    assert (values(kept, "x"), values(text, "x")) == (values(data, "x"), cells)


@pytest.mark.parametrize(
    ("make", "name"),
    [
        (lambda folder: bw.open(saved(folder, x=[20, "", 40])), "x"),
        (lambda folder: bw.open(saved(folder, x=[20.5, "NA", 39.5])), "x"),
        (lambda folder: bw.concat([bw.open(saved(folder, x=x)) for x in ([30, "", 30], [20, 30, 40])]), "x"),
        (lambda folder: framed(folder, [20, None, 40], "Int8").subset([2, 1, 0]), "x"),
        (lambda folder: open_text(folder, "a.png 20 40\nb.png 1 NA\n"), "label"),
    ],
)
def test_a_blank_never_enters_a_mean(folder, make, name):
    data = make(folder)
    with pytest.raises(bw.DataError, match=f"row 1: '{name}'") as caught:
        data.mean_std(name)
    rest = eval(str(caught.value).rpartition(" out with ")[2], {"data": data, "np": np})
    assert rest.mean_std(name)[0].tolist() == [30]


def test_a_real_minus_one_enters_a_mean(folder):
    assert bw.open(saved(folder, x=[-1, 1, 3])).mean_std("x")[0].tolist() == [1]


def test_a_blank_in_one_file_beside_minus_one_in_another_is_said(tmp_path):
    Image.new("L", (2, 2)).save(tmp_path / "a.png")
    (tmp_path / "1.csv").write_text("file,edema\na.png,1\na.png,\n")
    (tmp_path / "2.csv").write_text("file,edema\na.png,-1\n")
    _, (as_text,) = warned(tmp_path / "*.csv", r"1\.csv are read as -1.*2\.csv")
    assert as_text[:]["edema"] == ["1", "", "-1"]


def test_a_frame_is_known_to_saved_states_as_its_text_is(tmp_path):
    """The first release read a DataFrame by way of text, and its states must go on resuming."""
    Image.new("L", (2, 2)).save(tmp_path / "a.png")
    grades = pd.Categorical(["none", "mild", "none"], ["none", "mild"])
    frame = pd.DataFrame({"file": "a.png", "grade": grades, "age": np.int8([3, 4, 5]), "seen": [True, False, True]})
    frame.to_csv(tmp_path / "t.csv", index=False)
    saved, resumed = (bw.Loader(bw.open(one, root=tmp_path), 1) for one in (tmp_path / "t.csv", frame))
    next(iter(saved))
    resumed.load_state_dict(saved.state_dict())
    assert [batch["grade"].item() for batch in resumed] == [1, 0]
