"""Random Arrow tables, the ways to write them, and what their rows should be read as."""

import datetime
import decimal

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

NUMBERS = ["int8", "uint8", "int16", "uint16", "int32", "uint32", "int64", "uint64", "float16", "float32", "float64"]


def random_table(rng, count):
    """Return a table of many types, and the samples of each field as plain Python works them out."""
    columns, expected = {}, {}

    def nulled(values):
        return [None if rng.random() < share else one for share in [rng.choice([0, 0, 0.3])] for one in values]

    def add(name, values, kind, samples):
        columns[name], expected[name] = pa.array(values, kind), samples

    def words():
        return "".join(rng.choice(list("ab é\n日"), rng.integers(0, rng.choice([3, 40]))))

    for dtype in rng.choice([*NUMBERS, "bool"], 4, replace=False):
        values = nulled(rng.integers(0, 100, count).astype(dtype))
        own = "f8" if None in values and not dtype.startswith("float") else dtype
        add(str(dtype), values, pa.from_numpy_dtype(dtype), np.array([np.nan if v is None else v for v in values], own))
    texts, blobs = nulled([words() for _ in range(count)]), nulled([words().encode() for _ in range(count)])
    add("text", texts, rng.choice([pa.string(), pa.large_string(), pa.string_view()]), [t or "" for t in texts])
    kind = rng.choice([pa.binary(), pa.large_binary(), pa.binary_view()])
    add("a.blob", blobs, kind, [np.frombuffer(blob or b"", "u1") for blob in blobs])
    lists, list_of = (
        nulled([rng.integers(99, size=rng.integers(5)).tolist() for _ in range(count)]),
        rng.choice([pa.list_, pa.large_list]),
    )
    add("tokens", lists, list_of(pa.int32()), [np.array(own or [], "i4") for own in lists])
    vectors = rng.random((count, 2, 3), "f4")
    add("grid", vectors.tolist(), pa.list_(pa.list_(pa.float32(), 3), 2), vectors)
    columns["tensor"], expected["tensor"] = pa.FixedShapeTensorArray.from_numpy_ndarray(vectors), vectors
    boxes = [rng.random((rng.integers(3), 4)) for _ in range(count)]
    add("boxes", [own.tolist() for own in boxes], list_of(pa.list_(pa.float64(), 4)), boxes)
    add(
        "nested",
        [own.tolist() for own in boxes],
        pa.list_(pa.list_(pa.float64())),
        [own if len(own) else np.zeros((0, 0)) for own in boxes],
    )
    turns = [[{"role": words(), "n": int(rng.integers(9))} for _ in range(rng.integers(3))] for _ in range(count)]
    columns["turns"] = pa.array(turns, pa.list_(pa.struct({"role": pa.string(), "n": pa.int8()})))
    expected["turns/role"] = [[turn["role"] for turn in own] for own in turns]
    expected["turns/n"] = [np.array([turn["n"] for turn in own], "i1") for own in turns]
    structs = nulled([{"x": rng.random(), "in": {"name": words()}} for _ in range(count)])
    columns["s"] = pa.array(structs, pa.struct({"x": pa.float64(), "in": pa.struct({"name": pa.string()})}))
    expected["s/x"] = np.array([own["x"] if own else np.nan for own in structs])
    expected["s/in/name"] = [own["in"]["name"] if own else "" for own in structs]
    pairs = [{f"k{n}": n / 2 for n in range(rng.integers(3))} for _ in range(count)]
    columns["map"] = pa.array(pairs, pa.map_(pa.string(), pa.float64()))
    expected["map/key"], expected["map/value"] = (
        list(map(list, pairs)),
        [np.array([*own.values()], "f8") for own in pairs],
    )
    times = nulled(
        [datetime.datetime(2020, 1, 1) + datetime.timedelta(seconds=int(n)) for n in rng.integers(10**8, size=count)]
    )
    add("time", times, pa.timestamp("ms"), np.array(times, "M8[ms]"))
    add("day", [one and one.date() for one in times], pa.date32(), np.array(times, "M8[D]"))
    prices = [decimal.Decimal(int(n)) / 100 for n in rng.integers(-999, 999, count)]
    add("price", prices, pa.decimal128(7, 2), np.array(prices, float))
    codes = rng.integers(3, size=count)
    columns["kind"], expected["kind"] = pa.DictionaryArray.from_arrays(codes.astype("i1"), ["z", "a", "m"]), codes
    return pa.table(columns), expected


def write_parquet(table, path, rng):
    options = {
        "compression": rng.choice(["none", "none", "none", "snappy", "zstd", "gzip", "lz4", "brotli"]),
        "row_group_size": int(rng.choice([1, 7, 1000])),
        "data_page_version": rng.choice(["1.0", "2.0"]),
        "version": rng.choice(["2.4", "2.6"]),
        "use_dictionary": bool(rng.integers(2)),
        "write_statistics": bool(rng.integers(2)),
        "write_page_index": bool(rng.integers(2)),
        "write_page_checksum": bool(rng.integers(2)),
        "data_page_size": int(rng.choice([64, 1 << 20])),
        "dictionary_pagesize_limit": int(rng.choice([64, 1 << 20])),
        "write_batch_size": int(rng.choice([3, 1024])),
    }
    if not options["use_dictionary"] and rng.random() < 0.4:
        options["column_encoding"] = {
            "text": "DELTA_BYTE_ARRAY",
            "a.blob": "DELTA_LENGTH_BYTE_ARRAY",
            "s.x": "BYTE_STREAM_SPLIT",
            "time": "DELTA_BINARY_PACKED",
        }
    pq.write_table(table, path, **options)


def write_arrow(table, path, rng):
    options = pa.ipc.IpcWriteOptions(compression=rng.choice([None, None, "lz4", "zstd"]))
    with rng.choice([pa.ipc.new_file, pa.ipc.new_stream])(path, table.schema, options=options) as writer:
        writer.write_table(table, int(rng.choice([1, 7, 1000])))


WRITERS = {"parquet": write_parquet, "arrow": write_arrow}
