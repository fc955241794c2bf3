"""Encodings, headers, paths and what is left out, with each piece of advice followed."""

import gzip
import itertools
import re

import pytest
from PIL import Image

import batchwell as bw
from batchwell.formats.tables import text_bytes
from tests.formats.images.samples import make_images, open_text, values
from tests.formats.tables.test_forms import workbook
from tests.support import refused, run_python


@pytest.fixture
def folder(tmp_path):
    return make_images(tmp_path, "a.png", "b.png", "c.png", "my birds/d 1.png")


def saved(folder, text):
    (folder / "table").write_bytes(text if isinstance(text, bytes) else text.encode())
    return folder / "table"


def fields(data):
    """Each field as a list, with labels as their names."""
    found = {name: (values(data, name), field) for name, field in data.fields.items()}
    return {
        name: [f.classes[v] for v in some] if f.classes and not f.shape else some for name, (some, f) in found.items()
    }


@pytest.mark.parametrize("word", ["Größe", "кошка", "猫", "고양이", "mèo", "👩", "5 µm"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"])
@pytest.mark.parametrize("pack", [bytes, gzip.compress])
def test_every_script_in_every_form(folder, word, encoding, pack):
    text = f"file,label\na.png,{word}\nb.png,dog\n"
    assert fields(open_text(folder, pack(text.encode(encoding))))["label"] == [word, "dog"]


@pytest.mark.parametrize("encoding", ["utf-8", "cp1252", "utf-16-le"])
def test_the_first_accent_may_come_late(folder, encoding):
    text = "file,label\n" + f"a.png,{'cat' * 30}\n" * 4000 + "b.png,café\n"
    assert open_text(folder, text.encode(encoding)).fields["label"].classes[0] == "café"


@pytest.mark.parametrize(("word", "encoding"), [("кошка", "cp1251"), ("子猫たち", "cp932")])
def test_another_encoding_must_be_named(folder, word, encoding):
    path = saved(folder, f"file,label\na.png,{word}\nb.png,dog\n".encode(encoding))
    with pytest.raises(bw.DataError, match=r"line 2: .*encoding="):
        bw.open(path)
    assert fields(bw.open(path, encoding=encoding))["label"] == [word, "dog"]


SAVED = {
    "crlf": lambda text: text.replace("\n", "\r\n"),
    "cr": lambda text: text.replace("\n", "\r"),
    "mixed line ends": lambda text: text.replace("\n", "\r\n", 1),
    "no last line end": str.rstrip,
    "blank lines": lambda text: "\n" + text.replace("\n", "\n \n"),
    "trailing spaces": lambda text: text.replace("\n", "  \n"),
    "semicolons": lambda text: text.replace(",", ";"),
    "tabs": lambda text: text.replace(",", "\t"),
    "bars": lambda text: text.replace(",", "|"),
    "spaces": lambda text: text.replace(",", " "),
    "trailing separators": lambda text: text.replace("\n", ",\n"),
    "quotes": lambda text: re.sub("[^,\n]+", r'"\g<0>"', text),
    "excel hint": lambda text: "sep=;\n" + text.replace(",", ";"),
    "comment": lambda text: "# made today\n" + text,
    "mark": lambda text: text.encode("utf-8-sig"),
    "utf-16": lambda text: text.encode("utf-16"),
    "windows-1252": lambda text: text.encode("cp1252"),
    "gzip": lambda text: gzip.compress(text.encode()),
}


@pytest.mark.parametrize("form", SAVED)
@pytest.mark.parametrize("text", ["c.png,café\na.png,dog\n", "7,c.png,café\n8,a.png,dog\n", "x,id\ncafé,c\ndog,a\n"])
def test_each_layout_in_each_form_gives_the_same_rows(folder, text, form):
    found = fields(open_text(folder, SAVED[form](text)))
    assert found == fields(open_text(folder, text))
    assert found["image"] == [2, 0]


def test_gzip_that_is_a_list_damaged_or_too_large(folder, monkeypatch):
    packed = gzip.compress(b"a.png 1\nb.png 0\n" * 50)
    assert values(open_text(folder, packed), "label") == [1, 0] * 50
    with pytest.raises(bw.DataError, match="gzip file is damaged"):
        open_text(folder, packed[:-9])
    monkeypatch.setattr(text_bytes, "MOST_UNPACKED_BYTES", 799)
    with pytest.raises(bw.DataError, match="limit of 799 bytes"):
        open_text(folder, packed)


@pytest.mark.parametrize(
    ("text", "options"),
    [
        ("path:label\na.png:1\nb.png:0\n", {"separator": ":"}),
        ("a.png:1\nb.png:0\n", {"separator": ":"}),
        ("a.png|1\nb.png|0\n", {}),
        ("sep=;\na.png;1\nb.png;0\n", {}),
        ("a.png\t1\nb.png\t0\n", {"separator": "\\t", "header": False}),
        ('from c.png; "draft\n\npath,label\na.png,1\nb.png,0\n', {"header": 3}),
        ("c.png,note\npath,label\na.png,1\nb.png,0\n", {"header": 2}),
        ("1,a.png\n0,b.png\n", {"header": ["label", "path"]}),
        ("2\n# by hand\n1 a.png\n0 b.png\n", {"header": ("label", "path")}),
    ],
)
def test_separator_and_header(folder, text, options):
    assert fields(open_text(folder, text, **options)) == {"image": [0, 1], "path": ["a.png", "b.png"], "label": [1, 0]}


@pytest.mark.parametrize(
    "options",
    [{"header": 0}, {"header": True}, {"header": "id"}, {"header": []}, {"separator": ",,"}, {"encoding": "latin-99"}],
)
def test_wrong_options(folder, options):
    with pytest.raises(ValueError, match=f"{next(iter(options))} must"):
        open_text(folder, "id\na\n", **options)


def test_recipes_and_flags_take_the_options(folder):
    path = saved(folder, "a.png:кот\nb.png:пёс\n".encode("cp1251"))
    data = "{source: table, encoding: cp1251, separator: ':', header: [path, pet]}"
    (folder / "r.yaml").write_text(f"data: {data}\ntrain: {{batch_size: 1}}\n")
    assert fields(bw.Recipe.load(folder / "r.yaml").dataset("train"))["pet"] == ["кот", "пёс"]
    flags = ["--encoding", "cp1251", "--separator", ":", "--header", "path,pet"]
    assert "pet" in run_python("import runpy; runpy.run_module('batchwell', run_name='__main__')", "info", path, *flags)


@pytest.mark.parametrize(
    "text", ["alice,1\nb,0\nc,1\n", "alice,cat\nb,dog\nc,emu\n", "alice\nb\nc\n", "a.pnh,1\nb.png,0\nc.png,1\n"]
)
def test_a_header_that_could_be_a_row(folder, text):
    with pytest.raises(bw.DataError, match=r"line 1: .* could be the header or a row"):
        open_text(folder, text)
    assert values(open_text(folder, text, header=1), "image") == [1, 2]
    with pytest.raises(bw.DataError, match="1 of 3 images are missing"):
        open_text(folder, text, header=False)


@pytest.mark.parametrize("text", ["id,kind\na,cat\nb,dog\n", "0,1\na,cat\nb,dog\n", "c,score\na,1\nb,2\n"])
def test_a_heading_may_be_the_name_of_an_image(folder, text):
    make_images(folder, "id.png", "0.png")
    assert values(open_text(folder, text), "image") == [0, 1]


@pytest.mark.parametrize(
    "text",
    ["Bild,Art\na.png,Hund\nb.png,Katze\n", "Bild,Zahl\na,1\nb,2\n", "Bild,2020\na.png,1\nb.png,2\n", "a,1\nb,2\n"],
)
def test_plain_first_lines_are_quiet(folder, text):
    assert values(open_text(folder, text), "image") == [0, 1]


@pytest.mark.parametrize("text", ["5\na.png 1\nb.png 2\n", "5\nOld Young\na.png 1 1\nb.png -1 1\n"])
def test_a_list_that_is_shorter_than_its_count_is_refused(folder, text):
    with pytest.raises(bw.DataError, match="counts 5 rows, but 2 follow"):
        open_text(folder, text)


@pytest.mark.parametrize(("numbers", "is_kept"), [("01", False), ("12", False), ("11", True), ("73", True)])
def test_a_first_column_without_a_heading_is_kept_unless_it_counts_the_rows(folder, numbers, is_kept):
    data = open_text(folder, ",id,pet\n{},a,dog\n{},b,cat\n".format(*numbers))
    assert ("column_1" in data.fields, values(data, "pet")) == (is_kept, [1, 0])


def test_a_first_id_is_no_count_and_a_hash_no_comment(folder):
    make_images(folder, "7.png", "#8.png")
    assert values(open_text(folder, "7\na\n#8\nb\n"), "path") == ["7", "a", "#8", "b"]
    assert values(open_text(folder, "#N/A\ta.png\n3\tb.png\n"), "image") == [0, 1]


def test_sheets_that_are_hidden_or_have_no_header(folder):
    path = folder / "t.xlsx"
    book = workbook(path, old=[["id", "x"], ["b", 2]], new=[["id", "x"], ["a", 1]])
    book["old"].sheet_state, book.active = "hidden", 1
    book.save(path)
    assert values(bw.open(path), "x") == [1]
    workbook(path, one=[["a.png", 4], ["b.png", 5]], two=[["c.png", 6], ["a.png", 7]])
    assert [values(data, "label") for data in refused(path, "any of the sheets")] == [[4, 5], [6, 7]]


@pytest.mark.parametrize(
    ("text", "others"),
    [
        ("1 a.png\n2 my birds/d 1.png\n", {"column_1": [1, 2]}),
        ("cat a.png 3\ndog my birds/d 1.png 4\n", {"column_1": ["cat", "dog"], "column_3": [3, 4]}),
        ("0\t2.5\ta.png\n1\t1\tmy birds/d 1.png\n", {"column_1": [0, 1], "column_2": [2.5, 1]}),
        ("cat,a\ndog,my birds/d 1\n", {"column_1": ["cat", "dog"]}),
        ("1 /old/a.png\n2 /old/my birds/d 1.png\n", {"column_1": [1, 2]}),
    ],
)
def test_the_path_in_any_column(folder, text, others):
    found = fields(open_text(folder, text))
    del found["path"]
    assert found == {"image": [0, 3], **others}


@pytest.mark.parametrize("prefix", ["/project/set/", "C:\\Users\\Ana Li\\set\\", "\\\\server\\share\\", "D:/"])
@pytest.mark.parametrize("form", ["{0}a.png 1\n{0}my birds/d 1.png 0\n", "x,Bild\n1,{0}a\n0,{0}my birds\\d 1\n"])
def test_the_prefix_of_another_machine_is_dropped(folder, prefix, form):
    assert values(open_text(folder, form.format(prefix)), "image") == [0, 3]


def test_a_prefix_is_dropped_only_where_one_fits(folder):
    make_images(folder, "x.png", "y.png", "val/a.png", "val/b.png")
    with pytest.raises(bw.DataError, match="could stand for any of"):
        open_text(folder, "/old/val/a.png 1\n/old/val/b.png 0\n")
    assert values(bw.open(folder / "labels.csv", root="val"), "image") == [2, 3]
    for text in ("/old/a.png\n/old/gone.png\n", "/old/a.png\n/new/b.png\n", "old/a.png\nold/b.png\n"):
        with pytest.raises(bw.DataError, match="images are missing"):
            open_text(folder, text)


@pytest.mark.parametrize("text", ["file,x\nc.png,1\na,2\nb.png,3\n", "/old/c.png 1\n/old/a.png 2\n/old/b.png 3\n"])
def test_zip_pairs_by_name(folder, text):
    make_images(folder / "masks", "a.png", "b.png", "c.png")
    masks = bw.open(folder / "masks", fields={"mask": "image"}, kinds={"mask": "mask"})
    table = open_text(folder, text, fields=["image"])
    assert values(bw.zip(table, masks), "mask") == [2, 0, 1]
    assert values(bw.zip(masks, table), "image") == [0, 1, 2]


def test_stems_that_repeat_keep_their_folders(tmp_path):
    make_images(tmp_path / "images", "cat/1.png", "dog/1.png")
    table = open_text(tmp_path, "images/dog/1.png 5\nimages/cat/1.png 6\n", fields={"x": "label"})
    assert values(bw.zip(bw.open(tmp_path / "images"), table), "x") == [6, 5]


@pytest.mark.parametrize(
    ("text", "options", "match", "name", "expected"),
    [
        ("id,x\nd 1,1\n", {}, "images are missing", "id", [["d 1"], ["d 1"]]),
        ("p,q\na.png,b.png\n", {}, "all name images", "image", [[0], [1], [0]]),
        ("id;x\na;1.234\n", {}, "ambiguous", "x", [[1234], [1.234], ["1.234"]]),
        ("id,x,y\na,1.5,-\nb,-,2.5\n", {"text": "y"}, "not a number", "x", [["1.5", "-"]]),
        ("id,x\na,1.5kg\nb,2kg\n", {}, "with a unit", "x", [["1.5kg", "2kg"]]),
        ("id,x\na,5%\nb,10%\n", {}, "with a unit", "x", [["5%", "10%"]]),
        (f"id,x\na,{'9' * 30}\n", {}, "too large", "x", [["9" * 30]]),
        ("id,x\na,Cat\nb,cat\n", {}, "may be one class", "x", [["cat", "cat"], ["Cat", "cat"], ["Cat", "cat"]]),
        ("id,x\n\na,1\n", {"header": 2}, "blank line", "x", [[1]]),
    ],
)
def test_each_choice_of_a_refusal_works(folder, monkeypatch, text, options, match, name, expected):
    monkeypatch.chdir(folder)
    path = saved(folder, text)
    readings = refused(path, match, **options)
    assert [fields(data)[name] for data in readings] == expected


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252"])
def test_short_files_in_every_documented_encoding(tmp_path, encoding):
    Image.new("L", (2, 2)).save(tmp_path / "0.png")
    words = ["cat", "café", "été", "größe", "niño", "€5", "“a”"]
    words += [] if encoding == "cp1252" else ["猫", "кот", "γάτα", "قطة", "🐱", "고양이"]
    for word, count, end in itertools.product(words, (1, 2, 200), ("\n", "\r\n")):
        (tmp_path / "t.csv").write_bytes((f"id,label{end}" + f"0,{word}{end}" * count).encode(encoding))
        assert bw.open(tmp_path / "t.csv").fields["label"].classes == (word,)
