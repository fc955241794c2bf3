"""Times opening, reopening and reading JSON Lines, beside seek with json.loads and beside `datasets`.

Each opening runs in a process of its own that has opened a small file first, so that imports do not count. Times are
CPU seconds, and memory is the growth of the process's peak.
"""

import argparse
import concurrent.futures
import json
import multiprocessing
import os
import tempfile
import time
from pathlib import Path

import numpy as np

import batchwell as bw

BATCH, SHUFFLED_BYTES, TRIALS, DISTINCT_ROWS = 64, 20_000_000, 3, 2000


def words(rng, median):
    return " ".join(
        rng.choice(["the", "model", "learns", "from", "café", "text.\n"], 1 + int(rng.lognormal(np.log(median))))
    )


def document(rng):
    return {"text": words(rng, 300), "id": f"doc-{rng.integers(1 << 40)}", "score": round(rng.random(), 4)}


def sentence(rng):
    return {"text": words(rng, 10)}


def chat(rng):
    return {"messages": [{"role": role, "content": words(rng, 60)} for role in ("user", "assistant") * 2]}


def tokens(rng):
    return {"input_ids": rng.integers(50_000, size=1 + int(rng.lognormal(np.log(400)))).tolist()}


CORPORA = {"documents": document, "sentences": sentence, "chats": chat, "tokens": tokens}


def write(path, make_row, size):
    """Write some rows over and over, and return the offset of each line."""
    rng = np.random.default_rng(0)
    lines = [f"{json.dumps(make_row(rng))}\n".encode() for _ in range(DISTINCT_ROWS)]
    repeats = max(1, size // len(text := b"".join(lines)))
    with path.open("wb") as file:
        file.writelines([text] * repeats)
    return np.cumsum([0, *map(len, lines * repeats)])[:-1]


def opening_cost(small, path):
    """Return the seconds and the megabytes that opening takes."""
    bw.open(small)
    # Linux starts the peak anew from the present size.
    Path("/proc/self/clear_refs").write_text("5")
    start, before = time.process_time(), peak_megabytes()
    bw.open(path)
    return time.process_time() - start, peak_megabytes() - before


def peak_megabytes():
    return int(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0]) / 1024


def in_new_process(function, *arguments):
    with concurrent.futures.ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def readers(path, offsets, keys):
    """Return each contender's way to read a batch of rows. Lists of numbers become arrays in all of them."""
    import datasets

    def seek_and_load(rows):
        objects = []
        with path.open("rb") as file:
            for offset in offsets[rows].tolist():
                file.seek(offset)
                objects.append(json.loads(file.readline()))
        return {key: [np.array(row[key]) if key == "input_ids" else row[key] for row in objects] for key in keys}

    datasets.disable_progress_bars()
    theirs = datasets.Dataset.from_json(str(path), cache_dir=str(path.parent / "datasets"))
    theirs = theirs.with_format("numpy") if "input_ids" in keys else theirs
    return {"Batchwell": bw.open(path, fields=keys).__getitem__, "seek": seek_and_load, "datasets": theirs.__getitem__}


def microseconds_per_row(read, batches):
    start = time.process_time()
    for rows in batches:
        read(rows)
    return (time.process_time() - start) * 1e6 / batches.size


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.json_lines", description=__doc__)
    parser.add_argument("corpora", nargs="*", metavar="CORPUS", help=f"by default, all of: {', '.join(CORPORA)}")
    parser.add_argument("--megabytes", type=int, default=500)
    arguments = parser.parse_args()
    for name in arguments.corpora or CORPORA:
        with tempfile.TemporaryDirectory() as folder:
            os.environ.update(BATCHWELL_CACHE_DIR=folder, HF_HUB_OFFLINE="1")
            small, path = Path(folder, "small.jsonl"), Path(folder, "corpus.jsonl")
            write(small, CORPORA[name], 0)
            offsets = write(path, CORPORA[name], arguments.megabytes * 10**6)
            for what in ("first opening", "reopening"):
                print("{:10} {:14} {:8.3f} s {:6.1f} MB".format(name, what, *in_new_process(opening_cost, small, path)))
            count = min(1000, max(1, SHUFFLED_BYTES * len(offsets) // path.stat().st_size // BATCH))
            batches = np.random.default_rng(0).integers(len(offsets), size=(count, BATCH))
            reads = readers(path, offsets, list(CORPORA[name](np.random.default_rng(0))))
            trials = [[microseconds_per_row(read, batches) for read in reads.values()] for _ in range(TRIALS)]
            times = (f"{reader} {time:.1f}" for reader, time in zip(reads, np.min(trials, axis=0), strict=True))
            print(f"{name:10} µs for a shuffled row: {', '.join(times)}", flush=True)


if __name__ == "__main__":
    main()
