"""Tests tables that name no images against pandas, and folders with metadata against `datasets`."""

import gc
import gzip
import json
import shutil

import datasets
import numpy as np
import pandas as pd
import pytest
from PIL import Image

import batchwell as bw
from batchwell import transforms as T
from tests.support import assert_same, refused


def saved(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text, "utf-8")
    return path


def random_frame(rng, count=150):
    frame = pd.DataFrame({"id": np.arange(count) + 5, "x": rng.standard_normal(count) * 10.0 ** rng.integers(-9, 9)})
    frame["count"] = rng.integers(-5, 5, count)
    frame["age"] = np.where(rng.random(count) < 0.2, np.nan, rng.integers(90, size=count))
    frame["town"] = rng.choice(["Oslo", "São Paulo", "New York, NY"], count)
    frame["review"] = [f'It was, in a word or {n % 3}, "fine" by me' for n in range(count)]
    frame["code"] = [f"k{n}" for n in range(count)]
    return frame


WRITERS = {
    "a.csv": lambda frame, path: frame.to_csv(path, index=False),
    "indexed.csv.gz": lambda frame, path: frame.to_csv(path),
    "a.tsv": lambda frame, path: frame.to_csv(path, sep="\t", index=False, encoding="utf-16"),
    "excel.csv": lambda frame, path: frame.to_csv(path, sep=";", decimal=",", index=False, encoding="cp1252"),
    "a.data": lambda frame, path: frame.to_csv(path, index=False),
    "a.jsonl": lambda frame, path: path.write_text(json_lines(frame)),
    "lines.json.gz": lambda frame, path: path.write_bytes(gzip.compress(json_lines(frame).encode("utf-8-sig"))),
    "a.xlsx": lambda frame, path: frame.to_excel(path, index=False),
    "frame": None,
}


def json_lines(frame):
    return "".join(
        json.dumps({k: v if v == v else None for k, v in row.items()}) + "\n" for row in frame.to_dict("records")
    )


@pytest.mark.parametrize("name", WRITERS)
@pytest.mark.parametrize("seed", range(3))
def test_a_table_gives_what_pandas_holds(tmp_path, name, seed):
    frame = random_frame(np.random.default_rng(seed))
    if name == "a.xlsx":
        frame["x"] = frame["x"].map(lambda value: float(f"{value:.12g}"))
    if WRITERS[name]:
        WRITERS[name](frame, tmp_path / name)
    data = bw.open(tmp_path / name if WRITERS[name] else frame)
    batch = data[:]
    assert list(batch) == list(frame)
    for column in ("id", "x", "count", "age"):
        assert_same(batch[column], frame[column].to_numpy())
    assert batch["town"] == frame["town"].tolist()
    assert (batch["review"], batch["code"]) == (frame["review"].tolist(), frame["code"].tolist())


@pytest.mark.parametrize("options", [{"delimiter": ","}, {}, {"header": "a b c"}, {"delimiter": "\t", "fmt": "%.4f"}])
def test_numbers_that_numpy_saved(tmp_path, options):
    values = np.random.default_rng(0).integers(-99, 99, (70, 3)) / 8
    np.savetxt(tmp_path / "a.txt", values, **options)
    data = bw.open(tmp_path / "a.txt")
    assert list(data.fields) == (list("abc") if "header" in options else ["column_1", "column_2", "column_3"])
    assert_same(next(iter(bw.Loader(data, 70, transforms=T.Stack(list(data.fields), "x"), output="x"))), values)


@pytest.mark.parametrize(
    "last", ["7,8.5", "7.0,8", "007,8", ",8", "7,", '"7",8', " 7 , 8 ", "-0,1e3", f"{2**60},1", "+7,.5"]
)
def test_a_table_of_only_numbers_is_read_as_it_is_beside_words(tmp_path, last):
    rows = [f"{n},{n}.125" for n in range(200)] + [last]
    alone = bw.open(saved(tmp_path / "a.csv", "\n".join(["n,x", *rows])))
    beside = bw.open(
        saved(tmp_path / "b.csv", "\n".join(f"{row},word" for row in ["n,x", *rows]).replace("word", "w", 1))
    )
    assert_same(alone[:], beside.select("n", "x")[:])


@pytest.mark.parametrize(
    ("text", "names", "rows"),
    [
        ("5.1,setosa\n4.9,setosa\n6.0,virginica\n", ["column_1", "column_2"], 3),
        ("colour,size\nred,big\nblue,big\n", ["colour", "size"], 2),
        ("Survey of spring,,\n\nx,y,z\n1,2,3\n", ["x", "y", "z"], 1),
        (",0,1\n0,0.5,2\n1,1.5,3\n", ["0", "1"], 2),
        (",x\n7,1\n3,2\n", ["column_1", "x"], 2),
        ("height\n1.5\n1.7\n", ["height"], 2),
    ],
)
def test_the_header_is_told_by_the_types(tmp_path, text, names, rows):
    data = bw.open(saved(tmp_path / "a.csv", text))
    assert (list(data.fields), len(data)) == (names, rows)


@pytest.mark.parametrize("text", ["0,1,2\n5,3,9\n4,4,1\n", "land,1990,1995\nPeru,3,4\nChad,5,6\n"])
def test_a_first_row_that_could_be_either_is_refused(tmp_path, text):
    assert list(map(len, refused(saved(tmp_path / "a.csv", text), "line 1: .* could be"))) == [2, 3]


def test_a_last_row_of_totals_is_left_out_and_a_lone_header_is_refused(tmp_path):
    assert len(bw.open(saved(tmp_path / "a.csv", "word,x\na,1\nb,2\nTotal,3\n"))) == 2
    assert len(bw.open(saved(tmp_path / "a.csv", "word,x\na,1\nb,2\nTotal,7\n"))) == 3
    with pytest.raises(bw.DataError, match="no rows below the header"):
        bw.open(saved(tmp_path / "a.csv", "a,b,c\n"))


def test_the_options_of_label_tables_apply(tmp_path):
    path = saved(tmp_path / "a.csv", "zip,label,tags,fold\n01234,,a b,train\n99999,1,b,test\n01234,0,a,train\n")
    data = bw.open(
        path, split="train", split_column="fold", text="zip", multilabel="tags", fields=["zip", "label", "tags"]
    )
    assert_same(
        data[:], {"zip": ["01234"] * 2, "label": np.array([np.nan, 0]), "tags": np.array([[1, 1], [1, 0]], "f4")}
    )


@pytest.mark.parametrize(
    ("last", "cause"),
    [("1.5x,2", r"'1\.5x' in 'x' is not a number"), ("1,2,3", "has 3 cells"), ("1e999,2", "too large")],
)
@pytest.mark.parametrize("count", [3, 300])
def test_a_slip_is_named_by_its_line(tmp_path, last, cause, count):
    with pytest.raises(bw.DataError, match=f"a.csv, line {count + 2}: .*{cause}"):
        bw.open(saved(tmp_path / "a.csv", "x,y\n" + "".join(f"{n}.25,1\n" for n in range(count)) + last))


def test_a_table_whose_images_are_missing_is_not_taken_for_a_plain_one(tmp_path):
    for text in ("image_id,y\nq7,1\nq8,0\n", "url,y\nhttp://a.test/1.jpg,1\n"):
        (plain,) = refused(saved(tmp_path / "far/a/a.csv", text), "images are missing")
        assert "image" not in plain.fields
    (tmp_path / "train").mkdir()
    Image.new("RGB", (2, 2)).save(tmp_path / "train/7.png")
    assert "image" in refused(saved(tmp_path / "a.csv", "id,y\n7,1\n"), "images are missing")[0].fields


@pytest.mark.parametrize(
    "form",
    ["%Y-%m-%d", "%Y/%m/%d", "%d.%m.%Y", "%d/%m/%Y", "%m/%d/%Y", "%d %b %Y", "%Y-%m-%dT%H:%M:%S", "%m/%d/%Y %H:%M"],
)
def test_dates_in_any_spelling(tmp_path, form):
    days = pd.to_datetime(["2021-02-03", "2020-10-25", None])
    pd.DataFrame({"day": days, "n": range(3)}).to_csv(tmp_path / "a.csv", index=False, date_format=form)
    np.testing.assert_array_equal(bw.open(tmp_path / "a.csv")[:]["day"], days.to_numpy())


@pytest.mark.parametrize(
    ("cells", "cause"),
    [
        ("03/04/2020 05/06/2020", "line 2: .* day and month"),
        ("2020-01-02 2020-02-30 2020-03-01", "line 3: .* not a date"),
        ("cm 170 180", "line 2: 'cm' .* not a number"),
    ],
)
def test_a_cell_that_does_not_fit_is_refused_with_its_line(tmp_path, cells, cause):
    *_, data = refused(saved(tmp_path / "a.csv", "\n".join(["x", *cells.split()])), cause)
    assert data[:]["x"] == cells.split()


def test_codes_that_are_often_digits_and_a_column_of_phrases_stay_text(tmp_path):
    for cells in (["113803", "PC 17599", "373450", "A/5 2117", "330877", "W. 6608", "17463"], ["a b", "c d", "e f"]):
        assert bw.open(saved(tmp_path / "a.csv", "\n".join(["ticket", *cells])))[:]["ticket"] == cells


def test_a_first_cell_may_have_more_lines_than_are_looked_at(tmp_path):
    texts = ["A line; and more\n" * 99 + "End", "Short"]
    pd.DataFrame({"text": texts, "n": 1}).to_csv(tmp_path / "a.csv", index=False)
    assert bw.open(tmp_path / "a.csv")[:]["text"] == texts


def test_a_bare_na_among_quoted_names_is_a_blank(tmp_path):
    data = bw.open(saved(tmp_path / "a.csv", '"n","class"\n1,"NA"\n2,NA\nNA,"EU"\n'))
    assert (data.fields["class"].classes, data[:]["class"].tolist()) == (("EU", "NA"), [1, -1, 0])


@pytest.mark.parametrize("texts", [['"Hi', "there", 'you"'], ['"Hi" there', '""', "you"]])
def test_quotes_among_tabs_may_be_plain_characters(tmp_path, texts):
    path = saved(tmp_path / "a.tsv", "n\ttext\n" + "".join(f"1\t{text}\n" for text in texts))
    assert bw.open(path)[:]["text"] == texts
    pd.DataFrame({"n": 1, "text": [*texts, "a\tb\nc"]}).to_csv(path, sep="\t", index=False)
    assert bw.open(path)[:]["text"] == [*texts, "a\tb\nc"]


@pytest.mark.parametrize(("dtype", "highest"), [("<u2", 50_257), ("<u2", 65), ("<u4", 128_000), ("<f4", 1000)])
def test_bare_numbers_are_no_table(tmp_path, dtype, highest):
    for seed in range(5):
        (np.random.default_rng(seed).random(50_000) ** 4 * highest).astype(dtype).tofile(tmp_path / "a.bin")
        with pytest.raises(bw.DataError, match="dtype="):
            bw.open(tmp_path / "a.bin")


def test_json_keeps_its_text_and_gives_arrays_and_nested_names(tmp_path):
    rows = [
        {
            "text": " a\ufffd\n",
            "ids": [1, 2],
            "v": [0.5, 1],
            "meta": {"ok": True},
            "turns": [{"role": "me"}],
            "odd": [[1], 2],
        },
        {"text": "", "ids": [], "v": [2, 3], "meta": {"ok": False}, "turns": [], "odd": None},
    ]
    path = saved(tmp_path / "a.jsonl", "\n\n".join(json.dumps(row, ensure_ascii=False) for row in rows))
    expected = {
        "text": [" a\ufffd\n", ""],
        "ids": [np.array([1, 2]), np.zeros(0, int)],
        "v": [np.array([0.5, 1]), np.array([2.0, 3])],
    }
    expected |= {"meta/ok": np.array([True, False]), "turns/role": [["me"], []]}
    batch = bw.open(path)[:]
    assert batch.pop("odd") == [[[1], 2], None]
    assert_same(batch, expected)


@pytest.mark.parametrize("line", [b'{"x": 2', b"[1]", b'{"x": "\xff"}', b'{"x": ' + b"[" * 9999])
def test_a_bad_line_of_json_is_named(tmp_path, line):
    (tmp_path / "a.jsonl").write_bytes('{"x": "é"}\n\n'.encode() + line)
    with pytest.raises(bw.DataError, match=r"a\.jsonl, line 3: "):
        bw.open(tmp_path / "a.jsonl", encoding="utf-8")


def test_a_dataframe_keeps_its_types_and_its_blank_rows():
    frame = pd.DataFrame({"x": np.array([1, np.nan], "f4"), "when": pd.to_datetime(["2020-01-02", None])})
    frame["level"], frame["v"] = pd.Categorical(["lo", None], ["lo", "hi"]), [np.ones(2, "f4"), None]
    data = bw.open(frame)
    assert data.fields["level"].classes == ("lo", "hi")
    expected = {"x": frame["x"].to_numpy(), "when": frame["when"].to_numpy(), "level": np.array([0, -1])}
    assert_same(data[:], expected | {"v": [np.ones(2, "f4"), np.ones(0, "f4")]})


def images(folder, *names):
    for number, name in enumerate(names):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        Image.new("RGB", (2, 2), number).save(folder / name)
    return folder


METADATA = {
    "metadata.csv": "file_name,label,text\nx/b.png,1,A dog\na.png,0,A cat\n",
    "metadata.jsonl": '{"file_name": "x/b.png", "label": 1, "text": "A dog"}\n'
    '{"file_name": "a.png", "label": 0, "text": "A cat"}\n',
}


# `datasets` leaves the table open.
@pytest.mark.filterwarnings("ignore::ResourceWarning")
@pytest.mark.parametrize("name", METADATA)
@pytest.mark.parametrize("places", [[""], ["train/", "test/"], ["data/train/", "data/test/"]])
@pytest.mark.parametrize("zipped", [False, True])
def test_metadata_gives_what_datasets_gives(tmp_path, name, places, zipped):
    folder = images(tmp_path / "set", *(place + image for place in places for image in ("a.png", "x/b.png")))
    for place in places:
        saved(folder / place / name, METADATA[name])
    data = bw.open(shutil.make_archive(tmp_path / "set", "zip", tmp_path, "set") if zipped else folder)
    for split, theirs in datasets.load_dataset(
        "imagefolder", data_dir=str(folder), cache_dir=str(tmp_path / "c")
    ).items():
        batch = (data.split(split) if data.splits else data)[:]
        assert_same(batch["image"], list(map(np.asarray, theirs["image"])))
        assert (batch["label"].tolist(), batch["text"]) == (list(theirs["label"]), list(theirs["text"]))
    gc.collect()


def test_numbered_file_names_are_no_numbers_with_a_unit(tmp_path):
    images(tmp_path, "1.png", "2.png")
    saved(tmp_path / "metadata.csv", "file_name,label,notes\n1.png,dog,1.txt\n2.png,cat,2.txt\n")
    batch = bw.open(tmp_path)[:]
    assert (batch["path"], batch["notes"]) == (["1.png", "2.png"], ["1.txt", "2.txt"])


@pytest.mark.parametrize(
    "stage", [{"species": [T.OneHot(2)]}, {"species": [T.Cast("int64")]}, T.Stack(["length", "species"], "x")]
)
def test_a_transform_of_text_says_how_to_get_class_numbers(tmp_path, stage):
    saved(tmp_path / "iris.csv", "length,species\n5.1,setosa\n7.0,versicolor\n")
    with pytest.raises(ValueError, match="open the data with classes="):
        bw.Loader(bw.open(tmp_path / "iris.csv"), 2, transforms=stage)
    numbered = bw.open(tmp_path / "iris.csv", classes={"species": ["setosa", "versicolor"]})
    assert len(list(bw.Loader(numbered, 2, transforms=stage))) == 1


@pytest.mark.parametrize("suffix", ["csv", "jsonl", "parquet"])
def test_none_in_classes_takes_those_of_the_column_with_trainings_first(tmp_path, suffix):
    for split, species in (("train", ["setosa", "virginica"]), ("test", ["virginica", "alba"])):
        frame, path = pd.DataFrame({"length": [5.1, 7.0], "species": species}), tmp_path / f"{split}.{suffix}"
        if suffix == "jsonl":
            frame.to_json(path, orient="records", lines=True)
        else:
            getattr(frame, f"to_{suffix}")(path, index=False)
    data = bw.open(path, classes={"species": None})
    assert data.fields["species"].classes == ("setosa", "virginica", "alba")
    assert data.column("species").tolist() == [1, 2]
    assert len(bw.open(path, split="all[:50%]")) == 1


def test_classes_for_one_column_leave_another_to_follow_the_training_file(tmp_path):
    saved(tmp_path / "train.csv", "size,label\nbig,cat\nsmall,dog\n")
    test = bw.open(saved(tmp_path / "test.csv", "size,label\nbig,dog\nbig,dog\n"), classes={"size": ["small", "big"]})
    assert (test.column("size").tolist(), test.column("label").tolist()) == ([1, 1], [1, 1])


def test_splits_share_their_classes_and_one_may_lack_metadata(tmp_path):
    images(tmp_path, "train/a.png", "train/b.png", "val/a.png", "test/a.png")
    saved(tmp_path / "train/metadata.csv", "file_name,label\na.png,dog\nb.png,cat\n")
    saved(tmp_path / "val/metadata.jsonl", '{"file_name": "a.png", "label": "dog"}')
    data = bw.open(tmp_path)
    assert [data.split(split)[:]["label"].tolist() for split in ("train", "val")] == [[1, 0], [1]]
    assert (list(data.split("test").fields), data.split("test")[0]["path"]) == (
        ["image", "file_name", "path"],
        "test/a.png",
    )


def test_class_folders_keep_their_label_and_masks_and_boxes_are_read(tmp_path):
    images(tmp_path, "cat/a.png", "dog/b.png")
    rows = [{"file_name": "dog/b.png", "mask_file_name": "cat/a.png", "objects": {"bbox": [[1.0, 2, 3, 4]]}}]
    rows += [{"file_name": "cat/a.png", "mask_file_name": "dog/b.png", "objects": {"bbox": []}}]
    saved(tmp_path / "metadata.jsonl", "\n".join(map(json.dumps, rows)))
    batch = bw.open(tmp_path, kinds={"objects/bbox": "boxes"})[:]
    assert (batch["label"].tolist(), [mask[0, 0, 0] for mask in batch["mask"]]) == ([1, 0], [0, 1])
    assert_same(batch["objects/bbox"], [np.array([[1.0, 2, 3, 4]]), np.zeros((0, 4))])


@pytest.mark.parametrize("heading", ["file_name", "Filename", "image", "path"])
def test_images_that_the_metadata_lacks_are_refused(tmp_path, heading):
    saved(images(tmp_path, "a.png", "b.png") / "metadata.csv", f"{heading},pet\nb.png,cat\n")
    with pytest.raises(bw.DataError, match=r"1 images are not in the metadata.*'a.png'"):
        bw.open(tmp_path)
    with pytest.warns(bw.LayoutWarning, match="1 images are not in the metadata"):
        assert bw.open(tmp_path, missing="drop").fields["pet"].classes == ("cat",)
    assert [len(bw.open(tmp_path, format=name)) for name in ("table", "folder")] == [1, 2]


@pytest.mark.parametrize("name", ["gone.png", "../secret.png", "{}/secret.png"])
def test_metadata_names_only_images_in_its_folder(tmp_path, name):
    images(tmp_path, "secret.png", "set/a.png")
    saved(tmp_path / "set/metadata.csv", f"file_name,y\na.png,0\n{name.format(tmp_path)},1\n")
    with pytest.raises(bw.DataError, match=r"metadata.csv: 1 of 2 images are missing.*line 3"):
        bw.open(tmp_path / "set")
