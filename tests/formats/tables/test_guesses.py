"""Where the reader has to infer something, it gives the right rows or names what is unclear."""

import json
from decimal import Decimal

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import batchwell as bw
from tests.formats.images.samples import make_images
from tests.formats.tables.test_forms import workbook
from tests.formats.tables.test_plain_tables import saved
from tests.support import assert_same, refused


def columns(data):
    return {name: np.asarray(values).tolist() for name, values in data[:].items()}


@pytest.mark.parametrize(
    ("text", "options", "value"), [("0,5", {}, 0.5), ("1.500", {"decimal": ","}, 1500), ("7", {}, 7)]
)
def test_stored_numbers_keep_their_values_beside_text(tmp_path, text, options, value):
    workbook(tmp_path / "t.xlsx", a=[["x"], [9.875], [text], [4], [12.125]])
    assert columns(bw.open(tmp_path / "t.xlsx", **options)) == {"x": [9.875, value, 4, 12.125]}
    assert columns(bw.open(tmp_path / "t.xlsx", text="x")) == {"x": ["9.875", text, "4", "12.125"]}


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("Gewicht netto\n1.200,5\n3\n-7,25\n", {"Gewicht netto": [1200.5, 3, -7.25]}),
        ("Home Town\nNew York\nSan Jose\n", {"Home Town": ["New York", "San Jose"]}),
        ("x y\n1 2\n3 4\n", {"x": [1, 3], "y": [2, 4]}),
        ("Survey\nx,y\n1,2\n", {"x": [1], "y": [2]}),
        ("sample,900.5,850\na,0.5,1\nb,2,3\n", {"sample": ["a", "b"], "900.5": [0.5, 2], "850": [1, 3]}),
        ("run,1.5,2.5\nwalk,0.5,1\nsit,0,0\n", {"column_1": ["run", "walk", "sit"], "column_2": [1.5, 0.5, 0]}),
        (",0\n0,5\n1,7\n", {"0": [5, 7]}),
        ("0\n0.5\n1\n", {"column_1": [0, 0.5, 1]}),
        ('word\na\n""\n  \n\nb\n""\n', {"word": ["a", "", "b", ""]}),
        ('name\r\n""\r\na\r\n', {"name": ["", "a"]}),
        ("English,French\nGo.,Va !\nHi.,Salut !\n", {"English": ["Go.", "Hi."]}),
    ],
)
def test_separators_and_headers(tmp_path, text, expected):
    assert expected.items() <= columns(bw.open(saved(tmp_path / "a.csv", text))).items()


def test_one_column_of_times(tmp_path):
    frame = pd.DataFrame({"Sent At": pd.to_datetime(["2020-05-06 07:08:09", None, "2021-01-01 00:00:01"])})
    frame.to_csv(tmp_path / "a.csv", index=False)
    np.testing.assert_array_equal(bw.open(tmp_path / "a.csv")[:]["Sent At"], frame["Sent At"])


@pytest.mark.parametrize(
    "text",
    [
        pd.Series([4, 0]).to_csv(index=False),
        ",0\n31,1\n35,2\n",
        'Report\n""\ntown\n',
        "I see.\tJe vois.\nWho?\tQui ?\nStop!\tArrête !\n",
        "leaf,10,12,14,16,18\na,70,3,55,9,1\nb,8,90,4,4,6\n",
    ],
)
def test_a_first_row_that_may_be_the_header_is_refused(tmp_path, text):
    assert list(map(len, refused(saved(tmp_path / "a.csv", text), "header or a row"))) == [2, 3]


def test_a_text_file_of_labels_may_start_with_zero(tmp_path):
    assert columns(bw.open(saved(tmp_path / "y.txt", "0\n1\n1\n"), format="table")) == {"column_1": [0, 1, 1]}


@pytest.mark.parametrize(("name", "writer"), [("a.csv", "to_csv"), ("a.xlsx", "to_excel")])
@pytest.mark.parametrize("keys", [["g"], ["g", "h"]])
def test_a_header_of_several_levels(tmp_path, name, writer, keys):
    frame = pd.DataFrame({"g": list("aab"), "h": list("xyx"), "v": [1, 2, 3], "w": [4, 5, 7]})
    summary = frame.groupby(keys)[["v", "w"]].agg(["min", "max"])
    getattr(summary, writer)(tmp_path / name)
    summary.columns = summary.columns.map("_".join)
    assert columns(bw.open(tmp_path / name)) == summary.reset_index().to_dict("list")


def test_an_index_that_says_something_is_a_field(tmp_path):
    for number, start in enumerate((10, 16)):
        frame = pd.DataFrame({"v": [7, 8]}, pd.RangeIndex(start, start + 6, 3, name="id"))
        frame.to_parquet(tmp_path / f"part-{number}.parquet")
    assert columns(bw.open(tmp_path / "*.parquet", fields=["id"])) == {"id": [10, 13, 16, 19]}
    table = pa.Table.from_pandas(frame)
    assert columns(bw.open(table)) == columns(bw.open(frame)) == {"id": [16, 19], "v": [7, 8]}
    assert list(bw.open(table.slice(1)).fields) == ["v"]
    days = pd.date_range("2020", periods=2)
    assert_same(bw.open(frame.set_axis(days))[:]["index"], days.to_numpy())


def test_a_whole_decimal_that_no_float_holds_is_an_error(tmp_path):
    pq.write_table(pa.table({"id": [Decimal(5), None, Decimal(2**53 + 1)]}), tmp_path / "a.parquet")
    with pytest.raises(bw.DataError, match=r"row 2, 'id'.*text="):
        bw.open(tmp_path / "a.parquet")[:]
    assert bw.open(tmp_path / "a.parquet", text="id")[:]["id"] == ["5", "", str(2**53 + 1)]


@pytest.mark.parametrize("form", ["%m/%d/%Y", "%d/%m/%Y"])
def test_dates_are_read_in_the_only_order_that_is_regular(tmp_path, form):
    months = pd.date_range("1999-07", periods=9, freq="MS")
    path = saved(tmp_path / "a.csv", "\n".join(["month", *months.strftime(form)]))
    np.testing.assert_array_equal(bw.open(path)[:]["month"], months)


def test_dates_that_are_regular_either_way_need_the_order(tmp_path):
    readings = refused(saved(tmp_path / "a.csv", "d\n" + "".join(f"{n}/1/2001\n" for n in range(1, 9))), "either way")
    assert [str(data[1]["d"]) for data in readings] == ["2001-01-02", "2001-02-01", "2/1/2001"]


def test_half_of_an_emoji_is_replaced(tmp_path):
    path = saved(tmp_path / "a.jsonl", json.dumps({"t": "\U0001f600 \ud83d", "m": {"u": "\ude00!"}}))
    assert columns(bw.open(path)) == {"t": ["\U0001f600 \ufffd"], "m/u": ["\ufffd!"]}


@pytest.mark.parametrize("empty", ["", "\n", "a,b\n"])
@pytest.mark.parametrize("place", [0, 1])
def test_an_empty_part_has_no_rows(tmp_path, empty, place):
    saved(tmp_path / f"part-{1 - place}.csv", "a,b\n1,2\n")
    path = saved(tmp_path / f"part-{place}.csv", empty)
    assert columns(bw.open(tmp_path / "*.csv")) == {"a": [1], "b": [2]}
    with pytest.raises(bw.DataError, match=r"no rows|empty"):
        bw.open(path)


@pytest.mark.parametrize(("names", "text"), [(["train", "test"], ""), (["part-0", "part-1"], "Access denied\n")])
def test_an_empty_split_or_a_stray_line_is_refused(tmp_path, names, text):
    paths = [saved(tmp_path / f"{names[0]}.csv", "a,b\n1,2\n"), saved(tmp_path / f"{names[1]}.csv", text)]
    with pytest.raises(bw.DataError, match=f"{names[1]}.csv.*no rows"):
        bw.open(paths)


def test_sparse_columns_keep_their_types():
    dense = {"flag": np.array([True, False]), "count": np.int16([0, 3]), "x": np.float32([np.nan, 1])}
    assert_same(bw.open(pd.DataFrame({name: pd.arrays.SparseArray(v) for name, v in dense.items()}))[:], dense)


def test_a_table_beside_images_can_be_read_without_them(tmp_path):
    make_images(tmp_path, "scans/4.png")
    readings = refused(saved(tmp_path / "a.csv", "id,age\n4,30\n"), "images are missing")
    assert [list(data.fields) for data in readings] == [["image", "id", "age"], ["id", "age"]]


@pytest.mark.parametrize("layout", ["top", "nested", "listed", "after a blank"])
def test_sparse_json_among_other_tables_is_refused_before_it_is_laid_out(tmp_path, layout):
    objects = [{f"k{n % 2000}": 1} for n in range(5000)]
    nested = [{"w": item} for item in objects]
    rows = {"top": objects, "nested": nested, "listed": [{"w": objects}], "after a blank": [{"w": "NA"}, *nested]}
    with pytest.raises(bw.DataError, match="rows times keys is over its limit of 4,194,304"):
        bw.open(
            [saved(tmp_path / "a.jsonl", "\n".join(map(json.dumps, rows[layout]))), saved(tmp_path / "b.csv", "w\n1")]
        )
