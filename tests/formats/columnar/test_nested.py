"""Nested values come whole, as the format's own library gives them, when they are named or would else be garbled."""

import json

import datasets
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.feather
import pyarrow.parquet as pq
import pytest
from PIL import Image

import batchwell as bw
from batchwell import transforms as T
from batchwell.formats.columnar import parquet_file, shards
from tests.support import assert_same

PLAIN = [{"role": "user", "content": "Say hello"}, {"role": "assistant", "content": "Hello"}]
CALL = [{"role": "assistant", "content": None, "tool_calls": [{"id": 1}]}]
FORMS = ["jsonl", "json", "parquet", "arrow", "DataFrame", "Table", "Dataset"]


def written(folder, form, **columns):
    """Return a source, and its columns as its own library reads them: Arrow has nulls for absent keys."""
    rows, path = (
        [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)],
        folder / f"a.{form}",
    )
    if form in ("jsonl", "json"):
        path.write_text(json.dumps(rows) if form == "json" else "\n".join(map(json.dumps, rows)))
        return path, columns
    if form == "DataFrame":
        return pd.DataFrame(rows), columns
    table = pa.table(columns)
    if form == "parquet":
        pq.write_table(table, path, row_group_size=2)
    elif form == "arrow":
        pa.feather.write_feather(table, path, "uncompressed", chunksize=2)
    return {"Table": table, "Dataset": datasets.Dataset(table)}.get(form, path), table.to_pydict()


@pytest.mark.parametrize("form", FORMS)
def test_a_parent_is_whole_when_it_is_named(tmp_path, form):
    meta = [{"a": {"b": 1}, "c": "x"}, {"a": None, "c": None}, None]
    source, expected = written(tmp_path, form, id=["x", "y", "z"], messages=[PLAIN, [], PLAIN[:1]], meta=meta)
    assert list(bw.open(source).fields) == ["id", "messages/role", "messages/content", "meta/a/b", "meta/c"]
    batch = bw.open(source, fields=["messages", "messages/role", "meta", "meta/a"])[:]
    assert (batch["messages"], batch["meta"]) == (expected["messages"], expected["meta"])
    assert (batch["messages/role"], batch["meta/a"]) == ([["user", "assistant"], [], ["user"]], [{"b": 1}, None, None])
    assert json.loads(bw.open(source, text="messages")[0]["messages"]) == PLAIN


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("odd", [CALL, [{"role": "tool"}], [None], [{**PLAIN[0], "calls": [1]}]])
def test_a_list_of_objects_is_whole_where_one_has_a_blank(tmp_path, form, odd):
    source, expected = written(tmp_path, form, messages=[PLAIN] * 5 + [odd], n=list(range(6)))
    data = bw.open(source)
    assert (list(data.fields), data[:]["messages"]) == (["messages", "n"], expected["messages"])
    assert bw.open(source, fields=["messages/content"])[0] == {"messages/content": ["Say hello", "Hello"]}
    loader = bw.Loader(data, 4, shuffle=True, to="torch", num_workers=0)
    for batch in (batch for _ in range(2) for batch in loader):
        assert batch["messages"] == [expected["messages"][row] for row in batch["n"]]
        # What a template does to one batch must not show in the next epoch.
        for turn in (turn for chat in batch["messages"] for turn in chat if turn):
            turn.clear()


@pytest.mark.parametrize("form", ["jsonl", "DataFrame"])
def test_values_of_several_types_are_whole(tmp_path, form):
    parts = [{"role": "user", "content": [{"type": "image"}]}]
    columns = {"messages": [PLAIN, parts], "either": ["a", ["a"]], "empty": [{}, {}]}
    assert bw.open(written(tmp_path, form, **columns)[0])[:] == columns


def test_an_object_with_very_many_keys_is_whole(tmp_path):
    counts = [{f"word{row}": 1} for row in range(5000)]
    assert bw.open(written(tmp_path, "jsonl", counts=counts)[0])[:] == {"counts": counts}


@pytest.mark.parametrize("form", FORMS)
def test_lists_that_form_no_array_are_whole_beside_those_that_do(tmp_path, form):
    outlines, boxes = [[[1.0, 2.0]], [[1.0, 2.0], [3.0]]], [[[0.0, 0, 1, 1]], [[0.0, 0, 1, 1], [1.0, 1, 2, 2]]]
    objects = [
        [{"bbox": box, "ring": ring} for box, ring in zip(*pair, strict=True)]
        for pair in zip(boxes, outlines, strict=True)
    ]
    source, _ = written(tmp_path, form, outline=outlines, boxes=boxes, objects=objects)
    batch = bw.open(source)[:]
    assert (list(batch), batch["outline"], batch["objects"]) == (["outline", "boxes", "objects"], outlines, objects)
    assert_same(batch["boxes"], list(map(np.array, boxes)))
    batch = bw.open(source, kinds={"objects/bbox": "boxes"})[:]
    assert_same(batch["objects/bbox"], list(map(np.array, boxes)))
    assert batch["objects/ring"] == outlines


def test_uneven_lists_after_the_first_rows_of_parquet_are_an_error_of_their_row(tmp_path, monkeypatch):
    monkeypatch.setattr(shards, "_PROBED_VALUES", 1)
    path, _ = written(tmp_path, "parquet", x=[[[1], [2]]] * 2 + [[[1, 2], [3]]])
    with pytest.raises(bw.DataError, match=r"row 2, 'x': .*lists differ in length.*text="):
        bw.open(path)[:]
    assert bw.open(path, text="x")[2]["x"] == "[[1, 2], [3]]"


def test_chats_without_blanks_open_from_parquet_s_footer_alone(tmp_path, monkeypatch):
    path, _ = written(tmp_path, "parquet", messages=[PLAIN] * 5)
    monkeypatch.setattr(parquet_file.ParquetShard, "read", None)
    assert len(bw.open(path).fields) == 2


def test_a_frame_that_pandas_read_from_parquet_gives_lists(tmp_path):
    path, expected = written(tmp_path, "parquet", messages=[PLAIN, CALL])
    assert bw.open(pd.read_parquet(path))[:] == expected


@pytest.mark.parametrize("form", ["parquet", "saved", "in hand", "bare"])
def test_a_list_of_images_is_what_datasets_gives(tmp_path, form):
    rng = np.random.default_rng(0)
    lists = [
        [Image.fromarray(rng.integers(255, size=(2 + n, 3, 3), dtype="u1")) for n in range(count)]
        for count in (0, 2, 1)
    ]
    features = datasets.Features(images=datasets.List(datasets.Image()), n=datasets.Value("int64"))
    theirs = datasets.Dataset.from_dict({"images": lists, "n": range(3)}, features)
    theirs.to_parquet(path := tmp_path / "a.parquet")
    theirs.save_to_disk(tmp_path / "saved")
    files = [[image["bytes"] for image in images] for images in theirs.data["images"].to_pylist()]
    sources = {
        "parquet": path,
        "saved": tmp_path / "saved",
        "in hand": theirs,
        "bare": pa.table({"images": files, "n": range(3)}),
    }
    data, expected = bw.open(sources[form]), [[np.asarray(image).tolist() for image in row["images"]] for row in theirs]
    assert list(data.fields) == ["images", "n"]
    for batch in (
        data[:],
        *bw.Loader(data, 2, shuffle=True),
        *bw.Loader(data, 2, to="torch", num_workers=1, processes=True),
    ):
        assert [[image.tolist() for image in images] for images in batch["images"]] == [expected[n] for n in batch["n"]]
    count = T.PerSample(lambda images: sum(image.shape[0] for image in images))
    assert next(iter(bw.Loader(data, 3, transforms={"images": count})))["images"].tolist() == [0, 5, 2]
    assert [file.tobytes() for file in bw.open(sources[form], decode=False)[1]["images"]] == files[1]


def test_an_image_in_a_list_may_be_a_path_and_a_bad_one_is_named(tmp_path):
    Image.new("RGB", (2, 2), 7).save(tmp_path / "a.png")
    sound = {"bytes": (tmp_path / "a.png").read_bytes(), "path": None}
    lists = [[sound, {"bytes": None, "path": "a.png"}], [sound, {"bytes": b"none", "path": None}]]
    data = bw.open(written(tmp_path, "parquet", images=lists)[0])
    assert [image[0, 0, 0] for image in data[0]["images"]] == [7, 7]
    with pytest.raises(bw.DataError, match=r"a.parquet, row 1, .*image 1"):
        data[1]
