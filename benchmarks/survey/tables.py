"""Cases about tables."""

import json

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.json
import pyarrow.parquet as pq
import torch
from torch.utils.data import DataLoader, TensorDataset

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


@case
def small_csv(root, rng):
    """A table of the size of iris, opened for an epoch, twenty times over."""
    frame(rng, 150).to_csv(root / "t.csv", index=False)
    ours = first_epoch(root / "t.csv", 32, to="torch")

    def plain():
        table = pd.read_csv(root / "t.csv")
        table["label"] = pd.factorize(table["label"], sort=True)[0]
        data = TensorDataset(*(torch.tensor(table[name].to_numpy()) for name in table))
        return sum(1 for _ in DataLoader(data, 32, shuffle=True))

    return lambda: [ours() for _ in range(20)], lambda: [plain() for _ in range(20)]


@case
def open_chats(root, rng):
    def chat(row):
        turns = [{"role": role, "content": "word " * rng.integers(5, 200)} for role in ("user", "assistant") * 2]
        return json.dumps({"id": row, "messages": turns})

    (root / "t.jsonl").write_text("".join(f"{chat(row)}\n" for row in range(10000)))

    def plain():
        with open(root / "t.jsonl") as lines:
            return list(map(json.loads, lines))

    return lambda: bw.open(root / "t.jsonl"), plain


@case
def parquet_shards(root, rng):
    for shard in range(100):
        frame(rng, 1000).to_parquet(root / f"part-{shard}.parquet")
    batches = shuffled_batches(100_000, 1024)

    def plain():
        table = pd.read_parquet(root, use_threads=False)
        table["label"] = pd.factorize(table["label"], sort=True)[0]
        columns = [table[name].to_numpy() for name in table]
        return [len(column[rows]) for rows in batches for column in columns]

    return first_epoch(root, 1024), plain
