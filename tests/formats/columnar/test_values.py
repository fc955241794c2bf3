"""Compares Parquet and Arrow with the values that pyarrow was given, and tests how they are read and refused."""

import io
import pickle
import time

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.feather
import pyarrow.parquet as pq
import pytest

import batchwell as bw
from batchwell import transforms as T
from batchwell.formats.columnar import arrow_file, parquet_file, parquet_metadata, shards
from tests.formats.columnar.tables import WRITERS, random_table
from tests.support import assert_same, refused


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
    # Neighbouring columns of four bytes are copied four at a time.
    columns |= {f"f{n}": rng.random(9000, "f4") for n in range(9)}
    data = bw.open(saved(tmp_path / "a.parquet", columns, row_group_size=500)).with_index()
    options = {"shuffle": True, "memory": memory, "num_workers": workers, "pad_last": True}
    seen = []
    for batch in bw.Loader(data.subset(slice(5, None)), 700, seed=0, **options):
        seen += batch["index"][batch.pop("valid")].tolist()
        assert_rows(batch, columns, batch.pop("index"))
    assert sorted(seen) == list(range(5, 9000))
    loader = bw.Loader(data, 700, transforms=T.Stack(list(columns), "x"), output=("x", "index", "valid"), **options)
    for x, index, _ in loader:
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


def test_a_column_that_no_field_holds_is_refused_and_one_of_nulls_is_nan(tmp_path):
    span = pa.array([(1, 2, 3)], pa.month_day_nano_interval())
    path = saved(tmp_path / "a.arrow", {"n": [1], "span": span, "nothing": [None]})
    (others,) = refused(path, "'span' holds month_day_nano_interval")
    assert_same(others[:], {"n": np.array([1]), "nothing": np.array([np.nan])})
    with pytest.raises(ValueError, match=r"Unknown field 'm'.*'n'"):
        bw.open(path, fields=["m"])


@pytest.mark.parametrize("name", ["a.parquet", "a.arrow"])
@pytest.mark.parametrize("is_reversed", [False, True])
@pytest.mark.parametrize(
    "parts",
    [
        (pa.array([1], pa.int32()), pa.array([2**40])),
        (pa.array([1], pa.int32()), pa.array([0.5], pa.float32())),
        (pa.array([200], pa.uint8()), pa.array([-1], pa.int8()), pa.array([None])),
        (pa.array([1], pa.timestamp("ms")), pa.array([1], pa.timestamp("us"))),
        (pa.array(["a"]), pa.array(["b"], pa.large_string()), pa.array([None])),
        (pa.array(["a"]), pa.array([b"\xff"])),
        (pa.array([[1, 2]], pa.list_(pa.int8())), pa.array([[300]], pa.large_list(pa.int16()))),
        (pa.array([[1, 2]], pa.list_(pa.int8(), 2)), pa.array([[3]], pa.list_(pa.int8()))),
        (pa.array([[]]), pa.array([None]), pa.array([[{"a": 1, "b": "text"}]])),
        (pa.array([None]), pa.array([{"a": 1.5, "b": None}]), pa.array([{"a": None, "b": [0, 1]}])),
    ],
)
def test_shards_get_the_type_that_pyarrow_gives_them_together(tmp_path, name, is_reversed, parts):
    tables = [pa.table({"x": part}) for part in (reversed(parts) if is_reversed else parts)]
    for number, table in enumerate(tables):
        saved(tmp_path / f"{number}{name}", table, compression="none")
    assert_same(bw.open(tmp_path)[:], bw.open(pa.concat_tables(tables, promote_options="permissive"))[:])


@pytest.mark.parametrize(("large", "other"), [(pa.array([2**53 + 1]), [0.5]), (pa.array([2**63], pa.uint64()), [-1])])
def test_a_number_that_the_shared_type_cannot_hold_is_an_error(tmp_path, large, other):
    saved(tmp_path / "0.parquet", {"x": other})
    saved(tmp_path / "1.parquet", {"x": large})
    with pytest.raises(bw.DataError, match=r"1.parquet, row 0, 'x': .*hold"):
        bw.open(tmp_path)[:]


def test_a_split_of_nulls_takes_its_type_from_another(tmp_path):
    saved(tmp_path / "train.parquet", {"answer": ["yes"]})
    saved(tmp_path / "test.parquet", {"answer": [None]})
    assert bw.open(tmp_path, split="all")[:]["answer"] == ["yes", ""]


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


@pytest.mark.parametrize("version", ["1.0", "2.0"])
@pytest.mark.parametrize("dictionary", [False, True])
def test_checksums_are_verified_for_values_that_are_read_one_by_one(tmp_path, version, dictionary):
    options = {"data_page_version": version, "use_dictionary": dictionary, "write_statistics": False}
    texts = [f"sentence {number}" for number in range(20)]
    path = saved(tmp_path / "a.parquet", {"x": texts}, compression="none", write_page_checksum=True, **options)
    assert bw.open(path)[:]["x"] == texts
    path.write_bytes(path.read_bytes().replace(b"sentence 7", b"sentence 8"))
    with pytest.raises(bw.DataError, match="checksum"):
        bw.open(path)[7]


def test_footers_are_parsed_again_only_for_the_files_that_changed(tmp_path, monkeypatch):
    monkeypatch.setattr(parquet_metadata, "_CACHED_FOOTER_BYTES", 1)
    for number in range(3):
        saved(tmp_path / f"{number}.parquet", {"x": [number] * 3, "y": [0.5] * 3}, row_group_size=1 + number)
    bw.open(tmp_path)
    saved(tmp_path / "1.parquet", {"x": [None, 7], "y": [0.5] * 2})
    parsed, parse = [], parquet_metadata._read_chunks  # noqa: SLF001
    monkeypatch.setattr(
        parquet_metadata, "_read_chunks", lambda file, *sizes: parsed.append(file.path) or parse(file, *sizes)
    )
    for _ in range(2):
        assert_same(bw.open(tmp_path)[:]["x"], np.array([0, 0, 0, np.nan, 7, 2, 2, 2]))
    assert parsed == [str(tmp_path / "1.parquet")]


def test_a_footer_s_total_may_be_zero_but_not_wrong(tmp_path):
    content = saved(path := tmp_path / "a.parquet", {"x": list("abcde")}, row_group_size=2).read_bytes()
    # In Thrift, this is a count of 5 and then the start of a list.
    before, _, after = content.rpartition(b"\x16\x0a\x19")
    path.write_bytes(before + b"\x16\x00\x19" + after)
    assert bw.open(path)[:]["x"] == pq.read_table(path)["x"].to_pylist() == list("abcde")
    path.write_bytes(before + b"\x16\x08\x19" + after)
    with pytest.raises(bw.DataError, match="do not add up"):
        bw.open(path)


@pytest.mark.parametrize("name", ["a.parquet", "a.arrow"])
def test_columns_cost_time_in_proportion(tmp_path, name):
    def seconds(count):
        columns = {f"c{n}": np.arange(n, n + 8) for n in range(count)}
        path = saved(tmp_path / f"{count}{name}", columns, compression="zstd", row_group_size=4)
        started = time.process_time()
        batch = (data := bw.open(path, fields=list(columns)))[:]
        taken = time.process_time() - started
        assert_same(batch, columns)
        assert pickle.loads(pickle.dumps(data.select("c9")))[1]["c9"] == 10
        return taken

    _, few, many = seconds(10), seconds(300), seconds(3000)
    assert many < 25 * few


def arrow_bytes(table, kind, **options):
    with getattr(pa.ipc, f"new_{kind}")(
        file := io.BytesIO(), table.schema, options=pa.ipc.IpcWriteOptions(**options)
    ) as writer:
        writer.write_table(table, 2)
    return file.getvalue()


def test_an_arrow_file_whose_first_schema_has_no_mark(tmp_path):
    table = pa.table({"x": list("abc"), "kind": pa.array(list("bab")).dictionary_encode()})
    content = arrow_bytes(table, "file")
    (tmp_path / "a.arrow").write_bytes(content[:8] + bytes(8) + content[16:])
    data = bw.open(tmp_path / "a.arrow")
    assert (data[:]["x"], data[:]["kind"].tolist(), data.fields["kind"].classes) == (list("abc"), [0, 1, 0], ("b", "a"))


def test_big_endian_arrow_is_refused(tmp_path):
    content = bytearray(arrow_bytes(pa.table({"x": [1]}), "stream"))
    # The schema's table has no field for the byte order. Point its slot at the count of columns, which is 1.
    slots = content.index(b"\x08\0\x08\0\0\0\x04\0")
    content[slots + 4] = 12
    (tmp_path / "a.arrow").write_bytes(content)
    assert pa.ipc.open_stream(bytes(content)).read_all()["x"][0].as_py() == 1 << 56
    with pytest.raises(bw.DataError, match="big-endian"):
        bw.open(tmp_path / "a.arrow")
