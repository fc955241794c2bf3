"""Keys pair rows. Positions do so only where there are no keys."""

import numpy as np
import pandas as pd
import pytest

import batchwell as bw
from tests.formats.images.samples import make_images, values


@pytest.fixture(params=["csv", "parquet", "frame"])
def table(request, tmp_path):
    """A function that opens some columns as a table in each format."""

    def opened(**columns):
        frame, path = pd.DataFrame(columns), tmp_path / f"scores.{request.param}"
        if request.param == "frame":
            return bw.open(frame)
        frame.to_csv(path, index=False) if request.param == "csv" else frame.to_parquet(path)
        return bw.open(path, fields=list(columns))

    return opened


@pytest.fixture
def images(tmp_path):
    return bw.open(make_images(tmp_path / "pictures", "a.png", "b.png", "c.png"))


def test_zip_pairs_file_stems_with_ids(images, table):
    scores = table(id=["c", "a", "b"], score=[2.5, 0.5, 1.5], weight=1.5)
    assert values(bw.zip(images, scores), "score") == [0.5, 1.5, 2.5]
    assert values(bw.zip(scores, images), "image") == [2, 0, 1]
    assert values(bw.zip(images, scores, by="position"), "score") == [2.5, 0.5, 1.5]


def test_zip_pairs_record_names_with_ids(saved, table):
    records = bw.open(saved({f"case{number}/x": [number] for number in (1, 2, 10)}))
    scores = table(id=["case10", "case1", "case2"], score=[10.5, 1.5, 2.5], weight=1.5)
    assert values(bw.zip(records, scores), "score") == [1.5, 2.5, 10.5]


def test_zip_pairs_ids_with_ids_and_keeps_them_once(table):
    paired = bw.zip(bw.from_arrays({"id": [7, 5, 6], "x": [0, 1, 2]}), table(id=[5, 6, 7], score=[5.5, 6.5, 7.5]))
    assert (list(paired.fields), values(paired, "score")) == (["id", "x", "score"], [7.5, 5.5, 6.5])


@pytest.mark.parametrize(
    ("ids", "cause"), [(["a", "b", "d"], "no partner.*'c'"), (["a", "b", "b"], "share the keys 'b'")]
)
def test_zip_refuses_keys_that_do_not_match(images, table, ids, cause):
    with pytest.raises(bw.DataError, match=cause):
        bw.zip(images, table(id=ids, score=0.5, weight=1.5))


def test_zip_goes_by_position_without_keys(images):
    assert values(bw.zip(images, bw.from_arrays({"n": [5, 4, 3]})), "n") == [5, 4, 3]


def test_join_repeats_and_ignores_rows_of_the_table(table):
    visits = bw.from_arrays({"patient": np.array([3, 1, 3]), "day": [0, 1, 2]})
    joined = visits.join(table(patient=[1, 2, 3], age=[10, 20, 30]), on="patient")
    assert (list(joined.fields), values(joined, "age")) == (["patient", "day", "age"], [30, 10, 30])


def test_join_matches_a_path_by_its_stem(images, table):
    scores = table(scan=["c", "a"], score=[2.5, 0.5], weight=1.5)
    with pytest.raises(bw.DataError, match=r"1 of 3 rows have no partner.*row 1 with 'b.png'.*missing='drop'"):
        images.join(scores, on=("path", "scan"))
    with pytest.warns(bw.LayoutWarning, match="1 of 3 rows"):
        joined = images.join(scores, on=("path", "scan"), missing="drop")
    assert (values(joined, "image"), values(joined, "score")) == ([0, 2], [0.5, 2.5])


def test_join_refuses_a_repeated_key_and_numbers_for_text(images, table):
    with pytest.raises(bw.DataError, match="share the keys 1"):
        bw.from_arrays({"k": [1]}).join(table(k=[1, 1], v=[2, 3]), on="k")
    with pytest.raises(bw.DataError, match="'k' holds numbers"):
        images.join(table(k=[1, 2], v=[2, 3]), on=("path", "k"))


def test_a_recipe_joins_a_table(images, tmp_path):
    (tmp_path / "scores.csv").write_text("scan,score,weight\nc,2.5,1\na,0.5,1\nb,1.5,1\n")
    (tmp_path / "run.yaml").write_text("data: pictures\njoin: {data: scores.csv, on: [path, scan]}\ntrain:\n")
    assert values(bw.Recipe.load(tmp_path / "run.yaml").dataset("train"), "score") == [0.5, 1.5, 2.5]
    with pytest.raises(bw.DataError, match="join needs a table and a key"):
        bw.Recipe.load({"data": "pictures", "join": {"on": "path"}, "train": {}})


@pytest.mark.parametrize(("key", "keys"), [("Id", ["c", "a", "b"]), ("filename", ["c.png", "a.png", "b.png"])])
def test_zip_knows_a_key_under_its_usual_names(images, key, keys):
    assert values(bw.zip(images, bw.from_arrays({key: keys, "n": [2, 0, 1]})), "n") == [0, 1, 2]


KEYS = {
    "integers": (np.array([3, 1, 9, 3], "i4"), np.array([1, 2, 3], "i8")),
    "unsigned": (np.array([3, 1, 9, 3], "u1"), np.array([1, 2, 3], "i2")),
    "floats": (np.array([-0.0, 1.5, np.nan, 0.0], "f4"), np.array([1.5, np.nan, 0.0])),
    "integers and floats": (np.array([3, 1, 2**53 + 1, 3]), np.array([1.0, 2.0**53, 3.0])),
    "days": (np.array([3, 1, "NaT", 3], "M8[D]"), np.array([1, "NaT", 3], "M8[D]")),
    "months": (np.array([3, 1, 9, 3], "M8[M]"), np.array([1, 2, 3], "M8[M]")),
    "text": (["é", "a\udcff", "", "é"], ["a\udcff", "", "é"]),
}


@pytest.mark.parametrize("kind", KEYS)
def test_join_pairs_equal_keys_of_any_type_and_never_blanks(kind):
    ours = bw.from_arrays({"k": KEYS[kind][0], "a": np.arange(4)})
    theirs = bw.from_arrays({"k": KEYS[kind][1], "b": np.arange(3)})
    with pytest.warns(bw.LayoutWarning, match="1 of 4 rows"):
        joined = ours.join(theirs, on="k", missing="drop")
    assert (values(joined, "a"), values(joined, "b")) == ([0, 1, 3], [2, 0, 2])


def test_join_pairs_classes_by_name_in_a_subset(table):
    samples = table(label=["dog", None, "cat", "dog", "emu"], row=range(5)).subset([3, 2, 0])
    weights = bw.from_arrays({"animal": ["emu", "cat", "ant", "dog"], "weight": [3.5, 1.5, 0.5, 2.5]}).subset([3, 1])
    assert values(samples.join(weights, on=("label", "animal")), "weight") == [2.5, 1.5, 2.5]
