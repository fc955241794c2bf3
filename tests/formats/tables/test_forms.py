"""The same table, saved in the ways that people save it."""

import datetime
import re
import subprocess
import sys
import unicodedata
import zipfile

import numpy as np
import pytest

import batchwell as bw
from tests.formats.images.samples import make_images, open_text, values


def contents(data):
    """Each field and its values, spelt so that NaN equals NaN."""
    return {name: (field, str(values(data, name))) for name, field in data.fields.items()}


ROWS = [
    ["id", "label", "tags", "score", "count"],
    ["007", "NA", "haze road", "1.5", "3"],
    ["1e3", "café au lait", "", "-0.25", "1200"],
    ["7", "dog", "road", "1234.5", ""],
    ["sub/x.y", "", "haze", "2", "0"],
]


def text(rows=ROWS, separator=",", end="\n", cell="{}"):
    return "".join(separator.join(map(cell.format, row)) + end for row in rows)


CLEAN = text()
FORMS = {
    "semicolons": text(separator=";"),
    "tabs": text(separator="\t"),
    "bars": text(separator="|"),
    "crlf": text(end="\r\n"),
    "cr": text(end="\r"),
    "no last line end": CLEAN.rstrip(),
    "quotes": text(cell='"{}"'),
    "spaces": text(cell="  {} "),
    "spaces round quotes": text(cell=' "{}" '),
    "blank rows": "\n" + text(end="\n\n  \n,,,,\n"),
    "trailing separators": text(end=",\n"),
    "title": "Labels of the survey\n\n" + CLEAN,
    "title with a comma": "Survey, spring 2024\n" + text(separator=";"),
    "padded title": "Survey,,,,\n,,,,\n" + CLEAN,
    "count": "4\n" + CLEAN,
    "count that is also an id": "7\n" + CLEAN,
    "comments": "# Exported: 1 May, 10:00\n# From: a.jpg\n" + CLEAN,
    "commented header": "# " + CLEAN,
    "group names": "Files,,,Values,\n" + CLEAN,
    "excel hint": "sep=;\n" + text(separator=";"),
    "pandas index": text([[str(n - 1) if n else "", *row] for n, row in enumerate(ROWS)]),
    "backslashes": CLEAN.replace("/", "\\"),
    "decimal commas": text(separator=";").replace(".5", ",5").replace(".25", ",25"),
    "quoted decimal commas": text(cell='"{}"').replace(".5", ",5").replace(".25", ",25"),
    "thousands commas": text(cell='"{}"').replace("1234", "1,234").replace("1200", "1,200"),
    "thousands points": text(separator=";").replace("1234.", "1.234,").replace(".5", ",5").replace(".25", ",25"),
    "thousands spaces": CLEAN.replace("1234", "1\u00a0234"),
    "minus sign": CLEAN.replace("-", "\u2212"),
    "missing as ?": CLEAN.replace("1234.5,", "1234.5,?"),
    "full-width digits": CLEAN.replace("1.5", "\uff11\uff0e\uff15"),
    "joined with cat": text(ROWS[:3]) + "\ufeff" + text([ROWS[0], *ROWS[3:]]),
    "in a Markdown fence": "```csv\n" + text(ROWS) + "```\n",
    "totals": CLEAN + "Total,,,1237.75,1203\n",
    "missing as NA": CLEAN.replace("1234.5,", "1234.5,NA"),
    "separate accents": unicodedata.normalize("NFD", CLEAN),
    "no-break spaces": CLEAN.replace(" au ", "\u00a0au\u00a0"),
    "tags with bars": CLEAN.replace("haze road", "haze | road"),
    "tags with commas": CLEAN.replace("haze road", '"haze, road"'),
    **{
        encoding: CLEAN.encode(encoding)
        for encoding in ("utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252")
    },
}


@pytest.fixture
def folder(tmp_path):
    return make_images(tmp_path, "007.png", "1e3.JPG", "7.png", "sub/x.y.jpeg", "1000.png", "0.png", "3.png")


@pytest.fixture
def clean(folder):
    return contents(open_text(folder, CLEAN, multilabel="tags"))


def test_the_clean_table(clean):
    assert {name: spelt for name, (_, spelt) in clean.items()} == {
        "image": "[0, 1, 2, 3]",
        "id": "['007', '1e3', '7', 'sub/x.y']",
        "label": "[0, 1, 2, -1]",
        "tags": "[[1.0, 1.0], [0.0, 0.0], [0.0, 1.0], [1.0, 0.0]]",
        "score": "[1.5, -0.25, 1234.5, 2.0]",
        "count": "[3.0, 1200.0, nan, 0.0]",
    }
    assert clean["label"][0].classes == ("NA", "café au lait", "dog")
    assert [str(clean[name][0].dtype) for name in ("label", "tags", "score")] == ["int64", "float32", "float64"]


@pytest.mark.parametrize("form", FORMS)
def test_each_form_gives_the_clean_result(folder, clean, form):
    assert contents(open_text(folder, FORMS[form], multilabel="tags")) == clean


@pytest.mark.parametrize(
    ("table", "message"),
    [
        ("id,a,a\n7,1,2\n", r"line 1: the column names 'a' are duplicated"),
        ("id,a\n7,1\n\n007,1,5\n", r"line 4: this row has 3 cells, but the table has 2"),
        ("id,a,b\n7,1,2\n007,1\n", r"line 3: this row has 2 cells"),
        ('id,a\n7,"cat\n007,dog\n', r"line 2: a quote"),
        ('id,a\n7,"cat\n007,"dog\n3,emu\n', r"line 2: a quote"),
        ('id,a\n7,cat\n007,"do', r"line 3: a quote"),
        ("id,a\n", r"line 1: there are no rows"),
        ("id;a\n7;2\n007;1.234\n", r"line 3: '1.234' in 'a' is ambiguous"),
        ('id,a\n7,"1,234"\n', r"line 2: '1,234' in 'a' is ambiguous"),
        ("id;a\n7;1.5\n007;2,5\n", r"line 3: '2,5' in 'a' is not a number like the others"),
        ("id,a\n7,1.5\n007,about 2\n", r"line 3: 'about 2'"),
        ("id,a\n7,1.5 kg\n007,2 kg\n", r"line 2: '1.5 kg' in 'a' is a number with a unit"),
        ('id,tags,a\n7,"1,2",1.234\n', r"line 2: '1.234' in 'a' is ambiguous"),
        ("id,a\n7,1\n007,#DIV/0!\n", r"line 3: '#DIV/0!'"),
        ("id,a\n7,1\n007,9223372036854775808\n", r"line 3: .* too large"),
        ("id,a\n7,0.5\n007,9007199254740993\n", r"line 3: .* too large"),
        ("id,a\n7,12e4567\n", r"line 2: .* too large"),
        ("id,a\n7,1\n,2\n", r"1 of 2 images are missing.*a blank cell, line 3"),
        ("id,a\n7,some text\0\n3,some more text\n", r"line 2: there is a NUL"),
        ("id,a\n7,кошка\n".encode("cp1251"), r"line 2: the text is neither UTF-8.*Save the file as UTF-8"),
        ("id,a\n7,é\n".encode() + "3,é\n".encode("cp1252"), r"line 2: the text is neither UTF-8 throughout"),
        ("image,path\n7.png,north\n", r"the column 'path' has the name of a field"),
    ],
)
def test_what_is_ambiguous_or_wrong_is_named(folder, table, message):
    with pytest.raises(bw.DataError, match=message):
        open_text(folder, table)


def test_an_ambiguous_mark_is_settled_by_the_option_or_another_column(folder):
    assert values(open_text(folder, "id;a\n7;1.234\n", decimal=","), "a") == [1234]
    assert values(open_text(folder, "id;a\n7;1.234\n", decimal="."), "a") == [1.234]
    assert values(open_text(folder, "id;a;b\n7;1,234;0,5\n"), "a") == [1.234]
    assert values(open_text(folder, "id,a\n7,1.234\n"), "a") == [1.234]


def test_a_cell_of_several_lines_stays_whole_and_later_lines_keep_their_numbers(folder):
    table = 'id,note\r\n7,"one, ""two""\r\n\r\nthree" \r\n3,é\r\n'
    assert values(open_text(folder, table, text="note"), "note") == ['one, "two"\n\nthree', "é"]
    with pytest.raises(bw.DataError, match="'gone', line 6"):
        open_text(folder, table + "gone,x\r\n")


def test_columns_aligned_by_spaces_below_a_count_and_a_short_header(folder):
    data = open_text(folder, "2\nSmiling Young \n007.png -1  1\n7.png    1 -1\n", "attributes.txt")
    assert [values(data, name) for name in data.fields] == [[0, 2], ["007.png", "7.png"], [-1, 1], [1, -1]]
    assert list(data.fields) == ["image", "path", "Smiling", "Young"]


def test_a_header_with_unusual_names_is_found_below_a_title(folder):
    data = open_text(folder, "Survey, spring\nArt,Bild,Zahl\nHund,007,1\nKatze,1e3,2\n")
    assert (list(data.fields), values(data, "image")) == (["image", "Art", "Bild", "Zahl"], [0, 1])


@pytest.mark.parametrize("table", ["Bild,Art\ngone,photo\n007,sketch\n", "008,a\n007,b\n", "008\n007\n"])
def test_a_missing_first_image_is_not_taken_for_a_header(folder, table):
    with pytest.raises(bw.DataError, match=r"images are missing|could be the header or a row"):
        open_text(folder, table)


@pytest.mark.parametrize(
    "content",
    [
        b"\x00\x01\x02" * 50,
        bytes(range(256)),
        b'{"a": 1,\n "b": 2,\n "c": 3}',
        b"Some words.\nAnd then some more words\nthat run on.\n",
        b"hello, there\n",
        b"word",
        b"Words, and more words,\nwith commas, in them.\n",
        b"size: 3\nrate: 0.1\n",
    ],
)
def test_other_files_are_not_recognised(tmp_path, content):
    with pytest.raises(bw.DataError, match="not recognised"):
        open_text(tmp_path, content, "other")


def test_a_table_of_something_else_says_what_it_lacks(tmp_path):
    with pytest.raises(bw.DataError, match=r"none of the columns 'x', 'y' names images.*root=.*path_column="):
        open_text(tmp_path, "x,y\n1,2\n3,4\n", root=tmp_path)


def workbook(path, **sheets):
    book = pytest.importorskip("openpyxl").Workbook()
    book.remove(book.active)
    for title, rows in sheets.items():
        sheet = book.create_sheet(title)
        for row in rows:
            sheet.append(row)
    book.save(path)
    return book


TYPED = [
    ROWS[0],
    ["007", "NA", "haze road", 1.5, 3],
    ["1e3", "café au lait", None, -0.25, 1200.0],
    [7, "dog", "road", 1234.5, None],
    ["sub/x.y", None, "haze", 2, 0],
]


def test_a_workbook_gives_the_clean_result_wherever_its_table_lies(folder, clean):
    offset = [["Survey"], [], *([None, *row] for row in TYPED)]
    for sheets in ({"a": TYPED}, {"notes": [["Read me"], ["and me"]], "b": offset}):
        workbook(folder / "no extension", **sheets)
        assert contents(bw.open(folder / "no extension", multilabel="tags")) == clean


def test_a_workbook_keeps_formatted_zeros_exact_numbers_and_dates(folder):
    book = workbook(folder / "t.xlsx", a=[["id", "x", "ok", "day"], [7, 1.234, True, datetime.date(2024, 1, 31)]])
    book["a"]["A2"].number_format = "000"
    book.save(folder / "t.xlsx")
    data = bw.open(folder / "t.xlsx", text=["day"])
    assert [values(data, name) for name in data.fields] == [[0], ["007"], [1.234], [1], ["2024-01-31"]]


def test_numbers_that_a_workbook_holds_as_text_may_be_ambiguous(folder):
    workbook(folder / "t.xlsx", a=[["id", "stored", "typed", "other"], ["7", 1.234, "1.500", "0,5"]])
    with pytest.raises(bw.DataError, match=r"row 2: '1.500' in 'typed' is ambiguous"):
        bw.open(folder / "t.xlsx")
    data = bw.open(folder / "t.xlsx", decimal=",")
    assert [values(data, name) for name in ("stored", "typed", "other")] == [[1.234], [1500], [0.5]]


def test_a_merged_cell_labels_every_row_that_it_covers(folder):
    book = workbook(folder / "t.xlsx", a=[["Survey"], ["id", "label"], ["007", "cat"], ["7"], ["3"], ["0", "dog"]])
    book["a"].merge_cells("A1:B1")
    book["a"].merge_cells("B3:B4")
    book.save(folder / "t.xlsx")
    assert values(bw.open(folder / "t.xlsx"), "label") == [0, 0, -1, 1]


def test_several_sheets_of_images_need_a_choice(folder):
    workbook(folder / "t.xlsx", train=TYPED, test=TYPED[:2])
    with pytest.raises(bw.DataError, match="sheet='train'"):
        bw.open(folder / "t.xlsx")
    assert len(bw.open(folder / "t.xlsx", sheet="test")) == 1


@pytest.mark.parametrize(
    ("sheet", "title"),
    [(1, "2024"), (2, "3"), (3, "last"), (2024, "2024"), ("2024", "2024"), ("3", "3"), ("1", "2024"), ("last", "last")],
)
def test_a_sheet_is_chosen_by_number_or_title(folder, sheet, title):
    titles = ["2024", "3", "last"]
    workbook(folder / "t.xlsx", **{one: TYPED[: place + 2] for place, one in enumerate(titles)})
    assert len(bw.open(folder / "t.xlsx", sheet=sheet)) == titles.index(title) + 1


@pytest.mark.parametrize("sheet", [0, -1, 3, "3", True])
def test_a_sheet_that_is_not_there_is_an_error(folder, sheet):
    workbook(folder / "t.xlsx", a=TYPED, b=TYPED)
    with pytest.raises(bw.DataError, match=f"Unknown sheet {sheet!r}.*'a', 'b'"):
        bw.open(folder / "t.xlsx", sheet=sheet)


def test_the_command_line_chooses_a_sheet_that_is_named_by_digits(folder):
    workbook(folder / "t.xlsx", **{"2023": TYPED, "2024": TYPED[:2]})
    command = [sys.executable, "-m", "batchwell", "info", folder / "t.xlsx", "--sheet", "2024"]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr
    assert re.search(r"all +1 ", done.stdout), done.stdout


def test_a_formula_without_a_result_is_no_blank(folder):
    workbook(folder / "t.xlsx", a=[["id", "x"], ["7", "=1+1"]])
    with pytest.raises(bw.DataError, match="cell B2: the formula has no stored result"):
        bw.open(folder / "t.xlsx")


def test_a_damaged_workbook_and_a_missing_extra(folder, monkeypatch):
    workbook(folder / "t.xlsx", a=TYPED)
    (folder / "cut.xlsx").write_bytes((folder / "t.xlsx").read_bytes()[:900])
    with zipfile.ZipFile(folder / "bad.xlsx", "w") as archive:
        archive.writestr("xl/workbook.xml", "<")
    for name in ("cut.xlsx", "bad.xlsx"):
        with pytest.raises(bw.DataError, match="damaged"):
            bw.open(folder / name)
    monkeypatch.setitem(sys.modules, "openpyxl", None)
    with pytest.raises(ImportError, match="pip install openpyxl"):
        bw.open(folder / "t.xlsx")


def test_a_workbook_opens_inside_an_archive(folder, clean):
    workbook(folder / "t.xlsx", a=TYPED)
    with zipfile.ZipFile(folder / "all.zip", "w") as archive:
        archive.write(folder / "t.xlsx", "t.xlsx")
    assert contents(bw.open(folder / "all.zip" / "t.xlsx", root=folder, multilabel="tags")) == clean


def test_a_data_frame_gives_the_clean_result(folder, clean):
    pandas = pytest.importorskip("pandas")
    frame = pandas.DataFrame(TYPED[1:], columns=TYPED[0]).astype({"count": "Int64", "label": "category"})
    assert contents(bw.open(frame, root=folder, multilabel="tags")) == clean
    frame["tags"] = [["haze", "road"], [], np.array(["road"]), {"haze"}]
    assert contents(bw.open(frame.set_index("id"), root=folder, multilabel="tags")) == clean


def test_a_filtered_frame_counts_rows_by_position(folder, monkeypatch):
    pandas = pytest.importorskip("pandas")
    monkeypatch.chdir(folder)
    frame = pandas.DataFrame({"id": ["007", "gone", "7", "3"], "x": np.float32([0.1, 1, 1.234, np.nan])})
    data = bw.open(frame[frame["id"] != "gone"].iloc[::-1])
    assert values(data, "image") == [6, 2, 0]
    np.testing.assert_array_equal(values(data, "x"), np.float32([np.nan, 1.234, 0.1]))
    with pytest.raises(bw.DataError, match="'gone', row 0"):
        bw.open(frame[1:])
    with pytest.raises(bw.DataError, match="no rows"):
        bw.open(frame[:0])
