"""Compares Parquet and Arrow with the values that pyarrow was given, and tests how they are read and refused."""

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.feather
import pyarrow.parquet as pq
import pytest

import batchwell as bw
from batchwell import transforms as T
from batchwell.formats.columnar import arrow_file, parquet_file, shards
from tests.formats.columnar.tables import WRITERS, random_table
from tests.support import assert_same, refused, warned


def assert_rows(batch, expected, rows):
    assert list(batch) == list(expected)
    for name, values in expected.items():
        wanted = values[rows] if isinstance(values, np.ndarray) else [values[row] for row in rows]
        assert type(batch[name]) is type(wanted), name
        assert_same(batch[name], wanted)


@pytest.mark.parametrize("kind", ["parquet", "arrow", "in hand"])
@pytest.mark.parametrize("seed", range(25))
def test_any_table_however_it_is_written(tmp_path, monkeypatch, kind, seed):
    rng = np.random.default_rng(seed)
    table, expected = random_table(rng, count := int(rng.integers(2, 60)))
    parts = table.slice(0, cut := rng.integers(1, count)), table.slice(cut)
    if kind == "in hand":
        data = bw.open(pa.concat_tables(parts))
    else:
        monkeypatch.setattr(parquet_file, "_PIECE_BYTES", int(rng.choice([100, 1 << 23])))
        for number, part in enumerate(parts):
            WRITERS[kind](part, tmp_path / f"{number}.{kind}", rng)
        data = bw.open(tmp_path)
    # Parquet that is written without dictionaries keeps no order of categories.
    classes = data.fields["kind"].classes
    assert classes == ("z", "a", "m") or kind == "parquet"
    expected["kind"] = np.array([classes.index(name) for name in table["kind"].to_pylist()])
    for rows in (np.arange(count), rng.integers(count, size=40), np.sort(rng.integers(count, size=3))):
        assert_rows(data[rows], expected, rows)
    for batch in bw.Loader(data.with_index(), 16, shuffle=True, num_workers=seed % 3):
        assert_rows(batch, expected, batch.pop("index"))


def saved(path, columns, **options):
    table = pa.table(columns)
    if path.suffix == ".parquet":
        pq.write_table(table, path, **options)
    else:
        pyarrow.feather.write_feather(
            table,
            path,
            options.get("compression", "none").replace("none", "uncompressed"),
            chunksize=options.get("row_group_size"),
        )
    return path


def blobs(count=600, size=2000):
    return [bytes([row % 251]) * 2 + np.random.default_rng(row).bytes(size) for row in range(count)]


@pytest.mark.parametrize("name", ["a.parquet", "a.arrow"])
def test_whole_values_get_a_true_shuffle_through_an_index_that_is_built_once(tmp_path, monkeypatch, name):
    path = saved(tmp_path / name, {"x": blobs(), "n": range(600)}, compression="none", row_group_size=200)
    loader = bw.Loader(bw.open(path), 50, shuffle=True, memory="64KiB")
    batches = list(loader)
    assert loader.stats()["shuffle"] == "full"
    assert loader.stats()["bytes_read"] < 1.02 * 600 * 2002
    rows = [(n, x.tobytes()) for batch in batches for n, x in zip(batch["n"], batch["x"], strict=True)]
    assert sorted(rows) == list(enumerate(blobs())) != rows
    for shard in (parquet_file.ParquetShard, arrow_file.ArrowShard):
        monkeypatch.delattr(shard, "spans")
    assert bw.open(path)[599]["x"].tobytes() == blobs()[599]


@pytest.mark.parametrize("name", ["a.parquet", "a.arrow"])
@pytest.mark.parametrize("processes", [False, True])
def test_compressed_groups_are_blocks_and_only_the_columns_in_use_are_read(tmp_path, name, processes):
    expected = blobs()
    data = bw.open(
        saved(
            tmp_path / name,
            {"x": expected, "n": range(600)},
            compression="zstd",
            row_group_size=4,
            write_statistics=False,
        )
    )
    loader = bw.Loader(data, 50, shuffle=True, memory="500KB", num_workers=2, processes=processes)
    with loader:
        rows = [(n, x.tobytes()) for batch in loader for n, x in zip(batch["n"], batch["x"], strict=True)]
    assert sorted(rows) == list(enumerate(expected)) != rows
    assert loader.stats()["shuffle"] == "blocks"
    assert loader.stats()["bytes_decoded"] < 1.2 * 600 * 2002
    labels = bw.Loader(data, 50, shuffle=True, output="n")
    assert len(np.concatenate(list(labels))) == 600
    assert labels.stats()["bytes_read"] < 600 * 50


@pytest.mark.filterwarnings("ignore:.*mixes only")
@pytest.mark.parametrize("memory", ["1GiB", "300KB"])
@pytest.mark.parametrize("workers", [0, 2])
def test_a_wide_table_becomes_one_matrix(tmp_path, memory, workers):
    rng = np.random.default_rng(0)
    columns = {f"c{n}": rng.integers(100, size=9000).astype(["f4", "i2", "f8", "u1", "bool"][n % 5]) for n in range(15)}
    data = bw.open(saved(tmp_path / "a.parquet", columns, row_group_size=500)).with_index()
    options = {"shuffle": True, "memory": memory, "num_workers": workers, "pad_last": True}
    seen = []
    for batch in bw.Loader(data.subset(slice(5, None)), 700, **options):
        seen += batch["index"][batch.pop("valid")].tolist()
        assert_rows(batch, columns, batch.pop("index"))
    assert sorted(seen) == list(range(5, 9000))
    loader = bw.Loader(data, 700, transforms=T.Stack(list(columns), "x"), output=("x", "index"), **options)
    for x, index in loader:
        assert_same(x, np.column_stack(list(columns.values()))[index])
    assert loader.stats()["shuffle"] == ("full" if memory == "1GiB" else "blocks")


def test_categories_have_one_numbering_in_every_split(tmp_path):
    for name, values in (("train", ["low", "high", None]), ("test", ["top", "low"])):
        frame = pd.DataFrame({"level": pd.Categorical(values, list(filter(None, values))), "word": values})
        frame.to_parquet(tmp_path / f"{name}.parquet")
    data = bw.open(tmp_path, split="all")
    assert (data.fields["level"].classes, data[:]["level"].tolist()) == (("low", "high", "top"), [0, 1, -1, 2, 0])
    given = bw.open(tmp_path, split="all", classes=dict.fromkeys(["word", "level"], ("top", "high", "low")))[:]
    assert given["word"].tolist() == given["level"].tolist() == [2, 1, -1, 0, 2]
    assert bw.open(tmp_path, split="test", text="level")[:]["level"] == ["top", "low"]
    with pytest.raises(bw.DataError, match=r"train.parquet, row 1, 'word': 'high' is not one of the 1 classes"):
        bw.open(tmp_path, split="train", classes={"word": ["low"]})[:]


@pytest.mark.parametrize(
    ("values", "cause", "text"),
    [
        (pa.array([[[1], [2]], [[1, 2], [3]]]), "lists differ in length", "[[1, 2], [3]]"),
        (pa.array([[1], [2, None]]), "a null lies among whole numbers", "[2, null]"),
        (pa.array([[1, 2], None], pa.list_(pa.int8(), 2)), "is null", "[]"),
        (pa.array([None, 2**53 + 1]), "no float holds this number", str(2**53 + 1)),
    ],
)
@pytest.mark.parametrize("name", ["a.parquet", "a.arrow"])
def test_a_value_that_no_array_holds_is_named_and_can_be_had_as_text(tmp_path, name, values, cause, text):
    data = bw.open(saved(tmp_path / name, {"x": values}))
    assert len(data[:1]["x"]) == 1
    with pytest.raises(bw.DataError, match=f"{name}, row 1, 'x': .*{cause}.*text="):
        data[:]
    assert bw.open(tmp_path / name, text="x")[1]["x"] == text


def test_a_column_that_no_field_holds_is_said(tmp_path):
    path = saved(tmp_path / "a.parquet", {"n": [1], "frames": [[b"a"]], "nothing": [None]})
    assert list(warned(path, r"'frames' \(list of binary\), 'nothing' \(null\)")[1][0].fields) == ["n"]
    with pytest.raises(bw.DataError, match="'frames' holds list of binary"):
        bw.open(path, fields=["frames"])
    with pytest.raises(ValueError, match=r"Unknown field 'm'.*'n'"):
        bw.open(path, fields=["m"])


@pytest.mark.parametrize(
    ("other", "cause"), [({"x": ["a"]}, "is text"), ({}, "is absent"), ({"x": [[1]]}, r"is int64 \(None,\)")]
)
def test_shards_whose_schemas_differ(tmp_path, other, cause):
    saved(tmp_path / "0.parquet", {"x": [1], "y": pa.array(["a"])})
    saved(tmp_path / "1.parquet", {"y": pa.array(["b"], pa.large_string()), **other})
    (agreed,) = refused(tmp_path, rf"1.parquet: the shards' schemas differ: 'x' {cause}.*int64 \(\) in .*0.parquet")
    assert agreed[:] == {"y": ["a", "b"]}


@pytest.mark.parametrize("kind", WRITERS)
@pytest.mark.parametrize("share", [0, 0.02, 0.5, 0.97])
def test_a_truncated_shard_is_named_and_the_other_splits_open(tmp_path, kind, share):
    for split in ("train", "test"):
        WRITERS[kind](pa.table({"x": blobs(9)}), tmp_path / f"{split}.{kind}", np.random.default_rng(1))
    content = (path := tmp_path / f"train.{kind}").read_bytes()
    path.write_bytes(content[: int(len(content) * share)])
    assert len(bw.open(tmp_path, split="test")) == 9
    with pytest.raises(bw.DataError, match=f"train.{kind}: .*truncated"):
        bw.open(tmp_path, split="train")


@pytest.mark.parametrize("name", ["a.parquet", "a.arrow"])
def test_a_group_that_unpacks_past_the_limit_is_refused_before_it_is_decoded(tmp_path, monkeypatch, name):
    data = bw.open(saved(tmp_path / name, {"x": np.zeros(1 << 20)}, compression="zstd", row_group_size=1 << 20))
    monkeypatch.setattr(shards, "MOST_GROUP_BYTES", 1 << 20)
    pool = pa.proxy_memory_pool(before := pa.default_memory_pool())
    pa.set_memory_pool(pool)
    try:
        with pytest.raises(bw.DataError, match=r"(group|batch) 0, 'x': this unpacks to 8,.* over the limit"):
            data[0]
    finally:
        pa.set_memory_pool(before)
    assert pool.max_memory() == 0


@pytest.mark.parametrize("name", ["a.parquet", "a.arrow"])
def test_a_file_that_changes_is_an_error_and_is_then_indexed_anew(tmp_path, name):
    data = bw.open(saved(tmp_path / name, {"x": ["one", "two"]}, compression="none"))
    assert data[1]["x"] == "two"
    saved(tmp_path / name, {"x": ["three", "four"]}, compression="none")
    with pytest.raises(bw.DataError, match="changed"):
        data[1]
    assert bw.open(tmp_path / name)[1]["x"] == "four"


@pytest.mark.parametrize("name", ["a.parquet", "a.arrow"])
def test_empty_shards_count_for_nothing(tmp_path, name):
    for number, values in enumerate(([], [[1], [2, 3]], [])):
        saved(
            tmp_path / f"{number}{name}",
            {"x": pa.array(values, pa.list_(pa.int64())), "t": pa.array(map(str, values), pa.string())},
            compression="none",
        )
    data = bw.open(tmp_path).with_source()
    assert_same(
        data[:],
        {
            "x": [np.array([1]), np.array([2, 3])],
            "t": ["[1]", "[2, 3]"],
            "file": np.array([1, 1]),
            "file_row": np.array([0, 1]),
        },
    )
    assert len(bw.open(tmp_path / f"0{name}")) == 0
