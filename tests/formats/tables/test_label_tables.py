import csv
import gc
import pickle
import re
import sys
import unicodedata

import numpy as np
import pytest

import batchwell as bw
from tests.formats.images.samples import contents, make_images, open_text, png, values
from tests.support import DATA, assert_same, corpus_files


@pytest.fixture
def folder(tmp_path):
    return make_images(tmp_path, "a.png", "b.png", "c.png")


def labelled(folder, *cells, **options):
    """The values and classes of a column `x` that holds `cells`."""
    rows = "".join(f'{name},"{cell}"\n' for name, cell in zip("abc", cells, strict=False))
    data = open_text(folder, "id,x\n" + rows, **options)
    return values(data, "x"), data.fields["x"].classes


def test_the_recorded_table_gives_the_recorded_values():
    data = bw.open(DATA / "csv/train.csv", root=DATA / "csv/img", multilabel="tags")
    data = pickle.loads(pickle.dumps(data))
    with np.load(DATA / "csv/expected.npz") as expected:
        assert_same(np.stack(data[:]["image"]), expected["images"])
        assert_same(data[[4, 0, 0, 3]]["tags"], expected["labels"][[4, 0, 0, 3]])
        assert data.fields["tags"].classes == tuple(expected["classes"])
    assert data[1]["image_name"] == "train_1"


@pytest.mark.parametrize(
    ("cells", "options", "expected"),
    [
        (["10", "2", ""], {}, ([10.0, 2.0, np.nan], None)),
        (["-9223372036854775808", "+1"], {}, ([-(2**63), 1], None)),
        (["1e3", "inf"], {}, ([1000, np.inf], None)),
        (["", ""], {}, ([np.nan, np.nan], None)),
        (["b", "NA", "None"], {}, ([2, 0, 1], ("NA", "None", "b"))),
        (["nan", "NA"], {}, ([np.nan, np.nan], None)),
        (["007", "7", "1e3"], {}, ([0, 2, 1], ("007", "1e3", "7"))),
        (["1", "2", "other"], {"classes": ["1", "2", "other"]}, ([0, 1, 2], ("1", "2", "other"))),
        (["TRUE", "false"], {}, ([True, False], None)),
        (["Cat", "cat.", "N/A"], {"classes": ["dog", "cat"]}, ([1, 1, -1], ("dog", "cat"))),
        (["007", " NA", ""], {"text": ["x"]}, (["007", "NA", ""], None)),
        (["cat", "", "dog"], {"classes": ["dog", "emu", "cat"]}, ([2, -1, 0], ("dog", "emu", "cat"))),
        (["1", "0", "-1"], {"classes": ["cat", "dog"]}, ([1, 0, -1], ("cat", "dog"))),
        (["9", "3"], {"classes": {"x": np.array([3, 9])}}, ([1, 0], ("3", "9"))),
        (["02", "0.0", "NA"], {"classes": 3}, ([2, 0, -1], ("0", "1", "2"))),
        (["3 0", "", "3.0"], {"multilabel": "x"}, ([[1, 0, 0, 1], [0, 0, 0, 0], [0, 0, 0, 1]], tuple("0123"))),
        (["1"], {"multilabel": "X", "classes": 3}, ([[0, 1, 0]], ("0", "1", "2"))),
        (["No Finding", "a|b"], {"multilabel": "x"}, ([[1, 0, 0], [0, 1, 1]], ("No Finding", "a", "b"))),
        (["No Finding"], {"multilabel": "x", "classes": ["a", "No Finding"]}, ([[0, 1]], ("a", "No Finding"))),
        (["['a b', 'c']", "[]"], {"multilabel": ["x"]}, ([[1, 1], [0, 0]], ("a b", "c"))),
        ([""], {"multilabel": "x", "classes": ["a"]}, ([[0]], ("a",))),
    ],
)
def test_label_rules(folder, cells, options, expected):
    np.testing.assert_equal(labelled(folder, *cells, **options), expected)


@pytest.mark.parametrize("cells", [["0.5", "-1", ""], ["1", "-1", "n/a"]])
def test_a_blank_is_nan_where_minus_one_could_be_a_value(folder, cells):
    np.testing.assert_array_equal(labelled(folder, *cells)[0], [float(cells[0]), -1, np.nan])


@pytest.mark.parametrize(
    ("cells", "options", "error", "message"),
    [
        (["cat", "emu"], {"classes": ["cat"]}, bw.DataError, "line 3: 'emu' in 'x' is not one of the 1 classes"),
        (["cat", "0"], {"classes": ["cat"]}, bw.DataError, "line 3: '0'"),
        (["1", "3"], {"classes": 3}, bw.DataError, "line 3: '3'"),
        (["a", "a b"], {"multilabel": "x", "classes": ["a"]}, bw.DataError, "line 3: .* has the tag 'b'"),
        (["1", "2", "other"], {}, bw.DataError, "line 4: 'other' in 'x' is not a number"),
        (["", ""], {"multilabel": "x"}, bw.DataError, "no tags"),
        (["1", "2"], {"multilabel": {"y": ["x"]}}, bw.DataError, "line 3: '2' in 'x' is neither 0 nor 1"),
        (["1"], {"multilabel": {"id": ["x"]}}, ValueError, "already a field 'id'"),
        (["1"], {"multilabel": "x", "text": "x"}, ValueError, "both text and tags"),
        (["1"], {"multilabel": "tags"}, ValueError, "Unknown column in multilabel=.*'id', 'x'"),
        (["1"], {"multilabel": True}, TypeError, "names of columns"),
        (["1"], {"classes": "abc"}, TypeError, "a list of names, a count"),
        (["1"], {"classes": ["a", "a"]}, ValueError, "repeated"),
        (["1"], {"classes": 10**12}, ValueError, "from 1 to"),
        (["1"], {"fields": ["y"]}, ValueError, "'image', 'id', 'x'"),
        (["1"], {"decimal": ";"}, ValueError, "Unknown decimal"),
        (["1"], {"multi_label": "x"}, TypeError, "Did you mean 'multilabel'"),
        (["a", ""], {"split_column": "x"}, bw.DataError, "line 3: a blank cell in 'x' names no split"),
    ],
)
def test_wrong_labels_and_options(folder, cells, options, error, message):
    with pytest.raises(error, match=message):
        labelled(folder, *cells, **options)


def test_columns_of_flags_make_one_vector_in_the_order_given(folder):
    data = open_text(folder, "id,p,q\na,1,0.0\nb,0,FALSE\nc,1,True\n", multilabel={"tags": ["q", "p"]})
    assert (values(data, "tags"), data.fields["tags"].classes) == ([[0, 1], [0, 0], [1, 1]], ("q", "p"))
    assert list(data.fields) == ["image", "id", "p", "q", "tags"]


def test_bare_classes_go_to_the_one_column_that_they_fit(folder):
    table = "id,fold,kind,colour\na,0,cat,red\n"
    assert values(open_text(folder, table, classes=["dog", "cat"], text="colour"), "kind") == [1]
    assert open_text(folder, table, classes=5).fields["fold"].classes == tuple("01234")
    with pytest.raises(bw.DataError, match=r"classes=\{'kind': "):
        open_text(folder, table, classes=["dog", "cat"])
    assert list(open_text(folder, "id\na\n", classes=["dog", "cat"]).fields) == ["image", "id"]


def test_a_split_column_gives_splits_with_one_class_list(folder):
    data = open_text(folder, "id,kind,is_valid\na,dog,False\nb,emu,True\nc,cat,False\n", split_column="is_valid")
    assert data.splits == ("False", "True")
    assert [values(data.split(name), "kind") for name in data.splits] == [[1, 0], [2]]
    assert values(data.split("True+False[1:]"), "image") == [1, 2]


def test_a_column_that_is_left_out_is_not_parsed(folder):
    assert list(open_text(folder, "id,x\na,1.5\nb,?\n", fields={"y": "image"}).fields) == ["y"]


def test_a_path_column_called_image_becomes_path_and_rows_may_repeat(folder):
    data = open_text(folder, "x,image\n1,b.png\n1,b.png\n")
    assert [(name, values(data, name)) for name in data.fields] == [
        ("image", [1, 1]),
        ("x", [1, 1]),
        ("path", ["b.png", "b.png"]),
    ]


def test_two_columns_of_files_need_a_choice_or_a_kind(folder):
    table = "left,right\na.png,b.png\n"
    with pytest.raises(bw.DataError, match="'left', 'right' all name images"):
        open_text(folder, table)
    assert values(open_text(folder, table, path_column="right"), "image") == [1]
    data = open_text(folder, table, kinds={"right": "mask"})
    assert (values(data, "image"), values(data, "right"), data[0]["right"].shape) == ([0], [1], (2, 2))


def test_integer_labels_are_not_taken_for_the_images(tmp_path):
    assert list(open_text(make_images(tmp_path, "0.png"), "id,x\ngone,0\n").fields) == ["id", "x"]


def test_missing_images_are_counted_with_examples(folder):
    (folder / "folder.png").mkdir()
    (folder / "link.png").symlink_to(folder / "nowhere")
    with pytest.raises(bw.DataError) as caught:
        open_text(folder, "id,x\na,1\n\nfolder.png,1\nlink,1\nno/b,1\nz,1\n")
    assert "4 of 5 images are missing" in str(caught.value)
    assert "(first: 'folder.png', line 4; 'link', line 5; 'no/b', line 6)" in str(caught.value)
    with pytest.warns(bw.LayoutWarning, match="4 rows"):
        assert values(bw.open(folder / "labels.csv", missing="drop"), "image") == [0]


def test_the_root_that_the_error_suggests_works_in_any_spelling(tmp_path, monkeypatch):
    make_images(tmp_path, "pictures/train/a.png")
    with pytest.raises(bw.DataError, match=re.escape(f"root={str(tmp_path / 'pictures/train')!r}")):
        open_text(tmp_path, "id,x\na,1\n")
    beside = bw.open(tmp_path / "labels.csv", root="pictures/train/")
    monkeypatch.chdir(tmp_path / "pictures")
    relative = bw.open("../labels.csv", root="train")
    monkeypatch.undo()
    assert contents(beside) == contents(relative)
    with pytest.raises(bw.DataError, match="no such folder"):
        bw.open(tmp_path / "labels.csv", root="nowhere")


def test_names_that_fit_several_files_or_have_lost_their_zeros(folder):
    make_images(folder, "a.jpg", "007.png", "b.txt")
    with pytest.raises(bw.DataError, match=r"line 3: 'a' could be any of 'a.jpg', 'a.png'"):
        open_text(folder, "id\nb\na\n")
    with pytest.raises(bw.DataError, match="leading zeros"):
        open_text(folder, "image_id\n7\n")


def test_accents_match_however_they_are_coded(tmp_path):
    make_images(tmp_path, unicodedata.normalize("NFD", "été/café.png"))
    assert values(open_text(tmp_path, "id\nété/café\nété/café.png\n"), "image") == [0, 0]


def test_an_open_table_holds_no_object_for_each_row(folder):
    def blocks(rows):
        data = open_text(folder, "id,kind,tags,x\n" + "a.png,cat,p q,0.5\n" * rows, multilabel="tags")
        gc.collect()
        return len(data), sys.getallocatedblocks()

    blocks(1)
    (_, few), (count, many) = blocks(1), blocks(20_000)
    assert count == 20_000
    assert many - few < 2_000


def test_a_long_cell_within_the_limit_leaves_the_csv_module_as_it_was(folder):
    before = csv.field_size_limit()
    assert labelled(folder, "1 " * 500_000 + "1", text="x")[0] == ["1 " * 500_000 + "1"]
    assert csv.field_size_limit() == before


@pytest.mark.parametrize("path", corpus_files("tables"), ids=lambda path: path.name)
def test_every_public_table_that_names_images_opens(tmp_path, path):
    with path.open(newline="") as file:
        rows = list(csv.reader(file)) if path.suffix == ".csv" else [None, *map(str.split, file)]
    header, rows = rows[0], rows[1:]
    if rows[0][0].isdigit():
        with pytest.raises(bw.DataError, match="names images"):
            bw.open(path, root=tmp_path)
        return
    for row in rows:
        image = tmp_path / (row[0].lstrip("/") + ("" if "." in row[0] else ".png"))
        image.parent.mkdir(parents=True, exist_ok=True)
        image.write_bytes(png(len(row[0])))
    data = bw.open(path, root=tmp_path)
    assert values(data, header[0] if header else "path") == [row[0] for row in rows]
    assert values(data, "image") == [len(row[0]) for row in rows]
    if header:
        for column, name in enumerate(header[1:], 1):
            classes = data.fields[name].classes
            found = [classes[label] if classes else str(label) for label in values(data, name)]
            assert found == [row[column] for row in rows]
    elif len(rows[0]) > 1:
        assert np.reshape(values(data, "label"), (len(rows), -1)).tolist() == [list(map(int, r[1:])) for r in rows]
    else:
        assert "label" not in data.fields
