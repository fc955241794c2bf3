"""Measures what grows with the size of a job: a billion rows, packing many documents, and opening 10,000 HDF5 files."""

import os
import shutil
import struct
import subprocess
import sys
import tempfile
from pathlib import Path

import h5py
import numpy as np

FILES, DOCUMENTS, DOCUMENTS_AT_ONCE = 10_000, 10**8, 10**6
FIRST_BATCH = """
import sys, time
start = time.perf_counter()
import batchwell as bw
from benchmarks.contender import peak_memory
next(iter(bw.Loader(bw.open(sys.argv[1]), 256, shuffle=True, shard=(7, 512))))
print(f"{time.perf_counter() - start:.2f} s, {peak_memory() / 1e6:.0f} MB at most")
"""
PACKING = """
import sys, time, tracemalloc, batchwell as bw
tracemalloc.start()
start = time.process_time()
rows = bw.open(sys.argv[1]).sequences("tokens", 2048, whole={whole})
next(iter(bw.Loader(rows, 8, shuffle=True, shard=(7, 512))))
held, peak = tracemalloc.get_traced_memory()
print(f"{{time.process_time() - start:.1f}} CPU s, {{held / 1e6:.0f}} MB held, {{peak / 1e6:.0f}} MB at most")
"""
OPENING = """
import sys, time, batchwell as bw
start = time.process_time()
bw.open(sys.argv[1])
print(f"{time.process_time() - start:.1f} CPU s")
"""


def run(code, source, cache):
    env = {**os.environ, "BATCHWELL_CACHE_DIR": str(cache)}
    return subprocess.check_output([sys.executable, "-c", code, str(source)], env=env, text=True).strip()


def write_corpus(prefix):
    """Write a Megatron pair whose documents have a median of 400 tokens. The tokens are a sparse file of zeros."""
    lengths = np.random.default_rng(0).lognormal(6, 1, DOCUMENTS_AT_ONCE).clip(8, 20_000).astype("<i4")
    ends, parts = 2 * lengths.cumsum(dtype="<i8"), range(DOCUMENTS // DOCUMENTS_AT_ONCE)
    with prefix.with_suffix(".idx").open("wb") as file:
        file.write(b"MMIDIDX\0\0" + struct.pack("<QBQQ", 1, 8, DOCUMENTS, DOCUMENTS + 1))
        file.writelines(lengths for _ in parts)
        file.writelines(ends - 2 * lengths + part * ends[-1] for part in parts)
        np.arange(DOCUMENTS + 1, dtype="<i8").tofile(file)
    with prefix.with_suffix(".bin").open("wb") as file:
        file.truncate(len(parts) * ends[-1])


def main():
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        # The file is sparse, and so takes no room.
        np.lib.format.open_memmap(folder / "billion.npy", "w+", np.uint8, (10**9, 16))
        *_, compiled = (run(FIRST_BATCH, folder / "billion.npy", folder) for _ in range(2))
        print(f"The first batch of a billion rows, imports included: {compiled}   target 2 s and 300 MB", flush=True)
        write_corpus(folder / "corpus")
        for whole in (False, True):
            first, again = (run(PACKING.format(whole=whole), folder / "corpus", folder) for _ in range(2))
            print(f"The first batch of {DOCUMENTS:,} documents, whole={whole}: {first}; again: {again}", flush=True)
        with h5py.File(folder / "part0.h5", "w") as file:
            file.create_dataset("x", data=np.ones((20, 8), np.float32), chunks=(1, 8), compression="gzip")
            file["y"] = np.arange(20)
        for number in range(1, FILES):
            shutil.copy(folder / "part0.h5", folder / f"part{number}.h5")
        first, again = (run(OPENING, folder / "*.h5", folder) for _ in range(2))
        print(f"Opening {FILES:,} HDF5 files: {first}, and again: {again}   target a tenth")


if __name__ == "__main__":
    main()
