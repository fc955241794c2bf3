"""JSON stays in its files, and each row means what it means to Python's parser, however the file is stored."""

import bz2
import gzip
import json
import lzma
import pickle
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest
import torch

import batchwell as bw
from batchwell.formats.tables import json_columns, json_types, records, splitting
from tests.formats.images.samples import make_images
from tests.support import assert_same, refused

USUAL = {
    "n": 1,
    "x": 0.5,
    "day": "2020-01-01",
    "none": None,
    "turns": [{"at": "2020-01-01", "p": 0.25}],
    "box": {"w": 2},
    "grid": [[1, 2], [3, 4]],
}
COUNT = 1100


def as_lines(rows, **options):
    return "".join(json.dumps(row, **options) + "\n" for row in rows)


def saved(path, rows):
    path.parent.mkdir(parents=True, exist_ok=True)
    data = as_lines(rows).encode()
    path.write_bytes(gzip.compress(data) if path.suffix == ".gz" else data)
    return path


def with_late_lines(path, lines):
    path.write_bytes("\n".join([*[json.dumps(USUAL)] * COUNT, lines, json.dumps(USUAL)]).encode())
    return path


def documents(count):
    rng = np.random.default_rng(0)
    words = ["a", "café", '"', "\\", "],", "{", "\n", "\u2028", "\U0001f600", "\\ud83d"]
    return [
        {
            "n": row,
            "text": " ".join(rng.choice(words, rng.integers(40))),
            "ids": rng.integers(9999, size=row % 50).tolist(),
        }
        for row in range(count)
    ]


def assert_rows(batch, rows):
    assert batch["text"] == [rows[row]["text"] for row in batch["n"]]
    assert_same(batch["ids"], [np.array(rows[row]["ids"], np.int64) for row in batch["n"]])


def zstd(data):
    return pa.compress(data, "zstd", asbytes=True)


FORMS = {
    "a.jsonl": lambda rows: as_lines(rows).encode(),
    "a.json": lambda rows: as_lines(rows, ensure_ascii=False).encode("utf-8-sig")[:-1],
    "crlf.ndjson": lambda rows: as_lines(rows).replace("\n", "\r\n \r\n").encode(),
    "cr.jsonl": lambda rows: as_lines(rows).replace("\n", "\r").encode(),
    "joined.jsonl": lambda rows: b"".join(as_lines([row]).encode("utf-8-sig") for row in rows),
    "wide.jsonl": lambda rows: as_lines(rows, ensure_ascii=False).encode("utf-16"),
    "a.json.gz": lambda rows: gzip.compress(as_lines(rows[:9]).encode()) + gzip.compress(as_lines(rows[9:]).encode()),
    "a.jsonl.zst": lambda rows: zstd(as_lines(rows[:9]).encode()) + zstd(as_lines(rows[9:]).encode()),
    "a.jsonl.bz2": lambda rows: bz2.compress(as_lines(rows[:9]).encode()) + bz2.compress(as_lines(rows[9:]).encode()),
    "a.jsonl.xz": lambda rows: lzma.compress(as_lines(rows[:9]).encode()) + lzma.compress(as_lines(rows[9:]).encode()),
    "list.json": lambda rows: json.dumps(rows).encode(),
    "indented.json": lambda rows: json.dumps(rows, indent=2, ensure_ascii=False).encode("utf-8-sig"),
    "list.json.gz": lambda rows: gzip.compress(json.dumps(rows, indent=1).encode()),
}


@pytest.mark.parametrize("name", FORMS)
def test_any_rows_are_those_that_were_written(tmp_path, monkeypatch, name):
    monkeypatch.setattr(splitting, "_PIECE_BYTES", 9973)
    (tmp_path / name).write_bytes(FORMS[name](rows := documents(COUNT)))
    data = bw.open(tmp_path / name)
    assert (len(data), data.fields["ids"].shape) == (COUNT, (None,))
    for wanted in ([COUNT - 1], [7, 7, 3], np.random.default_rng(0).integers(COUNT, size=200)):
        for source in (data, pickle.loads(pickle.dumps(data))):
            batch = source[wanted]
            assert batch["n"].tolist() == list(wanted)
            assert_rows(batch, rows)
    monkeypatch.setattr(records, "_MOST_BYTES_AT_ONCE", 1000)
    monkeypatch.setattr(records, "_PART_BYTES", 20_000)
    assert_rows(data[::-1], rows)


def outcome(path):
    data = bw.open(path)
    samples = []
    for row in (0, *range(COUNT - 1, len(data))):
        try:
            samples.append(repr(data[[row]]))
        except bw.DataError as error:
            samples.append(str(error).replace(path.name, ""))
    return dict(data.fields), samples


@pytest.mark.parametrize(
    "change",
    [
        *("", "{}", "null", '  {"n": 2} ', '{"n": 2} {"n": 3}', '{"n":\n2}', '{"box":\n{"w": 2}}\n{"n": 2}{"n": 3}'),
        *('"n": 2.5', '"n": "?"', '"n": true', '"n": null', '"n": 9223372036854775808', '"n": 2,'),
        *('"x": 3', '"x": "1.5"', '"x": 9007199254740993', '"x": NaN', '"x": Inf', '"x": 1e999'),
        *('"x": 0.1234567890123456789', '"day": 5', '"day": "soon"', '"day": "2020-13-45"', '"none": 4', '"new": 4'),
        *('"box": null', '"box": {"w": 1, "h": 2}', '"turns": [null]', '"turns": [{"at": "a", "p": 9007199254740993}]'),
        *(r'"turns": [{"at": "\ud83d\ude00", "p": 1}]', r'"turns": [{"at": "\ud83d", "p": 1}]'),
        *(r'"turns": [{"at": "\ude00", "p": 1}]', '"grid": [[1], [2, 3]]', '"grid": [null]'),
    ],
)  # fmt: skip
def test_a_late_line_means_the_same_to_both_parsers(tmp_path, monkeypatch, change):
    others = json.dumps({key: value for key, value in USUAL.items() if not change.startswith(f'"{key}"')})
    lines = f"{others[:-1]}, {change}}}" if change[:1] == '"' else change
    monkeypatch.setattr(json_columns, "_LEAST_ARROW_BYTES", 0)
    either = outcome(with_late_lines(tmp_path / "a.jsonl", lines))
    for module in (json_types, json_columns):
        monkeypatch.setattr(module, "parse_as_arrow", lambda *arguments: None)
    assert either == outcome(with_late_lines(tmp_path / "b.jsonl", lines))


@pytest.mark.parametrize(
    "row",
    [
        {"n": 2.5},
        {"n": None},
        {"n": "NA"},
        {"none": "word"},
        {"new": [1]},
        {"box": {"h": 1}},
        {"turns": [{"at": None}]},
        {"grid": [[1], []]},
    ],
)
def test_a_row_gives_the_same_types_wherever_it_lies(tmp_path, row):
    rows = [*[USUAL] * COUNT, USUAL | row]
    late, early = bw.open(saved(tmp_path / "a.jsonl", rows)), bw.open(saved(tmp_path / "b.jsonl", rows[-2:]))
    assert dict(late.fields) == dict(early.fields) != dict(bw.open(saved(tmp_path / "c.jsonl", [USUAL])).fields)
    assert repr(late[-2:]) == repr(early[:])
    shards = [saved(tmp_path / f"part-{number}.jsonl", [part]) for number, part in enumerate(rows[-2:])]
    assert repr(bw.open(shards)[:]) == repr(early[:])


@pytest.mark.parametrize("name", ["a.jsonl", "a.jsonl.gz"])
@pytest.mark.parametrize(
    ("line", "cause"),
    [
        (b'{"n": 1', "cannot be read as JSON"),
        (b"[1]", "not an object"),
        (b'{"text": "\xff"}', "not valid UTF-8"),
        (b'{"n": "many"}', "'n': the value 'many' is not a whole number"),
        (b'{"n": 1, "text": 5}', "'text': the value 5 is not text"),
        (b'{"n": 1, "label": [5]}', "'label': the value .5. is not text"),
        (b'{"n": 1, "ids": [1, "a"]}', "'ids': the value .* is not a whole number"),
        (b'{"n": 1, "ids": [1, null]}', "'ids': a null lies among whole numbers"),
        (b'{"n": 1, "day": "soon"}', "'day': the value 'soon' is not a date"),
        (b"// a note", "has a comment"),
    ],
)
def test_a_bad_line_is_an_error_of_its_row_alone(tmp_path, caplog, name, line, cause):
    rows = [{"n": row, "text": "é", "ids": [row], "label": "a", "day": "2020-01-01"} for row in range(COUNT)]
    content = b"\n" + as_lines(rows, ensure_ascii=False).encode() + b"\n\n" + line + b"\n" + as_lines(rows[:1]).encode()
    (tmp_path / name).write_bytes(gzip.compress(content) if name.endswith(".gz") else content)
    data = bw.open(tmp_path / name)
    assert data[[COUNT - 1, COUNT + 1]]["n"].tolist() == [COUNT - 1, 0]
    with pytest.raises(bw.DataError, match=f"{name}, line {COUNT + 4}[:,] .*{cause}"):
        data[COUNT]
    numbers = [batch["n"] for batch in bw.Loader(data, 300, shuffle=True, max_errors=1)]
    assert f"line {COUNT + 4}" in caplog.text
    assert set(np.concatenate(numbers)) == set(range(COUNT))
    with pytest.raises(bw.DataError, match="missing='drop'"):
        data.cache()
    for _ in range(2):
        with pytest.warns(bw.LayoutWarning, match=f"1 rows are left out.*line {COUNT + 4}"):
            sound = bw.open(tmp_path / name, missing="drop")
        assert sound.cache().column("n").tolist() == [*range(COUNT), 0]
    assert len(sound.filter(lambda batch: batch["label"] == 0, "label")) == COUNT + 1


def test_bad_lines_are_dropped_before_splits_and_images_are_read(tmp_path):
    make_images(tmp_path, "a.png", "b.png")
    rows = [{"image": name, "split": split} for name, split in (("a.png", "train"), ("b.png", "test"))]
    (path := tmp_path / "a.jsonl").write_text("oops\n" + as_lines([*rows, {"image": "c.png", "split": "test"}]))
    with pytest.warns(bw.LayoutWarning, match="1 rows are left out.*line 1.*1 rows.*images are missing"):
        assert bw.open(path, split="test", missing="drop")[:]["path"] == ["b.png"]


def test_text_reads_a_misfit(tmp_path):
    path = saved(tmp_path / "a.jsonl", [*[{"n": 1, "word": "a"}] * COUNT, {"n": "many", "word": [5]}])
    assert bw.open(path, text=["n", "word"])[-2:] == {"n": ["1", "many"], "word": ["a", "[5]"]}


@pytest.mark.parametrize("late", ["x", [{"s": "y"}], {"s": 5}, {"s": {"t": 1}}])
def test_the_fix_for_a_late_nested_misfit_works(tmp_path, late):
    path = saved(tmp_path / "a.jsonl", [*[{"meta": {"s": "x"}}] * COUNT, {"meta": late}])
    with pytest.raises(bw.DataError, match=f"line {COUNT + 1}.*pass text='meta'"):
        bw.open(path)[COUNT]
    assert bw.open(path, text="meta")[-2:] == {"meta": ['{"s": "x"}', late if late == "x" else json.dumps(late)]}


@pytest.mark.parametrize("name", ["a.jsonl", "metadata.jsonl"])
def test_strings_are_text_unless_they_are_labels_or_dates(tmp_path, name):
    columns = {
        "completion": ["Yes.", "No."],
        "count": ["3", "3"],
        "input": ["", ""],
        "iso": ["2020-01-02", "1999-12-31"],
        "day": ["1/2/2024", "13/2/2024"],
        "target": ["Bonjour toi", "Comment allez-vous ?"],
        "answer": [42, "None"],
        "label": ["Yes.", "No."],
        "file_name": ["a.png", "b.png"],
    }
    make_images(tmp_path, *columns["file_name"])
    path = saved(tmp_path / name, [{key: cells[row] for key, cells in columns.items()} for row in range(2)])
    batch = bw.open(tmp_path if name == "metadata.jsonl" else path, fields=list(columns))[:]
    dates = {"iso": np.array(columns["iso"], "M8[D]"), "day": np.array(["2024-02-01", "2024-02-13"], "M8[D]")}
    assert_same(batch, columns | dates | {"answer": np.array([42, np.nan]), "label": np.array([1, 0])})
    as_text = bw.open(path if name == "a.jsonl" else tmp_path, fields=["iso", "answer"], text=["iso", "answer"])
    assert as_text[:] == {"iso": columns["iso"], "answer": ["42", "None"]}


def test_a_date_that_reads_either_way_is_refused(tmp_path):
    assert len(refused(saved(tmp_path / "a.jsonl", [{"day": "1/2/2024"}]), "line 1.*either way")) == 3


@pytest.mark.parametrize("name", ["a.jsonl", "a.jsonl.gz"])
def test_reopening_reads_no_row_until_the_file_changes(tmp_path, monkeypatch, name):
    bw.open(path := saved(tmp_path / name, [{"label": "a", "n": 1}]))
    with monkeypatch.context() as patch:
        patch.setattr(records, "chunks_of", None)
        patch.setattr(records.RecordFile, "spans", None)
        assert bw.open(path).fields["label"].classes == ("a",)
    assert bw.open(saved(path, [{"n": 2}, {"n": 3}]))[:]["n"].tolist() == [2, 3]


def test_it_reads_without_a_cache_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("BATCHWELL_CACHE_DIR", str(path := saved(tmp_path / "a.jsonl", rows := documents(9))))
    assert_rows(bw.open(path)[[8, 2]], rows)


@pytest.mark.parametrize(("suffix", "shuffle"), [(".jsonl", "full"), (".jsonl.gz", "blocks")])
@pytest.mark.parametrize("processes", [False, True])
def test_a_compressed_file_is_a_block_and_a_plain_one_is_shuffled_truly(tmp_path, suffix, shuffle, processes):
    rows = documents(4000)
    for number in range(100):
        saved(tmp_path / f"part-{number}{suffix}", rows[40 * number : 40 * number + 40])
    data = bw.open(tmp_path / f"*{suffix}")
    with bw.Loader(data, 50, shuffle=True, memory="900KB", num_workers=2, processes=processes) as loader:
        batches = list(loader)
    for batch in batches:
        assert_rows(batch, rows)
    assert sorted(np.concatenate([batch["n"] for batch in batches])) == list(range(4000))
    assert loader.stats()["shuffle"] == shuffle
    assert loader.stats()["bytes_decoded"] < 3.1 * len(as_lines(rows))


def test_reading_a_compressed_file_in_order_unpacks_it_once(tmp_path, monkeypatch):
    monkeypatch.setattr(splitting, "_PIECE_BYTES", 1000)
    data, starts, chunks_of = bw.open(saved(tmp_path / "a.jsonl.gz", documents(99))), [], records.chunks_of
    monkeypatch.setattr(records, "chunks_of", lambda *arguments: starts.append(1) or chunks_of(*arguments))
    assert ([data[row]["n"] for row in range(99)], len(starts)) == (list(range(99)), 1)


def test_a_folder_has_splits_and_may_mix_plain_and_compressed_files(tmp_path):
    rows = documents(30)
    saved(tmp_path / "train-0.json.gz", rows[:10])
    saved(tmp_path / "train-1.jsonl", rows[10:20])
    saved(tmp_path / "train-2.jsonl", [])
    (tmp_path / "test.jsonl.zst").write_bytes(zstd(as_lines(rows[20:]).encode()))
    (tmp_path / "README.md").write_text("Notes")
    data = bw.open(tmp_path)
    assert data.splits == ("train", "test")
    assert data.split("train")[[15, 3]]["n"].tolist() == [15, 3]
    (batch,) = bw.Loader(data.split("all"), 30, shuffle=True, to="torch")
    assert batch["ids"][0].dtype == torch.int64
    assert batch["text"] == [rows[row]["text"] for row in batch["n"]]


@pytest.mark.parametrize(
    "line",
    [
        ' { "other" : {"ids": [5], "a": "\\"}"}, "ids" : [ -1 ,0, 999999999999999999 ] } ',
        '{"ids": [1], "ids": [2, 3]}',
        '{"i\\u0064s": [4]}',
        '{"ids": [9223372036854775807]}',
        '{"idsx": [1]}',
        '{"ids": null}',
        '{"ids": []}',
    ],
)
def test_token_ids_are_those_of_python_s_parser(tmp_path, line):
    (path := tmp_path / "a.jsonl").write_text(as_lines([{"ids": [7] * 99}] * COUNT) + line)
    expected = [np.array(json.loads(line).get("ids") or [], np.int64), np.full(99, 7)]
    assert_same(bw.open(path, fields=["ids"])[[COUNT, 0]]["ids"], expected)


def test_buckets_find_the_lengths_of_lists(tmp_path):
    data = bw.open(saved(tmp_path / "a.jsonl", [{"input_ids": [7] * (1 + row % 2 * 99)} for row in range(40)]))
    batches = list(bw.Loader(data, batch_sampler=bw.samplers.Buckets("input_ids", 400)))
    assert [len(set(map(len, batch["input_ids"]))) for batch in batches] == [1] * len(batches)


def test_a_list_names_images_and_keeps_its_conversations(tmp_path):
    make_images(tmp_path, "a.png", "b.png")
    turns = [{"from": "human", "value": "<image> What is it?"}, {"from": "gpt", "value": "A square."}]
    rows = [{"id": "007", "image": name, "conversations": turns} for name in ("b.png", "a.png")]
    (tmp_path / "llava.json").write_text(json.dumps(rows, indent=2))
    batch = bw.open(tmp_path / "llava.json", fields=["image", "conversations"])[:]
    assert ([image.flat[0] for image in batch["image"]], batch["conversations"]) == ([1, 0], [turns] * 2)
    (tmp_path / "a.png").unlink()
    with pytest.raises(bw.DataError, match=r"1 of 2 images are missing.*'a.png', item 2"):
        bw.open(tmp_path / "llava.json")


def test_chats_without_an_image_have_an_empty_list_of_them(tmp_path):
    make_images(tmp_path, "a.png", "b.png")
    turns = [{"from": "human", "value": "Hello"}]
    images = [{}, {"image": "b.png"}, {"image": None}, {"image": "a.png"}, *[{}] * 4]
    (path := tmp_path / "llava.json").write_text(json.dumps([{"conversations": turns} | image for image in images]))
    data = bw.open(path, fields=["image", "conversations"])
    expected = [[], [1], [], [0], [], [], [], []]
    for batch in (data[:], pickle.loads(pickle.dumps(data))[:], next(iter(bw.Loader(data, 8)))):
        assert [[image.flat[0] for image in row] for row in batch["image"]] == expected
    assert data[0] == {"image": [], "conversations": turns}
    assert list(map(len, data.holdout(0.5))) == [4, 4]
    with pytest.warns(bw.LayoutWarning, match="6 rows"):
        assert [image.flat[0] for image in bw.open(path, missing="drop")[:]["image"]] == [1, 0]
    (tmp_path / "a.png").unlink()
    with pytest.raises(bw.DataError, match=r"1 of 8 images are missing.*'a.png', item 4"):
        bw.open(path)


@pytest.mark.parametrize("indent", [None, 2])
def test_the_fix_for_rows_under_a_key_works(tmp_path, monkeypatch, indent):
    monkeypatch.chdir(tmp_path)
    wrapped = {"info": {"authors": [{"name": "x"}]}, "data": [{"n": 1}, {"n": 2}]}
    Path("a.json").write_text(json.dumps(wrapped, indent=indent))
    with pytest.raises(bw.DataError, match="under the key 'data'") as caught:
        bw.open("a.json")
    exec(str(caught.value).split("`")[1])
    assert bw.open("rows.json")[:]["n"].tolist() == [1, 2]


def test_a_folder_of_unlike_files_offers_their_glob(tmp_path):
    saved(tmp_path / "arxiv.jsonl", [{"text": "a"}])
    saved(tmp_path / "more/books.jsonl", [{"text": "b"}])
    assert [data[:] for data in refused(tmp_path)] == [{"text": ["a", "b"]}]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.json", b'[{"n": 1}, {"n": 2}', "item 2: the JSON list does not end"),
        ("a.json", b'[{"n": 1}]\n[{"n": 2}]', "more text follows"),
        ("a.jsonl", b'{\n"n": 1\n}\n', "line 1: this cannot be read as JSON"),
        ("a.jsonl", b"[]", "no rows"),
        ("a.jsonl", b"[1, 2]\n[3]\n", "If each line is a list: Put each row in an object"),
        ("a.json", b'["a", "b"]', "item 1: .* Put each row in an object"),
        ("a.json", b'[\n// a note\n{"n": 1},\n{"n": 2}]', "item 1: .* Remove the comment"),
        ("a.json", b'/* a note */\n[{"n": 1}]', "line 1: .* Remove the comment"),
        ("a.jsonl.xz", lzma.compress(b'{"n": 1}\n' * 50_000)[:-20], "xz file is damaged or cut short"),
        ("a.jsonl.bz2", bz2.compress(b'{"n": 1}\n' * 50_000)[:-20], "bz2 file is damaged or cut short"),
        ("a.jsonl", b"{}\n", "no rows"),
        ("a.jsonl.gz", gzip.compress(b'{"n": 1}\n' * 50_000)[:-20], "gzip file is damaged or cut short"),
        ("a.jsonl.zst", zstd(b'{"n": 1}\n' * 50_000)[:-5], "zstd file is damaged or cut short"),
    ],
    ids=range(13),
)
def test_a_file_that_is_bad_as_a_whole_is_refused(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(bw.DataError, match=f"{name}.*{message}"):
        bw.open(tmp_path / name)


@pytest.mark.parametrize("name", ["a.jsonl.gz", "a.json"])
def test_a_row_may_be_longer_than_a_piece_but_not_than_the_limit(tmp_path, monkeypatch, name):
    rows = [{"text": "a"}, {"text": "b" * 5_000_000}, {"text": "c"}]
    content = json.dumps(rows).encode() if name == "a.json" else gzip.compress(as_lines(rows).encode(), 1)
    (tmp_path / name).write_bytes(content)
    assert list(map(len, bw.open(tmp_path / name)[:]["text"])) == [1, 5_000_000, 1]
    monkeypatch.setattr(splitting, "MOST_RECORD_BYTES", 1 << 21)
    with pytest.raises(bw.DataError, match="one row is over the limit"):
        bw.open(tmp_path / name, encoding="ascii")
