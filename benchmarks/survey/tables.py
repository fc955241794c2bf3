"""Cases about tables."""

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.json
import pyarrow.parquet as pq

import batchwell as bw
from benchmarks.survey.cases import case, first_epoch, shuffled_batches


def frame(rng, count):
    words = np.array(["north", "south", "east", "west"])
    numbers = {f"x{place}": rng.normal(size=count).round(4) for place in range(8)}
    return pd.DataFrame({**numbers, "age": rng.integers(0, 90, count), "label": rng.choice(words, count)})


@case
def open_csv(root, rng):
    frame(rng, 200_000).to_csv(root / "t.csv", index=False)
    return lambda: bw.open(root / "t.csv"), lambda: pd.read_csv(root / "t.csv")


@case
def open_json_lines(root, rng):
    frame(rng, 60_000).to_json(root / "t.jsonl", orient="records", lines=True)
    one_thread = pyarrow.json.ReadOptions(use_threads=False)
    return lambda: bw.open(root / "t.jsonl"), lambda: pyarrow.json.read_json(root / "t.jsonl", one_thread)


@case
def open_data_frame(root, rng):
    table = frame(rng, 400_000)
    return lambda: bw.open(table), lambda: (pd.factorize(table["label"], sort=True), table.iloc[:, :9].to_numpy())


def parquet_epoch(root, column):
    pq.write_table(pa.table({"x": column}), root / "t.parquet", row_group_size=2000)
    batches = shuffled_batches(len(column), 64)

    def plain():
        whole = pq.read_table(root / "t.parquet", use_threads=False)["x"].combine_chunks()
        return [len(whole.take(rows).to_numpy(zero_copy_only=False)) for rows in batches]

    return first_epoch(root / "t.parquet", 64), plain


@case
def parquet_token_lists(root, rng):
    lists = [rng.integers(0, 50000, rng.integers(20, 900), dtype="i4") for _ in range(30000)]
    return parquet_epoch(root, pa.array(lists))


@case
def parquet_text(root, rng):
    return parquet_epoch(root, pa.array([f"{row} " + "word " * rng.integers(10, 300) for row in range(60000)]))


@case
def parquet_embeddings(root, rng):
    return parquet_epoch(root, pa.FixedSizeListArray.from_arrays(rng.random(20000 * 384, "f4"), 384))
