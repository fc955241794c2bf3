"""A table means the same in every format, and labels keep their types, their order and their blanks."""

import datetime
import json

import datasets
import numpy as np
import pyarrow as pa
import pyarrow.feather
import pyarrow.parquet as pq
import pytest

import batchwell as bw
from tests.formats.images.samples import make_images, open_text, values
from tests.support import assert_same, refused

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
        ([True, None, False], "boolean", np.float64([1, NAN, 0]), None),
        ([1, -1, 3], "int8", np.int8([1, -1, 3]), None),
        ([2**64 - 1, 0, 1], "uint64", np.uint64([2**64 - 1, 0, 1]), None),
        ([1, None, 3], "Int16", np.float64([1, NAN, 3]), None),
        ([-1, None, 3], "Int8", np.float64([-1, NAN, 3]), None),
        (["10", "2", None], "string", np.int64([0, 1, -1]), ("10", "2")),
        (["none", "severe", None], ["none", "mild", "severe"], np.int64([0, 2, -1]), ("none", "mild", "severe")),
        ([1, 3, 2], [3, 2, 1], np.int64([1, 3, 2]), None),
        ([10, 30, None], [10, 20, 30], np.float64([10, 30, NAN]), None),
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


def test_a_blank_in_a_matrix(folder):
    assert_same(open_text(folder, "a.png 1 NA\nb.png -1 0\n")[:]["label"], np.float64([[1, NAN], [-1, 0]]))
    with pytest.raises(bw.DataError, match="line 3: a blank cell in 'y'"):
        bw.open(saved(folder, x=[1, -1, 1], y=[1, "", -1]), multilabel={"both": ["x", "y"]})


@pytest.mark.parametrize("slip", ["DOG", "dog.", "\uff44og"])
def test_two_spellings_of_a_class_are_refused(folder, slip):
    merged, apart, text = refused(saved(folder, x=["dog", slip, "cat"]), "may be one class")
    assert [len(data.fields["x"].classes) for data in (merged, apart)] == [2, 3]
    assert values(text, "x") == ["dog", slip, "cat"]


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


def test_balanced_draws_no_row_without_a_label(folder):
    for cells in ([1, "", 1], ["cat", "", "dog"]):
        loader = bw.Loader(bw.open(saved(folder, label=cells)), 50, sampler=bw.samplers.Balanced("label", 50))
        assert set(next(iter(loader))["id"]) == {"a", "c"}


def test_the_files_of_a_glob_are_typed_together(tmp_path):
    (tmp_path / "1.csv").write_text("finding,zip,label\n1,12,dog\n,34,dog\n")
    (tmp_path / "2.csv").write_text("label;zip;finding\ncat;056;-1\n")
    expected = {"finding": np.array([1, NAN, -1]), "zip": ["12", "34", "056"], "label": np.array([1, 1, 0])}
    assert_same(bw.open(tmp_path / "*.csv")[:], expected)
    assert bw.open([tmp_path / "2.csv", tmp_path / "1.csv"])[:]["zip"] == ["056", "12", "34"]
    assert bw.open(tmp_path / "*.csv").splits == ()


def test_files_that_are_named_for_splits_share_the_training_classes(tmp_path):
    for name, text in {"train": "x,label\n1,emu\n2,dog\n", "val": "x,label\n3,cat\n", "test": "x\n4\n"}.items():
        (tmp_path / f"{name}.csv").write_text(text)
    data = bw.open(tmp_path / "*.csv")
    assert (data.splits, list(data.split("test").fields)) == (("train", "validation", "test"), ["x"])
    for val in (data.split("validation"), bw.open(tmp_path / "val.csv")):
        assert (val.fields["label"].classes, values(val, "label")) == (("dog", "emu", "cat"), [2])


def test_captions_beside_file_names_stay_text(folder):
    assert values(open_text(folder, "image,caption\na.png,A cat.\nb.png,a cat\n"), "caption") == ["A cat.", "a cat"]


COLUMNS = {
    "file": ["c.png", "a.png", "b.png", "a.png"],
    "label": ["dog", None, "cat", "ant"],
    "city": ["Oslo", "Lima", None, "Oslo"],
    "age": [30, None, -1, 4],
    "weight": [0.5, 2.0, None, 1.25],
    "count": [1, 2, 3, 4],
    "seen": [True, False, True, True],
    "day": [datetime.date(2024, 1, day) for day in (1, 2, 30, 31)],
    "tags": ["b a", None, "a", "b"],
    "split": ["train", "train", "train", "test"],
}


def written(folder, form):
    table, path = pa.table(COLUMNS), folder / f"table.{form}"
    frame = table.to_pandas()
    lines = "".join(json.dumps(row, default=str) + "\n" for row in table.to_pylist())
    writers = {
        "csv": lambda: frame.to_csv(path, index=False),
        "jsonl": lambda: path.write_text(lines),
        "xlsx": lambda: frame.to_excel(path, index=False),
        "parquet": lambda: pq.write_table(table, path, row_group_size=3),
        "arrow": lambda: pa.feather.write_feather(table, path),
    }
    if form not in writers:
        return {"DataFrame": frame, "Table": table, "Dataset": datasets.Dataset(table)}[form]
    writers[form]()
    return path


@pytest.mark.parametrize("form", ["csv", "jsonl", "xlsx", "parquet", "arrow", "DataFrame", "Table", "Dataset"])
def test_one_table_gives_the_same_fields_in_every_format(folder, monkeypatch, form):
    monkeypatch.chdir(folder)
    source = written(folder, form)
    data = bw.open(source, multilabel="tags")
    assert data.splits == ("train", "test")
    train = data.split("train")
    assert (train.fields["label"].classes, train.fields["tags"].classes) == (("cat", "dog", "ant"), ("a", "b"))
    batch = train[:]
    assert [image.flat[0] for image in batch.pop("image")] == [2, 0, 1]
    expected = {
        "file": ["c.png", "a.png", "b.png"],
        "label": np.int64([1, -1, 0]),
        "city": ["Oslo", "Lima", ""],
        "age": np.array([30, NAN, -1]),
        "weight": np.array([0.5, 2, NAN]),
        "count": np.int64([1, 2, 3]),
        "seen": np.array([True, False, True]),
        "day": np.array(COLUMNS["day"][:3], "M8[D]"),
        "tags": np.float32([[1, 1], [0, 0], [1, 0]]),
        "split": ["train"] * 3,
    }
    assert_same(batch, expected)
    chosen = bw.open(source, split="test", fields=["city", "label"], classes={"city": ["Lima", "Oslo"]}, text="label")
    assert_same(chosen[:], {"city": np.int64([1]), "label": ["ant"]})
    assert values(bw.open(source, split="test", fields=["image"]), "image") == [0]


@pytest.mark.parametrize("form", ["csv", "parquet"])
def test_a_target_of_sentences_is_text_and_one_of_names_is_classes(tmp_path, form):
    def targets(name, cells):
        frame = pa.table({"n": [1, 2], "target": cells}).to_pandas()
        getattr(frame, f"to_{form}")(tmp_path / f"{name}.{form}", index=False)
        return list(bw.open(tmp_path / f"{name}.{form}")[:]["target"])

    assert targets("a", ["Voici la première phrase", "Merci bien."]) == ["Voici la première phrase", "Merci bien."]
    assert targets("b", ["very good", "bad"]) == [1, 0]


def test_parquet_reads_its_label_column_once_and_names_no_images_that_are_not_there(tmp_path, monkeypatch):
    pq.write_table(pa.table({"file": ["gone.png", "lost.png"], "label": ["dog", "cat"]}), tmp_path / "a.parquet")
    assert_same(bw.open(tmp_path / "a.parquet")[:], {"file": ["gone.png", "lost.png"], "label": np.int64([1, 0])})
    with pytest.raises(bw.DataError, match="2 of 2 images are missing"):
        bw.open(tmp_path / "a.parquet", root=tmp_path)
    monkeypatch.setattr("batchwell.formats.tables.distinct.scan", None)
    assert bw.open(tmp_path / "a.parquet").fields["label"].classes == ("cat", "dog")
