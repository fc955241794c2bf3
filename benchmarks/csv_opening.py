"""Times `open` on CSV files beside pandas.read_csv, in one process that has imported both."""

import argparse
import statistics
import tempfile
import time
from pathlib import Path

import numpy as np
import pandas as pd

import batchwell as bw

TRIALS = 9


def tables(rows):
    random = np.random.default_rng(0)
    floats = pd.DataFrame(random.normal(size=(rows, 10)).round(5)).add_prefix("x")
    words = {"city": random.choice(["Oslo", "New York", "Lima"], rows), "label": random.choice(["cat", "dog"], rows)}
    mixed = floats[["x0", "x1"]].assign(id=np.arange(rows), count=random.integers(0, 1000, rows), **words)
    return {
        "numbers and words": mixed,
        "the same, with quotes": mixed.replace("Lima", "Lima, Peru"),
        "10 floats": floats,
        "10 floats, with blanks": floats.mask(random.random(floats.shape) < 0.05),
        "20 whole numbers": pd.DataFrame(random.integers(0, 256, (rows, 20))).add_prefix("pixel"),
    }


def seconds(read, path):
    start = time.perf_counter()
    read(path)
    return time.perf_counter() - start


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.csv_opening", description=__doc__)
    parser.add_argument("--rows", type=int, default=200_000)
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "table.csv")
        for name, table in tables(parser.parse_args().rows).items():
            table.to_csv(path, index=False)
            trials = [(seconds(bw.open, path), seconds(pd.read_csv, path)) for _ in range(TRIALS)]
            ours, theirs = map(statistics.median, zip(*trials, strict=True))
            print(f"{name:24} {ours * 1e3:7.1f} ms, pandas {theirs * 1e3:7.1f} ms, {ours / theirs:5.2f}x the time")


if __name__ == "__main__":
    main()
